"""The checks that shape rules share. Each raises InvalidProgramError."""

from collections.abc import Sequence

from hlocc.errors import InvalidProgramError
from hlocc.ir.attributes import WindowDim
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation
from hlocc.ir.ops.base import Shapes
from hlocc.ir.shape import Shape


def require(holds: bool, message: str) -> None:
    if not holds:
        raise InvalidProgramError(message)


def require_axes(axes: Sequence[int], rank: int, what: str) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise InvalidProgramError(f"{what} {list(axes)} must be distinct axes of an array of rank {rank}")


def require_per_axis(operand: Shape, *lists: Sequence[object]) -> None:
    if any(len(values) != operand.rank for values in lists):
        raise InvalidProgramError(f"expected one entry for each axis of {operand}")


def same_dims(shapes: Shapes) -> tuple[int, ...]:
    for shape in shapes:
        if shape.dims != shapes[0].dims:
            raise InvalidProgramError(f"operands {shapes[0]} and {shape} differ in size")
    return shapes[0].dims


def same_dtype(shapes: Shapes) -> DType:
    for shape in shapes:
        if shape.dtype is not shapes[0].dtype:
            raise InvalidProgramError(f"operands {shapes[0]} and {shape} differ in element type")
    return shapes[0].dtype


def one_or_tuple(shapes: Shapes) -> Shape:
    return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)


def result_of(callee: Computation, arguments: Shapes) -> Shape:
    """Returns what `callee` gives for these arguments."""
    expected = [parameter.shape for parameter in callee.parameters]
    if expected != list(arguments):
        raise InvalidProgramError(f"{callee.name} takes {expected}, but is given {list(arguments)}")
    return callee.root.shape


def combined_types(combiner: Computation, count: int) -> list[DType]:
    """Returns the types of a combiner, which takes two sets of `count` scalars and gives one."""
    results = combiner.root.shape.leaves()
    if len(results) != count or any(result.dims for result in results):
        raise InvalidProgramError(f"{combiner.name} must return {count} scalar(s)")
    result_of(combiner, results * 2)
    return [result.dtype for result in results]


def window_counts(operand: Shape, window: Sequence[WindowDim]) -> tuple[int, ...]:
    """Returns the number of windows along each axis."""
    require(
        all(w.size >= 0 and min(w.stride, w.base_dilation, w.window_dilation) > 0 for w in window),
        "window sizes, strides and dilations must be positive",
    )
    require_per_axis(operand, window)
    return tuple(w.output_size(size) for size, w in zip(operand.dims, window))
