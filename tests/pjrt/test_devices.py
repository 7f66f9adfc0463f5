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


def test_automatic_partitioning_warns_and_is_right(mesh):
    x = jax.device_put(X, jax.NamedSharding(mesh, P(("b", "a"))))
    with pytest.warns(UserWarning, match="does not partition programs automatically") as caught:
        np.testing.assert_array_equal(jax.jit(lambda x: jnp.where(True, x, 0).T @ X)(x), X.T @ X)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_the_warning_can_be_made_an_error_and_spares_what_is_divided_by_hand(mesh):
    rows = jax.NamedSharding(mesh, P("a"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"^UNIMPLEMENTED: hlocc: .* Use jax.shard_map"):
        jax.jit(lambda: jnp.arange(8), out_shardings=rows)()
    double = jax.jit(jax.shard_map(lambda x: 2 * x, mesh=mesh, in_specs=P("a"), out_specs=P("a")))
    np.testing.assert_array_equal(jax.jit(double)(jax.device_put(X, rows)), 2 * X)


@pytest.mark.filterwarnings("ignore:hlocc does not partition")
def test_a_constraint_shards_a_result_that_splits_evenly(mesh):
    columns = jax.NamedSharding(mesh, P(None, "b"))
    even, odd = jax.jit(lambda x: lax.with_sharding_constraint((x + 1, x[:, :7]), columns))(X)
    assert even.sharding.is_equivalent_to(columns, 2) and odd.sharding.is_fully_replicated
    np.testing.assert_array_equal(even[:, :7], odd + 1)


@pytest.mark.filterwarnings("ignore:hlocc does not partition")
def test_a_callback_outside_a_shard_map_runs_once_and_all_devices_get_its_answer(mesh):
    tickets, blocks = itertools.count(7), jax.NamedSharding(mesh, P("a", "b"))

    @functools.partial(jax.jit, out_shardings=blocks)
    def stamp(x):
        return x + io_callback(lambda: np.float32(next(tickets)), jax.ShapeDtypeStruct((), np.float32))

    for ticket in (7, 8):
        np.testing.assert_array_equal(stamp(jax.device_put(X, blocks)), X + ticket)


@pytest.mark.filterwarnings("ignore:hlocc does not partition")
def test_custom_partitioning_and_inspection(mesh):
    double, seen = custom_partitioning(lambda x: 2 * x), []
    double.def_partition(partition=None, sharding_rule="i j -> i j")

    def program(x):
        jax.debug.inspect_array_sharding(x, callback=seen.append)
        return double(x)

    np.testing.assert_array_equal(jax.jit(program)(jax.device_put(X, jax.NamedSharding(mesh, P("a")))), 2 * X)
    assert [sharding.is_fully_replicated for sharding in seen] == [True]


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
