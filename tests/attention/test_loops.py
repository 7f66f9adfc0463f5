"""Attention in a scan over layers, and under each policy of `jax.checkpoint`, stores no score matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import SINKS, distance, forms, mix, optimized, scores
from support import TARGETS, assert_matches_xla, normal

LAYERS, HEADS, DEPTH = 3, 2, 8


def model(weigh=jax.nn.softmax, wrap=lambda layer: layer, *, scans=True):
    def loss(weights, x, is_token):
        mask = (distance(x, x) >= 0) & is_token[:, None, None, :]

        def layer(x, w):
            q, k, v = jnp.einsum("bnhd,wde->wbnhe", x, w)
            return x + mix(weigh(jnp.where(mask, scores(q, k), -1e30)), v), None

        if scans:
            return jnp.sin(jax.lax.scan(wrap(layer), x, weights)[0]).sum()
        for w in weights:
            x, _ = wrap(layer)(x, w)
        return jnp.sin(x).sum()

    return jax.value_and_grad(loss)


def arguments(length):
    return (
        normal(LAYERS, 3, DEPTH, DEPTH) / 4,
        normal(2, length, HEADS, DEPTH),
        np.arange(length) < [[length], [60]],
    )


def checkpoint(policy):
    return lambda layer: jax.checkpoint(layer, policy=getattr(jax.checkpoint_policies, policy))


MODELS = {
    "scan": model(),
    "scan with a sink": model(lambda s: SINKS["concatenated"](s, 0.5)),
    "scan, nothing saveable": model(wrap=checkpoint("nothing_saveable")),
    "scan, dots saveable": model(wrap=checkpoint("dots_saveable")),
    "scan, everything saveable": model(wrap=checkpoint("everything_saveable")),
    "dots saveable": model(wrap=checkpoint("dots_saveable"), scans=False),
    "everything saveable": model(wrap=checkpoint("everything_saveable"), scans=False),
}


@pytest.mark.parametrize("name", MODELS)
def test_is_fused_and_skips_tiles(name):
    module = optimized(MODELS[name], *arguments(512))
    assert not any("not fused" in note for _, note in module.notes), module.notes
    assert forms(module) and all(form.scores.skip is not None for form in forms(module))
    values = (inst for computation in module.computations() for inst in computation.instructions)
    assert max(leaf.size for inst in values for leaf in inst.shape.leaves()) < 512 * 512


@pytest.mark.parametrize("name", ["scan", "scan with a sink", "dots saveable"])
def test_is_right(name):
    with jax.default_matmul_precision("highest"):
        assert_matches_xla(MODELS[name], *arguments(70), target=TARGETS[0], tolerance=1e-4)
