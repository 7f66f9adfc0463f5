"""Small formulas on batches of matrices, which the methods share."""

from collections.abc import Callable

import numpy as np

from hlocc.ir import ops
from hlocc.ir.array import Array, complex_, full, iota, is_finite, make, stack, where


def rows_of(x: Array) -> Array:
    """Row numbers, which broadcast against the matrices `x`."""
    return iota([x.dims[-2], 1])


def columns_of(x: Array) -> Array:
    return iota([x.dims[-1]])


def identity(x: Array) -> Array:
    return rows_of(x).eq(columns_of(x)).astype(x.dtype).broadcast(x.dims)


def diagonal(x: Array) -> Array:
    *batch, rows, columns = x.dims
    return x.reshape([*batch, rows * columns])[..., :: columns + 1][..., : min(rows, columns)]


def squared(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if x.dtype.is_complex else x * x


def smallest_normal(x: Array) -> float:
    return float(np.finfo(x.dtype.numpy).tiny)


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype.numpy).eps)


def largest(x: Array, *axes: int) -> Array:
    """A scale that keeps sums of squares from overflowing or vanishing."""
    return abs(x).reduce("maximum", smallest_normal(x), *axes, keepdims=True)


def columns_at(x: Array, first: Array, width: int) -> Array:
    """`width` columns, from one that is known only at run time."""
    corner = [full((), 0, first.dtype)] * (x.rank - 1)
    return make(ops.DynamicSlice((*x.dims[:-1], width)), x, *corner, first)


def interleaved(x: Array) -> Array:
    """`x` as libraries store it: a complex number is a last axis of two."""
    return stack([x.real, x.imag]) if x.dtype.is_complex else x


def deinterleaved(x: Array) -> Array:
    return complex_(x[..., 0], x[..., 1])


def hermitian(a: Array, lower: bool) -> Array:
    """The whole matrix, given one triangle."""
    rows, columns = rows_of(a), columns_of(a)
    whole = where(rows > columns if lower else rows < columns, a, a.conj().mT)
    return where(rows.eq(columns), a.real.astype(a.dtype), whole)


def finite_part(a: Array) -> tuple[Array, Array]:
    """The matrices with zeros for those that are not finite, on which an iteration may not end, and which are."""
    is_sound = (is_finite(a.real) & is_finite(a.imag)).reduce("and", True, -2, -1)
    return where(is_sound[..., None, None], a, 0), is_sound


def nan_unless(is_sound: Array, x: Array) -> Array:
    """`x` with NaN throughout for each matrix of the batch that is not sound."""
    nan = complex(np.nan, np.nan) if x.dtype.is_complex else np.nan
    return where(is_sound.broadcast(x.dims, range(is_sound.rank)), x, nan)


def solved_forward(
    op: ops.TriangularSolve, a: Array, b: Array, substitute: Callable[[Array, Array], Array]
) -> Array:
    """Any triangular solve, by a function that solves a x = b for a lower triangle.

    x a = b is a' x' = b', and an upper triangle read backwards is a lower one.
    """
    transposed = (op.transpose_a != "NO_TRANSPOSE") == op.left_side
    a, b = a.conj() if op.transpose_a == "ADJOINT" else a, b if op.left_side else b.mT
    a, backwards = a.mT if transposed else a, op.lower == transposed
    x = substitute(a.flip(-2, -1), b.flip(-2)).flip(-2) if backwards else substitute(a, b)
    return x if op.left_side else x.mT
