"""Runs jobs on the pool. A job that another thread or process is running is waited for, not repeated."""

import heapq
import select
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hlocc.errors import Error
from hlocc.toolchain.cache import Cache
from hlocc.toolchain.jobs import Setting
from hlocc.toolchain.pool import POOL, Kind, Worker, WorkerDied, worker_limit

_POLL_SECONDS = 0.01
_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 60  # with the holder of a claim, which may be stopped or stuck
_TRIES = 3


@dataclass(order=True)
class Job:
    rank: tuple[int, int]  # the least goes first
    key: str
    name: str = field(compare=False)
    function: Callable[[Any, str, Setting], Any] = field(compare=False)
    spec: Any = field(compare=False)
    kind: Kind = field(compare=False)
    tries: int = field(default=0, compare=False)
    deadline: float | None = field(default=None, compare=False)


class Scheduler:
    """A queue of jobs.

    `finish` takes a job and its result, which it must store, or its error. `lookup` tells whether it has been stored.
    """

    def __init__(
        self,
        setting: Setting,
        cache: Cache,
        lookup: Callable[[Job], bool],
        finish: Callable[[Job, Any], None],
    ) -> None:
        self._setting, self._cache, self._lookup, self._finish = setting, cache, lookup, finish
        self._queue: list[Job] = []
        self._elsewhere: list[Job] = []
        self._running: dict[Worker, Job] = {}
        self._claims: set[str] = set()
        self._limit = worker_limit()

    def add(self, job: Job) -> None:
        heapq.heappush(self._queue, job)

    def advance(self) -> None:
        """Takes the results that are ready and starts more jobs, without waiting.

        It leaves one worker's place free: the caller's own work needs a core, and may need a worker too.
        """
        if self._running:
            self._collect(0)
        self._start_jobs(self._limit - 1)

    def run(self, is_finished: Callable[[], bool]) -> None:
        """Runs jobs until `is_finished`, which must hold once none is left."""
        while not is_finished():
            while self._elsewhere:
                self.add(self._elsewhere.pop())
            self._start_jobs(self._limit)
            if self._running:
                self._collect(_POLL_SECONDS if self._elsewhere else _TICK_SECONDS)
            elif self._queue or self._elsewhere:
                POOL.wait(_POLL_SECONDS)

    def close(self) -> None:
        """Stops the jobs that still run."""
        while self._claims:
            self._cache.release(self._claims.pop())
        while self._running:
            POOL.give_back(self._running.popitem()[0], reusable=False)
        del self._lookup, self._finish  # which refer to this scheduler's owner, and so form a cycle

    def _start_jobs(self, limit: int) -> None:
        while self._queue and len(self._running) < limit:
            job = heapq.heappop(self._queue)
            claimed = self._cache.claim(job.key)
            if claimed:
                self._claims.add(job.key)
            job.deadline = job.deadline or time.monotonic() + _PATIENCE_SECONDS
            if self._lookup(job):
                self._release(job)
            elif not claimed and time.monotonic() < job.deadline:
                self._elsewhere.append(job)
            elif worker := POOL.borrow(job.kind, self._setting.target, self._setting.tools, limit):
                self._running[worker] = job
                worker.submit(job.function, job.spec, job.name, self._setting)
            else:
                self._release(job)
                job.deadline = None
                self.add(job)
                return

    def _collect(self, patience: float) -> None:
        poll = select.poll()
        for worker in self._running:
            poll.register(worker.channel, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(1000 * patience)}
        for worker in [worker for worker in self._running if worker.channel.fileno() in ready]:
            job = self._running[worker]
            try:
                answer, output = worker.result()
            except WorkerDied as death:
                answer, output = death, ""
            del self._running[worker]
            POOL.give_back(worker, reusable=not isinstance(answer, Error))
            job.tries += 1
            if isinstance(answer, WorkerDied) and answer.was_killed and job.tries < _TRIES:
                self.add(job)
            elif isinstance(answer, Error):
                self._finish(job, self._failure(job, answer, output))
            else:
                if output and self._setting.tools.llvm_options:  # such as -print-after-all
                    print(output, file=sys.stderr)
                self._finish(job, answer)
            self._release(job)

    def _release(self, job: Job) -> None:
        if job.key in self._claims:
            self._claims.remove(job.key)
            self._cache.release(job.key)

    def _failure(self, job: Job, error: Error, output: str) -> Error:
        message = f"cannot compile kernel {job.name} for {self._setting.target.name}: {error}"
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == Error.__module__)
        return kind(f"{message}\n{output[:2000]}".strip())
