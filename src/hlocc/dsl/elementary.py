"""Division and transcendental functions: the chip's own instruction, vector code, or the math library."""

import math

from hlocc.dsl.functions import copysign, fma, select, sqrt
from hlocc.dsl.intrinsics import BY_VENDOR
from hlocc.dsl.value import Operand, Value, call_pure, intrinsic, map_lanes, promote
from hlocc.dsl.vector_math import VECTOR_FUNCTIONS
from hlocc.ir.dtypes import F32

_C_NAMES = {
    "exponential": "exp",
    "exponential-minus-one": "expm1",
    "log-plus-one": "log1p",
    "sine": "sin",
    "cosine": "cos",
    "power": "pow",
    "remainder": "fmod",
}


def elementary(op: str, *operands: Operand, coarse: bool = False) -> Value:
    """The function with this opcode. A `coarse` result need only be as accurate as a bf16."""
    args = promote(*operands)
    x, target = args[0], args[0].writer.target
    if target.is_gpu and x.dtype is F32:
        vendor = BY_VENDOR[target.vendor]
        instructions = vendor.f32_functions | vendor.coarse_functions if coarse else vendor.f32_functions
        if op == "exponential" and "exp2" in instructions:
            op, args = "exp2", [x * math.log2(math.e)]
        if op in instructions:
            return map_lanes(lambda *lane: lane[0].derive(instructions[op].format(*lane)), *args)
        if op == "tanh" and coarse:
            return map_lanes(_coarse_tanh, x)
    if op == "sqrt":
        return sqrt(x)
    if op == "divide":
        return x / args[1]
    if not target.is_gpu and (op, x.dtype) in VECTOR_FUNCTIONS:
        return VECTOR_FUNCTIONS[op, x.dtype](*args)
    return _from_library(_C_NAMES.get(op, op), args)


def _coarse_tanh(x: Value) -> Value:
    """For AMD, which has no such instruction: good to five digits, from its own `exp2` and reciprocal."""
    grown = intrinsic("amdgcn.exp2", x * (2 * math.log2(math.e)))
    return select(abs(x) < 0.01, x, fma(intrinsic("amdgcn.rcp", grown + 1.0), -2.0, 1.0))


def _from_library(name: str, args: list[Value]) -> Value:
    """A function of the C library, of ocml or of libdevice."""
    x, writer = args[0], args[0].writer
    suffix = "f" if x.dtype is F32 else ""
    if not writer.target.is_gpu:
        return map_lanes(lambda *lane: call_pure(name + suffix, *lane), *args)
    vendor = BY_VENDOR[writer.target.vendor]
    symbol = vendor.library_function.format(name=name, suffix=suffix, bits=x.dtype.bits)
    writer.globals.library_functions[symbol] = None
    result = map_lanes(lambda *lane: call_pure(symbol, *lane), *args)
    return copysign(result, x) if name in vendor.loses_signed_zero else result
