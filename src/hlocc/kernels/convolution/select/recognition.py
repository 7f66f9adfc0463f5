"""Reads a general convolution as a forward one, or as the gradient of its input or its filter."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.convolution import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, Axis, Convolution
from hlocc.kernels.convolution.tuning import MIN_CHANNELS

_MIN_WORK_FOR_TF32 = 1 << 22  # multiply-adds; below this it would lose digits and gain no time


class Call(NamedTuple):
    """A convolution, with operands in the descriptor's layouts."""

    convolution: Convolution
    first: Instruction
    second: Instruction


def padded(x: Instruction, edges: Sequence[tuple[int, int]], gaps: Sequence[int] = ()) -> Instruction:
    """Adds zeros around and between the elements of the leading axes. A negative edge cuts."""
    rest = x.shape.rank - len(edges)
    low, high = (tuple(edge[side] for edge in edges) + (0,) * rest for side in (0, 1))
    interior = (*gaps, *[0] * (x.shape.rank - len(gaps)))
    if not any(low + high + interior):
        return x
    return build.make(ops.Pad(low, high, interior), x, build.full(Shape(x.dtype), 0))


def flipped(x: Instruction, axes: Sequence[int]) -> Instruction:
    axes = tuple(axis for axis in axes if x.dims[axis] > 1)
    return build.make(ops.Reverse(axes), x) if axes else x


def is_filter_gradient(inst: Instruction) -> bool:
    """Whether it looks like one: autodiff exchanges batch and feature, and slides a window as large as an image."""
    op = inst.op_as(ops.Convolution)
    labels, groups, window = op.dim_labels, op.feature_group_count, prod(w.size for w in op.window)
    outputs = prod(inst.dims[axis] for axis in labels.output_spatial)
    if op.batch_group_count > 1:
        return True
    if groups > 1:  # as `vmap` makes of a gradient: one group for each example
        return window >= 16 * outputs and inst.dims[labels.output_feature] >= 8 * groups
    is_exchanged = labels.input_batch > labels.input_feature
    return 4 * window >= outputs if is_exchanged else window > 256 * outputs


def channels_last(inst: Instruction) -> list[tuple[int, ...]]:
    """The order of axes that needs no transpose, for each operand and the result.

    A filter keeps its order, since each method prepares it in another way. So does an image of few channels.
    """
    labels = inst.op_as(ops.Convolution).dim_labels
    image = kernel = result = tuple(range(inst.shape.rank))
    if is_filter_gradient(inst):
        image = (labels.input_feature, *labels.input_spatial, labels.input_batch)
        kernel = (labels.kernel_input, *labels.kernel_spatial, labels.kernel_output)
    else:
        image = (labels.input_batch, *labels.input_spatial, labels.input_feature)
        result = (labels.output_batch, *labels.output_spatial, labels.output_feature)
    arrays = zip((*inst.operands, inst), (image, kernel, result))
    return [order if x.dims[order[-1]] >= MIN_CHANNELS else tuple(sorted(order)) for x, order in arrays]


def recognize(inst: Instruction) -> tuple[Call, tuple[int, ...]]:
    """The call, and the axis of `inst` that each axis of the call's result is."""
    op = inst.op_as(ops.Convolution)
    (image, kernel), labels, window = inst.operands, op.dim_labels, op.window
    groups = op.batch_group_count * op.feature_group_count
    work = inst.shape.size * kernel.shape.size // kernel.dims[labels.kernel_output]
    exact = op.precision != "default" or work < _MIN_WORK_FOR_TF32
    dtype = image.dtype if image.dtype is kernel.dtype else dtypes.F32
    image, kernel = build.convert(image, dtype), build.convert(kernel, dtype)
    kernel = flipped(kernel, [axis for axis, w in zip(labels.kernel_spatial, window) if w.reversed])
    outputs = [inst.dims[axis] for axis in labels.output_spatial]
    gaps = [0, *(w.base_dilation - 1 for w in window)]

    def described(kind: str, x: Instruction, features: int, axes: list[Axis]) -> Convolution:
        sizes = x.dims[0], groups, x.dims[-1] // groups, features // groups
        return Convolution(kind, dtype, *sizes, tuple(axes), exact)

    if is_filter_gradient(inst):
        x = build.transpose(image, (labels.input_feature, *labels.input_spatial, labels.input_batch))
        x = padded(_groups_last(x, op.feature_group_count), (), gaps)
        y = build.transpose(kernel, (labels.kernel_input, *labels.kernel_spatial, labels.kernel_output))
        axes = [
            Axis(n, taps, w.size, w.window_dilation, w.stride, w.low)
            for n, taps, w in zip(x.dims[1:], outputs, window)
        ]
        order = (*labels.output_spatial, labels.output_batch, labels.output_feature)
        return Call(described(FILTER_GRADIENT, x, y.dims[-1], axes), x, y), order

    x = build.transpose(image, (labels.input_batch, *labels.input_spatial, labels.input_feature))
    weights = build.transpose(kernel, (*labels.kernel_spatial, labels.kernel_input, labels.kernel_output))
    order, rank = (labels.output_batch, *labels.output_spatial, labels.output_feature), len(window)
    if any(gaps) and all(w.stride == 1 for w in window):
        axes = [
            Axis(
                n, w.size, given, w.base_dilation, w.window_dilation, (w.size - 1) * w.window_dilation - w.low
            )
            for n, given, w in zip(outputs, x.dims[1:], window)
        ]
        sizes = x.dims[0], groups, weights.dims[-1] // groups, x.dims[-1] // groups
        convolution = Convolution(INPUT_GRADIENT, dtype, *sizes, tuple(axes), exact)
        return Call(convolution, x, transposed_filter(flipped(weights, range(rank)), groups)), order
    x = padded(x, (), gaps)
    axes = [
        Axis(n, w.size, count, w.stride, w.window_dilation, w.low)
        for n, count, w in zip(x.dims[1:], outputs, window)
    ]
    return Call(described(FORWARD, x, weights.dims[-1], axes), x, weights), order


def _groups_last(x: Instruction, groups: int) -> Instruction:
    """Moves the groups from the start of the first axis to the start of the last."""
    if groups == 1:
        return x
    batch, rank = x.dims[0] // groups, x.shape.rank
    moved = build.transpose(build.reshape(x, (groups, batch, *x.dims[1:])), (*range(1, rank), 0, rank))
    return build.reshape(moved, (batch, *x.dims[1:-1], groups * x.dims[-1]))


def transposed_filter(weights: Instruction, groups: int) -> Instruction:
    """Exchanges the channels and the features of each group."""
    *taps, channels, features = weights.dims
    rank = len(taps)
    split = build.reshape(weights, (*taps, channels, groups, features // groups))
    turned = build.transpose(split, (*range(rank), rank + 2, rank + 1, rank))
    return build.reshape(turned, (*taps, features // groups, groups * channels))


def without_input_gradient(call: Call) -> Call:
    """The same call, but an input gradient as a forward convolution over inserted zeros."""
    c, upstream, weights = call
    if c.kind != INPUT_GRADIENT:
        return call
    upstream = padded(upstream, (), [0, *(axis.stride - 1 for axis in c.axes)])
    axes = tuple(
        Axis(size, a.taps, a.inputs, 1, a.dilation, (a.taps - 1) * a.dilation - a.pad)
        for size, a in zip(upstream.dims[1:], c.axes)
    )
    forward = c._replace(kind=FORWARD, channels=c.features, features=c.channels, axes=axes)
    return Call(forward, upstream, flipped(transposed_filter(weights, c.groups), range(len(axes))))
