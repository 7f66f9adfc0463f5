"""The parts of a matrix product on the CPU: a tile of sums held in registers, and packing of what it reads."""

from collections.abc import Sequence
from typing import NamedTuple

from hlocc.codegen import types
from hlocc.codegen.writer import Operand, Reg, Writer, integer, mangled, real
from hlocc.ir import DType, dtypes
from hlocc.kernels.matmul.select.tiling import cpu_tile_vectors
from hlocc.targets import Target

ROWS_AHEAD = 8  # the hardware does not foresee steps from one row to the next


class Tile(NamedTuple):
    """`rows` x `vectors` registers of sums, each of `lanes` columns."""

    dtype: DType
    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def for_target(target: Target, dtype: DType) -> "Tile":
        """As many sums as leave a register for each vector of the right factor and for one left element."""
        return Tile(dtype, 6, cpu_tile_vectors(target), target.vector_bytes // dtype.itemsize)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def element(self) -> str:
        return types.register_type(self.dtype)

    def zeros(self) -> list[Reg]:
        return [Reg("zeroinitializer", self.element, self.lanes)] * (self.rows * self.vectors)


class Matrix(NamedTuple):
    """Elements in memory. Strides are i64 registers or numbers."""

    start: Reg
    dtype: DType
    row: Operand
    column: Operand

    def address(self, w: Writer, i: Operand, j: Operand) -> Reg:
        offset = w.binary("add", w.binary("mul", wide(i), self.row), w.binary("mul", wide(j), self.column))
        return w.address(self.start, types.memory_type(self.dtype), offset)

    def at(self, w: Writer, i: Operand, j: Operand) -> "Matrix":
        return self._replace(start=self.address(w, i, j))

    def transposed(self) -> "Matrix":
        return self._replace(row=self.column, column=self.row)

    def prefetch(self, w: Writer, i: Operand, j: Operand) -> None:
        """The place need not exist."""
        flags = [Reg(flag, "i32") for flag in "031"]  # to read, into every cache, as data
        w.do(w.call_text("llvm.prefetch.p0", "void", [self.address(w, i, j), *flags]))

    def load(self, w: Writer, i: Operand, j: Operand, lanes: int, dtype: DType) -> Reg:
        """`lanes` neighbours in memory, widened to `dtype`."""
        raw = w.load(self.address(w, i, j), types.memory_type(self.dtype), lanes, self.dtype.itemsize)
        return widened(w, raw, self.dtype, dtype)

    def load_some(self, w: Writer, i: Operand, j: Operand, count: Reg, lanes: int, dtype: DType) -> Reg:
        """Likewise, but lanes from `count` on are zero, and their memory need not exist."""
        element = types.memory_type(self.dtype)
        numbers = w.vector([integer(lane, "i32") for lane in range(lanes)])
        mask = w.binary("icmp slt", numbers, w.resize(count, "i32"))
        zeros = Reg("zeroinitializer", element, lanes)
        name = f"llvm.masked.load.{mangled(element, lanes)}.p0"
        text = w.call_text(name, zeros.type, [self.address(w, i, j), mask, zeros])
        raw = w.effect(text.replace("(ptr ", "(ptr align 1 ", 1), element, lanes)
        return widened(w, raw, self.dtype, dtype)


def wide(value: Operand) -> Reg:
    return value if isinstance(value, Reg) else integer(int(value), "i64")


def widened(w: Writer, raw: Reg, source: DType, dtype: DType) -> Reg:
    """Elements as they were loaded, in the registers of a type that holds them all."""
    value = _from_fp8(w, raw, source) if source.is_narrow else types.from_memory(w, raw, source)
    element = types.register_type(dtype)
    if source.is_float:
        return w.cast("fpext", value, element)
    if dtype.is_float:
        return w.cast("sitofp" if source.kind == "signed" else "uitofp", value, element)
    return w.resize(value, element, source.kind == "signed")


def _from_fp8(w: Writer, raw: Reg, dtype: DType) -> Reg:
    """f8e5m2 is the upper byte of an f16. With one more bit of exponent, f8e4m3fn is too, but for its bias."""
    if dtype is dtypes.F8E5M2:
        return types.from_memory(w, w.binary("shl", w.resize(raw, "i16"), 8), dtypes.F16)
    bits = w.binary("and", w.binary("shl", w.resize(raw, "i16", signed=True), 7), 0xBF80)
    value = w.binary("fmul", types.from_memory(w, bits, dtypes.F16), 256.0)
    return w.select(w.binary("icmp eq", w.binary("and", raw, 0x7F), 0x7F), float("nan"), value)


def multiply_add(w: Writer, x: Reg, y: Reg, total: Reg) -> Reg:
    if total.element[0] == "i":
        return w.binary("add", w.binary("mul", x, y), total)
    return w.intrinsic("fmuladd", x, y, total)


def multiply_tile(
    w: Writer,
    tile: Tile,
    rows: Sequence[Reg],
    step: Operand,
    panel: Matrix,
    depth: Operand,
    sums: Sequence[Reg],
) -> list[Reg]:
    """Adds `depth` terms to the sums, which are listed row by row.

    `rows` points at the first element of each row of the left factor, and the next is `step` elements on.
    `panel` is the right factor, with contiguous columns.
    """

    def term(index: Reg, totals: list[Reg]) -> list[Reg]:
        right = [panel.load(w, index, v * tile.lanes, tile.lanes, tile.dtype) for v in range(tile.vectors)]
        offset, results = w.binary("mul", index, step), []
        for number, row in enumerate(rows):
            left = w.load(w.address(row, tile.element, offset), tile.element, 0, tile.dtype.itemsize)
            results += [multiply_add(w, left, x, t) for x, t in zip(right, totals[number * tile.vectors :])]
        return results

    def two_terms(index: Reg, totals: list[Reg]) -> list[Reg]:
        return term(w.binary("add", index, 1), term(index, totals))

    even = w.binary("and", wide(depth), -2)
    return w.loop(even, wide(depth), term, w.loop(0, even, two_terms, sums, step=2))


def pack_panels(w: Writer, tile: Tile, source: Matrix, depth: Reg, columns: Reg, packed: Reg) -> None:
    """Copies `depth` x `columns` of a matrix with any strides into panels that `multiply_tile` reads.

    Panel p is the row-major `depth` x `tile.columns` matrix at element `p * depth * tile.columns` of `packed`.
    The last is filled up with zeros.
    """
    side, itemsize = min(tile.lanes, 8), tile.dtype.itemsize

    def place(i: Operand, j: Reg) -> Reg:
        within = w.binary("and", j, tile.columns - 1)
        start = w.binary("add", w.binary("mul", w.binary("sub", j, within), depth), within)
        return w.address(packed, tile.element, w.binary("add", start, w.binary("mul", wide(i), tile.columns)))

    def copy_row(i: Reg, _: list[Reg]) -> None:
        def copy(j: Reg, _: list[Reg]) -> None:
            source.prefetch(w, w.binary("add", i, ROWS_AHEAD), j)
            w.store(source._replace(column=1).load(w, i, j, tile.columns, tile.dtype), place(i, j), itemsize)

        w.loop(0, copied, copy, step=tile.columns)
        with w.when(w.binary("icmp slt", copied, columns)):
            rest = source._replace(column=1).load_some(
                w, i, copied, w.binary("sub", columns, copied), tile.columns, tile.dtype
            )
            w.store(rest, place(i, copied), itemsize)

    def turn_columns(j: Reg, _: list[Reg]) -> None:
        def turn(i: Reg, _: list[Reg]) -> None:
            corner = source._replace(row=1).at(w, i, j)
            lines = transposed(w, [corner.load(w, 0, n, side, tile.dtype) for n in range(side)])
            for n, line in enumerate(lines):
                w.store(line, w.address(place(i, j), tile.element, n * tile.columns), itemsize)

        w.loop(0, turned_depth, turn, step=side)

    def finish_row(i: Reg, _: list[Reg]) -> None:
        def copy(j: Reg, _: list[Reg]) -> None:
            value = source.load(w, i, w.intrinsic("smin", j, w.binary("sub", columns, 1)), 0, tile.dtype)
            zero = integer(0, tile.element) if tile.dtype.is_integer else real(0.0, tile.element)
            w.store(w.select(w.binary("icmp slt", j, columns), value, zero), place(i, j), itemsize)

        done = w.select(w.binary("icmp slt", i, turned_depth), turned, 0)
        w.loop(done, w.binary("and", w.binary("add", columns, tile.columns - 1), -tile.columns), copy)

    along_rows = w.binary("icmp eq", wide(source.column), 1)
    along_columns = w.binary("icmp eq", w.select(along_rows, 0, wide(source.row)), 1)
    copied = w.binary("and", columns, -tile.columns)
    turned = w.select(along_columns, w.binary("and", columns, -side), 0)
    turned_depth = w.binary("and", depth, -side)
    w.loop(0, w.select(along_rows, depth, 0), copy_row)
    w.loop(0, turned, turn_columns, step=side)
    w.loop(0, w.select(along_rows, 0, depth), finish_row)


def transposed(w: Writer, lines: list[Reg]) -> list[Reg]:
    """The columns of a square of vectors. Each round exchanges one bit of the row with one of the lane."""
    side, bit = len(lines), 1
    while bit < side:
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        high = [side + lane if lane & bit else lane + bit for lane in range(side)]
        lines = [w.shuffle(lines[n & ~bit], high if n & bit else low, lines[n | bit]) for n in range(side)]
        bit *= 2
    return lines
