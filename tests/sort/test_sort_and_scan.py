"""Sort, top-k and scan against NumPy, at sizes around the kernels' tiles, chunks and waves."""

import ml_dtypes
import numpy as np
import pytest

from hlocc.kernels.sort import lowering

jax = pytest.importorskip("jax")
from support import TARGETS, run  # noqa: E402

jnp, lax = jax.numpy, jax.lax
BF16 = ml_dtypes.bfloat16
pytestmark = pytest.mark.parametrize("target", TARGETS)


def draw(dims, dtype, distinct=None):
    """Few enough distinct values that ties show any loss of stability."""
    rng = np.random.default_rng(dims)
    if dtype is bool:
        return rng.random(dims) < 0.5
    values = rng.integers(0, 256, (distinct or max(dims) // 3 + 2, np.dtype(dtype).itemsize), np.uint8).view(
        dtype
    )[:, 0]
    if not np.issubdtype(dtype, np.integer):
        scale = 10.0 ** rng.integers(-3, 4, len(values))
        values = np.append(
            rng.standard_normal(len(values)) * scale, [0, -0.0, np.inf, -np.inf, np.nan]
        ).astype(dtype)
    return rng.choice(values, dims)


def compute(function, *args, target):
    with jax.enable_x64():
        return run(jax.jit(function).lower(*args), args, target)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


def comparable(x):
    return x.astype(np.float32) if x.dtype == BF16 else x


@pytest.mark.parametrize(
    ("dims", "axis", "dtype"),
    [
        ((70, 1), 1, np.int32),
        ((300, 7), 1, np.float32),
        ((2, 37, 3), 1, BF16),
        ((2, 1025), 1, np.float64),
        ((2, 2049), 1, np.float32),
        ((2500, 2), 0, np.float16),
        ((4100,), 0, np.int64),
        ((40_001,), 0, np.uint8),
        ((70_001,), 0, bool),
    ],
)
def test_sorting_by_a_key_is_stable(target, dims, axis, dtype):
    x = draw(dims, dtype)
    values, order = compute(
        lambda x: lax.sort((x, lax.broadcasted_iota(np.int32, dims, axis)), axis), x, target=target
    )
    expected = np.argsort(comparable(x), axis, kind="stable")
    np.testing.assert_array_equal(order, expected)
    assert_same_bits(values, np.take_along_axis(x, expected, axis))


@pytest.mark.parametrize("tile", [2048, 4096])
def test_a_block_sorts_several_tiles_in_turn(target, tile, monkeypatch):
    """This otherwise takes millions of elements."""
    monkeypatch.setattr(lowering, "chunk_length", lambda *_, **__: 3 * tile)
    monkeypatch.setattr(lowering, "_radix_tile", lambda *_: tile)
    x = draw((2, 7 * tile - 335), np.int16)
    np.testing.assert_array_equal(compute(jnp.argsort, x, target=target)[0], np.argsort(x, kind="stable"))


def test_a_row_that_is_shorter_than_a_tile(target, monkeypatch):
    monkeypatch.setattr(lowering, "_radix_tile", lambda *_: 4096)
    x = draw((2, 2100), np.int16)
    np.testing.assert_array_equal(compute(jnp.argsort, x, target=target)[0], np.argsort(x, kind="stable"))


@pytest.mark.parametrize("length", [100, 3000])
def test_sorting_by_several_keys(target, length):
    first, second = draw((length,), np.int8, 5), draw((length,), BF16, 9)
    *_, order = compute(
        lambda a, b: lax.sort((a, b, jnp.arange(length)), num_keys=2), first, second, target=target
    )
    np.testing.assert_array_equal(order, np.lexsort((comparable(second), first)))


def sort_program(dims, comparator):
    shape = f"[{','.join(map(str, dims))}]"
    return f"""
        less {{
          a = s32[] parameter(0)
          b = s32[] parameter(1)
          i = f32[] parameter(2)
          j = f32[] parameter(3)
          zero = s32[] constant(0)
          difference = s32[] subtract(a, b)
          ROOT r = pred[] {comparator}
        }}
        ENTRY main {{
          x = s32{shape} parameter(0)
          y = f32{shape} iota(), iota_dimension=0
          ROOT r = (s32{shape}, f32{shape}) sort(x, y), dimensions={{0}}, is_stable=true, to_apply=less
        }}"""


@pytest.mark.parametrize(
    ("dims", "comparator"),
    [
        ((33, 5), "compare(difference, zero), direction=GT"),
        ((2049, 2), "compare(difference, zero), direction=GT"),
        ((9001,), "compare(difference, zero), direction=GT"),
        ((300,), "compare(b, a), direction=LT"),
        ((2100,), "compare(a, b), direction=GT"),
    ],
)
def test_any_comparator(target, dims, comparator):
    x = draw(dims, np.int16).astype(np.int32)
    values, order = run(sort_program(dims, comparator), [x], target)
    np.testing.assert_array_equal(order, np.argsort(-x, 0, kind="stable"))
    np.testing.assert_array_equal(values, -np.sort(-x, 0))


def test_a_comparator_that_is_no_order_reads_only_the_row(target):
    x = draw((5000,), np.int16).astype(np.int32)
    values, order = run(sort_program(x.shape, "compare(a, b), direction=NE"), [x], target)
    np.testing.assert_array_equal(values, x[order.astype(int)])


@pytest.mark.parametrize(
    ("dims", "k", "dtype"),
    [
        ((37, 8), 2, np.float32),
        ((3, 65), 65, np.int8),
        ((2, 5003), 8, BF16),
        ((140_001,), 1, np.uint32),
        ((2, 700), 130, np.float64),
        ((2, 700), 257, np.float32),
        ((300,), 290, BF16),
    ],
)
def test_top_k_prefers_the_lower_index(target, dims, k, dtype):
    x = draw(dims, dtype)
    values, indices = compute(lambda x: lax.top_k(x, k), x, target=target)
    wide = x.astype(np.float64)
    expected = np.lexsort((np.signbit(wide), -wide, ~np.isnan(wide)))[..., :k]
    np.testing.assert_array_equal(indices, expected)
    assert_same_bits(values, np.take_along_axis(x, expected, -1))


def test_top_k_of_rising_and_of_lowest_values(target):
    x = np.stack([np.arange(200), np.full(200, -(2**31))]).astype(np.int32)
    _, indices = compute(lambda x: lax.top_k(x, 40), x, target=target)
    np.testing.assert_array_equal(indices, [np.arange(199, 159, -1), np.arange(40)])


@pytest.mark.parametrize(
    ("dims", "axis", "reverse"),
    [
        ((300, 9), 1, False),
        ((3, 33), 1, True),
        ((2, 2052), 1, True),
        ((70_001,), 0, False),
        ((2, 131, 37), 1, True),
        ((33_000, 3), 0, False),
    ],
)
def test_scan_with_a_combiner_that_does_not_commute(target, dims, axis, reverse):
    """It composes the maps x -> a x + b, which is exact in wrapping integers."""
    shape, flags = f"u32[{','.join(map(str, dims))}]", {"dimension": axis, "reverse": reverse}
    program = f"""
        compose {{
          a = u32[] parameter(0)
          b = u32[] parameter(1)
          c = u32[] parameter(2)
          d = u32[] parameter(3)
          ac = u32[] multiply(a, c)
          bc = u32[] multiply(b, c)
          offset = u32[] add(bc, d)
          ROOT r = (u32[], u32[]) tuple(ac, offset)
        }}
        ENTRY main {{
          x = {shape} parameter(0)
          y = {shape} parameter(1)
          three = u32[] constant(3)
          ROOT r = ({shape}, {shape}) scan(x, y, three, three), to_apply=compose,
            {", ".join(f"{name}={str(value).lower()}" for name, value in flags.items())}
        }}"""
    x, y = draw(dims, np.uint32) | 1, draw(dims, np.uint32)
    step = -1 if reverse else 1
    results = [
        np.moveaxis(a, axis, 0)[::step].reshape(dims[axis], -1) for a in (x, y, *run(program, [x, y], target))
    ]
    x, y, scale, offset = results
    np.testing.assert_array_equal(scale, 3 * np.cumprod(x, 0, np.uint32))
    np.testing.assert_array_equal(offset, np.insert(offset[:-1], 0, 3, 0) * x + y)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_cumulative_sums_keep_their_precision(target, dtype):
    x = np.random.default_rng(0).random(70_000).astype(dtype)
    [sums] = compute(jnp.cumsum, x, target=target)
    np.testing.assert_allclose(
        sums.astype(float), np.cumsum(x.astype(float)), rtol=4e-3 if dtype is BF16 else 1e-5
    )
