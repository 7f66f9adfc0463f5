"""Lowers each distinct stage once, so that a model's repeated layers share their scalar code.

A stage's code follows from its expression: the ops and shapes from the stored instruction down to the stored values
that it reads. Walking an expression takes a tenth of the time that lowering it does.
"""

from collections.abc import Container, Hashable
from typing import NamedTuple

from hlocc.fusion.cost import REDUCTIONS, is_unrolled
from hlocc.fusion.stages import Body, lower
from hlocc.ir import Instruction
from hlocc.loops.elements import Elements, distinct_origins, is_generated
from hlocc.targets import Target


class Lowered(NamedTuple):
    kind: int  # equal for stages with equal expressions
    body: Body
    inputs: list[Instruction]
    computed: list[Instruction]  # for reports


class _Expression(NamedTuple):
    key: Hashable  # equal for those that differ only in the values that they read
    members: list[Instruction]  # in an order that follows from the key


class StageLowerer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._first: dict[Hashable, tuple[Lowered, list[Instruction]]] = {}
        self._signatures: dict[Hashable, int] = {}
        self._signature_of: dict[Instruction, int] = {}

    def lower(
        self, inst: Instruction, stored: Container[Instruction], *, in_place: bool, normalizes: bool
    ) -> Lowered:
        """The stage that computes an instruction from `stored` values."""
        expression = self._expression(inst, stored)
        key = expression.key, in_place, normalizes, inst.opcode in REDUCTIONS and is_unrolled(inst)
        if (found := self._first.get(key)) is None:
            e = Elements(stored)
            body = lower(e, inst, self._target, in_place=in_place, normalizes=normalizes)
            lowered = Lowered(len(self._first), body, list(e.inputs), list(e.computed))
            found = self._first[key] = lowered, expression.members
        first, members = found
        own = dict(zip(members, expression.members))
        # A combiner's instructions are no members, and equal expressions share them.
        computed = distinct_origins([own.get(x, x) for x in first.computed])
        return Lowered(first.kind, first.body, [own[x] for x in first.inputs], computed)

    def _expression(self, root: Instruction, stored: Container[Instruction]) -> _Expression:
        members, numbers = [root], {root: 0}
        key: list[Hashable] = []
        for inst in members:
            if inst in stored and inst is not root and not is_generated(inst):
                key.append(inst.shape)
                continue
            key += self._signature(inst), len(inst.operands)
            for operand in inst.operands:
                if operand not in numbers:
                    numbers[operand] = len(members)
                    members.append(operand)
                key.append(numbers[operand])
        return _Expression(tuple(key), members)

    def _signature(self, inst: Instruction) -> int:
        """A number for the instruction's op and shape."""
        if (number := self._signature_of.get(inst)) is None:
            signature = inst.opcode, inst.shape, *vars(inst.op).values()
            number = self._signature_of[inst] = self._signatures.setdefault(signature, len(self._signatures))
        return number
