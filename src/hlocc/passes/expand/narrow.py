"""Arithmetic on 8-bit and 4-bit floats and sub-byte integers, which kernels can only move.

A value is decoded from its byte into f32, s8 or u8, computed on, and encoded again.
"""

from typing import NamedTuple

import numpy as np

from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import (
    Array,
    apply,
    iota,
    is_nan,
    make,
    maximum,
    minimum,
    operands_of,
    pack,
    unpack,
    where,
)
from hlocc.ir.dtypes import F32, F64, S8, S32, U8, U32

_CONTRACTIONS = ("dot", "convolution")


class _Format(NamedTuple):
    """Codes are the bytes that stand for values."""

    mantissa: int
    bias: int
    sign: int
    largest: int
    overflow: int  # the code of infinity; failing that of NaN; failing that of the largest value
    nan: int

    @staticmethod
    def of(dtype: DType) -> "_Format":
        info = dtype.finfo
        codes = np.array([info.max, np.inf, np.nan], np.float32).astype(dtype.numpy).view(np.uint8)
        return _Format(info.nmant, 1 - info.minexp, 1 << dtype.bits - 1, *map(int, codes))


def _working_type(dtype: DType) -> DType:
    return dtype if not dtype.is_narrow else F32 if dtype.is_float else S8 if dtype.kind == "signed" else U8


def decode(x: Array) -> Array:
    """Returns the exact value in f32, s8 or u8, from core ops alone."""
    if not x.dtype.is_narrow:
        return x
    if x.dtype.kind == "unsigned":
        return x.bits() & (1 << x.dtype.bits) - 1
    if x.dtype.kind == "signed":
        return apply("shift-right-arithmetic", x.view(S8) << 8 - x.dtype.bits, 8 - x.dtype.bits)
    code = x.bits().astype(U32)
    if x.dtype is dtypes.F8E8M0FNU:
        return where(code.eq(255), np.nan, maximum(code << 23, 1 << 22).view(F32))
    f = _Format.of(x.dtype)
    magnitude = code & f.sign - 1
    normal = ((magnitude << 23 - f.mantissa) + (127 - f.bias << 23)).view(F32)
    value = where(
        magnitude < 1 << f.mantissa, magnitude.astype(F32) * 2.0 ** (1 - f.bias - f.mantissa), normal
    )
    if f.largest < f.sign - 1:
        value = where(magnitude > f.largest, np.nan, value)
    if f.overflow not in (f.nan, f.largest):
        value = where(magnitude.eq(f.overflow), np.inf, value)
    value = (value.bits() | (code & f.sign) << 32 - x.dtype.bits).view(F32)
    return where(code.eq(f.nan), np.nan, value) if f.overflow == f.sign else value


def _encode(x: Array, dtype: DType) -> Array:
    if dtype.is_integer:
        if x.dtype.is_float:
            x = minimum(maximum(x.astype(S32), dtype.integer_range[0]), dtype.integer_range[1])
        return (x.astype(U8) & (1 << dtype.bits) - 1).view(dtype)
    x = x if x.dtype is F64 else x.astype(F32)
    if dtype is dtypes.F8E8M0FNU:
        bits = x.astype(F32).bits()
        code = where(bits <= 1 << 22, 0, (bits + (1 << 22)) >> 23)
        return where(bits - 1 < 0x7F7FFFFF, code, 255).astype(U8).view(dtype)
    f, source, bits = _Format.of(dtype), np.finfo(x.dtype.numpy), abs(x).bits()
    dropped = source.nmant - f.mantissa
    rounded = (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped
    normal = rounded - (1 - source.minexp - f.bias << f.mantissa)
    subnormal = apply("round-nearest-even", abs(x) * 2.0 ** (f.bias - 1 + f.mantissa)).astype(bits.dtype)
    code = where(abs(x) < 2.0 ** (1 - f.bias), subnormal, normal)
    code = where(code > f.largest, f.overflow, code)
    sign = (x.bits() >> x.dtype.bits - dtype.bits) & f.sign
    # Where the code of -0 means NaN, zero has no sign.
    sign = where(code.eq(0), 0, sign) if f.overflow == f.sign else sign
    return (where(is_nan(x), f.nan, code) | sign).astype(U8).view(dtype)


def widen(inst: Instruction) -> Array | None:
    """Rewrites an op that would compute on a narrow type."""
    opcode, results = inst.opcode, inst.shape.leaves()
    if not any(each.dtype.is_narrow for each in [*(x.shape for x in inst.operands), *results]):
        return None
    operands = operands_of(inst)
    if opcode == "convert":
        x = decode(operands[0])
        return _encode(x, inst.dtype) if inst.dtype.is_narrow else x.astype(inst.dtype)
    if opcode == "iota":
        return iota(inst.dims, inst.op_as(ops.Iota).iota_dimension).astype(inst.dtype)
    if opcode in ("reduce", "reduce-window", "scan"):
        promoted = [x.astype(result.dtype) for x, result in zip(operands, results * 2)]
        unchanged = all(x.inst is y.inst for x, y in zip(operands, promoted))
        return None if unchanged else make(inst.op, *promoted)
    if opcode in ("gather", "scatter", "dynamic-slice", "dynamic-update-slice"):
        first = 2 if opcode == "dynamic-update-slice" else 1
        places = range(first, len(operands) - 1 if opcode == "scatter" else len(operands))
        if not any(operands[n].dtype.is_narrow for n in places):
            return None
        return make(inst.op, *(decode(x) if n in places else x for n, x in enumerate(operands)))
    if opcode == "topk":
        values, positions = unpack(make(inst.op, decode(operands[0])))
        return pack([values.astype(operands[0].dtype), positions])
    if opcode in _CONTRACTIONS:
        operands = [_factor(x, other) for x, other in zip(operands, reversed(operands))]
    elif not inst.op.is_elementwise or opcode in ("select", "reinterpret"):
        return None
    elif opcode in ("popcnt", "count-leading-zeros", "shift-right-logical"):
        counted = make(inst.op, *(x.bits() & (1 << x.dtype.bits) - 1 for x in operands))
        padding = 8 - inst.dtype.bits if opcode == "count-leading-zeros" else 0
        return (counted - padding).astype(inst.dtype)
    result = make(inst.op, *map(decode, operands), shape=Shape(_working_type(inst.dtype)))
    return result.astype(inst.dtype)


def _factor(x: Array, other: Array) -> Array:
    """Returns an operand of a product, in a type that matrix units take. bf16 holds every narrow float."""
    if not (x.dtype.is_narrow and x.dtype.is_float):
        return decode(x)
    return x.astype(other.dtype if other.dtype in (F32, F64) else dtypes.BF16)
