"""Ops that make arrays, and ops that move elements to places that are known at compile time."""

from hlocc.errors import InvalidProgramError
from hlocc.intmath import ceil_div
from hlocc.ir.graph import Literal
from hlocc.ir.ops.base import ONE_OR_MORE, OPS, Axes, Op, Shapes, define
from hlocc.ir.ops.rules import require, require_axes, require_per_axis, same_dtype
from hlocc.ir.shape import Shape


@define("parameter", 0, core=True)
class Parameter(Op):
    number: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return declared


@define("constant", 0, core=True)
class Constant(Op):
    literal: Literal

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return self.literal.shape


@define("iota", 0, core=True)
class Iota(Op):
    iota_dimension: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require_axes([self.iota_dimension], declared.rank, "iota_dimension")
        return declared


class Movement(Op):
    is_core = is_movement = True


class Layout(Movement):
    is_layout = True


@define("broadcast", 1)
class Broadcast(Layout):
    dimensions: Axes = ()  # where the operand's axes go

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [x], axes = operands, self.dimensions
        require_axes(axes, declared.rank, "dimensions")
        if len(axes) != x.rank or any(size not in (1, declared.dims[a]) for size, a in zip(x.dims, axes)):
            raise InvalidProgramError(f"{x} does not broadcast to {declared} along {list(axes)}")
        return Shape(x.dtype, declared.dims)


@define("reshape", 1)
class Reshape(Layout):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        if operands[0].size != declared.size:
            raise InvalidProgramError(f"{operands[0]} and {declared} differ in their number of elements")
        return Shape(operands[0].dtype, declared.dims)


@define("transpose", 1)
class Transpose(Layout):
    dimensions: Axes  # the operand's axis for each of the result's

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [x] = operands
        require(
            sorted(self.dimensions) == list(range(x.rank)), "dimensions must be a permutation of the axes"
        )
        return Shape(x.dtype, tuple(x.dims[axis] for axis in self.dimensions))


@define("reverse", 1)
class Reverse(Layout):
    dimensions: Axes

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require_axes(self.dimensions, operands[0].rank, "dimensions")
        return operands[0]


@define("slice", 1)
class Slice(Layout):
    starts: tuple[int, ...]
    limits: tuple[int, ...]
    strides: tuple[int, ...]

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        [x], dims = operands, []
        require_per_axis(x, self.starts, self.limits, self.strides)
        for size, start, limit, stride in zip(x.dims, self.starts, self.limits, self.strides):
            if not (0 <= start <= limit <= size and stride > 0):
                raise InvalidProgramError(
                    f"[{start}:{limit}:{stride}] is not within a dimension of size {size}"
                )
            dims.append(ceil_div(limit - start, stride))
        return Shape(x.dtype, tuple(dims))


@define("pad", 2)
class Pad(Movement):
    low: tuple[int, ...]
    high: tuple[int, ...]
    interior: tuple[int, ...]

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        x, value = operands
        require(value.dims == (), "the padding value must be a scalar")
        require_per_axis(x, self.low, self.high, self.interior)
        edges = zip(x.dims, self.low, self.high, self.interior)
        dims = tuple(low + size + max(size - 1, 0) * gap + high for size, low, high, gap in edges)
        require(all(n >= 0 for n in (*dims, *self.interior)), "padding gives a negative size")
        return Shape(same_dtype(operands), dims)


@define("concatenate", ONE_OR_MORE)
class Concatenate(Movement):
    dimension: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        axis, first = self.dimension, operands[0]
        require_axes([axis], first.rank, "dimension")
        before, after = first.dims[:axis], first.dims[axis + 1 :]
        for other in operands:
            if other.rank != first.rank or (other.dims[:axis], other.dims[axis + 1 :]) != (before, after):
                raise InvalidProgramError(f"{first} and {other} cannot be joined along axis {axis}")
        return Shape(same_dtype(operands), (*before, sum(other.dims[axis] for other in operands), *after))


LAYOUT = frozenset(opcode for opcode, cls in OPS.items() if cls.is_layout)
