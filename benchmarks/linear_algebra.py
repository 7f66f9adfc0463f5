"""Times f32 factorizations and transforms beside XLA's library calls, and checks them against NumPy in f64.

python benchmarks/linear_algebra.py [--size 1024]
"""

import argparse
import os
import statistics
import sys
from functools import partial

import jax
import jax.scipy.linalg
import numpy as np
import scipy.linalg
from timing import seconds_per_call

import hlocc


def cases(n):
    """By name: a function of the array module and of its `linalg` from SciPy, and the arguments."""
    rng = np.random.default_rng(0)
    x, sides = rng.standard_normal((n, n)), rng.standard_normal((n, 64))
    positive, vector = x @ x.T / n + np.eye(n), sides[:, 0]
    factor, shuffled = np.linalg.cholesky(positive), rng.permutation(positive)

    def substitute(xp, linalg, a, b):
        return linalg.solve_triangular(a, b, lower=True)

    return {
        "Cholesky": (lambda xp, linalg, a: xp.linalg.cholesky(a), [positive]),
        "Triangular solve, 1 column": (substitute, [factor, vector]),
        "Triangular solve, 64 columns": (substitute, [factor, sides]),
        "LU and solve, 1 column": (lambda xp, linalg, a, b: xp.linalg.solve(a, b), [shuffled, vector]),
        "2-D FFT": (lambda xp, linalg, a: abs(xp.fft.fft2(a)), [x]),
    }


def milliseconds(run, args):
    """The median of five batches of about 50 ms."""
    batch = partial(seconds_per_call, run, args)
    batch(3)
    calls = max(1, int(0.05 / batch(1)))
    return 1e3 * statistics.median(batch(calls) for _ in range(5))


def compare(name, function, arrays):
    expected = function(np, scipy.linalg, *arrays)
    arrays = [x.astype(np.float32) for x in arrays]
    lowered = jax.jit(lambda *xs: [function(jax.numpy, jax.scipy.linalg, *xs)]).lower(*arrays)
    # A program's results stay on the device.
    placed = hlocc.compile(jax.jit(lambda *xs: xs).lower(*arrays))(*arrays)
    ours, theirs, theirs_placed = hlocc.compile(lowered), lowered.compile(), jax.device_put(arrays)
    error = np.linalg.norm(np.asarray(ours(*placed)[0]) - expected) / np.linalg.norm(expected)
    xla_time, our_time = milliseconds(theirs, theirs_placed), milliseconds(ours, placed)
    print(
        f"| {name} | {xla_time:.3g} | {our_time:.3g} ({xla_time / our_time:.2f}x) | {error:.0e} |", flush=True
    )
    return error <= 1e-4


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=int, default=1024, help="rows and columns of the matrix")
    size = parser.parse_args().size
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print("| Operation | XLA ms | hlocc ms | hlocc's error |\n| --- | --- | --- | --- |")
    agreed = [compare(name, *case) for name, case in cases(size).items()]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
