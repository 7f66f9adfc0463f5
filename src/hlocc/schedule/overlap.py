"""Puts a matrix product between each collective and its first reader, so that the two run side by side.

    gather W1, x @ W1, gather W2, h @ W2      becomes      gather W1, gather W2, x @ W1, h @ W2

A collective moves ahead of the product before it if it can, and else the next product moves ahead of its reader.
Nothing moves further than one product, which bounds the memory that overlap costs.
"""

from hlocc.plan.steps import LibraryCall, Plan, Step, Tensor

_MAX_DISTANCE = 64  # steps


def overlap_collectives(entry: Plan) -> None:
    for plan in entry.walk():
        replaces = {plan.results[r]: plan.parameters[p] for p, r in plan.donations.items()}
        for collective in [step for step in plan.steps if _is_collective(step)]:
            collective.is_asynchronous = True
            if not _is_hidden(plan.steps, collective):
                plan.steps = _hidden(plan.steps, collective, replaces)


def _is_collective(step: Step) -> bool:
    return isinstance(step.work, LibraryCall) and any(origin.op.is_collective for origin in step.origins)


def _is_product(step: Step) -> bool:
    return any(origin.op.factor_type is not None for origin in step.origins)


def _first_reader(steps: list[Step], collective: Step) -> int:
    later = range(steps.index(collective) + 1, len(steps))
    results = set(collective.writes)
    return next((n for n in later if steps[n].plans or not results.isdisjoint(steps[n].inputs())), len(steps))


def _is_hidden(steps: list[Step], collective: Step) -> bool:
    return any(map(_is_product, steps[steps.index(collective) : _first_reader(steps, collective)]))


def _hidden(steps: list[Step], collective: Step, replaces: dict[Tensor, Tensor]) -> list[Step]:
    position, reader = steps.index(collective), _first_reader(steps, collective)
    earlier = [n for n in range(max(position - _MAX_DISTANCE, 0), position) if _is_product(steps[n])]
    later = [n for n in range(reader + 1, min(reader + _MAX_DISTANCE, len(steps))) if _is_product(steps[n])]
    for start, end in [*((n, position) for n in earlier[-1:]), *((reader, n) for n in later[:1])]:
        if reordered := _last_first(steps[start : end + 1], replaces):
            return [*steps[:start], *reordered, *steps[end + 1 :]]
    return steps


def _last_first(steps: list[Step], replaces: dict[Tensor, Tensor]) -> list[Step] | None:
    """Moves the last step, and those that it needs, ahead of the first. None if it cannot, or would cost a copy."""
    moved, passed = [steps[-1]], list[Step]()
    needed, barriers = set(steps[-1].inputs()), set(steps[-1].after)
    for step in reversed(steps[:-1]):
        keeps_order = step.has_side_effect and any(other.has_side_effect for other in moved)
        if step.plans:
            return None
        if keeps_order or step in barriers or not needed.isdisjoint(step.writes):
            moved.append(step)
            needed.update(step.inputs())
            barriers.update(step.after)
        else:
            passed.append(step)
    # A loop's result that is written early must be copied into place, which is worth it only for a collective's.
    early = [result for step in moved if not _is_collective(step) for result in step.writes]
    taken = {*(base for step in moved for base in step.bases.values()), *map(replaces.get, early)}
    if steps[0] in moved or any(not taken.isdisjoint(step.inputs()) for step in passed):
        return None
    return [*reversed(moved), *reversed(passed)]
