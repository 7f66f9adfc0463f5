"""NCCL and RCCL, which share one API. Collectives run on a stream of their own, beside the kernels."""

import collections
import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator, Mapping
from ctypes import c_int, c_size_t
from ctypes import c_void_p as pointer

import numpy as np

from hlocc import config
from hlocc.errors import DeviceError
from hlocc.ir import DType
from hlocc.runtime.collectives.members import Member, timed_out
from hlocc.runtime.collectives.transports import Groups, Span, group_of
from hlocc.runtime.gpu import Event, GpuDevice
from hlocc.runtime.libraries import open_library

_LIBRARIES = {"amd": ("librccl.so.1", "librccl.so"), "nvidia": ("libnccl.so.2",)}
_TYPES = {"s8": 0, "u8": 1, "s32": 2, "u32": 3, "s64": 4, "u64": 5, "f16": 6, "f32": 7, "f64": 8, "bf16": 9}
_COMBINERS = {"add": 0, "multiply": 1, "maximum": 2, "minimum": 3}
_BYTE = _TYPES["u8"]
_WATCH_SECONDS = 0.2


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_PARAMETERS = {
    "ncclGetUniqueId": (pointer,),
    "ncclCommInitRank": (pointer, c_int, UniqueId, c_int),
    "ncclCommAbort": (pointer,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclSend": (pointer, c_size_t, c_int, c_int, pointer, pointer),
    "ncclRecv": (pointer, c_size_t, c_int, c_int, pointer, pointer),
    "ncclAllGather": (pointer, pointer, c_size_t, c_int, pointer, pointer),
    "ncclAllReduce": (pointer, pointer, c_size_t, c_int, c_int, pointer, pointer),
}


class Nccl:
    def __init__(self, member: Member, device: GpuDevice) -> None:
        self._member, self._device = member, device
        self._library = open_library(device.vendor, *_LIBRARIES[device.vendor])
        for name, parameters in _PARAMETERS.items():
            getattr(self._library, name).argtypes = parameters
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._stream = device.create_stream()
        self._communicators: dict[tuple[int, ...], int] = {}
        self._running: collections.deque[tuple[Event, Event]] = collections.deque()
        self._everyone = (tuple(range(member.size)),)
        self.last: Event | None = None  # the end of the latest collective
        threading.Thread(target=self._watch, name="hlocc-collectives", daemon=True).start()

    def exchange(self, sends: Mapping[int, Span], receives: Mapping[int, Span]) -> None:
        with self._beside_kernels(self._everyone) as queue:
            self._call("ncclGroupStart")
            for name, spans in (("ncclSend", sends), ("ncclRecv", receives)):
                for rank, span in spans.items():
                    self._call(name, *span, _BYTE, rank, *queue)
            self._call("ncclGroupEnd")

    def all_gather(self, groups: Groups, part: Span, whole: int) -> None:
        with self._beside_kernels(groups) as queue:
            self._call("ncclAllGather", part.address, whole, part.size, _BYTE, *queue)

    def all_reduce(self, groups: Groups, values: Span, dtype: DType, combiner: str) -> None:
        what = values.size // dtype.itemsize, _TYPES[dtype.name], _COMBINERS[combiner]
        with self._beside_kernels(groups) as queue:
            self._call("ncclAllReduce", values.address, values.address, *what, *queue)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            reason = self._library.ncclGetErrorString(status).decode(errors="replace")
            raise DeviceError(f"{name} failed on {self._device}: {reason}; NCCL_DEBUG=WARN tells more")

    @contextlib.contextmanager
    def _beside_kernels(self, groups: Groups) -> Iterator[tuple[int, int]]:
        """Gives the communicator and the stream, which first waits for the kernels queued so far."""
        if self._device.failure:
            raise DeviceError(self._device.failure)
        communicator = self._communicator(tuple(group_of(groups, self._member.rank)))
        start = Event(self._device).record()
        start.delay(self._stream)
        yield communicator, self._stream
        self.last = Event(self._device).record(self._stream)
        self._running.append((start, self.last))

    def _communicator(self, group: tuple[int, ...]) -> int:
        if group not in self._communicators:
            member, identity, handle = self._member, UniqueId(), pointer()
            data = np.frombuffer(identity, np.uint8)
            if member.rank == group[0]:
                self._call("ncclGetUniqueId", ctypes.byref(identity))
                # The roll call makes a missing rank time out here, since NCCL would wait for ever.
                member.exchange({}, {rank: np.empty(1, np.uint8) for rank in group[1:]})
                member.exchange(dict.fromkeys(group[1:], data), {})
            else:
                member.exchange({group[0]: np.zeros(1, np.uint8)}, {group[0]: data})
            self._call(
                "ncclCommInitRank", ctypes.byref(handle), len(group), identity, group.index(member.rank)
            )
            self._communicators[group] = handle.value or 0
        return self._communicators[group]

    def _watch(self) -> None:
        """Aborts a collective that runs too long, which frees whoever waits for the device."""
        self._device.activate()
        since = time.monotonic()
        with contextlib.suppress(DeviceError):  # a fault reaches the user through the next wait
            while time.monotonic() - since < config.COLLECTIVE_TIMEOUT.get() + _WATCH_SECONDS:
                time.sleep(_WATCH_SECONDS)
                while self._running and self._running[0][1].is_done():
                    self._running.popleft()
                    since = time.monotonic()
                if not self._running or not self._running[0][0].is_done():
                    since = time.monotonic()
            self._device.failure = str(timed_out(self._member.rank))
            for communicator in self._communicators.values():
                self._library.ncclCommAbort(communicator)
