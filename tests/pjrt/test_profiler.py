"""`jax.profiler` and `memory_stats`, as JAX's own reader of traces sees them."""

import gc
import itertools
import threading

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from support import EMULATED  # noqa: E402

X = np.linspace(-1, 1, 64 * 64, dtype=np.float32).reshape(64, 64)
ODD_NAME = 'say "é"\\\n}'


@jax.jit
def normalized(x):
    return x / jnp.sort(x)[:, -1:]


@jax.jit
def model(x):
    with jax.named_scope("encoder"):
        x = normalized(jnp.tanh(x @ x) + 2)
    with jax.named_scope(ODD_NAME):
        return normalized(x.T)


def traced(folder, work):
    """The events of each line of each plane."""
    with jax.profiler.trace(folder), jax.profiler.TraceAnnotation("all of it"):
        jax.block_until_ready(work())
    [path] = folder.rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    return {plane.name: {line.name: list(line.events) for line in plane.lines} for plane in planes}


def of_devices(planes):
    """JAX's CUDA plugin, if it is installed, has a plane for each GPU too."""
    return [lines for name, lines in sorted(planes.items()) if name.startswith("/device:") and "Ops" in lines]


def op_names(lines):
    return [dict(event.stats).get("tf_op", "") for event in lines["Kernels"]]


def test_a_trace_has_each_kernel_with_the_users_names(plugin, tmp_path):
    expected = np.asarray(model(X))
    results = []
    planes = traced(tmp_path, lambda: results.extend([model(X), model(X)]) or results)
    np.testing.assert_array_equal(results, [expected] * 2)
    [lines] = of_devices(planes)
    names = op_names(lines)
    for scope in ("encoder", ODD_NAME):  # the two calls share one function, and one kernel
        assert sum(name.startswith(f"jit(model)/{scope}/jit(normalized)/jit(sort)") for name in names) >= 2
    assert any(name.startswith("jit(model)/encoder/dot_general") for name in names)
    assert all(__file__ in dict(event.stats)["source"] for event in lines["Kernels"])
    assert [event.name for event in lines["Ops"]].count("jit_model") == 2
    assert {"encoder", ODD_NAME} <= {event.name for event in lines["Ops"]}

    host = itertools.chain.from_iterable(planes["/host:CPU"].values())
    [whole] = [event for event in host if event.name == "all of it"]
    times = [time for event in lines["Kernels"] for time in (event.start_ns, event.end_ns)]
    assert [whole.start_ns, *times, whole.end_ns] == sorted([whole.start_ns, *times, whole.end_ns])


def test_only_what_runs_during_a_trace_is_in_it(plugin, tmp_path):
    """The program is compiled during the first trace, and its loop runs as often as the data says."""

    def body(state):
        with jax.named_scope("body"):
            return state[0] - 1, jnp.sort(state[1] @ state[1])

    repeat = jax.jit(lambda n, x: jax.lax.while_loop(lambda state: state[0] > 0, body, (n, x)))
    counts = []
    for trips in (1, 3, 0):
        [lines] = of_devices(
            traced(tmp_path / str(trips), lambda n=trips: repeat(n, np.tile(X, (4, 4)) / 64))
        )
        counts.append(sum("/body/jit(sort)" in name for name in op_names(lines)))
        repeat(2, np.tile(X, (4, 4)) / 64)
    assert counts[0] and counts[1:] == [3 * counts[0], 0]
    assert not of_devices(traced(tmp_path / "idle", lambda: None))


def test_each_device_has_a_timeline(devices, tmp_path):
    mesh = jax.sharding.Mesh(devices, ["d"])
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("d")))
    timelines = of_devices(traced(tmp_path, lambda: jax.jit(lambda x: jnp.exp(x).sum())(x)))
    assert len(timelines) == len(devices)
    assert all(any("reduce_sum" in name for name in op_names(lines)) for lines in timelines)


def test_a_trace_may_start_and_stop_while_other_threads_run(plugin, tmp_path):
    x, is_done = jax.device_put(X, plugin), threading.Event()
    expected, results = np.asarray(model(x)), []

    def keep_running():
        while not is_done.wait(0.001):
            results.append(np.array_equal(model(x), expected))

    threads = [threading.Thread(target=keep_running) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        for number in range(3):
            [lines] = of_devices(traced(tmp_path / str(number), lambda: [model(x) for _ in range(5)]))
            for events in (events for name, events in lines.items() if name.startswith("Kernels")):
                assert all(a.end_ns <= b.start_ns for a, b in itertools.pairwise(events))
    finally:
        is_done.set()
        for thread in threads:
            thread.join()
    assert all(results)


@pytest.mark.slow
def test_a_trace_of_the_emulator_and_one_that_is_never_stopped(run_script, tmp_path):
    script = """
    import gzip, json, pathlib, sys
    with jax.profiler.trace(sys.argv[1]):
        jax.jit(jax.named_call(jnp.tanh, name="squash"))(np.ones(8, np.float32)).block_until_ready()
    [path] = pathlib.Path(sys.argv[1]).rglob("*.trace.json.gz")
    events = json.load(gzip.open(path))["traceEvents"]
    [gpu] = [x["pid"] for x in events if x.get("args", {}).get("name") == "/device:GPU:0"]
    print(*(x["name"] for x in events if x.get("pid") == gpu and x["ph"] == "X"))
    jax.profiler.start_trace(sys.argv[1])
    """
    assert "squash" in run_script(script, tmp_path, HLOCC_TARGET=EMULATED[0], HLOCC_DEVICE="emulator").split()


def test_memory_stats_follow_the_live_arrays(plugin):
    def in_use():
        gc.collect()
        return plugin.memory_stats()["bytes_in_use"]

    megabyte, double = 1 << 20, jax.jit(lambda x: x * 2)
    double(jax.device_put(np.ones(megabyte, np.float32), plugin))  # its constants count too
    before, allocations = in_use(), plugin.memory_stats()["num_allocs"]
    x = jax.device_put(np.ones(megabyte, np.float32), plugin)
    assert in_use() - before == 4 * megabyte
    y = double(x)
    assert in_use() - before == 8 * megabyte
    x.delete()
    del y
    stats = plugin.memory_stats()
    assert stats["num_allocs"] == allocations + 2 and stats["largest_alloc_size"] >= 4 * megabyte
    assert in_use() == before and stats["bytes_limit"] >= stats["peak_bytes_in_use"] >= before + 8 * megabyte
