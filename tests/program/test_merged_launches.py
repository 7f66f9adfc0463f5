"""Kernels that share a launch on a GPU give what they give apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla

import hlocc
from hlocc import frontend
from hlocc.driver import Compilation
from hlocc.fusion.kernel import FusedKernel
from hlocc.options import Options
from hlocc.plan.composite import CompositeKernel, Repeat
from hlocc.plan.steps import Launch
from hlocc.program import thunks
from hlocc.targets import parse_target

GPUS = [target for target in TARGETS if target != "cpu"]
RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 5, 40, 300), np.float32) / 8
WIDE = RNG.standard_normal((4, 160, 200), np.float32)


def layers(x, y):
    """In each round, a row reduction and a column reduction that need nothing of each other."""
    for _ in range(4):
        x, y = x[::-1].max(1, keepdims=True), y[::-1].mean(0)[::-1]
        x, y = x * jnp.sin(y), x - jnp.cos(y)
    return x, y


def scan_whose_kernels_all_read_the_counter(xs):
    def step(h, x):
        mixed = (h + x).sum(0)[::-1]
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
    assert "compositekernel" in launches(layers, X[0], Y[0])
    assert_matches_xla(layers, X[0], Y[0], target=target)


@pytest.mark.parametrize("target", GPUS)
def test_a_counter_costs_no_launch(target):
    assert launches(scan_whose_kernels_all_read_the_counter, WIDE) == ["compositekernel", "compositekernel"]
    assert_matches_xla(scan_whose_kernels_all_read_the_counter, WIDE, target=target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("at", [-6, -1, 0, 4, 5, 2**31 - 1])
def test_one_window_goes_into_an_argument_as_it_is_copied(at, target):
    def function(x, rows, at):
        return x.at[at].set(rows), x.at[at, 3:9].add(rows[:6]), x.at[at, :, at].max(rows[:, 0])

    assert_matches_xla(function, X, Y[0], np.int32(at), target=target)


def planned(function, *args, **options):
    module = frontend.parse(jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).as_text())
    return Compilation(module, parse_target("gfx942"), Options(libraries=False, **options)).plan


def specs(plan):
    return [step.work.spec for inner in plan.walk() for step in inner.steps if isinstance(step.work, Launch)]


def repeated_solve(a, v):
    def step(_, v):
        return jnp.cos(lax.linalg.triangular_solve(a + 9 * jnp.eye(len(a)), v, left_side=True, lower=True))

    return lax.fori_loop(0, 9, step, v[:, None])


def repeated_cholesky(a, v):
    def step(_, a):
        return lax.linalg.cholesky(a + a.T + 30 * jnp.eye(len(a)), symmetrize_input=False)

    return lax.fori_loop(0, 9, step, a[:8, :8])


def power_iteration(a, v):
    def step(state):
        w = jnp.dot(state[1], matrix, precision="highest")[:, ::-1]
        return state[0] + jnp.abs(w).max(), w / jnp.abs(w).max()

    matrix = jnp.abs(jnp.tile(a, (8, 8)))
    return lax.while_loop(lambda state: state[0] < 50, step, (0.0, jnp.abs(jnp.tile(v, (1, 8)))))


def repeated_sort(a, v):
    return lax.fori_loop(0, 9, lambda _, v: jnp.sort(v * v[::-1]) + a.ravel(), a.ravel())


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("function", [repeated_solve, repeated_cholesky, repeated_sort, power_iteration])
def test_a_persistent_kernel_holds_kernels_that_are_not_fused(function, target):
    args = X[0, :16, :16], Y[0, 0, :16]
    plan = planned(function, *args, disable_passes=frozenset(["per-example"]))
    [persistent] = [spec for spec in specs(plan) if isinstance(spec, CompositeKernel)]
    assert isinstance(persistent.root, Repeat) and not any(step.plans for step in plan.steps)
    assert not all(isinstance(kernel, FusedKernel) for kernel in persistent.kernels)
    assert_matches_xla(function, *args, target=target, disable_passes=["per-example"])


def test_equal_launches_share_their_code():
    [spec] = specs(planned(lambda *xs: [jnp.sin(x) for x in xs], *X))
    assert (len(spec.kernels), spec.copies) == (1, len(X))


def line_search(a, v):
    """Decisions on a few numbers, between passes over an array that is too large for one block."""

    def step(state):
        count, w, size = state
        slope = (jnp.tanh(a * w[0]) * w[1]).mean()
        size = lax.while_loop(lambda size: size * jnp.abs(w + slope).max() > 0.1, lambda size: size / 2, size)
        branches = [lambda w: jnp.sort(w) + size, lambda w: w[::-1] - slope, lambda w: jnp.cumsum(w) / 2]
        return count + 1, lax.switch(count - 1, branches, w), size * 3

    return lax.while_loop(lambda state: state[0] < 5, step, (0, v, 1.0))


@pytest.mark.parametrize("target", GPUS)
def test_decisions_between_large_kernels_share_one_launch(target):
    args = WIDE, Y[0, 0, :16]
    [loop] = [step for step in planned(line_search, *args).steps if step.plans]
    assert not any(step.plans for step in loop.work.body.steps) and len(loop.work.body.steps) <= 3
    assert_matches_xla(line_search, *args, target=target)
