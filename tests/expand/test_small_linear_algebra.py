"""Batches of small matrices at extreme values, against NumPy and SciPy in double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from support import TARGETS, device_of, normal

import hlocc

pytestmark = pytest.mark.parametrize("target", TARGETS)
SLOW = pytest.mark.slow


def cases(*quick, slow):
    return pytest.mark.parametrize(
        ("rows", "columns", "dtype"), [*quick, *(pytest.param(*case, marks=SLOW) for case in slow)]
    )


def awkward_batch(rows, columns, dtype):
    """Random matrices; huge, tiny, graded, low-rank, zero and identity ones; and last, one with a NaN."""
    a = normal(11, rows, columns, dtype=np.float64)
    a = a + 1j * normal(11, rows, columns, seed=1) if dtype.isupper() else a
    a[1] *= 1e30
    a[2] *= 1e-30
    a[3] *= np.logspace(0, -12, columns)
    a[4] = np.outer(a[4, :, 0], a[4, 0])
    a[5], a[6], a[7] = 0, np.eye(rows, columns), 1
    a[-1, -1, 0] = np.nan
    return a.astype(dtype)


def wide(x):
    return x.astype(np.promote_types(x.dtype, "d")) if x.dtype.kind in "fc" else x


def adjoint(x):
    return x.conj().mT


def results(function, *args, target):
    with jax.enable_x64():
        executable = hlocc.compile(jax.jit(function).lower(*args), target)
    assert args[0].shape[1:] == (1, 1) or any(x.name.startswith("perexample") for x in executable.kernels)
    return [wide(np.asarray(x)) for x in executable(*args, device=device_of(target))]


def assert_near(actual, expected, like, scale=None):
    """Within a few roundings of the largest element of `scale`, for each matrix."""
    for ours, theirs, size in zip(actual, expected, np.ones(len(actual)) if scale is None else scale):
        bound = 8 * max(like.shape[1:]) * np.finfo(like.dtype).eps * np.abs(size).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, equal_nan=False)


@cases((5, 5, "f"), slow=[(1, 1, "f"), (3, 3, "F"), (13, 13, "D"), (32, 32, "d")])
def test_cholesky(rows, columns, dtype, target):
    a = wide(awkward_batch(rows, columns, dtype))
    a[1:3] /= np.sqrt(abs(a[1:3]).max((1, 2), keepdims=True))
    a = a @ adjoint(a)
    a += abs(a).max((1, 2), keepdims=True) * np.eye(rows) / 100
    a[8, 0, 0] *= -1
    a = a.astype(dtype)
    [factor] = results(jnp.linalg.cholesky, a, target=target)
    indefinite, definite = [5, 8, 10], [0, 1, 2, 3, 4, 6, 7, 9]
    assert np.isnan(factor[indefinite][:, *np.tril_indices(rows)]).all()
    assert_near(factor[definite], np.linalg.cholesky(wide(a[definite])), a, scale=factor[definite])


@cases((7, 7, "f"), slow=[(1, 1, "d"), (3, 3, "f"), (4, 9, "F"), (40, 6, "D"), (32, 32, "f")])
def test_lu_has_the_pivots_of_lapack(rows, columns, dtype, target):
    a, count = awkward_batch(rows, columns, dtype), min(rows, columns)
    factors, pivots, order = results(lax.linalg.lu, a, target=target)
    assert np.isnan(factors[-1]).any()
    assert (np.sort(order) == np.arange(rows)).all()
    lower, upper = np.tril(factors[:-1, :, :count], -1) + np.eye(rows, count), np.triu(factors[:-1, :count])
    assert_near(lower @ upper, np.take_along_axis(a, order[..., None], 1), a, scale=upper)
    np.testing.assert_array_equal(pivots[:3], [scipy.linalg.lu_factor(wide(x))[1] for x in a[:3]])


@cases((6, 2, "F"), slow=[(1, 1, "f"), (17, 1, "d"), (32, 40, "f")])
def test_triangular_solves(rows, columns, dtype, target):
    a, b = awkward_batch(rows, rows, dtype)[:3], awkward_batch(rows, columns, dtype)[:3]
    a += 2 * abs(a).max((1, 2), keepdims=True) * np.eye(rows, dtype=dtype)

    def both(a, b):
        solve = lax.linalg.triangular_solve
        return solve(a, b, left_side=True), solve(a, b.mT, lower=True, transpose_a=True, conjugate_a=True)

    left, right = results(both, a, b, target=target)
    assert_near(np.triu(wide(a)) @ left, b, a, scale=b)
    assert_near(right @ adjoint(np.tril(wide(a))), b.mT, a, scale=b)


@cases((12, 6, "f"), slow=[(37, 5, "D"), (3, 7, "F"), (1, 1, "f"), (1, 1, "F"), (64, 32, "d")])
def test_qr_has_the_factors_of_lapack(rows, columns, dtype, target):
    a = awkward_batch(rows, columns, dtype)
    q, r = results(jnp.linalg.qr, a, target=target)
    assert np.isnan(r[-1]).any()
    q, r, finite = q[:-1], r[:-1], wide(a[:-1])
    assert_near(q @ r, finite, a, scale=finite)
    assert_near(adjoint(q) @ q, [np.eye(q.shape[-1])] * len(q), a)
    assert_near(r[:3], [scipy.linalg.qr(x, mode="economic")[1] for x in finite[:3]], a, scale=r)


@cases((3, 3, "f"), slow=[(1, 1, "f"), (4, 1, "d"), (5, 9, "d"), (13, 10, "F"), (2, 2, "D"), (32, 32, "f")])
def test_svd(rows, columns, dtype, target):
    a = awkward_batch(rows, columns, dtype)
    found = results(lambda a: jnp.linalg.svd(a, full_matrices=False), a, target=target)
    assert all(np.isnan(x[-1]).all() for x in found)
    (u, s, vt), finite = (x[:-1] for x in found), wide(a[:-1])
    assert_near(s, np.linalg.svd(finite, compute_uv=False), a, scale=s)
    assert_near(u * s[:, None] @ vt, finite, a, scale=s)
    assert_near([*(adjoint(u) @ u), *(vt @ adjoint(vt))], [np.eye(s.shape[-1])] * 2 * len(s), a)


@cases((3, 3, "F"), slow=[(1, 1, "f"), (2, 2, "f"), (8, 8, "d"), (12, 12, "D"), (31, 31, "f")])
def test_eigh(rows, columns, dtype, target):
    a = awkward_batch(rows, columns, dtype)
    a = (a + adjoint(a)) / 2
    a[8] = np.diag(np.resize([1, -1], rows))  # eigenvalues that an SVD could not tell apart
    found = results(jnp.linalg.eigh, a, target=target)
    assert all(np.isnan(x[-1]).all() for x in found)
    (w, v), finite = (x[:-1] for x in found), wide(a[:-1])
    assert_near(w, np.linalg.eigvalsh(finite), a, scale=w)
    assert_near(v * w[:, None] @ adjoint(v), finite, a, scale=w)
    assert_near(adjoint(v) @ v, [np.eye(rows)] * len(w), a)


@SLOW
def test_the_gradient_of_singular_values_inside_a_scan(target):
    def nuclear_norms(a):
        return lax.scan(lambda total, x: (total + jnp.linalg.svdvals(x).sum(), None), 0.0, a)[0]

    a = normal(3, 5, 3, 3, dtype=np.float64)
    u, _, vt = np.linalg.svd(a)
    [gradient] = results(jax.grad(nuclear_norms), a, target=target)
    np.testing.assert_allclose(gradient, u @ vt, atol=1e-12)
