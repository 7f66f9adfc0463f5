"""On each chip the largest tiles use the matrix unit, do not spill, and are right at awkward shapes."""

import jax
import ml_dtypes
import numpy as np
import pytest

from hlocc import api, driver
from hlocc.frontend import parse
from hlocc.kernels.matmul.select import tiling
from hlocc.options import Options
from hlocc.targets import parse_target
from hlocc.toolchain.resources import kernel_resources

INSTRUCTIONS = {"mfma": "v_mfma", "wmma": "v_wmma", "mma": "mma"}
AMD = ("gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1201")
TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "s8": np.int8,
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    "f8e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
}


def cases():
    for chip in (*AMD, "sm_80", "sm_90"):
        for name in TYPES:
            is_quick = (name == "bf16" and chip in AMD) or (chip, name) == ("gfx942", "f8e4m3fnuz")
            yield pytest.param(chip, name, marks=[] if is_quick else [pytest.mark.slow])


def check(function, args, expected, chip, name, monkeypatch):
    # Makes the largest tile that fits win.
    monkeypatch.setattr(
        tiling, "_cost", lambda problem, plan, target: (plan.split_k, -plan.rows * plan.columns)
    )
    target = parse_target(chip)
    with jax.enable_x64():
        module = parse(jax.jit(function).lower(*args).as_text())
    program = driver.Compilation(module, target, Options(libraries=False), listings=True).program
    assert not any(kernel_resources(kernel, target).scratch_bytes for kernel in program.kernels)
    if name in target.matrix_types:
        assert any(INSTRUCTIONS[target.matrix_unit] in kernel.assembly for kernel in program.kernels)
    if chip in AMD:
        (result,) = api.Executable([program])(*args, device="emulator")
        np.testing.assert_array_equal(np.asarray(result), expected)


def small_integers(name, *shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(TYPES[name]) for shape in shapes]


@pytest.mark.parametrize("chip, name", list(cases()))
def test_partial_tiles(chip, name, monkeypatch):
    x, w = small_integers(name, (261, 176), (176, 144))
    wide = {"s8": np.int32, "f64": np.float64}.get(name, np.float32)
    expected = x.astype(wide) @ w.astype(wide)
    check(
        lambda x, w: jax.lax.dot(x, w, preferred_element_type=wide), (x, w), expected, chip, name, monkeypatch
    )


@pytest.mark.parametrize(
    "chip", [c if c == "gfx942" else pytest.param(c, marks=pytest.mark.slow) for c in AMD]
)
@pytest.mark.parametrize("m, n, k", [(131, 67, 45), (136, 152, 40)])
def test_an_epilogue_with_every_kind_of_input(m, n, k, chip, monkeypatch):
    def function(x, w, bias, scale, residual):
        return (x.mT @ w + bias).clip(0) * scale - residual

    args = small_integers("f16", (2, k, m), (2, k, n), (n,), (m, 1), (2, m, n))
    check(function, args, function(*args), chip, "f16", monkeypatch)
