"""The index maps of the ops that only rearrange an array. Fused kernels and matrix products share them."""

from collections.abc import Sequence

from hlocc.ir import Instruction, ops
from hlocc.loops import index as ix
from hlocc.loops.index import Index


def operand_coordinates(move: Instruction, at: Sequence[Index]) -> list[Index]:
    """Where an element of a broadcast, transpose, reverse or slice is in its operand."""
    match move.op:
        case ops.Broadcast(axes):
            return [at[axis] for axis in axes]
        case ops.Transpose(order):
            return [at[order.index(axis)] for axis in range(len(at))]
        case ops.Reverse(axes):
            return [i.times(-1).plus(move.dims[axis] - 1) if axis in axes else i for axis, i in enumerate(at)]
    window = move.op_as(ops.Slice)
    return [i.times(stride).plus(start) for i, start, stride in zip(at, window.starts, window.strides)]


def coordinates(position: Index, dims: tuple[int, ...]) -> tuple[Index, ...]:
    """A row-major position's coordinates: digit by digit where that works, so that later moves can cancel."""
    return ix.split_digits(position, dims) or ix.split(position, dims)


def operand_position(move: Instruction, position: Index) -> Index:
    """The row-major position of an element in the operand of such an op, or of a reshape."""
    if isinstance(move.op, ops.Reshape):
        return position
    return ix.join(operand_coordinates(move, coordinates(position, move.dims)), move.operands[0].dims)
