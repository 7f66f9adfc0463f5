"""A small Hermitian matrix made tridiagonal by a team, and that made diagonal by the implicit QL method."""

from collections.abc import Sequence

import numpy as np

from hlocc.dsl import Integer, Value, copysign, elementary, fma, minimum, select, select_each, sqrt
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
            beta, tau = k.vars(a.zero.parts), k.vars(a.zero.parts)
            with team.first_wave() as wave:
                tau.values = make_reflector(wave, a, j).parts
                with k.when(wave.is_first):
                    beta.values, a[j, j] = a[j, j].parts, a.zero.like(1)
            _reflect_both_sides(team, a, j, Number(tau.values), w=taus)
            with k.when(team.is_first):
                a[j, j], taus[j] = Number(beta.values), Number(tau.values)
        team.sync()


def _reflect_both_sides(team: Team, a: Matrix, j: Integer, tau: Number, w: Matrix) -> None:
    """Takes v w* + w v* from the square right of v, which is column `j` from row `j` on. It overwrites `w` there.

    Only the first wave needs `tau`.
    """
    rows = a.dims[0]
    for i, group in team.deal(j, rows, terms=rows):
        product = Sum(group, a.zero)
        for term in group.each(j, rows):
            product.add(a[i, term + 1], a[term, j])
        total = product.total()
        with team.k.when(group.is_first):
            w[i] = total
    team.sync()
    with team.first_wave() as wave:
        overlap = Sum(wave, a.zero)
        for i in wave.each(j, rows):
            overlap.add((tau * w[i]).conj(), a[i, j])
        weight = (tau * overlap.total()).map(lambda part: part * -0.5)
        for i in wave.each(j, rows):
            w[i] = (tau * w[i]).plus_product(weight, a[i, j])
    for i, group in team.deal(j, rows, terms=rows):
        own_v, own_w = -a[i, j], -w[i]
        for term in group.each(j, rows):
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
        with team.first_wave() as wave:
            for top in wave.steps(d.dims[0] - 1):
                with wave.k.range(_MAX_SWEEPS):
                    bottom = _end_of_block(wave, d, e, top)
                    wave.k.leave_unless(wave.anywhere(bottom > top))
                    _sweep(wave, q, d, e, top, bottom)


def _end_of_block(team: Team, d: LocalArray, e: LocalArray, top: Integer) -> Value:
    """The first row from `top` on that is not coupled to the next."""
    k, last = team.k, d.dims[0] - 1
    epsilon, bottom = float(np.finfo(d.memory.dtype.numpy).eps), k.var(k.constant(last, U32, d.lanes))
    for i in team.each(top, last):
        is_coupled = abs(e[i]) > fma(abs(d[i]) + abs(d[i + 1]), epsilon / 2, epsilon**2)
        bottom.value = select(is_coupled, bottom.value, minimum(bottom.value, i))
    return team.reduce([bottom.value], lambda xs, ys: [minimum(xs[0], ys[0])])[0]


def _sweep(team: Team, q: LocalArray, d: LocalArray, e: LocalArray, top: Integer, bottom: Value) -> None:
    """Chases a bulge from `bottom` up to `top`. The examples of a wave walk all rows together, and skip the others.

    Each rotation waits for the last, so a row of T is loaded a step ahead and only arithmetic is in that chain.
    """
    k, last, one = team.k, d.dims[0] - 1, d.constant(1)
    shift = _wilkinson_shift(d[top], d[top + 1], e[top])
    state = k.vars([one, one, d.constant(0), d[bottom] - shift])
    rows = k.vars([d[last - 1], e[last - 1], d[last], e[last]])
    with k.range(last - top) as step:
        i = last - 1 - step
        is_inside, ahead, (above, coupling, below, next_coupling) = bottom > i, minimum(i - 1, i), rows.values
        rows.values = [d[ahead], e[ahead], above, coupling]
        team.sync()
        (cosine, sine, *rest), diagonal, length = _chased(state.values, above, below, coupling)
        state.values = select_each(is_inside, [cosine, sine, *rest], state.values)
        cosine, sine = select(is_inside, cosine, 1), select(is_inside, sine, 0)
        for row in team.each(0, q.dims[0]):
            x, y = q[row, i], q[row, i + 1]
            q[row, i], q[row, i + 1] = fma(cosine, x, -sine * y), fma(sine, x, cosine * y)
        with k.when(team.is_first):
            d[i + 1] = select(is_inside, diagonal, below)
            e[i + 1] = select(is_inside, select(bottom > i + 1, length, 0), next_coupling)
    (_, _, debt, coupling), (_, _, first, _) = state.values, rows.values
    with k.when(team.is_first):
        d[top], e[top] = first - debt, select(bottom > top, coupling, 0)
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
