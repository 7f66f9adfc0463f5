"""Scan kernels. A chunk is walked in steps of one element, one SIMD vector or one wave."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from hlocc.dsl import (
    KernelBuilder,
    Ref,
    Value,
    apply_function,
    minimum,
    saturating_subtract,
    scan_wave,
    select_each,
    shuffle_up,
    unravel,
    vector,
)
from hlocc.intmath import ceil_div, log2, previous_power_of_two
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F16, F32
from hlocc.kernels.rows import Rows
from hlocc.loops.scalar import Function
from hlocc.plan.spec import LlvmKernel

THREAD_RUN = 4  # neighbouring elements that a thread of a wave takes
CPU_LANES = 16
_MIN_WIDE_ROW = 33
_LOADS_IN_FLIGHT = 8


def is_wide(rows: Rows) -> bool:
    """Whether lanes share a row. Otherwise each lane walks along its own."""
    return rows.inner == 1 and rows.length >= _MIN_WIDE_ROW


class Chunks(NamedTuple):
    """A scan whose rows are cut into chunks of `length`, which count in its direction."""

    rows: Rows
    length: int
    types: tuple[DType, ...]
    combiner: Function
    reverse: bool

    @property
    def per_row(self) -> int:
        return ceil_div(self.rows.length, self.length)

    @property
    def totals(self) -> Rows:
        """The shape of the totals, of which the last chunk needs none."""
        return self.rows._replace(length=self.per_row - 1)

    @property
    def total_types(self) -> tuple[DType, ...]:
        return tuple(F32 if dtype in (BF16, F16) else dtype for dtype in self.types)


@dataclass(frozen=True)
class ChunkTotals(LlvmKernel):
    """Reads the operands, and writes the total of each chunk but the last."""

    chunks: Chunks

    def build(self, k: KernelBuilder) -> None:
        chunks, count = self.chunks, len(self.chunks.types)
        arrays = k.arguments(chunks.types, chunks.total_types)
        with _each_chunk(k, chunks, chunks.per_row - 1, arrays[:count], []) as chunk:
            # A total starts from the first element, so any value of the right type will do.
            values = chunk.scan(chunk.load(chunk.begin))
            for totals, value in zip(chunks.totals.select(arrays[count:], chunk.row), values):
                totals[chunk.number] = value


@dataclass(frozen=True)
class ChunkScan(LlvmKernel):
    """Reads the operands, their initial values and any scanned totals, and writes the results."""

    chunks: Chunks
    initial_types: tuple[DType, ...]

    def build(self, k: KernelBuilder) -> None:
        chunks, count = self.chunks, len(self.chunks.types)
        prefix_types = chunks.total_types if chunks.per_row > 1 else ()
        arrays = k.arguments([*chunks.types, *self.initial_types, *prefix_types], chunks.types)
        with _each_chunk(k, chunks, chunks.per_row, arrays[:count], arrays[-count:]) as chunk:
            before = [initial[0].splat(chunk.lanes) for initial in arrays[count : 2 * count]]
            if prefixes := chunks.totals.select(arrays[2 * count : -count], chunk.row):
                totals = [x.vectors(chunk.lanes)[saturating_subtract(chunk.number, 1)] for x in prefixes]
                before = select_each(chunk.number == 0, before, totals)
            chunk.scan(before)


@contextmanager
def _each_chunk(
    k: KernelBuilder, chunks: Chunks, per_row: int, sources: list[Ref], results: list[Ref]
) -> Iterator["_Chunk"]:
    """Deals out the first `per_row` chunks of each row. On a CPU, neighbouring rows are the lanes of a vector."""
    rows = chunks.rows
    lanes = 1 if k.target.is_gpu else min(previous_power_of_two(rows.inner), 2 * CPU_LANES)
    groups, team = ceil_div(rows.inner, lanes), k.target.wave_size if is_wide(rows) else 1
    with k.items(rows.outer * per_row * groups, work=chunks.length * lanes, team=team) as item:
        outer, number, group = unravel(item, per_row, groups)
        # The last vector overlaps the one before it, and writes the same results again.
        row = outer * rows.inner + minimum(group * lanes, rows.inner - lanes)
        yield _Chunk(k, chunks, row, number, lanes, rows.select(sources, row), rows.select(results, row))


@dataclass
class _Chunk:
    """One chunk of `lanes` rows. Each step takes a position and the total before it, and gives the next total."""

    k: KernelBuilder
    chunks: Chunks
    row: Value
    number: Value
    lanes: int
    sources: list[Ref]
    results: list[Ref]  # none if only the total is wanted

    @property
    def begin(self) -> Value:
        return self.number * self.chunks.length

    def scan(self, before: list[Value]) -> list[Value]:
        """Stores each prefix, and gives the total."""
        k, rows, total = self.k, self.chunks.rows, self.k.vars(before)
        begin, end = self.begin, minimum(self.begin + self.chunks.length, rows.length)
        if k.target.is_gpu and is_wide(rows):
            with k.range(begin, end, THREAD_RUN * k.target.wave_size) as position:
                total.values = self._wave_step(position, total.values)
            return total.values
        if k.target.is_gpu or is_wide(rows):
            size = _LOADS_IN_FLIGHT if k.target.is_gpu else CPU_LANES
            step = self._serial_step if k.target.is_gpu else self._vector_step
            rest = begin + ((end - begin) & -size)
            with k.range(begin, rest, size) as position:
                total.values = step(position, total.values, size)
            begin = rest
        with k.range(begin, end) as position:
            total.values = self._serial_step(position, total.values, 1)
        return total.values

    def _serial_step(self, first: Value, total: list[Value], size: int) -> list[Value]:
        elements = [self.load(first + n) for n in range(size)]
        for n, values in enumerate(elements):
            total = self._extended(total, first + n, values)
            self._store(first + n, total)
        return total

    def _vector_step(self, first: Value, total: list[Value], size: int) -> list[Value]:
        """Sklansky's scan: each round joins pairs of scanned runs, the upper taking the last of the lower."""
        values, lanes = self.load(first, size), range(size)
        for run in (1 << step for step in range(log2(size))):
            lower = [x.shuffle([lane // (2 * run) * 2 * run + run - 1 for lane in lanes]) for x in values]
            picks = [lane + size if lane & run else lane for lane in lanes]
            values = [x.shuffle(picks, joined) for x, joined in zip(values, self._combine(lower, values))]
        self._store(first, self._combine([x.splat(size) for x in total], values), size)
        return self._extended(total, first, [x[size - 1] for x in values])

    def _wave_step(self, start: Value, total: list[Value]) -> list[Value]:
        """Each thread scans its run, and the wave scans the runs' totals.

        Lanes past the row's end repeat its last elements, which only later positions would see.
        """
        k, length, first = self.k, self.chunks.rows.length, start + self.k.lane * THREAD_RUN
        run = THREAD_RUN if length % THREAD_RUN == 0 else 1  # of one aligned access
        loads = [self.load(minimum(first + n, length - run), run) for n in range(0, THREAD_RUN, run)]
        own = [[x[n] for x in values] for values in loads for n in range(run)]
        for n in range(1, THREAD_RUN):
            own[n] = self._combine(own[n - 1], own[n])
        inclusive = self._extended(total, start, scan_wave(k, own[-1], self._combine))
        if self.results:
            before = select_each(k.lane == 0, total, [shuffle_up(k, x, 1) for x in inclusive])
            own = [self._combine(before, values) for values in own]
            for n in range(0, THREAD_RUN, run):
                with k.when(first + n < length):
                    self._store(first + n, [vector(parts) for parts in zip(*own[n : n + run])], run)
        return [k.shuffle(x, k.target.wave_size - 1) for x in inclusive]

    def _combine(self, earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        return [x.splat(later[0].lanes) for x in apply_function(self.chunks.combiner, [*earlier, *later])]

    def _extended(self, total: list[Value], position: Value, values: list[Value]) -> list[Value]:
        combined = self._combine(total, values)
        return combined if self.results else select_each(position == self.begin, values, combined)

    def load(self, position: Value, run: int = 1) -> list[Value]:
        """`run` neighbours along the row, in the scan's direction."""
        return [self._oriented(self._view(x, position, run)[0], run) for x in self.sources]

    def _store(self, position: Value, values: list[Value], run: int = 1) -> None:
        for result, value in zip(self.results, values):
            self._view(result, position, run)[0] = self._oriented(value, run)

    def _view(self, row: Ref, position: Value, run: int) -> Ref:
        rows = self.chunks.rows
        first = rows.length - run - position if self.chunks.reverse else position
        aligned = rows.length % run == 0 and rows.inner % self.lanes == 0
        return row.at(first).vectors(run * self.lanes, aligned=aligned)

    def _oriented(self, value: Value, run: int) -> Value:
        return value[::-1] if run > 1 and self.chunks.reverse else value
