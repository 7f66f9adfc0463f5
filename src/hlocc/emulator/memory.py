"""Global memory and scratch. Every access is checked against its allocation."""

import bisect
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hlocc.emulator.faults import EmulatorError, Fault

Array = NDArray[Any]

POISON = 0xFF  # a NaN in every float type, so that a value which nothing wrote shows in the result
_LARGEST_POISONED = 1 << 26  # larger allocations stay untouched, so the host need not back them
_SPACING = 1 << 26
_SLACK = 64


class Space(Protocol):
    """An address space. Each access has one address, and one row of bytes, for each of `threads`."""

    def read(self, threads: Array, addresses: Array, size: int) -> Array: ...
    def write(self, threads: Array, addresses: Array, data: Array) -> None: ...


def _items(storage: Array, size: int) -> Array:
    """An item of `size` bytes at every byte offset, so that one index moves a whole unaligned access."""
    dtype = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    return np.ndarray((len(storage) - size + 1,), dtype, storage.data, 0, (1,))


def gather(storage: Array, offsets: Array, size: int) -> Array:
    return _items(storage, size)[offsets].view(np.uint8).reshape(-1, size)


def scatter(storage: Array, offsets: Array, data: Array) -> None:
    items = _items(storage, data.shape[1])
    items[offsets] = np.ascontiguousarray(data).view(items.dtype)[:, 0]


class DeviceMemory:
    """Allocations lie far apart and addresses are never reused, so that a stray access hits nothing."""

    def __init__(self) -> None:
        self._bases: list[int] = []
        self._storage: dict[int, Array] = {}
        self._next = 0x1000 << 32
        self._lock = threading.RLock()

    def allocate(self, size: int, above: int = 0) -> int:
        """`above` is the end of another device's latest allocation, so that the two share no address."""
        storage = np.zeros(size + _SLACK, np.uint8)
        if size <= _LARGEST_POISONED:
            storage[:] = POISON
        with self._lock:
            base = max(self._next, (above // _SPACING + 2) * _SPACING)
            self._next = base + (size // _SPACING + 2) * _SPACING
            self._storage[base] = storage
            self._bases.append(base)
        return base

    def free(self, address: int) -> None:
        with self._lock:
            if self._storage.pop(address, None) is None:
                raise EmulatorError(f"{address:#x} is not the start of an allocation")
            del self._bases[bisect.bisect_left(self._bases, address)]

    def view(self, address: int, size: int) -> Array:
        """The bytes themselves, for the host to copy to or from."""
        base, storage = self._below(address)
        if address + size > base + len(storage) - _SLACK:
            raise EmulatorError(f"a copy of {size} bytes is out of bounds: {self._describe(address)}")
        return storage[address - base : address - base + size]

    def restricted(self, ranges: Iterable[tuple[int, int]]) -> "DeviceMemory":
        """The same bytes, of which only these, each an address and a size, can be reached."""
        part, spans = DeviceMemory(), list[list[int]]()
        for address, size in sorted(ranges):
            if spans and address < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], address + size)
            elif size:
                spans.append([address, address + size])
        for start, end in spans:
            base, storage = self._below(start)
            if end > base + len(storage) - _SLACK:
                raise EmulatorError(
                    f"a buffer of {end - start} bytes is out of bounds: {self._describe(start)}"
                )
            part._bases.append(start)
            part._storage[start] = storage[start - base : end - base + _SLACK]
        part._next = self._next
        return part

    def read(self, threads: Array, addresses: Array, size: int, granule: int = 1) -> Array:
        """`granule` rounds buffers up, since compilers widen aligned scalar loads. A word may always be read
        whole, since an atomic on a narrower value works on the word around it."""
        granule = max(granule, 4 if size == 4 else 1)
        data = np.empty((len(addresses), size), np.uint8)
        for storage, chosen, offsets in self._split(threads, addresses, size, "read", granule):
            if isinstance(chosen, slice):
                return gather(storage, offsets, size)
            data[chosen] = gather(storage, offsets, size)
        return data

    def write(self, threads: Array, addresses: Array, data: Array, granule: int = 1) -> None:
        for storage, chosen, offsets in self._split(threads, addresses, data.shape[1], "write", granule):
            scatter(storage, offsets, data[chosen])

    def _below(self, address: int) -> tuple[int, Array]:
        with self._lock:
            position = bisect.bisect_right(self._bases, address)
            if not position:
                return 0, np.empty(0, np.uint8)
            return self._bases[position - 1], self._storage[self._bases[position - 1]]

    def _split(
        self, threads: Array, addresses: Array, size: int, verb: str, granule: int
    ) -> Iterator[tuple[Array, Array | slice, Array]]:
        """For each allocation that the access touches: its bytes, which lanes, and their offsets."""
        left: Array | slice = slice(None)
        while len(pending := addresses[left]):
            lowest = int(pending.min())
            base, storage = self._below(lowest)
            last = base + -(-(len(storage) - _SLACK) // granule) * granule - size
            if lowest > last:
                thread = int(threads[left][pending.argmin()])
                raise Fault(
                    f"global {verb} of {size} bytes is out of bounds: {self._describe(lowest)}", thread
                )
            if pending.max() <= last:
                yield storage, left, pending - base
                return
            positions, inside = np.arange(len(addresses))[left], pending <= last
            yield storage, positions[inside], pending[inside] - base
            left = positions[~inside]

    def _describe(self, address: int) -> str:
        with self._lock:
            sizes = {base: len(storage) - _SLACK for base, storage in self._storage.items()}
        distances = {base: max(base - address, address - base - size) for base, size in sizes.items()}
        base = min(distances, key=distances.__getitem__, default=0)
        if not base or distances[base] > _SPACING // 2:
            return f"{address % 2**64:#x} is near no live buffer"
        return f"offset {address - base} of the {sizes[base]}-byte buffer at {base:#x}"


class Scratch:
    """The private memory of each thread."""

    def __init__(self, threads: int, size: int) -> None:
        self._size = size
        self._storage = np.full(threads * size + _SLACK, POISON, np.uint8)

    def read(self, threads: Array, addresses: Array, size: int) -> Array:
        return gather(self._storage, self._offsets(threads, addresses, size), size)

    def write(self, threads: Array, addresses: Array, data: Array) -> None:
        scatter(self._storage, self._offsets(threads, addresses, data.shape[1]), data)

    def _offsets(self, threads: Array, addresses: Array, size: int) -> Array:
        outside = (addresses < 0) | (addresses > self._size - size)
        if outside.any():
            at = outside.argmax()
            message = (
                f"scratch access of {size} bytes is out of bounds: offset {addresses[at]} of {self._size}"
            )
            raise Fault(message, int(threads[at]))
        return threads * self._size + addresses
