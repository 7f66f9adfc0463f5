"""Host callbacks, the search for NaN, and timing by step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import TARGETS, device_of

import hlocc
from hlocc.runtime import devices, observe

pytestmark = pytest.mark.parametrize("target", TARGETS[:2])
X = np.arange(1, 7, dtype=np.float32)


def test_callbacks_run_in_order_with_their_own_types(target, tmp_path):
    seen = []

    def function(x):
        def step(i, x):
            jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=False)
            z = jax.lax.complex(x, x * 2)
            return jax.pure_callback(lambda z: np.conj(z), z, z).imag

        return jax.lax.fori_loop(0, 3, step, x)

    executable = hlocc.compile(jax.jit(function).lower(X), target)
    np.testing.assert_array_equal(executable(X, device=device_of(target))[0], X * -8)
    assert seen == [0, 1, 2]
    executable.save(tmp_path / "a.hlx")
    with pytest.raises(hlocc.Error, match="calls back into Python"):
        hlocc.load(tmp_path / "a.hlx")(X, device=device_of(target))


def test_a_callbacks_exception_reaches_the_caller(target):
    def fail(x):
        raise KeyError("mine")

    executable = hlocc.compile(jax.jit(lambda x: jax.pure_callback(fail, x, x) + 1).lower(X), target)
    with pytest.raises(KeyError, match="mine"):
        executable(X, device=device_of(target))


TWO_STEPS = """HloModule m
less { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }
ENTRY e {
  x = f32[6] parameter(0)
  ordered = f32[6] sort(x), dimensions={0}, to_apply=less
  ROOT logs = f32[6] log(ordered), metadata={source_file="model.py" source_line=12}
}"""


def test_the_first_nan_is_named_with_its_source_line(target, monkeypatch):
    monkeypatch.setenv("HLOCC_FIND_NAN", "1")
    executable = hlocc.compile(TWO_STEPS, target)
    np.testing.assert_allclose(executable(X, device=device_of(target))[0], jnp.log(X), rtol=1e-6)
    with pytest.raises(hlocc.Error, match=r"in 2 of the 6 elements.*log logs at model.py:12"):
        executable(X - 3, device=device_of(target))
    with pytest.raises(hlocc.Error, match="argument 0, which already holds NaN"):
        executable(X * np.nan, device=device_of(target))


def test_watching_and_profiling_see_every_step(target):
    program = hlocc.compile(TWO_STEPS, target)._program
    device, written = devices.device_for_program(program, device_of(target)), {}
    observe.watch(
        program, device, [X[::-1]], lambda step, ys: written.update({step.origins[-1].name: ys[0].copy()})
    )
    np.testing.assert_array_equal(written["ordered"], X)
    np.testing.assert_allclose(written["logs"], np.log(X), rtol=1e-6)
    assert [sample.thunk for sample in observe.profile(program, device, [X])] == list(program.thunks)


def test_a_nan_made_in_the_epilogue_of_a_product_has_its_source_line(target, monkeypatch):
    monkeypatch.setenv("HLOCC_FIND_NAN", "1")
    text = """x = f32[64,64] parameter(0)
        p = f32[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        n = f32[64,64] negate(p)
        y = f32[64,64] log(n), metadata={source_file="model.py" source_line=7}"""
    with pytest.raises(hlocc.Error, match=r"log y at model\.py:7"):
        hlocc.compile(text, target)(np.ones((64, 64), np.float32), device=device_of(target))
