"""A wave's product of two small matrices on the matrix unit, for kernels that keep one factor in registers.

It adds `left @ right.T` to a tile of f32. Each lane holds some consecutive bytes of some lines of both factors, so a
fragment is one load. The unit then takes the terms in another order, but in the same for both factors.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from hlocc.dsl.builder import KernelBuilder
from hlocc.dsl.value import Value, map_lanes, vector
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F16, F32, U16, U32
from hlocc.targets import Target

_MMA = {
    BF16: "m16n8k16.row.col.f32.bf16.bf16",
    F16: "m16n8k16.row.col.f32.f16.f16",
    F32: "m16n8k8.row.col.f32.tf32.tf32",
}
_MFMA = {BF16: ("16x16x16bf16.1k", U16), F16: ("16x16x16f16", F16), F32: ("16x16x4f32", F32)}
_WMMA = {BF16: ("bf16", U16), F16: ("f16", F16)}


@dataclass(frozen=True)
class WaveProduct(ABC):
    """A tile has a row for each line of the left factor, and a column for each of the right."""

    dtype: DType
    rows: int = 16
    columns: int = 16
    fragments: int = 4  # in a line
    words: int = 4  # of 32 bits, in a fragment

    @staticmethod
    def of(target: Target, dtype: DType, exact: bool) -> "WaveProduct | None":
        """The chip's way with factors of this type, if it has one. NVIDIA's shortens f32 to TF32."""
        if target.vendor == "nvidia":
            return _Mma(dtype, columns=8) if dtype in _MMA and not (exact and dtype is F32) else None
        if target.family in ("cdna2", "cdna3", "cdna4") and not target.is_generic:
            return _Mfma(dtype) if dtype in _MFMA else None
        if target.family in ("rdna3", "rdna4") and dtype in _WMMA:
            return (
                _Wmma(dtype, fragments=1, words=8) if target.family == "rdna3" else _Wmma(dtype, fragments=2)
            )
        return None

    @property
    def depth(self) -> int:
        return self.fragments * self.words * U32.itemsize // self.dtype.itemsize

    @property
    def type_name(self) -> str:
        """What the unit multiplies, as `Machine.slowdown` names it."""
        return self.dtype.name

    def place(self, k: KernelBuilder) -> tuple[Value, Value]:
        """The line that this lane holds a fragment of, and the fragment's first word in that line.

        Of the left factor it also holds that fragment of the lines that are multiples of `columns` further on.
        """
        fragment, line = divmod(k.lane, self.columns)
        return line, fragment % self.fragments * self.words

    def zeros(self, k: KernelBuilder) -> Value:
        return k.constant(0.0, F32, self.rows * self.columns // k.target.wave_size)

    def shortened(self, x: Value) -> Value:
        """An f32 rounded to the digits that the unit takes of it, where the unit itself would truncate."""
        return x

    @abstractmethod
    def sum_places(self, k: KernelBuilder) -> list[tuple[Value, Value]]:
        """The row and column of each of this lane's sums."""

    @abstractmethod
    def accumulate(self, left: Sequence[Value], right: Value, sums: Value) -> Value:
        """The fragments are vectors of u32. All lanes of the wave must take part."""


class _Mma(WaveProduct):
    @property
    def type_name(self) -> str:
        return "tf32" if self.dtype is F32 else self.dtype.name

    def place(self, k: KernelBuilder) -> tuple[Value, Value]:
        line, fragment = divmod(k.lane, self.fragments)
        return line, fragment * self.words

    def shortened(self, x: Value) -> Value:
        def to_tf32(lane: Value) -> Value:
            return lane.derive(f"call i32 @llvm.nvvm.f2tf32.rna({lane})", U32).bitcast(F32)

        return map_lanes(to_tf32, x) if self.dtype is F32 else x

    def sum_places(self, k: KernelBuilder) -> list[tuple[Value, Value]]:
        line, fragment = divmod(k.lane, self.fragments)
        return [(line + down, 2 * fragment + across) for down in (0, self.columns) for across in range(2)]

    def accumulate(self, left: Sequence[Value], right: Value, sums: Value) -> Value:
        registers = "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}"
        assembly = f"mma.sync.aligned.{_MMA[self.dtype]}.f32 {registers};"
        kind, constraints = "{float, float, float, float}", "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f"
        for word in range(0, self.words, 2):
            factors = [line[word + n] for n in range(2) for line in left] + [right[word], right[word + 1]]
            call = f'call {kind} asm "{assembly}", "{constraints}"({", ".join(map(str, [*factors, *sums]))})'
            result = sums.writer.effect(f"{call} convergent nounwind memory(none)")
            sums = vector(
                [sums.derive(f"extractvalue {kind} {result}, {n}", lanes=1) for n in range(sums.lanes)]
            )
        return sums


class _Mfma(WaveProduct):
    def sum_places(self, k: KernelBuilder) -> list[tuple[Value, Value]]:
        quarter, column = divmod(k.lane, self.columns)
        return [(4 * quarter + down, column) for down in range(4)]

    def accumulate(self, left: Sequence[Value], right: Value, sums: Value) -> Value:
        (name, element), words = _MFMA[self.dtype], 1 if self.dtype is F32 else 2
        for word in range(0, self.words, words):
            a, b = (fragment[word : word + words].bitcast(element) for fragment in (left[0], right))
            call = f"call {sums.type} @llvm.amdgcn.mfma.f32.{name}({a}, {b}, {sums}, i32 0, i32 0, i32 0)"
            sums = Value(sums.writer, sums.writer.effect(call), F32, sums.lanes)
        return sums


class _Wmma(WaveProduct):
    """On RDNA 3 both halves of a wave hold the same whole lines, and have every other row of the tile."""

    def sum_places(self, k: KernelBuilder) -> list[tuple[Value, Value]]:
        half, column = divmod(k.lane, self.columns)
        return [(half + 2 * down if self.fragments == 1 else 8 * half + down, column) for down in range(8)]

    def accumulate(self, left: Sequence[Value], right: Value, sums: Value) -> Value:
        name, element = _WMMA[self.dtype]
        a, b = left[0].bitcast(element), right.bitcast(element)
        call = f"call {sums.type} @llvm.amdgcn.wmma.f32.16x16x16.{name}({a}, {b}, {sums})"
        return Value(sums.writer, sums.writer.effect(call), F32, sums.lanes)
