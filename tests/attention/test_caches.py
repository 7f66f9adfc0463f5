"""Attention reads stacked, paged and quantized caches where they lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import forms, optimized
from kv_caches import CACHES
from support import TARGETS, assert_matches_xla, normal

import hlocc

BATCH, ROWS, KEYS, DEPTH = 2, 3, 320, 24
LENGTHS = np.array([70, 301], np.int32)
QUICK_ON_GPU = [("paged int8", "gfx942"), ("fp8 layer", "gfx1100")]


def decode(q, k, v, lengths):
    s = jnp.einsum("bqd,bkd->bqk", q, k, preferred_element_type=np.float32) / 4
    weights = jax.nn.softmax(jnp.where(jnp.arange(k.shape[1]) < lengths[:, None, None], s, -1e30))
    return weights.astype(v.dtype) @ v


def temp_bytes(function, *args, **options):
    return hlocc.compile(jax.jit(function, **options).lower(*args), target="cpu").temp_bytes


def cases():
    for target in TARGETS:
        for name in CACHES:
            is_quick = target == TARGETS[0] or (name, target) in QUICK_ON_GPU
            yield pytest.param(name, target, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("name, target", list(cases()))
def test_a_cache_is_read_in_place(name, target):
    rng, q = np.random.default_rng(0), normal(BATCH, ROWS, DEPTH, dtype=jnp.bfloat16)
    k, v = (normal(BATCH, KEYS, DEPTH, dtype=jnp.bfloat16, seed=seed) for seed in range(2))
    (keys, read_keys), (values, read_values) = CACHES[name](k, rng), CACHES[name](v, rng)

    def step(q, keys, values, lengths):
        return decode(q, read_keys(*keys), read_values(*values), lengths)

    args = q, keys, values, LENGTHS
    module = optimized(step, *args, target=target)
    assert forms(module)[0].scores.skip is not None
    computed = (x for x in module.entry.instructions if x.opcode != "parameter" and not x.shape.is_tuple)
    assert max(x.shape.size for x in computed) < k.size
    assert_matches_xla(step, *args, target=target, tolerance=1e-2)


def test_a_carried_stack_is_updated_and_read_in_place():
    def layers(stack, q, lengths):
        def layer(i, state):
            q, stack = state
            stack = stack.at[i, jnp.arange(BATCH), lengths - 1].set(q[:, 0])
            return decode(q, stack[i], stack[i], lengths), stack

        return jax.lax.fori_loop(0, len(stack), layer, (q, stack))

    args = normal(3, BATCH, KEYS, DEPTH), normal(BATCH, ROWS, DEPTH), LENGTHS
    assert temp_bytes(layers, *args, donate_argnums=0) < args[0][0].nbytes / 4
    assert_matches_xla(layers, *args)


def test_a_stack_that_is_overwritten_first_is_not_copied_whole():
    def step(stack, q, i, lengths):
        k = stack[i]
        stack = stack.at[i, :, 0].set(q[:, 0])
        return decode(q, k, stack[i], lengths), stack

    args = normal(8, BATCH, KEYS, DEPTH), normal(BATCH, ROWS, DEPTH), np.int32(5), LENGTHS
    assert temp_bytes(step, *args, donate_argnums=0) < 2 * args[0][0].nbytes
    assert_matches_xla(step, *args)


def test_only_the_slice_of_a_computed_stack_is_computed():
    def step(stack, q, i, lengths):
        return decode(q, jnp.cos(stack)[i], stack[i], lengths)

    args = normal(8, BATCH, KEYS, DEPTH), normal(BATCH, ROWS, DEPTH), np.int32(5), LENGTHS
    assert temp_bytes(step, *args) < 2 * args[0][0].nbytes
    assert_matches_xla(step, *args)
