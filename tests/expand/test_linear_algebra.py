"""FFT, factorizations and ragged products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TARGETS, assert_matches_xla, run, run_as_on_tpu

import hlocc

_RNG = np.random.default_rng(0)
CHIPS = [TARGETS[0], *(pytest.param(target, marks=pytest.mark.slow) for target in TARGETS[1:])]


def normal(dtype, *dims):
    x = _RNG.normal(size=dims)
    return (x + 1j * _RNG.normal(size=dims) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


@pytest.mark.parametrize("length", [1, 2, 30, 37, 2 * 131, 1 << 15])
def test_fft_of_any_length(length):
    def function(z):
        return jnp.fft.fft(z), jnp.fft.irfft(jnp.fft.rfft(z.real) * 1j, length)

    assert_matches_xla(function, normal(np.complex64, 2, length))


@pytest.mark.parametrize("target", CHIPS)
def test_fft_of_several_axes(target):
    def function(z):
        return jnp.fft.ifftn(z), jnp.fft.rfft2(z.real), jnp.fft.irfft2(z, (6, 9))

    assert_matches_xla(function, normal(np.complex64, 3, 6, 5), target=target)


@pytest.mark.parametrize(
    ("dtype", "n"),
    [(np.float32, 150), pytest.param(np.complex64, 70, marks=pytest.mark.slow), (np.float32, 1)],
)
def test_cholesky(dtype, n):
    x = normal(dtype, 2, n, n)
    a = x @ adjoint(x) + n * np.eye(n, dtype=dtype)
    a[1, 0, 0] = -1
    (factor,) = run_as_on_tpu(jnp.linalg.cholesky, a)
    np.testing.assert_allclose(factor[0], np.linalg.cholesky(a[0]), atol=1e-4)
    assert np.isnan(factor[1][np.tril_indices(n)]).all()


@pytest.mark.parametrize(
    ("dtype", "n"), [(np.complex64, 5), pytest.param(np.float32, 70, marks=pytest.mark.slow)]
)
def test_triangular_solve(dtype, n):
    flags = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
    modes = [
        dict(zip(flags, (bool(code >> bit & 1) for bit in range(5)))) for code in (0, 3, 6, 13, 15, 17, 30)
    ]

    def function(a, b):
        return [lax.linalg.triangular_solve(a, b if m["left_side"] else b.mT, **m) for m in modes]

    a, b = normal(dtype, 2, n, n) / n + 2 * np.eye(n, dtype=dtype), normal(dtype, 2, n, 3)
    for actual, expected in zip(run_as_on_tpu(function, a, b), function(a, b)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("dtype", "n", "columns"), [(np.float32, 37, 11), (np.float64, 3, 1)])
def test_the_kernels_for_blocks_read_only_what_they_should(dtype, n, columns, target):
    def function(a, b):
        factor = lax.linalg.cholesky(a, symmetrize_input=False)
        return factor, lax.linalg.triangular_solve(a, b, left_side=True, lower=True)

    x, b = normal(dtype, 2, n, n), normal(dtype, 2, n, columns)
    a = np.where(np.tri(n), x @ adjoint(x) + n * np.eye(n), np.nan).astype(dtype)
    a[1, -1, -1], b[0, -1, 0] = -1, np.inf
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        for actual, expected in zip(run_as_on_tpu(function, a, b, target=target), function(a, b)):
            np.testing.assert_allclose(actual, expected, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "dims"), [(np.float32, (2, 7, 4)), (np.complex64, (3, 5))])
def test_qr_and_lu_equal_lapack(dtype, dims):
    def function(a):
        return *jnp.linalg.qr(a, "complete"), *lax.linalg.lu(a)

    a = normal(dtype, *dims)
    for actual, expected in zip(run_as_on_tpu(function, a), function(a)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize(("dtype", "n"), [(np.float32, 12), (np.complex64, 5), (np.float32, 1)])
def test_eigh(dtype, n, target):
    x = normal(dtype, 3, n, n)
    a = x + adjoint(x)
    a[2] = 0
    jacobi = lax.linalg.EighImplementation.JACOBI
    v, w = run_as_on_tpu(
        lambda a: lax.linalg.eigh(a, symmetrize_input=False, implementation=jacobi), np.tril(a), target=target
    )
    np.testing.assert_allclose(w, np.linalg.eigvalsh(a), atol=5e-5)
    np.testing.assert_allclose(a @ v, v * w[:, None], atol=5e-5)
    np.testing.assert_allclose(adjoint(v) @ v, np.broadcast_to(np.eye(n), a.shape), atol=1e-5)


def test_calls_into_lapack():
    def function(a, b):
        positive = a @ a.T + jnp.eye(6)
        factors = jnp.linalg.cholesky(positive), jnp.linalg.qr(b), jnp.linalg.eigvalsh(positive)
        return factors, jnp.linalg.solve(a, b), jnp.linalg.slogdet(a)

    assert_matches_xla(function, normal(np.float32, 6, 6), normal(np.float32, 6, 2), tolerance=1e-4)


@pytest.mark.parametrize(("dtype", "dims"), [(np.float32, (2, 9, 5)), (np.complex64, (2, 3, 4))])
def test_svd(dtype, dims):
    a, rank = normal(dtype, *dims), min(dims[1:])
    a[1, :, 1:] = a[1, :, :1]
    u, values, vt = run(jax.jit(jnp.linalg.svd).lower(a), [a])
    np.testing.assert_allclose(values, np.linalg.svd(a)[1], atol=1e-5)
    np.testing.assert_allclose(u[..., :rank] * values[:, None] @ vt[:, :rank], a, atol=1e-5)
    for factor in (u, vt):
        np.testing.assert_allclose(factor @ adjoint(factor) - np.eye(factor.shape[-1]), 0, atol=1e-5)


def reaching_denormals(dtype, n):
    """Of rank one, whose remainder shrinks with each step; with ever smaller columns; and tiny throughout."""
    tiny = np.finfo(dtype).tiny
    a = normal(dtype, 4, 16, n, n)
    a[0], a[1] = a[0, :, :1], a[1, :, :, :1]
    a[2] *= tiny ** _RNG.uniform(0, 1.1, (16, 1, n))
    a[3] *= tiny * 2.0 ** _RNG.integers(-20, 0, (16, 1, 1))
    return a


def assert_factors(a, product, *unitary):
    limits, n = np.finfo(a.dtype), a.shape[-1]
    scale = np.maximum(np.abs(a).max((-2, -1), keepdims=True), limits.tiny)
    assert (np.abs(product - a) / scale).max() < 8 * n * limits.eps
    for factor in unitary:
        assert np.abs(adjoint(factor) @ factor - np.eye(n)).max() < 8 * n * limits.eps


@pytest.mark.parametrize("target", CHIPS)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.float64])
def test_qr_and_svd_stay_unitary_among_denormals(dtype, target):
    a = reaching_denormals(dtype, 12)
    with jax.enable_x64():
        q, r = run_as_on_tpu(jnp.linalg.qr, a, target=target)
        u, values, vt = run(jax.jit(jnp.linalg.svd).lower(a), [a], target)
    assert_factors(a, q @ r, q)
    assert_factors(a, u * values[..., None, :] @ vt, u, vt)


@pytest.mark.parametrize("target", CHIPS)
def test_eigenvectors_stay_unitary_among_denormals(target):
    x = reaching_denormals(np.complex64, 12)
    x[2] *= np.abs(adjoint(x[2]))
    a, jacobi = x + adjoint(x), lax.linalg.EighImplementation.JACOBI
    v, w = run_as_on_tpu(
        lambda a: lax.linalg.eigh(a, symmetrize_input=False, implementation=jacobi), a, target=target
    )
    assert_factors(a, v * w[..., None, :] @ adjoint(v), v)


@pytest.mark.parametrize("algorithm", [lax.linalg.SvdAlgorithm.JACOBI, lax.linalg.SvdAlgorithm.QR])
@pytest.mark.parametrize(("dims", "full"), [((3, 5), True), ((3, 5), False), ((4, 2), False)])
def test_svd_as_lowered_for_a_gpu(dims, full, algorithm):
    def function(a):
        u, values, vt = lax.linalg.svd(a, full_matrices=full, algorithm=algorithm)
        alone = lax.linalg.svd(a, compute_uv=False, algorithm=algorithm)
        return u[:, : len(values)] * values @ vt[: len(values)], alone

    a = normal(np.complex64, *dims)
    product, values = run(jax.jit(function).trace(a).lower(lowering_platforms=("rocm",)), [a])
    np.testing.assert_allclose(product, a, atol=1e-5)
    np.testing.assert_allclose(values, np.linalg.svd(a)[1], atol=1e-5)


def test_an_optimized_dump_with_calls_into_lapack_and_a_long_constant():
    weights = normal(np.float32, 6, 6)
    a = weights @ weights.T + np.eye(6, dtype=np.float32)
    compiled = (
        jax.jit(lambda a: jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(a), True), weights))
        .lower(a)
        .compile()
    )
    np.testing.assert_allclose(run(compiled, [a])[0], np.linalg.solve(a, weights), atol=1e-4)


def test_tridiagonal_solve_pivots():
    below, middle, above = normal(np.float32, 3, 2, 8)
    below[:, 0] = above[:, -1] = middle[:, 0] = 0
    assert_matches_xla(lax.linalg.tridiagonal_solve, below, middle, above, normal(np.float32, 2, 8, 3))


def test_approx_top_k_is_exact():
    x = normal(np.float32, 40, 3)
    values, indices = run_as_on_tpu(lambda x: lax.approx_min_k(x, 4, reduction_dimension=0), x)
    np.testing.assert_array_equal(values, np.sort(x, 0)[:4])
    np.testing.assert_array_equal(indices, np.argsort(x, 0)[:4])


def test_a_malformed_custom_call_is_named():
    text = 'ENTRY main { a = f32[3] parameter(0) ROOT b = f32[3] custom-call(a), custom_call_target="Eigh" }'
    with pytest.raises(hlocc.Error, match="Eigh"):
        hlocc.compile(text, target="cpu")


@pytest.mark.parametrize("sizes", [[3, 0, 9, 1], [0, 0, 0, 13], [2, 2, 2, 2]])
def test_ragged_dot_and_its_gradients(sizes):
    def function(x, weights, sizes):
        y, pullback = jax.vjp(lambda x, weights: lax.ragged_dot(x, weights, sizes), x, weights)
        batched = jax.vmap(lax.ragged_dot)(
            jnp.stack([x, -x]), jnp.stack([weights] * 2), jnp.stack([sizes, sizes[::-1]])
        )
        return y, *pullback(y), batched

    args = normal(np.float32, 13, 5), normal(np.float32, 4, 5, 6), np.array(sizes, np.int32)
    for actual, expected in zip(run_as_on_tpu(function, *args), function(*args)):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
