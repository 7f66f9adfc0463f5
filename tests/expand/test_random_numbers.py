"""Random bits equal XLA's, and `rng` has its distribution and its state."""

import jax
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, device_of, run

import hlocc


@pytest.mark.parametrize("algorithm", [lax.RandomAlgorithm.RNG_THREE_FRY, lax.RandomAlgorithm.RNG_PHILOX])
def test_random_bits_equal_xla(algorithm):
    kinds = [((), "uint32"), ((3, 5), "uint32"), ((3, 4, 5), "uint16"), ((7,), "uint64"), ((2, 3), "uint8")]

    def function(key):
        return [lax.rng_bit_generator(key, dims, dtype, algorithm) for dims, dtype in kinds]

    with jax.enable_x64():
        assert_matches_xla(function, np.array([123456789012345, 2**64 - 2], np.uint64))


def test_rng_has_its_distribution():
    text = """ENTRY main {
      low = f32[] constant(2)  high = f32[] constant(5)  a = s32[] constant(-2)  b = s32[] constant(3)
      uniform = f32[20000] rng(low, high), distribution=rng_uniform
      normal = f32[20000] rng(low, high), distribution=rng_normal
      whole = s32[20000] rng(a, b), distribution=rng_uniform
      ROOT all = (f32[20000], f32[20000], s32[20000]) tuple(uniform, normal, whole)
    }"""
    uniform, gauss, whole = run(text, [])
    assert 2 <= uniform.min() < uniform.max() < 5 and set(whole) == set(range(-2, 3))
    moments = [uniform.mean(), gauss.mean(), gauss.std(), np.corrcoef(uniform, gauss)[0, 1] * 3]
    np.testing.assert_allclose(moments, [3.5, 2, 5, 0], atol=0.1)


@pytest.mark.parametrize("target", TARGETS)
def test_rng_moves_on_in_each_iteration_and_each_run(target, tmp_path):
    text = """
    more { p = (s32[], f64[3,50]) parameter(0)  n = s32[] constant(3)  c = compare(p#0, n), direction=LT }
    draw {
      p = (s32[], f64[3,50]) parameter(0)  low = f64[] constant(0)  high = f64[] constant(1)
      row = f64[1,50] rng(low, high), distribution=rng_uniform  zero = s32[] constant(0)  one = s32[] constant(1)
      t = tuple(add(p#0, one), dynamic-update-slice(p#1, row, p#0, zero))
    }
    ENTRY main {
      zero = s32[] constant(0)  rows = f64[3,50] constant(0)  start = tuple(zero, rows)
      end = (s32[], f64[3,50]) while(start), condition=more, body=draw
      lookalike = u64[1] constant({117515157})  t = tuple(end#1, lookalike)
    }"""
    executable, device = hlocc.compile(text, target), device_of(target)
    runs = [[np.asarray(x) for x in executable(device=device)] for _ in range(3)]
    assert len(np.unique([rows for rows, _ in runs])) == 3 * 3 * 50 and runs[-1][1] == 117515157
    executable.save(tmp_path / "draws.hlx")
    np.testing.assert_array_equal(hlocc.load(tmp_path / "draws.hlx")(device=device)[0], runs[0][0])


def test_the_random_state_counts_as_xlas_does():
    executable = hlocc.compile("state = u64[2] rng-get-and-update-state(), delta=131072", "cpu")
    assert [np.asarray(executable()[0]).tolist() for _ in range(2)] == [[117515157, 0], [117646229, 0]]
