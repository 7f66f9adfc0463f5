"""Normalizations that reduce down the columns, and yet are one kernel on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import EMULATED, TARGETS, assert_matches_xla, normal, run

from hlocc import frontend
from hlocc.driver import Compilation
from hlocc.options import Options
from hlocc.plan.steps import Copy
from hlocc.targets import parse_target

GPUS = [target for target in TARGETS if target != "cpu"]


def group_norm(x, gain, bias, groups):
    grouped = x.reshape(*x.shape[:-1], groups, -1).astype(np.float32)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    normed = centred * lax.rsqrt((centred**2).mean((1, 3), keepdims=True) + 1e-5)
    return jnp.tanh(normed.reshape(x.shape) * gain + bias).astype(x.dtype)


def with_gradients(groups):
    def function(x, gain, bias, upstream):
        y, pullback = jax.vjp(lambda *args: group_norm(*args, groups), x, gain, bias)
        return y, pullback(upstream)

    return function


def plan_of(function, *shapes):
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    return Compilation(
        frontend.parse(lowered.as_text()), parse_target(EMULATED[0]), Options(libraries=False)
    ).plan


def passes_over(function, size, *shapes):
    """For each step that touches arrays of this many elements, how many it does."""
    plan = plan_of(function, *shapes)
    counts = [
        sum(x.shape.size == size for x in step.arguments) for each in plan.walk() for step in each.steps
    ]
    return [count for count in counts if count]


@pytest.mark.parametrize("channels", [64, 96, 1024])
def test_a_group_norm_and_its_gradients_move_each_array_once(channels):
    image, vector = (64, 784, channels), (channels,)
    assert passes_over(lambda *args: group_norm(*args, 32), np.prod(image), image, vector, vector) == [2]
    assert sum(passes_over(with_gradients(32), np.prod(image), image, vector, vector, image)) <= 5


def test_a_batch_norm_of_few_channels_still_fills_the_chip():
    shape = (100_000, 64)
    assert passes_over(lambda x: x - x.mean(0), np.prod(shape), shape) == [1, 2]


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize(
    "batch, rows, groups, run",
    [(2, 49, 5, 2), (3, 21, 3, 12), (2, 30, 11, 1), (1, 9, 3, 5), (1, 2100, 2, 4), (1, 8, 2, 128)],
)
def test_group_norm_and_gradients(batch, rows, groups, run, target):
    image, channels = (batch, rows, groups * run), groups * run
    args = normal(*image), normal(channels), normal(channels, seed=1), normal(*image, seed=1)
    assert_matches_xla(with_gradients(groups), *args, target=target, tolerance=2e-5)


@pytest.mark.parametrize("target", GPUS[:1])
def test_in_bf16_inside_a_scan(target):
    def layers(x, gains):
        return lax.scan(lambda x, gain: (x + group_norm(x, gain, 0.5, 4), None), x, gains)[0]

    x = normal(2, 18, 32).astype(jnp.bfloat16)
    assert_matches_xla(layers, x, normal(9, 32), target=target, tolerance=3e-2)


@pytest.mark.parametrize("target", GPUS)
def test_extreme_values_stay_in_their_own_columns(target):
    def function(x):
        is_first = jnp.arange(x.shape[1])[:, None] == x.argmax(1, keepdims=True)
        return jax.nn.softmax(x, axis=1), group_norm(x, 1.0, 0.0, 4), is_first

    x, extremes = normal(3, 37, 24), [np.inf, -np.inf, np.nan, -0.0, 1e-30, -1e15]
    x.flat[np.random.default_rng(0).choice(x.size, len(extremes), replace=False)] = extremes
    x[0, -1, -1] = np.nan  # where the threads past the end read
    assert_matches_xla(function, x, target=target)


def test_a_group_norm_too_large_for_strips_takes_three_launches():
    shape, gain = (1, 65536, 128), (128,)

    def norm(x, gain):
        grouped = x.reshape(1, -1, 32, 4)
        mean, square = grouped.mean((1, 3), keepdims=True), (grouped**2).mean((1, 3), keepdims=True)
        return ((grouped - mean) * lax.rsqrt(square - mean**2)).reshape(shape) * gain

    assert len(plan_of(norm, shape, gain).steps) == 3


@pytest.mark.parametrize("target", GPUS[:1])
def test_a_group_norm_whose_rows_are_split(target):
    assert_matches_xla(lambda x: group_norm(x, 1.0, 0.5, 2), normal(1, 4608, 8), target=target)


def test_a_layer_norm_reads_no_large_array_in_strides():
    plan = plan_of(lambda x, y: jax.nn.standardize(x + y.T), (2048, 512), (512, 2048))
    assert [{inst.opcode for inst in step.origins} & {"transpose", "reduce"} for step in plan.steps] == [
        {"transpose"},
        {"reduce"},
    ]


def test_a_gather_of_rows_is_no_transpose():
    def embedded(table, tokens):
        rows = table[tokens.astype(np.int32)]
        return rows, jax.nn.standardize(rows)

    assert passes_over(embedded, 4096 * 512, (1000, 512), (4096,)) == [2]


def _updating_statistics(axis, use):
    def function(old, x):
        if use == "summed":
            return [(x * jnp.expand_dims(old, axis)).sum(axis)]
        new = 0.9 * old + x.mean(axis)
        return [new, x - jnp.expand_dims(new, axis)] if use == "spread" else [new]

    return jax.jit(function, donate_argnums=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("use", "axis"), [("alone", 0), ("alone", 1), ("summed", 0), ("summed", 1), ("spread", 1)]
)
def test_a_reduction_overwrites_only_what_its_storing_thread_alone_reads(use, axis, target):
    function, x, old = _updating_statistics(axis, use), normal(200, 200), normal(200, seed=1)
    text = function.lower(old, x).as_text()
    steps = Compilation(frontend.parse(text), parse_target(target), Options(libraries=False)).plan.steps
    assert any(isinstance(step.work, Copy) for step in steps) == (use != "alone")
    for actual, expected in zip(run(text, [old, x], target), function(old, x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_value_is_stored_before_it_is_widened():
    def function(x, y, z):
        wide = (x.astype(jnp.bfloat16) * y.astype(jnp.bfloat16) + z.astype(jnp.bfloat16)).astype(np.float32)
        return (wide - wide.mean(0)).astype(jnp.bfloat16)

    shape = (100_000, 64)
    written = (x.shape for step in plan_of(function, shape, shape, shape).steps for x in step.writes)
    assert [x.dtype.name for x in written if x.size == np.prod(shape)] == ["bf16", "bf16"]
