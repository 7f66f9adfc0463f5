"""Convolutions and their gradients. They are written channels-last, which the kernels and libraries take."""

from collections.abc import Sequence
from dataclasses import dataclass

from hlocc.errors import UnsupportedError
from hlocc.ir import Shape, ops
from hlocc.ir.array import Array, make
from hlocc.ir.attributes import ConvDims, WindowDim
from hlocc.pytorch.lowerings.products import precision
from hlocc.pytorch.lowerings.table import Call, lowers, per_axis, widened


@dataclass
class _Layer:
    """The three products of one convolution, on tensors in PyTorch's order of axes.

    A transposed convolution is the same layer with its input and its output exchanged.
    """

    call: Call
    input_dims: tuple[int, ...]
    weight_dims: tuple[int, ...]
    output_dims: tuple[int, ...]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def __post_init__(self) -> None:
        if 0 in (*self.input_dims, *self.weight_dims, *self.output_dims):
            raise UnsupportedError("one of its tensors is empty")
        rank = len(self.weight_dims) - 2
        self._spatial, self._last = tuple(range(1, rank + 1)), rank + 1
        steps = (per_axis(values, rank) for values in (self.stride, self.padding, self.dilation))
        self._axes = list(zip(self.input_dims[2:], self.weight_dims[2:], self.output_dims[2:], *steps))

    def _convolve(
        self, x: Array, y: Array, labels: ConvDims, window: list[WindowDim], **groups: int
    ) -> Array:
        exactness = precision(x.dtype, self.call.settings.tf32_convolutions)
        op = ops.Convolution(labels, tuple(window), precision=exactness, **groups)
        return make(op, x.move_axis(1, -1), y.move_axis(1, -1), shape=Shape(x.dtype)).move_axis(-1, 1)

    def forward(self, x: Array, weight: Array) -> Array:
        spatial, last = self._spatial, self._last
        window = [
            WindowDim(taps, stride, pad, (outputs - 1) * stride + (taps - 1) * gap + 1 - inputs - pad, 1, gap)
            for inputs, taps, outputs, stride, pad, gap in self._axes
        ]
        labels = ConvDims(0, last, spatial, last, 0, spatial, 0, last, spatial)
        return self._convolve(x, weight, labels, window, feature_group_count=self.groups)

    def input_gradient(self, upstream: Array, weight: Array) -> Array:
        spatial, last, window = self._spatial, self._last, []
        for inputs, taps, outputs, stride, pad, gap in self._axes:
            low, high = (taps - 1) * gap - pad, inputs + pad - 1 - (outputs - 1) * stride
            window.append(WindowDim(taps, 1, low, high, stride, gap))
        features, channels, *sizes = weight.dims
        if self.groups > 1:
            by_group = weight.reshape([self.groups, features // self.groups, channels, *sizes])
            weight = by_group.move_axis(0, 1).reshape(
                [features // self.groups, self.groups * channels, *sizes]
            )
        labels = ConvDims(0, last, spatial, 0, last, spatial, 0, last, spatial)
        flipped = weight.flip(*range(2, weight.rank))
        return self._convolve(upstream, flipped, labels, window, feature_group_count=self.groups)

    def weight_gradient(self, x: Array, upstream: Array) -> Array:
        spatial, last = self._spatial, self._last
        window = [
            WindowDim(
                outputs, gap, pad, (outputs - 1) * stride + (taps - 1) * gap + 1 - inputs - pad, 1, stride
            )
            for inputs, taps, outputs, stride, pad, gap in self._axes
        ]
        labels = ConvDims(last, 0, spatial, 0, last, spatial, last, 0, spatial)
        return self._convolve(x, upstream, labels, window, batch_group_count=self.groups)


@lowers("convolution _convolution")
def convolution(
    call: Call,
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *_: bool,
) -> Array:
    steps = stride, padding, dilation, groups
    if transposed:
        y = _Layer(call, call.out.dims, weight.dims, x.dims, *steps).input_gradient(x, weight)
    else:
        y = _Layer(call, x.dims, weight.dims, call.out.dims, *steps).forward(x, weight)
    return y if bias is None else widened(y) + widened(bias).broadcast(y.dims, [1])


@lowers("convolution_backward")
def convolution_backward(
    call: Call,
    upstream: Array,
    x: Array,
    weight: Array,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> list[Array]:
    """Gives all three gradients. Those that nobody reads never reach the module."""
    steps = stride, padding, dilation, groups
    of_bias = widened(upstream).sum(0, *range(2, upstream.rank))
    if transposed:
        layer = _Layer(call, upstream.dims, weight.dims, x.dims, *steps)
        return [layer.forward(upstream, weight), layer.weight_gradient(upstream, x), of_bias]
    layer = _Layer(call, x.dims, weight.dims, upstream.dims, *steps)
    return [layer.input_gradient(upstream, weight), layer.weight_gradient(x, upstream), of_bias]
