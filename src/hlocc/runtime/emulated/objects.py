"""What lies behind the emulated HIP's handles."""

import ctypes
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from hlocc.emulator import CodeObject, EmulatorError, Kernel

Work = Callable[[], object]


@dataclass
class Graph:
    nodes: list[Work] = field(default_factory=list)

    def spoil(self, reason: str) -> None:
        """HIP reports nothing as it builds a wrong graph, so the fault is raised when the graph is launched."""

        def fail() -> None:
            raise EmulatorError(f"HIP would replay this graph wrongly: {reason}")

        self.nodes.insert(0, fail)


@dataclass
class ExecutableGraph:
    nodes: list[Work]


def _checksum(address: int, size: int) -> int:
    return zlib.crc32((ctypes.c_char * size).from_address(address))


@dataclass
class Stream:
    """Work is done at once. A card might do it at any time before the host waits, which `finish` checks for."""

    device: int
    capture: Graph | None = None
    uploads: int = 0  # from pinned memory, so far
    _unfinished: deque[tuple[int, int, int, int]] = field(default_factory=deque)

    def note_upload(self, source: int, size: int) -> None:
        self._unfinished.append((self.uploads, source, size, _checksum(source, size)))
        self.uploads += 1

    def finish(self, uploads: int) -> None:
        """The host has waited for the first so many uploads."""
        while self._unfinished and self._unfinished[0][0] < uploads:
            _, source, size, checksum = self._unfinished.popleft()
            if _checksum(source, size) != checksum:
                raise EmulatorError("pinned memory was overwritten before the host waited for its upload")


@dataclass
class Event:
    device: int
    is_timed: bool
    recorded_at: float | None = None
    stream: Stream | None = None
    uploads: int = 0  # that precede it on its stream


@dataclass
class Module:
    device: int
    code: CodeObject
    functions: list[int] = field(default_factory=list)


@dataclass
class Function:
    device: int
    kernel: Kernel
    buffer_sizes: list[int] | None = None
