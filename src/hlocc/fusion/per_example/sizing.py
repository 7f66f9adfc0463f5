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
_THREAD_OPERATIONS = 12  # in the mean stage of a loop, if a barrier ends each


def team_size(kernel: PerExampleKernel, target: Target) -> int:
    """The fewest threads that fill the chip, and leave room in LDS for enough waves."""
    wave = target.wave_size
    elements = max((prod(slot.dims) for slot in kernel.slots), default=1)
    terms = max(map(_terms, _stages_in_loops(kernel.steps)), default=1)
    in_one_wave = min(max(elements // _THREAD_ELEMENTS, terms // _THREAD_TERMS, 1), wave)
    across_waves = min(_threads_worth_barriers(kernel), BLOCK)
    useful = across_waves if across_waves >= 2 * wave else in_one_wave
    filling = ceil_div(target.compute_units * _WAVES_PER_UNIT * wave, kernel.batch)
    needed = next_power_of_two(max(ceil_div(kernel.example_bytes * wave, _WAVE_BYTES), 1))
    return max(previous_power_of_two(min(useful, filling)), min(needed, wave))


def _threads_worth_barriers(kernel: PerExampleKernel) -> int:
    """Only loops and factorizations take long enough to gain from several waves."""
    nodes, stages = kernel.arrays.nodes, list(_stages_in_loops(kernel.steps))
    operations = sum(
        _terms(stage) * sum(op_cost(nodes[n].op) for n in reachable(nodes, needs_of(stage.stores)))
        for stage in stages
    )
    calls = (x for x in _nested(kernel.steps) if isinstance(x, Call) and isinstance(x.routine, RoutineOp))
    elements = max((prod(kernel.slots[x.slots[0]].dims[x.batch_rank :]) for x in calls), default=0)
    return max(operations // (max(len(stages), 1) * _THREAD_OPERATIONS), elements // _THREAD_TERMS)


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
