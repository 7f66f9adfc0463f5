"""How the GPU kernels that multiply without a matrix unit reach their arrays."""

from collections.abc import Sequence
from typing import NamedTuple

from hlocc.codegen import types
from hlocc.codegen.gpu import GpuWriter
from hlocc.codegen.writer import Operand, Reg, integer
from hlocc.ir import DType, dtypes
from hlocc.kernels.matmul.cpu.microkernel import widened
from hlocc.kernels.matmul.problem import Problem, View


class MatmulWriter(GpuWriter):
    index_type = "i32"

    def choose_index_type(self, problems: Sequence[Problem], splits: int) -> None:
        if any(problem.span() * splits >= 2**31 - 2**24 for problem in problems):
            self.index_type = "i64"

    def index(self, value: Operand) -> Reg:
        if isinstance(value, Reg):
            return self.resize(value, self.index_type)
        return integer(int(value), self.index_type)

    def sum_of(self, *terms: tuple[Operand, Operand]) -> Reg:
        total = self.index(0)
        for x, y in terms:
            total = self.binary(
                "add nuw nsw", total, self.binary("mul nuw nsw", self.index(x), self.index(y))
            )
        return total

    def digits(self, number: Reg, sizes: Sequence[int]) -> list[Reg]:
        """The coordinates of a row-major position, after what is left over."""
        found = []
        for size in reversed(sizes):
            found.append(self.binary("urem", number, size))
            number = self.binary("udiv", number, size)
        return [number, *reversed(found)]

    def clamped(self, pointer: Reg, dtype: DType, highest: int) -> Reg:
        """The index of a dynamic slice."""
        value = self.load(pointer, types.memory_type(dtype), 0, dtype.itemsize)
        if dtype.kind == "signed":
            value = self.intrinsic("smax", value, 0)
        return self.index(self.intrinsic("umin", self.resize(value, "i64"), highest))

    def zero(self, dtype: DType, lanes: int = 0) -> Reg:
        return Reg("zeroinitializer", types.register_type(dtype), lanes)

    def add(self, x: Reg, y: Reg) -> Reg:
        return self.binary("add" if x.element[0] == "i" else "fadd", x, y)


class Array(NamedTuple):
    """One matrix of a batch."""

    start: Reg
    dtype: DType
    row: Operand
    column: Operand

    @staticmethod
    def of(
        w: MatmulWriter, pointer: Reg, view: View, batch: Sequence[Reg], *more: tuple[Reg, int]
    ) -> "Array":
        offset = w.sum_of((view.offset, 1), *zip(batch, view.batch), *more)
        return Array(
            w.address(pointer, types.memory_type(view.dtype), offset), view.dtype, view.row, view.column
        )

    def address(self, w: MatmulWriter, i: Operand, j: Operand) -> Reg:
        return w.address(self.start, types.memory_type(self.dtype), w.sum_of((i, self.row), (j, self.column)))

    def fetch(self, w: MatmulWriter, i: Operand, j: Operand, count: int = 1) -> Reg:
        """`count` aligned neighbours in memory, as they lie there."""
        lanes = count if count > 1 else 0
        return w.load(
            self.address(w, i, j), types.memory_type(self.dtype), lanes, count * self.dtype.itemsize
        )

    def unpack(self, w: MatmulWriter, raw: Reg, dtype: DType) -> list[Reg]:
        if self.dtype is dtypes.BF16 and raw.lanes:  # one instruction for each half of a word
            words = w.pure(f"bitcast {raw} to <{raw.lanes // 2} x i32>", "i32", raw.lanes // 2)
            halves = [
                w.binary(op, w.lane(words, lane), bits)
                for lane in range(words.lanes)
                for op, bits in (("shl", 16), ("and", 0xFFFF0000))
            ]
            return [widened(w, w.cast("bitcast", half, "float"), dtypes.F32, dtype) for half in halves]
        return [widened(w, w.lane(raw, lane), self.dtype, dtype) for lane in range(raw.lanes or 1)]

    def store(self, w: MatmulWriter, i: Reg, j: Reg, total: Reg) -> None:
        if total.element == "double" and self.dtype is not dtypes.F64:
            total = w.cast("fptrunc", total, "float")
        w.store(types.to_memory(w, total, self.dtype), self.address(w, i, j), self.dtype.itemsize)
