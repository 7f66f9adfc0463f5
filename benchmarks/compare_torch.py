"""Times the PyTorch programs in eager mode, with Inductor and with hlocc.

    python benchmarks/compare_torch.py [--size gpu|cpu|tiny] [--backends eager,inductor,hlocc] [--jobs N] [NAME...]

Each program and back end gets a process with empty caches. Up to `--jobs` of them compile at once, and then they are
timed one at a time. The eager process also times tracing, a first call with `aot_eager`, which any back end pays.
A back end's own part of a cold compile is its first call less that.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

BACKENDS = ("eager", "inductor", "hlocc")
CACHES = ("HLOCC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
WARM_UP_STEPS, BATCHES, BATCH_SECONDS = 4, 5, 0.05


def measure(name, size, backend):
    """Compiles, says so, and waits for a line before it times anything."""
    import torch
    import torch._dynamo
    from torch_workloads import WORKLOADS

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
    print("compiled", flush=True)
    sys.stdin.readline()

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
    print(json.dumps(found | {"error": float(error / norm)}), flush=True)


def run_together(jobs, size):
    """The figures of each pair of a program and a back end, or None where its process failed."""
    with tempfile.TemporaryDirectory() as folder:
        processes = {
            job: subprocess.Popen(
                [sys.executable, __file__, "--size", size, "--measure", job[1], job[0]],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {variable: f"{folder}/{number}/{variable}" for variable in CACHES},
            )
            for number, job in enumerate(jobs)
        }
        ready = {job: process for job, process in processes.items() if process.stdout.readline()}
        found = dict.fromkeys(jobs)
        for job, process in ready.items():
            print(file=process.stdin, flush=True)
            found[job] = json.loads(process.stdout.readline() or "null")
            print(*job, found[job], file=sys.stderr, flush=True)
        for process in processes.values():
            process.wait()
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
    parser.add_argument("names", nargs="*")
    parser.add_argument("--size", choices=("gpu", "cpu", "tiny"), default="cpu")
    parser.add_argument("--backends", default=",".join(BACKENDS))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--measure", choices=BACKENDS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.names[0], options.size, options.measure)
    if not options.names:
        from torch_workloads import WORKLOADS

        options.names = list(WORKLOADS)
    jobs, found = [(name, backend) for name in options.names for backend in options.backends.split(",")], {}
    for start in range(0, len(jobs), options.jobs):
        found |= run_together(jobs[start : start + options.jobs], options.size)
    report(found, options.names)
    sys.exit(None in found.values())


if __name__ == "__main__":
    main()
