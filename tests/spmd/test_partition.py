"""Sharded dumps, the collectives that partitioning adds, and their overlap with products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from typer.testing import CliRunner

import hlocc
from hlocc import driver, frontend
from hlocc.cli import app
from hlocc.ir.printer import print_module
from hlocc.program import thunks as t
from hlocc.runtime import collectives, devices
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target

RANDOM = np.random.default_rng(0)
PRODUCT = """HloModule product, num_partitions=4
ENTRY e {{
  x = f32[{rows},8] parameter(0), sharding={x}
  w = f32[8,4] parameter(1), sharding={w}
  ROOT y = f32[{rows},4] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}, sharding={y}
}}"""
SUMMED = PRODUCT.format(rows=64, x="{devices=[1,4]<=[4]}", w="{devices=[4,1]<=[4]}", y="{devices=[4,1]<=[4]}")


def integers(*shape):
    return RANDOM.integers(-3, 4, shape).astype(np.float32)


def lowered(function, *arguments, mesh=(4,), **options):
    """Each argument is a shape and a partition spec."""
    mesh = AbstractMesh(mesh, tuple("ab"[: len(mesh)]), (jax.sharding.AxisType.Auto,) * len(mesh))
    specs = [
        jax.ShapeDtypeStruct(dims, np.float32, sharding=NamedSharding(mesh, spec)) for dims, spec in arguments
    ]
    return jax.jit(function, **options).trace(*specs).lower(lowering_platforms=("cpu",))


def compilation(source, target="cpu", **options):
    chip, module = parse_target(target), driver.read_module(frontend.load_source(source), partition=True)
    return driver.Compilation(module, chip, driver.resolve_options(chip, libraries=False, **options))


def run_on_all(program, arrays, kind="cpu"):
    """Cuts the arguments into blocks, and puts the results together."""
    team, target = collectives.local_team(program.partitions), parse_target(program.target)

    def block(x, tiling, rank):
        part = x[tiling.slices(rank)]
        return np.pad(
            part, [(0, n - size) for n, size in zip(tiling.block_shape, part.shape)], constant_values=np.nan
        )

    def run(rank):
        loaded = LoadedProgram(program, places[rank], member=team[rank])
        return list(
            map(np.array, loaded([block(*pair, rank) for pair in zip(arrays, program.tilings.parameters)]))
        )

    places = [devices.device_for(target, f"{kind}:{rank}") for rank in range(len(team))]
    wholes = [np.empty(tiling.shape, np.float32) for tiling in program.tilings.results]
    for rank, blocks in enumerate(collectives.run_together(team, run)):
        for whole, tiling, values in zip(wholes, program.tilings.results, blocks):
            whole[tiling.slices(rank)] = values[tuple(map(slice, whole[tiling.slices(rank)].shape))]
    return wholes


def collectives_of(thunks):
    steps = (x.config for x in t.walk(thunks) if isinstance(x, t.LibraryThunk))
    return [(config["op"], config["result_bytes"]) for config in steps if "result_bytes" in config]


@pytest.mark.parametrize(
    ("rows", "x", "w", "y"),
    [
        (7, "{devices=[4,1]<=[4]}", "{devices=[1,4]<=[4]}", "{devices=[2,2]<=[2,2]T(1,0)}"),
        (
            8,
            "{devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}",
            "{maximal device=0}",
            "{devices=[4,1]0,3,1,2}",
        ),
    ],
)
def test_hlos_shardings_may_be_uneven_and_in_any_order(rows, x, w, y):
    program = compilation(PRODUCT.format(rows=rows, x=x, w=w, y=y)).program
    a, b = integers(rows, 8), integers(8, 4)
    np.testing.assert_array_equal(run_on_all(program, [a, b])[0], a @ b)


def test_a_dump_runs_whole_with_a_warning_unless_it_is_partitioned(tmp_path):
    a, b = integers(64, 8), integers(8, 4)
    for _ in range(2):  # the second comes from the cache
        with pytest.warns(UserWarning, match=r"--partition \(partition=True\)"):
            np.testing.assert_array_equal(hlocc.compile(SUMMED, "cpu")(a, b)[0], a @ b)
    hlocc.compile(SUMMED, "cpu", partition=True).save(tmp_path / "part.hlx")
    part = hlocc.load(tmp_path / "part.hlx")
    assert [x.shape for x in (*part.parameters, *part.results)] == [(64, 2), (2, 4), (16, 4)]
    assert part.tilings.results[0].slices(1) == (slice(16, 32), slice(0, 4))


def test_shardys_dump_keeps_its_meshes_when_turned_back_into_stablehlo():
    def function(x):
        return jax.lax.with_sharding_constraint(x * 2, NamedSharding(jax.typeof(x).sharding.mesh, P("a")))

    dump = lowered(function, ((8, 4), P("a"))).compiler_ir("hlo").as_serialized_hlo_module_proto()
    program = compilation(jax._src.lib._jax.mlir.hlo_to_stablehlo(dump)).program
    assert program.tilings.parameters[0].block_shape == (2, 4)
    x = integers(8, 4)
    np.testing.assert_array_equal(run_on_all(program, [x])[0], x * 2)


def test_a_dump_that_xla_has_partitioned_is_left_alone():
    text = SUMMED.replace("ENTRY e", "ENTRY main.3_spmd")
    assert [x.dims for x in compilation(text).module.entry.parameters] == [(64, 8), (8, 4)]


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ("{devices=[1,8]<=[8]}", "4 partitions, but a sharding over 8 devices"),
        ("{devices=[1,4]0,1,1,2}", "each of 0 to 3 once"),
        ("{devices=[1,4]0,1}", "4 tiles, but 2 devices"),
        ("{devices=[4]<=[4]}", "does not fit an array of rank 2"),
    ],
)
def test_a_bad_sharding_is_named(sharding, message):
    with pytest.raises(hlocc.Error, match=message):
        compilation(SUMMED.replace("{devices=[1,4]<=[4]}", sharding))


def test_inspect_says_why_each_collective_is_there(tmp_path):
    (tmp_path / "m.hlo").write_text(SUMMED)
    output = CliRunner().invoke(app, ["inspect", str(tmp_path / "m.hlo"), "-t", "cpu", "--partition"]).output
    row = " ".join(output.partition("  why  ")[2].splitlines()[1].split())
    assert (
        row.startswith("all-to-all 512 B 4 parameter x is [{}, {axis0, axis1}];")
        and "operand 0 of dot y" in row
    )


@pytest.mark.parametrize(
    ("batch", "moved"), [(1024, ("all-gather", 64 * 64 * 4)), (4, ("all-to-all", 64 * 4))]
)
def test_the_smaller_of_weights_and_activations_moves(batch, moved):
    source = lowered(jnp.dot, ((batch, 64), P("a")), ((64, 64), P("a")))
    assert collectives_of(compilation(source).assignment.thunks)[0] == moved


def test_a_split_image_exchanges_only_halos():
    def blur(x, kernel):
        return jax.lax.conv(x, kernel, (1, 1), "SAME")

    source = lowered(blur, ((1, 2, 64, 8), P(None, None, "a")), ((2, 2, 3, 3), P()))
    assert collectives_of(compilation(source).assignment.thunks) == [("collective-permute", 2 * 8 * 4)] * 2


def test_attention_and_a_cache_update_work_on_shards_as_on_one_device():
    def decode(cache, q):
        cache = jax.lax.dynamic_update_slice(cache, q[:, :1], (0, q[0, 0, 0, 0].astype(int), 0, 0))
        return cache, jax.nn.dot_product_attention(q, cache, cache)

    heads = P("a", None, "b")
    source = lowered(
        decode, ((2, 2048, 4, 64), heads), ((2, 128, 4, 64), heads), mesh=(2, 2), donate_argnums=0
    )
    split = compilation(source, "gfx942")
    assert "attention" in {inst.opcode for inst in split.optimized.entry.instructions}
    assert split.module.donations == {0: 0} and split.assignment.temp_bytes < 2048 * 2 * 64 * 4
    assert all(size <= 16 for _, size in collectives_of(split.assignment.thunks))


def test_a_lookup_in_a_split_table_keeps_every_bit():
    table = np.float32([-0.0, 0.0, np.inf, -np.inf, np.nan, 1e-42, 3e38, -1]).repeat(64).reshape(64, 8)
    source = lowered(lambda table: table[::8, 0][jnp.arange(8) * 3 % 8], (table.shape, P("a")))
    [found] = run_on_all(compilation(source).program, [table])
    assert found.tobytes() == table[::8, 0][np.arange(8) * 3 % 8].tobytes()


def test_a_manual_computation_is_read_from_hlo_and_from_printed_ir():
    def program(x):
        mesh = jax.typeof(x).sharding.mesh
        return jax.shard_map(
            lambda y: jax.lax.psum(y, "a"), mesh=mesh, in_specs=P("a"), out_specs=P(), axis_names={"a"}
        )(x)

    source, x = lowered(program, ((4, 8), P("a", "b")), mesh=(2, 2)), integers(4, 8)
    printed = print_module(frontend.read(source, partition=True))
    for text in (source.as_text("hlo"), printed):
        np.testing.assert_array_equal(run_on_all(compilation(text).program, [x])[0], x[:2] + x[2:])


def between_start_and_wait(thunks):
    """For each collective, whether a product is queued before anything touches its memory."""
    for number, step in enumerate(thunks):
        if collectives_of([step]) and isinstance(step, t.LibraryThunk):
            free = []
            for later in thunks[number + 1 :]:
                if collectives.steps._must_wait(step, later):
                    break
                free += [origin.opcode for origin in getattr(later, "origins", ())]
            yield "matmul" in free


@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_next_weights_are_gathered_while_a_product_runs(is_scanned):
    def program(first, second, x):
        def layer(h, w):
            return jnp.tanh(h @ w[0]) @ w[1], None

        if is_scanned:
            return jax.lax.scan(layer, x, (first, second))[0]
        return layer(layer(x, (first[0], second[0]))[0], (first[1], second[1]))[0]

    source = lowered(program, *[((8, 256, 256), P(None, "a"))] * 2, ((4096, 256), P("a")))

    def hidden(**options):
        thunks = compilation(source, "gfx942", **options).assignment.thunks
        body = next(x.body for x in thunks if isinstance(x, t.WhileThunk)) if is_scanned else thunks
        return list(between_start_and_wait(body))

    assert hidden() == ([True, True] if is_scanned else [False, True, True, True])
    assert not any(hidden(disable_passes=["overlap-collectives", "prefetch-gathers"]))


def test_a_sharded_step_runs_on_emulated_amd_gpus_through_rccl(monkeypatch):
    def step(weights, x):
        def loss(weights):
            return jax.lax.scan(lambda h, w: (h + jnp.tanh(h @ w), None), x, weights)[0].sum()

        return weights - jax.grad(loss)(weights) / 64

    monkeypatch.setattr(devices, "_devices", {})
    weights, x = integers(5, 4, 4) / 8, integers(64, 4)
    program = compilation(lowered(step, (weights.shape, P(None, "a")), (x.shape, P("a"))), "gfx942").program
    assert {op for op, _ in collectives_of(program.thunks)} >= {"all-gather", "reduce-scatter"}
    [found] = run_on_all(program, [weights, x], "emulator")
    np.testing.assert_allclose(found, jax.jit(step)(weights, x), rtol=1e-4, atol=1e-5)
