"""Elementwise ops at their edges, against NumPy in higher precision and against XLA."""

import itertools
import math

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, run

pytestmark = pytest.mark.parametrize("target", TARGETS)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 3.0, np.inf, -np.inf, np.nan]


def samples(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    wide = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max), 1500)) * rng.choice(
        [-1, 1], 1500
    )
    near_limits = rng.uniform(-1.2, 1.2, 1500) * np.log(info.max)
    return np.concatenate([SPECIAL, wide, near_limits, rng.normal(0, 2, 1500)]).astype(dtype)


def assert_within_ulps(actual, exact, bound):
    expected = exact.astype(actual.dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(expected[exact == 0]))
    assert np.max(np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(expected[finite]))) <= bound


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_functions_are_accurate_over_the_whole_range(target, dtype):
    names = ["exp", "expm1", "log", "log1p", "tanh", "sqrt", "sin", "cos"]
    x = samples(dtype)
    with jax.enable_x64():
        results = run(jax.jit(lambda x: [getattr(lax, name)(x) for name in names]).lower(x), [x], target)
    for name, actual in zip(names, results):
        assert_within_ulps(actual, getattr(np, name)(x.astype(np.longdouble)), 3)


@np.errstate(all="ignore")
def test_power(target):
    rng = np.random.default_rng(0)
    pairs = [*itertools.product(SPECIAL, SPECIAL), *zip(rng.lognormal(0, 3, 500), rng.normal(0, 9, 500))]
    x, y = np.array(pairs, np.float32).T.copy()
    (actual,) = run(jax.jit(lax.pow).lower(x, y), [x, y], target)
    assert_within_ulps(actual, np.power(x.astype(np.float64), y), 4)


@np.errstate(all="ignore")
def test_remainder_is_exact(target):
    x, y = np.array([*itertools.product(SPECIAL, SPECIAL)], np.float32).T
    x, y = np.concatenate([x, samples(np.float32)]), np.concatenate([y, np.roll(samples(np.float32), 700)])
    (actual,) = run(jax.jit(lax.rem).lower(x, y), [x, y], target)
    assert_within_ulps(actual, np.fmod(x.astype(np.float64), y), 0)


def test_erf(target):
    x = np.concatenate([SPECIAL, np.linspace(-5, 5, 2001), np.logspace(-30, 0, 200)]).astype(np.float32)
    (actual,) = run(jax.jit(lax.erf).lower(x), [x], target)
    assert_within_ulps(actual, np.vectorize(math.erf)(x.astype(np.float64)), 3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32])
def test_integer_edges(target, dtype):
    info = np.iinfo(dtype)
    edges = np.array([0, 1, 2, 7, -1, -7, info.bits, info.bits + 1, info.min, info.max]).astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))
    binary = [lax.div, lax.rem, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic, lax.max]
    unary = [lax.clz, lax.population_count, lax.sign, lax.neg]
    assert_matches_xla(lambda x, y: ([f(x, y) for f in binary], [f(x) for f in unary]), x, y, target=target)


def test_conversions_saturate_and_round_to_even(target):
    x = np.array(
        [*SPECIAL, 1e10, -1e10, 127.9, 255.5, -128.9, 1.00390625, 1.01171875, 65520, 3.4e38], np.float32
    )
    kinds = [np.int8, np.uint8, np.int32, np.uint32, bool, np.float16, ml_dtypes.bfloat16]
    assert_matches_xla(lambda x: [x.astype(kind) for kind in kinds], x, target=target, tolerance=0)


def test_nan_and_the_sign_of_zero_survive(target):
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.array(SPECIAL, np.float32)] * 2))

    def edges(x, y):
        return lax.max(x, y), lax.min(x, y), x + 0.0, x * 0.0, jnp.sign(x), x - x

    high, low, plus_zero, *rest = run(jax.jit(edges).lower(x, y), [x, y], target)
    with np.errstate(invalid="ignore"):
        expected = [np.maximum(x, y), np.minimum(x, y), x + 0.0, x * 0.0, np.sign(x), x - x]
    np.testing.assert_array_equal([high, low, plus_zero, *rest], expected)
    zeros = (x == 0) & (y == 0)
    np.testing.assert_array_equal(np.signbit(high[zeros]), (np.signbit(x) & np.signbit(y))[zeros])
    np.testing.assert_array_equal(np.signbit(low[zeros]), (np.signbit(x) | np.signbit(y))[zeros])
    assert not np.signbit(plus_zero[x == 0]).any()


def test_a_bf16_value_equals_its_own_maximum(target):
    """The gradient of `max` divides by the number of elements that equal it."""
    x = np.random.default_rng(0).normal(size=(16, 70)).astype(ml_dtypes.bfloat16)

    def count(x):
        y = x * x * 1.37 + x
        return (y == y.max(0)).sum(0), (y == y.max(1, keepdims=True)).sum(1)

    assert all(counts.min() >= 1 for counts in run(jax.jit(count).lower(x), [x], target))


def test_a_nan_can_be_replaced_by_the_sentinel_that_it_is_compared_with(target):
    def clean(x):
        return jnp.where((x == -9999) | jnp.isnan(x), -9999, x * 2), jnp.where((x < 7) | (x > 7), x * 2, 7)

    assert_matches_xla(clean, np.array([np.nan, -9999, 3, 7], np.float32), target=target)


@pytest.mark.parametrize("op", ["shift-left", "shift-right-logical"])
def test_a_64_bit_shift_sees_the_whole_count(op, target):
    text = f"x = s64[4] parameter(0) n = s64[4] parameter(1) y = s64[4] {op}(x, n)"
    [y] = run(text, [np.full(4, 12), np.array([1 << 32, -(1 << 32), (1 << 40) + 1, 0])], target)
    assert y.tolist() == [0, 0, 0, 12]


def test_division_by_a_constant_that_differs_by_lane(target):
    text = "x = s32[16] parameter(0) n = s32[16] iota(), iota_dimension=0 y = s32[16] divide(x, n)"
    [y] = run(text, [np.full(16, 100, np.int32)], target, disable_passes=["constant-folding"])
    assert y.tolist() == [-1, *(100 // n for n in range(1, 16))]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_moving_a_16_bit_float_keeps_the_bits_of_a_nan(dtype, target):
    bits = np.array([0x7FC0, 0xFFC0, 0x7F81, 0x7C01, 0xFE00, 1], np.uint16)
    [y] = run(jax.jit(lambda x: x[::-1]).lower(bits.view(dtype)), [bits.view(dtype)], target)
    np.testing.assert_array_equal(y.view(np.uint16), bits[::-1])
