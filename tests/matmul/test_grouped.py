"""`ragged_dot` and its gradients do each group's work once, and read the experts' weights where they lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, run

from hlocc.frontend import parse
from hlocc.interpreter import interpret
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize, plan_module
from hlocc.schedule.emit_thunks import emit_thunks
from hlocc.targets import parse_target

BF16 = jnp.bfloat16
ROWS, GROUPS, K, N = 100, 5, 40, 72
SIZES = [[20, 20, 20, 20, 20], [0, 67, 0, 1, 32], [3, 0, 17, 30, 0], [0] * GROUPS, [90, 0, 90, 2**31 - 1, 7]]


def with_gradients(x, weights, dy, sizes):
    def layer(x, weights):
        return lax.ragged_dot(x, weights.astype(x.dtype), sizes, "highest")

    y, pullback = jax.vjp(layer, x, weights)
    return y + dy, *pullback(dy)


def expected(x, weights, dy, sizes):
    x, weights, dy = (each.astype(float) for each in (x, weights, dy))
    y, dx, dw = dy.copy(), np.zeros_like(x), np.zeros_like(weights)
    ends = np.cumsum(sizes, dtype=np.int64)
    for group, rows in enumerate(map(slice, ends - sizes, ends)):
        y[rows] += x[rows] @ weights[group]
        dx[rows], dw[group] = dy[rows] @ weights[group].T, x[rows].T @ dy[rows]
    return y, dx, dw


def arrays(rows=ROWS, groups=GROUPS, dtype=np.float16):
    rng = np.random.default_rng(0)
    x, weights, dy = (rng.integers(-2, 3, dims) for dims in ((rows, K), (groups, K, N), (rows, N)))
    return x.astype(dtype), weights.astype(np.float32), dy.astype(dtype)


def lowered(function, *args, platform="tpu"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,))


def optimized(source, target):
    context = Context(parse_target(target), Options(libraries=False))
    module = optimize(parse(source.as_text()), context)
    return module, emit_thunks(plan_module(module, context)).temp_bytes


def problems(module):
    return [x.op.problems[0] for c in module.computations() for x in c.instructions if x.opcode == "matmul"]


@pytest.mark.parametrize("target", TARGETS)
def test_any_sizes(target):
    source = lowered(with_gradients, *arrays(), np.int32(SIZES[0]))
    for sizes in SIZES:
        args = *arrays(), np.int32(sizes)
        for actual, wanted in zip(run(source, args, target), expected(*args), strict=True):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("target", ["cpu", "gfx1030"])
@pytest.mark.parametrize("sizes", [[0, 2, 0, 0, 1], [150, 0, 611, 9]])
def test_very_few_rows_and_many(sizes, target):
    args = *arrays(sum(sizes) + 1, len(sizes), np.float32), np.int32(sizes)
    for actual, wanted in zip(run(lowered(with_gradients, *args), args, target), expected(*args)):
        np.testing.assert_array_equal(actual, wanted)


def test_the_ops_mean_what_their_kernels_compute():
    args = *arrays(), np.int32(SIZES[2])
    source = lowered(with_gradients, *args)
    for actual, wanted in zip(interpret(optimized(source, "gfx942")[0], args), expected(*args), strict=True):
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_stays_in_its_group(target):
    (x, weights, dy), sizes = arrays(), np.int32(SIZES[2])
    weights[1], weights[2, 0, 0], x[2, 3], x[99], dy[25, 1] = np.nan, np.inf, np.nan, np.nan, -np.inf
    args = x, weights, dy, sizes
    with np.errstate(invalid="ignore"):
        for actual, wanted in zip(run(lowered(with_gradients, *args), args, target), expected(*args)):
            np.testing.assert_array_equal(actual.astype(float), wanted)


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90"])
@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_every_lowering_gives_grouped_products(platform, target):
    shapes = ((4096, 256), BF16), ((32, 256, 256), BF16), ((4096, 256), BF16), ((32,), np.int32)
    args = (jax.ShapeDtypeStruct(*shape) for shape in shapes)
    module, scratch = optimized(lowered(with_gradients, *args, platform=platform), target)
    assert sorted(p.ragged for p in problems(module)) == ["rows", "rows", "terms"]
    assert scratch < 32 << 20


@pytest.mark.parametrize("first_start, ragged", [(0, "rows"), (1, None)])
def test_starts_may_be_the_ends_shifted(first_start, ragged):
    """JAX 0.11 writes them so. A first group that starts later is another product."""

    def masked(x, weights, sizes):
        ends, shape = jax.lax.cumsum(sizes), (len(sizes), *x.shape)
        starts = jax.lax.concatenate([jax.lax.full([1], first_start, np.int32), ends[:-1]], 0)
        low, high = (jax.lax.broadcast_in_dim(each, shape, [0]) for each in (starts, ends))
        row = jax.lax.broadcasted_iota(np.int32, shape, 1)
        copies = jax.lax.broadcast_in_dim(x, shape, [1, 2])
        kept = jax.lax.select((low <= row) & (row < high), copies, jax.lax.full_like(copies, 0))
        return jax.lax.dot_general(kept, weights, (((2, 0), (1, 0)), ((), ())))

    args = *arrays(dtype=np.float32)[:2], np.int32(SIZES[2])
    source = jax.jit(masked).lower(*args)
    assert [p.ragged for p in problems(optimized(source, "gfx942")[0])] == [ragged]
    np.testing.assert_array_equal(run(source, args)[0], masked(*args))


@pytest.mark.parametrize("target", ["cpu", "gfx942", "gfx1030", "sm_90"])
@pytest.mark.parametrize("rows", [2, 512])
def test_a_scan_over_layers_copies_no_expert(rows, target):
    def model(x, layers, sizes):
        return lax.scan(lambda x, w: (jnp.tanh(lax.ragged_dot(x, w.astype(BF16), sizes)), None), x, layers)[0]

    shapes = ((rows, 2048), BF16), ((6, 16, 2048, 2048), np.float32), ((16,), np.int32)
    _, scratch = optimized(lowered(model, *(jax.ShapeDtypeStruct(*shape) for shape in shapes)), target)
    assert scratch < 16 << 20


def test_ranges_that_may_overlap_are_not_taken_for_groups():
    def function(x, weights, ends, sizes):
        row, spread = lax.broadcasted_iota(np.int32, (GROUPS, *x.shape), 1), (GROUPS, *x.shape)
        starts, ends = (lax.broadcast_in_dim(each, spread, (0,)) for each in (ends - sizes, ends))
        copies = lax.select((starts <= row) & (row < ends), lax.broadcast(x, (GROUPS,)), jnp.zeros(spread))
        return lax.dot_general(copies, weights, (((2, 0), (1, 0)), ((), ())))

    x, weights, _ = arrays(dtype=np.float32)
    args = x, weights, np.int32([50, 60, 70, 80, 90]), np.int32([30] * GROUPS)
    np.testing.assert_array_equal(run(jax.jit(function).lower(*args), args)[0], function(*args))
