"""Records when each step of a program runs on its device.

A program gets a second plan, with a stamp after every step and no graphs. A step lasts from the stamp before it
to its own, so on a GPU that the host cannot keep busy, it includes the wait for its launch.
"""

import ctypes
import itertools
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlocc.native.language import WORD
from hlocc.program import thunks as t
from hlocc.runtime import commands
from hlocc.runtime.device import Device, host_view, native_library
from hlocc.runtime.executor import records, stamps
from hlocc.runtime.gpu import Event, GpuDevice
from hlocc.runtime.loaded import LoadedProgram
from hlocc.runtime.probes import Step

NO_LIMIT = 1 << 62
# The stamps that end no step. The second follows a decision of the host's, as in a loop.
_PROGRAM_STARTS, _PROGRAM_RESUMES = -1, -2
_NANOSECONDS_PER_MILLISECOND = 1e6


class Span(NamedTuple):
    """One execution of a step. Times are in nanoseconds since the epoch."""

    loaded: LoadedProgram
    thunk: Step
    run: int  # tells the calls of programs apart
    thread: int  # counts from 0. All of a GPU's work is on one
    start: int
    end: int


class Timeline:
    """A device has one, which `of` gives."""

    def __init__(self, device: Device) -> None:
        self._device, self._gpu = device, device if isinstance(device, GpuDevice) else None
        self._log = stamps.Log.new()
        self._plans = weakref.WeakKeyDictionary[LoadedProgram, tuple[records.Plan, list[Step]]]()
        self._watched: dict[int, LoadedProgram] = {}  # by the address of the plan
        self._origin: Event | None = None
        self._started_at = self._clock_at_start = self._limit = 0
        self.is_truncated = False

    @staticmethod
    def of(device: Device) -> "Timeline":
        return device.shared(Timeline, lambda: Timeline(device))

    def watch(self, loaded: LoadedProgram) -> records.Plan:
        """The plan to run in place of `loaded.plan`, until `stop`."""
        if loaded not in self._plans:
            steps: list[Step] = []
            thunks = (self._stamp(_PROGRAM_STARTS), *self._stamped(loaded.thunks, steps))
            self._plans[loaded] = loaded.plan_of(thunks, allows_graphs=False), steps
        plan, _ = self._plans[loaded]
        self._watched[plan.address] = loaded
        return plan

    def _stamp(self, step: int) -> t.Thunk:
        return t.LibraryThunk(commands.STAMP, {"log": self._log.address, "step": step}, (), 0, (), ())

    def _stamped(self, thunks: Sequence[t.Thunk], steps: list[Step]) -> Iterator[t.Thunk]:
        resumes = self._stamp(_PROGRAM_RESUMES)
        for thunk in thunks:
            if isinstance(thunk, Step):
                steps.append(thunk)
                yield from (thunk, self._stamp(len(steps) - 1))
            else:
                yield t.with_nested(thunk, lambda inner: (resumes, *self._stamped(inner, steps)))
                yield resumes

    def start(self, limit: int = NO_LIMIT) -> None:
        """Records up to `limit` stamps."""
        if self._gpu:
            self._origin = Event(self._gpu, timed=True).record()
            self._origin.synchronize()
        self._started_at, self._clock_at_start = time.time_ns(), time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self._log.limit = self._limit = limit

    def stop(self) -> list[Span]:
        """Waits for the device, and returns what it ran since `start`."""
        log, library = self._log, native_library()
        library.function(stamps.close)(log.address)
        words = host_view(log.entries, log.count * stamps.Entry.SIZE, None).view(np.int64)
        entries = words.reshape(-1, stamps.Entry.SIZE // WORD).tolist()
        library.function(stamps.clear)(log.address)
        watched, self._watched = self._watched, {}
        self.is_truncated = len(entries) == self._limit
        times = self._since_start([moment for *_, moment in entries])

        spans, runs = [], itertools.count()
        threads: dict[int, int] = {}
        last: dict[int, int] = {}  # the time of each thread's last stamp
        current: dict[tuple[int, int], int] = {}  # the run of each plan on each thread
        for (plan, step, thread, _), elapsed in zip(entries, times):
            thread, now = (
                0 if self._gpu else threads.setdefault(thread, len(threads)),
                self._started_at + elapsed,
            )
            if step == _PROGRAM_STARTS:
                current[thread, plan] = next(runs)
            elif step != _PROGRAM_RESUMES and (thread, plan) in current and plan in watched:
                _, steps = self._plans[watched[plan]]
                spans.append(
                    Span(watched[plan], steps[step], current[thread, plan], thread, last[thread], now)
                )
            last[thread] = now
        return spans

    def _since_start(self, moments: list[int]) -> list[int]:
        """Nanoseconds, from the entries' times. Events are compared with their neighbours, as the result is an f32."""
        if not (self._gpu and self._origin):
            return [moment - self._clock_at_start for moment in moments]
        driver = self._gpu.driver
        try:
            self._gpu.synchronize()
            gaps = [
                driver.get("elapsed_time", before, after, kind=ctypes.c_float)
                for before, after in itertools.pairwise([self._origin.handle, *moments])
            ]
        finally:
            for event in moments:
                driver.attempt("destroy_event", event)
        return [round(total * _NANOSECONDS_PER_MILLISECOND) for total in itertools.accumulate(gaps)]
