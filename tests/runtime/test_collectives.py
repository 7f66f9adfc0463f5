"""Collectives among local devices and MPI ranks, against NumPy and JAX's own meaning of them."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import TARGETS, device_of

import hlocc
from hlocc import driver
from hlocc.program import thunks
from hlocc.runtime import collectives, devices
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target

X = np.random.default_rng(0).normal(size=(4, 8, 4)).astype(np.float32)


def compile_shards(function, *stacked):
    """The program of one of four devices, which each get one row of the arguments."""
    mesh = AbstractMesh((4,), ("i",))

    def one(*rows):
        return jax.tree.map(lambda y: y[None], function(*(row[0] for row in rows)))

    mapped = jax.shard_map(one, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    sharding = NamedSharding(mesh, P("i"))
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in stacked]
    lowered = jax.jit(mapped, out_shardings=sharding).trace(*specs).lower(lowering_platforms=("cpu",))
    cpu = parse_target("cpu")
    return driver.compile_source(lowered, cpu, driver.resolve_options(cpu), partition=True)


def load_team(program, size=4):
    team = collectives.local_team(size)
    return team, [LoadedProgram(program, devices.host_device(m.rank), member=m) for m in team]


def assert_matches_vmap(function, *stacked):
    program = compile_shards(function, *stacked)
    team, loaded = load_team(program)
    results = collectives.run_together(team, lambda n: loaded[n]([x[n : n + 1] for x in stacked]))
    expected = jax.tree.leaves(jax.vmap(function, axis_name="i")(*stacked))
    for parts, wanted in zip(zip(*results), expected, strict=True):
        np.testing.assert_allclose(np.concatenate(parts), wanted, rtol=1e-5, atol=1e-6)
    return program


CASES = {
    "sum": lambda x: lax.psum(x, "i"),
    "maximum with NaN": lambda x: lax.pmax(jnp.log(x + 2), "i"),
    "integer minimum": lambda x: lax.pmin((x * 9).astype(jnp.int32), "i"),
    "complex sum": lambda x: lax.psum(lax.complex(x, x * x), "i"),
    "gather": lambda x: lax.all_gather(x, "i", axis=1, tiled=True),
    "scatter": lambda x: lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True),
    "all-to-all": lambda x: lax.all_to_all(x, "i", 1, 0, tiled=True),
    "index": lambda x: x + lax.axis_index("i"),
    "ring in a loop": lambda x: lax.fori_loop(
        0, 3, lambda _, y: x + lax.ppermute(y, "i", [(n, (n + 1) % 4) for n in range(4)]), x
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_collectives_on_four_local_devices(name):
    assert_matches_vmap(CASES[name], X)


def test_independent_all_reduces_are_combined_and_dependent_ones_are_not():
    def function(x):
        means = [lax.pmean(x[n:] * n, "i") for n in range(1, 6)]
        return means, lax.psum(means[0] * x[1:], "i")

    program = assert_matches_vmap(function, X)
    steps = [x.config["op"] for x in thunks.walk(program.thunks) if isinstance(x, thunks.LibraryThunk)]
    assert steps.count("all-reduce") == 2


def test_other_work_runs_before_the_wait_for_an_all_reduce():
    def function(x):
        total = lax.psum(jnp.sin(x), "i")
        return total + jnp.sort(x)

    program = assert_matches_vmap(function, X)
    team = collectives.Collectives(program, devices.host_device(), collectives.local_team(4)[0])
    ops = [getattr(step, "config", {}).get("op") for step in team.overlapped(program.thunks)]
    assert ops.index("all-reduce") + 1 < ops.index("wait") < len(ops) - 1


def test_a_missing_or_failing_device_ends_the_others_wait(monkeypatch):
    team, loaded = load_team(compile_shards(CASES["sum"], X))
    with pytest.raises(hlocc.Error, match="argument 0 must be"):
        collectives.run_together(team, lambda n: loaded[n]([X[: 1 + (n == 2)]]))
    [[total], *_] = collectives.run_together(team, lambda n: loaded[n]([X[n : n + 1]]))
    np.testing.assert_allclose(total, X.sum(0, keepdims=True), atol=1e-6)
    monkeypatch.setenv("HLOCC_COLLECTIVE_TIMEOUT", "0.1")
    with pytest.raises(hlocc.Error, match="another rank has died"):
        loaded[0]([X[:1]])


def test_a_launcher_that_cannot_be_joined_gets_a_warning(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.warns(UserWarning, match="srun started several processes"):
        hlocc.compile("id = u32[] replica-id()", "cpu")()


def test_too_few_devices():
    with pytest.raises(hlocc.Error, match="program for 4 devices, but runs on 2"):
        load_team(compile_shards(CASES["sum"], X), size=2)


ONE_RANK = """HloModule m
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e {
  x = f32[8,4] parameter(0)
  y = f32[8,4] multiply(x, x)
  r = f32[8,4] all-reduce(y), replica_groups={}, to_apply=add
  g = f32[8,4] all-gather(r), replica_groups={}, dimensions={0}
  p = f32[8,4] collective-permute(g), source_target_pairs={{0,0}}
  ROOT s = f32[8,4] add(p, x)
}"""


@pytest.mark.parametrize("target", TARGETS[:2])
def test_one_rank(target):
    executable = hlocc.compile(ONE_RANK, target)
    for x in X:
        [result] = executable(x, device=device_of(target))
        np.testing.assert_allclose(result, x * x + x, rtol=1e-5, atol=1e-6)


def test_threads_that_share_one_rank_keep_their_own_values():
    executable, interval = hlocc.compile(ONE_RANK, "cpu"), sys.getswitchinterval()
    inputs = [np.full((8, 4), n, np.float32) for n in range(400)]
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            results = [result for [result] in threads.map(executable, inputs)]
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_array_equal(results, [x * x + x for x in inputs])


STEP = (Path(__file__).parents[2] / "examples/step.hlo").read_text()
TRAIN = """
import logging, os, sys, time, numpy as np, hlocc
from hlocc.runtime.collectives import world
logging.basicConfig(level=logging.DEBUG)
os.environ["HLOCC_CACHE_DIR"] = os.path.abspath("cache")
rank, step, w = world().rank, hlocc.compile(sys.argv[1], "cpu"), np.ones(4, np.float32)
for _ in range(5):
    [w] = step(w, np.load("x.npy")[rank])
np.savez(f"rank{rank}.npz", w=w, kernels=len(step.kernels))
if rank == 1:
    time.sleep(600)
os.environ["HLOCC_COLLECTIVE_TIMEOUT"] = "2"
step(w, np.load("x.npy")[rank])
"""


def mpirun(ranks, script, folder):
    pytest.importorskip("mpi4py")
    if not shutil.which("mpirun"):
        pytest.skip("needs MPI")
    flags = ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "OMPI_MCA_rmaps_base_oversubscribe")
    return subprocess.run(
        ["mpirun", "-n", str(ranks), sys.executable, "-c", script, STEP],
        cwd=folder,
        env=os.environ | dict.fromkeys(flags, "1"),
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_a_rank_that_hangs_before_it_joins_ends_the_job(tmp_path):
    script = """
import os, time
from hlocc.runtime.collectives import world
os.environ["HLOCC_COLLECTIVE_TIMEOUT"] = "1"
world() if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == "0" else time.sleep(600)
"""
    done = mpirun(2, script, tmp_path)
    assert done.returncode and "waited 1 s for MPI to start" in done.stderr


def test_four_mpi_ranks_train_like_one_and_notice_one_that_hangs(tmp_path):
    np.save(tmp_path / "x.npy", X)
    done = mpirun(4, TRAIN, tmp_path)
    assert done.stderr.count("programs: ") == 4  # a late rank finds the whole program, and asks for no kernel
    compiled = sum(map(int, re.findall(r"(\d+) compiled", done.stderr)))
    assert done.returncode and "another rank has died, hangs" in done.stderr
    w, batch = np.ones(4), X.reshape(-1, 4)
    for _ in range(5):
        w -= 0.01 * np.tanh(batch @ w) @ batch
    for rank in range(4):
        with np.load(tmp_path / f"rank{rank}.npz") as saved:
            assert saved["kernels"] == compiled
            np.testing.assert_allclose(saved["w"], w, rtol=1e-5)
