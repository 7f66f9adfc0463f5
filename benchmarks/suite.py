"""Checks and times a folder of real models beside XLA, for `compare.py --suite`.

Their arrays are too large to pass through files, so each process makes its own inputs, and results are compared
on a sketch of each output. A timed run leaves its sketches behind, so that no model is compiled twice.
"""

import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import accuracy
import backends
import jax
import jax.numpy as jnp
import measure
import models
import numpy as np

SKETCH_SIZE = 1021  # a prime, so that its columns do not line up with an array's
_ROWS_AT_ONCE = 1024
_LARGE_BYTES = 4 << 30  # models with more arguments take turns on the device


def is_large(path):
    return models.argument_bytes(path) > _LARGE_BYTES


def sketches(setup, path, backend_name):
    """A sketch of each of the model's results. The back end "reference" is XLA in wider types."""
    if wide := backend_name == "reference":  # its speed does not matter
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    backends.start("xla" if wide else backend_name, setup, shares_device=True)
    model = models.KINDS[path.suffix](path, setup.size, wide)
    run, _ = model.compile()
    return [sketch(result) for result in run(model.arguments())]


def sketch(result):
    """A few numbers that stand for an array, and the name of its type.

    Floats are cut into rows, which are added up with random signs. That keeps L2 distances on average, and every
    element counts, such as the few that a step writes into a cache. Integers are sampled.
    """
    flat, random = np.asarray(result).reshape(-1), np.random.default_rng(0)
    if flat.size <= SKETCH_SIZE:
        return flat, flat.dtype.name
    if not jnp.issubdtype(flat.dtype, jnp.floating):
        return flat[random.integers(flat.size, size=SKETCH_SIZE)], flat.dtype.name
    total = np.zeros(SKETCH_SIZE)
    for start in range(0, flat.size, _ROWS_AT_ONCE * SKETCH_SIZE):
        part = flat[start : start + _ROWS_AT_ONCE * SKETCH_SIZE].astype(np.float32)
        rows = np.pad(part, (0, -part.size % SKETCH_SIZE)).reshape(-1, SKETCH_SIZE)
        total += random.choice(np.float32([-1, 1]), len(rows)) @ rows
    return total, flat.dtype.name


def _kept_sketches(setup, model, backend_name):
    """Only XLA's sketches outlive the run, since hlocc changes between runs."""
    folder = setup.folder if backend_name in ("reference", "xla") else setup.folder / "caches"
    return folder / f"{model}.{backend_name}"


class Checker:
    def __init__(self, comparison):
        self.comparison, self._large = comparison, threading.Lock()

    def check_all(self):
        options = self.comparison.options
        ours = [name for name in options.backends if name != "xla"]
        with ThreadPoolExecutor(options.jobs) as pool:
            jobs = {
                model: {
                    name: pool.submit(self._sketches, model, name) for name in ["reference", "xla", *ours]
                }
                for model in options.workloads
            }
            for model, found in jobs.items():
                for name in ours:
                    with self.comparison.reporting(
                        f"checking {model} on {name}", self.comparison.rows[model][name]
                    ):
                        reference, xla = found["reference"].result(), found["xla"].result()
                        deviations = [
                            list(map(_deviation, x, reference, xla)) for x in (found[name].result(), xla)
                        ]
                        self.comparison.judge(model, name, *deviations)

    def _sketches(self, model, name):
        path, kept = self.comparison.options.suite[model], _kept_sketches(self.comparison.setup, model, name)
        if kept.exists():
            return pickle.loads(kept.read_bytes())
        with self._large if is_large(path) else threading.Lock():
            found = self.comparison.alone(sketches, path, name)
        kept.write_bytes(pickle.dumps(found))
        return found


def _deviation(actual, reference, xla):
    """A token is chosen from rounded scores, so an integer may be the reference's or XLA's."""
    (actual, dtype), (reference, _), (xla, _) = actual, reference, xla
    if dtype not in accuracy.TOLERANCES:
        reference = np.where(actual == xla, xla, reference)
    return accuracy.deviation(actual, reference, dtype)


class Timer(measure.Timer):
    """One back end's process for timing, which loads one model at a time."""

    def __init__(self, setup, backend_name, paths):
        super().__init__(setup, backend_name, [])
        self.paths, self.backend_name = paths, backend_name

    def time(self, workload):
        path = self.paths[workload]
        model = models.KINDS[path.suffix](path, self.setup.size)
        arguments = jax.block_until_ready(model.arguments())
        start = time.perf_counter()
        run, temp_bytes = model.compile()
        results = jax.block_until_ready(run(arguments))
        first = time.perf_counter() - start
        result_bytes = sum(x.nbytes for x in results)
        _kept_sketches(self.setup, workload, self.backend_name).write_bytes(
            pickle.dumps([sketch(result) for result in results])
        )
        del results
        steady = self._steady_seconds(run, [arguments])
        return {
            "compile_s": first - steady,
            "run_ms": steady * 1e3,
            "temp_bytes": temp_bytes,
            "kernels": None,
            "argument_and_result_bytes": result_bytes + sum(x.nbytes for x in jax.tree.leaves(arguments)),
        }
