"""Dots of every layout, type and method agree with XLA."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from quantized import QUANTIZED
from support import EMULATED, TARGETS, assert_matches_xla

BF16 = ml_dtypes.bfloat16
RNG = np.random.default_rng(0)
# A Triton kernel takes a second to compile, so the chip without a matrix unit is the one that always runs.
CHIPS = [pytest.param(t, marks=[pytest.mark.slow] * (t in EMULATED)) for t in TARGETS]
on_all = pytest.mark.parametrize("target", CHIPS + ["gfx1030"] * ("cpu" in TARGETS))


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def einsum(spec, **options):
    return lambda x, y: jnp.einsum(spec, x, y, precision="highest", **options)


def operands(spec, dtype=np.float32, **sizes):
    return [normal(*(sizes[c] for c in term), dtype=dtype) for term in spec.split("->")[0].split(",")]


@on_all
@pytest.mark.parametrize(
    "spec",
    [
        *("mk,kn->mn", "km,nk->mn", "mk,nk->nm", "km,kn->mn"),
        *("bmhk,bnhk->bhmn", "bhmk,bkhn->bmhn", "mbk,kn->bmn", "hmk,khn->mn", "mkb,nkb->mnb"),
    ],
)
def test_layouts(spec, target):
    args = operands(spec, m=37, n=21, k=19, b=2, h=3)
    assert_matches_xla(einsum(spec), *args, target=target)


@pytest.mark.parametrize("spec", ["mk,kn->mn", "km,nk->mn"])
@pytest.mark.parametrize(
    "m, n, k", [(601, 403, 530), (2, 700, 257), (700, 3, 256), (48, 192, 8), (20, 30, 4096)]
)
def test_cpu_blocks_and_edges(spec, m, n, k):
    assert_matches_xla(einsum(spec), *operands(spec, m=m, n=n, k=k))


@on_all
def test_slices_and_broadcasts(target):
    def function(x, y):
        shared = jnp.broadcast_to(y[3:23, 8:48], (2, 20, 40))
        return jnp.matmul(x[1:, 2::2, 5:25], shared, precision="highest")

    assert_matches_xla(function, normal(3, 50, 30), normal(25, 48), target=target)


@on_all
@pytest.mark.parametrize("dtype, tolerance", [(BF16, 4e-3), (np.float16, 5e-4), (np.float64, 1e-14)])
def test_float_types(dtype, tolerance, target):
    with jax.enable_x64():
        args = normal(40, 72, dtype=dtype), normal(72, 56, dtype=dtype)
        assert_matches_xla(jnp.matmul, *args, target=target, tolerance=tolerance)


@on_all
@pytest.mark.parametrize(
    "dtype, result", [("int8", "int32"), ("uint8", "int32"), ("int32", "int32"), ("int8", "int8")]
)
def test_integer_types(dtype, result, target):
    x, y = (RNG.integers(-(2**31), 2**31, shape).astype(dtype) for shape in ((33, 80), (80, 48)))
    assert_matches_xla(lambda x, y: lax.dot(x, y, preferred_element_type=result), x, y, target=target)


@pytest.mark.parametrize("dtype, value", [(np.int8, -128), (np.uint8, 255)])
def test_long_sums_of_extreme_bytes_are_exact(dtype, value):
    x, y = np.full((20, 3001), value, dtype), np.full((3001, 24), value, dtype)
    assert_matches_xla(lambda x, y: lax.dot(x, y, preferred_element_type=np.int32), x, y, target=TARGETS[0])


@on_all
@pytest.mark.parametrize("rows", [3, 24])
def test_weights_are_widened_in_the_load(rows, target):
    def function(x, weights):
        return lax.dot(x, weights.astype(BF16), preferred_element_type=np.float32)

    weights = RNG.integers(-128, 128, (128, 144)).astype(np.int8)
    assert_matches_xla(function, normal(rows, 128, dtype=BF16), weights, target=target)


@on_all
@pytest.mark.parametrize("rows", [3, 24])
@pytest.mark.parametrize("form", QUANTIZED)
def test_weights_are_dequantized_in_the_load(form, rows, target):
    function, shapes = QUANTIZED[form]
    weights = RNG.integers(-8, 8, shapes[0]).astype(np.int8)
    scales = [(2.0 ** RNG.integers(-2, 3, shape)).astype(BF16) for shape in shapes[1:]]
    args = RNG.integers(-4, 5, (rows, 160)).astype(BF16), weights, *scales
    assert_matches_xla(function, *args, target=target, tolerance=0)


@on_all
@pytest.mark.parametrize("side", [5, 16, 27])
def test_many_small_matrices(side, target):
    args = normal(3, side, 20, dtype=BF16), normal(3, 20, side + 2, dtype=BF16)
    assert_matches_xla(einsum("bmk,bkn->bmn", preferred_element_type=np.float32), *args, target=target)


@on_all
def test_a_loop_adds_products_to_its_state(target):
    def function(xs, total):
        return lax.scan(lambda total, x: (total + einsum("km,kn")(x, x[:, :40]), None), total, xs)[0]

    assert_matches_xla(function, normal(3, 16, 48), normal(48, 40), target=target)


@on_all
@pytest.mark.parametrize("spec", ["mk,kn->mn", "mk,nk->mn", "nk,km->nm", "km,kn->mn", "bmk,bkn->bmn"])
@pytest.mark.parametrize(
    "m, n, k, dtype", [(4, 136, 520, BF16), (3, 67, 301, np.float32), (1, 200, 96, np.float16)]
)
def test_skinny(spec, m, n, k, dtype, target):
    args = operands(spec, dtype, m=m, n=n, k=k, b=2)
    assert_matches_xla(einsum(spec, preferred_element_type=np.float32), *args, target=target)


@on_all
def test_skinny_products_of_one_operand(target):
    args = normal(2, 256), [normal(256, n) for n in (64, 100, 72)]
    assert_matches_xla(lambda x, ws: [einsum("mk,kn")(x, w) for w in ws], *args, target=target)


@on_all
@pytest.mark.parametrize("spec", ["km,kn->mn", "mk,nk->nm"])
def test_long_sums_are_split(spec, target):
    assert_matches_xla(einsum(spec), *operands(spec, m=20, n=24, k=2112), target=target)


@pytest.mark.parametrize("dtype, tolerance", [(np.float32, 1e-5), (BF16, 4e-3)])
def test_a_very_long_sum_of_odd_length(dtype, tolerance):
    args = operands("km,kn", dtype, m=12, n=20, k=70001)
    assert_matches_xla(einsum("km,kn->mn"), *args, target=TARGETS[0], tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("spec, dtype", [("mk,kn->mn", BF16), ("mk,nk->nm", np.int8)])
def test_few_rows_times_large_weights(spec, dtype, target):
    def function(x, weights):
        return einsum(spec, preferred_element_type=np.float32)(x, weights.astype(BF16))

    x, weights = operands(spec, m=20, n=2064, k=4112)
    assert_matches_xla(function, x.astype(BF16), (8 * weights).astype(dtype), target=target, libraries=False)


@on_all
def test_epilogues_forward_and_backward(target):
    def loss(up, bias, down, x):
        return jnp.square((x + jax.nn.gelu(x @ up + bias) @ down).astype(np.float32)).sum()

    def step(*args):
        return [p - 0.5 * g for p, g in zip(args, jax.grad(loss, (0, 1, 2))(*args))]

    args = [(normal(*shape) / 4).astype(BF16) for shape in ((32, 48), (48,), (48, 32), (24, 32))]
    assert_matches_xla(step, *args, target=target, tolerance=2e-2)


@on_all
def test_an_epilogue_keeps_nan_and_infinity(target):
    x, bias = normal(20, 16, dtype=np.float16), normal(32, dtype=np.float16)
    x[3, 2], bias[5], bias[6] = np.nan, np.inf, -np.inf
    args = x, normal(16, 32, dtype=np.float16), bias
    assert_matches_xla(lambda x, w, b: jax.nn.relu(x @ w + b), *args, target=target, tolerance=1e-3)


@on_all
def test_dots_that_meet_in_one_expression(target):
    def function(x, u, v, bias):
        gate, other = x @ u, x @ v + bias
        mixed = jnp.tanh(gate) * other
        return mixed.T @ (other * 2), mixed

    args = [normal(*shape, dtype=np.float16) for shape in ((32, 16), (16, 32), (16, 32), (32,))]
    assert_matches_xla(function, *args, target=target, tolerance=2e-3)


@on_all
@pytest.mark.parametrize("m, n, k", [(0, 20, 20), (20, 20, 0), (1, 1, 300), (20, 20, 1), (3, 3, 3)])
def test_degenerate_sizes(m, n, k, target):
    assert_matches_xla(einsum("mk,kn->mn"), normal(m, k), normal(k, n), target=target)


@on_all
@pytest.mark.parametrize("rows", [2, 24])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_every_fp8_weight_is_decoded(dtype, rows, target):
    weights = np.tile(np.arange(256, dtype=np.uint8).view(dtype), (64, 1))
    x = np.ones((rows, 64), BF16)
    product = einsum("mk,kn", preferred_element_type=np.float32)
    assert_matches_xla(lambda x, w: product(x, w.astype(BF16)), x, weights, target=target, tolerance=0)


@on_all
@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz])
def test_fp8_factors(dtype, target):
    args = (RNG.integers(-4, 5, shape).astype(dtype) for shape in ((136, 80), (80, 144)))
    assert_matches_xla(einsum("mk,kn", preferred_element_type=np.float32), *args, target=target)


@on_all
@pytest.mark.parametrize("layer", [-1, 1, 7])
@pytest.mark.parametrize("rows", [2, 24])
def test_a_layer_of_stacked_weights(rows, layer, target):
    def function(x, stacks, layer):
        layers = [lax.dynamic_index_in_dim(w, layer, 0, False, allow_negative_indices=False) for w in stacks]
        return [einsum("mk,kn")(x, w) for w in layers]

    stacks = [normal(3, 128, 128), normal(3, 128, 160)]
    assert_matches_xla(function, normal(rows, 128), stacks, np.int32(layer), target=target)


@pytest.mark.parametrize("spec", ["mk,kn->mn", "mk,nk->mn"])
def test_weights_that_a_loop_reuses(spec):
    def function(h, w, xs):
        def cell(h, x):
            return jnp.tanh(einsum(spec)(h, w) + x), einsum(spec)(x, w)

        return lax.scan(cell, h, xs)

    assert_matches_xla(function, normal(13, 320), normal(320, 320) / 16, normal(3, 13, 320))
