"""Fused attention agrees with XLA, and what only looks like attention is left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import SPELLINGS, causal, distance, forms, inputs, mix, optimized, scores, with_gradient
from support import TARGETS, assert_matches_xla, normal

import hlocc

SLOW = pytest.mark.slow
NATIVE = TARGETS[0]  # the CPU, or a real GPU
TOLERANCES = {jnp.float32: 1e-5, jnp.bfloat16: 1e-2, jnp.float16: 2e-3}


def check(function, *args, target=NATIVE):
    with jax.default_matmul_precision("highest" if args[0].dtype == np.float32 else "default"):
        assert_matches_xla(
            function, *args, target=target, tolerance=TOLERANCES[jnp.dtype(args[0].dtype).type]
        )


def check_fused(function, *args, target=NATIVE):
    notes = [text for _, text in optimized(function, *args, target=target).notes]
    assert notes and not any("not fused" in text for text in notes), notes
    check(function, *args, target=target)


@pytest.mark.parametrize("attention", SPELLINGS)
def test_spelling_and_its_gradient(attention):
    check_fused(with_gradient(attention), *inputs())


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("attention", SPELLINGS)
def test_spelling_in_bf16(attention, target):
    check_fused(with_gradient(attention), *inputs(1, 70, 150, dtype=jnp.bfloat16), target=target)


@pytest.mark.parametrize("target", [target for target in TARGETS if target != "cpu"][:1])
@pytest.mark.parametrize("rows, keys", [(20, 1100), (1100, 20)])
def test_a_long_sum_of_a_gradient_is_split(rows, keys, target):
    function, args = with_gradient(causal), inputs(1, rows, keys, 1, 16)
    assert max(form.splits for form in forms(optimized(function, *args, target=target))[1:]) == 2
    check_fused(function, *args, target=target)


@pytest.mark.parametrize("target", TARGETS[-2:][:1])
@pytest.mark.parametrize("window", [600, 230])
def test_tiles_inside_a_mask_leave_it_out(window, target):
    def attention(q, k, v):
        behind = distance(q, k)
        return mix(jax.nn.softmax(jnp.where((behind < 0) | (behind >= window), -1e30, scores(q, k))), v)

    args = inputs(1, 520, 530, 1, 16, dtype=jnp.bfloat16)[:3]
    assert forms(optimized(attention, *args, target=target))[0].scores.mask
    check_fused(attention, *args, target=target)


@pytest.mark.parametrize(
    "rows, keys, depth", [(1, 9, 1), (5, 200, 33), (300, 131, 80), (9, 40, 256), (20, 40, 576)]
)
def test_awkward_sizes(rows, keys, depth):
    check_fused(with_gradient(causal), *inputs(1, rows, keys, 3, depth))


def test_scratch_does_not_grow_with_the_score_matrix():
    shape = jax.ShapeDtypeStruct((1, 4096, 2, 32), np.float32)
    executable = hlocc.compile(jax.jit(with_gradient(causal)).lower(*[shape] * 4), target="cpu")
    assert executable.temp_bytes < 4096 * 4096 // 16


def test_equal_layers_share_their_kernels():
    def layers(count):
        def model(q, k, v):
            for _ in range(count):
                q = causal(q, k, v)
            return q

        return len(hlocc.compile(jax.jit(model).lower(*inputs()[:3]), target="cpu").kernels)

    assert layers(4) == layers(1) == 1


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("position", [-1, pytest.param(3, marks=SLOW), pytest.param(700, marks=SLOW)])
def test_decoding_reads_a_cache_up_to_a_position(target, position):
    def decode(q, k, v, position):
        s = jnp.einsum("bgrd,bgtd->bgrt", q, k).astype(jnp.float32) / 4
        weights = jax.nn.softmax(jnp.where(jnp.arange(k.shape[2]) <= position, s, -1e30))
        return jnp.einsum("bgrt,bgtd->bgrd", weights.astype(v.dtype), v)

    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 2, n, 24)).astype(jnp.bfloat16) for n in (3, 800, 800))
    (form,) = forms(optimized(decode, q, k, v, np.int32(position), target=target))
    assert form.scores.skip is not None
    assert (form.splits > 1) == (target != "cpu")
    check(decode, q, k, v, np.int32(position), target=target)


@pytest.mark.parametrize("fill", [-np.inf, -1e30, pytest.param(-2e4, marks=SLOW)])
def test_rows_that_padding_masks_wholly(fill):
    """The causal mask skips tiles, which a row without any key needs after all."""

    def attention(q, k, v, is_token):
        mask = (distance(q, k) >= 0) & is_token[:, None, None, :]
        return mix(jax.nn.softmax(jnp.where(mask, scores(q, k), fill)), v)

    def both(q, k, v, upstream, is_token):
        return with_gradient(lambda q, k, v: attention(q, k, v, is_token))(q, k, v, upstream)

    args = *inputs(2, 150, 150), np.arange(150) >= np.array([[0], [7]])
    assert all(form.scores.skip is not None for form in forms(optimized(both, *args)))
    check_fused(both, *args)


MASKS = {
    "window": lambda i, j: jnp.abs(i - j) <= 9,
    "blocks": lambda i, j: i // 50 == j // 50,
    "prefix": lambda i, j: (j < 20) | (j <= i),
    "future": lambda i, j: ~(2 * j < i - 3),
    "dilated": lambda i, j: (j <= i) & ((i - j) % 3 == 0),
}


@pytest.mark.parametrize("mask", ["blocks", *(pytest.param(m, marks=SLOW) for m in MASKS if m != "blocks")])
def test_skipping_changes_no_result(mask):
    def attention(q, k, v):
        allowed = MASKS[mask](jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1]))
        return mix(jax.nn.softmax(jnp.where(allowed, scores(q, k), -jnp.inf)), v)

    args = inputs(1, 200, 200, 1, 8)
    assert all(form.scores.skip is not None for form in forms(optimized(with_gradient(attention), *args)))
    check_fused(with_gradient(attention), *args)


def test_logsumexp_comes_from_the_kernel():
    def attention(q, k, v):
        s = scores(q, k)
        return mix(jax.nn.softmax(s), v), jax.nn.logsumexp(s, -1).transpose(2, 0, 1)

    check_fused(attention, *inputs()[:3])


def test_a_bias_that_an_earlier_dot_gives():
    def attention(q, k, v, pairs, projection):
        return mix(jax.nn.softmax(jnp.einsum("bqkc,ch->bhqk", pairs, projection) + scores(q, k)), v)

    check_fused(attention, *inputs()[:3], normal(2, 70, 83, 4), normal(4, 2))


def test_slices_of_one_projection_are_not_copied():
    def attention(qkv):
        return causal(*(x.reshape(2, 40, 3, 8) for x in jnp.split(qkv, 3, -1))).reshape(2, 40, 24)

    qkv = np.random.default_rng(0).standard_normal((2, 40, 72), np.float32)
    assert len(hlocc.compile(jax.jit(attention).lower(qkv), target="cpu").kernels) == 1
    check_fused(attention, qkv)


def test_a_projection_that_keys_share_with_queries_keeps_its_bias():
    def attention(x, weight, bias):
        return causal(*(y.reshape(2, 640, 2, 16) for y in jnp.split(x @ weight + bias, 3, -1)))

    args = normal(2, 640, 32), normal(32, 96), normal(96)
    [fused] = [x for x in optimized(attention, *args).entry.instructions if x.opcode == "attention"]
    assert len(fused.operands) == 1


def _exponents(s):
    return jnp.exp(s - s.max(-1, keepdims=True))


NEAR_MISSES = {
    "are a result": lambda s, v: (mix(w := jax.nn.softmax(s), v), w),
    "no dot sums the weights over the keys": lambda s, v: mix(jax.nn.softmax(s, -2), v),
    "does not subtract": lambda s, v: mix(jnp.exp(s) / jnp.exp(s).sum(-1, keepdims=True), v),
    "not a softmax": lambda s, v: mix(jax.nn.softmax(s) ** 2, v),
    "not a softmax, or": lambda s, v: mix(jnp.minimum(jax.nn.softmax(s), 0.9), v),
    "not a softmax, or a": lambda s, v: mix((e := _exponents(s)) / (1e-6 + e.sum(-1, keepdims=True)), v),
    "neither part": lambda s, v: mix((e := _exponents(s)) / (e * e).sum(-1, keepdims=True), v),
    "different rows or keys": lambda s, v: mix(jax.nn.softmax(s + s.swapaxes(-1, -2)), v),
    "used elsewhere": lambda s, v: (mix(w := jax.nn.softmax(s), v), (w * s).sum(-1)),
    "values depend": lambda s, v: mix(jax.nn.softmax(s), v * s.max(-1).swapaxes(1, 2)[..., None]),
    "keys alone": lambda s, v: mix(jax.nn.softmax(s, (-2, -1)), v),
    "other axes": lambda s, v: jnp.einsum("bhqk,bkhd->bqd", jax.nn.softmax(s), v),
    "another axis": lambda s, v: (mix(w := jax.nn.softmax(s), v), w.sum(0)),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_miss_is_explained_and_right(reason):
    def program(q, k, v):
        return NEAR_MISSES[reason](scores(q, k), v)

    args = inputs(2, 16, 16, 2, 16)[:3]
    module = optimized(program, *args)
    assert not forms(module)
    assert any("not fused" in text and reason in text for _, text in module.notes), module.notes
    check(program, *args)


def test_a_maximum_whose_gradient_is_not_zero():
    function, args = with_gradient(lambda q, k, v: mix(_exponents(scores(q, k)), v)), inputs(2, 16, 24, 2, 8)
    assert not forms(optimized(function, *args))
    check(function, *args)


def test_scores_of_two_caches_that_are_concatenated():
    def attention(q, k, v):
        return mix(jax.nn.softmax(jnp.concatenate([scores(q, k[:, :50]), scores(q, k[:, 50:])], -1)), v)

    [(_, note)] = optimized(attention, *inputs()[:3]).notes
    assert "not fused" in note and "concatenate the keys" in note


def test_an_activation_is_not_reported():
    def loss(x, up, bias, down):
        return (jax.nn.gelu(x @ up + bias, approximate=False) @ down).sum()

    args = [np.ones(dims, "f") for dims in [(4, 17, 16), (16, 32), 32, (32, 16)]]
    assert not optimized(jax.value_and_grad(loss, (0, 1, 2, 3)), *args).notes


def test_a_classifier_is_not_reported():
    def loss(x, w):
        return jax.nn.log_softmax(x @ w)[:, 0].sum()

    assert not optimized(jax.grad(loss, (0, 1)), np.ones((16, 16), "f"), np.ones((16, 32), "f")).notes
