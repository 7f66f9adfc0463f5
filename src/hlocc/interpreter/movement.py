"""Ops that move elements without changing them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hlocc.interpreter.values import Meaning, NDArray, convert, native
from hlocc.intmath import ceil_div
from hlocc.ir import Instruction, ops
from hlocc.ir.shape import other_axes

_FAR = 1 << 62  # past any array, and still safe to add an offset to


def as_index(x: NDArray) -> NDArray:
    x = native(x)
    if x.dtype == np.uint64:
        x = np.minimum(x, _FAR)
    return np.clip(x.astype(np.int64), -_FAR, _FAR)


def positions_along(dims: Sequence[int], axis: int) -> NDArray:
    return np.arange(dims[axis]).reshape([-1 if a == axis else 1 for a in range(len(dims))])


def _iota(inst: Instruction) -> NDArray:
    positions = positions_along(inst.dims, inst.op_as(ops.Iota).iota_dimension)
    return np.broadcast_to(convert(positions, inst.dtype), inst.dims)


def _broadcast(inst: Instruction, x: NDArray) -> NDArray:
    axes = inst.op_as(ops.Broadcast).dimensions
    ordered = x.transpose(sorted(range(x.ndim), key=axes.__getitem__))
    return np.broadcast_to(np.expand_dims(ordered, other_axes(len(inst.dims), axes)), inst.dims)


def _slice(inst: Instruction, x: NDArray) -> NDArray:
    op = inst.op_as(ops.Slice)
    return x[tuple(map(slice, op.starts, op.limits, op.strides))]


def _pad(inst: Instruction, x: NDArray, value: NDArray) -> NDArray:
    op = inst.op_as(ops.Pad)
    return pad(x, value, op.low, op.high, op.interior)


def pad(x: NDArray, value: Any, low: Sequence[int], high: Sequence[int], interior: Sequence[int]) -> NDArray:
    dims, sources, targets = [], [], []
    for size, before, after, gap in zip(x.shape, low, high, interior):
        step = gap + 1
        dims.append(max(before + size + max(size - 1, 0) * gap + after, 0))
        first = max(-(before // step), 0)
        count = max(min(size, ceil_div(dims[-1] - before, step)) - first, 0)
        sources.append(slice(first, first + count))
        targets.append(slice(before + first * step, before + (first + count) * step, step))
    result = np.full(dims, value, x.dtype)
    result[tuple(targets)] = x[tuple(sources)]
    return result


def _clamped_window(x: NDArray, starts: Sequence[NDArray], sizes: Sequence[int]) -> tuple[slice, ...]:
    firsts = [min(max(int(start), 0), limit - size) for start, limit, size in zip(starts, x.shape, sizes)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def _dynamic_update_slice(inst: Instruction, x: NDArray, update: NDArray, *starts: NDArray) -> NDArray:
    result = x.copy()
    result[_clamped_window(x, starts, update.shape)] = update
    return result


def window_starts(
    indices: NDArray,
    vector_axis: int,
    index_map: Sequence[int],
    batching: Mapping[int, int],
    window_axes: Sequence[int],
) -> dict[int, NDArray]:
    """Returns where the windows of a gather or scatter start, by operand axis.

    Each array has the rank of the gathered values, and size 1 along `window_axes`. `batching` pairs
    axes of the operand with axes of `indices`.
    """
    if vector_axis == indices.ndim:
        indices = indices[..., None]
    vectors = np.moveaxis(as_index(indices), vector_axis, 0)
    starts = dict(zip(index_map, vectors))
    for axis, index_axis in batching.items():
        starts[axis] = positions_along(
            vectors.shape[1:], index_axis - 1 if index_axis > vector_axis else index_axis
        )
    return {axis: np.expand_dims(start, tuple(window_axes)) for axis, start in starts.items()}


def _gather(inst: Instruction, x: NDArray, indices: NDArray) -> NDArray:
    op = inst.op_as(ops.Gather)
    if not x.size or not inst.shape.size:
        return np.zeros(inst.dims, x.dtype)
    batching = dict(zip(op.operand_batching_dims, op.start_indices_batching_dims))
    starts = window_starts(indices, op.index_vector_dim, op.start_index_map, batching, op.offset_dims)
    offsets = dict(zip(other_axes(x.ndim, op.collapsed_slice_dims, list(batching)), op.offset_dims))
    index = []
    for axis, size in enumerate(op.slice_sizes):
        start = np.clip(starts.get(axis, 0), 0, x.shape[axis] - max(size, 1))
        index.append(start + positions_along(inst.dims, offsets[axis]) if axis in offsets else start)
    return np.broadcast_to(x[tuple(index)], inst.dims)


MEANINGS: dict[str, Meaning] = {
    "constant": lambda inst: inst.op_as(ops.Constant).literal.array,
    "iota": _iota,
    "copy": lambda inst, x: x,
    "opt-barrier": lambda inst, x: x,
    "sharding-constraint": lambda inst, x: x,
    "broadcast": _broadcast,
    "reshape": lambda inst, x: x.reshape(inst.dims),
    "transpose": lambda inst, x: x.transpose(inst.op_as(ops.Transpose).dimensions),
    "reverse": lambda inst, x: np.flip(x, inst.op_as(ops.Reverse).dimensions),
    "slice": _slice,
    "pad": _pad,
    "concatenate": lambda inst, *xs: np.concatenate(xs, inst.op_as(ops.Concatenate).dimension),
    "dynamic-slice": lambda inst, x, *starts: x[_clamped_window(x, starts, inst.dims)],
    "dynamic-update-slice": _dynamic_update_slice,
    "gather": _gather,
    "barrier": lambda inst, *xs: xs,
    "tuple": lambda inst, *xs: xs,
    "get-tuple-element": lambda inst, x: x[inst.op_as(ops.GetTupleElement).index],
    "after-all": lambda inst, *tokens: np.zeros((), np.bool_),
}
