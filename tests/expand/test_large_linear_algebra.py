"""The kernels that only large factorizations, solves and transforms reach, against LAPACK and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from support import TARGETS, normal, run, run_as_on_tpu

FLOATS = [np.float32, np.float64]


@pytest.fixture(autouse=True)
def wide_floats():
    with jax.enable_x64():
        yield


def assert_close(actual, expected, roundings):
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error <= roundings * np.finfo(actual.dtype).eps


def lu(a, target):
    *batch, rows, columns = a.shape
    kind = {4: "f32", 8: "f64"}[a.itemsize]
    matrices, pivots, order = (
        ",".join(map(str, [*batch, *dims])) for dims in ([rows, columns], [min(rows, columns)], [rows])
    )
    text = f"""ENTRY main {{
        a = {kind}[{matrices}] parameter(0)
        ROOT lu = ({kind}[{matrices}], s32[{pivots}], s32[{order}]) custom-call(a), custom_call_target="LuDecomposition"
    }}"""
    return run(text, [a], target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"),
    [
        (np.float32, 70, 70),
        (np.float64, 131, 35),
        (np.float32, 9, 67),
        *(
            pytest.param(dtype, *dims, marks=pytest.mark.slow)
            for dtype in FLOATS
            for dims in [(1, 1), (5, 3), (32, 32), (33, 33), (128, 128), (300, 40), (40, 100), (100, 17)]
        ),
    ],
)
def test_lu_takes_the_pivots_of_lapack(dtype, rows, columns, target):
    a = normal(2, rows, columns, dtype=dtype)
    for matrix, factors, pivots, order in zip(a, *lu(a, target)):
        expected, expected_pivots = scipy.linalg.lu_factor(matrix.astype(np.float64))
        np.testing.assert_array_equal(pivots, expected_pivots)
        assert_close(factors, expected, 200)
        count = len(pivots)
        lower = np.tril(factors, -1)[:, :count] + np.eye(rows, count, dtype=dtype)
        assert_close(lower @ np.triu(factors)[:count], matrix[order], 50)


@pytest.mark.parametrize("target", TARGETS)
def test_lu_keeps_a_singular_matrix_singular_and_a_nan_in_its_own_matrix(target):
    a = np.stack([normal(40, 40)] * 4)
    a[0, :, 35], a[1], a[2, 37, 3] = 0, 0, np.nan
    factors, _, order = lu(a, target)
    assert np.isfinite(factors[0]).all()
    assert factors[0, 35, 35] == 0
    np.testing.assert_array_equal(factors[1], 0)
    np.testing.assert_array_equal(order[1], np.arange(40))
    assert np.isnan(factors[2].diagonal()).any()
    np.testing.assert_array_equal(np.sort(order[2]), np.arange(40))
    assert_close(factors[3], scipy.linalg.lu_factor(a[3])[0], 200)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "n"),
    [
        (np.float32, 70),
        pytest.param(np.float32, 250, marks=pytest.mark.slow),
        pytest.param(np.float64, 128, marks=pytest.mark.slow),
    ],
)
def test_cholesky_by_panels_reads_one_triangle(dtype, n, target):
    x = normal(2, n, n, dtype=np.float64)
    whole = x @ x.mT + n * np.eye(n)
    a = np.where(np.tri(n), whole, np.nan).astype(dtype)
    a[1, -1, -1] = -1
    (factor,) = run_as_on_tpu(lambda a: lax.linalg.cholesky(a, symmetrize_input=False), a, target=target)
    assert_close(factor[0], np.linalg.cholesky(whole[0]), 10)
    assert np.isnan(factor[1][np.tril_indices(n)]).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "n", "columns", "unit_diagonal"),
    [
        (np.float32, 70, 3, False),
        (np.float64, 97, 1, True),
        pytest.param(np.float32, 300, 131, False, marks=pytest.mark.slow),
        pytest.param(np.float64, 200, 128, True, marks=pytest.mark.slow),
        pytest.param(np.float32, 65, 701, True, marks=pytest.mark.slow),
        pytest.param(np.float64, 300, 19, False, marks=pytest.mark.slow),
    ],
)
def test_a_large_solve_reads_one_triangle(dtype, n, columns, unit_diagonal, target):
    def function(a, b):
        return lax.linalg.triangular_solve(a, b, left_side=True, lower=True, unit_diagonal=unit_diagonal)

    whole, b = (
        normal(2, n, n, dtype=dtype) / n + 2 * np.eye(n, dtype=dtype),
        normal(2, n, columns, dtype=dtype),
    )
    (x,) = run_as_on_tpu(function, np.where(np.tri(n, k=-unit_diagonal), whole, np.nan), b, target=target)
    for solution, matrix, sides in zip(x, whole.astype(np.float64), b):
        expected = scipy.linalg.solve_triangular(matrix, sides, lower=True, unit_diagonal=unit_diagonal)
        assert_close(solution, expected, 10)


@pytest.mark.parametrize("target", TARGETS)
def test_a_solve_with_many_columns_spoils_only_what_follows_a_fault(target):
    a, b = np.stack([normal(70, 70) / 70 + 2 * np.eye(70, dtype=np.float32)] * 2), normal(2, 70, 131)
    a[1] *= 1e30
    expected = np.linalg.solve(np.tril(a).astype(np.float64), b)
    a[0, 40, 40], b[1, 35, 7] = 0, np.inf
    (x,) = run_as_on_tpu(
        lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True), a, b, target=target
    )
    is_spoiled = np.zeros(b.shape, bool)
    is_spoiled[0, 40:] = is_spoiled[1, 35:, 7] = True
    np.testing.assert_array_equal(~np.isfinite(x), is_spoiled)
    assert np.isinf(x[0, 40]).all()
    for ours, theirs, spoiled in zip(x, expected, is_spoiled):
        assert_close(ours[~spoiled], theirs[~spoiled], 10)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_factors_under_grad_in_a_scan_at_extreme_scales(target):
    def total(stack):
        def step(total, a):
            r = jnp.linalg.qr(a).R
            logs = jnp.log(jnp.linalg.cholesky(a).diagonal()).sum() + jnp.log(abs(r.diagonal())).sum()
            return total + logs + jnp.linalg.slogdet(a).logabsdet, None

        return lax.scan(step, 0.0, stack)[0]

    x = normal(70, 70, dtype=np.float64)
    a = (x @ x.T + 70 * np.eye(70)) * np.array([1e-140, 1e140])[:, None, None]
    (gradient,) = run(jax.jit(jax.grad(total)).lower(a), [a], target)
    for ours, matrix in zip(gradient, a):
        assert_close(ours, 2.5 * np.linalg.inv(matrix), 100)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("dims", [(9, 32), (2, 35, 90), (2048, 11), (8, 2 * 3 * 5 * 7 * 4)])
def test_whole_transforms_on_the_cpu(dims, dtype):
    z = (normal(*dims) + 1j * normal(*dims, seed=1)).astype(dtype)
    lowered = jax.jit(lambda z: (jnp.fft.fft2(z), jnp.fft.ifft2(z))).lower(z)
    forward, backward = run(lowered, [z])
    assert_close(forward, np.fft.fft2(z.astype(np.complex128)), 10)
    assert_close(backward, np.fft.ifft2(z.astype(np.complex128)), 10)
