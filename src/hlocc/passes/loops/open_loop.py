"""A loop whose body is written in terms of the values around it, which is the form in which passes change one.

An invariant is then the outer instruction itself, so a rewrite can look through it, and can use any outer value
without adding an operand. Closing the loop drops dead state, and hoists what depends on no state.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.graph import users_of
from hlocc.ir.match import splat_value
from hlocc.ir.ops import ELEMENTWISE
from hlocc.ir.rewrite import Rule, instantiate, rewrite
from hlocc.passes.cleanup import through_tuple

FREE = {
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
POINTWISE = ELEMENTWISE | {"parameter", "broadcast", "reshape", "iota", "bitcast-convert"}


@dataclass
class OpenLoop:
    """The three lists have an entry for each operand of the loop. That of an invariant is the same in all."""

    starts: list[Instruction]
    state: list[Instruction]  # placeholders for the values at the start of a trip
    updated: list[Instruction]  # the values at its end
    test: Instruction
    trips: int | None
    outer: set[Instruction]  # the body ends at these values

    @staticmethod
    def of(op: ops.Loop, starts: Sequence[Instruction], steps: int = 1) -> "OpenLoop":
        """Opens a loop without side effects. Each new trip makes `steps` of the old ones."""
        is_invariant = [old is new for old, new in zip(op.body.parameters, op.body.results)]
        state = [x if fixed else build.parameter(0, x.shape) for x, fixed in zip(starts, is_invariant)]
        test = instantiate(op.condition, state) if op.trip_count is None else build.constant(True)
        trips = None if op.trip_count is None else op.trip_count // steps
        return OpenLoop(list(starts), state, advanced(op.body, state, steps), test, trips, set(starts))

    @property
    def changing(self) -> list[int]:
        """The numbers of the entries that are not invariants."""
        return [n for n, (start, old) in enumerate(zip(self.starts, self.state)) if start is not old]

    def instructions(self) -> list[Instruction]:
        """Returns the instructions of the body and the test, operands first."""
        return up_to(self.outer, [self.test, *self.updated])

    def users(self) -> dict[Instruction, list[Instruction]]:
        """Returns the users in the body of each value. The test and each update are used by a `tuple`."""
        users: dict[Instruction, list[Instruction]] = defaultdict(list)
        ends = [build.pack([x]) for x in (self.test, *(self.updated[n] for n in self.changing))]
        for inst in self.instructions() + ends:
            for operand in dict.fromkeys(inst.operands):
                users[operand].append(inst)
        return users

    def varying(self) -> set[Instruction]:
        """Returns the values that depend on the state."""
        varying = {self.state[n] for n in self.changing}
        for inst in self.instructions():
            if not varying.isdisjoint(inst.operands):
                varying.add(inst)
        return varying

    def carry(self, start: Instruction) -> int:
        """Adds state that keeps its first value until the caller updates it, and returns its number."""
        placeholder = build.parameter(0, start.shape)
        self.starts.append(start)
        self.state.append(placeholder)
        self.updated.append(placeholder)
        return len(self.starts) - 1

    def substitute(self, rule: Rule) -> None:
        """Replaces each instruction of the body, once, by what `rule` returns for it."""
        final: dict[Instruction, Instruction] = {}
        for inst in self.instructions():
            inst.operands = tuple(final.get(x, x) for x in inst.operands)
            final[inst] = rule(inst) or inst
        self.test, *self.updated = (final.get(x, x) for x in (self.test, *self.updated))

    def close(self, used: Iterable[int] | None = None) -> list[Instruction]:
        """Returns the results of a new `loop`. Those not in `used` may be anything of the right shape."""
        live = self.live_state(self.changing if used is None else used)
        carried, results = [self.state[n] for n in live], [self.updated[n] for n in live]
        captured = _captures([self.test, *results], set(carried), self.outer)
        condition = _closed("condition", carried + captured, self.test)
        body = _closed("body", carried + captured, build.pack(results + captured))
        loop = build.make(ops.Loop(condition, body, self.trips), *(self.starts[n] for n in live), *captured)
        return [build.element(loop, live.index(n)) if n in live else x for n, x in enumerate(self.starts)]

    def live_state(self, used: Iterable[int]) -> list[int]:
        """Returns the numbers of the changing entries that are used, or that those or the test depend on."""
        numbers = {self.state[n]: n for n in self.changing}
        live = set(used) & set(numbers.values())
        seen, pending = set(self.outer), [self.test, *(self.updated[n] for n in live)]
        while pending:
            inst = pending.pop()
            if inst not in seen:
                seen.add(inst)
                pending.extend(inst.operands)
                if inst in numbers:
                    live.add(numbers[inst])
                    pending.append(self.updated[numbers[inst]])
        return sorted(live)


def is_pure_loop(inst: Instruction) -> bool:
    return inst.opcode == "loop" and not inst.has_side_effect()


def rewrite_loops(
    computation: Computation, rule: Callable[[Instruction, set[int]], list[Instruction] | None]
) -> None:
    """Replaces each loop without side effects, once, by the results that `rule` returns for it.

    The rule is also given the numbers of the results that are used. The others may be anything of the right shape.
    """
    if not any(map(is_pure_loop, computation.census.callers)):
        return
    users = users_of(computation)

    def replaced(inst: Instruction) -> Instruction | None:
        if inst not in users or not is_pure_loop(inst):
            return through_tuple(inst)
        results = rule(inst, {user.op_as(ops.GetTupleElement).index for user in users[inst]})
        return None if results is None else build.pack(results)

    rewrite(computation, replaced)


def rewrite_counted_loops(
    module: Module, rule: Callable[[Instruction, set[int]], list[Instruction] | None]
) -> bool:
    """Applies `rewrite_loops` to each loop of several trips, and returns whether it replaced any."""
    replaced = []

    def noted(inst: Instruction, used: set[int]) -> list[Instruction] | None:
        results = rule(inst, used) if (inst.op_as(ops.Loop).trip_count or 0) > 1 else None
        replaced.append(results is not None)
        return results

    for computation in module.computations():
        rewrite_loops(computation, noted)
    return any(replaced)


def advanced(body: Computation, state: Sequence[Instruction], steps: int) -> list[Instruction]:
    """Returns the state after some copies of the body."""
    for _ in range(steps):
        state = build.unpack(instantiate(body, state))
    return list(state)


def up_to(boundary: set[Instruction], roots: Sequence[Instruction]) -> list[Instruction]:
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


def _captures(
    roots: list[Instruction], carried: set[Instruction], outer: set[Instruction]
) -> list[Instruction]:
    """Returns the invariant values that the loop is given. What is free to compute, or only repeats, stays inside."""
    order = up_to(outer, roots)
    varying = set(carried)
    for inst in order:
        if not varying.isdisjoint(inst.operands):
            varying.add(inst)
    known: set[Instruction] = set()  # what will fold, or costs less to count than to load
    for inst in order:
        is_small = inst.shape.size <= _SMALL_TABLE and inst.opcode in POINTWISE | FREE and inst not in varying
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
        repeats = inst.opcode in FREE or all(x.opcode in ("broadcast", "iota") for x in inst.operands)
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
    between = Computation(name, inputs, root, up_to(set(inputs), [root]))
    return Computation.of(name, parameters, instantiate(between, parameters))
