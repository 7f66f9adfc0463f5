"""A HIP or CUDA device: one stream that orders all work, its events and its modules."""

import collections
import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from hlocc import config
from hlocc.errors import ArtifactError, DeviceError
from hlocc.ir import Shape
from hlocc.native import libc
from hlocc.native.language import WORD, Words
from hlocc.program import thunks as t
from hlocc.program.kernel import CompiledKernel
from hlocc.runtime import dlpack, rocm
from hlocc.runtime import driver as d
from hlocc.runtime.device import Array, Device, native_library
from hlocc.runtime.discovery import GpuInfo
from hlocc.runtime.executor import graphs, memory, uploads
from hlocc.runtime.executor.records import MARKS, Allocator, Gpu, Staging
from hlocc.runtime.loop_graphs import looping

IMAGE_PADDING = 4096  # HIP has been known to read past the end of a module image
CUDA_DEFAULT_SHARED_BYTES = 32 << 10  # past 48 KiB, static memory included, a kernel must opt in
CACHED_SHARE_OF_MEMORY = 4
URGENT_PRIORITY = -1


def uses_graphs(driver: d.Driver) -> bool:
    if (wanted := config.GRAPHS.get()) is not None:
        return wanted
    return driver.vendor != "amd" or driver.version() >= rocm.FIRST_HIP_WITH_SOUND_GRAPHS


def _new_mutex() -> Words:
    return Words.new([0] * (libc.OPAQUE_BYTES // WORD))


class GpuDevice(Device):
    failure = ""  # why results can no longer be trusted, though the driver reports no error

    def __init__(self, info: GpuInfo) -> None:
        driver = self.driver = info.driver
        self.info, self.vendor, self.chip, self.ordinal = info, driver.vendor, info.chip, info.ordinal
        name = f"{'emulated ' if driver.is_emulated else ''}GPU {info.ordinal}"
        self.name = f"{'the emulator' if driver.is_emulated and not info.ordinal else name} ({info.chip})"
        self.model, self.driver_version = info.name, driver.version()
        self._releases: collections.deque[Callable[[], None]] = collections.deque()
        is_hip = driver.vendor == "amd"
        self._activator = "set_device" if is_hip else "set_context"
        self._context = info.ordinal if is_hip else driver.get("retain_context", info.ordinal)
        self._process = os.getpid()
        self._lent: collections.deque[tuple[Event, object]] = collections.deque()
        self.activate()
        self.stream = self.create_stream()
        self.total_bytes = self.memory_info()[1]
        marks = 0 if is_hip else MARKS
        gpu = Gpu.new(
            **{key: driver.address(key) for key in Gpu.FIELDS if key in driver.functions},
            context=self._context,
            activate=driver.address(self._activator),
            stream=self.stream,
            capture_stream=self.create_stream(),
            marks=Words.new([driver.get("create_event", d.EVENT_DISABLE_TIMING) for _ in range(marks)]),
            pinned=driver.get("allocate_pinned", WORD, 0),
            is_hip=is_hip,
            staging=Staging.new(
                mutex=_new_mutex(),
                slots=Words.new([0] * uploads.SLOTS),
                events=Words.new([0] * uploads.SLOTS),
            ),
            mutex=_new_mutex(),
        )
        self._upload = functools.partial(native_library().function(uploads.upload), gpu.address)
        limit = self.total_bytes // CACHED_SHARE_OF_MEMORY
        claims = Words.new([0] * memory.CLAIM_SLOTS)
        allocator = Allocator.new(gpu=gpu, is_exact=driver.is_emulated, cache_limit=limit, claims=claims)
        super().__init__(allocator, gpu=gpu)

    def activate(self) -> None:
        if os.getpid() != self._process and not self.driver.is_emulated:
            raise DeviceError(f"{self.name} cannot be used after a fork; start the process with `spawn`")
        self.driver.call(self._activator, self._context)

    @property
    def uses_graphs(self) -> bool:
        return uses_graphs(self.driver)

    @contextlib.contextmanager
    def without_captures(self) -> Iterator[None]:
        """Also clears HIP's last error, which a library may leave behind as it tries things out."""
        native_library().function(graphs.forbid_captures)()
        try:
            yield
        finally:
            native_library().function(graphs.allow_captures)()
            self.driver.clear_error()

    def when_idle(self, release: Callable[[], None]) -> None:
        self._releases.append(release)

    def create_stream(self, *, is_urgent: bool = False) -> int:
        if is_urgent:
            return int(self.driver.get("create_stream_with_priority", d.STREAM_NON_BLOCKING, URGENT_PRIORITY))
        return int(self.driver.get("create_stream", d.STREAM_NON_BLOCKING))

    def memory_info(self) -> tuple[int, int]:
        """The free and the total bytes."""
        self.activate()
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.driver.call("memory_info", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def error(self, status: int, doing: str) -> BaseException:
        return self.driver.error(status, f"{doing} on {self.name}")

    def write(self, address: int, host_address: int, size: int) -> None:
        self.activate()
        if status := self._upload(address, host_address, size):
            raise self.error(status, "a copy from the host")

    def copy_from(self, other: "GpuDevice", address: int, source: int, size: int) -> None:
        """Queues a copy from a GPU of the same driver. It follows the work of both, and both follow it."""
        if not size:
            return
        if other is self:
            self.activate()
            self.driver.call("copy_on_device", address, source, size, self.stream)
            return
        self.shared(("peer", other.ordinal), lambda: self._enable_access(other))
        written = Event(other).record()
        copied = Event(self)
        written.delay(self.stream)
        copy = "copy_between_devices" if self.vendor == "amd" else "copy_between_contexts"
        self.driver.call(copy, address, self._context, source, other._context, size, self.stream)
        copied.record()
        other.activate()
        copied.delay(other.stream)

    def _enable_access(self, other: "GpuDevice") -> None:
        """Without access the driver copies through the host. Another library may have enabled it already."""
        self.activate()
        if self.driver.get("can_access_peer", self.ordinal, other.ordinal, kind=ctypes.c_int):
            enable = "enable_peer_device" if self.vendor == "amd" else "enable_peer_context"
            self.driver.attempt(enable, other._context, 0)

    def dlpack_place(self) -> tuple[int, int]:
        """Nothing else can use the emulator's memory, so it is exchanged through the host."""
        if self.driver.is_emulated:
            return super().dlpack_place()
        return dlpack.DEVICE_TYPES[self.vendor], self.ordinal

    def copy_of(self, address: int, shape: Shape) -> Array:
        copy = self.empty(shape)
        self.copy_from(self, copy.address, address, shape.nbytes)
        return copy

    def hand_over(self, stream: int | None) -> None:
        if stream != dlpack.NO_SYNCHRONIZATION:
            Event(self).record().delay(stream or 0)

    def keep_until_done(self, lent: object) -> None:
        self._lent.append((Event(self).record(), lent))
        self._give_back_lent()

    def _give_back_lent(self) -> None:
        with self._lock:
            while self._lent and self._lent[0][0].is_done():
                self._lent.popleft()

    def read(self, address: int, size: int) -> np.ndarray:
        self.synchronize()
        data = np.empty(size, np.uint8)
        if size:
            self.driver.call("copy_to_host", data.ctypes.data, address, size, self.stream)
            self.synchronize()
        return data

    def synchronize(self) -> None:
        self.activate()
        releases = self._take_releases() if self._releases else ()
        if status := self.driver.functions["synchronize_stream"](self.stream):
            self._releases.extend(releases)
            raise self.error(status, "the work queued")
        for release in releases:
            release()
        if self.failure:
            raise DeviceError(self.failure)
        if self._lent:
            self._give_back_lent()

    def _take_releases(self) -> list[Callable[[], None]]:
        taken: list[Callable[[], None]] = []
        with contextlib.suppress(IndexError):
            while True:
                taken.append(self._releases.popleft())
        return taken

    def time(self, work: Callable[[], object]) -> float:
        start, end = Event(self, timed=True), Event(self, timed=True)
        start.record()
        work()
        return end.record().seconds_since(start)

    def load_kernels(self, kernels: Sequence[CompiledKernel]) -> tuple[list[int], Callable[[], None]]:
        modules: dict[bytes, int] = {}
        # HIP may keep pointing into an image, and takes equal addresses for equal images.
        images: list[ctypes.Array[ctypes.c_char]] = []

        def unload() -> None:
            for module in modules.values():
                self.driver.attempt("unload_module", module)
            images.clear()

        if self._releases:
            self.synchronize()
        self.activate()
        try:
            for kernel in kernels:
                if kernel.binary not in modules:
                    images.append(
                        ctypes.create_string_buffer(kernel.binary, len(kernel.binary) + IMAGE_PADDING)
                    )
                    modules[kernel.binary] = self._load_module(images[-1], kernel.name)
            return [self._function(modules[kernel.binary], kernel) for kernel in kernels], unload
        except BaseException:
            unload()
            raise

    def adapt_to(self, program: t.Program, functions: Sequence[int]) -> None:
        thunks = list(t.walk(program.thunks))
        if any(isinstance(thunk, t.WhileThunk) and thunk.predicate for thunk in thunks):
            self.machine.gpu.looping = self.shared("looping", lambda: looping(self.driver))
        if self.driver.is_emulated:  # its sanitizer cannot see where one value ends in the scratch memory
            uses: dict[int, list[list[int]]] = {}
            for thunk in thunks:
                if isinstance(thunk, t.KernelThunk):
                    uses.setdefault(functions[thunk.kernel], []).append([x.size for x in thunk.arguments])
            for function, sizes in uses.items():
                self.driver.library.bound_arguments(function, [max(column) for column in zip(*sizes)])

    def _load_module(self, image: ctypes.Array[ctypes.c_char], name: str) -> int:
        module = ctypes.c_void_p()
        status = self.driver.functions["load_module"](ctypes.byref(module), image)
        if status == d.ERROR_NO_BINARY_FOR_GPU:
            self.driver.clear_error()
            raise ArtifactError(f"{self.name} refuses the code of {name}; compile with --target {self.chip}")
        if status:
            raise self.error(status, f"loading {name}")
        return module.value or 0

    def _function(self, module: int, kernel: CompiledKernel) -> int:
        function = int(self.driver.get("get_function", module, kernel.name.encode()))
        if self.vendor == "nvidia" and kernel.dynamic_lds_bytes > CUDA_DEFAULT_SHARED_BYTES:
            attribute = d.CUDA_FUNCTION_MAX_DYNAMIC_SHARED_BYTES
            self.driver.call("set_function_attribute", function, attribute, kernel.dynamic_lds_bytes)
        return function


class Event:
    """A point in a stream."""

    handle = 0

    def __init__(self, device: GpuDevice, *, timed: bool = False) -> None:
        device.activate()
        self.device, self._driver = device, device.driver
        self.handle = self._driver.get("create_event", 0 if timed else d.EVENT_DISABLE_TIMING)

    def __del__(self) -> None:
        if self.handle:
            self._driver.attempt("destroy_event", self.handle)

    def record(self, stream: int | None = None) -> "Event":
        self._driver.call("record_event", self.handle, stream or self.device.stream)
        return self

    def is_done(self) -> bool:
        status = self._driver.functions["query_event"](self.handle)
        if status not in (0, d.ERROR_NOT_READY):
            raise self.device.error(status, "the work queued")
        return not status

    def synchronize(self) -> None:
        self._driver.call("synchronize_event", self.handle)

    def delay(self, stream: int) -> None:
        """Makes what is queued on `stream` from now on wait for this event."""
        self._driver.call("wait_for_event", stream, self.handle, 0)

    def seconds_since(self, start: "Event") -> float:
        self.synchronize()
        return float(self._driver.get("elapsed_time", start.handle, self.handle, kind=ctypes.c_float)) / 1000
