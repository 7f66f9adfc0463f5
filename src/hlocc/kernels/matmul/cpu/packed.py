"""The CPU's matrix product.

A block of the result is one piece of work. For each slab of the sum it packs the right factor, which then
stays in the second-level cache, and passes strips of the left factor, from the first level, over it.
"""

from hlocc.codegen import types
from hlocc.codegen.writer import Reg, Writer
from hlocc.ir import dtypes
from hlocc.kernels.matmul.cpu.blocks import BlockEmitter
from hlocc.kernels.matmul.cpu.launch import CpuMatmul
from hlocc.kernels.matmul.cpu.microkernel import ROWS_AHEAD, Matrix, multiply_tile, pack_panels, wide

_SLAB_BYTES = 1024  # of one row of the left factor
_STRIP_TILES = 8  # tiles of rows that are copied together, so that whole cache lines are used


class PackedEmitter(BlockEmitter):
    most_joined = 4

    def __init__(self, w: Writer, kernel: CpuMatmul) -> None:
        # A slab's sums of 8-bit products are exact in f32, whose multiply-add is one instruction.
        has_bytes = kernel.sum_type.is_integer and kernel.lhs_type.itemsize == kernel.rhs_type.itemsize == 1
        super().__init__(w, kernel, dtypes.F32 if has_bytes else None)
        tile = self.tile
        self.slab = _SLAB_BYTES // tile.dtype.itemsize
        self.panels = w.stack_array(tile.element, self.slab * self.kernel.block_columns * self.most_joined)
        self.strip = w.stack_array(tile.element, self.slab * _STRIP_TILES * tile.rows)
        self.edge = Matrix(
            w.stack_array(tile.element, tile.rows * tile.columns), kernel.sum_type, tile.columns, 1
        )

    def blocks(self, band: Reg, column: Reg, count: Reg) -> None:
        w, s = self.w, self.sizes
        i = w.binary("mul", w.binary("urem", band, s.row_blocks), s.block_rows)
        j = w.binary("mul", column, self.kernel.block_columns)
        lhs, rhs, result = self.in_batch(w.binary("udiv", band, s.row_blocks))
        rows, columns = (
            self.left(s.m, i, s.block_rows),
            self.left(s.n, j, w.binary("mul", count, self.kernel.block_columns)),
        )
        strip_rows = _STRIP_TILES * self.tile.rows
        needs_packing = Reg("false" if rhs.dtype is self.tile.dtype else "true", "i1")
        for actual, in_a_panel in (
            (s.n, self.tile.columns),
            (s.rhs_row, self.tile.columns),
            (s.rhs_column, 1),
        ):
            needs_packing = w.binary("or", needs_packing, w.binary("icmp ne", actual, in_a_panel))

        def add_slab(start: Reg, _: list[Reg]) -> None:
            depth, is_first = self.left(s.k, start, self.slab), w.binary("icmp eq", start, 0)
            source = rhs.at(w, start, j)
            with w.when(needs_packing):
                pack_panels(w, self.tile, source, depth, columns, self.panels)
            panels = w.select(needs_packing, self.panels, source.start)

            def add_strip(row: Reg, _: list[Reg]) -> None:
                height, top = self.left(rows, row, strip_rows), w.binary("add", i, row)
                strip = self.near(lhs.at(w, top, start), height, depth)
                self.multiply(strip, panels, result.at(w, top, j), height, columns, depth, is_first)

            w.loop(0, rows, add_strip, step=strip_rows)

        w.loop(0, s.k, add_slab, step=self.slab)

    def near(self, lhs: Matrix, height: Reg, depth: Reg) -> Matrix:
        """A strip of the left factor: where it lies if its rows are contiguous and of the right type, or a copy."""
        w, tile = self.w, self.tile
        by_rows = w.binary("icmp eq", wide(lhs.column), 1)

        def either(if_by_rows: Reg | int | float, otherwise: Reg | int | float) -> Reg:
            return w.select(by_rows, wide(if_by_rows), wide(otherwise))

        pitch = either(self.slab, _STRIP_TILES * tile.rows)
        source = Matrix(lhs.start, lhs.dtype, either(lhs.row, lhs.column), either(1, lhs.row))
        copy, length = Matrix(self.strip, tile.dtype, pitch, 1), either(depth, height)
        in_place = lhs.dtype is tile.dtype
        is_contiguous = w.binary("icmp eq", wide(source.column), 1)
        whole = w.select(is_contiguous, w.binary("and", length, -tile.lanes), 0)

        def copy_line(i: Reg, _: list[Reg]) -> None:
            def move(j: Reg, lanes: int) -> None:
                source.prefetch(w, w.binary("add", i, ROWS_AHEAD), j)
                w.store(source.load(w, i, j, lanes, tile.dtype), copy.address(w, i, j), tile.dtype.itemsize)

            w.loop(0, whole, lambda j, _: move(j, tile.lanes), step=tile.lanes)
            with w.when(w.binary("and", is_contiguous, w.binary("icmp slt", whole, length))):
                rest = source.load_some(w, i, whole, w.binary("sub", length, whole), tile.lanes, tile.dtype)
                w.store(rest, copy.address(w, i, whole), tile.dtype.itemsize)
            w.loop(0, w.select(is_contiguous, 0, length), lambda j, _: move(j, 0))

        w.loop(0, either(0 if in_place else height, depth), copy_line)
        start = w.select(by_rows, lhs.start, self.strip) if in_place else self.strip
        return Matrix(start, tile.dtype, either(lhs.row if in_place else pitch, 1), either(1, pitch))

    def multiply(
        self, strip: Matrix, panels: Reg, result: Matrix, height: Reg, width: Reg, depth: Reg, is_first: Reg
    ) -> None:
        w, tile = self.w, self.tile

        def tile_row(i: Reg, _: list[Reg]) -> None:
            # Past the last row, that row is read again and the sums are dropped.
            last = w.binary("sub", height, 1)
            indices = [w.intrinsic("smin", w.binary("add", i, n), last) for n in range(tile.rows)]
            rows = [strip.address(w, index, 0) for index in indices]

            def one_tile(j: Reg, _: list[Reg]) -> None:
                start = w.address(panels, tile.element, w.binary("mul", j, depth))
                panel = Matrix(start, tile.dtype, tile.columns, 1)
                for index in indices:
                    result.prefetch(w, index, j)
                sums = multiply_tile(w, tile, rows, strip.column, panel, depth, tile.zeros())
                extent = self.left(height, i, tile.rows), self.left(width, j, tile.columns)
                self.store(sums, result.at(w, i, j), *extent, is_first)

            w.loop(0, width, one_tile, step=tile.columns)

        w.loop(0, height, tile_row, step=tile.rows)

    def store(self, sums: list[Reg], result: Matrix, height: Reg, width: Reg, is_first: Reg) -> None:
        w, tile = self.w, self.tile
        add, itemsize = "add" if result.dtype.is_integer else "fadd", result.dtype.itemsize
        for number, total in enumerate(sums):
            i, v = divmod(number, tile.vectors)
            w.store(
                w.cast("fptosi", total, types.register_type(result.dtype)),
                self.edge.address(w, i, v * tile.lanes),
                itemsize,
            )

        def store_row(i: Reg, _: list[Reg]) -> None:
            def update(j: Reg | int, lanes: int) -> None:
                new, old = (matrix.load(w, i, j, lanes, result.dtype) for matrix in (self.edge, result))
                w.store(w.select(is_first, new, w.binary(add, old, new)), result.address(w, i, j), itemsize)

            with w.when(w.binary("icmp eq", width, tile.columns)):
                update(0, tile.columns)
            w.loop(0, w.binary("and", width, tile.columns - 1), lambda j, _: update(j, 0))

        w.loop(0, height, store_row)
