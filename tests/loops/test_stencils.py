"""Temporal blocking gives what one launch for each step gives, for any boundary and any tiling."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_support import optimized
from support import TARGETS, assert_matches_xla, normal

from hlocc.interpreter import interpret
from hlocc.kernels.stencil import select, tiling

GPUS = [target for target in TARGETS if target != "cpu"]


def launches(function, *args, target="gfx942"):
    module = optimized(function, *args, target=target)
    return [x for each in module.computations() for x in each.instructions if x.opcode == "stencil"]


def repeated(step, trips):
    return lambda state, *fixed: lax.fori_loop(0, trips, lambda i, state: step(i, state, *fixed), state)


def heat(_, u):
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return u.at[1:-1, 1:-1].add(0.2 * (around - 4 * u[1:-1, 1:-1]))


def life(_, cells):
    around = sum(jnp.roll(cells, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1)) - cells
    return ((around == 3) | (around == 2) & (cells == 1)).astype(cells.dtype)


def leapfrog(i, state, speed):
    u, before = state
    curvature = jnp.roll(u, 1, -1) + jnp.roll(u, -1, -1) - 2 * u
    return (2 * u - before + 0.1 * jnp.tanh(speed) ** 2 * curvature).at[:, 7].add(jnp.sin(0.1 * i)), u


def flood(_, state):
    return lax.reduce_window(state, -np.inf, lax.max, (3, 3), (1, 1), "SAME") - 0.125


def diffusion(_, u):
    """Its gradient needs the inner points of every step."""
    inner = u[1:-1, 1:-1]
    return u.at[1:-1, 1:-1].add(0.1 * jnp.cos(inner) * (u[2:, 1:-1] + u[1:-1, :-2] - 2 * inner))


def with_extremes(x):
    x[3, 5], x[-1, -1], x[0, 40] = np.nan, np.inf, -np.inf
    return x


CASES = {
    "heat": (repeated(heat, 45), with_extremes(normal(100, 132))),
    "life": (repeated(life, 40), (normal(37, 50) > 0.5).astype(np.uint8)),
    "leapfrog": (repeated(leapfrog, 70), (normal(3, 700), normal(3, 700, seed=1)), normal(700)),
    "flood": (repeated(flood, 40), normal(60, 70)),
    "in a scan": (lambda u: lax.scan(lambda u, _: (repeated(heat, 40)(u),) * 2, u, length=2), normal(50, 50)),
    "each frame kept": (
        lambda u: lax.scan(lambda u, _: (life(_, u),) * 2, u, length=150, reverse=True),
        (normal(37, 50) > 0.5).astype(np.uint8),
    ),
    "not linear, under grad": (jax.grad(lambda u: repeated(diffusion, 40)(u).sum()), normal(40, 44)),
    "under vmap": (jax.vmap(repeated(heat, 40)), normal(3, 30, 40)),
    "under grad": (jax.grad(lambda u: (repeated(heat, 40)(u) ** 2).sum()), normal(40, 44)),
}


QUICK = ("heat", "leapfrog", "not linear, under grad")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_common_stencils_are_blocked(name):
    (function, *args), target = CASES[name], GPUS[list(CASES).index(name) % len(GPUS)]
    assert len(launches(function, *args, target=target)) >= (2 if name.endswith("under grad") else 1)
    assert_matches_xla(function, *args, target=target)


def test_the_interpreter_knows_the_op():
    function, u = CASES["flood"]
    np.testing.assert_array_equal(interpret(optimized(function, u), [u])[0], function(u))


@pytest.mark.parametrize(
    "step",
    [
        lambda i, u: heat(i, u) - u.mean(),
        lambda i, u: heat(i, u) + u[0, 0],
        lambda i, u: heat(i, u).T,
        lambda i, u: heat(i, u)[::-1],
        lambda i, u: heat(i, u) + jnp.roll(u, 20, 0),
        lambda i, u: heat(i, u).at[i].set(u[3]),
    ],
)
def test_a_step_that_reads_far_away_keeps_its_launches(step):
    assert not launches(repeated(step, 100), normal(64, 64))


def shifted(x, axis, distance, boundary):
    if boundary == "wrap":
        return jnp.roll(x, distance, axis)
    size, reach = x.shape[axis], abs(distance)
    padded = jnp.pad(x, [(reach, reach) if n == axis else (0, 0) for n in range(x.ndim)], boundary)
    return lax.slice_in_dim(padded, reach - distance, reach - distance + size, axis=axis)


def random_stencil(seed):
    """Its integers wrap around, so one wrong neighbour changes the result for good."""
    rng = random.Random(seed)
    batch = rng.choice([(), (), (2,)])
    grid = rng.choice([(rng.randint(130, 900),), (rng.randint(12, 70), rng.randint(12, 150))])
    dims, dtype = batch + grid, rng.choice([np.int32, np.int32, np.uint8, np.int16])
    boundaries, fields = [("wrap", 3), ("constant", 2), ("edge", 1)], rng.randint(1, 2)
    axes = {axis: rng.choice(boundaries) for axis in range(len(batch), len(dims))}

    def random_term():
        moves = [
            (axis, rng.choice([-1, 1]) * rng.randint(1, reach), kind) for axis, (kind, reach) in axes.items()
        ]
        return rng.randrange(fields), rng.sample(moves, rng.randint(1, len(moves))), rng.randrange(1, 9, 2)

    sums = [[random_term() for _ in range(rng.randint(1, 3))] for _ in range(fields)]
    edge = rng.choice([None, (..., 0), (..., -1), (..., slice(3, 9))])

    def step(i, state, coefficients):
        new = []
        for total, terms in zip(state, sums):
            for field, moves, factor in terms:
                term = state[field]
                for move in moves:
                    term = shifted(term, *move)
                total += factor * term * coefficients
            new.append(total if edge is None else total.at[edge].set(i.astype(dtype)))
        return new

    draw = partial(np.random.default_rng(seed).integers, 0, 127, dtype=dtype)
    coefficients = draw(rng.choice([dims, dims[-1:], ()])) | 1
    trips, kept = rng.randint(2, 25), rng.choice([slice(0), slice(None), slice(1, -2)])

    def run(state, coefficients):
        def with_slice(state, i):
            new = step(i, state, coefficients)
            return new, None if kept.stop == 0 else (new[0] + state[-1])[..., kept]

        return lax.scan(with_slice, state, jnp.arange(trips))

    return run, [draw(dims) for _ in range(fields)], coefficients


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 50))])
def test_random_stencils_with_any_tiling(seed, monkeypatch):
    chosen = []

    def any_tiling(step, trips, target):
        tilings = [each for _, each in tiling.candidates(step, trips, target)]
        chosen.append(random.Random(seed).choice([x for x in tilings if x.rows.tiles * x.columns.tiles < 40]))
        return chosen[-1]

    monkeypatch.setattr(select, "choose_tiling", any_tiling)
    monkeypatch.setattr(select, "MIN_COUPLED_POINTS", 1)
    assert_matches_xla(*random_stencil(seed), target=GPUS[seed % len(GPUS)])
    assert chosen
