"""Ops that apply a scalar computation: reductions, windows, scans, scatters and sorts."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from hlocc.interpreter.movement import pad, positions_along, window_starts
from hlocc.interpreter.values import Apply, Meaning, NDArray, Value, convert, one_or_tuple, widest
from hlocc.ir import Computation, Instruction, ops
from hlocc.ir.attributes import WindowDim
from hlocc.ir.shape import other_axes, row_major_strides

# Up to this length a fold goes left to right. Longer ones go as a tree, which keeps the order too.
_SEQUENTIAL = 32


def windows(x: NDArray, value: NDArray | int, window: Sequence[WindowDim]) -> Iterator[NDArray]:
    """Yields, for each position within the window in row-major order, its element of every window."""
    counts = [w.output_size(size) for size, w in zip(x.shape, window)]
    padded = pad(
        x, value, [w.low for w in window], [w.high for w in window], [w.base_dilation - 1 for w in window]
    )
    for offsets in np.ndindex(*(w.size for w in window)):
        starts = [offset * w.window_dilation for offset, w in zip(offsets, window)]
        yield np.asarray(
            padded[tuple(slice(s, s + n * w.stride, w.stride) for s, n, w in zip(starts, counts, window))]
        )


def _as_accumulators(combiner: Computation, arrays: Sequence[NDArray]) -> list[NDArray]:
    """Converts arrays to the combiner's types, which may be wider."""
    return [convert(x, leaf.dtype) for x, leaf in zip(arrays, combiner.root.shape.leaves())]


def _split(combiner: Computation, operands: Sequence[NDArray]) -> tuple[list[NDArray], list[NDArray]]:
    count = len(operands) // 2
    return _as_accumulators(combiner, operands[:count]), _as_accumulators(combiner, operands[count:])


def _is_sum(combiner: Computation) -> bool:
    """Whether the combiner adds. Sums are taken in 64 bits, since no one order of rounding is the right one."""
    root = combiner.results[0]
    return root.opcode == "add" and root.dtype.bits > 1 and set(root.operands) == set(combiner.parameters)


def _reduce(apply: Apply, inst: Instruction, *operands: NDArray) -> Value:
    op = inst.op_as(ops.Reduce)
    combiner, axes = op.to_apply, sorted(op.dimensions)
    xs, inits = _split(combiner, operands)
    if _is_sum(combiner):
        return convert(widest(xs[0]).sum(tuple(axes)) + widest(inits[0]), inst.dtype)
    dims, length = inst.shape.leaves()[0].dims, math.prod(xs[0].shape[axis] for axis in axes)
    xs = [np.moveaxis(x, axes, range(len(axes))).reshape(length, *dims) for x in xs]
    while len(xs[0]) > _SEQUENTIAL:
        even = len(xs[0]) // 2 * 2
        pairs = apply(combiner, [x[0:even:2] for x in xs] + [x[1:even:2] for x in xs])
        xs = [np.concatenate([pair, x[even:]]) for pair, x in zip(pairs, xs)]
    totals = [np.broadcast_to(init, dims) for init in inits]
    for position in range(len(xs[0])):
        totals = apply(combiner, totals + [x[position, ...] for x in xs])
    return one_or_tuple(totals)


def _reduce_window(apply: Apply, inst: Instruction, *operands: NDArray) -> Value:
    """Reduces each window. As in XLA, padding and the holes of a dilated operand take no part."""
    op = inst.op_as(ops.ReduceWindow)
    combiner, window = op.to_apply, op.window
    xs, inits = _split(combiner, operands)
    totals = [np.broadcast_to(init, inst.shape.leaves()[0].dims) for init in inits]
    if _is_sum(combiner):
        return convert(sum(windows(widest(xs[0]), 0, window), widest(totals[0])), inst.dtype)
    presence = windows(np.ones(xs[0].shape, bool), False, window)
    for present, *elements in zip(presence, *(windows(x, init, window) for x, init in zip(xs, inits))):
        totals = [np.where(present, new, old) for new, old in zip(apply(combiner, totals + elements), totals)]
    return one_or_tuple(totals)


def _scan(apply: Apply, inst: Instruction, *operands: NDArray) -> Value:
    op = inst.op_as(ops.Scan)
    combiner, axis, direction = op.to_apply, op.dimension, -1 if op.reverse else 1
    xs, inits = _split(combiner, operands)
    xs = [np.moveaxis(x, axis, 0)[::direction] for x in xs]
    if _is_sum(combiner):
        xs = [convert(np.cumsum(widest(xs[0]), 0) + widest(inits[0]), inst.dtype)]
    else:
        for distance in (1 << step for step in range(max(len(xs[0]) - 1, 0).bit_length())):
            sums = apply(combiner, [x[:-distance] for x in xs] + [x[distance:] for x in xs])
            xs = [np.concatenate([x[:distance], total]) for x, total in zip(xs, sums)]
        xs = apply(combiner, [np.broadcast_to(init, xs[0].shape) for init in inits] + xs)
    return one_or_tuple([np.moveaxis(x[::direction], 0, axis) for x in xs])


def _combine_at(
    apply: Apply, combiner: Computation, xs: Sequence[NDArray], places: NDArray, updates: Sequence[NDArray]
) -> Value:
    """Combines each update, in order, into the element at its flat place."""
    dims = xs[0].shape
    results = [x.flatten() for x in _as_accumulators(combiner, xs)]
    updates = _as_accumulators(combiner, updates)
    if _is_sum(combiner):
        total = widest(results[0])
        np.add.at(total, places, widest(updates[0]))
        return convert(total, combiner.results[0].dtype).reshape(dims)
    # Round n takes the nth update of every place, so no place comes twice in a round.
    order = np.argsort(places, kind="stable")
    rounds = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    for chosen in np.split(order[np.argsort(rounds, kind="stable")], np.cumsum(np.bincount(rounds))[:-1]):
        at = places[chosen]
        combined = apply(combiner, [x[at] for x in results] + [update[chosen] for update in updates])
        for x, values in zip(results, combined):
            x[at] = values
    return one_or_tuple([x.reshape(dims) for x in results])


def _scatter(apply: Apply, inst: Instruction, *operands: NDArray) -> Value:
    """Combines each window of updates into the operands.

    As in XLA, a window that is partly out of range is dropped whole.
    """
    op, count = inst.op_as(ops.Scatter), len(operands) // 2
    xs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    dims, update_dims, window_axes = xs[0].shape, updates[0].shape, op.update_window_dims
    batching = dict(zip(op.input_batching_dims, op.scatter_indices_batching_dims))
    starts = window_starts(
        indices, op.index_vector_dim, op.scatter_dims_to_operand_dims, batching, window_axes
    )
    offsets = dict(zip(other_axes(len(dims), op.inserted_window_dims, list(batching)), window_axes))
    places, inside = np.zeros(update_dims, np.int64), np.ones(update_dims, bool)
    for axis, stride in enumerate(row_major_strides(dims)):
        start = starts.get(axis, np.zeros((), np.int64))
        inside &= (start >= 0) & (
            start + (update_dims[offsets[axis]] if axis in offsets else 1) <= dims[axis]
        )
        places += (start + positions_along(update_dims, offsets[axis]) if axis in offsets else start) * stride
    return _combine_at(apply, op.to_apply, xs, places[inside], [update[inside] for update in updates])


def _select_and_scatter(apply: Apply, inst: Instruction, x: NDArray, source: NDArray, init: NDArray) -> Value:
    op = inst.op_as(ops.SelectAndScatter)
    places = np.arange(x.size).reshape(x.shape)
    best, chosen = np.zeros(source.shape, x.dtype), np.full(source.shape, -1)
    for value, place in zip(windows(x, init, op.window), windows(places, -1, op.window)):
        [keep] = apply(op.select, [best, value])
        replace = (place >= 0) & ((chosen < 0) | ~keep)
        best, chosen = np.where(replace, value, best), np.where(replace, place, chosen)
    found = chosen >= 0
    filled = np.broadcast_to(init, x.shape)
    return _combine_at(apply, op.scatter, [filled], chosen[found], [source[found]])


def _sorting_network(length: int) -> Iterator[tuple[NDArray, NDArray]]:
    """Yields the steps of a bitonic sort: pairs of positions, of which the first should hold the lesser."""
    positions = np.arange(length)
    for level in range(1, max(length - 1, 0).bit_length() + 1):
        for mask in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            partners = positions ^ mask
            used = (positions < partners) & (partners < length)
            yield positions[used], partners[used]


def _sort(apply: Apply, inst: Instruction, *operands: NDArray) -> Value:
    """Sorts stably: where the comparator prefers neither element, the original position decides."""
    op = inst.op_as(ops.Sort)
    axis, less = op.dimension, op.to_apply
    xs = [np.moveaxis(x, axis, 0).copy() for x in operands]
    origin = np.broadcast_to(positions_along(xs[0].shape, 0), xs[0].shape).copy()
    for low, high in _sorting_network(len(origin)):
        pairs = [(x[low], x[high]) for x in (*xs, origin)]
        [before] = apply(less, [side for pair in pairs[:-1] for side in pair])
        [after] = apply(less, [side for pair in pairs[:-1] for side in pair[::-1]])
        swap = np.where(before == after, pairs[-1][1] < pairs[-1][0], after)
        for x, (first, second) in zip((*xs, origin), pairs):
            x[low], x[high] = np.where(swap, second, first), np.where(swap, first, second)
    return one_or_tuple([np.moveaxis(x, 0, axis) for x in xs])


# Each takes an `Apply` before the instruction.
MEANINGS: dict[str, Meaning] = {
    "map": lambda apply, inst, *xs: apply(inst.op_as(ops.Combining).to_apply, xs)[0],
    "reduce": _reduce,
    "reduce-window": _reduce_window,
    "scan": _scan,
    "scatter": _scatter,
    "select-and-scatter": _select_and_scatter,
    "sort": _sort,
}
