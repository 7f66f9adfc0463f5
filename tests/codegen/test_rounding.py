"""Every reader of a value sees the same number, and no zero changes its sign.

The invariants hold exactly for any one rounding of a value, so they need no oracle and no tolerance.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, normal, run

on_each_target = pytest.mark.parametrize("target", TARGETS)
FLOATS = [jnp.float32, jnp.bfloat16, jnp.float16]
# None grows its argument more than eightfold. `y` is of order one.
STEPS = [
    lambda x, y: x * 0.3,
    lambda x, y: x * y,
    lambda x, y: x * y + x,
    lambda x, y: y - x * 1.7,
    lambda x, y: x / 0.7,
    lambda x, y: x / (1 + y * y),
    lambda x, y: x * jnp.tanh(y),
    lambda x, y: x * jax.nn.sigmoid(y) + y,
    lambda x, y: -jnp.abs(x * 1.1),
    lambda x, y: jnp.maximum(x * 1.3, y),
    lambda x, y: jnp.where(y > 0, x, -jnp.abs(x).max()) / 0.7,
    lambda x, y: (x.astype(jnp.float32) * 1.3).astype(x.dtype),
    lambda x, y: (x * y).T.reshape(x.shape),
    lambda x, y: jnp.concatenate([x[1:] * 0.9, x[:1] * y[:1]]),
    lambda x, y: x * y - x.mean(-1, keepdims=True),
]
SHAPES = [(5, 37), (3, 130), (66, 3), (9, 16), (2, 3, 11), (4, 4)]


def results(function, *args, target, **options):
    return run(jax.jit(function, keep_unused=True).lower(*args), args, target, **options)


def readers(value, axis):
    """Each from a reduction and another reader of the value."""
    high, low = value.max(axis, keepdims=True), value.min(axis, keepdims=True)
    return {
        "below": value - high,
        "above": value + -low,
        "softmax": jax.nn.softmax(value, axis),
        "high": high,
        "low": low,
        "mean": value.mean(axis, keepdims=True),
    }


def plainly(chain, axis, x, y):
    return readers(chain(x, y), axis)


def in_scan(chain, axis, x, y):
    def step(scale, _):
        return -scale, readers(chain(x * scale, y), axis)

    stacked = lax.scan(step, jnp.ones((), x.dtype), length=9)[1]
    return {name: value[-1] for name, value in stacked.items()}


def under_grad(chain, axis, x, y):
    """The gradient of `logsumexp` is the softmax."""

    def loss(shift):
        value = chain(x, y) + shift
        return jax.nn.logsumexp(value, axis).sum(), readers(value, axis)

    gradient, found = jax.grad(loss, has_aux=True)(jnp.zeros_like(x))
    return found | {"softmax": gradient}


def check_invariants(seed, dtype, context, target):
    rng = np.random.default_rng([seed, FLOATS.index(dtype)])
    shape = SHAPES[rng.integers(len(SHAPES))]
    axis = int(rng.integers(len(shape)))
    steps = [STEPS[n] for n in rng.integers(len(STEPS), size=rng.integers(1, 4))]
    magnitude = 10 ** rng.uniform(-1, 1 if dtype is jnp.float16 else 30)
    x, y = (rng.uniform(-limit, limit, shape).astype(dtype) for limit in (magnitude, 2))

    def chain(x, y):
        for step in steps:
            x = step(x, y)
        return x

    def program(x, y):
        return context(chain, axis, x, y)

    names = sorted(jax.eval_shape(program, x, y))
    found = {name: v.astype(np.float64) for name, v in zip(names, results(program, x, y, target=target))}
    epsilon = float(jnp.finfo(dtype).eps)
    assert (found["below"].max(axis) == 0).all()
    assert (found["above"].min(axis) == 0).all()
    assert np.isfinite(found["softmax"]).all()
    np.testing.assert_allclose(found["softmax"].sum(axis), 1, rtol=8 * epsilon)
    slack = 4 * epsilon * np.maximum(np.abs(found["low"]), np.abs(found["high"]))
    assert (found["low"] - slack <= found["mean"]).all() and (found["mean"] <= found["high"] + slack).all()


CONTEXTS = [plainly, in_scan, under_grad]


@on_each_target
@pytest.mark.parametrize("dtype", FLOATS)
def test_invariants_of_random_chains(target, dtype):
    """Each target meets each type and each context, and over three targets each type meets each context."""
    seed = FLOATS.index(dtype) + TARGETS.index(target)
    check_invariants(seed, dtype, CONTEXTS[seed % len(CONTEXTS)], target)


@pytest.mark.parametrize("seed", range(10, 16))
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_invariants_of_more_chains_on_the_cpu(seed, dtype):
    check_invariants(seed, dtype, CONTEXTS[seed % len(CONTEXTS)], "cpu")


@pytest.mark.slow
@on_each_target
@pytest.mark.parametrize("seed", range(100, 160))
def test_invariants_of_many_random_chains(target, seed):
    for dtype in FLOATS:
        check_invariants(seed, dtype, CONTEXTS[seed % len(CONTEXTS)], target)


@on_each_target
@pytest.mark.parametrize("dtype", [jnp.float64, jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn])
def test_a_value_that_is_stored_is_the_one_that_is_read(target, dtype):
    def program(a, b, c):
        product = a * b
        total = a * c + b
        return product, product + c, total, total.max(0) - total

    with jax.enable_x64():
        a, b, c = ((normal(7, 19, seed=seed) / 3).astype(dtype) for seed in range(3))
        product, added, total, gaps = results(program, a, b, c, target=target)
    np.testing.assert_array_equal(added, product + c)
    np.testing.assert_array_equal(gaps, total.max(0) - total)


@on_each_target
def test_a_loop_in_registers_reads_what_it_stores(target):
    def program(x, c):
        def step(state, _):
            product = state * c
            return product + c, (product, product + c)

        return lax.scan(step, x, length=20)[1]

    for dtype in (jnp.float32, jnp.bfloat16):
        x, c = (normal(40, dtype=dtype, seed=seed) for seed in range(2))
        products, sums = results(program, x, c, target=target)
        np.testing.assert_array_equal(sums, products + c)
        np.testing.assert_array_equal(products[1:], sums[:-1] * c)


@on_each_target
def test_a_batched_loop_and_its_body_agree_on_the_condition(target):
    """Only as an FMA is the first lane's `x * x - square` above zero. The body also reads `x * x`."""

    def steps(x, square):
        def body(state):
            x, count = state
            return x - x * x, count + 1

        return lax.while_loop(lambda state: state[0] * state[0] - square > 0, body, (x, 0))[1]

    x, square = np.array([[1 + 2**-12, 0.9] * 4, [1 + 2**-11, 0.5] * 4], np.float32)
    (counts,) = results(jax.vmap(steps), x, square, target=target)
    np.testing.assert_array_equal(counts, [0, 1] * 4)


def test_a_reduction_that_is_turned_reads_the_same_products():
    def program(x, c):
        products = x[:, None, :] * c[None, :, :]
        return products + -products.max(-1, keepdims=True)

    (gaps,) = results(program, normal(128, 6), normal(32, 6), target="cpu")
    assert (gaps.max(-1) == 0).all()


@on_each_target
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_epilogue_reads_what_other_kernels_read(target, dtype):
    def program(a, b, x):
        is_positive = a @ b > 0
        scaled = x * 1.7
        gap = jnp.where(is_positive, 0, scaled) - scaled.max(-1, keepdims=True)
        grown = jnp.exp(x)
        return gap, jnp.where(a @ b.T > 0, 0, grown), grown

    a, b, x = (
        -np.abs(normal(32, 32, dtype=dtype)),
        np.abs(normal(32, 32, dtype=dtype)),
        normal(32, 32, dtype=dtype),
    )
    gap, chosen, grown = results(program, a, b, x, target=target, libraries=False)
    assert (gap.max(-1) == 0).all()
    np.testing.assert_array_equal(chosen, grown)


@on_each_target
def test_a_product_with_one_reader_joins_an_fma(target):
    x = np.full((3, 64), 1 + 2**-12, np.float32)
    square = np.full_like(x, 1 + 2**-11)  # x * x, but for its last bit of 2^-24

    def program(a, b, c, square):
        return a * a - square, square - b * b, c * c + -square

    first, second, third = results(program, x, x, x, square, target=target)
    assert (first == 2**-24).all() and (second == -(2**-24)).all() and (third == 2**-24).all()


def choices(x, y, n):
    whole = n.astype(x.dtype)
    comparisons = [lax.lt, lax.le, lax.gt, lax.ge]
    bounds = [jnp.zeros_like(x), -jnp.zeros_like(x), whole, y]
    chosen = [jnp.where(compare(x, bound), x, bound) for compare in comparisons for bound in bounds]
    return [*chosen, jnp.where(x < 0, 0, x), jnp.where(x > 0, x, -0.0), (x * y).astype(jnp.float16)]


@on_each_target
@pytest.mark.parametrize("dtype", [jnp.float64, *FLOATS])
def test_choices_and_narrowed_products_keep_the_sign_of_zero(target, dtype):
    pairs = np.array([*itertools.product([0.0, -0.0, 1.0, -1.0], repeat=2), (-0.0, 1.0)], dtype)
    args = (*pairs.T.copy(), np.zeros(len(pairs), np.int32))
    with jax.enable_x64():
        expected, actual = choices(*map(jnp.asarray, args)), results(choices, *args, target=target)
    np.testing.assert_array_equal(np.array(actual, float), np.array(expected, float))
    np.testing.assert_array_equal(np.signbit(np.array(actual, float)), np.signbit(np.array(expected, float)))


@on_each_target
def test_an_epilogue_keeps_the_sign_of_zero(target):
    def program(a, b, scale):
        x, y = (jnp.dot(a, right, preferred_element_type=jnp.float32) * scale for right in (b, b.T))
        return x.astype(jnp.float16), jnp.where(y < 0, y, 0)

    ones, scale = np.ones((32, 32), jnp.bfloat16), np.full(32, -0.0, np.float32)
    narrowed, chosen = results(program, ones, ones, scale, target=target, libraries=False)
    assert np.signbit(narrowed).all() and not np.signbit(chosen).any()
