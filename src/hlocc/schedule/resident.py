"""Turns each loop over small state into one GPU kernel, which saves its launches and trips to the host."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from hlocc.fusion.kernel import COLUMN, Buffer, FusedKernel, Store
from hlocc.ir import dtypes
from hlocc.loops import index as ix
from hlocc.loops.scalar import Node
from hlocc.program import thunks as t
from hlocc.schedule.pacing import is_wait
from hlocc.schedule.resident_spec import Choose, Repeat, ResidentLoop, Run, launches_worth

_MOST_ARGUMENTS = 96  # each holds registers for the whole loop
_MOST_STEPS = 64
_ROUND_TRIP = 3  # launches' worth of time that a decision outside the kernel takes


class _TooLarge(Exception):
    pass


def with_resident_loops(
    thunks: Sequence[t.Thunk], descriptions: list[Any]
) -> tuple[tuple[t.Thunk, ...], list[Any]]:
    numbers: dict[Any, int] = {}

    def convert(thunk: t.Thunk) -> t.Thunk:
        if isinstance(thunk, t.KernelThunk):
            return replace(thunk, kernel=numbers.setdefault(descriptions[thunk.kernel], len(numbers)))
        if isinstance(thunk, t.ConditionalThunk):
            return replace(thunk, branches=tuple(tuple(map(convert, branch)) for branch in thunk.branches))
        if not isinstance(thunk, t.WhileThunk):
            return thunk
        try:
            builder = _Builder(descriptions)
            loop = builder.step(thunk)
        except _TooLarge:
            return replace(
                thunk, condition=tuple(map(convert, thunk.condition)), body=tuple(map(convert, thunk.body))
            )
        kernel = numbers.setdefault(ResidentLoop(len(builder.slices), loop), len(numbers))
        types = tuple(builder.written.get(place, "u8") for place in builder.slices)
        return t.KernelThunk(kernel, tuple(builder.slices), 0, tuple(builder.origins), types)

    return tuple(map(convert, thunks)), list(numbers)


class _Builder:
    def __init__(self, descriptions: list[Any]) -> None:
        self.descriptions = descriptions
        self.slices: dict[t.Slice, int] = {}
        self.written: dict[t.Slice, str] = {}
        self.origins: list[t.Origin] = []
        self.steps = 0
        self.saved = 0.0  # launches' worth of time, in one pass over the steps so far

    def argument(self, place: t.Slice) -> int:
        if self.slices.setdefault(place, len(self.slices)) >= _MOST_ARGUMENTS:
            raise _TooLarge
        return self.slices[place]

    def step(self, thunk: t.Thunk) -> Any:
        self.steps += 1
        if is_wait(thunk):
            raise _TooLarge
        if isinstance(thunk, t.WhileThunk):
            before = self.saved
            condition, body = tuple(map(self.step, thunk.condition)), tuple(map(self.step, thunk.body))
            self.saved += _ROUND_TRIP * (thunk.trip_count is None)
            if self.saved < before:
                raise _TooLarge
            return Repeat(
                condition, thunk.predicate and self.argument(thunk.predicate), body, thunk.trip_count
            )
        if isinstance(thunk, t.ConditionalThunk):
            self.saved += _ROUND_TRIP
            branches = tuple(tuple(map(self.step, branch)) for branch in thunk.branches)
            return Choose(self.argument(thunk.selector), thunk.selector.size == 1, branches)
        if isinstance(thunk, t.CopyThunk):
            return self._run(copy_kernel(thunk.source.size), (thunk.source, thunk.destination))
        if not isinstance(thunk, t.KernelThunk):
            raise _TooLarge
        self.origins += thunk.origins
        self.written.update(zip(thunk.arguments[thunk.first_written :], thunk.written_types))
        return self._run(self.descriptions[thunk.kernel], thunk.arguments)

    def _run(self, kernel: Any, places: Sequence[t.Slice]) -> Run:
        if not isinstance(kernel, FusedKernel) or self.steps > _MOST_STEPS:
            raise _TooLarge
        self.saved += 1 - launches_worth(kernel)
        return Run(kernel, tuple(map(self.argument, places)))


def copy_kernel(size: int) -> FusedKernel:
    word = dtypes.unsigned(8 * gcd(size, 4))
    count = size // word.itemsize
    index = ix.variable(COLUMN, count)
    return FusedKernel(
        (1, 1, count),
        (Buffer(word, count),) * 2,
        (Node("load", word, (), 0, index),),
        (Store(1, index, 0),),
        (None,),
    )
