"""What a loop's counter does: how many trips it makes, and which values it takes."""

from hlocc.ir import Instruction, ops
from hlocc.ir.match import splat_value


def count_trips(loop: Instruction) -> int | None:
    """Returns the trip count of `for (i = a; i < b; i += c)` with constant a, b and c."""
    op = loop.op_as(ops.Loop)
    test, body = op.condition.root, op.body
    if not isinstance(test.op, ops.Compare) or test.op.direction in ("EQ", "NE"):
        return None
    counter, limit = test.operands if test.op.direction in ("LT", "LE") else test.operands[::-1]
    if not isinstance(counter.op, ops.Parameter):
        return None
    number = counter.op.number
    if (
        isinstance(limit.op, ops.Parameter)
        and body.results[limit.op.number] is body.parameters[limit.op.number]
    ):
        limit = loop.operands[limit.op.number]
    update = body.results[number]
    steps = [x for x in update.operands if x is not body.parameters[number]]
    if update.opcode != "add" or len(steps) != 1 or not counter.dtype.is_integer:
        return None
    values = [splat_value(x) for x in (loop.operands[number], limit, steps[0])]
    if any(value is None for value in values):
        return None
    start, end, step = map(int, values)
    if step <= 0:
        return None
    trips = len(range(start, end + 1 if test.op.direction in ("LE", "GE") else end, step))
    return trips if start + trips * step <= counter.dtype.integer_range[1] else None
