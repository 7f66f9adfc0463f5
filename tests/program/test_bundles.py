"""Small independent kernels share a launch on a GPU, and give what they give apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla

import hlocc
from hlocc.program import thunks

GPUS = [target for target in TARGETS if target != "cpu"]
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 5, 40, 300), np.float32) / 8
WIDE = RNG.standard_normal((4, 160, 200), np.float32)


def layers(x, y):
    """In each round, a row reduction and a column reduction that need nothing of each other."""
    for _ in range(4):
        x, y = x[::-1].max(1, keepdims=True), y[::-1].mean(0)
        x, y = x * jnp.sin(y), x - jnp.cos(y)
    return x, y


def scan_whose_kernels_all_read_the_counter(xs):
    def step(h, x):
        mixed = (h + x).sum(0)
        h = jnp.tanh(h + mixed * x)
        return h, h

    return lax.scan(step, xs[0], xs)


def launches(function, *args):
    program = hlocc.compile(jax.jit(function).lower(*args), target="gfx942")._program
    loops = [thunk for thunk in program.thunks if isinstance(thunk, thunks.WhileThunk)]
    return [
        program.kernels[x.kernel].name.split("_")[0] for x in (loops[0].body if loops else program.thunks)
    ]


@pytest.mark.parametrize("target", GPUS)
def test_independent_kernels_share_a_launch(target):
    assert "bundle" in launches(layers, X[0], Y[0])
    assert_matches_xla(layers, X[0], Y[0], target=target)


@pytest.mark.parametrize("target", GPUS)
def test_a_counter_costs_no_launch(target):
    assert launches(scan_whose_kernels_all_read_the_counter, WIDE) == ["bundle", "bundle"]
    assert_matches_xla(scan_whose_kernels_all_read_the_counter, WIDE, target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("at", [-6, -1, 0, 4, 5, 2**31 - 1])
def test_one_window_goes_into_an_argument_as_it_is_copied(at, target):
    def function(x, rows, at):
        return x.at[at].set(rows), x.at[at, 3:9].add(rows[:6]), x.at[at, :, at].max(rows[:, 0])

    assert_matches_xla(function, X, Y[0], np.int32(at), target=target)
