"""On each AMD chip, attention and convolution use the matrix unit, do not spill, and are right."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attentions import causal, inputs, with_gradient
from convolutions import CASES, layer
from support import assert_matches_xla

from hlocc import driver
from hlocc.frontend import parse
from hlocc.options import Options
from hlocc.targets import parse_target
from hlocc.toolchain.resources import kernel_resources

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx1030"]
TYPES = {"bf16": (jnp.bfloat16, 1e-2), "f16": (np.float16, 2e-3), "f32": (np.float32, 1e-5)}


def cases(*quick):
    pairs = [(chip, name) for chip in CHIPS for name in TYPES]
    return [pytest.param(*pair, marks=() if pair in quick else pytest.mark.slow) for pair in pairs]


def assert_good_code(function, args, chip, name, stem):
    target, module = parse_target(chip), parse(jax.jit(function).lower(*args).as_text())
    program = driver.Compilation(module, target, Options(libraries=False), listings=True).program
    kernels = [kernel for kernel in program.kernels if kernel.name.startswith(stem)]
    assert len(kernels) == 3
    for kernel in kernels:
        assert bool(re.search(r"\bv_(mfma|wmma)_", kernel.assembly)) == (name in target.matrix_types)
        assert kernel_resources(kernel, target).scratch_bytes == 0


@pytest.mark.parametrize("chip, name", cases(("gfx1201", "bf16")))
def test_attention(chip, name):
    dtype, tolerance = TYPES[name]
    function, args = with_gradient(causal), inputs(1, 70, 83, 1, 72, dtype)
    assert_good_code(function, args, chip, name, "attention")
    assert_matches_xla(function, *args, target=chip, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("depth", [64, 128, 256, 512])
def test_attention_at_model_sizes(chip, depth):
    args = [jax.ShapeDtypeStruct((8, 1024, 12, depth), jnp.bfloat16)] * 4
    assert_good_code(with_gradient(causal), args, chip, "bf16", "attention")


@pytest.mark.parametrize("chip, name", cases(("gfx942", "bf16")))
def test_convolution(chip, name):
    dtype, tolerance = TYPES[name]
    function, args = layer(CASES["strided"], dtype)
    assert_good_code(function, args, chip, name, "convolution")
    assert_matches_xla(function, *args, target=chip, tolerance=tolerance)
