"""A stacked cache is updated and read where it lies, however it passes through its loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_support import compilation, copied_bytes, steps_in_loops
from support import assert_matches_xla, normal

LAYERS, BATCH, LENGTH, DEPTH = 3, 4, 256, 32
CACHE = normal(LAYERS, BATCH, LENGTH, DEPTH)
ARGS = CACHE, normal(BATCH, DEPTH), np.int32([3, 255, 256, 17])  # one position is out of range
ROWS = np.arange(BATCH)


def scatter(cache, x, positions):
    return cache.at[ROWS, positions].set(x)


def update_slice(cache, x, positions):
    return lax.dynamic_update_slice(cache, x[:, None], (0, positions[0], 0))


def under_vmap(cache, x, positions):
    return jax.vmap(lambda c, x, p: lax.dynamic_update_slice(c, x[None], (p, 0)))(cache, x, positions)


def transposed(cache, x, positions):
    return cache.transpose(1, 0, 2).at[positions, ROWS].add(x).transpose(1, 0, 2)


def in_heads(cache, x, positions):
    return scatter(cache.reshape(BATCH, LENGTH, 2, -1), x.reshape(BATCH, 2, -1), positions).reshape(
        cache.shape
    )


def guarded(cache, x, positions):
    return jnp.where(x[0, 0] > 0, update_slice(cache, x, positions), cache)


def layer(write, x, cache, positions):
    cache = write(cache, x, positions)
    return jnp.tanh(x + cache.mean(1)), cache


def as_xs_and_ys(write, cache, x, positions):
    return lax.scan(lambda x, c: layer(write, x, c, positions), x, cache)[::-1]


def as_state(write, cache, x, positions):
    def step(i, state):
        x, new = layer(write, state[1], state[0][i], positions)
        return state[0].at[i].set(new), x

    return lax.fori_loop(0, LAYERS, step, (cache, x))


def in_two_loops(write, cache, x, positions):
    return lax.fori_loop(0, 2, lambda i, state: as_xs_and_ys(write, *state, positions + i), (cache, x))


def assert_in_place(function, args):
    compiled = compilation(function, *args, donate=0, disable_passes=("persistent-kernels",))
    assert compiled.assignment.temp_bytes < CACHE[0].nbytes / 2
    assert copied_bytes(compiled.plan.steps + steps_in_loops(compiled.plan)) < CACHE[0].nbytes / 2
    assert_matches_xla(function, *args)


@pytest.mark.parametrize("write", [scatter, update_slice, under_vmap, transposed, in_heads, guarded])
def test_each_kind_of_write(write):
    assert_in_place(lambda *args: as_xs_and_ys(write, *args), ARGS)


@pytest.mark.parametrize("loop", [as_state, in_two_loops])
def test_each_kind_of_loop(loop):
    assert_in_place(lambda *args: loop(scatter, *args), ARGS)


@pytest.mark.parametrize("loop", [as_xs_and_ys, as_state, in_two_loops])
def test_layers_on_an_inner_axis(loop):
    def function(cache, x, positions):
        cache, x = loop(scatter, cache.swapaxes(0, 1), x, positions)
        return cache.swapaxes(0, 1), x

    assert_in_place(function, (CACHE.swapaxes(0, 1).copy(), *ARGS[1:]))


def attending(x, cache, positions):
    cache = scatter(cache, x, positions)
    return jax.nn.dot_product_attention(x[:, None, None], cache[:, :, None], cache[:, :, None])[
        :, 0, 0
    ], cache


def written_back(cache, x, positions):
    for n in range(len(cache)):
        x, new = attending(x, cache[n], positions)
        cache = cache.at[n].set(new)
    return cache, x


def stacked_again(cache, x, positions):
    layers = list(cache)
    for n, old in enumerate(layers):
        x, layers[n] = attending(x, old, positions)
    return jnp.stack(layers), x


def stacked_in_a_loop(cache, x, positions):
    return lax.fori_loop(0, 2, lambda i, state: stacked_again(*state, positions + i), (cache, x))


def two_layers_a_trip(cache, x, positions):
    return lax.scan(lambda x, c: attending(x, c, positions), x, cache, unroll=2)[::-1]


@pytest.mark.parametrize("function", [written_back, stacked_again, stacked_in_a_loop, two_layers_a_trip])
def test_unrolled_layers(function):
    assert_in_place(function, (normal(4, *CACHE.shape[1:]), *ARGS[1:]))


def test_a_cache_that_is_only_read_is_forwarded():
    assert_in_place(lambda *args: as_xs_and_ys(lambda cache, *_: cache, *args), ARGS)


def test_an_undonated_cache_is_copied_once():
    plan = compilation(lambda *args: in_two_loops(scatter, *args), *ARGS).plan
    assert copied_bytes(plan.steps) // CACHE.nbytes == 1
    assert copied_bytes(steps_in_loops(plan)) < CACHE[0].nbytes / 2


def test_reading_a_slice_both_before_and_after_its_write_copies_only_that_slice():
    def function(cache, x, positions):
        def step(x, old):
            new = scatter(old, x, positions)
            return (old * new).mean(1), new

        return lax.scan(step, x, cache)[::-1]

    assert compilation(function, *ARGS, donate=0).assignment.temp_bytes < 1.5 * CACHE[0].nbytes
    assert_matches_xla(function, *ARGS)


@pytest.mark.parametrize(("trips", "is_zeroed"), [(LAYERS, False), (LAYERS - 1, True)])
def test_a_stacked_result_is_zeroed_only_if_a_slice_stays_unwritten(trips, is_zeroed):
    def function(x):
        def step(i, state):
            x = jnp.tanh(state[0] @ state[0] / 8)
            return x, state[1].at[i].set(x)

        return lax.fori_loop(0, trips, step, (x, jnp.zeros((LAYERS, *x.shape))))[1]

    x = normal(DEPTH, DEPTH)
    steps = [step for step in compilation(function, x).plan.steps if not step.inputs()]
    assert any(step.writes[0].shape.size == LAYERS * x.size for step in steps) == is_zeroed
    assert_matches_xla(function, x)


def test_positions_and_segment_ids_are_updated_outside_the_loop():
    def function(x, weights, ids, positions):
        def step(x, layer):
            w, ids, position = layer
            ids = lax.dynamic_update_slice(ids, np.int32([1]), [position])
            return jnp.where(ids == 1, x @ w, x), (ids, (position + 1) % DEPTH)

        return lax.scan(step, x, (weights, ids, positions))

    ids = np.arange(LAYERS * DEPTH, dtype=np.int32).reshape(LAYERS, DEPTH) % 3
    args = ARGS[1], normal(LAYERS, DEPTH, DEPTH), ids, np.int32([0, DEPTH + 5, -2])
    [loop] = [step for step in compilation(function, *args, target="cpu").plan.steps if step.plans]
    assert [value.shape.dims for value in loop.writes] == [(), (BATCH, DEPTH)]
    assert_matches_xla(function, *args)
