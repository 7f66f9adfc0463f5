"""Cuts a product into blocks for the CPU's threads."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlocc.ir import DType
from hlocc.kernels.matmul.problem import Problem

_CPU_BLOCK_ROWS = (576, 288, 144)  # at most; the first that leaves work for many cores
_CPU_BLOCKS_WANTED = 12
_CPU_TASKS = 256
_SMALLEST_CPU_BLOCK = 1 << 18  # multiply-adds that are worth waking another core for


class CpuMatmul(NamedTuple):
    """Its arguments are the two factors, a `CpuTable` and the result."""

    lhs_type: DType
    rhs_type: DType
    sum_type: DType
    streamed_rows: int = 0  # the rows of the left factor, if they are too few to repay packing
    tasks: int = 1

    def emit(self, name: str, target: Any) -> Any:
        from hlocc.codegen.writer import Writer
        from hlocc.kernels.matmul.cpu.gemv import StreamingEmitter
        from hlocc.kernels.matmul.cpu.packed import PackedEmitter

        return (StreamingEmitter if self.streamed_rows else PackedEmitter)(Writer(target), self).source(name)

    @property
    def block_columns(self) -> int:
        return 256 if self.streamed_rows else 64


class CpuTable(NamedTuple):
    """64-bit numbers. For each batch axis there follow its size and its stride in each of the three arrays."""

    length: Any
    m: Any
    n: Any
    k: Any
    lhs_offset: Any
    lhs_row: Any
    lhs_column: Any
    rhs_offset: Any
    rhs_row: Any
    rhs_column: Any
    result_row: Any
    block_rows: Any
    row_blocks: Any
    column_blocks: Any
    blocks: Any


def cpu_kernel(p: Problem, *, is_gemv: bool) -> tuple[CpuMatmul, NDArray[np.int64]]:
    kernel = CpuMatmul(p.lhs.dtype, p.rhs.dtype, p.sum_type, p.m if is_gemv else 0)
    # With few rows, the time goes to reading the right factor.
    work = p.batches * max(p.m, 8) * p.n * p.k // _SMALLEST_CPU_BLOCK
    across = -(-p.n // kernel.block_columns)
    for most_rows in _CPU_BLOCK_ROWS:
        down = -(-p.m // most_rows)
        if p.batches * down * across >= min(_CPU_BLOCKS_WANTED, work):
            break
    rows = -(-p.m // (6 * down)) * 6
    down = -(-p.m // rows)
    axes = [n for axis in zip(p.batch, p.lhs.batch, p.rhs.batch, p.result.batch) for n in axis]
    table = CpuTable(
        *(len(CpuTable._fields) + len(axes), p.m, p.n, p.k),
        *(p.lhs.offset, p.lhs.row, p.lhs.column, p.rhs.offset, p.rhs.row, p.rhs.column, p.result.row),
        *(rows, down, across, down * across * p.batches),
    )
    # Blocks are spread over a fixed number of tasks, since each other number would be another binary.
    tasks = 1 if min(table.blocks, work) < 2 else _CPU_TASKS
    return kernel._replace(tasks=tasks), np.array([*table, *axes], np.int64)
