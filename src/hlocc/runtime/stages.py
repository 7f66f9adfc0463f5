"""Runs a program on a caller's own memory and stream, in stages between which the caller allocates and frees.

A backward pass reads its saved activations one after another while it writes its gradients. Run whole, it would
need all of both at once. In stages, each gradient takes the place of activations that are spent.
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


class Stage(NamedTuple):
    plan: records.Plan
    new_results: list[int]  # those that need memory from this stage on
    spent_parameters: list[int]  # the releasable ones that no later stage reads


class StagedProgram:
    """`releasable` are the parameters whose memory the caller frees as soon as it may."""

    def __init__(self, program: t.Program, device: Device, releasable: Collection[int] = ()) -> None:
        self.program, self.device = program, device
        self._loaded = loaded = LoadedProgram(program, device)
        self._queue = native_library().function(cpython.queue, hold_gil=True)
        self._no_results = [0] * len(program.results)
        device.synchronize()  # the constants were copied on the device's own stream

        first_use, last_use = _uses(loaded.thunks)
        first_result, donated = t.FIRST_PARAMETER + len(program.parameters), set(program.donations.values())
        births = {
            n: first_use.get(first_result + n, 0) for n in range(len(program.results)) if n not in donated
        }
        deaths = {n: last_use.get(t.FIRST_PARAMETER + n, 0) for n in releasable}
        born, freed = ([0] * max(len(loaded.thunks), 1) for _ in range(2))
        for number, step in births.items():
            born[step] += program.results[number].nbytes
        for number, step in deaths.items():
            freed[step] += program.parameters[number].nbytes
        self.stages = [
            Stage(
                loaded.plan
                if len(steps) == len(born)
                else loaded.plan_of(loaded.thunks[steps.start : steps.stop]),
                [number for number, step in births.items() if step in steps],
                [number for number, step in deaths.items() if step in steps],
            )
            for steps in itertools.starmap(range, itertools.pairwise([0, *_cuts(born, freed), len(born)]))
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


def _uses(thunks: Sequence[t.Thunk]) -> tuple[dict[int, int], dict[int, int]]:
    """The first and the last step that touches each allocation."""
    uses = [
        (place.allocation, step)
        for step, thunk in enumerate(thunks)
        for inner in t.walk([thunk])
        for place in t.slices_of(inner)
    ]
    return dict(reversed(uses)), dict(uses)


def _cuts(born: Sequence[int], freed: Sequence[int]) -> Iterator[int]:
    """The fewest steps at which to start a stage, for the peak that a cut before every step would give.

    `born` and `freed` are the bytes that each step needs first, and needs last.
    """
    allocated, released = list(itertools.accumulate(born)), [0, *itertools.accumulate(freed)]
    peak, start = max(map(int.__sub__, allocated, released)), 0
    for step, total in enumerate(allocated):
        if total - released[start] > peak + _MIN_SAVED_BYTES:
            yield step
            start = step
