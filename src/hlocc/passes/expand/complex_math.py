"""The elementwise functions of complex numbers, on their parts."""

import math
from collections.abc import Callable

import numpy as np

from hlocc.ir import ops
from hlocc.ir.array import (
    Array,
    apply,
    atan2,
    complex_,
    copysign,
    cos,
    cosh,
    exp,
    expm1,
    full,
    is_finite,
    is_inf,
    is_nan,
    log,
    log1p,
    maximum,
    minimum,
    sin,
    sinh,
    sqrt,
    where,
)


def _times_i(z: Array) -> Array:
    return complex_(-z.imag, z.real)


def _over_i(z: Array) -> Array:
    return complex_(z.imag, -z.real)


def _scaled(z: Array, factor: Array | float) -> Array:
    return complex_(z.real * factor, z.imag * factor)


def _plus(z: Array, x: float) -> Array:
    """Leaves the sign of a zero imaginary part alone, which picks the side of a branch cut."""
    return complex_(z.real + x, z.imag)


def _times(x: Array, y: Array) -> Array:
    """Returns x y, where a zero y wins over an infinite x."""
    return where(y.eq(0), y, x * y)


def _larger_and_ratio(z: Array) -> tuple[Array, Array]:
    a, b = abs(z.real), abs(z.imag)
    larger = where(is_inf(a) | is_inf(b), np.inf, maximum(a, b))
    return larger, where(larger.eq(0) | is_inf(larger), 0, minimum(a, b) / larger)


def _abs(z: Array) -> Array:
    larger, ratio = _larger_and_ratio(z)
    return larger * sqrt(1 + ratio * ratio)


def _multiply(z: Array, w: Array) -> Array:
    return complex_(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def _divide(z: Array, w: Array) -> Array:
    """Smith's method, and C's rules for zeros and infinities."""
    a, b, c, d = z.real, z.imag, w.real, w.imag
    tall = abs(c) < abs(d)
    larger, smaller = where(tall, d, c), where(tall, c, d)
    ratio = smaller / larger
    scale = larger + smaller * ratio
    x = where(tall, a * ratio + b, b * ratio + a) / scale
    y = where(tall, b * ratio - a, b - a * ratio) / scale
    huge = copysign(full(z.dims, np.inf, a.dtype), c)
    p, q, r, s = (copysign(is_inf(part).astype(a.dtype), part) for part in (a, b, c, d))
    vanishes = (is_inf(c) | is_inf(d)) & is_finite(a) & is_finite(b)
    mended = where(vanishes, complex_(0 * (a * r + b * s), 0 * (b * r - a * s)), complex_(x, y))
    explodes = (is_inf(a) | is_inf(b)) & is_finite(c) & is_finite(d)
    mended = where(explodes, complex_(np.inf * (p * c + q * d), np.inf * (q * c - p * d)), mended)
    mended = where(c.eq(0) & d.eq(0), complex_(huge * a, huge * b), mended)
    return where(is_nan(x) & is_nan(y), mended, complex_(x, y))


def _sign(z: Array) -> Array:
    size = _abs(z)
    return where(size.eq(0), 0, complex_(z.real / size, z.imag / size))


def _exp(z: Array) -> Array:
    large = z.real > math.log(np.finfo(z.real.dtype.numpy).max) - 1
    size = exp(where(large, z.real * 0.5, z.real))
    again = where(large, size, 1)
    return complex_(size * cos(z.imag) * again, where(z.imag.eq(0), z.imag, size * sin(z.imag) * again))


def _expm1(z: Array) -> Array:
    half = sin(z.imag * 0.5)
    return complex_(expm1(z.real) * cos(z.imag) - 2 * half * half, _exp(z).imag)


def _log(z: Array) -> Array:
    larger, ratio = _larger_and_ratio(z)
    return complex_(log(larger) + log1p(ratio * ratio) * 0.5, atan2(z.imag, z.real))


def _log1p(z: Array) -> Array:
    x, y, far = z.real, z.imag, _log(_plus(z, 1))
    near = log1p(x * (2 + x) + y * y) * 0.5
    return complex_(where(maximum(abs(x), abs(y)) < 0.5, near, far.real), far.imag)


def _sqrt(z: Array) -> Array:
    x, y = z.real, z.imag
    larger, ratio = _larger_and_ratio(z)
    large = larger > 1
    shrink = where(large, full(z.dims, 0.125, x.dtype), 2)
    root = sqrt(abs(x) * shrink + larger * shrink * sqrt(1 + ratio * ratio))
    major = where(is_inf(y), np.inf, where(large, root * 2, root * 0.5))
    minor = where(is_inf(y), np.inf, where(major.eq(0), 0, abs(y) / (2 * major)))
    return complex_(where(x < 0, minor, major), copysign(where(x < 0, major, minor), y))


def _rsqrt(z: Array) -> Array:
    root, size = _sqrt(z), _abs(z)
    value = where(is_inf(size), 0, complex_(root.real / size, -root.imag / size))
    return where(size.eq(0), complex(np.inf, np.nan), value)


def _sinh(z: Array) -> Array:
    return complex_(sinh(z.real) * cos(z.imag), _times(cosh(z.real), sin(z.imag)))


def _cosh(z: Array) -> Array:
    return complex_(cosh(z.real) * cos(z.imag), _times(sinh(z.real), sin(z.imag)))


def _tanh(z: Array) -> Array:
    x, sine, cosine = z.real, sin(z.imag), cos(z.imag)
    s = sinh(x)
    scale = s * s + cosine * cosine
    near = complex_(s * cosh(x) / scale, sine * cosine / scale)
    far = complex_(apply("sign", x), where(is_inf(x), 0, 4 * sine * cosine * exp(-2 * abs(x))))
    return where(abs(x) > 20, far, near)


def _power(z: Array, w: Array) -> Array:
    size, angle = _abs(z), atan2(z.imag, z.real)
    length = size**w.real * exp(-w.imag * angle)
    turn = w.real * angle + _times(log(size), w.imag)
    value = complex_(length * cos(turn), _times(length, sin(turn)))
    value = where(size.eq(0) & (w.real > 0), 0, value)
    return where(w.eq(0) | z.eq(1), 1, value)


def _is_far(z: Array) -> Array:
    """Finds where 1 is lost beside z squared, which may overflow. The inverse functions are logarithms there."""
    return _larger_and_ratio(z)[0] > 2.0**30


def _log_of_twice(z: Array) -> Array:
    return _plus(_log(z), math.log(2))


# The inverse functions follow Kahan, "Branch cuts for complex elementary functions".
def _asin(z: Array) -> Array:
    s, t = _sqrt(_plus(-z, 1)), _sqrt(_plus(z, 1))
    height = apply("asinh", s.real * t.imag - s.imag * t.real)
    far = complex_(atan2(z.real, abs(z.imag)), copysign(_log_of_twice(z).real, z.imag))
    return where(_is_far(z), far, complex_(atan2(z.real, s.real * t.real - s.imag * t.imag), height))


def _acos(z: Array) -> Array:
    s, t = _sqrt(_plus(-z, 1)), _sqrt(_plus(z, 1))
    near = complex_(2 * atan2(s.real, t.real), apply("asinh", t.real * s.imag - t.imag * s.real))
    far = _log_of_twice(z)
    return where(_is_far(z), complex_(abs(far.imag), -copysign(far.real, z.imag)), near)


def _acosh(z: Array) -> Array:
    s, t = _sqrt(_plus(z, -1)), _sqrt(_plus(z, 1))
    near = complex_(apply("asinh", s.real * t.real + s.imag * t.imag), 2 * atan2(s.imag, t.real))
    return where(_is_far(z), _log_of_twice(z), near)


def _atanh(z: Array) -> Array:
    x, y = abs(z.real), z.imag
    near = complex_(
        log1p(4 * x / ((1 - x) * (1 - x) + y * y)) * 0.25, atan2(2 * y, (1 - x) * (1 + x) - y * y) * 0.5
    )
    larger, ratio = _larger_and_ratio(z)
    width = where(is_inf(larger), 0, x / larger / (1 + ratio * ratio) / larger)
    far = complex_(width, where(is_nan(y), y, copysign(full(z.dims, math.pi / 2, x.dtype), y)))
    value = where(_is_far(z), far, near)
    return complex_(copysign(value.real, z.real), value.imag)


def _atan2(y: Array, x: Array) -> Array:
    return _over_i(_log((x + _times_i(y)) / _sqrt(x * x + y * y)))


def compare(z: Array, w: Array, direction: ops.Direction) -> Array:
    """Compares by the real part, and then the imaginary."""
    minor = apply(ops.Compare(direction), z.imag, w.imag)
    return where(z.real.eq(w.real), minor, apply(ops.Compare(direction), z.real, w.real))


FUNCTIONS: dict[str, Callable[..., Array]] = {
    "negate": lambda z: complex_(-z.real, -z.imag),
    "add": lambda z, w: complex_(z.real + w.real, z.imag + w.imag),
    "subtract": lambda z, w: complex_(z.real - w.real, z.imag - w.imag),
    "multiply": _multiply,
    "divide": _divide,
    "maximum": lambda z, w: where(z >= w, z, w),
    "minimum": lambda z, w: where(z <= w, z, w),
    "abs": _abs,
    "sign": _sign,
    "exponential": _exp,
    "exponential-minus-one": _expm1,
    "exp2": lambda z: _exp(_scaled(z, math.log(2))),
    "log2": lambda z: _scaled(_log(z), 1 / math.log(2)),
    "log": _log,
    "log-plus-one": _log1p,
    "logistic": lambda z: 1 / _plus(_exp(-z), 1),
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "cbrt": lambda z: _exp(_scaled(_log(z), 1 / 3)),
    "power": _power,
    "sine": lambda z: _over_i(_sinh(_times_i(z))),
    "cosine": lambda z: _cosh(_times_i(z)),
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asin": _asin,
    "acos": _acos,
    "atan": lambda z: _over_i(_atanh(_times_i(z))),
    "asinh": lambda z: _over_i(_asin(_times_i(z))),
    "acosh": _acosh,
    "atanh": _atanh,
    "atan2": _atan2,
}
