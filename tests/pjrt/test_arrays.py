"""Buffers, executables and callbacks, as JAX programs see them."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.usefixtures("plugin")

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "values",
    [
        *(GRID.astype(t) for t in (bool, np.int8, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)),
        np.arange(-8, 8).astype(ml_dtypes.int4),
        GRID.transpose(2, 0, 1),
        GRID[::-1, :, ::2],
        np.broadcast_to(GRID[0, 0], (5, 4)),
        GRID[:, :0],
        np.float32(3),
    ],
)
def test_arrays_survive_the_round_trip(values, plugin):
    x = jax.device_put(values, plugin)
    assert x.devices() == {plugin} and x.block_until_ready().is_ready()
    np.testing.assert_array_equal(np.asarray(x), values, strict=True)
    np.testing.assert_array_equal(jax.device_put(x, jax.devices("cpu")[0]), values)


def test_x64():
    with jax.enable_x64(True):
        assert float(jnp.float64(1) + 2.0**-40) == 1 + 2.0**-40


def test_donation_updates_in_place():
    x = jnp.asarray(GRID) + 0
    address = x.unsafe_buffer_pointer()
    y = jax.jit(lambda x: x.at[0].set(7), donate_argnums=0)(x)
    assert x.is_deleted() and y.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(y, [np.full((3, 4), 7), GRID[1]])


def test_donation_spares_a_view_and_a_second_use():
    x = jnp.asarray(GRID) + 0
    view = np.asarray(x)
    jax.jit(lambda x: x + 1, donate_argnums=0)(x).block_until_ready()
    np.testing.assert_array_equal(view, GRID)
    y = jnp.asarray(GRID) + 0
    np.testing.assert_array_equal(
        jax.jit(lambda a, b: a + b[::-1], donate_argnums=0)(y, y), GRID + GRID[::-1]
    )


def test_deleting_frees_memory(plugin):
    gc.collect()
    x = jax.device_put(np.ones(1 << 20, np.float32), plugin)
    before = plugin.memory_stats()["bytes_in_use"]
    x.delete()
    assert plugin.memory_stats()["bytes_in_use"] <= before - (4 << 20)
    with pytest.raises(RuntimeError, match="deleted"):
        x + 1


def test_an_executable_describes_and_serializes_itself(plugin):
    from jax.experimental import serialize_executable

    compiled = jax.jit(lambda x: jnp.sin(x).sum(0)).lower(jax.device_put(GRID, plugin)).compile()
    memory = compiled.memory_analysis()
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (96, 48)
    assert "sine" in compiled.as_text()
    parts = serialize_executable.serialize(compiled)
    again = serialize_executable.deserialize_and_load(
        *parts, backend=plugin.client, execution_devices=[plugin]
    )
    np.testing.assert_allclose(again(GRID), np.sin(GRID).sum(0), atol=1e-6)


def test_a_dlpack_tensor_outlives_its_array(plugin):
    x = jnp.asarray(GRID) + 0
    again = jnp.from_dlpack(x, device=plugin)
    view = np.from_dlpack(x, device="cpu")
    x.delete()
    others = [jnp.asarray(GRID) + 1 for _ in range(4)]
    np.testing.assert_array_equal(view, GRID)
    np.testing.assert_array_equal(again, others[0] - 1)


def test_threads():
    step = jax.jit(lambda x: x + 1, donate_argnums=0)

    def count(device):
        x = jax.device_put(np.zeros(3, np.int32), device)
        for _ in range(300):
            x = step(x)
        return int(np.asarray(x)[0])

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(count, [jax.devices("hlocc")[0]] * 8)) == {300}


def test_callbacks(capsys):
    @jax.jit
    def f(x):
        def body(i, x):
            jax.debug.print("step {}", i, ordered=True)
            return jax.pure_callback(lambda x: np.asarray(x) * 2, x, x)

        return jax.lax.fori_loop(0, 3, body, x)

    np.testing.assert_array_equal(f(GRID * 1j), GRID * 8j)
    jax.effects_barrier()
    assert capsys.readouterr().out == "step 0\nstep 1\nstep 2\n"


def test_a_callback_that_raises():
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.jit(lambda x: jax.pure_callback(lambda x: 1 / 0, x, x))(GRID)


def test_an_unknown_custom_call_names_the_users_line():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"test_arrays\.py:\d+.*vendor_kernel"):
        jax.jit(lambda x: jax.ffi.ffi_call("vendor_kernel", x)(x))(GRID)


def test_running_out_of_memory_is_an_exception():
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jnp.zeros((1 << 24, 1 << 24))


def test_orbax(tmp_path, plugin):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    state = {"w": jax.device_put(GRID, plugin), "step": jnp.int32(4)}
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", state)
    assert restored["w"].devices() == {plugin}
    np.testing.assert_array_equal(restored["w"], GRID)


def test_arrays_can_be_offloaded_to_host_memory(plugin):
    if "pinned_host" not in [memory.kind for memory in plugin.addressable_memories()]:
        pytest.skip("a GPU has only its own memory")
    usual = jax.NamedSharding(jax.sharding.Mesh([plugin], "one"), jax.sharding.PartitionSpec())
    host, values = usual.with_memory_kind("pinned_host"), np.arange(6.0, dtype=np.float32)
    step = jax.jit(lambda x: jax.device_put(x, usual) + 1, out_shardings=host)
    for source in (values, values[::-1], jnp.array(values)):
        result = step(jax.device_put(source, host))
        assert result.addressable_shards[0].data.sharding.memory_kind == "pinned_host"
        np.testing.assert_array_equal(2 * jax.device_put(result, usual), 2 * (source + 1))


def test_cost_analysis_counts_like_xla(plugin):
    x = np.ones((96, 64), np.float32)
    step = jax.jit(lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x @ x.T + 1, lambda: jnp.zeros((96, 96))))
    ours, theirs = (
        step.lower(jax.device_put(x, device)).compile().cost_analysis()
        for device in (plugin, jax.devices("cpu")[0])
    )
    assert ours["flops"] == pytest.approx(theirs["flops"], rel=0.02)
    assert ours["bytes accessed"] >= x.nbytes + 96 * 96 * 4


def test_compiler_options_are_honoured_or_warned_of(monkeypatch):
    from hlocc import pipeline

    options = {"xla_cpu_enable_fast_math": True, "optimization_level": "O1", "xla_disable_hlo_passes": "cse"}
    monkeypatch.setitem(pipeline.PASSES, "cse", pipeline.PASSES["cse"]._replace(run=None))
    with pytest.warns(UserWarning, match="compiler_options: optimization_level, xla_cpu_enable_fast_math$"):
        assert float(jax.jit(lambda x: x * 41, compiler_options=options)(np.float32(2))) == 82


def test_an_error_inside_a_loop_names_the_users_line_after_one_compile(monkeypatch):
    from hlocc import driver

    def step(_, x):
        return jax.ffi.ffi_call("vendor_kernel", jax.typeof(x))(x)

    texts, read = [], driver.read_module
    monkeypatch.setattr(
        driver, "read_module", lambda text, **settings: texts.append(text) or read(text, **settings)
    )
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=rf"test_arrays\.py:{step.__code__.co_firstlineno + 1}:"
    ):
        jax.jit(lambda x: jax.lax.fori_loop(0, 3, step, x))(GRID)
    assert len(texts) == 1
