"""Picks a method for each dot, and replaces the dot and its epilogue."""

from collections.abc import Iterator
from itertools import islice
from math import prod
from typing import Any

from hlocc.ir import DType, Instruction, Module, dtypes
from hlocc.ir.rewrite import rewrite
from hlocc.kernels.matmul.problem import sum_type
from hlocc.kernels.matmul.select import tiling
from hlocc.kernels.matmul.select.dequantization import Dequantization, find_dequantization
from hlocc.kernels.matmul.select.dynamic_slices import through_dynamic_slice
from hlocc.kernels.matmul.select.epilogue import Epilogue, find_epilogues
from hlocc.kernels.matmul.select.factors import Loading, Sizes, factor_type, find_factor
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.layouts import Placed
from hlocc.kernels.matmul.select.library_choice import Library
from hlocc.kernels.matmul.select.lowering import Choice, Product, dot_as_reduce
from hlocc.kernels.matmul.select.padding import padded_dot, without_ragged_tail
from hlocc.kernels.matmul.select.prepacking import prepack_weights
from hlocc.kernels.matmul.select.widening import FP8, WIDER, narrowest_type
from hlocc.passes.cleanup import dce
from hlocc.passes.context import Context
from hlocc.passes.rounding import mark_rounded_values

_MOST_MERGED = 4
_MOST_TIMED = 10
_FEWEST_STREAMED = 1 << 14  # elements of the large factor
_THIN = 128  # with so few rows, a kernel reads each element of the other factor once
# Each epilogue is one more Triton kernel to compile. Among many dots, only a large result repays that.
_MANY_DOTS, _FEWEST_FUSED_AMONG_MANY = 12, 1 << 19
_SHORT_SUM, _LONG_SUM = 12, 4096
_LARGE_RESULT = 1 << 20  # elements
_LIGHT_EPILOGUE = 8  # instructions
_DECODED_IN_LOADS = (dtypes.F8E4M3FN, dtypes.F8E5M2)  # by the kernels that are not Triton's


def select_matmuls(module: Module, context: Context) -> None:
    mark_rounded_values(module)  # before epilogues copy instructions
    if not context.target.is_gpu:
        prepack_weights(module, context.target)
    library = Library(context)
    bodies = {x.attrs["body"] for c in module.computations() for x in c.instructions if x.opcode == "loop"}
    for computation in module.computations():
        if not any(inst.opcode == "dot" for inst in computation.instructions):
            continue
        if context.target.matrix_unit:
            rewrite(computation, padded_dot)
        if context.target.is_gpu and context.options.libraries:
            rewrite(computation, without_ragged_tail)
        selector = _Selector(Graph(computation), context, library, is_in_loop=computation in bodies)
        for inst in computation.instructions:
            if inst.opcode == "dot":
                selector.lower(inst)
        selector.merge_streams()
        rewrite(computation, selector.replacements.get)
    dce(module)  # a dot whose epilogue was replaced is left behind


def _widening_to(dtype: DType, fp8: tuple[DType, ...]) -> tuple[DType, ...]:
    return (*(t for t, wider in WIDER.items() if dtype in wider and (t in fp8 or t not in FP8)), dtype)


class _Selector:
    def __init__(self, graph: Graph, context: Context, library: Library, is_in_loop: bool) -> None:
        self.graph, self.context, self.target = graph, context, context.target
        self.replacements: dict[Instruction, Instruction] = {}
        self._library, self._is_in_loop = library, is_in_loop
        self._has_many_dots = sum(inst.opcode == "dot" for inst in graph.users) > _MANY_DOTS
        self._streams: dict[Any, list[Product]] = {}

    def lower(self, dot: Instruction) -> None:
        sizes, dtype = Sizes.of(dot), factor_type(dot)
        few, many = sorted((sizes.m, sizes.n))
        is_large = prod(sizes.batch) * many * sizes.k >= _FEWEST_STREAMED and min(many, sizes.k) >= 32
        is_tiny = few * many < 64 or (many < 16 and sizes.k < _LONG_SUM) or sizes.k <= 4
        # Writing the result then takes longer than the arithmetic, and as a reduction it can fuse away.
        is_shallow = self.target.is_gpu and dtype is dtypes.F32 and sizes.k <= _SHORT_SUM and few >= 16
        if dtype is None or not dot.shape.size or (is_shallow and few * many >= _LARGE_RESULT):
            self.replacements[dot] = dot_as_reduce(dot)
        elif is_large and few <= self._most_streamed_rows(dtype):
            (self._stream if self.target.is_gpu else self._stream_on_cpu)(dot, dtype)
        elif few == 1 or is_tiny:
            self.replacements[dot] = dot_as_reduce(dot)
        elif self.target.is_gpu:
            self._choose(self._gpu_choices(dot, dtype))
        else:
            self._pack(self._plain(dot, dtype))

    def _most_streamed_rows(self, dtype: DType) -> int:
        """With more, the multiply-adds for a narrow element take longer than reading it."""
        is_narrow = dtype.itemsize <= 2 and tiling.has_matrix_unit(self.target, dtype, exact=True)
        return tiling.MOST_STREAMED_ROWS // (2 if is_narrow else 1)

    def _choose(self, choices: Iterator[Choice]) -> None:
        """Takes the first, or with autotuning the fastest of those that replace the same values."""
        first = next(choices)
        if self.context.options.autotune:
            alike = (c for c in choices if (c.operands(), c.outputs()) == (first.operands(), first.outputs()))
            field = [first, *islice(alike, _MOST_TIMED - 1)]
            first = field[self.context.device.fastest([choice.alone() for choice in field])]
        self._apply(first)

    def _apply(self, choice: Choice) -> None:
        self.replacements.update(zip(choice.outputs(), choice.build(choice.operands())))
        for product in choice.products:
            self.graph.take(product.dot, product.epilogue.outputs, (x for x, _ in product.epilogue.inputs))

    def _factors(self, dot: Instruction, loading: Loading) -> list[Placed]:
        return [find_factor(dot, side, self.graph, loading) for side in range(2)]

    def _plain(self, dot: Instruction, dtype: DType) -> Product:
        """For the kernels that widen factors as they load them, and do no arithmetic after the product."""
        factors = self._factors(dot, Loading(_widening_to(sum_type(dtype), _DECODED_IN_LOADS)))
        return Product.of(dot, factors, sum_type(dtype), self._moves_after(dot))

    def _moves_after(self, dot: Instruction) -> Epilogue:
        return [epilogue for epilogue in find_epilogues(dot, self.graph) if epilogue.function is None][-1]

    def _dequantization(
        self, dot: Instruction, factors: list[Placed], types: tuple[DType, ...]
    ) -> Dequantization | None:
        """Of the larger factor, if the kernel reads each of its elements once."""
        _, m, n, _ = Sizes.of(dot)
        if min(m, n) > _THIN or dot.dtype is dtypes.F64:
            return None
        return find_dequantization(factors[m <= n], int(m <= n), self.graph, types)

    def _epilogues(self, dot: Instruction) -> list[Epilogue]:
        """Those worth fusing, the longest first. One that only widens the result would write more bytes."""
        chosen, narrowest = [], dot.dtype.itemsize
        for epilogue in find_epilogues(dot, self.graph):
            if epilogue.function and not self.context.enables("epilogues"):
                continue
            output = epilogue.outputs[0]
            if output.dtype.is_float or epilogue.function is None:
                narrowest = min(narrowest, output.dtype.itemsize)
                if output.dtype.itemsize == narrowest or output in self.graph.stored:
                    chosen.append(epilogue)
        return chosen[::-1]

    def _gpu_choices(self, dot: Instruction, dtype: DType) -> Iterator[Choice]:
        dtype, factors = self._matrix_factors(dot, dtype)
        has_unit = tiling.has_matrix_unit(self.target, dtype, dot.attrs["precision"] != "default")
        decoded = (
            self._dequantization(dot, factors, _widening_to(dtype, self._widened_fp8())) if has_unit else None
        )
        products = [Product.of(dot, factors, dtype, epilogue, decoded) for epilogue in self._epilogues(dot)]
        if has_unit and products[0].problem.m <= _THIN:
            products = [through_dynamic_slice(product, self.graph) for product in products]
        if call := self._library.choice(products, self._is_in_loop):
            yield call
            products = products[products.index(call.products[0]) :]
        if not has_unit:
            plain = self._plain(dot, dtype)
            yield from (Choice((plain,), "lanes", t) for t in tiling.lane_tilings(plain.problem, self.target))
            return
        fused, bare = products[0], next(p for p in products if p.epilogue.function is None)
        if self._has_many_dots and prod(dot.dims) < _FEWEST_FUSED_AMONG_MANY:
            fused = bare
        length = len(fused.epilogue.function.instructions) if fused.epilogue.function else 0
        is_heavy = fused.epilogue.matrices() > 0 or length > _LIGHT_EPILOGUE
        # After a long sum the epilogue's time matters little, and Hopper has the registers for a simple one.
        if self.target.family == "hopper" and fused.problem.k >= _LONG_SUM:
            is_heavy = (
                fused.epilogue.matrices() + (length > _LIGHT_EPILOGUE) + len(fused.epilogue.outputs) > 2
            )
        for plan in tiling.matrix_unit_tilings(fused.problem, self.target, is_heavy):
            yield Choice((fused if plan.splits == 1 else bare,), "matrix-unit", plan)

    def _matrix_factors(self, dot: Instruction, dtype: DType) -> tuple[DType, list[Placed]]:
        """Converting a factor slows the matrix unit, so it is done in front unless each element is read once."""
        fp8 = tuple(t for t in FP8 if t.name in self.target.matrix_types)
        is_thin = min(Sizes.of(dot)[1:3]) <= _THIN
        # NVIDIA's matrix units read only 16-bit factors in either orientation.
        turns = self.target.vendor == "nvidia" and not is_thin
        left, right = map(narrowest_type, dot.operands)
        if left is right and left in fp8 and dtype is not dtypes.F64:
            factors = self._factors(dot, Loading((left, dtype), turns))
            if all(x.dtype is left for x, _ in factors):
                return left, factors
        is_tf32 = dtype is dtypes.F32 and dot.attrs["precision"] == "default"
        fp8 = self._widened_fp8()
        turns &= dtype is dtypes.S8 or (is_tf32 and not self.context.options.libraries)
        return dtype, self._factors(dot, Loading(_widening_to(dtype, fp8) if is_thin else (dtype,), turns))

    def _widened_fp8(self) -> tuple[DType, ...]:
        """Those that Triton may widen. On chips with WMMA it would turn a NaN into a number."""
        return tuple(
            t for t in FP8 if t.name in self.target.matrix_types and self.target.matrix_unit != "wmma"
        )

    def _pack(self, product: Product) -> None:
        self._apply(Choice((product,), "packed", tiling.cpu_splits(product.problem)))

    def _is_in_memory(self, x: Instruction) -> bool:
        """Otherwise a reduction is better for one row: it computes the matrix as it goes, and never stores it."""
        return x in self.graph.users and self.graph.is_kept(x)

    def _stream_on_cpu(self, dot: Instruction, dtype: DType) -> None:
        product = self._plain(dot, dtype)
        p = product.problem
        if p.m < p.n and p.rhs.column == 1 and (p.m > 1 or self._is_in_memory(product.rhs)):
            self._apply(Choice((product,), "streaming", tiling.cpu_streaming_splits(p)))
        elif p.m == 1:
            self.replacements[dot] = dot_as_reduce(dot)
        else:
            self._pack(product)

    def _stream(self, dot: Instruction, dtype: DType) -> None:
        types, (_, m, n, _) = _widening_to(sum_type(dtype), _DECODED_IN_LOADS), Sizes.of(dot)
        # Every block reads the few rows, so they must lie along the terms.
        factors = [find_factor(dot, side, self.graph, Loading(types, side != (m <= n))) for side in range(2)]
        decoded = self._dequantization(dot, factors, types)
        product = Product.of(dot, factors, sum_type(dtype), self._moves_after(dot), decoded)
        product = product.transposed() if product.problem.m > product.problem.n else product
        product = through_dynamic_slice(product, self.graph)
        p, weights = product.problem, product.rhs
        if p.m == 1 and not self._is_in_memory(weights):
            self.replacements[dot] = dot_as_reduce(dot)
            return
        self.graph.take(dot, product.epilogue.outputs, [])
        # Weights that no other work produces can all be read in one launch.
        alike = p.batch, p.m, p.k, p.lhs, p.rhs.dtype, p.rhs.column == 1, [start[:2] for start in p.starts]
        key = product.lhs, product.starts, dot.dtype, repr(alike)
        can_merge = weights.opcode in ("parameter", "constant") and not decoded
        self._streams.setdefault(key if can_merge else dot, []).append(product)

    def merge_streams(self) -> None:
        for products in self._streams.values():
            for start in range(0, len(products), _MOST_MERGED):
                group = tuple(products[start : start + _MOST_MERGED])
                plans = tiling.streaming_tilings([product.problem for product in group], self.target)
                self._choose(Choice(group, "streaming", plan) for plan in plans)
