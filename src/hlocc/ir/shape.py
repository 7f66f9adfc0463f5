"""The type of a value: an array, a token, or a tuple of these."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlocc.ir.dtypes import TUPLE, DType


class Shape(NamedTuple):
    dtype: DType
    dims: tuple[int, ...] = ()
    elements: tuple["Shape", ...] = ()

    @staticmethod
    def tuple_of(elements: Iterable["Shape"]) -> "Shape":
        return Shape(TUPLE, (), tuple(elements))

    @property
    def is_tuple(self) -> bool:
        return self.dtype is TUPLE

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        if self.dtype is TUPLE:
            return sum(element.nbytes for element in self.elements)
        return math.prod(self.dims) * self.dtype.itemsize

    def leaves(self) -> list["Shape"]:
        """Returns the arrays and tokens inside, in order, with tuples flattened."""
        if self.dtype is not TUPLE:
            return [self]
        return [leaf for element in self.elements for leaf in element.leaves()]

    def __repr__(self) -> str:
        if self.is_tuple:
            return "(" + ", ".join(map(repr, self.elements)) + ")"
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"


def row_major_strides(dims: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(dims)
    for axis in range(len(dims) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * dims[axis]
    return tuple(strides)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def other_axes(rank: int, *excluded: Sequence[int]) -> tuple[int, ...]:
    """Returns the axes below `rank` that none of the `excluded` lists holds."""
    taken = {axis for axes in excluded for axis in axes}
    return tuple([axis for axis in range(rank) if axis not in taken])
