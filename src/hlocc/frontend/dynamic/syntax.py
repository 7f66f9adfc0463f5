"""What the readers make of bounds, and of ops that give sizes as operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hlocc.errors import InvalidProgramError
from hlocc.frontend import checked
from hlocc.ir import Instruction, Shape, build, dtypes, ops

UNBOUNDED = "dynamic shapes without a bound"


class Bound(int):
    """The largest size of a dynamic axis, or -1 without one. Padding leaves none of these in a module."""

    def __str__(self) -> str:
        return f"<={int(self)}" if self >= 0 else "?"


def bounded_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape.dims) if isinstance(size, Bound)]


def at_bounds(shape: Shape) -> Shape:
    return Shape(shape.dtype, tuple(map(int, shape.dims)), tuple(map(at_bounds, shape.elements)))


def without_bounds(op: ops.Op) -> ops.Op:
    """An op whose attributes the readers took from the sizes of a dynamic shape, with plain numbers."""
    changes: dict[str, Any] = {
        name: tuple(map(int, value))
        for name, value in vars(op).items()
        if type(value) is tuple and Bound in map(type, value)
    }
    return replace(op, **changes) if changes else op


def dimension_size(x: Instruction, axis: int) -> Instruction:
    if isinstance(x.dims[axis], Bound):
        return build.make(ops.GetDimensionSize(axis), x)
    return build.full(Shape(dtypes.S32), x.dims[axis])


def with_sizes(x: Instruction, declared: Shape, sizes: Sequence[Instruction]) -> Instruction:
    """Returns `x` as `declared`. There is a size for each axis, and those of the dynamic ones count."""
    if x.shape != declared or len(sizes) != declared.rank:
        raise InvalidProgramError(f"expected an array like {declared}, and a size for each of its axes")
    for axis in bounded_axes(declared):
        size = build.convert(sizes[axis], dtypes.S32)
        x = checked.instruction("set-dimension-size", declared, [x, size], {"dimension": axis})
    return x


def _pad_to_static(operands: Sequence[Instruction], declared: Shape) -> Instruction:
    [x] = operands
    sizes = [dimension_size(x, axis) for axis in range(x.shape.rank)]
    for axis in bounded_axes(x.shape):
        x = build.make(ops.SetDimensionSize(axis), x, build.full(Shape(dtypes.S32), int(x.dims[axis])))
    return build.pack([x, *sizes])


# Each takes the operands and the declared result.
SIZE_CALLS: dict[str, Callable[[Sequence[Instruction], Shape], Instruction]] = {
    "PadToStatic": _pad_to_static,
    "SliceToDynamic": lambda operands, declared: with_sizes(operands[0], declared, operands[1:]),
}
