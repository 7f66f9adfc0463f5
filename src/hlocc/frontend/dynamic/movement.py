"""The rules for ops that only move elements, or treat each alone. As in XLA, indices are clamped to the bounds."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from hlocc.errors import UnsupportedError
from hlocc.frontend.dynamic.syntax import Bound, at_bounds, bounded_axes
from hlocc.frontend.dynamic.values import Padded, Sizes, applied, arrays, clamped, merged, moved, rule
from hlocc.ir import Instruction, dtypes, ops
from hlocc.ir.array import Array, full, index_type, iota, maximum, minimum, where
from hlocc.ir.shape import other_axes, row_major_strides


@rule(*ops.ELEMENTWISE, "map")
def _elementwise(inst: Instruction, *operands: Padded) -> Padded:
    sizes = merged(*(x.sizes for x in operands))
    return applied(inst, [_stretched(x, sizes) for x in operands], sizes)


def _stretched(x: Padded, sizes: Sizes) -> Array:
    """Repeats the element of an axis whose size turns out to be 1, which is how TensorFlow broadcasts."""
    array = x.array
    for axis, size in x.sizes.items():
        if size.inst is not sizes[axis].inst and array.dims[axis] > 1:
            array = array.take(where(size.eq(1), 0, iota([array.dims[axis]])), axis)
    return array


@rule("bitcast-convert")
def _bitcast(inst: Instruction, x: Padded) -> Padded:
    x.require_static(range(inst.shape.rank, x.array.rank), "the pieces of an element")
    return applied(inst, [x.array], x.sizes)


@rule("broadcast")
def _broadcast(inst: Instruction, x: Padded) -> Padded:
    places = inst.op_as(ops.Broadcast).dimensions
    kept = {
        places[axis]: size for axis, size in x.sizes.items() if x.array.dims[axis] == inst.dims[places[axis]]
    }
    return applied(inst, [x.array], kept)


@rule("transpose")
def _transpose(inst: Instruction, x: Padded) -> Padded:
    return applied(inst, [x.array], moved(x.sizes, inst.op_as(ops.Transpose).dimensions))


@rule("reverse")
def _reverse(inst: Instruction, x: Padded) -> Padded:
    axes = inst.op_as(ops.Reverse).dimensions
    result = x.array.flip(*(axis for axis in axes if axis not in x.sizes))
    for axis in axes:
        if axis in x.sizes and result.size:
            result = result.take(x.sizes[axis] - 1 - iota([result.dims[axis]]), axis)
    return Padded(result, x.sizes)


def _stays_dynamic(inst: Instruction, x: Padded, axis: int) -> bool:
    """Whether a slice follows its operand's size. One of a fixed length reads whatever lies in the padding."""
    return isinstance(inst.dims[axis], Bound) or inst.dims[axis] == x.array.dims[axis] != 1


@rule("slice")
def _slice(inst: Instruction, x: Padded) -> Padded:
    op = inst.op_as(ops.Slice)
    sizes = {
        axis: clamped((size + (op.strides[axis] - 1 - op.starts[axis])) / op.strides[axis], inst.dims[axis])
        if inst.dims[axis] != x.array.dims[axis]
        else size
        for axis, size in x.sizes.items()
        if _stays_dynamic(inst, x, axis)
    }
    return applied(inst, [x.array], sizes)


def _start(index: Array, last: Array) -> Array:
    """A start of any integer type, clamped to the range from 0 to `last`."""
    wide = dtypes.U64 if index.dtype.kind == "unsigned" else dtypes.S64
    return minimum(maximum(index.astype(wide), 0), last.astype(wide)).astype(dtypes.S32)


@rule("dynamic-slice")
def _dynamic_slice(inst: Instruction, x: Padded, *starts: Padded) -> Padded:
    sizes = {}
    for axis, size in x.sizes.items():
        if _stays_dynamic(inst, x, axis):
            slack = x.array.dims[axis] - inst.dims[axis]
            start = _start(starts[axis].array, full((), slack, dtypes.S32))
            sizes[axis] = clamped(size - start, inst.dims[axis]) if slack else size
    return applied(inst, arrays([x, *starts]), sizes)


def _overwritten(x: Array, update: Padded, starts: Sequence[Array]) -> Array:
    """`x` with the real elements of `update` at `starts`. The update's padding may reach past the end."""
    if not update.array.size:
        return x
    placed, inside = update.array, full(x.dims, True, dtypes.PRED)
    for axis, start in enumerate(starts):
        positions = iota([x.dims[axis]]) - start
        placed = placed.take(positions, axis)
        inside &= ((positions >= 0) & (positions < update.size(axis))).broadcast(x.dims, [axis])
    return where(inside, placed, x)


@rule("dynamic-update-slice")
def _dynamic_update_slice(inst: Instruction, x: Padded, update: Padded, *starts: Padded) -> Padded:
    """As in XLA, an update that spans a dynamic axis gives the result its size. TensorFlow's lists start empty."""
    spanned = [axis for axis in bounded_axes(inst.shape) if update.array.dims[axis] == x.array.dims[axis]]
    sizes = {**x.sizes, **moved(update.sizes, spanned, spanned)}
    update = Padded(update.array, {a: size for a, size in update.sizes.items() if a not in spanned})
    if not update.sizes:
        return applied(inst, arrays([x, update, *starts]), sizes)
    corner = [
        _start(start.array, x.array.dims[axis] - update.size(axis)) for axis, start in enumerate(starts)
    ]
    return Padded(_overwritten(x.array, update, corner), sizes)


@rule("pad")
def _pad(inst: Instruction, x: Padded, value: Padded) -> Padded:
    op, sizes = inst.op_as(ops.Pad), dict(x.sizes)
    changed = [axis for axis in sizes if op.low[axis] or op.high[axis] or op.interior[axis]]
    for axis in changed:
        gaps = maximum(sizes[axis] - 1, 0) * op.interior[axis]
        sizes[axis] = clamped(sizes[axis] + gaps + (op.low[axis] + op.high[axis]), inst.dims[axis])
    return applied(inst, [x.masked(changed, value.array), value.array], sizes)


@rule("concatenate")
def _concatenate(inst: Instruction, *parts: Padded) -> Padded:
    """Writes each part over the padding of the one before."""
    axis = inst.op_as(ops.Concatenate).dimension
    sizes = merged(*({a: size for a, size in part.sizes.items() if a != axis} for part in parts))
    result, end = applied(inst, arrays(parts), sizes).array, parts[0].size(axis)
    if not any(axis in part.sizes for part in parts):
        return Padded(result, sizes)
    for part in parts[1:]:
        result, end = result.updated(axis, end, part.array), end + part.size(axis)
    return Padded(result, {**sizes, axis: end})


@rule("gather")
def _gather(inst: Instruction, x: Padded, indices: Padded) -> Padded:
    op = inst.op_as(ops.Gather)
    windows = other_axes(x.array.rank, op.collapsed_slice_dims, op.operand_batching_dims)
    index_axes = other_axes(indices.array.rank, [op.index_vector_dim])
    indices.require_static([op.index_vector_dim], "the entries of an index")
    whole = {axis: size for axis, size in x.sizes.items() if op.slice_sizes[axis] == x.array.dims[axis]}
    batch = merged(indices.sizes, moved(x.sizes, op.operand_batching_dims, op.start_indices_batching_dims))
    sizes = merged(
        moved(whole, windows, op.offset_dims),
        moved(batch, index_axes, other_axes(inst.shape.rank, op.offset_dims)),
    )
    return applied(inst, arrays([x, indices]), sizes)


@rule("reshape")
def _reshape(inst: Instruction, x: Padded) -> Padded:
    """Finds the result's sizes. Each group of axes that trade elements may have one dynamic axis in the result."""
    before, after = x.array.dims, inst.dims
    sizes, declared = {}, bounded_axes(inst.shape)
    if before == after and declared in ([], bounded_axes(inst.operands[0].shape)):
        return x
    groups = [(range(len(before)), range(len(after)))] if len(declared) == 1 else _groups(before, after)
    for sources, targets in groups:
        if x.sizes.keys().isdisjoint(sources):
            continue
        choices = [axis for axis in targets if axis in declared] or [a for a in targets if after[a] != 1]
        if len(choices) > 1:
            raise UnsupportedError(
                "several axes of the result could take the dynamic size; use dynamic-reshape"
            )
        for axis in choices:
            others = math.prod(int(after[other]) for other in targets if other != axis)
            sizes[axis] = functools.reduce(operator.mul, map(x.size, sources)) / max(others, 1)
    return reshaped(x, at_bounds(inst.shape).dims, sizes)


def _groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[Sequence[int], Sequence[int]]]:
    """The shortest runs of axes that have equally many elements on both sides of a reshape."""
    starts = [
        list(itertools.accumulate([1, *dims[:-1]], operator.mul))[: len(dims)] for dims in (before, after)
    ]
    cuts = sorted({1, *(set(starts[0]) & set(starts[1]))})
    spans = itertools.pairwise([*cuts, math.inf])
    return [
        (
            [a for a, n in enumerate(starts[0]) if low <= n < high],
            [a for a, n in enumerate(starts[1]) if low <= n < high],
        )
        for low, high in spans
    ]


def _gaps(dims: Sequence[int], sizes: Sizes) -> list[tuple[Instruction, int, int]]:
    """What decides where the padding interrupts the elements: each dynamic axis that a longer one encloses."""
    strides = row_major_strides(dims)
    inner = [axis for axis in sorted(sizes) if math.prod(dims[:axis]) > 1]
    return [(sizes[axis].inst, dims[axis], strides[axis]) for axis in inner]


def reshaped(x: Padded, dims: tuple[int, ...], sizes: Sizes) -> Padded:
    """The real elements of `x`, in their order, in an array with other bounds and sizes."""
    result = Padded(x.array.reshape(dims), sizes)
    if not x.array.size or _gaps(x.array.dims, x.sizes) == _gaps(dims, sizes):
        return result
    dtype = index_type(x.array.size)
    rank = place = full(dims, 0, dtype)  # of each element: among the real ones, and in `x`
    for axis in range(len(dims)):
        rank = rank * result.size(axis).astype(dtype) + iota(dims, axis, dtype)
    for axis, stride in reversed(list(enumerate(row_major_strides(x.array.dims)))):
        size = maximum(x.size(axis), 1).astype(dtype)
        rank, place = rank / size, place + rank % size * stride
    return Padded(x.array.flatten().take(place), sizes)
