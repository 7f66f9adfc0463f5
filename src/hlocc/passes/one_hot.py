"""Sums over a one-hot axis, as the gradient of a cross entropy has.

    sum(where(iota == label, scale, 0))    becomes    where(0 <= label < classes, scale, 0)

Without that pass over each row, the gradient of the logits is a plain elementwise kernel.
"""

from hlocc.ir import Instruction, build, ops
from hlocc.ir.array import Array, where
from hlocc.ir.match import combiner_opcode, is_positive_zero


def sum_of_one_hot(total: Instruction) -> Instruction | None:
    op = total.op_as(ops.Reduce)
    is_sum = combiner_opcode(op.to_apply) == "add" and total.dtype.is_float and not total.dtype.is_narrow
    if not is_sum or len(op.dimensions) != 1:
        return None
    (axis,), (terms, start) = op.dimensions, total.operands
    chosen = terms.operands[0] if terms.opcode == "convert" else terms
    if chosen.opcode != "select" or terms.dtype is not total.dtype or terms.dims[axis] < 2:
        return None
    test, scales, rest = chosen.operands
    if test.dims != terms.dims or not is_positive_zero(rest):
        return None
    if (scale := _without_axis(scales, axis)) is None or (has_hit := _has_one_hit(test, axis)) is None:
        return None
    # The other terms are zeros, which make a negative zero positive.
    return (Array(start) + (where(has_hit, scale, 0).astype(total.dtype) + 0)).inst


def _has_one_hit(test: Instruction, axis: int) -> Array | None:
    """For a test that holds at most once along the axis, where it does."""
    if isinstance(test.op, ops.Broadcast) and axis in test.op.dimensions:
        [inner], place = test.operands, test.op.dimensions.index(axis)
        has_hit = _has_one_hit(inner, place) if inner.dims[place] == test.dims[axis] else None
        return has_hit and _broadcast_like(has_hit.inst, test, axis)
    if not isinstance(test.op, ops.Compare) or test.op.direction != "EQ":
        return None
    counter, labels = test.operands if _counts(test.operands[0], axis) else test.operands[::-1]
    last = test.dims[axis] - 1
    is_counter = (
        _counts(counter, axis) and counter.dtype.is_integer and last <= counter.dtype.integer_range[1]
    )
    label = _without_axis(labels, axis) if is_counter else None
    return label and (label >= 0) & (label <= last)


def _counts(x: Instruction, axis: int) -> bool:
    """Whether each element is its own position along the axis."""
    if isinstance(x.op, ops.Broadcast) and axis in x.op.dimensions:
        inner = x.op.dimensions.index(axis)
        return x.operands[0].dims[inner] == x.dims[axis] and _counts(x.operands[0], inner)
    return x.op == ops.Iota(axis)


def _without_axis(x: Instruction, axis: int) -> Array | None:
    """A slice across the axis, if a broadcast makes them all equal."""
    is_repeated = isinstance(x.op, ops.Broadcast) and axis not in x.op.dimensions
    return _broadcast_like(x.operands[0], x, axis) if is_repeated else None


def _broadcast_like(x: Instruction, model: Instruction, axis: int) -> Array:
    """Repeats `x` as the broadcast `model` does its own operand, but leaves out the axis."""
    axes = [a - (a > axis) for a in model.op_as(ops.Broadcast).dimensions if a != axis]
    return Array(build.broadcast(x, model.dims[:axis] + model.dims[axis + 1 :], axes))
