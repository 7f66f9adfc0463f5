"""Sees through conversions that lose nothing, so that a kernel can load the narrow values themselves."""

import numpy as np

from hlocc.interpreter import evaluate
from hlocc.ir import DType, Instruction, Shape, dtypes
from hlocc.ir.match import splat_value
from hlocc.ir.ops import ELEMENTWISE
from hlocc.kernels.matmul.select.placement import MOVES

FLOATS = (dtypes.BF16, dtypes.F16, dtypes.F32, dtypes.F64)
FP8 = (dtypes.F8E4M3FN, dtypes.F8E5M2, dtypes.F8E4M3FNUZ, dtypes.F8E5M2FNUZ)
# The types that hold every value of a type, the narrowest first.
WIDER = {
    **dict.fromkeys(FP8, FLOATS),
    **dict.fromkeys((dtypes.S8, dtypes.U8), (*FLOATS, dtypes.S32)),
    dtypes.BF16: (dtypes.F32, dtypes.F64),
    dtypes.F16: (dtypes.F32, dtypes.F64),
    dtypes.F32: (dtypes.F64,),
}
_MAX_DECODING = 64  # instructions


def widening_to(dtype: DType, fp8: tuple[DType, ...]) -> tuple[DType, ...]:
    """The types that a kernel can widen to `dtype` if it decodes these 8-bit floats, and last `dtype` itself."""
    return (*(t for t, wider in WIDER.items() if dtype in wider and (t in fp8 or t not in FP8)), dtype)


def widened_from(x: Instruction) -> Instruction | None:
    if x.opcode not in ("convert", "select", "reinterpret"):
        return None
    if x.opcode == "convert" and x.dtype in WIDER.get(x.operands[0].dtype, ()):
        return x.operands[0]
    return _decoded_from(x) if x.dtype in FLOATS else None


def narrowest_type(x: Instruction) -> DType:
    while earlier := x.operands[0] if x.opcode in MOVES else widened_from(x):
        x = earlier
    return x.dtype


def _decoded_from(x: Instruction) -> Instruction | None:
    """The 8-bit floats that `x` converts. That is integer arithmetic by now, so it is run on all 256 codes."""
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
