"""Each condition that fused attention relies on, at the values that would break it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import added_mask_and_slopes, forms, inputs, optimized
from random_attentions import RandomAttention, fault
from support import TARGETS, assert_matches_xla, normal, run

NATIVE = TARGETS[0]  # the CPU, or a real GPU
GPU = TARGETS[-2:][0]  # an emulated one, or a real one
PLAIN = RandomAttention(
    mask="causal",
    fill=-np.inf,
    masking="select",
    before="none",
    after="none",
    softmax="library",
    guard="none",
    sizes=(1, 130, 150),
    depth=16,
    dtype="float32",
    magnitude=1,
    seed=0,
)
CASES = {
    "scaled huge scores": {"fill": -1e30, "masking": "add", "after": "scale", "magnitude": 2.0**30},
    "guard of an added mask": {"mask": "loaded", "masking": "add", "guard": "mask"},
    "guard of whole rows": {"mask": "first rows empty", "after": "temperature", "guard": "row"},
    "guard that misses the empty rows": {"mask": "first rows empty", "guard": "dropout"},
    "guard against NaN": {"mask": "first rows empty", "guard": "nan_to_num"},
    "guard with split keys": {"mask": "first rows empty", "guard": "masked_fill", "sizes": (1, 9, 600)},
    "mask that wraps around": {"mask": "wrapping sum", "fill": -1e9},
    "segments": {"mask": "segments", "sizes": (4, 520, 530), "fill": -1e9},
    "guard of segments": {"mask": "segments", "sizes": (4, 520, 530), "guard": "mask"},
    "sink under huge scores": {"sink": "concatenated", "mask": "first rows empty", "magnitude": 2.0**30},
    "learned bias in empty rows": {"before": "bias", "learns_bias": True, "mask": "first rows empty"},
    "scores near the fill": {"before": "near the fill", "fill": -1e3},
    "scores that outweigh an added fill": {"masking": "add", "fill": -1e9, "magnitude": 2.0**15},
}
QUICK_ON_GPU = ["scaled huge scores"]


def cases():
    for target in TARGETS:
        for name in CASES:
            is_quick = target == NATIVE or (target == GPU and name in QUICK_ON_GPU)
            yield pytest.param(name, target, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("name, target", list(cases()))
def test_fused_agrees_with_unfused(name, target):
    assert fault(PLAIN._replace(**CASES[name]), target) is None


@pytest.mark.parametrize("masking", ["select", "masked_fill", "add", "subtract"])
@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_ordinary_masks_still_skip_tiles(masking, fill):
    """Only the first keys are visible, so a NaN among the last values shows whether their tile is read."""
    case = PLAIN._replace(masking=masking, fill=fill, before="scale", sizes=(1, 20, 520))
    q, k, v, *rest = case.arguments()
    v[:, -1] = np.nan
    program = jax.jit(lambda *args: case.function(*args)[0], keep_unused=True)
    (output,) = run(program.lower(q, k, v, *rest), [q, k, v, *rest], NATIVE)
    np.testing.assert_allclose(output, program(q, k, np.nan_to_num(v), *rest), atol=1e-5)


@pytest.mark.parametrize("mask", ["stored band", "segments", "float segments"])
def test_stored_masks_skip_tiles(mask):
    case = PLAIN._replace(mask=mask, fill=-1e9, sizes=(4, 512, 800))
    q, k, v, upstream, position, flags, bias = case.arguments()
    flags[0], flags[:, 0] = np.arange(800) % 4 > 0, np.arange(512) % 4 > 0
    v[:, -1], rest = np.nan, [upstream, position, flags, bias]
    program = jax.jit(lambda *args: case.function(*args)[0], keep_unused=True)
    (output,) = run(program.lower(q, k, v, *rest), [q, k, v, *rest], NATIVE)
    np.testing.assert_allclose(output, program(q, k, np.nan_to_num(v), *rest), atol=1e-5)


def test_slopes_under_an_added_mask_still_skip_tiles():
    q, k, v, _ = inputs(1, 20, 520)
    v[:, -1] = np.nan
    (output,) = run(jax.jit(added_mask_and_slopes).lower(q, k, v), [q, k, v], NATIVE)
    np.testing.assert_allclose(output, jax.jit(added_mask_and_slopes)(q, k, np.nan_to_num(v)), atol=1e-2)


def attend(logits):
    def attention(q, k, v, extra):
        with jax.default_matmul_precision("highest"):
            return jax.nn.softmax(logits(q @ k.T, extra)) @ v

    return attention


def matrices(dtype=np.float32):
    return [normal(n, 16, dtype=dtype, seed=seed) for seed, n in enumerate((20, 40, 40))]


def test_negation_keeps_the_sign_of_zero():
    bias = np.where(np.arange(40) % 3 == 0, 0, 2).astype(np.float32)
    function = attend(lambda s, bias: s + 1 / -(jnp.abs(s) * bias))
    assert forms(optimized(function, *matrices(), bias, target=GPU))
    assert_matches_xla(function, *matrices(), bias, target=GPU)


def test_a_wide_soft_cap_keeps_small_scores():
    def attention(q, k, v):
        s = jnp.matmul(q, k.T, preferred_element_type=np.float32)
        return jax.nn.softmax(1e7 * jnp.tanh(s * 1e-7)).astype(v.dtype) @ v

    assert forms(optimized(attention, *matrices(jnp.bfloat16), target=GPU))
    assert_matches_xla(attention, *matrices(jnp.bfloat16), target=GPU, tolerance=1e-2)


ROW_GUARDS = {
    "even rows": lambda weights, s: jnp.where(jnp.arange(20)[:, None] % 2 == 0, weights, 0),
    "nan_to_num": lambda weights, s: jnp.nan_to_num(weights),
    "finite maximum": lambda weights, s: jnp.where(jnp.isfinite(s.max(-1, keepdims=True)), weights, 0),
}


@pytest.mark.parametrize("guard", ROW_GUARDS)
@pytest.mark.parametrize("target", [NATIVE, pytest.param(GPU, marks=pytest.mark.slow)])
def test_rows_whose_softmax_is_undefined(target, guard):
    """Two rows each hold a NaN, a +inf, and only -inf."""
    bias = np.zeros((20, 40), np.float32)
    bias[0:2, 7], bias[2:4, 7], bias[4:6] = np.nan, np.inf, -np.inf

    def attention(q, k, v, bias):
        with jax.default_matmul_precision("highest"):
            s = q @ k.T + bias
            return ROW_GUARDS[guard](jax.nn.softmax(s), s) @ v, jax.nn.logsumexp(s, -1), s.max(-1)

    assert forms(optimized(attention, *matrices(), bias, target=target))
    assert_matches_xla(attention, *matrices(), bias, target=target)


def _under_many_conditions(weights, flags):
    result = 2 * weights
    for flag in flags:
        result = jnp.where(flag, result, weights)
    return result


LOOKALIKES = {
    "a tiny addend": lambda weights, flags: weights + 1e-13,
    "a rare select": _under_many_conditions,
    "NaN replaced by one": lambda weights, flags: jnp.nan_to_num(weights, nan=1),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_softmax_keeps_its_meaning(name):
    def attention(q, k, v, flags):
        rows = jnp.arange(20)[:, None]
        weights = jax.nn.softmax(jnp.where((jnp.arange(40) > 0) & (rows > 0), q @ k.T, -np.inf))
        return jnp.matmul(LOOKALIKES[name](weights, flags), v, precision="highest")

    q, k, v = matrices()
    v[0] = 1e13
    flags = tuple(normal(20, 40, seed=seed) > -2 for seed in range(10))
    assert_matches_xla(attention, q, k, v, flags, target=NATIVE, tolerance=1e-2)
