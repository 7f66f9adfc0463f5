"""A gradient that is written by hand from statistics that another program saved."""

import jax
import jax.numpy as jnp
import pytest
from attentions import forms, optimized
from support import TARGETS, assert_matches_xla, normal


def logits(q, k):
    scores = jnp.einsum("hgqd,hkd->hgqk", q, k) / 4
    return jnp.where(jnp.arange(q.shape[-2])[:, None] >= jnp.arange(k.shape[-2]), scores, -jnp.inf)


def backward(q, k, v, upstream, saved, delta):
    weights = jnp.exp(logits(q, k) - saved)
    of_scores = weights * (jnp.einsum("hgqd,hkd->hgqk", upstream, v) - delta) / 4
    return (
        jnp.einsum("hgqk,hkd->hgqd", of_scores, k),
        jnp.einsum("hgqk,hgqd->hkd", of_scores, q),
        jnp.einsum("hgqk,hgqd->hkd", weights, upstream),
    )


def arguments(length):
    q, upstream = (normal(2, 2, length, 16, seed=seed) for seed in range(2))
    k, v = (normal(2, length, 16, seed=seed) for seed in range(2))
    return q, k, v, upstream, jax.nn.logsumexp(logits(q, k), -1, keepdims=True), normal(2, 2, length, 1)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_the_gradient_is_fused_without_a_forward_pass(target):
    args = arguments(150 if target == "cpu" else 24)
    assert [type(form).__name__ for form in forms(optimized(backward, *args))] == ["Gradient", "Gradient"]
    assert_matches_xla(backward, *args, target=target, tolerance=2e-3 if target.startswith("sm") else 1e-5)


def test_a_shift_for_each_score_is_not_a_statistic():
    q, k, v, upstream, saved, delta = arguments(16)
    args = q, k, v, upstream, saved + normal(2, 2, 16, 16), delta
    assert not forms(optimized(backward, *args))
    assert_matches_xla(backward, *args)
