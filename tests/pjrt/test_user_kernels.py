"""Pallas and Triton kernels, against NumPy. The checks are in `kernel_checks.py`."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest

import hlocc

jax = pytest.importorskip("jax")
pytest.importorskip("jax_triton")

from support import EMULATED, TARGETS, device_of  # noqa: E402

GPUS = [target for target in TARGETS if target != "cpu"]
PALLAS = ["pallas_matmul", "pallas_layer_norm", "pallas_attention", "pallas_in_place_in_a_scan"]
TRITON = ["triton_softmax", "triton_decorators_and_references", "triton_on_constants", "saved_and_loaded"]


@pytest.fixture
def check(run_script):
    def run(target, *names):
        device = device_of(target) or ("cpu" if target == "cpu" else "gpu")
        script = Path(__file__).with_name("kernel_checks.py")
        # Triton's own settings must not take the lines out of a fault's report.
        output = run_script(
            script, *names, HLOCC_TARGET=target, HLOCC_DEVICE=device, TRITON_DISABLE_LINE_INFO="1"
        )
        assert output.splitlines() == [f"{name} passed" for name in names]

    return run


@pytest.mark.parametrize("target", [GPUS[0], *(pytest.param(x, marks=pytest.mark.slow) for x in GPUS[1:])])
def test_triton_kernels(check, target):
    check(target, *TRITON, *(["triton_fault"] if target in EMULATED else []))


def test_pallas_on_the_cpu_and_cudnn_attention(check):
    check("cpu", "pallas_matmul", "pallas_in_place_in_a_scan", "cudnn_attention")


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_pallas_kernels_with_gradients(check, target):
    has_triton = target in EMULATED and importlib.util.find_spec("jax._src.pallas.triton")
    check(target, *PALLAS, *(["pallas_fault"] if has_triton else []))


def test_mosaic_gpu_is_refused_by_name(plugin):
    from jax._src.pallas.mosaic_gpu.core import CompilerParams
    from jax.experimental import pallas as pl

    def copy(x, out):
        out[...] = x[...]

    x = np.ones(128, np.float32)
    with pytest.raises(hlocc.Error, match="does not compile Mosaic GPU kernels"):
        pl.pallas_call(copy, jax.typeof(x), compiler_params=CompilerParams())(x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": [1]}, "does not describe a kernel"),
        ({"arguments": [["operand", 1]]}, "there is no operand 1"),
        ({"aliases": [[0, 0]]}, "must have one type"),
        ({"text": "module {}"}, "has no public function"),
        ({"text": "tt.func public @f(%n: i32) {"}, r"f takes \(i32\), and got other arguments"),
    ],
)
def test_a_malformed_call_is_a_clear_error(changes, message):
    code = {
        "text": "",
        "vendor": "amd",
        "arguments": [["result", 0]],
        "grid": [1] * 3,
        "warps": 4,
        "stages": 1,
    }
    program = f"""ENTRY main {{
      x = f32[4] parameter(0)
      ROOT y = f32[8] custom-call(x), custom_call_target="hlocc_triton",
        backend_config={json.dumps(json.dumps(code | changes))}
    }}"""
    with pytest.raises(hlocc.Error, match=message):
        hlocc.compile("HloModule m\n" + program, target="gfx942")
