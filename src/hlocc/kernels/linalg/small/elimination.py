"""Cholesky, LU and forward substitution of one small matrix, by a team."""

import math

from hlocc.dsl import Integer, Value, isnan, select, select_each, sqrt
from hlocc.fusion.per_example.team import Team
from hlocc.ir import ops
from hlocc.ir.array import Array, make, unpack
from hlocc.ir.dtypes import S32, U32
from hlocc.ir.ops.base import ONE_OR_MORE
from hlocc.kernels.linalg.lu_in_registers import better_pivot
from hlocc.kernels.linalg.small.numbers import Matrix, Number, Sum, choose
from hlocc.kernels.linalg.small.op import SmallOp


@ops.define("small-cholesky", ONE_OR_MORE)
class SmallCholesky(SmallOp):
    """The lower factor, in the lower triangle. Its last element is positive just if the matrix is definite.

    The upper triangle is anything, and so is all else if it is not.
    """

    def meaning(self, *operands: Array) -> list[Array]:
        return [make(ops.Cholesky(lower=True), *operands)]

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        return dims[0][0] ** 3 // 2

    def apply(self, team: Team, *arrays: Matrix) -> None:
        [a], [n, _] = arrays, arrays[0].dims
        for j in team.steps(n):
            for i, group in team.deal(j, n, terms=n):
                rest = Sum(group, a[i, j])
                for term in group.each(0, j):
                    rest.add(-a[i, term], a[j, term].conj())
                _write(group, a, (i, j), rest.total())
            team.sync()
            root = sqrt(a[j, j].real)
            team.sync()
            for i in team.each(j, n):
                a[i, j] = choose(i == j, a.zero.like(root), a[i, j].map(lambda part: part / root))  # noqa: B023
            team.sync()


@ops.define("small-solve", ONE_OR_MORE)
class SmallSolve(SmallOp):
    """Forward substitution. The right-hand sides come first, and then the lower triangle."""

    unit_diagonal: bool

    def meaning(self, *operands: Array) -> list[Array]:
        b, a = operands
        return [make(ops.TriangularSolve(left_side=True, lower=True, unit_diagonal=self.unit_diagonal), a, b)]

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        return dims[0][0] ** 2 * dims[0][1]

    def apply(self, team: Team, *arrays: Matrix) -> None:
        (x, a), (n, columns) = arrays, arrays[0].dims
        for i in team.steps(n):
            for column, group in team.deal(0, columns, terms=n):
                rest = Sum(group, x[i, column])
                for term in group.each(0, i):
                    rest.add(-a[i, term], x[term, column])
                _write(group, x, (i, column), rest.total() if self.unit_diagonal else rest.total() / a[i, i])
            team.sync()


def _write(group: Team, matrix: Matrix, place: tuple[Integer, Integer], number: Number) -> None:
    """Overwrites an element that all of a group have read."""
    group.sync()
    with group.k.when(group.is_first):
        matrix[place] = number


@ops.define("small-lu", ONE_OR_MORE)
class SmallLu(SmallOp):
    """`lu`. Every element loses its terms one by one and in order, so equal rows cancel exactly."""

    def meaning(self, *operands: Array) -> list[Array]:
        return unpack(make(ops.Lu(), *operands))

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        return math.prod(dims[0]) * min(dims[0]) // 2

    def apply(self, team: Team, *arrays: Matrix) -> None:
        k, a, (m, n) = team.k, arrays[0], arrays[0].dims
        pivots, order = (matrix.planes[0] for matrix in arrays[1:])
        for i in team.each(0, m, cost=1):
            order[i] = k.constant(i, S32)
        for j in team.steps(min(m, n)):
            best = _pivot_row(team, a, j)
            team.sync()
            for column in team.each(0, n):
                a[j, column], a[best, column] = a[best, column], a[j, column]
            with k.when(team.is_first):
                pivots[j] = best.signed
                order[j], order[best] = order[best], order[j]
            team.sync()
            pivot = a[j, j]
            divisor = choose(pivot.size() == 0, pivot.like(1), pivot)
            for i, group in team.deal(j + 1, m, terms=n):
                factor = a[i, j] / divisor
                _write(group, a, (i, j), factor)
                for column in group.each(j + 1, n):
                    a[i, column] = a[i, column].plus_product(-factor, a[j, column])
            team.sync()


def _pivot_row(team: Team, a: Matrix, j: Integer) -> Value:
    """The first row from `j` on whose element in that column is largest, or a NaN."""
    k, lanes = team.k, a.zero.real.lanes
    leader = k.vars([a.zero.real.like(-1), k.constant(j, U32, lanes)])
    for i in team.each(j, a.dims[0]):
        size = select(isnan(a[i, j].size()), math.inf, a[i, j].size())
        leader.values = select_each(size > leader[0].value, [size, k.constant(i, U32, lanes)], leader.values)
    return team.reduce(leader.values, better_pivot)[1]
