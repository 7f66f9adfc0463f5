"""Ops that say how arrays are divided among devices. Partitioning removes them, before any other pass runs."""

from hlocc.ir.ops.base import Op, Shapes, abstract, define
from hlocc.ir.ops.rules import require
from hlocc.ir.shape import Shape
from hlocc.ir.sharding import Sharding, count_of


@abstract
class ShardingAnnotation(Op):
    sharding: Sharding

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [x] = operands
        require(len(self.sharding.dims) in (0, x.rank), f"the sharding does not have the rank of {x}")
        return x

    def manual_counts(self, rank: int) -> list[int]:
        """Returns into how many blocks the manual axes cut each dimension."""
        return [count_of(axes) for axes in self.sharding.manual_dims(rank)]


@define("sharding-constraint", 1)
class ShardingConstraint(ShardingAnnotation):
    """Its operand, with this sharding."""


@define("to-local", 1)
class ToLocal(ShardingAnnotation):
    """Enters a manual computation: this device's block along the manual axes."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        x = super().infer(operands, declared)
        counts = self.manual_counts(x.rank)
        is_even = all(size % count == 0 for size, count in zip(x.dims, counts))
        require(is_even, f"{x} does not split evenly into {counts} blocks")
        return Shape(x.dtype, tuple(size // count for size, count in zip(x.dims, counts)))


@define("to-global", 1)
class ToGlobal(ShardingAnnotation):
    """Leaves a manual computation: the array that the devices' blocks make up."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        x = super().infer(operands, declared)
        return Shape(x.dtype, tuple(size * count for size, count in zip(x.dims, self.manual_counts(x.rank))))
