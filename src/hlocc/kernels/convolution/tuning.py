"""The thresholds and tile sizes that decide how a convolution runs. None of them is needed for a right result."""

from collections.abc import Callable
from dataclasses import replace
from math import gcd

from hlocc.intmath import ceil_div, round_up
from hlocc.ir.convolution import FORWARD, INPUT_GRADIENT, Convolution
from hlocc.ir.dtypes import BF16
from hlocc.kernels.convolution.cpu import MAX_BLOCK_ROWS
from hlocc.kernels.convolution.op import CpuPlan, DepthwisePlan, ImplicitGemmPlan
from hlocc.kernels.microkernel import TILE_ROWS, Tile, bf16_speedup
from hlocc.kernels.precision import uses_tf32
from hlocc.targets import Target

MAX_THIN_GROUP = 8  # channels times features; with no more, a matrix tile would be mostly padding
MAX_STENCIL_TERMS = 49
MIN_CHANNELS = 8  # that a matrix kernel loads well
MIN_EPILOGUE_SIZE = 1 << 19  # elements of a result that repays one more kernel to compile
MAX_EPILOGUE_OPS, MAX_EPILOGUE_ARRAYS = 32, 1  # an array like the result takes as many registers as that
_MIN_TERMS_PER_SPLIT = 512
_CPU_BLOCKS_WANTED = 16
# So many f32 multiply-adds take a CPU as long as storing and packing one element of the patches.
_PATCH_COST = 50
_MAX_PATCH_BYTES = 128 << 20

_MIN_DEPTHWISE_GROUPS = 16
_MIN_DEPTHWISE_TAPS = 9  # with fewer, a stencil is as fast, and fuses with its neighbours
_MAX_UNROLLED_TAPS = 11
_THREADS_TO_FILL_A_UNIT = 512
_MIN_STRIPS_PER_SPLIT = 8


def suits_dot(c: Convolution) -> bool:
    """Whether the patches are the image itself, or are copied from it in place of padding its few channels."""
    is_tiled = all(axis.taps == 1 or (axis.taps, axis.dilation) == (axis.stride, 1) for axis in c.axes)
    is_copied_anyway = c.channels < MIN_CHANNELS and c.features > MAX_THIN_GROUP and c.kind != INPUT_GRADIENT
    return c.groups == 1 and is_tiled and (c.patch == c.channels or is_copied_anyway)


def repays_patches(c: Convolution, target: Target) -> bool:
    """Whether a CPU's instructions for bf16, which only a dot uses, save more than storing the patches costs."""
    is_dense = c.groups == 1 and c.kind != INPUT_GRADIENT  # whose patches would be mostly zeros
    fits = c.pixels * c.patch * BF16.itemsize <= _MAX_PATCH_BYTES
    saved = c.features - c.features / bf16_speedup(target)
    return c.dtype is BF16 and not c.exact and is_dense and fits and saved >= _PATCH_COST


def beats_cudnn(c: Convolution, target: Target) -> bool:
    """Whether the implicit GEMM is the faster: cuDNN needs whole vectors, and loses on a dilated sequence."""
    if target.vendor != "nvidia" or c.dtype.itemsize > (2 if c.exact else 4):
        return False
    vector = 16 // c.dtype.itemsize
    is_ragged = c.groups == 1 and (c.channels < MIN_CHANNELS or c.channels % vector or c.features % vector)
    return bool(is_ragged) or (c.dtype.itemsize == 2 and len(c.axes) == 1 and c.axes[0].dilation > 1)


def suits_depthwise_kernel(c: Convolution) -> bool:
    has_vectors = c.groups >= _MIN_DEPTHWISE_GROUPS and c.groups % 2 == 0
    is_long = c.patch >= _MIN_DEPTHWISE_TAPS if has_vectors else c.patch > MAX_STENCIL_TERMS
    return c.channels == c.features == 1 and is_long


def depthwise_plan(c: Convolution, target: Target) -> DepthwisePlan:
    pieces = ceil_div(c.axes[-1].taps, _MAX_UNROLLED_TAPS)
    taps = ceil_div(c.axes[-1].taps, pieces)
    # A thread holds a line of inputs and of sums, for each of its groups.
    groups = gcd(c.groups, 8 if c.kind == FORWARD and c.dtype.itemsize == 2 and taps <= 7 else 4)
    outputs = 8 if groups == 1 else 4
    threads = c.patch // c.axes[-1].taps * pieces * c.groups // groups
    wanted = 1 if c.kind == FORWARD else _THREADS_TO_FILL_A_UNIT * target.compute_units // threads
    splits = max(1, min(wanted, c.pixels // (outputs * _MIN_STRIPS_PER_SPLIT)))
    return DepthwisePlan(groups=groups, outputs=outputs, taps=taps, splits=splits)


# What autotuning tries. The first is the default.
GemmVariant = Callable[[ImplicitGemmPlan], ImplicitGemmPlan]
GEMM_VARIANTS: tuple[GemmVariant, ...] = (
    lambda plan: plan,
    lambda plan: replace(plan, rows=plan.rows // 2, warps=min(plan.warps, 4)),
    lambda plan: replace(plan, rows=plan.rows * 2, warps=min(plan.warps * 2, 8)),
    lambda plan: replace(plan, columns=max(plan.columns // 2, 16)),
    lambda plan: replace(plan, depth=max(plan.depth // 2, 16)),
    lambda plan: replace(plan, stages=plan.stages - 1 or 2),
)


def implicit_gemm_plan(
    c: Convolution, target: Target, variant: GemmVariant = GEMM_VARIANTS[0]
) -> ImplicitGemmPlan:
    plan = variant(_implicit_gemm_tile(c, target))
    blocks = c.groups * ceil_div(c.rows_and_terms[0], plan.rows) * ceil_div(c.features, plan.columns)
    to_fill = target.compute_units * (8 if plan.warps == 2 else 2)
    wanted = 1 if 4 * blocks > to_fill and c.kind == FORWARD else to_fill // blocks
    return replace(plan, splits=_splits(c, wanted))


def _implicit_gemm_tile(c: Convolution, target: Target) -> ImplicitGemmPlan:
    """One of only a few, since each is a kernel to compile."""
    is_tf32 = uses_tf32(target, c.dtype, c.exact)
    columns = 128 if c.features >= 128 else 64 if c.features > 32 else 32
    depth = 128 // c.dtype.itemsize
    if ("tf32" if is_tf32 else c.dtype.name) not in target.matrix_types:
        return ImplicitGemmPlan(rows=64, columns=min(columns, 64), depth=16, warps=8, stages=1)
    if is_tf32 and target.vendor == "nvidia":
        # With two warps Triton avoids wgmma, which takes TF32 in one orientation only.
        rows, columns = (64, 64) if c.features > 32 else (128, 32) if c.features > 16 else (128, 16)
        return ImplicitGemmPlan(rows=rows, columns=columns, depth=depth, warps=2, stages=3)
    if target.vendor == "nvidia":
        warps, stages = 8 if columns == 128 else 4, 3 if target.lds_bytes < 160 << 10 else 4
        return ImplicitGemmPlan(rows=128, columns=columns, depth=depth, warps=warps, stages=stages)
    if target.matrix_unit == "mfma":
        return ImplicitGemmPlan(rows=128, columns=columns, depth=depth, warps=4, stages=2)
    return ImplicitGemmPlan(rows=128, columns=columns, depth=32, warps=8 if columns == 128 else 4, stages=2)


def cpu_panel_columns(c: Convolution, target: Target) -> int:
    tile = Tile.widest(target, c.sum_type)
    return tile.columns if c.features > 32 else 2 * tile.lanes


def cpu_plan(c: Convolution, columns: int) -> CpuPlan:
    rows, panels = c.rows_and_terms[0], c.groups * c.features // columns
    block_rows = round_up(ceil_div(rows, ceil_div(rows, MAX_BLOCK_ROWS)), TILE_ROWS)
    wanted = _CPU_BLOCKS_WANTED // (panels * ceil_div(rows, block_rows))
    return CpuPlan(rows=block_rows, columns=columns, splits=_splits(c, wanted))


def _splits(c: Convolution, wanted: int) -> int:
    return max(1, min(wanted, c.rows_and_terms[1] // _MIN_TERMS_PER_SPLIT))
