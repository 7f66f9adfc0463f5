"""GEMM on the CPU, by the loops of BLIS.

For each slab of the sum, a block packs the right factor, which then stays in the second-level cache, and passes
strips of the left factor, from the first level, over it.
"""

from dataclasses import dataclass

from hlocc.dsl import KernelBuilder, Ref, Value, minimum, select
from hlocc.intmath import round_up
from hlocc.kernels.matmul.cpu.blocks import Block, BlockedProduct
from hlocc.kernels.matmul.cpu.packing import Words, pack_panels, pack_rows
from hlocc.kernels.matmul.cpu.units import Unit, choose_unit
from hlocc.kernels.microkernel import Tile
from hlocc.targets import Target
from hlocc.targets.cpu import CACHE_LINE

_SLAB_BYTES = 1024  # of one packed row of the left factor
_MIN_STRIP_ROWS = 48  # packed together, so that whole cache lines are used


@dataclass(frozen=True)
class CpuGemm(BlockedProduct):
    tile: Tile
    is_bf16: bool  # that type holds both factors, and subnormals may count as zero

    max_columns = 256

    def _unit(self, target: Target) -> Unit:
        return choose_unit(target, self.lhs.dtype, self.rhs.dtype, self.tile, is_bf16=self.is_bf16)

    def granules(self, target: Target) -> tuple[int, int]:
        unit = self._unit(target)
        return unit.rows, unit.columns

    def multiply(self, k: KernelBuilder, block: Block) -> None:
        unit, (a, b, c, rows, columns, *_) = self._unit(k.target), block
        left, right = unit.formats
        slab, strip_rows = _SLAB_BYTES // left.word.itemsize, round_up(_MIN_STRIP_ROWS, unit.rows)
        pitch = slab + CACHE_LINE // left.word.itemsize  # which spreads the rows over the cache's sets
        strip = k.stack(left.word, strip_rows * pitch).strided(pitch, 1)
        panels = k.stack(right.word, (slab + unit.extra_words) * self.max_columns)
        # A factor that has the packed type and order is read where it lies.
        is_strip = k.constant(a.strides[1], rows.dtype) == 1
        is_strip &= a.dtype is left.term is left.word and not self.lhs.narrowed
        is_panel = (columns == unit.columns) & (b.strides[0] == columns) & (b.strides[1] == 1)
        is_panel &= b.dtype is right.term is right.word and not self.rhs.narrowed

        with unit.ready(k), k.range(0, block.depth, slab * left.terms_per_word) as term:
            terms = minimum(block.depth - term, slab * left.terms_per_word)
            words = Words(b.at(term, 0).transposed, self.rhs.narrowed, right, columns, terms)
            depth = (words.depth.size + (unit.step - 1)) & -unit.step
            with k.when(~is_panel):
                pack_panels(k, words, panels, depth + unit.extra_words, unit.columns)
            if unit.extra_words:
                with k.range(0, columns, unit.columns) as j:
                    unit.finish_panel(k, panels.at(j * (depth + unit.extra_words)), depth)
            with k.range(0, rows, strip_rows) as i:
                height = minimum(rows - i, strip_rows)
                with k.when(~is_strip):
                    pack_rows(k, Words(a.at(i, term), self.lhs.narrowed, left, height, terms), strip, depth)
                part = Block(
                    a=strip.unless(is_strip, a.at(i, term)).strided(select(is_strip, a.strides[0], pitch), 1),
                    b=panels.unless(is_panel, b.at(term, 0)),
                    c=c.at(i, 0),
                    rows=height,
                    columns=columns,
                    depth=depth,
                    is_first=block.is_first & (term == 0),
                )
                _macrokernel(k, unit, part)


def _macrokernel(k: KernelBuilder, unit: Unit, block: Block) -> None:
    """Adds to the result, tile by tile, the product of a strip with panels. The first slab overwrites it.

    A tile that overhangs the result goes through the stack.
    """
    strip, panels, c, rows, columns, depth, is_first = block
    staged = k.stack(c.dtype, unit.rows * unit.columns).shaped(unit.rows, unit.columns)
    with k.range(0, rows, unit.rows) as i, k.range(0, columns, unit.columns) as j:
        height, width = minimum(rows - i, unit.rows), minimum(columns - j, unit.columns)
        is_whole, corner = (height == unit.rows) & (width == unit.columns), c.at(i, j)
        with k.range(height) as row:
            for column in range(0, unit.columns, CACHE_LINE // c.dtype.itemsize):
                corner.prefetch(row, column)
        tile = staged.unless(is_whole, corner).strided(select(is_whole, c.strides[0], unit.columns), 1)
        panel = panels.at(j * (depth + unit.extra_words))
        unit.multiply(k, strip.at(i, 0), height, panel, depth, tile, is_whole & ~is_first)
        with k.when(~is_whole):
            _add_part(k, staged, corner, height, width, is_first)


def _add_part(k: KernelBuilder, tile: Ref, c: Ref, height: Value, width: Value, is_first: Value) -> None:
    vector = min(k.target.vector_bytes, CACHE_LINE // 2) // c.dtype.itemsize
    with k.range(height) as i:
        for first, end, lanes in ((0, width & -vector, vector), (width & -vector, width, 1)):
            with k.range(first, end, lanes) as j:
                new = tile.vectors(lanes)[i, j]
                c[i, j] = select(is_first, new, c.vectors(lanes)[i, j] + new)
