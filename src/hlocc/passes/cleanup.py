"""Common subexpression and dead code elimination."""

from dataclasses import replace
from typing import Any

from hlocc.ir import Computation, Instruction, Module, ops
from hlocc.ir.rewrite import rewrite


def through_tuple(inst: Instruction) -> Instruction | None:
    """Reads an element straight from a `tuple`, for passes that replace an op of several results by one."""
    if isinstance(inst.op, ops.GetTupleElement) and inst.operands[0].opcode == "tuple":
        return inst.operands[0].operands[inst.op.index]
    return None


def cse(module: Module) -> None:
    """Keeps one of each set of instructions with equal op, operands and attributes."""
    twins: dict[Any, Computation] = {}
    first_twin: dict[Computation, Computation] = {}
    for computation in module.computations():
        known: dict[Any, Instruction] = {}

        def earlier(inst: Instruction, known: dict[Any, Instruction] = known) -> Instruction | None:
            if inst.has_side_effect() or inst.opcode == "barrier":
                return None
            if isinstance(inst.op, ops.Combining) and inst.op.to_apply in first_twin:
                inst.op = replace(inst.op, to_apply=first_twin[inst.op.to_apply])
            return known.setdefault((inst.opcode, inst.shape, inst.operands, *vars(inst.op).values()), inst)

        rewrite(computation, earlier)
        if not any(parameter.dims for parameter in computation.parameters):
            first_twin[computation] = twins.setdefault(_structure(computation), computation)


def _structure(computation: Computation) -> Any:
    """Returns a key that is equal for computations that differ only in names, as the combiners of sums do."""
    numbers = {inst: number for number, inst in enumerate(computation.instructions)}
    body = [(i.op, i.shape, *map(numbers.get, i.operands)) for i in computation.instructions]
    return numbers[computation.root], *body


def dce(module: Module) -> None:
    """Removes what neither the root nor a side effect needs."""
    for computation in module.computations():
        remove_dead(computation)


def remove_dead(computation: Computation) -> None:
    live = {computation.root, *computation.parameters}
    for inst in reversed(computation.instructions):
        if inst in live or inst.has_side_effect():
            live.add(inst)
            live.update(inst.operands)
    computation.instructions = [inst for inst in computation.instructions if inst in live]
