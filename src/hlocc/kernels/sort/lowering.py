"""Chooses the kernels of a sort or a top-k. Every sort is stable.

Short rows are sorted whole in fast memory. Long rows get a radix sort if the comparator orders by keys, and
otherwise a merge sort.
"""

from collections.abc import Sequence

import numpy as np

from hlocc.errors import UnsupportedError
from hlocc.intmath import ceil_div, next_power_of_two
from hlocc.ir import Instruction, Shape, build, ops
from hlocc.ir.array import Array, iota, make, operands_of, pack, unpack
from hlocc.ir.dtypes import S32, U32
from hlocc.kernels.rows import Rows, chunk_length, types_of
from hlocc.kernels.scan import add_scan
from hlocc.kernels.sort.keys import Key, identity_key, keys_of
from hlocc.kernels.sort.merge import MergeRuns, Order, TileSort
from hlocc.kernels.sort.radix import DIGIT_BITS, DIGITS, RadixHistogram, RadixScatter
from hlocc.kernels.sort.topk import SelectBest
from hlocc.loops.elements import scalar_function
from hlocc.passes.context import Context
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor
from hlocc.targets import Target

_MAX_ROW = 1 << 30
_MIN_CPU_RADIX_ROW = 256
_MIN_CPU_RADIX_CHUNK = 1 << 14
_SMALL_RADIX_TILE, _LARGE_RADIX_TILE = 8 * DIGITS, 16 * DIGITS
_MAX_LARGE_TILE_REGISTERS = 3  # for one element of each operand
_MIN_LARGE_TILE_LDS_BYTES = 128 << 10  # of the chip, so that several blocks fit
_MAX_CHUNKS_SUMMED = 32  # a block can add up a few chunks' counts sooner than a scan can be launched
_GPU_MERGE_SPAN = 8
_MAX_SELECTED = 256  # keeping more in order costs more than sorting
_MIN_GPU_TOPK_CHUNK, _MIN_CPU_TOPK_CHUNK = 2048, 1 << 16
_MIN_CANDIDATES_PER_WINNER = 32


def lower_sort(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(ops.Sort)
    rows, comparator = _rows(inst, op.dimension), scalar_function(op.to_apply)
    keys = keys_of(comparator)
    order = Order(types_of(operands), keys or comparator)
    tile = min(order.max_tile, next_power_of_two(max(rows.length, 2)))
    if keys and (rows.length > tile or (not b.target.is_gpu and rows.length >= _MIN_CPU_RADIX_ROW)):
        return _radix_sort(b, rows, keys, operands)
    merge = MergeRuns(rows, min(_GPU_MERGE_SPAN, tile) if b.target.is_gpu else tile, order)
    runs, length = _like(b, operands), tile
    b.launch(TileSort(rows, tile, order), operands, runs)
    while length < rows.length:
        merged = _like(b, runs)
        b.launch(merge, [*runs, b.constant(np.uint32(length))], merged)
        runs, length = merged, 2 * length
    return runs


def _radix_sort(b: StepBuilder, rows: Rows, keys: Sequence[Key], operands: list[Tensor]) -> list[Tensor]:
    """One stable pass for each digit, the least significant first."""
    tile = _radix_tile(rows, operands, b.target)
    shortest = tile if b.target.is_gpu else _MIN_CPU_RADIX_CHUNK
    # Fewer blocks of large tiles are resident at once, and shorter chunks even out the last round.
    threads = DIGITS * _SMALL_RADIX_TILE // tile
    chunk = chunk_length(rows, b.target, threads=threads, at_least=shortest, multiple=tile)
    for key in reversed(keys):
        histogram = RadixHistogram(rows, chunk, tile, types_of(operands), key)
        table, is_scanned = histogram.table, histogram.table.length > _MAX_CHUNKS_SUMMED
        scatter = RadixScatter(rows, chunk, tile, types_of(operands), key, is_scanned)
        for shift in range(0, key.bits, DIGIT_BITS):
            reads, counts = [*operands, b.constant(np.uint32(shift))], [b.scratch(U32, table.size)]
            b.launch(histogram, reads, counts)
            if is_scanned:
                add, sums = scalar_function(build.combiner("add", U32)), _like(b, counts)
                add_scan(b, table, add, counts, [b.constant(np.uint32(0))], sums)
                counts = sums
            operands = _like(b, operands)
            b.launch(scatter, [*reads, *counts], operands)
    return operands


def _radix_tile(rows: Rows, operands: list[Tensor], target: Target) -> int:
    """A large tile shares the scan of the digits' counts among more elements, and writes longer runs."""
    registers = sum(ceil_div(dtype.itemsize, 4) for dtype in types_of(operands))
    fits = registers <= _MAX_LARGE_TILE_REGISTERS and target.lds_bytes >= _MIN_LARGE_TILE_LDS_BYTES
    fills_chip = rows.number * (rows.length // _LARGE_RADIX_TILE) >= 2 * target.compute_units
    return _LARGE_RADIX_TILE if target.is_gpu and fits and fills_chip else _SMALL_RADIX_TILE


def lower_topk(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    """Rows that are too few to fill the device are cut into chunks, whose winners then compete."""
    op, [x], target = inst.op_as(ops.TopK), inst.operands, b.target
    rows, key = _rows(inst, x.shape.rank - 1), identity_key(x.dtype, descending=op.largest)
    shortest = _MIN_GPU_TOPK_CHUNK if target.is_gpu else _MIN_CPU_TOPK_CHUNK
    shortest = max(shortest, _MIN_CANDIDATES_PER_WINNER * op.k)
    while operands is not b.results:
        chunk = min(chunk_length(rows, target, threads=target.wave_size, at_least=shortest), rows.length)
        spec = SelectBest(rows, chunk, op.k, key, has_indices=len(operands) == 2)
        rows = Rows(rows.outer, spec.chunks * op.k)
        winners = b.results if spec.chunks == 1 else [b.scratch(t, rows.size) for t in (x.dtype, S32)]
        b.launch(spec, operands, winners)
        operands = winners
    return b.results


def expand_large_topk(inst: Instruction, context: Context) -> Array | None:
    """Turns a top-k of many into the start of a sort."""
    op, [x] = inst.op_as(ops.TopK), operands_of(inst)
    if op.k <= _MAX_SELECTED:
        return None
    compare = ops.Compare("GT" if op.largest else "LT", total_order=x.dtype.is_float)
    scalars = [Shape(dtype) for dtype in (x.dtype, x.dtype, S32, S32)]
    before = build.trace("before", scalars, lambda a, b, *_: build.make(compare, a, b))
    ordered = make(ops.Sort(x.rank - 1, to_apply=before, is_stable=True), x, iota(x.dims, x.rank - 1, S32))
    return pack([y[..., : op.k] for y in unpack(ordered)])


def _rows(inst: Instruction, axis: int) -> Rows:
    rows = Rows.along(inst.operands[0].dims, axis)
    if rows.length > _MAX_ROW:
        raise UnsupportedError(
            f"{inst.location}: {inst.opcode} takes at most {_MAX_ROW} elements along its dimension, "
            f"not {rows.length}"
        )
    return rows


def _like(b: StepBuilder, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [Tensor(tensor.shape, b.inst) for tensor in tensors]
