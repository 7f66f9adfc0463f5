"""Chooses how many threads of a GPU work on one example."""

from collections.abc import Iterator, Sequence
from math import prod

from hlocc.dsl import BLOCK
from hlocc.fusion.kernel import needs_of
from hlocc.fusion.per_example.kernel import PerExampleKernel
from hlocc.fusion.per_example.ops import RoutineOp
from hlocc.fusion.per_example.steps import Call, Repeat, Stage, Step
from hlocc.intmath import ceil_div, next_power_of_two, previous_power_of_two
from hlocc.loops.scalar import reachable
from hlocc.passes.op_costs import op_cost
from hlocc.targets import Target

_WAVE_BYTES = 8 << 10  # of LDS; with more, too few waves share a compute unit to hide its latency
_WAVES_PER_UNIT = 16  # that keep a compute unit busy
# The least that a thread should have:
_THREAD_ELEMENTS = 8  # of the largest array
_THREAD_TERMS = 4  # of the largest stage of a loop, or of a matrix that is factored
_THREAD_OPERATIONS = 8  # in the mean stage of a loop, if a barrier ends each

_AMPLE_OPERATIONS = 20  # of a thread in that stage, beside which the barrier costs little even on a full chip
_LARGE_EXAMPLE_BYTES = 16 << 10  # of which so few fit a compute unit that each needs a wide team
_WIDE_TEAM = 128  # threads; a factorization gains too little from fewer to pay for barriers


def team_size(kernel: PerExampleKernel, target: Target) -> int:
    """The fewest threads that fill the chip, and leave room in LDS for enough waves."""
    filling = ceil_div(target.compute_units * _WAVES_PER_UNIT * target.wave_size, kernel.batch)
    wide = previous_power_of_two(min(max(_across_waves(kernel, filling), 1), BLOCK))
    return wide if wide > target.wave_size else _within_wave(kernel, filling, target.wave_size)


def _within_wave(kernel: PerExampleKernel, filling: int, wave_size: int) -> int:
    elements = max((prod(slot.dims) for slot in kernel.slots), default=1)
    terms = max(map(_terms, _stages_in_loops(kernel.steps)), default=1)
    useful = max(elements // _THREAD_ELEMENTS, terms // _THREAD_TERMS, 1)
    needed = next_power_of_two(max(ceil_div(kernel.example_bytes * wave_size, _WAVE_BYTES), 1))
    return min(max(previous_power_of_two(min(useful, filling)), needed), wave_size)


def _across_waves(kernel: PerExampleKernel, filling: int) -> int:
    """The threads that are worth barriers. Only loops and factorizations take long enough for that."""
    nodes, stages = kernel.arrays.nodes, list(_stages_in_loops(kernel.steps))
    operations = sum(
        _terms(stage) * sum(op_cost(nodes[n].op) for n in reachable(nodes, needs_of(stage.stores)))
        for stage in stages
    ) // max(len(stages), 1)
    calls = (x for x in _nested(kernel.steps) if isinstance(x, Call) and isinstance(x.routine, RoutineOp))
    elements = max((prod(kernel.slots[x.slots[0]].dims[x.batch_rank :]) for x in calls), default=0)
    useful = max(operations // _THREAD_OPERATIONS, elements // _THREAD_TERMS)
    needed = max(filling, _WIDE_TEAM if kernel.example_bytes > _LARGE_EXAMPLE_BYTES else 0)
    return min(useful, max(needed if needed >= _WIDE_TEAM else 0, operations // _AMPLE_OPERATIONS))


def _terms(stage: Stage) -> int:
    return stage.size * max(stage.terms, 1)


def _stages_in_loops(steps: Sequence[Step]) -> Iterator[Stage]:
    loops = [step for step in steps if isinstance(step, Repeat)]
    return (step for step in _nested(loops) if isinstance(step, Stage))


def _nested(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps, and all in the loops among them."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from _nested((*step.condition, *step.body))
