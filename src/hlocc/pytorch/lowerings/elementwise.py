"""Pointwise ops. Operands are promoted to the result's type, and 16-bit floats are computed in f32."""

import functools
import math
from collections.abc import Callable
from typing import Any

from hlocc.errors import UnsupportedError
from hlocc.ir import DType, array, dtypes, ops
from hlocc.ir.array import Array, apply, exp, is_nan, maximum, minimum, where
from hlocc.passes.rounding import mark_rounded
from hlocc.pytorch.lowerings.table import Call, Number, Operand, cast, common_type, lowers, working_type

_GELU_CUBIC = 0.044715
_GELU_SCALE = math.sqrt(2 / math.pi)
# A minimax polynomial for log(P(X > t)) up to t = 5.6, highest power first. It keeps falling from there.
_LOG_OF_NORMAL_TAIL = (
    *(-1.217322e-06, 4.1653623e-05, -0.00063706617, 0.0058668641),
    *(-0.037340791, -0.31784607, -0.79795901, -0.69314718),
)

_OPCODES = {
    **{name: name for name in "sqrt rsqrt tan asin acos atan sinh cosh asinh acosh atanh".split()},
    **{name: name for name in "log log2 exp2 erf erfc lgamma atan2 maximum minimum".split()},
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
    "sin": "sine",
    "cos": "cosine",
    "sigmoid": "logistic",
    "erfinv": "erf-inv",
    "neg": "negate",
    "mul": "multiply",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "not",
    "bitwise_left_shift __lshift__": "shift-left",
    "prims.fma": "fma",
}


def _promoted(x: Operand, dtype: DType) -> Array:
    """Numbers and tensors of rank 0 go straight to the working type, and so keep their digits."""
    is_scalar = not isinstance(x, Array) or not x.rank
    return cast(x if is_scalar else cast(x, dtype), working_type(dtype))


def pointwise(names: str) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """Lowers ops by a formula whose positional operands are arrays of the working type, or None."""

    def register(formula: Callable[..., Array]) -> Callable[..., Array]:
        @lowers(names)
        def lowering(call: Call, *operands: Operand | None, **keywords: Any) -> Array:
            dtype = call.out.dtype
            return formula(*(None if x is None else _promoted(x, dtype) for x in operands), **keywords)

        return formula

    return register


for _names, _opcode in _OPCODES.items():
    pointwise(_names)(functools.partial(apply, _opcode))


def _scaled(x: Array, factor: Number) -> Array:
    return x if factor == 1 else x * factor


@pointwise("add")
def add(x: Array, y: Array, alpha: Array | Number = 1) -> Array:
    return x + (y * alpha if isinstance(alpha, Array) else _scaled(y, alpha))


@pointwise("sub")
def sub(x: Array, y: Array, alpha: Array | Number = 1) -> Array:
    return x - (y * alpha if isinstance(alpha, Array) else _scaled(y, alpha))


@pointwise("addcmul")
def addcmul(x: Array, y: Array, z: Array, value: Operand = 1) -> Array:
    return x + y * cast(value, x.dtype) * z


@pointwise("addcdiv")
def addcdiv(x: Array, y: Array, z: Array, value: Operand = 1) -> Array:
    return x + y * cast(value, x.dtype) / z


@pointwise("lerp")
def lerp(start: Array, end: Array, weight: Array) -> Array:
    """Starts from the nearer end, so that weights of 0 and 1 are exact."""
    step = end - start
    return where(abs(weight) < 0.5, start + weight * step, end - (1 - weight) * step)


@pointwise("square")  # it comes from arithmetic on dynamic sizes, after the decompositions
def square(x: Array) -> Array:
    return x * x


@pointwise("reciprocal")
def reciprocal(x: Array) -> Array:
    return 1 / x


@lowers("tanh")
def tanh(call: Call, x: Array) -> Array:
    """It stays in bf16, for which a GPU has a faster instruction."""
    result = apply("tanh", x if x.dtype is dtypes.BF16 else _promoted(x, call.out.dtype))
    mark_rounded([result.inst])
    return result


@pointwise("log10")
def log10(x: Array) -> Array:
    return array.log(x) * (1 / math.log(10))


@pointwise("digamma")
def digamma(x: Array) -> Array:
    return where(x.eq(0), -1 / x, apply("digamma", x))


@lowers("abs")
def absolute(call: Call, x: Array) -> Array:
    return x if x.dtype.kind in ("pred", "unsigned") else abs(x)


@pointwise("sign")
def sign(x: Array) -> Array:
    """Unlike the IR's, it gives 0 for a NaN."""
    return x if x.dtype is dtypes.PRED else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


@lowers("angle")
def angle(call: Call, x: Array) -> Array:
    if x.dtype.is_complex:
        return array.atan2(x.imag, x.real)
    x = _promoted(x, call.out.dtype)
    return where(is_nan(x), x, (x < 0).astype(x.dtype) * math.pi)


@lowers("signbit")
def signbit(call: Call, x: Array) -> Array:
    return (x.view(dtypes.signed(x.dtype.bits)) if x.dtype.is_float else x) < 0


@pointwise("copysign")
def copysign(x: Array, y: Array) -> Array:
    return array.copysign(x, y)


@lowers("nextafter")
def nextafter(call: Call, x: Array, y: Array) -> Array:
    return apply("next-after", cast(x, call.out.dtype), cast(y, call.out.dtype))


@pointwise("floor")
def floor(x: Array) -> Array:
    return array.floor(x) if x.dtype.is_float else x


@pointwise("ceil")
def ceil(x: Array) -> Array:
    return apply("ceil", x) if x.dtype.is_float else x


@pointwise("trunc")
def trunc(x: Array) -> Array:
    return where(x < 0, ceil(x), floor(x))


@pointwise("round")
def round_(x: Array, *, decimals: int = 0) -> Array:
    if not x.dtype.is_float:
        return x
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return apply("round-nearest-even", x / scale) * scale
    return apply("round-nearest-even", x * scale) / scale


def _divisor(call: Call, y: Operand) -> Array:
    """On the CPU, as in eager mode, an integer division by zero is an error."""
    divisor = _promoted(y, call.out.dtype)
    if divisor.dtype.is_integer and call.is_on_cpu and (isinstance(y, Array) or y == 0):
        call.require(divisor.ne(0), RuntimeError, "ZeroDivisionError")
    return divisor


def _rounds_up(rest: Array, divisor: Array) -> Array:
    """Where a division that truncates, and leaves `rest`, gives more than one that floors."""
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


@lowers("div true_divide")  # the second comes as `square` does
def div(call: Call, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Array:
    x, y = _promoted(x, call.out.dtype), _divisor(call, y)
    if rounding_mode is None:
        return x / y
    if rounding_mode == "trunc":
        return trunc(x / y)
    rest = x % y
    correction = _rounds_up(rest, y).astype(x.dtype)
    if x.dtype.is_integer:
        return x / y - correction
    quotient = apply("round-nearest-even", (x - rest) / y - correction)
    return where(y.eq(0), x / y, where(quotient.eq(0), array.copysign(quotient, x / y), quotient))


@lowers("fmod")
def fmod(call: Call, x: Operand, y: Operand) -> Array:
    return _promoted(x, call.out.dtype) % _divisor(call, y)


@lowers("remainder")
def remainder(call: Call, x: Operand, y: Operand) -> Array:
    y = _divisor(call, y)
    rest = _promoted(x, call.out.dtype) % y
    return where(_rounds_up(rest, y), rest + y, rest)


_POWERS: dict[Number, Callable[[Array], Array]] = {
    0.5: array.sqrt,
    -0.5: array.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@lowers("pow")
def power(call: Call, x: Operand, y: Operand) -> Array:
    base = _promoted(x, call.out.dtype)
    if base.dtype is dtypes.PRED:
        return base | ~cast(y, dtypes.PRED)
    if not isinstance(y, Array) and y in _POWERS and base.dtype.is_float:
        return _POWERS[y](base)
    return base ** _promoted(y, call.out.dtype)


@pointwise("bitwise_right_shift __rshift__")
def right_shift(x: Array, count: Array) -> Array:
    return apply("shift-right-arithmetic", x, count) if x.dtype.kind == "signed" else x >> count


@pointwise("clamp")
def clamp(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@pointwise("fmax")
def fmax(x: Array, y: Array) -> Array:
    return where(is_nan(y) | (x > y), x, y)


@pointwise("fmin")
def fmin(x: Array, y: Array) -> Array:
    return where(is_nan(y) | (x < y), x, y)


# Activations and their gradients


@pointwise("relu")
def relu(x: Array) -> Array:
    return maximum(x, 0)


@pointwise("silu")
def silu(x: Array) -> Array:
    return x * apply("logistic", x)


@pointwise("silu_backward")
def silu_backward(gradient: Array, x: Array) -> Array:
    sigmoid = apply("logistic", x)
    return gradient * sigmoid * (1 + x * (1 - sigmoid))


def _gelu_tanh(x: Array) -> Array:
    return apply("tanh", _GELU_SCALE * (x + _GELU_CUBIC * (x * x * x)))


def _normal_cdf(x: Array, result_type: DType) -> Array:
    """For a 16-bit result it takes fewer instructions than `erf`, and has five digits even in the tail."""
    if result_type.bits > 16:
        return 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))
    first, *others = _LOG_OF_NORMAL_TAIL
    distance, exponent = abs(x), cast(first, x.dtype)
    for coefficient in others:
        exponent = exponent * distance + coefficient
    tail = exp(exponent)
    return where(x < 0, tail, 1 - tail)


@lowers("gelu")
def gelu(call: Call, x: Array, *, approximate: str = "none") -> Array:
    x = _promoted(x, call.out.dtype)
    return x * (0.5 * (1 + _gelu_tanh(x)) if approximate == "tanh" else _normal_cdf(x, call.out.dtype))


@lowers("gelu_backward")
def gelu_backward(call: Call, gradient: Array, x: Array, *, approximate: str = "none") -> Array:
    gradient, x = (_promoted(y, call.out.dtype) for y in (gradient, x))
    if approximate != "tanh":
        return gradient * (_normal_cdf(x, call.out.dtype) + x * exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)
    tanh, slope = _gelu_tanh(x), _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    return gradient * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * slope)


@pointwise("tanh_backward")
def tanh_backward(gradient: Array, y: Array) -> Array:
    return gradient * (1 - y * y).conj()


@pointwise("sigmoid_backward")
def sigmoid_backward(gradient: Array, y: Array) -> Array:
    return gradient * ((1 - y) * y).conj()


# Comparisons and logic


def _compare(direction: ops.Direction, call: Call, x: Operand, y: Operand) -> Array:
    dtype = common_type(x, y)
    return apply(ops.Compare(direction), cast(x, dtype), cast(y, dtype))


def _logical(opcode: str, call: Call, *operands: Array) -> Array:
    return apply(opcode, *(cast(x, dtypes.PRED) for x in operands))


for _direction in ("EQ", "NE", "LT", "LE", "GT", "GE"):
    lowers(_direction.lower())(functools.partial(_compare, _direction))
for _opcode in ("and", "or", "xor", "not"):
    lowers(f"logical_{_opcode}")(functools.partial(_logical, _opcode))


@lowers("isnan")
def isnan(call: Call, x: Array) -> Array:
    return is_nan(x)


@lowers("isinf")
def isinf(call: Call, x: Array) -> Array:
    if x.dtype.is_float or x.dtype.is_complex:
        return array.is_inf(x.real) | array.is_inf(x.imag)
    return array.full(x.dims, False, dtypes.PRED)


@lowers("where")
def where_(call: Call, condition: Array, x: Operand, y: Operand) -> Array:
    return where(cast(condition, dtypes.PRED), cast(x, call.out.dtype), cast(y, call.out.dtype))


# Complex numbers


@lowers("complex")
def complex_(call: Call, real: Array, imag: Array) -> Array:
    return array.complex_(real, imag)


@lowers("polar")
def polar(call: Call, radius: Array, angle: Array) -> Array:
    return array.complex_(radius * array.cos(angle), radius * array.sin(angle))


@pointwise("hypot")
def hypot(x: Array, y: Array) -> Array:
    return abs(array.complex_(x, y))


@lowers("_conj _conj_physical")
def conj(call: Call, x: Array) -> Array:
    return x.conj()


@lowers("view_as_real")
def view_as_real(call: Call, x: Array) -> Array:
    return array.stack([x.real, x.imag])


@lowers("view_as_complex")
def view_as_complex(call: Call, x: Array) -> Array:
    return array.complex_(x[..., 0], x[..., 1])


# Assertions


@lowers("_assert_async")
def assert_async(call: Call, holds: Array, message: str = "an assertion failed") -> None:
    call.require(cast(holds, dtypes.PRED), RuntimeError, message)


@lowers("_assert_scalar")
def assert_scalar(call: Call, holds: bool, message: str) -> None:
    if not holds:
        raise UnsupportedError(f"its condition is false: {message}")


@lowers("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def checked_when_traced(call: Call, *_: Any, **__: Any) -> None:
    return None
