"""Tiles a large product whose operands the bulk copy engine loads, and estimates its time.

A block multiplies and then finishes its tile, and the matrix unit waits meanwhile unless a second block shares the
compute unit. The costs were fitted to the products of GPT-2 and ViT on an H200.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from hlocc.dsl.triton import bulk
from hlocc.intmath import ceil_div, round_up
from hlocc.ir import DType, dtypes
from hlocc.kernels.matmul.plans import MatrixUnit
from hlocc.kernels.matmul.problem import SIDES, VECTOR_BYTES, Problem
from hlocc.kernels.matmul.select.epilogue import Epilogue
from hlocc.kernels.matmul.select.policy import MAX_THIN_ROWS
from hlocc.kernels.precision import uses_tf32
from hlocc.targets import Target
from hlocc.targets.tiles import BulkTile, leaves_units_idle

_HALVES = (dtypes.BF16, dtypes.F16)
_MIN_LAUNCHES = 2  # a product that is shorter than so many is better off in small tiles
_SMALL_SIDE, _MAX_PADDING = 64, 1.25  # and so is one that these tiles overhang far more than small ones
_SPLITS, _MIN_STEPS_PER_SPLIT = (2, 3, 4, 5, 7, 10, 14, 21, 32), 8
_REGISTER_BYTES, _MAX_REGISTERS = 4, 255
_MAX_PLAIN_OPERATIONS = 5
# Through pointers an epilogue needs more LDS, of which little is left if the block persists or has company.
_FINISHED_COLUMNS, _CROWDED_FINISHED_COLUMNS = 64, 32

_START_LAUNCHES = {1: 0.7, 2: 0.25}  # what a block's start is worth, by the blocks on a compute unit
_NARROW_OPERATION_SHARE = 0.65  # 16-bit results take coarser functions
_CACHE_GAIN = 1.95  # how much faster than other loads the copies of shared tiles come from the cache
_EXPOSED_TRAFFIC = 0.73  # of the time that memory takes for the epilogue's loads and stores
_MISS_COST = 2  # in hits of the cache. Each part of an epilogue waits for its matrices
_FILLED_SHARE = 0.5  # of the compute units that a kernel leaves idle, that its company puts to use
_LONE_BLOCK_DELAY = 0.4  # of a tile's time, if its few stages counted on a second block and there is none


class Finishing(NamedTuple):
    """What an epilogue does for each element."""

    stored_bytes: int
    loaded_bytes: int = 0
    operations: int = 0
    is_narrow: bool = False  # all its matrices are of 16 bits
    has_company: bool = False  # nothing waits for the results, and another product can run meanwhile

    @staticmethod
    def of(epilogue: Epilogue, has_company: bool) -> "Finishing":
        matrices = [*epilogue.outputs, *(placed.array for placed in epilogue.inputs if placed.is_full())]
        is_narrow = all(x.dtype in _HALVES for x in matrices)
        return Finishing(
            epilogue.stored_bytes(), epilogue.loaded_bytes(), epilogue.operations(), is_narrow, has_company
        )

    @staticmethod
    def storing(dtype: DType) -> "Finishing":
        return Finishing(dtype.itemsize, is_narrow=dtype in _HALVES)

    @property
    def is_plain(self) -> bool:
        return self.operations <= _MAX_PLAIN_OPERATIONS and self.loaded_bytes <= self.stored_bytes <= 2


class Timed(NamedTuple):
    plan: MatrixUnit
    seconds: float


def suits(p: Problem, target: Target) -> bool:
    return target.has_bulk_copies and _repays(p, target) and _can_copy(p, target)


def _repays(p: Problem, target: Target) -> bool:
    seconds = target.machine.seconds(multiply_adds=p.result_size * p.k * p.operand_type.itemsize / 2)
    large, small = (round_up(p.m, side) * round_up(p.n, side) for side in (2 * _SMALL_SIDE, _SMALL_SIDE))
    is_large = min(p.m, p.n) > MAX_THIN_ROWS and seconds >= target.machine.seconds(launches=_MIN_LAUNCHES)
    is_aligned = max(p.result.row, p.result.column) * p.result.dtype.itemsize % VECTOR_BYTES == 0
    return is_large and is_aligned and large <= _MAX_PADDING * small


def _can_copy(p: Problem, target: Target) -> bool:
    """Whether the matrix unit can read both operands from LDS as they are copied.

    None may pass through registers, since Triton 3.6 then lets the next copy overwrite a tile that is being read.
    """
    if uses_tf32(target, p.operand_type, p.exact):
        is_readable = all(map(p.lies_along_k, SIDES))
    else:
        is_readable = p.operand_type in _HALVES
    return (is_readable and not (p.quantized or p.segment_length or p.ragged)) and all(
        view.dtype is p.operand_type
        and not view.narrowed
        and bulk.can_copy(view.dtype, view.offset, *p.memory_axes(side))
        for side, view in zip(SIDES, (p.lhs, p.rhs))
    )


def _can_copy_results(p: Problem) -> bool:
    """Whether tensor maps can describe the epilogue's matrices, if they are of 16 bits."""
    views = [p.result, *(view for view in p.extras if view.is_full)]
    has_whole_vectors = p.n * dtypes.BF16.itemsize % VECTOR_BYTES == 0
    return has_whole_vectors and all(bulk.can_copy(dtypes.BF16, x.offset, *p.result_axes(x)) for x in views)


@lru_cache(maxsize=1 << 10)
def timed_tilings(p: Problem, finishing: Finishing, may_split: bool, target: Target) -> Sequence[Timed]:
    """The best first. Those with split-K store their parts in place of the epilogue's results."""
    timed = []
    for tile in target.machine.tiles.bulk_gemm:
        for split_k in _split_ks(p, tile) if may_split else (1,):
            own = finishing if split_k == 1 else Finishing.storing(p.sum_type)
            plan = _plan(p, tile, split_k, own, target)
            if not tile.needs_plain_epilogue or (plan.finishes_in_bulk and own.is_plain):
                timed.append(Timed(plan, _seconds(p, tile, plan, own, target)))
    return sorted(timed, key=lambda each: each.seconds)


def _split_ks(p: Problem, tile: BulkTile) -> Iterator[int]:
    steps = p.k * p.operand_type.itemsize // tile.depth_bytes
    yield 1
    yield from (n for n in _SPLITS if steps >= _MIN_STEPS_PER_SPLIT * n)


def _plan(p: Problem, tile: BulkTile, split_k: int, finishing: Finishing, target: Target) -> MatrixUnit:
    """A persistent block would wait for an epilogue's matrices, one narrow part after another."""
    is_persistent = tile.may_persist and not finishing.loaded_bytes
    finishes_in_bulk = tile.may_finish_in_bulk and finishing.is_narrow and _can_copy_results(p)
    is_crowded = not finishes_in_bulk and (is_persistent or tile.blocks > 1)
    registers = target.register_file_bytes // _REGISTER_BYTES // (tile.blocks * tile.warps * target.wave_size)
    return MatrixUnit(
        rows=tile.rows,
        columns=tile.columns,
        depth=tile.depth_bytes // p.operand_type.itemsize,
        warps=tile.warps,
        stages=tile.stages,
        split_k=split_k,
        copies_in_bulk=True,
        finishes_in_bulk=finishes_in_bulk,
        is_persistent=is_persistent,
        finished_columns=_CROWDED_FINISHED_COLUMNS if is_crowded else _FINISHED_COLUMNS,
        registers=registers if registers < _MAX_REGISTERS else 0,
    )


def _seconds(p: Problem, tile: BulkTile, t: MatrixUnit, finishing: Finishing, target: Target) -> float:
    machine, elements = target.machine, t.rows * t.columns
    tiles = t.split_k * p.batches * ceil_div(p.m, t.rows) * ceil_div(p.n, t.columns)
    rounds: float = ceil_div(tiles, target.compute_units)
    if rounds % tile.blocks:
        rounds += _LONE_BLOCK_DELAY
    elif finishing.has_company and leaves_units_idle(tiles, target.compute_units):
        rounds -= _FILLED_SHARE * (1 - tiles / target.compute_units)
    moved = finishing.loaded_bytes + finishing.stored_bytes
    operation = tile.operation * (_NARROW_OPERATION_SHARE if finishing.is_narrow else 1)
    each = machine.seconds(
        multiply_adds=elements * t.k_per_split(p.k) * p.operand_type.itemsize / 2 / tile.share,
        nbytes=elements * moved * _EXPOSED_TRAFFIC,
        operations=elements * finishing.operations * operation,
        dependent_loads=_MISS_COST * ceil_div(t.columns, t.finished_columns) if finishing.loaded_bytes else 0,
        units=1,
    )
    starting = machine.seconds(launches=_START_LAUNCHES[tile.blocks] * (1 if t.is_persistent else rounds))
    operand_bytes = sum(prod(p.dims(side)) for side in SIDES) * p.operand_type.itemsize
    result_bytes = t.split_k * p.result_size * moved
    copied_bytes = tiles * (t.rows + t.columns) * t.k_per_split(p.k) * p.operand_type.itemsize
    working = max(
        rounds * each + starting,
        machine.seconds(nbytes=operand_bytes + result_bytes),
        machine.seconds(cached_bytes=copied_bytes / _CACHE_GAIN),
    )
    adding_parts = machine.seconds(launches=1, nbytes=result_bytes) if t.split_k > 1 else 0
    return machine.seconds(launches=1) + working + adding_parts
