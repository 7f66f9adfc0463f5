"""Updates that are taken by buckets reach the same rows. The thresholds are lowered, so that small tables count."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_support import optimized
from support import TARGETS, assert_matches_xla, normal

from hlocc.interpreter import interpret
from hlocc.kernels.scatter import buckets

GPUS = [target for target in TARGETS if target != "cpu"]
ROWS, COUNT, WIDTH = 700, 3001, 32
X, WEIGHTS = normal(ROWS, WIDTH), normal(COUNT)
SOURCES, TARGET_ROWS = np.random.default_rng(0).integers(-ROWS - 9, ROWS + 9, (2, COUNT), dtype=np.int32)
TARGET_ROWS[:2], WEIGHTS[2:5] = (-(2**31), 2**31 - 1), (np.nan, np.inf, -np.inf)


def weighted(x, w, src, dst):
    return jax.ops.segment_sum(x[src] * w[:, None], dst, len(x))


def both_ends(x, w, src, dst):
    difference = x[src] - x[dst]
    return x.at[dst].max(difference * (difference**2).sum(1, keepdims=True) + x[0])


def stored_updates(x, w, src, dst):
    messages = jnp.cumsum(x[src], 0)
    return x.at[dst].add(messages * w[:, None]), messages


def many_numbers(x, w, src, dst):
    factors = [jnp.roll(w, n) for n in range(5)]
    return x.at[dst].min(sum(f[:, None] * x[n] for n, f in enumerate(factors)) + jnp.arange(COUNT)[:, None])


def in_a_scan(x, *edges):
    return lax.scan(lambda x, _: (jnp.tanh(weighted(x, *edges)), None), x, length=2)[0]


def under_grad(x, *edges):
    return jax.grad(lambda x: jnp.sin(weighted(x, *edges)).sum())(x)


FUNCTIONS = [both_ends, stored_updates, many_numbers, in_a_scan, under_grad]


def sorts(module):
    return [x for each in module.computations() for x in each.instructions if x.opcode == "sort"]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_pass_keeps_the_meaning(function, monkeypatch):
    monkeypatch.setattr(buckets, "MIN_TABLE_CACHES", 0)
    args = X, WEIGHTS, SOURCES, TARGET_ROWS
    module = optimized(lambda *args: (function(*args), args), *args)
    assert sorts(module)
    for ours, theirs in zip(interpret(module, args), jax.tree.leaves(jax.jit(function)(*args))):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
def test_compiled_code_agrees_with_xla(target, monkeypatch):
    monkeypatch.setattr(buckets, "MIN_TABLE_CACHES", 0)
    assert_matches_xla(weighted, X, WEIGHTS, SOURCES, TARGET_ROWS, target=target)


def test_only_a_table_that_misses_the_cache_is_worth_a_sort():
    def shapes(rows):
        edges = (jax.ShapeDtypeStruct((8 * rows,), x.dtype) for x in (WEIGHTS, SOURCES, TARGET_ROWS))
        return jax.ShapeDtypeStruct((rows, 64), X.dtype), *edges

    assert not sorts(optimized(weighted, *shapes(50_000), target="sm_90"))
    [sort] = sorts(optimized(weighted, *shapes(500_000), target="sm_90"))
    assert len(sort.operands) == 3
