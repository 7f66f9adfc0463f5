"""A few rows times a large row-major matrix on the CPU, which reads the matrix once and in order."""

from hlocc.codegen.writer import Reg
from hlocc.kernels.matmul.cpu.blocks import BlockEmitter
from hlocc.kernels.matmul.cpu.microkernel import Matrix, multiply_add


class StreamingEmitter(BlockEmitter):
    most_joined = 8  # the sums are kept in the result, and so many stay in the first-level cache

    def blocks(self, band: Reg, column: Reg, count: Reg) -> None:
        w, s, kernel = self.w, self.sizes, self.kernel
        lhs, rhs, result = self.in_batch(band)
        j = w.binary("mul", column, kernel.block_columns)
        rhs, result = rhs._replace(column=1).at(w, 0, j), result.at(w, 0, j)
        width = self.left(s.n, j, w.binary("mul", count, kernel.block_columns))
        terms = 8 if kernel.streamed_rows == 1 else 4
        whole = w.binary("and", s.k, -terms)
        w.loop(0, whole, lambda at, _: self.add_terms(lhs, rhs, result, at, terms, width), step=terms)
        w.loop(whole, s.k, lambda at, _: self.add_terms(lhs, rhs, result, at, 1, width))

    def add_terms(self, lhs: Matrix, rhs: Matrix, result: Matrix, first: Reg, terms: int, width: Reg) -> None:
        w, tile, rows = self.w, self.tile, range(self.kernel.streamed_rows)
        lhs, rhs, is_first = lhs.at(w, 0, first), rhs.at(w, first, 0), w.binary("icmp eq", first, 0)
        left = [[lhs.load(w, i, n, 0, tile.dtype) for n in range(terms)] for i in rows]

        def update(j: Reg, lanes: int) -> None:
            right = [rhs.load(w, n, j, lanes, tile.dtype) for n in range(terms)]
            for i in rows:
                total = w.select(is_first, 0, result.load(w, i, j, lanes, tile.dtype))
                for x, y in zip(left[i], right):
                    total = multiply_add(w, x, y, total)
                w.store(total, result.address(w, i, j), tile.dtype.itemsize)

        whole = w.binary("and", width, -tile.lanes)
        w.loop(0, whole, lambda j, _: update(j, tile.lanes), step=tile.lanes)
        w.loop(whole, width, lambda j, _: update(j, 0))
