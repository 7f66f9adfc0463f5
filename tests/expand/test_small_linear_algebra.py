"""Batches of small matrices, in each layout of their kernels, against NumPy and SciPy in f64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from support import TARGETS, device_of, normal

import hlocc

pytestmark = pytest.mark.parametrize("target", TARGETS)
SLOW = pytest.mark.slow


def awkward_batch(rows, columns, dtype):
    """Random matrices; huge, tiny, graded, low-rank, zero and identity ones; and last, one with a NaN."""
    a = normal(11, rows, columns, dtype=np.float64)
    a[1] *= 1e30
    a[2] *= 1e-30
    a[3] *= np.logspace(0, -12, columns)
    a[4] = np.outer(a[4, :, 0], a[4, 0])
    a[5], a[6], a[7] = 0, np.eye(rows, columns), 1
    a[-1, -1, 0] = np.nan
    return a.astype(dtype)


def results(function, a, target, kernel):
    with jax.enable_x64():
        executable = hlocc.compile(jax.jit(function).lower(a), target)
    assert any(each.name.startswith(kernel) for each in executable.kernels)
    return [np.asarray(x, np.float64) for x in executable(a, device=device_of(target))]


def assert_near(actual, expected, like, scale=None):
    """Within a few roundings of the largest element of `scale`, for each matrix."""
    for ours, theirs, size in zip(actual, expected, np.ones(len(actual)) if scale is None else scale):
        bound = 8 * max(like.shape[1:]) * np.finfo(like.dtype).eps * np.abs(size).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound)


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [
        (12, 6, "f"),
        (37, 5, "d"),
        pytest.param(3, 7, "f", marks=SLOW),
        pytest.param(1, 1, "f", marks=SLOW),
        pytest.param(64, 32, "f", marks=SLOW),
    ],
)
def test_qr_has_the_factors_of_lapack(rows, columns, dtype, target):
    a = awkward_batch(rows, columns, dtype)
    q, r = results(jnp.linalg.qr, a, target, "smallqr")
    assert np.isnan(r[-1]).any()
    q, r, finite = q[:-1], r[:-1], a[:-1].astype("d")
    assert_near(q @ r, finite, a, scale=finite)
    assert_near(q.mT @ q, [np.eye(q.shape[-1])] * len(q), a)
    assert_near(r[:3], [scipy.linalg.qr(x, mode="economic")[1] for x in finite[:3]], a, scale=r)


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(3, 3, "f"), pytest.param(5, 9, "d", marks=SLOW), pytest.param(32, 32, "f", marks=SLOW)],
)
def test_svd(rows, columns, dtype, target):
    a = awkward_batch(rows, columns, dtype)
    found = results(lambda a: jnp.linalg.svd(a, full_matrices=False), a, target, "smalljacobi")
    assert all(np.isnan(x[-1]).all() for x in found)
    (u, s, vt), finite = (x[:-1] for x in found), a[:-1].astype("d")
    assert_near(s, np.linalg.svd(finite, compute_uv=False), a, scale=s)
    assert_near(u * s[:, None] @ vt, finite, a, scale=s)
    assert_near([*(u.mT @ u), *(vt @ vt.mT)], [np.eye(s.shape[-1])] * 2 * len(s), a)


@pytest.mark.parametrize(("n", "dtype"), [(3, "f"), (8, "d"), pytest.param(31, "f", marks=SLOW)])
def test_eigh(n, dtype, target):
    a = awkward_batch(n, n, dtype)
    a = (a + a.mT) / 2
    a[8] = np.diag(np.resize([1, -1], n))  # eigenvalues that an SVD could not tell apart
    found = results(jnp.linalg.eigh, a, target, "smalljacobi")
    assert all(np.isnan(x[-1]).all() for x in found)
    (w, v), finite = (x[:-1] for x in found), a[:-1].astype("d")
    assert_near(w, np.linalg.eigvalsh(finite), a, scale=w)
    assert_near(v * w[:, None] @ v.mT, finite, a, scale=w)
    assert_near(v.mT @ v, [np.eye(n)] * len(w), a)


@SLOW
def test_the_gradient_of_singular_values_inside_a_scan(target):
    def nuclear_norms(a):
        return jax.lax.scan(lambda total, x: (total + jnp.linalg.svdvals(x).sum(), None), 0.0, a)[0]

    a = normal(3, 5, 3, 3, dtype=np.float64)
    u, _, vt = np.linalg.svd(a)
    [gradient] = results(jax.grad(nuclear_norms), a, target, ("smalljacobi", "compositekernel"))
    np.testing.assert_allclose(gradient, u @ vt, atol=1e-12)
