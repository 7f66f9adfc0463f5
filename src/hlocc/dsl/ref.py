"""Indexed views of memory: global, a block's shared memory (LDS), or the stack."""

from dataclasses import dataclass
from typing import NamedTuple

from hlocc.dsl import formats
from hlocc.dsl.functions import linear
from hlocc.dsl.intrinsics import BY_VENDOR
from hlocc.dsl.value import Integer, Operand, Value, constant, llvm_type
from hlocc.dsl.writer import Writer
from hlocc.ir import DType
from hlocc.ir.dtypes import S64, U32, U64
from hlocc.ir.shape import row_major_strides

GLOBAL, SHARED, GENERIC = "ptr addrspace(1)", "ptr addrspace(3)", "ptr"
MAX_ALIGNMENT = 16  # bytes; every kernel argument has it

Indices = Integer | tuple[Integer, ...]


class Pointer(NamedTuple):
    name: str
    space: str

    def __str__(self) -> str:
        return f"{self.space} {self.name}"


@dataclass(frozen=True, eq=False)
class Ref:
    """A strided view of elements of one type: `a[i, j]` loads, and `a[i, j] = x` stores.

    A load gives the type's register form, so that bf16 arrives as f32; `raw` gives the bits as they lie.
    Nothing checks bounds.
    """

    writer: Writer
    pointer: Pointer
    dtype: DType
    strides: tuple[Integer, ...] = (1,)  # in elements
    lanes: int = 1  # how many neighbours in memory a load takes
    is_aligned: bool = False  # whether each vector starts at a multiple of its size
    index_type: DType = U64  # in which offsets are computed
    is_constant: bool = False  # nothing writes it, so one load serves all readers

    # Other views of the same memory

    def _with(self, **changes: object) -> "Ref":
        """`dataclasses.replace`, at a fraction of its cost."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), **changes)
        return view

    def strided(self, *strides: Integer) -> "Ref":
        return self._with(strides=strides)

    def shaped(self, *dims: int) -> "Ref":
        """A row-major array that starts where this view does."""
        return self.strided(*row_major_strides(dims))

    def at(self, *indices: Integer) -> "Ref":
        """The view whose first element is this one's `[indices]`."""
        return self._with(pointer=self.address(indices))

    def row(self, index: Integer) -> "Ref":
        """The view without its first axis, at an index along that."""
        return self._with(pointer=self.strided(self.strides[0]).address(index), strides=self.strides[1:])

    def column(self, index: Integer) -> "Ref":
        """The view without its last axis, at an index along that."""
        return self._with(pointer=self.strided(self.strides[-1]).address(index), strides=self.strides[:-1])

    @property
    def transposed(self) -> "Ref":
        """The view with its last two axes exchanged."""
        *batch, row, column = self.strides
        return self.strided(*batch, column, row)

    def vectors(self, lanes: int, *, aligned: bool = False) -> "Ref":
        """The view whose element is the vector of neighbours in memory that starts at this view's element."""
        return self._with(lanes=lanes, is_aligned=aligned)

    def viewed_as(self, dtype: DType) -> "Ref":
        """The same bytes as elements of another type."""
        return self._with(dtype=dtype)

    @property
    def raw(self) -> "Ref":
        """The view that loads and stores elements without converting them."""
        return self.viewed_as(formats.storage_type(self.dtype))

    def indexed_by(self, dtype: DType) -> "Ref":
        """The view with offsets of this type. A GPU is faster with u32, where the array is small enough."""
        return self._with(index_type=dtype)

    def with_reused_loads(self, reused: bool = True) -> "Ref":
        """The view in which equal loads are one. No store may come between them."""
        return self._with(is_constant=reused)

    def unless(self, condition: Value, other: "Ref") -> "Ref":
        """This view, or where the condition holds, a like one that starts where `other` does."""
        name = self.writer.pure(f"select {condition}, {other.pointer}, {self.pointer}")
        return self._with(pointer=Pointer(name, self.pointer.space))

    # Access

    def __getitem__(self, indices: Indices) -> Value:
        return self.load(indices)

    def __setitem__(self, indices: Indices, value: Operand) -> None:
        self.store(indices, value)

    def load(self, indices: Indices, *, align: int = 0) -> Value:
        """`self[indices]`, with the address's alignment in bytes if more is known of it."""
        stored = formats.storage_type(self.dtype)
        address, align = self.address(indices), align or self._alignment(self.lanes)
        text = f"load {llvm_type(stored, self.lanes)}, {address}, align {align}"
        name = self.writer.pure(text) if self.is_constant else self.writer.effect(text)
        return formats.from_storage(Value(self.writer, name, stored, self.lanes), self.dtype)

    def load_masked(self, indices: Indices, mask: Value) -> Value:
        """A vector that is zero where the mask is false, and whose memory need not exist there. For the CPU."""
        zeros = constant(self.writer, 0, formats.storage_type(self.dtype)).splat(mask.lanes)
        address = self.address(indices)
        text = f"call {zeros.type} @llvm.masked.load({address.space} align 1 {address.name}, {mask}, {zeros})"
        name = self.writer.pure(text) if self.is_constant else self.writer.effect(text)
        return formats.from_storage(Value(self.writer, name, zeros.dtype, mask.lanes), self.dtype)

    def store(self, indices: Indices, value: Operand, *, align: int = 0, volatile: bool = False) -> None:
        """`self[indices] = value`. A vector goes to neighbours in memory, and a scalar fills the view's lanes."""
        held = formats.register_type(self.dtype)
        if not isinstance(value, Value):
            value = constant(self.writer, value, held)
        if llvm_type(value.dtype) != llvm_type(held):
            raise TypeError(f"{value.dtype} is stored into an array of {self.dtype}")
        stored = formats.to_storage(value.splat(max(value.lanes, self.lanes)), self.dtype)
        op, address = "store volatile" if volatile else "store", self.address(indices)
        self.writer.statement(f"{op} {stored}, {address}, align {align or self._alignment(stored.lanes)}")

    def prefetch(self, *indices: Integer) -> None:
        """Asks for an element's cache line, if the chip can. The element need not exist."""
        template: str | None = "call void @llvm.prefetch({address}, i32 0, i32 3, i32 1)"
        if self.writer.target.is_gpu:
            template = BY_VENDOR[self.writer.target.vendor].prefetch
        if template:
            self.writer.statement(template.format(address=self.address(indices)))

    def address(self, indices: Indices) -> Pointer:
        offset = linear(indices if isinstance(indices, tuple) else (indices,), self.strides, self.index_type)
        if not isinstance(offset, Value):
            offset = constant(self.writer, offset, S64)
        if offset.number == 0:
            return self.pointer
        offset = offset.to(U32 if self.pointer.space == SHARED else U64)
        element = llvm_type(formats.storage_type(self.dtype))
        return Pointer(
            self.writer.pure(f"getelementptr {element}, {self.pointer}, {offset}"), self.pointer.space
        )

    def _alignment(self, lanes: int) -> int:
        size = self.dtype.itemsize * (lanes if self.is_aligned else 1)
        return min(size & -size, MAX_ALIGNMENT)
