"""What each kind of x86 CPU computes in a way of its own."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import on_each_cpu, run

pytestmark = on_each_cpu


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_exp_from_subnormals_to_infinity(target, dtype):
    """An odd length leaves some elements to code with fewer lanes. The baseline CPU has no FMA."""
    x = np.log(np.finfo(dtype).max) * np.linspace(-1.3, 1.1, 4094, dtype=dtype)
    x = np.array([*x, np.inf, -np.inf, np.nan], dtype)
    with jax.enable_x64():
        [actual] = run(jax.jit(lax.exp).lower(x), [x], target)
    expected = np.exp(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(x))
    np.testing.assert_array_max_ulp(actual[:-1], expected[:-1], 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_extremes_keep_nan_and_the_sign_of_zero(target, dtype):
    def extremes(x):
        return [f(y, axis) for y, axis in ((x, 1), (x.T + x.T, 0)) for f in (jnp.max, jnp.min)]

    rng, values = np.random.default_rng(0), [0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan, -np.nan]
    x = np.repeat(rng.choice(values, (400, 1)), 101, 1)
    for _ in range(2):
        x[range(400), rng.integers(0, 101, 400)] = rng.choice(values, 400)
    with jax.enable_x64():
        results = run(jax.jit(extremes).lower(x.astype(dtype)), [x.astype(dtype)], target)
    ordered = np.array([sorted(row, key=lambda v: (v, np.copysign(1, v))) for row in x])
    highest, lowest = (np.where(np.isnan(x).any(1), np.nan, ordered[:, end]) for end in (-1, 0))
    for actual, expected in zip(results, [highest, lowest, 2 * highest, 2 * lowest]):
        np.testing.assert_array_equal(actual.astype(float), expected)
        np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
