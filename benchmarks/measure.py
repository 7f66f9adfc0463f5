"""What runs in the worker processes: preparing inputs, checking results and timing."""

import json
import os
import statistics
import time
from functools import partial

import accuracy
import backends
import jax
import ml_dtypes
import numpy as np
from catalogue import PROGRAMS
from timing import seconds_per_call

BATCHES, BATCH_SECONDS = 5, 0.05
COPY_BYTES = {"cpu": 1 << 27, "gpu": 1 << 30}


def _save(folder, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array.view(f"u{array.dtype.itemsize}"))
    (folder / "types.partial").write_text(json.dumps([array.dtype.name for array in arrays]))
    (folder / "types.partial").rename(folder / "types.json")


def _load(folder):
    """Waits until the process that prepares `folder` has finished it, or has failed."""
    while not (folder / "types.json").exists():
        if (folder.parent / "failed").exists():
            raise RuntimeError(f"the {folder.name} could not be prepared")
        time.sleep(0.05)
    types = json.loads((folder / "types.json").read_text())
    return [
        np.load(folder / f"{n}.npy", mmap_mode="r").view(name, np.ndarray) for n, name in enumerate(types)
    ]


def _inputs(setup, workload, like):
    return jax.tree.unflatten(jax.tree.structure(like), _load(setup.folder / workload / "inputs"))


def _checked_variant(function):
    """A bf16 update rounds away, so a training step is checked by its gradients."""
    return getattr(function, "gradients", function)


def is_prepared(setup, workload, with_reference):
    return (setup.folder / workload / ("reference" if with_reference else "inputs") / "types.json").exists()


def prepare(setup, workload, with_reference):
    """Saves the inputs, and XLA's results for them widened: bf16 to f32 at HIGHEST, or else f32 to f64."""
    if with_reference:
        # The reference's speed does not matter.
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    backends.start("xla", setup, shares_device=True)
    function, args = PROGRAMS[workload](setup.size, blank=is_prepared(setup, workload, False))
    if not is_prepared(setup, workload, False):
        _save(setup.folder / workload / "inputs", [np.asarray(x) for x in jax.tree.leaves(args)])
    if not with_reference:
        return
    args = _inputs(setup, workload, args)
    has_bf16 = any(x.dtype == ml_dtypes.bfloat16 for x in jax.tree.leaves(args))
    narrow, wide = (ml_dtypes.bfloat16, np.float32) if has_bf16 else (np.float32, np.float64)

    def widened(*args):
        results = _checked_variant(function)(
            *jax.tree.map(lambda x: x.astype(wide) if x.dtype == narrow else x, args)
        )
        # Rounding to f32 is far below any tolerance, and halves the files.
        return [x.astype(np.float32) if x.dtype == np.float64 else x for x in jax.tree.leaves(results)]

    with jax.enable_x64(not has_bf16), jax.default_matmul_precision("highest"):
        results = [np.asarray(x) for x in jax.jit(widened)(*args)]
    _save(setup.folder / workload / "reference", results)


def check(setup, workload, backend_name):
    """Each output's deviation from the reference."""
    backend = backends.start(backend_name, setup, shares_device=True)
    function, args = PROGRAMS[workload](setup.size, blank=True)
    compiled = backend.compile(backends.lower(_checked_variant(function), args))
    args = _inputs(setup, workload, args)
    if isinstance(backend, backends.ApiBackend):
        args = jax.tree.leaves(args)
    results = [np.asarray(x) for x in jax.tree.leaves(compiled.run(*args))]
    del compiled
    expected = _load(setup.folder / workload / "reference")
    return [accuracy.deviation(ours, theirs) for ours, theirs in zip(results, expected, strict=True)]


class Timer:
    """One back end's process for timing. It lowers every program first, while the checks still run."""

    def __init__(self, setup, backend_name, workloads):
        self.setup = setup
        self.backend = backends.start(backend_name, setup, shares_device=False)
        self.programs = {}
        for workload in workloads:
            function, args = PROGRAMS[workload](setup.size, blank=True)
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
            self.programs[workload] = backends.lower(function, shapes), shapes
        trivial = [np.zeros(8, np.float32)]
        compiled = self.backend.compile(backends.lower(lambda x: x + 1, trivial))
        if not setup.cross_target:
            self.backend.wait(compiled.run(*self.backend.place(trivial)))

    def describe(self):
        return self.backend.describe()

    def copy_bandwidth(self):
        """Bytes a second, read and written, of a kernel that negates a large array."""
        args = [np.ones(COPY_BYTES[self.setup.device] // 4, np.float32)]
        compiled = self.backend.compile(backends.lower(lambda x: -x, args))
        return 2 * args[0].nbytes / self._steady_seconds(compiled.run, self.backend.place(args))

    def time(self, workload):
        lowered, shapes = self.programs[workload]
        runs = not self.setup.cross_target
        args = self.backend.place(_inputs(self.setup, workload, shapes)) if runs else None
        start = time.perf_counter()
        compiled = self.backend.compile(lowered)
        if runs:
            self.backend.wait(compiled.run(*args))
        first = time.perf_counter() - start
        steady = self._steady_seconds(compiled.run, args) if runs else None
        arrays = jax.tree.leaves([shapes, lowered.out_info])
        return {
            "compile_s": first - (steady or 0),
            "run_ms": steady and steady * 1e3,
            "temp_bytes": compiled.temp_bytes,
            "kernels": compiled.kernels,
            "argument_and_result_bytes": sum(x.size * x.dtype.itemsize for x in arrays),
        }

    def _steady_seconds(self, run, args):
        batch = partial(seconds_per_call, run, args, wait=self.backend.wait)
        calls = 1
        for _ in range(2):  # a lone call overstates the time, so estimate twice
            calls = max(1, round(BATCH_SECONDS / batch(calls)))
        return statistics.median(batch(calls) for _ in range(BATCHES))


_timer = None


def start_timer(kind, *args):
    global _timer
    _timer = kind(*args)
    return _timer.describe()


def ask_timer(method, *args):
    return getattr(_timer, method)(*args)
