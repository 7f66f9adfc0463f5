"""The elementwise work between two layers runs in the first one's implicit GEMM."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import EMULATED, TARGETS, assert_matches_xla, normal

from hlocc import frontend
from hlocc.driver import Compilation
from hlocc.fusion.kernel import FusedKernel
from hlocc.interpreter import interpret
from hlocc.kernels.convolution import tuning
from hlocc.options import Options
from hlocc.targets import parse_target

GPUS = [target for target in TARGETS if target != "cpu"]


@pytest.fixture(autouse=True)
def _small_results_take_epilogues(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_EPILOGUE_SIZE", 0)


def conv(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def block(x, w, gain, bias, residual):
    y = conv(x, w) * gain + bias + residual
    return jnp.where(y > 0, y, y / 8)


def arguments(dtype):
    image, channels = (2, 5, 7, 24), 24
    arrays = normal(*image), normal(3, 3, channels, channels) / 8, normal(channels), normal(channels, seed=1)
    return [x.astype(dtype) for x in (*arrays, normal(*image, seed=1))]


def fused_kernels(function, *args):
    module = frontend.parse(jax.jit(function).lower(*args).as_text())
    specs = Compilation(module, parse_target(EMULATED[0]), Options(libraries=False)).assignment.specs
    return [spec for spec in specs if isinstance(spec, FusedKernel) and spec.domain[-1] == args[0].size]


def test_no_pass_over_the_image_stands_between_layers():
    def network(x, *rest):
        return lax.fori_loop(0, 9, lambda _, x: block(jax.nn.silu(conv(x, rest[0])), *rest), x)

    assert not fused_kernels(network, *arguments(np.float32))


def test_a_value_that_others_need_too_is_stored():
    def both(x, w, *_):
        y = conv(x, w)
        return jnp.tanh(y), y.sum()

    assert_matches_xla(both, *arguments(np.float32), target=GPUS[0], tolerance=2e-3, libraries=False)


@pytest.mark.parametrize(("target", "dtype"), list(zip(GPUS, [np.float32, jnp.bfloat16])))
def test_extreme_values(target, dtype):
    x, w, gain, bias, residual = arguments(dtype)
    gain[:3], residual[0, 0, 0, 3:7] = (np.inf, np.nan, 0), (np.inf, -np.inf, np.nan, -0.0)
    assert not fused_kernels(block, x, w, gain, bias, residual)
    tolerance = 1e-5 if dtype is np.float32 else 2e-2
    assert_matches_xla(block, x, w, gain, bias, residual, target=target, tolerance=tolerance, libraries=False)


def test_the_optimized_module_means_the_same():
    args = arguments(np.float32)
    module = frontend.parse(jax.jit(block).lower(*args).as_text())
    optimized = Compilation(module, parse_target(EMULATED[0]), Options(libraries=False)).optimized
    assert any(getattr(inst.op, "epilogue", None) for inst in optimized.entry.instructions)
    np.testing.assert_allclose(interpret(optimized, args)[0], block(*args), rtol=1e-4, atol=1e-5)
