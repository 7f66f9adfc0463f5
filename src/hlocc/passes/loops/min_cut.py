"""The minimum cut of a directed graph, by shortest augmenting paths."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Generic, TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


class Network(Generic[Vertex]):
    def __init__(self) -> None:
        self._spare: dict[Vertex, dict[Vertex, float]] = defaultdict(lambda: defaultdict(float))

    def connect(self, tail: Vertex, head: Vertex, capacity: float) -> None:
        self._spare[tail][head] += capacity
        self._spare[head].setdefault(tail, 0)

    def sink_side(self, source: Vertex, sink: Vertex) -> set[Vertex]:
        """Returns the smallest set that a minimum cut leaves with the sink. Some cut must be finite."""
        while source in (towards := self._ways_to(sink, source)):
            path, vertex = [], source
            while vertex != sink:
                path.append((vertex, vertex := towards[vertex]))
            flow = min(self._spare[tail][head] for tail, head in path)
            for tail, head in path:
                self._spare[tail][head] -= flow
                self._spare[head][tail] += flow
        return set(towards)

    def _ways_to(self, sink: Vertex, source: Vertex) -> dict[Vertex, Vertex]:
        """Returns the next vertex on a shortest way to the sink, for each that has one, until the source does."""
        towards, pending = {sink: sink}, [sink]
        for head in pending:
            for tail in self._spare[head]:
                if tail not in towards and self._spare[tail][head] > 0:
                    towards[tail] = head
                    pending.append(tail)
            if source in towards:
                break
        return towards
