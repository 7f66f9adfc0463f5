"""Buffer assignment: packs the scratch buffers into one allocation, by lifetime.

Steps get times in one sequence, those inside loops and branches too. Whatever a loop uses from outside is live
for the whole loop, so the scratch memory is packed once, for the whole program.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hlocc.intmath import round_up
from hlocc.plan.steps import Buffer, Plan, Step, Tensor
from hlocc.program.thunks import ALIGNMENT
from hlocc.targets import Target

_RESTING_STEPS = 2  # before a small buffer's memory is used again
_MAX_RESTING_BYTES = 32 << 20


@dataclass
class Lifetime:
    first: int
    last: int
    tenant: Tensor  # the first one, for reports


def assign_buffers(plan: Plan, target: Target) -> None:
    lifetimes = scratch_lifetimes(plan.steps)
    if target.vendor == "nvidia":  # its graphs run neighbouring steps at once, unless they share memory
        for buffer, life in lifetimes.items():
            life.last += _RESTING_STEPS if buffer.size <= _MAX_RESTING_BYTES else 0
    for buffer, offset in pack(lifetimes).items():
        buffer.offset = offset


def scratch_lifetimes(steps: list[Step]) -> dict[Buffer, Lifetime]:
    found: dict[Buffer, Lifetime] = {}
    in_flight: dict[Buffer, list[Tensor]] = {}  # by an asynchronous step's result, what it reads
    for time, (values, started) in enumerate(_uses(steps), 1):
        if in_flight:
            values = [*values, *(read for x in values for read in in_flight.pop(x.buffer, ()))]
        for value in values:
            if life := found.get(value.buffer):
                life.last = time
            elif value.buffer.is_scratch and value.buffer.size:
                found[value.buffer] = Lifetime(time, time, value)
        if started and started.is_asynchronous:
            in_flight.update({result.buffer: started.reads for result in started.writes})
    return found


def _uses(steps: list[Step]) -> Iterator[tuple[list[Tensor], Step | None]]:
    """The tensors in use at each time, with the step that starts then."""
    for step in steps:
        yield step.arguments, step
        for plan in step.plans:
            yield from _uses(plan.steps)
            yield plan.results + step.arguments, None


def pack(lifetimes: dict[Buffer, Lifetime]) -> dict[Buffer, int]:
    """The offsets: the largest buffer first, each in the lowest gap that is free for its whole life."""
    ordered = sorted(lifetimes, key=lambda buffer: (-buffer.size, lifetimes[buffer].first))
    firsts, lasts, starts, ends = (np.zeros(len(ordered), np.int64) for _ in range(4))
    for count, buffer in enumerate(ordered):
        size, life = round_up(buffer.size, ALIGNMENT), lifetimes[buffer]
        busy = np.flatnonzero((firsts[:count] <= life.last) & (lasts[:count] >= life.first))
        busy = busy[np.argsort(starts[busy], kind="stable")]
        free_from = np.concatenate(([0], np.maximum.accumulate(ends[busy])))
        gaps = np.flatnonzero(starts[busy] - free_from[:-1] >= size)
        starts[count] = free_from[gaps[0] if len(gaps) else -1]
        firsts[count], lasts[count], ends[count] = life.first, life.last, starts[count] + size
    return dict(zip(ordered, starts.tolist()))


def packed_size(offsets: dict[Buffer, int]) -> int:
    return round_up(max((offset + buffer.size for buffer, offset in offsets.items()), default=0), ALIGNMENT)
