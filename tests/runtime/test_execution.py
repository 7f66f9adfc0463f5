"""Control flow, graph replay and device arrays, on every kind of device."""

import ctypes
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, device_of

import hlocc
from hlocc.runtime import commands, devices
from hlocc.runtime.executor import graphs
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target

pytestmark = pytest.mark.parametrize("target", TARGETS[:2])
X = np.linspace(-1, 1, 35, dtype=np.float32).reshape(5, 7)


def build(function, *args, target, disable_passes=(), **jit_options):
    lowered = jax.jit(function, **jit_options).lower(*args)
    executable = hlocc.compile(lowered, target, disable_passes=disable_passes)
    return lambda *arrays: executable(*arrays, device=device_of(target))


@pytest.fixture
def reused_addresses(target, monkeypatch):
    """The emulator never reuses an address, so it sees graphs only in loops, unless the allocator caches."""
    if device_of(target):
        monkeypatch.setattr(devices, "_devices", {})
        allocator = devices.device_for(parse_target(target), "emulator").allocator
        allocator.is_exact = False


def several_kernels(x):
    for _ in range(4):
        x = lax.optimization_barrier(jnp.tanh(x[::-1] - x.mean(0)) + x.max())
    return x


@pytest.mark.parametrize("count", [0, 1, 3, 23])
def test_counted_loops_run_exactly_that_often(target, count, monkeypatch):
    monkeypatch.setattr(commands, "MOST_UNROLLED_LAUNCHES", 12)
    monkeypatch.setattr(commands, "LAUNCHES_PER_LOOP_GRAPH", 10)
    grid = np.tile(X, (30, 21))  # too large for the loop to become one kernel
    assert_matches_xla(
        lambda x: lax.fori_loop(0, count, lambda i, x: x[::-1, ::-1] + i, x), grid, target=target
    )


@pytest.mark.parametrize("disabled", [[], ["loops"]])
def test_a_conditional_inside_a_data_dependent_loop(target, disabled):
    def collatz(n):
        def step(state):
            n, steps = state
            return lax.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

        return lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]

    run = build(collatz, np.int32(1), target=target, disable_passes=disabled)
    assert [int(run(n)[0]) for n in (1, 6, 7)] == [0, 8, 16]


def test_cheap_branches_inside_a_loop(target):
    def step(i, x):
        return lax.switch(i - 1, [jnp.negative, lambda x: x + x.max(), lambda x: x[::-1]], x)

    assert_matches_xla(lambda x: lax.fori_loop(0, 11, step, x), X[:9], target=target)


def test_a_long_data_dependent_loop_over_launches(target):
    def function(x, limit):
        return lax.while_loop(lambda x: x[0, 0] < limit, lambda x: x[:, ::-1] + 1, x)

    zeros = np.zeros_like(X)
    # Without the pass, the loop does not become one kernel.
    executable = hlocc.compile(jax.jit(function).lower(zeros, 1.0), target, disable_passes=["loops"])
    for limit in (0, 1, 2, 5, 3) if device_of(target) else (0, 1, 2, 700, 3, 256, 1):
        np.testing.assert_array_equal(executable(zeros, limit, device=device_of(target))[0], zeros + limit)


def test_a_branch_index_out_of_range_picks_the_last(target):
    branches = ", ".join(
        f"{{ %c{n} = stablehlo.constant dense<{n}> : tensor<i32>  stablehlo.return %c{n} : tensor<i32> }}"
        for n in (10, 11, 12)
    )
    text = f"""func.func @main(%i: tensor<i32>) -> tensor<i32> {{
      %r = "stablehlo.case"(%i) ({branches}) : (tensor<i32>) -> tensor<i32>
      return %r : tensor<i32> }}"""
    executable = hlocc.compile(text, target)
    found = [int(executable(index, device=device_of(target))[0]) for index in (0, 1, 2, 3, -1)]
    assert found == [10, 11, 12, 12, 12]


def test_replay_follows_new_buffer_addresses(target, reused_addresses):
    run = build(several_kernels, X, target=target)
    upload = build(lambda x: x, X, target=target)
    inputs = [upload(X * scale)[0] for scale in range(graphs.ENTRIES + 2)]
    for scale, x in enumerate(inputs):
        for _ in range(3):  # launched one by one, captured, replayed
            np.testing.assert_allclose(run(x)[0], several_kernels(X * scale), rtol=1e-4)


def test_a_repeated_call_is_one_graph(target, reused_addresses):
    if target == "cpu":
        pytest.skip("graphs are for GPUs")
    program = hlocc.compile(jax.jit(several_kernels).lower(X), target)._program
    loaded = LoadedProgram(program, devices.device_for_program(program, device_of(target)))
    x = loaded.device.put(X)
    for _ in range(4):
        loaded([x])
    with pytest.MonkeyPatch.context() as patch:
        refuse = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 1)
        patch.setattr(loaded.device.machine.gpu, "launch", ctypes.cast(refuse, ctypes.c_void_p).value)
        np.testing.assert_allclose(loaded([x])[0], several_kernels(X), rtol=1e-4)


def test_results_outlive_their_executable_and_later_calls(target):
    first, second = (build(lambda x: x + 1, X, target=target) for _ in range(2))
    [kept] = first(X)
    view = np.asarray(second(kept)[0])
    del first
    gc.collect()
    for _ in range(3):
        second(X * 0)
    np.testing.assert_array_equal(kept, X + 1)
    np.testing.assert_array_equal(view, X + 1 + 1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kept)), X + 1)


def test_donation_leaves_the_callers_array_alone(target):
    run = build(lambda x: x.at[1].set(9.0), X, target=target, donate_argnums=0)
    x = X.copy()
    [y] = run(x)
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(y, jnp.asarray(X).at[1].set(9.0))


def test_strided_misaligned_and_empty_arguments(target):
    misaligned = np.arange(36, dtype=np.float32)[1:].reshape(5, 7)
    strided, empty = np.asfortranarray(X), np.zeros((0, 3), np.float32)
    total, nothing = build(lambda a, b, c: (a + b, c * 2), X, X, empty, target=target)(
        misaligned, strided, empty
    )
    np.testing.assert_array_equal(total, misaligned + X)
    assert np.asarray(nothing).shape == (0, 3)


def test_threads_share_one_executable(target):
    run = build(several_kernels, X, target=target)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: np.asarray(run(X * scale)[0]), range(8)))
    for scale, result in enumerate(results):
        np.testing.assert_allclose(result, several_kernels(X * scale), rtol=1e-4)


def test_calls_leave_device_memory_flat(target):
    run = build(several_kernels, X, target=target)
    device, levels = devices.device_for(parse_target(target), device_of(target)), set()
    gc.collect()
    for _ in range(5):
        run(X)
        device.collect()
        levels.add((device.allocator.in_use, device.allocator.cached))
    assert len(levels) == 1


def test_out_of_memory_names_the_largest_buffer_and_is_survived(target):
    side, size = (1 << 23, "256 TiB") if target == "cpu" else (1 << 20, "4 TiB")  # no grid covers the larger
    huge = build(lambda x: jnp.broadcast_to(x, (side, side)), np.float32(0), target=target)
    with pytest.raises(hlocc.Error, match=rf"(?s)out of memory.*{size}  f32\[{side},{side}\]"):
        huge(np.float32(0))
    assert_matches_xla(lambda x: x * 2, X, target=target)


def test_a_loop_that_captures_its_constants_is_still_counted(target):
    text = """func.func @main(%x: tensor<35xf32>) -> tensor<35xf32> {
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %limit = stablehlo.constant dense<101> : tensor<i32>
      %twos = stablehlo.constant dense<2.0> : tensor<35xf32>
      %r:2 = stablehlo.while(%i = %zero, %y = %x) : tensor<i32>, tensor<35xf32> cond {
        %more = stablehlo.compare LT, %i, %limit : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      } do {
        %j = stablehlo.add %i, %one : tensor<i32>
        %z = stablehlo.add %y, %twos : tensor<35xf32>
        stablehlo.return %j, %z : tensor<i32>, tensor<35xf32>
      }
      return %r#1 : tensor<35xf32> }"""
    executable = hlocc.compile(text, target)
    assert not any(getattr(thunk, "predicate", None) for thunk in executable._program.thunks)
    np.testing.assert_allclose(executable(X.ravel(), device=device_of(target))[0], X.ravel() + 202, rtol=1e-5)
