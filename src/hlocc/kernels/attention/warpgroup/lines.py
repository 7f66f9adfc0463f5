"""The lines that a block owns: how a quad of threads reads one, and writes its result."""

from typing import NamedTuple

from hlocc.dsl import Condition, Ref, Value, iota, minimum, select, select_each, to_storage, vector
from hlocc.dsl.hopper import PIECE, QUAD, STEP
from hlocc.intmath import round_up
from hlocc.ir.dtypes import U16, U32
from hlocc.kernels.attention.form import DEPTH, Matrix, Product
from hlocc.kernels.attention.point import Point


class Piece(NamedTuple):
    depth: Value
    elements: Value  # anything, unless it is inside
    is_inside: Condition


class Line(NamedTuple):
    """A row or a key. One past the end of its axis repeats the last, and stores nothing."""

    number: Value  # in its block
    point: Point
    exists: Condition

    def pieces(self, matrix: Matrix) -> list[Piece]:
        """This thread's share of the line, up to the end of a product's last step."""
        pieces = []
        for first in range(0, round_up(matrix.depth, STEP), QUAD * PIECE):
            depth = read = self.point.k.lane % QUAD * PIECE + first
            if not (is_whole := first + QUAD * PIECE <= matrix.depth):
                read = minimum(depth, matrix.depth - PIECE)
            elements = self.point.at({DEPTH: iota(read, PIECE)}).value(matrix.element)
            pieces.append(Piece(depth, elements.splat(PIECE), is_whole or depth < matrix.depth))
        return pieces

    def store(self, product: Product, sums: list[Value], result: Ref) -> None:
        """Writes this thread's sums of the line, which are two neighbours in each piece."""
        k, point, position = self.point.k, self.point, product.position
        pairs = (vector(sums[n : n + 2]) for n in range(0, product.factor.depth // QUAD, 2))
        runs, first, step = [to_storage(pair, result.dtype) for pair in pairs], k.lane % QUAD * 2, PIECE
        is_contiguous = position.stride(DEPTH) == 1 and point.is_aligned(position, 4)
        if is_contiguous and result.dtype.bits == 16 and len(runs) % 2 == 0:
            runs, step = self._exchanged(runs), 2 * PIECE
            first += (k.lane & 1) * (PIECE - 2)
        with k.when(self.exists):
            for n, run in enumerate(runs):
                if is_contiguous:
                    line = result.raw.at(point.at({DEPTH: first}).position(position))
                    line.vectors(run.lanes, aligned=True)[n * step] = run
                    continue
                for lane, element in enumerate(run):
                    result.raw[point.at({DEPTH: first + (n * step + lane)}).position(position)] = element

    def _exchanged(self, pairs: list[Value]) -> list[Value]:
        """Runs of four from pairs, by a trade with the next lane, so that a quad's store fills a sector of memory."""
        k, words, runs = self.point.k, [pair.bitcast(U32) for pair in pairs], []
        is_odd = k.lane & 1 != 0
        for left, right in zip(words[::2], words[1::2]):
            other = k.shuffle_xor(select(is_odd, left, right), 1)
            runs.append(vector(select_each(is_odd, [other, right], [left, other])).bitcast(U16))
        return runs
