"""What a loop's counter does: how many trips it makes, and which values it takes."""

import numpy as np

from hlocc.interpreter import interpret
from hlocc.ir import Computation, Instruction, Module, Shape, build, ops
from hlocc.ir.match import splat_value
from hlocc.passes.loops.open_loop import OpenLoop, up_to

_MAX_LISTED_TRIPS = 1 << 20
_MAX_COUNT = 1 << 61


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


def values_by_trip(loop: OpenLoop, index: Instruction) -> np.ndarray | None:
    """Returns an integer scalar's value in each trip, if it follows from counters and constants alone."""
    if loop.trips is None or loop.trips > _MAX_LISTED_TRIPS:
        return None
    numbers = {loop.state[n]: n for n in loop.changing}
    listed: dict[Instruction, Instruction] = {}
    for inst in [*(x for x in loop.outer if x.shape.size == 1), *up_to(loop.outer, [index])]:
        shape = Shape(inst.dtype, (loop.trips,))
        if (value := splat_value(inst)) is not None:
            listed[inst] = build.full(shape, value)
        elif inst in loop.outer or inst.shape.size != 1 or inst.dtype.is_float:
            continue
        elif inst in numbers:
            if (counts := _counter_values(loop, numbers[inst], loop.trips)) is not None:
                listed[inst] = build.constant(counts)
        elif all(x in listed for x in inst.operands):
            if inst.opcode == "reshape":
                listed[inst] = listed[inst.operands[0]]
            elif inst.op.is_elementwise:
                listed[inst] = inst.with_operands([listed[x] for x in inst.operands], shape)
    if index not in listed:
        return None
    [values] = interpret(Module("index", Computation.of("index", [], listed[index])), [])
    return values


def _counter_values(loop: OpenLoop, number: int, trips: int) -> np.ndarray | None:
    """Returns the values of state that starts at a constant, and to which each trip adds a constant."""
    counter, value, step = loop.state[number], loop.updated[number], 0
    if not counter.dtype.is_integer or (start := splat_value(loop.starts[number])) is None:
        return None
    while value is not counter:
        if value.opcode not in ("add", "subtract"):
            return None
        rest, term = value.operands
        if value.opcode == "add" and splat_value(term) is None:
            rest, term = term, rest
        if (known := splat_value(term)) is None:
            return None
        step, value = step + (int(known) if value.opcode == "add" else -int(known)), rest
    lowest, highest = counter.dtype.integer_range
    if not all(
        max(lowest, -_MAX_COUNT) <= int(start) + n * step <= min(highest, _MAX_COUNT) for n in (0, trips)
    ):
        return None
    return (int(start) + np.arange(trips) * step).astype(counter.dtype.numpy)
