"""Attention with a sink: one more logit in each row, which takes a share of the weight and has no value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import SINKS, distance, forms, inputs, mix, optimized, scores
from support import TARGETS, assert_matches_xla

GPU = TARGETS[-2:][0]  # an emulated one, or a real one
SINK_LOGITS = np.array([0.5, 6, -np.inf], np.float32)


def logits(q, k):
    """The first rows have no key, and so give zero unless their sink is masked too."""
    return jnp.where(distance(q, k) >= 2, scores(q, k), -np.inf)


def divided_last(q, k, v, sinks):
    s = logits(q, k)
    joined = jnp.concatenate([s, jnp.broadcast_to(sinks, (*s.shape[:-1], 1))], -1)
    e = jnp.exp(joined - joined.max(-1, keepdims=True))
    return mix(e[..., :-1], v) / e.sum(-1, keepdims=True).swapaxes(1, 2)


ATTENTIONS = {
    **{name: lambda q, k, v, sinks, f=f: mix(f(logits(q, k), sinks), v) for name, f in SINKS.items()},
    "divided last": divided_last,
}


def check_fused(function, *args, target=TARGETS[0]):
    [forward, *_] = forms(optimized(function, *args, target=target))
    assert forward.sink is not None and forward.scores.skip is not None
    with jax.default_matmul_precision("highest"):
        assert_matches_xla(function, *args, target=target)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_spelling_and_its_gradient(name):
    def both(q, k, v, upstream, sinks):
        output, pullback = jax.vjp(ATTENTIONS[name], q, k, v, sinks[:, None, None])
        return output, pullback(upstream)

    check_fused(both, *inputs(), SINK_LOGITS[:2])


def test_gradient_of_weights_that_are_masked_again():
    def attention(q, k, v, sinks):
        weights = SINKS["concatenated"](logits(q, k), sinks[:, None, None])
        return mix(jnp.where(distance(q, k) >= 2, weights, 0), v)

    def both(q, k, v, upstream, sinks):
        output, pullback = jax.vjp(attention, q, k, v, sinks)
        return output, pullback(upstream)

    for sinks in SINK_LOGITS[:2], SINK_LOGITS[1:]:
        check_fused(both, *inputs(), sinks)


@pytest.mark.parametrize("target", [TARGETS[0], GPU])
def test_only_one_split_of_the_keys_counts_the_sink(target):
    def attention(q, k, v, sinks):
        return ATTENTIONS["concatenated"](q, k, v, sinks[:, None, None])

    sinks = np.array([*SINK_LOGITS, np.inf, np.nan, 1e30], np.float32)
    check_fused(attention, *inputs(1, 5, 520, len(sinks), 16)[:3], sinks, target=target)


def test_a_floor_on_the_maximum_is_no_sink():
    def attention(q, k, v):
        s = scores(q, k)
        e = jnp.exp(s - jnp.maximum(s.max(-1, keepdims=True), 1))
        return mix(e / e.sum(-1, keepdims=True), v)

    assert not forms(optimized(attention, *inputs()[:3]))
    assert_matches_xla(attention, *inputs()[:3])
