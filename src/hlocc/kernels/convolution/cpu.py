"""Convolution on the CPU, as a GEMM that reads its left factor where it lies in the padded image.

That factor is a matrix whose rows overlap. A row's terms lie in runs, each of evenly spaced elements, so an element
is at the offset of its row, plus that of its run, plus some steps.
"""

from dataclasses import dataclass, field
from math import prod
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hlocc.dsl import KernelBuilder, Ref, Value, maximum, minimum, unravel
from hlocc.intmath import ceil_div
from hlocc.ir import DType
from hlocc.ir.convolution import FORWARD, Convolution
from hlocc.ir.dtypes import U64
from hlocc.ir.shape import row_major_strides
from hlocc.kernels.convolution.op import CpuPlan
from hlocc.kernels.microkernel import TILE_ROWS, Tile, microkernel, thread_share
from hlocc.plan.spec import LlvmKernel

MAX_BLOCK_ROWS = 16 * TILE_ROWS
_SLAB_TERMS = 256  # so that their part of a panel stays in the first-level cache
_MIN_SHARED_WORK = 1 << 19  # multiply-adds that are worth waking another core for
_TASKS = 64

Number = TypeVar("Number", int, Value)


class ConvolutionTable(NamedTuple, Generic[Number]):
    """There follow a size and a stride for each axis of the rows, innermost first, and then for those of the runs."""

    rows: Number
    row_axes: Number
    runs: Number
    run_axes: Number
    run_length: Number
    run_step: Number
    slab_runs: Number
    block_rows: Number
    row_blocks: Number
    panels: Number
    panels_per_group: Number
    channels: Number
    splits: Number


@dataclass(frozen=True)
class CpuConvolution(LlvmKernel):
    """Its arguments are the input, the panels, a `ConvolutionTable` and the result. A block is some rows of a panel."""

    dtype: DType
    columns: int
    is_serial: bool = field(default=False, repr=False)

    def build(self, k: KernelBuilder) -> None:
        image, panels, numbers, result = k.arguments([self.dtype, self.dtype, U64], [self.dtype])
        t = ConvolutionTable(*(numbers[n] for n in range(len(ConvolutionTable._fields))))
        axes, width = numbers.at(len(t)).strided(2, 1), self.columns
        tile = Tile(self.dtype, width, k.target.vector_bytes // self.dtype.itemsize)
        panels = panels.strided(t.runs * t.run_length * width, t.run_length * width)
        result = result.strided(t.rows * t.panels * width, t.panels * width, width)
        sums = k.stack(self.dtype, MAX_BLOCK_ROWS * width).strided(width, 1).vectors(tile.lanes, aligned=True)

        with k.range(*thread_share(k, _TASKS, t.splits * t.row_blocks * t.panels)) as block:
            split, band, panel = unravel(block, t.row_blocks, t.panels)
            top, group = band * t.block_rows, image.at(panel // t.panels_per_group * t.channels)
            rows = minimum(t.rows - top, t.block_rows)
            row_offsets = _offsets(k, axes, t.row_axes, top, rows, MAX_BLOCK_ROWS)
            with k.range(t.block_rows) as i:
                sums.vectors(width, aligned=True)[i, 0] = 0
            end = t.runs * (split + 1) // t.splits
            with k.range(t.runs * split // t.splits, end, t.slab_runs) as first:
                runs = minimum(end - first, t.slab_runs)
                run_offsets = _offsets(k, axes.at(t.row_axes, 0), t.run_axes, first, runs, _SLAB_TERMS)
                with k.range(0, rows, TILE_ROWS) as i:
                    # Rows past the end repeat the last.
                    starts = [group.at(row_offsets[minimum(i + n, rows - 1)]) for n in range(TILE_ROWS)]
                    totals = k.vars([sums.at(i, 0)[place] for place in tile.places])
                    with k.range(runs) as run:
                        left = [start.at(run_offsets[run]).strided(t.run_step) for start in starts]
                        microkernel(k, tile, left, panels.at(panel, first + run), t.run_length, totals)
                    for place, total in zip(tile.places, totals.values):
                        sums.at(i, 0)[place] = total
            with k.range(rows) as i:
                result[split, top + i, panel] = sums.vectors(width, aligned=True)[i, 0]


def _offsets(k: KernelBuilder, axes: Ref, rank: Value, first: Value, count: Value, capacity: int) -> Ref:
    """The offsets of `count` rows or runs, from number `first`. It divides once for each line of the innermost axis."""
    offsets, end = k.stack(U64, capacity), first + count
    size, stride = axes[0, 0], axes[0, 1]
    with k.range(first // size, (end - 1) // size + 1) as line:
        rest, start = k.var(line), k.var(line.like(0))
        with k.range(1, rank) as axis:
            rest.value, index = divmod(rest.value, axes[axis, 0])
            start.value += index * axes[axis, 1]
        with k.range(maximum(line * size, first), minimum(line * size + size, end)) as number:
            offsets[number - first] = start.value + (number - line * size) * stride
    return offsets


def cpu_kernel(c: Convolution, plan: CpuPlan) -> tuple[CpuConvolution, NDArray[np.int64]]:
    """The kernel's spec, and the table that it reads."""
    image, *pitches, _ = row_major_strides(c.input_dims)
    pixels = [(c.batch, image), *((a.outputs, a.stride * pitch) for a, pitch in zip(c.axes, pitches))]
    patch = [*((a.taps, a.dilation * pitch) for a, pitch in zip(c.axes, pitches)), (c.channels, 1)]
    row_axes, ((size, step), *outer) = map(_merged, (pixels, patch) if c.kind == FORWARD else (patch, pixels))
    divisors = [n for n in range(_SLAB_TERMS, _SLAB_TERMS // 8, -1) if size % n == 0]
    length = divisors[0] if size > _SLAB_TERMS and divisors else size
    run_axes = [(size // length, step * length), *outer]
    rows, terms = c.rows_and_terms
    table = ConvolutionTable(
        rows=rows,
        row_axes=len(row_axes),
        runs=terms // length,
        run_axes=len(run_axes),
        run_length=length,
        run_step=step,
        slab_runs=max(_SLAB_TERMS // length, 1),
        block_rows=plan.rows,
        row_blocks=ceil_div(rows, plan.rows),
        panels=c.groups * c.features // plan.columns,
        panels_per_group=c.features // plan.columns,
        channels=c.channels,
        splits=plan.splits,
    )
    is_serial = rows * terms * c.groups * c.features < _MIN_SHARED_WORK
    numbers = [*table, *(number for axis in row_axes + run_axes for number in axis)]
    return CpuConvolution(c.dtype, plan.columns, is_serial), np.array(numbers, np.int64)


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, innermost first, without those of size 1, and joined where they continue each other."""
    merged: list[tuple[int, int]] = []
    for size, stride in reversed(axes):
        if merged and stride == prod(merged[-1]):
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    return merged or [(1, 1)]
