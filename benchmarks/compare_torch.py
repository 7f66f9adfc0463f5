"""Times the PyTorch programs in eager mode, with Inductor and with hlocc.

    python benchmarks/compare_torch.py [--size gpu|cpu|tiny] [--backends eager,inductor,hlocc] [--jobs N] [NAME...]

Each program and back end gets a process with empty caches. Up to `--jobs` of them compile at once, and then they are
timed one at a time. The eager process also times tracing, a first call with `aot_eager`, which any back end pays.
A back end's own part of a cold compile is its first call less that.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = (
    "1"  # otherwise an import opens the GPU, which forks cannot share
)

import torch
import torch._dynamo
from torch_workloads import WORKLOADS

BACKENDS = ("eager", "inductor", "hlocc")
CACHES = ("HLOCC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
WARM_UP_STEPS, BATCHES, BATCH_SECONDS = 4, 5, 0.05


def measure(name, backend, size, folder, connection):
    """Compiles, says so, and waits for its turn before it times anything."""
    os.environ.update({variable: f"{folder}/{variable}" for variable in CACHES})
    is_gpu = size == "gpu"
    function, args, parameters = WORKLOADS[name](size, "cuda" if is_gpu else "cpu")

    def step(function):
        for parameter in parameters:
            parameter.grad = None
        with torch.set_grad_enabled(bool(parameters)):
            result = function(*args)
        if parameters:
            result.backward()
        return [result.detach(), *(x.grad for x in parameters if x.grad is not None)]

    def seconds(function, steps):
        start = time.perf_counter()
        for _ in range(steps):
            step(function)
        if is_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    keywords = {
        "eager": {"backend": "aot_eager"},
        "inductor": {"mode": "reduce-overhead" if is_gpu else None},
        "hlocc": {"backend": "hlocc", "options": {"allow_eager": False}},
    }[backend]
    compiled = torch.compile(function, **keywords)
    found = {"cold": seconds(compiled, 1)}
    torch.cuda.empty_cache()
    connection.send(found)
    connection.recv()

    timed = function if backend == "eager" else compiled
    if is_gpu:
        # The warm-up counts, since Inductor allocates only until it has recorded its graphs.
        torch.cuda.reset_peak_memory_stats()
    seconds(timed, WARM_UP_STEPS)
    steps = max(1, round(BATCH_SECONDS / seconds(timed, 1)))
    found["time"] = statistics.median(seconds(timed, steps) for _ in range(BATCHES))
    found["peak"] = torch.cuda.max_memory_allocated() if is_gpu else 0
    actual = [x.clone() for x in step(timed)]
    pairs = [((x.float() - y).norm(), y.float().norm()) for x, y in zip(actual, step(function))]
    error, norm = torch.tensor(pairs).norm(dim=0)
    connection.send(found | {"error": float(error / norm)})


def start(job, size, folder):
    """Forks a measurement, and gives its connection. A failed one closes that, after printing why."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    context.Process(target=measure, args=(*job, size, f"{folder}/{'-'.join(job)}", theirs)).start()
    theirs.close()
    return ours


def run_together(jobs, size):
    """The figures of each pair of a program and a back end, or None where its process failed."""
    found = dict.fromkeys(jobs)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        connections = {job: start(job, size, folder) for job in jobs}
        for connection in connections.values():
            connection.poll(None)
        for job, connection in connections.items():
            with contextlib.suppress(EOFError):
                connection.recv()
                connection.send("go")
                found[job] = connection.recv()
            print(*job, found[job], file=sys.stderr, flush=True)
    return found


def report(found, names):
    print("| Program | Eager ms | Inductor ms | hlocc ms | Speed | Peak MiB | Own compile s | Error |")
    print("|" + " --- |" * 8)
    speeds = []
    for name in names:
        eager, *rivals = (found.get((name, backend)) for backend in BACKENDS)
        if not (eager and all(rivals)):
            print(f"| {name} | incomplete |")
            continue
        speeds.append(rivals[0]["time"] / rivals[1]["time"])
        cells = [
            *(f"{x['time'] * 1e3:.3g}" for x in (eager, *rivals)),
            f"{speeds[-1]:.2f}",
            " / ".join(f"{x['peak'] >> 20:,}" for x in rivals),
            " / ".join(f"{x['cold'] - eager['cold']:.1f}" for x in rivals),
            " / ".join(f"{x['error']:.1g}" for x in rivals),
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    if speeds:
        print(
            f"\nPairs are Inductor / hlocc. Geometric mean of speeds: {statistics.geometric_mean(speeds):.2f}"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--size", choices=("gpu", "cpu", "tiny"), default="cpu")
    parser.add_argument("--backends", default=",".join(BACKENDS))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    for name in options.names:
        WORKLOADS[name]("tiny", "meta")  # imports the model's code, once for all processes
    jobs, found = [(name, backend) for name in options.names for backend in options.backends.split(",")], {}
    for first in range(0, len(jobs), options.jobs):
        found |= run_together(jobs[first : first + options.jobs], options.size)
    report(found, options.names)
    sys.exit(None in found.values())


if __name__ == "__main__":
    main()
