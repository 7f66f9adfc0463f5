"""A layout: the order in which an array's elements lie in memory.

It is stated on row-major positions and not on axes, so a reshape keeps it. [N, C, H, W] with its channels last has
the same layout as the [N, groups, C / groups * H * W] that a group norm makes of it.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from hlocc.ir import Instruction, build
from hlocc.ir.shape import row_major_strides


class Digit(NamedTuple):
    """`position // unit % size`, of a row-major position."""

    unit: int
    size: int


class Piece(NamedTuple):
    """`coordinate // unit % size`, along one axis."""

    axis: int
    unit: int
    size: int


Layout = tuple[Digit, ...]  # outermost first
ROW_MAJOR: Layout = ()


def from_pieces(pieces: Iterable[Piece], dims: Sequence[int]) -> Layout:
    strides, digits = row_major_strides(dims), list[Digit]()
    for axis, unit, size in (piece for piece in pieces if piece.size != 1):
        unit *= strides[axis]
        if digits and digits[-1].unit == unit * size:
            size *= digits.pop().size
        digits.append(Digit(unit, size))
    return tuple(digits) if len(digits) > 1 else ROW_MAJOR


def from_axes(order: Iterable[int], dims: Sequence[int]) -> Layout:
    return from_pieces((Piece(axis, 1, dims[axis]) for axis in order), dims)


def to_pieces(layout: Layout, dims: Sequence[int]) -> list[Piece] | None:
    """The digits, cut where axes meet, or None if one is cut unevenly. Axes of size one have no piece."""
    pieces = []
    for unit, size in layout or [Digit(1, prod(dims))]:
        for axis, stride in enumerate(row_major_strides(dims)):
            low, high = max(unit, stride), min(unit * size, stride * dims[axis])
            if low < high:
                if low % unit or low % stride or high % low or unit * size % high:
                    return None
                pieces.append(Piece(axis, low // stride, high // low))
    return pieces


def to_axes(layout: Layout, dims: Sequence[int]) -> list[int] | None:
    """The order of the axes, if none of them is cut. One of size one stays beside a neighbour."""
    pieces = to_pieces(layout, dims)
    if pieces is None or any(piece.size != dims[piece.axis] for piece in pieces):
        return None
    order = [piece.axis for piece in pieces]
    last = max(order, default=-1)
    for axis in reversed(range(last)):
        if axis not in order:
            order.insert(order.index(axis + 1), axis)
    end = order.index(last) + 1 if order else 0
    order[end:end] = range(last + 1, len(dims))
    return order


def restricted(
    layout: Layout, dims: Sequence[int], axes: Mapping[int, int], new_dims: Sequence[int]
) -> Layout | None:
    """The same order in an array that has only some of the `axes`, under other numbers."""
    if (pieces := to_pieces(layout, dims)) is None:
        return None
    return from_pieces(
        (piece._replace(axis=axes[piece.axis]) for piece in pieces if piece.axis in axes), new_dims
    )


def stored(x: Instruction, layout: Layout) -> Instruction:
    """An array as it lies in memory."""
    digits = sorted(layout, reverse=True)
    order = [digits.index(digit) for digit in layout]
    return build.transpose(build.reshape(x, [digit.size for digit in digits]), order) if layout else x


def restored(x: Instruction, layout: Layout, dims: Sequence[int]) -> Instruction:
    """Undoes `stored`."""
    if layout:
        order = [layout.index(digit) for digit in sorted(layout, reverse=True)]
        x = build.transpose(build.reshape(x, [digit.size for digit in layout]), order)
    return build.reshape(x, dims)
