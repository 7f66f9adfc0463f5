"""A sum over a one-hot axis needs no reduction, whatever the labels and scales are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loop_support import optimized

import hlocc

SCALES = np.array([-0.0, 0.0, np.inf, -np.inf, np.nan, 3e38, -1.5, 2], np.float32)
LABELS = np.array([-128, -1, 0, 1, 50, 99, 100, 127], np.int8)


def total(labels, scales, classes=100, axis=2):
    is_hit = jax.lax.iota(labels.dtype, classes) == labels[:, None]
    return jnp.where(is_hit, scales[:, None, None], 0).sum(axis)


@pytest.mark.parametrize(
    ("function", "reduces"),
    [
        (total, False),
        (lambda labels, scales: jax.lax.map(lambda x: total(x, scales), labels.reshape(2, 4)), False),
        (lambda labels, scales: total(labels, scales, classes=400), True),  # the counter wraps around
        (lambda labels, scales: total(labels, scales, axis=1), True),
    ],
)
def test_the_same_bits_as_xla(function, reduces):
    module = optimized(function, LABELS, SCALES, target="cpu")
    assert any(x.opcode == "reduce" for each in module.computations() for x in each.instructions) == reduces
    jitted = jax.jit(function)
    [actual] = map(
        np.asarray, hlocc.compile(jitted.lower(LABELS, SCALES).as_text(), target="cpu")(LABELS, SCALES)
    )
    expected = np.asarray(jitted(LABELS, SCALES))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))
