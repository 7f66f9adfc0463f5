"""Several local devices."""

import functools
import itertools

import jax
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend import backend

jnp, lax, P = jax.numpy, jax.lax, jax.sharding.PartitionSpec

X = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture
def mesh(devices):
    if len(devices) < 4:
        pytest.skip("needs four devices")
    return jax.sharding.Mesh(np.reshape(devices[:4], (2, 2))[::-1], ("a", "b"))


def test_pmap(mesh):
    step = jax.pmap(
        lambda x: x / lax.psum(x, "i") + lax.axis_index("i"), "i", devices=list(mesh.devices.flat)
    )
    np.testing.assert_allclose(step(X[4:]), X[4:] / X[4:].sum(0) + np.arange(4)[:, None], rtol=1e-6)


def test_shard_map_keeps_its_outputs_sharded(mesh):
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P("a", "b"), P("b")), out_specs=P("a"))
    def product(x, y):
        return lax.psum(x @ y, "b")

    result = product(jax.device_put(X, jax.NamedSharding(mesh, P("a", "b"))), X)
    np.testing.assert_array_equal(result, X @ X)
    assert result.sharding.is_equivalent_to(jax.NamedSharding(mesh, P("a")), 2)


@pytest.mark.filterwarnings("error")
def test_sharded_parameters_stay_sharded_and_in_place(mesh):
    rows = jax.NamedSharding(mesh, P(("b", "a")))
    step = jax.jit(lambda w: w - w.sum(1, keepdims=True), donate_argnums=0)
    w = jax.device_put(jnp.array(X), rows) + 0
    pointers = [shard.data.unsafe_buffer_pointer() for shard in w.addressable_shards]
    w = step(step(w))
    assert w.sharding.is_equivalent_to(rows, 2) and step._cache_size() == 1
    assert [shard.data.unsafe_buffer_pointer() for shard in w.addressable_shards] == pointers
    np.testing.assert_array_equal(w, X + 6 * X.sum(1, keepdims=True))


def test_explicit_axes_and_unreduced_results(mesh):
    explicit = jax.sharding.Mesh(
        mesh.devices, mesh.axis_names, axis_types=(jax.sharding.AxisType.Explicit,) * 2
    )

    @jax.jit
    def product(x, y):
        terms = jnp.einsum("ij,jk->ik", x, y, out_sharding=P("a", None, unreduced={"b"}))
        return jax.reshard(terms + terms, P("a", "b"))

    with jax.set_mesh(explicit):
        np.testing.assert_array_equal(
            product(jax.device_put(X, P("a", "b")), jax.device_put(X, P("b"))), 2 * X @ X
        )


def test_resharding_between_two_orders_of_the_devices(mesh):
    turned = jax.NamedSharding(jax.sharding.Mesh(np.roll(mesh.devices.ravel(), 1), "c"), P(None, "c"))
    result = jax.device_put(jax.device_put(X, jax.NamedSharding(mesh, P("a", "b"))), turned)
    for shard in result.addressable_shards:
        np.testing.assert_array_equal(shard.data, X[shard.index])


def test_a_constraint_shards_a_result_that_splits_evenly(mesh):
    columns = jax.NamedSharding(mesh, P(None, "b"))
    even, odd = jax.jit(lambda x: lax.with_sharding_constraint((x + 1, x[:, :7]), columns))(X)
    assert even.sharding.is_equivalent_to(columns, 2) and odd.sharding.is_fully_replicated
    np.testing.assert_array_equal(even[:, :7], odd + 1)


def test_a_callback_outside_a_shard_map_runs_once_and_all_devices_get_its_answer(mesh):
    tickets, blocks = itertools.count(7), jax.NamedSharding(mesh, P("a", "b"))

    @functools.partial(jax.jit, out_shardings=blocks)
    def stamp(x):
        return x + io_callback(lambda: np.float32(next(tickets)), jax.ShapeDtypeStruct((), np.float32))

    for ticket in (7, 8):
        np.testing.assert_array_equal(stamp(jax.device_put(X, blocks)), X + ticket)


def test_custom_partitioning_and_inspection(mesh):
    total, blocks, seen = custom_partitioning(lambda x: x.sum(1)), [], []

    def partition(mesh, operand_shapes, result_shape):
        def on_block(x):
            blocks.append(x.shape)
            return lax.psum(x.sum(1), "b")

        return mesh, on_block, jax.NamedSharding(mesh, P("a")), (operand_shapes[0].sharding,)

    total.def_partition(partition=partition, sharding_rule="i j -> i", reduction_factors=("j",))

    def program(x):
        y = total(2 * x)
        jax.debug.inspect_array_sharding(y, callback=seen.append)
        return y

    result = jax.jit(program)(jax.device_put(X, jax.NamedSharding(mesh, P("a", "b"))))
    np.testing.assert_array_equal(result, 2 * X.sum(1))
    assert blocks == [(4, 4)] and [sharding.is_equivalent_to(result.sharding, 1) for sharding in seen] == [
        True
    ]
    assert result.sharding.spec == P("a")


def test_a_sharded_program_may_be_printed_and_may_have_no_results(mesh):
    x = jax.device_put(X, jax.NamedSharding(mesh, P("a")))
    program = jax.jit(lambda y: lax.with_sharding_constraint(jnp.sin(y), x.sharding))
    assert "sine" in program.lower(x).compile().as_text()
    assert jax.jit(lambda _: (), keep_unused=True)(x) == ()


RARER_OPS = {
    "ragged": lambda x: jax.grad(
        lambda w: (lax.ragged_dot(x.reshape(16, 4), w, np.int32([5, 0, 9])) ** 2).sum()
    )(x[:3, :, 2:].repeat(2, 2)),
    "cholesky": lambda x: jnp.linalg.cholesky(x @ x.mT + jnp.eye(4)),
    "solve": lambda x: jnp.linalg.solve(x + 9 * jnp.eye(4), x),
    "fft": jnp.fft.rfft,
    "approximate top-k": lambda x: lax.approx_max_k(x, 2)[0],
    "narrow lookup": lambda x: x.astype(jnp.float8_e4m3fn)[np.uint8([3, 0])].astype(jnp.float32),
    "stateful bits": lambda x: x + jax.random.bits(jax.random.key(1, impl="rbg"), x.shape) % 7,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RARER_OPS)
def test_rarer_ops_on_shards_agree_with_xla(name, mesh):
    x, program = np.sin(X).reshape(4, 4, 4), jax.jit(RARER_OPS[name])
    found = program(jax.device_put(x, jax.NamedSharding(mesh, P("a", "b"))))
    np.testing.assert_allclose(found, program(jax.device_put(x, jax.devices("cpu")[0])), rtol=1e-4, atol=1e-4)


def test_an_axis_may_have_any_name(mesh):
    name = 'données>"]}?:('
    line = jax.sharding.Mesh(mesh.devices.ravel(), (name,))
    shift = jax.shard_map(lambda x: x - lax.pmin(x, name), mesh=line, in_specs=P(name), out_specs=P(name))
    np.testing.assert_array_equal(jax.jit(shift)(X), X - np.tile(X[:2], (4, 1)))


UNREDUCED = """
module attributes {mhlo.num_partitions = 4 : i32, mhlo.num_replicas = 1 : i32} {
  sdy.mesh @mesh = <["a"=2, "b"=2]>
  func.func public @main(%x: tensor<2x8xf32>) -> (tensor<1x8xf32>, tensor<1x8xf32>) {
    %0 = sdy.manual_computation(%x) in_shardings=[<@mesh, [{"a"}, {}]>]
        out_shardings=[<@mesh, [{}, {}], unreduced={"a"}>] manual_axes={"a", "b"} (%y: tensor<1x8xf32>) {
      sdy.return %y : tensor<1x8xf32>
    } : (tensor<2x8xf32>) -> tensor<1x8xf32>
    %1 = stablehlo.negate %0 : tensor<1x8xf32>
    %2 = sdy.manual_computation(%1) in_shardings=[<@mesh, [{}, {}], unreduced={"a"}>]
        out_shardings=[<@mesh, [{}, {}], unreduced={"a"}>] manual_axes={"a", "b"} (%y: tensor<1x8xf32>) {
      sdy.return %y : tensor<1x8xf32>
    } : (tensor<1x8xf32>) -> tensor<1x8xf32>
    return %0, %2 : tensor<1x8xf32>, tensor<1x8xf32>
  }
}
"""


def test_unreduced_blocks_add_up(mesh):
    """JAX 0.11 writes these, and later releases spell the sum out."""
    devices = jax.devices("hlocc")[:4]
    options = backend.get_compile_options(1, 4, np.arange(4)[None])
    executable = devices[0].client.compile_and_load(UNREDUCED, devices, options)
    everywhere = jax.NamedSharding(jax.sharding.Mesh(devices, "all"), P())
    results = executable.execute_sharded([jax.device_put(X[:2], everywhere)])
    for copies, sign in zip(results.disassemble_into_single_device_arrays(), (1, -1), strict=True):
        np.testing.assert_array_equal(copies, np.tile(sign * X[:2].sum(0), (4, 1, 1)))


def test_a_failure_on_one_device_ends_the_call_and_spares_the_next(mesh):
    def check(x):
        assert x.min() >= 0, "negative block"

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(("a", "b")), out_specs=P())
    def total(x):
        jax.debug.callback(check, x)
        return lax.psum(x.sum(), ("a", "b"))

    with pytest.raises(jax.errors.JaxRuntimeError, match="negative block"):
        total(X - 1)
    assert total(X) == X.sum()
