"""Cholesky and triangular solve: halved into matrix products, down to blocks.

A real block has a kernel. A complex one is a loop over its rows.
"""

import numpy as np

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, dtypes
from hlocc.passes.expand.arrays import Array, concatenate, for_loop, iota, make, operands_of, sqrt, where

_BLOCK = 64
_FORWARD = {"left_side": True, "lower": True, "transpose_a": "NO_TRANSPOSE"}


def as_matrices(x: Array, square: bool = True) -> Array:
    """`x` in a type to compute in."""
    if x.rank < 2 or (square and x.dims[-1] != x.dims[-2]) or x.dtype.kind not in ("float", "complex"):
        raise InvalidProgramError(f"expected {'square ' * square}float matrices, found {x.inst.shape}")
    return x.astype(dtypes.F32) if x.dtype.bits < 32 else x


def rows_of(x: Array) -> Array:
    """Row numbers, which broadcast against the matrices `x`."""
    return iota([x.dims[-2], 1])


def columns_of(x: Array) -> Array:
    return iota([x.dims[-1]])


def _half(n: int) -> int:
    return _BLOCK * -(-n // (2 * _BLOCK))


def _has_kernel(a: Array) -> bool:
    return a.dtype in (dtypes.F32, dtypes.F64) and a.dims[-1] <= _BLOCK


def cholesky(inst: Instruction) -> Array | None:
    if inst.attrs["lower"] and _has_kernel(Array(inst)) and inst.shape.size:
        return None
    a, lower = as_matrices(Array(inst.operands[0])), inst.attrs["lower"]
    if not a.size:
        return a.astype(inst.dtype)
    factor = _factor(a if lower else a.mT)
    # As in XLA, a matrix that is not positive definite gives NaN throughout.
    sound = (rows_of(a).ne(columns_of(a)) | (factor.real > 0)).reduce("and", True, -2, -1, keepdims=True)
    factor = where(sound, factor, complex(np.nan, np.nan) if a.dtype.is_complex else np.nan)
    return (factor if lower else factor.mT).astype(inst.dtype)


def _factor(a: Array) -> Array:
    """The lower factor, from the lower triangle."""
    n = a.dims[-1]
    if _has_kernel(a):
        return make("cholesky", a, lower=True)
    if n > _BLOCK:
        h = _half(n)
        top = _factor(a[..., :h, :h])
        side = _substitute(top.conj(), a[..., h:, :h].mT, False).mT
        bottom = _factor(a[..., h:, h:] - side @ side.conj().mT)
        return concatenate([top.pad([0], [n - h]), concatenate([side, bottom], -1)], -2)

    def column(j: Array, factor: Array) -> list[Array]:
        known = where(columns_of(factor) < j, factor * factor.at(-2, j).conj(), 0)
        rest = factor.at(-1, j) - known.sum(-1, keepdims=True)
        pivot = sqrt(rest.at(-2, j).real).astype(a.dtype)
        rest = where(rows_of(factor) > j, rest / pivot, where(rows_of(factor).eq(j), pivot, 0))
        return [factor.updated(-1, j, rest)]

    return for_loop(n, column, [a])[0]


def triangular_solve(inst: Instruction) -> Array | None:
    a, b = operands_of(inst)
    if inst.attrs.items() >= _FORWARD.items() and _has_kernel(a) and b.size:
        return None
    a, b, attrs = as_matrices(a), as_matrices(b, square=False), inst.attrs
    left, mode = attrs["left_side"], attrs["transpose_a"]
    if not b.size:
        return b.astype(inst.dtype)
    # x a = b is a' x' = b', and an upper triangle read backwards is a lower one.
    transposed = (mode != "NO_TRANSPOSE") == left
    a, b = a.conj() if mode == "ADJOINT" else a, b if left else b.mT
    a, backwards = a.mT if transposed else a, attrs["lower"] == transposed
    if backwards:
        a = make("reverse", a, dimensions=(a.rank - 2, a.rank - 1))
        b = make("reverse", b, dimensions=(b.rank - 2,))
    x = _substitute(a, b, attrs["unit_diagonal"])
    x = make("reverse", x, dimensions=(x.rank - 2,)) if backwards else x
    return (x if left else x.mT).astype(inst.dtype)


def _substitute(a: Array, b: Array, unit_diagonal: bool) -> Array:
    """Solves a x = b, reading only the lower triangle."""
    n = a.dims[-1]
    if _has_kernel(a):
        return make("triangular-solve", a, b, unit_diagonal=unit_diagonal, **_FORWARD)
    if n > _BLOCK:
        h = _half(n)
        top = _substitute(a[..., :h, :h], b[..., :h, :], unit_diagonal)
        bottom = _substitute(a[..., h:, h:], b[..., h:, :] - a[..., h:, :h] @ top, unit_diagonal)
        return concatenate([top, bottom], -2)

    def row(i: Array, a: Array, x: Array) -> list[Array]:
        weights = a.at(-2, i).mT
        rest = x.at(-2, i) - where(rows_of(x) < i, weights * x, 0).sum(-2, keepdims=True)
        return [a, x.updated(-2, i, rest if unit_diagonal else rest / weights.at(-2, i))]

    return for_loop(n, row, [a, b])[1]
