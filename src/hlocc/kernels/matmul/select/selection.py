"""Picks a method for each dot, and replaces the dot and its epilogue."""

from collections.abc import Hashable, Iterator
from itertools import islice

from hlocc.ir import DType, Instruction, Module, ops
from hlocc.ir.rewrite import rewrite
from hlocc.kernels.matmul.plans import MatrixUnit
from hlocc.kernels.matmul.problem import OTHER_SIDE, sum_type
from hlocc.kernels.matmul.select import policy, tiling
from hlocc.kernels.matmul.select.batching import batch_free_axes
from hlocc.kernels.matmul.select.gemm import GemmSelector
from hlocc.kernels.matmul.select.graph import GIVEN, PRODUCTS, Graph
from hlocc.kernels.matmul.select.grouped import grouped_choice
from hlocc.kernels.matmul.select.library import BlasSelector
from hlocc.kernels.matmul.select.lowering import Choice, Product, dot_as_reduce
from hlocc.kernels.matmul.select.operands import Sizes, find_operands, operand_type
from hlocc.kernels.matmul.select.padding import padded_dot, without_ragged_tail
from hlocc.kernels.matmul.select.prepacking import prepack_weights
from hlocc.kernels.matmul.select.products import dequantization, llvm_loads, moves_after, plain_product
from hlocc.loops.elements import scalar_function
from hlocc.passes.cleanup import dce
from hlocc.passes.context import Context
from hlocc.passes.rounding import mark_rounded_values


def select_matmuls(module: Module, context: Context) -> None:
    mark_rounded_values(module)  # before epilogues copy instructions
    if not context.target.is_gpu:
        prepack_weights(module, context.target)
    library = BlasSelector(context) if context.options.libraries else None
    bodies = {x.op.body for c in module.computations() for x in c.instructions if isinstance(x.op, ops.Loop)}
    for computation in module.computations():
        if not any(inst.opcode in PRODUCTS for inst in computation.instructions):
            continue
        batch_free_axes(computation)
        if context.target.matrix_unit:
            rewrite(computation, padded_dot)
        if context.target.is_gpu and library:
            rewrite(computation, without_ragged_tail)
        selector = _Selector(Graph(computation), context, library, is_in_loop=computation in bodies)
        for dot in selector.dots:
            selector.lower(dot)
            context.head_start.tick()
        selector.merge()
        rewrite(computation, selector.replacements.get)
    dce(module)  # a dot whose epilogue was replaced is left behind


class _Selector:
    def __init__(
        self, graph: Graph, context: Context, library: BlasSelector | None, is_in_loop: bool
    ) -> None:
        self.graph, self.context, self.target = graph, context, context.target
        self.dots = [inst for inst in graph.position if inst.opcode in PRODUCTS]
        self.replacements: dict[Instruction, Instruction] = {}
        self._like_gemms: dict[Hashable, list[Choice]] = {}
        self._gemms = GemmSelector(graph, context, library, is_in_loop)
        self._gemvs: dict[Hashable, list[Product]] = {}

    def lower(self, dot: Instruction) -> None:
        if dot.opcode == "grouped-dot":
            self._apply(grouped_choice(dot, self.graph, self.context))
            return
        sizes, dtype = Sizes.of(dot), operand_type(dot)
        if dtype is None or not dot.shape.size:
            self.replacements[dot] = dot_as_reduce(dot)
        elif policy.is_gemv(sizes, dtype, self.target):
            (self._gemv if self.target.is_gpu else self._cpu_gemv)(dot, dtype)
        elif policy.prefers_reduction(sizes, dtype, self.target):
            self.replacements[dot] = dot_as_reduce(dot)
        elif self.target.is_gpu:
            self._gemm(self._best(self._gemms.choices(dot, dtype)))
        else:
            self._cpu_gemm(plain_product(dot, dtype, self.graph))

    def _best(self, choices: Iterator[Choice]) -> Choice:
        """The first, or with autotuning the fastest of those that replace the same values."""
        first = next(choices)
        if self.context.options.autotune:
            alike = (c for c in choices if (c.operands(), c.outputs()) == (first.operands(), first.outputs()))
            field = [first, *islice(alike, policy.MAX_TIMED_CHOICES - 1)]
            first = field[self.context.device.fastest([choice.alone() for choice in field])]
        return first

    def _apply(self, choice: Choice) -> None:
        self.replacements.update(zip(choice.outputs(), choice.build(choice.operands())))
        for product in choice.products:
            self.graph.take(product.dot, product.epilogue.outputs, (x.array for x in product.epilogue.inputs))

    def _gemm(self, choice: Choice) -> None:
        """Applies a choice, and notes those that differ only in arrays which no other work produces."""
        self._apply(choice)
        [product] = choice.products
        may_merge = isinstance(choice.plan, MatrixUnit) and not (
            choice.plan.copies_in_bulk
            or product.epilogue.base
            or product.line_sums
            or self.context.options.autotune
        )
        if may_merge and policy.leaves_room(product.problem, self.target):
            arrays = tuple(x.dtype if x.opcode in GIVEN else x for x in choice.operands())
            functions = (
                product.epilogue.function,
                product.dequantization and product.dequantization.function,
            )
            work = tuple(function and scalar_function(function) for function in functions)
            key = (product.problem, choice.plan, arrays, work, tuple(x.dtype for x in choice.outputs()))
            self._like_gemms.setdefault(key, []).append(choice)
        elif isinstance(choice.plan, MatrixUnit):
            matmul = self.replacements[choice.outputs()[0]]
            while matmul.opcode != "matmul":
                matmul = matmul.operands[0]
            self.context.head_start.settle(matmul)

    def _cpu_gemm(self, product: Product) -> None:
        self._apply(Choice((product,), tiling.cpu_gemm_plan(product.problem)))

    def _is_reduction_better(self, product: Product) -> bool:
        """Whether one row meets a matrix that a reduction can compute as it goes, and never store."""
        matrix = product.rhs
        return product.problem.m == 1 and not (matrix in self.graph.users and self.graph.is_kept(matrix))

    def _cpu_gemv(self, dot: Instruction, dtype: DType) -> None:
        product = plain_product(dot, dtype, self.graph)
        p = product.problem
        if p.m < p.n and p.rhs.column == 1 and not self._is_reduction_better(product):
            self._apply(Choice((product,), tiling.cpu_gemv_plan(p)))
        elif p.m == 1:
            self.replacements[dot] = dot_as_reduce(dot)
        else:
            self._cpu_gemm(product)

    def _gemv(self, dot: Instruction, dtype: DType) -> None:
        loads, large = llvm_loads(dtype), Sizes.of(dot).larger_side
        # Every block reads the few rows, so they must lie along K.
        by_side = {large: loads, OTHER_SIDE[large]: loads._replace(k_contiguous=True)}
        operands = find_operands(dot, self.graph, by_side)
        decoded = dequantization(dot, operands, self.graph, loads)
        product = Product.of(dot, operands, sum_type(dtype), moves_after(dot, self.graph), decoded)
        product = product.transposed() if product.problem.m > product.problem.n else product
        if self._is_reduction_better(product):
            self.replacements[dot] = dot_as_reduce(dot)
            return
        self.graph.take(dot, product.epilogue.outputs, [])
        # Weights that no other work produces can all be read in one launch.
        p = product.problem
        shared = (product.lhs, product.indices, dot.dtype, p.batch, p.m, p.k, p.lhs)
        alike = (p.rhs.dtype, p.rhs.narrowed, p.rhs.segment, p.rhs.column == 1)
        can_merge = product.rhs.opcode in GIVEN and not decoded
        self._gemvs.setdefault((shared, alike) if can_merge else dot, []).append(product)

    def merge(self) -> None:
        for products in self._gemvs.values():
            for group in _groups(products):
                plans = tiling.gemv_tilings([product.problem for product in group], self.target)
                self._apply(self._best(Choice(group, plan) for plan in plans))
        for choices in self._like_gemms.values():
            for group in _groups([choice.products[0] for choice in choices]):
                p, may_split = group[0].problem, choices[0].plan.split_k > 1
                if len(group) > 1:
                    is_heavy = policy.is_heavy(group[0].epilogue, p, self.target)
                    plan = tiling.side_by_side_tiling(
                        p, len(group), self.target, is_heavy, may_split=may_split
                    )
                    self._apply(Choice(group, plan))


def _groups(products: list[Product]) -> Iterator[tuple[Product, ...]]:
    for start in range(0, len(products), policy.MAX_MERGED_PRODUCTS):
        yield tuple(products[start : start + policy.MAX_MERGED_PRODUCTS])
