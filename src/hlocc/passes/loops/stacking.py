"""An op of a loop's body, for all trips at once: on operands that have one more axis in front."""

from collections.abc import Callable, Container
from dataclasses import replace

from hlocc.ir import Instruction, Shape, build, ops
from hlocc.passes.loops.products import as_linear


def can_stack(inst: Instruction, varying: Container[Instruction]) -> bool:
    op, operands = inst.op, inst.operands
    if isinstance(op, ops.Reduce):
        return not inst.shape.is_tuple and operands[1] not in varying
    if isinstance(op, ops.Gather):
        return operands[0] not in varying and not op.operand_batching_dims
    if isinstance(op, ops.Pad):
        return operands[1] not in varying
    if op.is_elementwise:
        return all(x.dims == inst.dims for x in operands)
    moves = ("reshape", "broadcast", "transpose", "slice", "concatenate")
    return inst.opcode in moves or as_linear(inst, varying) is not None


def stack(
    inst: Instruction,
    trips: int,
    varying: Container[Instruction],
    stacked: Callable[[Instruction], Instruction],
) -> Instruction:
    """Returns the stack of an instruction that `can_stack`, given the way to those of its operands."""
    if linear := as_linear(inst, varying):
        return linear.of_stack(stacked(linear.activation))
    op = inst.op
    is_fixed_too = isinstance(op, ops.Reduce | ops.Gather | ops.Pad)
    operands = [x if is_fixed_too and x not in varying else stacked(x) for x in inst.operands]
    match op:
        case ops.Broadcast(axes) | ops.Transpose(axes):
            op = replace(op, dimensions=(0, *_shifted(axes)))
        case ops.Reduce(axes):
            op = replace(op, dimensions=_shifted(axes))
        case ops.Concatenate(axis):
            op = ops.Concatenate(axis + 1)
        case ops.Slice(starts, limits, strides):
            op = ops.Slice((0, *starts), (trips, *limits), (1, *strides))
        case ops.Pad(low, high, interior):
            op = ops.Pad((0, *low), (0, *high), (0, *interior))
        case ops.Gather():
            op = replace(op, offset_dims=_shifted(op.offset_dims), index_vector_dim=op.index_vector_dim + 1)
    return Instruction(op, Shape(inst.dtype, (trips, *inst.dims)), operands, inst.name, inst.location)


def repeated(x: Instruction, trips: int) -> Instruction:
    """Returns the stack of a value that is the same in each trip."""
    return build.broadcast(x, (trips, *x.dims), range(1, x.shape.rank + 1))


def _shifted(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)
