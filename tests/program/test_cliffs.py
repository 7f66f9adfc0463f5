"""Programs whose memory, compile time or run time once grew out of proportion. Nothing here is timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, normal, run

from hlocc import frontend
from hlocc.fusion import long_loops
from hlocc.fusion.kernel import FusedKernel
from hlocc.interpreter import interpret
from hlocc.options import Options
from hlocc.passes.context import Context
from hlocc.pipeline import optimize, plan_module
from hlocc.plan.composite import CompositeKernel, Repeat
from hlocc.program import thunks as t
from hlocc.schedule import pacing
from hlocc.schedule.emit_thunks import emit_thunks
from hlocc.targets import parse_target

PLANNED_TARGETS = ["cpu", "gfx942"]
MIB = 1 << 20


def floats(*dims):
    return jax.ShapeDtypeStruct(dims, np.float32)


def optimized(function, *args, target="cpu"):
    context = Context(parse_target(target), Options(libraries=False))
    return optimize(frontend.parse(jax.jit(function).lower(*args).as_text()), context), context


def planned(function, *args, target="cpu"):
    return emit_thunks(plan_module(*optimized(function, *args, target=target)))


# Optimization barriers


def mlp(h, w):
    return h + jax.nn.gelu(h @ w[0]) @ w[1]


def checkpointed_loss(layers, h):
    for w in layers:
        h = jax.checkpoint(mlp)(h, w)
    return (h**2).sum()


@pytest.mark.parametrize("target", PLANNED_TARGETS)
@pytest.mark.parametrize("shares_weights", [False, True])
def test_checkpoint_keeps_one_layer_of_activations(shares_weights, target):
    def scratch(count):
        def loss(layers, h):
            return checkpointed_loss(layers * count if shares_weights else layers, h)

        layers = [(floats(64, 1024), floats(1024, 64))] * (1 if shares_weights else count)
        return planned(jax.value_and_grad(loss), layers, floats(4096, 64), target=target).temp_bytes

    # A layer's input takes 1 MiB, and each of its activations 16.
    assert scratch(8) - scratch(3) <= 5 * 2 * MIB


@pytest.mark.parametrize("target", PLANNED_TARGETS)
def test_a_barrier_costs_no_copy_and_no_launch(target):
    def products(hold):
        def function(x, stack):
            x, w, gain = hold((x @ stack[0], stack[1].T, jnp.full((256, 256), 2.0)))
            return hold(x @ w * gain)

        program = planned(function, floats(256, 256), floats(2, 256, 256), target=target)
        return len(program.thunks), program.temp_bytes

    assert products(lax.optimization_barrier) <= products(lambda x: x)


@pytest.mark.parametrize("target", PLANNED_TARGETS)
@pytest.mark.parametrize("scans", [False, True])
def test_attention_fuses_under_checkpoint(scans, target):
    @jax.checkpoint
    def layer(x, mask):
        scores = jnp.where(mask, jnp.einsum("hqd,hkd->hqk", x, jnp.sin(x)), -jnp.inf)
        return jax.nn.softmax(scores) @ jnp.cos(x)

    def loss(x):
        mask = jnp.tril(jnp.ones((1024, 1024), bool))
        x = lax.fori_loop(0, 3, lambda _, x: layer(x, mask), x) if scans else layer(layer(x, mask), mask)
        return (x**2).sum()

    program = planned(jax.value_and_grad(loss), floats(4, 1024, 16), target=target)
    assert program.temp_bytes < 4 * 1024 * 1024 * 4


def test_attention_fuses_where_only_its_softmax_is_checkpointed():
    def loss(q, k, v):
        return ((jax.checkpoint(jax.nn.softmax)(q @ k.T) @ v) ** 2).sum()

    program = planned(jax.value_and_grad(loss, (0, 1, 2)), *[floats(2048, 16)] * 3, target="gfx942")
    assert program.temp_bytes < 2048 * 2048 * 4


@pytest.mark.parametrize("target", TARGETS[:2])
def test_values_pass_barriers_unchanged(target):
    def function(x):
        y = jnp.sin(x)
        held = {"same": (y, y), "view": y.T[:3], "complex": x * 1j, "empty": x[:0], "iota": jnp.arange(4)}
        held = lax.optimization_barrier(lax.optimization_barrier(held))
        looped = lax.fori_loop(0, 20, lambda _, v: lax.optimization_barrier((v * 0.5, x))[0] + 1, x)
        return held, held["same"][0].at[2].add(y[3]) + y[::-1], looped

    assert_matches_xla(function, normal(8, 8), target=target)


def test_a_constant_behind_a_barrier_is_not_folded():
    module, _ = optimized(lambda x: x / lax.optimization_barrier(jnp.full(8, 3.0)), floats(8))
    assert "divide" in {inst.opcode for inst in module.entry.instructions}


# Chains of index maps

CHAINS = {
    "gather": lambda x: x.ravel()[x.ravel() % 210].reshape(6, 35),
    "gather of itself": lambda x: jnp.take_along_axis(x, x, 1, mode="clip"),
    "shuffle": lambda x: x.T.reshape(6, 35),
    "reversed shuffle": lambda x: x.reshape(14, 15)[::-1].reshape(10, 21)[:, ::-1].reshape(6, 35),
    "padded shuffle": lambda x: jnp.pad(x, ((0, 1), (0, 0))).T.reshape(7, 35)[1:],
    "dilation": lambda x: lax.pad(x, 0, ((0, 0, 0), (1, 0, 2)))[:, 1::3],
    "doubling": lambda x: jnp.concatenate([x, x], 1)[:, 1::2],
    "diamond": lambda x: jnp.roll(x, 1, 1) ^ x[::-1],
    "dynamic slice": lambda x: lax.dynamic_slice(jnp.tile(x, (2, 1)), (x[0, 1] % 6, 0), (6, 35)),
}


def chained(step, length):
    def function(x):
        for _ in range(length):
            x = step(x)
        return x

    return function


@pytest.mark.parametrize("name", CHAINS)
def test_code_grows_with_the_length_of_a_chain(name):
    x = np.random.default_rng(0).permutation(210).astype(np.int32).reshape(6, 35)
    kernels = planned(chained(CHAINS[name], 24), x).specs
    nodes = [node for kernel in kernels for node in kernel.nodes]
    assert len(nodes) + sum(len(list(node.index.atoms())) for node in nodes if node.index) < 24 * 400
    # The oracle takes one step at a time, since XLA's own compile time explodes on some of these.
    [result] = run(jax.jit(chained(CHAINS[name], 9)).lower(x), [x])
    np.testing.assert_array_equal(result, chained(jax.jit(CHAINS[name]), 9)(x))


# Guarded writes


def set_row(i, x):
    return x.at[i].set(x[i - 1] + 1)


def set_slice(i, x):
    return lax.dynamic_update_slice(x, x[i - 1][None] * 0.5 + 1, (i, 0))


def add_rows(i, x):
    return x.at[jnp.stack([i, i + 1, i, i + 500]).astype(np.uint32)].add(x[0])


def write_thrice(i, x):
    return add_rows(i, set_slice(i + 1, set_row(i, x)))


def keep(i, x):
    return x


GUARDS = {
    "where": lambda write, i, x, n: jnp.where(i % 3 < n, write(i, x), x),
    "where not": lambda write, i, x, n: jnp.where(x[i, 0] > 0, x, write(i, x)),
    "columns": lambda write, i, x, n: jnp.where(x[i] > 0, write(i, x), x),
    "nested": lambda write, i, x, n: jnp.where(i % 2 == 0, x, jnp.where(i % 3 < n, write(i, x), x)),
    "either": lambda write, i, x, n: jnp.where(i % 3 < n, write(i, x), set_row(i + 2, x)),
    "cond": lambda write, i, x, n: lax.cond(i % 3 < n, write, keep, i, x),
    "nested cond": lambda write, i, x, n: lax.cond(
        i % 2 == 0, keep, lambda i, x: lax.switch(i % 3 - n + 1, [write, keep, set_slice], i, x), i, x
    ),
}


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("write", [set_row, set_slice, write_thrice])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_guarded_write_touches_only_its_rows(guard, write, is_batched):
    def loop(x, n):
        return lax.scan(lambda x, i: (GUARDS[guard](write, i, x, n), None), x, jnp.arange(1, 40))[0]

    function, args = loop, (normal(400, 8), np.int32(2))
    if is_batched:
        function, args = jax.vmap(loop), (normal(3, 400, 8), np.arange(3, dtype=np.int32))
    program = planned(function, *args)
    for step in t.walk(next(x for x in program.thunks if isinstance(x, t.WhileThunk)).body):
        if isinstance(step, t.CopyThunk):
            assert step.source.size < args[0].nbytes
        elif isinstance(step, t.KernelThunk):
            spec = program.specs[step.kernel]
            kernels = spec.kernels if isinstance(spec, CompositeKernel) else [spec]
            assert all(np.prod(kernel.domain) < args[0].size for kernel in kernels)
    if write is write_thrice or guard == "where":
        assert_matches_xla(function, *args)


# Long loops


def long_loop(trips, mixes=False):
    return lambda x: lax.fori_loop(0, trips, lambda i, c: jnp.sin(c[::-1] if mixes else c) + 1, x)


def longest_run(spec):
    """The most steps that one launch takes."""
    if not isinstance(spec, CompositeKernel):
        return spec.max_trips if isinstance(spec, FusedKernel) else 1
    return trips(spec.root) * max(map(longest_run, spec.kernels))


def trips(tree):
    return tree.trip_count * max(map(trips, tree.body.members)) if isinstance(tree, Repeat) else 1


@pytest.mark.parametrize("target", PLANNED_TARGETS)
@pytest.mark.parametrize(
    "function",
    [
        long_loop(10**7 + 19),
        long_loop(10**7, mixes=True),
        lambda x: lax.fori_loop(0, 10**4, lambda _, c: long_loop(10**4)(c)[::-1], x),
    ],
)
def test_the_host_regains_control_in_a_long_loop(function, target):
    program = planned(function, floats(128), target=target)
    assert max(map(longest_run, program.specs)) <= 10**6
    waits = [x for x in t.walk(program.thunks) if isinstance(x, t.ConditionalThunk) and x.branches == ((),)]
    assert bool(waits) == (target != "cpu")


@pytest.mark.parametrize("mixes", [False, True])
def test_a_short_loop_stays_one_launch(mixes):
    program = planned(long_loop(1000, mixes), floats(128), target="gfx942")
    assert all(isinstance(thunk, t.KernelThunk | t.CopyThunk) for thunk in program.thunks)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_loop_in_runs_takes_every_step_once(target, monkeypatch):
    monkeypatch.setattr(long_loops, "_MAX_KERNEL_SECONDS", 1e-9)
    monkeypatch.setattr(pacing, "_MAX_UNPACED_SECONDS", 1e-5)
    monkeypatch.setattr(pacing, "_SECONDS_BETWEEN_WAITS", 1e-5)

    def function(xs):
        sums = lax.scan(lambda c, x: (c * 3 + x, c), xs[0], xs)
        return sums, lax.fori_loop(0, 37, lambda i, c: c[::-1] * 3 + c + i, xs[1])

    assert_matches_xla(function, np.arange(101 * 8, dtype=np.int32).reshape(101, 8), target=target)


# Wide conditionals


def test_branches_share_their_operands_and_kernels():
    def function(n, x):
        return lax.switch(n, [lambda x, k=k: jnp.sin(x) * k for k in range(50)], x)

    module, _ = optimized(function, np.int32(0), floats(8))
    assert max(len(computation.parameters) for computation in module.computations()) <= 2
    assert len(planned(function, np.int32(0), floats(8)).specs) <= 5
    assert_matches_xla(lambda x: lax.map(lambda n: function(n, x), jnp.arange(-1, 52)), normal(8))


def test_branches_that_capture_their_own_arrays_make_few_instructions():
    def function(n, xs):
        return lax.switch(n, [lambda x=x: -x for x in xs])

    xs = list(np.arange(400, dtype=np.float32).reshape(200, 2))
    module, _ = optimized(function, np.int32(0), xs)
    assert sum(len(computation.instructions) for computation in module.computations()) < len(xs) ** 2 / 4
    assert_matches_xla(function, np.int32(137), xs)


def test_branches_with_their_own_operands_make_few_instructions():
    count = 200
    branches = [f"b{k} {{ x = s32[2] parameter(0) ROOT y = s32[2] negate(x) }}" for k in range(count)]
    rows = [f"r{k} = s32[2] slice(table), slice={{[{k}:{k + 2}]}}" for k in range(count)]
    operands, names = (", ".join(f"{prefix}{k}" for k in range(count)) for prefix in "rb")
    head = f"ENTRY main {{ n = s32[] parameter(0) table = s32[{count + 1}] parameter(1)"
    root = f"ROOT c = s32[2] conditional(n, {operands}), branch_computations={{{names}}} }}"
    text = "\n".join([*branches, head, *rows, root])
    module = optimize(frontend.parse(text), Context(parse_target("cpu"), Options()))
    assert sum(len(computation.instructions) for computation in module.computations()) < count**2 / 4
    table = np.arange(count + 1, dtype=np.int32)
    for n in (0, 14, 15, 101, count - 1, count, -1):
        first = n if 0 <= n < count else count - 1
        np.testing.assert_array_equal(interpret(module, [np.int32(n), table])[0], -table[first : first + 2])
