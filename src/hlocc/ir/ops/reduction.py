"""Reductions, windows, scans, sorts and batch normalization."""

from collections.abc import Sequence
from math import prod

from hlocc.ir import dtypes
from hlocc.ir.attributes import WindowDim
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops.base import ONE_OR_MORE, Axes, Combining, Op, Shapes, abstract, define
from hlocc.ir.ops.rules import (
    combined_types,
    one_or_tuple,
    require,
    require_axes,
    result_of,
    same_dims,
    window_counts,
)
from hlocc.ir.shape import Shape, other_axes


class Reduction(Combining):
    """The operands are N arrays, then N initial values."""

    is_core = True

    def _results(self, operands: Shapes, dims: Sequence[int]) -> Shape:
        count = len(operands) // 2
        require(count > 0 and len(operands) % 2 == 0, "expected N operands and N initial values")
        require(all(init.dims == () for init in operands[count:]), "initial values must be scalars")
        same_dims(operands[:count])
        return one_or_tuple([Shape(dtype, tuple(dims)) for dtype in combined_types(self.to_apply, count)])

    def flops(self, inst: Instruction) -> int:
        return inst.operands[0].shape.size


@define("reduce", ONE_OR_MORE)
class Reduce(Reduction):
    dimensions: Axes

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        x = operands[0]
        require_axes(self.dimensions, x.rank, "dimensions")
        return self._results(operands, [x.dims[axis] for axis in other_axes(x.rank, self.dimensions)])


@define("reduce-window", ONE_OR_MORE)
class ReduceWindow(Reduction):
    window: tuple[WindowDim, ...] = ()

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return self._results(operands, window_counts(operands[0], self.window))

    def flops(self, inst: Instruction) -> int:
        return inst.shape.leaves()[0].size * prod(dim.size for dim in self.window)


@define("scan", ONE_OR_MORE)
class Scan(Reduction):
    """An inclusive prefix reduction: what a cumulative window means."""

    dimension: int
    reverse: bool = False

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require_axes([self.dimension], operands[0].rank, "dimension")
        return self._results(operands, operands[0].dims)


@define("select-and-scatter", 3)
class SelectAndScatter(Op):
    select: Computation
    scatter: Computation
    window: tuple[WindowDim, ...] = ()

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        x, source, _ = operands
        require(window_counts(x, self.window) == source.dims, "the source must have one value a window")
        return Shape(combined_types(self.scatter, 1)[0], x.dims)


@define("map", ONE_OR_MORE)
class Map(Combining):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape(result_of(self.to_apply, [Shape(x.dtype) for x in operands]).dtype, same_dims(operands))


@define("sort", ONE_OR_MORE, core=True)
class Sort(Combining):
    dimension: int
    is_stable: bool = False

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require_axes([self.dimension], len(same_dims(operands)), "dimension")
        result = result_of(self.to_apply, [Shape(x.dtype) for x in operands for _ in range(2)])
        require(result == Shape(dtypes.PRED), "the comparator must return a pred")
        return one_or_tuple(operands)


@define("topk", 1, core=True)
class TopK(Op):
    k: int
    largest: bool = True

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [x] = operands
        require(x.rank > 0 and 0 <= self.k <= x.dims[-1], "k is larger than the last dimension")
        dims = (*x.dims[:-1], self.k)
        return Shape.tuple_of([Shape(x.dtype, dims), Shape(dtypes.S32, dims)])


@abstract
class BatchNorm(Op):
    epsilon: float
    feature_index: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        """Returns the shapes of the first operand and of two vectors of features."""
        x, *vectors = operands
        require(x.dtype.is_float, f"the op is not defined for {x.dtype}")
        require_axes([self.feature_index], x.rank, "feature_index")
        features = x.dims[self.feature_index]
        require(all(v.dims == (features,) for v in vectors), f"expected vectors of {features} features")
        return Shape.tuple_of([x, *[Shape(x.dtype, (features,))] * 2])


@define("batch-norm-training", 3)
class BatchNormTraining(BatchNorm):
    """Gives the normalized operand, the mean and the variance."""


@define("batch-norm-inference", 5)
class BatchNormInference(BatchNorm):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return super().infer(operands, declared).elements[0]


@define("batch-norm-grad", 5)
class BatchNormGrad(BatchNorm):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require(operands[4].dims == operands[0].dims, "the gradient must have the operand's size")
        return super().infer(operands[:4], declared)
