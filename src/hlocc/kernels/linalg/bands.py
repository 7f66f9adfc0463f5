"""A GPU's kernels for Cholesky, LU and solves with many columns, in which a thread keeps a piece of one column.

A band is PANEL rows. Its threads all need the same tile of the triangle, which they read from shared memory in
vectors, and nothing of each other's columns.
"""

import math
from dataclasses import dataclass

from hlocc.dsl import KernelBuilder, Ref, Value, elementary, fma, minimum, select, unravel, vector
from hlocc.intmath import ceil_div, round_up
from hlocc.ir import DType
from hlocc.ir.dtypes import U32
from hlocc.kernels.linalg.triangular import PANEL, Matrices
from hlocc.plan.spec import LlvmKernel

_THREADS = 128
STAGE = 8  # steps that share their code


def load_row(tile: Ref, j: Value | int, count: int = PANEL) -> list[Value]:
    pieces = tile.vectors(16 // tile.dtype.itemsize, aligned=True)
    return [x for i in range(0, count, pieces.lanes) for x in pieces[j, i]]


def store_row(tile: Ref, j: Value | int, row: list[Value]) -> None:
    pieces = tile.vectors(16 // tile.dtype.itemsize, aligned=True)
    for i in range(0, len(row), pieces.lanes):
        pieces[j, i] = vector(row[i : i + pieces.lanes])


def _quotient(x: Value, divisor: Value, reciprocal: Value) -> Value:
    """`x / divisor`, without the branches of a division, across which no load can move."""
    rough = x * reciprocal
    excess = fma(rough, divisor, -x)
    return select((abs(excess) > 0) & (abs(excess) < math.inf), fma(-excess, reciprocal, rough), rough)


def _solved(column: list[Value], tile: Ref, reciprocals: Ref | None = None) -> list[Value]:
    """Forward substitution with the tile's transpose. Its diagonal is ones, unless it has `reciprocals`."""
    for j in range(PANEL):
        row = load_row(tile, j)
        solved = column[j] if reciprocals is None else _quotient(column[j], row[j], reciprocals[j])
        column = [*column[:j], solved, *(fma(x, -solved, y) for x, y in zip(row[j + 1 :], column[j + 1 :]))]
    return column


def _less_products(k: KernelBuilder, column: list[Value], tile: Ref, solved: Ref) -> list[Value]:
    """The column, less the tile's transpose times `solved`."""
    rests = k.vars(column)
    with k.range(PANEL) as j:
        weight = -solved[j]
        rests.values = [fma(x, weight, rest) for x, rest in zip(load_row(tile, j), rests.values)]
    return rests.values


def _less_band(
    k: KernelBuilder, column: list[Value], tile: Ref, solved: Ref, by_rows: bool = True
) -> list[Value]:
    """`_less_products` from global memory, with all loads in flight at once. `by_rows` tells how the tile lies."""
    pitch = PANEL if by_rows else PANEL + 16 // tile.dtype.itemsize  # so that a column lies in several banks
    tile_copy = k.shared(tile.dtype, PANEL * pitch).shaped(PANEL, pitch)
    solved_copy = k.shared(tile.dtype, PANEL * k.threads).shaped(PANEL, k.threads).column(k.thread)
    source, copy = (tile, tile_copy) if by_rows else (tile.transposed, tile_copy.transposed)
    places = [divmod(k.thread + i, PANEL) for i in range(0, PANEL * PANEL, k.threads)]
    own = [solved[j] for j in range(PANEL)]
    for place, x in [(place, source[place]) for place in places]:
        copy[place] = x
    for j, x in enumerate(own):
        solved_copy[j] = x
    k.barrier()
    return _less_products(k, column, tile_copy, solved_copy)


@dataclass(frozen=True)
class CholeskyStep(LlvmKernel):
    """Takes the last band of U from the rest of A, and finds the next, so that a band costs one launch.

    Each block of the new band factors its diagonal tile, which is why U cannot take A's place.
    """

    matrices: Matrices

    def build(self, k: KernelBuilder) -> None:
        m, threads = self.matrices, _THREADS
        start, *arrays = k.arguments(reads=[U32], writes=[m.dtype] * 2)
        groups = max(ceil_div(m.rows - PANEL, threads - PANEL), 1)
        with k.grid(m.rows // PANEL * m.batch * groups, threads) as block:
            band, number, group = unravel(block, m.batch, groups)
            (a, u), first, is_new = (m.matrix(x, number) for x in arrays), start[0], band == 0
            top, is_diagonal = first + band * PANEL, is_new & (k.thread < PANEL)
            left = top + group * select(is_new, k.constant(threads - PANEL), threads)
            column = select(is_diagonal, top, left) + k.thread
            is_own, inside = (column < m.rows) & ~(is_diagonal & (group > 0)), minimum(column, m.rows - 1)
            is_beside = left + select(group > 0, k.constant(PANEL), 0) < m.rows
            with k.when(select(is_new, is_beside, (left < m.rows) & (first > 0))):
                rests = k.vars([a[top + i, inside] for i in range(PANEL)])
                with k.when(first > 0):
                    last = u.at(first - PANEL, 0)
                    rests.values = _less_band(k, rests.values, last.at(0, top), last.column(inside))
                with k.when(is_new):
                    _eliminate(k, rests.values, u.column(inside).at(top), is_own)
                with k.when(~is_new & is_own):
                    for i, x in enumerate(rests.values):
                        a[top + i, column] = x


def _eliminate(k: KernelBuilder, column: list[Value], result: Ref, is_own: Value) -> None:
    """Cholesky's steps on a band, whose diagonal tile the first threads hold.

    Each step moves the column up by one, so that a loop can name its registers.
    """
    tile = k.shared(result.dtype, PANEL * PANEL).shaped(PANEL, PANEL)
    for done in range(0, PANEL, STAGE):
        rests = k.vars(column[: PANEL - done])
        with k.range(done, done + STAGE) as j:
            head, *below = rests.values
            with k.when(k.thread < PANEL):
                tile[j, (k.thread - j) % PANEL] = head
            k.barrier()
            pivot, *factors = load_row(tile, j, PANEL - done)
            scale = elementary("rsqrt", pivot)
            weight = -(head * scale * scale)
            rests.values = [*(fma(x, weight, rest) for x, rest in zip(factors, below)), head]
            with k.when(is_own):
                result[j] = head * scale
        column = rests.values


@dataclass(frozen=True)
class BandSubstitution(LlvmKernel):
    """A block keeps all rows of PANEL columns. The triangles are transposed, and padded to whole panels.

    The threads of each band in turn solve for their rows, and those of later bands take these from their own.
    """

    batch: int
    size: int
    columns: int
    dtype: DType
    unit_diagonal: bool

    def build(self, k: KernelBuilder) -> None:
        n, groups = round_up(self.size, PANEL), ceil_div(self.columns, PANEL)
        threads = round_up(n, k.target.wave_size)
        triangles, *arrays = k.arguments([self.dtype] * 2, [self.dtype])
        tiles = k.shared(self.dtype, PANEL * threads).shaped(PANEL, threads)
        solutions = k.shared(self.dtype, PANEL * PANEL).shaped(PANEL, PANEL)
        reciprocals = None if self.unit_diagonal else k.shared(self.dtype, threads)
        with k.grid(self.batch * groups, threads) as block:
            number, group = divmod(block, groups)
            top, column = k.thread & -PANEL, group * PANEL + k.thread % PANEL
            inside = minimum(column, self.columns - 1)
            b, x = (a.shaped(self.batch, self.size, self.columns).row(number).column(inside) for a in arrays)
            upper = triangles.shaped(self.batch, n, n).row(number).column(minimum(k.thread, n - 1))
            tile, solved = tiles.at(0, top), solutions.column(k.thread % PANEL)
            rests = k.vars([b[minimum(top + i, self.size - 1)] for i in range(PANEL)])
            ahead = k.vars([upper[j] for j in range(PANEL)])
            if reciprocals:
                reciprocals[k.thread] = 1 / upper[minimum(k.thread, n - 1)]
            with k.range(0, n, PANEL) as first:
                with k.when(top >= first):
                    for i, element in enumerate(ahead.values):
                        tiles[i, k.thread] = element
                with k.when((top > first) & (top < n)):
                    ahead.values = [upper.at(first + PANEL)[j] for j in range(PANEL)]
                k.barrier()
                with k.when(top == first):
                    for j, element in enumerate(
                        _solved(rests.values, tile, reciprocals and reciprocals.at(top))
                    ):
                        solved[j] = element
                k.barrier()
                with k.when(top > first):
                    rests.values = _less_products(k, rests.values, tile, solved)
                is_own = (top == first) & (column < self.columns)
                with k.when(is_own), k.range(minimum(self.size - first, PANEL)) as row:
                    x[first + row] = solved[row]
                k.barrier()


@dataclass(frozen=True)
class PivotedBand(LlvmKernel):
    """Exchanges the rows beside a panel of LU, and solves for the band of U on its right.

    The band's exchanges are followed once, so that all rows can then move together.
    """

    matrices: Matrices

    def build(self, k: KernelBuilder) -> None:
        m, threads = self.matrices, 2 * PANEL
        start, pivots, array = k.arguments(reads=[U32, U32], writes=[m.dtype])
        tile = k.shared(m.dtype, PANEL * PANEL).shaped(PANEL, PANEL)
        moves = k.shared(U32, threads).shaped(2, PANEL)  # where the band's rows go, and come from
        groups = ceil_div(m.columns, threads)
        with k.grid(m.batch * groups, threads) as block:
            (number, group), (is_back, own), first = divmod(block, groups), divmod(k.thread, PANEL), start[0]
            a, column, row = m.matrix(array, number), group * threads + k.thread, first + own
            lower = load_row(a.at(first, first + is_back * (PANEL // 2)), own, PANEL // 2)
            for step in (first + (is_back * (PANEL - 1) ^ i) for i in range(PANEL)):
                other = pivots.shaped(m.batch, m.rows)[number, step]
                row = select(row == step, other, select(row == other, step, row))
            moves[is_back, own] = row
            for j, x in enumerate(lower):
                tile[is_back * (PANEL // 2) + j, own] = x
            k.barrier()
            with k.when((column < m.columns) & (column - first >= PANEL)):
                own_column = a.column(column)
                old = [own_column[first + i] for i in range(PANEL)]
                new = k.vars([own_column[source] for source in load_row(moves, 1)])
                for place, x in zip(load_row(moves, 0), old):
                    own_column[place] = x
                with k.when(column > first):
                    new.values = _solved(new.values, tile)
                for i, x in enumerate(new.values):
                    own_column[first + i] = x


@dataclass(frozen=True)
class BandUpdate(LlvmKernel):
    """A -= L U beyond a panel of LU, where L is the panel's columns and U its band."""

    matrices: Matrices

    def build(self, k: KernelBuilder) -> None:
        m = self.matrices
        start, array = k.arguments(reads=[U32], writes=[m.dtype])
        bands, groups = m.rows // PANEL - 1, ceil_div(m.columns - PANEL, _THREADS)
        with k.grid(bands * m.batch * groups, _THREADS) as block:
            (band, number, group), first = unravel(block, m.batch, groups), start[0]
            a = m.matrix(array, number)
            top = first + (band + 1) * PANEL
            left = first + PANEL + group * _THREADS
            with k.when((top < m.rows) & (left < m.columns)):
                own = a.column(minimum(left + k.thread, m.columns - 1))
                column = [own[top + i] for i in range(PANEL)]
                column = _less_band(k, column, a.at(top, first).transposed, own.at(first), by_rows=False)
                with k.when(left + k.thread < m.columns):
                    for i, x in enumerate(column):
                        own[top + i] = x
