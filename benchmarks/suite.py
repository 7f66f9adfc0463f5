"""Checks and times a folder of real models beside XLA, for `compare.py --suite`.

Their arrays are too large to pass through files, so each process makes its own inputs, and results are compared
on a sample of each output. A timed run leaves its sample behind, so that no model is compiled twice.
"""

import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import accuracy
import backends
import jax
import measure
import models
import numpy as np

SAMPLES = 1024  # elements of each output
_LARGE_BYTES = 4 << 30  # models with more arguments take turns on the device


def is_large(path):
    return models.argument_bytes(path) > _LARGE_BYTES


def sample(setup, path, backend_name):
    """Some elements of each of the model's results. The back end "reference" is XLA in wider types."""
    if wide := backend_name == "reference":  # its speed does not matter
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    backends.start("xla" if wide else backend_name, setup, shares_device=True)
    model = models.KINDS[path.suffix](path, setup.size, wide)
    run, _ = model.compile()
    return _some_elements(run(model.arguments()))


def _some_elements(results):
    arrays = (np.asarray(result).reshape(-1) for result in results)
    return [
        x[np.random.default_rng(0).integers(x.size, size=SAMPLES)] if x.size > SAMPLES else x for x in arrays
    ]


def _kept_sample(setup, model, backend_name):
    """Only XLA's samples outlive the run, since hlocc changes between runs."""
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
                model: {name: pool.submit(self._samples, model, name) for name in ["reference", "xla", *ours]}
                for model in options.workloads
            }
            for model, samples in jobs.items():
                for name in ours:
                    with self.comparison.reporting(
                        f"checking {model} on {name}", self.comparison.rows[model][name]
                    ):
                        reference, xla = samples["reference"].result(), samples["xla"].result()
                        deviations = [
                            list(map(_deviation, x, reference, xla)) for x in (samples[name].result(), xla)
                        ]
                        self.comparison.judge(model, name, *deviations)

    def _samples(self, model, name):
        path, kept = self.comparison.options.suite[model], _kept_sample(self.comparison.setup, model, name)
        if kept.exists():
            return pickle.loads(kept.read_bytes())
        with self._large if is_large(path) else threading.Lock():
            samples = self.comparison.alone(sample, path, name)
        kept.write_bytes(pickle.dumps(samples))
        return samples


def _deviation(actual, reference, xla):
    """A token is chosen from rounded scores, so an integer may be the reference's or XLA's."""
    is_float = actual.dtype.name in accuracy.TOLERANCES
    return accuracy.deviation(actual, reference if is_float else np.where(actual == xla, xla, reference))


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
        _kept_sample(self.setup, workload, self.backend_name).write_bytes(
            pickle.dumps(_some_elements(results))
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
