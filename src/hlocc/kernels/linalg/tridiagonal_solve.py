"""Solves tridiagonal systems by three loops over their rows. Leading axes are a batch."""

from hlocc.ir import dtypes
from hlocc.ir.array import Array, for_loop, full, where
from hlocc.kernels.linalg.matrices import columns_of


def tridiagonal_solve(below: Array, middle: Array, above: Array, b: Array) -> Array:
    """As LAPACK's gtsv, with partial pivoting. Row i of the system is below[i], middle[i], above[i].

    Rows come first in the loops, so that the systems and their right-hand sides are lanes that lie side by side.
    """
    n = b.dims[-2]
    above = where(columns_of(above) < n - 1, above, 0)
    below, middle, above, b = (
        x.move_axis(-2, 0) for x in (*(x[..., None] for x in (below, middle, above)), b)
    )

    def following(x: Array, i: Array) -> Array:
        return where(i < n - 1, x.at(0, i + 1), 0)

    def eliminate(i: Array, head: Array, tail: Array, *arrays: Array) -> list[Array]:
        carried, fresh = (head, tail, full(head.dims, 0, head.dtype)), [following(x, i) for x in arrays[:3]]
        swaps = abs(fresh[0]) > abs(head)
        pivot = [where(swaps, x, y) for x, y in zip(fresh, carried)]
        other = [where(swaps, y, x) for x, y in zip(fresh, carried)]
        factor = other[0] / pivot[0]
        kept = [x.updated(0, i, new) for x, new in zip(arrays[3:], (swaps, factor, *pivot))]
        return [other[1] - factor * pivot[1], other[2] - factor * pivot[2], *arrays[:3], *kept]

    def forward(i: Array, carried: Array, y: Array, b: Array, swaps: Array, factors: Array) -> list[Array]:
        fresh, swap = following(b, i), swaps.at(0, i)
        pivot, other = where(swap, fresh, carried), where(swap, carried, fresh)
        return [other - factors.at(0, i) * pivot, y.updated(0, i, pivot), b, swaps, factors]

    def backward(step: Array, x: Array, nearer: Array, farther: Array, *arrays: Array) -> list[Array]:
        y, diagonal, first, second = (array.at(0, n - 1 - step) for array in arrays)
        value = (y - first * nearer - second * farther) / diagonal
        return [x.updated(0, n - 1 - step, value), value, nearer, *arrays]

    blanks = [full(middle.dims, 0, dtype) for dtype in (dtypes.PRED, *[b.dtype] * 4)]
    given = [middle[:1], above[:1], below, middle, above]
    swaps, factors, *bands = for_loop(n, eliminate, given + blanks)[len(given) :]
    blank, zero = full(b.dims, 0, b.dtype), full(b[:1].dims, 0, b.dtype)
    y = for_loop(n, forward, [b[:1], blank, b, swaps, factors])[1]
    return for_loop(n, backward, [blank, zero, zero, y, *bands])[0].move_axis(0, -2)
