"""Which steps of a graph may run side by side."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import normal

import hlocc
from hlocc.program import thunks as t
from hlocc.runtime import devices
from hlocc.runtime.branches import waits_of
from hlocc.runtime.loaded import LoadedProgram


def copy(source, destination, size=256):
    return t.CopyThunk(t.Slice(t.SCRATCH, source * size, size), t.Slice(t.SCRATCH, destination * size, size))


def test_readers_of_one_array_fork_and_its_next_writer_joins_them():
    assert waits_of([copy(0, 1), copy(1, 2), copy(1, 3), copy(4, 1)]) == [[1], [1], [2], [1, 2], [1]]


def test_chains_and_large_steps_are_left_alone():
    assert waits_of([copy(0, 1), copy(1, 2)]) == [None] * 3
    assert waits_of([copy(0, 1, 1 << 30), copy(0, 2, 1 << 30)]) == [None] * 3


def test_large_steps_fork_if_one_is_narrow():
    def launch(kernel, source, destination):
        return t.KernelThunk(kernel, t.slices_of(copy(source, destination, 1 << 30)), 1, (), ())

    thunks = [launch(0, 0, 1), launch(1, 1, 2), launch(0, 1, 3)]
    assert waits_of(thunks, narrow={1}) == [[1], [1], [2], [1, 2]]
    assert waits_of(thunks) == [None] * 4


def in_random_order(thunks, rng):
    """An order that the waits allow, in which late steps tend to go first. The start has the number -1."""
    waits = waits_of(thunks)
    needs = [{n - distance for distance in own} if own else set(range(n)) for n, own in enumerate(waits)]
    done = {-1: None}
    while len(thunks) not in done:
        ready = [n for n, own in enumerate(needs) if n not in done and own <= done.keys()]
        done[max(rng.choice(ready, 3))] = None
    return tuple(thunks[n] for n in list(done)[1:-1])


def test_any_order_that_the_waits_allow_gives_the_same_bits():
    def loss(weights, x):
        for number, (a, b) in enumerate(weights):
            x = x + jnp.tanh(x @ a) * (x @ b)
            if number == 3:
                x = lax.fori_loop(0, 9, lambda _, y, a=a: jnp.sin(y @ a), x)
        return (x**2).sum()

    args = [(normal(24, 24, seed=n) / 8, normal(24, 24, seed=9 + n) / 8) for n in range(8)], normal(16, 24)
    program = hlocc.compile(jax.jit(jax.grad(loss)).lower(*args), target="cpu")._program
    device = devices.device_for_program(program, None)

    def results(thunks):
        run = LoadedProgram(replace(program, thunks=thunks), device)
        return [np.asarray(x).tobytes() for x in run(jax.tree.leaves(args))]

    for seed in range(10):
        thunks = in_random_order(program.thunks, np.random.default_rng(seed))
        assert thunks != program.thunks and results(thunks) == results(program.thunks)
