"""Pooling in one to three dimensions, which are always a tensor's last."""

import functools
import itertools
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from hlocc.intmath import ceil_div
from hlocc.ir import array, build, dtypes, ops
from hlocc.ir.array import Array, full, iota, is_nan, make, where
from hlocc.ir.attributes import WindowDim
from hlocc.ir.shape import row_major_strides
from hlocc.pytorch.lowerings.indexing import put_along, take_along
from hlocc.pytorch.lowerings.reductions import extreme
from hlocc.pytorch.lowerings.table import Call, Number, along, lowers, lowest, padded, per_axis, widened

Sizes = Sequence[int]

_MAX_UNROLLED_TAPS = 32


def _rank_of(call: Call) -> int:
    return 3 if "3d" in call.node.packet else 2


def _windows(
    inputs: Sizes, outputs: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> list[WindowDim]:
    """The padding at each far end is whatever gives these outputs, which covers `ceil_mode`."""
    settings = (per_axis(values, len(inputs)) for values in (kernel, stride or kernel, padding, dilation))
    return [
        WindowDim(taps, step, pad, (count - 1) * step + (taps - 1) * gap + 1 - size - pad, 1, gap)
        for size, count, taps, step, pad, gap in zip(inputs, outputs, *settings)
    ]


def _pooled(x: Array, opcode: str, start: Number, windows: Sequence[WindowDim]) -> Array:
    if all(w == WindowDim(1) for w in windows):
        return x
    window = (*[WindowDim(1)] * (x.rank - len(windows)), *windows)
    return make(
        ops.ReduceWindow(window, to_apply=build.combiner(opcode, x.dtype)), x, full((), start, x.dtype)
    )


# Maxima


def _max_with_offsets(x: Array, dims: Sizes, windows: Sequence[WindowDim]) -> list[Array]:
    """Each window's maximum and its tap's number. The first of equals wins, but the last NaN, as in PyTorch."""
    axes = range(x.rank - len(windows), x.rank)
    edged = x.pad([w.low for w in windows], [w.high for w in windows], lowest(x.dtype))
    units = row_major_strides([w.size for w in windows])
    # Where all is -inf, the first tap that is not padding wins.
    skipped = (array.maximum(w.low - iota(dims, axis) * w.stride, 0) for axis, w in zip(axes, windows))
    first = functools.reduce(
        Array.__add__,
        ((n + (w.window_dilation - 1)) / w.window_dilation * u for n, w, u in zip(skipped, windows, units)),
    )
    if prod(w.size for w in windows) > _MAX_UNROLLED_TAPS:
        for axis, w in zip(axes, windows):
            grid = (dims[axis], w.size)
            positions = iota(grid, 0) * w.stride + iota(grid, 1) * w.window_dilation
            edged = edged.take(positions, axis).move_axis(axis + 1, -1)
        best, offsets = extreme("GT", edged.reshape([*dims, edged.size // prod(dims)]), len(dims))
        return [best, array.maximum(offsets.astype(dtypes.S32), first)]
    best, offsets = full(dims, lowest(x.dtype), x.dtype), first
    for number, taps in enumerate(itertools.product(*(range(w.size) for w in windows))):
        starts = (tap * w.window_dilation for tap, w in zip(taps, windows))
        ranges = (slice(at, at + dims[a] * w.stride, w.stride) for at, a, w in zip(starts, axes, windows))
        candidate = edged[(..., *ranges)]
        wins = (candidate > best) | is_nan(candidate)
        best, offsets = where(wins, candidate, best), where(wins, number, offsets)
    return [best, offsets]


def _indices(offsets: Array, inputs: Sizes, windows: Sequence[WindowDim]) -> Array:
    """PyTorch's indices, which count through one channel of the input, from the numbers of taps."""
    offsets, total = offsets.astype(dtypes.S32), full(offsets.dims, 0, array.index_type(prod(inputs)))
    units = row_major_strides([w.size for w in windows])
    for axis, w, unit, stride in zip(range(-len(windows), 0), windows, units, row_major_strides(inputs)):
        position = iota(offsets.dims, axis) * w.stride - w.low + offsets / unit % w.size * w.window_dilation
        total = total + position.astype(total.dtype) * stride
    return total


@lowers("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(
    call: Call,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    *_: Any,
) -> list[Array]:
    inputs, outputs = (dims[-_rank_of(call) :] for dims in (x.dims, call.out.dims))
    windows = _windows(inputs, outputs, kernel, stride, padding, dilation)
    best, offsets = _max_with_offsets(x, call.out.dims, windows)
    return [best, _indices(offsets, inputs, windows)]


@lowers("prims._low_memory_max_pool_with_offsets")
def max_pool_with_offsets(call: Call, x: Array, kernel: Sizes, *steps: Any) -> list[Array]:
    inputs, outputs = (dims[-len(kernel) :] for dims in (x.dims, call.out.dims))
    return _max_with_offsets(x, call.out.dims, _windows(inputs, outputs, kernel, *steps[:3]))


@lowers("prims._low_memory_max_pool_offsets_to_indices")
def offsets_to_indices(call: Call, offsets: Array, kernel: Sizes, inputs: Sizes, *steps: Sizes) -> Array:
    return _indices(offsets, inputs, _windows(inputs, offsets.dims[-len(kernel) :], kernel, *steps))


@lowers("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def scattered_to_maxima(call: Call, gradient: Array, x: Array, indices: Array) -> Array:
    first = x.rank - _rank_of(call)
    zeros, indices, gradient = (
        y.reshape([*y.dims[:first], prod(y.dims[first:])])
        for y in (widened(full(x.dims, 0, x.dtype)), indices, widened(gradient))
    )
    return put_along(zeros, indices, gradient, first, "add").reshape(x.dims)


@lowers("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
def max_pool_backward(call: Call, gradient: Array, x: Array, *rest: Any) -> Array:
    """Each input looks at the few windows that cover it, so no atomics are needed."""
    *steps, _, indices = rest
    first = x.rank - _rank_of(call)
    windows = _windows(x.dims[first:], gradient.dims[first:], *steps)
    covering = [ceil_div((w.size - 1) * w.window_dilation + 1, w.stride) for w in windows]
    if prod(covering) > _MAX_UNROLLED_TAPS:
        return scattered_to_maxima(call, gradient, x, indices)

    def at_inputs(y: Array, shifts: Sizes, fill: int) -> Array:
        """For each input, the value of the window that is `shifts` before the last one to cover it."""
        y = y.move_axis(first - 1, -1)
        for axis, w, shift in zip(itertools.count(first - 1), windows, shifts):
            before, count, after = y.dims[:axis], y.dims[axis], y.dims[axis + 1 :]
            y = y.broadcast([*before, count, w.stride, *after], [a + (a > axis) for a in range(y.rank)])
            y, low = y.reshape([*before, count * w.stride, *after]), shift * w.stride - w.low
            y = padded(y, axis, low, x.dims[axis + 1] - low - count * w.stride, fill)
        return y.move_axis(-1, first - 1)

    indices = indices.astype(array.index_type(prod(x.dims[first:])))
    strides = enumerate(row_major_strides(x.dims[first:]), first)
    own = sum(iota(x.dims, axis, indices.dtype) * stride for axis, stride in strides)
    parts = (
        where(at_inputs(indices, shifts, -1).eq(own), at_inputs(widened(gradient), shifts, 0), 0)
        for shifts in itertools.product(*map(range, covering))
    )
    return functools.reduce(Array.__add__, parts)


# Averages


def _divisors(
    inputs: Sizes, outputs: Sizes, windows: Sequence[WindowDim], counts_padding: bool, override: int | None
) -> np.ndarray:
    lengths = []
    for size, count, w in zip(inputs, outputs, windows):
        starts, margin = np.arange(count) * w.stride - w.low, w.low if counts_padding else 0
        lengths.append(np.minimum(starts + w.size, size + margin) - np.maximum(starts, -margin))
    table = np.asarray(override or functools.reduce(np.multiply.outer, lengths))
    return table.flat[0] if (table == table.flat[0]).all() else table


@lowers("avg_pool2d avg_pool3d")
def avg_pool(
    call: Call,
    x: Array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    override: int | None = None,
) -> Array:
    inputs, outputs = (dims[-_rank_of(call) :] for dims in (x.dims, call.out.dims))
    windows = _windows(inputs, outputs, kernel, stride, padding)
    sums = widened(x)
    for axis, w, count in zip(range(-len(windows), 0), windows, outputs):
        if count == 1:  # a global pool, whose window may be far larger than the input
            sums = sums[along(x.rank + axis, slice(w.size - w.low))].sum(axis, keepdims=True)
    sums = _pooled(sums, "add", 0, [w if count > 1 else WindowDim(1) for w, count in zip(windows, outputs)])
    return sums / array.constant(_divisors(inputs, outputs, windows, counts_padding, override), sums.dtype)


@lowers("avg_pool2d_backward avg_pool3d_backward")
def avg_pool_backward(call: Call, gradient: Array, x: Array, *rest: Any) -> Array:
    *steps, _, counts_padding, override = rest
    inputs, outputs = (dims[-_rank_of(call) :] for dims in (x.dims, gradient.dims))
    windows, gradient = _windows(inputs, outputs, *steps), widened(gradient)
    divisors = array.constant(_divisors(inputs, outputs, windows, counts_padding, override), gradient.dtype)
    shares, spread = gradient / divisors, []
    for axis, w, size in zip(itertools.count(x.rank - len(windows)), windows, inputs):
        if w.size <= w.stride or shares.dims[axis] == 1:
            shares = _to_disjoint_windows(shares, axis, w, size)
            spread.append(WindowDim(1))
        else:
            spread.append(WindowDim(w.size, 1, w.size - 1 - w.low, w.size - 1 - w.high, w.stride))
    return _pooled(shares, "add", 0, spread)


def _to_disjoint_windows(x: Array, axis: int, w: WindowDim, size: int) -> Array:
    """Each of `size` inputs gets the value of the one window that covers it, or zero."""
    before, count, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    taps = min(w.size, w.low + size)
    period = w.stride if count > 1 else taps
    x = x.broadcast([*before, count, taps, *after], [a + (a > axis) for a in range(x.rank)])
    x = padded(x, axis + 1, 0, period - taps).reshape([*before, count * period, *after])
    return padded(x, axis, -w.low, size + w.low - count * period)


def _adaptive_members(size: int, count: int) -> np.ndarray:
    """Whether each of `count` windows holds each of `size` inputs."""
    windows, places = np.arange(count)[:, None], np.arange(size)
    return (places >= windows * size // count) & (places < -(-(windows + 1) * size // count))


def _sums_of_runs(x: Array, axis: int, members: np.ndarray) -> Array:
    """Along an axis, the sum of the adjacent elements that each row of `members` marks."""
    lengths = members.sum(1)
    count, longest, before, after = len(members), int(lengths.max()), x.dims[:axis], x.dims[axis + 1 :]
    if count * longest == x.dims[axis]:
        return x.reshape([*before, count, longest, *after]).sum(axis + 1)
    runs = x.take(array.constant(members.argmax(1)[:, None] + np.arange(longest), dtypes.S32), axis)
    is_member = array.constant(np.arange(longest) < lengths[:, None], dtypes.PRED)
    return where(is_member.broadcast(runs.dims, [axis, axis + 1]), runs, 0).sum(axis + 1)


def _per_member(x: Array, axis: int, members: np.ndarray) -> Array:
    return x / array.constant(members.sum(1), x.dtype).broadcast(x.dims, [axis])


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Array, _: Sizes) -> list[Array]:
    """A short window repeats its last element, so that all have one size."""
    first, dims = x.rank - _rank_of(call), call.out.dims
    inputs = x.dims[first:]
    places = iota([prod(inputs)], 0, array.index_type(prod(inputs))).reshape(inputs)
    for axis, (size, count) in enumerate(zip(inputs, dims[first:])):
        members = _adaptive_members(size, count)
        lengths = members.sum(1, keepdims=True)
        runs = members.argmax(1)[:, None] + np.minimum(np.arange(lengths.max()), lengths - 1)
        places = places.take(array.constant(runs, dtypes.S32), axis).move_axis(axis + 1, -1)
    places = places.reshape([*dims[first:], places.size // prod(dims[first:])])
    candidates = x.reshape([*x.dims[:first], prod(inputs)]).take(places, first)
    best, taps = extreme("GT", candidates, len(dims))
    return [best, take_along(places.broadcast(candidates.dims), taps[..., None], len(dims))[..., 0]]


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_avg_pool(call: Call, x: Array, _: Sizes) -> Array:
    x = widened(x)
    for axis in range(x.rank - _rank_of(call), x.rank):
        members = _adaptive_members(x.dims[axis], call.out.dims[axis])
        x = _per_member(_sums_of_runs(x, axis, members), axis, members)
    return x


@lowers("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def adaptive_avg_pool_backward(call: Call, gradient: Array, x: Array) -> Array:
    gradient = widened(gradient)
    for axis in range(x.rank - _rank_of(call), x.rank):
        members = _adaptive_members(x.dims[axis], gradient.dims[axis])
        gradient = _sums_of_runs(_per_member(gradient, axis, members), axis, members.T)
    return gradient
