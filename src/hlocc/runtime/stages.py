"""Runs a program on a caller's own memory and stream, in stages between which the caller allocates and frees.

A backward pass reads its saved activations one after another while it writes its gradients. Run whole, it would
need all of both at once. In stages, each gradient takes the place of activations that are spent, and
the scratch grows only when a step needs more.
"""

import array
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from hlocc.intmath import round_up
from hlocc.program import thunks as t
from hlocc.runtime.device import Device, native_library
from hlocc.runtime.executor import cpython, records
from hlocc.runtime.loaded import LoadedProgram

_MIN_SAVED_BYTES = 1 << 20  # a stage costs a launch
_MAX_STAGES = 32
_COPIED_PER_SAVED_BYTE = 4  # at most, when the scratch grows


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

    born, freed = [0] * len(places), [0] * len(places)
    for number, step in births.items():
        born[step] += program.results[number].nbytes
    for number, step in deaths.items():
        freed[step] += program.parameters[number].nbytes
    scratch = _scratch_sizes(_scratch_needs(places, program.temp_bytes), _bytes_held(born, freed))
    growth = list(map(int.__sub__, scratch, [0, *scratch]))
    cuts = _cuts(list(map(int.__add__, born, growth)), freed, growth)
    for start, stop in itertools.pairwise([0, *cuts, len(places)]):
        steps = range(start, stop)
        yield (
            steps,
            scratch[start] if growth[start] else 0,
            [number for number, step in births.items() if step in steps],
            [number for number in releasable if first_write.get(t.FIRST_PARAMETER + number, -1) in steps],
            [number for number, step in deaths.items() if step in steps],
        )


def _bytes_held(born: Sequence[int], freed: Sequence[int]) -> list[int]:
    """During each step, counted from the start of the run."""
    return list(itertools.accumulate(map(int.__sub__, born, [0, *freed])))


def _scratch_needs(places: Sequence[Sequence[t.Slice]], total: int) -> list[int]:
    """The scratch that the steps up to each one need."""
    ends = (
        max((x.offset + x.size for x in touched if x.allocation == t.SCRATCH), default=0)
        for touched in places
    )
    return [min(round_up(end, t.ALIGNMENT), total) for end in itertools.accumulate(ends, max)]


class _Growth(NamedTuple):
    """One way to size the scratch for the steps so far."""

    peak: int
    copied: int
    sizes: tuple[tuple[int, int], ...]  # each with the step before which it ends


def _scratch_sizes(needs: Sequence[int], held: Sequence[int]) -> list[int]:
    """The scratch in each step, for the lowest peak that is worth its copies. A copy needs both blocks at once."""
    stops = [step for step in range(1, len(needs)) if needs[step] > needs[step - 1]] + [len(needs)]
    best = {0: _Growth(0, 0, ())}
    for stop in stops:
        size, ways, most, end = needs[stop - 1], [], held[stop - 1], stop
        for start, earlier in reversed(best.items()):
            most, end, old = max(most, *held[start:end]), start, needs[start - 1] if start else 0
            peak = max(earlier.peak, most + size, held[start] + old + size)
            ways.append(_Growth(peak, earlier.copied + old, (*earlier.sizes, (size, stop))))
        best[stop] = min(ways, key=lambda way: way.peak + way.copied // _COPIED_PER_SAVED_BYTE)
    sizes: list[int] = []
    for size, stop in best[len(needs)].sizes:
        sizes += [size] * (stop - len(sizes))
    return sizes


def _cuts(born: Sequence[int], freed: Sequence[int], growth: Sequence[int]) -> Iterator[int]:
    """The fewest steps at which to start a stage, for nearly the peak that a cut before every step would give.

    `born` and `freed` are the bytes that each step needs first, and needs last. Any `growth` of the scratch
    starts a stage too.
    """
    allocated, released = list(itertools.accumulate(born)), [0, *itertools.accumulate(freed)]
    peak, start = max(_bytes_held(born, freed)), 0
    slack = max(_MIN_SAVED_BYTES, allocated[-1] // _MAX_STAGES)
    for step, total in enumerate(allocated):
        if step and (growth[step] or total - released[start] > peak + slack):
            yield step
            start = step
