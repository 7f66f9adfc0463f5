"""Any convolution of any type as a product of the kernel with the image's patches."""

from hlocc.ir import Instruction, Shape, build, dtypes
from hlocc.ir.attributes import WindowDim
from hlocc.ir.shape import other_axes


def convolution_as_product(inst: Instruction, as_dot: bool) -> Instruction:
    """A dot stores the patches. A reduction reads them from the image, and suits groups of few channels."""
    (image, kernel), axes, window = inst.operands, inst.attrs["dim_labels"], inst.attrs["window"]
    rank, by_batch = len(window), inst.attrs["batch_group_count"] > 1
    groups = inst.attrs["batch_group_count"] * inst.attrs["feature_group_count"]
    batch, features = inst.dims[axes.output_batch], inst.dims[axes.output_feature]
    positions = [inst.dims[axis] for axis in axes.output_spatial]

    x = build.transpose(image, (axes.input_batch, *axes.input_spatial, axes.input_feature))
    x = _padded(x, window)
    for axis in reversed(range(rank)):
        x = _windows(x, 1 + axis, window[axis], positions[axis])
    # The patches' axes: batch, (position, tap) for each spatial axis, channel; and the group.
    channels = kernel.dims[axes.kernel_input]
    if by_batch:
        x = build.reshape(x, (groups, batch, *x.dims[1:]))
        group_axis, taps = 0, (*range(3, 2 * rank + 2, 2), 2 * rank + 2)
    else:
        x = build.reshape(x, (*x.dims[:-1], groups, channels))
        group_axis, taps = 2 * rank + 1, (*range(2, 2 * rank + 1, 2), 2 * rank + 2)

    weights = build.transpose(kernel, (*axes.kernel_spatial, axes.kernel_input, axes.kernel_output))
    weights = build.reshape(weights, (*weights.dims[:-1], groups, features // groups))
    if flipped := tuple(axis for axis, w in enumerate(window) if w.reversed):
        weights = build.make("reverse", weights, dimensions=flipped)
    if as_dot:
        product = build.make(
            "dot",
            x,
            weights,
            shape=Shape(inst.dtype),
            lhs_batch_dims=(group_axis,),
            rhs_batch_dims=(rank + 1,),
            lhs_contracting_dims=taps,
            rhs_contracting_dims=tuple(range(rank + 1)),
            precision=inst.attrs["precision"],
        )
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
    return build.transpose(result, [labels.index(axis) for axis in range(rank + 2)])


def _padded(x: Instruction, window: tuple[WindowDim, ...]) -> Instruction:
    if not any(w.low or w.high or w.base_dilation > 1 for w in window):
        return x
    return build.make(
        "pad",
        x,
        build.full(Shape(x.dtype), 0),
        low=(0, *(w.low for w in window), 0),
        high=(0, *(w.high for w in window), 0),
        interior=(0, *(w.base_dilation - 1 for w in window), 0),
    )


def _windows(x: Instruction, axis: int, w: WindowDim, positions: int) -> Instruction:
    """`x` with `axis` replaced by two: the window's position, and the tap within it."""
    dims = (*x.dims[:axis], positions, w.size, *x.dims[axis + 1 :])
    if w.size == 1 or positions == 1 or (w.size == w.stride and w.window_dilation == 1):
        limits, strides = list(x.dims), [1] * x.shape.rank
        strides[axis] = w.stride if w.size == 1 else w.window_dilation
        limits[axis] = (positions * w.size - 1) * strides[axis] + 1
        starts = (0,) * x.shape.rank
        return build.reshape(
            build.make("slice", x, starts=starts, limits=tuple(limits), strides=tuple(strides)), dims
        )
    grid = Shape(dtypes.S32 if x.dims[axis] < 2**31 else dtypes.S64, (positions, w.size))
    start, tap = (
        build.make("multiply", build.iota(grid, number), build.full(grid, step))
        for number, step in enumerate((w.stride, w.window_dilation))
    )
    return build.make(
        "gather",
        x,
        build.make("add", start, tap),
        slice_sizes=(*x.dims[:axis], 1, *x.dims[axis + 1 :]),
        offset_dims=tuple(a for a in range(len(dims)) if a not in (axis, axis + 1)),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        index_vector_dim=2,
    )
