"""QR of one small matrix by a team, and products with its reflectors. They are LAPACK's."""

from math import prod

import numpy as np

from hlocc.dsl import Integer, add, copysign, fma, maximum, select, sqrt
from hlocc.fusion.per_example.team import Team
from hlocc.ir import ops
from hlocc.ir.array import Array, make, unpack
from hlocc.ir.ops.base import ONE_OR_MORE
from hlocc.kernels.linalg.small.numbers import Matrix, Number, Sum, choose
from hlocc.kernels.linalg.small.op import SmallOp


@ops.define("small-qr", ONE_OR_MORE)
class SmallQr(SmallOp):
    def meaning(self, *operands: Array) -> list[Array]:
        return unpack(make(ops.Qr(), *operands))

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        return 2 * prod(dims[0]) * min(dims[0])

    def apply(self, team: Team, *arrays: Matrix) -> None:
        a, taus = arrays
        for j in team.steps(min(a.dims)):
            with team.first_wave() as wave:
                tau = make_reflector(wave, a, j)
                with team.k.when(wave.is_first):
                    taus[j] = tau
            reflect(team, a, j, taus[j].conj(), a, first_column=j + 1)


@ops.define("small-reflect", ONE_OR_MORE)
class SmallReflect(SmallOp):
    """`reflect`, with the matrix that is multiplied first. Where that `is_identity`, its zeros cost nothing."""

    adjoint: bool
    is_identity: bool

    def meaning(self, *operands: Array) -> list[Array]:
        c, a, taus = operands
        return [make(ops.Reflect(self.adjoint), a, taus, c)]

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        return 2 * prod(dims[0]) * dims[2][0]

    def apply(self, team: Team, *arrays: Matrix) -> None:
        c, a, taus = arrays
        [count] = taus.dims
        for step in team.steps(count):
            j = step if self.adjoint else count - 1 - step
            tau = taus[j].conj() if self.adjoint else taus[j]
            reflect(team, a, j, tau, c, first_column=j if self.is_identity and not self.adjoint else 0)


def make_reflector(team: Team, a: Matrix, j: Integer) -> Number:
    """Replaces column `j` from the diagonal down with beta and the reflector's vector, and gives its tau."""
    k, rows, zero = team.k, a.dims[0], a.zero.real
    # Scaling keeps the squares from overflowing or vanishing.
    largest = k.var(zero.like(float(np.finfo(zero.dtype.numpy).tiny)))
    for i in team.each(j, rows):
        for part in a[i, j].parts:
            largest.value = maximum(largest.value, abs(part))
    [scale] = team.reduce([largest.value], lambda xs, ys: [maximum(xs[0], ys[0])])
    first = a[j, j]
    head, squares = first.map(lambda part: part / scale), k.var(zero)
    for i in team.each(j + 1, rows):
        a[i, j] = element = a[i, j].map(lambda part: part / scale)
        squares.value += element.squared()
    [tail] = team.reduce([squares.value], add)
    rest = fma(head.parts[1], head.parts[1], tail) if head.is_complex else tail
    beta, is_done = -copysign(sqrt(fma(head.real, head.real, rest)), head.real), rest == 0
    difference = Number([head.real - beta, *head.parts[1:]])
    factor = choose(is_done, a.zero, head.like(1) / difference)
    for i in team.each(j + 1, rows):
        a[i, j] *= factor
    team.sync()
    with k.when(team.is_first):
        a[j, j] = choose(is_done, first, head.like(beta * scale))
    return difference.map(lambda part: select(is_done, 0, -part / beta))


def reflect(team: Team, a: Matrix, j: Integer, tau: Number, c: Matrix, first_column: Integer) -> None:
    """Multiplies columns of `c` by 1 - tau v v*, where v is one in row `j`, and below that `a`'s column `j`."""
    rows, columns = c.dims
    for column, group in team.deal(first_column, columns, terms=rows):
        head = c[j, column]
        projection = Sum(group, head)
        for i in group.each(j + 1, rows):
            projection.add(a[i, j].conj(), c[i, column])
        weight = -tau * projection.total()
        group.sync()
        with team.k.when(group.is_first):
            c[j, column] = Number(add(head.parts, weight.parts))
        for i in group.each(j + 1, rows):
            c[i, column] = c[i, column].plus_product(weight, a[i, j])
    team.sync()
