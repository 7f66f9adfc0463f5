"""Special functions of f32 and f64, from the elementary ones."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlocc.ir import dtypes
from hlocc.ir.array import (
    Array,
    apply,
    atan2,
    copysign,
    cos,
    exp,
    expm1,
    floor,
    full,
    is_inf,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    sin,
    sqrt,
    where,
)
from hlocc.passes.expand import coefficients

# fmt: off
# Giles, "Approximating the erfinv function". XLA uses it too, so normal samples agree with XLA's.
_ERF_INV_CENTRE = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
                   -0.00125372503, -0.00417768164, 0.246640727, 1.50140941)
_ERF_INV_TAIL = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
                 -0.0076224613, 0.00943887047, 1.00167406, 2.83297682)
# Lanczos's series for g = 7.
_LANCZOS = (0.99999999999980993, 676.5203681218851, -1259.1392167224028, 771.32342877765313,
            -176.61502916214059, 12.507343278686905, -0.13857109526572012, 9.9843695780195716e-6,
            1.5056327351493116e-7)
_LANCZOS_SHIFT = 7.5
# Taylor's series of lgamma(1 + x) / x: zeta(k) / k with alternating signs, and last Euler's constant.
_LGAMMA_AT_ONE = (math.pi**6 / 945 / 6, -1.0369277551433699 / 5, math.pi**4 / 90 / 4, -1.2020569031595942 / 3,
                  math.pi**2 / 6 / 2, -np.euler_gamma)
_EVEN_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798)
# fmt: on
_ZETA_TERMS = 10


def _polynomial(x: Array, factors: Sequence[float | Array]) -> Array:
    total = x * factors[0] + factors[1]
    for factor in factors[2:]:
        total = total * x + factor
    return total


def _is_huge(x: Array) -> Array:
    """Whether x^2 may overflow."""
    return x > math.sqrt(np.finfo(x.dtype.numpy).max) / 2


def _half_exp(x: Array) -> Array:
    """Returns exp(x) / 2, finite for as long as it can be."""
    overflows = x > math.log(np.finfo(x.dtype.numpy).max) - 1
    power = exp(where(overflows, x * 0.5, x))
    return power * 0.5 * where(overflows, power, 1)


def _exp2(x: Array) -> Array:
    """Returns 2^x, exact at integers. The power of two comes in two factors, since one could overflow too soon."""
    info = np.finfo(x.dtype.numpy)
    x = minimum(maximum(x, info.minexp - info.nmant - 2), info.maxexp + 1)
    whole = apply("round-nearest-even", x)
    value = exp((x - whole) * math.log(2))
    for part in (floor(whole * 0.5), whole - floor(whole * 0.5)):
        value = value * ((part.astype(dtypes.signed(x.dtype.bits)) + (info.maxexp - 1)) << info.nmant).view(
            x.dtype
        )
    return value


def _log2(x: Array) -> Array:
    value = log(x) * (1 / math.log(2))
    is_power_of_two = (x.bits() & (1 << np.finfo(x.dtype.numpy).nmant) - 1).eq(0)
    return where(is_power_of_two, apply("round-nearest-even", value), value)


def _sinh(x: Array) -> Array:
    grown = expm1(abs(x))
    return copysign(where(abs(x) < 20, (grown + grown / (grown + 1)) * 0.5, _half_exp(abs(x))), x)


def _cosh(x: Array) -> Array:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def _asinh(x: Array) -> Array:
    a = abs(x)
    huge = _is_huge(a)
    logarithm = log1p(where(huge, a, a + a * a / (1 + sqrt(1 + a * a))))
    return copysign(where(huge, logarithm + math.log(2), logarithm), x)


def _acosh(x: Array) -> Array:
    huge, above = _is_huge(x), x - 1
    logarithm = log1p(where(huge, x, above + sqrt(above * (x + 1))))
    return where(x < 1, np.nan, where(huge, logarithm + math.log(2), logarithm))


def _atanh(x: Array) -> Array:
    return copysign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


def _erfc(x: Array) -> Array:
    a = minimum(abs(x), 28)
    scaled = _polynomial((a - 3) / (a + 3), coefficients.ERFC[x.dtype.bits])
    tail = exp(-(a * a)) * (scaled / (1 + 2 * a))
    return where(x < 0, 2 - tail, tail)


def _erf_inv(x: Array) -> Array:
    w = -log1p(-(x * x)) if x.dtype.bits == 32 else -log((1 - x) * (1 + x))
    central = w < 5
    pairs = zip(_ERF_INV_CENTRE, _ERF_INV_TAIL)
    factors = [where(central, full(x.dims, centre, x.dtype), tail) for centre, tail in pairs]
    y = _polynomial(where(central, w - 2.5, sqrt(w) - 3), factors) * x
    if x.dtype.bits == 64:
        y = where(w < 16, abs(y), sqrt(w + math.log(2) - 0.5 * log(math.pi * w)))
        for _ in range(3):  # Halley's steps
            error = where(y < 0.5, apply("erf", y) - abs(x), (1 - abs(x)) - _erfc(y))
            step = error * exp(y * y) * (math.sqrt(math.pi) / 2)
            y = y - step / (1 + y * step)
        y = copysign(y, x)
    return where(abs(x).eq(1), x * np.inf, y)


def _lanczos(x: Array) -> tuple[Array, Array, Array]:
    """Returns z, the series and log(z + 7.5), for Gamma(z + 1) at x or, below one half, at 1 - x."""
    z = where(x < 0.5, -x, x - 1)
    series = full(x.dims, _LANCZOS[0], x.dtype)
    for n, factor in enumerate(_LANCZOS[1:], 1):
        series = series + factor / (z + n)
    return z, series, math.log(_LANCZOS_SHIFT) + log1p(z / _LANCZOS_SHIFT)


def _lgamma(x: Array) -> Array:
    z, series, log_t = _lanczos(x)
    # Grouped so that no term overflows before the result does.
    value = math.log(2 * math.pi) / 2 + (z + 0.5 - (z + _LANCZOS_SHIFT) / log_t) * log_t + log(series)
    log_sine = log(sin(math.pi * abs(x - apply("round-nearest-even", x))))
    reflected = where(is_inf(log_sine), np.inf, math.log(math.pi) - log_sine - value)
    # Around the zeros at 1 and 2, the terms above cancel.
    offset = x - where(x < 1.5, full(x.dims, 1, x.dtype), 2)
    near = _polynomial(offset, _LGAMMA_AT_ONE) * offset + where(x < 1.5, 0, log1p(offset))
    value = where(abs(offset) < np.finfo(x.dtype.numpy).eps ** (1 / len(_LGAMMA_AT_ONE)), near, value)
    return where(is_inf(x), np.inf, where(x < 0.5, reflected, value))


def _is_pole(x: Array) -> Array:
    return (x <= 0) & x.eq(floor(x))


def _digamma(x: Array) -> Array:
    z, series, log_t = _lanczos(x)
    slope = full(x.dims, 0, x.dtype)
    for n, factor in enumerate(_LANCZOS[1:], 1):
        slope = slope - factor / ((z + n) * (z + n))
    value = log_t + slope / series - (_LANCZOS_SHIFT - 0.5) / (z + _LANCZOS_SHIFT)
    angle = math.pi * (x - apply("round-nearest-even", x))
    return where(_is_pole(x), np.nan, where(x < 0.5, value - math.pi * cos(angle) / sin(angle), value))


def _zeta(s: Array, q: Array) -> Array:
    """Computes Hurwitz's zeta function by Euler-Maclaurin summation."""
    total = q**-s
    for n in range(1, _ZETA_TERMS):
        total = total + (q + n) ** -s
    a = q + _ZETA_TERMS
    corrections = full(s.dims, 0, s.dtype)
    for k, bernoulli in reversed(list(enumerate(_EVEN_BERNOULLI, 1))):
        rising = (s + (2 * k - 1)) * (s + 2 * k) / (a * a)
        corrections = corrections * rising + bernoulli / math.factorial(2 * k)
    last = a**-s
    total = where(last.eq(0), total, total + last * (a / (s - 1) + 0.5 + s / a * corrections))
    total = where((s < 1) | ((q <= 0) & s.ne(floor(s))), np.nan, total)
    total = where(_is_pole(q), where((s % 2).eq(0), full(s.dims, np.inf, s.dtype), np.nan), total)
    return where(s.eq(1), np.inf, total)


def _polygamma(n: Array, x: Array) -> Array:
    value = (2 * (n % 2) - 1) * exp(_lgamma(n + 1)) * _zeta(n + 1, x)
    return where((n < 0) | n.ne(floor(n)), np.nan, where(n.eq(0), _digamma(x), value))


def _bessel_i1e(x: Array) -> Array:
    a, bits = abs(x), x.dtype.bits
    near = _polynomial(a * 0.25 - 1, coefficients.BESSEL_NEAR[bits]) * a / (1 + a)
    far = _polynomial(16 / a - 1, coefficients.BESSEL_FAR[bits]) / sqrt(a)
    return copysign(where(a <= 8, near, far), x)


def next_after(x: Array, goal: Array) -> Array:
    """Steps the bits of floats of any width."""
    bits, sign = x.bits(), 1 << x.dtype.bits - 1
    magnitude, goal_magnitude = bits & (sign - 1), goal.bits() & (sign - 1)
    shrinks = (magnitude > goal_magnitude) | ((bits ^ goal.bits()) & sign).ne(0)
    stepped = where(magnitude.eq(0), (goal.bits() & sign) | 1, where(shrinks, bits - 1, bits + 1))
    arrived = bits.eq(goal.bits()) | (magnitude | goal_magnitude).eq(0)
    return where(is_nan(x) | is_nan(goal), np.nan, where(arrived, goal, stepped.view(x.dtype)))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "logistic": lambda x: 1 / (1 + exp(-x)),
    "asin": lambda x: atan2(x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: atan2(sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: atan2(x, 1),
    "exp2": _exp2,
    "log2": _log2,
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erfc": _erfc,
    "erf-inv": _erf_inv,
    "lgamma": _lgamma,
    "digamma": _digamma,
    "zeta": _zeta,
    "polygamma": _polygamma,
    "bessel-i1e": _bessel_i1e,
}
