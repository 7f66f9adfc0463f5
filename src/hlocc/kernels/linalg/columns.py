"""Small matrices in registers, for algorithms that work on whole columns.

A column is a list of values, which the threads of a team hold between them. So one kernel serves three layouts:

    on a GPU, a team of threads in one wave has a matrix, and each thread a few of its rows;
    on the CPU, the lanes of a vector have a tiny matrix each;
    or they have neighbouring rows of a larger one.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from hlocc.dsl import (
    KernelBuilder,
    Ref,
    Value,
    any_lane,
    fma,
    iota,
    maximum,
    minimum,
    reduce_lanes,
    reduce_wave,
    select,
)
from hlocc.intmath import ceil_div, next_power_of_two
from hlocc.ir import DType
from hlocc.ir.dtypes import F32, F64, U32, U64

Column = list[Value]

_MAX_COLUMNS = 32
_MAX_ELEMENTS = 2048  # of the matrices that one team holds at once
_THREAD_ELEMENTS = 24  # with more, a GPU gives a matrix more threads
_MAX_LANE_ELEMENTS = 80  # of a matrix that has one lane of the CPU's vectors
_THREADS = 64  # a batch is seldom large enough to fill a GPU with larger blocks


def fits_registers(rows: int, columns: int, dtype: DType) -> bool:
    return dtype in (F32, F64) and 0 < columns <= _MAX_COLUMNS and 0 < rows * columns <= _MAX_ELEMENTS


class Layout(NamedTuple):
    """How many threads or lanes share a matrix, and how many matrices lie in the lanes of a vector."""

    threads: int = 1
    row_lanes: int = 1
    matrix_lanes: int = 1


class Team:
    """The threads that work on one matrix, or on one vector of matrices."""

    def __init__(self, k: KernelBuilder, layout: Layout, batch: int, first_matrix: Value) -> None:
        self.k, self.layout, self.batch, self.first_matrix = k, layout, batch, first_matrix
        self.height = layout.threads * layout.row_lanes  # the rows that one value of a column covers
        self.lanes = layout.row_lanes * layout.matrix_lanes

    def row_numbers(self, rows: int) -> Column:
        """The row of each element of a column. The last may be beyond the matrix."""
        first = iota(self.k.thread % self.layout.threads, self.layout.row_lanes)
        return [first + top for top in range(0, rows, self.height)]

    def sum(self, column: Column) -> Value:
        return self._across(reduce(Value.__add__, column), Value.__add__)

    def largest(self, column: Column) -> Value:
        return self._across(reduce(maximum, map(abs, column)), maximum)

    def dot(self, x: Column, y: Column) -> Value:
        total = x[0] * y[0]
        for left, right in zip(x[1:], y[1:]):
            total = fma(left, right, total)
        return self.sum([total])

    def anywhere(self, condition: Value) -> Value:
        """Whether a condition holds for some matrix of the wave or vector, whose loops must end together."""
        return self.k.ballot(condition) != 0 if self.k.target.is_gpu else any_lane(condition)

    def _across(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        def pairwise(xs: Sequence[Value], ys: Sequence[Value]) -> list[Value]:
            return [combine(xs[0], ys[0])]

        if self.layout.row_lanes > 1:
            return reduce_lanes([value], pairwise)[0]
        return reduce_wave(self.k, [value], pairwise, self.layout.threads)[0]


@contextmanager
def teams(k: KernelBuilder, batch: int, rows: int, columns: int, dtype: DType) -> Iterator[Team]:
    """The grid of a kernel that holds `rows` x `columns` elements for each matrix of a batch."""
    if k.target.is_gpu:
        size = min(next_power_of_two(ceil_div(rows * columns, _THREAD_ELEMENTS)), k.target.wave_size)
        threads = k.required_threads or _THREADS
        with k.grid(ceil_div(batch * size, threads), threads) as block:
            yield Team(k, Layout(threads=size), batch, block.to(U64) * (threads // size) + k.thread // size)
        return
    lanes = k.target.vector_bytes // dtype.itemsize
    is_tiny = rows * columns <= _MAX_LANE_ELEMENTS and batch > 1
    layout = Layout(matrix_lanes=lanes) if is_tiny else Layout(row_lanes=lanes)
    with k.items(ceil_div(batch, layout.matrix_lanes), work=rows * columns**2 * lanes) as item:
        yield Team(k, layout, batch, item * layout.matrix_lanes)


class Matrix:
    """A team's part of a batch of matrices in memory: `a[j]` is a column, with zeros beyond the last row.

    The CPU works on a copy in the order of its vectors, so it must `fetch` before reading and `flush` after writing.
    """

    def __init__(self, team: Team, array: Ref, rows: int, columns: int) -> None:
        self.team, self.rows, self.columns = team, rows, columns
        self._array = array.shaped(team.batch, rows, columns)
        self._pieces = ceil_div(rows, team.height)
        if not team.k.target.is_gpu:
            dims = columns, self._pieces, team.lanes
            self._copy = team.k.stack(array.dtype, columns * self._pieces * team.lanes).shaped(*dims)

    def __getitem__(self, j: Value | int) -> Column:
        team = self.team
        if not team.k.target.is_gpu:
            return [self._copy.vectors(team.lanes)[j, piece, 0] for piece in range(self._pieces)]
        return [self._load(team.first_matrix, row, j) for row in team.row_numbers(self.rows)]

    def __setitem__(self, j: Value | int, column: Column) -> None:
        team = self.team
        for piece, (row, value) in enumerate(zip(team.row_numbers(self.rows), column)):
            if team.k.target.is_gpu:
                self._store(team.first_matrix, row, j, value)
            else:
                self._copy.vectors(team.lanes)[j, piece, 0] = value

    def fetch(self) -> "Matrix":
        for place, matrix, row in self._elements():
            self._copy[place] = self._load(matrix, row, place[0])
        return self

    def flush(self) -> None:
        for place, matrix, row in self._elements():
            self._store(matrix, row, place[0], self._copy[place])

    def _elements(self) -> Iterator[tuple[tuple[Value, Value, Value], Value, Value]]:
        """On the CPU, a loop over the copy's elements, with the matrix and row of each."""
        k, layout = self.team.k, self.team.layout
        if not k.target.is_gpu:
            with k.range(self.team.lanes) as lane, k.range(self._pieces) as piece, k.range(self.columns) as j:
                matrix, row = divmod(lane, layout.row_lanes)
                yield (j, piece, lane), self.team.first_matrix + matrix, piece * layout.row_lanes + row

    def _load(self, matrix: Value, row: Value, j: Value | int) -> Value:
        """A team past the end of the batch repeats its last matrix."""
        element = self._array[minimum(matrix, self.team.batch - 1), minimum(row, self.rows - 1), j]
        return select(row < self.rows, element, 0)

    def _store(self, matrix: Value, row: Value, j: Value | int, value: Value) -> None:
        with self.team.k.when((matrix < self.team.batch) & (row < self.rows)):
            self._array[matrix, row, j] = value


def identity_column(team: Team, rows: int, j: int, dtype: DType) -> Column:
    return [(row == j).to(U32).to(dtype).splat(team.lanes) for row in team.row_numbers(rows)]
