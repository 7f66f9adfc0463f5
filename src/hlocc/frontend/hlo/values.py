"""An HLO instruction as written, and the layouts that only `bitcast` and library calls make visible."""

from typing import Any, NamedTuple

from hlocc.errors import InvalidProgramError, ParseError
from hlocc.frontend.hlo.syntax import Declared
from hlocc.ir import Instruction, Shape, build
from hlocc.ir.shape import inverse


class HloValue(NamedTuple):
    inst: Instruction
    declared: Declared


class Written(NamedTuple):
    opcode: str
    declared: Declared | None  # None where the text leaves the shape to be inferred
    values: list[HloValue]
    attrs: dict[str, Any]
    verify: bool = True

    @property
    def operands(self) -> list[Instruction]:
        return [value.inst for value in self.values]

    @property
    def result(self) -> Declared:
        if self.declared is None:
            raise ParseError("the shape is missing")
        return self.declared


def as_stored(value: HloValue) -> Instruction:
    """Returns the array whose row-major elements are in the order that the value's layout stores them."""
    return _permuted(value.inst, value.declared.order)


def from_stored(stored: Instruction, declared: Declared) -> Instruction:
    """Returns the inverse of `as_stored`, from an array of any shape that has the right size."""
    dims, order = declared.shape.dims, declared.order
    return _permuted(
        build.reshape(stored, [dims[axis] for axis in order]),
        inverse(order),
    )


def _permuted(x: Instruction, order: Any) -> Instruction:
    moved = [axis for axis in order if x.dims[axis] != 1]
    if moved == sorted(moved):
        return build.reshape(x, [x.dims[axis] for axis in order])
    return build.transpose(x, order)


def bitcast(value: HloValue, declared: Declared) -> Instruction:
    source, shape = value.inst.shape, declared.shape
    before, after = source.dtype.bits, shape.dtype.bits
    if "pred" in (source.dtype.kind, shape.dtype.kind) and source.dtype.itemsize == shape.dtype.itemsize:
        return from_stored(build.convert(as_stored(value), shape.dtype), declared)
    if not before or not after or source.size * before != shape.size * after:
        raise InvalidProgramError(f"{source} and {shape} differ in size")
    stored = as_stored(value)
    if before < after:
        stored = build.reshape(stored, (shape.size, after // before))
    if source.dtype is not shape.dtype:
        stored = build.make("bitcast-convert", stored, shape=Shape(shape.dtype))
    return from_stored(stored, declared)
