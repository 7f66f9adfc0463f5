"""The CPU's kernels that blocked LU and Cholesky share. Both work in place, a panel of columns at a time.

Each kernel's first argument holds the row and column at which its panel starts, so one kernel serves all panels.
Every element loses its terms one by one and in order, whichever kernel takes them, so equal rows cancel exactly.
"""

from dataclasses import dataclass

from hlocc.dsl import KernelBuilder, Ref, fma, unravel
from hlocc.ir.dtypes import U32
from hlocc.kernels.linalg.solve import substitute
from hlocc.kernels.linalg.triangular import PANEL, Matrices
from hlocc.plan.spec import LlvmKernel


@dataclass(frozen=True)
class BlockRow(LlvmKernel):
    """Solves for the rows of U to the right of the diagonal block. For LU it first exchanges rows by the pivots."""

    matrices: Matrices
    is_cholesky: bool

    def build(self, k: KernelBuilder) -> None:
        m = self.matrices
        start, *pivots, array = k.arguments(reads=[U32] if self.is_cholesky else [U32, U32], writes=[m.dtype])
        lanes = m.vector_lanes(k.target, cpu_registers=2)
        groups = m.columns // lanes
        with k.items(m.batch * groups, work=PANEL * PANEL * lanes // 8) as item:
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
                substitute(k, lower, rows, rows, PANEL, height=4, unit_diagonal=not self.is_cholesky)


@dataclass(frozen=True)
class TrailingUpdate(LlvmKernel):
    """A -= L U beyond the panel, where L is the panel's columns and U its rows. For Cholesky, L is U transposed.

    An item is a column of tiles, which share their part of U.
    """

    matrices: Matrices
    is_cholesky: bool

    def build(self, k: KernelBuilder) -> None:
        m, target = self.matrices, k.target
        start, array = k.arguments(reads=[U32], writes=[m.dtype])
        lanes = m.vector_lanes(target, cpu_registers=2)
        height = 8 if target.registers >= 32 else 4
        down, across = m.rows // PANEL, m.columns // lanes
        with k.items(m.batch * down * across, work=PANEL * lanes) as item:
            number, band, group = unravel(item, down, across)
            a, first = m.matrix(array, number), start[0]
            top, left, beyond = band.to(U32) * PANEL, group.to(U32) * lanes, first + PANEL
            leftmost = top if self.is_cholesky else beyond
            with k.when((top >= beyond) & (left >= leftmost)), k.range(top, top + PANEL, height) as row:
                lower = a.at(first, row).transposed if self.is_cholesky else a.at(row, first)
                columns = a.column(left).vectors(lanes, aligned=True)
                self._update_tile(k, columns.at(row), lower, columns.at(first), height)

    def _update_tile(self, k: KernelBuilder, tile: Ref, lower: Ref, upper: Ref, height: int) -> None:
        sums = k.vars([tile[i] for i in range(height)])
        with k.range(PANEL) as term:
            right = upper[term]
            sums.values = [fma(-lower[i, term], right, total) for i, total in enumerate(sums.values)]
        for i, total in enumerate(sums.values):
            tile[i] = total
