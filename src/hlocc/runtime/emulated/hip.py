"""HIP's functions over the emulator, so that the runtime drives it with the code that drives a real card.

Every argument is an integer, as C passes it. Work is done when it is submitted, unless a graph captures it.
What real HIP would get silently wrong, in the version that this one claims to be, is an error here.
"""

import ctypes
import itertools
import math
import os
import struct
import threading
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from hlocc.emulator import Chip, CodeObject, DeviceMemory, EmulatorError, WaveOrder, launch
from hlocc.runtime import driver, rocm
from hlocc.runtime.emulated.objects import Event, ExecutableGraph, Function, Graph, Module, Stream, Work
from hlocc.targets import parse_target

DEVICE_COUNT = 64
_ERROR_INVALID_DEVICE = 101
_ERROR_NOT_FOUND = 500
_ERROR_PEER_ENABLED = 704
_ERROR_STRINGS = {
    driver.ERROR_OUT_OF_MEMORY: ctypes.create_string_buffer(b"out of memory"),
    driver.ERROR_COOPERATIVE_LAUNCH_TOO_LARGE: ctypes.create_string_buffer(
        b"too many workgroups to cooperate"
    ),
    _ERROR_INVALID_DEVICE: ctypes.create_string_buffer(b"invalid device ordinal"),
    _ERROR_NOT_FOUND: ctypes.create_string_buffer(b"named symbol not found"),
    _ERROR_PEER_ENABLED: ctypes.create_string_buffer(b"peer access is already enabled"),
}

T = TypeVar("T")


def _put(address: int, value: Any, kind: Any = ctypes.c_void_p) -> None:
    kind.from_address(address).value = value


def _elf_image(address: int) -> bytes:
    """The ELF file at an address. HIP is given no size, but the section headers come last."""
    header = ctypes.string_at(address, 64)
    if not header.startswith(b"\x7fELF"):
        raise EmulatorError("the module image is not an ELF file")
    start, entry_size, count = struct.unpack_from("<Q10xHH", header, 0x28)
    return ctypes.string_at(address, start + entry_size * count)


class EmulatedHip:
    order: WaveOrder = "together"
    version = rocm.FIRST_HIP_WITH_SOUND_GRAPHS

    def __init__(self, name: str) -> None:
        self._target = parse_target(name)
        self._chip = Chip(name.partition(":")[0])
        self.total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.multiprocessors = self._target.compute_units // self._target.units_per_block
        self.drains = 0  # how often the host has waited for all of a stream
        self.bytes_through_host = 0
        self._memories = [DeviceMemory() for _ in range(DEVICE_COUNT)]
        self._sizes: list[dict[int, int]] = [{} for _ in range(DEVICE_COUNT)]
        self._allocated_until = 0
        self._pinned: dict[int, np.ndarray] = {}
        self._peers: set[tuple[int, int]] = set()
        self._objects: dict[int, Any] = {0: Stream(0)}
        self._handles = itertools.count(0x1000, 0x10)
        self._building: dict[int, Graph] = {}  # this and the next two are by thread
        self._current: dict[int, int] = {}
        self._last_errors: dict[int, int] = {}
        self._lock = threading.RLock()

    # For the runtime, and for stand-ins of libraries

    @property
    def current_device(self) -> int:
        return self._current.get(threading.get_ident(), 0)

    def bound_arguments(self, function: int, sizes: Sequence[int]) -> None:
        """Confines a kernel to so many bytes behind each of its leading pointers, so that it cannot stray
        unseen among the buffers that share one allocation."""
        self._get(function, Function).buffer_sizes = list(sizes)

    def view(self, device: int, address: int, size: int) -> np.ndarray:
        return self._memories[device].view(address, size) if size else np.empty(0, np.uint8)

    def launch_work(self, stream: int, work: Work, *, has_partial_workgroup: bool = False) -> None:
        """Queues a kernel. Like MIOpen and PyTorch, it takes any last error for its own."""
        if error := self.hipGetLastError():
            raise EmulatorError(
                f"HIP error {error} was never cleared, and would fail another library's kernel"
            )
        graph = self._get(stream, Stream).capture
        if graph and has_partial_workgroup and self.version < rocm.FIRST_HIP_THAT_CAPTURES_MIOPEN:
            graph.spoil("this version drops a kernel's partial last workgroup")
        self._submit(stream, work)

    def synchronous_call(self) -> None:
        """What hipMemset and its like do to the captures of all threads."""
        if self._building:
            raise EmulatorError("HIP fails a synchronous call while any thread captures a graph")

    def require_stream_of(self, device: int, stream: int) -> None:
        if self._uncaptured(stream).device != device:
            raise EmulatorError(f"the stream does not belong to GPU {device}")

    def _create(self, result: int, value: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = value
        _put(result, handle)
        return handle

    def _get(self, handle: int, kind: type[T]) -> T:
        if not isinstance(found := self._objects.get(handle), kind):
            raise EmulatorError(f"HIP was given {handle:#x}, which is no live {kind.__name__}")
        return found

    def _destroy(self, handle: int, kind: type) -> None:
        self._get(handle, kind)
        del self._objects[handle]

    def _fail(self, status: int) -> int:
        self._last_errors[threading.get_ident()] = status
        return status

    def _submit(self, handle: int, *nodes: Work) -> None:
        stream = self._get(handle, Stream)
        if stream.device != self.current_device:
            raise EmulatorError(
                f"work is queued for GPU {stream.device} while GPU {self.current_device} is current"
            )
        if stream.capture:
            stream.capture.nodes.extend(nodes)
            return
        with self._lock:
            for node in nodes:
                node()

    def _uncaptured(self, handle: int) -> Stream:
        if (stream := self._get(handle, Stream)).capture:
            raise EmulatorError("HIP does not allow this call on a stream that is being captured")
        return stream

    # Devices

    def hipInit(self, flags: int) -> None:
        pass

    def hipDriverGetVersion(self, result: int) -> None:
        _put(result, self.version, ctypes.c_int)

    def hipGetDeviceCount(self, result: int) -> None:
        _put(result, DEVICE_COUNT, ctypes.c_int)

    def hipSetDevice(self, ordinal: int) -> int:
        if ordinal not in range(DEVICE_COUNT):
            return self._fail(_ERROR_INVALID_DEVICE)
        self._current[threading.get_ident()] = ordinal
        return 0

    def hipGetDevicePropertiesR0600(self, result: int, ordinal: int) -> int:
        ctypes.memset(result, 0, ctypes.sizeof(driver.HipProperties))
        properties = driver.HipProperties.from_address(result)
        properties.name = b"hlocc emulator"
        properties.gcnArchName = self._target.name.encode()
        properties.totalGlobalMem = self.total_bytes
        properties.multiProcessorCount = self.multiprocessors
        return 0 if ordinal in range(DEVICE_COUNT) else self._fail(_ERROR_INVALID_DEVICE)

    def hipDeviceCanAccessPeer(self, result: int, device: int, peer: int) -> None:
        _put(result, device != peer, ctypes.c_int)

    def hipDeviceEnablePeerAccess(self, peer: int, flags: int) -> int:
        if (self.current_device, peer) in self._peers:
            return self._fail(_ERROR_PEER_ENABLED)
        self._peers.add((self.current_device, peer))
        return 0

    def hipGetLastError(self) -> int:
        return self._last_errors.pop(threading.get_ident(), 0)

    def hipGetErrorString(self, status: int) -> int:
        return ctypes.addressof(_ERROR_STRINGS[status]) if status in _ERROR_STRINGS else 0

    # Memory

    def _free_bytes(self) -> int:
        return self.total_bytes - sum(self._sizes[self.current_device].values())

    def hipMemGetInfo(self, free: int, total: int) -> None:
        _put(free, self._free_bytes(), ctypes.c_size_t)
        _put(total, self.total_bytes, ctypes.c_size_t)

    def hipMalloc(self, result: int, size: int) -> int:
        with self._lock:
            if size > self._free_bytes():
                return self._fail(driver.ERROR_OUT_OF_MEMORY)
            try:
                address = self._memories[self.current_device].allocate(size, self._allocated_until)
            except MemoryError:
                return self._fail(driver.ERROR_OUT_OF_MEMORY)
            self._sizes[self.current_device][address], self._allocated_until = size, address + size
        _put(result, address)
        return 0

    def hipFree(self, address: int) -> None:
        if address:
            self._memories[self.current_device].free(address)
            del self._sizes[self.current_device][address]

    def hipHostMalloc(self, result: int, size: int, flags: int) -> None:
        storage = np.empty(size, np.uint8)
        self._pinned[storage.ctypes.data] = storage
        _put(result, storage.ctypes.data)

    def hipHostFree(self, address: int) -> None:
        if address and self._pinned.pop(address, None) is None:
            raise EmulatorError(f"{address:#x} did not come from hipHostMalloc")

    def _is_pinned(self, address: int) -> bool:
        return any(0 <= address - start < len(storage) for start, storage in list(self._pinned.items()))

    def _on_host(self, address: int, size: int, device: int | None = None) -> int:
        return self.view(self.current_device if device is None else device, address, size).ctypes.data

    def hipMemcpyHtoDAsync(self, to: int, source: int, size: int, stream: int) -> None:
        self.bytes_through_host += size
        if self._is_pinned(source):
            with self._lock:
                self._get(stream, Stream).note_upload(source, size)
        else:
            self.hipStreamSynchronize(stream)
        self._submit(stream, lambda: ctypes.memmove(self._on_host(to, size), source, size))

    def hipMemcpyDtoHAsync(self, to: int, source: int, size: int, stream: int) -> None:
        self.bytes_through_host += size
        self._submit(stream, lambda: ctypes.memmove(to, self._on_host(source, size), size))

    def hipMemcpyDtoDAsync(self, to: int, source: int, size: int, stream: int) -> None:
        if 0 < abs(to - source) < size:
            raise EmulatorError(f"the two ends of a copy of {size} bytes overlap")
        self._submit(
            stream, lambda: ctypes.memmove(self._on_host(to, size), self._on_host(source, size), size)
        )

    def hipMemcpyPeerAsync(
        self, to: int, device: int, source: int, peer: int, size: int, stream: int
    ) -> None:
        if (device, peer) not in self._peers:
            self.bytes_through_host += size
        self._submit(
            stream,
            lambda: ctypes.memmove(self._on_host(to, size, device), self._on_host(source, size, peer), size),
        )

    # Modules and kernels

    def hipModuleLoadData(self, result: int, image: int) -> None:
        code = CodeObject(_elf_image(image), self._chip, self._memories[self.current_device])
        self._create(result, Module(self.current_device, code))

    def hipModuleUnload(self, handle: int) -> None:
        module = self._get(handle, Module)
        module.code.unload()
        for gone in (*module.functions, handle):
            del self._objects[gone]

    def hipModuleGetFunction(self, result: int, handle: int, name: int) -> int:
        module = self._get(handle, Module)
        if not (kernel := module.code.kernels.get(ctypes.string_at(name).decode())):
            return self._fail(_ERROR_NOT_FOUND)
        module.functions.append(self._create(result, Function(module.device, kernel)))
        return 0

    def hipModuleLaunchKernel(self, handle: int, *rest: int) -> None:
        self._launch(handle, rest[:3], rest[3:6], *rest[6:], is_cooperative=False)

    def hipModuleLaunchCooperativeKernel(self, handle: int, *rest: int) -> int:
        """Takes one workgroup for each multiprocessor, which fit whatever their registers."""
        grid, block, (lds_bytes, stream, parameters) = rest[:3], rest[3:6], rest[6:]
        if math.prod(grid) > self.multiprocessors:
            return self._fail(driver.ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)
        self._uncaptured(stream)
        self._launch(handle, grid, block, lds_bytes, stream, parameters, is_cooperative=True)
        return 0

    def _launch(
        self,
        handle: int,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        lds_bytes: int,
        stream: int,
        parameters: int,
        extra: int = 0,
        *,
        is_cooperative: bool,
    ) -> None:
        layout = self._get(handle, Function).kernel.explicit_arguments
        if self._get(handle, Function).device != self._get(stream, Stream).device:
            raise EmulatorError("the kernel was loaded on another GPU than the stream's")
        if extra or (layout and not parameters):
            raise EmulatorError("the emulator takes a kernel's arguments only through kernelParams")
        arguments = bytearray()
        for (offset, size), value in zip(layout, (ctypes.c_void_p * len(layout)).from_address(parameters)):
            arguments += bytes(offset - len(arguments)) + ctypes.string_at(value, size)

        def run() -> None:
            function = self._get(handle, Function)
            kernel, memory = function.kernel, self._memories[function.device]
            if (sizes := function.buffer_sizes) is not None:
                addresses = struct.unpack_from(f"<{len(sizes)}Q", arguments)
                memory = memory.restricted([kernel.code.span, *zip(addresses, sizes)])
            launch(kernel, memory, grid, block, bytes(arguments), lds_bytes, self.order, is_cooperative)

        self.launch_work(stream, run)

    # Streams and events

    def hipStreamCreateWithFlags(self, result: int, flags: int) -> None:
        self._create(result, Stream(self.current_device))

    def hipStreamCreateWithPriority(self, result: int, flags: int, priority: int) -> None:
        self.hipStreamCreateWithFlags(result, flags)

    def hipStreamDestroy(self, stream: int) -> None:
        self._destroy(stream, Stream)

    def hipStreamSynchronize(self, handle: int) -> None:
        with self._lock:
            self.drains += 1
            stream = self._uncaptured(handle)
            stream.finish(stream.uploads)

    def hipStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        self._get(stream, Stream)
        self._get(event, Event)

    def hipEventCreateWithFlags(self, result: int, flags: int) -> None:
        self._create(result, Event(self.current_device, is_timed=not flags & driver.EVENT_DISABLE_TIMING))

    def hipEventDestroy(self, event: int) -> None:
        self._destroy(event, Event)

    def hipEventRecord(self, handle: int, stream: int) -> None:
        event = self._get(handle, Event)
        self.require_stream_of(event.device, stream)
        event.stream = self._get(stream, Stream)
        event.recorded_at, event.uploads = time.perf_counter(), event.stream.uploads

    def hipEventQuery(self, handle: int) -> None:
        event = self._get(handle, Event)
        with self._lock:
            if event.stream:
                event.stream.finish(event.uploads)

    hipEventSynchronize = hipEventQuery

    def hipEventElapsedTime(self, result: int, start: int, end: int) -> None:
        first, last = self._get(start, Event), self._get(end, Event)
        if first.recorded_at is None or last.recorded_at is None or not (first.is_timed and last.is_timed):
            raise EmulatorError("hipEventElapsedTime needs two recorded events, both made with timing")
        _put(result, 1000 * (last.recorded_at - first.recorded_at), ctypes.c_float)

    # Graphs

    def hipStreamBeginCapture(self, stream: int, mode: int) -> None:
        if not stream:
            raise EmulatorError("HIP cannot capture the null stream")
        graph = Graph()
        with self._lock:
            self._uncaptured(stream).capture = self._building[threading.get_ident()] = graph
            if len(self._building) > 1:
                graph.spoil("two threads built graphs at once, which can drop kernels")

    def hipStreamEndCapture(self, handle: int, result: int) -> None:
        stream = self._get(handle, Stream)
        if stream.capture is None:
            raise EmulatorError("the stream is not being captured")
        self._create(result, stream.capture)
        stream.capture = None
        del self._building[threading.get_ident()]

    def hipGraphInstantiateWithFlags(self, result: int, graph: int, flags: int) -> None:
        self._create(result, ExecutableGraph(list(self._get(graph, Graph).nodes)))

    def hipGraphLaunch(self, executable: int, stream: int) -> None:
        self._submit(stream, *self._get(executable, ExecutableGraph).nodes)

    def hipGraphDestroy(self, graph: int) -> None:
        self._destroy(graph, Graph)

    def hipGraphExecDestroy(self, executable: int) -> None:
        self._destroy(executable, ExecutableGraph)
