"""Follows a batch of matrices back through the ops that only move data."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from hlocc.ir import DType, Instruction, dtypes, ops
from hlocc.ir.shape import other_axes
from hlocc.kernels.matmul.problem import Segment
from hlocc.loops import index as ix
from hlocc.loops.elements import paired_coordinates
from hlocc.loops.index import Index
from hlocc.loops.moves import coordinates, operand_position

MOVES = ("reshape", "transpose", "slice", "broadcast")
WINDOWS = ("dynamic-slice", "gather")
SEGMENT_GRAIN = 32  # a segment is a multiple of this, so that no step of a kernel lies across two
_INDEX_TYPES = (dtypes.S32, dtypes.U32, dtypes.S64)


class Lookup(NamedTuple):
    """An index that is known only at run time: an element of an array of integers."""

    array: Instruction
    position: Index = ix.ZERO


class Placed(NamedTuple):
    """Matrices of shape `dims` in an array. `index` is an element's position, with a variable for each axis."""

    array: Instruction
    dims: tuple[int, ...]
    index: Index  # type: ignore[assignment]
    lookups: tuple[Lookup, ...] = ()  # what the index's loaded atoms stand for
    narrowed: DType | None = None  # the type that the array's elements are still to be rounded to
    segment: Segment | None = None  # what `index` leaves out of the position

    @staticmethod
    def of(array: Instruction, groups: Sequence[Sequence[int]]) -> "Placed":
        """A whole array, with one axis for each group of its dimensions."""
        return Placed(array, *_grouped(array.dims, tuple(map(tuple, groups))))

    def within(self, array: Instruction) -> "Placed":
        """The same positions in another array."""
        return self._replace(array=array)

    def before(self) -> "Placed | None":
        """The same elements in the array's operand, if the array is one of the `MOVES`."""
        if self.array.opcode not in MOVES:
            return None
        index = operand_position(self.array, self.index)
        return None if index.is_large() else self._replace(array=self.array.operands[0], index=index)

    def before_window(self) -> "Placed | None":
        """The same elements in the array's operand, if the array is one of the `WINDOWS`."""
        window, (whole, *indices) = self.array, self.array.operands
        if not isinstance(op := window.op, ops.Gather):
            return self.in_slot(whole, indices)
        at, [table] = coordinates(self.index, window.dims), indices
        batch = [at[axis] for axis in other_axes(len(at), op.offset_dims)]
        places = [
            [*batch[: op.index_vector_dim], ix.ZERO.plus(entry), *batch[op.index_vector_dim :]]
            for entry in range(len(op.start_index_map))
        ]
        kept = other_axes(whole.shape.rank, op.collapsed_slice_dims, op.operand_batching_dims)
        inside = dict(zip(kept, (at[axis] for axis in op.offset_dims)))
        paired = op.operand_batching_dims, op.start_indices_batching_dims
        inside |= paired_coordinates(*paired, op.index_vector_dim, batch)
        starts = {
            axis: Lookup(table, ix.join(at, table.dims)) for axis, at in zip(op.start_index_map, places)
        }
        return self._moved(whole, inside, op.slice_sizes, starts)

    def in_slot(self, whole: Instruction, starts: Sequence[Instruction]) -> "Placed | None":
        """The same elements in an array of which this one is the dynamic slice at `starts`."""
        inside = dict(enumerate(coordinates(self.index, self.array.dims)))
        return self._moved(whole, inside, self.array.dims, dict(enumerate(map(Lookup, starts))))

    def _moved(
        self, whole: Instruction, inside: dict[int, Index], sizes: Sequence[int], starts: dict[int, Lookup]
    ) -> "Placed | None":
        at, lookups = [inside.get(axis, ix.ZERO) for axis in range(whole.shape.rank)], list(self.lookups)
        for axis, start in starts.items():
            if highest := whole.dims[axis] - sizes[axis]:
                at[axis] = at[axis].plus(ix.loaded(len(lookups), highest))
                lookups.append(start)
        if any(lookup.array.dtype not in _INDEX_TYPES for lookup in lookups):
            return None
        return self._replace(array=whole, index=ix.join(at, whole.dims), lookups=tuple(lookups))

    def in_segments(self, axis: int) -> "Placed":
        """The same matrices, with a `segment` if this axis of theirs is made of two of the array's."""
        along = ix.variable(axis % len(self.dims), self.dims[axis])
        for atom, jump in self.index.terms:
            if atom.inner == along and atom.number % SEGMENT_GRAIN == 0 and jump > 0:
                index = self.index.plus(Index(((atom, jump),)), -1)
                return self._replace(index=index, segment=Segment(atom.number, jump))
        return self

    def starts(self) -> list[tuple[Lookup, int, int]]:
        """Each index that moves the matrices, with its highest value and its stride."""
        terms = self.index.terms if self.lookups else ()
        return [
            (self.lookups[atom.number], atom.high, step) for atom, step in terms if atom.kind == ix.LOADED
        ]

    def strides(self) -> tuple[int, ...] | None:
        """The stride of each axis, if there is one, and the starts are the same throughout a matrix."""
        rank = len(self.dims)
        if self.lookups and any(
            lookup.position.strides(rank - 2) is None or step < 0 for lookup, _, step in self.starts()
        ):
            return None
        return _strides(self.index, rank)

    @property
    def is_plain(self) -> bool:
        """Whether the matrices are read at fixed strides, and as they are."""
        return not (self.lookups or self.segment or self.narrowed)

    def is_matrix(self) -> bool:
        """Whether each axis has a stride, and rows or columns are contiguous."""
        strides = self.strides()
        return strides is not None and (1 in strides[-2:] or self.dims[-2:] == (1, 1))

    def is_full(self) -> bool:
        """Whether each row and each column has elements of its own, unlike those of a broadcast."""
        varying = {atom.number for atom, _ in self.index.terms if atom.kind == ix.VARIABLE}
        return all(axis in varying or self.dims[axis] == 1 for axis in range(len(self.dims))[-2:])


@lru_cache(maxsize=1 << 10)
def _grouped(dims: tuple[int, ...], groups: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], Index]:
    """The size of each group of dimensions, and an element's position by a variable for each."""
    sizes = [tuple(dims[axis] for axis in group) for group in groups]
    at: dict[int, Index] = {}
    for number, group in enumerate(groups):
        at.update(zip(group, ix.split(ix.variable(number, prod(sizes[number])), sizes[number])))
    return tuple(map(prod, sizes)), ix.join([at[axis] for axis in sorted(at)], dims)


@lru_cache(maxsize=1 << 12)
def _strides(index: Index, rank: int) -> tuple[int, ...] | None:
    return Index(tuple(term for term in index.terms if term[0].kind != ix.LOADED)).strides(rank)
