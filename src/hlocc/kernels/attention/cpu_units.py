"""The two products of the CPU's attention, in f32 or with x86's instructions for bf16.

Each multiplies a packed matrix with one whose rows are vectors. Operands are arrays of 32-bit words, and a word holds
one f32, or two bf16 that are neighbours in a sum.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from hlocc.dsl import Integer, KernelBuilder, Ref, Value, fma, select, transpose, x86
from hlocc.intmath import ceil_div, round_down, round_up
from hlocc.ir.dtypes import BF16, F32, PRED, U16, U64
from hlocc.kernels.microkernel import AMX_TILE_ROWS, amx_microkernel, bf16_speedup

GRANULE = 32  # of lines. A product starts at a multiple of it, and may compute up to the next
_MAX_GROUP = 8  # rows of a product whose sums are in registers together
_SQUARE = 8
_PAIRED_LANES = 16


class F32Unit:
    packed_lanes = 8  # the elements that `put` takes at most

    def __init__(self, k: KernelBuilder, lanes: int) -> None:
        self.k, self.lanes = k, lanes

    @contextmanager
    def ready(self) -> Iterator[None]:
        """The products may be used in this block."""
        yield

    def lines(self, count: int) -> int:
        """How many lines the products of so many read or write."""
        return count + _MAX_GROUP

    def words(self, depth: int) -> int:
        """The length of a packed line."""
        return depth

    def clear(self, line: Ref, depth: int) -> None:
        """Zeros what `put` will not fill."""

    def put(self, line: Ref, depth: Value, elements: Value) -> None:
        line[depth] = elements

    def dots(self, c: Ref, packed: Ref, held: Ref, count: Value, depth: int) -> None:
        """Stores the products of so many packed lines with the vectors of `held`."""
        self._multiply(c, packed, held, rows=count, words=self.words(depth))

    def factor(self, packed: Ref, count: Value, length: int, depth: int) -> Ref:
        """`count` packed lines, of at most `length`, as the columns of a matrix for `accumulate`."""
        return packed.transposed

    def accumulate(
        self, sums: Ref, scale: Value, factor: Ref, weights: Ref, lines: tuple[Value, Value], depth: int
    ) -> None:
        """sums = scale * sums + factor @ weights, with a range of the factor's columns."""
        begin, end = lines
        self._multiply(sums, factor.at(0, begin), weights, rows=depth, words=end - begin, scale=scale)

    def _multiply(
        self, c: Ref, a: Ref, b: Ref, *, rows: Integer, words: Integer, scale: Value | None = None
    ) -> None:
        k, b, c = self.k, self._vectors(b), self._vectors(c)
        registers = ceil_div(self.lanes * F32.itemsize, k.target.vector_bytes)  # of one vector
        free = k.target.registers - registers - 2  # beside a row of `b` and the splats
        for first, size in groups(k, rows, min(free // registers, _MAX_GROUP)):
            block, totals = a.at(first, 0), k.vars([k.constant(0.0, F32, self.lanes)] * size)
            with k.range(k.constant(words, U64)) as word:
                vector, column = b[word], block.column(word)
                totals.values = [self._add(column[row], vector, x) for row, x in enumerate(totals.values)]
            for row, total in enumerate(totals.values):
                c[first + row] = total if scale is None else fma(c[first + row], scale, total)

    def _add(self, word: Value, vector: Value, total: Value) -> Value:
        return fma(word, vector, total)

    def _vectors(self, array: Ref) -> Ref:
        return array.column(0).vectors(self.lanes, aligned=True)


class Bf16Unit(F32Unit):
    """It rounds the weights to bf16, as a GPU does. Zeros fill up each sum to a multiple of `_step` words."""

    packed_lanes = 16
    _step = 1

    def words(self, depth: int) -> int:
        return round_up(depth, max(2 * self._step, _PAIRED_LANES)) // 2

    def clear(self, line: Ref, depth: int) -> None:
        if rest := self.words(depth) - depth // 2:
            line.vectors(rest)[depth // 2] = 0.0

    def put(self, line: Ref, depth: Value, elements: Value) -> None:
        line.viewed_as(BF16)[depth] = elements

    def factor(self, packed: Ref, count: Value, length: int, depth: int) -> Ref:
        k, terms = self.k, 2 * self.words(depth)
        paired = k.stack(F32, self.lines(length) // 2 * terms).strided(terms, 1)
        source = packed.viewed_as(U16).strided(terms, 1).vectors(_PAIRED_LANES)
        with k.range(self._pairs(count)) as pair, k.range(0, terms, _PAIRED_LANES) as term:
            halves = (select(line < count, source[line, term], 0) for line in (2 * pair, 2 * pair + 1))
            paired[pair, term] = _interleaved(*halves)
        return paired.transposed

    def accumulate(
        self, sums: Ref, scale: Value, factor: Ref, weights: Ref, lines: tuple[Value, Value], depth: int
    ) -> None:
        """The weights are paired in place."""
        (begin, end), vectors = lines, self._vectors(weights)
        count, pairs = end - begin, self._pairs(end - begin)
        with self.k.range(pairs) as pair:
            halves = (select(line < count, vectors[line], 0.0) for line in (2 * pair, 2 * pair + 1))
            vectors[pair] = _interleaved(*map(x86.bf16_bits, halves))
        self._multiply(sums, factor.at(0, begin // 2), weights, rows=depth, words=pairs, scale=scale)

    def _pairs(self, count: Value) -> Value:
        return (count + (2 * self._step - 1)) // 2 & -self._step

    def _add(self, word: Value, vector: Value, total: Value) -> Value:
        return x86.dot_bf16(word.splat(self.lanes), vector, total)


class AmxUnit(Bf16Unit):
    _step = x86.AMX_LANES

    @contextmanager
    def ready(self) -> Iterator[None]:
        with x86.Amx(self.k).configured():
            yield

    def lines(self, count: int) -> int:
        return round_up(count, GRANULE)

    def factor(self, packed: Ref, count: Value, length: int, depth: int) -> Ref:
        """A tile register's rows are contiguous."""
        terms, pairs = 2 * self.words(depth), self.lines(length) // 2
        copy = self.k.stack(F32, terms * pairs).strided(pairs, 1)
        paired = super().factor(packed, count, length, depth).transposed
        transpose_squares(self.k, paired, copy, self._pairs(count), terms)
        return copy

    def _multiply(
        self, c: Ref, a: Ref, b: Ref, *, rows: Integer, words: Integer, scale: Value | None = None
    ) -> None:
        k, never = self.k, self.k.constant(False, PRED)
        with k.range(k.constant(0, U64), rows, AMX_TILE_ROWS) as first:
            tile = c.at(first, 0)
            if scale is not None:
                tile = k.stack(F32, AMX_TILE_ROWS * self.lanes).strided(self.lanes, 1)
            amx_microkernel(k, (BF16, BF16), a.at(first, 0), b, k.constant(words, U64), tile, adds=never)
            if scale is not None:
                with k.range(AMX_TILE_ROWS) as row:
                    sums = self._vectors(c.at(first, 0))
                    sums[row] = fma(sums[row], scale, self._vectors(tile)[row])


def bf16_unit(k: KernelBuilder, lanes: int) -> F32Unit:
    """The fastest for matrices of that type."""
    if "+amx-bf16" in k.target.features:
        return AmxUnit(k, lanes)
    return Bf16Unit(k, lanes) if bf16_speedup(k.target) > 1 else F32Unit(k, lanes)


def groups(k: KernelBuilder, count: Integer, size: int) -> Iterator[tuple[Value, int]]:
    """Gives the start and length of each group: in a loop over the whole groups, and once more for the rest.

    If the count is found at run time, the last group is whole too, and reaches past it.
    """
    if isinstance(count, Value):
        with k.range(0, count, size) as first:
            yield first, size
        return
    if whole := round_down(count, size):
        with k.range(k.constant(0, U64), whole, size) as first:
            yield first, size
    if count > whole:
        yield k.constant(whole, U64), count - whole


def transpose_squares(k: KernelBuilder, source: Ref, destination: Ref, rows: Integer, columns: int) -> None:
    """Copies whole squares, for which both arrays have room."""
    side = min(k.target.vector_bytes // F32.itemsize, _SQUARE)
    with k.range(0, rows, side) as i, k.range(0, columns, side) as j:
        square = source.at(i, j).vectors(side)
        for n, line in enumerate(transpose([square[n, 0] for n in range(side)])):
            destination.at(j, i)[n, 0] = line


def _interleaved(first: Value, second: Value) -> Value:
    """The words that hold each lane of two vectors of 16 bits."""
    picks = [lane + half for lane in range(first.lanes) for half in (0, first.lanes)]
    return first.shuffle(picks, second).bitcast(F32)
