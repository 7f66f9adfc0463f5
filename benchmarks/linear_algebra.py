"""Times factorizations, solves and transforms beside XLA's library calls, and checks both in f64.

python benchmarks/linear_algebra.py [--sizes 256 1024 4096] [--batched 3 4 8 16 32] [--only SVD QR] [--no-libraries]

An error is the relative residual of the equations that define the results, on a few random vectors.
"""

import argparse
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import seconds_per_call

import hlocc

MAX_ERROR = 1e-4  # of hlocc's results
BATCH_SECONDS = 0.02


@cache
def matrices(kind, *dims):
    x = np.random.default_rng(0).standard_normal(dims, np.float32)
    if kind == "general":
        return x
    n = dims[-1]
    symmetric = (x + x.mT) / np.float32(np.sqrt(8 * n))
    return symmetric + np.eye(n, dtype=np.float32) * {"symmetric": 0, "positive": 3}[kind]


def mismatch(whole, *factors):
    """How far the product of the factors is from `whole`, or from the identity if that is None."""
    probes = product = np.random.default_rng(1).standard_normal((factors[-1].shape[-1], 4))
    for factor in reversed(factors):
        product = factor @ product
    expected = np.broadcast_to(probes, product.shape) if whole is None else whole @ probes
    return np.max(np.linalg.norm(product - expected, axis=(-2, -1)) / np.linalg.norm(expected, axis=(-2, -1)))


def lu_error(a, factors, pivots, order):
    lower = np.tril(factors, -1) + np.eye(a.shape[-1])
    return mismatch(np.take_along_axis(a, order.astype(int)[..., None], -2), lower, np.triu(factors))


def svd_error(a, u, s, vt):
    return np.max([mismatch(a, u * s[..., None, :], vt), mismatch(None, u.mT, u), mismatch(None, vt, vt.mT)])


def substitute(a, b):
    return [jax.scipy.linalg.solve_triangular(a, b, lower=True)]


# By name: the function, the kind of matrix that it takes, and the error given that and the results.
FACTORIZATIONS = {
    "Cholesky": (lambda a: [jnp.linalg.cholesky(a)], "positive", lambda a, c: mismatch(a, np.tril(c), c.mT)),
    "LU": (jax.lax.linalg.lu, "general", lu_error),
    "QR": (
        jnp.linalg.qr,
        "general",
        lambda a, q, r: np.max([mismatch(a, q, np.triu(r)), mismatch(None, q.mT, q)]),
    ),
    "eigh": (
        jnp.linalg.eigh,
        "symmetric",
        lambda a, w, v: np.max([mismatch(a, v * w[..., None, :], v.mT), mismatch(None, v.mT, v)]),
    ),
    "SVD": (jnp.linalg.svd, "general", svd_error),
}


def cases(sizes, batched, batch):
    """Each is a name, a size, a function, its arguments, and the error given those and the results."""
    for name, (function, kind, error) in FACTORIZATIONS.items():
        for dims in [*((n, n) for n in sizes), *((batch, n, n) for n in batched)]:
            yield name, dims, function, [matrices(kind, *dims)], error
    for n in sizes:
        a = matrices("positive", n, n)
        for columns in (1, n):
            arrays = [a, matrices("general", n, columns)]
            yield "Solve", (n, columns), substitute, arrays, lambda a, b, x: mismatch(b, np.tril(a), x)
    for n in sizes[len(sizes) // 2 :][:1]:
        yield (
            "FFT",
            (n, n),
            lambda a: [abs(jnp.fft.fft2(a))],
            [matrices("general", n, n)],
            lambda a, x: mismatch(abs(np.fft.fft2(a)), x),
        )


def milliseconds(run, args):
    """The median of five batches of calls, or one call if that is long. The program has run before."""
    batch = partial(seconds_per_call, run, args, wait=lambda results: results[0].block_until_ready())
    first = batch(1)
    if first > 5 * BATCH_SECONDS:
        return 1e3 * first
    return 1e3 * statistics.median(batch(max(1, int(BATCH_SECONDS / first))) for _ in range(5))


def compile_both(case, libraries):
    _, _, function, arrays, _ = case
    lowered = jax.jit(lambda *xs: list(function(*xs))).lower(*arrays)
    # A program's results stay on the device.
    place = hlocc.compile(jax.jit(lambda *xs: xs).lower(*arrays))
    return lowered.compile(), hlocc.compile(lowered, libraries=libraries), place


def compare(case, theirs, ours, place):
    name, dims, _, arrays, error = case
    times, errors = [], []
    for run, args in (theirs, jax.device_put(arrays)), (ours, place(*arrays)):
        errors.append(error(*(np.asarray(x, np.float64) for x in (*arrays, *run(*args)))))
        times.append(milliseconds(run, args))
    speeds = f"{times[0]:.3g} | {times[1]:.3g} ({times[0] / times[1]:.2f}x)"
    print(
        f"| {name} | {' x '.join(map(str, dims))} | {speeds} | {errors[0]:.0e} | {errors[1]:.0e} |",
        flush=True,
    )
    return errors[1] <= MAX_ERROR


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="*", default=[256, 1024, 4096], help="of single matrices")
    parser.add_argument("--batched", type=int, nargs="*", default=[3, 4, 8, 16, 32], help="sizes in batches")
    parser.add_argument("--batch", type=int, default=8192, help="the matrices in a batch")
    parser.add_argument("--only", nargs="+", choices=[*FACTORIZATIONS, "Solve", "FFT"])
    parser.add_argument("--libraries", action=argparse.BooleanOptionalAction, help="whether hlocc calls any")
    flags = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    every = cases(flags.sizes, flags.batched, flags.batch)
    chosen = [case for case in every if not flags.only or case[0] in flags.only]
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(partial(compile_both, libraries=flags.libraries), chosen))
    print("| Operation | f32 | XLA ms | hlocc ms | XLA's error | hlocc's error |\n" + "| --- " * 6 + "|")
    agreed = [compare(case, *own) for case, own in zip(chosen, programs)]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
