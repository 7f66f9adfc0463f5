"""HIP's functions over the emulator, so that the runtime drives it with the code that drives a real card.

Every argument is an integer, as C passes it. Work is done when it is submitted, unless a graph captures it.
"""

import ctypes
import itertools
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from hlocc.emulator import Chip, CodeObject, DeviceMemory, EmulatorError, Kernel, WaveOrder, launch
from hlocc.runtime import driver
from hlocc.targets import parse_target

_VERSION = 70_000_000  # 7.0.0
_ERROR_INVALID_DEVICE = 101
_ERROR_NOT_FOUND = 500
_ERROR_GRAPH_UPDATE = 910
_GRAPH_TOPOLOGY_CHANGED = 2
_ERROR_STRINGS = {
    driver.ERROR_OUT_OF_MEMORY: ctypes.create_string_buffer(b"out of memory"),
    _ERROR_INVALID_DEVICE: ctypes.create_string_buffer(b"invalid device ordinal"),
    _ERROR_NOT_FOUND: ctypes.create_string_buffer(b"named symbol not found"),
    _ERROR_GRAPH_UPDATE: ctypes.create_string_buffer(b"the graph differs too much to be updated"),
}

T = TypeVar("T")


class _Node(NamedTuple):
    kind: str
    run: Callable[[], object]


class _Graph(list[_Node]):
    pass


class _ExecutableGraph(list[_Node]):
    pass


@dataclass
class _Stream:
    capture: _Graph | None = None


@dataclass
class _Event:
    is_timed: bool
    recorded_at: float | None = None


@dataclass
class _Module:
    code: CodeObject
    functions: list[int] = field(default_factory=list)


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

    def __init__(self, name: str) -> None:
        self._target = parse_target(name)
        self._chip = Chip(name.partition(":")[0])
        self._memory = DeviceMemory()
        self._total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self._sizes: dict[int, int] = {}
        self._buffer_sizes: dict[int, Sequence[int]] = {}
        self._pinned: dict[int, Any] = {}
        self._objects: dict[int, Any] = {0: _Stream()}
        self._handles = itertools.count(0x1000, 0x10)
        self._running = threading.RLock()

    def bound_arguments(self, function: int, sizes: Sequence[int]) -> None:
        """No part of HIP. Confines a kernel to so many bytes behind each of its leading pointers, so that
        it cannot stray unseen among the buffers that share one allocation."""
        self._buffer_sizes[function] = sizes

    def _create(self, result: int, value: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = value
        _put(result, handle)
        return handle

    def _get(self, handle: int, kind: type[T]) -> T:
        if not isinstance(found := self._objects.get(handle), kind):
            raise EmulatorError(f"HIP was given {handle:#x}, which is no live {kind.__name__.strip('_')}")
        return found

    def _destroy(self, handle: int, kind: type) -> None:
        self._get(handle, kind)
        del self._objects[handle]

    def _submit(self, stream: int, *nodes: _Node) -> None:
        if (graph := self._get(stream, _Stream).capture) is not None:
            graph.extend(nodes)
            return
        with self._running:
            for node in nodes:
                node.run()

    def _require_not_capturing(self, stream: int) -> None:
        if self._get(stream, _Stream).capture is not None:
            raise EmulatorError("HIP does not allow this call on a stream that is being captured")

    # The device

    def hipInit(self, flags: int) -> None:
        pass

    def hipDriverGetVersion(self, result: int) -> None:
        _put(result, _VERSION, ctypes.c_int)

    def hipGetDeviceCount(self, result: int) -> None:
        _put(result, 1, ctypes.c_int)

    def hipSetDevice(self, ordinal: int) -> int:
        return _ERROR_INVALID_DEVICE if ordinal else 0

    def hipGetDevicePropertiesR0600(self, result: int, ordinal: int) -> int:
        ctypes.memset(result, 0, ctypes.sizeof(driver.HipProperties))
        properties = driver.HipProperties.from_address(result)
        properties.name = b"hlocc emulator"
        properties.gcnArchName = self._target.name.encode()
        properties.totalGlobalMem = self._total_bytes
        properties.multiProcessorCount = self._target.compute_units
        return self.hipSetDevice(ordinal)

    def hipGetErrorString(self, status: int) -> int:
        return ctypes.addressof(_ERROR_STRINGS[status]) if status in _ERROR_STRINGS else 0

    # Memory

    def _free_bytes(self) -> int:
        return self._total_bytes - sum(self._sizes.values())

    def hipMemGetInfo(self, free: int, total: int) -> None:
        _put(free, self._free_bytes(), ctypes.c_size_t)
        _put(total, self._total_bytes, ctypes.c_size_t)

    def hipMalloc(self, result: int, size: int) -> int:
        if size > self._free_bytes():
            return driver.ERROR_OUT_OF_MEMORY
        try:
            address = self._memory.allocate(size)
        except MemoryError:
            return driver.ERROR_OUT_OF_MEMORY
        self._sizes[address] = size
        _put(result, address)
        return 0

    def hipFree(self, address: int) -> None:
        if address:
            self._memory.free(address)
            del self._sizes[address]

    def hipHostMalloc(self, result: int, size: int, flags: int) -> None:
        storage = ctypes.create_string_buffer(size + 255)
        address = -(-ctypes.addressof(storage) // 256) * 256
        self._pinned[address] = storage
        _put(result, address)

    def hipHostFree(self, address: int) -> None:
        if address and self._pinned.pop(address, None) is None:
            raise EmulatorError(f"{address:#x} did not come from hipHostMalloc")

    def _on_host(self, address: int, size: int) -> int:
        return self._memory.view(address, size).ctypes.data if size else 0

    def hipMemcpyHtoDAsync(self, to: int, source: int, size: int, stream: int) -> None:
        self._submit(stream, _Node("copy", lambda: ctypes.memmove(self._on_host(to, size), source, size)))

    def hipMemcpyDtoHAsync(self, to: int, source: int, size: int, stream: int) -> None:
        self._submit(stream, _Node("copy", lambda: ctypes.memmove(to, self._on_host(source, size), size)))

    def hipMemcpyDtoDAsync(self, to: int, source: int, size: int, stream: int) -> None:
        if 0 < abs(to - source) < size:
            raise EmulatorError(f"the two ends of a copy of {size} bytes overlap")
        node = _Node(
            "copy", lambda: ctypes.memmove(self._on_host(to, size), self._on_host(source, size), size)
        )
        self._submit(stream, node)

    # Modules and kernels

    def hipModuleLoadData(self, result: int, image: int) -> None:
        self._create(result, _Module(CodeObject(_elf_image(image), self._chip, self._memory)))

    def hipModuleUnload(self, handle: int) -> None:
        module = self._get(handle, _Module)
        module.code.unload()
        for gone in (*module.functions, handle):
            del self._objects[gone]
            self._buffer_sizes.pop(gone, None)

    def hipModuleGetFunction(self, result: int, handle: int, name: int) -> int:
        module = self._get(handle, _Module)
        if not (kernel := module.code.kernels.get(ctypes.string_at(name).decode())):
            return _ERROR_NOT_FOUND
        module.functions.append(self._create(result, kernel))
        return 0

    def hipModuleLaunchKernel(self, function: int, *rest: int) -> None:
        grid, block, (lds_bytes, stream, parameters, extra) = rest[:3], rest[3:6], rest[6:]
        layout = self._get(function, Kernel).explicit_arguments
        if extra or (layout and not parameters):
            raise EmulatorError("the emulator takes a kernel's arguments only through kernelParams")
        arguments = bytearray()
        for (offset, size), value in zip(layout, (ctypes.c_void_p * len(layout)).from_address(parameters)):
            arguments += bytes(offset - len(arguments)) + ctypes.string_at(value, size)

        def run() -> None:
            kernel = self._get(function, Kernel)
            memory = self._memory
            if (sizes := self._buffer_sizes.get(function)) is not None:
                addresses = struct.unpack_from(f"<{len(sizes)}Q", arguments)
                memory = memory.restricted([kernel.code.span, *zip(addresses, sizes)])
            launch(kernel, memory, grid, block, bytes(arguments), lds_bytes, self.order)

        self._submit(stream, _Node("kernel", run))

    # Streams and events

    def hipStreamCreateWithFlags(self, result: int, flags: int) -> None:
        self._create(result, _Stream())

    def hipStreamDestroy(self, stream: int) -> None:
        self._destroy(stream, _Stream)

    def hipStreamSynchronize(self, stream: int) -> None:
        self._require_not_capturing(stream)

    def hipStreamWaitEvent(self, stream: int, event: int, flags: int) -> None:
        self._get(stream, _Stream)
        self._get(event, _Event)

    def hipEventCreateWithFlags(self, result: int, flags: int) -> None:
        self._create(result, _Event(is_timed=not flags & driver.EVENT_DISABLE_TIMING))

    def hipEventDestroy(self, event: int) -> None:
        self._destroy(event, _Event)

    def hipEventRecord(self, event: int, stream: int) -> None:
        self._get(stream, _Stream)
        self._get(event, _Event).recorded_at = time.perf_counter()

    def hipEventQuery(self, event: int) -> None:
        self._get(event, _Event)

    hipEventSynchronize = hipEventQuery

    def hipEventElapsedTime(self, result: int, start: int, end: int) -> None:
        first, last = self._get(start, _Event), self._get(end, _Event)
        if first.recorded_at is None or last.recorded_at is None or not (first.is_timed and last.is_timed):
            raise EmulatorError("hipEventElapsedTime needs two recorded events, both made with timing")
        _put(result, 1000 * (last.recorded_at - first.recorded_at), ctypes.c_float)

    # Graphs

    def hipStreamBeginCapture(self, stream: int, mode: int) -> None:
        if not stream:
            raise EmulatorError("HIP cannot capture the null stream")
        self._require_not_capturing(stream)
        self._get(stream, _Stream).capture = _Graph()

    def hipStreamEndCapture(self, handle: int, result: int) -> None:
        stream = self._get(handle, _Stream)
        if stream.capture is None:
            raise EmulatorError("the stream is not being captured")
        self._create(result, stream.capture)
        stream.capture = None

    def hipGraphInstantiateWithFlags(self, result: int, graph: int, flags: int) -> None:
        self._create(result, _ExecutableGraph(self._get(graph, _Graph)))

    def hipGraphExecUpdate(self, executable: int, graph: int, error_node: int, outcome: int) -> int:
        old, new = self._get(executable, _ExecutableGraph), self._get(graph, _Graph)
        if not (error_node and outcome):
            raise EmulatorError("hipGraphExecUpdate needs a place for both of its results")
        is_alike = [node.kind for node in old] == [node.kind for node in new]
        _put(error_node, 0)
        _put(outcome, 0 if is_alike else _GRAPH_TOPOLOGY_CHANGED, ctypes.c_int)
        if not is_alike:
            return _ERROR_GRAPH_UPDATE
        old[:] = new
        return 0

    def hipGraphLaunch(self, executable: int, stream: int) -> None:
        self._submit(stream, *self._get(executable, _ExecutableGraph))

    def hipGraphDestroy(self, graph: int) -> None:
        self._destroy(graph, _Graph)

    def hipGraphExecDestroy(self, executable: int) -> None:
        self._destroy(executable, _ExecutableGraph)
