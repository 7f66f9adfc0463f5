"""Cholesky and triangular solve: halved into matrix products, down to blocks.

A real block has kernels of its own, and may be large. A complex one is a loop over its rows.
"""

from math import prod
from typing import NamedTuple

from hlocc.dsl import Ref, Value
from hlocc.intmath import ceil_div, round_up
from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, concatenate, for_loop, make, operands_of, sqrt, where
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.matrices import columns_of, diagonal, nan_unless, rows_of, solved_forward
from hlocc.passes.context import Context
from hlocc.targets import Target

PANEL = 32  # columns
_BLOCK = 64
_MAX_SIZE_BY_PANELS = 2048
_MAX_SIZE_SOLVED_ON_CPU = 1024
_MIN_SOLVED_BY_BANDS = 256  # right-hand sides, in the whole batch
_MAX_BYTES_IN_REGISTERS = 4096  # of a column
_MAX_BYTES_BY_BANDS = 1024  # of a column, since PANEL of the triangle's must fit shared memory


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


def fits_block(rows: int, dtype: DType) -> bool:
    """Whether the registers of a GPU's block hold a panel."""
    return dtype in (dtypes.F32, dtypes.F64) and rows * dtype.itemsize <= _MAX_BYTES_IN_REGISTERS


def require_panels(a: Shape, columns: int) -> None:
    require(a.rank >= 2 and a.dtype in (dtypes.F32, dtypes.F64), "expected f32 or f64 matrices")
    require(columns <= a.dims[-1], "the rows are shorter than `columns`")


@ops.define("cholesky-panels", 1)
class CholeskyPanels(ops.InternalOp):
    """The upper factor, from the upper triangle. What lies below it is anything. Both are `in_panels`."""

    columns: int  # with the padding

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        require_panels(operands[0], self.columns)
        require(operands[0].dims[-2] == self.columns and self.columns % PANEL == 0, "expected whole panels")
        return operands[0]

    def decompose(self, inst: Instruction) -> Instruction:
        [a], columns = operands_of(inst), self.columns
        return make(ops.Cholesky(lower=False), a[..., :columns]).pad([0], [a.dims[-1] - columns]).inst


@ops.define("solve-panels", 2)
class SolvePanels(ops.InternalOp):
    """Forward substitution with the transpose of an upper triangle, which is padded to whole panels."""

    unit_diagonal: bool
    by_bands: bool = False  # which kernel: that for many columns, or that for few

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        a, b = operands
        require_panels(b, 0)
        size = round_up(b.dims[-2], PANEL)
        require(
            a == Shape(b.dtype, (*b.dims[:-2], size, size)), "the triangles do not fit the right-hand sides"
        )
        return b

    def decompose(self, inst: Instruction) -> Instruction:
        (a, b), n = operands_of(inst), inst.dims[-2]
        return make(_forward_substitution(self.unit_diagonal), a[..., :n, :n].mT, b).inst


def _forward_substitution(unit_diagonal: bool) -> ops.TriangularSolve:
    return ops.TriangularSolve(left_side=True, lower=True, unit_diagonal=unit_diagonal)


def _half(n: int) -> int:
    return _BLOCK * ceil_div(n, 2 * _BLOCK)


def _has_kernel(a: Array, largest: int = _BLOCK) -> bool:
    return a.dtype in (dtypes.F32, dtypes.F64) and a.dims[-1] <= largest


def in_panels(a: Array) -> tuple[Array, int]:
    """Padded with zeros to whole panels, and how many columns those have.

    Rows may be longer still, since rows that are a power of two apart crowd each other out of caches.
    """
    rows, columns = (round_up(size, PANEL) for size in a.dims[-2:])
    pitch = columns if columns % (4 * PANEL) else columns + PANEL // 2
    return a.pad([0, 0], [rows - a.dims[-2], pitch - a.dims[-1]]), columns


def cholesky(op: ops.Cholesky, context: Context, a: Array) -> list[Array] | None:
    on_gpu = context.target.is_gpu
    if op.lower and not on_gpu and _has_kernel(a):
        return None
    factor = _factor(a if op.lower else a.mT, on_gpu)
    # As in XLA, a matrix that is not positive definite gives NaN throughout.
    factor = nan_unless((diagonal(factor).real > 0).reduce("and", True, -1), factor)
    return [factor if op.lower else factor.mT]


def _factor(a: Array, on_gpu: bool) -> Array:
    """The lower factor, from the lower triangle."""
    n = a.dims[-1]
    if not on_gpu and _has_kernel(a):
        return make(ops.Cholesky(lower=True), a)
    if _has_kernel(a, _MAX_SIZE_BY_PANELS):
        padded, columns = in_panels(a.mT)
        padded = where(rows_of(padded).eq(columns_of(padded)) & (rows_of(padded) >= n), 1, padded)
        upper = make(CholeskyPanels(columns), padded)
        return where(rows_of(a) >= columns_of(a), upper[..., :n, :n].mT, 0)
    if n > _BLOCK:
        h = _half(n)
        top = _factor(a[..., :h, :h], on_gpu)
        side = _substitute(top.conj(), a[..., h:, :h].mT, False, on_gpu).mT
        bottom = _factor(a[..., h:, h:] - side @ side.conj().mT, on_gpu)
        return concatenate([top.pad([0], [n - h]), concatenate([side, bottom], -1)], -2)

    def column(j: Array, factor: Array) -> list[Array]:
        known = where(columns_of(factor) < j, factor * factor.at(-2, j).conj(), 0)
        rest = factor.at(-1, j) - known.sum(-1, keepdims=True)
        pivot = sqrt(rest.at(-2, j).real).astype(a.dtype)
        rest = where(rows_of(factor) > j, rest / pivot, where(rows_of(factor).eq(j), pivot, 0))
        return [factor.updated(-1, j, rest)]

    return for_loop(n, column, [a])[0]


def _has_solver(a: Array, on_gpu: bool) -> bool:
    return _has_kernel(a, _BLOCK if on_gpu else _MAX_SIZE_SOLVED_ON_CPU)


def solve(op: ops.TriangularSolve, context: Context, a: Array, b: Array) -> list[Array] | None:
    on_gpu = context.target.is_gpu
    if op == _forward_substitution(op.unit_diagonal) and _has_solver(a, on_gpu):
        return None
    return [solved_forward(op, a, b, lambda a, b: _substitute(a, b, op.unit_diagonal, on_gpu))]


def _substitute(a: Array, b: Array, unit_diagonal: bool, on_gpu: bool) -> Array:
    """Solves a x = b, reading only the lower triangle."""
    n = a.dims[-1]
    if _has_solver(a, on_gpu):
        return make(_forward_substitution(unit_diagonal), a, b)
    by_bands = b.dims[-1] >= PANEL // 2 and b.size // n >= _MIN_SOLVED_BY_BANDS
    largest = _MAX_BYTES_BY_BANDS // a.dtype.itemsize if by_bands else _MAX_SIZE_BY_PANELS
    if on_gpu and _has_kernel(a, largest):
        return make(SolvePanels(unit_diagonal, by_bands), a.mT.pad([0, 0], [-n % PANEL] * 2), b)
    if n > _BLOCK:
        h = _half(n)
        top = _substitute(a[..., :h, :h], b[..., :h, :], unit_diagonal, on_gpu)
        bottom = _substitute(a[..., h:, h:], b[..., h:, :] - a[..., h:, :h] @ top, unit_diagonal, on_gpu)
        return concatenate([top, bottom], -2)

    def row(i: Array, a: Array, x: Array) -> list[Array]:
        weights = a.at(-2, i).mT
        rest = x.at(-2, i) - where(rows_of(x) < i, weights * x, 0).sum(-2, keepdims=True)
        return [a, x.updated(-2, i, rest if unit_diagonal else rest / weights.at(-2, i))]

    return for_loop(n, row, [a, b])[1]
