"""Everyday JAX, with gradients and vmap, against JAX's CPU back end."""

import jax
import numpy as np
import pytest
from jax.experimental.sparse.linalg import spsolve
from support import normal

jnp, lax, nn, scipy, random = jax.numpy, jax.lax, jax.nn, jax.scipy, jax.random


def named(module, names):
    return {f"{module.__name__}.{name}": getattr(module, name) for name in names.split()}


def with_two(module, names):
    return {name: lambda x, f=f: f(x, x.T + 0.5) for name, f in named(module, names).items()}


def definite(x):
    return x @ x.T + jnp.eye(len(x))


def key_of(x):
    return random.key((1000 * x[0, 0]).astype(int))


# Each takes a 6 by 6 matrix of values between 0 and 1.
DIFFERENTIABLE = {
    **named(
        jnp,
        "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp exp2 expm1 log log2 log10 log1p sqrt "
        "cbrt reciprocal sinc i0 abs round sum prod mean std var max min ptp median cumsum cumprod sort diff "
        "trace tril flip rot90 diag gradient corrcoef cov nanmean nan_to_num unwrap",
    ),
    **with_two(jnp, "power arctan2 hypot logaddexp maximum fmod remainder copysign matmul kron outer vdot"),
    **named(
        nn, "relu gelu silu elu selu softplus mish sigmoid log_sigmoid softmax log_softmax glu standardize"
    ),
    **named(
        scipy.special, "erf erfc erfinv gammaln digamma ndtr ndtri log_ndtr logit entr i0e i1e logsumexp"
    ),
    **with_two(scipy.special, "gammainc gammaincc betaln xlogy"),
    **named(jnp.fft, "fft ifft rfft irfft fft2 rfft2"),
    **named(jnp.linalg, "det inv pinv norm svdvals"),
    **named(lax, "cumlogsumexp cummax"),
    "cholesky": lambda x: jnp.linalg.cholesky(definite(x)),
    "lu": scipy.linalg.lu,
    "solve": lambda x: jnp.linalg.solve(definite(x), x),
    "qr": lambda x: jnp.linalg.qr(x[:, :4]),
    "eigh": lambda x: jax.tree.map(jnp.abs, jnp.linalg.eigh(definite(x))),
    "svd": lambda x: jax.tree.map(jnp.abs, jnp.linalg.svd(x[:4], full_matrices=False)),
    "eigvals": lambda x: jnp.abs(jnp.linalg.eigvals(x)).sum(),
    "expm": scipy.linalg.expm,
    "dct": scipy.fft.dct,
    "convolve2d": lambda x: scipy.signal.convolve2d(x, x[:3, :2]),
    "map_coordinates": lambda x: scipy.ndimage.map_coordinates(x, [5 * x[0], 5 * x[1]], 1),
    "resize": lambda x: jax.image.resize(x, (9, 4), "cubic"),
    "interp": lambda x: jnp.interp(x, jnp.arange(6) / 5, x[0]),
    "indexing": lambda x: x.at[jnp.array([1, 4, 1]), ::2].add(x[:3, 1::2])[x[0].argsort(), None, ::-1],
    "pad": lambda x: jnp.pad(x, 2, "reflect"),
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (3, 2), (2, 1), "SAME"),
    "attention": lambda x: nn.dot_product_attention(*[x.reshape(6, 2, 3)] * 3, is_causal=True),
    "scan": lambda x: lax.scan(jax.checkpoint(lambda h, row: (jnp.tanh(x @ h + row), h.sum())), x[0], x),
    "cond": lambda x: lax.cond(x[0, 0] > 0.5, jnp.sin, jnp.square, x),
    "associative_scan": lambda x: lax.associative_scan(jnp.multiply, x),
    "tridiagonal_solve with a zero on the diagonal": lambda x: lax.linalg.tridiagonal_solve(
        (x[0] + 1).at[0].set(0), (x[1] + 4).at[0].set(0), (x[2] + 1).at[-1].set(0), x
    ),
}
OTHERS = {
    **named(jnp, "argmax argsort histogram signbit frexp"),
    "unique": lambda x: jnp.unique((x * 9).astype(int), size=9),
    "searchsorted": lambda x: jnp.searchsorted(jnp.sort(x[0]), x),
    "bincount": lambda x: jnp.bincount((x * 9).astype(int).ravel(), length=9),
    "while": lambda x: lax.while_loop(lambda x: x.sum() < 999, lambda x: 1.5 * x, x),
    "approx_max_k": lambda x: lax.approx_max_k(x, 2),
    "schur": lambda x: scipy.linalg.schur(x)[0].trace(),
    "hessenberg": scipy.linalg.hessenberg,
    "tridiagonal": lambda x: lax.linalg.tridiagonal(definite(x)),
    "pivoted qr": lambda x: scipy.linalg.qr(x, pivoting=True),
    "eigh_tridiagonal": lambda x: jax.tree.map(
        jnp.abs, scipy.linalg.eigh_tridiagonal(x[0], x[1, 1:], eigvals_only=False)
    ),
    "tridiagonal_solve": lambda x: lax.linalg.tridiagonal_solve(
        x[0].at[0].set(0), x[1] + 2, x[2].at[-1].set(0), x
    ),
    "spsolve": jax.custom_batching.sequential_vmap(
        lambda x: spsolve(definite(x).ravel(), jnp.tile(jnp.arange(6), 6), 6 * jnp.arange(7), x[0])
    ),
    "irfft of one point": lambda x: jnp.fft.irfft(x[:, :1]),
    "short complex cumlogsumexp": lambda x: lax.cumlogsumexp(lax.complex(x, x.T)[:3]),
    "angle of a real ifft": lambda x: jnp.angle(jnp.fft.ifft(-x)[:, 0]),
    "slices of a scalar": lambda x: lax.dynamic_update_slice(x[0, 0], lax.dynamic_slice(x[0, 1], (), ()), ()),
    "real result of a complex dot": lambda x: lax.dot(
        lax.complex(x, x.T), x + 1j, preferred_element_type=x.dtype
    ),
    "cg": lambda x: scipy.sparse.linalg.cg(definite(x), x[0])[0],
    **{
        name: lambda x, f=f: f(key_of(x), (9,))
        for name, f in named(random, "bits uniform normal exponential gumbel cauchy rademacher").items()
    },
    "gamma": lambda x: random.gamma(key_of(x), x[0] + 1),
    "poisson": lambda x: random.poisson(key_of(x), 20 * x[0]),
    "permutation": lambda x: random.permutation(key_of(x), x),
    "categorical": lambda x: random.categorical(key_of(x), x),
    "randint": lambda x: random.randint(key_of(x), (9,), 3, 1000),
}
QUICK = (
    "jax.numpy.tanh",
    "jax.numpy.fft.rfft",
    "solve",
    "eigh",
    "svd",
    "scan",
    "approx_max_k",
    "spsolve",
    "tridiagonal_solve with a zero on the diagonal",
    "slices of a scalar",
    "real result of a complex dot",
    "angle of a real ifft",
    "short complex cumlogsumexp",
    "irfft of one point",
    "jax.random.normal",
)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in DIFFERENTIABLE | OTHERS]
)
def test_agrees_with_xla(name, plugin):
    function = (DIFFERENTIABLE | OTHERS)[name]

    def total(x):
        return sum(jnp.sin(part.real + part.imag).sum() for part in jax.tree.leaves(function(x)))

    @jax.jit
    def everything(xs):
        gradient = jax.grad(total)(xs[0]) if name in DIFFERENTIABLE else None
        return function(xs[0]), jax.vmap(function)(xs), gradient

    xs = np.random.default_rng(1).uniform(0.05, 0.95, (3, 6, 6)).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            jax.tree.leaves(everything(jax.device_put(xs, d))) for d in (plugin, jax.devices("cpu")[0])
        )
    for got, wanted in zip(ours, theirs, strict=True):
        assert got.devices() == {plugin}
        if jnp.issubdtype(wanted.dtype, jnp.inexact):
            np.testing.assert_allclose(
                got, wanted, rtol=1e-4, atol=1e-4 * np.abs(np.asarray(wanted)).max(initial=0)
            )
        else:
            np.testing.assert_array_equal(got, wanted)


def ragged_dot_and_its_gradients(x, weights, sizes):
    y, pullback = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes, precision="highest"), x, weights)
    return y, *pullback(y)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize("sizes", [[3, 0, 9, 1], [2, 2, 2, 2]])
def test_ragged_dots_agree_with_xla(sizes, dtype, plugin):
    function = jax.jit(ragged_dot_and_its_gradients)
    args = normal(13, 5).astype(dtype), normal(4, 5, 6).astype(dtype), np.array(sizes, np.int32)
    for got, wanted in zip(function(*args), function(*jax.device_put(args, jax.devices("cpu")[0]))):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_ragged_dot_does_not_copy_its_rows_for_each_group(plugin):
    x, weights = normal(1024, 8), normal(64, 8, 8)
    compiled = jax.jit(ragged_dot_and_its_gradients).lower(x, weights, np.full(64, 16, np.int32)).compile()
    assert 0 < compiled.memory_analysis().temp_size_in_bytes < 16 * x.nbytes
