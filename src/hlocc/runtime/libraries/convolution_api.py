"""What the bindings of cuDNN and MIOpen share. Both describe arrays as NCHW, and ours lie as NHWC."""

import abc
from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p
from typing import Any, ClassVar, NamedTuple

from hlocc.errors import DeviceError
from hlocc.ir.convolution import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, Convolution
from hlocc.ir.shape import row_major_strides
from hlocc.runtime.libraries.search import open_library

# Which of the input, the filter and the output are each kind's two operands and its result.
ROLES = {FORWARD: (0, 1, 2), INPUT_GRADIENT: (2, 1, 0), FILTER_GRADIENT: (0, 2, 1)}


class Offer(NamedTuple):
    number: int
    scratch_bytes: int


def integers(values: Sequence[int]) -> Any:
    return (c_int * len(values))(*values)


def stored_dims(c: Convolution) -> list[tuple[int, ...]]:
    """The dimensions of the input, the filter and the output, as they lie in memory."""
    return [c.input_dims, (c.filter_dims[-1], *c.filter_dims[:-1]), c.output_dims]


def channels_second(dims: Sequence[int]) -> tuple[Any, Any]:
    """The sizes and strides of a row-major array, with its last axis named second."""
    strides = row_major_strides(dims)
    return integers([dims[0], dims[-1], *dims[1:-1]]), integers([strides[0], 1, *strides[1:-1]])


def window_of(c: Convolution) -> tuple[Any, ...]:
    """The count of spatial axes, then their padding, strides and dilations."""
    return len(c.axes), *(
        integers([getattr(axis, key) for axis in c.axes]) for key in ("pad", "stride", "dilation")
    )


class Problem(abc.ABC):
    """One convolution's descriptors. They last as long as the device."""

    @abc.abstractmethod
    def offers(self) -> list[Offer]:
        """The algorithms that apply, best first by the library's estimate."""

    def prepare(self, number: int) -> None:  # noqa: B027
        """Does what `launch` must not, such as compiling."""

    @abc.abstractmethod
    def launch(self, number: int, arrays: Sequence[c_void_p], scratch: c_void_p, scratch_bytes: int) -> None:
        """Queues the convolution. `arrays` are the two operands and the result."""


class Library(abc.ABC):
    title: ClassVar[str]
    prefix: ClassVar[str]
    files: ClassVar[tuple[str, ...]]
    last_resorts: ClassVar[tuple[int, ...]] = ()  # algorithms that generated kernels always beat

    def __init__(self, vendor: str) -> None:
        self.functions = open_library(vendor, *self.files)
        self.handle = self.create("")

    def status(self, name: str, *args: Any) -> int:
        try:
            return int(getattr(self.functions, self.prefix + name)(*args))
        except AttributeError:
            raise DeviceError(f"this {self.title} is too old: it lacks {self.prefix}{name}") from None

    def call(self, name: str, *args: Any) -> None:
        if status := self.status(name, *args):
            raise DeviceError(f"{self.prefix}{name} failed with status {status}")

    def create(self, kind: str) -> c_void_p:
        made = c_void_p()
        self.call(f"Create{kind}", byref(made))
        return made

    @abc.abstractmethod
    def version(self) -> str: ...

    @abc.abstractmethod
    def problem(self, c: Convolution, deterministic: bool) -> Problem: ...
