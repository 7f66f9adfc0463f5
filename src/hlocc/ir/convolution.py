"""The one descriptor of a convolution, for generated kernels and vendor libraries alike."""

from math import prod
from typing import Any, NamedTuple

from hlocc.ir.dtypes import F32, F64, DType

FORWARD, INPUT_GRADIENT, FILTER_GRADIENT = "forward", "input-gradient", "filter-gradient"


class Axis(NamedTuple):
    """Output `o` and tap `t` meet input `o * stride + t * dilation - pad`, which is zero if there is none."""

    inputs: int
    taps: int
    outputs: int
    stride: int = 1
    dilation: int = 1
    pad: int = 0

    @property
    def reach(self) -> int:
        """The length of padded input that the outputs read."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


class Algorithm(NamedTuple):
    """A library's way to compute a convolution. Without a number, it picks one that fits the scratch."""

    number: int | None
    scratch_bytes: int
    deterministic: bool


class Convolution(NamedTuple):
    """Each kind computes one of three arrays from the other two:

        input   [batch, inputs..., groups * channels]
        filter  [taps..., channels, groups * features]; for a library, [groups * features, taps..., channels]
        output  [batch, outputs..., groups * features]

    The operands are the input and filter, the output and filter, or the input and output.
    """

    kind: str
    dtype: DType
    batch: int
    groups: int
    channels: int
    features: int
    axes: tuple[Axis, ...]
    exact: bool  # f32 products must not be rounded to TF32

    @property
    def input_dims(self) -> tuple[int, ...]:
        return self.batch, *(axis.inputs for axis in self.axes), self.groups * self.channels

    @property
    def filter_dims(self) -> tuple[int, ...]:
        return *(axis.taps for axis in self.axes), self.channels, self.groups * self.features

    @property
    def output_dims(self) -> tuple[int, ...]:
        return self.batch, *(axis.outputs for axis in self.axes), self.groups * self.features

    @property
    def operand_and_result_dims(self) -> tuple[tuple[int, ...], ...]:
        return {
            FORWARD: (self.input_dims, self.filter_dims, self.output_dims),
            INPUT_GRADIENT: (self.output_dims, self.filter_dims, self.input_dims),
            FILTER_GRADIENT: (self.input_dims, self.output_dims, self.filter_dims),
        }[self.kind]

    @property
    def sum_type(self) -> DType:
        return F64 if self.dtype is F64 else F32

    @property
    def pixels(self) -> int:
        """The outputs of one feature, over the whole batch."""
        return prod(self.output_dims[:-1])

    @property
    def patch(self) -> int:
        """How many inputs one output reads."""
        return prod(self.filter_dims[:-1])

    @property
    def rows_and_terms(self) -> tuple[int, int]:
        """M and K of the matrix product that each group of a forward or filter-gradient convolution is."""
        return (self.pixels, self.patch) if self.kind == FORWARD else (self.patch, self.pixels)

    def configuration(self, algorithm: Algorithm) -> dict[str, Any]:
        """All that a library call needs, as JSON data. It is saved and cached whole."""
        plain = {"dtype": self.dtype.name, "axes": [list(axis) for axis in self.axes]}
        return self._asdict() | plain | {"algorithm": list(algorithm)}
