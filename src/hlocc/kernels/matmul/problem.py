"""A batched matrix product, described by how it reads and writes its arrays."""

from collections.abc import Iterable, Sequence
from itertools import islice
from math import gcd, prod
from typing import Generic, Literal, NamedTuple, TypeVar

from hlocc.ir import DType, dtypes

T = TypeVar("T")
Side = Literal["lhs", "rhs"]
SIDES: tuple[Side, Side] = ("lhs", "rhs")
OTHER_SIDE: dict[Side, Side] = {"lhs": "rhs", "rhs": "lhs"}
K_AXIS: dict[Side, int] = {"lhs": -1, "rhs": -2}
VECTOR_BYTES = 16  # of a GPU's widest load
_MAX_32_BIT_SPAN = 2**31 - 2**24  # leaves room for the tiles that overhang an edge


class Start(NamedTuple):
    """An index of a dynamic slice or a gather. It is clamped to [0, highest], and moves a view by `stride` a step.

    It is at `offset + sum(b * batch)` in the array of indices that has this `number`.
    """

    number: int
    highest: int
    stride: int
    batch: tuple[int, ...] = ()
    offset: int = 0


class Segment(NamedTuple):
    """K lies in runs of `length`, each `jump` elements further on than if it followed the one before."""

    length: int
    jump: int


class View(NamedTuple):
    """Where a batch of matrices lies: (b..., i, j) is at `offset + sum(b * batch) + i * row + j * column`.

    A view is all that a kernel knows of an operand. So a cast folds into its `dtype` and `narrowed`; transposes,
    reshapes, slices and broadcasts into its strides; and a dynamic slice or a gather into its `starts`.
    """

    dtype: DType
    batch: tuple[int, ...]
    row: int
    column: int
    offset: int = 0
    starts: tuple[Start, ...] = ()
    segment: Segment | None = None  # of an operand whose K is two axes of its array
    narrowed: DType | None = None  # each element is rounded to this type as it is loaded

    @property
    def is_strided(self) -> bool:
        """Whether strides and a fixed offset say where it lies, as a library needs."""
        return not (self.starts or self.segment)

    @property
    def is_full(self) -> bool:
        """Whether each row and each column has elements of its own, unlike those of a broadcast."""
        return bool(self.row and self.column)

    def transposed(self) -> "View":
        return self._replace(row=self.column, column=self.row)

    def strides(self) -> tuple[int, ...]:
        return (*self.batch, self.row, self.column)

    def moves(self) -> tuple[int, ...]:
        """The distances that, beside those between its rows and columns, decide how its elements are aligned."""
        return (self.offset, *self.batch, *(start.stride for start in self.starts), *(self.segment or ()))

    def with_batch_axis(self, stride: int) -> "View":
        starts = tuple(start._replace(batch=(0, *start.batch)) for start in self.starts)
        return self._replace(batch=(stride, *self.batch), starts=starts)

    def span(self, dims: Sequence[int], k: int = 1) -> int:
        """One more than the highest position of an element. `k` is the length of an operand's sums."""
        moved = sum(start.highest * start.stride for start in self.starts)
        if self.segment:
            moved += (k - 1) // self.segment.length * self.segment.jump
        return 1 + self.offset + moved + sum((size - 1) * step for size, step in zip(dims, self.strides()))


class Scale(NamedTuple):
    """An array that dequantizes an operand. It has the operand's axes, with one element for a `group` along K."""

    view: View
    group: int


# What the groups of a grouped product divide among them: the result's rows, or the terms of its sums.
Ragged = Literal["rows", "terms"]


class Problem(NamedTuple):
    """result[b, i, j] = sum over l of lhs[b, i, l] * rhs[b, l, j]. An axis of size 1 has stride 0.

    If it is `ragged`, its one batch axis counts groups, and its first array of indices holds their `bounds`: group b
    has the rows i, or the terms l, from bounds[b] up to bounds[b + 1]. Those after the last group's end at one more
    bound. Ragged rows make up a single matrix, where the product is zero outside the groups.
    """

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    lhs: View
    rhs: View
    result: View
    operand_type: DType  # both operands are converted to it
    exact: bool  # f32 operands may not be shortened to TF32
    extras: tuple[View, ...] = ()  # the epilogue's other inputs, seen as m x n
    scales: tuple[Scale, ...] = ()
    quantized: Side | None = None  # the operand that the scales belong to
    index_types: tuple[DType, ...] = ()  # of the arrays that the views' starts are read from
    ragged: Ragged | None = None

    @property
    def batches(self) -> int:
        return prod(self.batch)

    @property
    def sum_type(self) -> DType:
        return sum_type(self.operand_type)

    @property
    def result_dims(self) -> tuple[int, ...]:
        return (*self.batch, self.m, self.n)

    @property
    def result_size(self) -> int:
        return self.m * self.n if self.ragged == "rows" else prod(self.result_dims)

    def row_tiles(self, rows: int) -> int:
        """At most how many tiles of this height cover a matrix of the result. No tile lies across two groups."""
        parts = self.batches + 1 if self.ragged == "rows" else 1
        return min(self.m, (self.m + parts * (rows - 1)) // rows)

    @property
    def segment_length(self) -> int:
        """The longest runs of K within which neither operand jumps, or 0 if neither ever does."""
        return gcd(*(view.segment.length for view in (self.lhs, self.rhs) if view.segment))

    def view(self, side: Side) -> View:
        return self.lhs if side == "lhs" else self.rhs

    def lies_along_k(self, side: Side) -> bool:
        return self.view(side).strides()[K_AXIS[side]] == 1

    def in_memory_order(self, side: Side, free: T, terms: T) -> tuple[T, T]:
        """Something for each axis of an operand's matrices, with that of the contiguous axis last."""
        return (free, terms) if self.lies_along_k(side) else (terms, free)

    def memory_axes(self, side: Side) -> tuple[list[int], list[int]]:
        """The sizes and the strides of an operand: the batch axes that move it, its starts, and its matrices."""
        view = self.view(side)
        if side == "lhs":
            return self._axes(view, self.in_memory_order(side, (self.m, view.row), (self.k, view.column)))
        return self._axes(view, self.in_memory_order(side, (self.n, view.column), (self.k, view.row)))

    def result_axes(self, view: View) -> tuple[list[int], list[int]]:
        """The same for the result, or one of the extras."""
        return self._axes(view, [(self.m, view.row), (self.n, view.column)])

    def _axes(self, view: View, matrix: Iterable[tuple[int, int]]) -> tuple[list[int], list[int]]:
        axes = [(size, stride) for size, stride in zip(self.batch, view.batch) if stride]
        axes += [*((start.highest + 1, start.stride) for start in view.starts), *matrix]
        return [size for size, _ in axes], [stride for _, stride in axes]

    def dims(self, side: Side, group: int = 1) -> tuple[int, ...]:
        """The sizes of an operand, or of its scale for groups of this length."""
        k = self.k // group
        return (*self.batch, self.m, k) if side == "lhs" else (*self.batch, k, self.n)

    def transposed(self) -> "Problem":
        """The same work with the operands exchanged: C' = B'A'."""
        return self._replace(
            m=self.n,
            n=self.m,
            lhs=self.rhs.transposed(),
            rhs=self.lhs.transposed(),
            result=self.result.transposed(),
            extras=tuple(view.transposed() for view in self.extras),
            scales=tuple(Scale(view.transposed(), group) for view, group in self.scales),
            quantized=OTHER_SIDE[self.quantized] if self.quantized else None,
        )

    def split(self, parts: int) -> "Problem":
        """Split-K into equal parts, as one more batch axis. Operands with segments cannot be split so."""
        k = self.k // parts
        steps = (k * self.lhs.column, k * self.rhs.row, self.result_size)
        views = (self.lhs, self.rhs, self.result._replace(dtype=self.sum_type))
        lhs, rhs, result = (view.with_batch_axis(step) for view, step in zip(views, steps))
        return self._replace(batch=(parts, *self.batch), k=k, lhs=lhs, rhs=rhs, result=result)

    def needs_64_bit_indices(self, split_k: int) -> bool:
        return self.largest_span(split_k) >= _MAX_32_BIT_SPAN

    def largest_span(self, split_k: int) -> int:
        """A bound on the position of any element of any array."""
        spans = [self.view(side).span(self.dims(side), self.k) for side in SIDES]
        spans += [view.span(self.result_dims) for view in (self.result, *self.extras)]
        if self.quantized:
            spans += [view.span(self.dims(self.quantized, group)) for view, group in self.scales]
        return max(spans) * split_k

    def vector_length(self, side: Side, limit: int) -> int:
        """How many neighbours in memory of an operand one aligned load can always take."""
        view, (*_, rows, columns) = self.view(side), self.dims(side)
        if 1 not in (view.row, view.column):
            return 1
        extent, pitch = (columns, view.row) if view.column == 1 else (rows, view.column)
        return gcd(limit, VECTOR_BYTES // view.dtype.itemsize, extent, pitch, *view.moves())


def sum_type(operand_type: DType) -> DType:
    if operand_type.is_integer:
        return dtypes.S32
    return dtypes.F64 if operand_type is dtypes.F64 else dtypes.F32


class Operands(NamedTuple, Generic[T]):
    """Something for each array that problems with one left operand read, in the order of the op's operands."""

    lhs: T
    rhs: Sequence[T]  # one for each problem
    extras: Sequence[T]
    scales: Sequence[T]
    indices: Sequence[T]  # all problems share them

    def flat(self) -> list[T]:
        return [self.lhs, *self.rhs, *self.extras, *self.scales, *self.indices]


def name_operands(problems: Sequence[Problem], values: Iterable[T]) -> Operands[T]:
    """Undoes `Operands.flat`."""
    p, rest = problems[0], iter(values)
    groups = (problems, p.extras, p.scales, p.index_types)
    return Operands(next(rest), *(list(islice(rest, len(group))) for group in groups))


def operand_types(problems: Sequence[Problem]) -> list[DType]:
    p = problems[0]
    return Operands(
        lhs=p.lhs.dtype,
        rhs=[each.rhs.dtype for each in problems],
        extras=[view.dtype for view in p.extras],
        scales=[scale.view.dtype for scale in p.scales],
        indices=p.index_types,
    ).flat()
