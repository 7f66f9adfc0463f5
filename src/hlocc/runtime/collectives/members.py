"""The devices that run one program together, and how threads of one process exchange their bytes."""

import abc
import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Protocol, TypeVar

import numpy as np

from hlocc import config
from hlocc.errors import DeviceError

COMBINERS = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum}
POLL_SECONDS = 0.05

T = TypeVar("T")
Parcels = Mapping[int, np.ndarray]  # flat arrays, by the other side's rank


def timed_out(rank: int) -> DeviceError:
    return DeviceError(
        f"rank {rank} waited {config.COLLECTIVE_TIMEOUT.get():g} s in a collective, so another rank has died, "
        "hangs or runs another program (HLOCC_COLLECTIVE_TIMEOUT sets the limit)"
    )


class Member(abc.ABC):
    """One of `size` devices. Its rank is its replica times the number of partitions, plus its partition."""

    rank: int
    size: int

    @abc.abstractmethod
    def exchange(self, sends: Parcels, receives: Parcels) -> None:
        """Returns once the arrays in `receives` are filled, and those in `sends` may change."""

    def reduce_scatter(self, group: Sequence[int], values: np.ndarray, combiner: str) -> np.ndarray:
        """Returns this member's part of the group's combined `values`."""
        parts = dict(zip(group, np.array_split(values, len(group))))
        rows = np.empty((len(group), parts[self.rank].size), values.dtype)
        self.exchange(parts, dict(zip(group, rows)))
        wide = np.float32 if values.dtype.name in ("float16", "bfloat16") else values.dtype
        with np.errstate(all="ignore"):
            return functools.reduce(COMBINERS[combiner], rows.astype(wide, copy=False)).astype(values.dtype)

    def all_reduce(self, group: Sequence[int], values: np.ndarray, combiner: str) -> None:
        """Reduces `values` in place. Each member reduces one part for all, so all get the same bits."""
        total = self.reduce_scatter(group, values, combiner)
        self.exchange(dict.fromkeys(group, total), dict(zip(group, np.array_split(values, len(group)))))


class Abandoned(DeviceError):
    """A member stopped because another failed."""


class Link(Protocol):
    """Reaches the members of a team that are in other processes."""

    def exchange(self, rank: int, sends: Parcels, receives: Parcels) -> None: ...

    def abandon(self) -> None:
        """Frees the members that wait."""


class _Team:
    def __init__(self, size: int, ranks: Sequence[int], link: Link | None) -> None:
        self.size, self.ranks, self.link = size, ranks, link
        self.threads = ThreadPoolExecutor(max(len(ranks), 1), "hlocc-device")
        self.lock = threading.Lock()
        self.is_out_of_step = False
        self.reset()

    def reset(self) -> None:
        self.mail: dict[int, dict[int, queue.SimpleQueue[np.ndarray]]]
        self.mail = {sender: {rank: queue.SimpleQueue() for rank in self.ranks} for sender in self.ranks}
        self.is_broken = False

    def leave_other_processes(self) -> None:
        """They are still in the run that failed here, and would take the next one's data for its own."""
        if self.link:
            self.is_out_of_step = True
            self.link.abandon()


class LocalMember(Member):
    """A device of this process, run by a thread of its own."""

    def __init__(self, team: _Team, rank: int) -> None:
        self._team, self.rank, self.size = team, rank, team.size
        self.spans_processes = team.link is not None

    def note_failure(self) -> None:
        self._team.leave_other_processes()

    def exchange(self, sends: Parcels, receives: Parcels) -> None:
        team = self._team
        if team.is_out_of_step:
            raise Abandoned(
                "a run on these devices has failed, so this process is out of step with the others"
            )
        for peer, values in sends.items():
            if peer != self.rank and peer in team.mail:
                team.mail[self.rank][peer].put(values.copy())
        if team.link:
            remote = (
                {n: x for n, x in parcels.items() if n not in team.mail} for parcels in (sends, receives)
            )
            team.link.exchange(self.rank, *remote)
        if self.rank in receives:  # not by mail, which threads that share a team of one would mix up
            receives[self.rank][:] = sends[self.rank]
        deadline = time.monotonic() + config.COLLECTIVE_TIMEOUT.get()
        for peer, values in receives.items():
            while peer != self.rank and peer in team.mail:
                if team.is_broken:
                    raise Abandoned("a collective was abandoned, because another device failed")
                try:
                    values[:] = team.mail[peer][self.rank].get(timeout=POLL_SECONDS)
                    break
                except queue.Empty:
                    if time.monotonic() > deadline:
                        raise timed_out(self.rank) from None


def local_team(size: int, ranks: Sequence[int] | None = None, link: Link | None = None) -> list[LocalMember]:
    """Returns the members of a team that are in this process: all, unless a `link` reaches the rest."""
    team = _Team(size, range(size) if ranks is None else ranks, link)
    return [LocalMember(team, rank) for rank in team.ranks]


def run_together(members: Sequence[LocalMember], work: Callable[[int], T]) -> list[T]:
    """Runs `work(n)` for the nth member, for all at once. If one fails, the rest stop, and its error is raised."""
    if not members:
        return []
    team = members[0]._team

    def guarded(number: int) -> T:
        try:
            return work(number)
        except BaseException:
            team.is_broken = True
            team.leave_other_processes()
            raise

    with team.lock:
        futures = [team.threads.submit(guarded, number) for number in range(len(members))]
        try:
            wait(futures)
        finally:  # Ctrl-C must not leave the others running on the caller's arrays
            if team.is_broken or not all(future.done() for future in futures):
                team.is_broken = True
                team.leave_other_processes()
                while not all(future.done() for future in futures):
                    with contextlib.suppress(KeyboardInterrupt):
                        wait(futures)
                team.reset()
    for future in futures:
        if not isinstance(future.exception(), Abandoned):
            future.result()
    return [future.result() for future in futures]
