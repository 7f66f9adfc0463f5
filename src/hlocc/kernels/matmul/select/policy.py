"""Which method suits a dot, and what is worth fusing into it. With `cost` and `tiling`, this is all the tuning."""

from math import prod

from hlocc.intmath import ceil_div
from hlocc.ir import DType, dtypes
from hlocc.kernels.matmul.problem import Problem, sum_type
from hlocc.kernels.matmul.select.epilogue import Epilogue
from hlocc.kernels.matmul.select.operands import Sizes
from hlocc.kernels.matmul.select.widening import FLOATS
from hlocc.kernels.precision import has_matrix_unit
from hlocc.targets import Target

MAX_GEMV_ROWS = 8
MAX_MERGED_PRODUCTS = 4
MAX_TWICE_STORED_BYTES = 4 << 20
MAX_TIMED_CHOICES = 10
MAX_THIN_ROWS = 128  # with so few rows, a kernel reads each element of the other operand once
_MIN_GEMV_ELEMENTS, _MIN_GEMV_SIDE = 1 << 14, 32  # of the large operand
_SHORT_K, _LONG_K = 12, 4096
_LARGE_RESULT = 1 << 20  # elements
_MANY_DOTS, _MIN_FUSED_AMONG_MANY = 12, 1 << 19
_MIN_REPEATS = 4  # of a layer, all of which share its kernels
_MAX_LIGHT_EPILOGUE = 8  # instructions
_MAX_TINY_WORK = 1 << 23  # multiply-adds
_MIN_SMALL_MATRICES, _MAX_SMALL_SIDE = 1024, 32
_MIN_THIN_BATCHED, _MIN_BATCHED = 32, 512  # rows or columns of each matrix
_USUAL_TRIPS = 8
_MAX_SHARED_SUMS_PER_UNIT = 1 << 14
_MAX_GROUPS = 2047  # each block adds up the tiles of all
_MAX_GATHERED_GEMVS = 16
_MIN_GATHERED_TILE_ROWS, _TILES_PER_GROUP = 64, 4


def is_thin(sizes: Sizes) -> bool:
    return min(sizes.m, sizes.n) <= MAX_THIN_ROWS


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
    A thin product waits for its weights, so a copy of them would more than double its time.
    """
    if min(p.m, p.n) <= MAX_THIN_ROWS and not (p.rhs if p.m <= p.n else p.lhs).is_strided:
        return True
    is_many_small = p.batches >= _MIN_SMALL_MATRICES and max(p.m, p.n) <= _MAX_SMALL_SIDE
    is_tiny = p.operand_type is dtypes.F32 and p.result_size * p.k <= _MAX_TINY_WORK
    return is_many_small or (is_tiny and is_in_loop and target.vendor == "nvidia")


def has_grouped_kernel(dtype: DType, result: DType, groups: int, target: Target, *, exact: bool) -> bool:
    """Whether one kernel can find each block's group by itself, for operands and a result of these types."""
    is_float = dtype in FLOATS and result in (dtype, sum_type(dtype))
    return (
        is_float
        and 1 < groups <= _MAX_GROUPS
        and (not target.is_gpu or has_matrix_unit(target, dtype, exact))
    )


def suits_grouped_rows(rows: int, columns: int, groups: int) -> bool:
    """Whether that kernel beats a GEMV for each row, which fills the chip better when few rows share weights."""
    return columns > 1 and rows > min(groups, _MAX_GATHERED_GEMVS)


def gathered_tile_rows(rows: int, groups: int) -> int:
    """The height of the tiles that groups are padded to. Low ones waste fewer rows, but read the weights more often."""
    mean = ceil_div(rows, groups)
    return max(min(mean, _MIN_GATHERED_TILE_ROWS), mean // _TILES_PER_GROUP)


def leaves_room(p: Problem, target: Target) -> bool:
    """Whether a GEMM is so small that others like it are best computed in the same launch."""
    return p.result_size <= _MAX_SHARED_SUMS_PER_UNIT * target.compute_units


def runs(repeats: int, *, is_in_loop: bool) -> int:
    """A guess at how often in one call a kernel runs that serves so many dots."""
    return repeats * _USUAL_TRIPS if is_in_loop else repeats


def is_large_weight(sizes: Sizes) -> bool:
    """Whether casting the larger operand in front would take longer than a launch."""
    return prod(sizes.batch) * max(sizes.m, sizes.n) * sizes.k >= _MIN_GEMV_ELEMENTS


def min_batched_side(other_side: int) -> int:
    """How many rows or columns each matrix must keep when outer ones become a batch."""
    return _MIN_THIN_BATCHED if other_side <= MAX_THIN_ROWS else _MIN_BATCHED


def repays_epilogue(p: Problem, dots: int, repeats: int) -> bool:
    """Whether an epilogue is worth one more Triton kernel to compile, among so many dots, `repeats` of its sizes."""
    return dots <= _MANY_DOTS or repeats >= _MIN_REPEATS or p.result_size >= _MIN_FUSED_AMONG_MANY


def is_heavy(epilogue: Epilogue, p: Problem, target: Target) -> bool:
    """Whether an epilogue needs so many registers that the tile must be smaller."""
    is_long = epilogue.function is not None and len(epilogue.function.instructions) > _MAX_LIGHT_EPILOGUE
    burdens = epilogue.matrices() + int(is_long)
    # After a long K the epilogue's time matters little, and Hopper has the registers for a simple one.
    if target.family == "hopper" and p.k >= _LONG_K:
        return burdens + len(epilogue.outputs) > 2
    return burdens > 0
