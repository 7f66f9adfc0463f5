"""GEMM on the CPU, by the loops of BLIS.

For each slab of the sum, a block packs the right factor, which then stays in the second-level cache, and passes
strips of the left factor, from the first level, over it.
"""

from dataclasses import dataclass

from hlocc.dsl import Integer, KernelBuilder, Ref, Value, minimum, select
from hlocc.ir import DType
from hlocc.ir.dtypes import F32, U64
from hlocc.kernels.matmul.cpu.blocks import Block, BlockedProduct
from hlocc.kernels.microkernel import (
    PREFETCH_ROWS,
    TILE_ROWS,
    Tile,
    copy_row,
    load_as,
    microkernel,
    pack_panels,
)

_SLAB_BYTES = 1024  # of one row of the left factor
_STRIP_ROWS = 8 * TILE_ROWS  # copied together, so that whole cache lines are used


@dataclass(frozen=True)
class CpuGemm(BlockedProduct):
    block_columns = 64
    max_joined = 4

    def multiply(self, k: KernelBuilder, block: Block) -> None:
        # A slab's sums of 8-bit products are exact in f32, whose multiply-add is one instruction.
        has_bytes = self.sum_type.is_integer and self.lhs.dtype.itemsize == self.rhs.dtype.itemsize == 1
        tile = Tile.widest(k.target, F32 if has_bytes else self.sum_type)
        a, b, c, rows, columns, *_ = block
        slab = _SLAB_BYTES // tile.dtype.itemsize
        packed = k.stack(tile.dtype, slab * self.block_columns * self.max_joined)
        is_panel = (columns == tile.columns) & (b.strides[0] == columns) & (b.strides[1] == 1)
        is_panel &= b.dtype is tile.dtype and not self.rhs.narrowed
        with k.range(0, block.depth, slab) as term:
            depth = minimum(block.depth - term, slab)
            with k.when(~is_panel):
                pack_panels(k, tile, b.at(term, 0), depth, columns, packed, self.rhs.narrowed)
            panels = packed.unless(is_panel, b.at(term, 0))
            with k.range(0, rows, _STRIP_ROWS) as i:
                height = minimum(rows - i, _STRIP_ROWS)
                strip = _pack_strip(k, tile, a.at(i, term), height, depth, slab, self.lhs.narrowed)
                is_first = block.is_first & (term == 0)
                _macrokernel(k, tile, Block(strip, panels, c.at(i, 0), height, columns, depth, is_first))


def _pack_strip(
    k: KernelBuilder, tile: Tile, a: Ref, height: Value, depth: Value, slab: int, narrowed: DType | None
) -> Ref:
    """A strip of the left factor in the tile's type, copied unless it has that type and contiguous rows.

    A copy keeps the strip's orientation. Its lines are the rows if those are contiguous, and else the columns.
    """
    row_stride, column_stride = (k.constant(stride, U64) for stride in a.strides)
    by_rows, has_type = column_stride == 1, a.dtype is tile.dtype and not narrowed
    pitch = select(by_rows, k.constant(slab, U64), _STRIP_ROWS)
    step, length = select(by_rows, 1, row_stride), select(by_rows, depth, height)
    lines = a.strided(select(by_rows, row_stride, column_stride), step)
    copy = k.stack(tile.dtype, slab * _STRIP_ROWS).strided(pitch, 1)
    with k.range(select(by_rows, 0 if has_type else height, depth)) as line:
        with k.when(step == 1):
            copy_row(k, lines, line, length, tile.lanes, lambda j: copy.at(line, j).strided(1), narrowed)
        with k.when(step != 1), k.range(length) as j:
            lines.prefetch(line + PREFETCH_ROWS, j)
            copy[line, j] = load_as(lines, (line, j), tile.dtype, narrowed)
    strip = copy.unless(by_rows, a) if has_type else copy
    return strip.strided(select(by_rows, row_stride if has_type else pitch, 1), select(by_rows, 1, pitch))


def _macrokernel(k: KernelBuilder, tile: Tile, block: Block) -> None:
    """Adds to the result, tile by tile, the product of a strip with panels. The first slab overwrites it."""
    strip, panels, c, height, width, depth, is_first = block
    with k.range(0, height, TILE_ROWS) as i:
        # Past the last row, that row is read again and the sums are dropped.
        rows = [minimum(i + n, height - 1) for n in range(TILE_ROWS)]
        left = [strip.row(row) for row in rows]
        with k.range(0, width, tile.columns) as j:
            for row in rows:
                c.prefetch(row, j)
            sums = k.vars([k.constant(0, tile.dtype, tile.lanes) for _ in tile.places])
            microkernel(k, tile, left, panels.at(j * depth), depth, sums)
            extent = minimum(height - i, TILE_ROWS), minimum(width - j, tile.columns)
            _store_tile(k, tile, sums.values, c.at(i, j), *extent, is_first)


def _store_tile(
    k: KernelBuilder, tile: Tile, sums: list[Value], c: Ref, height: Value, width: Value, is_first: Value
) -> None:
    """Adds the sums to the result through the stack, from where a loop can take as many as exist."""
    staged = k.stack(c.dtype, TILE_ROWS * tile.columns).shaped(TILE_ROWS, tile.columns)
    for place, total in zip(tile.places, sums):
        staged[place] = total.to(c.dtype)

    def update(i: Value, j: Integer, lanes: int) -> None:
        new = staged.vectors(lanes)[i, j]
        c[i, j] = select(is_first, new, c.vectors(lanes)[i, j] + new)

    with k.range(height) as i:
        with k.when(width == tile.columns):
            update(i, 0, tile.columns)
        with k.range(width % tile.columns) as j:
            update(i, j, 1)
