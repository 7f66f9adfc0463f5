"""A small Hermitian matrix made tridiagonal by a team, and that made diagonal by the implicit QL method."""

from collections.abc import Sequence

import numpy as np

from hlocc.dsl import Integer, Value, add, copysign, elementary, fma, minimum, select, select_each, sqrt
from hlocc.fusion.per_example.team import LocalArray, Team
from hlocc.ir import ops
from hlocc.ir.array import Array, full, make, unpack, where
from hlocc.ir.dtypes import U32
from hlocc.ir.ops.base import ONE_OR_MORE
from hlocc.kernels.linalg.matrices import columns_of, rows_of
from hlocc.kernels.linalg.small.householder import make_reflector, reflect
from hlocc.kernels.linalg.small.numbers import Matrix, Number, Sum, inverse_root
from hlocc.kernels.linalg.small.op import SmallOp
from hlocc.kernels.linalg.spectral import packed_tridiagonal

_MAX_SWEEPS = 30  # for each eigenvalue
_TYPICAL_SWEEPS = 3


@ops.define("small-tridiagonal", ONE_OR_MORE)
class SmallTridiagonal(SmallOp):
    """As LAPACK's sytrd, from a whole Hermitian matrix: the lower triangle with the reflectors, and their taus."""

    def meaning(self, *operands: Array) -> list[Array]:
        packed, _, _, taus = packed_tridiagonal(operands[0], lower=True)
        return [packed, taus]

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        return dims[0][0] ** 3

    def apply(self, team: Team, *arrays: Matrix) -> None:
        k, (whole, taus) = team.k, arrays
        a = whole.without_first_row()
        for j in team.steps(a.dims[0]):
            tau = make_reflector(team, a, j)
            team.sync()
            beta = a[j, j]
            team.sync()
            with k.when(team.is_first):
                a[j, j] = beta.like(1)
            team.sync()
            _reflect_both_sides(team, a, j, tau, w=taus)
            with k.when(team.is_first):
                a[j, j], taus[j] = beta, tau
        team.sync()


def _reflect_both_sides(team: Team, a: Matrix, j: Integer, tau: Number, w: Matrix) -> None:
    """Takes v w* + w v* from the square right of v, which is column `j` from row `j` on. It overwrites `w` there."""
    alone, rows = Team(team.k), a.dims[0]
    overlap = team.k.vars(a.zero.parts)
    for i in team.each(j, rows):
        product = Sum(alone, a.zero)
        for term in alone.each(j, rows):
            product.add(a[i, term + 1], a[term, j])
        w[i] = x = tau * product.total()
        overlap.values = Number(overlap.values).plus_product(x.conj(), a[i, j]).parts
    weight = (tau * Number(team.reduce(overlap.values, add))).map(lambda part: part * -0.5)
    for i in team.each(j, rows):
        w[i] = w[i].plus_product(weight, a[i, j])
    team.sync()
    for i in team.each(j, rows):
        own_v, own_w = -a[i, j], -w[i]
        for term in alone.each(j, rows):
            updated = a[i, term + 1].plus_product(own_v, w[term].conj())
            a[i, term + 1] = updated.plus_product(own_w, a[term, j].conj())
    team.sync()


@ops.define("small-tridiagonal-basis", ONE_OR_MORE)
class SmallTridiagonalBasis(SmallOp):
    """As LAPACK's orgtr: from the identity and the results of `small-tridiagonal`, the product of the reflectors."""

    def meaning(self, *operands: Array) -> list[Array]:
        _, packed, taus = operands
        return [make(ops.HouseholderProduct(), packed[..., :-1].pad([1], [0]), taus.pad([1], [0]))]

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        return dims[0][0] ** 3

    def apply(self, team: Team, *arrays: Matrix) -> None:
        q, packed, taus = arrays
        for step in team.steps(taus.dims[0]):
            j = taus.dims[0] - 1 - step
            reflect(team, packed.without_first_row(), j, taus[j], q.without_first_row(), first_column=j + 1)


@ops.define("small-ql", ONE_OR_MORE)
class SmallQl(SmallOp):
    """From Q and the two diagonals of T: Q times the eigenvectors of T, its eigenvalues in any order, and anything.

    All are real, the largest element of T is near one, and the diagonal beside its main one ends in a zero.
    """

    changed = 3

    def meaning(self, *operands: Array) -> list[Array]:
        q, middle, beside = operands
        square = full([*middle.dims, middle.dims[-1]], 0, q.dtype)
        depth = rows_of(square) - columns_of(square)
        lower = where(depth.eq(0), middle[..., None, :], where(depth.eq(1), beside[..., None, :], square))
        vectors, values = unpack(make(ops.Eigh(lower=True), lower))
        return [q @ vectors, values, beside]

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        rows, columns = dims[0]
        return 2 * _TYPICAL_SWEEPS * rows * columns**2

    def apply(self, team: Team, *arrays: Matrix) -> None:
        q, d, e = (matrix.planes[0] for matrix in arrays)
        for top in team.steps(d.dims[0] - 1):
            with team.k.range(_MAX_SWEEPS):
                bottom = _end_of_block(team, d, e, top)
                team.k.leave_unless(team.anywhere(bottom > top))
                _sweep(team, q, d, e, top, bottom)


def _end_of_block(team: Team, d: LocalArray, e: LocalArray, top: Integer) -> Value:
    """The first row from `top` on that is not coupled to the next."""
    k, last = team.k, d.dims[0] - 1
    epsilon, bottom = float(np.finfo(d.memory.dtype.numpy).eps), k.var(k.constant(last, U32, d.lanes))
    for i in team.each(top, last):
        is_coupled = abs(e[i]) > fma(abs(d[i]) + abs(d[i + 1]), epsilon / 2, epsilon**2)
        bottom.value = select(is_coupled, bottom.value, minimum(bottom.value, i))
    return team.reduce([bottom.value], lambda xs, ys: [minimum(xs[0], ys[0])])[0]


def _sweep(team: Team, q: LocalArray, d: LocalArray, e: LocalArray, top: Integer, bottom: Value) -> None:
    """Chases a bulge from `bottom` up to `top`. The examples of a wave walk all rows together, and skip the others."""
    k, last, one = team.k, d.dims[0] - 1, d.constant(1)
    shift = _wilkinson_shift(d[top], d[top + 1], e[top])
    state, below = k.vars([one, one, d.constant(0), d[bottom] - shift]), k.var(d[last])
    with k.range(last - top) as step:
        i = last - 1 - step
        is_inside, above, coupling = bottom > i, d[i], e[i]
        team.sync()
        (cosine, sine, *rest), diagonal, length = _chased(state.values, above, below.value, coupling)
        state.values = select_each(is_inside, [cosine, sine, *rest], state.values)
        with k.when(team.is_first):
            d[i + 1] = select(is_inside, diagonal, below.value)
            e[i + 1] = select(is_inside, select(bottom > i + 1, length, 0), e[i + 1])
        below.value, cosine, sine = above, select(is_inside, cosine, 1), select(is_inside, sine, 0)
        for row in team.each(0, q.dims[0]):
            x, y = q[row, i], q[row, i + 1]
            q[row, i], q[row, i + 1] = fma(cosine, x, -sine * y), fma(sine, x, cosine * y)
    _, _, debt, coupling = state.values
    with k.when(team.is_first):
        d[top], e[top] = below.value - debt, select(bottom > top, coupling, 0)
    team.sync()


def _wilkinson_shift(first: Value, second: Value, coupling: Value) -> Value:
    """The eigenvalue of a 2 x 2 block that is nearer to its first element."""
    half, square = (second - first) * 0.5, coupling * coupling
    return first - elementary("divide", square, half + copysign(sqrt(fma(half, half, square)), half))


def _chased(
    state: Sequence[Value], above: Value, below: Value, coupling: Value
) -> tuple[list[Value], Value, Value]:
    """The state after one more rotation, and the two elements that it makes final.

    The state is the last rotation, what the next diagonal element still owes, and the element that takes the bulge.
    """
    cosine, sine, debt, pivot = state
    bulge, kept, info = sine * coupling, cosine * coupling, np.finfo(above.dtype.numpy)
    square = fma(bulge, bulge, pivot * pivot)
    is_negligible, inverse = square < float(info.tiny / info.eps), inverse_root(square)
    cosine, sine = select(is_negligible, 1, pivot * inverse), select(is_negligible, 0, bulge * inverse)
    below -= debt
    mixed = fma(above - below, sine, 2 * cosine * kept)
    length = select(is_negligible, 0, square * inverse)
    return [cosine, sine, sine * mixed, fma(cosine, mixed, -kept)], fma(sine, mixed, below), length
