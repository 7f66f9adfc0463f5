"""Hopper's own attention kernels: where they are chosen, their logic on the emulator, and their results on the chip."""

import itertools
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import SPELLINGS, causal, dropout, forms, inputs, mix, optimized, scores, with_gradient
from kv_caches import CACHES
from random_attentions import LARGE_SIZES, SIZES, fault, random_attention, random_narrow_attention
from support import TARGETS, assert_matches_xla, normal, run
from warpgroup_stand_in import StandInAttention

from hlocc import driver
from hlocc.frontend import parse
from hlocc.kernels.attention import family
from hlocc.kernels.attention.form import matrices_along
from hlocc.kernels.attention.tuning import gpu_tiles, suits_warpgroup
from hlocc.kernels.attention.warpgroup.views import bulk_view
from hlocc.options import Options
from hlocc.targets import parse_target
from hlocc.toolchain.tools import find_tools

HOPPER = parse_target("sm_90")
COPIED_CACHES = ("dense", "layer", "keys outermost", "window")
on_hopper = pytest.mark.skipif("sm_90" not in TARGETS, reason="needs an H100 or H200")


@pytest.fixture(params=["gfx1100", pytest.param("sm_90", marks=on_hopper)])
def target(request, monkeypatch, tmp_path):
    """The chip, or an emulated one that stands in for it. Every op that can have two strips has."""
    if request.param == "gfx1100" and request.param not in TARGETS:
        pytest.skip("needs the emulator")
    used = []

    def tiles(form, target):
        if not suits_warpgroup(form, HOPPER):
            return gpu_tiles(form, target)
        used.append(form)
        chosen = gpu_tiles(form, HOPPER)._replace(occupancy=1)
        return chosen._replace(owned=128) if hasattr(form, "guard") and form.scores.rows > 128 else chosen

    monkeypatch.setenv("HLOCC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(family, "gpu_tiles", tiles)
    if request.param == "gfx1100":
        monkeypatch.setattr(family, "WarpgroupAttention", StandInAttention)
    yield request.param
    assert used, "the test met no warpgroup's kernel"


def bf16_inputs(**sizes):
    return inputs(**sizes, dtype=jnp.bfloat16)


def chosen(function, *args):
    return [suits_warpgroup(form, HOPPER) for form in forms(optimized(function, *args, target="sm_90"))]


def over_cache(name):
    rng = np.random.default_rng(0)
    q, k, v = (normal(2, n, 64, dtype=jnp.bfloat16, seed=seed) for seed, n in enumerate((100, 448, 448)))
    (keys, read_keys), (values, read_values) = CACHES[name](k, rng), CACHES[name](v, rng)

    def attend(q, keys, values):
        return causal(q[:, :, None], read_keys(*keys)[:, :, None], read_values(*values)[:, :, None])

    return attend, q, keys, values


def grouped(q, k, v):
    return jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True)


def test_each_kernel_copies_both_of_its_swept_matrices():
    args = bf16_inputs(batch=2, rows=300, keys=300, heads=3, depth=80)
    heads, sequences, positions = 2 * 80, 2 * 80 * 3 * 300, 2 * 80 * 3
    for form in forms(optimized(with_gradient(causal), *args, target="sm_90")):
        tensors = [bulk_view(form, matrix, 64).tensor for matrix in matrices_along(form, form.swept)]
        expected = (3, 2, 300, 80), (heads, sequences, positions), (1, 1, 64, 64)
        assert [(x.dims, x.stride_bytes, x.box) for x in tensors] == [expected] * 2


@pytest.mark.parametrize("heads, is_box", [(8, True), (6, False)])
def test_heads_that_share_their_keys_are_copied_if_a_tile_holds_all_of_them(heads, is_box):
    args = bf16_inputs(rows=64, keys=64, heads=heads, depth=16)
    assert chosen(with_gradient(grouped), *args) == [True, True, is_box]


@pytest.mark.parametrize(
    "attention, depth, dtype",
    [
        (causal, 20, jnp.bfloat16),
        (causal, 256, jnp.bfloat16),
        (causal, 64, np.float32),
        (dropout, 64, jnp.bfloat16),
    ],
)
def test_other_attentions_stay_with_triton(attention, depth, dtype):
    assert chosen(attention, *inputs(depth=depth, dtype=dtype)[:3]) == [False]


@pytest.mark.parametrize("name", CACHES)
def test_pages_and_quantized_caches_stay_with_triton(name):
    assert chosen(*over_cache(name)) == [name in COPIED_CACHES]


@pytest.mark.parametrize("depth", [pytest.param(64, marks=pytest.mark.slow), 128])
def test_ptxas_leaves_the_products_asynchronous(depth):
    """It says so only in a remark, and the kernel is then half as fast."""
    array = jax.ShapeDtypeStruct((8, 1000, 16, depth), jnp.bfloat16)
    module = parse(jax.jit(with_gradient(causal)).lower(*[array] * 4).as_text())
    kernels = driver.Compilation(module, HOPPER, Options(libraries=False), listings=True).kernels
    listings = [kernel.assembly for kernel in kernels if "wgmma" in kernel.assembly]
    assert len(listings) == 3
    for ptx in listings:
        command = find_tools(HOPPER).ptxas, "-v", "--gpu-name=sm_90a", "/dev/stdin", "-o", "/dev/null"
        remarks = subprocess.run(command, input=ptx, capture_output=True, text=True, check=True).stderr
        assert "registers" in remarks and "serialized" not in remarks


def test_grouped_heads_agree_with_xla(target):
    args = bf16_inputs(batch=1, rows=40, keys=40, heads=4, depth=24)
    assert_matches_xla(with_gradient(grouped), *args, target=target, tolerance=2e-2)


@pytest.mark.parametrize("slope", [0.03, -0.03, 1e28])
def test_logits_that_rise_or_fall_along_a_row(target, slope):
    """A slow rise passes the row's shift by less than makes the kernel move it."""

    def attend(q, k, v):
        logits = scores(q, k) + slope * jnp.arange(k.shape[1], dtype=np.float32)
        return mix(jax.nn.softmax(logits), v), logits.max(-1)

    args = bf16_inputs(batch=1, rows=32, keys=330, heads=1, depth=8)[:3]
    assert_matches_xla(attend, *args, target=target, tolerance=1e-2)


@pytest.mark.parametrize("magnitude", [2.0**15, pytest.param(2.0**48, marks=pytest.mark.slow)])
def test_the_gradients_find_the_same_huge_logits(target, magnitude):
    """One key has all of a row's weight, and a logit that is off by one unit would make that 0 or infinite."""
    q, k, v, upstream = bf16_inputs(batch=1, rows=70, keys=70, heads=1, depth=24)
    q, k = ((x * magnitude).astype(jnp.bfloat16) for x in (q, k))
    lowered = jax.jit(with_gradient(causal)).lower(q, k, v, upstream)
    output, *gradients = (x[0, :, 0].astype(float) for x in run(lowered, (q, k, v, upstream), target))
    q, k, v, upstream = (x[0, :, 0].astype(float) for x in (q, k, v, upstream))
    logits = np.where(np.tri(70), q @ k.T * 24**-0.5, -1e30)
    weights = np.eye(70)[logits.argmax(1)]
    np.testing.assert_array_equal(output, weights @ v)
    np.testing.assert_allclose(gradients[2], weights.T @ upstream, rtol=1e-2, atol=1e-6)
    assert np.isfinite(gradients).all()


def narrow_cases(sizes, depths, quick, slow=0):
    """Random attentions that load nothing for each score."""
    cases = (random_narrow_attention(seed, sizes, depths) for seed in itertools.count())
    loading = "loaded", "stored", "dropout", "bias"
    suited = (
        x for x in cases if not any(word in f"{x.mask} {x.guard} {x.before} {x.after}" for word in loading)
    )
    marks = [()] * quick + [pytest.mark.slow] * slow
    return [pytest.param(case, id=str(case.seed), marks=mark) for mark, case in zip(marks, suited)]


@pytest.mark.parametrize("case", narrow_cases(SIZES[:4], [16, 24, 40], quick=1, slow=39))
def test_a_random_attention_agrees_with_the_interpreter(target, case):
    assert fault(case, target) is None


@on_hopper
@pytest.mark.parametrize("case", narrow_cases(LARGE_SIZES[1:3], [64, 128, 80, 104], quick=16))
def test_a_large_random_attention_agrees_with_the_interpreter(case):
    assert fault(case, "sm_90") is None


@on_hopper
def test_tritons_gradient_finds_the_same_huge_logits_under_an_added_mask():
    case = random_attention(24, SIZES + LARGE_SIZES)._replace(mask="causal", depth=104, dtype="bfloat16")
    function, arguments = case.with_caches()
    assert (case.masking, case.magnitude) == ("add", 2**15)
    assert chosen(function, *arguments) == [True, False, False]
    assert fault(case, "sm_90") is None


@on_hopper
@pytest.mark.parametrize("name", COPIED_CACHES)
def test_a_copied_cache_agrees_with_xla(name):
    assert_matches_xla(*over_cache(name), target="sm_90", tolerance=2e-2)


@on_hopper
@pytest.mark.parametrize("attention", SPELLINGS)
def test_each_spelling_agrees_with_xla(attention):
    args = bf16_inputs(rows=600, keys=600, heads=8, depth=80)
    assert_matches_xla(with_gradient(attention), *args, target="sm_90", tolerance=4e-2)
