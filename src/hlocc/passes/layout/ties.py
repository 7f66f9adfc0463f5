"""What each op asks of the layouts of its operands and its result."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from hlocc.ir import Instruction, ops
from hlocc.ir.shape import other_axes
from hlocc.passes.layout.order import Layout, from_axes, restricted, to_axes

# They treat each axis by itself, so they work in any order of whole axes.
AXISWISE = (
    *(ops.Slice, ops.Pad, ops.Reverse, ops.Concatenate, ops.ReduceWindow),
    *(ops.DynamicSlice, ops.DynamicUpdateSlice),
)

# For a convolution, the best order of the axes of each operand and of the result.
AxisOrders = Callable[[Instruction], list[tuple[int, ...]]]


class Tie(NamedTuple):
    """Two values between which nothing is transposed if the `target` has the layout that the `source` implies."""

    source: Instruction
    target: Instruction
    # The target's axis for each of the source's; None if positions are kept.
    axes: dict[int, int] | None = None
    resizes: bool = False

    def implied(self, layout: Layout) -> Layout | None:
        if self.axes is None:
            return layout
        if not self.resizes:
            return restricted(layout, self.source.dims, self.axes, self.target.dims)
        order = to_axes(layout, self.source.dims)
        return None if order is None else from_axes(order, self.target.dims)

    def reversed(self) -> "Tie | None":
        """The tie the other way, unless the target lacks axes whose place it therefore cannot tell."""
        if self.axes is not None and len(self.axes) < self.source.shape.rank:
            return None
        return Tie(self.target, self.source, self.axes and {b: a for a, b in self.axes.items()}, self.resizes)


def keeps_positions(inst: Instruction) -> bool:
    return inst.opcode == "reshape" or (
        inst.op.is_elementwise and all(x.dims in (inst.dims, ()) for x in inst.operands)
    )


def ties_of(inst: Instruction) -> list[Tie] | None:
    """Returns None for an op that needs its arrays row-major."""
    op, arrays = inst.op, [x for x in inst.operands if x.dims]
    if inst.shape.is_tuple or not all(x.shape.size for x in (inst, *arrays)):
        return None
    if keeps_positions(inst):
        return [Tie(inst, x) for x in arrays]
    if isinstance(op, ops.Transpose | ops.Broadcast | ops.Iota):
        return [Tie(inst, x, _operand_axes(inst, x)) for x in arrays]
    if isinstance(op, ops.Reduce):
        return [
            Tie(x, inst, {a: n for n, a in enumerate(other_axes(x.shape.rank, op.dimensions))})
            for x in arrays
        ]
    if isinstance(op, AXISWISE):
        whole, axes = largest_array(inst), {axis: axis for axis in range(inst.shape.rank)}
        return [Tie(whole, x, axes, resizes=True) for x in (inst, *arrays) if x is not whole]
    return None


def largest_array(inst: Instruction) -> Instruction:
    """Of an op that is `AXISWISE`. Its layout says most, since the others may have axes of size one."""
    return max((inst, *inst.operands), key=lambda x: x.shape.size)


def _operand_axes(inst: Instruction, x: Instruction) -> dict[int, int]:
    if isinstance(inst.op, ops.Transpose):
        return dict(enumerate(inst.op.dimensions))
    return {axis: n for n, axis in enumerate(inst.op_as(ops.Broadcast).dimensions) if x.dims[n] > 1}


def carried_values(inst: Instruction) -> Iterator[list[Instruction]]:
    """For each operand of a loop or a barrier, the values that are the same memory as it."""
    for number, x in enumerate(inst.operands):
        if isinstance(op := inst.op, ops.Loop):
            yield [x, op.condition.parameters[number], op.body.parameters[number], op.body.results[number]]
        else:
            yield [x]
