"""Eigendecompositions and SVDs of large matrices, by way of a tridiagonal one. Leading axes are a batch."""

import numpy as np

from hlocc.intmath import round_up
from hlocc.ir import DType, Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import (
    Array,
    concatenate,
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
)
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.matrices import (
    columns_of,
    diagonal,
    finite_part,
    hermitian,
    identity,
    largest,
    nan_unless,
    rows_of,
    squared,
)
from hlocc.kernels.linalg.secular import eigh_tridiagonal
from hlocc.kernels.linalg.triangular import require_panels
from hlocc.passes.context import Context

_MAX_LAST_STAGE_BYTES = 4 << 20  # a pass over so few takes no longer than its launch
_STAGE_ALIGNMENT = 64
_MAX_SIZE_IN_BLOCK = 384  # beyond it, one block's pass takes longer than a step's launches
_VECTOR = 4  # elements


def eigh(op: ops.Eigh, context: Context, a: Array) -> list[Array]:
    n = a.dims[-1]
    a, is_finite = finite_part(hermitian(a, op.lower))
    scale = largest(a, -2, -1)
    reflectors, taus, middle, beside = _tridiagonalize(a / scale.astype(a.dtype))
    vectors, values = eigh_tridiagonal(middle, beside[..., :-1])
    values, vectors = _smallest(n, values, vectors[..., :n, :])
    vectors = vectors.astype(a.dtype)
    lower = make(ops.Reflect(), reflectors[..., :-1, 1:].mT, taus[..., :-1], vectors[..., 1:, :])
    results = concatenate([vectors[..., :1, :], lower], -2), values * scale[..., 0]
    return [nan_unless(is_finite, x) for x in results]


def packed_tridiagonal(a: Array, lower: bool) -> list[Array]:
    """As LAPACK's sytrd: the matrix with the reflectors in its triangle, the two real diagonals, and the taus."""
    if not lower:
        packed, *numbers = packed_tridiagonal(a.flip(-2, -1), lower=True)
        return [packed.flip(-2, -1), *(x.flip(-1) for x in numbers)]
    whole = hermitian(a, lower=True)
    scale = largest(whole, -2, -1)
    reflectors, taus, middle, beside = _tridiagonalize(whole / scale.astype(a.dtype))
    middle, beside, depth = middle * scale[..., 0], beside * scale[..., 0], rows_of(a) - columns_of(a)
    band = where(depth.eq(0), middle[..., None, :], beside[..., None, :]).astype(a.dtype)
    packed = where(depth < 0, a, where(depth > 1, reflectors.mT, band))
    return [packed, middle, beside[..., :-1], taus[..., :-1]]


def _smallest(count: int, values: Array, vectors: Array) -> list[Array]:
    """The least `count` values in order, and their columns."""
    shapes = [Shape(values.dtype)] * 2 + [Shape(dtypes.S32)] * 2
    before = build.trace("before", shapes, lambda x, y, *_: build.compare("LT", x, y))
    order = iota([values.size]).reshape(values.dims)
    values, order = unpack(make(ops.Sort(values.rank - 1, to_apply=before, is_stable=True), values, order))
    columns = vectors.mT.reshape([order.size, vectors.dims[-2]]).take(order[..., :count])
    return [values[..., :count], columns.mT]


def _tridiagonalize(a: Array) -> list[Array]:
    """For each column: its reflector (as a row), that one's tau, and the real elements on and below the diagonal.

    Each step passes over the whole matrix, so stages cut it down to what is left.
    """
    n, stages = a.dims[-1], []
    in_block = 0 if a.dtype.is_complex else _MAX_SIZE_IN_BLOCK
    while size := a.dims[-1]:
        if size <= in_block:
            rows, *numbers = unpack(make(Tridiagonalize(), a.pad([0], [-size % _VECTOR])))
            steps, reflectors = size, rows[..., :size]
        else:
            is_last = a.inst.shape.nbytes <= _MAX_LAST_STAGE_BYTES or size <= 2 * _STAGE_ALIGNMENT
            steps = min(size if is_last else round_up(size // 4, _STAGE_ALIGNMENT), size - in_block)
            a, reflectors, *numbers = _reduce_columns(a, steps)
        stages.append([reflectors.pad([n - size], [0]).mT, *numbers])
        a = a[..., steps:, steps:]
    reflectors, *numbers = (concatenate(parts, -1) for parts in zip(*stages))
    return [reflectors.mT, *numbers]


@ops.define("tridiagonalize", 1)
class Tridiagonalize(ops.InternalOp):
    """`_tridiagonalize` of real matrices that one block of a GPU takes. Zeros pad the rows to whole vectors."""

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        [a] = operands
        require_panels(a, 0)
        require(a.dims[-1] == round_up(a.dims[-2], _VECTOR) <= _MAX_SIZE_IN_BLOCK, "the matrices do not fit")
        return Shape.tuple_of([a, *[Shape(a.dtype, a.dims[:-1])] * 3])

    def decompose(self, inst: Instruction) -> Instruction:
        [a] = operands_of(inst)
        n, pitch = a.dims[-2:]
        _, reflectors, *numbers = _reduce_columns(a[..., :n], n)
        return pack([reflectors.pad([0], [pitch - n]), *numbers]).inst


def negligible_squares(dtype: DType) -> float:
    """A sum of squares that needs no reflector, in a matrix whose largest element is 1."""
    return float(np.finfo(dtype.numpy).eps) ** 4


def _reduce_columns(a: Array, steps: int) -> list[Array]:
    """The matrix after so many steps, and their part of `_tridiagonalize`. No element may be above 1.

    A reflector v takes v w* + w v* from the matrix, where w follows from the product A v. That update waits for the
    next step, whose product is then summed in the same pass. Vectors are rows here.
    """
    *batch, n, _ = a.dims

    def step(j: Array, a: Array, v: Array, product: Array, reflectors: Array, *numbers: Array) -> list[Array]:
        place, w = columns_of(a), _partner(v, product, numbers[0].at(-1, j - 1))
        column = a.at(-2, j).conj() - (v * w.at(-1, j).conj() + w * v.at(-1, j).conj())
        on, head = (where(place.eq(i), column, 0).sum(-1, keepdims=True) for i in (j, j + 1))
        tail = where(place > j + 1, squared(column), 0).sum(-1, keepdims=True)
        is_done = tail + squared(head.imag) < negligible_squares(a.dtype)
        beta = where(is_done, head.real, -copysign(sqrt(squared(head) + tail), head.real)).astype(a.dtype)
        tau, inverse = (where(is_done, 0, x) for x in ((beta - head) / beta, 1 / (head - beta)))
        fresh = where(place > j + 1, column * inverse, place.eq(j + 1).astype(a.dtype))
        a = _updated(a, v, w)
        found = (x.updated(-1, j, new[..., 0]) for x, new in zip(numbers, (tau, on.real, beta.real)))
        return [a, fresh, (a * fresh).sum(-1)[..., None, :], reflectors.updated(-2, j, fresh), *found]

    zeros = full([*batch, 1, n], 0, a.dtype)
    blanks = [full([*batch, steps], 0, dtype) for dtype in (a.dtype, a.real.dtype, a.real.dtype)]
    state = [a, zeros, zeros, full([*batch, steps, n], 0, a.dtype), *blanks]
    a, v, product, reflectors, *numbers = for_loop(steps, step, state)
    return [_updated(a, v, _partner(v, product, numbers[0][..., -1:])), reflectors, *numbers]


def _partner(v: Array, product: Array, tau: Array) -> Array:
    x = tau[..., None] * product
    return x - v * (tau[..., None] * (x.conj() * v).sum(-1, keepdims=True) / 2)


def _updated(a: Array, v: Array, w: Array) -> Array:
    return a - (v.mT * w.conj() + w.mT * v.conj())


def svd(op: ops.Svd, context: Context, a: Array) -> list[Array]:
    m, n = a.dims[-2:]
    if m < n:
        values, *factors = unpack(make(op, a.mT))
        return [values, *(x.mT for x in reversed(factors))]
    a, is_finite = finite_part(a)
    scale = largest(a, -2, -1)
    a /= scale.astype(a.dtype)
    values, *factors = _of_square(a) if m == n else _of_tall(op, a)
    results = [values * scale[..., 0], *factors]
    return [nan_unless(is_finite, x) for x in (results[:1] if op.factors == "none" else results)]


def _of_tall(op: ops.Svd, a: Array) -> list[Array]:
    m, n = a.dims[-2:]
    packed, taus = unpack(make(ops.Qr(), a))
    r = packed[..., :n, :]
    values, u, vt = unpack(make(ops.Svd("reduced"), where(rows_of(r) <= columns_of(r), r, 0)))
    u = u.pad([0, 0], [m - n, m - n if op.factors == "complete" else 0])
    return [values, make(ops.Reflect(), packed, taus, where(columns_of(u) < n, u, identity(u))), vt]


def _of_square(a: Array) -> list[Array]:
    """The eigenvalues of [[0, A*], [A, 0]] are the singular values and their negatives, with the vectors [v, u].

    The vectors of a tiny value mix with those of the negatives. QR makes U and V orthogonal again, and moves each
    column by so little that A changes by a rounding error.
    """
    *batch, n, _ = a.dims
    vectors, values = unpack(make(ops.Eigh(lower=True), a.pad([n, 0], [0, n])))
    packed, taus = unpack(make(ops.Qr(), vectors[..., n:].flip(-1).reshape([*batch, 2, n, n])))
    q = make(ops.HouseholderProduct(), packed, taus)
    q = where(diagonal(packed).real[..., None, :] < 0, -q, q)
    # Half the distance between a value and its negative is never below zero, and is in order.
    return [(values[..., n:].flip(-1) - values[..., :n]) / 2, q[..., 1, :, :], q[..., 0, :, :].conj().mT]
