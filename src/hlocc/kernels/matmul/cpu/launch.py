"""Chooses the CPU's kernel for a product, and the size of its blocks."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hlocc.intmath import ceil_div, round_up
from hlocc.kernels.matmul.cpu.blocks import BlockedProduct, Factor, ProductTable, StartTable
from hlocc.kernels.matmul.cpu.gemm import CpuGemm
from hlocc.kernels.matmul.cpu.gemv import CpuGemv
from hlocc.kernels.matmul.problem import Problem, Segment, View
from hlocc.kernels.microkernel import TILE_ROWS

_MAX_BLOCK_ROWS = (576, 288, 144)  # the first that leaves work for many cores
_BLOCKS_WANTED = 12
_TASKS = 256
_MIN_BLOCK_WORK = 1 << 18  # multiply-adds that are worth waking another core for
_MIN_COSTED_ROWS = 8  # with fewer, the time goes to reading the right factor


def cpu_kernel(p: Problem, *, is_gemv: bool) -> tuple[BlockedProduct, NDArray[np.int64]]:
    """The kernel's spec, and the table that it reads."""
    types = _factor(p.lhs), _factor(p.rhs), p.index_types, p.ragged, p.sum_type
    kernel = CpuGemv(*types, tasks=1, rows=p.m) if is_gemv else CpuGemm(*types, tasks=1)
    worthwhile = p.batches * max(p.m, _MIN_COSTED_ROWS) * p.n * p.k // _MIN_BLOCK_WORK
    across = ceil_div(p.n, kernel.block_columns)
    for max_rows in _MAX_BLOCK_ROWS:
        down = ceil_div(p.m, max_rows)
        if p.batches * down * across >= min(_BLOCKS_WANTED, worthwhile):
            break
    rows = round_up(ceil_div(p.m, down), TILE_ROWS)
    down = ceil_div(p.m, rows)
    table = ProductTable(
        *(p.m, p.n, p.k),
        *(p.lhs.offset, p.lhs.row, p.lhs.column, *(p.lhs.segment or Segment(p.k, 0))),
        *(p.rhs.offset, p.rhs.row, p.rhs.column, *(p.rhs.segment or Segment(p.k, 0))),
        run=p.segment_length or p.k,
        result_row=p.result.row,
        block_rows=rows,
        row_blocks=down,
        column_blocks=across,
        blocks=p.batches * down * across,
        batch_rank=len(p.batch),
    )
    starts = (*p.lhs.starts, *p.rhs.starts)
    moves = [n for start in starts for n in StartTable(start.offset, start.highest, start.stride)]
    strides = (p.lhs.batch, p.rhs.batch, p.result.batch, *(start.batch for start in starts))
    axes = [n for axis in zip(p.batch, *strides) for n in axis]
    tasks = _TASKS if min(table.blocks, worthwhile) > 1 else 1
    return replace(kernel, tasks=tasks), np.array([*table, *moves, *axes], np.int64)


def _factor(view: View) -> Factor:
    return Factor(view.dtype, view.narrowed, tuple(start.number for start in view.starts))
