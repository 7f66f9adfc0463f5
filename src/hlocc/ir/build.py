"""Functions that make instructions. They belong to no computation until a root or a rewrite reaches them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlocc.ir import dtypes, ops
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, Literal
from hlocc.ir.shape import Shape

UNDECLARED = Shape(dtypes.TOKEN)


def make(op: ops.Op | str, *operands: Instruction, shape: Shape = UNDECLARED) -> Instruction:
    """Applies an op, and infers its shape. One without attributes may be given by its opcode.

    `shape` is for ops that declare a type or sizes of their own, such as `convert` and `reshape`.
    """
    if isinstance(op, str):
        op = ops.plain(op)
    return Instruction(op, op.infer([x.shape for x in operands], shape), operands)


def parameter(number: int, shape: Shape) -> Instruction:
    return Instruction(ops.Parameter(number), shape)


def constant(array: Any) -> Instruction:
    literal = Literal(array)
    return Instruction(ops.Constant(literal), literal.shape)


def full(shape: Shape, value: Any) -> Instruction:
    return broadcast(constant(np.asarray(value).astype(shape.dtype.numpy)), shape.dims, ())


def iota(shape: Shape, axis: int) -> Instruction:
    return make(ops.Iota(axis), shape=shape)


def broadcast(x: Instruction, dims: Sequence[int], axes: Sequence[int]) -> Instruction:
    if x.dims == tuple(dims) and tuple(axes) == tuple(range(len(dims))):
        return x
    return make(ops.Broadcast(dimensions=tuple(axes)), x, shape=Shape(x.dtype, tuple(dims)))


def reshape(x: Instruction, dims: Sequence[int]) -> Instruction:
    return x if x.dims == tuple(dims) else make("reshape", x, shape=Shape(x.dtype, tuple(dims)))


def transpose(x: Instruction, order: Sequence[int]) -> Instruction:
    return x if tuple(order) == tuple(range(len(order))) else make(ops.Transpose(tuple(order)), x)


def convert(x: Instruction, dtype: DType) -> Instruction:
    return x if x.dtype is dtype else make("convert", x, shape=Shape(dtype))


def compare(direction: ops.Direction, x: Instruction, y: Instruction) -> Instruction:
    return make(ops.Compare(direction), x, y)


def slice_(x: Instruction, starts: Sequence[int], limits: Sequence[int]) -> Instruction:
    return make(ops.Slice(tuple(starts), tuple(limits), (1,) * len(starts)), x)


def concatenate(parts: Sequence[Instruction], axis: int) -> Instruction:
    return make(ops.Concatenate(axis), *parts)


def pack(values: Sequence[Instruction]) -> Instruction:
    return make("tuple", *values)


def element(x: Instruction, index: int) -> Instruction:
    return x.operands[index] if x.opcode == "tuple" else make(ops.GetTupleElement(index), x)


def unpack(x: Instruction) -> list[Instruction]:
    """Returns the elements of a tuple, or an array alone."""
    return [element(x, index) for index in range(len(x.shape.elements))] if x.shape.is_tuple else [x]


def pack_like(original: Instruction, values: Sequence[Instruction]) -> Instruction:
    """Undoes `unpack(original)`."""
    return pack(values) if original.shape.is_tuple else values[0]


def trace(name: str, shapes: Sequence[Shape], function: Callable[..., Instruction]) -> Computation:
    """Returns the computation that `function` builds from parameters of these shapes."""
    parameters = [parameter(number, shape) for number, shape in enumerate(shapes)]
    return Computation.of(name, parameters, function(*parameters))


def decomposition(inst: Instruction) -> Computation:
    """Returns the meaning of an internal op, as a computation of its operands."""
    op, shapes = inst.op_as(ops.InternalOp), [x.shape for x in inst.operands]
    return trace(inst.opcode, shapes, lambda *parameters: op.decompose(inst.with_operands(parameters)))


def combiner(opcode: str, dtype: DType) -> Computation:
    return trace(opcode, [Shape(dtype)] * 2, lambda x, y: make(opcode, x, y))


def sum_over(x: Instruction, axes: Sequence[int]) -> Instruction:
    zero = full(Shape(x.dtype), 0)
    return make(ops.Reduce(tuple(axes), to_apply=combiner("add", x.dtype)), x, zero)
