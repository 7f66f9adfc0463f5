"""Autotuning, on the emulator and with scripted times."""

import jax
import numpy as np
import pytest

from hlocc import api, driver, toolchain
from hlocc.driver import compilation
from hlocc.frontend import parse
from hlocc.ir import Shape, build, dtypes
from hlocc.options import Options
from hlocc.passes.context import Offline
from hlocc.runtime import autotune, devices
from hlocc.targets import parse_target

TARGET = parse_target("gfx1030")
OPTIONS = Options(libraries=False, autotune=True)


@pytest.fixture
def device(monkeypatch):
    toolchain.open_cache().clear()
    monkeypatch.setattr(compilation, "_RUNS_PER_TIMING", 1)
    emulated = devices.device_for(TARGET, "emulator")
    monkeypatch.setattr(devices, "device_for", lambda *_: emulated)
    return compilation.LocalDevice(TARGET, OPTIONS)


def script(monkeypatch, times):
    remaining = iter(times)
    monkeypatch.setattr(autotune, "_time", lambda *_: next(remaining))


def test_the_fastest_right_candidate_wins_and_is_remembered(device, monkeypatch):
    shape = Shape(dtypes.F32, (64,))
    functions = [
        lambda x: build.make("add", x, x),
        lambda x: build.make("multiply", x, x),
        lambda x: build.make("multiply", x, build.full(shape, 2)),
    ]
    candidates = [build.trace("double", [shape], function) for function in functions]
    script(monkeypatch, [3.0, 2.0])
    with pytest.warns(UserWarning, match="result is wrong"):
        assert device.fastest(candidates) == 2
    script(monkeypatch, [])
    assert device.fastest(candidates) == 2


@pytest.mark.filterwarnings("error")
def test_a_tuned_product_is_another_kernel_and_right(device, monkeypatch):
    x = np.random.default_rng(0).standard_normal((40, 40), np.float32)
    text = jax.jit(lambda x: x @ x).lower(x).as_text()
    script(monkeypatch, range(10, 0, -1))
    usual, tuned = (driver.Compilation(parse(text), TARGET, OPTIONS, d).program for d in (Offline(), device))
    assert usual.kernels[0].binary != tuned.kernels[0].binary
    np.testing.assert_allclose(np.asarray(api.Executable([tuned])(x, device="emulator")[0]), x @ x, atol=1e-4)


def attention_gradient(x):
    def attention(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    return jax.vjp(attention, x, x * 0.5, x + 1)[1](x)[1]


def convolution(x):
    x = x.reshape(1, 40, 16)
    return jax.lax.conv_general_dilated(
        x, x[0, :24].reshape(3, 16, 8), (1,), "SAME", None, None, ("NHC", "HIO", "NHC")
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", [convolution, pytest.param(attention_gradient, marks=pytest.mark.slow)])
def test_other_families_are_tuned_too(function, device, monkeypatch):
    x = np.random.default_rng(0).standard_normal((40, 16), np.float32)
    text = jax.jit(function).lower(x).as_text()
    script(monkeypatch, range(30, 0, -1))
    usual, tuned = (driver.Compilation(parse(text), TARGET, OPTIONS, d).program for d in (Offline(), device))
    assert {kernel.binary for kernel in usual.kernels} != {kernel.binary for kernel in tuned.kernels}
    np.testing.assert_allclose(
        np.asarray(api.Executable([tuned])(x, device="emulator")[0]), function(x), atol=1e-4
    )


def test_the_environment_turns_autotuning_on(monkeypatch):
    monkeypatch.setenv("HLOCC_AUTOTUNE", "1")
    assert driver.resolve_options(parse_target("cpu")).autotune
