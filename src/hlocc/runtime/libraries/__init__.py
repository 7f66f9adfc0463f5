"""Handlers for the steps that call a library.

A handler module defines these, or `prepare` alone if it serves only the CPU:

`describe(config) -> rocm.Call`
    The step as `rocm.LIMITS` sees it.
`prepare(config, device) -> Run`
    Called once for each loaded step. `Run` takes the addresses of the step's reads, then of its writes, and
    the stream to queue work on, which differs from call to call.
`answer(question, device) -> dict`
    Serves `context.device.ask` while compiling. A question is a configuration, and the answer has `supported`.
`load(device)`
    Only if that is slow: does ahead of time what the first `answer` would.
`can_capture(config, device) -> bool`
    Only if a graph cannot hold every step.

A `Run` that a graph holds must only queue work: it is called once for real, then once under stream capture, and
after that the graph is replayed without it.
"""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from hlocc.errors import ArtifactError, DeviceError
from hlocc.runtime import rocm
from hlocc.runtime.device import Device
from hlocc.targets import Target, parse_target

Run = Callable[[Sequence[int], int], None]

# The names are saved in .hlx files, so they never change. A handler is imported when a program first needs it.
_HANDLERS = {
    "blas_lt": "hlocc.runtime.libraries.blas_lt",
    "convolution": "hlocc.runtime.libraries.convolution",
    "lapack": "hlocc.runtime.libraries.lapack",
    "solver": "hlocc.runtime.libraries.solver",
}


def handler(name: str) -> ModuleType:
    if name not in _HANDLERS:
        raise ArtifactError(
            f"the program calls the library {name!r}, which this version of hlocc does not know"
        )
    return importlib.import_module(_HANDLERS[name])


def load(name: str, device: Device) -> None:
    with device.without_captures():
        handler(name).load(device)


def answer(
    name: str, question: dict[str, Any], target: Target, device: Device | None
) -> dict[str, Any] | None:
    """The library's answer. When cross-compiling there is no device, and only a refusal can be known."""
    if target.vendor == "amd":
        hip = device.driver_version if device else None
        if rocm.limit_on(handler(name).describe(question), target, hip):
            return {"supported": False}
    if device is None:
        return None
    with device.without_captures():
        said: dict[str, Any] = handler(name).answer(question, device)
    return said


def prepare(name: str, config: dict[str, Any], device: Device) -> Run:
    if device.vendor == "amd":
        limit = rocm.limit_on(
            handler(name).describe(config), parse_target(device.chip), device.driver_version
        )
        if limit and limit.is_fatal:
            raise DeviceError(
                f"the program calls {limit.library} on {device.chip}, but {limit.reason}; compile it again"
            )
    with device.without_captures():
        run: Run = handler(name).prepare(config, device)
    return run


def can_capture(name: str, config: dict[str, Any], device: Device) -> bool:
    """Whether a graph replays the step rightly."""
    if hasattr(handler(name), "can_capture"):
        return bool(handler(name).can_capture(config, device))
    if device.vendor != "amd" or device.driver_version >= rocm.FIRST_HIP_THAT_CAPTURES_MIOPEN:
        return True
    return bool(handler(name).describe(config).library != rocm.MIOPEN)
