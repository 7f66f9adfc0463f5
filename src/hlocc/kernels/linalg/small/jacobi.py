"""Eigenvalues and singular values of small matrices by Jacobi's method. Leading axes are a batch.

It keeps W = A V and V, and rotates the columns of both alike. A round rotates half as many pairs as there are
columns, as in a round-robin tournament, and after a sweep of rounds every pair has met.
"""

from collections.abc import Sequence

import numpy as np

from hlocc.dsl import Integer, Value, any_lane, copysign, elementary, fma, select, sqrt
from hlocc.fusion.per_example.team import Team
from hlocc.ir import Shape, array, build, dtypes, ops
from hlocc.ir.array import Array, full, iota, make, unpack, where
from hlocc.ir.ops.base import ONE_OR_MORE
from hlocc.kernels.linalg.matrices import (
    diagonal,
    hermitian,
    identity,
    nan_unless,
    smallest_normal,
    squared,
)
from hlocc.kernels.linalg.small.numbers import Matrix, Number, Sum, choose
from hlocc.kernels.linalg.small.op import SmallOp, call

_MAX_SWEEPS = 30
_TYPICAL_SWEEPS = 6


def eigh(a: Array, lower: bool, ascending: bool) -> list[Array]:
    """The eigenvectors and eigenvalues of a Hermitian matrix, of which one triangle is read."""
    a, scale = _scaled(hermitian(a, lower))
    w, v = _rotated(a, is_hermitian=True)
    squares = squared(v).sum(-1)
    values, v = (v.conj() * w).real.sum(-1) / squares, _each_part(v, array.sqrt(squares)[..., None])
    values, v = _sorted("LT", values, [v]) if ascending else (values, v)
    return [nan_unless(scale < np.inf, x) for x in (v.mT, values * scale[..., None])]


def svd(a: Array, factors: ops.SvdFactors) -> list[Array]:
    """The singular values, and perhaps U and the adjoint of V."""
    m, n = a.dims[-2:]
    if m < n:
        values, *vectors = svd(a.mT, factors)
        return [values, *(x.mT for x in reversed(vectors))]
    a, scale = _scaled(a)
    w, v = _rotated(a, is_hermitian=False)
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


def _rotated(a: Array, is_hermitian: bool) -> list[Array]:
    """The columns of W and of V, as rows. Those of V are of length one but for the roundings of all rotations."""
    start = identity(full([*a.dims[:-2], a.dims[-1], a.dims[-1]], 0, a.dtype))
    return call(JacobiSweeps, a.mT, start, is_hermitian=is_hermitian)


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


@ops.define("jacobi-sweeps", ONE_OR_MORE)
class JacobiSweeps(SmallOp):
    """From the transposes of A and of the identity, those of W and V, with their rows in any order.

    A pair's rotation makes their 2 x 2 block of W*W diagonal, or for a Hermitian matrix that of V*W. A pair that
    has converged is left alone, so a matrix's result does not depend on its neighbours in the batch.
    """

    is_hermitian: bool
    changed = 2

    def meaning(self, *operands: Array) -> list[Array]:
        a = operands[0].mT
        if self.is_hermitian:
            v, _ = unpack(make(ops.Eigh(), a))
        else:
            _, _, adjoint = unpack(make(ops.Svd("reduced"), a))
            v = adjoint.conj().mT
        return [(a @ v).mT, v.mT]

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        columns, rows = dims[0]
        return _TYPICAL_SWEEPS * columns**2 * (4 * rows + 2 * columns)

    def apply(self, team: Team, *arrays: Matrix) -> None:
        k, (w, v), (n, length) = team.k, arrays, arrays[0].dims
        if n == 1:
            return
        with k.range(_MAX_SWEEPS):
            has_rotated = k.var(k.constant(False, dtypes.PRED, w.zero.real.lanes))
            for round_ in team.steps(n - 1 + n % 2):
                for pair, group in team.deal(0, n // 2, terms=length):
                    p, q = _opponents(n, round_, pair)
                    cosine, sine, is_coarse = _rotation(*self._block(group, w, v, p, q), self.is_hermitian)
                    has_rotated.value |= is_coarse & group.active
                    with k.when(any_lane(is_coarse)):
                        for matrix in w, v:
                            _rotate(group, matrix, p, q, cosine, sine)
                team.sync()
            k.leave_unless(team.anywhere(has_rotated.value))

    def _block(
        self, group: Team, w: Matrix, v: Matrix, p: Integer, q: Integer
    ) -> tuple[Value, Value, Number]:
        """A pair's two diagonal elements, and the one that couples them."""
        first, second, coupling = (Sum(group, w.zero) for _ in range(3))
        for i in group.each(0, w.dims[1]):
            wp, wq = w[p, i], w[q, i]
            vp, vq = (v[p, i], v[q, i]) if self.is_hermitian else (wp, wq)
            first.add(vp.conj(), wp)
            second.add(vq.conj(), wq)
            coupling.add(vp.conj(), wq)
            if self.is_hermitian:  # rounding makes V*W slightly skew, and only its Hermitian part can vanish
                coupling.add(wp.conj(), vq)
        totals = [each.total() for each in (first, second, coupling)]
        group.sync()
        return totals[0].real, totals[1].real, totals[2].map(lambda x: x * 0.5 if self.is_hermitian else x)


def _opponents(n: int, round_: Integer, pair: Integer) -> tuple[Integer, Integer]:
    """The columns stand in a circle of odd length, and a pair are equally far from the one at `round_`.

    That one meets the column that is left out of the circle, if there is one.
    """
    circle, distance = n - 1 + n % 2, pair + n % 2
    ahead, behind = (_wrapped(round_ + steps, circle) for steps in (distance, circle - distance))
    if n % 2:
        return ahead, behind
    if isinstance(distance, int):
        return ahead, behind if distance else circle
    return ahead, select(distance == 0, circle, behind)


def _wrapped(place: Integer, circle: int) -> Integer:
    return place % circle if isinstance(place, int) else select(place < circle, place, place - circle)


def _rotation(p: Value, q: Value, coupling: Number, is_hermitian: bool) -> tuple[Value, Number, Value]:
    """The cosine and sine that make [[p, coupling], [coupling*, q]] diagonal, and whether it is not so already."""
    epsilon, square = float(np.finfo(p.dtype.numpy).eps), coupling.squared()
    if is_hermitian:
        bound = epsilon * (abs(p) + abs(q)) + epsilon**2
        is_coarse = square > bound * bound
    else:
        is_coarse = square > p * q * (2 * epsilon) ** 2 + epsilon**4
    half = (q - p) * 0.5
    # The tangent is the coupling over this, which is the root of larger size of x x - 2 half x - square.
    root = half + copysign(sqrt(fma(half, half, square)), half)
    tangent = choose(is_coarse, coupling.map(lambda part: elementary("divide", part, root)), coupling.like(0))
    cosine = 1 / sqrt(tangent.squared() + 1)
    return cosine, tangent.map(lambda part: part * cosine), is_coarse


def _rotate(group: Team, matrix: Matrix, p: Integer, q: Integer, cosine: Value, sine: Number) -> None:
    for i in group.each(0, matrix.dims[1]):
        x, y = matrix[p, i], matrix[q, i]
        matrix[p, i] = x.map(lambda part: part * cosine).plus_product(-sine.conj(), y)
        matrix[q, i] = y.map(lambda part: part * cosine).plus_product(sine, x)
