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
from hlocc.toolchain.jobs import Setting, build_cpu_kernels
from hlocc.toolchain.pool import POOL, Kind, Worker, WorkerDied, worker_limit

_POLL_SECONDS = 0.01
_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 60  # with the holder of a claim, which may be stopped or stuck
_TRIES = 3
_MAX_JOBS_AT_ONCE = 8  # for one worker


@dataclass(order=True)
class Job:
    rank: tuple[int, int]  # the least goes first
    key: str
    name: str = field(compare=False)
    function: Callable[[Any, str, Setting], Any] = field(compare=False)
    spec: Any = field(compare=False)
    kind: Kind = field(compare=False)
    may_share_worker: bool = field(default=False, compare=False)  # through `build_cpu_kernels`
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
        self._running: dict[Worker, list[Job]] = {}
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
            if not (jobs := [job for job in self._next_jobs() if self._is_ours(job)]):
                continue
            worker = POOL.borrow(jobs[0].kind, self._setting.target, self._setting.tools, limit)
            if worker is None:
                for job in jobs:
                    self._release(job)
                    job.deadline = None
                    self.add(job)
                return
            self._running[worker] = jobs
            if len(jobs) == 1:
                worker.submit(jobs[0].function, jobs[0].spec, jobs[0].name, self._setting)
            else:
                worker.submit(build_cpu_kernels, {job.name: job.spec for job in jobs}, self._setting)

    def _next_jobs(self) -> list[Job]:
        """Those for one worker. They grow fewer as the queue shortens, so that all workers finish together."""
        most = min(len(self._queue) // (self._limit + 1), _MAX_JOBS_AT_ONCE)
        jobs = [heapq.heappop(self._queue)]
        while len(jobs) < most and jobs[0].may_share_worker and self._queue[0].may_share_worker:
            jobs.append(heapq.heappop(self._queue))
        return jobs

    def _is_ours(self, job: Job) -> bool:
        """Claims a job, unless it has been done or is being done elsewhere."""
        claimed = self._cache.claim(job.key)
        if claimed:
            self._claims.add(job.key)
        job.deadline = job.deadline or time.monotonic() + _PATIENCE_SECONDS
        if self._lookup(job):
            self._release(job)
            return False
        if not claimed and time.monotonic() < job.deadline:
            self._elsewhere.append(job)
            return False
        return True

    def _collect(self, patience: float) -> None:
        poll = select.poll()
        for worker in self._running:
            poll.register(worker.channel, select.POLLIN)
        ready = {descriptor for descriptor, _ in poll.poll(1000 * patience)}
        for worker in [worker for worker in self._running if worker.channel.fileno() in ready]:
            try:
                answer, output = worker.result()
            except WorkerDied as death:
                answer, output = death, ""
            jobs = self._running.pop(worker)
            POOL.give_back(worker, reusable=not isinstance(answer, Error))
            if output and self._setting.tools.llvm_options and not isinstance(answer, Error):
                print(output, file=sys.stderr)  # for such as -print-after-all
            for number, job in enumerate(jobs):
                if isinstance(answer, Error):
                    self._retry_or_fail(job, answer, output, was_alone=len(jobs) == 1)
                else:
                    self._finish(job, answer if len(jobs) == 1 else answer[number])
                self._release(job)

    def _retry_or_fail(self, job: Job, error: Error, output: str, *, was_alone: bool) -> None:
        """Jobs that failed together are tried one by one, to see whose error it is."""
        job.may_share_worker = False
        job.tries += was_alone
        if not was_alone or (isinstance(error, WorkerDied) and error.was_killed and job.tries < _TRIES):
            self.add(job)
        else:
            self._finish(job, self._failure(job, error, output))

    def _release(self, job: Job) -> None:
        if job.key in self._claims:
            self._claims.remove(job.key)
            self._cache.release(job.key)

    def _failure(self, job: Job, error: Error, output: str) -> Error:
        message = f"cannot compile kernel {job.name} for {self._setting.target.name}: {error}"
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == Error.__module__)
        return kind(f"{message}\n{output[:2000]}".strip())
