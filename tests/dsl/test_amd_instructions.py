"""Kernels in the kernel language use AMD's own instructions, and agree with XLA or NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_matches_xla, normal, run

from hlocc import driver
from hlocc.frontend import parse
from hlocc.options import Options
from hlocc.targets import parse_target

CHIPS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1201", "gfx906", "gfx1030"]
every_chip = pytest.mark.parametrize(
    "chip", [pytest.param(c, marks=() if c in ("gfx942", "gfx1201") else pytest.mark.slow) for c in CHIPS]
)


def assembly(function, args, chip):
    module = parse(jax.jit(function).lower(*args).as_text())
    compilation = driver.Compilation(module, parse_target(chip), Options(libraries=False), listings=True)
    return "\n".join(kernel.assembly for kernel in compilation.kernels)


@every_chip
def test_reductions_exchange_lanes_by_dpp(chip):
    def function(x):
        return x.sum(1), x.argmax(1)

    x = normal(64, 256)
    text = assembly(lambda x: x.sum(1), [x], chip)
    assert "_dpp" in text and text.count("ds_bpermute") <= (2 if chip.startswith("gfx9") else 0)
    assert_matches_xla(function, x, target=chip)


@every_chip
def test_rounding_to_bf16_is_exact(chip):
    """Every exponent and sign, with the fractions at which a rounding turns, and so every kind of NaN."""
    upper = (np.arange(512, dtype=np.uint32)[:, None] << 7 | np.uint32([0, 1, 0x3F, 0x7E, 0x7F])) << 16
    x = (upper[..., None] | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).ravel().view(np.float32)

    def function(x):
        narrow = x.astype(jnp.bfloat16)
        return narrow, narrow.astype(jnp.float32)

    with np.errstate(invalid="ignore"):
        expected = x.astype(jnp.bfloat16).astype(np.float32)
    is_number = ~np.isnan(x)
    for result in run(jax.jit(function).lower(x), [x], chip):
        wide = result.astype(np.float32)
        np.testing.assert_array_equal(np.isnan(wide), ~is_number)
        np.testing.assert_array_equal(wide[is_number].view(np.uint32), expected[is_number].view(np.uint32))


@every_chip
@pytest.mark.parametrize("function, exact", [(jnp.tanh, np.tanh), (jnp.exp, np.exp)])
def test_functions_of_every_bf16(chip, function, exact):
    x = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16)
    assert "v_div_" not in assembly(function, [x], chip)
    [result] = run(jax.jit(function).lower(x), [x], chip)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(jnp.bfloat16)
        is_number = ~np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(result), ~is_number)
    ulps = result.view(np.uint16).astype(int) - expected.view(np.uint16)
    assert abs(ulps[is_number]).max() <= 1


@every_chip
@pytest.mark.parametrize("dtype, chips", [(jnp.float16, "90a 942 950 1201"), (jnp.bfloat16, "942 950 1201")])
def test_16_bit_scatters_add_in_pairs(chip, dtype, chips):
    def function(x, rows, updates):
        return x.at[rows].add(updates)

    rng = np.random.default_rng(0)
    args = (
        np.ones((300, 32), dtype),
        rng.integers(0, 300, 400, np.int32),
        rng.integers(-3, 4, (400, 32)).astype(dtype),
    )
    assert ("atomic_pk_add" in assembly(function, args, chip)) == (chip[3:] in chips.split())
    assert_matches_xla(function, *args, target=chip, tolerance=0)


@every_chip
def test_a_gemv_multiplies_in_pairs(chip):
    def function(x, w):
        return jnp.einsum("mk,nk->mn", x, w, preferred_element_type=jnp.float32)

    args = normal(2, 512, dtype=jnp.bfloat16), normal(96, 512, dtype=jnp.bfloat16)
    assert bool(re.search("v_pk_fma_f32|v_dot2", assembly(function, args, chip))) == (chip in CHIPS[:6])
    assert_matches_xla(function, *args, target=chip)
