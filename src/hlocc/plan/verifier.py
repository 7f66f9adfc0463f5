"""Checks what every plan pass must keep true."""

import graphlib
from collections.abc import Iterable

from hlocc.plan.steps import NOWHERE, Buffer, Loop, Plan, Step, Tensor


class InvalidPlanError(AssertionError):
    """A fault of hlocc's, since no user writes a plan."""


def verify_plan(entry: Plan) -> None:
    for plan in entry.walk():
        _verify_dataflow(plan)
        for step in plan.steps:
            _verify_step(step)
        if any(value.buffer is not NOWHERE for value in plan.results):
            _verify_buffers(plan)


def _require(holds: bool, value: Tensor, fault: str) -> None:
    if not holds:
        raise InvalidPlanError(f"the {value.shape} of {value.origin.opcode} {value.origin.name} {fault}")


def _variables(values: Iterable[Tensor]) -> list[Tensor]:
    """Without constants, undefined and empty arrays, which no step need write."""
    return [value for value in values if not (value.literal or value.is_undefined) and value.shape.nbytes]


def _verify_dataflow(plan: Plan) -> None:
    writers: dict[Tensor, Step | None] = dict.fromkeys(plan.parameters)
    for step in plan.steps:
        for value in _variables(step.writes):
            _require(value not in writers, value, "is written twice")
            writers[value] = step
    for value in _variables([*plan.results, *(x for step in plan.steps for x in step.inputs())]):
        _require(value in writers, value, "is read and never written")
    before = {step: [*step.after, *(writers[x] for x in _variables(step.inputs()))] for step in plan.steps}
    try:
        graphlib.TopologicalSorter[Step | None](before).prepare()
    except graphlib.CycleError:
        raise InvalidPlanError("steps wait for each other") from None


def _verify_step(step: Step) -> None:
    pairs = [*step.bases.items(), *((value, x) for value, safe in step.overwrites.items() for x in safe)]
    for value, earlier in pairs:
        _require(value in step.writes, value, "takes memory in a step that does not write it")
        _require(value.shape.nbytes == earlier.shape.nbytes, value, "takes memory of another size")
    if step.plans:
        inner = step.plans[-1]
        given = len(step.inputs()) if isinstance(step.work, Loop) else len(step.inputs()) - 1
        if (len(inner.parameters), len(inner.donations)) != (given, len(step.bases)):
            raise InvalidPlanError("a loop or a switch has other inputs than its plan has parameters")


def _verify_buffers(plan: Plan) -> None:
    """Follows the steps in order, and requires each tensor to be in its buffer still when it is read."""
    holds: dict[Buffer, list[Tensor]] = {}
    for value in plan.parameters:
        holds.setdefault(value.buffer, []).append(value)

    def read(values: list[Tensor]) -> None:
        for value in _variables(values):
            _require(value in holds.get(value.buffer, ()), value, "is read while its buffer does not hold it")

    for step in plan.steps:
        read(step.inputs())
        for value, base in step.bases.items():
            _require(value.buffer is base.buffer, value, "does not start in its base's buffer")
        for value in _variables(step.writes):
            _require(value.buffer.size == value.shape.nbytes, value, "has a buffer of another size")
            holds[value.buffer] = [value]
    read(plan.results)
