"""Finds where a program widens 8-bit floats, so that a kernel can load their bytes and decode them itself."""

import numpy as np

from hlocc.dsl.triton import element_type
from hlocc.interpreter import evaluate
from hlocc.ir import DType, Instruction, Shape
from hlocc.ir.dtypes import F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ
from hlocc.ir.match import splat_value
from hlocc.ir.ops import ELEMENTWISE
from hlocc.targets import Target

FP8 = (F8E4M3FN, F8E5M2, F8E4M3FNUZ, F8E5M2FNUZ)
_MAX_DECODING = 64  # instructions


def decoded_from(x: Instruction) -> Instruction | None:
    """The 8-bit floats that `x` converts. That is integer arithmetic by now, so it is run on all 256 codes."""
    if x.opcode not in ("convert", "select", "reinterpret") or not x.dtype.is_float or x.dtype.is_narrow:
        return None
    seen, pending, sources = {x}, [x], []
    while pending:
        inst = pending.pop()
        if inst.dtype in FP8:
            sources.append(inst)
        elif splat_value(inst) is None:
            if inst.opcode not in ELEMENTWISE or len(seen) > _MAX_DECODING:
                return None
            pending += [operand for operand in dict.fromkeys(inst.operands) if operand not in seen]
            seen.update(inst.operands)
    if len(sources) != 1:
        return None
    codes = np.arange(256, dtype=np.uint8).view(sources[0].dtype.numpy)
    known = {sources[0]: codes}

    def values(inst: Instruction) -> np.ndarray:
        if inst not in known:
            splat = splat_value(inst)
            small = Instruction(inst.op, Shape(inst.dtype, codes.shape), inst.operands)
            result = evaluate(small, list(map(values, inst.operands))) if splat is None else splat
            known[inst] = np.broadcast_to(result, codes.shape)
        return known[inst]

    with np.errstate(invalid="ignore"):
        is_exact = np.array_equal(values(x).astype(float), codes.astype(float), equal_nan=True)
    return sources[0] if is_exact else None


def loadable_fp8(target: Target) -> tuple[DType, ...]:
    """The types that `decoded` takes on a GPU, and `microkernel.widen` on the CPU."""
    everywhere = (F8E4M3FN, F8E5M2)
    return (*everywhere, F8E4M3FNUZ) if _is_native(F8E4M3FNUZ, target) else everywhere


def decoded(codes: str, dtype: DType, target: Target) -> str:
    """The Triton expression for the values of a tile of bytes."""
    if dtype is F8E5M2:  # the upper byte of an f16
        return _half(f"{codes}.to(tl.uint16) << 8")
    if _is_native(dtype, target):
        return f"{codes}.to({element_type(dtype)}, bitcast=True).to(tl.float32)"
    # With one more bit of exponent, f8e4m3fn is an f16, but for its bias and its NaN.
    number = _half(f"({codes}.to(tl.uint16) & 0x80) << 8 | ({codes}.to(tl.uint16) & 0x7F) << 7")
    return f"tl.where(({codes} & 0x7F) == 0x7F, float('nan'), {number} * 256.0)"


def _half(bits: str) -> str:
    return f"({bits}).to(tl.float16, bitcast=True).to(tl.float32)"


def _is_native(dtype: DType, target: Target) -> bool:
    """On chips with WMMA, Triton's conversion would turn a NaN into a number."""
    return dtype.name in target.matrix_types and target.matrix_unit != "wmma"
