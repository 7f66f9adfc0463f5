"""Code that asks which platform it runs on."""

import os

import jax
import numpy as np
import pytest

OWN_FACTOR = {"cpu": 1, "sm_": 2, "gfx": 3}[os.environ.get("HLOCC_TARGET", "cpu")[:3]]


@pytest.mark.parametrize(
    ("platforms", "expected"),
    [
        (["cuda", "cpu", "rocm"], OWN_FACTOR),
        (["cuda", "rocm"], max(OWN_FACTOR, 2)),
        (["cpu"], 1),
        (["cpu", "hlocc"], 4),
    ],
)
def test_an_export_for_other_platforms_runs_with_its_gradient(plugin, platforms, expected):
    def scaled(x):
        return jax.lax.platform_dependent(
            x, cpu=lambda x: x, cuda=lambda x: 2 * x, rocm=lambda x: 3 * x, default=lambda x: 4 * x
        ).sum()

    x = np.ones(3, np.float32)
    value, gradient = jax.value_and_grad(jax.export.export(jax.jit(scaled), platforms=platforms)(x).call)(x)
    assert value.devices() == {plugin}
    assert (value, gradient.tolist()) == (3 * expected, [expected] * 3)


@pytest.mark.parametrize(
    ("alias", "variables"), [("cpu", {}), ("gpu", {"HLOCC_TARGET": "gfx942", "HLOCC_DEVICE": "emulator"})]
)
def test_an_alias_reaches_libraries_and_not_jax(run_script, alias, variables):
    script = """
        first = jax.default_backend()
        [device] = jax.devices("hlocc")
        y = jax.jit(lambda x: jax.pure_callback(np.sort, x, -x))(jnp.arange(2.0))
        print(first, device.platform, y.devices() == {device}, y.tolist(), jax.devices(first)[0].platform)
    """
    printed = run_script(script, HLOCC_PLATFORM_ALIAS="1", **variables)
    assert printed.strip() == f"{alias} {alias} True [-1.0, -0.0] {alias}"
