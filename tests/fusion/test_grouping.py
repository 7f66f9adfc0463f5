"""What must share a kernel, a launch or memory. The emitters' tests check the values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlocc import frontend
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize, plan_module
from hlocc.plan.composite import CompositeKernel
from hlocc.program import thunks
from hlocc.schedule.emit_thunks import emit_thunks
from hlocc.targets import parse_target

TARGET = parse_target("gfx942")


def assigned(text):
    """Without the pass that would give a stencil's loop a kernel of its own, since these tests are of fusion."""
    context = Context(TARGET, Options(libraries=False, disable_passes=("stencils",)))
    return emit_thunks(plan_module(optimize(frontend.parse(text), context), context))


def planned(function, *shapes):
    return assigned(jax.jit(function).lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes)).as_text())


def normalize(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain


def test_softmax_is_one_kernel_without_scratch():
    program = planned(jax.nn.softmax, (4096, 1000))
    assert (len(program.thunks), program.temp_bytes) == (1, 0)


def test_a_layer_norm_and_its_gradient_read_their_inputs_once():
    program = planned(lambda x, g, dy: jax.vjp(normalize, x, g)[1](dy), (8192, 512), (512,), (8192, 512))
    large = [sum(place.size >= 8192 * 512 * 4 for place in thunk.arguments) for thunk in program.thunks]
    assert large == [3, 0]


def test_many_small_updates_are_one_launch():
    assert len(planned(lambda *xs: [x * 0.9 + 1 for x in xs], *[(64, 64)] * 100).thunks) == 1


def test_more_layers_make_no_more_kernels():
    def layers(count):
        def loss(x, *weights):
            for gain, weight in zip(weights[::2], weights[1::2]):
                x = x + jnp.tanh(normalize(x, gain) @ weight)
            return (x**2).sum()

        gradient = jax.grad(loss, range(2 * count + 1))
        return len(planned(gradient, (512, 256), *[(256,), (256, 256)] * count).specs)

    assert layers(40) <= layers(4)


def test_a_stencil_loop_copies_no_state():
    program = planned(lambda u: lax.fori_loop(0, 50, lambda _, v: v + jnp.roll(v, 1, 0), u), (512, 512))
    (loop,) = (thunk for thunk in program.thunks if isinstance(thunk, thunks.WhileThunk))
    assert [type(thunk) for thunk in loop.body] == [thunks.KernelThunk] * 2


def test_a_loop_over_small_state_is_one_kernel():
    program = planned(lambda x: lax.while_loop(lambda v: v.sum() < 9, lambda v: v * 2 + v[::-1], x), (100,))
    assert [type(spec) for spec in program.specs] == [CompositeKernel]


def test_an_ensemble_of_odes_is_one_kernel():
    def step(_, p):
        return p + 0.01 * jnp.stack([p[:, 1] - p[:, 0], p[:, 0] * p[:, 2], -(p * p).sum(1)], 1)

    program = planned(lambda p: lax.fori_loop(0, 1000, step, p), (100000, 3))
    assert ([type(thunk) for thunk in program.thunks], program.temp_bytes) == ([thunks.KernelThunk], 0)


def test_the_nearest_of_some_centres_needs_no_table_of_distances():
    program = planned(lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(1), (100000, 24), (100, 24))
    assert program.temp_bytes < 100000


def test_boundary_conditions_copy_no_grid():
    def step(_, u):
        return u.at[0].set(u[1]).at[-1].set(u[-2])

    program = planned(lambda u: lax.fori_loop(0, 50, step, u), (40000, 20000))
    (loop,) = (thunk for thunk in program.thunks if isinstance(thunk, thunks.WhileThunk))
    assert not any(isinstance(thunk, thunks.CopyThunk) for thunk in loop.body)


@pytest.mark.parametrize(("rows", "is_wide"), [(1 << 14, False), (1 << 16, True)])
def test_indices_are_64_bits_wide_only_where_needed(rows, is_wide):
    (kernel,) = planned(lambda x, bias: x + bias, (rows, 40000), (40000,)).specs
    assert ("udiv i64" in kernel.emit("kernel", TARGET).text) == is_wide


@pytest.mark.parametrize("length", [5000, pytest.param(50000, marks=pytest.mark.slow)])
def test_a_long_chain_needs_no_recursion(length):
    lines = [f"v{n + 1} = f32[8] {('sine', 'negate')[n % 2]}(v{n})" for n in range(length)]
    program = assigned("ENTRY main {\nv0 = f32[8] parameter(0)\n" + "\n".join(lines) + "\n}")
    assert len(program.thunks) <= length // 500


def test_no_launch_has_more_arguments_than_a_gpu_takes():
    program = planned(lambda *xs: (lax.concatenate(xs, 0), sum(xs)), *[(3,)] * 700)
    assert max(len(thunk.arguments) for thunk in program.thunks) * 8 <= 4096
