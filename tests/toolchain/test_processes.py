"""The pool and the cache under threads, processes, forks, signals and damage."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

GATED = """
    import sys
    from sample_kernels import Gated
    from hlocc.targets import parse_target
    from hlocc.toolchain import compile_kernels

    descriptions = [Gated(sys.argv[1], sys.argv[2], n) for n in range(int(sys.argv[3]))]
    print("ready", flush=True)
    try:
        compile_kernels(descriptions, parse_target("cpu"))
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        input()
        compile_kernels(descriptions, parse_target("cpu"))
"""

PROGRAMS = """
    import numpy as np
    import hlocc

    def text(n):
        return f'''func.func @main(%x: tensor<{n}xf32>) -> tensor<{n}xf32> {{
          %y = stablehlo.multiply %x, %x : tensor<{n}xf32>
          return %y : tensor<{n}xf32>
        }}'''

    def check(n):
        x = np.arange(n, dtype=np.float32)
        np.testing.assert_array_equal(np.asarray(hlocc.compile(text(n), target="cpu")(x)[0]), x * x)
"""


def finish(process):
    output, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return output


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def first_worker(log):
    wait_until(lambda: log.exists() and log.read_text().endswith("\n"))
    return int(log.read_text().split()[0])


def is_alive(pid):
    return Path(f"/proc/{pid}").exists()


@pytest.fixture
def files(tmp_path):
    return tmp_path / "log", tmp_path / "gate"


def test_importing_hlocc_loads_no_compiler(script):
    code = "import sys, hlocc; print([m for m in ('llvmlite', 'triton', 'jax') if m in sys.modules])"
    assert finish(script(code)) == "[]\n"


def test_eight_ranks_compile_each_kernel_once(script, files):
    log, gate = files
    ranks = [script(GATED, log, gate, 3) for _ in range(8)]
    for rank in ranks:
        assert rank.stdout.readline() == "ready\n"
    gate.touch()
    for rank in ranks:
        finish(rank)
    assert sorted(line.split()[1] for line in log.read_text().splitlines()) == ["0", "1", "2"]


def test_a_killed_holder_blocks_nobody_and_leaves_nothing(script, files, temp_folder):
    log, gate = files
    holder = script(GATED, log, gate, 1)
    worker = first_worker(log)
    waiter = script(GATED, log, gate, 1)
    waiter.stdout.readline()
    holder.kill()
    wait_until(lambda: not is_alive(worker))
    gate.touch()
    finish(waiter)
    assert not list(temp_folder.iterdir())


def test_a_killed_worker_is_replaced(script, files):
    log, gate = files
    process = script(GATED, log, gate, 1)
    os.kill(first_worker(log), signal.SIGKILL)
    gate.touch()
    finish(process)
    assert len(log.read_text().splitlines()) == 2


def test_ctrl_c_stops_the_workers_and_the_next_compile_works(script, files, temp_folder):
    log, gate = files
    process = script(GATED, log, gate, 2)
    worker = first_worker(log)
    process.send_signal(signal.SIGINT)
    assert [process.stdout.readline() for _ in range(2)] == ["ready\n", "interrupted\n"]
    assert not is_alive(worker) and not list(temp_folder.iterdir())
    gate.touch()
    print(file=process.stdin)
    finish(process)


def test_both_sides_of_a_fork_can_compile(script):
    code = """
    import os
    check(3)
    child = os.fork()
    check(4 if child else 5)
    if child:
        assert os.waitpid(child, 0)[1] == 0
        check(6)
    """
    finish(script(PROGRAMS + code))


def test_threads_and_processes_share_a_cache_through_kills_and_damage(script, cache_folder, temp_folder):
    code = """
    import sys
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(32) as threads:
        list(threads.map(check, [2 + n % 12 for n in range(30)] + [20 + int(sys.argv[1])] * 2))
    """
    processes = [script(PROGRAMS + code, rank) for rank in range(10)]
    wait_until(lambda: list(cache_folder.glob("*/*")))
    for victim in processes[8:]:
        victim.kill()
    while any(process.poll() is None for process in processes[:4]):
        for path in list(cache_folder.glob("*/*"))[::5]:
            try:
                os.truncate(path, 100)
            except FileNotFoundError:
                continue
        time.sleep(0.3)
    for process in processes[:8]:
        finish(process)
    wait_until(lambda: not list(temp_folder.iterdir()))
    assert all(re.fullmatch("[0-9a-f]{64}", path.name) for path in cache_folder.glob("*/*"))


@pytest.mark.parametrize(
    "target", ["gfx942", *(pytest.param(t, marks=pytest.mark.slow) for t in ("cpu", "sm_90"))]
)
def test_artifacts_do_not_depend_on_seed_workers_or_cache(script, tmp_path, target):
    code = """
    import sys
    import hlocc
    text = '''func.func @main(%a: tensor<64x64xf32>, %b: tensor<64x64xf32>) -> (tensor<64xf32>, tensor<64x64xf32>) {
      %0 = stablehlo.tanh %a : tensor<64x64xf32>
      %1 = stablehlo.dot_general %0, %b, contracting_dims = [1] x [0]
          : (tensor<64x64xf32>, tensor<64x64xf32>) -> tensor<64x64xf32>
      %2 = stablehlo.sine %1 : tensor<64x64xf32>
      %z = stablehlo.constant dense<0.0> : tensor<f32>
      %3 = stablehlo.reduce(%2 init: %z) applies stablehlo.add across dimensions = [1]
          : (tensor<64x64xf32>, tensor<f32>) -> tensor<64xf32>
      return %3, %1 : tensor<64xf32>, tensor<64x64xf32>
    }'''
    hlocc.compile(text, target=sys.argv[1], libraries=False).save(sys.argv[2])
    """
    runs = [("1", "1", "first"), ("2", "3", "second"), ("3", "2", "second")]
    for seed, workers, cache in runs:
        variables = {
            "PYTHONHASHSEED": seed,
            "HLOCC_WORKERS": workers,
            "HLOCC_CACHE_DIR": str(tmp_path / cache),
        }
        finish(script(code, target, tmp_path / f"{seed}.hlx", **variables))
    assert len({path.read_bytes() for path in tmp_path.glob("*.hlx")}) == 1


def test_a_compile_with_a_socket_timeout_and_closed_streams(script):
    code = """
    import os, socket, sys
    socket.setdefaulttimeout(1e-6)
    os.close(0), os.close(2)
    sys.stdin = sys.stderr = None
    check(3)
    os.write(2, b"goes nowhere")
    check(4)
    from hlocc.cli import main
    main(["run", sys.argv[1], "--timings", "--target=cpu"])
    """
    assert "f32[16,1000]" in finish(
        script(PROGRAMS + code, Path(__file__).parents[2] / "examples/softmax.hlo")
    )


def children(pid):
    return [int(x) for x in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def state(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "X"


def waits_with_an_assembler(pid):
    assemblers = children(pid)
    for _ in range(10):
        if not assemblers or any(state(each) != "S" for each in [pid, *assemblers]):
            return False
        time.sleep(0.02)
    return True


def test_a_spare_takes_the_first_job_and_ends_with_its_assembler(script, files, temp_folder):
    code = """
    import sys
    from sample_kernels import Gated
    from hlocc.targets import parse_target
    from hlocc.toolchain import compile_kernels, find_tools, pool

    target = parse_target("sm_90")
    print(pool.POOL.start(pool.Kind(False, ()), target, find_tools(target)).process.pid, flush=True)
    input()
    print(compile_kernels([Gated(*sys.argv[1:])], target)[0].binary[1:4].decode(), flush=True)
    input()
    """
    log, gate = files
    gate.touch()
    process = script(code, log, gate, HLOCC_WORKERS="8")
    nursery = int(process.stdout.readline())
    wait_until(lambda: len(children(nursery)) == 2)
    spares = children(nursery)
    wait_until(lambda: all(map(waits_with_an_assembler, spares)))
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "ELF\n" and first_worker(log) in spares
    wait_until(lambda: all(map(waits_with_an_assembler, spares)))
    assemblers = [pid for spare in spares for pid in children(spare)]
    process.kill()
    wait_until(lambda: all(state(pid) in "ZX" for pid in spares + assemblers))
    assert not list(temp_folder.iterdir())
