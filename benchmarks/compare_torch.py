"""Times the PyTorch programs in eager mode, with Inductor and with hlocc.

    python benchmarks/compare_torch.py [--size gpu|cpu|tiny] [--backends eager,inductor,hlocc] [--jobs N] [NAME...]

Each program and back end gets a process with empty caches. The cores are split into `--jobs` equal sets, on which
the processes compile side by side. When all have compiled, they are timed one at a time. Last, a new process makes
each first call again, with the caches that the cold one left.

The eager process also times tracing, a first call with `aot_eager`, which any back end pays. A back end's own part
of a cold compile is its first call less that. An error is the relative L2 distance of the result and all gradients
from eager mode's in the next wider type.
"""

import argparse
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import statistics
import sys
import tempfile
import time

# Otherwise an import opens the GPU, which forks cannot share.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import torch._dynamo
from torch.utils._pytree import tree_map
from torch_workloads import WORKLOADS

BACKENDS = ("eager", "inductor", "hlocc")
CACHES = ("HLOCC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
WIDER = {torch.bfloat16: torch.float32, torch.float32: torch.float64}
WARM_UP_STEPS, BATCHES, BATCH_SECONDS = 6, 5, 0.1


class Widened(torch.overrides.TorchFunctionMode):
    """Runs each op on values of the next wider type than `dtype`."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args, kwargs = tree_map(self.widen, (args, kwargs or {}))
        return function(*args, **kwargs)

    def widen(self, x):
        if torch.is_tensor(x) and x.dtype is self.dtype:
            return x.to(WIDER[self.dtype])
        return WIDER[self.dtype] if x is self.dtype else x


class Program:
    def __init__(self, name, size):
        self.is_gpu = size == "gpu"
        self.function, self.args, self.parameters = WORKLOADS[name](size, "cuda" if self.is_gpu else "cpu")

    def step(self, function):
        for parameter in self.parameters:
            parameter.grad = None
        with torch.set_grad_enabled(bool(self.parameters)):
            result = function(*self.args)
        if self.parameters:
            result.backward()
        return result

    def now(self):
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(self, function, steps):
        start = self.now()
        for _ in range(steps):
            self.step(function)
        return (self.now() - start) / steps

    def outcome(self, function):
        result = self.step(function).detach()
        return [x.clone() for x in (result, *(x.grad for x in self.parameters if x.grad is not None))]

    def error(self, function):
        actual = self.outcome(function)
        widened = Widened(torch.bfloat16 if self.is_gpu else torch.float32)

        def exactly(*args):
            with widened:
                return self.function(*args)

        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = self.outcome(exactly)
        pairs = [((x.double() - y).norm(), y.double().norm()) for x, y in zip(actual, expected, strict=True)]
        error, norm = torch.tensor(pairs).norm(dim=0)
        return float(error / norm)


def measure(name, backend, size, folder, cores, connection):
    """Sends the time of the first call. If it is then told to go on, it sends the other figures."""
    os.environ.update({variable: f"{folder}/{name}-{backend}/{variable}" for variable in CACHES})
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(min(len(cores), torch.get_num_threads()))
    torch._inductor.config.compile_threads = len(cores)
    program = Program(name, size)
    keywords = {
        "eager": {"backend": "aot_eager"},
        "inductor": {"mode": "reduce-overhead" if program.is_gpu else None},
        "hlocc": {"backend": "hlocc", "options": {"allow_eager": False}},
    }[backend]
    start = program.now()
    compiled = torch.compile(program.function, **keywords)
    program.step(compiled)
    first_call = program.now() - start
    torch.cuda.empty_cache()
    connection.send(first_call)
    if not connection.recv():
        return

    timed = program.function if backend == "eager" else compiled
    if program.is_gpu:
        # The warm-up counts, since Inductor allocates only until it has recorded its graphs.
        torch.cuda.reset_peak_memory_stats()
    program.seconds(timed, WARM_UP_STEPS)
    steps = max(1, round(BATCH_SECONDS / program.seconds(timed, 1)))
    seconds = statistics.median(program.seconds(timed, steps) for _ in range(BATCHES))
    peak = torch.cuda.max_memory_allocated() if program.is_gpu else 0
    error = program.error(timed)
    torch.cuda.empty_cache()
    connection.send({"time": seconds, "peak": peak, "error": error})


def first_calls(jobs, size, folder, core_sets):
    """Yields each job, its first call's time and its connection. A process that fails prints why."""
    context = multiprocessing.get_context("fork")
    waiting, free, running = list(jobs), list(core_sets), {}
    while waiting or running:
        while waiting and free:
            job, cores, (ours, theirs) = waiting.pop(0), free.pop(), context.Pipe()
            context.Process(target=measure, args=(*job, size, folder, cores, theirs)).start()
            theirs.close()
            running[ours] = job, cores
        for connection in multiprocessing.connection.wait(running):
            job, cores = running.pop(connection)
            free.append(cores)
            with contextlib.suppress(EOFError):
                yield job, connection.recv(), connection


def run_all(jobs, size, core_sets):
    """The figures of each pair of a program and a back end. Those of a process that failed are missing."""
    found = {job: {} for job in jobs}

    def record(job, **figures):
        found[job] |= figures
        print(*job, figures, file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        connections = {}
        slowest_first = sorted(jobs, key=lambda job: ("train" not in job[0], job[1] != "inductor"))
        for job, seconds, connection in first_calls(slowest_first, size, folder, core_sets):
            record(job, cold=seconds)
            connections[job] = connection
        for job in filter(connections.get, jobs):
            with contextlib.suppress(EOFError):
                connections[job].send(True)
                record(job, **connections[job].recv())
        cached = [job for job in slowest_first if job[1] != "eager" and "time" in found[job]]
        for job, seconds, connection in first_calls(cached, size, folder, core_sets):
            record(job, warm=seconds)
            connection.send(False)
        for process in multiprocessing.active_children():
            process.join()
    return found


def report(found, names):
    def cell(values, form):
        return " / ".join("-" if value is None else format(value, form) for value in values)

    def less(x, y):
        return None if x is None or y is None else x - y

    print("| Program | ms | Speed | Peak MiB | Error | Tracing s | Own compile s | Warm start s |")
    print("|" + " --- |" * 8)
    speeds = []
    for name in names:
        eager, *rivals = runs = [found.get((name, backend), {}) for backend in BACKENDS]
        has_speed = all("time" in run for run in rivals)
        if has_speed:
            speeds.append(rivals[0]["time"] / rivals[1]["time"])
        cells = [
            cell((run["time"] * 1e3 if "time" in run else None for run in runs), ".3g"),
            cell([speeds[-1] if has_speed else None], ".2f"),
            cell((run.get("peak", 0) >> 20 or None for run in runs), ","),
            cell((run.get("error") for run in runs), ".2g"),
            cell([eager.get("cold")], ".1f"),
            cell((less(run.get("cold"), eager.get("cold")) for run in rivals), ".1f"),
            cell((run.get("warm") for run in rivals), ".1f"),
        ]
        print(f"| `{name}` | {' | '.join(cells)} |")
    print("\nTriples are eager mode / Inductor / hlocc, and pairs are Inductor / hlocc.")
    if speeds:
        print(f"The geometric mean of the speeds is {statistics.geometric_mean(speeds):.2f}.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--size", choices=("gpu", "cpu", "tiny"), default="cpu")
    parser.add_argument("--backends", default=",".join(BACKENDS))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    backends, cores = options.backends.split(","), sorted(os.sched_getaffinity(0))
    for given, known in (options.names, WORKLOADS), (backends, BACKENDS):
        for word in set(given) - set(known):
            parser.error(f"{word!r} is not one of {', '.join(known)}")
    if not 1 <= options.jobs <= len(cores):
        parser.error(f"--jobs must be from 1 to the number of cores, {len(cores)}")
    share = len(cores) // options.jobs
    core_sets = [cores[number * share : (number + 1) * share] for number in range(options.jobs)]
    for name in options.names:
        WORKLOADS[name]("tiny", "meta")  # imports the model's code, once for all processes
    found = run_all([(name, x) for name in options.names for x in backends], options.size, core_sets)
    report(found, options.names)
    sys.exit(not all("time" in figures for figures in found.values()))


if __name__ == "__main__":
    main()
