"""Turns each optimization barrier from a step that hands tensors on into an order between steps.

Grouping and batching see a barrier's results as new tensors, so they merge nothing across it. Afterwards each
result is the operand itself, in the same memory, and its readers wait for the barrier.
"""

from hlocc.plan.steps import Barrier, Plan, Tensor


def barrier_sources(plan: Plan) -> dict[Tensor, Tensor]:
    """For each result of a barrier, the tensor that it is."""
    sources: dict[Tensor, Tensor] = {}
    for step in plan.steps:
        if isinstance(step.work, Barrier):
            sources |= {result: sources.get(x, x) for result, x in zip(step.writes, step.reads)}
    return sources


def dissolve_barriers(plan: Plan) -> None:
    sources = barrier_sources(plan)
    barriers = {
        result: step for step in plan.steps if isinstance(step.work, Barrier) for result in step.writes
    }

    def source(value: Tensor) -> Tensor:
        return sources.get(value, value)

    for step in plan.steps:
        if isinstance(step.work, Barrier):
            step.writes = []
        step.after = list(dict.fromkeys(barriers[value] for value in step.inputs() if value in barriers))
        if step.after:
            step.reads = [source(value) for value in step.reads]
            step.bases = {result: source(base) for result, base in step.bases.items()}
            # An array that is now read under two names may be read at two indices.
            step.overwrites = {
                result: [value for value in map(source, safe) if step.reads.count(value) == 1]
                for result, safe in step.overwrites.items()
            }
    plan.results = [source(value) for value in plan.results]
