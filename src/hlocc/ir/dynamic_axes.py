"""How a program with bounded dynamic shapes takes and gives its arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hlocc.errors import UsageError
from hlocc.ir.shape import Shape

T = TypeVar("T")


class DynamicAxes(NamedTuple):
    """The axes whose size is known only at run time, each as the flat number of its array and its own.

    Arrays are padded to their bounds. Each such axis has its size in an s32 scalar, after all the arrays.
    """

    parameters: tuple[tuple[int, int], ...] = ()
    results: tuple[tuple[int, int], ...] = ()

    def own_parameters(self, parameters: Sequence[T]) -> list[T]:
        """The parameters without the sizes."""
        return list(parameters[: len(parameters) - len(self.parameters)])

    def own_results(self, results: Sequence[T]) -> list[T]:
        return list(results[: len(results) - len(self.results)])

    def of_parameter(self, number: int) -> list[int]:
        return [axis for array, axis in self.parameters if array == number]

    def of_result(self, number: int) -> list[int]:
        return [axis for array, axis in self.results if array == number]

    def fits(self, dims: Sequence[int], number: int, shape: Shape) -> bool:
        """Whether an array of these sizes may be given for a parameter."""
        dynamic = self.of_parameter(number)
        return len(dims) == shape.rank and all(
            size == bound or (size < bound and axis in dynamic)
            for axis, (size, bound) in enumerate(zip(dims, shape.dims))
        )

    def padded(self, arguments: Sequence[Any], parameters: Sequence[Shape]) -> list[Any]:
        """The program's arguments for the caller's. The values of those that get padded keep their type."""
        own = self.own_parameters(parameters)
        if len(arguments) != len(own):
            raise UsageError(f"the program takes {len(own)} arguments, but was given {len(arguments)}")
        padded = list(arguments)
        sizes = {number: np.shape(arguments[number]) for number, _ in self.parameters}
        for number, dims in sizes.items():
            if not self.fits(dims, number, own[number]):
                wanted = describe(own[number], self.of_parameter(number))
                raise UsageError(f"argument {number} must be {wanted}, but has the shape {list(dims)}")
            if dims != own[number].dims:
                values = np.asarray(arguments[number])
                padded[number] = whole = np.zeros(own[number].dims, values.dtype)
                whole[tuple(map(slice, dims))] = values
        return padded + [np.asarray(sizes[number][axis], np.int32) for number, axis in self.parameters]

    def trimmed(self, results: Sequence[T]) -> list[T | np.ndarray]:
        """The caller's results, from the program's."""
        trimmed: list[T | np.ndarray] = list(self.own_results(results))
        for (number, axis), size in zip(self.results, results[len(trimmed) :]):
            trimmed[number] = np.asarray(trimmed[number])[
                (slice(None),) * axis + (slice(int(np.asarray(size))),)
            ]
        return trimmed


def describe(shape: Shape, dynamic: Sequence[int]) -> str:
    """The shape as HLO writes it, such as `f32[<=8,3]`."""
    sizes = (f"<={size}" if axis in dynamic else str(size) for axis, size in enumerate(shape.dims))
    return f"{shape.dtype}[{','.join(sizes)}]"
