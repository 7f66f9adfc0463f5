"""Ops that treat each element alone. They broadcast, so they also run scalar computations over arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hlocc.interpreter import special
from hlocc.interpreter.values import (
    Meaning,
    NDArray,
    bits_of,
    convert,
    dtype_of,
    from_bits,
    make_complex,
    native,
    total_order_key,
    widest,
)
from hlocc.ir import DType, Instruction, dtypes, ops

Function = Callable[..., Any]
_COMPARISONS: dict[str, Function] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _sign(x: NDArray) -> NDArray:
    if x.dtype.kind == "c":
        return np.where(x == 0, 0, make_complex(x.real / np.abs(x), x.imag / np.abs(x)))
    return np.where(x == 0, x, np.sign(x))


def _maximum(x: NDArray, y: NDArray) -> NDArray:
    """Returns the larger. NaN wins, and +0 is above -0."""
    larger = np.maximum(x, y)
    return np.where((x == 0) & (y == 0), x + y, larger) if x.dtype.kind == "f" else larger


def _minimum(x: NDArray, y: NDArray) -> NDArray:
    return -_maximum(-x, -y) if x.dtype.kind == "f" else np.minimum(x, y)


def _divide(x: NDArray, y: NDArray) -> NDArray:
    """Divides. Integers round toward zero, x / 0 is all ones, and the lowest value over -1 is itself."""
    if x.dtype.kind in "fc":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _remainder(x: NDArray, y: NDArray) -> NDArray:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _power(x: NDArray, y: NDArray) -> NDArray:
    if x.dtype.kind == "c":
        return np.where((y == 0) | (x == 1), 1, np.power(x, y))
    if x.dtype.kind == "f":
        return np.power(x, y)
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.where(np.abs(x) == 1, np.power(x, y & 1), 0))


def _round_away(x: NDArray) -> NDArray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _atan2(y: NDArray, x: NDArray) -> NDArray:
    if x.dtype.kind == "f":
        return np.arctan2(y, x)
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))


def _fused_multiply_add(x: NDArray, y: NDArray, z: NDArray) -> NDArray:
    """Returns x y + z, rounded once.

    The product of narrower floats is exact in f64. That of two f64s is, as the sum of two (Dekker).
    """

    def halves(value: NDArray) -> tuple[NDArray, NDArray]:
        scaled = value * (2**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (a, b), (c, d), product = halves(x), halves(y), x * y
    total = product + z
    added = total - product
    lost = (a * c - product + a * d + b * c + b * d) + ((product - (total - added)) + (z - added))
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


def _log1p(x: NDArray) -> NDArray:
    if x.dtype.kind == "f":
        return np.log1p(x)
    # NumPy's complex version adds the one first, and loses small arguments.
    near = make_complex(np.log1p(x.real * (2 + x.real) + x.imag**2) / 2, np.arctan2(x.imag, 1 + x.real))
    return np.where(np.abs(x) < 0.5, near, np.log(make_complex(1 + x.real, x.imag)))


# Exact, or correctly rounded, in the operands' own precision.
_NATIVE: dict[str, Function] = {
    "negate": np.negative,
    "abs": np.abs,
    "sign": _sign,
    "real": np.real,
    "imag": np.imag,
    "complex": make_complex,
    "floor": np.floor,
    "ceil": np.ceil,
    "round-nearest-afz": _round_away,
    "round-nearest-even": np.rint,
    "is-finite": np.isfinite,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": _remainder,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
}

# Computed in 64 bits and rounded once.
_WIDE: dict[str, Function] = {
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "fma": _fused_multiply_add,
    "log-plus-one": _log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": lambda x: np.cbrt(x) if x.dtype.kind == "f" else x ** (1 / 3),
    "power": _power,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": _atan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "erf": special.erf,
    "erfc": special.erfc,
    "erf-inv": special.erf_inv,
    "lgamma": special.lgamma,
    "digamma": special.digamma,
    "polygamma": special.polygamma,
    "zeta": special.zeta,
    "bessel-i1e": special.bessel_i1e,
}


def _leading_zeros(width: int, x: NDArray) -> NDArray:
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | (x >> shift)
    return width - np.bitwise_count(x)


def _shift_arithmetic(width: int, x: NDArray, y: NDArray) -> NDArray:
    signed = (x << 64 - width).astype(np.int64) >> 64 - width
    return signed >> np.minimum(y, width - 1).astype(np.int64)


# Of the width and the operands' bits, as u64.
_BITWISE: dict[str, Function] = {
    "popcnt": lambda width, x: np.bitwise_count(x),
    "count-leading-zeros": _leading_zeros,
    "shift-left": lambda width, x, y: np.where(y < width, x << (y & 63), 0),
    "shift-right-logical": lambda width, x, y: np.where(y < width, x >> (y & 63), 0),
    "shift-right-arithmetic": _shift_arithmetic,
}


def _computed(function: Function, prepare: Callable[[NDArray], NDArray]) -> Meaning:
    return lambda inst, *xs: convert(function(*map(prepare, xs)), inst.dtype)


def _bitwise(function: Function) -> Meaning:
    return lambda inst, *xs: from_bits(
        function(inst.dtype.bits, *(bits_of(x).astype(np.uint64) for x in xs)), inst.dtype
    )


def _compare(inst: Instruction, x: NDArray, y: NDArray) -> NDArray:
    op = inst.op_as(ops.Compare)
    key = total_order_key if op.total_order else native
    return _COMPARISONS[op.direction](key(x), key(y))


def _select(inst: Instruction, choice: NDArray, x: NDArray, y: NDArray) -> NDArray:
    return np.where(choice, x, y)


def _reduce_precision(inst: Instruction, x: NDArray) -> NDArray:
    """Rounds to nearest even, overflows to infinity, and flushes what would be subnormal."""
    op, own = inst.op_as(ops.ReducePrecision), dtype_of(x).finfo
    exponent_bits, mantissa_bits = op.exponent_bits, op.mantissa_bits
    result = x
    if mantissa_bits < own.nmant:
        bits, dropped = bits_of(x).astype(np.uint64), own.nmant - mantissa_bits
        bits = bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)
        result = from_bits(bits >> dropped << dropped, inst.dtype)
    value = widest(result)
    if exponent_bits < own.nexp:
        bias = (1 << exponent_bits - 1) - 1
        value = np.where(np.abs(value) >= 2.0 ** (bias + 1), np.copysign(np.inf, value), value)
        value = np.where(np.abs(value) < 2.0 ** (1 - bias), np.copysign(0, value), value)
    # Without a mantissa there is no NaN.
    return convert(np.where(np.isnan(native(x)), widest(x) if mantissa_bits else np.inf, value), inst.dtype)


def _next_after(inst: Instruction, x: NDArray, y: NDArray) -> NDArray:
    return np.nextafter(x, y)


def _reinterpret(inst: Instruction, x: NDArray) -> NDArray:
    if x.dtype.kind == "c" or inst.dtype.is_complex:
        return x.view(inst.dtype.numpy)
    return from_bits(bits_of(x), inst.dtype)


def _bitcast_convert(inst: Instruction, x: NDArray) -> NDArray:
    """Reinterprets the bits. A wider element is split into narrower ones, the least significant first."""
    source, result = dtype_of(x), inst.dtype
    if source.bits == result.bits:
        return _reinterpret(inst, x)
    if min(source.bits, result.bits) >= 8:
        return np.ascontiguousarray(x).reshape(-1).view(result.numpy).reshape(inst.dims)
    return _from_bit_string(_to_bit_string(x), result).reshape(inst.dims)


def _to_bit_string(x: NDArray) -> NDArray:
    raw = np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8)
    return np.unpackbits(raw, axis=1, count=dtype_of(x).bits, bitorder="little")


def _from_bit_string(bits: NDArray, dtype: DType) -> NDArray:
    raw = np.packbits(bits.reshape(-1, dtype.bits), axis=1, bitorder="little")
    return raw != 0 if dtype is dtypes.PRED else raw.view(dtype.numpy)


MEANINGS: dict[str, Meaning] = {
    **{opcode: _computed(function, native) for opcode, function in _NATIVE.items()},
    **{opcode: _computed(function, widest) for opcode, function in _WIDE.items()},
    **{opcode: _bitwise(function) for opcode, function in _BITWISE.items()},
    "compare": _compare,
    "select": _select,
    "convert": lambda inst, x: convert(x, inst.dtype),
    "reduce-precision": _reduce_precision,
    "next-after": _next_after,
    "reinterpret": _reinterpret,
    "bitcast-convert": _bitcast_convert,
}
