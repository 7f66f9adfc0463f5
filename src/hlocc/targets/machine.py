"""How fast a chip is. Every cost that the compiler weighs is in seconds, from `Machine.seconds`."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import NamedTuple

from hlocc.targets.tiles import TileTable


class Source(StrEnum):
    MEASURED = "measured"
    DOCUMENTED = "from the vendor's documents"
    GUESS = "a guess"


class Figure(NamedTuple):
    value: float
    source: Source


def measured(value: float) -> Figure:
    return Figure(value, Source.MEASURED)


def documented(value: float) -> Figure:
    return Figure(value, Source.DOCUMENTED)


def guess(value: float) -> Figure:
    return Figure(value, Source.GUESS)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The speeds of one card, which stands for its family. A smaller card gets its compute units' share."""

    card: str
    compute_units: int
    dies: int = 1  # each has an L2 cache of its own, and consecutive blocks go to them in turn
    clock: Figure  # Hz
    bandwidth: Figure  # of memory, in bytes a second
    cache_bytes: Figure  # the last level
    cache_bandwidth: Figure
    cache_latency: Figure  # seconds
    vector_rate: Figure  # simple operations a second, on one element each, that real code sustains
    matrix_rate: Figure  # the peak FLOP/s of products of 16-bit floats
    launch_seconds: Figure  # what one more kernel adds to a sequence
    round_trip_seconds: Figure  # what it adds to take a decision outside a kernel
    # How many times as long a product takes in other types, by their names in HLO. fp8 counts as s8.
    slowdowns: tuple[tuple[str, float], ...] = ()
    tiles: TileTable = TileTable()  # noqa: RUF009

    def seconds(
        self,
        *,
        launches: float = 0,
        round_trips: float = 0,
        dependent_loads: float = 0,
        nbytes: float = 0,
        cached_bytes: float = 0,
        operations: float = 0,
        multiply_adds: float = 0,
        units: float | None = None,
    ) -> float:
        """The time of all this work, one part after another, on `units` compute units or the whole card.

        `multiply_adds` are those of the matrix unit, in 16 bits.
        """
        waiting = (
            launches * self.launch_seconds.value
            + round_trips * self.round_trip_seconds.value
            + dependent_loads * self.cache_latency.value
        )
        working = (
            nbytes / self.bandwidth.value
            + cached_bytes / self.cache_bandwidth.value
            + operations / self.vector_rate.value
            + 2 * multiply_adds / self.matrix_rate.value
        )
        return waiting + working * self.compute_units / (units or self.compute_units)

    def slowdown(self, type_name: str) -> float:
        """The time of a product in this type, over that in 16 bits."""
        return dict(self.slowdowns).get("s8" if type_name.startswith("f8") else type_name, 1)

    def figures(self) -> dict[str, Figure]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Figure)}
