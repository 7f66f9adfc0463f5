"""Uploads, copies between GPUs, unloading and HIP's last error, on the emulated HIP."""

import gc

import numpy as np
import pytest

import hlocc
from hlocc.runtime import devices
from hlocc.runtime.executor import uploads
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target

X = np.arange(8, dtype=np.float32)
NEGATE = "ENTRY e { x = f32[8] parameter(0)  ROOT y = f32[8] negate(x) }"


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(devices, "_devices", {})
    pair = [devices.device_for(parse_target("gfx942"), f"emulator:{n}") for n in range(2)]
    for gpu in pair:
        gpu.allocator.is_exact = False  # an exact allocator waits whenever it frees
    return pair


def negation(gpu):
    return LoadedProgram(hlocc.compile(NEGATE, "gfx942")._program, gpu)


def test_uploads_never_wait_for_the_stream_even_as_the_ring_wraps(gpus):
    gpu, hip = gpus[0], gpus[0].driver.library
    sizes = [1, 4, 1000, uploads.SLOT_BYTES, 3, 0, 5 * uploads.SLOT_BYTES // 2] * (uploads.SLOTS // 4)
    source, arrays = np.random.default_rng(0).integers(0, 256, max(sizes) + len(sizes), np.uint8), []
    for start, size in enumerate(sizes):
        values = source[start : start + size].copy()
        arrays.append(gpu.put(values))
        values[:] = 0
    calls = gpu.driver.bindings.calls
    assert hip.drains == 0 and calls["hipEventSynchronize"] > 0
    for start, (size, array) in enumerate(zip(sizes, arrays)):
        assert np.array_equal(array, source[start : start + size])


def test_a_copy_between_gpus_stays_off_the_host(gpus):
    (first, second), hip = gpus, gpus[0].driver.library
    assert not hip.hipDeviceEnablePeerAccess(0, 0)  # as PyTorch may have, for the current GPU
    source, copy, back = first.put(X), second.put(0 * X), first.put(0 * X)
    hip.bytes_through_host = 0
    second.copy_from(first, copy.address, source.address, X.nbytes)
    first.copy_from(second, back.address, copy.address, X.nbytes)
    assert hip.bytes_through_host == hip.drains == hip.hipGetLastError() == 0
    assert first.driver.bindings.calls["hipStreamWaitEvent"] == 4
    np.testing.assert_array_equal([copy, back], [X, X])


def test_running_out_of_memory_leaves_no_error_behind(gpus):
    gpu, hip = gpus[0], gpus[0].driver.library
    run, hip.total_bytes = negation(gpu), 1 << 20
    gpu.empty(600 << 10)
    survivor = gpu.empty(700 << 10)  # fits once the cache has given the first one back
    assert gpu.driver.bindings.calls["hipFree"] and survivor.address
    np.testing.assert_array_equal(run([X])[0], -X)
    with pytest.raises(hlocc.Error, match="out of memory"):
        gpu.empty(1 << 30)
    np.testing.assert_array_equal(run([X])[0], -X)


def test_a_small_request_leaves_a_full_cache_alone(gpus):
    gpu = gpus[0]
    gpu.allocator.cache_limit = 1 << 20
    gpu.empty(4 << 20)
    gpu.empty(4)
    assert gpu.driver.library.drains == 0
    gpu.empty(2 << 20)
    assert gpu.driver.bindings.calls["hipFree"] == 2


def test_a_finalizer_neither_waits_nor_changes_the_current_gpu(gpus):
    (first, second), hip = gpus, gpus[0].driver.library
    run = negation(first)
    second.activate()
    del run
    gc.collect()
    assert (hip.current_device, hip.drains) == (1, 0)
    first.synchronize()
    assert first.driver.bindings.calls["hipModuleUnload"] == 1
