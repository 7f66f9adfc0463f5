"""Finds a long row's maximum and its sum of exponentials in one pass, as a loss over a vocabulary needs them.

    m = max(x);  s = sum(exp(x - m))    becomes   m, s = reduce((x, 1), rescale the sum with the smaller maximum)

Such a row does not stay in registers, so each pass reads it from memory again.
"""

from math import inf, prod

from hlocc.ir import Computation, Instruction, Module, Shape, array, build, dtypes, ops
from hlocc.ir.array import Array, where
from hlocc.ir.match import combiner_opcode, splat_value
from hlocc.ir.rewrite import rewrite
from hlocc.ir.shape import other_axes
from hlocc.passes.context import Context

MIN_ROW = 1 << 15  # elements


def merge_softmax_reductions(module: Module, context: Context) -> None:
    for computation in module.computations() if context.target.is_gpu else ():
        _merge_in(computation)


def _merge_in(computation: Computation) -> None:
    replacements: dict[Instruction, Instruction] = {}
    sums: dict[Instruction, Instruction] = {}  # of `exp(x - m)`, for each maximum
    for total in computation.census.callers:
        if (found := _match(total)) is None:
            continue
        maximum, shift = found
        if maximum not in sums:
            replacements[maximum], sums[maximum] = _online(maximum)
        # The factor is 1, unless the maximum is not finite. The row's sum is then 0, infinite or NaN as it is.
        factor = array.exp(Array(maximum) - Array(build.reshape(shift, maximum.dims)))
        replacements[total] = (Array(sums[maximum]) * factor).inst
    if replacements:
        rewrite(computation, replacements.get)


def _is_reduction(inst: Instruction, opcode: str, identity: float) -> bool:
    if not isinstance(inst.op, ops.Reduce) or inst.dtype is not dtypes.F32:
        return False
    is_plain = inst.operands[0].dtype is dtypes.F32 and combiner_opcode(inst.op.to_apply) == opcode
    return is_plain and splat_value(inst.operands[1]) == identity


def _match(total: Instruction) -> tuple[Instruction, Instruction] | None:
    """For `sum(exp(x - shift))` over long rows, returns `max(x)` and the shift, if that is the same where finite."""
    if not _is_reduction(total, "add", 0) or (power := total.operands[0]).opcode != "exponential":
        return None
    axes, difference = total.op_as(ops.Reduce).dimensions, power.operands[0]
    if difference.opcode != "subtract" or prod(power.dims[axis] for axis in axes) < MIN_ROW:
        return None
    x, spread = difference.operands
    kept = tuple(axis for axis in other_axes(x.shape.rank, axes) if x.dims[axis] != 1)
    if spread.op != ops.Broadcast(kept) or spread.operands[0].shape.size != total.shape.size:
        return None
    maximum = _unguarded(spread.operands[0])
    is_own = _is_reduction(maximum, "maximum", -inf) and maximum.operands[0] is x
    is_alike = is_own and sorted(maximum.op_as(ops.Reduce).dimensions) == sorted(axes)
    return (maximum, spread.operands[0]) if is_alike else None


def _unguarded(value: Instruction) -> Instruction:
    """Returns the earliest array that `value` equals wherever that is finite."""
    while True:
        match value.opcode, value.operands:
            case "reshape", [x]:
                value = x
            case "maximum", [x, y] if -inf in (splat_value(x), splat_value(y)):
                value = y if splat_value(x) == -inf else x
            case "select", [test, x, other] if test.opcode == "is-finite" and splat_value(other) == 0:
                if test.operands[0] is not x:
                    return value
                value = x
            case _:
                return value


def _online(maximum: Instruction) -> list[Instruction]:
    def combine(left: Array, left_sum: Array, right: Array, right_sum: Array) -> Array:
        # Equal infinities count as ties, so that each sum stays finite and at least 1.
        scale = where(left.eq(right), 1, array.exp(-array.apply("abs", left - right)))
        is_left = left > right
        total = where(is_left, left_sum, right_sum) + where(is_left, right_sum, left_sum) * scale
        return array.pack([array.apply("maximum", left, right), total])

    x, lowest = maximum.operands
    op = ops.Reduce(
        maximum.op_as(ops.Reduce).dimensions,
        to_apply=array.trace("online_softmax", [Shape(x.dtype)] * 4, combine),
    )
    return build.unpack(build.make(op, x, build.full(x.shape, 1), lowest, build.full(lowest.shape, 0)))
