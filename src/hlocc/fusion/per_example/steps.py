"""What one example goes through, as plain data. Numbers of nodes refer to the one list of its kernel."""

from math import prod
from typing import NamedTuple

from hlocc.fusion.kernel import BATCH, COLUMN, ROW, Store
from hlocc.fusion.per_example.ops import Routine
from hlocc.ir import DType
from hlocc.ir.shape import row_major_strides

# The variables of indices. Examples are a fused kernel's columns, which a vector's lanes run along.
ELEMENT, TERM, EXAMPLE = BATCH, ROW, COLUMN
LOCAL = "local"  # the op of a node that loads from the slot in its attribute
_MIN_PADDED_ROW = 8


class Slot(NamedTuple):
    """The place of one example's part of an array: a register, or memory from `offset` bytes on."""

    dtype: DType
    dims: tuple[int, ...]
    is_uniform: bool  # whether all examples hold the same
    is_register: bool
    offset: int = 0

    @property
    def padded_dims(self) -> tuple[int, ...]:
        """Long rows get an odd pitch, which spreads a column over the banks of LDS or the sets of a cache."""
        *leading, last = self.dims or (1,)
        return (*leading, last | 1) if prod(leading) > 1 and last >= _MIN_PADDED_ROW else self.dims

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(row_major_strides(self.padded_dims))

    @property
    def extent(self) -> int:
        return prod(self.padded_dims)

    @property
    def nbytes(self) -> int:
        return 0 if self.is_register else self.extent * self.dtype.itemsize


class Stage(NamedTuple):
    """Runs the stores for each of `size` elements. Their buffers are slots, or the kernel's if it `is_output`."""

    size: int
    stores: tuple[Store, ...]
    terms: int = 0  # of the reduction whose results it stores
    is_update: bool = False  # whether the slot keeps its other elements
    is_serial: bool = False  # whether two elements may go to one place
    is_output: bool = False


class Vote(NamedTuple):
    """Sets a register to whether a node is true for some example of the wave or vector."""

    wish: int
    slot: int


class Call(NamedTuple):
    """Runs a routine at each index of the first `batch_rank` axes of its slots."""

    routine: Routine
    slots: tuple[int, ...]
    batch_rank: int


class Repeat(NamedTuple):
    """Runs the body so many `trips`, or else while the node `test` holds after the steps of the condition."""

    body: tuple["Step", ...]
    trips: int | None
    condition: tuple["Step", ...]
    test: int | None
    # For each piece of state, the slots of its value before the loop, in a trip, and after one. They share a place.
    state: tuple[tuple[int, int, int], ...]


Step = Stage | Vote | Call | Repeat
