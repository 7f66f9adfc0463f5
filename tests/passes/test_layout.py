"""Networks with their channels first: no transposes stand between their convolutions, and the values stay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_matches_xla, normal

from hlocc import frontend
from hlocc.fusion.cost import behind_reshapes
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize
from hlocc.targets import parse_target

BATCH, CHANNELS, SIDE = 3, 8, 6


def conv(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def group_norm(x):
    grouped = x.reshape(len(x), 2, -1)
    return ((grouped - grouped.mean(2, keepdims=True)) / grouped.std(2, keepdims=True)).reshape(x.shape)


def doubled(x):
    return jax.image.resize(x, (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3]), "nearest")


def max_pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


def scanned(x, w):
    return lax.scan(lambda x, _: (x + jnp.tanh(conv(x, w)), None), x, length=20)[0]


LAYERS = {
    "bias": lambda x, w: jax.nn.silu(x + w[0, :, 0, 0, None, None]),
    "batch norm": lambda x, w: x - x.mean((0, 2, 3), keepdims=True) + x[:, :1],
    "group norm": lambda x, w: group_norm(x),
    "pool and resize": lambda x, w: x + doubled(max_pool(x)),
    "reflect": lambda x, w: jnp.pad(x, [(0, 0), (0, 0), (1, 2), (2, 1)], "reflect")[:, :, 1:-2, 3:],
    "concatenate": lambda x, w: jnp.concatenate([conv(x, w)[:, 3:], x[:, :3]], 1),
    "vmap": lambda x, w: jax.vmap(lambda one: jnp.tanh(conv(one[None], w))[0])(x),
    "checkpoint": jax.checkpoint(lambda x, w: jnp.sin(conv(jnp.sin(x), w))),
    "scan": scanned,
}
# These need row-major arrays, or cut an axis unevenly, so transposes must remain around them.
OBSTACLES = {
    "sort": lambda x, w: x + jnp.sort(x, 3),
    "uneven reshape": lambda x, w: (
        x - x.reshape(4, -1).mean(1).sum() + x.reshape(-1, 9)[::-1].reshape(x.shape)
    ),
    "cond": lambda x, w: lax.cond(x.sum() > 0, lambda: conv(jnp.sin(conv(x, w)), w), lambda: x),
    "swap": lambda x, w: x + x.swapaxes(2, 3),
}


def gradients_of(layers):
    def loss(w, x):
        x = conv(x, w)
        for layer in layers:
            x = layer(x, w)
        return jnp.mean(conv(x, w) ** 2)

    return jax.value_and_grad(loss)


def arguments():
    return normal(CHANNELS, CHANNELS, 3, 3) / 8, normal(BATCH, CHANNELS, SIDE, SIDE)


def optimized(function, *args):
    module = frontend.parse(jax.jit(function).lower(*args).as_text())
    module = optimize(module, Context(parse_target("sm_90"), Options()))
    return [inst for computation in module.computations() for inst in computation.instructions]


@pytest.mark.parametrize("name", LAYERS)
def test_only_the_input_is_transposed(name):
    instructions = optimized(gradients_of([LAYERS[name]]), *arguments())
    transposed = [
        inst for inst in instructions if inst.opcode == "transpose" and inst.shape.size > 9 * CHANNELS**2
    ]
    assert [behind_reshapes(inst.operands[0]).opcode for inst in transposed] == ["parameter"]
    assert not any(inst.opcode in ("gather", "scatter") for inst in instructions)


@pytest.mark.parametrize("seed", range(5))
def test_chains_of_layers_and_their_gradients(seed):
    layers = [*LAYERS.values(), *OBSTACLES.values()]
    order = np.random.default_rng(0).permutation(len(layers))
    assert_matches_xla(gradients_of([layers[n] for n in order[seed::5]]), *arguments(), tolerance=1e-4)


@pytest.mark.parametrize("height", [5, 8, 12])
def test_resizes_keep_extreme_values(height):
    def resized(x, upstream):
        y, pullback = jax.vjp(lambda x: jax.image.resize(x, (height, 6), "nearest"), x)
        return 1 / y, 1 / pullback(upstream)[0]

    values = np.array([np.inf, -np.inf, np.nan, -0.0, -0.0, -0.0, 0.0, 1.5], np.float32)
    rng = np.random.default_rng(height)
    assert_matches_xla(resized, rng.choice(values, (4, 3)), rng.choice(values, (height, 6)))


def test_a_loop_prepares_its_fixed_filter_once():
    w, x = arguments()
    (loop,) = (inst for inst in optimized(scanned, x, w) if inst.opcode == "loop")
    assert not any(inst.opcode == "transpose" for inst in loop.op.body.instructions)
