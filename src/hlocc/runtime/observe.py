"""Runs a program step by step, to time each step or to look at what it wrote."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlocc.ir import Shape, dtypes
from hlocc.program import thunks as t
from hlocc.runtime.device import Array, Device
from hlocc.runtime.gpu import GpuDevice
from hlocc.runtime.loaded import LoadedProgram, checked_argument
from hlocc.runtime.probes import Step, written_arrays
from hlocc.runtime.timeline import Span, Timeline

_COPY_BYTES = 256 << 20
_EMULATED_COPY_BYTES = 1 << 20
_STEPS_QUEUED_PER_COPY = 10  # while one copy holds a GPU back
_MAX_COPIES = 100


class Sample(NamedTuple):
    """One execution of a step. `start` counts from the program's start."""

    thunk: Step
    start: float
    seconds: float


def watch(
    program: t.Program, device: Device, arrays: Sequence[Any], see: Callable[[Step, list[np.ndarray]], object]
) -> list[Array]:
    """Calls `see` after each step with the flat arrays that it wrote, which are valid only during the call."""

    def after(thunk: Step, pointers: Sequence[int]) -> None:
        if not isinstance(thunk, t.CopyThunk):
            see(thunk, written_arrays(thunk, pointers, device))

    return LoadedProgram(program, device, after_step=after)(arrays)


def profile(program: t.Program, device: Device, arrays: Sequence[Any]) -> list[Sample]:
    """Times each step of a second, warm run."""
    run, timeline = LoadedProgram(program, device), Timeline.of(device)
    arguments = [
        value
        if (isinstance(value, Array) and value.device is device) or not shape.nbytes
        else device.put(checked_argument(value, shape, number))
        for number, (value, shape) in enumerate(zip(arrays, program.parameters))
    ]
    # With work ahead of it, a GPU does not wait for the host between short steps.
    copy = (
        _copier(device) if isinstance(device, GpuDevice) and not device.driver.is_emulated else lambda: None
    )

    def recorded(copies: int) -> list[Span]:
        run.plan = timeline.watch(run)
        timeline.start()
        try:
            for _ in range(copies):
                copy()
            run(arguments)
        finally:
            spans = timeline.stop()
        return spans

    spans = recorded(min(len(recorded(0)) // _STEPS_QUEUED_PER_COPY + 1, _MAX_COPIES))
    return [Sample(x.thunk, (x.start - spans[0].start) / 1e9, (x.end - x.start) / 1e9) for x in spans]


def copy_bandwidth(device: Device) -> float:
    """Bytes read and written per second by a large copy."""
    copy = _copier(device)
    copy()
    return 2 * _copy_bytes(device) / max(statistics.median(device.time(copy) for _ in range(5)), 1e-9)


def _copy_bytes(device: Device) -> int:
    return (
        _EMULATED_COPY_BYTES if isinstance(device, GpuDevice) and device.driver.is_emulated else _COPY_BYTES
    )


def _copier(device: Device) -> Callable[[], object]:
    size = _copy_bytes(device)
    shapes = [Shape(dtypes.U8, (size,))]
    thunk = t.CopyThunk(t.Slice(t.FIRST_PARAMETER, 0, size), t.Slice(t.FIRST_PARAMETER + 1, 0, size))
    run = LoadedProgram(t.Program("copy", device.chip, shapes, shapes, (thunk,), [], b"", 0), device)
    source = run([device.empty(size)])  # written once, so that its pages exist
    return lambda: run(source)
