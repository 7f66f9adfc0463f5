"""What the CPU's matrix kernels share. They read sizes and strides from a table, so one binary serves all."""

import abc

from hlocc.codegen import types
from hlocc.codegen.writer import Reg, Writer
from hlocc.dsl.source import LlvmSource
from hlocc.ir import DType
from hlocc.kernels.matmul.cpu.launch import CpuMatmul, CpuTable
from hlocc.kernels.matmul.cpu.microkernel import Matrix, Tile, wide


class BlockEmitter(abc.ABC):
    most_joined: int  # neighbouring blocks that one thread was given are done together

    def __init__(self, w: Writer, kernel: CpuMatmul, tile_type: DType | None = None) -> None:
        self.w, self.kernel = w, kernel
        self.tile = Tile.for_target(w.target, tile_type or kernel.sum_type)
        lhs, rhs, self.table, result = (
            w.load(w.address(Reg("%arguments", "ptr"), "ptr", number), "ptr", 0, 8) for number in range(4)
        )
        self.sizes = s = CpuTable(*(self.entry(number) for number in range(len(CpuTable._fields))))
        self.arrays = (
            Matrix(lhs, kernel.lhs_type, s.lhs_row, s.lhs_column),
            Matrix(rhs, kernel.rhs_type, s.rhs_row, s.rhs_column),
            Matrix(result, kernel.sum_type, s.result_row, 1),
        )

    def entry(self, index: Reg | int) -> Reg:
        return self.w.load(self.w.address(self.table, "i64", index), "i64", 0, 8)

    def left(self, total: Reg, start: Reg, most: Reg | int) -> Reg:
        return self.w.intrinsic("smin", self.w.binary("sub", total, start), most)

    def run_tasks(self) -> None:
        w = self.w
        first, last = (
            w.binary("udiv", w.binary("mul", Reg(bound, "i64"), self.sizes.blocks), self.kernel.tasks)
            for bound in ("%begin", "%end")
        )

        def visit(number: Reg, state: list[Reg]) -> list[Reg]:
            column = w.binary("urem", number, self.sizes.column_blocks)
            count = self.left(self.sizes.column_blocks, column, self.left(last, number, self.most_joined))
            is_due = w.binary("icmp eq", number, state[0])
            with w.when(is_due):
                self.blocks(w.binary("udiv", number, self.sizes.column_blocks), column, count)
            return [w.select(is_due, w.binary("add", number, count), state[0])]

        w.loop(first, last, visit, [first])

    @abc.abstractmethod
    def blocks(self, band: Reg, column: Reg, count: Reg) -> None:
        """Computes `count` neighbouring blocks, from number `column` of one band of rows."""

    def in_batch(self, batch: Reg) -> list[Matrix]:
        """The table goes on with a size and three strides for each batch axis."""
        w, first = self.w, wide(len(CpuTable._fields))

        def add_axis(at: Reg, state: list[Reg]) -> list[Reg]:
            size, *strides = (self.entry(w.binary("add", at, n)) for n in range(4))
            index = w.binary("urem", state[0], size)
            offsets = [w.binary("add", o, w.binary("mul", index, s)) for o, s in zip(state[1:], strides)]
            return [w.binary("udiv", state[0], size), *offsets]

        starts = [batch, self.sizes.lhs_offset, self.sizes.rhs_offset, wide(0)]
        offsets = w.loop(first, self.sizes.length, add_axis, starts, step=4)[1:]
        return [
            array._replace(start=w.address(array.start, types.memory_type(array.dtype), offset))
            for array, offset in zip(self.arrays, offsets)
        ]

    def source(self, name: str) -> LlvmSource:
        self.run_tasks()
        # A packed slab is larger than a guard page, so the stack must be touched as it grows.
        attributes = 'nounwind "probe-stack"="inline-asm"'
        header = f"define void @{name}(ptr %arguments, i64 %begin, i64 %end) {attributes}"
        return LlvmSource(self.w.finish(header), (self.kernel.tasks, 1, 1))
