"""The interpreter agrees with XLA, above all where NumPy alone would not."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import normal

from hlocc.frontend import parse
from hlocc.interpreter import interpret

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
F32 = np.float32
SPECIAL = F32(
    [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 0.49999997, 30, -7.25, 3e9, np.inf, -np.inf, np.nan]
)


def agree(function, *args, tolerance=0.0, signed_zeros=False):
    with jax.enable_x64():
        lowered = jax.jit(function, keep_unused=True).lower(*args)
        expected = [np.asarray(x) for x in jax.tree.leaves(lowered.compile()(*args))]
    for ours, theirs in zip(interpret(parse(lowered.as_text()), args), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind not in "iubc":
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if tolerance:
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)
        if signed_zeros:
            np.testing.assert_array_equal(np.signbit(ours[ours == 0]), np.signbit(theirs[ours == 0]))


def all_pairs(values):
    return [np.array(side, values.dtype) for side in zip(*itertools.product(values, values))]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_edges(dtype):
    info = np.iinfo(dtype)
    values = np.array([0, 1, 2, 7, info.bits - 1, info.bits, -1, -7]).astype(dtype)
    binary = [lax.div, lax.rem, lax.mul, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    agree(
        lambda x, y: (
            [f(x, y) for f in binary] + [f(x) for f in (lax.clz, lax.population_count, lax.sign, lax.neg)]
        ),
        *all_pairs(np.append(values, np.array([info.min, info.max], dtype))),
    )


def test_float_edges():
    exact = [lax.sign, lax.round, jnp.rint, lax.floor, lax.ceil, lax.neg, lax.sqrt]
    agree(lambda x: [f(x) for f in exact], SPECIAL, signed_zeros=True)
    agree(lambda x, y: [lax.max(x, y), lax.min(x, y), lax.rem(x, y)], *all_pairs(SPECIAL), signed_zeros=True)
    agree(lambda x, y: [lax.pow(x, y), lax.atan2(x, y)], *all_pairs(SPECIAL), tolerance=1e-6)


def test_conversions_saturate_and_round():
    types = [
        bool,
        np.int8,
        np.uint8,
        np.int32,
        np.uint32,
        np.int64,
        np.uint64,
        np.float16,
        ml_dtypes.bfloat16,
    ]
    types += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz]
    agree(
        lambda x: [lax.convert_element_type(x, t) for t in types], np.append(SPECIAL, F32([1e19, -1e19, 465]))
    )


@pytest.mark.parametrize("bits", [(5, 10), (8, 7), (3, 1), (2, 23)])
def test_reduce_precision(bits):
    agree(lambda x: lax.reduce_precision(x, *bits), np.append(SPECIAL, normal(100) ** 9), signed_zeros=True)


def test_bitcasts_between_widths():
    agree(lambda x: [lax.bitcast_convert_type(x, t) for t in (np.uint8, np.int32, np.int64)], normal(3, 2))


def test_special_functions():
    x = np.linspace(-40.3, 40.1, 77)
    unary = [lax.erf, lax.erfc, lax.lgamma, lax.digamma, lax.bessel_i1e]
    agree(lambda x: [f(x) for f in unary] + [lax.erf_inv(x / 40.3)], x, tolerance=1e-10)
    agree(
        lambda x, n: [lax.zeta(n + 1.5, x), lax.polygamma(n, x)], abs(x), np.arange(77.0) % 4, tolerance=1e-10
    )


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm))
def test_random_bits(algorithm):
    cases = itertools.product([(), (5,), (3, 4, 2), (3, 5, 3)], [np.uint8, np.uint32, np.uint64])
    key = np.array([7, 2**32 - 5, 2**32 - 2, 2**32 - 1], np.uint32)
    agree(lambda key: [lax.rng_bit_generator(key, *case, algorithm) for case in cases], key)


def test_padding_and_clamped_slices():
    def function(x, i):
        padded = lax.pad(x, F32(9), [(-2, 3, 1), (1, -4, 2)])
        return (
            padded,
            lax.dynamic_slice(x, (i, i), (2, 3)),
            lax.dynamic_update_slice(x, padded[:2, :2], (i, i)),
        )

    agree(function, normal(4, 5), np.uint8(200))


def test_gather_and_scatter_out_of_range():
    def function(x, i, u):
        partly = lax.scatter_mul(
            x, i[:, None], jnp.stack([u, u], 1), lax.ScatterDimensionNumbers((1, 2), (), (0,))
        )
        batched = jax.vmap(lambda row, j: (row[j], row.at[j].add(1)), (1, 0))(x, i[:3])
        return x.at[i].get(mode="clip"), x.at[i].add(u), x.at[i].max(u), partly, batched

    agree(function, normal(5, 3), np.int32([4, 1, 9, 1, -20, 1]), normal(6, 3), tolerance=1e-6)


def test_windows():
    def function(x):
        def pool(x):
            return lax.reduce_window(x, -np.inf, lax.max, (3, 2), (2, 1), "SAME")

        dilated = lax.reduce_window(x, 0.0, lax.add, (2, 3), (1, 2), [(1, 2), (-1, 0)], (2, 1), (1, 2))
        return pool(x), dilated, jax.grad(lambda x: (pool(x) ** 2).sum())(x), lax.cummin(x, 1, reverse=True)

    agree(function, normal(7, 9), tolerance=1e-6)


@pytest.mark.parametrize("groups", [(1, 1), (2, 1), (1, 2)])
def test_convolution(groups):
    def function(x, k):
        return lax.conv_general_dilated(x, k, (2, 1), [(1, 0), (-1, 3)], (1, 2), (2, 1), None, *groups)

    agree(function, normal(4, 2 * groups[0], 7, 5), normal(6, 2, 2, 3), tolerance=1e-5)


def test_sorting_is_stable_and_total():
    keys = np.round(normal(3, 75) * 2)
    keys[0, :16] = SPECIAL
    agree(lambda x: (jnp.argsort(x), jnp.sort(x, 0), lax.top_k(x, 40), x.argmax(1), x.argmin()), keys)


def test_ffts_and_dots():
    def function(x, y):
        spectra = jnp.fft.rfft2(x), jnp.fft.irfft(jnp.fft.fft(x), 7), jnp.fft.ifftn(x)
        return spectra, jnp.einsum("abc,cad->dab", x, y)

    agree(function, normal(2, 3, 5), normal(5, 2, 4), tolerance=1e-5)


def test_control_flow():
    def function(x, n):
        steps = lax.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 2), (0, x))[1]
        return lax.switch(n, [jnp.negative, jnp.abs, jnp.square], steps), lax.cond(
            n > 3, jnp.flip, jnp.abs, x
        )

    agree(function, normal(4), np.int32(5))
