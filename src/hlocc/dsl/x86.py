"""What is best written in x86's own instructions.

In a product of narrow numbers, each 32-bit lane holds neighbouring terms of one sum.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from hlocc.dsl.builder import KernelBuilder
from hlocc.dsl.functions import select
from hlocc.dsl.ref import Ref
from hlocc.dsl.value import Value, llvm_type
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, S8, S16, U8, U16, U64

AMX_ROWS, AMX_LANES = 16, 16  # of one tile register
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}  # by the lanes
_ZMM_LANES = 16
_SIGNS = {S8: "s", U8: "u"}
_CONFIGURATION_BYTES, _PALETTE, _WIDTHS_OFFSET, _HEIGHTS_OFFSET = 64, 1, 16, 48

Tmm = IntEnum("Tmm", "TMM0 TMM1 TMM2 TMM3 TMM4 TMM5 TMM6 TMM7", start=0)


def extreme(opcode: str, x: Value, y: Value) -> Value:
    """The `maximum` or `minimum` of floats in two dependent instructions, where LLVM's takes five.

    x86's instruction gives its second operand if the two are zeros or either is NaN, so it runs both ways, and the
    bits are merged. A NaN stays one, but may get another sign and payload.
    """
    if opcode == "minimum":
        return (select(x < y, x, y).unsigned | select(y < x, y, x).unsigned).bitcast(x.dtype)
    first, second, sign = select(x > y, x, y).unsigned, select(y > x, y, x).unsigned, 1 << x.dtype.bits - 1
    return ((first | second) ^ (first ^ second) & sign).bitcast(x.dtype)


def dot_s16(x: Value, y: Value, total: Value) -> Value:
    """Adds the products of each lane's two s16. With VNNI, LLVM makes one instruction of it."""
    name = _PMADDWD[total.lanes]
    return total + total.derive(f"call {total.type} @llvm.x86.{name}({x.bitcast(S16)}, {y.bitcast(S16)})")


def dot_u8_s8(unsigned: Value, signed: Value, total: Value) -> Value:
    """Adds the products of each lane's four bytes. It needs VNNI."""
    operands = f"{total}, {unsigned.bitcast(U8)}, {signed.bitcast(S8)}"
    return total.derive(f"call {total.type} @llvm.x86.avx512.vpdpbusd.{32 * total.lanes}({operands})")


def dot_bf16(x: Value, y: Value, total: Value) -> Value:
    """Adds the products of each lane's two bf16, with subnormals taken as zero. It needs AVX-512 BF16."""
    if (lanes := total.lanes) > _ZMM_LANES:
        halves = slice(lanes // 2), slice(lanes // 2, lanes)
        low, high = (dot_bf16(x[half], y[half], total[half]) for half in halves)
        return low.shuffle(range(lanes), high)
    operands = f"{total}, {x.bitcast(BF16)}, {y.bitcast(BF16)}"
    return total.derive(f"call {total.type} @llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}({operands})")


def bf16_bits(x: Value) -> Value:
    """Rounds f32 to bf16, with subnormals taken as zero. It needs AVX-512 BF16."""
    return x.derive(f"fptrunc {x} to {llvm_type(BF16, x.lanes)}", BF16).bitcast(U16)


class Amx:
    """The eight tile registers. They are usable while they are `configured`, and nothing else may use them then."""

    def __init__(self, k: KernelBuilder) -> None:
        self._k, self._writer = k, k.constant(0).writer

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Gives every register its full size. Releasing them spares the system from saving them with the thread."""
        layout = self._k.stack(U8, _CONFIGURATION_BYTES)
        layout.vectors(_CONFIGURATION_BYTES)[0] = 0
        layout[0] = _PALETTE
        layout.at(_WIDTHS_OFFSET).viewed_as(U16).vectors(len(Tmm))[0] = 4 * AMX_LANES
        layout.vectors(len(Tmm))[_HEIGHTS_OFFSET] = AMX_ROWS
        self._call("ldtilecfg", str(layout.pointer))
        yield
        self._call("tilerelease")

    def zero(self, tile: Tmm) -> None:
        self._call("tilezero", tile)

    def load(self, tile: Tmm, matrix: Ref, *, is_streamed: bool = False) -> None:
        """What is streamed does not displace other data from the first-level cache."""
        self._call("tileloaddt164" if is_streamed else "tileloadd64", tile, self._rows_of(matrix))

    def store(self, tile: Tmm, matrix: Ref) -> None:
        self._call("tilestored64", tile, self._rows_of(matrix))

    def multiply(self, sums: Tmm, left: Tmm, right: Tmm, types: tuple[DType, DType]) -> None:
        """Adds the product of two tiles of bf16, with subnormals taken as zero, or of bytes."""
        name = "tdpbf16ps" if BF16 in types else f"tdpb{_SIGNS[types[0]]}{_SIGNS[types[1]]}d"
        self._call(name, sums, left, right)

    def _rows_of(self, matrix: Ref) -> str:
        return f"{matrix.pointer}, {self._k.constant(matrix.strides[0], U64) * matrix.dtype.itemsize}"

    def _call(self, name: str, *operands: Tmm | str) -> None:
        texts = (f"i8 {x.value}" if isinstance(x, Tmm) else x for x in operands)
        self._writer.statement(f"call void @llvm.x86.{name}({', '.join(texts)})")
