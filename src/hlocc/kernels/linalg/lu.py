"""Blocked LU with partial pivoting: factor a panel, solve for the block row, update the trailing matrix."""

import math
from dataclasses import dataclass

import numpy as np

from hlocc.dsl import (
    BLOCK,
    KernelBuilder,
    Ref,
    Value,
    fma,
    iota,
    isnan,
    minimum,
    reduce_lanes,
    reduce_team,
    select,
    select_each,
    vector,
)
from hlocc.intmath import ceil_div, next_power_of_two, round_up
from hlocc.ir import Instruction
from hlocc.ir.dtypes import U32
from hlocc.kernels.linalg.bands import BandUpdate, PivotedBand
from hlocc.kernels.linalg.elimination import LuPanels
from hlocc.kernels.linalg.lu_in_registers import RegisterPanel, better_pivot
from hlocc.kernels.linalg.panels import BlockRow, TrailingUpdate
from hlocc.kernels.linalg.triangular import PANEL, Matrices, fits_block
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Tensor

_MAX_SHARED_BYTES = 24 << 10
_GPU_LOADS_IN_FLIGHT = 8


def lower_lu(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op, (a, pivots, order) = inst.op_as(LuPanels), operands
    m = Matrices.of(inst.operands[0].shape, op.columns)
    panel = PivotedPanel(m, op.rows, op.steps)
    for first in range(0, op.steps, PANEL):
        start = b.constant(np.uint32(first))
        height = min(max(next_power_of_two(m.rows - first), BLOCK), m.rows)
        if b.target.is_gpu and m.columns > PANEL and fits_block(height, m.dtype):
            a, pivots, order = b.update(
                RegisterPanel(m, op.rows, op.steps, height), [start], [a, pivots, order]
            )
        else:
            scratch = [b.scratch(m.dtype, m.batch * PANEL * panel.height)] if panel.has_scratch else []
            a, pivots, order = b.update(panel, [start], [a, pivots, order], scratch)
        if m.columns > PANEL:
            band = PivotedBand(m) if b.target.is_gpu else BlockRow(m, is_cholesky=False)
            [a] = b.update(band, [start, pivots], [a])
        if first + PANEL < op.steps:
            update = BandUpdate(m) if b.target.is_gpu else TrailingUpdate(m, is_cholesky=False)
            [a] = b.update(update, [start], [a])
    return [a, pivots, order]


@dataclass(frozen=True)
class PivotedPanel(LlvmKernel):
    """Factors a panel by Crout's method, in one block. Updates the matrices, the pivots and the order of the rows.

    It works on a column-major copy, in shared memory or in a scratch array. The rows that are final go to `top`.
    """

    matrices: Matrices
    rows: int  # without the padding
    steps: int  # of all panels together

    @property
    def width(self) -> int:
        return min(self.matrices.columns, PANEL)

    @property
    def height(self) -> int:
        """The pitch of the copy, in which columns must not be a power of two apart."""
        return round_up(self.rows, 8) if self.rows <= PANEL else round_up(self.rows, PANEL) + 8

    @property
    def has_scratch(self) -> bool:
        return self.width * self.height * self.matrices.dtype.itemsize > _MAX_SHARED_BYTES

    def build(self, k: KernelBuilder) -> None:
        m, width, target = self.matrices, self.width, k.target
        writes = [m.dtype, U32, U32, m.dtype] if self.has_scratch else [m.dtype, U32, U32]
        start, array, pivots, order, *scratch = k.arguments([U32], writes, aliased=range(1, 1 + len(writes)))
        lanes = min(m.vector_lanes(target, cpu_registers=4), 8 if self.rows <= PANEL else PANEL)
        waves = next_power_of_two(ceil_div(self.rows, lanes * target.wave_size))
        threads = min(waves * target.wave_size, 2 * BLOCK)
        with k.items(m.batch, work=self.rows * width**2, team=threads, threads=threads) as number:
            first, size = start[0], width * self.height
            rows, steps = self.rows - first, minimum(self.steps - first, width)
            pivots, order = (x.shaped(m.batch, m.rows).row(number).at(first) for x in (pivots, order))
            panel = m.matrix(array, number).at(first, first)
            a = (scratch[0].at(number * size) if scratch else k.shared(m.dtype, size)).strided(1, self.height)
            top = k.shared(m.dtype, width * width).shaped(width, width)
            pieces = panel.vectors(math.gcd(m.pitch, width, 16 // m.dtype.itemsize), aligned=True)

            with k.strided((rows + lanes - 1) & -lanes) as i:
                row = [x for j in range(0, width, pieces.lanes) for x in pieces[minimum(i, rows - 1), j]]
                for column, element in enumerate(row):
                    a[i, column] = element
            k.barrier()
            with k.range(steps) as j:
                best = _update_column(k, a.vectors(lanes, aligned=True), top, j, rows)
                with k.strided(width) as c:
                    top[j, c], a[best, c] = a[best, c], a[j, c]
                with k.when(k.is_first_thread):
                    pivots[j] = best + first
                    order[j], order[best] = order[best], order[j]
                k.barrier()
                divisor = select(top[j, j] == 0, 1, top[j, j])
                with k.strided(0, rows, lanes) as i:
                    a.vectors(lanes, aligned=True)[i, j] /= divisor
                with k.strided(j + 1, width) as c:
                    rest = k.var(top[j, c])
                    with k.range(j) as term:
                        rest.value = fma(-top[j, term], top[term, c], rest.value)
                    top[j, c] = rest.value
                k.barrier()
            with k.strided(steps, rows) as i:
                row = [a[i, column] for column in range(width)]
                for column in range(0, width, pieces.lanes):
                    pieces[i, column] = vector(row[column : column + pieces.lanes])
            with k.strided(steps * width) as place:
                panel[divmod(place, width)] = top[divmod(place, width)]


def _update_column(k: KernelBuilder, a: Ref, top: Ref, j: Value, rows: Value) -> Value:
    """Takes the earlier columns' terms from column `j`, and gives the row of its pivot.

    That is the first row from `j` on whose element is largest, or a NaN.
    """
    unrolled = _GPU_LOADS_IN_FLIGHT if k.target.is_gpu else 1
    leader = k.vars([k.constant(-1, a.dtype, a.lanes), k.constant(0, U32, a.lanes)])
    with k.strided(0, rows, a.lanes) as i:
        rest = k.var(a[i, j])
        with k.range(0, j, unrolled) as group:
            for later in range(unrolled):
                term = minimum(group + later, j - 1) if later else group
                less = fma(-top[term, j], a[i, term], rest.value)
                rest.value = select(later == 0 or group + later < j, less, rest.value)
        a[i, j] = rest.value
        size, row = select(isnan(rest.value), math.inf, abs(rest.value)), iota(i, a.lanes)
        wins = (row - j < rows - j) & (size > leader[0].value)
        leader.values = select_each(wins, [size, row], leader.values)
    return reduce_team(k, reduce_lanes(leader.values, better_pivot), better_pivot, k.threads)[1]
