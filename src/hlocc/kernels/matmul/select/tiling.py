"""Divides a product among the blocks of a GPU or the cores of a CPU."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd, prod

from hlocc.ir import DType, dtypes
from hlocc.kernels.matmul.problem import Problem, Tiling
from hlocc.targets import Target

MOST_STREAMED_ROWS = 8
_MOST_FUSED_SPLITS = 4  # so few parts are summed by the kernel that uses them, at no further launch
_MOST_PARTIAL_SUM_BYTES = 16 << 10
_LANES_TO_HIDE_LATENCY = 400  # on one compute unit

# Rows, columns and waves, the largest first. A lane holds at most 128 sums, or 64 on AMD's chips.
_TILES = {
    "mma": ((128, 256, 8), (128, 128, 8), (64, 128, 4), (64, 64, 4), (64, 16, 4), (16, 64, 4)),
    "mfma": ((256, 128, 8), (128, 128, 4), (64, 64, 4), (64, 16, 4), (16, 64, 4)),
    "wmma": ((128, 128, 8), (128, 64, 8), (64, 64, 4), (64, 16, 4), (16, 64, 4)),
}
_LARGEST_FOR_ONE_WAVE = 32  # rows and columns
_MOST_THIN_ROWS, _FEWEST_THIN_WEIGHTS = 128, 1 << 23
_SHORTEST_LIBRARY_PART = 512
# The cost model counts multiply-adds of one compute unit.
_LOAD_COST = 32  # of an element of a factor
_BLOCK_TERMS = 256  # starting and finishing a block takes as long as this many terms of its sums
_LAUNCH_COST = 1e7
_PARTIAL_SUM_COST = 12  # of writing one and reading it back


def has_matrix_unit(target: Target, dtype: DType, exact: bool) -> bool:
    shortened = dtype is dtypes.F32 and not exact and "tf32" in target.matrix_types
    return shortened or dtype.name in target.matrix_types


def _blocks(problem: Problem, rows: int, columns: int) -> int:
    return problem.batches * -(-problem.m // rows) * -(-problem.n // columns)


def _fills(steps: int, splits: int) -> bool:
    """Whether the last part of a split sum is not empty."""
    return -(-steps // splits) * (splits - 1) < steps


def _splits(problem: Problem, depth: int) -> Iterator[int]:
    """Each part is at least four steps long."""
    steps = -(-problem.k // depth)
    yield 1
    for splits in (2, 3, 4, 6, 8, 16, 32, 64, 128):
        if steps >= 4 * splits and _fills(steps, splits):
            yield splits


def _cost(problem: Problem, tiling: Tiling, target: Target) -> float:
    rows, columns, splits = tiling.rows, tiling.columns, tiling.splits
    rounds = -(-_blocks(problem, rows, columns) * splits // target.compute_units)
    term = (rows * columns + _LOAD_COST * (rows + columns)) * problem.factor_type.itemsize / 2
    cost = rounds * term * (problem.k / splits + _BLOCK_TERMS)
    partial_sums = splits * problem.batches * problem.m * problem.n
    return cost if splits == 1 else cost + _LAUNCH_COST + _PARTIAL_SUM_COST * partial_sums


def _most_sums(problem: Problem, target: Target, is_heavy: bool) -> int:
    """In one block, such that nothing spills."""
    itemsize = problem.factor_type.itemsize
    # Unaligned factors pass through registers, each element with an address of its own.
    if itemsize == 8 or any(vector_length(problem, side, 16) * itemsize < 16 for side in range(2)):
        return 1 << 12
    matrices = sum(bool(view.row and view.column) for view in problem.extras)
    if matrices > 1 and target.vendor == "amd" and target.registers <= 256:
        return 1 << 13
    converts = problem.quantized is not None or not (
        problem.lhs.dtype is problem.rhs.dtype is problem.factor_type
    )
    return 1 << 14 if is_heavy or converts or (itemsize == 1 and target.vendor == "nvidia") else 1 << 15


def _covering(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def matrix_unit_tilings(problem: Problem, target: Target, is_heavy: bool = False) -> list[Tiling]:
    """All that fit the chip, the best first. A heavy epilogue needs registers beside those of the sums."""
    itemsize, most_sums, tilings = problem.factor_type.itemsize, _most_sums(problem, target, is_heavy), []
    depth = max((64 if target.matrix_unit == "wmma" else 128) // itemsize, 16)
    tiles = list(_TILES[target.matrix_unit])
    if (side := _covering(max(problem.m, problem.n))) <= _LARGEST_FOR_ONE_WAVE:
        tiles, depth = [(side, side, 1)], max(min(depth, _covering(problem.k)), 32 // itemsize)
    for rows, columns, waves in tiles:
        stage_bytes = (rows + columns) * depth * itemsize
        if target.vendor == "nvidia":
            # Two blocks on a compute unit hide each other's epilogues.
            share = target.lds_bytes // (1 if rows * columns > 1 << 14 else 2)
            stages = max(min(share // stage_bytes, 4), 3) if rows * columns < 1 << 14 else 3
            fits = stages * stage_bytes <= target.lds_bytes
        else:
            stages, fits = 2, stage_bytes * (3 if target.family == "cdna4" else 1) <= target.lds_bytes
        if fits and rows * columns <= most_sums:
            tilings += [Tiling(rows, columns, depth, waves, stages, s) for s in _splits(problem, depth)]
    tilings.sort(key=lambda tiling: _cost(problem, tiling, target))
    return [*_thin_tiling(problem, target, depth, most_sums), *tilings]


def _thin_tiling(problem: Problem, target: Target, depth: int, most_sums: int) -> list[Tiling]:
    """Few rows times large weights wait for memory, so they need many blocks with many loads in flight."""
    few, many = sorted((problem.m, problem.n))
    sides, itemsize = (_covering(few), 64), problem.factor_type.itemsize
    if (
        few > _MOST_THIN_ROWS
        or many < 1024
        or many * problem.k < _FEWEST_THIN_WEIGHTS
        or prod(sides) > most_sums
    ):
        return []
    rows, columns = sides if problem.m <= problem.n else sides[::-1]
    converts = min(problem.lhs.dtype.itemsize, problem.rhs.dtype.itemsize) < itemsize
    wanted = (4 if converts else 2) * target.compute_units // _blocks(problem, rows, columns)
    splits = max(n for n in _splits(problem, depth) if n <= max(min(wanted, 8), 1))
    stages = 2
    if target.vendor == "nvidia":
        stages = 3 if converts else min(5, target.lds_bytes // (sum(sides) * depth * itemsize))
    return [Tiling(rows, columns, depth, 4, stages, splits)]


def library_splits(problem: Problem, target: Target) -> int:
    """cuBLASLt splits a long sum late or never, above all in f32, so it gets equal parts as a batch."""
    tiles = _blocks(problem, 128, 128)
    most_tiles = target.compute_units // (2 if problem.factor_type.itemsize > 2 else 8)
    if problem.batch or tiles > most_tiles:
        return 1
    wanted = min(2 * target.compute_units // tiles, problem.k // _SHORTEST_LIBRARY_PART)
    grain = 8 if 1 in (problem.lhs.column, problem.rhs.row) else 1  # each part must start aligned
    choices = sorted(range(max(wanted // 3, 4), 2 * wanted), key=lambda parts: abs(parts - wanted))
    return next((parts for parts in choices if wanted >= 4 and problem.k % (parts * grain) == 0), 1)


def cpu_tile_vectors(target: Target) -> int:
    """The width of the CPU's tile of sums."""
    return 4 if target.registers >= 32 else 2


def cpu_splits(problem: Problem) -> int:
    """A result too small to occupy several cores is summed in equal parts."""
    wanted = 16 // _blocks(problem, 144, 64)
    return next((n for n in range(wanted, 3, -1) if problem.k % n == 0 and problem.k >= 512 * n), 1)


def cpu_streaming_splits(problem: Problem) -> int:
    """Cores read faster from long stretches of memory, so they share the terms before the columns."""
    if problem.batches >= 4:
        return 1
    return next((n for n in (_MOST_FUSED_SPLITS, 2) if problem.k % n == 0 and problem.k >= 64 * n), 1)


def lane_tilings(problem: Problem, target: Target) -> list[Tiling]:
    """For plain multiply-adds, on 16 x 16 lanes."""
    sides = (64, 32) if problem.sum_type is dtypes.F64 else (128, 64, 32)
    waves = 256 // target.wave_size
    tilings = [Tiling(s, s, 8 if s == 128 else 16, waves, 1, n) for s in sides for n in _splits(problem, 16)]
    return sorted(tilings, key=lambda tiling: _cost(problem, tiling, target))


def vector_length(problem: Problem, side: int, most: int) -> int:
    """How many neighbours in memory of the left or right factor can always be loaded together."""
    view, rows, columns = ((problem.lhs, problem.m, problem.k), (problem.rhs, problem.k, problem.n))[side]
    if 1 not in (view.row, view.column):
        return 1
    extent, pitch = (columns, view.row) if view.column == 1 else (rows, view.column)
    moves = [stride for _, _, stride in problem.starts] if side else []
    return gcd(most, 16 // view.dtype.itemsize, extent, pitch, view.offset, *view.batch, *moves)


def lane_share(problems: Sequence[Problem]) -> tuple[int, int]:
    """The terms and columns of the right factor that a lane of a streaming kernel takes at each step."""
    length = min(vector_length(problem, 1, 8) for problem in problems)
    terms = 8 if problems[0].m * problems[0].sum_type.itemsize <= 16 else 4
    return (gcd(problems[0].k, terms), length) if problems[0].rhs.column == 1 else (length, 4)


def _partial_sum_bytes(problem: Problem, tiling: Tiling, across: int, target: Target) -> int:
    """What the waves of a streaming block exchange through LDS."""
    lanes = tiling.waves * target.wave_size
    parts = lanes // max(across, target.wave_size) if problem.rhs.column == 1 else 1
    return parts * tiling.rows * tiling.columns * problem.sum_type.itemsize


def _streaming_cost(problems: Sequence[Problem], tiling: Tiling, target: Target) -> float:
    """In bytes that one compute unit could have read."""
    first, lanes = problems[0], tiling.waves * target.wave_size
    itemsize, steps = first.rhs.dtype.itemsize, -(-first.k // (tiling.depth * tiling.splits))
    blocks = tiling.splits * sum(_blocks(problem, tiling.rows, tiling.columns) for problem in problems)
    rounds = -(-blocks // target.compute_units)
    run_bytes = (tiling.columns if first.rhs.column == 1 else min(tiling.depth, first.k)) * itemsize
    # Short runs waste part of each burst of memory, and few lanes cannot hide its latency.
    waste = (1 + 16 / run_bytes) * max(1, _LANES_TO_HIDE_LATENCY / (rounds * lanes))
    reading = steps * tiling.depth * tiling.columns * itemsize * waste
    adding = 512 * tiling.splits if tiling.splits <= _MOST_FUSED_SPLITS else 65536
    return rounds * (reading + 24 * lanes) + adding


def streaming_tilings(problems: Sequence[Problem], target: Target) -> list[Tiling]:
    """For a few rows times large matrices, the best first. A block reads a strip of the right factor once."""
    first, (terms, columns), tilings = problems[0], lane_share(problems), []
    fits_512_lanes = first.m * first.sum_type.itemsize <= 16
    for lanes, across in product((256, 512) if fits_512_lanes else (256,), (1 << n for n in range(9))):
        tiling = Tiling(first.m, across * columns, lanes // across * terms, lanes // target.wave_size, 2)
        if _partial_sum_bytes(first, tiling, across, target) <= _MOST_PARTIAL_SUM_BYTES:
            steps = -(-first.k // tiling.depth)
            tilings += [tiling._replace(splits=n) for n in (1, 2, 4, 16, 64, 256) if _fills(steps, n)]
    return sorted(tilings, key=lambda tiling: _streaming_cost(problems, tiling, target))
