"""Picks a method for each dot, and replaces the dot and its epilogue."""

from collections.abc import Hashable, Iterator
from itertools import islice

from hlocc.ir import DType, Instruction, Module, dtypes, ops
from hlocc.ir.rewrite import rewrite
from hlocc.kernels.fp8 import FP8
from hlocc.kernels.matmul.problem import OTHER_SIDE, SIDES, Side, sum_type
from hlocc.kernels.matmul.select import policy, tiling
from hlocc.kernels.matmul.select.batching import batch_free_axes
from hlocc.kernels.matmul.select.dequantization import Dequantization, find_dequantization
from hlocc.kernels.matmul.select.epilogue import Epilogue, find_epilogues
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.library import BlasSelector
from hlocc.kernels.matmul.select.lowering import Choice, Product, dot_as_reduce
from hlocc.kernels.matmul.select.operands import Loads, Sizes, find_operands, is_exact, operand_type
from hlocc.kernels.matmul.select.padding import padded_dot, without_ragged_tail
from hlocc.kernels.matmul.select.placement import Placed
from hlocc.kernels.matmul.select.prepacking import prepack_weights
from hlocc.kernels.matmul.select.widening import narrowest_type, widening_to
from hlocc.kernels.precision import has_matrix_unit, uses_tf32
from hlocc.passes.cleanup import dce
from hlocc.passes.context import Context
from hlocc.passes.rounding import mark_rounded_values

_LLVM_FP8 = (dtypes.F8E4M3FN, dtypes.F8E5M2)  # those that the kernels in the kernel language can widen


def select_matmuls(module: Module, context: Context) -> None:
    mark_rounded_values(module)  # before epilogues copy instructions
    if not context.target.is_gpu:
        prepack_weights(module, context.target)
    library = BlasSelector(context) if context.options.libraries else None
    bodies = {x.op.body for c in module.computations() for x in c.instructions if isinstance(x.op, ops.Loop)}
    for computation in module.computations():
        if not any(inst.opcode == "dot" for inst in computation.instructions):
            continue
        batch_free_axes(computation)
        if context.target.matrix_unit:
            rewrite(computation, padded_dot)
        if context.target.is_gpu and library:
            rewrite(computation, without_ragged_tail)
        selector = _Selector(Graph(computation), context, library, is_in_loop=computation in bodies)
        for dot in selector.dots:
            selector.lower(dot)
        selector.merge_gemvs()
        rewrite(computation, selector.replacements.get)
    dce(module)  # a dot whose epilogue was replaced is left behind


def _llvm_loads(dtype: DType) -> Loads:
    return Loads(widening_to(sum_type(dtype), _LLVM_FP8), narrows=True, in_place=True)


class _Selector:
    def __init__(
        self, graph: Graph, context: Context, library: BlasSelector | None, is_in_loop: bool
    ) -> None:
        self.graph, self.context, self.target = graph, context, context.target
        self.dots = [inst for inst in graph.position if inst.opcode == "dot"]
        self.replacements: dict[Instruction, Instruction] = {}
        self._library, self._is_in_loop = library, is_in_loop
        self._gemvs: dict[Hashable, list[Product]] = {}
        self._unit_fp8 = tuple(t for t in FP8 if t.name in self.target.matrix_types)
        # On chips with WMMA, Triton would turn a NaN into a number as it widens fp8.
        self._triton_fp8 = () if self.target.matrix_unit == "wmma" else self._unit_fp8

    def lower(self, dot: Instruction) -> None:
        sizes, dtype = Sizes.of(dot), operand_type(dot)
        if dtype is None or not dot.shape.size:
            self.replacements[dot] = dot_as_reduce(dot)
        elif policy.is_gemv(sizes, dtype, self.target):
            (self._gemv if self.target.is_gpu else self._cpu_gemv)(dot, dtype)
        elif policy.prefers_reduction(sizes, dtype, self.target):
            self.replacements[dot] = dot_as_reduce(dot)
        elif self.target.is_gpu:
            self._choose(self._gemm_choices(dot, dtype))
        else:
            self._cpu_gemm(self._plain(dot, dtype))

    def _choose(self, choices: Iterator[Choice]) -> None:
        """Takes the first, or with autotuning the fastest of those that replace the same values."""
        first = next(choices)
        if self.context.options.autotune:
            alike = (c for c in choices if (c.operands(), c.outputs()) == (first.operands(), first.outputs()))
            field = [first, *islice(alike, policy.MAX_TIMED_CHOICES - 1)]
            first = field[self.context.device.fastest([choice.alone() for choice in field])]
        self._apply(first)

    def _apply(self, choice: Choice) -> None:
        self.replacements.update(zip(choice.outputs(), choice.build(choice.operands())))
        for product in choice.products:
            self.graph.take(product.dot, product.epilogue.outputs, (x.array for x in product.epilogue.inputs))

    # What a kernel does as it loads and stores

    def _plain(self, dot: Instruction, dtype: DType) -> Product:
        """The product for the kernels that widen operands as they load them, and do no arithmetic after it."""
        operands = find_operands(dot, self.graph, dict.fromkeys(SIDES, _llvm_loads(dtype)))
        return Product.of(dot, operands, sum_type(dtype), self._moves_after(dot))

    def _moves_after(self, dot: Instruction) -> Epilogue:
        return [epilogue for epilogue in find_epilogues(dot, self.graph) if epilogue.is_bare][-1]

    def _dequantization(
        self, dot: Instruction, operands: dict[Side, Placed], loads: Loads
    ) -> Dequantization | None:
        """That of the larger operand, if the kernel reads each of its elements once."""
        sizes = Sizes.of(dot)
        if min(sizes.m, sizes.n) > policy.MAX_THIN_ROWS or dot.dtype is dtypes.F64:
            return None
        return find_dequantization(operands[sizes.larger_side], sizes.larger_side, dot, self.graph, loads)

    def _epilogues(self, dot: Instruction, in_place: bool) -> list[Epilogue]:
        """Those worth fusing, the longest first. One that only widens the result would write more bytes."""
        chosen, narrowest = [], dot.dtype.itemsize
        for epilogue in find_epilogues(dot, self.graph, in_place=in_place):
            if not epilogue.is_bare and not self.context.enables("epilogues"):
                continue
            output = epilogue.outputs[0]
            if output.dtype.is_float or epilogue.function is None:
                narrowest = min(narrowest, output.dtype.itemsize)
                if output.dtype.itemsize == narrowest or output in self.graph.stored or epilogue.base:
                    chosen.append(epilogue)
        return chosen[::-1]

    # GEMM

    def _gemm_choices(self, dot: Instruction, dtype: DType) -> Iterator[Choice]:
        products = self._gemm_products(dot, dtype, in_place=True)
        p = products[0].problem
        has_unit = has_matrix_unit(self.target, p.operand_type, p.exact)
        is_ours = has_unit and (
            policy.prefers_in_place(p)
            or policy.prefers_generated(p, self.target, is_in_loop=self._is_in_loop)
        )
        if self._library and not is_ours:
            is_strided = not (p.index_types or p.segment_length)
            if call := self._library.choice(products if is_strided else self._gemm_products(dot, dtype)):
                yield call
                products = [*call.products, *products]
        if not has_unit:
            plain = self._plain(dot, dtype)
            yield from (Choice((plain,), plan) for plan in tiling.simt_tilings(plain.problem, self.target))
            return
        fused, bare = products[0], next(product for product in products if product.epilogue.is_bare)
        if not policy.repays_epilogue(fused.problem, len(self.dots)):
            fused = bare
        is_heavy = policy.is_heavy(fused.epilogue, fused.problem, self.target)
        for plan in tiling.matrix_unit_tilings(fused.problem, self.target, is_heavy):
            yield Choice((fused if plan.split_k == 1 else bare,), plan)

    def _gemm_products(self, dot: Instruction, dtype: DType, in_place: bool = False) -> list[Product]:
        """The dot with each epilogue, the longest first."""
        dtype, operands = self._matrix_unit_operands(dot, dtype, in_place)
        decoded = None
        if has_matrix_unit(self.target, dtype, is_exact(dot)):
            loads = Loads(widening_to(dtype, self._triton_fp8), in_place=in_place, aligned=True)
            decoded = self._dequantization(dot, operands, loads)
        return [
            Product.of(dot, operands, dtype, epilogue, decoded) for epilogue in self._epilogues(dot, in_place)
        ]

    def _matrix_unit_operands(
        self, dot: Instruction, dtype: DType, in_place: bool
    ) -> tuple[DType, dict[Side, Placed]]:
        """The type to multiply in, and the operands.

        Converting slows the matrix unit, so it is done in front unless each element is read once.
        """
        sizes, (left, right) = Sizes.of(dot), map(narrowest_type, dot.operands)
        is_thin = min(sizes.m, sizes.n) <= policy.MAX_THIN_ROWS
        # NVIDIA's matrix units read only 16-bit operands in either orientation.
        needs_order = self.target.vendor == "nvidia" and not is_thin
        loads = Loads((left, dtype), in_place=in_place, aligned=True, k_contiguous=needs_order)
        if left is right and left in self._unit_fp8 and dtype is not dtypes.F64:
            operands = find_operands(dot, self.graph, dict.fromkeys(SIDES, loads))
            if all(placed.array.dtype is left for placed in operands.values()):
                return left, operands
        is_tf32 = uses_tf32(self.target, dtype, is_exact(dot))
        loads = loads._replace(
            types=widening_to(dtype, self._triton_fp8) if is_thin else (dtype,),
            k_contiguous=needs_order and (dtype is dtypes.S8 or (is_tf32 and not self._library)),
        )
        narrows = is_thin and dtype is not dtypes.F64 and has_matrix_unit(self.target, dtype, is_exact(dot))
        narrows = narrows and policy.is_large_weight(sizes)
        by_side = {sizes.larger_side: loads._replace(narrows=narrows), OTHER_SIDE[sizes.larger_side]: loads}
        return dtype, find_operands(dot, self.graph, by_side)

    def _cpu_gemm(self, product: Product) -> None:
        self._apply(Choice((product,), tiling.cpu_gemm_plan(product.problem)))

    # GEMV

    def _is_reduction_better(self, product: Product) -> bool:
        """Whether one row meets a matrix that a reduction can compute as it goes, and never store."""
        matrix = product.rhs
        return product.problem.m == 1 and not (matrix in self.graph.users and self.graph.is_kept(matrix))

    def _cpu_gemv(self, dot: Instruction, dtype: DType) -> None:
        product = self._plain(dot, dtype)
        p = product.problem
        if p.m < p.n and p.rhs.column == 1 and not self._is_reduction_better(product):
            self._apply(Choice((product,), tiling.cpu_gemv_plan(p)))
        elif p.m == 1:
            self.replacements[dot] = dot_as_reduce(dot)
        else:
            self._cpu_gemm(product)

    def _gemv(self, dot: Instruction, dtype: DType) -> None:
        loads, large = _llvm_loads(dtype), Sizes.of(dot).larger_side
        # Every block reads the few rows, so they must lie along K.
        by_side = {large: loads, OTHER_SIDE[large]: loads._replace(k_contiguous=True)}
        operands = find_operands(dot, self.graph, by_side)
        decoded = self._dequantization(dot, operands, loads)
        product = Product.of(dot, operands, sum_type(dtype), self._moves_after(dot), decoded)
        product = product.transposed() if product.problem.m > product.problem.n else product
        if self._is_reduction_better(product):
            self.replacements[dot] = dot_as_reduce(dot)
            return
        self.graph.take(dot, product.epilogue.outputs, [])
        # Weights that no other work produces can all be read in one launch.
        p = product.problem
        shared = (product.lhs, product.indices, dot.dtype, p.batch, p.m, p.k, p.lhs)
        alike = (p.rhs.dtype, p.rhs.narrowed, p.rhs.segment, p.rhs.column == 1)
        can_merge = product.rhs.opcode in ("parameter", "constant") and not decoded
        self._gemvs.setdefault((shared, alike) if can_merge else dot, []).append(product)

    def merge_gemvs(self) -> None:
        for products in self._gemvs.values():
            for start in range(0, len(products), policy.MAX_MERGED_GEMVS):
                group = tuple(products[start : start + policy.MAX_MERGED_GEMVS])
                plans = tiling.gemv_tilings([product.problem for product in group], self.target)
                self._choose(Choice(group, plan) for plan in plans)
