"""Makes the host wait for the GPU now and then in a long loop, so that it sees Ctrl-C.

Otherwise the host would queue all of the loop, or launch it as one kernel, and then block until its end.
"""

import functools
from dataclasses import replace

import numpy as np

from hlocc.ir import Literal
from hlocc.plan.steps import Loop, Plan, Step, Switch, Tensor, Wait
from hlocc.schedule.cost import seconds

_MAX_UNPACED_SECONDS = 0.25
_SECONDS_BETWEEN_WAITS = 0.05


def pace_loops(entry: Plan) -> None:
    for plan in entry.walk():
        plan.steps = [paced for step in plan.steps for paced in _paced(step)]


def _paced(step: Step) -> list[Step]:
    loop = step.work
    if not isinstance(loop, Loop) or seconds(step) <= _MAX_UNPACED_SECONDS or _waits(step):
        return [step]
    byte = Literal(np.zeros((), np.uint8))
    wait = Step(Wait(), [Tensor(byte.shape, step.origins[-1], byte)], [], [], has_side_effect=True)
    length = int((loop.trip_count or 0) * _SECONDS_BETWEEN_WAITS / seconds(step))
    if loop.trip_count is None or length <= 1 or loop.body.has_slots:
        loop.body.steps.append(wait)
        return [step]
    runs, rest = divmod(loop.trip_count, length)

    def repeated(
        body: Plan, trips: int, reads: list[Tensor], starts: list[Tensor], ends: list[Tensor]
    ) -> Step:
        work = replace(loop, body=body, trip_count=trips)
        return replace(step, work=work, reads=reads, writes=ends, bases=dict(zip(ends, starts)))

    state, carried = _fresh(loop.body.parameters), loop.body.donations
    after = [replace(value) if n in carried else value for n, value in enumerate(state)]
    fixed = [value for n, value in enumerate(state) if n not in carried]
    run = repeated(loop.body, length, fixed, [state[n] for n in carried], [after[n] for n in carried])
    between = _fresh(step.writes) if rest else step.writes
    steps = [
        repeated(Plan(state, [run, wait], after, carried), runs, step.reads, [*step.bases.values()], between)
    ]
    return [*steps, repeated(_cloned(loop.body), rest, step.reads, between, step.writes)] if rest else steps


def _waits(step: Step) -> bool:
    return isinstance(step.work, Wait) or any(_waits(inner) for plan in step.plans for inner in plan.steps)


def _fresh(values: list[Tensor]) -> list[Tensor]:
    return [replace(value) for value in values]


def _cloned(plan: Plan) -> Plan:
    """An equal plan with tensors of its own."""

    @functools.cache
    def own(value: Tensor) -> Tensor:
        return replace(value)

    def cloned(step: Step) -> Step:
        work = step.work
        if isinstance(work, Loop):
            work = replace(work, condition=_cloned(work.condition), body=_cloned(work.body))
        elif isinstance(work, Switch):
            work = Switch([_cloned(branch) for branch in work.branches])
        return replace(
            step,
            work=work,
            reads=[*map(own, step.reads)],
            writes=[*map(own, step.writes)],
            bases={own(value): own(base) for value, base in step.bases.items()},
            overwrites={own(value): [*map(own, safe)] for value, safe in step.overwrites.items()},
        )

    steps = [cloned(step) for step in plan.steps]
    return Plan([*map(own, plan.parameters)], steps, [*map(own, plan.results)], plan.donations)
