"""QR, eigh and SVD of matrices too large for registers, on hard inputs, against their definitions and LAPACK."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, normal, run

import hlocc
from hlocc.kernels.linalg import householder

slow = pytest.mark.slow
# By target, whether hlocc may call libraries. The emulator has none.
WAYS = [
    pytest.param(target, libraries, marks=[slow] if target.startswith("gfx") else [])
    for target in TARGETS
    for libraries in ([False] if target.startswith("gfx") else [False, True])
]


@pytest.fixture(autouse=True)
def wide_floats():
    with jax.enable_x64():
        yield


def hard_matrices(rows, columns, dtype):
    """Plain, of low rank, graded, with equal singular values, zero, diagonal, huge and tiny."""
    x = normal(rows, columns, dtype=np.float64)
    if np.dtype(dtype).kind == "c":
        x = x + 1j * normal(rows, columns, dtype=np.float64, seed=1)
    u, _, vt = np.linalg.svd(x, full_matrices=False)
    limit = float(np.finfo(dtype).max) ** 0.75
    graded = x * np.logspace(0, -9, columns) * np.logspace(0, -9, rows)[:, None]
    spread = np.eye(rows, columns) * (np.arange(columns) % 3 - 1)
    return np.stack([x, x[:, :2] @ x[:2], graded, u @ vt, 0 * x, spread, x * limit, x / limit]).astype(dtype)


def assert_near(actual, expected, like, roundings=50):
    """Each matrix is within some rounding errors of the largest singular value of its `like`."""
    errors = np.abs(actual - expected).reshape(len(like), -1).max(-1)
    allowed = roundings * np.finfo(like.dtype).eps * np.linalg.norm(like, 2, (-2, -1))
    assert (errors <= allowed).all(), (errors, allowed)


def assert_orthonormal_columns(q):
    ones = np.broadcast_to(np.eye(q.shape[-1], dtype=q.dtype), (len(q), q.shape[-1], q.shape[-1]))
    assert_near(q.conj().mT @ q, ones, ones)


def results(function, a, target, libraries):
    """For each matrix alone, since a GPU's libraries take only small batches."""
    if target.startswith("sm_") and libraries:
        each = [run(jax.jit(function).lower(x), [x], target, libraries=True) for x in a]
        return [np.stack(parts) for parts in zip(*each)]
    return run(jax.jit(function).lower(a), [a], target, libraries=libraries)


@pytest.mark.parametrize(("target", "libraries"), WAYS)
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"),
    [
        (np.float32, 75, 70),
        pytest.param(np.complex128, 40, 90, marks=slow),
        pytest.param(np.float64, 200, 133, marks=slow),
    ],
)
def test_qr(dtype, rows, columns, target, libraries):
    a = hard_matrices(rows, columns, dtype)
    q, r = results(jnp.linalg.qr, a, target, libraries)
    assert_orthonormal_columns(q)
    assert_near(q @ np.triu(r), a, a)
    assert_near(r[:1], np.linalg.qr(a[:1]).R, a[:1])


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "mode"),
    [
        (np.float32, 43, 37, "reduced"),
        pytest.param(np.complex64, 35, 61, "reduced", marks=slow),
        pytest.param(np.complex128, 58, 33, "complete", marks=slow),
    ],
)
def test_qr_in_stages(dtype, rows, columns, mode, monkeypatch):
    monkeypatch.setattr(householder, "_MIN_STAGED_SECONDS", 0)
    monkeypatch.setattr(householder, "_PRODUCT_PANEL", 9)
    a = hard_matrices(rows, columns, dtype)
    q, r = results(lambda a: jnp.linalg.qr(a, mode), a, TARGETS[0], libraries=False)
    assert_orthonormal_columns(q)
    assert_near(q @ np.triu(r), a, a)
    assert_near(r[:1], np.linalg.qr(a[:1], mode).R, a[:1])


@pytest.mark.parametrize(("target", "libraries"), WAYS)
@pytest.mark.parametrize(
    ("dtype", "n", "lower"),
    [
        (np.float32, 35, False),
        pytest.param(np.complex64, 50, False, marks=slow),
        pytest.param(np.float64, 131, True, marks=slow),
    ],
)
def test_eigh_reads_one_triangle(dtype, n, lower, target, libraries):
    a = hard_matrices(n, n, dtype)
    a = a + a.conj().mT
    given = np.where(np.tri(n) if lower else np.tri(n).T, a, np.nan)
    given = np.concatenate([given, np.where(np.eye(n), np.inf, given[:1])])
    vectors, values = results(
        lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False), given, target, libraries
    )
    assert np.isnan(vectors[-1]).all() and np.isnan(values[-1]).all()
    vectors, values = vectors[:-1], values[:-1]
    assert_near(values, np.linalg.eigvalsh(a), a)
    assert_orthonormal_columns(vectors)
    assert_near(vectors * values[:, None] @ vectors.conj().mT, a, a)


@pytest.mark.parametrize(("target", "libraries"), WAYS)
@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "complete"),
    [
        pytest.param(np.float32, 34, 41, True, marks=slow),
        pytest.param(np.complex64, 36, 36, False, marks=slow),
        pytest.param(np.float64, 150, 70, False, marks=slow),
    ],
)
def test_svd(dtype, rows, columns, complete, target, libraries):
    a = hard_matrices(rows, columns, dtype)
    given = np.concatenate([a, np.where(np.eye(rows, columns), np.nan, a[:1])])
    found = results(lambda a: jnp.linalg.svd(a, full_matrices=complete), given, target, libraries)
    assert all(np.isnan(x[-1]).all() for x in found)
    (u, values, vt), count = (x[:-1] for x in found), min(rows, columns)
    assert_near(values, np.linalg.svdvals(a), a)
    assert (np.diff(values) <= 0).all() and (values >= 0).all()
    assert_orthonormal_columns(u)
    assert_orthonormal_columns(vt.mT)
    assert_near(u[..., :count] * values[:, None] @ vt[:, :count], a, a)


def test_lapack_serves_a_scan_under_grad_and_a_saved_program(tmp_path):
    def total(stack):
        def step(total, a):
            return total + jnp.linalg.svdvals(a)[0] + jnp.linalg.eigvalsh(a + a.T)[-1], None

        return lax.scan(step, 0.0, stack)[0]

    a, gradient = normal(2, 40, 40, dtype=np.float64), jax.jit(jax.grad(total))
    hlocc.compile(gradient.lower(a), "cpu").save(tmp_path / "gradient.hlx")
    np.testing.assert_allclose(hlocc.load(tmp_path / "gradient.hlx")(a)[0], gradient(a), atol=1e-12)


@pytest.mark.parametrize("target", TARGETS[:1] + [pytest.param(x, marks=slow) for x in TARGETS[1:]])
@pytest.mark.parametrize(
    ("dtype", "lower"), [(np.float64, False), pytest.param(np.complex128, True, marks=slow)]
)
def test_a_tridiagonal_form_for_a_gpu_equals_lapacks(dtype, lower, target):
    a = hard_matrices(9, 9, dtype)[[0, 4, 5, 6]]
    function = jax.jit(lambda a: lax.linalg.tridiagonal(a, lower=lower))
    found = run(function.trace(a).lower(lowering_platforms=("cuda",)), [a], target)
    for ours, theirs in zip(found, function(jax.device_put(a, jax.devices("cpu")[0])), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)
