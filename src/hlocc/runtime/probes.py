"""Calls into Python after each step of a program, and the search for the first NaN that is built on it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlocc.errors import Error
from hlocc.ir import dtypes
from hlocc.program import thunks as t
from hlocc.runtime.device import Device
from hlocc.runtime.libraries import Run

NAME = "probe"
Step = t.KernelThunk | t.LibraryThunk | t.CopyThunk
AfterStep = Callable[[Step, Sequence[int]], object]  # gets the addresses of the step's slices


class NanError(Error, FloatingPointError):
    """A kernel wrote a NaN while NaNs were sought."""


def probed(thunks: Sequence[t.Thunk]) -> tuple[t.Thunk, ...]:
    result: list[t.Thunk] = []
    for thunk in thunks:
        result.append(t.with_nested(thunk, probed))
        if isinstance(thunk, Step):
            result.append(t.LibraryThunk(NAME, {"step": thunk}, t.slices_of(thunk), 0, (), ()))
    return tuple(result)


def prepare(after_step: AfterStep, config: dict[str, Any], device: Device) -> Run:
    step = config["step"]
    return lambda pointers, _: after_step(step, pointers)  # type: ignore[return-value]


def written_arrays(
    thunk: t.KernelThunk | t.LibraryThunk, pointers: Sequence[int], device: Device
) -> list[np.ndarray]:
    first = thunk.first_written
    return [
        device.read(address, place.size).view(dtypes.by_name(name).numpy)
        for address, place, name in zip(pointers[first:], thunk.arguments[first:], thunk.written_types)
    ]


def nan_finder(program: t.Program, device: Device) -> AfterStep:
    def check(thunk: Step, pointers: Sequence[int]) -> None:
        if isinstance(thunk, t.CopyThunk):
            return
        for values in written_arrays(thunk, pointers, device):
            if count := _count_nans(values):
                name = program.kernels[thunk.kernel].name if isinstance(thunk, t.KernelThunk) else thunk.name
                raise NanError(
                    f"the first NaN of {program.name} comes from {name}, in {count} of the {values.size} "
                    f"elements that it wrote{_from_argument(program, thunk, pointers, device)}. "
                    f"It computes {t.describe(thunk.origins, limit=12)}"
                )

    return check


def _count_nans(values: np.ndarray) -> int:
    return (
        int(np.count_nonzero(np.isnan(values)))
        if dtypes.BY_NUMPY[values.dtype].kind in ("float", "complex")
        else 0
    )


def _from_argument(program: t.Program, thunk: Step, pointers: Sequence[int], device: Device) -> str:
    for place, address in zip(t.slices_of(thunk), pointers):
        number = place.allocation - t.FIRST_PARAMETER
        if number in range(len(program.parameters)):
            values = device.read(address, place.size).view(program.parameters[number].dtype.numpy)
            if _count_nans(values):
                return f" (it reads argument {number}, which already holds NaN)"
    return ""
