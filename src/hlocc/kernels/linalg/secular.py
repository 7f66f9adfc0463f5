"""The eigenvectors of real symmetric tridiagonal matrices, by divide and conquer. Leading axes are a batch.

A matrix is two halves plus a term of rank one. In the halves' eigenvectors it is D + u u', whose eigenvalues are the
roots of the secular equation 1 + sum(u_i^2 / (d_i - x)) = 0, one above each pole d_i.

LAPACK deflates equal poles and tiny weights, which makes shapes depend on data. Here both are perturbed by less than
a rounding error instead, so all merges of a level are the same few whole-array ops. The vectors are still orthogonal:
each root is kept as an offset from its nearest pole, and u is computed anew from the roots (Gu and Eisenstat, 1995).
"""

from typing import NamedTuple

import numpy as np

from hlocc.intmath import ceil_div, next_power_of_two
from hlocc.ir import Instruction, Shape, dtypes, ops
from hlocc.ir.array import (
    Array,
    copysign,
    for_loop,
    full,
    iota,
    make,
    maximum,
    operands_of,
    sqrt,
    stack,
    unpack,
    where,
)
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.matrices import columns_of, epsilon, rows_of, smallest_normal

_MAX_LEAF = 16
_ABOVE_ALL_EIGENVALUES = 4  # of a tridiagonal matrix with no element above 1
_MIN_WEIGHT = 2**-10  # in rounding errors


def eigh_tridiagonal(middle: Array, beside: Array) -> list[Array]:
    """The eigenvectors and eigenvalues, in no order, given the diagonal and the one beside it.

    The matrices are padded, which adds rows of zeros to the vectors, and eigenvalues above all others.
    """
    *batch, n = middle.dims
    leaves = next_power_of_two(ceil_div(n, _MAX_LEAF))
    size = ceil_div(n, leaves)
    scale = maximum(
        *(abs(x).reduce("maximum", smallest_normal(x), -1, keepdims=True) for x in (middle, beside))
    )
    middle = (middle / scale).pad([0], [leaves * size - n], _ABOVE_ALL_EIGENVALUES)
    beside = (beside / scale).pad([0], [leaves * size - n + 1])
    cuts = where((columns_of(beside) % size).eq(size - 1), abs(beside), 0)
    on, below = (x.reshape([*batch, leaves, 1, size]) for x in (middle - cuts - cuts.pad([1], [-1]), beside))
    depth = iota([size, 1]) - iota([size])
    blocks = where(depth.eq(0), on, where(depth.eq(1), below, 0))
    vectors, values = unpack(make(ops.Eigh(lower=True, ascending=False), blocks))
    while leaves > 1:
        leaves //= 2
        halves = vectors.reshape([*batch, leaves, 2, size, size])
        coupling = beside[..., size - 1 :: 2 * size, None]
        root = sqrt(abs(coupling))
        ends = stack([halves[..., 0, -1, :] * root, halves[..., 1, 0, :] * copysign(root, coupling)]).mT
        d, u = (x.reshape([*batch, leaves, 2 * size]) for x in (values, ends))
        rotation, values = _rank_one_update(d, u)
        vectors = halves @ rotation.reshape([*batch, leaves, 2, size, 2 * size])
        size *= 2
    return [vectors.reshape([*batch, size, size]), values.reshape([*batch, size]) * scale]


class _Poles(NamedTuple):
    """Each pole is a value plus a nudge, which grows with its rank and so keeps equal values apart."""

    values: Array
    nudges: Array

    def minus(self, other: "_Poles") -> Array:
        return (self.values - other.values) + (self.nudges - other.nudges)

    def table_from(self, origins: "_Poles") -> Array:
        """Row j has each of these poles, less origin j."""
        return _Poles(*(x[..., None, :] for x in self)).minus(_Poles(*(x[..., None] for x in origins)))


def _rank_one_update(d: Array, u: Array) -> list[Array]:
    """The eigenvectors and eigenvalues of diag(d) + u u'."""
    n = d.dims[-1]
    u = copysign(maximum(abs(u), _MIN_WEIGHT * epsilon(u)), u)
    own, other, number = d[..., None], d[..., None, :], iota([n])
    is_above = (other > own) | (other.eq(own) & (number > number[:, None]))
    above = is_above.astype(d.dtype).sum(-1)
    spacing = epsilon(d) / next_power_of_two(n)
    poles = _Poles(d, -above * spacing)
    following = _Poles(where(is_above, other, np.inf).reduce("minimum", np.inf, -1), poles.nudges + spacing)
    weights, is_last = u * u, above.eq(0)
    reach = where(is_last, weights.sum(-1, keepdims=True), following.minus(poles) / 2)
    is_nearer_above = ~is_last & (_secular(poles, weights, poles, reach) < 0)
    origins = _Poles(*(where(is_nearer_above, x, y) for x, y in zip(following, poles)))
    bounds = where(is_nearer_above, -reach, reach)
    sizes = make(SecularRoots(), bounds, weights, *poles, *origins)
    offsets = copysign(maximum(sizes, smallest_normal(sizes)), bounds)

    distances = poles.table_from(origins) - offsets[..., None]
    gaps = where(rows_of(distances).eq(columns_of(distances)), 1, poles.table_from(poles))
    u = copysign(sqrt(abs(distances / gaps).reduce("multiply", 1, -2)), u)
    # The offset is a root's least distance, so it keeps the squares in range.
    vectors = u[..., None, :] * (offsets[..., None] / distances)
    vectors /= sqrt((vectors * vectors).sum(-1, keepdims=True))
    return [vectors.mT, origins.values + offsets]


def _secular(poles: _Poles, weights: Array, origins: _Poles, offsets: Array) -> Array:
    return 1 + (weights[..., None, :] / (poles.table_from(origins) - offsets[..., None])).sum(-1)


@ops.define("secular-roots", 6)
class SecularRoots(ops.InternalOp):
    """The sizes of the roots' offsets, given their bounds, the weights, the poles and the origins."""

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        first = operands[0]
        require(first.rank > 0 and first.dtype in (dtypes.F32, dtypes.F64), "expected f32 or f64 vectors")
        require(all(x == first for x in operands), "the operands' shapes differ")
        return first

    def decompose(self, inst: Instruction) -> Instruction:
        return _bisect(*operands_of(inst)).inst


def _bisect(bounds: Array, *others: Array) -> Array:
    """Each offset lies between zero and its bound. A step decides one bit, so tiny ones are exact too."""
    bits = bounds.dtype.bits - 1

    def step(i: Array, sizes: Array, *given: Array) -> list[Array]:
        bounds, weights, *parts = given
        known = sizes.bits()
        trial = (known | full((), 1, known.dtype) << (bits - 1 - i).astype(known.dtype)).view(sizes.dtype)
        value = _secular(_Poles(*parts[:2]), weights, _Poles(*parts[2:]), copysign(trial, bounds))
        is_short = (trial <= abs(bounds)) & (where(bounds < 0, -value, value) <= 0)
        return [where(is_short, trial, sizes), *given]

    return for_loop(bits, step, [full(bounds.dims, 0, bounds.dtype), bounds, *others])[0]
