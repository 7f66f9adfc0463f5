"""Divides a product among the blocks of a GPU or the cores of a CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import ceil, gcd, prod
from typing import NamedTuple

from hlocc.dsl.triton.amd import fits_buffers
from hlocc.intmath import ceil_div, next_power_of_two, round_up
from hlocc.ir import dtypes
from hlocc.kernels.matmul.gpu import gemv, simt
from hlocc.kernels.matmul.plans import CpuGemmPlan, CpuGemvPlan, Gemv, MatrixUnit, Simt, Tiling
from hlocc.kernels.matmul.problem import SIDES, VECTOR_BYTES, Problem
from hlocc.kernels.matmul.select.policy import MAX_THIN_ROWS
from hlocc.kernels.precision import uses_tf32
from hlocc.targets import Target
from hlocc.targets.machine import Machine
from hlocc.targets.tiles import GemmTile


class _Overheads(NamedTuple):
    """What a GEMM costs beside its products, in multiply-adds of one compute unit."""

    lhs_load: int  # an element of an operand
    rhs_load: int
    block_k: int  # starting and finishing a block takes as long as this much of K
    partial_sum: float  # writing one and reading it back
    split_launches: float  # adding up the parts of split-K, less what more blocks hide of the latency


# The largest first. A thread holds at most 128 sums. AMD's are in `targets/tiles.py`.
_SMALL_TILES = (GemmTile(64, 64), GemmTile(64, 16), GemmTile(16, 64))
_TENSOR_CORE_TILES = (
    GemmTile(128, 256, warps=8),
    GemmTile(128, 128, warps=8),
    GemmTile(64, 128),
    *_SMALL_TILES,
)
_TF32_TILES = (
    GemmTile(128, 256, warps=8),
    GemmTile(128, 128, warps=8),
    GemmTile(64, 128),
    GemmTile(64, 64),
    GemmTile(64, 32),
)
_MIN_TILE_SIDE, _MAX_ONE_WARP_SIDE = 16, 32
_MAX_SUMS, _MAX_DEPTH = 1 << 15, 64
_MIN_THIN_COLUMNS, _MIN_THIN_BYTES, _MIN_NARROWED_THIN_BYTES = 512, 1 << 24, 1 << 22
_SIMDS, _LONE_WAVE_SLOWDOWN = 4, 1.25  # a guess: no other wave works while one waits at a barrier
_GROUP_SKEW = 1.5
_MIN_STEPS_PER_SPLIT = 4
_MIN_LIBRARY_K_PER_SPLIT = 512
_MAX_FUSED_SPLITS = 4  # so few parts are summed by the kernel that uses them, at no further launch
_MAX_PARTIAL_SUM_BYTES = 16 << 10
_THREADS_TO_HIDE_LATENCY, _THREADS_TO_SATURATE = 400, 600  # on one compute unit
_LONG_READ_BYTES, _FULL_SPEED_RUN_BYTES = 1 << 20, 256  # of one compute unit
_MIN_BUSY_SHARE, _TAIL_SHARE = 0.85, 0.05  # of the compute units, and of a block's time
_OVERHEADS, _TF32_OVERHEADS = _Overheads(32, 32, 256, 8, 1), _Overheads(64, 16, 64, 8, 0.1)
_SPLITS = (2, 3, 4, 6, 7, 8, 16, 32, 64, 128)


def _blocks(p: Problem, rows: int, columns: int) -> int:
    return p.batches * ceil_div(p.m, rows) * ceil_div(p.n, columns)


def _fills(steps: int, split_k: int) -> bool:
    """Whether the last part of split-K is not empty."""
    return ceil_div(steps, split_k) * (split_k - 1) < steps


def _split_ks(p: Problem, depth: int) -> Iterator[int]:
    steps = ceil_div(p.k, depth)
    yield 1
    yield from (n for n in _SPLITS if steps >= _MIN_STEPS_PER_SPLIT * n and _fills(steps, n))


def is_nvidia_tf32(p: Problem, target: Target) -> bool:
    return target.vendor == "nvidia" and uses_tf32(target, p.operand_type, p.exact)


def _derived_overheads(machine: Machine) -> _Overheads:
    """For a chip on which none were measured, a partial sum costs the traffic of writing and reading it."""
    traffic = machine.seconds(nbytes=2 * dtypes.F32.itemsize)
    return _OVERHEADS._replace(partial_sum=traffic / machine.seconds(multiply_adds=1, units=1))


def _cost(p: Problem, t: Tiling, target: Target) -> float:
    rounds = ceil_div(_blocks(p, t.rows, t.columns) * t.split_k, target.compute_units)
    overheads = _TF32_OVERHEADS if is_nvidia_tf32(p, target) else _OVERHEADS
    if target.vendor == "amd":
        overheads = _derived_overheads(target.machine)
    loads = overheads.lhs_load * t.rows + overheads.rhs_load * t.columns
    per_k = (t.rows * t.columns + loads) * p.operand_type.itemsize / 2
    cost, launches = rounds * per_k * (p.k / t.split_k + overheads.block_k), 0.0
    if target.matrix_unit == "mfma" and rounds * t.warps <= _SIMDS:
        cost *= _LONE_WAVE_SLOWDOWN
    if t.split_k > 1:
        cost, launches = cost + overheads.partial_sum * t.split_k * p.result_size, overheads.split_launches
    return target.machine.seconds(multiply_adds=cost, units=1, launches=launches)


def _max_sums(p: Problem, target: Target, is_heavy: bool) -> int:
    """How many sums a block can hold without spilling."""
    itemsize = p.operand_type.itemsize
    # Unaligned operands pass through registers, each element with an address of its own.
    if itemsize == 8 or any(p.vector_length(side, VECTOR_BYTES) * itemsize < VECTOR_BYTES for side in SIDES):
        return 1 << 12
    matrices = sum(view.is_full for view in p.extras)
    if matrices > 1 and target.vendor == "amd" and target.registers <= 256:
        return 1 << 13
    converts = p.quantized or not (p.lhs.dtype is p.rhs.dtype is p.operand_type)
    return 1 << 14 if is_heavy or converts or (itemsize == 1 and target.vendor == "nvidia") else _MAX_SUMS


def _stage_bytes(p: Problem, rows: int, columns: int, depth: int) -> int:
    """The LDS that one step's tiles take: as they lie in memory, or as they are multiplied if that is wider."""
    lhs, rhs = (max(view.dtype.itemsize, p.operand_type.itemsize) for view in (p.lhs, p.rhs))
    return (rows * lhs + columns * rhs) * depth


def _tiles(p: Problem, target: Target, max_sums: int) -> tuple[GemmTile, ...]:
    """Those whose sums fit the registers."""
    table = target.machine.tiles
    tiles = _TENSOR_CORE_TILES if target.vendor == "nvidia" else (*table.gemm, *_SMALL_TILES)
    if is_nvidia_tf32(p, target) and min(p.m, p.n) > _MAX_ONE_WARP_SIDE:
        tiles = _TF32_TILES
    is_plain = max_sums == _MAX_SUMS and p.operand_type.itemsize == 2 and not (p.extras or p.ragged)
    if is_plain and fits_buffers(target, p.largest_span(split_k=1) * p.sum_type.itemsize):
        whole = (t for t in table.plain_gemm if not (p.m % t.rows or p.n % t.columns or p.k % _MAX_DEPTH))
        return (*whole, *tiles)
    return tuple(tile for tile in tiles if tile.rows * tile.columns <= max_sums)


def _covering(size: int) -> int:
    return max(_MIN_TILE_SIDE, next_power_of_two(size))


@lru_cache(maxsize=1 << 10)
def matrix_unit_tilings(p: Problem, target: Target, is_heavy: bool = False) -> Sequence[MatrixUnit]:
    """All that fit the chip, the best first. A heavy epilogue needs registers beside those of the sums."""
    itemsize, max_sums, tilings = p.operand_type.itemsize, _max_sums(p, target, is_heavy), []
    depth = max((64 if target.matrix_unit == "wmma" else 128) // itemsize, _MIN_TILE_SIDE)
    is_tf32, tiles = is_nvidia_tf32(p, target), _tiles(p, target, max_sums)
    if (side := _covering(max(p.m, p.n))) <= _MAX_ONE_WARP_SIDE:
        tiles, depth = (GemmTile(side, side, warps=1),), max(min(depth, _covering(p.k)), 32 // itemsize)
    depth = gcd(depth, p.segment_length)
    for rows, columns, warps in tiles:
        stage_bytes = _stage_bytes(p, rows, columns, depth)
        if target.vendor == "nvidia":
            # Two blocks on a compute unit hide each other's epilogues.
            stages = 4 if rows * columns < 1 << 14 and 2 * 4 * stage_bytes <= target.lds_bytes else 3
            buffers = stages
        else:
            stages, buffers = 2, 3 if target.family == "cdna4" else 1
        if buffers * stage_bytes <= target.lds_bytes:
            tiling = MatrixUnit(rows=rows, columns=columns, depth=depth, warps=warps, stages=stages)
            splits = (replace(tiling, split_k=n) for n in _split_ks(p, depth))
            tilings += [_with_tf32_stages(p, t, target) if is_tf32 else t for t in splits]
    return [*_thin_tilings(p, target, depth, max_sums), *sorted(tilings, key=lambda t: _cost(p, t, target))]


def _with_tf32_stages(p: Problem, t: MatrixUnit, target: Target) -> MatrixUnit:
    """Four stages, unless with three another block could share the compute unit."""
    fitting = target.lds_bytes // _stage_bytes(p, t.rows, t.columns, t.depth)
    has_company = _blocks(p, t.rows, t.columns) * t.split_k > target.compute_units
    return replace(t, stages=3 if fitting < 4 or (has_company and 6 <= fitting < 12) else 4)


def _thin_tilings(p: Problem, target: Target, depth: int, max_sums: int) -> Iterator[MatrixUnit]:
    """For few rows times large weights, which wait for memory: many blocks with many loads in flight."""
    few, many = sorted((p.m, p.n))
    sides, itemsize = (_covering(few), 64), p.operand_type.itemsize
    weights = p.rhs if p.m <= p.n else p.lhs
    nbytes = p.batches * many * p.k * max(weights.dtype.itemsize, itemsize)
    min_bytes = _MIN_NARROWED_THIN_BYTES if weights.narrowed else _MIN_THIN_BYTES
    if few > MAX_THIN_ROWS or many < _MIN_THIN_COLUMNS or nbytes < min_bytes or prod(sides) > max_sums:
        return
    rows, columns = sides if p.m <= p.n else sides[::-1]
    converts = min(p.lhs.dtype.itemsize, p.rhs.dtype.itemsize) < itemsize
    wanted = (4 if converts else 2) * target.compute_units // _blocks(p, rows, columns)
    split_k = max(n for n in _split_ks(p, depth) if n <= max(min(wanted, 8), 1))
    stages = 2
    if target.vendor == "nvidia":
        fitting = target.lds_bytes // _stage_bytes(p, rows, columns, depth)
        stages = min(3 if converts or weights.narrowed else 5, fitting)
    yield MatrixUnit(rows=rows, columns=columns, depth=depth, warps=4, stages=stages, split_k=split_k)


def side_by_side_tiling(
    p: Problem, count: int, target: Target, is_heavy: bool, *, may_split: bool
) -> MatrixUnit:
    """The best tiling for one launch that computes several like products."""
    tilings = matrix_unit_tilings(p._replace(batch=(count, *p.batch)), target, is_heavy)
    return next(t for t in tilings if may_split or t.split_k == 1)


def grouped_tiling(p: Problem, target: Target, is_heavy: bool) -> MatrixUnit:
    """The best tiling without split-K for groups that are somewhat larger than the mean."""
    if p.ragged == "rows":
        used = min(p.batches, p.m)
        usual = p._replace(batch=(used,), m=min(p.m, ceil(_GROUP_SKEW * p.m / used)), ragged=None)
    else:
        usual = p._replace(k=round_up(ceil_div(p.k, p.batches), _MIN_TILE_SIDE), ragged=None)
    return next(t for t in matrix_unit_tilings(usual, target, is_heavy) if t.split_k == 1)


def simt_tilings(p: Problem, target: Target) -> list[Simt]:
    sides, warps = (64, 32) if p.sum_type is dtypes.F64 else (128, 64, 32), simt.THREADS // target.wave_size
    tilings = (
        Simt(rows=side, columns=side, depth=8 if side == 128 else 16, warps=warps, split_k=split_k)
        for side, split_k in product(sides, _split_ks(p, depth=16))
    )
    return sorted(tilings, key=lambda t: _cost(p, t, target))


def library_split_k(p: Problem, target: Target) -> int:
    """Into how many equal parts to cut K for the library. cuBLASLt splits late or never, above all in f32."""
    if target.vendor == "amd":  # hipBLASLt splits by itself, and keeps its epilogue
        return 1
    tiles = _blocks(p, rows=128, columns=128)
    if p.batch or tiles > target.compute_units // (2 if p.operand_type.itemsize > 2 else 8):
        return 1
    wanted = min(2 * target.compute_units // tiles, p.k // _MIN_LIBRARY_K_PER_SPLIT)
    grain = 8 if 1 in (p.lhs.column, p.rhs.row) else 1  # each part must start aligned
    choices = sorted(range(max(wanted // 3, 4), 2 * wanted), key=lambda parts: abs(parts - wanted))
    return next((parts for parts in choices if wanted >= 4 and p.k % (parts * grain) == 0), 1)


def cpu_gemm_plan(p: Problem) -> CpuGemmPlan:
    """The plan, with split-K if the result is too small to occupy several cores."""
    wanted = 1 if p.segment_length else 16 // _blocks(p, rows=144, columns=64)
    return CpuGemmPlan(split_k=next((n for n in range(wanted, 3, -1) if p.k % n == 0 and p.k >= 512 * n), 1))


def cpu_gemv_plan(p: Problem) -> CpuGemvPlan:
    """The plan. Cores read faster from long stretches of memory, so they share K before the columns."""
    splits = (n for n in (_MAX_FUSED_SPLITS, 2) if p.k % n == 0 and p.k >= 64 * n and p.batches < 4)
    return CpuGemvPlan(split_k=1 if p.segment_length else next(splits, 1))


def _gemv_cost(problems: Sequence[Problem], t: Gemv, target: Target) -> float:
    """The time, from the bytes that one compute unit reads or could have read."""
    p, threads = problems[0], t.warps * target.wave_size
    blocks = t.split_k * sum(_blocks(each, t.rows, t.columns) for each in problems) / target.compute_units
    rounds: float = ceil(blocks)
    run_bytes = (t.columns if p.rhs.column == 1 else min(t.depth, p.k)) * p.rhs.dtype.itemsize
    # Short runs waste part of each burst of memory, and few threads cannot hide its latency.
    waste = (1 + 16 / run_bytes) * max(1, _THREADS_TO_HIDE_LATENCY / (rounds * threads))
    reading = t.k_per_split(p.k) * t.columns * p.rhs.dtype.itemsize
    if blocks * reading >= _LONG_READ_BYTES:
        # Memory is the limit, and the compute units that have more to do get more of it.
        waste = max(1, _FULL_SPEED_RUN_BYTES / run_bytes, _THREADS_TO_SATURATE / (rounds * threads))
        rounds = max(blocks, _MIN_BUSY_SHARE * rounds) + _TAIL_SHARE
    partial_sums = 2 * t.columns * p.m * p.sum_type.itemsize if t.split_k > 1 else 0
    nbytes = rounds * (reading * waste + partial_sums + 24 * threads) + 512 * min(
        t.split_k, _MAX_FUSED_SPLITS
    )
    return target.machine.seconds(nbytes=nbytes, units=1, launches=0 if t.split_k <= _MAX_FUSED_SPLITS else 1)


def gemv_tilings(problems: Sequence[Problem], target: Target) -> list[Gemv]:
    """All that fit the chip, the best first."""
    p, tilings = problems[0], []
    column_bytes = p.m * p.sum_type.itemsize  # of sums
    is_row_major, has_few_sums = p.rhs.column == 1, column_bytes <= 16
    length = min(each.vector_length("rhs", gemv.MAX_VECTOR_LENGTH) for each in problems)
    thread_depth, width = (gcd(p.k, 8 if has_few_sums else 4), length) if is_row_major else (length, 4)
    for threads, across in product((256, 512) if has_few_sums else (256,), (1 << n for n in range(9))):
        columns, depth, warps = across * width, threads // across * thread_depth, threads // target.wave_size
        partials_in_lds = threads // max(across, target.wave_size) if is_row_major else 1
        if partials_in_lds * columns * column_bytes <= _MAX_PARTIAL_SUM_BYTES:
            tilings += [
                Gemv(
                    rows=p.m, columns=columns, depth=depth, warps=warps, thread_columns=width, split_k=split_k
                )
                for split_k in (1, 2, 4, 16, 64, 256)
                if _fills(ceil_div(p.k, depth), split_k)
            ]
    return sorted(tilings, key=lambda t: _gemv_cost(problems, t, target))
