"""How a kernel is called: its signature, its arguments and its place in the grid.

Every kernel takes pointers alone: its step's reads, then its writes, each aligned to 16 bytes or more. A launch
may run several independent copies, and argument `n` of copy `c` is then pointer `n * copies + c`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from hlocc.dsl.intrinsics import BY_VENDOR
from hlocc.dsl.ref import GENERIC, GLOBAL, SHARED, Pointer
from hlocc.dsl.value import Value, llvm_type
from hlocc.dsl.writer import Writer
from hlocc.intmath import round_up
from hlocc.ir import DType
from hlocc.ir.dtypes import U32, U64
from hlocc.program.kernel import TensorMap

SHARED_POOL = "@pool"  # the shared memory of a kernel's subroutines
_DYNAMIC_POOL, _DYNAMIC_ALIGNMENT = "@dynamic", 1024


class Parameter(NamedTuple):
    is_written: bool
    is_aliased: bool
    align: int


class Abi(ABC):
    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    @abstractmethod
    def pointers(self, parameters: Sequence[Parameter], copies: int, copy: Value) -> list[Pointer]:
        """The arguments of one copy."""

    @abstractmethod
    def shared(self, dtype: DType, count: int) -> Pointer:
        """A new array that the threads of a block share."""

    @abstractmethod
    def header(self, name: str, threads: int, low_occupancy: bool) -> str:
        """The first line of the function."""

    def _from_table(self, table: Pointer, space: str, count: int, copies: int, copy: Value) -> list[Pointer]:
        slots = [(copy + n * copies).to(U64) for n in range(count)]
        addresses = [self.writer.pure(f"getelementptr {space}, {table}, {slot}") for slot in slots]
        return [
            Pointer(self.writer.effect(f"load {space}, {table.space} {a}, align 8"), space) for a in addresses
        ]


class CpuAbi(Abi):
    """`void name(ptr arguments, i64 begin, i64 end, i64 threads)` runs a range of tasks.

    So many threads run disjoint ranges at once.
    """

    def task_range(self) -> tuple[Value, Value]:
        return Value(self.writer, "%begin", U64), Value(self.writer, "%end", U64)

    def threads(self) -> Value:
        return Value(self.writer, "%threads", U64)

    def pointers(self, parameters: Sequence[Parameter], copies: int, copy: Value) -> list[Pointer]:
        return self._from_table(Pointer("%arguments", GENERIC), GENERIC, len(parameters), copies, copy)

    def shared(self, dtype: DType, count: int) -> Pointer:
        return Pointer(self.writer.alloca(llvm_type(dtype), count), GENERIC)

    def header(self, name: str, threads: int, low_occupancy: bool) -> str:
        # A frame larger than the guard page must touch the stack as it grows.
        parameters = "ptr %arguments, i64 %begin, i64 %end, i64 %threads"
        return f'define void @{name}({parameters}) nounwind "probe-stack"="inline-asm" section ".text.{name}"'


class GpuAbi(Abi):
    """The pointers are parameters. With several copies they are a table, from which the block's y picks."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self._vendor = BY_VENDOR[writer.target.vendor]
        self._signature = ""
        self.dynamic_lds_bytes = self.resident_blocks = 0
        self.tensor_maps: list[TensorMap] = []

    def block_id(self, axis: str) -> Value:
        return Value(self.writer, self.writer.pure(self._vendor.block_id.format(axis=axis)), U32)

    def pointers(self, parameters: Sequence[Parameter], copies: int, copy: Value) -> list[Pointer]:
        if copies > 1:
            table, size = Pointer("%table", self._vendor.table_space), len(parameters) * copies
            self._signature = (
                f"{table.space} {self._vendor.table_passing}([{size} x {GLOBAL}]) align 8 %table"
            )
            return self._from_table(table, GLOBAL, len(parameters), copies, copy)
        promises = [
            "" if p.is_aliased else "noalias" if p.is_written else "noalias readonly" for p in parameters
        ]
        self._signature = ", ".join(
            f"{GLOBAL} {promises[n]} align {p.align} %arg{n}" for n, p in enumerate(parameters)
        )
        return [Pointer(f"%arg{n}", GLOBAL) for n in range(len(parameters))]

    def shared(self, dtype: DType, count: int) -> Pointer:
        return define_shared(self.writer, self.writer.fresh("@lds"), dtype, count)

    def dynamic_shared(self, size: int, align: int) -> Pointer:
        declaration = f"external addrspace(3) global [0 x i8], align {_DYNAMIC_ALIGNMENT}"
        self.writer.globals.definitions[_DYNAMIC_POOL] = f"{_DYNAMIC_POOL} = {declaration}"
        start = round_up(self.dynamic_lds_bytes, align)
        self.dynamic_lds_bytes = start + size
        return Pointer(f"getelementptr (i8, {SHARED} {_DYNAMIC_POOL}, i32 {start})", SHARED)

    def tensor_map(self, tensor: TensorMap) -> Pointer:
        name = f"%map{len(self.tensor_maps)}"
        self.tensor_maps.append(tensor)
        self._signature += f", {GENERIC} {self._vendor.table_passing}([128 x i8]) align 64 {name}"
        return Pointer(name, GENERIC)

    def header(self, name: str, threads: int, low_occupancy: bool) -> str:
        attributes = self._vendor.block_size.format(threads=threads)
        if low_occupancy:
            attributes += " " + self._vendor.low_occupancy
        elif self.resident_blocks:
            attributes += " " + self._vendor.resident_blocks.format(blocks=self.resident_blocks)
        convention = self._vendor.calling_convention
        return f"define {convention} void @{name}({self._signature}) convergent nounwind {attributes}"


class SubroutineAbi(GpuAbi):
    """A kernel as a function that a larger GPU kernel calls, with the pointers and the number of a block."""

    shared_bytes = 0

    def block_id(self, axis: str) -> Value:
        return Value(self.writer, "%block", U32)

    def pointers(self, parameters: Sequence[Parameter], copies: int, copy: Value) -> list[Pointer]:
        assert copies == 1
        pointers = [Pointer(f"%arg{n}", GLOBAL) for n in range(len(parameters))]
        self._signature = ", ".join([*map(str, pointers), "i32 %block"])
        return pointers

    def shared(self, dtype: DType, count: int) -> Pointer:
        """A block runs one subroutine at a time, so each takes its arrays from the start of one pool."""
        pointer = Pointer(f"getelementptr (i8, {SHARED} {SHARED_POOL}, i32 {self.shared_bytes})", SHARED)
        self.shared_bytes += round_up(dtype.itemsize * count, 16)
        return pointer

    def header(self, name: str, threads: int, low_occupancy: bool) -> str:
        return f"define internal void @{name}({self._signature}) alwaysinline convergent"


def define_shared(writer: Writer, name: str, dtype: DType, count: int) -> Pointer:
    array = f"[{count} x {llvm_type(dtype)}]"
    writer.globals.definitions[name] = f"{name} = internal addrspace(3) global {array} undef, align 16"
    return Pointer(name, SHARED)
