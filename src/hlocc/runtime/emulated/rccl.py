"""The functions of RCCL, and so of NCCL, between emulated GPUs of one process.

Each rank has its own instance, and its member carries the bytes. A call returns when the collective is done.
What would hang or corrupt memory on real GPUs, such as ranks that disagree, is an error here.
"""

import ctypes
import itertools
import threading
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import ml_dtypes
import numpy as np

from hlocc import config
from hlocc.emulator import EmulatorError
from hlocc.runtime.collectives.members import Member, timed_out
from hlocc.runtime.emulated.hip import EmulatedHip

# In the order of ncclDataType_t and ncclRedOp_t.
_TYPES = [np.dtype(name) for name in ("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8")]
_TYPES.append(np.dtype(ml_dtypes.bfloat16))
_COMBINERS = ("add", "multiply", "maximum", "minimum")
_REASON = ctypes.create_string_buffer(b"an error of the emulated RCCL")


@dataclass
class _Clique:
    """The ranks that were given one unique id."""

    number: int
    members: dict[int, int] = field(default_factory=dict)  # the member's rank, for each rank of the clique
    devices: set[int] = field(default_factory=set)
    changed: threading.Condition = field(default_factory=threading.Condition)


class _Communicator(NamedTuple):
    clique: _Clique
    device: int

    @property
    def members(self) -> list[int]:
        return [member for _, member in sorted(self.clique.members.items())]


_cliques: dict[int, _Clique] = {}
_numbers = itertools.count(1)


class EmulatedRccl:
    def __init__(self, hip: EmulatedHip, member: Member) -> None:
        self._hip, self._member = hip, member
        self._communicators: dict[int, _Communicator] = {}
        self._group_depth = 0
        self._sends: dict[int, np.ndarray] = {}
        self._receives: dict[int, np.ndarray] = {}
        self.async_error = 0  # what a rank would learn of a peer's failure

    def _communicator(self, handle: int, stream: int) -> _Communicator:
        if handle not in self._communicators:
            raise EmulatorError(f"RCCL was given {handle:#x}, which is no live communicator")
        self._hip.require_stream_of(self._communicators[handle].device, stream)
        return self._communicators[handle]

    def _array(self, communicator: _Communicator, address: int, count: int, dtype: int) -> np.ndarray:
        size = count * _TYPES[dtype].itemsize
        return self._hip.view(communicator.device, address, size).view(_TYPES[dtype])

    def _require_agreement(self, sends: dict[int, object], receives: dict[int, object]) -> None:
        """Each side describes its call, and the two must be equal."""

        def digest(description: object) -> np.ndarray:
            return np.array([zlib.crc32(repr(description).encode())], np.uint32)

        theirs = {peer: np.empty(1, np.uint32) for peer in receives}
        self._member.exchange({peer: digest(call) for peer, call in sends.items()}, theirs)
        for peer, call in receives.items():
            if theirs[peer] != digest(call):
                raise EmulatorError(
                    f"rank {self._member.rank} calls RCCL with {call}, and rank {peer} does not"
                )

    def _begin_collective(self, communicator: _Communicator, *call: object) -> list[int]:
        if self._group_depth:
            raise EmulatorError("a collective is held back, since an earlier ncclGroupStart was never ended")
        calls: dict[int, object] = dict.fromkeys(communicator.members, (*call, communicator.clique.number))
        self._require_agreement(calls, calls)
        return communicator.members

    def ncclGetErrorString(self, status: int) -> int:
        return ctypes.addressof(_REASON)

    def ncclGetUniqueId(self, result: int) -> None:
        number = next(_numbers)
        _cliques[number] = _Clique(number)
        ctypes.c_int64.from_address(result).value = number

    def ncclCommInitRank(self, result: int, size: int, identity: ctypes.Structure, rank: int) -> None:
        self._hip.synchronous_call()
        clique, device = _cliques.get(ctypes.c_int64.from_buffer(identity).value), self._hip.current_device
        if clique is None:
            raise EmulatorError("ncclCommInitRank was given an id that did not come from ncclGetUniqueId")
        with clique.changed:
            if rank in clique.members or rank not in range(size) or device in clique.devices:
                raise EmulatorError(f"each of RCCL's {size} ranks needs a number and a GPU of its own")
            clique.members[rank] = self._member.rank
            clique.devices.add(device)
            clique.changed.notify_all()
            if not clique.changed.wait_for(
                lambda: len(clique.members) == size, config.COLLECTIVE_TIMEOUT.get()
            ):
                raise timed_out(self._member.rank)
        handle = ctypes.c_void_p.from_address(result).value = next(_numbers)
        self._communicators[handle] = _Communicator(clique, device)

    def ncclCommGetAsyncError(self, handle: int, result: int) -> None:
        ctypes.c_int.from_address(result).value = self.async_error

    def ncclCommAbort(self, handle: int) -> None:
        if self._communicators.pop(handle, None) is None:
            raise EmulatorError(f"RCCL was given {handle:#x}, which is no live communicator")

    def ncclGroupStart(self) -> None:
        self._group_depth += 1

    def ncclGroupEnd(self) -> None:
        if not self._group_depth:
            raise EmulatorError("ncclGroupEnd has no ncclGroupStart")
        self._group_depth -= 1
        if not self._group_depth:
            sends, receives, self._sends, self._receives = self._sends, self._receives, {}, {}
            if (self._member.rank in sends) != (self._member.rank in receives):
                raise EmulatorError("a rank that sends to itself must receive in the same group")
            self._require_agreement(
                {peer: ("ncclSend", values.nbytes) for peer, values in sends.items()},
                {peer: ("ncclSend", values.nbytes) for peer, values in receives.items()},
            )
            self._member.exchange(sends, receives)

    def ncclSend(self, address: int, count: int, dtype: int, peer: int, handle: int, stream: int) -> None:
        communicator = self._communicator(handle, stream)
        self._post(self._sends, communicator.members[peer], self._array(communicator, address, count, dtype))

    def ncclRecv(self, address: int, count: int, dtype: int, peer: int, handle: int, stream: int) -> None:
        communicator = self._communicator(handle, stream)
        self._post(
            self._receives, communicator.members[peer], self._array(communicator, address, count, dtype)
        )

    def _post(self, parcels: dict[int, np.ndarray], peer: int, values: np.ndarray) -> None:
        if not self._group_depth or peer in parcels:
            raise EmulatorError(
                "the emulated RCCL takes one send and one receive for each peer, inside a group"
            )
        parcels[peer] = values

    def ncclAllGather(self, part: int, whole: int, count: int, dtype: int, handle: int, stream: int) -> None:
        communicator = self._communicator(handle, stream)
        members = self._begin_collective(communicator, "ncclAllGather", count, dtype)
        rows = np.split(self._array(communicator, whole, count * len(members), dtype), len(members))
        own = self._array(communicator, part, count, dtype)
        self._member.exchange(dict.fromkeys(members, own), dict(zip(members, rows)))

    def ncclAllReduce(
        self, operand: int, result: int, count: int, dtype: int, combiner: int, handle: int, stream: int
    ) -> None:
        communicator = self._communicator(handle, stream)
        members = self._begin_collective(communicator, "ncclAllReduce", count, dtype, combiner)
        values = self._array(communicator, result, count, dtype)
        values[:] = self._array(communicator, operand, count, dtype)
        self._member.all_reduce(members, values, _COMBINERS[combiner])

    def ncclReduceScatter(
        self, whole: int, part: int, count: int, dtype: int, combiner: int, handle: int, stream: int
    ) -> None:
        communicator = self._communicator(handle, stream)
        members = self._begin_collective(communicator, "ncclReduceScatter", count, dtype, combiner)
        values = self._array(communicator, whole, count * len(members), dtype).copy()
        self._member.all_reduce(members, values, _COMBINERS[combiner])
        own = np.split(values, len(members))[members.index(self._member.rank)]
        self._array(communicator, part, count, dtype)[:] = own
