"""Sees through conversions, so that a kernel can load the values from before them."""

from hlocc.ir import DType, Instruction, dtypes
from hlocc.kernels.fp8 import FP8, decoded_from
from hlocc.kernels.matmul.select.placement import MOVES

FLOATS = (dtypes.BF16, dtypes.F16, dtypes.F32, dtypes.F64)
# The types that hold every value of a type, the narrowest first.
WIDER = {
    **dict.fromkeys(FP8, FLOATS),
    **dict.fromkeys((dtypes.S8, dtypes.U8), (*FLOATS, dtypes.S32)),
    dtypes.BF16: (dtypes.F32, dtypes.F64),
    dtypes.F16: (dtypes.F32, dtypes.F64),
    dtypes.F32: (dtypes.F64,),
}
# The types that a kernel can round a type to as it loads it.
_NARROWER = {
    dtypes.F64: (dtypes.F32,),
    dtypes.F32: (dtypes.BF16, dtypes.F16),
    dtypes.BF16: (dtypes.F16,),
    dtypes.F16: (dtypes.BF16,),
}


def widening_to(dtype: DType, fp8: tuple[DType, ...]) -> tuple[DType, ...]:
    """The types that a kernel can widen to `dtype` if it decodes these 8-bit floats, and last `dtype` itself."""
    return (*(t for t, wider in WIDER.items() if dtype in wider and (t in fp8 or t not in FP8)), dtype)


def widened_from(x: Instruction) -> Instruction | None:
    if x.opcode == "convert" and x.dtype in WIDER.get(x.operands[0].dtype, ()):
        return x.operands[0]
    return decoded_from(x)


def is_narrowing(x: Instruction) -> bool:
    return x.opcode == "convert" and x.dtype in _NARROWER.get(x.operands[0].dtype, ())


def narrowest_type(x: Instruction) -> DType:
    while earlier := x.operands[0] if x.opcode in MOVES else widened_from(x):
        x = earlier
    return x.dtype
