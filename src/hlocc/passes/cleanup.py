"""Common subexpression and dead code elimination."""

from dataclasses import replace
from functools import cache
from typing import Any

from hlocc.ir import Computation, Instruction, Module, ops


def through_tuple(inst: Instruction) -> Instruction | None:
    """Reads an element straight from a `tuple`, for passes that replace an op of several results by one."""
    if isinstance(inst.op, ops.GetTupleElement) and inst.operands[0].opcode == "tuple":
        return inst.operands[0].operands[inst.op.index]
    return None


def cse(module: Module) -> None:
    """Keeps one of each set of instructions with equal op, operands and attributes."""
    twins: dict[Any, Computation] = {}
    earlier_twin: dict[Computation, Computation] = {}
    with_twin = cache(lambda op: replace(op, to_apply=earlier_twin[op.to_apply]))
    for computation in module.computations():
        for inst in computation.census.callers:
            if isinstance(op := inst.op, ops.Combining) and op.to_apply in earlier_twin:
                inst.op = with_twin(op)
        _merge_equal(computation)
        is_scalar = not any(parameter.dims for parameter in computation.parameters)
        if (
            is_scalar
            and (twin := twins.setdefault(structure_of(computation), computation)) is not computation
        ):
            earlier_twin[computation] = twin


def _merge_equal(computation: Computation) -> None:
    """Attributes are slow to hash, so they count only among instructions with one opcode and the same operands."""
    first_alike: dict[Any, Instruction] = {}
    known: dict[Any, Instruction] = {}
    merged: dict[Instruction, Instruction] = {}
    is_unaffected = merged.keys().isdisjoint
    for inst in computation.instructions:
        if not is_unaffected(inst.operands):
            inst.operands = tuple(map(merged.get, inst.operands, inst.operands))
        first = first_alike.setdefault((inst.opcode, inst.operands), inst)
        if first is inst or inst.has_side_effect() or inst.opcode == "barrier":
            continue
        if (inst.op is first.op or inst.op == first.op) and inst.shape == first.shape:
            merged[inst] = first
        elif (twin := known.setdefault((first, inst.shape, *vars(inst.op).values()), inst)) is not inst:
            merged[inst] = twin
    if merged:
        computation.instructions = [inst for inst in computation.instructions if inst not in merged]
        computation.root = merged.get(computation.root, computation.root)


def structure_of(computation: Computation) -> Any:
    """Returns a key that is equal for computations that differ only in names, as the combiners of sums do."""
    numbers = {inst: number for number, inst in enumerate(computation.instructions)}
    body = [(i.op, i.shape, *map(numbers.get, i.operands)) for i in computation.instructions]
    return numbers[computation.root], *body


def dce(module: Module) -> None:
    """Removes what neither the root nor a side effect needs."""
    for computation in module.computations():
        remove_dead(computation)


def remove_dead(computation: Computation) -> None:
    if computation.census.live_wiring and computation.census.live_wiring == _wiring(computation):
        return
    live = {computation.root, *computation.parameters}
    for inst in reversed(computation.instructions):
        if inst in live:
            live.update(inst.operands)
        elif inst.has_side_effect():
            live.update(inst.operands, [inst])
    if not live.issuperset(computation.instructions):
        computation.instructions = list(filter(live.__contains__, computation.instructions))
    computation.census.live_wiring = _wiring(computation)


def _wiring(computation: Computation) -> object:
    """All that makes an instruction live. Most passes change none of it, which is quicker to see than what is dead."""
    return computation.root, [*computation.parameters], [inst.operands for inst in computation.instructions]
