"""The NCCL and RCCL bindings, with several ranks on emulated GPUs."""

import ctypes
import time

import ml_dtypes
import numpy as np
import pytest

import hlocc
from hlocc.ir import dtypes
from hlocc.runtime import collectives, devices
from hlocc.runtime.collectives import nccl
from hlocc.runtime.collectives.transports import Span
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target

RANKS = 4
EVERYONE = (tuple(range(RANKS)),)
X = np.random.default_rng(0).integers(-4, 5, (RANKS, 8)).astype(np.float32)
PROGRAM = """HloModule m, replica_count=4
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e {
  x = f32[8] parameter(0)
  y = f32[8] multiply(x, x)
  r = f32[8] all-reduce(y), replica_groups={{3,0},{1,2}}, to_apply=add
  g = f32[32] all-gather(x), replica_groups={{2,0,1,3}}, dimensions={0}
  s = f32[2] reduce-scatter(x), replica_groups={}, dimensions={0}, to_apply=add
  p = f32[8] collective-permute(x), source_target_pairs={{0,1},{1,2},{3,3}}
  ROOT t = (f32[8], f32[32], f32[2], f32[8]) tuple(r, g, s, p)
}"""
ALONE = """HloModule m
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY e {
  x = f32[8] parameter(0)
  r = f32[8] all-reduce(x), replica_groups={}, to_apply=add
  g = f32[8] all-gather(r), replica_groups={}, dimensions={0}
  p = f32[8] collective-permute(g), source_target_pairs={{0,0}}
  id = u32[] replica-id()
  ROOT t = (f32[8], u32[]) tuple(p, id)
}"""


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(devices, "_devices", {})
    return [devices.device_for(parse_target("gfx942"), f"emulator:{n}") for n in range(RANKS)]


@pytest.fixture
def together(gpus):
    """Runs `work(rank, its transport, its GPU)` on all ranks."""
    team = collectives.local_team(RANKS)
    transports = [nccl.Nccl(member, gpu) for member, gpu in zip(team, gpus)]

    def run(work):
        return collectives.run_together(
            team, lambda n: (gpus[n].activate(), work(n, transports[n], gpus[n]))[1]
        )

    run.transports = transports
    return run


def total(rank, transport, gpu, values=X, combiner="add"):
    array = gpu.put(values[rank])
    transport.all_reduce(EVERYONE, Span(array.address, array.nbytes), dtypes.BY_NUMPY[values.dtype], combiner)
    return np.asarray(array)


def test_a_program_on_four_gpus(gpus):
    team, program = collectives.local_team(RANKS), hlocc.compile(PROGRAM, "gfx942")._program
    loaded = [LoadedProgram(program, gpu, member=member) for member, gpu in zip(team, gpus)]
    arguments = [gpu.put(x) for gpu, x in zip(gpus, X)]
    results = collectives.run_together(team, lambda n: loaded[n]([arguments[n]]))
    reduced, gathered, scattered, permuted = map(np.array, zip(*results))
    np.testing.assert_array_equal(reduced, X**2 + X[::-1] ** 2)
    np.testing.assert_array_equal(gathered, [X[[2, 0, 1, 3]].ravel()] * RANKS)
    np.testing.assert_array_equal(scattered.ravel(), X.sum(0))
    np.testing.assert_array_equal(permuted, [0 * X[0], X[0], X[1], X[3]])


@pytest.mark.parametrize("dtype", [*"bBiIqQefd", ml_dtypes.bfloat16])
def test_each_type_and_combiner(dtype, together):
    values = X.astype(np.int64).astype(np.dtype(dtype).name)
    for name, combiner in collectives.members.COMBINERS.items():
        for result in together(lambda *rank, name=name: total(*rank, values, name)):
            np.testing.assert_array_equal(result, combiner.reduce(values, dtype=values.dtype))


def test_reduce_scatter(together):
    def work(rank, transport, gpu):
        whole, part = gpu.put(X[rank]), gpu.put(X[rank, :2])
        transport.reduce_scatter(EVERYONE, whole.address, Span(part.address, part.nbytes), dtypes.F32, "add")
        return np.asarray(part)

    np.testing.assert_array_equal(np.concatenate(together(work)), X.sum(0))


def test_one_gpu_needs_no_library_and_never_waits(gpus, monkeypatch):
    monkeypatch.setattr(nccl, "_open", None)
    gpus[0].allocator.is_exact = False  # an exact one waits whenever it frees
    run, hip = LoadedProgram(hlocc.compile(ALONE, "gfx942")._program, gpus[0]), gpus[0].driver.library
    hip.drains = 0
    result, replica = run([X[0]])
    assert hip.drains == 0 and int(replica) == 0
    np.testing.assert_array_equal(result, X[0])


def test_ranks_that_disagree_are_an_error(together):
    with pytest.raises(hlocc.Error, match=r"ncclAllReduce.*does not"):
        together(lambda rank, *rest: total(rank, *rest, combiner="maximum" if rank == 2 else "add"))


def test_a_failed_send_leaves_no_group_open(together):
    together(total)
    with pytest.raises(hlocc.Error, match="out of bounds"):
        together(lambda rank, transport, _: transport.exchange({rank: Span(16, 4)}, {}))
    np.testing.assert_array_equal(together(total), [X.sum(0)] * RANKS)


def test_a_peers_failure_is_noticed_without_waiting_for_the_time_limit(together, gpus):
    together(total)
    together.transports[1].session.library.async_error = 6
    deadline = time.monotonic() + 30
    while not gpus[1].failure and time.monotonic() < deadline:
        time.sleep(0.05)
    with pytest.raises(hlocc.Error, match="a collective failed on emulated GPU 1"):
        gpus[1].synchronize()


def test_closing_frees_the_communicators_and_ends_the_thread(together):
    together(total)
    session = together.transports[0].session
    communicator = session.communicator(EVERYONE[0])
    session.close()
    assert not session._watcher.is_alive()
    with pytest.raises(hlocc.Error, match="no live communicator"):
        session.call("ncclCommAbort", ctypes.c_void_p(communicator))
