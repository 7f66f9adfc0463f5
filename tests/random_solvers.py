"""Seeded random functions of one example, to be run under `vmap`. Their integers wrap, so results are exact."""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SIZES = [1, 2, 3, 5, 8, 9, 12, 19]


def _fitted(x, shape):
    """An array of this shape, from the elements of another."""
    size = int(np.prod(shape))
    flat = x.ravel()[:size]
    return jnp.tile(flat, -(-size // flat.size))[:size].reshape(shape)


def _substitution(rng, x, y, depth):
    lower = (x[:, :1] * _fitted(y, (1, len(x))) % 2).astype("f4")[:8, :8]
    solved = lax.linalg.triangular_solve(
        lower, (x[:8] % 5).astype("f4"), left_side=True, lower=rng.random() < 0.5, unit_diagonal=True
    )
    return solved.astype("i4")


def _scan(rng, x, y, depth):
    seed, trips, reverse = rng.random(), rng.choice([3, 9, 19]), rng.random() < 0.3

    def step(state, row):
        new = grown(random.Random(seed), [*state, y, row], depth + 1)
        # The two parts of the state change places.
        return (state[1] + _fitted(new[0], x.shape), state[0]), new[1]

    (first, second), rows = lax.scan(step, (x, x * 0), _fitted(y, (trips, 2, 3)), reverse=reverse)
    return rng.choice([first - second, rows.reshape(trips, -1), rows[-2] + first.sum()])


def _while(rng, x, y, depth):
    seed = rng.random()

    def step(state):
        left, z = state
        return left - 1, z + _fitted(grown(random.Random(seed), [z, y], depth + 1)[0], z.shape)

    return lax.while_loop(lambda state: state[0] > 0, step, (x.sum() % 4, x))[1]


def _padded(rng, x, y, depth):
    return lax.pad(x, y[0, 0], [(rng.randrange(3), rng.randrange(2), rng.randrange(2)), (1, 0, 0)])[:19]


def _across_examples(rng, x, y, depth):
    return x + lax.pmax(y[0, 0], "examples") if depth == 0 else x


STRAIGHT = [
    lambda rng, x, y, depth: x * 3 + _fitted(y, x.shape),
    lambda rng, x, y, depth: jnp.where(x > y[-1, -1], x ^ 5, x // 3),
    lambda rng, x, y, depth: x.T,
    lambda rng, x, y, depth: x[::-1] - x,
    lambda rng, x, y, depth: x[len(x) // 2 :, ::2],
    lambda rng, x, y, depth: x - x.sum(rng.choice([0, 1, None]), keepdims=True),
    lambda rng, x, y, depth: x.max(0)[:, None] + y.min(1)[None],
    lambda rng, x, y, depth: x.argmax(rng.randrange(2))[None],
    lambda rng, x, y, depth: ((x % 7).astype("f4") @ (_fitted(y, x.T.shape) % 7).astype("f4")).astype("i4"),
    lambda rng, x, y, depth: jnp.concatenate([x[:9], _fitted(y, (2, x.shape[1]))]),
    lambda rng, x, y, depth: x[y[0] % len(x)],
    lambda rng, x, y, depth: lax.dynamic_slice(x, (y[0, 0] % 4, 0), (len(x) // 2 + 1, x.shape[1])),
    lambda rng, x, y, depth: x.at[y[0] % (len(x) + 1)].add(x[0]),
    lambda rng, x, y, depth: x.at[y[0, 0] % len(x), 0].set(y.max()),
    lambda rng, x, y, depth: lax.dynamic_update_slice(x, x[-1:] + 1, (y[0, 0] % 4, 0)),
    lambda rng, x, y, depth: jnp.argsort(x % 3),
    lambda rng, x, y, depth: lax.reduce_window(x, 0, lax.add, (2, 3), (1, 2), "SAME"),
    lambda rng, x, y, depth: (x % 9).astype("bfloat16").sum(1, keepdims=True).astype("i4"),
    lambda rng, x, y, depth: x + jnp.arange(x.size)[::-1].reshape(x.shape) ** 2,
    _padded,
    _substitution,
    _across_examples,
]


def grown(rng, pool, depth):
    """Two matrices that a few random ops make of those in the pool."""
    pool = list(pool)
    for _ in range(rng.randint(2, 7 - 2 * depth)):
        loops = depth < 2 and rng.random() < 0.3 - 0.2 * depth
        op = rng.choice([_scan, _while] if loops else STRAIGHT)
        result = op(rng, rng.choice(pool[-2:]), rng.choice(pool), depth)
        pool.append(result if result.size < 400 else result[:19, :19])
    return pool[-1], rng.choice(pool[2:])


def random_batched(seed):
    """A function and its arguments. Sizes repeat, so that the batch is not known by its size."""
    rng = random.Random(seed)
    batches = [rng.choice([1, 3, 8, 9, 19, 35]), *[2] * (rng.random() < 0.15)]
    axes = [0, rng.choice([0, 0, 1, 2, None])]

    def one(x, y):
        own = random.Random(seed)
        first, second = grown(own, [y, x], 0)
        return _substitution(own, first, second, 0), second

    shapes = [[rng.choice(SIZES), rng.choice(SIZES)] for _ in axes]
    function = one
    for batch in batches:
        function = jax.vmap(function, axes, rng.choice([0, 0, 1]), axis_name="examples")
        for shape, axis in zip(shapes, axes):
            shape[axis or 0 : axis or 0] = [] if axis is None else [batch]
    numbers = np.random.default_rng(seed)
    return function, [numbers.integers(-50, 50, shape, dtype="i4") for shape in shapes]
