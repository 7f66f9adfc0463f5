"""select-and-scatter, and the reduce-windows that are prefix reductions."""

from collections.abc import Sequence
from itertools import product
from math import prod

from hlocc.intmath import ceil_div
from hlocc.ir import Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, full, index_type, iota, make, operands_of, pack, trace, unpack, where
from hlocc.ir.attributes import WindowDim
from hlocc.ir.match import combiner_opcode, is_positive_zero
from hlocc.ir.shape import row_major_strides
from hlocc.passes.expand.basic import vectorize

_MAX_UNROLLED_WINDOW = 32
_MIN_SCAN_LENGTH = 5  # below this, a window fuses with its neighbours and a scan would not


def reduce_window(inst: Instruction) -> Array | None:
    """Turns a cumulative window into a scan. As in XLA, the initial value is taken to be the combiner's identity."""
    op = inst.op_as(ops.ReduceWindow)
    moving = [(axis, w) for axis, w in enumerate(op.window) if w != WindowDim(1)]
    if len(moving) != 1:
        return None
    axis, window = moving[0]
    size = inst.operands[0].dims[axis]
    # A window combines its padding too, and complex infinities do not stay identities when they meet.
    fuses = size < _MIN_SCAN_LENGTH and not inst.operands[0].dtype.is_complex
    if fuses or window not in (WindowDim(size, low=size - 1), WindowDim(size, high=size - 1)):
        return None
    types = [shape.dtype for shape in inst.shape.leaves()] * 2
    operands = [x.astype(dtype) for x, dtype in zip(operands_of(inst), types)]
    return make(ops.Scan(axis, to_apply=op.to_apply, reverse=window.high > 0), *operands)


def select_and_scatter(inst: Instruction) -> Array:
    (x, source, init), op = operands_of(inst), inst.op_as(ops.SelectAndScatter)
    window = op.window
    source, total = source.astype(inst.dtype), init.astype(inst.dtype).broadcast(x.dims)
    if not source.size or not x.size:
        return total
    dilated = any(w.base_dilation > 1 or w.window_dilation > 1 for w in window)
    if dilated or not 0 < prod(w.size for w in window) <= _MAX_UNROLLED_WINDOW:
        return _scatter_form(op, x, source, total)
    return _gather_form(op, x, source, total)


def _gather_form(op: ops.SelectAndScatter, x: Array, source: Array, total: Array) -> Array:
    """Expands without a scatter.

    Each window notes which offset it selects; each element then asks the few windows that cover it.
    """
    window = op.window
    overlaps = [ceil_div(w.size, w.stride) for w in window]
    extents = [overlap * w.stride for overlap, w in zip(overlaps, window)]
    steps = row_major_strides(extents)
    winner = _winners(op, x, source.dims, steps, dtypes.S8 if prod(extents) < 128 else dtypes.S32)
    # A cell is the `stride` elements from the start of a window to the start of the next.
    cells = [n for size, w in zip(source.dims, window) for n in (size, w.stride)]
    covered = [size * w.stride for size, w in zip(source.dims, window)]
    in_cell = full(cells, 0, winner.dtype)
    for axis, w in enumerate(window):
        in_cell = in_cell + iota(cells, 2 * axis + 1, winner.dtype) * steps[axis] if w.stride > 1 else in_cell
    winner, source = (y.broadcast(cells, range(0, len(cells), 2)) for y in (winner, source))
    sums_from_zero = combiner_opcode(op.scatter) == "add" and is_positive_zero(total.inst)
    for shifts in product(*(reversed(range(overlap)) for overlap in overlaps)):
        low = [shift * w.stride - w.low for shift, w in zip(shifts, window)]
        high = [size - before - n for size, before, n in zip(x.dims, low, covered)]
        offset = sum(shift * w.stride * step for shift, w, step in zip(shifts, window, steps))
        chosen = winner.eq(in_cell + offset)
        if sums_from_zero:  # adding zeros changes nothing then, and each partial sum is read just once
            total = total + where(chosen, source, 0).reshape(covered).pad(low, high)
        else:
            combined = vectorize(op.scatter, [total, source.reshape(covered).pad(low, high)])[0]
            total = where(chosen.reshape(covered).pad(low, high, False), combined, total)
    return total


def _winners(
    op: ops.SelectAndScatter, x: Array, dims: Sequence[int], steps: Sequence[int], dtype: dtypes.DType
) -> Array:
    """Returns the offset that each window selects, weighted by `steps`, or -1 if it holds only padding."""
    window = op.window
    padded = x.pad([w.low for w in window], [w.high for w in window])
    best, winner, surely_found = full(dims, 0, x.dtype), full(dims, -1, dtype), False
    for offsets in product(*(range(w.size) for w in window)):
        spans = [slice(k, k + (n - 1) * w.stride + 1, w.stride) for k, n, w in zip(offsets, dims, window)]
        value, code = padded[tuple(spans)], sum(k * step for k, step in zip(offsets, steps))
        bounds = []
        for axis, (k, w) in enumerate(zip(offsets, window)):
            position = iota(dims, axis) * w.stride + (k - w.low)
            bounds += [position >= 0] if k < w.low else []
            bounds += [position < x.dims[axis]] if spans[axis].stop - w.low > x.dims[axis] else []
        if not any(offsets) and not bounds:
            best, winner = value, full(dims, code, dtype)
        else:
            takes = ~vectorize(op.select, [best, value])[0]
            takes = takes if surely_found else takes | (winner < 0)
            for bound in bounds:
                takes = takes & bound
            best, winner = where(takes, value, best), where(takes, code, winner)
        surely_found |= not bounds
    return winner


def _scatter_form(op: ops.SelectAndScatter, x: Array, source: Array, total: Array) -> Array:
    """Reduces each window to the position that it selects, and scatters there."""
    dtype = index_type(x.size)

    def choose(a: Array, i: Array, b: Array, j: Array) -> Array:
        in_order = i < j
        pair = [where(in_order, a, b), where(in_order, b, a)]
        keeps = (j < 0) | ((i >= 0) & vectorize(op.select, pair)[0].eq(in_order))
        return pack([where(keeps, a, b), where(keeps, i, j)])

    chosen = make(
        ops.ReduceWindow(
            window=op.window, to_apply=trace("choose", [Shape(x.dtype), Shape(dtype)] * 2, choose)
        ),
        *(x, iota([x.size], 0, dtype).reshape(x.dims), full((), 0, x.dtype), full((), -1, dtype)),
    )
    return total.flatten().put(unpack(chosen)[1], source, op.scatter).reshape(x.dims)
