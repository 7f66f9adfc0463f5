"""Proves that an example may leave a loop which runs while any example wants to.

`vmap` writes such a loop so that a finished example keeps its state. It is enough to find a guard such that

1. where the guard is false, a trip changes none of the example's state, on which alone the guard depends, and
2. where it is true, the example wants to go on.

In JAX's own loops the guard is the wish. Equinox carries it as state, and then (2) follows by induction.
"""

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from hlocc.fusion.per_example.ownership import batch_runs
from hlocc.ir import Instruction, dtypes, ops
from hlocc.ir.graph import post_order
from hlocc.ir.loop_state import changing_state

_FALSE, _TRUE = range(2)


def may_leave_early(
    inst: Instruction, votes: Sequence[Instruction], used: Container[int], batch: int
) -> bool:
    """`votes` are the condition's `any`s over the examples, and `used` numbers the results that are read."""
    loop = inst.op_as(ops.Loop)
    changing = changing_state(loop.body)
    own = [n for n in changing if batch_runs(inst.operands[n].dims, batch)]
    uniform = [n for n in changing if n not in own]
    others = [x for x in _conjuncts(loop.condition.root) if x not in votes]
    # Uniform state, such as a count of the trips, ends as the slowest example leaves it.
    if len(votes) != 1 or votes[0] in post_order(others) or any(n in used for n in uniform):
        return False
    wish, terms = votes[0].operands[0], _Terms()
    now = [terms.number(("state", n)) for n in range(len(inst.operands))]

    def at(state: Sequence[int], values: Sequence[Instruction], facts: Mapping[int, int] = {}) -> list[int]:
        given = dict(zip(loop.body.parameters, state)) | dict(zip(loop.condition.parameters, state))
        return terms.of(values, given, facts)

    def implies_wish(guard: Instruction, state: Sequence[int], facts: Mapping[int, int] = {}) -> bool:
        premise, conclusion = at(state, [guard, wish], facts)
        return premise == _FALSE or terms.conjuncts(conclusion) <= terms.conjuncts(premise)

    def is_guard(guard: Instruction) -> bool:
        counters = {part.parameters[n] for part in (loop.body, loop.condition) for n in uniform}
        [term] = at(now, [guard])
        kept = at(now, [loop.body.results[n] for n in own], {term: _FALSE})
        before = at(now, [loop.body.parameters[n] for n in own], {term: _FALSE})
        if kept != before or not counters.isdisjoint(post_order([guard])):
            return False
        first, following = terms.of(inst.operands, {}, {}), at(now, loop.body.results, {term: _TRUE})
        return implies_wish(guard, now) or (implies_wish(guard, first) and implies_wish(guard, following))

    choices = (loop.body.results[n] for n in own if loop.body.results[n].opcode == "select")
    guards = [wish, *(_before_broadcasts(choice.operands[0]) for choice in choices)]
    return any(is_guard(guard) for guard in dict.fromkeys(guards) if guard.dims == wish.dims)


def _conjuncts(inst: Instruction) -> Iterator[Instruction]:
    if inst.opcode == "and":
        for operand in inst.operands:
            yield from _conjuncts(operand)
    else:
        yield inst


def _before_broadcasts(inst: Instruction) -> Instruction:
    while inst.opcode in ("broadcast", "reshape"):
        inst = inst.operands[0]
    return inst


class _Terms:
    """Numbers values so that equal ones have one number, and folds the logic of those that are known."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {"false": _FALSE, "true": _TRUE}
        self._conjuncts: dict[int, frozenset[int]] = {_TRUE: frozenset()}

    def number(self, form: Hashable) -> int:
        return self._numbers.setdefault(form, len(self._numbers))

    def conjuncts(self, term: int) -> frozenset[int]:
        return self._conjuncts.get(term, frozenset([term]))

    def of(
        self, values: Sequence[Instruction], given: Mapping[Instruction, int], facts: Mapping[int, int]
    ) -> list[int]:
        """The terms of values, with those of the parameters `given`, and the `facts` put in for some."""
        found: dict[Instruction, int] = {}
        for inst in post_order(values):
            term = given[inst] if inst in given else self._term(inst, [found[x] for x in inst.operands])
            found[inst] = facts.get(term, term)
        return [found[value] for value in values]

    def _term(self, inst: Instruction, args: list[int]) -> int:
        op, known = inst.op, (_FALSE, _TRUE)
        if isinstance(op, ops.Constant) and inst.dtype is dtypes.PRED and inst.shape.size == 1:
            return _TRUE if op.literal.array.item() else _FALSE
        if inst.opcode in ("broadcast", "reshape") and (args[0] in known or not inst.operands[0].dims):
            return args[0]
        if inst.opcode == "select" and args[0] in known:
            return args[1] if args[0] == _TRUE else args[2]
        if inst.opcode == "not" and args[0] in known:
            return _FALSE if args[0] == _TRUE else _TRUE
        if inst.opcode in ("and", "or") and inst.dtype is dtypes.PRED:
            return self._logic(inst.opcode, args)
        if isinstance(op, ops.Elementwise):  # of scalars or of their broadcasts, it is the same
            return self.number((replace(op, rounded=False), inst.dtype, *args))
        if isinstance(op, ops.Reduce):
            scalars = tuple((x.op, *(y.op for y in x.operands)) for x in op.to_apply.instructions)
            is_plain = len(scalars) == len(op.to_apply.parameters) + 1
            form = op.dimensions, scalars if is_plain else op.to_apply
            return self.number((form, inst.operands[0].dims, *args))
        if inst.opcode == "parameter" or inst.has_side_effect():
            return self.number(inst)
        return self.number((op, inst.shape, *(x.dims for x in inst.operands), *args))

    def _logic(self, opcode: str, args: list[int]) -> int:
        absorbing, neutral = (_FALSE, _TRUE) if opcode == "and" else (_TRUE, _FALSE)
        rest = sorted(set(args) - {neutral})
        if absorbing in rest or len(rest) < 2:
            return absorbing if absorbing in rest else next(iter(rest), neutral)
        term = self.number((opcode, *rest))
        if opcode == "and":
            self._conjuncts[term] = frozenset().union(*map(self.conjuncts, rest))
        return term
