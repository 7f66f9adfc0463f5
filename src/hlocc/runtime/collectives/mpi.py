"""Devices that each have a process of their own, started by mpirun."""

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hlocc import config
from hlocc.errors import DeviceError
from hlocc.runtime.collectives.members import POLL_SECONDS, Member, Parcels, timed_out

_PIECE_BYTES = 1 << 30  # MPI counts in 32 bits
_WATCHDOG = """
import os, select, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(os.getppid(), 15)
"""


@contextlib.contextmanager
def _watched_start() -> Iterator[None]:
    """Ends the process if the block takes too long.

    MPI_Init holds the GIL and cannot fail, so another process keeps the time.
    """
    limit = config.COLLECTIVE_TIMEOUT.get()
    message = (
        f"error: waited {limit:g} s for MPI to start, so another rank hangs or does not use it "
        "(HLOCC_COLLECTIVE_TIMEOUT sets the limit)"
    )
    command = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(min(max(limit, 0), 1e9)), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _abandon() -> None:
    """Exits without MPI, whose Finalize and Abort can both hang. The launcher then ends the job."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)


class MpiMember(Member):
    def __init__(self) -> None:
        try:
            with _watched_start():
                from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise DeviceError(
                f"running under mpirun needs mpi4py: pip install 'hlocc[mpi]' ({error})"
            ) from None
        self._mpi: Any = MPI
        self.rank, self.size = MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()
        # Our own communicator keeps our messages apart from the user's.
        self._world, request = MPI.COMM_WORLD.Idup()
        self._wait([request])

    def exchange(self, sends: Parcels, receives: Parcels) -> None:
        self._wait(
            [
                start(values.view(np.uint8)[offset : offset + _PIECE_BYTES], peer, 0)
                for start, parcels in ((self._world.Irecv, receives), (self._world.Isend, sends))
                for peer, values in parcels.items()
                for offset in range(0, values.nbytes, _PIECE_BYTES)
            ]
        )

    def all_reduce(self, group: Sequence[int], values: np.ndarray, combiner: str) -> None:
        is_plain = combiner == "add" and values.dtype.itemsize >= 4 and values.nbytes <= _PIECE_BYTES
        if is_plain and len(group) == self.size:
            self._wait([self._world.Iallreduce(self._mpi.IN_PLACE, values, self._mpi.SUM)])
        else:
            super().all_reduce(group, values, combiner)

    def _wait(self, requests: list[Any]) -> None:
        start, limit = time.monotonic(), config.COLLECTIVE_TIMEOUT.get()
        while not self._mpi.Request.Testall(requests):
            waited = time.monotonic() - start
            if waited > limit:
                atexit.register(_abandon)
                raise timed_out(self.rank)
            if waited > POLL_SECONDS:
                time.sleep(0)


@functools.cache
def world() -> Member | None:
    """This process, if mpirun started several."""
    is_one_of_many = any(size.get() not in ("", "1") for size in config.MPI_WORLD_SIZES)
    return MpiMember() if is_one_of_many else None


def warn_of_other_launchers() -> None:
    """Warns if a launcher that hlocc cannot join has started several processes."""
    for launcher, size in config.OTHER_WORLD_SIZES.items():
        if size.get() not in ("", "1"):
            warnings.warn(
                f"{size.name} says that {launcher} started several processes, but hlocc joins only those of "
                "mpirun, so each collective covers this process alone",
                stacklevel=1,
            )
