"""The products in a loop whose weights no trip changes."""

from collections.abc import Container
from dataclasses import replace
from typing import NamedTuple

from hlocc.ir import DType, Instruction, Shape, build, ops


class Linear(NamedTuple):
    """A dot of an activation and fixed weights, over one axis of each."""

    dot: Instruction
    side: int  # the activation's place among the operands

    @property
    def activation(self) -> Instruction:
        return self.dot.operands[self.side]

    @property
    def weights(self) -> Instruction:
        return self.dot.operands[1 - self.side]

    def _contracted(self, side: int) -> int:
        op = self.dot.op_as(ops.Dot)
        return (op.lhs_contracting_dims, op.rhs_contracting_dims)[side][0]

    @property
    def activation_axis(self) -> int:
        return self._contracted(self.side)

    @property
    def weights_axis(self) -> int:
        return self._contracted(1 - self.side)

    @property
    def depth(self) -> int:
        return self.activation.dims[self.activation_axis]

    def _result_axes(self, side: int) -> range:
        count = self.dot.operands[0].shape.rank - 1
        return range(count, self.dot.shape.rank) if side else range(count)

    @property
    def row_axes(self) -> range:
        """The result's axes that come from the activation."""
        return self._result_axes(self.side)

    @property
    def column_axes(self) -> range:
        return self._result_axes(1 - self.side)

    def of(self, activation: Instruction, weights: Instruction, dtype: DType) -> Instruction:
        """Returns the same dot of other operands, whose ranks are the same."""
        operands = (weights, activation) if self.side else (activation, weights)
        return self._named(build.make(self.dot.op, *operands, shape=Shape(dtype)))

    def of_stack(self, activations: Instruction) -> Instruction:
        """Returns the dot for activations with one more axis in front, which the result has there too."""
        axes = {
            "lhs_contracting_dims": (self.activation_axis + 1,),
            "rhs_contracting_dims": (self.weights_axis,),
        }
        op = replace(self.dot.op_as(ops.Dot), **axes)  # type: ignore[arg-type]
        result = self._named(build.make(op, activations, self.weights, shape=Shape(self.dot.dtype)))
        order = [*self.row_axes, *self.column_axes]
        return build.transpose(result, [0, *(1 + order.index(axis) for axis in range(len(order)))])

    def _named(self, inst: Instruction) -> Instruction:
        inst.name, inst.location = self.dot.name, self.dot.location
        return inst


def as_linear(inst: Instruction, varying: Container[Instruction]) -> Linear | None:
    op = inst.op
    if not isinstance(op, ops.Dot) or op.lhs_batch_dims or len(op.lhs_contracting_dims) != 1:
        return None
    sides = [side for side, x in enumerate(inst.operands) if x in varying]
    is_real = inst.dtype.is_float and all(x.shape.size for x in inst.operands)
    return Linear(inst, sides[0]) if len(sides) == 1 and is_real else None
