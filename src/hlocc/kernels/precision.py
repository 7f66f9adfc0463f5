"""When a product of f32 operands is computed in TF32. Matmul, attention and convolution all ask here."""

from hlocc.ir import DType, dtypes
from hlocc.targets import Target

# A matrix unit truncates f32 to TF32. Scaled by this first, values lose as much as they gain on average, and those
# that TF32 holds stay as they are.
TF32_UNBIASING = 1 + 0.72 * 2**-11


def uses_tf32(target: Target, dtype: DType, exact: bool) -> bool:
    """Whether operands of this type are shortened to TF32, as XLA's are on NVIDIA at the default precision."""
    return dtype is dtypes.F32 and not exact and "tf32" in target.matrix_types


def has_matrix_unit(target: Target, dtype: DType, exact: bool) -> bool:
    """Whether the chip's matrix unit multiplies operands of this type."""
    return uses_tf32(target, dtype, exact) or dtype.name in target.matrix_types


def dot_precision(target: Target, exact: bool) -> str:
    """Triton's `input_precision` for f32 operands."""
    return "tf32" if uses_tf32(target, dtypes.F32, exact) else "ieee"
