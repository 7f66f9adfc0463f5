"""How each element type is held in memory and in registers. 16-bit floats are computed in f32."""

import numpy as np

from hlocc.dsl.functions import fma, isnan, opaque, select
from hlocc.dsl.value import Value, constant, map_lanes
from hlocc.dsl.writer import Writer
from hlocc.ir import DType, dtypes
from hlocc.ir.dtypes import BF16, F16, F32, F64, PRED, S8, U8, U16, U32

_QUIET_NAN_BIT = 1 << 22  # of an f32
_VANISHING = 2.0**-60
# NVIDIA rounds two floats into the halves of a word. With zero in the lower half, the word is the rounded f32.
_PAIR_WITH_ZERO = 'call float asm "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f"({0})'


def register_type(dtype: DType) -> DType:
    """The type of a loaded element. Types narrower than 16 bits are only moved, as bytes."""
    if dtype in (BF16, F16):
        return F32
    return (S8 if dtype.kind == "signed" else U8) if dtype.is_narrow else dtype


def storage_type(dtype: DType) -> DType:
    """The type of an element's bits as they lie in memory."""
    return U16 if dtype in (BF16, F16) else U8 if dtype is PRED else register_type(dtype)


def from_storage(raw: Value, dtype: DType) -> Value:
    if dtype is PRED:
        return raw != 0
    if dtype not in (BF16, F16):
        return raw.bitcast(register_type(dtype))
    wide = raw.bitcast(F16).to(F32) if dtype is F16 else (raw.to(U32) << 16).bitcast(F32)
    raw.writer.widened_from[wide.name, dtype] = raw.name
    return wide


def to_storage(value: Value, dtype: DType) -> Value:
    if dtype is PRED:
        return value.to(U8)
    # A copy needs no rounding, and keeps a NaN's bits.
    if bits := value.writer.widened_from.get((value.name, dtype)):
        return Value(value.writer, bits, U16, value.lanes)
    if dtype is BF16 and _rounds_by_fma(value):
        return (_nearest_bf16(value).bitcast(U32) >> 16).to(U16)
    if dtype is F16 or (dtype is BF16 and value.writer.target.is_gpu):
        return value.to(dtype).bitcast(U16)
    if dtype is not BF16:
        return value.bitcast(storage_type(dtype))
    # To nearest even. LLVM would call the C runtime for each element.
    word = value.bitcast(U32)
    return (select(isnan(value), word | _QUIET_NAN_BIT, _carried(word)) >> 16).to(U16)


def _carried(word: Value) -> Value:
    """The bits of an f32 that is no NaN, changed so that their upper half is the nearest bf16, ties to even."""
    return word + ((word >> 16 & 1) + 0x7FFF)


def _rounds_by_fma(value: Value) -> bool:
    target = value.writer.target
    return value.dtype is F32 and target.is_gpu and not target.converts_to_bf16


def _nearest_bf16(value: Value) -> Value:
    """An f32 rounded to a bf16's digits, in four instructions where LLVM takes six.

    The carry may turn a NaN into a number. Adding a vanishing part of the value restores it, and changes no other.
    """
    return fma(value, _VANISHING, (_carried(value.bitcast(U32)) & 0xFFFF0000).bitcast(F32))


def rounded(value: Value, dtype: DType) -> Value:
    """A value as it would be after a trip through memory."""
    if dtype is F16 and value.writer.target.vendor == "amd":
        # LLVM 22 would join a product and this rounding in a `v_fma_mix` that adds +0, so that -0 became +0.
        value = opaque(value)
    is_new_bf16 = dtype is BF16 and (value.name, dtype) not in value.writer.widened_from
    if is_new_bf16 and _rounds_by_fma(value):
        nearest = _nearest_bf16(value)
        value.writer.widened_from[nearest.name, dtype] = (nearest.bitcast(U32) >> 16).to(U16).name
        return nearest
    if is_new_bf16 and value.dtype is F32 and value.writer.target.vendor == "nvidia":
        nearest = map_lanes(lambda lane: lane.derive(_PAIR_WITH_ZERO.format(lane)), value)
        value.writer.widened_from[nearest.name, dtype] = to_storage(value, dtype).name
        return nearest
    return from_storage(to_storage(value, dtype), dtype) if dtype in (BF16, F16) else value


def number_of(bits: int, dtype: DType) -> int | float:
    """What these bits mean. A bf16 is read as the top of an f32, which spares a worker the import of ml_dtypes."""
    if dtype is BF16:
        return number_of(bits << 16, F32)
    return np.array(bits, f"u{dtype.itemsize}").view(dtype.numpy).item()


def from_bits(writer: Writer, bits: int, dtype: DType) -> Value:
    """The constant with these bits, in its register form."""
    if dtype not in (BF16, F16, F32, F64):
        return constant(writer, bits, register_type(dtype))
    number = number_of(bits, dtype)
    if number != number:  # keep the sign and payload of a NaN
        return from_storage(constant(writer, bits, dtypes.unsigned(dtype.bits)), dtype)
    return constant(writer, number, register_type(dtype))
