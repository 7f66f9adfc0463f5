"""LU of large matrices: by panels if they are real, and else a column at a time. Leading axes are a batch."""

import numpy as np

from hlocc.ir import Instruction, Shape, dtypes, ops
from hlocc.ir.array import (
    Array,
    concatenate,
    for_loop,
    full,
    iota,
    is_nan,
    make,
    operands_of,
    pack,
    unpack,
    where,
)
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.matrices import columns_of, rows_of
from hlocc.kernels.linalg.triangular import PANEL, in_panels, require_panels
from hlocc.passes.context import Context


def _exchanged(x: Array, j: Array, other: Array) -> Array:
    """`x` with row j and, in each matrix, row `other` exchanged."""
    is_other = rows_of(x).eq(other)
    picked = where(is_other, x, 0).sum(-2, keepdims=True)
    return where(rows_of(x).eq(j), picked, where(is_other, x.at(-2, j), x))


def lu(op: ops.Lu, context: Context, a: Array) -> list[Array]:
    (rows, columns), count = a.dims[-2:], min(a.dims[-2:])
    if a.dtype.is_complex:
        factors, pivots = _lu_by_columns(a)
        return [factors, pivots, permutation(pivots, rows)]
    padded, width = in_panels(a) if columns > PANEL else (a, columns)
    numbers = iota(padded.dims[:-1], -1)
    factors, pivots, order = unpack(make(LuPanels(width, rows, count), padded, numbers, numbers))
    return [factors[..., :rows, :columns], pivots[..., :count], order[..., :rows]]


@ops.define("lu-panels", 3)
class LuPanels(ops.InternalOp):
    """The factors, pivots and order of the rows, `in_panels`. The last two start as the rows' numbers."""

    columns: int  # with the padding
    rows: int  # without it
    steps: int

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        a, pivots, order = operands
        require_panels(a, self.columns)
        require(pivots == order == Shape(dtypes.S32, a.dims[:-1]), "expected two numbers for each row")
        require(self.steps <= self.rows <= a.dims[-2], "there are too few rows")
        return Shape.tuple_of(operands)

    def decompose(self, inst: Instruction) -> Instruction:
        (a, numbers, _), rows, steps = operands_of(inst), self.rows, self.steps
        factors, pivots = _lu_by_columns(a[..., :rows, : steps if steps < rows else self.columns])
        factors = factors.pad([0, 0], [a.dims[-2] - rows, a.dims[-1] - factors.dims[-1]])
        padded = (
            concatenate([x, numbers[..., x.dims[-1] :]], -1) for x in (pivots, permutation(pivots, rows))
        )
        return pack([factors, *padded]).inst


def _lu_by_columns(a: Array) -> list[Array]:
    count = min(a.dims[-2:])
    pivots = full([*a.dims[:-2], count], 0, dtypes.S32)

    def step(j: Array, a: Array, pivots: Array) -> list[Array]:
        rows, columns = rows_of(a), columns_of(a)
        size = abs(a.at(-1, j).real) + abs(a.at(-1, j).imag)
        size = where(rows < j, -1, where(is_nan(size), np.inf, size))
        is_best = size.eq(size.reduce("maximum", -1, -2, keepdims=True))
        best = where(is_best, rows, a.dims[-2]).reduce("minimum", a.dims[-2], -2, keepdims=True)
        a = _exchanged(a, j, best)
        pivot = a.at(-1, j).at(-2, j)
        factors = a.at(-1, j) / where(pivot.eq(0), 1, pivot)
        eliminated = where(columns > j, a - factors * a.at(-2, j), factors)
        return [where((rows > j) & (columns >= j), eliminated, a), pivots.updated(-1, j, best[..., 0])]

    return for_loop(count, step, [a, pivots]) if a.size else [a, pivots]


def permutation(pivots: Array, size: int) -> Array:
    """The order of the rows after the exchanges that `lu` lists. Each row follows them back to where it came from."""
    count = pivots.dims[-1]

    def step(i: Array, order: Array, pivots: Array) -> list[Array]:
        j = count - 1 - i
        other = pivots.at(-1, j)
        return [where(order.eq(j), other, where(order.eq(other), j, order)), pivots]

    order = iota([*pivots.dims[:-1], size], -1)
    return for_loop(count, step, [order, pivots])[0] if pivots.size else order
