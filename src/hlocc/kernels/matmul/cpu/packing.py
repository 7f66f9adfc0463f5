"""Copies parts of a product's factors into the order and the type in which the CPU multiplies them."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

from hlocc.dsl import Integer, KernelBuilder, Ref, Value, minimum, select, transpose
from hlocc.ir import DType, dtypes
from hlocc.ir.dtypes import BF16, F32, U16, U32
from hlocc.kernels.microkernel import load_as
from hlocc.targets.cpu import CACHE_LINE

_MAX_TRANSPOSED_SIDE = 8
_PREFETCH_ROWS = 8  # the hardware does not foresee steps from one row to the next


class Format(NamedTuple):
    """How a factor is packed. A word is what one lane multiplies: one term of a sum, or several narrow ones."""

    term: DType
    flipped_bits: int = 0  # of each word

    @property
    def terms_per_word(self) -> int:
        return max(U32.itemsize // self.term.itemsize, 1)

    @property
    def word(self) -> DType:
        return self.term if self.terms_per_word == 1 else U32


class Words:
    """A factor as a matrix of words. Its lines are the left factor's rows, or the right one's columns."""

    def __init__(
        self, source: Ref, narrowed: DType | None, packed: Format, lines: Value, depth: Value
    ) -> None:
        """`source` is indexed by a line and a term."""
        self._source, self._narrowed, self._format, self._depth = source, narrowed, packed, depth
        self._group = packed.terms_per_word
        self.lines = Axis(lines, lines, source.strides[0], self._across_lines)
        count = (depth + (self._group - 1)) // self._group
        self.depth = Axis(count, depth // self._group, source.strides[1], self._along_line)

    def word(self, line: Value, word: Value) -> Value:
        """Any one word. Zeros fill up the last of a line."""
        terms = [word * self._group + n for n in range(self._group)]
        if self._group == 1:
            return self._terms(self._source, line, word)
        parts = [self._terms(self._source, line, minimum(term, self._depth - 1)) for term in terms]
        return self._joined([select(term < self._depth, x, 0) for term, x in zip(terms, parts)])

    def _across_lines(self, line: Value, word: Value, lanes: int, count: int, ahead: int) -> list[Value]:
        group = self._group
        source = self._source.strided(1, self._source.strides[1]).at(line, word * group).vectors(lanes)
        for term in range(count * group):
            source.at(0, ahead * group).prefetch(0, term)
        parts = [self._terms(source, 0, term) for term in range(count * group)]
        return [self._joined(parts[n * group : (n + 1) * group]) for n in range(count)]

    def _along_line(self, word: Value, line: Value, lanes: int, count: int, ahead: int) -> list[Value]:
        source = self._source.strided(self._source.strides[0], 1).at(line, word * self._group)
        for n in range(count):
            source.at(ahead, 0).prefetch(n, 0)
        terms = (self._terms(source.vectors(lanes * self._group), n, 0) for n in range(count))
        return [self._flipped(x.bitcast(self._format.word)) for x in terms]

    def _terms(self, source: Ref, line: Integer, term: Integer) -> Value:
        """Terms in the packed type, as their bits if several make a word."""
        dtype = self._format.term
        if dtype is BF16:
            return (load_as(source, (line, term), F32, self._narrowed).bitcast(U32) >> BF16.bits).to(U16)
        value = load_as(source, (line, term), dtype, self._narrowed)
        return value if self._group == 1 else value.bitcast(dtypes.unsigned(dtype.bits))

    def _joined(self, parts: list[Value]) -> Value:
        if self._group == 1:
            return parts[0]
        return self._flipped(reduce(or_, (x.to(U32) << n * x.dtype.bits for n, x in enumerate(parts))))

    def _flipped(self, words: Value) -> Value:
        return words ^ self._format.flipped_bits if self._format.flipped_bits else words


class Axis(NamedTuple):
    """One of the two axes of `Words`."""

    size: Value
    whole: Value  # the places at which vectors can be loaded
    stride: Integer  # of the factor's elements
    # With a stride of one: the vectors that start at a place on this axis, for some places along the other. It takes
    # those two, the lanes, the number of vectors, and how far along the other axis to prefetch.
    load: Callable[[Value, Value, int, int, int], list[Value]]


def pack_rows(k: KernelBuilder, words: Words, packed: Ref, depth: Value) -> None:
    """Copies the left factor into a matrix with contiguous rows. Zeros fill up each row to `depth` words."""
    _pack(k, words.lines, words.depth, words.word, lambda i, j: packed.at(i, j), (words.lines.size, depth))


def pack_panels(k: KernelBuilder, words: Words, packed: Ref, depth: Value, width: int) -> None:
    """Copies the right factor into panels, which zeros fill up.

    The panel of column `j` is the row-major `depth` x `width` matrix at element `j * depth` of `packed`.
    """

    def place(i: Value, j: Value) -> Ref:
        return packed.strided(depth, 1).at(j & -width, j % width).strided(width, 1).at(i, 0)

    padded = depth, (words.lines.size + (width - 1)) & -width
    _pack(k, words.depth, words.lines, lambda i, j: words.word(j, i), place, padded, width)


def _pack(
    k: KernelBuilder,
    rows: Axis,
    columns: Axis,
    element: Callable[[Value, Value], Value],
    place: Callable[[Value, Value], Ref],
    padded: tuple[Value, Value],
    max_lanes: int = CACHE_LINE,
) -> None:
    """Copies by vectors if the source's rows are contiguous, and by transposed squares if its columns are."""
    word_bytes = place(rows.size, columns.size).dtype.itemsize
    lanes = min(CACHE_LINE // word_bytes, max_lanes)
    side = min(k.target.vector_bytes // word_bytes, _MAX_TRANSPOSED_SIDE)
    is_direct = k.constant(columns.stride, rows.size.dtype) == 1
    is_transposed = ~is_direct & (k.constant(rows.stride, rows.size.dtype) == 1)
    height = select(is_direct, rows.whole, select(is_transposed, rows.whole & -side, 0))
    width = columns.whole & select(is_direct, rows.size.like(-lanes), -side)

    with k.when(is_direct), k.range(height) as i, k.range(0, width, lanes) as j:
        place(i, j)[0, 0] = columns.load(j, i, lanes, 1, _PREFETCH_ROWS)[0]
    with k.when(is_transposed), k.range(0, width, side) as j, k.range(0, height, side) as i:
        for n, row in enumerate(transpose(rows.load(i, j, side, side, 2 * side))):
            place(i, j)[n, 0] = row

    is_done = (height == padded[0]) & (width == padded[1])
    with k.range(select(is_done, 0, padded[0])) as i:
        first = select(i < height, width, 0)
        with k.range(first, padded[1], side) as j:
            place(i, j).vectors(side)[0, 0] = 0
        with k.range(first, select(i < rows.size, columns.size, 0)) as j:
            place(i, j)[0, 0] = element(i, j)
