"""Follows a batch of matrices back through the ops that only move data."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from hlocc.ir import Instruction
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.moves import operand_position

MOVES = ("reshape", "transpose", "slice", "broadcast")


class Placed(NamedTuple):
    """Matrices of shape `dims` in an array. `index` is an element's position, with a variable for each axis."""

    array: Instruction
    dims: tuple[int, ...]
    index: Index  # type: ignore[assignment]

    @staticmethod
    def of(array: Instruction, groups: Sequence[Sequence[int]]) -> "Placed":
        """A whole array, with one axis for each group of its dimensions."""
        sizes = [tuple(array.dims[axis] for axis in group) for group in groups]
        at: dict[int, Index] = {}
        for number, group in enumerate(groups):
            at.update(zip(group, ix.split(ix.variable(number, prod(sizes[number])), sizes[number])))
        return Placed(array, tuple(map(prod, sizes)), ix.join([at[axis] for axis in sorted(at)], array.dims))

    def within(self, array: Instruction) -> "Placed":
        """The same positions in another array."""
        return Placed(array, self.dims, self.index)

    def before(self) -> "Placed | None":
        """The same elements in the array's operand, if the array is one of the `MOVES`."""
        if self.array.opcode not in MOVES:
            return None
        index = operand_position(self.array, self.index)
        return None if index.is_large() else Placed(self.array.operands[0], self.dims, index)

    def strides(self) -> tuple[int, ...] | None:
        return self.index.strides(len(self.dims))

    def is_matrix(self) -> bool:
        """Whether each axis has a stride, and rows or columns are contiguous."""
        strides = self.strides()
        return strides is not None and (1 in strides[-2:] or self.dims[-2:] == (1, 1))

    def is_full(self) -> bool:
        """Whether each row and each column has elements of its own, unlike those of a broadcast."""
        varying = {atom.number for atom, _ in self.index.terms if atom.kind == ix.VARIABLE}
        return all(axis in varying or self.dims[axis] == 1 for axis in range(len(self.dims))[-2:])
