"""Common subexpression and dead code elimination."""

from typing import Any

from hlocc.ir import Computation, Instruction, Module
from hlocc.ir.rewrite import rewrite


def through_tuple(inst: Instruction) -> Instruction | None:
    """A rule for passes that replace an op of several results by a `tuple`."""
    is_element = inst.opcode == "get-tuple-element" and inst.operands[0].opcode == "tuple"
    return inst.operands[0].operands[inst.attrs["index"]] if is_element else None


def cse(module: Module) -> None:
    """Keeps one of each set of instructions with equal op, operands and attributes."""
    twins: dict[Any, Computation] = {}
    first_twin: dict[Computation, Computation] = {}
    for computation in module.computations():
        known: dict[Any, Instruction] = {}

        def earlier(inst: Instruction, known: dict[Any, Instruction] = known) -> Instruction | None:
            if inst.has_side_effect() or inst.opcode == "barrier":
                return None
            if inst.attrs.get("to_apply") in first_twin:
                inst.attrs = inst.attrs | {"to_apply": first_twin[inst.attrs["to_apply"]]}
            return known.setdefault((inst.opcode, inst.shape, inst.operands, *inst.attrs.items()), inst)

        rewrite(computation, earlier)
        if not any(parameter.dims for parameter in computation.parameters):
            first_twin[computation] = twins.setdefault(_structure(computation), computation)


def _structure(computation: Computation) -> Any:
    """Equal for computations that differ only in names, such as the combiner that each sum brings along."""
    numbers = {inst: number for number, inst in enumerate(computation.instructions)}
    body = [
        (i.opcode, i.shape, *map(numbers.get, i.operands), *i.attrs.items()) for i in computation.instructions
    ]
    return numbers[computation.root], *body


def dce(module: Module) -> None:
    """Removes what neither the root nor a side effect needs."""
    for computation in module.computations():
        live = {computation.root, *computation.parameters}
        for inst in reversed(computation.instructions):
            if inst in live or inst.has_side_effect():
                live.add(inst)
                live.update(inst.operands)
        computation.instructions = [inst for inst in computation.instructions if inst in live]
