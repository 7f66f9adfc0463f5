"""Small solvers under `vmap` become one kernel, and give what XLA gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from loop_support import optimized
from random_solvers import random_batched
from support import TARGETS, assert_matches_xla, normal

import hlocc
from hlocc.fusion.per_example import regions
from hlocc.fusion.per_example.cost import Seconds

SLOW = pytest.mark.slow
BATCH = 19
GPUS = [target for target in TARGETS if target != "cpu"]


def on(targets, *, quick):
    """Runs a test on these targets, and without `--slow` on some of them."""
    return pytest.mark.parametrize(
        "target", [t if t in quick else pytest.param(t, marks=SLOW) for t in targets]
    )


def opcodes_outside_regions(function, *args, target="gfx942"):
    module = optimized(function, *args, target=target)
    return [inst.opcode for each in module.computations() for inst in each.instructions]


def batches_of_loops(function, *args):
    """The examples of each region that holds a loop."""
    module = optimized(function, *args, target="gfx942")
    found = (x.op for each in module.computations() for x in each.instructions if x.opcode == "per-example")
    return [op.batch for op in found if any(x.opcode == "loop" for x in op.body.instructions)]


def assert_kernels(count, function, *args):
    """All loops and factorizations are in so many per-example kernels."""
    opcodes = opcodes_outside_regions(function, *args)
    assert opcodes.count("per-example") == count
    assert not any(opcode == "loop" or opcode.startswith("small-") for opcode in opcodes)


def kalman_filter(dynamics, sensor, readings):
    def step(state, reading):
        mean, covariance = dynamics @ state[0], dynamics @ state[1] @ dynamics.T + 0.1 * jnp.eye(4)
        spread, surprise = sensor @ covariance @ sensor.T + jnp.eye(2), reading - sensor @ mean
        factor = jnp.linalg.cholesky(spread)
        gain = jax.scipy.linalg.cho_solve((factor, True), sensor @ covariance).T
        loss = surprise @ surprise + jnp.log(jnp.diag(factor)).sum()
        return (mean + gain @ surprise, covariance - gain @ spread @ gain.T), (mean, loss)

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), readings)[1]


def kalman_inputs():
    return 0.3 * normal(BATCH, 4, 4), normal(BATCH, 2, 4), normal(BATCH, 20, 2)


def newton(x, y):
    """Logistic regression. The examples take different numbers of steps."""

    def step(state):
        w, _, count = state
        p = jax.nn.sigmoid(x @ w)
        change = jnp.linalg.solve((x.T * (p * (1 - p))) @ x + jnp.eye(5), x.T @ (p - y) + w)
        return w - change, abs(change).max(), count + 1

    w, _, count = lax.while_loop(lambda s: (s[1] > 1e-2) & (s[2] < 9), step, (jnp.zeros(5), 1.0, 0))
    return w, count


@on(TARGETS, quick=["gfx942"])
def test_a_scan_around_factorizations_is_one_kernel(target):
    assert_kernels(1, jax.vmap(kalman_filter), *kalman_inputs())
    assert_matches_xla(jax.vmap(kalman_filter), *kalman_inputs(), target=target)


@on(TARGETS, quick=["cpu"])
def test_its_gradient_leaves_no_loop_to_the_host(target):
    gradient = jax.grad(lambda *args: jax.vmap(kalman_filter)(*args)[1].sum())
    assert opcodes_outside_regions(gradient, *kalman_inputs()).count("loop") == 0
    assert_matches_xla(gradient, *kalman_inputs(), target=target)


@on(TARGETS, quick=["cpu"])
def test_examples_leave_a_while_loop_one_by_one(target):
    x, y = normal(70, 12, 5) * np.geomspace(1e-3, 4, 70, dtype="f4")[:, None, None], normal(70, 12) > 0
    x[3, 0, 0] = np.nan
    assert len(set(jax.vmap(newton)(x, y)[1].tolist())) > 3
    assert_kernels(1, jax.vmap(newton), x, y)
    assert_matches_xla(jax.vmap(newton), x, y, target=target)


@on(GPUS, quick=["gfx1100"])
def test_a_team_of_several_waves(target):
    def balance(cost):
        def step(state):
            f = -jax.nn.logsumexp(state[1][None] - cost, 1)
            g = -jax.nn.logsumexp(f[:, None] - cost, 0)
            return state[0] + 1, g + jnp.argmax(cost + g) % 2, abs(g - state[1]).max()

        return lax.while_loop(lambda s: (s[2] > 0.3) & (s[0] < 3), step, (0, cost[0], 1.0))

    cost = normal(8, 33, 33) * np.geomspace(1e-2, 5, 8, dtype="f4")[:, None, None]
    executable = hlocc.compile(jax.jit(jax.vmap(balance)).lower(cost), target)
    assert [kernel.block for kernel in executable.kernels] == [256]
    assert_matches_xla(jax.vmap(balance), cost, target=target)


@SLOW
@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("size", [4, 128])
def test_every_routine_works_with_any_team(size, target, monkeypatch):
    def function(a):
        (w, v), (u, s, vt), (q, r) = jnp.linalg.eigh(a @ a.mT), jnp.linalg.svd(a), jnp.linalg.qr(a)
        factor = jnp.linalg.cholesky(a @ a.mT + jnp.eye(10))
        tall = jnp.sin(a.reshape(-1, 100, 1) * jnp.arange(1.0, 4))
        products = v * w[:, None] @ v.mT, u * s[:, None] @ vt, jnp.linalg.inv(factor + r)
        return (
            w,
            s,
            q,
            r,
            factor,
            products,
            jnp.linalg.qr(tall),
            lax.linalg.lu(tall),
            jnp.linalg.svdvals(tall),
        )

    monkeypatch.setattr(regions, "team_size", lambda *_: size)
    # Each size has its own batch, since the cache does not know of the patch.
    with jax.default_matmul_precision("highest"):
        assert_matches_xla(function, normal(2 + size.bit_length(), 10, 10), target=target, tolerance=1e-4)


def halvings(a, x, *, freezes=True, is_flag_exact=True, counts=False):
    """A loop over a whole batch as Equinox writes it, with a flag for each example that is still running."""

    def wants(x):
        return abs(x).max(-1) > 0.1

    def step(state):
        count, is_running, x = state
        new = 0.5 * lax.linalg.triangular_solve(a, x[..., None], left_side=True, unit_diagonal=True)[..., 0]
        goes_on = wants(new) if is_flag_exact else abs(new).max(-1) > 0.001
        return count + 1, is_running & goes_on, jnp.where(is_running[:, None], new, x) if freezes else new

    count, _, x = lax.while_loop(lambda s: wants(s[2]).any() & (s[0] < 30), step, (0, wants(x), x))
    return (x, count) if counts else x


@pytest.mark.parametrize(
    ("changes", "is_one_kernel"),
    [({}, True), ({"freezes": False}, False), ({"is_flag_exact": False}, False), ({"counts": True}, False)],
)
def test_a_loop_is_left_early_only_if_no_example_can_tell(changes, is_one_kernel):
    def function(a, x):
        return halvings(a, x, **changes)

    args = 0.1 * normal(BATCH, 3, 3), normal(BATCH, 3) * np.geomspace(1, 1e3, BATCH, dtype="f4")[:, None]
    assert (BATCH in batches_of_loops(function, *args)) == is_one_kernel
    assert_matches_xla(function, *args)


@on(TARGETS, quick=["cpu"])
@pytest.mark.parametrize("limit", [None, 10**9])
def test_a_loop_without_a_low_limit_returns_to_the_host_now_and_then(limit, target, monkeypatch):
    def shrunk(a, x):
        def step(state):
            count, x = state
            return count + 1, 0.5 * lax.linalg.triangular_solve(a, x, left_side=True, unit_diagonal=True)

        def goes_on(state):
            return (abs(state[1]).max() > 0.1) & (limit is None or state[0] < limit)

        return lax.while_loop(goes_on, step, (0, x))

    monkeypatch.setattr(regions, "_trips_in_a_run", lambda *_: 3)
    sizes = np.geomspace(1e-2, 1e3, BATCH, dtype="f4")[:, None, None]
    args = 0.1 * normal(BATCH, 3, 3), normal(BATCH, 3, 1) * sizes
    assert opcodes_outside_regions(jax.vmap(shrunk), *args).count("loop") == 1
    assert batches_of_loops(jax.vmap(shrunk), *args) == [BATCH]
    assert_matches_xla(jax.vmap(shrunk), *args, target=target)


def test_a_value_that_mixes_the_examples_parts_two_regions():
    def function(a):
        first = jnp.linalg.qr(a)[1]
        return jnp.linalg.qr(first + first.mean(0) + first[::-1])[1]

    assert_kernels(2, function, normal(BATCH, 4, 4))
    assert_matches_xla(function, normal(BATCH, 4, 4))


@SLOW
def test_a_region_that_needs_too_much_memory_is_halved():
    def function(a):
        factors = [a]
        for _ in range(6):
            factors.append(jnp.linalg.qr(factors[-1].mT + 1)[0])
        return jnp.linalg.qr(sum(x * factors[-1].mT for x in factors))[1]

    with jax.enable_x64():
        a = normal(5, 32, 32, dtype=np.float64)
        assert opcodes_outside_regions(function, a).count("per-example") > 1
        assert_matches_xla(function, a, tolerance=1e-9)


def test_a_large_array_is_updated_outside_a_region_and_so_in_place():
    def function(stack, a, i):
        return lax.dynamic_update_index_in_dim(stack, jnp.linalg.qr(a)[1], i, 0)

    args = normal(50, BATCH, 3, 3), normal(BATCH, 3, 3), np.int32(7)
    assert "dynamic-update-slice" in opcodes_outside_regions(function, *args)


def test_products_with_large_shared_weights_stay_on_the_matrix_units():
    def function(weights, x):
        return lax.scan(lambda h, _: (jnp.tanh(h @ weights), None), x, length=20)[0]

    assert "per-example" not in opcodes_outside_regions(function, normal(512, 512), normal(64, 512))


@on(TARGETS, quick=["gfx1100"])
def test_a_factorization_runs_without_the_pass(target):
    assert_matches_xla(jnp.linalg.inv, normal(3, 2, 5, 5), target=target, disable_passes=["per-example"])


@pytest.mark.parametrize("seed", [n if 1 <= n <= 3 else pytest.param(n, marks=SLOW) for n in range(90)])
def test_random_programs_are_exact(seed, monkeypatch):
    monkeypatch.setattr(regions, "seconds", lambda *_: Seconds(0, 0))
    if size := (None, 8, None, None, 128)[seed % 5]:
        monkeypatch.setattr(regions, "team_size", lambda *_: size)
    function, args = random_batched(seed)
    assert_matches_xla(function, *args, target=TARGETS[seed % len(TARGETS)])
