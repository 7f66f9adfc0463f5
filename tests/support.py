"""Running a JAX function through hlocc, and comparing with XLA."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

import hlocc
from hlocc.targets import missing_cpu_features, parse_target

STORED = Path(__file__).parent / "program" / "stored"  # files that earlier releases wrote
# One chip of each wave size. They run on the emulator.
EMULATED = ["gfx942", "gfx1100"]
# On a machine with a GPU, HLOCC_TEST_TARGETS=sm_90 runs the same tests there.
TARGETS = os.environ.get("HLOCC_TEST_TARGETS", "").split() or ["cpu", *EMULATED]
_X86_CPUS = "x86-64", "x86-64-v3", "alderlake", "x86-64-v4", "znver4", "sapphirerapids"
# This machine's CPU, and with --slow each other kind whose code it can run.
on_each_cpu = pytest.mark.parametrize(
    "target",
    ["cpu"]
    + [
        pytest.param(cpu.name, marks=pytest.mark.slow)
        for cpu in (parse_target(f"cpu:{name}") for name in _X86_CPUS)
        if not missing_cpu_features(cpu.triple, cpu.features)
    ],
)


def device_of(target):
    return "emulator" if target.startswith("gfx") else None


def normal(*dims, dtype=np.float32, seed=0):
    """The same values for the same shape and seed, in whatever order the tests run."""
    return np.random.default_rng([seed, *dims]).standard_normal(dims).astype(dtype)


def run(source, arrays, target="cpu", **options):
    executable = hlocc.compile(source, target=target, **options)
    return [np.asarray(result) for result in executable(*arrays, device=device_of(target))]


def run_as_on_tpu(function, *args, target="cpu"):
    """JAX's lowering for a TPU holds XLA's own ops and custom calls, where that for a CPU calls LAPACK."""
    return run(jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)), args, target)


def assert_matches_xla(function, *args, target="cpu", tolerance=1e-5, **options):
    """Floats agree by relative L2 error and in where they are not finite; all else exactly."""
    jitted = jax.jit(function, keep_unused=True)
    actual = run(jitted.lower(*args), jax.tree.leaves(args), target, **options)
    expected = [np.asarray(leaf) for leaf in jax.tree.leaves(jitted(*args))]
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(actual, expected):
        if not jax.numpy.issubdtype(theirs.dtype, jax.numpy.inexact):
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
        finite = np.isfinite(theirs)
        np.testing.assert_array_equal(ours[~finite], theirs[~finite])
        error = np.linalg.norm(ours[finite] - theirs[finite])
        assert error <= tolerance * np.linalg.norm(theirs[finite])
