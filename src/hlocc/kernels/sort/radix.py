"""One pass of a radix sort: a histogram of each chunk's digits, and a scatter that keeps equal digits in order.

An element goes behind all with a lower digit, then those with its digit in earlier chunks, then those before it in
its own chunk. On a GPU a block takes its chunk a tile at a time, and thread d looks after digit d.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hlocc.dsl import (
    KernelBuilder,
    Ref,
    Value,
    add,
    atomic_add,
    match_lanes,
    maximum,
    minimum,
    popcount,
    saturating_subtract,
    scan_wave,
    select,
)
from hlocc.intmath import ceil_div
from hlocc.ir import DType
from hlocc.ir.dtypes import U8, U32
from hlocc.kernels.rows import Rows
from hlocc.kernels.sort.keys import Key
from hlocc.plan.spec import LlvmKernel

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS  # and the threads of a block
_RANKED_TOGETHER, _MOVED_TOGETHER = 2, 4  # elements of a thread
_CPU_LANES = 8


@dataclass
class _Chunk:
    k: KernelBuilder
    rows: Rows
    key: Key
    tile: int
    shift: Value
    row: Value
    number: Value
    begin: Value
    end: Value
    sources: list[Ref]  # whole rows, as raw bits

    def digit(self, raw: Sequence[Value]) -> Value:
        return (self.key.encode(raw) >> self.shift).to(U32) & DIGITS - 1

    def count_in_order(self, counters: Ref, results: Sequence[Ref] = ()) -> None:
        """On a CPU: moves each element to where its digit's counter points, and advances that."""
        lanes = _CPU_LANES if self.rows.inner == 1 else 1
        rest = self.end & -lanes
        for start, stop, step in [(self.begin, rest, lanes), (rest, self.end, 1)]:
            with self.k.range(start, stop, step) as first:
                digits = self.digit([source.vectors(step)[first] for source in self.sources])
                for lane in range(step):
                    place = counters[digits[lane]]
                    counters[digits[lane]] = place + 1
                    for source, result in zip(self.sources, results):
                        result[place] = source[first + lane]

    def overlap(self, start: Value) -> Value:
        """By how much a tile is moved back so as to end with the row, which spares its loads their bounds checks."""
        if self.rows.length % self.tile == 0:
            return self.k.constant(0)
        return saturating_subtract(start + self.tile, self.rows.length)

    def read_tile(self, start: Value, in_overlap: int) -> tuple[list[list[Value]], list[Value]]:
        """A thread's elements and their digits, which are `in_overlap` before `start`. Each wave has one stretch."""
        k, overlap = self.k, self.overlap(start)
        stretch = self.tile // DIGITS * k.target.wave_size
        first, offsets = k.wave * stretch + k.lane, range(0, stretch, k.target.wave_size)
        if self.rows.length < self.tile:
            elements = [[x[saturating_subtract(first + n, overlap)] for x in self.sources] for n in offsets]
        else:
            own = [source.at(start - overlap + first) for source in self.sources]
            elements = [[x[n] for x in own] for n in offsets]
        digits = [select(first + n < overlap, in_overlap, self.digit(x)) for n, x in zip(offsets, elements)]
        return elements, digits


@dataclass(frozen=True)
class _RadixPass(LlvmKernel):
    rows: Rows
    chunk: int
    tile: int  # elements that a GPU's block ranks at once
    types: tuple[DType, ...]
    key: Key

    @property
    def table(self) -> Rows:
        """The shape of the counts: [row, chunk, digit]."""
        return Rows(self.rows.number, ceil_div(self.rows.length, self.chunk), DIGITS)

    @contextmanager
    def each_chunk(self, k: KernelBuilder, operands: Sequence[Ref], shift: Ref) -> Iterator[_Chunk]:
        k.is_plain, k.needs_strength_reduction, chunks = True, False, self.table.length
        with k.items(self.rows.number * chunks, work=self.chunk, team=DIGITS, threads=DIGITS) as item:
            row, number = item // chunks, (item % chunks).to(U32)
            begin, sources = number * self.chunk, [x.raw for x in self.rows.select(operands, row)]
            end = minimum(begin + self.chunk, self.rows.length)
            yield _Chunk(k, self.rows, self.key, self.tile, shift[0], row, number, begin, end, sources)


@dataclass(frozen=True)
class RadixHistogram(_RadixPass):
    """Reads the operands and the digit's shift, and writes how often each digit occurs in each chunk."""

    def build(self, k: KernelBuilder) -> None:
        *operands, shift, table = k.arguments([*self.types, U32], [U32])
        with self.each_chunk(k, operands, shift) as chunk:
            counts = k.shared(U32, DIGITS + 1)  # the last is for positions in an overlap
            with k.strided(DIGITS + 1) as digit:
                counts[digit] = 0
            k.barrier()
            if k.target.is_gpu:
                with k.range(chunk.begin, chunk.end, self.tile) as start:
                    for digit in chunk.read_tile(start, in_overlap=DIGITS)[1]:
                        atomic_add(counts.at(digit), k.constant(1))
            else:
                chunk.count_in_order(counts)
            k.barrier()
            with k.strided(DIGITS) as digit:
                table.shaped(*self.table)[chunk.row, chunk.number, digit] = counts[digit]


@dataclass(frozen=True)
class RadixScatter(_RadixPass):
    """Reads the operands, the digit's shift and the counts, and writes the operands ordered by the digit."""

    is_scanned: bool  # whether each count includes those of the chunks before

    def build(self, k: KernelBuilder) -> None:
        arrays, count = k.arguments([*self.types, U32, U32], self.types), len(self.types)
        with self.each_chunk(k, arrays[:count], arrays[count]) as chunk:
            counts = arrays[count + 1].shaped(*self.table).row(chunk.row)
            results = [x.raw for x in self.rows.select(arrays[-count:], chunk.row)]
            if k.target.is_gpu:
                earlier, total = self._occurrences(k, counts.column(k.thread), chunk.number)
                cursor = k.var(_exclusive_sum(k, total) + earlier)
                with k.range(chunk.begin, chunk.end, self.tile) as start:
                    cursor.value += _scatter_tile(k, chunk, start, cursor.value, results)
            else:
                cursors, lower = k.stack(U32, DIGITS), k.var(k.constant(0))
                with k.range(DIGITS) as digit:
                    earlier, total = self._occurrences(k, counts.column(digit), chunk.number)
                    cursors[digit] = lower.value + earlier
                    lower.value += total
                chunk.count_in_order(cursors, results)

    def _occurrences(self, k: KernelBuilder, counts: Ref, own: Value) -> tuple[Value, Value]:
        """How often a digit occurs in the chunks before `own`, and in the whole row."""
        if self.is_scanned:
            return select(own == 0, 0, counts[saturating_subtract(own, 1)]), counts[self.table.length - 1]
        earlier, total = k.var(k.constant(0)), k.var(k.constant(0))
        with k.range(self.table.length) as chunk:
            earlier.value += select(chunk < own, counts[chunk], 0)
            total.value += counts[chunk]
        return earlier.value, total.value


def _scatter_tile(k: KernelBuilder, chunk: _Chunk, start: Value, cursor: Value, results: list[Ref]) -> Value:
    """Sorts a tile in shared memory, so that each digit's elements are written together.

    `cursor` is where the next element with this thread's digit goes. Gives the number of those in the tile,
    which for the last tile of a row may be too high.
    """
    waves = DIGITS // k.target.wave_size
    counters = k.shared(U32, waves * DIGITS).shaped(waves, DIGITS)
    displacements = k.shared(U32, DIGITS)  # from a slot of the sorted tile to a position in the row
    sorted_digits = k.shared(U8, chunk.tile)
    staging = k.shared(U8, chunk.tile * max(result.dtype.itemsize for result in results))
    elements, digits = chunk.read_tile(start, in_overlap=0)  # so that those stay first
    overlap = chunk.overlap(start)

    # Rank within each wave. The queue turns through registers, so the loop need not be unrolled.
    for wave in range(waves):
        counters[wave, k.thread] = 0
    k.barrier()
    queue = k.vars(digits)
    with k.range(len(digits) // _RANKED_TOGETHER):
        first_few, others = queue.values[:_RANKED_TOGETHER], queue.values[_RANKED_TOGETHER:]
        queue.values = others + [_rank(k, x, counters.row(k.wave)) << DIGIT_BITS | x for x in first_few]
    k.barrier()

    # Scan the counts, so that each counter holds the first slot of its wave and digit.
    before = [k.constant(0)]
    for wave in range(waves):
        before.append(before[-1] + counters[wave, k.thread])
    first = _exclusive_sum(k, before[-1])
    for wave in range(waves):
        counters[wave, k.thread] = first + before[wave]
    displacements[k.thread] = cursor - maximum(first, overlap)
    k.barrier()

    # Scatter into the tile, and from there into the row.
    slots = []
    for rank, digit in (divmod(packed, DIGITS) for packed in queue.values):
        slots.append(counters[k.wave, digit] + rank)
        sorted_digits[slots[-1]] = digit.to(U8)
    for operand, result in enumerate(results):
        staged = staging.viewed_as(result.dtype)
        if operand > 0:
            k.barrier()
        for slot, element in zip(slots, elements):
            staged[slot] = element[operand]
        k.barrier()
        with k.range(k.thread, chunk.tile, _MOVED_TOGETHER * DIGITS, rolled=True) as first_slot:
            own = [first_slot + n * DIGITS for n in range(_MOVED_TOGETHER)]
            moves = [(displacements[sorted_digits[slot]] + slot, staged[slot]) for slot in own]
            for slot, (place, value) in zip(own, moves):
                with k.when(slot >= overlap):
                    result[place] = value
    return before[-1]


def _rank(k: KernelBuilder, digit: Value, counters: Ref) -> Value:
    """How many elements of this wave's stretch have had this digit before this one. Counts it too."""
    peers = match_lanes(k, digit, DIGIT_BITS)
    below, seen = popcount(peers & (1 << k.lane.to(peers.dtype)) - 1).to(U32), counters[digit]
    k.wave_barrier()
    with k.when(below == 0):
        counters[digit] = seen + popcount(peers).to(U32)
    k.wave_barrier()
    return seen + below


def _exclusive_sum(k: KernelBuilder, value: Value) -> Value:
    """The sum of the values of all threads below this one."""
    waves = k.threads // k.target.wave_size
    totals, [inclusive] = k.shared(U32, waves), scan_wave(k, [value], add)
    with k.when(k.lane == k.target.wave_size - 1):
        totals[k.wave] = inclusive
    k.barrier()
    return sum((select(k.wave > wave, totals[wave], 0) for wave in range(waves - 1)), inclusive - value)
