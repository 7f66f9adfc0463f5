"""Runs users' handlers through XLA's foreign function interface.

`abi` has the structs, `frames` fills them for a call, and `services` is the table that handlers call back.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlocc.errors import UnsupportedError, UsageError
from hlocc.ir import Shape, dtypes
from hlocc.runtime import devices
from hlocc.runtime.device import Device
from hlocc.runtime.ffi import abi, services
from hlocc.runtime.ffi.frames import Frame
from hlocc.runtime.gpu import GpuDevice
from hlocc.runtime.libraries import Run

NAME = "ffi"

# By vendor and name, the address of the function for each stage that the handler has.
HANDLERS: dict[tuple[str, str], dict[str, int]] = {}
# The CPU's handlers that serve GPUs too, each with the function that sets up its library.
HOST_HANDLERS: dict[str, Callable[[], None]] = {}


def names(vendor: str) -> set[str]:
    """The handlers that a program for a vendor's devices may call."""
    return {name for owner, name in list(HANDLERS) if owner == ("cpu" if name in HOST_HANDLERS else vendor)}


def prepare(config: dict[str, Any], device: Device) -> Run:
    name = config["name"]
    if name in HOST_HANDLERS:
        HOST_HANDLERS[name]()
        if isinstance(device, GpuDevice):
            return _through_host(config, device)
    if isinstance(device, GpuDevice) and device.driver.is_emulated:
        raise UnsupportedError(
            f"the FFI handler {name} launches work on a real GPU, and this is the emulator"
        )
    if (device.vendor, name) not in HANDLERS:
        raise UsageError(f"the program calls the FFI handler {name}, which this process has not registered")
    return _Call(config, device)


def _through_host(config: dict[str, Any], device: GpuDevice) -> Run:
    """Runs the CPU's handler on copies of the step's arrays, and writes its results back."""
    host = devices.host_device()
    call, places, count = prepare(config, host), config["places"], len(config["operands"])
    arrays = config["operands"] + config["results"]
    sizes = {
        place: Shape(dtypes.by_name(name), tuple(dims)).nbytes for place, (name, dims) in zip(places, arrays)
    }

    def run(pointers: Sequence[int], stream: int) -> None:
        copies = [np.zeros(sizes[place], np.uint8) for place in range(len(sizes))]
        for place in filter(sizes.get, places[:count]):
            copies[place][:] = device.read(pointers[place], sizes[place])
        call([copy.ctypes.data for copy in copies], host.stream)
        for place in filter(sizes.get, places[count:]):
            device.write(pointers[place], copies[place].ctypes.data, sizes[place])

    return run


class _Call:
    """One step of a loaded program, with the state that its handler keeps."""

    def __init__(self, config: dict[str, Any], device: Device) -> None:
        self._name, self._frame = config["name"], Frame(config)
        stages = HANDLERS[device.vendor, self._name]
        self._stages = {stage: abi.Handler(stages[stage]) for stage in abi.STAGES if stage in stages}
        self._context = context = services.Context(device)
        self._lock = threading.Lock()  # a frame serves one call at a time
        weakref.finalize(self, device.when_idle, context.drop_states).atexit = False
        with device.without_captures():
            self._invoke("instantiate")

    def __call__(self, pointers: Sequence[int], stream: int) -> None:
        with self._lock:
            self._frame.point_at(pointers)
            self._context.begin_run(stream)
            for stage in abi.RUN_STAGES:
                self._invoke(stage)

    def _invoke(self, stage: str) -> None:
        if handler := self._stages.get(stage):
            frame = self._frame.for_stage(stage, services.api(), self._context)
            if (message := services.outcome(handler(ctypes.byref(frame)), frame.future)) is not None:
                raise UsageError(f"the FFI handler {self._name} failed: {message}")
