"""Special and complex functions, against SciPy and NumPy in double precision."""

import jax
import numpy as np
import pytest
from jax import lax
from scipy import special
from support import TARGETS, run

_RNG = np.random.default_rng(0)
_EDGES = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-20, -1e-20, 1e30, 88.9, -89.1]
_WIDE = np.concatenate(
    [_EDGES, _RNG.uniform(-9, 9, 200), _RNG.uniform(-1, 1, 200), 1 - 0.5 ** np.arange(1, 53)]
)

# With the error allowed, in machine epsilons. erfc carries the rounding of x^2, as in XLA.
REAL = [
    ("chlo.asin", np.arcsin, 4),
    ("chlo.acos", np.arccos, 4),
    ("chlo.atan", np.arctan, 4),
    ("stablehlo.exp2", np.exp2, 4),
    ("stablehlo.log2", np.log2, 4),
    ("chlo.sinh", np.sinh, 4),
    ("chlo.cosh", np.cosh, 4),
    ("chlo.asinh", np.arcsinh, 4),
    ("chlo.acosh", np.arccosh, 4),
    ("chlo.atanh", np.arctanh, 4),
    ("chlo.erfc", special.erfc, 50),
    ("chlo.bessel_i1e", special.i1e, 8),
]
COMPLEX = [
    *(
        (getattr(lax, name), getattr(np, name))
        for name in ["abs", "exp", "expm1", "log", "log1p", "sqrt", "sign"]
    ),
    *((getattr(lax, name), getattr(np, name)) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]),
    *(
        (getattr(lax, name), getattr(np, name))
        for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]
    ),
    (lax.rsqrt, lambda z: 1 / np.sqrt(z)),
    (lambda z: z / z[::-1],) * 2,
    (lambda z: z ** z[::-1],) * 2,
]


def compute(function, *args, target="cpu"):
    with jax.enable_x64():
        return run(jax.jit(function).lower(*args), args, target)


def chlo(calls, arrays, target="cpu"):
    """Applies each op, named beside its operands' numbers. JAX would expand many of these itself."""
    types = [f"tensor<{x.size}xf{8 * x.itemsize}>" for x in arrays]
    lines = []
    for n, (op, *args) in enumerate(calls):
        values, signature = ", ".join(f"%a{k}" for k in args), ", ".join(types[k] for k in args)
        lines.append(f'%r{n} = "{op}"({values}) : ({signature}) -> {types[args[0]]}')
    results = ", ".join(types[call[1]] for call in calls)
    lines.append(f"return {', '.join(f'%r{n}' for n in range(len(calls)))} : {results}")
    parameters = ", ".join(f"%a{k}: {each}" for k, each in enumerate(types))
    return run(
        f"func.func @main({parameters}) -> ({results}) {{\n" + "\n".join(lines) + "\n}", arrays, target
    )


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@np.errstate(all="ignore")
def test_real_functions(dtype, target):
    x, info = _WIDE.astype(dtype), np.finfo(dtype)
    results = chlo([(op, 0) for op, _, _ in REAL], [x], target)
    for actual, (op, reference, error) in zip(results, REAL):
        expected = reference(x.astype(float)).astype(dtype)
        expected = np.where(np.isinf(x), 0, expected) if reference is special.i1e else expected
        np.testing.assert_allclose(actual, expected, error * info.eps, info.tiny, err_msg=op)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-13)])
def test_gamma_family_and_erf_inv(dtype, tolerance):
    x = _RNG.uniform(-6, 30, 300).astype(dtype)
    s, n = _RNG.uniform(1.1, 12, 300).astype(dtype), _RNG.integers(0, 5, 300).astype(dtype)
    unit = np.concatenate([[1, -1, 0], _RNG.uniform(-0.99, 0.99, 99)]).astype(dtype)
    unit = np.concatenate([unit, 1 - 0.5 ** np.arange(1, 53)]) if dtype is np.float64 else unit

    calls = [("lgamma", 0), ("digamma", 0), ("zeta", 1, 4), ("polygamma", 2, 4), ("erf_inv", 3)]
    results = chlo([(f"chlo.{op}", *args) for op, *args in calls], [x, s, n, unit, abs(x)])
    x, s, unit = x.astype(float), s.astype(float), unit.astype(float)
    expected = [special.gammaln(x), special.digamma(x), special.zeta(s, abs(x))]
    expected += [special.polygamma(n.astype(int), abs(x)), special.erfinv(unit)]
    for actual, wanted, floor in zip(results, expected, [tolerance, tolerance, 0, tolerance / 100, 0]):
        np.testing.assert_allclose(actual, wanted, tolerance, floor)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@np.errstate(all="ignore")
def test_next_after(dtype):
    x, y = (grid.astype(dtype) for grid in np.meshgrid(_EDGES, _EDGES))
    np.testing.assert_array_equal(compute(lax.nextafter, x, y)[0], np.nextafter(x, y))


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions(dtype):
    cuts = [complex(x, y) for a in (2.5, -2.5) for zero in (0.0, -0.0) for x, y in ((a, zero), (zero, a))]
    z = np.concatenate([cuts, _RNG.normal(size=200) + 1j * _RNG.normal(size=200)]).astype(dtype)
    results = compute(lambda z: [function(z) for function, _ in COMPLEX], z)
    for actual, (function, reference) in zip(results, COMPLEX):
        expected = reference(z.astype(np.clongdouble))
        np.testing.assert_allclose(actual, expected, 24 * np.finfo(dtype).eps, err_msg=function.__name__)


@np.errstate(all="ignore")
def test_complex_extremes_do_not_overflow():
    z = np.array([2e38 + 2e38j, 1e-30 - 1e-30j, -2e38 + 1j, 0, np.inf], np.complex64)
    size, root, logarithm = compute(lambda z: (abs(z), lax.sqrt(z), lax.log(z)), z)
    for actual, function in ((size, np.abs), (root, np.sqrt), (logarithm, np.log)):
        np.testing.assert_allclose(actual, function(z.astype(complex)), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lgamma_around_its_zeros_and_digamma_at_zero(dtype):
    steps = np.geomspace(1e-7, 0.3, 40)
    x = np.concatenate([[1, 2], 1 + steps, 1 - steps, 2 + steps, 2 - steps]).astype(dtype)
    zeros = np.array([0.0, -0.0], dtype)
    with jax.enable_x64():
        lowered = jax.jit(lambda x, zeros: (lax.lgamma(x), lax.digamma(zeros))).lower(x, zeros)
        logarithms, poles = run(lowered, [x, zeros])
        np.testing.assert_array_equal(poles, lax.digamma(zeros))
    np.testing.assert_allclose(
        logarithms, special.gammaln(x.astype(np.float64)), rtol=5e-5 if dtype is np.float32 else 1e-8
    )


def test_inverse_complex_functions_far_from_the_origin():
    sizes = np.float32([0, 1.5, 1e8, 2e9, 1e30, 3e38, np.inf])
    z = np.zeros((14, 14), np.complex64)
    z.real, z.imag = np.meshgrid(*[np.append(sizes, -sizes)] * 2)
    names = ("asin", "acos", "atan", "asinh", "acosh", "atanh")
    for actual, name in zip(compute(lambda z: [getattr(lax, n)(z) for n in names], z), names):
        expected = getattr(np, name)(z.astype(complex))
        for part in (np.real, np.imag):
            np.testing.assert_allclose(part(actual), part(expected), 2e-6, 1e-37, err_msg=name)
