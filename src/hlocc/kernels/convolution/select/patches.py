"""Any convolution of any type as a product of the kernel with the image's patches."""

from hlocc.ir import DType, Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, index_type, iota
from hlocc.ir.attributes import WindowDim
from hlocc.ir.convolution import FORWARD, INPUT_GRADIENT
from hlocc.ir.shape import inverse, other_axes
from hlocc.kernels.convolution.select.recognition import Call, flipped, padded


def as_dot(call: Call, result_type: DType, precision: ops.Precision) -> Instruction:
    """A convolution of one group, with the channels last in its patches. An input's gradient must have one tap."""
    (c, first, second), rank = call, len(call.convolution.axes)
    pixels, last = tuple(range(rank + 1)), (rank + 1,)

    def dot(x: Instruction, x_axes: tuple[int, ...], y: Instruction, y_axes: tuple[int, ...]) -> Instruction:
        op = ops.Dot(lhs_contracting_dims=x_axes, rhs_contracting_dims=y_axes, precision=precision)
        return build.make(op, x, y, shape=Shape(result_type))

    if c.kind == INPUT_GRADIENT:
        spaced = dot(first, last, build.reshape(second, (c.patch, c.features)), (1,))
        edges = [(-axis.pad, axis.inputs + axis.pad - axis.reach) for axis in c.axes]
        return padded(spaced, [(0, 0), *edges], [0, *(axis.stride - 1 for axis in c.axes)])
    x = Array(padded(first, [(0, 0), *((a.pad, max(a.reach - a.pad - a.inputs, 0)) for a in c.axes)]))
    for number, axis in reversed(list(enumerate(c.axes, 1))):
        window = WindowDim(axis.taps, axis.stride, window_dilation=axis.dilation)
        x = _windows(x, number, window, axis.outputs)
    x = x.transpose((0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1))
    patches = x.reshape((*c.output_dims[:-1], c.patch)).inst
    if c.kind == FORWARD:
        return dot(patches, last, build.reshape(second, (c.patch, c.features)), (0,))
    return build.reshape(dot(patches, pixels, second, pixels), c.filter_dims)


def convolution_as_product(inst: Instruction, stores_patches: bool) -> Instruction:
    """A dot stores the patches. A reduction reads them from the image, and suits groups of few channels."""
    op = inst.op_as(ops.Convolution)
    (image, kernel), axes, window = inst.operands, op.dim_labels, op.window
    rank, groups = len(window), op.batch_group_count * op.feature_group_count
    batch, features = inst.dims[axes.output_batch], inst.dims[axes.output_feature]
    positions = [inst.dims[axis] for axis in axes.output_spatial]

    x = build.transpose(image, (axes.input_batch, *axes.input_spatial, axes.input_feature))
    x = padded(x, [(0, 0), *((w.low, w.high) for w in window)], [0, *(w.base_dilation - 1 for w in window)])
    for axis in reversed(range(rank)):
        x = _windows(Array(x), 1 + axis, window[axis], positions[axis]).inst
    # The patches' axes: batch, (position, tap) for each spatial axis, channel; and the group.
    channels = kernel.dims[axes.kernel_input]
    if op.batch_group_count > 1:
        x = build.reshape(x, (groups, batch, *x.dims[1:]))
        group_axis, taps = 0, (*range(3, 2 * rank + 2, 2), 2 * rank + 2)
    else:
        x = build.reshape(x, (*x.dims[:-1], groups, channels))
        group_axis, taps = 2 * rank + 1, (*range(2, 2 * rank + 1, 2), 2 * rank + 2)

    weights = build.transpose(kernel, (*axes.kernel_spatial, axes.kernel_input, axes.kernel_output))
    weights = build.reshape(weights, (*weights.dims[:-1], groups, features // groups))
    weights = flipped(weights, [axis for axis, w in enumerate(window) if w.reversed])
    if stores_patches:
        dot = ops.Dot(
            lhs_batch_dims=(group_axis,),
            rhs_batch_dims=(rank + 1,),
            lhs_contracting_dims=taps,
            rhs_contracting_dims=tuple(range(rank + 1)),
            precision=op.precision,
        )
        product = build.make(dot, x, weights, shape=Shape(inst.dtype))
        product = build.transpose(product, (*range(1, rank + 2), 0, rank + 2))
    else:
        x = build.transpose(x, (*other_axes(x.shape.rank, taps, [group_axis]), *taps, group_axis))
        dims, dtype = (*x.dims, features // groups), dtypes.F64 if inst.dtype is dtypes.F64 else dtypes.F32
        left = build.broadcast(build.convert(x, dtype), dims, range(x.shape.rank))
        right = build.broadcast(build.convert(weights, dtype), dims, range(rank + 1, len(dims)))
        product = build.sum_over(build.make("multiply", left, right), range(rank + 1, 2 * rank + 2))
        product = build.convert(product, inst.dtype)
    labels = (axes.output_batch, *axes.output_spatial, axes.output_feature)
    result = build.reshape(product, (batch, *positions, features))
    return build.transpose(result, inverse(labels))


def _windows(x: Array, axis: int, w: WindowDim, positions: int) -> Array:
    """`x` with `axis` replaced by two: the window's position, and the tap within it."""
    if w.size == 1 or positions == 1 or (w.size == w.stride and w.window_dilation == 1):
        step = w.stride if w.size == 1 else w.window_dilation
        spaced = x[*[slice(None)] * axis, : (positions * w.size - 1) * step + 1 : step]
        return spaced.reshape((*x.dims[:axis], positions, w.size, *x.dims[axis + 1 :]))
    position, tap = (iota((positions, w.size), n, index_type(x.dims[axis])) for n in (0, 1))
    return x.take(position * w.stride + tap * w.window_dilation, axis)
