"""NCCL and RCCL, which share one API. Collectives run on a stream of their own, beside the kernels."""

import atexit
import collections
import contextlib
import ctypes
import functools
import threading
import time
from collections.abc import Iterator, Mapping
from ctypes import c_int, c_size_t
from ctypes import c_void_p as pointer

import numpy as np

from hlocc import config
from hlocc.errors import DeviceError
from hlocc.ir import DType
from hlocc.runtime.bindings import Bindings
from hlocc.runtime.collectives.members import Member, timed_out
from hlocc.runtime.collectives.transports import Groups, Span, group_of
from hlocc.runtime.gpu import Event, GpuDevice
from hlocc.runtime.libraries.search import open_library

LIBRARIES = {"amd": ("librccl.so.1", "librccl.so"), "nvidia": ("libnccl.so.2",)}
_TYPES = {"s8": 0, "u8": 1, "s32": 2, "u32": 3, "s64": 4, "u64": 5, "f16": 6, "f32": 7, "f64": 8, "bf16": 9}
_COMBINERS = {"add": 0, "multiply": 1, "maximum": 2, "minimum": 3}
_BYTE = _TYPES["u8"]
_INTERNAL_ERROR = 3
_WATCH_SECONDS = 0.2


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


PARAMETERS = {
    "ncclGetUniqueId": (pointer,),
    "ncclCommInitRank": (pointer, c_int, UniqueId, c_int),
    "ncclCommGetAsyncError": (pointer, pointer),
    "ncclCommAbort": (pointer,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclSend": (pointer, c_size_t, c_int, c_int, pointer, pointer),
    "ncclRecv": (pointer, c_size_t, c_int, c_int, pointer, pointer),
    "ncclAllGather": (pointer, pointer, c_size_t, c_int, pointer, pointer),
    "ncclReduceScatter": (pointer, pointer, c_size_t, c_int, c_int, pointer, pointer),
    "ncclAllReduce": (pointer, pointer, c_size_t, c_int, c_int, pointer, pointer),
}


class Nccl:
    """The transport of a GPU. A member that is alone in its group only copies, and needs no library."""

    def __init__(self, member: Member, device: GpuDevice) -> None:
        self._member, self._device = member, device
        self.last: Event | None = None  # the end of the latest collective
        self.session = Session(member, device) if member.size > 1 else None

    def exchange(self, sends: Mapping[int, Span], receives: Mapping[int, Span]) -> None:
        if not self.session:
            for rank, span in receives.items():
                self._copy(sends[rank], span.address)
            return
        with self._beside_kernels(self.session, tuple(range(self._member.size))) as queue:
            self.session.call("ncclGroupStart")
            try:
                for name, spans in (("ncclSend", sends), ("ncclRecv", receives)):
                    for rank, span in spans.items():
                        self.session.call(name, *span, _BYTE, rank, *queue)
            except BaseException:
                with contextlib.suppress(DeviceError):  # an open group would hold back all later calls
                    self.session.call("ncclGroupEnd")
                raise
            self.session.call("ncclGroupEnd")

    def all_gather(self, groups: Groups, part: Span, whole: int) -> None:
        group = tuple(group_of(groups, self._member.rank))
        if not self.session or len(group) == 1:
            self._copy(part, whole)
            return
        with self._beside_kernels(self.session, group) as queue:
            self.session.call("ncclAllGather", part.address, whole, part.size, _BYTE, *queue)

    def all_reduce(self, groups: Groups, values: Span, dtype: DType, combiner: str) -> None:
        group = tuple(group_of(groups, self._member.rank))
        if not self.session or len(group) == 1:
            self.last = None
            return
        what = values.size // dtype.itemsize, _TYPES[dtype.name], _COMBINERS[combiner]
        with self._beside_kernels(self.session, group) as queue:
            self.session.call("ncclAllReduce", values.address, values.address, *what, *queue)

    def reduce_scatter(self, groups: Groups, whole: int, part: Span, dtype: DType, combiner: str) -> None:
        group = tuple(group_of(groups, self._member.rank))
        if not self.session or len(group) == 1:
            self._copy(Span(whole, part.size), part.address)
            return
        what = part.size // dtype.itemsize, _TYPES[dtype.name], _COMBINERS[combiner]
        with self._beside_kernels(self.session, group) as queue:
            self.session.call("ncclReduceScatter", whole, part.address, *what, *queue)

    def _copy(self, source: Span, destination: int) -> None:
        self.last = None
        if source.address != destination:
            self._device.copy_from(self._device, destination, *source)

    @contextlib.contextmanager
    def _beside_kernels(self, session: "Session", group: tuple[int, ...]) -> Iterator[tuple[int, int]]:
        """Gives the communicator and the stream, which first waits for the kernels queued so far."""
        if self._device.failure:
            raise DeviceError(self._device.failure)
        communicator = session.communicator(group)
        start = Event(self._device).record()
        start.delay(session.stream)
        yield communicator, session.stream
        self.last = Event(self._device).record(session.stream)
        session.running.append((start, self.last))


class Session:
    """One member's use of the library: its communicators, and a thread that aborts them if a peer fails."""

    def __init__(self, member: Member, device: GpuDevice) -> None:
        self._member, self._device = member, device
        device.activate()
        self.library = _open(member, device)
        self._bindings = Bindings(self.library, _INTERNAL_ERROR)
        self._functions = {name: self._bindings.bind(name, c_int, each) for name, each in PARAMETERS.items()}
        self._describe = self._bindings.bind("ncclGetErrorString", pointer, (c_int,))
        # HIP shares a few hardware queues among the streams of each priority.
        self.stream = device.create_stream(is_urgent=True)
        self.running: collections.deque[tuple[Event, Event]] = collections.deque()  # starts and ends
        self._communicators: dict[tuple[int, ...], int] = {}
        self._is_closing = threading.Event()

    def call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            self._device.driver.clear_error()
            raise self._bindings.take_exception() or self._error(name, status)

    def _error(self, doing: str, status: int) -> DeviceError:
        reason = ctypes.string_at(self._describe(status)).decode(errors="replace")
        return DeviceError(f"{doing} failed on {self._device}: {reason}; NCCL_DEBUG=WARN tells more")

    def communicator(self, group: tuple[int, ...]) -> int:
        if group not in self._communicators:
            member, identity, handle = self._member, UniqueId(), pointer()
            data = np.frombuffer(identity, np.uint8)
            if member.rank == group[0]:
                self.call("ncclGetUniqueId", ctypes.byref(identity))
                # The roll call makes a missing rank time out here, since NCCL would wait for ever.
                member.exchange({}, {rank: np.empty(1, np.uint8) for rank in group[1:]})
                member.exchange(dict.fromkeys(group[1:], data), {})
            else:
                member.exchange({group[0]: np.zeros(1, np.uint8)}, {group[0]: data})
            with self._device.without_captures():
                self.call(
                    "ncclCommInitRank", ctypes.byref(handle), len(group), identity, group.index(member.rank)
                )
            self._communicators[group] = handle.value or 0
            if not self._watcher.ident:
                self._watcher.start()
                atexit.register(self.close)
        return self._communicators[group]

    @functools.cached_property
    def _watcher(self) -> threading.Thread:
        return threading.Thread(target=self._watch, name="hlocc-collectives", daemon=True)

    def close(self) -> None:
        """Lets the queued collectives end, then frees the communicators, before the driver shuts down."""
        self._is_closing.set()
        self._watcher.join()

    def _watch(self) -> None:
        """Aborting frees whoever waits for the device. Unlike ncclCommDestroy, it needs nothing of the peers."""
        with contextlib.suppress(DeviceError):  # a fault reaches the user through the next wait
            self._device.activate()
            if failure := self._wait_for_failure():
                self._device.failure = str(failure)
            while self._communicators:
                self.call("ncclCommAbort", self._communicators.popitem()[1])

    def _wait_for_failure(self) -> DeviceError | None:
        """None once the session is closing and has nothing left to run."""
        since, status = time.monotonic(), c_int()
        while time.monotonic() - since < config.COLLECTIVE_TIMEOUT.get() + _WATCH_SECONDS:
            if self._is_closing.wait(_WATCH_SECONDS) and self.running and not self.running[-1][1].is_done():
                time.sleep(_WATCH_SECONDS)
            while self.running and self.running[0][1].is_done():
                self.running.popleft()
                since = time.monotonic()
            if self._is_closing.is_set() and not self.running:
                return None
            if not self.running or not self.running[0][0].is_done():
                since = time.monotonic()
            for communicator in list(self._communicators.values()):
                self.call("ncclCommGetAsyncError", communicator, ctypes.byref(status))
                if status.value:
                    return self._error("a collective", status.value)
        return timed_out(self._member.rank)


def _open(member: Member, device: GpuDevice) -> object:
    if device.driver.is_emulated:
        from hlocc.runtime.emulated.rccl import EmulatedRccl  # slow to import, and seldom wanted

        return EmulatedRccl(device.driver.library, member)
    return open_library(device.vendor, *LIBRARIES[device.vendor])
