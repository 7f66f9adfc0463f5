"""Several processes on loopback, joined by `jax.distributed.initialize`."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("jax")

FSDP = Path(__file__).parents[2] / "examples" / "jax" / "fsdp.py"
PREAMBLE = """
import os, sys, time
import jax, numpy as np
from jax.experimental import multihost_utils
sys.excepthook = lambda *error: (sys.__excepthook__(*error), os._exit(1))  # and not wait for the peer
address, process = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, -1)), ("a", "b"))
X = np.arange(64, dtype=np.float32).reshape(8, 8)
x = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("a", "b")), np.split(X, 2)[process])
"""


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def environment(**variables):
    return (
        os.environ | {"JAX_PLATFORMS": "hlocc", "HLOCC_TARGET": "cpu", "HLOCC_CPU_DEVICES": "2"} | variables
    )


def start(*arguments, **variables):
    command, pipe = list(map(str, arguments)), subprocess.PIPE
    return subprocess.Popen(command, env=environment(**variables), stdout=pipe, stderr=pipe, text=True)


def outputs(processes, waited_for=None):
    try:
        finished = [process.communicate(timeout=600) for process in processes[:waited_for]]
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert not any(process.returncode for process in processes[:waited_for]), finished
    return [output for output, _ in finished]


def pair(script, address, **variables):
    return [start(sys.executable, "-c", PREAMBLE + script, address, n, **variables) for n in range(2)]


def test_two_processes_of_two_devices(address):
    script = """
assert (jax.process_index(), jax.process_count()) == (process, 2)
assert [d.process_index for d in jax.devices()] == [0, 0, 1, 1]
assert [d.id for d in jax.local_devices()] == [2 * process, 2 * process + 1]
gram = jax.jit(lambda x: jax.numpy.roll(x.T @ x, 1, 0), out_shardings=jax.NamedSharding(mesh, jax.P(("b", "a"))))(x)
np.testing.assert_array_equal(multihost_utils.process_allgather(gram, tiled=True), np.roll(X.T @ X, 1, 0))
assert multihost_utils.broadcast_one_to_all(np.int32(7 + process)) == 7
column = jax.NamedSharding(jax.sharding.Mesh(mesh.devices[:, 1], "a"), jax.P("a"))
assert jax.jit(jax.numpy.sum)(jax.make_array_from_process_local_data(column, np.split(X, 2)[process])) == X.sum()
if process:
    own = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices(), "b"), jax.P("b"))
    assert jax.jit(jax.numpy.sum)(jax.device_put(X, own)) == X.sum()

from hlocc.pjrt.distributed import StoreLink
from hlocc.runtime.collectives import local_team
[member], received = local_team(2, [process], StoreLink((0, 2))), np.zeros(3, np.uint8)
for value in (1, 2):
    member.exchange({1 - process: np.full(3, 10 * process + value, np.uint8)}, {1 - process: received})
    assert received.tolist() == [10 * (1 - process) + value] * 3
"""
    outputs(pair(script, address))


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["time.sleep(600)", "os._exit(0)"])
def test_a_peer_that_hangs_or_dies_gives_an_error(fate, address):
    script = f"""
total = jax.jit(jax.numpy.sum)
assert total(x) == X.sum()
if process:
    {fate}
os.environ["HLOCC_COLLECTIVE_TIMEOUT"] = "1"
for _ in range(2):
    try:
        total(x).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX's fast path raises the latter
        print(error, flush=True)
os._exit(0)
"""
    [output] = outputs(pair(script, address), waited_for=1)
    assert re.search(r"no answer from process 1.*out of step", output, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["hand", "mpirun"])
def test_fsdp_in_two_processes_tracks_one_and_restores_its_checkpoint(launcher, address, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    command = sys.executable, FSDP, tmp_path / "two", "--coordinator", address
    if launcher == "hand":
        processes = [start(*command, "--processes", 2, "--process", n) for n in range(2)]
    elif shutil.which("mpirun"):
        flags = (
            "OMPI_ALLOW_RUN_AS_ROOT",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
            "OMPI_MCA_rmaps_base_oversubscribe",
        )
        processes = [start("mpirun", "-n", 2, *command, **dict.fromkeys(flags, "1"))]
    else:
        pytest.skip("needs MPI")
    two = outputs(processes)[0]
    [one] = outputs([start(sys.executable, FSDP, tmp_path / "one", JAX_PLATFORMS="cpu")])
    ours, theirs = (np.array(re.findall(r"loss (\S+)", output), float) for output in (two, one))
    assert len(ours) == 20 and ours[-1] < 0.8 * ours[0] and "each of 4 devices holds (3, 16, 64)" in two
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
