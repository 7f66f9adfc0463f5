"""A long row's maximum and sum come from one pass, with the values of two passes wherever those are not finite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loop_support import optimized
from support import TARGETS, assert_matches_xla, normal

from hlocc.passes import online_softmax

LENGTH = 700
GPU = next(target for target in TARGETS if target != "cpu") if TARGETS != ["cpu"] else "gfx942"


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    monkeypatch.setattr(online_softmax, "MIN_ROW", LENGTH)


def loss_and_gradient(x):
    def losses(x):
        return -jax.nn.log_softmax(x)[:, 3]

    return losses(x), jax.grad(lambda x: losses(x).sum())(x)


def under_scan(x):
    return jax.lax.map(jax.nn.softmax, x.reshape(2, -1, LENGTH))


def extreme_rows():
    x = normal(12, LENGTH)
    x[0], x[1, :-1], x[2, ::2], x[3] = -np.inf, -np.inf, -np.inf, 7
    x[4, 5], x[5, [1, 600]], x[6, 9], x[7, [2, 650]] = np.inf, np.inf, np.nan, [np.inf, np.nan]
    x[8] *= 1e4
    x[9, [0, 3]], x[10] = [-3e38, 3e38], np.linspace(-60, 60, LENGTH)
    return x


@pytest.mark.parametrize(
    "function", [jax.nn.softmax, lambda x: jax.nn.logsumexp(x, -1), loss_and_gradient, under_scan]
)
def test_one_reduction_gives_the_same_values(function):
    module = optimized(function, extreme_rows(), target=GPU)
    reductions = [x for each in module.computations() for x in each.instructions if x.opcode == "reduce"]
    assert not any(x.operands[0].opcode == "exponential" for x in reductions)
    assert any(x.shape.is_tuple for x in reductions)
    assert_matches_xla(function, extreme_rows(), target=GPU)
    assert_matches_xla(function, 20 * normal(12, LENGTH), target=GPU)


def test_a_shift_by_another_maximum_is_left_alone():
    def function(x):
        return jnp.exp(x - (2 * x).max(-1, keepdims=True)).sum(-1)

    module = optimized(function, normal(4, LENGTH), target=GPU)
    assert not any(x.shape.is_tuple and x.opcode == "reduce" for x in module.entry.instructions)
