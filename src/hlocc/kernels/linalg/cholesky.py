"""Cholesky factors of real matrices: a small one in one step, and a large one by panels.

The kernels here are the CPU's. A GPU's is in `bands`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np

from hlocc.dsl import KernelBuilder, Ref, Value, clamp, fma, select, sqrt
from hlocc.intmath import round_up
from hlocc.ir import DType, Instruction
from hlocc.ir.dtypes import PRED, U32
from hlocc.kernels.linalg.bands import CholeskyStep
from hlocc.kernels.linalg.panels import BlockRow, TrailingUpdate
from hlocc.kernels.linalg.triangular import PANEL, CholeskyPanels, Matrices
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Tensor

_CPU_LANES = 8


def lower_cholesky(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    *batch, size, _ = inst.dims
    return b.launch(Cholesky(prod(batch), size, inst.dtype), operands, b.results).writes


def lower_cholesky_panels(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    m = Matrices.of(inst.operands[0].shape, inst.op_as(CholeskyPanels).columns)
    if b.target.is_gpu:
        factor = b.results[0]
        [rest] = b.update(CholeskyStep(m), [b.constant(np.uint32(0))], operands, [factor])
        for first in range(PANEL, m.rows, PANEL):
            rest, factor = b.update(CholeskyStep(m), [b.constant(np.uint32(first))], [rest, factor])
        return [factor]
    for first in range(0, m.rows, PANEL):
        start = b.constant(np.uint32(first))
        operands = b.update(DiagonalBlock(m), [start], operands)
        if first + PANEL < m.rows:
            operands = b.update(BlockRow(m, is_cholesky=True), [start], operands)
            operands = b.update(TrailingUpdate(m, is_cholesky=True), [start], operands)
    return operands


@dataclass(frozen=True)
class Cholesky(LlvmKernel):
    """Reads lower triangles and writes their lower factors, or NaN for a matrix that is not positive definite."""

    batch: int
    size: int
    dtype: DType

    def build(self, k: KernelBuilder) -> None:
        n = self.size
        source, result = (x.shaped(self.batch, n, n) for x in k.arguments([self.dtype], [self.dtype]))
        with k.items(self.batch, work=n**3) as number:
            upper, is_definite = _factor(k, source.row(number).transposed, n)
            with k.range(n * n) as place:
                i, j = divmod(place, n)
                result[number, i, j] = select(is_definite, select(i >= j, upper(j, i), 0), math.nan)


@dataclass(frozen=True)
class DiagonalBlock(LlvmKernel):
    """Replaces the upper triangle of a panel's diagonal block with its Cholesky factor."""

    matrices: Matrices

    def build(self, k: KernelBuilder) -> None:
        m = self.matrices
        start, array = k.arguments(reads=[U32], writes=[m.dtype])
        with k.items(m.batch, work=PANEL**3) as number:
            block = m.matrix(array, number).at(start[0], start[0])
            upper, _ = _factor(k, block, PANEL)
            with k.range(PANEL * PANEL) as place:
                i, j = divmod(place, PANEL)
                block[i, j] = upper(i, j)


def _factor(k: KernelBuilder, source: Ref, n: int) -> tuple[Callable[[Value, Value], Value], Value]:
    """The upper Cholesky factor of an upper triangle, by row and column, and whether that is positive definite.

    A step takes multiples of its row from those below. Rows are scaled only when they are read.
    """
    pitch = round_up(n, _CPU_LANES)
    a, roots = k.shared(source.dtype, n * pitch).shaped(n, pitch), k.shared(source.dtype, n)
    with k.range(n * pitch) as place:
        i, c = divmod(place, pitch)
        a[i, c] = source[i, clamp(c, i, n - 1)]
    is_definite = k.var(k.constant(True, PRED))
    with k.range(n) as j:
        pivot = a[j, j]
        is_definite.value &= pivot > 0
        roots[j] = sqrt(pivot)
        with k.range(j + 1, n) as i:
            factor, rows = a[j, i] / pivot, a.vectors(_CPU_LANES)
            with k.range(i & -_CPU_LANES, n, _CPU_LANES) as c:
                rows[i, c] = fma(-factor, rows[j, c], rows[i, c])
    return lambda i, c: select(i == c, roots[i], a[i, c] / roots[i]), is_definite.value
