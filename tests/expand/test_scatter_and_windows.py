"""General scatter, pooling gradients, and other ops that XLA:CPU serves as the oracle for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, run

from hlocc.frontend import parse
from hlocc.interpreter import interpret

_RNG = np.random.default_rng(0)


def normal(*dims):
    return _RNG.normal(size=dims).astype(np.float32)


def assert_matches_interpreter(text, *arrays, target="cpu"):
    for actual, expected in zip(run(text, arrays, target), interpret(parse(text), list(arrays)), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_scatter_of_two_coupled_operands(target):
    text = """
    keep_larger {
      a = f32[] parameter(0)  i = s32[] parameter(1)  b = f32[] parameter(2)  j = s32[] parameter(3)
      wins = pred[] compare(b, a), direction=GT
      value = f32[] select(wins, b, a)  label = s32[] select(wins, j, i)
      ROOT pair = (f32[], s32[]) tuple(value, label)
    }
    ENTRY main {
      x = f32[6] parameter(0)  rows = s32[30] parameter(1)  y = f32[30] parameter(2)
      labels = s32[6] iota(), iota_dimension=0  order = s32[30] iota(), iota_dimension=0
      ROOT best = (f32[6], s32[6]) scatter(x, labels, rows, y, order), to_apply=keep_larger,
        update_window_dims={}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=1
    }"""
    assert_matches_interpreter(text, normal(6), _RNG.integers(-1, 8, 30, np.int32), normal(30), target=target)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((2, 2), (2, 2), "VALID"), ((3, 3), (2, 2), "SAME"), ((2, 3), (3, 1), "SAME"), ((6, 7), (2, 3), "SAME")],
)
def test_max_pool_gradient_with_ties(window, strides, padding, target):
    def gradient(x):
        y, pullback = jax.vjp(
            lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, *window), (1, *strides), padding), x
        )
        return pullback(jnp.sin(y) + 2)

    assert_matches_xla(gradient, np.round(normal(2, 9, 10)), target=target)


def test_cumulative_windows():
    assert_matches_xla(lambda x: (jnp.cumsum(x, 0), lax.cummax(x, 1, reverse=True)), normal(7, 50))


def test_batch_norm_and_map():
    text = """
    norm {
      a = f32[] parameter(0)  pair = f32[2] broadcast(a), dimensions={}
      ROOT square = f32[] dot(pair, pair), lhs_contracting_dims={0}, rhs_contracting_dims={0}
    }
    ENTRY main {
      x = f32[4,3,5] parameter(0)  scale = f32[3] parameter(1)  offset = f32[3] parameter(2)
      trained = (f32[4,3,5], f32[3], f32[3]) batch-norm-training(x, scale, offset), epsilon=0.01, feature_index=1
      mean = f32[3] get-tuple-element(trained), index=1  variance = f32[3] get-tuple-element(trained), index=2
      mapped = f32[4,3,5] map(x), dimensions={0,1,2}, to_apply=norm
      y = f32[4,3,5] batch-norm-inference(mapped, scale, offset, mean, variance), epsilon=0.01, feature_index=1
      d = (f32[4,3,5], f32[3], f32[3]) batch-norm-grad(x, scale, mean, variance, y), epsilon=0.01, feature_index=1
      ROOT all = ((f32[4,3,5], f32[3], f32[3]), (f32[4,3,5], f32[3], f32[3])) tuple(trained, d)
    }"""
    assert_matches_interpreter(text, normal(4, 3, 5), normal(3), normal(3))


@pytest.mark.parametrize("target", TARGETS[:2])
def test_combiners_that_hold_control_flow(target):
    def function(x, rows):
        window = lax.reduce_window(x, 0, jnp.gcd, (2, 2), (1, 2), ((1, 0), (0, 1)), (1, 2), (2, 1))
        return lax.reduce(x, 0, jnp.gcd, (1,)), window, x.at[rows].apply(lambda y: jnp.gcd(y, 8) + 1)

    x, rows = 6 * _RNG.integers(1, 9, (3, 4), np.int32), np.array([2, 0, 2], np.int32)
    actual = run(jax.jit(function).lower(x, rows), [x, rows], target)
    for ours, theirs in zip(actual, interpret(parse(jax.jit(function).lower(x, rows).as_text()), [x, rows])):
        np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(actual[0], np.gcd.reduce(x, 1))


def test_a_comparator_that_looks_keys_up():
    text = """
    before {
      a = s32[] parameter(0)  b = s32[] parameter(1)  ranks = s32[6] constant({2, 0, 1, 0, 2, 1})
      x = s32[1] dynamic-slice(ranks, a), dynamic_slice_sizes={1}
      y = s32[1] dynamic-slice(ranks, b), dynamic_slice_sizes={1}
      c = pred[1] compare(x, y), direction=LT  r = pred[] reshape(c)
    }
    ENTRY main { x = s32[7,2] parameter(0)  y = s32[7,2] sort(x), dimensions={0}, is_stable=true, to_apply=before }"""
    x = _RNG.integers(0, 6, (7, 2), np.int32)
    order = np.argsort(np.array([2, 0, 1, 0, 2, 1])[x], 0, kind="stable")
    np.testing.assert_array_equal(run(text, [x])[0], np.take_along_axis(x, order, 0))


@pytest.mark.parametrize("target", TARGETS)
def test_argmax_and_argmin_find_the_first_of_several_nans(target):
    x = np.where(_RNG.random((70, 300)) < 0.1, np.nan, normal(70, 300)).astype(np.float32)
    x[3], x[5] = np.nan, 1
    lowered = jax.jit(lambda x: (x.argmax(0), x.argmin(1), x.astype(jnp.bfloat16).argmax())).lower(x)
    for actual, expected in zip(
        run(lowered, [x], target), (x.argmax(0), x.argmin(1), x.argmax()), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)
