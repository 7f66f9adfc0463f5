"""How each element type is held in memory and in registers. 16-bit floats are computed in f32."""

import numpy as np

from hlocc.codegen.writer import Reg, Writer, integer, real
from hlocc.ir import DType, dtypes

_FLOATS = {dtypes.BF16: "float", dtypes.F16: "float", dtypes.F32: "float", dtypes.F64: "double"}


def register_type(dtype: DType) -> str:
    return "i1" if dtype is dtypes.PRED else _FLOATS.get(dtype) or f"i{8 * dtype.itemsize}"


def memory_type(dtype: DType) -> str:
    return _FLOATS[dtype] if dtype in (dtypes.F32, dtypes.F64) else f"i{8 * dtype.itemsize}"


def constant(w: Writer, bits: int, dtype: DType) -> Reg:
    if dtype not in _FLOATS:
        return integer(bits, register_type(dtype))
    value = np.array(bits, f"u{dtype.itemsize}").view(dtype.numpy)
    if value != value:  # keep the sign and payload of a NaN
        return from_memory(w, w.cast("bitcast", integer(bits, f"i{dtype.bits}"), memory_type(dtype)), dtype)
    return real(float(value), _FLOATS[dtype])


def from_memory(w: Writer, raw: Reg, dtype: DType) -> Reg:
    if dtype is dtypes.PRED:
        return w.binary("icmp ne", raw, 0)
    if dtype is dtypes.BF16:
        return w.cast("bitcast", w.binary("shl", w.resize(raw, "i32"), 16), "float")
    if dtype is dtypes.F16:
        return w.cast("fpext", w.cast("bitcast", raw, "half"), "float")
    return raw


def to_memory(w: Writer, value: Reg, dtype: DType) -> Reg:
    if dtype is dtypes.PRED:
        return w.resize(value, "i8")
    if dtype is dtypes.F16:
        return w.cast("bitcast", w.cast("fptrunc", value, "half"), "i16")
    if dtype is not dtypes.BF16:
        return value
    if w.target.is_gpu:
        return w.cast("bitcast", w.cast("fptrunc", value, "bfloat"), "i16")
    # To nearest even. LLVM would call the C runtime for each element.
    bits = w.cast("bitcast", value, "i32")
    bias = w.binary("add", w.binary("and", w.binary("lshr", bits, 16), 1), 0x7FFF)
    bits = w.select(
        w.binary("fcmp uno", value, value), w.binary("or", bits, 0x400000), w.binary("add", bits, bias)
    )
    return w.resize(w.binary("lshr", bits, 16), "i16")


def opaque(w: Writer, value: Reg) -> Reg:
    """The same float, which LLVM cannot combine with what made it."""
    if w.target.vendor != "amd":
        return w.intrinsic("arithmetic.fence", value)

    # AMD's back end fails on a fence around a value that is the same in every thread.
    def through_assembly(x: Reg) -> Reg:
        return w.pure(f'call {x.type} asm "", "=v,0"({x}) nounwind willreturn memory(none)', x.element)

    return w.each_lane(through_assembly, value)


def rounded(w: Writer, value: Reg, dtype: DType) -> Reg:
    if dtype is dtypes.F16 and w.target.vendor == "amd":
        # LLVM 22 would join a product and this rounding in a `v_fma_mix` that adds +0, so that -0 became +0.
        value = opaque(w, value)
    return from_memory(w, to_memory(w, value, dtype), dtype) if dtype in (dtypes.BF16, dtypes.F16) else value
