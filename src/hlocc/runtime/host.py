"""This machine's CPU, as a device. A call returns when its results are ready."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from hlocc.native.loader import LoadedCode
from hlocc.program.kernel import CompiledKernel
from hlocc.runtime.device import Device, host_view
from hlocc.runtime.executor.records import Allocator, Pool

CACHE_LIMIT = 256 << 20


class HostDevice(Device):
    vendor = chip = "cpu"

    def __init__(self, ordinal: int, threads: int) -> None:
        self.pool = Pool.new(threads=threads)
        super().__init__(Allocator.new(cache_limit=CACHE_LIMIT), pool=self.pool)
        self.name, self.ordinal = f"cpu:{ordinal}", ordinal
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self.pool.shares = self.pool.is_busy = self.pool.sleepers = self.allocator.lock = 0
        self._lock, self._collecting = threading.RLock(), threading.Lock()

    def write(self, address: int, host_address: int, size: int) -> None:
        ctypes.memmove(address, host_address, size)

    def read(self, address: int, size: int) -> np.ndarray:
        return host_view(address, size, None)

    def load_kernels(self, kernels: Sequence[CompiledKernel]) -> tuple[list[int], Callable[[], None]]:
        held = [LoadedCode(list(dict.fromkeys(kernel.binary for kernel in kernels)))] if kernels else []
        return [held[0].address(kernel.name) for kernel in kernels], held.clear

    def synchronize(self) -> None:
        pass

    def time(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start
