"""Ops for axes whose size is known only at run time. The front end removes them, by padding to the bounds."""

from hlocc.ir import dtypes
from hlocc.ir.ops.base import ONE_OR_MORE, Op, Shapes, define
from hlocc.ir.ops.movement import Reshape
from hlocc.ir.ops.rules import require, require_axes
from hlocc.ir.shape import Shape


class SizeOp(Op):
    @staticmethod
    def _require_sizes(sizes: Shapes) -> None:
        require(all(size == Shape(dtypes.S32) for size in sizes), "a size must be an s32 scalar")


@define("get-dimension-size", 1)
class GetDimensionSize(SizeOp):
    dimension: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require_axes([self.dimension], operands[0].rank, "dimension")
        return Shape(dtypes.S32)


@define("set-dimension-size", 2)
class SetDimensionSize(SizeOp):
    dimension: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require_axes([self.dimension], operands[0].rank, "dimension")
        self._require_sizes(operands[1:])
        return operands[0]


@define("dynamic-reshape", ONE_OR_MORE)
class DynamicReshape(SizeOp):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require(
            len(operands) == 1 + declared.rank, "expected an array, and a size for each axis of the result"
        )
        self._require_sizes(operands[1:])
        return Reshape().infer(operands[:1], declared)
