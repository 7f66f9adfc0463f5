"""Exports with symbolic sizes, from Python and from the command line, against JAX's own run of the function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

import hlocc
from hlocc.cli import main

WIDTH = 16
WEIGHTS = {name: normal(WIDTH, WIDTH, seed=seed) / 4 for seed, name in enumerate("koquv")}
TABLE = normal(50, WIDTH)


def transformer(weights, tokens):
    x = jnp.asarray(TABLE)[tokens] + jnp.sin(jnp.arange(tokens.shape[1]))[:, None]
    q, k, v = ((jax.nn.standardize(x) @ weights[name]).reshape(*tokens.shape, 2, -1) for name in "qkv")
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights["o"]
    return jax.nn.gelu(x @ weights["u"]) @ TABLE.T


@pytest.fixture(scope="module")
def exported():
    shape = jax.export.symbolic_shape("b, t", constraints=["t <= 64"])
    return jax.export.export(jax.jit(transformer))(WEIGHTS, jax.ShapeDtypeStruct(shape, np.int32))


@pytest.fixture(scope="module")
def path(exported, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.jax"
    path.write_bytes(exported.serialize())
    return path


def tokens_of(batch, length):
    return np.random.default_rng(0).integers(0, 50, (batch, length), np.int32)


def command(*words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code


def test_each_call_gets_the_program_for_its_shapes(exported, tmp_path):
    executable = hlocc.compile(exported, "cpu")
    for sizes in (1, 1), (3, 20), (2, 64):
        [logits] = executable(*WEIGHTS.values(), tokens_of(*sizes))
        np.testing.assert_allclose(logits, jax.jit(transformer)(WEIGHTS, tokens_of(*sizes)), atol=1e-4)
    assert executable.specialize(b=3, t=20) is executable.specialize(t=20, b=3)
    with pytest.raises(hlocc.Error, match=r"specialize\(b=\.\.\., t=\.\.\.\)"):
        executable.save(tmp_path / "model.hlx")
    executable.specialize(b=3, t=20).save(tmp_path / "model.hlx")
    assert hlocc.load(tmp_path / "model.hlx").results[0].shape == (3, 20, 50)


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 65), "t <= 64"), ((0, 4), ">= 1"), ((4,), "Rank mismatch")]
)
def test_a_broken_constraint_is_named(exported, shape, message):
    with pytest.raises(hlocc.Error, match=message):
        hlocc.compile(exported, "cpu")(*WEIGHTS.values(), np.zeros(shape, np.int32))


@pytest.mark.parametrize(
    ("batch", "length"),
    [(3, 20), *(pytest.param(*sizes, marks=pytest.mark.slow) for sizes in [(1, 1), (2, 64)])],
)
def test_the_command_line_binds_sizes(path, batch, length, tmp_path):
    tokens = tokens_of(batch, length)
    np.savez(tmp_path / "in.npz", *WEIGHTS.values(), tokens)
    files = "-i", tmp_path / "in.npz", "-o", tmp_path / "out.npy"
    assert not command("run", path, "-t", "cpu", "--dim", f"b={batch}", "--dim", f"t={length}", *files)
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npy"), jax.jit(transformer)(WEIGHTS, tokens), atol=1e-4
    )


def test_the_command_line_names_a_size_that_is_missing(path, capsys):
    assert command("run", path, "--dim", "b=2") == 1
    assert "--dim t=8" in capsys.readouterr().err


def test_keys_wide_types_and_several_platforms():
    def noisy(key, x):
        return x + jax.random.uniform(key, x.shape, x.dtype)

    key, x = jax.random.key(1), np.arange(6.0)
    with jax.enable_x64():
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * n"), x.dtype)
        exported = jax.export.export(jax.jit(noisy), platforms=["cpu", "cuda", "rocm"])(key, spec)
        expected = noisy(key, x)
    [y] = hlocc.compile(exported, "cpu").specialize(n=3)(np.asarray(jax.random.key_data(key)), x)
    np.testing.assert_array_equal(y, expected)
