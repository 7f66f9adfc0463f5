"""Recurrent layers: work that leaves their loops, and the persistent kernel that runs the rest."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_support import optimized
from support import EMULATED, TARGETS, assert_matches_xla, normal

import hlocc
from hlocc.errors import DeviceError
from hlocc.interpreter import interpret
from hlocc.kernels.recurrence import select, tiling
from hlocc.runtime.devices import device_for
from hlocc.targets import parse_target

GPUS = [target for target in TARGETS if target != "cpu"]
CHIPS = [*GPUS, "gfx1201"] if GPUS == EMULATED else GPUS
TOLERANCE = 1e-5 if GPUS == EMULATED else 5e-3  # NVIDIA's products take TF32


def rnn(w, state, x):
    h = jnp.tanh(x @ w[0, :, : x.shape[-1]] + state[0] @ w[1, :, : x.shape[-1]])
    return (h, state[1]), h


def lstm(w, state, x):
    i, f, g, o = jnp.split(jnp.concatenate([x, state[0]], -1) @ w.reshape(-1, w.shape[-1]), 4, -1)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def gru(w, state, x):
    """The reset gate comes before its product, so a step has two barriers."""
    h, size = state[0], x.shape[-1]
    r, z = jnp.split(jax.nn.sigmoid(x @ w[0, :, : 2 * size] + h @ w[1, :, : 2 * size]), 2, -1)
    h = z * h + (1 - z) * jnp.tanh(x @ w[0, :, -size:] + (r * h) @ w[1, :, -size:])
    return (h, state[1]), h


def two_layers(w, state, x):
    (lower, _), _ = rnn(w, state, x)
    (upper, _), _ = rnn(w[..., ::-1], state[::-1], lower)
    return (lower, upper), upper


def masked(w, state, x):
    new, y = lstm(w, state, x)
    return jax.tree.map(lambda new, old: jnp.where(x[..., :1] > -0.5, new, old), new, state), y


CELLS = [rnn, lstm, gru, two_layers, masked]


def quickly(cell):
    """All cells with --slow, and otherwise this one."""
    return [x if x is cell else pytest.param(x, marks=pytest.mark.slow) for x in CELLS]


def layer(cell, reverse=False):
    return lambda w, state, xs: lax.scan(lambda state, x: cell(w, state, x), state, xs, reverse=reverse)


def gradient(function):
    def loss(*args):
        return sum((x.astype(np.float32) ** 2).sum() for x in jax.tree.leaves(function(*args)))

    return jax.grad(loss, (0, 1, 2))


def inputs(steps, batch, units, dtype=np.float32):
    state = tuple(normal(*batch, units, dtype=dtype, seed=n) for n in range(2))
    return (
        (normal(2, units, 4 * units) * units**-0.5).astype(dtype),
        state,
        normal(steps, *batch, units, dtype=dtype),
    )


def instructions(module, opcode):
    return [x for each in module.computations() for x in each.instructions if x.opcode == opcode]


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.slow)])
@pytest.mark.parametrize("cell", quickly(lstm))
def test_a_layer_and_its_gradient_are_one_launch_each(cell, target):
    module = optimized(gradient(layer(cell)), *inputs(6, (20,), 64), target=target)
    assert len(instructions(module, "recurrence")) == 2 and not instructions(module, "loop")


@pytest.mark.slow
def test_layers_under_a_scan_are_one_launch_each():
    def deep(ws, state, xs):
        return lax.scan(lambda xs, w: (layer(lstm)(w, state, xs)[1], None), xs, ws)[0]

    w, state, xs = inputs(5, (3,), 32)
    args = np.stack([w, -w, w]), state, xs
    assert instructions(optimized(deep, *args), "recurrence")
    assert_matches_xla(deep, *args, target=GPUS[0], tolerance=TOLERANCE)


@pytest.mark.parametrize("cell", quickly(gru))
def test_the_passes_keep_the_meaning(cell):
    function, args = gradient(layer(cell, reverse=True)), inputs(5, (3,), 16)
    actual = interpret(optimized(function, *args), jax.tree.leaves(args))
    for ours, theirs in zip(actual, jax.tree.leaves(jax.jit(function)(*args)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def test_without_the_kernel_only_the_recurrent_products_stay_in_the_loops():
    module = optimized(
        gradient(layer(lstm)), *inputs(6, (20,), 64), disable_passes=("recurrences", "per-example")
    )
    for loop in instructions(module, "loop"):
        products = [x for x in loop.op.body.instructions if x.opcode in ("dot", "matmul")]
        assert len(products) * loop.op.trip_count == 6
    assert len(instructions(module, "loop")) == 2


def test_a_wide_layer_that_no_kernel_holds_stacks_no_products():
    args = jax.eval_shape(lambda: inputs(8, (256,), 1024, jnp.bfloat16))
    module = optimized(layer(lstm), *args, target="sm_90")
    assert not [x for x in module.entry.instructions if x.opcode in ("dot", "matmul", "recurrence")]


def test_a_term_of_a_sum_overflows_where_it_is_converted():
    def step(w, state, x):
        h, total = state
        term = (1e6 * h.T @ x).astype(jnp.bfloat16).astype(np.float16)
        return (jnp.tanh(h @ w + x), total + term), None

    def total(w, h, xs):
        return lax.scan(partial(step, w), (h, jnp.zeros(w.shape, np.float16)), xs)[0][1]

    args = normal(16, 16), normal(3, 16), normal(6, 3, 16)
    [actual] = interpret(optimized(total, *args), args)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(jax.jit(total)(*args)))


def test_a_cell_that_mixes_units_without_a_product_keeps_its_loop():
    def rolled(w, state, x):
        return lstm(w, (state[0], jnp.roll(state[1], 1, -1)), x)

    assert not instructions(optimized(layer(rolled), *inputs(6, (4,), 32)), "recurrence")


def test_an_example_with_a_nan_or_an_infinity_spoils_no_other():
    w, state, xs = inputs(5, (19,), 40)
    xs[2, 18, 39], xs[1, 0, 0], state[0][5, 39] = np.nan, np.inf, -np.inf
    assert_matches_xla(layer(lstm), w, state, xs, target=GPUS[0], tolerance=TOLERANCE)


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 30))])
def test_random_layers_with_any_tiling(seed, monkeypatch):
    rng, chosen = random.Random(seed), []

    def any_tiling(*args):
        chosen.append(rng.choice([each for _, each in tiling.candidates(*args)]))
        return chosen[-1]

    monkeypatch.setattr(select, "choose_tiling", any_tiling)
    target, types = (
        CHIPS[seed % len(CHIPS)],
        [(jnp.bfloat16, 4e-2), (np.float16, 5e-3), (np.float32, TOLERANCE)],
    )
    dtype, tolerance = rng.choice(types[:2] if target.startswith("gfx1") else types)  # WMMA takes no f32
    args = inputs(rng.randint(4, 7), rng.choice([(), (1,), (5,), (37,), (2, 9)]), rng.randint(16, 90), dtype)
    function = layer(CELLS[seed % len(CELLS)], reverse=rng.random() < 0.5)
    assert_matches_xla(
        gradient(function) if seed % 4 == 3 else function, *args, target=target, tolerance=tolerance
    )
    assert chosen


def test_a_gpu_that_is_too_small_gives_an_error_and_no_hang(monkeypatch):
    args = inputs(4, (40,), 128)
    executable = hlocc.compile(jax.jit(layer(rnn)).lower(*args), "gfx942")
    monkeypatch.setattr(device_for(parse_target("gfx942"), "emulator").driver.library, "multiprocessors", 1)
    with pytest.raises(DeviceError, match="more compute units"):
        np.asarray(executable(*jax.tree.leaves(args), device="emulator")[0])
