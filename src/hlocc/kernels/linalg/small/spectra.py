"""Eigenvalues and singular values of small matrices, from the routines of a team. Leading axes are a batch."""

from collections.abc import Sequence

import numpy as np

from hlocc.ir import Shape, array, build, dtypes, ops
from hlocc.ir.array import Array, concatenate, full, iota, make, unpack, where
from hlocc.kernels.linalg.matrices import (
    diagonal,
    hermitian,
    identity,
    nan_unless,
    smallest_normal,
    squared,
)
from hlocc.kernels.linalg.small.jacobi import JacobiSweeps
from hlocc.kernels.linalg.small.op import call
from hlocc.kernels.linalg.small.tridiagonal import SmallQl, SmallTridiagonal, SmallTridiagonalBasis


def eigh(a: Array, lower: bool, ascending: bool) -> list[Array]:
    """The eigenvectors and eigenvalues of a Hermitian matrix, of which one triangle is read."""
    a, scale = _scaled(hermitian(a, lower))
    v, values = (identity(a), a.real[..., 0]) if a.dims[-1] == 1 else _diagonalized(a)
    values, v = _sorted("LT", values, [v.mT]) if ascending else (values, v.mT)
    return [nan_unless(scale < np.inf, x) for x in (v.mT, values * scale[..., None])]


def _diagonalized(a: Array) -> list[Array]:
    """The eigenvectors and eigenvalues in any order."""
    n = a.dims[-1]
    packed, taus = call(SmallTridiagonal, a)
    middle, beside = diagonal(packed.real), diagonal(packed.real[..., 1:, :]).pad([0], [1])
    [q] = call(SmallTridiagonalBasis, identity(a), packed, taus)
    if not a.dtype.is_complex:
        return call(SmallQl, q, middle, beside)[:2]
    # The rotations are real, so they treat both parts alike.
    parts, values, _ = call(SmallQl, concatenate([q.real, q.imag], -2), middle, beside)
    return [array.complex_(parts[..., :n, :], parts[..., n:, :]), values]


def svd(a: Array, factors: ops.SvdFactors) -> list[Array]:
    """The singular values, and perhaps U and the adjoint of V."""
    m, n = a.dims[-2:]
    if m < n:
        values, *vectors = svd(a.mT, factors)
        return [values, *(x.mT for x in reversed(vectors))]
    a, scale = _scaled(a)
    w, v = call(JacobiSweeps, a.mT, identity(a[..., :n, :]))
    # The rows of V are of length one but for the roundings of all rotations.
    norms = array.sqrt(squared(v).sum(-1))
    values, w, v = _sorted("GT", array.sqrt(squared(w).sum(-1)) / norms, [w, _each_part(v, norms[..., None])])
    results = [values * scale[..., None]]
    if factors != "none":
        # The columns of W are orthogonal. QR normalizes them, and finds directions for those that are zero.
        packed, taus = unpack(make(ops.Qr(), w.mT))
        extra = m - n if factors == "complete" else 0
        flips = (diagonal(packed).real < 0).pad([0], [extra], False)[..., None, :]
        u = make(ops.HouseholderProduct(), packed.pad([0], [extra]), taus)
        results += [where(flips, -u, u), v.conj()]
    return [nan_unless(scale < np.inf, x) for x in results]


def _scaled(a: Array) -> tuple[Array, Array]:
    """The matrices with each part of an element below 2, and the divisor of each, which is a power of two."""
    sizes = array.maximum(abs(a.real), abs(a.imag)) if a.dtype.is_complex else abs(a)
    largest = sizes.reduce("maximum", smallest_normal(a), -2, -1)
    scale = (largest.bits() & full((), np.inf, largest.dtype).bits()).view(largest.dtype)
    return _each_part(a, scale[..., None, None]), scale


def _each_part(x: Array, divisor: Array) -> Array:
    """`x` over real numbers."""
    return array.complex_(x.real / divisor, x.imag / divisor) if x.dtype.is_complex else x / divisor


def _sorted(direction: ops.Direction, values: Array, matrices: Sequence[Array]) -> list[Array]:
    """The values in order, and then the matrices with their rows in that order."""
    shapes = [Shape(values.dtype)] * 2 + [Shape(dtypes.S32)] * 2
    before = build.trace("before", shapes, lambda x, y, *_: build.compare(direction, x, y))
    axis = values.rank - 1
    values, order = unpack(
        make(ops.Sort(axis, to_apply=before, is_stable=True), values, iota(values.dims, -1))
    )

    def in_order(x: Array) -> Array:
        gather = ops.Gather(
            (*(1,) * values.rank, x.dims[-1]),
            offset_dims=(axis + 1,),
            collapsed_slice_dims=(axis,),
            start_index_map=(axis,),
            operand_batching_dims=tuple(range(axis)),
            start_indices_batching_dims=tuple(range(axis)),
            index_vector_dim=values.rank,
        )
        return make(gather, x, order)

    return [values, *map(in_order, matrices)]
