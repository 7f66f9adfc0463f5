"""Makes the columns of a small matrix orthogonal by Jacobi's one-sided method.

It keeps W = A V and V, and rotates the columns of both alike. A round rotates half as many pairs as there are
columns, as in a round-robin tournament, and after a sweep of rounds every pair has met.
"""

import numpy as np

from hlocc.dsl import Integer, Value, any_lane, copysign, elementary, fma, select, sqrt
from hlocc.fusion.per_example.team import Team
from hlocc.ir import dtypes, ops
from hlocc.ir.array import Array, make, unpack
from hlocc.ir.ops.base import ONE_OR_MORE
from hlocc.kernels.linalg.small.numbers import Matrix, Number, Sum, choose, inverse_root
from hlocc.kernels.linalg.small.op import SmallOp

_MAX_SWEEPS = 30
_TYPICAL_SWEEPS = 6


@ops.define("jacobi-sweeps", ONE_OR_MORE)
class JacobiSweeps(SmallOp):
    """From the transposes of A and of the identity, those of W and V, with their rows in any order.

    A pair's rotation makes their 2 x 2 block of W*W diagonal. A pair that has converged is left alone, so a
    matrix's result does not depend on its neighbours in the batch.
    """

    changed = 2

    def meaning(self, *operands: Array) -> list[Array]:
        a = operands[0].mT
        v = unpack(make(ops.Svd("reduced"), a))[2].conj().mT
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
                    cosine, sine, is_coarse = _rotation(*_products(group, w, p, q))
                    has_rotated.value |= is_coarse & group.active
                    with k.when(any_lane(is_coarse)):
                        for matrix in w, v:
                            _rotate(group, matrix, p, q, cosine, sine)
                team.sync()
            k.leave_unless(team.anywhere(has_rotated.value))


def _products(group: Team, w: Matrix, p: Integer, q: Integer) -> tuple[Value, Value, Number]:
    """The squared lengths of two columns, and their inner product."""
    first, second, coupling = (Sum(group, w.zero) for _ in range(3))
    for i in group.each(0, w.dims[1]):
        x, y = w[p, i], w[q, i]
        first.add(x.conj(), x)
        second.add(y.conj(), y)
        coupling.add(x.conj(), y)
    return first.total().real, second.total().real, coupling.total()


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


def _rotation(p: Value, q: Value, coupling: Number) -> tuple[Value, Number, Value]:
    """The cosine and sine that make [[p, coupling], [coupling*, q]] diagonal, and whether it is not so already."""
    epsilon, square = float(np.finfo(p.dtype.numpy).eps), coupling.squared()
    is_coarse = square > p * q * (2 * epsilon) ** 2 + epsilon**4
    half = (q - p) * 0.5
    # The tangent is the coupling over this, which is the root of larger size of x x - 2 half x - square.
    root = half + copysign(sqrt(fma(half, half, square)), half)
    tangent = choose(is_coarse, coupling.map(lambda part: elementary("divide", part, root)), coupling.like(0))
    cosine = inverse_root(tangent.squared() + 1)
    return cosine, tangent.map(lambda part: part * cosine), is_coarse


def _rotate(group: Team, matrix: Matrix, p: Integer, q: Integer, cosine: Value, sine: Number) -> None:
    for i in group.each(0, matrix.dims[1]):
        x, y = matrix[p, i], matrix[q, i]
        matrix[p, i] = x.map(lambda part: part * cosine).plus_product(-sine.conj(), y)
        matrix[q, i] = y.map(lambda part: part * cosine).plus_product(sine, x)
