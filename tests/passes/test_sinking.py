"""Work on stacked weights goes into the loop that slices them, if that moves fewer bytes."""

import jax
import jax.numpy as jnp
import pytest
from loop_support import largest_outside_loops, optimized
from support import assert_matches_xla, normal

LAYERS, WIDTH = 6, 64
PREPARATIONS = {
    "transpose": lambda w: w.transpose(1, 0, 2),
    "cast": lambda w: w.astype(jnp.bfloat16).transpose(1, 0, 2),
    "slice": lambda w: w.transpose(1, 0, 2)[1:-1],
    "reverse": lambda w: w.transpose(1, 0, 2)[::-1],
    "scale": lambda w: (w * w[0, 0]).transpose(1, 2, 0),
    "reshape": lambda w: (
        w.reshape(2, WIDTH // 2, LAYERS, WIDTH).transpose(2, 1, 0, 3).reshape(-1, WIDTH, WIDTH)
    ),
}


def layers(x, weights):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w.astype(x.dtype) / 8), None), x, weights)[0]


def generate(prepare, steps):
    def function(x, w):
        weights = prepare(w)
        return jax.lax.fori_loop(0, steps, lambda _, x: layers(x, weights), x)

    return function


@pytest.mark.parametrize("name", PREPARATIONS)
@pytest.mark.parametrize("steps", [1, 2])
def test_no_copy_of_the_stack_is_made(name, steps):
    function, args = generate(PREPARATIONS[name], steps), (normal(2, WIDTH), normal(WIDTH, LAYERS, WIDTH))
    assert largest_outside_loops(optimized(function, *args)) < WIDTH * WIDTH
    assert_matches_xla(function, *args, tolerance=1e-4)


def test_a_narrowing_cast_for_many_steps_is_done_once_and_a_transpose_never():
    args = normal(2, WIDTH), normal(WIDTH, LAYERS, WIDTH)
    assert largest_outside_loops(optimized(generate(PREPARATIONS["cast"], 50), *args)) == args[1].size
    assert largest_outside_loops(optimized(generate(PREPARATIONS["transpose"], 50), *args)) < WIDTH * WIDTH


def test_a_transpose_stays_where_slices_would_waste_most_of_each_sector():
    args = normal(2, WIDTH), normal(WIDTH, WIDTH, 16)
    module = optimized(generate(lambda w: w.transpose(2, 0, 1), 1), *args)
    assert largest_outside_loops(module) == args[1].size


def test_an_index_past_the_end_stays_within_a_sunk_slice():
    def function(x, w):
        weights = w.transpose(1, 0, 2)[1:4][::-1]
        step = lambda i, x: x @ jax.lax.dynamic_index_in_dim(weights, i, keepdims=False) / 8  # noqa: E731
        return jax.lax.fori_loop(0, 5, step, x)

    assert_matches_xla(function, normal(2, WIDTH), normal(WIDTH, LAYERS, WIDTH))
