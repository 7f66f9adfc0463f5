"""Worker processes, so that compiles use every core and a crash of LLVM spares the user's process.

The pool has no threads. A caller borrows workers, talks to them itself, and gives them back.
"""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

from hlocc import config
from hlocc.errors import ToolchainError
from hlocc.targets import Target, usable_cpu_count
from hlocc.toolchain.jobs import new_job_folder
from hlocc.toolchain.messages import new_channel, receive, send
from hlocc.toolchain.tools import Tools

_JOBS_PER_WORKER = 500  # LLVM keeps some memory from every compile
_MAX_DEFAULT_WORKERS = 32
_WORKERS_PER_SPARE, _MAX_SPARES = 4, 4  # of each kind
# The compilers allocate many small blocks, and memory that goes back to the system costs page faults again.
_MALLOC_TUNABLES = {
    "tcache_count": 2000,
    "top_pad": 16 << 20,
    "mmap_threshold": 32 << 20,
    "trim_threshold": 64 << 20,
    "hugetlb": 1,  # transparent huge pages, which spare ptxas three quarters of its faults
}

# The nursery imports the user's copy of hlocc, and everything else from the user's path.
_BOOTSTRAP = """
import sys
descriptor, home, *paths = sys.argv[1:]
sys.path.insert(0, home)
import hlocc
sys.path[:] = paths
from hlocc.toolchain.nursery import serve
serve(int(descriptor))
"""


class Kind(NamedTuple):
    """What a worker has loaded. Workers of one kind can stand in for one another."""

    triton: bool
    llvm_options: tuple[str, ...]  # LLVM holds them for the life of a process


class WorkerDied(ToolchainError):
    def __init__(self, message: str, was_killed: bool) -> None:
        super().__init__(message)
        self.was_killed = was_killed  # from outside, so that another try may succeed


def _new_log() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("hlocc-log"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _drain(log: IO[bytes]) -> str:
    if not log.tell():
        return ""
    log.seek(0)
    text = log.read().decode(errors="replace").strip()
    log.seek(0)
    log.truncate()
    return text


def _nursery_environment() -> dict[str, str]:
    # Triton reads dozens of variables that change its output, and that the cache key does not cover.
    prefixes = ("TRITON_", "MLIR_", "LLVM_", "AMDGCN_", "NVPTX_", "PTXAS_", "DISABLE_", "USE_IR_LOC")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    tunables = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC_TUNABLES.items())
    environment.setdefault("GLIBC_TUNABLES", tunables)
    return environment | {
        "OPENBLAS_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "TRITON_DISABLE_LINE_INFO": "1",
    }


class Nursery:
    """This end of a nursery process. Starting one does not wait for it."""

    def __init__(self, kind: Kind, target: Target, tools: Tools) -> None:
        self.channel, theirs = new_channel()
        self.log = _new_log()
        self._mutex = threading.Lock()
        home = str(Path(__file__).absolute().parents[2])
        paths = [path for path in sys.path if isinstance(path, str) and path]
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [sys.executable, "-Wignore", "-P", "-c", _BOOTSTRAP, str(theirs.fileno()), home, *paths],
                    stdin=subprocess.DEVNULL,
                    stdout=self.log,
                    stderr=self.log,
                    pass_fds=[theirs.fileno()],
                    env=_nursery_environment(),
                    start_new_session=True,  # Ctrl-C is for the user's process to handle
                )
            except OSError as error:
                raise ToolchainError(f"cannot start a compiler process: {error}") from None
        self._has_forked = False
        spares = min(worker_limit() // _WORKERS_PER_SPARE, _MAX_SPARES)
        send(self.channel, (spares, kind.triton, target, tools))

    def fork(self, folder: str, descriptors: list[int]) -> None:
        with self._mutex, contextlib.suppress(OSError):  # the worker's socket will tell
            self._has_forked = True
            send(self.channel, ("fork", folder))
            socket.send_fds(self.channel, [b"."], descriptors)

    def kill(self, folder: str) -> int | None:
        """Kills a worker. Returns its exit status, or None if the nursery itself is gone."""
        with self._mutex, contextlib.suppress(OSError, EOFError):
            send(self.channel, ("kill", folder))
            return receive(self.channel)
        return None

    def close(self) -> None:
        self.channel.close()
        if not self._has_forked:
            self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.log.close()


class Worker:
    def __init__(self, kind: Kind, nursery: Nursery) -> None:
        self.kind = kind
        self.jobs_done = 0
        self._nursery = nursery
        self._folder = new_job_folder()
        self.channel, theirs = new_channel()
        self.log = _new_log()
        with theirs:
            nursery.fork(self._folder, [theirs.fileno(), self.log.fileno()])

    def submit(self, function: Callable[..., Any], *arguments: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `result` will tell
            send(self.channel, (function, arguments))

    def result(self) -> tuple[Any, str]:
        """The job's result or error, and what it printed."""
        try:
            answer = receive(self.channel)
        except EOFError:
            raise self._death() from None
        self.jobs_done += 1
        return answer, _drain(self.log)

    def _death(self) -> WorkerDied:
        output = _drain(self.log)
        status = self.stop()
        if status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._nursery.process.wait(5)
            output = output or _drain(self._nursery.log)
        how = f"signal {signal.Signals(-status).name}" if status and status < 0 else f"status {status}"
        message = f"the compiler process ended with {how}" + (f": {output[:2000]}" if output else "")
        return WorkerDied(message, status in (-signal.SIGKILL, -signal.SIGTERM) and not output)

    def stop(self) -> int | None:
        if self.log.closed:
            return None
        self.log.close()
        status = self._nursery.kill(self._folder)
        self.channel.close()
        return status


def worker_limit() -> int:
    return config.WORKERS.get() or min(usable_cpu_count(), _MAX_DEFAULT_WORKERS)


class Pool:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._nurseries: dict[Kind, Nursery] = {}
        self._idle: list[Worker] = []
        # Weak, so that a Ctrl-C which makes a caller drop a worker does not use up its place for ever.
        self._lent: weakref.WeakSet[Worker] = weakref.WeakSet()

    def start(self, kind: Kind, target: Target, tools: Tools) -> Nursery:
        with self._changed:
            nursery = self._nurseries.get(kind)
            if nursery is None or nursery.process.poll() is not None:
                nursery = self._nurseries[kind] = Nursery(kind, target, tools)
            return nursery

    def borrow(self, kind: Kind, target: Target, tools: Tools, limit: int) -> Worker | None:
        """An idle or a new worker, or None if `limit` workers are busy."""
        with self._changed:
            if len(self._lent) >= limit:
                return None
            worker = next((worker for worker in reversed(self._idle) if worker.kind == kind), None)
            if worker:
                self._idle.remove(worker)
            else:
                worker = Worker(kind, self.start(kind, target, tools))
            self._lent.add(worker)
            return worker

    def give_back(self, worker: Worker, reusable: bool) -> None:
        reusable = reusable and worker.jobs_done < _JOBS_PER_WORKER
        with self._changed:
            self._lent.discard(worker)
            if reusable:
                self._idle.append(worker)
            self._changed.notify()
        if not reusable:
            worker.stop()

    def wait(self, seconds: float) -> None:
        """Sleeps, but no longer than until a worker comes back."""
        with self._changed:
            self._changed.wait(seconds)

    def close(self) -> None:
        for nursery in self._nurseries.values():
            nursery.close()
        self.forget()

    def forget(self) -> None:
        """Closes this process's ends of the channels. After a fork they would keep the parent's workers alive."""
        ends: list[Nursery | Worker] = [*self._nurseries.values(), *self._idle, *self._lent]
        for end in ends:
            end.channel.close()
            end.log.close()
        for nursery in self._nurseries.values():
            nursery.process.poll()
        Pool.__init__(self)


POOL = Pool()
atexit.register(POOL.close)
os.register_at_fork(after_in_child=POOL.forget)
