"""Where a loop nest finds an array's elements: a linear function of the digits of its variables.

An access survives any chain of reshapes, transposes, broadcasts and slices that does not cut a digit unevenly.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hlocc.ir.graph import Instruction
from hlocc.ir.shape import row_major_strides

LAYOUT_OPS = ("reshape", "transpose", "broadcast", "slice")


class Digit(NamedTuple):
    """`stride * (variable // unit % size)`."""

    variable: int
    unit: int
    size: int
    stride: int


class Access(NamedTuple):
    """A position in a row-major array: the sum of the digits and the offset."""

    digits: tuple[Digit, ...] = ()
    offset: int = 0

    @staticmethod
    def of(digits: Iterable[Digit], offset: int = 0) -> "Access":
        """The one form that equal accesses share."""
        merged: list[Digit] = []
        for digit in sorted(d for d in digits if d.size > 1 and d.stride):
            last = merged[-1] if merged else None
            if last and digit == (last.variable, last.unit * last.size, digit.size, last.stride * last.size):
                merged[-1] = last._replace(size=last.size * digit.size)
            else:
                merged.append(digit)
        return Access(tuple(merged), offset)

    @staticmethod
    def dense(variables: Sequence[int], dims: Sequence[int]) -> "Access":
        """Of an array whose axes are these variables."""
        return Access.of(Digit(v, 1, n, s) for v, n, s in zip(variables, dims, row_major_strides(dims)))

    @property
    def variables(self) -> frozenset[int]:
        return frozenset(digit.variable for digit in self.digits)

    @property
    def highest(self) -> int:
        return self.offset + sum((digit.size - 1) * digit.stride for digit in self.digits)

    def only(self, *variables: int) -> "Access":
        return Access(tuple(digit for digit in self.digits if digit.variable in variables))

    def renamed(self, place: Callable[[int], tuple[int, int]]) -> "Access":
        """`place` gives the variable that an old one becomes a digit of, and that digit's unit."""
        moved = ((place(d.variable), d) for d in self.digits)
        return Access.of((Digit(v, unit * d.unit, d.size, d.stride) for (v, unit), d in moved), self.offset)


def split(access: Access, dims: Sequence[int]) -> list[Access] | None:
    """The coordinate along each of `dims`, if each is an access too."""
    coordinates, digits, offset = [], list(access.digits), access.offset
    for size in reversed(dims):
        inside, above = [], []
        for variable, unit, count, stride in digits:
            if stride % size == 0:
                above.append(Digit(variable, unit, count, stride // size))
            elif stride * (count - 1) < size:
                inside.append(Digit(variable, unit, count, stride))
            elif size % stride == 0 and count % (low := size // stride) == 0:
                inside.append(Digit(variable, unit, low, stride))
                above.append(Digit(variable, unit * low, count // low, 1))
            else:
                return None
        coordinates.append(Access.of(inside, offset % size))
        if coordinates[-1].highest >= size:
            return None
        digits, offset = above, offset // size
    return coordinates[::-1]


def join(coordinates: Sequence[Access], dims: Sequence[int]) -> Access:
    parts = list(zip(coordinates, row_major_strides(dims)))
    digits = (d._replace(stride=d.stride * stride) for part, stride in parts for d in part.digits)
    return Access.of(digits, sum(part.offset * stride for part, stride in parts))


def of_operand(inst: Instruction, access: Access) -> Access | None:
    """Where a layout op takes the elements at `access` from."""
    if inst.opcode == "reshape":
        return access
    at = split(access, inst.dims) if inst.opcode in LAYOUT_OPS else None
    if at is None:
        return None
    source, attrs = inst.operands[0], inst.attrs
    if inst.opcode == "transpose":
        at = [at[attrs["dimensions"].index(axis)] for axis in range(len(at))]
    elif inst.opcode == "broadcast":
        at = [at[axis] if size > 1 else Access() for axis, size in zip(attrs["dimensions"], source.dims)]
    else:
        at = [
            Access.of((d._replace(stride=d.stride * step) for d in a.digits), a.offset * step + start)
            for a, start, step in zip(at, attrs["starts"], attrs["strides"])
        ]
    return join(at, source.dims)


def of_result(inst: Instruction, access: Access) -> Access | None:
    """Where a layout op that keeps each element exactly once puts those at `access`."""
    source = inst.operands[0]
    if inst.opcode not in ("reshape", "transpose", "broadcast") or inst.shape.size != source.shape.size:
        return None
    if inst.opcode == "reshape":
        return access
    at, axes = split(access, source.dims), inst.attrs["dimensions"]
    if at is None:
        return None
    if inst.opcode == "transpose":
        return join([at[axis] for axis in axes], inst.dims)
    return join([at[axes.index(a)] if a in axes else Access() for a in range(inst.shape.rank)], inst.dims)


def behind_layout(inst: Instruction, access: Access) -> tuple[Instruction, Access]:
    """The earliest array that holds the same elements."""
    while (earlier := of_operand(inst, access)) is not None:
        inst, access = inst.operands[0], earlier
    return inst, access
