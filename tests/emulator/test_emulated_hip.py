"""The emulated device keeps HIP's contract, so that a misuse by the runtime shows without a card."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_kernels import llvm_kernel

import hlocc
from hlocc.runtime import driver as d
from hlocc.runtime.emulated.hip import EmulatedHip


class Device:
    def __init__(self):
        self.library = EmulatedHip("gfx942:xnack-")
        self.hip = hip = d.Driver("amd", self.library, "the emulator")
        body = "%p = getelementptr i32, GLOBAL %x, i32 %i\n%old = atomicrmw add GLOBAL %p, i32 1 monotonic"
        self.module = hip.get("load_module", llvm_kernel("gfx942", body, "x").binary)
        self.function = hip.get("get_function", self.module, b"sample")
        self.stream = hip.get("create_stream", d.STREAM_NON_BLOCKING)

    def zeros(self):
        address = self.hip.get("allocate", 256)
        self.hip.call("copy_to_device", address, bytes(256), 256, self.stream)
        return address

    def increment(self, address):
        value = ctypes.c_uint64(address)
        parameters = struct.pack("P", ctypes.addressof(value))
        self.hip.call("launch", self.function, 1, 1, 1, 64, 1, 1, 0, self.stream, parameters, None)
        value.value = 0

    def capture(self, *addresses):
        self.hip.call("begin_capture", self.stream, d.CAPTURE_MODE_RELAXED)
        for address in addresses:
            self.increment(address)
        graph = ctypes.c_void_p()
        self.hip.call("end_capture", self.stream, ctypes.byref(graph))
        return graph

    def read(self, address):
        values = np.empty(64, np.int32)
        self.hip.call("copy_to_host", values.ctypes.data, address, 256, self.stream)
        return set(values.tolist())


@pytest.fixture
def device():
    return Device()


def test_a_graph_runs_only_when_launched(device):
    hip, address = device.hip, device.zeros()
    executable = hip.get("instantiate_graph", device.capture(address, address), 0)
    assert device.read(address) == {0}
    hip.call("launch_graph", executable, device.stream)
    assert device.read(address) == {2}


def test_an_error_that_nobody_cleared_fails_the_next_launch(device):
    address = device.zeros()
    assert device.hip.functions["allocate"](ctypes.byref(ctypes.c_void_p()), 1 << 60)
    with pytest.raises(hlocc.Error, match="error 2 was never cleared"):
        device.increment(address)


def test_each_gpu_has_its_own_memory_and_streams(device):
    own = device.zeros()
    device.hip.call("set_device", 1)
    foreign = device.hip.get("allocate", 256)
    with pytest.raises(hlocc.Error, match="queued for GPU 0 while GPU 1 is current"):
        device.increment(own)
    device.hip.call("set_device", 0)
    with pytest.raises(hlocc.Error, match="out of bounds"):
        device.increment(foreign)


def test_pinned_memory_must_not_change_until_its_upload_was_waited_for(device):
    hip, pinned = device.hip, device.hip.get("allocate_pinned", 256, 0)
    ctypes.memset(pinned, 1, 256)
    hip.call("copy_to_device", device.zeros(), pinned, 256, device.stream)
    ctypes.memset(pinned, 2, 256)
    with pytest.raises(hlocc.Error, match="pinned memory was overwritten"):
        hip.call("synchronize_stream", device.stream)


def test_a_capture_is_no_time_for_another_threads_graph_or_synchronous_call(device):
    hip, address = device.hip, device.zeros()
    with ThreadPoolExecutor(1) as other:
        other.submit(hip.call, "begin_capture", hip.get("create_stream", 0), d.CAPTURE_MODE_RELAXED).result()
        with pytest.raises(hlocc.Error, match="synchronous call"):
            device.library.synchronous_call()
        executable = hip.get("instantiate_graph", device.capture(address), 0)
    with pytest.raises(hlocc.Error, match="two threads built graphs"):
        hip.call("launch_graph", executable, device.stream)


def test_freed_memory_and_unloaded_code_are_gone(device):
    freed, live = device.zeros(), device.zeros()
    device.hip.call("free", freed)
    with pytest.raises(hlocc.Error, match="near no live buffer"):
        device.increment(freed)
    with pytest.raises(hlocc.Error, match="not the start of an allocation"):
        device.hip.call("free", freed)
    device.hip.call("unload_module", device.module)
    with pytest.raises(hlocc.Error, match="no live Function"):
        device.increment(live)


def test_a_kernel_stays_within_its_part_of_an_allocation(device):
    address = device.hip.get("allocate", 1024) + 256
    device.library.bound_arguments(device.function, [256])
    device.increment(address)
    assert device.read(address) == {0}  # fresh memory holds -1
    device.library.bound_arguments(device.function, [252])
    with pytest.raises(hlocc.Error, match="offset 252 of the 252-byte buffer"):
        device.increment(address)


def test_misuses(device):
    hip, address = device.hip, device.zeros()
    with pytest.raises(hlocc.Error, match="copy of 256 bytes is out of bounds: offset 4 "):
        device.read(address + 4)
    with pytest.raises(hlocc.Error, match="overlap"):
        hip.call("copy_on_device", address, address + 4, 64, device.stream)
    with pytest.raises(hlocc.Error, match="symbol not found"):
        hip.get("get_function", device.module, b"other")
    with pytest.raises(hlocc.Error, match="out of memory"):
        hip.get("allocate", 1 << 60)
    hip.call("begin_capture", device.stream, d.CAPTURE_MODE_RELAXED)
    with pytest.raises(hlocc.Error, match="being captured"):
        hip.call("synchronize_stream", device.stream)
