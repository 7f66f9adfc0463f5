"""Turns each optimization barrier from a step that hands values on into an order between steps.

Grouping and batching see a barrier's results as new values, so they merge nothing across it. Afterwards each
result is the operand itself, in the same memory, and its readers wait for the barrier.
"""

from hlocc.plan.steps import Barrier, Plan, Step, Tensor


def dissolve_barriers(plan: Plan) -> None:
    passed = {
        result: (step, operand)
        for step in plan.steps
        if isinstance(step.work, Barrier)
        for result, operand in zip(step.writes, step.reads)
    }

    def source(value: Tensor) -> Tensor:
        while value in passed:
            value = passed[value][1]
        return value

    for step in plan.steps:
        if isinstance(step.work, Barrier):
            step.writes = []
        step.after = _barriers_before(step, passed)
        if step.after:
            step.reads = [source(value) for value in step.reads]
            step.bases = {result: source(base) for result, base in step.bases.items()}
            # An array that is now read under two names may be read at two indices.
            step.overwrites = {
                result: [value for value in map(source, safe) if step.reads.count(value) == 1]
                for result, safe in step.overwrites.items()
            }
    plan.results = [source(value) for value in plan.results]


def _barriers_before(step: Step, passed: dict[Tensor, tuple[Step, Tensor]]) -> list[Step]:
    return list(dict.fromkeys(passed[value][0] for value in step.inputs() if value in passed))
