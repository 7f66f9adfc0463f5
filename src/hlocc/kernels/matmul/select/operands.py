"""Reads a dot as two strided batches of matrices."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from hlocc.ir import DType, Instruction, build, dtypes, ops
from hlocc.ir.shape import other_axes
from hlocc.kernels.matmul.problem import K_AXIS, SIDES, VECTOR_BYTES, Problem, Side, Start, View
from hlocc.kernels.matmul.select.graph import Graph
from hlocc.kernels.matmul.select.placement import WINDOWS, Placed
from hlocc.kernels.matmul.select.widening import FLOATS, WIDER, is_narrowing, narrowest_type, widened_from
from hlocc.loops.index import Index


class Axes(NamedTuple):
    """The dimensions of one operand of a dot."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    summed: tuple[int, ...]


def dot_axes(dot: Instruction) -> tuple[Axes, Axes]:
    op, (lhs, rhs) = dot.op_as(ops.Dot), dot.operands
    return (
        _axes(lhs.shape.rank, op.lhs_batch_dims, op.lhs_contracting_dims),
        _axes(rhs.shape.rank, op.rhs_batch_dims, op.rhs_contracting_dims),
    )


@lru_cache(maxsize=1 << 10)
def _axes(rank: int, batch: tuple[int, ...], summed: tuple[int, ...]) -> Axes:
    return Axes(batch, other_axes(rank, batch, summed), summed)


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    k: int

    @staticmethod
    def of(dot: Instruction) -> "Sizes":
        lhs, rhs = dot.operands
        return _sizes(dot.op_as(ops.Dot), lhs.shape.dims, rhs.shape.dims)

    @property
    def larger_side(self) -> Side:
        return "rhs" if self.m <= self.n else "lhs"


@lru_cache(maxsize=1 << 10)
def _sizes(op: ops.Dot, lhs: tuple[int, ...], rhs: tuple[int, ...]) -> Sizes:
    left = _axes(len(lhs), op.lhs_batch_dims, op.lhs_contracting_dims)
    right = _axes(len(rhs), op.rhs_batch_dims, op.rhs_contracting_dims)
    parts = ((lhs, left.free), (rhs, right.free), (lhs, left.summed))
    return Sizes(tuple(lhs[a] for a in left.batch), *(prod(dims[a] for a in axes) for dims, axes in parts))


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


class Loads(NamedTuple):
    """What a kernel does as it loads an operand."""

    types: Sequence[DType]  # that it takes. An operand of another is converted to the last, in front
    narrows: bool = False  # it can round a wider array to one of them
    in_place: bool = False  # it can follow starts and segments
    aligned: bool = False  # if they keep its loads aligned
    k_contiguous: bool = False  # the operand is transposed in front if it lies otherwise

    def takes(self, placed: Placed) -> bool:
        itemsize = placed.array.dtype.itemsize
        moves = [*(stride for *_, stride in placed.starts()), *(placed.segment or ())]
        if self.aligned and any(move * itemsize % VECTOR_BYTES for move in moves):
            return False
        return (placed.narrowed or placed.array.dtype) in self.types


def matrix_axes(dot: Instruction, side: Side) -> list[Sequence[int]]:
    """The dimensions of an operand that make up each axis of its matrices."""
    axes = dict(zip(SIDES, dot_axes(dot)))
    # The order along K is free, so take the one in which the larger operand lies.
    summed = [axis for _, axis in sorted(zip(axes[Sizes.of(dot).larger_side].summed, axes[side].summed))]
    matrix = [axes[side].free, summed] if side == "lhs" else [summed, axes[side].free]
    return [*([axis] for axis in axes[side].batch), *matrix]


def find_operands(dot: Instruction, graph: Graph, loads: Mapping[Side, Loads]) -> dict[Side, Placed]:
    """For each operand, the earliest array that holds it as matrices that a kernel can load."""
    return {side: find_operand(dot, side, graph, loads[side]) for side in SIDES}


def find_operand(dot: Instruction, side: Side, graph: Graph, loads: Loads) -> Placed:
    x, groups = dot.operands[SIDES.index(side)], matrix_axes(dot, side)
    placed = earliest(Placed.of(x, groups), side, dot, graph, loads)
    if placed is None:
        order = [axis for group in groups for axis in group]
        placed = Placed.of(build.transpose(x, order), [list(map(order.index, group)) for group in groups])
    if not loads.takes(placed):
        placed = placed.within(build.convert(placed.array, loads.types[-1]))
    strides = placed.strides() or ()
    if not loads.k_contiguous or strides[K_AXIS[side]] == 1:
        return placed
    if not placed.is_plain:
        return find_operand(dot, side, graph, Loads(loads.types, k_contiguous=True))
    return _transposed(placed, strides)


def earliest(operand: Placed, side: Side, dot: Instruction, graph: Graph, loads: Loads) -> Placed | None:
    """The earliest form of an operand that the kernel takes, or else the latest that is a matrix at all."""
    best = None
    source: Placed | None = operand
    while source:
        found = source.in_segments(K_AXIS[side]) if loads.in_place else source
        if found.is_matrix():
            is_taken = loads.takes(found) and is_at_hand(found, dot, graph)
            if is_taken or (not best and found.is_plain):
                best = found
        source = earlier(source, graph, loads)
    return best


def is_at_hand(placed: Placed, reader: Instruction, graph: Graph) -> bool:
    """Whether reading these matrices where they lie makes no larger array be stored or copied."""
    if placed.is_plain:
        return True
    if graph.is_in_memory(placed.array):
        return not graph.is_updated_before(placed.array, reader)
    return not (placed.narrowed or placed.segment) and placed.array.shape.size <= prod(placed.dims)


def earlier(source: Placed, graph: Graph, loads: Loads) -> Placed | None:
    """The same values one move or conversion earlier, if a kernel could read them there."""
    array = source.array
    if array in graph.stored or (array.opcode == "slice" and not graph.is_kept(array.operands[0])):
        return None
    if array.opcode in WINDOWS:
        return source.before_window() if loads.in_place else None
    if not source.narrowed:
        if narrow := widened_from(array):
            return source.within(narrow)
        if loads.narrows and is_narrowing(array):
            return source._replace(array=array.operands[0], narrowed=array.dtype)
    return source.before()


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


def index_arrays(arrays: Sequence[Placed]) -> list[Instruction]:
    return [lookup.array for placed in arrays for lookup, *_ in placed.starts()]


def make_problem(
    dot: Instruction, arrays: list[Placed], indices: Sequence[Instruction], dtype: DType
) -> Problem:
    """The problem with these operands, result and extras. Batch axes that all of them step through alike merge."""
    sizes = Sizes.of(dot)
    positions = [x.index for x in arrays] + [lookup.position for x in arrays for lookup, *_ in x.starts()]
    batch: dict[int, int] = {}  # the size of each run of axes, by the last of them
    for axis, size in enumerate(sizes.batch):
        if size > 1:
            outer = max(batch, default=None)
            if outer is not None and all(
                at.stride(outer) == size * (at.stride(axis) or 0) for at in positions
            ):
                size *= batch.pop(outer)
            batch[axis] = size

    def steps(position: Index) -> tuple[int, ...]:
        return tuple(position.stride(axis) or 0 for axis in batch)

    def view(x: Placed) -> View:
        starts = tuple(
            Start(indices.index(array), highest, stride, steps(position), position.offset)
            for (array, position), highest, stride in x.starts()
        )
        *_, row, column = x.strides() or ()
        return View(x.array.dtype, steps(x.index), row, column, x.index.offset, starts, x.segment, x.narrowed)

    lhs, rhs, result, *extras = map(view, arrays)
    return Problem(
        *(tuple(batch.values()), sizes.m, sizes.n, sizes.k),
        *(lhs, rhs, result),
        operand_type=dtype,
        exact=is_exact(dot),
        extras=tuple(extras),
        index_types=tuple(x.dtype for x in indices),
    )
