"""The ways in which a CPU multiplies one tile of a product, and the choice among them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from hlocc.dsl import KernelBuilder, Ref, Value, fma, x86
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F32, S8, S16, S32, U8, U32
from hlocc.kernels.matmul.cpu.packing import Format
from hlocc.kernels.microkernel import (
    AMX_TILE_ROWS,
    TILE_ROWS,
    MultiplyAdd,
    Tile,
    amx_microkernel,
    bf16_speedup,
    microkernel,
)
from hlocc.targets import Target

_SIGN_BITS = 0x80808080  # of the four bytes in a word


class Unit(ABC):
    """Multiplies `rows` of the left factor with a panel of `columns`, in steps of `step` words."""

    rows: int
    columns: int
    step = 1
    extra_words = 0  # at the end of each of a panel's columns, which `finish_panel` fills
    formats: tuple[Format, Format]

    @contextmanager
    def ready(self, k: KernelBuilder) -> Iterator[None]:
        """`multiply` may be used in this block."""
        yield

    def finish_panel(self, k: KernelBuilder, panel: Ref, depth: Value) -> None:
        """Fills the extra words of a unit that has some."""
        raise NotImplementedError

    @abstractmethod
    def multiply(
        self, k: KernelBuilder, left: Ref, height: Value, panel: Ref, depth: Value, c: Ref, adds: Value
    ) -> None:
        """Stores a whole tile in `c`, or adds to it. The sums past `height` rows have no meaning."""


class VectorUnit(Unit):
    """The microkernel, with an instruction that adds the products of two words to each lane."""

    rows = TILE_ROWS

    def __init__(self, tile: Tile, left: Format, right: Format, multiply_add: MultiplyAdd) -> None:
        self._tile, self.columns, self.formats = tile, tile.columns, (left, right)
        self._multiply_add = multiply_add

    def multiply(
        self, k: KernelBuilder, left: Ref, height: Value, panel: Ref, depth: Value, c: Ref, adds: Value
    ) -> None:
        tile, c = self._tile, c.vectors(self._tile.lanes)
        rows = [left.row(row).unless(height <= row, left) for row in range(self.rows)]
        sums = k.vars(self._starts(k, panel, depth) * self.rows)
        microkernel(k, tile, rows, panel, depth, sums, self._multiply_add)
        totals = k.vars([total.to(c.dtype) for total in sums.values])
        with k.when(adds):
            totals.values = [c[place] + total for place, total in zip(tile.places, totals.values)]
        for place, total in zip(tile.places, totals.values):
            c[place] = total

    def _starts(self, k: KernelBuilder, panel: Ref, depth: Value) -> list[Value]:
        """The first value of each of a row's vectors of sums."""
        return [k.constant(0, self._tile.dtype, self._tile.lanes)] * (self.columns // self._tile.lanes)


class VnniUnit(VectorUnit):
    """Its instruction takes one signed and one unsigned byte.

    If both factors have one type, 128 is added to or taken from each left byte, by flipping its sign bit. What that
    adds to a column's sums is taken off beforehand: each panel ends with one more word for it.
    """

    def __init__(self, tile: Tile, left: DType, right: DType) -> None:
        def multiply_add(x: Value, y: Value, total: Value) -> Value:
            return x86.dot_u8_s8(*((x, y) if right is S8 else (y, x)), total)

        super().__init__(tile, Format(left, _SIGN_BITS if left is right else 0), Format(right), multiply_add)
        self.extra_words = int(left is right)

    def finish_panel(self, k: KernelBuilder, panel: Ref, depth: Value) -> None:
        panel, lanes = panel.strided(self.columns, 1).vectors(self._tile.lanes), self._tile.lanes
        columns, offsets = range(0, self.columns, lanes), k.constant(_SIGN_BITS, U32, lanes)
        sums = k.vars(super()._starts(k, panel, depth))
        with k.range(depth) as word:
            sums.values = [
                self._multiply_add(offsets, panel[word, j], x) for j, x in zip(columns, sums.values)
            ]
        for j, total in zip(columns, sums.values):
            panel[depth, j] = -total

    def _starts(self, k: KernelBuilder, panel: Ref, depth: Value) -> list[Value]:
        if not self.extra_words:
            return super()._starts(k, panel, depth)
        last = panel.at(depth * self.columns).vectors(self._tile.lanes)
        return [last[j].signed for j in range(0, self.columns, self._tile.lanes)]


class AmxUnit(Unit):
    rows, columns, step = AMX_TILE_ROWS, 2 * x86.AMX_LANES, x86.AMX_LANES

    def __init__(self, left: DType, right: DType) -> None:
        self._types, self.formats = (left, right), (Format(left), Format(right))

    @contextmanager
    def ready(self, k: KernelBuilder) -> Iterator[None]:
        with x86.Amx(k).configured():
            yield

    def multiply(
        self, k: KernelBuilder, left: Ref, height: Value, panel: Ref, depth: Value, c: Ref, adds: Value
    ) -> None:
        panel = panel.strided(self.columns, 1)
        amx_microkernel(k, self._types, left, panel, depth, c, adds=adds, is_streamed=True)


def choose_unit(target: Target, left: DType, right: DType, tile: Tile, *, is_bf16: bool) -> Unit:
    """The fastest for factors of these types. `is_bf16` allows the instructions for that type."""
    features, sum_type = target.features.replace("+", "").split(","), tile.dtype
    if sum_type is S32 and {left, right} <= {S8, U8}:
        if "amx-int8" in features:
            return AmxUnit(left, right)
        if "avx512vnni" in features or "avxvnni" in features:
            return VnniUnit(tile, left, right)
        if target.family == "x86-64":
            return VectorUnit(tile, Format(S16), Format(S16), x86.dot_s16)
        # A slab's sums of 8-bit products are exact in f32, whose multiply-add is one instruction.
        return VectorUnit(tile._replace(dtype=F32), Format(F32), Format(F32), fma)
    if is_bf16 and "amx-bf16" in features:
        return AmxUnit(BF16, BF16)
    if is_bf16 and bf16_speedup(target) > 1:
        return VectorUnit(tile, Format(BF16), Format(BF16), x86.dot_bf16)
    return VectorUnit(tile, Format(sum_type), Format(sum_type), fma)
