"""Triton's names for element types."""

from hlocc.ir import DType, dtypes

HALVES = (dtypes.BF16, dtypes.F16)

# Triton's name for each type, in a signature and in a kernel.
NAMES = {
    dtypes.PRED: ("i8", "int1"),
    dtypes.S8: ("i8", "int8"),
    dtypes.U8: ("u8", "uint8"),
    dtypes.S32: ("i32", "int32"),
    dtypes.U32: ("u32", "uint32"),
    dtypes.S64: ("i64", "int64"),
    dtypes.F8E4M3FN: ("fp8e4nv", "float8e4nv"),
    dtypes.F8E5M2: ("fp8e5", "float8e5"),
    dtypes.F8E4M3FNUZ: ("fp8e4b8", "float8e4b8"),
    dtypes.F8E5M2FNUZ: ("fp8e5b16", "float8e5b16"),
    dtypes.BF16: ("bf16", "bfloat16"),
    dtypes.F16: ("fp16", "float16"),
    dtypes.F32: ("fp32", "float32"),
    dtypes.F64: ("fp64", "float64"),
}


def pointer_type(dtype: DType) -> str:
    return "*" + NAMES[dtype][0]


def element_type(dtype: DType) -> str:
    return "tl." + NAMES[dtype][1]


def register_type(dtype: DType) -> str:
    """The type that an element is computed in: f32 for 16-bit floats, and otherwise its own."""
    return element_type(dtypes.F32 if dtype in HALVES else dtype)
