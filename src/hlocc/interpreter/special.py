"""Special functions of f64 arrays, which NumPy lacks."""

import math
from collections.abc import Callable

import numpy as np

from hlocc.interpreter.values import NDArray

# B2, B4, ... B16, for the Euler-Maclaurin tails of digamma and zeta.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_DIRECT_TERMS = 16


def _each(function: Callable[[float], float]) -> Callable[[NDArray], NDArray]:
    return np.vectorize(function, otypes=[np.float64])


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


erf, erfc, lgamma = _each(math.erf), _each(math.erfc), _each(_lgamma)


def erf_inv(x: NDArray) -> NDArray:
    """Newton's method from Winitzki's estimate, on erfc where erf has no digits left."""
    size = np.abs(x)
    log = np.log1p(-size * size)
    middle = 2 / (np.pi * 0.147) + log / 2
    y = np.where(size < 0.5, size, np.sqrt(np.sqrt(middle * middle - log / 0.147) - middle))
    for _ in range(6):
        error = np.where(size < 0.5, erf(y) - size, (1 - size) - erfc(y))
        y = y - error * np.exp(y * y) * (math.sqrt(math.pi) / 2)
    return np.copysign(np.where(size == 1, np.inf, y), x)


def digamma(x: NDArray) -> NDArray:
    positive = np.where(x < 0.5, 1 - x, x)
    far = positive + _DIRECT_TERMS
    value = np.log(far) - 0.5 / far - sum(1 / (positive + n) for n in range(_DIRECT_TERMS))
    for n, bernoulli in enumerate(_BERNOULLI, 1):
        value = value - bernoulli / (2 * n) * far ** (-2 * n)
    value = np.where(x < 0.5, value - np.pi / np.tan(np.pi * (x - np.rint(x))), value)
    return np.where((x <= 0) & (x == np.floor(x)), np.nan, value)


def zeta(x: NDArray, q: NDArray) -> NDArray:
    """Hurwitz's zeta function."""
    lowest = np.min(q, initial=0, where=np.isfinite(q))
    terms = _DIRECT_TERMS + int(min(-lowest, 1000))
    far = q + terms
    value = sum((q + n) ** -x for n in range(terms)) + far ** (1 - x) / (x - 1) + far**-x / 2
    factor = x * far ** (-x - 1) / 2
    for n, bernoulli in enumerate(_BERNOULLI, 1):
        value = value + bernoulli * factor
        factor = factor * (x + 2 * n - 1) * (x + 2 * n) / ((2 * n + 1) * (2 * n + 2) * far * far)
    value = np.where((x < 1) | ((q <= 0) & (x != np.floor(x))), np.nan, value)
    value = np.where((q <= 0) & (q == np.floor(q)), np.where(x % 2 == 0, np.inf, np.nan), value)
    return np.where(x == 1, np.inf, value)


def polygamma(n: NDArray, x: NDArray) -> NDArray:
    value = np.where(n % 2 == 1, 1, -1) * np.exp(lgamma(n + 1)) * zeta(n + 1, x)
    return np.where((n < 0) | (n != np.floor(n)), np.nan, np.where(n == 0, digamma(x), value))


def bessel_i1e(x: NDArray) -> NDArray:
    """Sums the power series up to 25, and the asymptotic series past it."""
    size = np.abs(x)
    small = term = size / 2
    for n in range(1, 60):
        term = term * (size * size / 4) / (n * (n + 1))
        small = small + term
    large = term = np.ones_like(size)
    for n in range(1, 25):
        term = term * ((2 * n - 1) ** 2 - 4) / (8 * n * size)
        large = large + term
    return np.copysign(np.where(size <= 25, small * np.exp(-size), large / np.sqrt(2 * np.pi * size)), x)
