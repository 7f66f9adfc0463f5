"""Which method suits a dot, and what is worth fusing into it. With `tiling`, this is all the tuning."""

from math import prod

from hlocc.ir import DType, dtypes
from hlocc.kernels.matmul.problem import SIDES, Problem
from hlocc.kernels.matmul.select.epilogue import Epilogue
from hlocc.kernels.matmul.select.operands import Sizes
from hlocc.kernels.precision import has_matrix_unit
from hlocc.targets import Target

MAX_GEMV_ROWS = 8
MAX_MERGED_GEMVS = 4
MAX_TIMED_CHOICES = 10
MAX_THIN_ROWS = 128  # with so few rows, a kernel reads each element of the other operand once
_MIN_GEMV_ELEMENTS, _MIN_GEMV_SIDE = 1 << 14, 32  # of the large operand
_SHORT_K, _LONG_K = 12, 4096
_LARGE_RESULT = 1 << 20  # elements
_MANY_DOTS, _MIN_FUSED_AMONG_MANY = 12, 1 << 19
_MAX_LIGHT_EPILOGUE = 8  # instructions
_MAX_TINY_WORK = 1 << 23  # multiply-adds
_MIN_SMALL_MATRICES, _MAX_SMALL_SIDE = 1024, 32
_MIN_THIN_BATCHED, _MIN_BATCHED = 32, 512  # rows or columns of each matrix
_MIN_COSTLY_COPY_BYTES = 1 << 20
_BYTE_COST = 115  # copying a byte takes as long as this many multiply-adds of 16-bit operands, each way
_LIBRARY_LEAD = 0.2  # how much longer a generated kernel takes


def is_gemv(sizes: Sizes, dtype: DType, target: Target) -> bool:
    """Whether reading the large operand takes longer than plain multiply-adds with the few rows."""
    few, many = sorted((sizes.m, sizes.n))
    is_large = (
        prod(sizes.batch) * many * sizes.k >= _MIN_GEMV_ELEMENTS and min(many, sizes.k) >= _MIN_GEMV_SIDE
    )
    is_narrow = dtype.itemsize <= 2 and has_matrix_unit(target, dtype, exact=True)
    return is_large and few <= (MAX_GEMV_ROWS // 2 if is_narrow else MAX_GEMV_ROWS)


def prefers_reduction(sizes: Sizes, dtype: DType, target: Target) -> bool:
    """Whether a dot that is no GEMV is tiny, or takes longer to store than to compute, and so had better fuse."""
    few, many = sorted((sizes.m, sizes.n))
    is_tiny = few == 1 or few * many < 64 or (many < 16 and sizes.k < _LONG_K) or sizes.k <= 4
    is_shallow = target.is_gpu and dtype is dtypes.F32 and sizes.k <= _SHORT_K and few >= 16
    return is_tiny or (is_shallow and few * many >= _LARGE_RESULT)


def prefers_generated(p: Problem, target: Target, *, is_in_loop: bool) -> bool:
    """Whether our kernel beats the library's by enough to repay compiling it.

    A library's smallest tiles are too large for many small matrices, and cuBLASLt's f32 kernels start slowly.
    """
    is_many_small = p.batches >= _MIN_SMALL_MATRICES and max(p.m, p.n) <= _MAX_SMALL_SIDE
    is_tiny = p.operand_type is dtypes.F32 and p.result_size * p.k <= _MAX_TINY_WORK
    is_slow = is_many_small or (is_tiny and is_in_loop and target.vendor == "nvidia")
    return is_slow and has_matrix_unit(target, p.operand_type, p.exact)


def prefers_in_place(p: Problem) -> bool:
    """Whether the copies that the library would need take longer than it saves."""
    arrays = [(p.view(side), prod(p.dims(side))) for side in SIDES]
    if min(p.m, p.n) <= MAX_THIN_ROWS and not max(arrays, key=lambda pair: pair[1])[0].is_strided:
        return True
    arrays += [(view, p.result_size) for view in (p.result, *p.extras) if view.row and view.column]
    copied = sum(size * view.dtype.itemsize for view, size in arrays if not view.is_strided)
    work = p.result_size * p.k * p.operand_type.itemsize / 2
    return copied >= _MIN_COSTLY_COPY_BYTES and 2 * copied * _BYTE_COST > _LIBRARY_LEAD * work


def is_large_weight(sizes: Sizes) -> bool:
    """Whether casting the larger operand in front would take longer than a launch."""
    return prod(sizes.batch) * max(sizes.m, sizes.n) * sizes.k >= _MIN_GEMV_ELEMENTS


def min_batched_side(other_side: int) -> int:
    """How many rows or columns each matrix must keep when outer ones become a batch."""
    return _MIN_THIN_BATCHED if other_side <= MAX_THIN_ROWS else _MIN_BATCHED


def repays_epilogue(p: Problem, dots: int) -> bool:
    """Whether an epilogue is worth one more Triton kernel to compile, in a computation with so many dots."""
    return dots <= _MANY_DOTS or p.result_size >= _MIN_FUSED_AMONG_MANY


def is_heavy(epilogue: Epilogue, p: Problem, target: Target) -> bool:
    """Whether an epilogue needs so many registers that the tile must be smaller."""
    is_long = epilogue.function is not None and len(epilogue.function.instructions) > _MAX_LIGHT_EPILOGUE
    burdens = epilogue.matrices() + int(is_long)
    # After a long K the epilogue's time matters little, and Hopper has the registers for a simple one.
    if target.family == "hopper" and p.k >= _LONG_K:
        return burdens + len(epilogue.outputs) > 2
    return burdens > 0
