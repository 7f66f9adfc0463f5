"""The gradient of a bias or a temperature comes from a kernel that recomputes the scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import distance, forms, inputs, mix, optimized, scores
from support import TARGETS, assert_matches_xla, normal

import hlocc
from hlocc.kernels.attention.form import KEY, ROW

GPU = TARGETS[-2:][0]  # an emulated one, or a real one
BATCH, LENGTH, HEADS, BUCKETS = 3, 70, 2, 9


def relative(table, q, k):
    """T5's bias: a number for each head and each range of distances."""
    return table[jnp.clip(distance(q, k) // 4 + 4, 0, BUCKETS - 1)].transpose(2, 0, 1)


LEARNED = {
    "relative": ((BUCKETS, HEADS), lambda s, table, q, k: s + relative(table, q, k)),
    "for each matrix": ((BATCH, HEADS, LENGTH, LENGTH), lambda s, bias, q, k: s + bias),
    "for each key": ((BATCH, 1, 1, LENGTH), lambda s, bias, q, k: s + bias),
    "slopes": ((HEADS, 1, 1), lambda s, slopes, q, k: s + slopes * jnp.abs(distance(q, k)) / 30),
    "temperature": ((), lambda s, scale, q, k: s * scale),
}


def check_fused(function, *args, target=TARGETS[0]):
    notes = [text for _, text in optimized(function, *args, target=target).notes]
    assert notes and not any("not fused" in text for text in notes), notes
    with jax.default_matmul_precision("highest"):
        assert_matches_xla(function, *args, target=target, tolerance=2e-5)


@pytest.mark.parametrize("name, target", [*((name, TARGETS[0]) for name in LEARNED), ("relative", GPU)])
def test_gradient(name, target):
    dims, adjust = LEARNED[name]

    def loss(learned, q, k, v, upstream):
        s = jnp.where(distance(q, k) >= 0, adjust(scores(q, k), learned, q, k), -1e9)
        return jnp.vdot(mix(jax.nn.softmax(s), v), upstream)

    wanted = (0,) if target == GPU else (0, 1, 2, 3)
    check_fused(
        jax.value_and_grad(loss, wanted), normal(*dims), *inputs(BATCH, LENGTH, LENGTH, HEADS), target=target
    )


def shared_by_layers(table, q, k, v, is_token):
    """The bias is joined with the padding mask once, so its gradient is summed over the layers first."""
    bias = relative(table, q, k) + jnp.where(is_token, 0, -1e9)[:, None, None]
    for _ in range(3):
        q = mix(jax.nn.softmax(scores(q, k) + bias), v)
    return (q * q).sum()


def test_a_bias_that_layers_share():
    args = normal(BUCKETS, HEADS), *inputs(32, LENGTH, LENGTH, HEADS, 8)[:3], normal(32, LENGTH) > -1
    gradient = jax.grad(shared_by_layers, (0, 1))
    stored = [form.stored for form in forms(optimized(gradient, *args)) if getattr(form, "stored", None)]
    assert [x.repeats for x in stored] == [4] * 3
    check_fused(gradient, *args)


def test_scratch_does_not_grow_with_the_batch_of_matrices():
    def loss(table, q, k, v):
        return mix(jax.nn.softmax(scores(q, k) + relative(table, q, k)), v).sum()

    shape = jax.ShapeDtypeStruct((32, 1024, HEADS, 8), np.float32)
    lowered = jax.jit(jax.grad(loss, (0, 1, 2, 3))).lower(normal(BUCKETS, HEADS), *[shape] * 3)
    assert hlocc.compile(lowered, target="cpu").temp_bytes < 32 * HEADS * 1024 * 1024


def test_a_bias_whose_heads_are_innermost_is_transposed_first():
    def loss(table, q, k, v):
        return jnp.sum(mix(jax.nn.softmax(scores(q, k) + relative(table, q, k)), v) ** 2)

    args = normal(BUCKETS, HEADS), *inputs(BATCH, LENGTH, LENGTH, HEADS)[:3]
    found = forms(optimized(jax.grad(loss, range(4)), *args, target="gfx942"))
    loads = [node.index for form in found for node in form.scores.nodes if node.op == "load"]
    assert [index.stride(KEY) for index in loads if {ROW, KEY} <= index.variables] == [1] * 4
