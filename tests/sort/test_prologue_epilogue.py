"""Elementwise ops around a scan or a top-k run inside its kernels, and change no value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from random_programs import random_case
from support import TARGETS, assert_matches_xla, normal, run
from test_random_programs import fault

from hlocc.driver import Compilation
from hlocc.errors import UsageError
from hlocc.frontend import parse
from hlocc.options import Options
from hlocc.pipeline import PIPELINE, checked_pipeline
from hlocc.targets import parse_target

OFF = {"disable_passes": ("prologue-epilogue",)}


def compilation(function, *args, target="cpu", **options):
    module = parse(jax.jit(function).lower(*args).as_text())
    return Compilation(module, parse_target(target), Options(**options))


def wrapped_ops(compiled):
    return [x for c in compiled.optimized.computations() for x in c.instructions if x.opcode == "wrapped"]


def masked_sums(x, m, t):
    return jnp.cumsum(jnp.exp(x) * m, -1) / t


def best_logits(x, m, t):
    return lax.top_k(x / t, 5)


def in_a_loop(x, m, t):
    return lax.scan(lambda h, row: (jnp.tanh(masked_sums(row * h, m, 50.0)), None), t[0] * m, x)[0]


def gradient(x, m, t):
    return jax.grad(lambda x: jnp.sum(masked_sums(x, m, t) ** 2))(x)


ARGS = normal(6, 100), normal(100), normal(6, 1) + 3


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [masked_sums, best_logits])
def test_one_launch_is_left(function, target):
    assert len(compilation(function, *ARGS, target=target).plan.steps) == 1
    assert len(compilation(function, *ARGS, target=target, **OFF).plan.steps) > 1
    assert_matches_xla(function, *ARGS, target=target)


@pytest.mark.parametrize(("function", "count"), [(in_a_loop, 1), (gradient, 2)])
def test_it_fires_in_loops_and_gradients(function, count):
    args = normal(40, 100), ARGS[1], normal(40, 1) / 4 + 3
    assert len(wrapped_ops(compilation(function, *args))) >= count
    assert_matches_xla(function, *args, tolerance=1e-4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dims", "axis", "dtype"),
    [((3, 37), 1, jnp.bfloat16), ((2, 70, 5, 7), 1, np.float16), ((1, 140_000), 1, np.float32)],
)
def test_extreme_values_keep_their_bits(dims, axis, dtype, target):
    """Long rows take several launches, and vectors of the second shape cross the ends of a broadcast row."""

    def function(x, m):
        values, indices = lax.top_k(x * m, 3)
        return -lax.cummax(x * m[::-1], axis, reverse=True) * m, values * 3, indices + 1

    info, rng = jnp.finfo(dtype), np.random.default_rng(0)
    pool = np.array([0, -0.0, np.inf, -np.inf, info.max, info.min, info.tiny, *normal(200)], dtype)
    args = rng.choice(pool, dims), rng.choice(pool[4:], dims[-1])
    assert len(wrapped_ops(compilation(function, *args, target=target))) == 2
    source = jax.jit(function).lower(*args)
    for ours, apart in zip(run(source, args, target), run(source, args, target, **OFF), strict=True):
        assert ours.tobytes() == apart.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_value_that_is_computed_twice_is_one_number(dtype):
    def function(x, c):
        y = x * c + c
        return lax.cummax(-y, 1) + y

    args = normal(50, 40, dtype=dtype), normal(40, dtype=dtype)
    assert wrapped_ops(compilation(function, *args))
    [gaps] = run(jax.jit(function).lower(*args), args)
    assert (gaps >= 0).all() and (gaps[:, 0] == 0).all()


def test_an_epilogue_does_not_wait_for_its_own_kernel():
    def function(x, y):
        (a, i), (b, j) = lax.top_k(x, 4), lax.top_k(y, 4)
        return a * j.sum(), b * i.sum()

    assert_matches_xla(function, normal(3, 20), normal(3, 20, seed=1))


def test_the_pass_must_come_last():
    with pytest.raises(UsageError, match="last pass"):
        checked_pipeline([*PIPELINE, "simplify"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 240, 12))])
def test_random_programs_of_scans_and_top_k(first, target):
    only = "scan scan top_k binary binary unary convert select reshape broadcast slice dynamic_slice loop".split()
    cases = [random_case(1000 * TARGETS.index(target) + first + n, only) for n in range(12)]
    assert any(wrapped_ops(Compilation(case.module, parse_target(target), Options())) for case in cases)
    assert [fault(case, target) for case in cases] == [None] * len(cases)
