"""Follows a position in a row-major array through reshapes, transposes, broadcasts and slices.

Each function gives None where a reshape cuts a variable unevenly, since rows and keys would then be mixed.
"""

from hlocc.ir import Instruction, ops
from hlocc.loops import index as ix
from hlocc.loops.elements import Coordinates
from hlocc.loops.index import Index
from hlocc.loops.moves import operand_coordinates

LAYOUT_OPS = ops.LAYOUT - {"reverse"}


def in_operand(inst: Instruction, place: Index) -> Index | None:
    """Where a layout op takes the elements at `place` from."""
    if inst.opcode == "reshape":
        return place
    if inst.opcode not in LAYOUT_OPS or (at := ix.split_digits(place, inst.dims)) is None:
        return None
    return ix.join(operand_coordinates(inst, at), inst.operands[0].dims)


def in_result(inst: Instruction, place: Index) -> Index | None:
    """Where a layout op that keeps each element exactly once puts those at `place`."""
    op, source = inst.op, inst.operands[0]
    if isinstance(op, ops.Reshape):
        return place
    if not isinstance(op, ops.Transpose | ops.Broadcast) or inst.shape.size != source.shape.size:
        return None
    if (at := ix.split_digits(place, source.dims)) is None:
        return None
    if isinstance(op, ops.Transpose):
        return ix.join([at[axis] for axis in op.dimensions], inst.dims)
    moved = dict(zip(op.dimensions, at))
    return ix.join([moved.get(axis, ix.ZERO) for axis in range(inst.shape.rank)], inst.dims)


def behind_layout(inst: Instruction, place: Index) -> tuple[Instruction, Index]:
    """The earliest array that holds the same elements."""
    while (earlier := in_operand(inst, place)) is not None:
        inst, place = inst.operands[0], earlier
    return inst, place


def dense(extents: dict[int, int]) -> Index:
    """The position in an array whose axes are these variables."""
    return ix.join([ix.variable(*axis) for axis in extents.items()], list(extents.values()))


def variables_of(coordinates: Coordinates) -> frozenset[int]:
    return frozenset().union(*(coordinate.variables for coordinate in coordinates))
