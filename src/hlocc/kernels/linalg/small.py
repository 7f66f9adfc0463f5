"""Householder QR and Jacobi's method for batches of small real matrices, each in the registers of one team."""

from dataclasses import dataclass
from itertools import pairwise
from math import prod

import numpy as np

from hlocc.dsl import KernelBuilder, Value, copysign, fma, maximum, select, sqrt
from hlocc.ir import DType, Instruction
from hlocc.ir.dtypes import PRED
from hlocc.kernels.linalg.columns import Column, Matrix, Team, identity_column, teams
from hlocc.kernels.linalg.jacobi import MAX_SWEEPS, JacobiSweeps, next_seats
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Tensor


def lower_qr(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    return b.launch(SmallQr(*_sizes(inst)), operands, b.results).writes


def lower_householder_product(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    spec = SmallHouseholderProduct(*_sizes(inst), reflectors=inst.operands[1].dims[-1])
    return b.launch(spec, operands, b.results).writes


def lower_jacobi(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    spec = SmallJacobi(*_sizes(inst), is_symmetric=inst.op_as(JacobiSweeps).is_symmetric)
    return b.launch(spec, operands, b.results).writes


def _sizes(inst: Instruction) -> tuple[int, int, int, DType]:
    *batch, rows, columns = inst.operands[0].dims
    return prod(batch), rows, columns, inst.operands[0].dtype


@dataclass(frozen=True)
class _SmallMatrices(LlvmKernel):
    batch: int
    rows: int
    columns: int
    dtype: DType


def _reflected(team: Team, x: Column, v: Column, tau: Value) -> Column:
    """(1 - tau v v') x."""
    weight = -tau * team.dot(v, x)
    return [fma(weight, direction, element) for direction, element in zip(v, x)]


class SmallQr(_SmallMatrices):
    """LAPACK's geqrf. Each step finishes the first column in registers, and moves the others one place left."""

    def build(self, k: KernelBuilder) -> None:
        m, n, steps = self.rows, self.columns, min(self.rows, self.columns)
        source, result, scales = k.arguments([self.dtype], [self.dtype] * 2)
        with teams(k, self.batch, m, n, self.dtype) as team:
            given, rows = Matrix(team, source, m, n).fetch(), team.row_numbers(m)
            packed, taus = Matrix(team, result, m, n), Matrix(team, scales, 1, steps)
            a = [k.vars(given[j]) for j in range(n)]
            with k.range(steps) as j:
                first = a[0].values
                x = [select(row >= j, element, 0) for row, element in zip(rows, first)]
                # Scaling keeps the squares from overflowing or vanishing.
                scale = maximum(team.largest(x), float(np.finfo(self.dtype.numpy).tiny))
                x = [element / scale for element in x]
                head = team.sum([select(row == j, element, 0) for row, element in zip(rows, x)])
                tail = [select(row > j, element, 0) for row, element in zip(rows, x)]
                rest = team.dot(tail, tail)
                beta, is_done = -copysign(sqrt(fma(head, head, rest)), head), rest == 0
                tau, divisor = select(is_done, 0, (beta - head) / beta), select(is_done, 1, head - beta)
                v = [select(row == j, 1, element / divisor) for row, element in zip(rows, tail)]
                packed[j] = [
                    select(row > j, below, select((row == j) & ~is_done, beta * scale, above))
                    for row, above, below in zip(rows, first, v)
                ]
                taus[j] = [tau]
                for left, right in pairwise(a):
                    left.values = _reflected(team, right.values, v, tau)
            for column in range(steps, n):
                packed[column] = a[column - steps].values
            packed.flush()
            taus.flush()


@dataclass(frozen=True)
class SmallHouseholderProduct(_SmallMatrices):
    """LAPACK's orgqr: applies the reflectors to the identity, the last one first."""

    reflectors: int

    def build(self, k: KernelBuilder) -> None:
        m, n = self.rows, self.columns
        source, scales, result = k.arguments([self.dtype] * 2, [self.dtype])
        with teams(k, self.batch, m, n, self.dtype) as team:
            packed, taus = (
                Matrix(team, source, m, n).fetch(),
                Matrix(team, scales, 1, self.reflectors).fetch(),
            )
            q = [k.vars(identity_column(team, m, j, self.dtype)) for j in range(n)]
            with k.range(self.reflectors) as step:
                j = self.reflectors - 1 - step
                v = [
                    select(row > j, x, select(row == j, x.like(1), 0))
                    for row, x in zip(team.row_numbers(m), packed[j])
                ]
                tau = team.sum(taus[j])
                for column in q:
                    column.values = _reflected(team, column.values, v, tau)
            _write(Matrix(team, result, m, n), [column.values for column in q])


@dataclass(frozen=True)
class SmallJacobi(_SmallMatrices):
    """The kernel of `JacobiSweeps`. It keeps W = A V and V, and rotates the columns of both alike.

    A pair's rotation makes their 2 x 2 block of W'W diagonal, or for a symmetric matrix that of V'W. A pair that
    has converged is left alone, so a matrix's result does not depend on its neighbours in the batch.
    """

    is_symmetric: bool

    def build(self, k: KernelBuilder) -> None:
        m, n = self.rows, self.columns
        source, *results = k.arguments([self.dtype], [self.dtype] * 2)
        with teams(k, self.batch, m + n, n, self.dtype) as team:
            a = Matrix(team, source, m, n).fetch()
            w = [k.vars(a[j]) for j in range(n)]
            v = [k.vars(identity_column(team, n, j, self.dtype)) for j in range(n)]
            with k.range(MAX_SWEEPS):
                has_rotated = k.var(k.constant(False, PRED, team.layout.matrix_lanes))
                with k.range(n - 1):
                    ws, vs = ([column.values for column in matrix] for matrix in (w, v))
                    for p, q in enumerate(range(n // 2, n)):
                        c, s, is_coarse = self._rotation(team, ws[p], ws[q], vs[p], vs[q])
                        has_rotated.value |= is_coarse
                        for columns in ws, vs:
                            pairs = list(zip(columns[p], columns[q]))
                            columns[p] = [fma(c, x, -s * y) for x, y in pairs]
                            columns[q] = [fma(s, x, c * y) for x, y in pairs]
                    for seat, old_seat in enumerate(next_seats(n)):
                        w[seat].values, v[seat].values = ws[old_seat], vs[old_seat]
                k.leave_unless(team.anywhere(has_rotated.value))
            _write(Matrix(team, results[0], m, n), [column.values for column in w])
            _write(Matrix(team, results[1], n, n), [column.values for column in v])

    def _rotation(
        self, team: Team, wp: Column, wq: Column, vp: Column, vq: Column
    ) -> tuple[Value, Value, Value]:
        """The cosine and sine for a pair of columns, and whether it needs rotating at all."""
        epsilon = float(np.finfo(self.dtype.numpy).eps)
        if (
            self.is_symmetric
        ):  # rounding makes V'W slightly unsymmetric, and only its symmetric part can vanish
            p, q, coupling = team.dot(vp, wp), team.dot(vq, wq), 0.5 * team.dot(vp + vq, wq + wp)
            is_coarse = abs(coupling) > epsilon * (abs(p) + abs(q)) + epsilon**2
        else:
            p, q, coupling = team.dot(wp, wp), team.dot(wq, wq), team.dot(wp, wq)
            is_coarse = coupling * coupling > p * q * (2 * epsilon) ** 2 + epsilon**4
        cotangent = (q - p) / (2 * coupling)
        tangent = copysign(1 / (abs(cotangent) + sqrt(fma(cotangent, cotangent, 1))), cotangent)
        tangent = select(is_coarse, tangent, 0)
        cosine = 1 / sqrt(fma(tangent, tangent, 1))
        return cosine, cosine * tangent, is_coarse


def _write(matrix: Matrix, columns: list[Column]) -> None:
    for j, column in enumerate(columns):
        matrix[j] = column
    matrix.flush()
