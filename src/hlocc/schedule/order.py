"""Orders the steps of a plan so that little memory is live, and updates can happen in place."""

import heapq

from hlocc.plan.barriers import dissolve_barriers
from hlocc.plan.steps import Plan, Step, Tensor


def schedule(entry: Plan) -> None:
    for plan in entry.walk():
        dissolve_barriers(plan)
        plan.steps = _ordered(plan)


def _ordered(plan: Plan) -> list[Step]:
    """Keeps program order, but a step that frees memory goes first, and one that overwrites waits for readers."""
    replaces = {
        plan.results[result]: plan.parameters[parameter] for parameter, result in plan.donations.items()
    }
    position = {step: number for number, step in enumerate(plan.steps)}
    writer = {value: step for step in plan.steps for value in step.writes}
    readers: dict[Tensor, set[Step]] = {}
    waiting: dict[Step, set[Step]] = {}
    followers: dict[Step, list[Step]] = {step: [] for step in plan.steps}
    last_effect = None
    for step in plan.steps:
        waiting[step] = {writer[value] for value in step.inputs() if value in writer} | set(step.after)
        if step.has_side_effect:
            waiting[step].update([last_effect] if last_effect else [])
            last_effect = step
        for earlier in waiting[step]:
            followers[earlier].append(step)
        for value in step.inputs():
            readers.setdefault(value, set()).add(step)
    results = set(plan.results)
    # Work on parameters alone, such as transposing a weight, could run at any time: it waits until it is needed.
    due = dict(position)
    for step in plan.steps:
        if followers[step] and not waiting[step] and not step.has_side_effect and not step.bases:
            due[step] = min(position[follower] for follower in followers[step])

    taken = {s: [*s.bases.values(), *(replaces[v] for v in s.writes if v in replaces)] for s in plan.steps}
    takers: dict[Tensor, list[Step]] = {}
    for step, values in taken.items():
        for value in values:
            takers.setdefault(value, []).append(step)

    def priority(step: Step) -> tuple[int, int, int]:
        if any(len(readers.get(value, ())) > (step in readers.get(value, ())) for value in taken[step]):
            return 2, due[step], position[step]
        dying = [v for v in set(step.inputs()) if len(readers[v]) == 1 and v in writer and v not in results]
        growth = sum(v.shape.nbytes for v in step.writes if v not in results) - sum(
            v.shape.nbytes for v in dying
        )
        return (0 if growth < 0 else 1), due[step], position[step]

    ready = sorted(priority(step) for step in plan.steps if not waiting[step])
    order: dict[Step, None] = {}
    while ready:
        step = plan.steps[heapq.heappop(ready)[-1]]
        if step in order:
            continue
        order[step] = None
        changed = list(followers[step])
        for follower in changed:
            waiting[follower].discard(step)
        for value in set(step.inputs()):
            readers[value].discard(step)
            if len(readers[value]) <= 1:
                changed += [*readers[value], *takers.get(value, ())]
        for candidate in changed:
            if not waiting[candidate]:
                heapq.heappush(ready, priority(candidate))
    return list(order)
