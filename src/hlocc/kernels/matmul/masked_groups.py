"""Recognizes the dense form in which JAX lowers `ragged_dot` for a CPU, and gives the ragged dot back.

That form repeats an operand for each group, with zeros outside the group's range, and so does the work once for
each group. It also multiplies those zeros by the other groups' weights, so that a NaN there reaches every row.
`ragged_dot` itself does not, and that is the meaning which is restored.
"""

from typing import NamedTuple

from hlocc.ir import Instruction, Shape, ops
from hlocc.ir.array import Array, make
from hlocc.ir.attributes import WindowDim
from hlocc.ir.match import combiner_opcode, splat_value
from hlocc.passes.context import Context


class _Masked(NamedTuple):
    """`array`, repeated along a new first axis, with one group's range of `axis` left in each copy."""

    array: Instruction
    axis: int
    sizes: Instruction


def recognize_ragged_dot(dot: Instruction, context: Context) -> Array | None:
    op, (lhs, rhs) = dot.op_as(ops.Dot), dot.operands
    if (left := _masked(lhs)) is None:
        return None
    pairs = list(zip(op.lhs_contracting_dims, op.rhs_contracting_dims))
    summed = tuple(axis - 1 for axis, _ in pairs if axis)
    grouped = tuple(other for axis, other in pairs if not axis)
    if grouped and not op.lhs_batch_dims and left.axis not in summed:
        rhs_summed = tuple(other for axis, other in pairs if axis)
    elif op.lhs_batch_dims == op.rhs_batch_dims == (0,) and (right := _masked(rhs)):
        if right.sizes is not left.sizes or (left.axis + 1, right.axis + 1) not in pairs:
            return None
        rhs, rhs_summed = right.array, tuple(other - 1 for _, other in pairs)
    else:
        return None
    ragged = ops.RaggedDot(
        lhs_contracting_dims=summed,
        rhs_contracting_dims=rhs_summed,
        precision=op.precision,
        lhs_ragged_dims=(left.axis,),
        rhs_group_dims=grouped,
    )
    return make(ragged, *map(Array, (left.array, rhs, left.sizes)), shape=Shape(dot.dtype))


def _masked(x: Instruction) -> _Masked | None:
    """Matches `where((starts <= iota) & (iota < ends), array, 0)`, with `ends = cumsum(sizes)`."""
    if x.opcode != "select" or x.operands[0].opcode != "and" or splat_value(x.operands[2]) != 0:
        return None
    (from_start, before_end), copies = x.operands[0].operands, x.operands[1]
    if from_start.op != ops.Compare("LE") or before_end.op != ops.Compare("LT"):
        return None
    (starts, iota), (same_iota, ends) = from_start.operands, before_end.operands
    is_repeated = copies.op == ops.Broadcast(tuple(range(1, x.shape.rank)))
    if not (is_repeated and starts.op == ends.op == ops.Broadcast((0,)) and iota is same_iota):
        return None
    [starts], [ends] = starts.operands, ends.operands
    if not (isinstance(iota.op, ops.Iota) and iota.op.iota_dimension and iota.dtype.is_integer):
        return None
    if not (_is_cumsum(ends) and _are_starts(starts, ends)):
        return None
    return _Masked(copies.operands[0], iota.op.iota_dimension - 1, ends.operands[0])


def _are_starts(x: Instruction, ends: Instruction) -> bool:
    """JAX 0.12 subtracts the sizes from the ends, and 0.11 puts a zero before all ends but the last."""
    if x.opcode == "subtract":
        return x.operands[0] is ends and x.operands[1] is ends.operands[0]
    if x.opcode != "concatenate" or len(x.operands) != 2:
        return False
    zero, rest = x.operands
    all_but_last = ops.Slice((0,), (ends.shape.size - 1,), (1,))
    return splat_value(zero) == 0 and rest.op == all_but_last and rest.operands[0] is ends


def _is_cumsum(x: Instruction) -> bool:
    match x.op:
        case ops.Scan(reverse=reverse):
            is_running = not reverse
        case ops.ReduceWindow(window=window):
            is_running = window == (WindowDim(x.shape.size, low=x.shape.size - 1),)
        case _:
            return False
    is_sum = combiner_opcode(x.op.to_apply) == "add" and splat_value(x.operands[1]) == 0
    return is_running and is_sum and x.operands[0].shape == x.shape
