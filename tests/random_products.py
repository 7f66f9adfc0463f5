"""Ops for `random_programs`: products whose weights are reached through casts, slices and gathers."""

import numpy as np

from hlocc.ir import Shape, build, dtypes, ops
from hlocc.ir.array import Array
from hlocc.ir.build import make

LAYERS = 3
FACTOR_TYPES = [dtypes.BF16, dtypes.BF16, dtypes.F16, dtypes.F32]
STORED_TYPES = [dtypes.F32, dtypes.F32, dtypes.BF16, dtypes.F16, dtypes.S8]


def _layer(scope, dtype, dims):
    """One layer of weights that are stacked along any axis, in any order of axes, and cast at any point."""
    rng = scope.rng
    order = rng.sample(range(len(dims)), len(dims)) if rng.random() < 0.5 else list(range(len(dims)))
    stored, axis = [dims[a] for a in order], rng.randint(0, len(dims))
    stack = Array(scope.leaf(Shape(rng.choice(STORED_TYPES), (*stored[:axis], LAYERS, *stored[axis:]))))
    stack = stack.astype(dtype) if rng.random() < 0.2 else stack
    layer = stack.at(axis, Array(scope.index())).reshape(stored).astype(dtype)
    return layer.transpose([order.index(a) for a in range(len(dims))])


def stacked_product(scope, x):
    """`einsum("mhk,ehkn->men")`, or with experts that indices choose, and with either operand first."""
    rng, dtype = scope.rng, scope.rng.choice(FACTOR_TYPES)
    m, e, h = rng.choice([1, 2, 5, 24]), rng.choice([1, 1, 3]), rng.choice([1, 1, 2])
    k, n = rng.choice([32, 64, 72]), rng.choice([33, 64, 264])
    weights = _layer(scope, dtype, (e, h, k, n))
    if rng.random() < 0.3:
        weights = weights.take(Array(scope.index((2,))))
    rows = scope.small(scope.operand(dtype, (m, h, k)))
    operands = rng.sample([rows, weights.inst], 2)
    result = make(
        ops.Dot(lhs_contracting_dims=(1, 2), rhs_contracting_dims=(1, 2)), *operands, shape=Shape(dtypes.F32)
    )
    scope.bounds[result] = scope.bound(rows) * scope.bound(weights.inst) * h * k
    if rng.random() < 0.7:
        return result
    stack, zero = scope.operand(dtypes.F32, (2, *result.dims)), np.int32(0)
    starts = scope.operand(dtypes.S32, ()), *[build.constant(zero)] * result.shape.rank
    updated = make("dynamic-update-slice", stack, build.reshape(result, (1, *result.dims)), *starts)
    return scope.bounded(updated, stack, result)


def ragged_product(scope, x):
    """A `ragged_dot` of ragged rows or ragged terms, whose groups may be empty or leave rows over."""
    rng, dtype = scope.rng, scope.rng.choice(FACTOR_TYPES)
    m, k, n, groups = (
        rng.choice([1, 3, 20, 90]),
        rng.choice([1, 16, 40]),
        rng.choice([1, 24, 72]),
        rng.randint(1, 5),
    )
    sizes = abs(Array(scope.leaf(Shape(dtypes.S32, (groups,))))) % 8 * (m // (4 * groups) + 1)
    lhs = scope.small(scope.operand(dtype, (m, k)))
    if rng.random() < 0.6:
        rhs, axes = (
            _layer(scope, dtype, (groups, k, n)).inst,
            {"lhs_contracting_dims": (1,), "rhs_contracting_dims": (1,), "rhs_group_dims": (0,)},
        )
    else:
        rhs, axes = (
            scope.small(scope.operand(dtype, (m, n))),
            {"lhs_contracting_dims": (0,), "rhs_contracting_dims": (0,)},
        )
    result = make(ops.RaggedDot(lhs_ragged_dims=(0,), **axes), lhs, rhs, sizes.inst, shape=Shape(dtypes.F32))
    scope.bounds[result] = scope.bound(lhs) * scope.bound(rhs) * max(m, k)
    return result
