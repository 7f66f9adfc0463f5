"""Each kind of fused kernel against XLA, at sizes that do not fit waves, vectors or tiles."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, normal, run

pytestmark = pytest.mark.parametrize("target", TARGETS)
BF16 = ml_dtypes.bfloat16


def indices(high, *shape, low=0):
    return np.random.default_rng(shape).integers(low, high, shape, dtype=np.int32)


def normalize(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain


def test_elementwise(target):
    arrays = [normal(n) for n in (1, 63, 65, 1031, 4096)]
    assert_matches_xla(lambda xs: [jnp.tanh(x) * 2 + jnp.exp(x) for x in xs], arrays, target=target)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_sixteen_bit_floats(target, dtype):
    args = normal(40, 72, dtype=dtype), normal(72, dtype=dtype)
    assert_matches_xla(
        lambda x, b: (jax.nn.gelu(x + b), x.sum(0), x.max(1)), *args, target=target, tolerance=2e-2
    )


def test_index_maps(target):
    def moves(x, at):
        padded = lax.pad(x, 1.5, ((-1, 2, 1), (3, -2, 0)))
        joined = jnp.concatenate([x[:, ::-1], x[:, 4:], x[:, ::3]], 1)
        window = lax.dynamic_slice(x, (at[0], at[1]), (5, 8))
        return padded, joined, window, x[at], jnp.roll(x, 3), x.reshape(5, -1).T, jnp.tril(x)

    assert_matches_xla(moves, normal(35, 40), np.array([33, -2, 7], np.int32), target=target)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (67, 63), (5, 65), (9, 768), (3, 4099), (2, 20000)])
def test_softmax(target, shape):
    assert_matches_xla(jax.nn.softmax, normal(*shape), target=target)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((67, 1021), np.int8), ((9, 7303), np.int32), ((3, 40001), np.int16)]
)
def test_long_rows_of_odd_length(target, shape, dtype):
    def centred(x, gain):
        return (x - x.sum(1, keepdims=True, dtype=dtype)) * gain, x.argmax(1)

    args = indices(99, *shape).astype(dtype), indices(9, shape[1]).astype(dtype)
    assert_matches_xla(centred, *args, target=target)


@pytest.mark.parametrize("shape", [(63, 5), (7, 65), (1031, 24), (5003, 8), (3, 67, 132)])
def test_column_reductions(target, shape):
    assert_matches_xla(lambda x: (x.sum(-2), x.argmax(-2), x * 2), normal(*shape), target=target)


def test_reductions_of_every_orientation(target):
    def reductions(x):
        return x.sum(), x.max((0, 2)), x.min(1), x.argmin(-1), (x > 2).any(0), x[..., :3].sum(1), x.argmax()

    assert_matches_xla(reductions, normal(13, 67, 31), target=target, tolerance=1e-4)


def test_an_initial_value_counts_once(target):
    def total(x):
        return lax.reduce(x, np.int32(5), lax.add, (1,)), lax.reduce(x, np.int32(7), lax.add, (0, 1))

    x = indices(100, 3, 30011)
    by_row, whole = run(jax.jit(total).lower(x), [x], target)
    np.testing.assert_array_equal(by_row, x.sum(1) + 5)
    assert whole == x.sum() + 7


@pytest.mark.parametrize("shape", [(9, 65), (2056, 520)])
def test_row_and_column_reductions_together(target, shape):
    def gradient(x, gain, dy):
        return jax.vjp(normalize, x, gain)[1](dy)

    assert_matches_xla(gradient, normal(*shape), normal(shape[1]), normal(*shape, seed=1), target=target)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 63, 65), np.float32),
        ((1, 72, 136), np.float32),
        ((2, 120, 24), np.float32),
        ((1, 600, 70), np.int8),
        ((3, 64, 72), BF16),
        ((2, 37, 9), np.int8),
        ((1, 33, 40), bool),
    ],
)
def test_transpose(target, shape, dtype):
    x, y = (normal(*shape, seed=seed).clip(0) * 9 for seed in (0, 1))
    args = x.astype(dtype), y.swapaxes(1, 2).astype(dtype)
    assert_matches_xla(lambda x, y: jnp.maximum(x.swapaxes(1, 2), y), *args, target=target)


@pytest.mark.parametrize(
    ("dtype", "width"),
    [(np.float32, 8), (np.float32, 5), (np.int32, 3), (np.int8, 3), (BF16, 2), (BF16, 8), (np.float16, 4)],
)
def test_scatter_with_collisions_and_indices_out_of_range(target, dtype, width):
    def scatters(x, at, updates):
        return x.at[at].add(updates), x.at[at].max(updates)

    x, updates = indices(3, 13, width).astype(dtype), indices(3, 131, width).astype(dtype)
    assert_matches_xla(scatters, x, indices(16, 131, low=-16), updates, target=target)


def test_windows(target):
    def pools(x):
        small = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        large = lax.reduce_window(
            x, 0.0, lax.add, (1, 7, 5, 1), (1, 3, 1, 1), "SAME", (1, 2, 1, 1), (1, 1, 2, 1)
        )
        return small, large, lax.reduce_window(x[0, 0], 0.0, lax.add, (4, 8), (1, 1), "VALID")

    assert_matches_xla(pools, normal(2, 11, 13, 12), target=target)


def test_many_equal_updates_share_a_launch(target):
    tensors = [normal(33, 8, seed=seed) for seed in range(7)]
    assert_matches_xla(lambda xs: [(x * 3 + 1, x.sum(1)) for x in xs], tensors, target=target)


def test_stencil_loop(target):
    def step(_, u):
        return u.at[1:-1, 1:-1].add(0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]))

    assert_matches_xla(lambda u: lax.fori_loop(0, 5, step, u), normal(37, 40), target=target)


def test_a_large_array_that_ends_inside_a_vector(target):
    assert_matches_xla(lambda x, b: x * 2 + b, normal(513, 515), normal(515), target=target)


def test_reduction_over_scattered_runs(target):
    assert_matches_xla(lambda x: (x.var((0, 2, 3)), x.argmax()), normal(3, 5, 13, 11), target=target)


@pytest.mark.parametrize("steps", [3, 203])
def test_unrolled_pointwise_loop(target, steps):
    def iterate(c):
        return lax.fori_loop(0, steps, lambda i, x: x * x * 0.1 + c + 1.0 / (i + 1), c)

    assert_matches_xla(iterate, normal(1100) * 0.2, target=target)


def test_arrays_of_short_vectors(target):
    def rotate(q, v, image):
        q = q / jnp.linalg.norm(q, axis=-1, keepdims=True)
        turned = v + q[:, :1] * jnp.cross(q[:, 1:], v)
        return turned, jnp.stack([v[:, 2], q[:, 0]], 1), image[:, ::-1].transpose(2, 0, 1) * 0.5

    image = indices(256, 37, 52, 3).astype(np.uint8)
    assert_matches_xla(rotate, normal(1203, 4), normal(1203, 3), image, target=target)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
def test_the_edges_of_pads_in_long_rows(target, dtype):
    def neighbours(x):
        around = jnp.roll(x, 1, 1) + jnp.pad(x, ((1, 0), (0, 3)))[:-1, 3:]
        return around, around.max(), jnp.concatenate([x[:, :100] + 1, x[:, ::-1]], 1)

    assert_matches_xla(neighbours, indices(99, 90, 203).astype(dtype), target=target)


def test_distances_between_pairs(target):
    def nearest(x, centres):
        distances = ((x[:, None] - centres) ** 2).sum(-1)
        return distances.argmin(1), jnp.abs(x[:, None, :2] - centres[:, :2]).prod(-1).max(1)

    assert_matches_xla(nearest, normal(301, 7), normal(19, 7), target=target)


def test_sliding_windows_and_group_statistics(target):
    def summaries(x, y):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 31), (1, 1), "SAME"), y.var((1, 3)), x.T.sum(1)

    assert_matches_xla(summaries, normal(9, 203), normal(2, 33, 6, 5), target=target)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_crowded_scatter(target, dtype):
    def histograms(x, at, updates):
        return x.at[at].add(updates), x[:, 0].at[at.astype(np.int8)].max(updates[:, 0])

    x, updates = indices(9, 11, 2).astype(dtype), indices(9, 66000, 2, low=-9).astype(dtype)
    assert_matches_xla(histograms, x, indices(14, 66000, low=-14), updates, target=target)


def test_a_crowded_scatter_keeps_the_sign_of_zero(target):
    def signs(x, at, updates):
        return jnp.signbit(x.at[at].add(updates))

    at = np.arange(66000, dtype=np.int32) % 3
    assert_matches_xla(signs, -np.zeros(5, np.float32), at, np.float32([0.0, -0.0, -1])[at], target=target)


@pytest.mark.parametrize("lanes", [1, 5, 203])
def test_loops_of_independent_lanes(target, lanes):
    def loops(points, forces, table):
        def step(p, force):
            x, y, z = p.T
            p = p + 0.01 * jnp.stack([y - x, x * (2 - z) + force, x * y - z], -1)
            return p, ((p * p).sum(-1), force[0] * 2)

        def halve(x):
            return lax.while_loop(lambda s: s[0] > 0.01, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

        found = jnp.searchsorted(table, forces[0])
        return lax.scan(step, points, forces, reverse=True), jax.vmap(halve)(forces[1] ** 2), found

    assert_matches_xla(loops, normal(lanes, 3), normal(23, lanes), np.sort(normal(999)), target=target)


@pytest.mark.parametrize(("steps", "stride"), [(12, 1), (11, 1), (12, 2), (14, -1)])
def test_slices_that_a_loop_does_not_write_keep_their_values(target, steps, stride):
    def fill(table):
        def step(i, state):
            return state[0] * 2, lax.dynamic_update_index_in_dim(state[1], state[0], i * stride, 0)

        return lax.fori_loop(0, steps, step, (table[0], table))[1]

    assert_matches_xla(fill, normal(12, 70), target=target)


def test_a_loop_that_outlasts_one_run_of_its_kernel(target):
    def count(limit):
        return lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 1, s[1] ^ s[0]), (0, 0))

    assert_matches_xla(count, np.int32(17001), target=target)


@pytest.mark.parametrize(
    "shape, axis",
    [((515, 32), 1), ((5, 4096), 1), ((3, 504, 11), 1), ((5, 3750), 1)],
)
def test_ffts_that_fit_a_block(target, shape, axis):
    signal = normal(*shape) + 1j * normal(*shape)[::-1]
    assert_matches_xla(lambda z: jnp.fft.fftn(z, axes=range(axis, z.ndim))[..., 1:], signal, target=target)


@pytest.mark.parametrize("shape", [(18, 32, 30), pytest.param((1, 128, 128), marks=pytest.mark.slow)])
def test_a_large_fft(target, shape):
    assert_matches_xla(lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) * (1 + 2j)), normal(*shape), target=target)


def test_more_pieces_than_a_kernel_has_parameters(target):
    pieces = list(normal(700, 3))
    assert_matches_xla(lambda xs: lax.concatenate([x * 2 for x in xs], 0), pieces, target=target)


@pytest.mark.parametrize("rows", [2500, *(pytest.param(n, marks=pytest.mark.slow) for n in (2403, 5002))])
def test_rows_that_read_the_same_arrays_share_their_loads(target, rows):
    def over_pairs(x, y):
        distances = jnp.abs(x[:, None] - y)
        return (distances - distances.min(1, keepdims=True)).max(1), distances.argmin(1)

    x, y = normal(rows), normal(4100, seed=1)
    x[7], x[-1], y[-1] = np.nan, np.inf, 9.0
    assert_matches_xla(over_pairs, x, y, target=target)


def test_the_root_of_a_softened_distance_has_the_bits_of_any_other(target):
    def roots(x, y):
        squares = [x * x + y * y + np.float32(each) for each in (1.2e-38, 1e-40, -1e-2)]
        return [lax.rsqrt(square) for square in squares], squares

    x = np.array([0, 1e-30, 1e-20, 1e-19, -3, 1e19, np.inf, np.nan], np.float32)
    results = run(jax.jit(roots).lower(x, x), [x, x], target)
    squares = np.stack(results[3:])
    [expected] = run(jax.jit(lax.rsqrt).lower(squares), [squares], target)
    np.testing.assert_array_equal(results[:3], expected)


def test_an_interpolation_with_channels_last(target):
    def warp(image, flow):
        places = list(jnp.mgrid[:37, :31] + flow)
        return jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, places, 1), 2, 2)(image)

    flow = indices(64, 2, 37, 31, low=-64).astype(np.float32) / 16
    assert_matches_xla(warp, normal(37, 31, 3), flow, target=target)
