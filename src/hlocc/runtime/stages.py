"""Runs a program on a caller's own memory and stream, in stages between which the caller allocates and frees.

A backward pass reads its saved activations one after another while it writes its gradients. Run whole, it would
need all of both at once. In stages, each gradient takes the place of activations that are spent, and
the scratch grows only when a step needs more.
"""

import array
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from hlocc.program import thunks as t
from hlocc.runtime.device import Device, native_library
from hlocc.runtime.executor import cpython, records
from hlocc.runtime.loaded import LoadedProgram

_MIN_SAVED_BYTES = 1 << 20  # a stage costs a launch
_MAX_STAGES = 32


class Stage(NamedTuple):
    plan: records.Plan
    scratch_bytes: int  # if not zero, the scratch grows to this size first, and keeps its contents
    new_results: list[int]  # those that need memory from this stage on
    overwritten_parameters: list[int]  # the releasable ones that no earlier stage writes, and this one does
    spent_parameters: list[int]  # the releasable ones that no later stage reads


class StagedProgram:
    """`releasable` are the parameters whose memory the caller frees as soon as it may."""

    def __init__(self, program: t.Program, device: Device, releasable: Collection[int] = ()) -> None:
        self.program, self.device = program, device
        self._loaded = loaded = LoadedProgram(program, device)
        self._queue = native_library().function(cpython.queue, hold_gil=True)
        self._no_results = [0] * len(program.results)
        device.synchronize()  # the constants were copied on the device's own stream

        self.stages = [
            Stage(
                loaded.plan_of(loaded.thunks[steps.start : steps.stop]),
                scratch_bytes,
                born,
                overwritten,
                spent,
            )
            for steps, scratch_bytes, born, overwritten, spent in plan_stages(
                program, loaded.thunks, releasable
            )
        ]

    def new_bases(self, parameters: Sequence[int]) -> "array.array[int]":
        """The table of addresses for one run. The caller fills in the scratch, and the results as stages need them.

        A donated parameter's result must get that parameter's address.
        """
        bases = array.array("q", [0, 0, *parameters, *self._no_results])
        bases[t.CONSTANTS] = self._loaded.plan.constants
        return bases

    def queue(self, stage: Stage, bases: "array.array[int]", stream: int, is_capturing: bool) -> None:
        if status := self._queue(stage.plan.address, bases.buffer_info()[0], stream, is_capturing):
            raise self._loaded.error(status)


def plan_stages(
    program: t.Program, thunks: Sequence[t.Thunk], releasable: Collection[int]
) -> Iterator[tuple[range, int, list[int], list[int], list[int]]]:
    """Yields each stage's steps, and then what `Stage` says of it."""
    places = [[place for inner in t.walk([thunk]) for place in t.slices_of(inner)] for thunk in thunks] or [
        []
    ]
    uses = [(place.allocation, step) for step, touched in enumerate(places) for place in touched]
    first_use, last_use = dict(reversed(uses)), dict(uses)
    writes = [
        (place.allocation, step)
        for step, thunk in enumerate(thunks)
        for inner in t.walk([thunk])
        for place in t.written_by(inner)
    ]
    first_write = dict(reversed(writes))
    first_result, donated = t.FIRST_PARAMETER + len(program.parameters), set(program.donations.values())
    births = {n: first_use.get(first_result + n, 0) for n in range(len(program.results)) if n not in donated}
    deaths = {n: last_use.get(t.FIRST_PARAMETER + n, 0) for n in releasable}

    scratch = _scratch_sizes(places, program.temp_bytes)
    born, freed = [after - before for before, after in itertools.pairwise([0, *scratch])], [0] * len(places)
    for number, step in births.items():
        born[step] += program.results[number].nbytes
    for number, step in deaths.items():
        freed[step] += program.parameters[number].nbytes
    for start, stop in itertools.pairwise([0, *_cuts(born, freed), len(places)]):
        steps, grows = range(start, stop), not start or scratch[stop - 1] > scratch[start - 1]
        yield (
            steps,
            scratch[stop - 1] if grows else 0,
            [number for number, step in births.items() if step in steps],
            [number for number in releasable if first_write.get(t.FIRST_PARAMETER + number, -1) in steps],
            [number for number, step in deaths.items() if step in steps],
        )


def _scratch_sizes(places: Sequence[Sequence[t.Slice]], total: int) -> list[int]:
    """The scratch that the steps up to each one need. It is the total halved some times, so it is seldom copied."""
    ends = (
        max((x.offset + x.size for x in touched if x.allocation == t.SCRATCH), default=0)
        for touched in places
    )
    return [
        total >> max((total // max(end, 1)).bit_length() - 1, 0) for end in itertools.accumulate(ends, max)
    ]


def _cuts(born: Sequence[int], freed: Sequence[int]) -> Iterator[int]:
    """The fewest steps at which to start a stage, for nearly the peak that a cut before every step would give.

    `born` and `freed` are the bytes that each step needs first, and needs last.
    """
    allocated, released = list(itertools.accumulate(born)), [0, *itertools.accumulate(freed)]
    peak, start = max(map(int.__sub__, allocated, released)), 0
    slack = max(_MIN_SAVED_BYTES, allocated[-1] // _MAX_STAGES)
    for step, total in enumerate(allocated):
        if total - released[start] > peak + slack:
            yield step
            start = step
