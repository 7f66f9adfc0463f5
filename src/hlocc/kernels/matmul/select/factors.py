"""Reads a dot as two strided batches of matrices."""

from math import prod
from typing import NamedTuple

from hlocc.ir import DType, Instruction, build, dtypes
from hlocc.ir.shape import other_axes
from hlocc.kernels.matmul.problem import Problem, View
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.layouts import MOVES, Layout, Placed
from hlocc.kernels.matmul.select.widening import FLOATS, WIDER, narrowest_type, widened_from


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    k: int

    @staticmethod
    def of(dot: Instruction) -> "Sizes":
        lhs, rhs = (
            [prod(x.dims[axis] for axis in group) for group in _groups(dot, side)]
            for side, x in enumerate(dot.operands)
        )
        return Sizes(tuple(lhs[:-2]), lhs[-2], rhs[-1], lhs[-1])


def _groups(dot: Instruction, side: int) -> list[tuple[int, ...]]:
    """An operand's dimensions: each batch dimension alone, those of the rows, those of the columns."""
    name = ("lhs", "rhs")[side]
    batch = dot.attrs[f"{name}_batch_dims"]
    # The order of the terms is free, so take the one in which they lie in the left operand.
    pairs = sorted(zip(dot.attrs["lhs_contracting_dims"], dot.attrs["rhs_contracting_dims"]))
    summed = tuple(pair[side] for pair in pairs)
    free = other_axes(dot.operands[side].shape.rank, batch, summed)
    return [*((axis,) for axis in batch), *((summed, free) if side else (free, summed))]


def result_layout(dot: Instruction) -> Layout:
    batch, m, n, _ = Sizes.of(dot)
    return Layout.of((*batch, m, n), [(axis,) for axis in range(len(batch) + 2)])


def factor_type(dot: Instruction) -> DType | None:
    """The narrowest type that the kernels multiply and that holds both operands, if the result's sums allow."""
    if dot.dtype.is_integer and 8 <= dot.dtype.bits <= 32:
        choices: tuple[DType, ...] = (dtypes.S8, dtypes.S32)
    elif dot.dtype in FLOATS:
        choices = (dtypes.F64,) if dot.dtype is dtypes.F64 else FLOATS
    else:
        return None
    held = [(t, *WIDER.get(t, ())) for t in map(narrowest_type, dot.operands)]
    usual = dtypes.S32 if dot.dtype.is_integer else dot.dtype
    preferred = (dot.dtype, *choices) if dot.dtype is dtypes.F16 else choices
    return next((t for t in preferred if t in held[0] and t in held[1]), usual)


class Loading(NamedTuple):
    """What a kernel asks of its factors."""

    types: tuple[DType, ...]  # a factor that has none of them is converted to the last
    along_terms: bool = False  # the terms of each sum must be neighbours in memory


def find_factor(dot: Instruction, side: int, graph: Graph, loading: Loading) -> Placed:
    """The earliest array that holds an operand as matrices that the kernel can load."""
    x, groups = dot.operands[side], _groups(dot, side)
    best = None
    source: Placed | None = Placed(x, Layout.of(x.dims, groups))
    while source:
        if source.layout.is_matrix() and (not best or source.array.dtype in loading.types):
            best = source
        source = _earlier(source, graph)
    if best is None:
        order = [axis for group in groups for axis in group]
        gathered = build.transpose(x, order)
        best = Placed(gathered, Layout.of(gathered.dims, [[order.index(a) for a in g] for g in groups]))
    array, layout = best
    if array.dtype not in loading.types:
        array = build.convert(array, loading.types[-1])
    if loading.along_terms and layout.axes[-2 if side else -1][0][1] != 1:
        return _turned(Placed(array, layout))
    return Placed(array, layout)


def _earlier(source: Placed, graph: Graph) -> Placed | None:
    array, layout = source
    if array in graph.stored or (array.opcode == "slice" and not graph.is_kept(array.operands[0])):
        return None
    if array.opcode in MOVES:
        before = layout.before(array)
        return before and Placed(array.operands[0], before)
    narrow = widened_from(array)
    return Placed(narrow, layout) if narrow else None


def _turned(placed: Placed) -> Placed:
    """A copy with rows and columns exchanged, if the matrices fill their array."""
    array, layout = placed
    order = sorted(range(len(layout.axes)), key=lambda axis: -sum(stride for _, stride in layout.axes[axis]))
    dims = [prod(size for size, _ in layout.axes[axis]) for axis in order]
    if prod(dims) != array.shape.size or Layout.of(dims, [[order.index(a)] for a in sorted(order)]) != layout:
        return placed
    *batch, rows, columns = sorted(order)
    wanted = [*batch, *sorted((rows, columns), key=order.index, reverse=True)]
    turned = build.transpose(build.reshape(array, dims), [order.index(axis) for axis in wanted])
    return Placed(turned, Layout.of(turned.dims, [[wanted.index(axis)] for axis in sorted(order)]))


def make_problem(sizes: Sizes, arrays: list[Placed], dtype: DType, exact: bool) -> Problem:
    """From the factors, the result and the epilogue's inputs. Batch axes that all step through alike merge."""
    strides = [placed.layout.strides() or () for placed in arrays]
    batch: list[int] = []
    steps: list[list[int]] = []
    for axis, size in enumerate(sizes.batch):
        if size > 1:
            here = [stride[axis] for stride in strides]
            if steps and steps[-1] == [size * step for step in here]:
                size *= batch.pop()
                steps.pop()
            batch.append(size)
            steps.append(here)
    lhs, rhs, result, *extras = (
        View(array.dtype, tuple(step[number] for step in steps), stride[-2], stride[-1], layout.offset)
        for number, ((array, layout), stride) in enumerate(zip(arrays, strides))
    )
    return Problem(tuple(batch), *sizes[1:], lhs, rhs, result, dtype, exact, tuple(extras))
