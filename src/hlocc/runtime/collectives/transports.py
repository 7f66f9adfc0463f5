"""The four primitives that every collective is built on, and their form for host memory."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hlocc.ir import DType
from hlocc.runtime.collectives.members import Member
from hlocc.runtime.device import Device

Groups = tuple[tuple[int, ...], ...]


class Span(NamedTuple):
    address: int
    size: int


class Transport(Protocol):
    """Moves data between members, who all make the same calls in order. `groups` holds a rank at most once."""

    def exchange(self, sends: Mapping[int, Span], receives: Mapping[int, Span]) -> None: ...

    def all_gather(self, groups: Groups, part: Span, whole: int) -> None: ...

    def all_reduce(self, groups: Groups, values: Span, dtype: DType, combiner: str) -> None: ...

    def reduce_scatter(self, groups: Groups, whole: int, part: Span, dtype: DType, combiner: str) -> None: ...


def group_of(groups: Groups, rank: int) -> Sequence[int]:
    return next((group for group in groups if rank in group), ())


def blocks(group: Sequence[int], address: int, size: int) -> dict[int, Span]:
    """Consecutive blocks of `size` bytes, one for each member."""
    return {rank: Span(address + position * size, size) for position, rank in enumerate(group)}


class ThroughHost:
    """Serves the CPU in place, and the emulator by copying."""

    def __init__(self, member: Member, device: Device) -> None:
        self._member, self._device = member, device

    @contextlib.contextmanager
    def _updating(self, span: Span) -> Iterator[np.ndarray]:
        data = self._device.read(*span)
        yield data
        if self._device.vendor != "cpu":
            self._device.write(span.address, data.ctypes.data, span.size)

    def exchange(self, sends: Mapping[int, Span], receives: Mapping[int, Span]) -> None:
        with contextlib.ExitStack() as stack:
            incoming = {rank: stack.enter_context(self._updating(span)) for rank, span in receives.items()}
            self._member.exchange({rank: self._device.read(*span) for rank, span in sends.items()}, incoming)

    def all_gather(self, groups: Groups, part: Span, whole: int) -> None:
        group = group_of(groups, self._member.rank)
        self.exchange(dict.fromkeys(group, part), blocks(group, whole, part.size))

    def all_reduce(self, groups: Groups, values: Span, dtype: DType, combiner: str) -> None:
        with self._updating(values) as data:
            self._member.all_reduce(group_of(groups, self._member.rank), data.view(dtype.numpy), combiner)

    def reduce_scatter(self, groups: Groups, whole: int, part: Span, dtype: DType, combiner: str) -> None:
        group = group_of(groups, self._member.rank)
        values = self._device.read(whole, part.size * len(group)).view(dtype.numpy)
        with self._updating(part) as data:
            data.view(dtype.numpy)[:] = self._member.reduce_scatter(group, values, combiner)
