"""Reads a dot as two strided batches of matrices."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from hlocc.ir import DType, Instruction, build, dtypes, ops
from hlocc.ir.shape import other_axes
from hlocc.kernels.matmul.problem import K_AXIS, SIDES, Problem, Side, View
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.placement import Placed
from hlocc.kernels.matmul.select.widening import FLOATS, WIDER, narrowest_type, widened_from


class Axes(NamedTuple):
    """The dimensions of one operand of a dot."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    summed: tuple[int, ...]


def dot_axes(dot: Instruction) -> tuple[Axes, Axes]:
    op, (lhs, rhs) = dot.op_as(ops.Dot), dot.operands

    def axes(x: Instruction, batch: tuple[int, ...], summed: tuple[int, ...]) -> Axes:
        return Axes(batch, other_axes(x.shape.rank, batch, summed), summed)

    return axes(lhs, op.lhs_batch_dims, op.lhs_contracting_dims), axes(
        rhs, op.rhs_batch_dims, op.rhs_contracting_dims
    )


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    k: int

    @staticmethod
    def of(dot: Instruction) -> "Sizes":
        (left, right), (lhs, rhs) = dot_axes(dot), dot.operands
        parts = ((lhs, left.free), (rhs, right.free), (lhs, left.summed))
        return Sizes(dot.dims[: len(left.batch)], *(prod(x.dims[a] for a in axes) for x, axes in parts))

    @property
    def larger_side(self) -> Side:
        return "rhs" if self.m <= self.n else "lhs"


def is_exact(dot: Instruction) -> bool:
    return dot.op_as(ops.Dot).precision != "default"


def operand_type(dot: Instruction) -> DType | None:
    """The narrowest type that the kernels multiply and that holds both operands, if the result's sums allow."""
    if dot.dtype.is_integer and 8 <= dot.dtype.bits <= 32:
        choices: tuple[DType, ...] = (dtypes.S8, dtypes.S32)
    elif dot.dtype in FLOATS:
        choices = (dtypes.F64,) if dot.dtype is dtypes.F64 else FLOATS
    else:
        return None
    left, right = ((t, *WIDER.get(t, ())) for t in map(narrowest_type, dot.operands))
    usual = dtypes.S32 if dot.dtype.is_integer else dot.dtype
    preferred = (dot.dtype, *choices) if dot.dtype is dtypes.F16 else choices
    return next((t for t in preferred if t in left and t in right), usual)


def find_operands(
    dot: Instruction, graph: Graph, types: Sequence[DType], k_contiguous: Sequence[Side] = ()
) -> dict[Side, Placed]:
    """For each operand, the earliest array that holds it as matrices that a kernel can load.

    One that has none of the `types` is converted to the last. Those in `k_contiguous` are transposed if need be.
    """
    found, (left, right) = {}, dot_axes(dot)
    for side, x, axes in zip(SIDES, dot.operands, (left, right)):
        # The order along K is free, so take the one in which the left operand lies.
        summed = [axis for _, axis in sorted(zip(left.summed, axes.summed))]
        matrix = [axes.free, summed] if side == "lhs" else [summed, axes.free]
        placed = _earliest(x, [*([axis] for axis in axes.batch), *matrix], graph, types)
        if placed.array.dtype not in types:
            placed = placed.within(build.convert(placed.array, types[-1]))
        strides = placed.strides() or ()
        found[side] = (
            _transposed(placed, strides) if side in k_contiguous and strides[K_AXIS[side]] != 1 else placed
        )
    return found


def _earliest(
    x: Instruction, groups: Sequence[Sequence[int]], graph: Graph, types: Sequence[DType]
) -> Placed:
    best = None
    source: Placed | None = Placed.of(x, groups)
    while source:
        if source.is_matrix() and (not best or source.array.dtype in types):
            best = source
        source = earlier(source, graph)
    order = [axis for group in groups for axis in group]
    return best or Placed.of(build.transpose(x, order), [list(map(order.index, group)) for group in groups])


def earlier(source: Placed, graph: Graph) -> Placed | None:
    """The same values one move or widening earlier, if that array is no more costly to have in memory."""
    array = source.array
    if array in graph.stored or (array.opcode == "slice" and not graph.is_kept(array.operands[0])):
        return None
    narrow = widened_from(array)
    return source.within(narrow) if narrow else source.before()


def _transposed(placed: Placed, strides: tuple[int, ...]) -> Placed:
    """A copy with rows and columns exchanged, if the matrices fill their array."""
    axes = range(len(strides))
    order = sorted(axes, key=lambda axis: -strides[axis])
    if prod(placed.dims) != placed.array.shape.size:
        return placed
    whole = build.reshape(placed.array, [placed.dims[axis] for axis in order])
    if Placed.of(whole, [[order.index(axis)] for axis in axes]).index != placed.index:
        return placed
    wanted = [*axes[:-2], *sorted(axes[-2:], key=order.index, reverse=True)]
    copy = build.transpose(whole, list(map(order.index, wanted)))
    return Placed.of(copy, [[wanted.index(axis)] for axis in axes])


def make_problem(dot: Instruction, arrays: list[Placed], dtype: DType) -> Problem:
    """The problem with these operands, result and extras. Batch axes that all of them step through alike merge."""
    sizes, strides = Sizes.of(dot), [placed.strides() or () for placed in arrays]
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
        View(
            placed.array.dtype, tuple(step[n] for step in steps), stride[-2], stride[-1], placed.index.offset
        )
        for n, (placed, stride) in enumerate(zip(arrays, strides))
    )
    return Problem(
        tuple(batch), sizes.m, sizes.n, sizes.k, lhs, rhs, result, dtype, is_exact(dot), tuple(extras)
    )
