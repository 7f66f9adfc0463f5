"""Kernels as users write them. `test_user_kernels.py` runs these checks in a process that has one target."""

import inspect
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np
import pytest
import triton
import triton.language as tl
from jax.experimental import pallas as pl

import hlocc


def normal(*dims, seed=0):
    return np.random.default_rng([seed, *dims]).standard_normal(dims).astype(np.float32)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(np.asarray(ours, np.float64) - theirs) <= tolerance * np.linalg.norm(theirs)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def dot(a, b):
    return jnp.dot(a, b, precision="highest")


def pallas_matmul():
    def kernel(a, b, out):
        def step(k, total):
            part = pl.ds(k * 32, 32)
            return total + jnp.dot(a[:, part], b[part, :], preferred_element_type=jnp.float32)

        out[...] = jax.lax.fori_loop(0, 2, step, jnp.zeros(out.shape, jnp.float32))

    matmul = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((64, 96), jnp.float32),
        grid=(2, 3),
        in_specs=[pl.BlockSpec((32, 64), lambda i, j: (i, 0)), pl.BlockSpec((64, 32), lambda i, j: (0, j))],
        out_specs=pl.BlockSpec((32, 32), lambda i, j: (i, j)),
    )
    a, b = normal(64, 64).astype(np.float16), normal(64, 96).astype(np.float16)
    assert_close(jax.jit(matmul)(a, b), a.astype(np.float64) @ b)


def pallas_layer_norm():
    def normalized(x):
        centered = x - x.mean(-1, keepdims=True)
        scale = jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)
        return centered * scale, scale

    def forward(x, gain, out):
        out[...] = normalized(x[...])[0] * gain[...][None]

    def backward(x, gain, dy, dx, dgain):
        unit, scale = normalized(x[...])
        d = dy[...] * gain[...][None]
        dx[...] = scale * (d - d.mean(-1, keepdims=True) - unit * (d * unit).mean(-1, keepdims=True))
        dgain[...] = (dy[...] * unit).sum(0)

    x, gain, dy = normal(16, 64), normal(64), normal(16, 64, seed=1)
    rows, whole = pl.BlockSpec((8, 64), lambda i: (i, 0)), pl.BlockSpec((64,), lambda i: (0,))
    like_x, partial_sums = jax.typeof(x), jax.ShapeDtypeStruct((2, 64), x.dtype)

    @jax.custom_vjp
    def layer_norm(x, gain):
        return pl.pallas_call(forward, like_x, grid=2, in_specs=[rows, whole], out_specs=rows)(x, gain)

    def gradient(saved, dy):
        specs = {
            "in_specs": [rows, whole, rows],
            "out_specs": [rows, pl.BlockSpec((None, 64), lambda i: (i, 0))],
        }
        dx, dgain = pl.pallas_call(backward, [like_x, partial_sums], grid=2, **specs)(*saved, dy)
        return dx, dgain.sum(0)

    layer_norm.defvjp(lambda *inputs: (layer_norm(*inputs), inputs), gradient)
    deviation = np.sqrt(x.var(-1, keepdims=True, dtype=np.float64) + 1e-5)
    unit = (x - x.mean(-1, keepdims=True)) / deviation
    jacobians = (np.eye(64) - (1 + unit[:, :, None] * unit[:, None]) / 64) / deviation[..., None]
    expected = unit * gain, np.einsum("rij,rj->ri", jacobians, dy * gain), (dy * unit).sum(0)
    assert_close(with_gradients(layer_norm, dy, x, gain), expected)


@partial(jax.jit, static_argnums=0)
def with_gradients(function, cotangent, *inputs):
    value, pull_back = jax.vjp(function, *inputs)
    return value, *pull_back(cotangent)


def pallas_attention():
    """One head is a kernel, and `vmap` makes the grid."""

    def weights_of(q, k):
        scores = dot(q[...], k[...].T)
        weights = jnp.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)

    def forward(q, k, v, out):
        out[...] = dot(weights_of(q, k), v[...])

    def backward(q, k, v, dout, dq, dk, dv):
        weights, dweights = weights_of(q, k), dot(dout[...], v[...].T)
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
        dq[...], dk[...], dv[...] = dot(dscores, k[...]), dot(dscores.T, q[...]), dot(weights.T, dout[...])

    head = jax.ShapeDtypeStruct((32, 16), jnp.float32)
    attend = jax.custom_vjp(lambda q, k, v: pl.pallas_call(forward, head)(q, k, v))
    attend.defvjp(
        lambda *inputs: (attend(*inputs), inputs),
        lambda inputs, dout: tuple(pl.pallas_call(backward, [head] * 3)(*inputs, dout)),
    )
    q, k, v, dout = (normal(2, 32, 16, seed=seed) for seed in range(4))
    p, dp = softmax(q.astype(np.float64) @ k.mT), dout @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdims=True))
    assert_close(with_gradients(jax.vmap(attend), dout, q, k, v), (p @ v, ds @ k, ds.mT @ q, p.mT @ dout))


def pallas_in_place_in_a_scan():
    def kernel(x, _, out):
        out[pl.ds(0, 32)] = out[pl.ds(0, 32)] + x[...]

    add = pl.pallas_call(kernel, jax.ShapeDtypeStruct((64,), jnp.float32), input_output_aliases={1: 0})
    start, xs = normal(64), normal(5, 32)
    total, earlier = jax.jit(partial(jax.lax.scan, lambda total, x: (add(x, total), total)))(start, xs)
    sums = start + np.pad(np.cumsum(xs, 0), ((1, 0), (0, 32)))
    assert_close((total, earlier), (sums[-1], sums[:-1]))


@triton.jit
def softmax_kernel(x, columns, scale, out, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + offsets, mask=inside, other=-float("inf")) * scale
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + offsets, weights / tl.sum(weights, 0), mask=inside)


@jax.jit
def triton_softmax_of(x):
    rows, columns = x.shape
    return jax_triton.triton_call(x, columns, 0.5, kernel=softmax_kernel, out_type=x, grid=rows, BLOCK=128)


def triton_softmax():
    x = normal(5, 100)
    assert_close(triton_softmax_of(x), softmax(x / 2))


@triton.autotune([triton.Config({"BLOCK": 64}, num_warps=1), triton.Config({"BLOCK": 128})], key=["size"])
@triton.heuristics({"IS_EVEN": lambda values: values["size"] % values["BLOCK"] == 0})
@triton.jit
def sum_kernel(size, pair, bias, negates, total, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
    tl.static_assert(not IS_EVEN and bias is None)
    if tl.program_id(0) * BLOCK >= size:
        return
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    products = tl.load(pair[0] + offsets, mask=offsets < size, other=0) * pair[1]
    tl.atomic_add(total, tl.where(negates, -1, 1) * tl.sum(products, 0))


def triton_decorators_and_references():
    call = partial(jax_triton.triton_call, kernel=sum_kernel, grid=lambda meta: (200 // meta["BLOCK"] + 2,))
    x = np.arange(200, dtype=np.int32)

    @jax.jit
    def sums(x, start):
        total = jax.new_ref(start)
        call(200, (x, 3), None, True, total, out_type=())
        return total[...], call(200, (x, 3), None, True, out_type=start, zeroed_outputs=(0,)), start

    assert [int(value) for value in sums(x, np.int32(7))] == [7 - 3 * x.sum(), -3 * x.sum(), 7]


def triton_on_constants():
    """The constant folder must leave the kernel to run."""
    assert_close(jax.jit(lambda: triton_softmax_of(jnp.zeros((5, 100))))(), np.full((5, 100), 0.01))


def saved_and_loaded():
    x = normal(5, 100)
    lowered = triton_softmax_of.lower(x)
    with tempfile.TemporaryDirectory() as folder:
        hlocc.compile(lowered).save(path := Path(folder) / "softmax.hlx")
        loaded = hlocc.load(path)
    assert ["softmax_kernel" in kernel.name for kernel in loaded.kernels] == [True]
    assert_close(np.asarray(loaded(x)[0]), softmax(x / 2))
    with pytest.raises(hlocc.Error, match="lower it again with HLOCC_TARGET=cpu"):
        hlocc.compile(lowered, target="cpu")


@triton.jit
def unmasked_kernel(x, out, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < 100)
    tl.store(out + offsets, values)


def assert_faults_at(line, function, x):
    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.block_until_ready(function(x))
    expected = rf"(?s)write of \d+ bytes is out of bounds.*{re.escape(__file__)}:{line}\b"
    assert re.search(expected, str(caught.value)), caught.value


def triton_fault():
    x = normal(100)
    copy = partial(jax_triton.triton_call, kernel=unmasked_kernel, out_type=x, grid=1, BLOCK=128)
    assert_faults_at(line_of(unmasked_kernel.fn, "tl.store"), copy, x)


def pallas_fault():
    def kernel(x, out):
        values = x[...]
        out[pl.ds(pl.program_id(0) * 64, 64)] = values

    x = normal(64)
    assert_faults_at(line_of(kernel, "= values"), pl.pallas_call(kernel, jax.typeof(x), grid=2), x)


def cudnn_attention():
    q, k, v, dout = (normal(2, 128, heads, 32, seed=n) for n, heads in enumerate((4, 2, 2, 4)))
    attend = partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(40, 0))
    lengths = {"key_value_seq_lengths": np.int32([128, 100]), "return_residual": True}
    with jax.default_device(jax.devices("cpu")[0]):
        expected = with_gradients(attend, dout, q, k, v), jax.jit(partial(attend, **lengths))(q, k, v)
    attend = partial(attend, implementation="cudnn")
    with jax.default_matmul_precision("highest"):
        actual = with_gradients(attend, dout, q, k, v), jax.jit(partial(attend, **lengths))(q, k, v)
    assert_close(actual, jax.tree.map(np.asarray, expected))
    kernels = hlocc.compile(jax.jit(attend).lower(q, k, v)).kernels
    assert any("attention" in kernel.name for kernel in kernels)


if __name__ == "__main__":
    jax.devices()
    for name in sys.argv[1:]:
        globals()[name]()
        print(name, "passed")
