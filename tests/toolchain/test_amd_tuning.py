"""No AMD card times the kernels, so these hold what can be counted in their code."""

import importlib.metadata
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_matches_xla, normal

from hlocc import driver
from hlocc.cli.analysis import Analysis
from hlocc.cli.estimate import Estimator
from hlocc.frontend import parse
from hlocc.intmath import round_up
from hlocc.kernels.matmul.gpu.matrix_unit import MatrixUnitGemm
from hlocc.kernels.matmul.select import tiling
from hlocc.options import Options
from hlocc.targets import parse_target
from hlocc.toolchain.hot_loop import hot_loop, whole_kernel
from hlocc.toolchain.resources import kernel_resources

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201"]
LISTING = """
    s_load_dword s0, s[0:1], 0x0
.LBB0_1:  ; the outer loop
    v_mov_b32 v0, 0
.LBB0_2:
    .loc 1 2 3
    v_mfma_f32_32x32x8_bf16 a[0:15], v[0:1], v[2:3], a[0:15]
    v_mfma_f32_16x16x16_bf16 a[0:3], v[0:1], v[2:3], a[0:3]
    s_cbranch_scc0 .LBB0_3
    v_add_f32 v0, v0, v1
.LBB0_3:
    s_barrier
    s_cbranch_scc1 .LBB0_2
    s_cbranch_vccz .LBB0_1
    s_endpgm
"""


def on_chips(*quick):
    return pytest.mark.parametrize(
        "chip", [pytest.param(chip, marks=() if chip in quick else pytest.mark.slow) for chip in CHIPS]
    )


def bf16(*dims):
    return jax.ShapeDtypeStruct(dims, jnp.bfloat16)


def compilation(function, args, chip):
    module = parse(jax.jit(function).lower(*args).as_text())
    return driver.Compilation(module, parse_target(chip), Options(libraries=False), listings=True)


def only_kernel(function, args, chip):
    [kernel] = compilation(function, args, chip).kernels
    assert kernel_resources(kernel, parse_target(chip)).scratch_bytes == 0
    return kernel


def attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) / 11
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores).astype(v.dtype), v)


def test_the_hot_loop_is_the_innermost_with_the_products():
    loop = hot_loop(LISTING)
    assert (loop.instructions, loop.matrix_instructions, loop.mfma_share) == (6, 2, 48 / 64)
    assert whole_kernel(LISTING).instructions == 10
    assert hot_loop("s_endpgm") is None


def test_mfmas_are_half_of_attention():
    kernel = only_kernel(attention, [bf16(4, 4096, 16, 128)] * 3, "gfx942")
    assert hot_loop(kernel.assembly).mfma_share >= 0.5
    assert kernel_resources(kernel, parse_target("gfx942")).waves >= 2


def test_attention_takes_few_instructions_for_each_wmma():
    loop = hot_loop(only_kernel(attention, [bf16(4, 4096, 16, 128)] * 3, "gfx1100").assembly)
    has_room_to_prefetch = importlib.metadata.version("triton") >= "3.9"
    assert loop.instructions / loop.matrix_instructions <= (12.5 if has_room_to_prefetch else 21)


@on_chips("gfx942", "gfx1100")
def test_a_large_product(chip):
    kernel = only_kernel(jnp.dot, [bf16(8192, 8192)] * 2, chip)
    loop, whole = hot_loop(kernel.assembly), whole_kernel(kernel.assembly)
    assert loop.count("buffer_load") and not loop.count("global_load")
    assert whole.count("buffer_store") == whole.count("buffer_store_(dwordx[24]|b128)")
    assert chip != "gfx942" or loop.mfma_share >= 0.7


def test_an_array_of_two_gigabytes_takes_no_buffer_loads():
    loop = hot_loop(only_kernel(jnp.dot, [bf16(1 << 20, 1024), bf16(1024, 256)], "gfx942").assembly)
    assert loop.count("global_load") and not loop.count("buffer_load")


@on_chips("gfx942")
def test_the_largest_tile_and_the_order_of_blocks(chip, monkeypatch):
    """Nine or more blocks do not divide evenly among eight dies."""
    monkeypatch.setattr(tiling, "_cost", lambda p, plan, target: (plan.split_k, -plan.rows * plan.columns))
    args = normal(768, 128, dtype=jnp.bfloat16), normal(128, 768, dtype=jnp.bfloat16)
    only_kernel(jnp.dot, args, chip)
    assert_matches_xla(jnp.dot, *args, target=chip, tolerance=1e-3)


@on_chips()
def test_attention_in_its_largest_tiles(chip, monkeypatch):
    monkeypatch.setattr("hlocc.kernels.attention.tuning._TYPICAL_TILE", 128)
    q, k, v = (normal(1, 128, 9, 128, dtype=jnp.bfloat16, seed=seed) for seed in range(3))
    k[0, 5, 3, 7] = np.array(0x7FFF, np.uint16).view(jnp.bfloat16)  # a NaN that a carry would make zero
    assert_matches_xla(attention, q, k, v, target=chip, tolerance=1e-2)


def test_the_products_of_a_transformer_fill_the_chip(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[2] / "benchmarks"), *sys.path])
    from workloads import WORKLOADS

    compiled = compilation(*WORKLOADS["gpt2_train"]("gpu", blank=True, scale=1), "gfx942")
    specs = [spec for spec in compiled.assignment.specs if isinstance(spec, MatrixUnitGemm)]
    grids = [np.prod(spec.emit("k", compiled.target).grid) for spec in specs]
    assert min(blocks / round_up(blocks, 304) for blocks in grids) >= 0.75


@pytest.mark.slow
def test_large_f32_products_use_tf32_unless_told_not_to():
    x, w = normal(256, 1024), normal(1024, 256)
    for precision, rows, is_tf32 in ((None, 256, True), ("highest", 256, False), (None, 32, False)):
        kernels = compilation(partial(jnp.dot, precision=precision), (x[:rows], w), "gfx942").kernels
        assert any("xf32" in kernel.assembly for kernel in kernels) == is_tf32
    assert_matches_xla(jnp.dot, x, w, target="gfx942", tolerance=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [lambda x: attention(x, x, x), lambda x: layer(x, x[0, :128].reshape(2, 2, 64, 32))]
)
def test_other_families_use_tf32(function):
    x = normal(1, 1024, 1, 64)
    assert any("xf32" in kernel.assembly for kernel in compilation(function, [x], "gfx942").kernels)
    assert_matches_xla(function, x, target="gfx942", tolerance=2e-3)


def layer(x, w):
    images = jnp.tile(x.reshape(1, 32, 32, 64), (5, 1, 1, 1))
    return jax.lax.conv_general_dilated(images, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def test_estimates_name_what_bounds_a_kernel():
    """The MI300X moves at most 5.3 TB/s, and does at most 1,307 TFLOP/s."""
    cases = [
        (jnp.dot, [bf16(8192, 8192)] * 2, "matrix", 2 * 8192**3 / 1307e12),
        (jnp.add, [bf16(1 << 28)] * 2, "memory", 6 * 2**28 / 5.3e12),
        (jnp.add, [bf16(64)] * 2, "launch", 4e-6),
    ]
    for function, args, bound, least in cases:
        compiled = compilation(function, args, "gfx942")
        estimate = Estimator(Analysis(compiled), compiled.target).step(*compiled.program.thunks)
        assert estimate.bound == bound and least < estimate.seconds < 2 * least
