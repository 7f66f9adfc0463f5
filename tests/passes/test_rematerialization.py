"""The gradient of a scan stacks little, fuses its attention in both loops, and reads and writes stacks in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_support import compilation, copied_bytes, optimized, steps_in_loops
from support import TARGETS, assert_matches_xla, normal, run

from hlocc.passes.loops.min_cut import Network

LAYERS, TOKENS, WIDTH = 3, 128, 32


def mlp(x, w):
    centred = x - x.mean(-1, keepdims=True)
    return jax.nn.gelu((centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)) @ w)


def attention(x, w):
    scores = jnp.where(jnp.tri(len(x), dtype=bool), (x @ w) @ x.T / 8, -1e30)
    return x + jax.nn.softmax(scores) @ jnp.tanh(x)


def late_division(x, w):
    scores = (x @ w) @ x.T / 8
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    return x + weights @ jnp.tanh(x) / weights.sum(-1, keepdims=True)


def gradient(layer, **options):
    def loss(weights, x):
        return jnp.square(lax.scan(lambda x, w: (layer(x, w), None), x, weights, **options)[0]).mean()

    return jax.grad(loss, (0, 1))


def arguments(tokens=TOKENS, width=WIDTH):
    return normal(LAYERS, width, width) / np.float32(width**0.5), normal(tokens, width)


def loops_of(module):
    return [inst for inst in module.entry.instructions if inst.opcode == "loop"]


def stacked_elements(module):
    """Those that the forward loop writes, for one layer."""
    body = loops_of(module)[0].op.body
    return sum(new.shape.size for old, new in zip(body.parameters, body.results) if new is not old) / LAYERS


@pytest.mark.parametrize("reverse", [pytest.param(False, marks=pytest.mark.slow), True])
def test_only_the_operands_and_results_of_products_are_stacked(reverse):
    function = gradient(mlp, reverse=reverse)
    assert stacked_elements(optimized(function, *arguments())) < 4 * TOKENS * WIDTH
    assert (
        stacked_elements(optimized(function, *arguments(), disable_passes=("rematerialize", "per-example")))
        > 7 * TOKENS * WIDTH
    )
    assert_matches_xla(function, *arguments())


@pytest.mark.parametrize("layer", [attention, late_division])
def test_attention_is_fused_in_both_loops(layer):
    module = optimized(gradient(layer), *arguments(tokens=256))
    forward, backward = ({inst.opcode for inst in loop.op.body.instructions} for loop in loops_of(module))
    assert "attention" in forward and "attention-gradient" in backward and "attention" not in backward
    assert stacked_elements(module) < 256 * 256
    assert_matches_xla(gradient(layer), *arguments(tokens=256), tolerance=1e-4)


def test_a_softmax_that_passes_through_a_concatenation_is_recomputed():
    function, (weights, x) = gradient(attention, unroll=2), arguments(tokens=256)
    args = weights[[0, 1, 2, 0]], x
    backward = loops_of(optimized(function, *args))[1].op.body
    assert [inst.opcode for inst in backward.instructions].count("attention") == 2
    assert_matches_xla(function, *args, tolerance=1e-4)


def test_attention_is_fused_in_a_scan_of_scans():
    def block(x, weights):
        return lax.scan(lambda x, w: (attention(x, w), None), jnp.tanh(x), weights)[0]

    weights, x = arguments(tokens=256)
    args = np.stack([weights, weights[::-1]]), x
    opcodes = [
        x.opcode for each in optimized(gradient(block), *args).computations() for x in each.instructions
    ]
    assert "attention-gradient" in opcodes
    assert compilation(gradient(block), *args).assignment.temp_bytes < 2 * LAYERS * 256 * 256 * 4
    assert_matches_xla(gradient(block), *args, tolerance=1e-4)


def test_a_maximum_is_found_again_among_recomputed_values():
    """The gradient of `max` compares each element with the stacked maximum, and divides by the number of ties."""

    def layer(x, w):
        y = (x * w[0] + w[1]) * x
        return x + y.max(-1, keepdims=True) / 16

    args = [x.astype(jnp.bfloat16) for x in arguments()]
    results = run(jax.jit(gradient(layer)).lower(*args), args)
    assert all(np.isfinite(x.astype(np.float32)).all() for x in results)


@pytest.mark.parametrize(
    "target", [TARGETS[0], *(pytest.param(x, marks=pytest.mark.slow) for x in TARGETS[1:])]
)
def test_products_read_and_write_slots_without_copies(target):
    function, args = gradient(lambda x, w: jnp.maximum(x @ w, 0)), arguments(tokens=1024)
    plan = compilation(function, *args, target=target).plan
    assert [step.work.body.has_slots for step in plan.steps if step.plans] == [True, True]
    # The carried activations and their gradient.
    assert copied_bytes(steps_in_loops(plan)) <= 2 * args[1].nbytes
    assert all(step.inputs() for step in plan.steps), "no stack is zeroed"
    with jax.default_matmul_precision("highest"):
        assert_matches_xla(function, *args, target=target)


def test_slots_within_slots():
    def function(xs, weights):
        def inner(_, x):
            return None, lax.scan(lambda x, w: (jnp.tanh(x @ w),) * 2, x, weights, reverse=True)[1]

        return lax.scan(inner, None, xs)[1]

    args = normal(2, 1024, WIDTH), arguments()[0]
    assert sum(inner.has_slots for inner in compilation(function, *args).plan.walk()) == 2
    assert_matches_xla(function, *args)


@pytest.mark.parametrize("seed", range(20))
def test_a_cut_is_the_cheapest_of_all(seed):
    rng, network = np.random.default_rng(seed), Network()
    capacities = rng.integers(0, 9, (7, 7)) * (rng.random((7, 7)) < 0.5)
    for (tail, head), capacity in np.ndenumerate(capacities):
        network.connect(tail, head, capacity)

    def price(sink_side):
        return sum(
            n for (tail, head), n in np.ndenumerate(capacities) if head in sink_side and tail not in sink_side
        )

    sides = ({6, *(n + 1 for n in range(5) if chosen >> n & 1)} for chosen in range(32))
    assert price(network.sink_side(0, 6)) == min(map(price, sides))
