"""Chooses the CPU's kernel for a product, and writes its table."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hlocc.intmath import ceil_div
from hlocc.ir.dtypes import BF16, F32
from hlocc.kernels.matmul.cpu.blocks import BlockedProduct, Factor, ProductTable, StartTable
from hlocc.kernels.matmul.cpu.gemm import CpuGemm
from hlocc.kernels.matmul.cpu.gemv import CpuGemv
from hlocc.kernels.matmul.problem import Problem, Segment, View
from hlocc.kernels.matmul.select.widening import WIDER
from hlocc.kernels.microkernel import Tile
from hlocc.targets import Target

_MAX_BLOCK_ROWS = 576
_MIN_BLOCK_WORK = 1 << 18  # multiply-adds that are worth waking another core for
_MIN_SAVED_WORK = 1 << 22
_MIN_COSTED_ROWS = 8  # with fewer, the time goes to reading the right factor


def cpu_kernel(p: Problem, target: Target, *, is_gemv: bool) -> tuple[BlockedProduct, NDArray[np.int64]]:
    """The kernel's spec, and the table that it reads."""
    types = _factor(p.lhs), _factor(p.rhs), p.index_types, p.ragged, p.sum_type
    worthwhile = p.batches * max(p.m, _MIN_COSTED_ROWS) * p.n * p.k // _MIN_BLOCK_WORK
    kernel = CpuGemv(*types, p.m) if is_gemv else CpuGemm(*types, _tile(p, target), _is_bf16(p))
    table = ProductTable(
        *(p.m, p.n, p.k),
        *(p.lhs.offset, p.lhs.row, p.lhs.column, *(p.lhs.segment or Segment(p.k, 0))),
        *(p.rhs.offset, p.rhs.row, p.rhs.column, *(p.rhs.segment or Segment(p.k, 0))),
        run=p.segment_length or p.k,
        result_row=p.result.row,
        batches=p.batches,
        row_blocks=ceil_div(p.m, _MAX_BLOCK_ROWS),
        column_blocks=ceil_div(p.n, kernel.max_columns),
        max_blocks=worthwhile,
        batch_rank=len(p.batch),
    )
    starts = (*p.lhs.starts, *p.rhs.starts)
    moves = [n for start in starts for n in StartTable(start.offset, start.highest, start.stride)]
    strides = (p.lhs.batch, p.rhs.batch, p.result.batch, *(start.batch for start in starts))
    axes = [n for axis in zip(p.batch, *strides) for n in axis]
    return replace(kernel, is_serial=worthwhile <= 1), np.array([*table, *moves, *axes], np.int64)


def _tile(p: Problem, target: Target) -> Tile:
    """The widest, which most products share, unless it wastes enough on absent columns to repay another kernel."""
    tile = Tile.widest(target, p.sum_type)
    narrow = tile.narrowed(p.n)
    return narrow if p.batches * p.m * p.k * (tile.columns - narrow.columns) >= _MIN_SAVED_WORK else tile


def _is_bf16(p: Problem) -> bool:
    """Whether instructions for bf16 may be used. They take subnormals as zero, so an exact product avoids them."""
    types = (view.narrowed or view.dtype for view in (p.lhs, p.rhs))
    return p.sum_type is F32 and not p.exact and all(BF16 in (t, *WIDER.get(t, ())) for t in types)


def _factor(view: View) -> Factor:
    return Factor(view.dtype, view.narrowed, tuple(start.number for start in view.starts))
