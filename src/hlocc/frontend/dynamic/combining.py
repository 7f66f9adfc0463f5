"""The rules for ops that combine elements, and so must keep the padding out of their results."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hlocc.errors import UnsupportedError
from hlocc.frontend.dynamic.values import (
    Padded,
    Result,
    Sizes,
    applied,
    arrays,
    clamped,
    is_real,
    merged,
    moved,
    rule,
)
from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, full, iota, make, maximum, minimum, trace, unpack, where
from hlocc.ir.attributes import WindowDim
from hlocc.ir.match import combiner_opcode
from hlocc.ir.shape import other_axes


def _neutral_padding(
    inst: Instruction, operands: Sequence[Padded], axes: Sequence[int]
) -> tuple[list[Array], Sizes]:
    """The operands of a reduction along these axes, and the sizes that its arrays share.

    The padding holds the initial values, but for a sum or a product, in which those must count once.
    """
    count, opcode = len(operands) // 2, combiner_opcode(inst.op_as(ops.Combining).to_apply)
    sizes, initial = merged(*(x.sizes for x in operands[:count])), arrays(operands[count:])
    masked = []
    for (x, _), value in zip(operands, initial):
        fill = value.astype(x.dtype)
        if opcode in ("add", "multiply", "xor"):
            fill = full((), int(opcode == "multiply"), x.dtype)
        masked.append(Padded(x, sizes).masked(axes, fill))
    return masked + initial, sizes


@rule("reduce")
def _reduce(inst: Instruction, *operands: Padded) -> Result:
    axes = inst.op_as(ops.Reduce).dimensions
    masked, sizes = _neutral_padding(inst, operands, axes)
    return applied(inst, masked, moved(sizes, other_axes(masked[0].rank, axes)))


@rule("scan")
def _scan(inst: Instruction, *operands: Padded) -> Result:
    return applied(inst, *_neutral_padding(inst, operands, [inst.op_as(ops.Scan).dimension]))


def _sliding_axes(window: Sequence[WindowDim]) -> list[int]:
    return [axis for axis, dim in enumerate(window) if dim != WindowDim(1)]


def _window_count(size: Array, dim: WindowDim, bound: int) -> Array:
    """`WindowDim.output_size`, at run time."""
    if dim == WindowDim(1):
        return size
    extent = maximum((size - 1) * dim.base_dilation + 1, 0) + (dim.low + dim.high)
    span = (dim.size - 1) * dim.window_dilation + 1
    return clamped((extent + (dim.stride - span)) / dim.stride, bound)


@rule("reduce-window")
def _reduce_window(inst: Instruction, *operands: Padded) -> Result:
    window, bounds = inst.op_as(ops.ReduceWindow).window, inst.shape.leaves()[0].dims
    masked, sizes = _neutral_padding(inst, operands, _sliding_axes(window))
    return applied(inst, masked, {a: _window_count(size, window[a], bounds[a]) for a, size in sizes.items()})


@rule("select-and-scatter")
def _select_and_scatter(inst: Instruction, x: Padded, source: Padded, initial: Padded) -> Result:
    for operand in (x, source):
        operand.require_static(
            _sliding_axes(inst.op_as(ops.SelectAndScatter).window), "a window to slide along"
        )
    return applied(inst, arrays([x, source, initial]), merged(x.sizes, source.sizes))


def _factors(lhs: Padded, lhs_axes: Sequence[int], rhs: Padded, rhs_axes: Sequence[int]) -> list[Array]:
    """Both sides with zeros in the padding of the summed axes. One side's is not enough, as 0 times NaN is NaN."""
    summed = merged(moved(lhs.sizes, lhs_axes), moved(rhs.sizes, rhs_axes))
    return [
        Padded(x.array, moved(summed, range(len(axes)), axes)).masked(axes, 0)
        for x, axes in ((lhs, lhs_axes), (rhs, rhs_axes))
    ]


@rule("dot")
def _dot(inst: Instruction, lhs: Padded, rhs: Padded) -> Result:
    op = inst.op_as(ops.Dot)
    rows = other_axes(lhs.array.rank, op.lhs_batch_dims, op.lhs_contracting_dims)
    columns = other_axes(rhs.array.rank, op.rhs_batch_dims, op.rhs_contracting_dims)
    sizes = merged(
        moved(lhs.sizes, op.lhs_batch_dims + rows),
        moved(rhs.sizes, op.rhs_batch_dims),
        moved(rhs.sizes, columns, range(inst.shape.rank - len(columns), inst.shape.rank)),
    )
    return applied(inst, _factors(lhs, op.lhs_contracting_dims, rhs, op.rhs_contracting_dims), sizes)


@rule("convolution")
def _convolution(inst: Instruction, image: Padded, kernel: Padded) -> Result:
    op = inst.op_as(ops.Convolution)
    axes, grouping = op.dim_labels, "an axis that is cut into groups"
    kernel.require_static(axes.kernel_spatial, "a kernel's window")
    if op.feature_group_count > 1:
        image.require_static([axes.input_feature], grouping)
        kernel.require_static([axes.kernel_input, axes.kernel_output], grouping)
    if op.batch_group_count > 1:
        image.require_static([axes.input_batch], grouping)
        kernel.require_static([axes.kernel_output], grouping)
    sizes = {
        **moved(image.sizes, [axes.input_batch], [axes.output_batch]),
        **moved(kernel.sizes, [axes.kernel_output], [axes.output_feature]),
    }
    for source, target, dim in zip(axes.input_spatial, axes.output_spatial, op.window):
        if source in image.sizes:
            sizes[target] = _window_count(image.sizes[source], dim, inst.dims[target])
    image = Padded(image.masked(axes.input_spatial, 0), image.sizes)
    return applied(inst, _factors(image, [axes.input_feature], kernel, [axes.kernel_input]), sizes)


@rule("sort")
def _sort(inst: Instruction, *operands: Padded) -> Result:
    """Sorts the padding to the end, by one more operand that marks it."""
    op, sizes = inst.op_as(ops.Sort), merged(*(x.sizes for x in operands))
    if op.dimension not in sizes:
        return applied(inst, arrays(operands), sizes)

    def comes_first(*pairs: Array) -> Array:
        *values, is_first_real, is_second_real = pairs
        return is_first_real & (~is_second_real | make(ops.Call(op.to_apply), *values))

    shapes = [x.shape for x in op.to_apply.parameters] + [Shape(dtypes.PRED)] * 2
    marks = iota(operands[0].array.dims, op.dimension) < sizes[op.dimension]
    *results, _ = unpack(
        make(replace(op, to_apply=trace("compare", shapes, comes_first)), *arrays(operands), marks)
    )
    return [Padded(x, sizes) for x in results] if inst.shape.is_tuple else Padded(results[0], sizes)


def _worst(dtype: DType, largest: bool) -> Array:
    """A value that a top-k prefers to no other. Floats are in their total order, which NaNs begin and end."""
    if dtype.is_float:
        return full((), np.copysign(np.nan, -1 if largest else 1), dtype)
    lowest, highest = dtype.integer_range
    return full((), lowest if largest else highest, dtype)


@rule("topk")
def _top_k(inst: Instruction, x: Padded) -> Result:
    """A real element wins a tie with the padding, since its index is lower."""
    op, last = inst.op_as(ops.TopK), x.array.rank - 1
    if last in x.sizes and x.array.dtype.is_narrow:
        raise UnsupportedError(f"a dynamic size is not supported for the rows of {x.array.dtype}")
    sizes = {axis: minimum(size, op.k) if axis == last else size for axis, size in x.sizes.items()}
    return applied(inst, [x.masked([last], _worst(x.array.dtype, op.largest))], sizes)


@rule("scatter")
def _scatter(inst: Instruction, *operands: Padded) -> Result:
    """Drops the updates in the padding, by moving their indices out of range."""
    op, count = inst.op_as(ops.Scatter), len(operands) // 2
    targets, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    sizes = merged(*(x.sizes for x in targets))
    update = Padded(updates[0].array, merged(*(x.sizes for x in updates)))
    indices.require_static([op.index_vector_dim], "the entries of an index")
    dims = targets[0].array.dims
    for window, axis in zip(
        op.update_window_dims, other_axes(len(dims), op.inserted_window_dims, op.input_batching_dims)
    ):
        if axis not in sizes or update.array.dims[window] != dims[axis]:
            update.require_static(
                [window], "a window of updates, unless it covers a dynamic axis of the operand"
            )
    index_axes = other_axes(indices.array.rank, [op.index_vector_dim])
    batch = merged(
        indices.sizes, moved(update.sizes, other_axes(update.array.rank, op.update_window_dims), index_axes)
    )
    places = indices.array
    if batch:
        signed = places if places.dtype.kind == "signed" else places.astype(dtypes.S64)
        places = where(is_real(places.dims, batch), signed, -1)
        op = replace(op, indices_are_sorted=False, unique_indices=False)
    return applied(inst, [*arrays(targets), places, *arrays(updates)], sizes, op)


@rule("fft")
def _fft(inst: Instruction, x: Padded) -> Result:
    x.require_static(range(x.array.rank - len(inst.op_as(ops.Fft).fft_length), x.array.rank), "a transform")
    return applied(inst, [x.array], x.sizes)


@rule("cholesky", "triangular-solve")
def _factorization(inst: Instruction, *operands: Padded) -> Result:
    for x in operands:
        x.require_static([x.array.rank - 2, x.array.rank - 1], "a matrix")
    return applied(inst, arrays(operands), merged(*(x.sizes for x in operands)))


@rule("batch-norm-inference")
def _batch_norm(inst: Instruction, x: Padded, *statistics: Padded) -> Result:
    return applied(inst, arrays([x, *statistics]), x.sizes)
