"""Counts loops, takes invariant work and dead state out of them, and unrolls where that saves memory traffic."""

from collections.abc import Sequence

from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.graph import users_of
from hlocc.ir.match import splat_value
from hlocc.ir.ops import ELEMENTWISE
from hlocc.ir.rewrite import instantiate, rewrite
from hlocc.passes.branches import select_cheap_branches
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.context import Context
from hlocc.passes.folding import fold_constants

_MAX_UNROLLED = 300  # instructions
_FREE = {
    "parameter",
    "constant",
    "iota",
    "broadcast",
    "reshape",
    "slice",
    "transpose",
    "tuple",
    "get-tuple-element",
}
_COUNTING = ("iota", "broadcast", "reshape", "convert", "add", "multiply", "shift-right-logical", "compare")
_SMALL_TABLE = 64  # elements
_SMALL_STATE = 1024
_OPAQUE = ("loop", "switch", "dot", "convolution", "sort", "custom-call")
_POINTWISE = ELEMENTWISE | {"parameter", "broadcast", "reshape", "iota", "bitcast-convert"}
_SHIFTS = ("slice", "pad", "reverse", "transpose", "reduce-window", "concatenate")


def optimize_loops(module: Module, context: Context) -> None:
    with_loops = [c for c in module.computations() if any(inst.opcode == "loop" for inst in c.instructions)]
    for computation in with_loops:
        for loop in (inst for inst in computation.instructions if inst.opcode == "loop"):
            select_cheap_branches(loop.op_as(ops.Loop).body, context.target)
        users = users_of(computation)

        def improve(
            inst: Instruction, users: dict[Instruction, list[Instruction]] = users
        ) -> Instruction | None:
            if inst.opcode != "loop" or inst not in users or inst.has_side_effect():
                return through_tuple(inst)
            return build.pack(
                _improved(inst, {user.op_as(ops.GetTupleElement).index for user in users[inst]})
            )

        rewrite(computation, improve)
    if with_loops and "constant-folding" not in context.options.disable_passes:
        fold_constants(module, context)  # an unrolled step knows its counter


def _trip_count(loop: Instruction) -> int | None:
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


def _improved(loop: Instruction, used: set[int]) -> list[Instruction]:
    """Returns the loop's results. Those not in `used` may be anything of the right shape."""
    op = loop.op_as(ops.Loop)
    condition, body, starts = op.condition, op.body, list(loop.operands)
    trips = op.trip_count if op.trip_count is not None else _trip_count(loop)

    def advanced(state: Sequence[Instruction], steps: int) -> list[Instruction]:
        for _ in range(steps):
            state = build.unpack(instantiate(body, state))
        return list(state)

    factor = 1 if trips is None else _unroll_factor(body, trips)
    if trips is not None:
        if factor >= trips:
            return advanced(starts, trips)
        starts, trips = advanced(starts, trips % factor), trips // factor
    changing = [n for n, (old, new) in enumerate(zip(body.parameters, body.results)) if old is not new]
    # The new body is first written in terms of the outer values, so that what depends on them alone shows.
    state = [build.parameter(0, x.shape) if n in changing else x for n, x in enumerate(starts)]
    updated = advanced(state, factor)
    test = instantiate(condition, state) if trips is None else build.constant(True)
    outer = set(starts)
    live = _live_state(state, updated, test, [n for n in changing if n in used], changing, outer)
    carried, results = [state[n] for n in live], [updated[n] for n in live]
    captured = _captures([test, *results], set(carried), outer)
    operands = [*(starts[n] for n in live), *captured]
    new = build.make(
        ops.Loop(
            _closed("condition", carried + captured, test),
            _closed("body", carried + captured, build.pack(results + captured)),
            trip_count=trips,
        ),
        *operands,
    )
    return [build.element(new, live.index(n)) if n in live else start for n, start in enumerate(starts)]


def _up_to(boundary: set[Instruction], roots: Sequence[Instruction]) -> list[Instruction]:
    """Returns the roots and what they depend on short of the boundary, operands first."""
    order: dict[Instruction, None] = {}
    pending = list(reversed(roots))
    while pending:
        inst = pending[-1]
        missing = (
            [] if inst in boundary else [x for x in inst.operands if x not in order and x not in boundary]
        )
        pending.extend(reversed(missing))
        if not missing and pending.pop() not in boundary:
            order[inst] = None
    return list(order)


def _live_state(
    state: list[Instruction],
    updated: list[Instruction],
    test: Instruction,
    used: list[int],
    changing: list[int],
    outer: set[Instruction],
) -> list[int]:
    numbers = {state[n]: n for n in changing}
    live, seen, pending = set(used), set(outer), [test, *(updated[n] for n in used)]
    while pending:
        inst = pending.pop()
        if inst not in seen:
            seen.add(inst)
            pending.extend(inst.operands)
            if inst in numbers:
                live.add(numbers[inst])
                pending.append(updated[numbers[inst]])
    return sorted(live)


def _captures(
    roots: list[Instruction], carried: set[Instruction], outer: set[Instruction]
) -> list[Instruction]:
    """Returns the invariant values that the loop is given. What is free to compute, or only repeats, stays inside."""
    order = _up_to(outer, roots)
    varying = set(carried)
    for inst in order:
        if not varying.isdisjoint(inst.operands):
            varying.add(inst)
    known: set[Instruction] = set()  # what will fold, or costs less to count than to load
    for inst in order:
        is_small = (
            inst.shape.size <= _SMALL_TABLE and inst.opcode in _POINTWISE | _FREE and inst not in varying
        )
        if (is_small or inst.opcode in _COUNTING) and all(
            x in known or _is_literal(x) for x in inst.operands
        ):
            known.add(inst)
    captured: dict[Instruction, None] = {}
    inside, pending = set(carried), list(roots)
    while pending:
        inst = pending.pop()
        if inst in inside or inst in captured:
            continue
        repeats = inst.opcode in _FREE or all(x.opcode in ("broadcast", "iota") for x in inst.operands)
        is_element = inst.opcode == "get-tuple-element"
        if (
            inst in varying
            or inst in known
            or _is_literal(inst)
            or (inst not in outer and repeats and not is_element)
        ):
            inside.add(inst)
            pending.extend(inst.operands)
        else:
            captured[inst] = None
    return list(captured)


def _is_literal(inst: Instruction) -> bool:
    is_splat = inst.opcode in ("broadcast", "constant") and splat_value(inst) is not None
    return is_splat or (inst.opcode == "constant" and inst.shape.size <= _SMALL_TABLE)


def _closed(name: str, inputs: list[Instruction], root: Instruction) -> Computation:
    """Returns a computation of `root` with a parameter for each input."""
    parameters = [build.parameter(number, x.shape) for number, x in enumerate(inputs)]
    between = Computation(name, inputs, root, _up_to(set(inputs), [root]))
    return Computation.of(name, parameters, instantiate(between, parameters))


def _unroll_factor(body: Computation, trips: int) -> int:
    """Returns how many steps to take at a time."""
    size = sum(
        inst.opcode not in ("parameter", "constant", "broadcast", "reshape") for inst in body.instructions
    )
    if size > _MAX_UNROLLED or any(inst.opcode in _OPAQUE for inst in body.instructions):
        return 1
    large = {inst.opcode for inst in body.instructions if inst.shape.size > _SMALL_STATE}
    users = users_of(body)
    changing = [old for old, new in zip(body.parameters, body.results) if old is not new]
    only_fuses = large or {inst.opcode for inst in body.instructions} <= _POINTWISE | {*_FREE, "concatenate"}
    if only_fuses and large <= _POINTWISE:  # the state then stays in registers from one step to the next
        if trips * size <= 2 * _MAX_UNROLLED and (large or trips <= 8):
            return trips
        # If no element needs another's state, fusion puts the whole loop in one kernel.
        mixes = (u for old in changing if old.shape.size > _SMALL_STATE for u in users[old])
        if any(user.opcode not in _POINTWISE for user in mixes):
            return max(min(_MAX_UNROLLED // (2 * size), 4), 1)
    # A stencil cannot update in place, but two steps can go there and back without a copy.
    shifts = (
        old
        for old in changing
        for u in users[old]
        if u.opcode in _SHIFTS and 2 * u.shape.size >= old.shape.size
    )
    return 2 if trips >= 4 and any(old.shape.size > _SMALL_STATE for old in shifts) else 1
