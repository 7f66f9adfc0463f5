"""`hlocc run --check` on programs that plain random inputs do not suit."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlocc import pipeline
from hlocc.cli.suited_inputs import Uses, suited_inputs
from hlocc.frontend import parse


def network(x, weights, variances):
    def layer(x, parameters):
        weight, variance = parameters
        return jax.nn.relu(x @ weight) * jax.lax.rsqrt(variance + 1e-5), None

    return jnp.exp(jax.lax.scan(layer, x, (weights, variances))[0] ** 2 / 100)


def test_weights_are_scaled_and_variances_are_positive():
    shapes = [np.zeros(dims, np.float32) for dims in ((4, 64), (8, 64, 64), (8, 64))]
    module = parse(jax.jit(network).lower(*shapes).as_text())
    parameters = [x.shape for x in module.entry.parameters]
    x, weights, variances = suited_inputs(parameters, 0, Uses(module), is_cautious=False)
    assert x.min() < 0 < variances.min()
    assert weights.std() == pytest.approx(1 / 8, rel=0.05)
    assert np.isfinite(jax.jit(network)(x, weights, variances)).all()


# Only an input below 1 gives a number.
ROOT_OF_THE_REST = """x = f32[64] parameter(0)  one = f32[] constant(1)  ones = f32[64] broadcast(one), dimensions={}
  rest = subtract(ones, x)  y = sqrt(rest)"""


def test_inputs_that_give_nan_are_replaced_by_cautious_ones(hlocc):
    Path("root.hlo").write_text(ROOT_OF_THE_REST)
    outcome = hlocc("run", "root.hlo", "--check")
    assert "small and positive" in outcome.err
    assert "check passed" in outcome.out and "NaN" not in outcome.out


def test_a_wrong_nan_is_not_hidden_by_other_inputs(hlocc, monkeypatch):
    def miscompile(module, context):
        for inst in module.entry.instructions:
            inst.opcode = "sqrt" if inst.opcode == "cbrt" else inst.opcode
        module.entry.instructions = list(module.entry.instructions)

    monkeypatch.setitem(pipeline.PASSES, "cse", pipeline.Pass(miscompile, optional=True))
    Path("root.hlo").write_text("x = f32[63] parameter(0)  y = cbrt(x)")
    assert "differ in being NaN or infinite" in hlocc("run", "root.hlo", "--check", status=1).err


def test_a_terminal_shows_the_interpreters_progress(hlocc, examples, monkeypatch):
    assert "interpreting" not in hlocc("run", examples / "softmax.hlo", "--check").err
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    assert re.search(r"interpreting.*9\d%", hlocc("run", examples / "softmax.hlo", "--check").err)


def test_files_hold_dynamic_arrays_at_their_real_sizes(hlocc):
    Path("twice.hlo").write_text("x = f32[<=5] parameter(0)  y = f32[<=10] concatenate(x, x), dimensions={0}")
    np.save("x.npy", np.float32([1, 2]))
    assert "check passed" in hlocc("run", "twice.hlo", "-i", "x.npy", "-o", "y.npy", "--check").out
    assert np.load("y.npy").tolist() == [1, 2, 1, 2]
    assert "results     f32[<=10]\n" in hlocc("inspect", "twice.hlo").out
    np.save("x.npy", np.zeros(6, np.float32))
    assert "must be f32[<=5]" in hlocc("run", "twice.hlo", "-i", "x.npy", status=1).err
