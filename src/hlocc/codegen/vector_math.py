"""Branch-free transcendental functions for the CPU's vectors, within about 2 ulp.

Each reduces its argument to a short interval, where a Taylor series converges in a few terms.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlocc.codegen.writer import Operand, Reg, Writer, integer


class _Format(NamedTuple):
    bits: str
    mantissa: int
    bias: int
    ln2_high: float  # ends in zeros, so that its product with an exponent is exact
    ln2_low: float
    exp_terms: int
    log_terms: int


_FORMATS = {
    "float": _Format("i32", 23, 127, 0.693359375, math.log(2) - 0.693359375, 7, 4),
    "double": _Format("i64", 52, 1023, 0.6931471803691238, 1.9082149292705877e-10, 13, 10),
}


def _fma(w: Writer, x: Operand, y: Operand, z: Operand) -> Reg:
    return w.intrinsic("fmuladd", x, y, z)


def _polynomial(w: Writer, x: Reg, coefficients: Sequence[float]) -> Reg:
    """Lowest power first."""
    total = _fma(w, x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = _fma(w, total, x, coefficient)
    return total


def _clamp(w: Writer, x: Reg, low: float | None, high: float) -> Reg:
    """A NaN passes through."""
    x = w.select(w.binary("fcmp ogt", x, high), high, x)
    return x if low is None else w.select(w.binary("fcmp olt", x, low), low, x)


def _exp_parts(w: Writer, x: Reg) -> tuple[Reg, Reg]:
    """An integer n and a small p, with exp(x) = 2**n * (1 + p)."""
    f = _FORMATS[x.element]
    magic = 1.5 * 2.0**f.mantissa  # adding it rounds to an integer, and leaves that in the low bits
    shifted = _fma(w, x, math.log2(math.e), magic)
    whole = w.binary("fsub", shifted, magic)
    rest = _fma(w, whole, -f.ln2_low, _fma(w, whole, -f.ln2_high, x))
    series = _polynomial(w, rest, [1 / math.factorial(n) for n in range(2, f.exp_terms + 1)])
    magic_bits = (f.bias + f.mantissa << f.mantissa) + (1 << f.mantissa - 1)
    exponent = w.binary("sub", w.cast("bitcast", shifted, f.bits), magic_bits)
    return exponent, _fma(w, series, w.binary("fmul", rest, rest), rest)


def _two_to(w: Writer, exponent: Reg, element: str) -> Reg:
    f = _FORMATS[element]
    return w.cast("bitcast", w.binary("shl", w.binary("add", exponent, f.bias), f.mantissa), element)


def _exp(w: Writer, x: Reg) -> Reg:
    f = _FORMATS[x.element]
    # Masked scores are common, and an underflow is slow on some CPUs: they get zero without computing it.
    vanishes = w.binary("fcmp olt", x, -(f.bias + f.mantissa) * math.log(2))
    exponent, small = _exp_parts(w, _clamp(w, w.select(vanishes, 0.0, x), None, (f.bias + 2) * math.log(2)))
    half = w.binary("ashr", exponent, 1)  # two factors reach subnormals and infinity
    scale = _two_to(w, half, x.element)
    result = w.binary(
        "fmul", _fma(w, small, scale, scale), _two_to(w, w.binary("sub", exponent, half), x.element)
    )
    return w.select(vanishes, 0.0, result)


def _small_expm1(w: Writer, x: Reg) -> Reg:
    exponent, small = _exp_parts(w, x)
    scale = _two_to(w, exponent, x.element)
    return _fma(w, small, scale, w.binary("fsub", scale, 1.0))


def _tanh(w: Writer, x: Reg) -> Reg:
    size = _clamp(w, w.intrinsic("fabs", x), None, 20.0)
    grown = _small_expm1(w, w.binary("fadd", size, size))
    return w.intrinsic("copysign", w.binary("fdiv", grown, w.binary("fadd", grown, 2.0)), x)


def _log(w: Writer, x: Reg, correction: Operand = 0.0) -> Reg:
    """With x = 2**n * (1 + m) and s = m / (2 + m), log(1 + m) is 2 * atanh(s)."""
    f = _FORMATS[x.element]
    is_tiny = w.binary("fcmp olt", x, 2.0 ** (1 - f.bias))
    bits = w.cast("bitcast", w.select(is_tiny, w.binary("fmul", x, 2.0**f.mantissa), x), f.bits)
    root_half_bits = (f.bias - 1 << f.mantissa) + int((math.sqrt(2) - 1) * 2**f.mantissa)
    exponent = w.binary("ashr", w.binary("sub", bits, root_half_bits), f.mantissa)
    m = w.binary(
        "fsub",
        w.cast("bitcast", w.binary("sub", bits, w.binary("shl", exponent, f.mantissa)), x.element),
        1.0,
    )
    n = w.cast("sitofp", w.resize(exponent, "i32"), x.element)
    n = w.select(is_tiny, w.binary("fsub", n, float(f.mantissa)), n)
    s = w.binary("fdiv", m, w.binary("fadd", m, 2.0))
    square = w.binary("fmul", s, s)
    series = _polynomial(w, square, [2 / (2 * k + 3) for k in range(f.log_terms)])
    small = _fma(w, s, _fma(w, series, square, w.binary("fsub", -0.0, m)), _fma(w, n, f.ln2_low, correction))
    result = _fma(w, n, f.ln2_high, w.binary("fadd", small, m))
    result = w.select(w.binary("fcmp oeq", x, math.inf), x, result)
    return w.select(
        w.binary("fcmp ogt", x, 0.0),
        result,
        w.select(w.binary("fcmp oeq", x, 0.0), -math.inf, w.matched(math.nan, x)[0]),
    )


def _log1p(w: Writer, x: Reg) -> Reg:
    total = w.binary("fadd", x, 1.0)
    lost = w.binary("fdiv", w.binary("fsub", x, w.binary("fsub", total, 1.0)), total)
    return w.select(w.binary("fcmp oeq", total, 1.0), x, _log(w, total, lost))


def _power_f32(w: Writer, x: Reg, y: Reg) -> Reg:
    """In f64, which leaves enough bits after the logarithm is scaled."""
    x, y = w.matched(x, y)
    size = w.intrinsic("fabs", x)
    scaled = w.binary("fmul", _log(w, w.cast("fpext", size, "double")), w.cast("fpext", y, "double"))
    result = w.cast("fptrunc", _exp(w, scaled), "float")
    is_whole, half = w.binary("fcmp oeq", w.intrinsic("floor", y), y), w.binary("fmul", y, 0.5)
    is_odd = w.binary("and", is_whole, w.binary("fcmp one", w.intrinsic("floor", half), half))
    is_one = w.binary(
        "and", w.binary("fcmp oeq", size, 1.0), w.binary("or", is_whole, w.binary("fcmp ogt", x, 0.0))
    )
    result = w.select(w.binary("or", is_one, w.binary("fcmp oeq", y, 0.0)), 1.0, result)
    result = w.select(is_odd, w.intrinsic("copysign", result, x), result)
    is_negative = w.binary("and", w.binary("fcmp olt", x, 0.0), w.binary("fcmp ogt", x, -math.inf))
    return w.select(w.binary("and", is_negative, w.binary("xor", is_whole, 1)), math.nan, result)


# Least-squares fits: erf(x) / x - 1 in x**2 on [0, 1], and log(erfc(x)) in x - 1 on [1, 4].
_ERF_NEAR = (
    0.128379166,
    -0.376126267,
    0.112835947,
    -0.026854212,
    0.00518908742,
    -0.000801686429,
    7.87587506e-05,
)
_ERF_FAR = (
    -1.84960551,
    -2.63896744,
    -0.843108384,
    -0.0415562174,
    0.010028777,
    -0.00199156883,
    0.00027870335,
    -1.9593739e-05,
)


def _erf_f32(w: Writer, x: Reg) -> Reg:
    size = _clamp(w, w.intrinsic("fabs", x), None, 4.0)
    near = _fma(w, size, _polynomial(w, w.binary("fmul", size, size), _ERF_NEAR), size)
    exponent, small = _exp_parts(w, _polynomial(w, w.binary("fsub", size, 1.0), _ERF_FAR))
    scale = _two_to(w, exponent, "float")
    far = w.binary("fsub", 1.0, _fma(w, small, scale, scale))
    return w.intrinsic("copysign", w.select(w.binary("fcmp oge", size, 1.0), far, near), x)


def _expm1_f32(w: Writer, x: Reg) -> Reg:
    wide = _small_expm1(w, w.cast("fpext", _clamp(w, x, -100.0, 100.0), "double"))
    return w.intrinsic("copysign", w.cast("fptrunc", wide, "float"), x)


def _sine_f32(w: Writer, x: Reg, is_cosine: bool) -> Reg:
    """In f64, as +-sin(x - n * pi). A vector with a huge argument goes to the C library."""
    wide = w.cast("fpext", x, "double")
    magic, half = 1.5 * 2.0**52, 0.5 * is_cosine
    shifted = w.binary("fadd", _fma(w, wide, 1 / math.pi, half), magic)
    turns = w.binary("fsub", w.binary("fsub", shifted, magic), half)
    pi_high = math.floor(math.pi * 2**26) / 2**26
    rest = _fma(w, turns, pi_high - math.pi - math.sin(math.pi), _fma(w, turns, -pi_high, wide))
    series = _polynomial(
        w, w.binary("fmul", rest, rest), [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    )
    sign = w.binary("shl", w.cast("bitcast", shifted, "i64"), 63)
    bits = w.binary("xor", w.cast("bitcast", w.binary("fmul", rest, series), "i64"), sign)
    result = w.cast("fptrunc", w.cast("bitcast", bits, "double"), "float")
    result = result if is_cosine else w.select(w.binary("fcmp oeq", x, 0.0), x, result)
    is_huge = w.binary("fcmp ogt", w.intrinsic("fabs", x), 2.0**24)
    return _with_exceptions(w, result, is_huge, "cosf" if is_cosine else "sinf", x)


def _remainder_f32(w: Writer, x: Reg, y: Reg) -> Reg:
    """In f64, every step is exact while the quotient has few enough bits."""
    x, y = w.matched(x, y)
    wide, divisor = (w.cast("fpext", value, "double") for value in (x, y))
    times = w.intrinsic("trunc", w.binary("fdiv", wide, divisor))
    rest = w.cast("fptrunc", w.binary("fsub", wide, w.binary("fmul", times, divisor)), "float")
    is_huge = w.binary("fcmp ugt", w.intrinsic("fabs", times), 2.0**28)
    is_rare = w.binary("or", is_huge, w.binary("fcmp uno", rest, rest))
    return _with_exceptions(w, w.intrinsic("copysign", rest, x), is_rare, "fmodf", x, y)


def _with_exceptions(w: Writer, result: Reg, is_rare: Reg, function: str, *args: Reg) -> Reg:
    """The result, with the C library's in each lane that is rare."""
    lanes = result.lanes
    held = w.stack_array("float", max(lanes, 1))
    w.spill(result, held, 0)

    def exactly(lane: Reg, _: list[Reg]) -> None:
        chosen, *values = (
            w.pure(f"extractelement {x}, {lane}", x.element) if lanes else x for x in (is_rare, *args)
        )
        with w.when(chosen):
            w.spill(w.call(function, "float", 0, *values), held, lane)

    with w.when(w.any_lane(is_rare)):
        w.loop(0, integer(max(lanes, 1), "i32"), exactly)
    return w.fill(held, 0, "float", lanes)


def _rsqrt(w: Writer, x: Reg) -> Reg:
    return w.binary("fdiv", 1.0, w.intrinsic("sqrt", x))


_ANY_WIDTH: dict[str, Callable[..., Reg]] = {
    "exponential": _exp,
    "tanh": _tanh,
    "log": _log,
    "log-plus-one": _log1p,
    "rsqrt": _rsqrt,
}
VECTOR_FUNCTIONS = {(op, element): function for op, function in _ANY_WIDTH.items() for element in _FORMATS}
VECTOR_FUNCTIONS |= {
    ("power", "float"): _power_f32,
    ("remainder", "float"): _remainder_f32,
    ("erf", "float"): _erf_f32,
    ("exponential-minus-one", "float"): _expm1_f32,
    ("sine", "float"): lambda w, x: _sine_f32(w, x, is_cosine=False),
    ("cosine", "float"): lambda w, x: _sine_f32(w, x, is_cosine=True),
}
