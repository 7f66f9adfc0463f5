"""Eigenvalues and singular values by Jacobi's method. Leading axes are a batch.

A round rotates column i with column n / 2 + i, for all i at once, and then seats the columns anew as in a
round-robin tournament. After a sweep of n - 1 rounds every pair has met, and all are back in their seats.
"""

from collections.abc import Callable, Sequence

import numpy as np

from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import (
    Array,
    concatenate,
    constant,
    copysign,
    for_loop,
    full,
    iota,
    make,
    operands_of,
    pack,
    sqrt,
    unpack,
    where,
    while_loop,
)
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.columns import fits_registers
from hlocc.kernels.linalg.decompositions import householder_product, qr
from hlocc.kernels.linalg.matrices import (
    columns_of,
    diagonal,
    identity,
    largest,
    rows_of,
    smallest_normal,
    squared,
)
from hlocc.kernels.linalg.triangular import require_panels

MAX_SWEEPS = 30


def eigh(a: Array, lower: bool, ascending: bool) -> list[Array]:
    """The eigenvectors and eigenvalues of a Hermitian matrix, of which one triangle is read."""
    n = a.dims[-1]
    if not a.size:
        return [a, full(a.dims[:-1], 0, a.real.dtype)]
    rows, columns = rows_of(a), columns_of(a)
    a = where(rows > columns if lower else rows < columns, a, a.conj().mT)
    a = where(rows.eq(columns), a.real.astype(a.dtype), a)
    scale = largest(a, -2, -1)
    a = (a / scale.astype(a.dtype)).pad([0, 0], [n % 2] * 2)
    if _has_kernel(a):
        product, v = unpack(make(JacobiSweeps(is_symmetric=True), a))
        w = (v * product).sum(-2) / squared(v).sum(-2)
    else:
        a, v = _two_sided(a)
        w = diagonal(a.real)
    v, w = _nan_unless_finite(v[..., :n, :n], scale), w[..., :n] * scale[..., 0]
    return _sorted("LT", w, [v])[::-1] if ascending else [v, w]


def svd(a: Array, complete: bool) -> list[Array]:
    """The singular values, U and the adjoint of V. `complete` makes both factors square."""
    m, n = a.dims[-2:]
    if m < n:
        values, u, vt = svd(a.mT, complete)
        return [values, vt.mT, u.mT]
    scale = largest(a, -2, -1)
    a = (a / scale.astype(a.dtype)).pad([0], [n % 2])
    a, v = unpack(make(JacobiSweeps(is_symmetric=False), a)) if _has_kernel(a) else _one_sided(a)
    values, a, v = _sorted("GT", sqrt(squared(a).sum(-2))[..., :n], [a[..., :n], v[..., :n, :n]])
    # The columns are now orthogonal. QR normalizes them, and finds directions for those that are zero.
    packed, taus = qr(a)
    extra = m - n if complete else 0
    flips = (diagonal(packed).real < 0).pad([0], [extra], False)[..., None, :]
    u = householder_product(packed.pad([0], [extra]), taus)
    return [values * scale[..., 0], where(flips, -u, u), _nan_unless_finite(v.conj().mT, scale)]


@ops.define("jacobi-sweeps", 1)
class JacobiSweeps(ops.InternalOp):
    """A V and V, for the product V of the rotations that make the columns of A V orthogonal, or V'A V diagonal.

    A is small and real, with an even number of columns and no element above 1.
    """

    is_symmetric: bool

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        [a] = operands
        require_panels(a, 0)
        *batch, m, n = a.dims
        require(
            n % 2 == 0 and (m == n or not self.is_symmetric), "expected pairs of columns, and as many rows"
        )
        return Shape.tuple_of([a, Shape(a.dtype, (*batch, n, n))])

    def decompose(self, inst: Instruction) -> Instruction:
        [a] = operands_of(inst)
        if not self.is_symmetric:
            return pack(_one_sided(a)).inst
        _, v = _two_sided(a)
        return pack([a @ v, v]).inst


def _has_kernel(a: Array) -> bool:
    m, n = a.dims[-2:]
    return a.size > 0 and fits_registers(m + n, n, a.dtype)


def _nan_unless_finite(x: Array, scale: Array) -> Array:
    """No rotation touches the vectors of a matrix that is not finite, and they must not pass for an answer."""
    return where(scale < np.inf, x, np.nan)


def _two_sided(a: Array) -> list[Array]:
    """V'A V, which is diagonal, and V."""
    h = a.dims[-1] // 2

    def is_coarse(a: Array) -> Array:
        outside = where(rows_of(a).eq(columns_of(a)), 0, squared(a)).sum(-2, -1, keepdims=True)
        return outside > squared(a).sum(-2, -1, keepdims=True) * _epsilon(a) ** 2

    def round_(a: Array, v: Array) -> list[Array]:
        rotate = _rotation(
            diagonal(a[..., :h, :h]).real, diagonal(a[..., h:, h:]).real, diagonal(a[..., :h, h:])
        )
        a = where(abs(rows_of(a) - columns_of(a)).eq(h), 0, rotate(rotate(a).conj().mT))
        return [_reseated(_reseated(a, -1), -2), _reseated(rotate(v), -1)]

    return _sweeps(is_coarse, round_, a)


def _one_sided(a: Array) -> list[Array]:
    """A V, whose columns are orthogonal, and V."""
    h = a.dims[-1] // 2

    def is_coarse(a: Array) -> Array:
        norms, epsilon = squared(a).sum(-2, keepdims=True), _epsilon(a)
        products = where(rows_of(norms.mT).eq(columns_of(a)), 0, squared(a.conj().mT @ a))
        return products > norms * norms.mT * (4 * epsilon) ** 2 + epsilon**4

    def round_(a: Array, v: Array) -> list[Array]:
        left, right = a[..., :h], a[..., h:]
        rotate = _rotation(squared(left).sum(-2), squared(right).sum(-2), (left.conj() * right).sum(-2))
        return [_reseated(rotate(x), -1) for x in (a, v)]

    return _sweeps(is_coarse, round_, a)


def _epsilon(a: Array) -> float:
    return float(np.finfo(a.dtype.numpy).eps)


def _sweeps(is_coarse: Callable[[Array], Array], round_: Callable[..., list[Array]], a: Array) -> list[Array]:
    """`a` once it has converged, and the product of the rotations."""
    n = a.dims[-1]

    def unfinished(count: Array, a: Array, _: Array) -> Array:
        return is_coarse(a).reduce("or", False, *range(a.rank)) & (count < MAX_SWEEPS)

    def sweep(count: Array, *state: Array) -> list[Array]:
        return [count + 1, *for_loop(n - 1, lambda _, a, v: round_(a, v), state)]

    start = identity(full([*a.dims[:-2], n, n], 0, a.dtype))
    return while_loop(unfinished, sweep, [full((), 0, dtypes.S32), a, start])[1:]


def _rotation(p: Array, q: Array, coupling: Array) -> Callable[[Array], Array]:
    """Applies to pairs of columns the rotations that make each [[p, coupling], [coupling*, q]] diagonal."""
    size, dtype, h = abs(coupling), coupling.dtype, p.dims[-1]
    negligible = size < smallest_normal(size)  # the phase of a denormal is not of length one
    cotangent = (q - p) / (2 * size)
    tangent = where(
        negligible, 0, copysign(1 / (abs(cotangent) + sqrt(1 + cotangent * cotangent)), cotangent)
    )
    c = (1 / sqrt(1 + tangent * tangent)).astype(dtype)[..., None, :]
    s = c * (tangent.astype(dtype) * where(negligible, 1, coupling / size.astype(dtype)))[..., None, :]
    return lambda x: concatenate(
        [x[..., :h] * c - x[..., h:] * s.conj(), x[..., :h] * s + x[..., h:] * c], -1
    )


def next_seats(n: int) -> list[int]:
    """For each of an even number of seats, that from which its next column comes."""
    h = n // 2
    return [0, h, *range(1, h - 1), *range(h + 1, n), h - 1] if h > 1 else [0, 1]


def _reseated(x: Array, axis: int) -> Array:
    return x.take(constant(next_seats(x.dims[axis]), dtypes.S32), axis)


def _sorted(direction: ops.Direction, values: Array, matrices: Sequence[Array]) -> list[Array]:
    """The values in order, and then the matrices with their columns in that order."""
    shapes = [Shape(values.dtype)] * 2 + [Shape(dtypes.S32)] * 2
    before = build.trace("before", shapes, lambda x, y, *_: build.compare(direction, x, y))
    order = iota([values.size]).reshape(values.dims)
    values, order = unpack(make(ops.Sort(values.rank - 1, to_apply=before, is_stable=True), values, order))
    return [values, *(x.mT.reshape([values.size, x.dims[-2]]).take(order).mT for x in matrices)]
