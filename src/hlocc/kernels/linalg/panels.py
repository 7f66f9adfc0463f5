"""The kernels that blocked LU and Cholesky share. Both work in place, a panel of columns at a time.

Each kernel's first argument holds the row and column at which its panel starts, so one kernel serves all panels.
Every element loses its terms one by one and in order, whichever kernel takes them, so equal rows cancel exactly.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from hlocc.dsl import KernelBuilder, Ref, Value, fma, unravel
from hlocc.intmath import round_down
from hlocc.ir import DType, Shape
from hlocc.ir.dtypes import U32
from hlocc.kernels.linalg.solve import substitute
from hlocc.kernels.linalg.triangular import PANEL
from hlocc.plan.spec import LlvmKernel
from hlocc.targets import Target


class Matrices(NamedTuple):
    """A batch of matrices. If they have several panels, they are padded to whole ones."""

    batch: int
    rows: int
    columns: int
    pitch: int  # from one row to the next
    dtype: DType

    @staticmethod
    def of(shape: Shape, columns: int) -> "Matrices":
        *batch, rows, pitch = shape.dims
        return Matrices(prod(batch), rows, columns, pitch, shape.dtype)

    def matrix(self, array: Ref, number: Value) -> Ref:
        return array.shaped(self.batch, self.rows, self.pitch).row(number)

    def vector_lanes(self, target: Target, cpu_registers: int) -> int:
        """The elements of one 16-byte load on a GPU, or of a few registers on the CPU."""
        size = 16 if target.is_gpu else cpu_registers * target.vector_bytes
        return min(size // self.dtype.itemsize, PANEL)


@dataclass(frozen=True)
class BlockRow(LlvmKernel):
    """Solves for the rows of U to the right of the diagonal block. For LU it first exchanges rows by the pivots."""

    matrices: Matrices
    is_cholesky: bool

    def build(self, k: KernelBuilder) -> None:
        m = self.matrices
        start, *pivots, array = k.arguments(reads=[U32] if self.is_cholesky else [U32, U32], writes=[m.dtype])
        lanes = 1 if k.target.is_gpu else m.vector_lanes(k.target, cpu_registers=2)
        groups = m.columns // lanes
        with k.items(m.batch * groups, work=PANEL * PANEL * lanes // 8, threads=64) as item:
            number, group = divmod(item, groups)
            a, first, column = m.matrix(array, number), start[0], group.to(U32) * lanes
            own = a.column(column).vectors(lanes)
            if not self.is_cholesky:
                chosen = pivots[0].shaped(m.batch, m.rows).row(number)
                with k.when(column - first >= PANEL), k.range(first, first + PANEL) as row:
                    own[row], own[chosen[row]] = own[chosen[row]], own[row]
            with k.when(column >= first + PANEL):
                block, rows = a.at(first, first), own.at(first)
                lower = block.transposed if self.is_cholesky else block
                height = 64 // m.dtype.itemsize if k.target.is_gpu else 4
                substitute(k, lower, rows, rows, PANEL, height, unit_diagonal=not self.is_cholesky)


@dataclass(frozen=True)
class TrailingUpdate(LlvmKernel):
    """A -= L U beyond the panel, where L is the panel's columns and U its rows. For Cholesky, L is U transposed.

    A GPU's thread takes one tile of A. The CPU takes a column of tiles, which share their part of U.
    """

    matrices: Matrices
    is_cholesky: bool

    def build(self, k: KernelBuilder) -> None:
        m, target = self.matrices, k.target
        start, array = k.arguments(reads=[U32], writes=[m.dtype])
        lanes = m.vector_lanes(target, cpu_registers=2)
        height = 8 if target.is_gpu or target.registers >= 32 else 4
        rows = height if target.is_gpu else PANEL
        down, across = m.rows // rows, m.columns // lanes
        with k.items(m.batch * down * across, work=rows * lanes) as item:
            number, band, group = unravel(item, down, across)
            a, first = m.matrix(array, number), start[0]
            top, left, beyond = band.to(U32) * rows, group.to(U32) * lanes, first + PANEL
            leftmost = top & -PANEL if self.is_cholesky else beyond
            with k.when((top >= beyond) & (left >= leftmost)), k.range(top, top + rows, height) as row:
                lower = a.at(first, row).transposed if self.is_cholesky else a.at(row, first)
                columns = a.column(left).vectors(lanes, aligned=True)
                self._update_tile(k, columns.at(row), lower, columns.at(first), height)

    def _update_tile(self, k: KernelBuilder, tile: Ref, lower: Ref, upper: Ref, height: int) -> None:
        run = tile.lanes if k.target.is_gpu else 1  # elements of L that one load takes
        lower = lower.vectors(run, aligned=True).with_reused_loads()
        sums = k.vars([tile[i] for i in range(height)])
        with k.range(0, PANEL, run) as term:
            for later in range(run):
                right = upper[term + later]
                for i in range(height):
                    if self.is_cholesky:  # neighbours in memory run down L's columns
                        factor = lower[round_down(i, run), term + later][i % run]
                    else:
                        factor = lower[i, term][later]
                    sums[i].value = fma(-factor, right, sums[i].value)
        for i, total in enumerate(sums.values):
            tile[i] = total
