"""Teams whose devices are spread over several processes, each of which may have several."""

import threading
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from hlocc import config
from hlocc.errors import Error
from hlocc.runtime.collectives.members import Abandoned, Parcels, timed_out


class Engine(Protocol):
    """Moves bytes between processes."""

    def exchange(self, sends: Parcels, receives: Parcels) -> None:
        """Both mappings have the same processes as keys, and each of those makes the matching call."""


class Bundling:
    """A link that gathers what all of this process's members send, into one message for each other process.

    Every member of a team takes part in every exchange of a program, even with nothing to send, so the
    processes call the engine in one order, and from one thread at a time.
    """

    def __init__(self, engine: Engine, processes: Sequence[int], own: int) -> None:
        """`processes` has the process of each rank."""
        self._engine, self._processes = engine, processes
        self._barrier = threading.Barrier(processes.count(own), self._exchange_all)
        self._sends: dict[tuple[int, int], np.ndarray] = {}  # by sender and receiver
        self._receives: dict[tuple[int, int], np.ndarray] = {}
        self._failure: Error | None = None

    def exchange(self, rank: int, sends: Parcels, receives: Parcels) -> None:
        self._sends.update({(rank, peer): values for peer, values in sends.items()})
        self._receives.update({(peer, rank): values for peer, values in receives.items()})
        try:
            self._barrier.wait(min(config.COLLECTIVE_TIMEOUT.get(), threading.TIMEOUT_MAX))
        except threading.BrokenBarrierError:
            raise Abandoned(str(self._failure or timed_out(rank))) from None

    def abandon(self) -> None:
        self._barrier.abort()

    def _exchange_all(self) -> None:
        outgoing, incoming = self._by_process(self._sends, 1), self._by_process(self._receives, 0)
        self._sends, self._receives = {}, {}
        peers, nothing = sorted({*outgoing, *incoming}), [np.empty(0, np.uint8)]
        arrived = {peer: np.empty(sum(x.size for x in incoming.get(peer, ())), np.uint8) for peer in peers}
        try:
            self._engine.exchange(
                {peer: np.concatenate(outgoing.get(peer, nothing)) for peer in peers}, arrived
            )
        except Error as error:
            self._failure = error
            raise
        for peer, parts in incoming.items():
            ends = np.cumsum([part.size for part in parts])
            for part, values in zip(parts, np.split(arrived[peer], ends)):
                part[:] = values

    def _by_process(
        self, parcels: Mapping[tuple[int, int], np.ndarray], other_end: int
    ) -> dict[int, list[np.ndarray]]:
        found: dict[int, list[np.ndarray]] = {}
        for ranks in sorted(parcels):
            found.setdefault(self._processes[ranks[other_end]], []).append(parcels[ranks].view(np.uint8))
        return found
