"""Branch-free transcendental functions for the CPU's vectors, within about 2 ulp.

Each reduces its argument to a short interval, where a Taylor series converges in a few terms.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from hlocc.dsl.control import ControlFlow
from hlocc.dsl.functions import any_lane, copysign, floor, fma, isnan, select, sqrt
from hlocc.dsl.value import Operand, Value, call_pure, intrinsic
from hlocc.ir import DType
from hlocc.ir.dtypes import F32, F64, S32, S64


class _Format(NamedTuple):
    integer: DType  # of the same width
    mantissa: int
    bias: int
    ln2_high: float  # ends in zeros, so that its product with an exponent is exact
    ln2_low: float
    exp_terms: int
    log_terms: int


_FORMATS = {
    F32: _Format(S32, 23, 127, 0.693359375, math.log(2) - 0.693359375, exp_terms=7, log_terms=4),
    F64: _Format(S64, 52, 1023, 0.6931471803691238, 1.9082149292705877e-10, exp_terms=13, log_terms=10),
}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, with the lowest power's coefficient first."""
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def _at_most(x: Value, high: float) -> Value:
    """`min(x, high)`, through which a NaN passes, in one x86 instruction."""
    return select(x > high, high, x)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """An integer n and a small p, with exp(x) = 2**n * (1 + p)."""
    f = _FORMATS[x.dtype]
    magic = 1.5 * 2.0**f.mantissa  # adding it rounds to an integer, and leaves that in the low bits
    shifted = fma(x, math.log2(math.e), magic)
    whole = shifted - magic
    rest = fma(whole, -f.ln2_low, fma(whole, -f.ln2_high, x))
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(2, f.exp_terms + 1)])
    magic_bits = (f.bias + f.mantissa << f.mantissa) + (1 << f.mantissa - 1)
    return shifted.bitcast(f.integer) - magic_bits, fma(series, rest * rest, rest)


def _two_to(exponent: Value, dtype: DType) -> Value:
    f = _FORMATS[dtype]
    return (exponent + f.bias << f.mantissa).bitcast(dtype)


def _scaled(small: Value, exponent: Value) -> Value:
    """2**exponent * (1 + small), which may be subnormal or infinite."""
    if "+avx512vl" in small.writer.target.features:  # which has an instruction for it
        return small.derive(f"call {small.type} @llvm.ldexp({small + 1.0}, {exponent.to(S32)})")
    half = exponent >> 1
    scale = _two_to(half, small.dtype)
    return fma(small, scale, scale) * _two_to(exponent - half, small.dtype)


def _exp(x: Value) -> Value:
    f = _FORMATS[x.dtype]
    # Masked scores are common, and an underflow is slow on some CPUs: they get zero without computing it.
    vanishes = x < -(f.bias + f.mantissa) * math.log(2)
    exponent, small = _exp_parts(_at_most(select(vanishes, 0.0, x), (f.bias + 2) * math.log(2)))
    return select(vanishes, 0.0, _scaled(small, exponent))


def small_exp(x: Value, least: float) -> Value:
    """exp(x) for an x of at most about zero. It is zero below `least`, where it must still be a normal number."""
    vanishes = x < least
    exponent, small = _exp_parts(select(vanishes, least, x))
    scale = _two_to(exponent, x.dtype)
    return select(vanishes, 0.0, fma(small, scale, scale))


def _small_expm1(x: Value) -> Value:
    exponent, small = _exp_parts(x)
    scale = _two_to(exponent, x.dtype)
    return fma(small, scale, scale - 1.0)


def _tanh(x: Value) -> Value:
    size = _at_most(abs(x), 20.0)
    grown = _small_expm1(size + size)
    return copysign(grown / (grown + 2.0), x)


def _log(x: Value, correction: Operand = 0.0) -> Value:
    """With x = 2**n * (1 + m) and s = m / (2 + m), log(1 + m) is 2 * atanh(s)."""
    f = _FORMATS[x.dtype]
    is_subnormal = x < 2.0 ** (1 - f.bias)
    bits = select(is_subnormal, x * 2.0**f.mantissa, x).bitcast(f.integer)
    root_half_bits = (f.bias - 1 << f.mantissa) + int((math.sqrt(2) - 1) * 2**f.mantissa)
    exponent = (bits - root_half_bits) >> f.mantissa
    m = (bits - (exponent << f.mantissa)).bitcast(x.dtype) - 1.0
    n = exponent.to(S32).to(x.dtype)
    n = select(is_subnormal, n - f.mantissa, n)
    s = m / (m + 2.0)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(f.log_terms)])
    small = fma(s, fma(series, s * s, -m), fma(n, f.ln2_low, correction))
    result = select(x == math.inf, x, fma(n, f.ln2_high, small + m))
    return select(x > 0.0, result, select(x == 0.0, -math.inf, x.like(math.nan)))


def _log1p(x: Value) -> Value:
    total = x + 1.0
    return select(total == 1.0, x, _log(total, correction=(x - (total - 1.0)) / total))


def _power_f32(x: Value, y: Value) -> Value:
    """|x|**y in f64, which leaves enough bits after the logarithm is scaled, and then C's special cases."""
    result = _exp(_log(abs(x).to(F64)) * y.to(F64)).to(F32)
    is_whole, half = floor(y) == y, y * 0.5
    is_odd = is_whole & (floor(half) != half)
    is_one = (abs(x) == 1.0) & (is_whole | (x > 0.0))
    result = select(is_one | (y == 0.0), 1.0, result)
    result = select(is_odd, copysign(result, x), result)
    return select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)


# Least-squares fits: erf(x) / x - 1 in x**2 on [0, 1], and log(erfc(x)) in x - 1 on [1, 4].
_ERF_NEAR = (
    *(0.128379166, -0.376126267, 0.112835947, -0.026854212),
    *(0.00518908742, -0.000801686429, 7.87587506e-05),
)
_ERF_FAR = (
    *(-1.84960551, -2.63896744, -0.843108384, -0.0415562174),
    *(0.010028777, -0.00199156883, 0.00027870335, -1.9593739e-05),
)


def _erf_f32(x: Value) -> Value:
    size = _at_most(abs(x), 4.0)
    near = fma(size, _polynomial(size * size, _ERF_NEAR), size)
    exponent, small = _exp_parts(_polynomial(size - 1.0, _ERF_FAR))
    scale = _two_to(exponent, F32)
    return copysign(select(size >= 1.0, 1.0 - fma(small, scale, scale), near), x)


def _expm1_f32(x: Value) -> Value:
    below = _at_most(x, 100.0)
    return copysign(_small_expm1(select(below < -100.0, -100.0, below).to(F64)).to(F32), x)


def _sine_f32(x: Value, is_cosine: bool) -> Value:
    """+-sin(x - n * pi), in f64. A vector with a huge argument goes to the C library."""
    wide, magic, phase = x.to(F64), 1.5 * 2.0**52, 0.5 if is_cosine else 0.0
    shifted = fma(wide, 1 / math.pi, phase) + magic
    turns = shifted - magic - phase
    pi_high = math.floor(math.pi * 2**26) / 2**26
    rest = fma(turns, pi_high - math.pi - math.sin(math.pi), fma(turns, -pi_high, wide))
    series = _polynomial(rest * rest, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    result = ((rest * series).unsigned ^ shifted.unsigned << 63).bitcast(F64).to(F32)
    result = result if is_cosine else select(x == 0.0, x, result)
    return _with_exceptions(result, abs(x) > 2.0**24, "cosf" if is_cosine else "sinf", x)


def _remainder_f32(x: Value, y: Value) -> Value:
    """x - trunc(x / y) * y in f64, where every step is exact while the quotient has few enough bits."""
    wide, divisor = x.to(F64), y.to(F64)
    times = intrinsic("trunc", wide / divisor)
    rest = (wide - times * divisor).to(F32)
    return _with_exceptions(copysign(rest, x), ~(abs(times) <= 2.0**28) | isnan(rest), "fmodf", x, y)


def _with_exceptions(result: Value, is_rare: Value, function: str, *args: Value) -> Value:
    """The result, with the C library's in each lane that is rare."""
    k = ControlFlow(result.writer)
    mended = k.var(result)
    with k.when(any_lane(is_rare)), k.range(result.lanes) as lane, k.when(is_rare[lane]):
        mended.value = mended.value.with_lane(lane, call_pure(function, *(x[lane] for x in args)))
    return mended.value


_ANY_WIDTH: dict[str, Callable[..., Value]] = {
    "exponential": _exp,
    "tanh": _tanh,
    "log": _log,
    "log-plus-one": _log1p,
    "rsqrt": lambda x: 1.0 / sqrt(x),
}
VECTOR_FUNCTIONS = {(op, dtype): function for op, function in _ANY_WIDTH.items() for dtype in _FORMATS}
VECTOR_FUNCTIONS |= {
    ("power", F32): _power_f32,
    ("remainder", F32): _remainder_f32,
    ("erf", F32): _erf_f32,
    ("exponential-minus-one", F32): _expm1_f32,
    ("sine", F32): partial(_sine_f32, is_cosine=False),
    ("cosine", F32): partial(_sine_f32, is_cosine=True),
}
