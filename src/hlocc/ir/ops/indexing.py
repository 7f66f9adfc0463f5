"""Ops that read or write at indices that are known only at run time."""

from collections.abc import Sequence

from hlocc.errors import InvalidProgramError
from hlocc.ir.graph import Instruction
from hlocc.ir.ops.base import ONE_OR_MORE, Axes, Combining, InternalOp, Shapes, abstract, define
from hlocc.ir.ops.movement import Movement
from hlocc.ir.ops.rules import (
    combined_types,
    one_or_tuple,
    require,
    require_axes,
    require_per_axis,
    same_dims,
    same_dtype,
)
from hlocc.ir.shape import Shape, other_axes


def _require_window(operand: Shape, sizes: Sequence[int], starts: Shapes) -> None:
    require_per_axis(operand, sizes, starts)
    for size, wanted, start in zip(operand.dims, sizes, starts):
        require(0 <= wanted <= size, "the slice is larger than the operand")
        require(start.dims == () and start.dtype.is_integer, "start indices must be integer scalars")


@define("dynamic-slice", ONE_OR_MORE)
class DynamicSlice(Movement):
    sizes: tuple[int, ...]

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        _require_window(operands[0], self.sizes, operands[1:])
        return Shape(operands[0].dtype, self.sizes)


@define("dynamic-update-slice", ONE_OR_MORE)
class DynamicUpdateSlice(Movement):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require(len(operands) >= 2, "expected an operand and an update")
        _require_window(operands[0], operands[1].dims, operands[2:])
        return Shape(same_dtype(operands[:2]), operands[0].dims)


@abstract
class Slot(InternalOp):
    """A contiguous slice that starts `first + stride * trip` bytes into its stack, in a counted loop's body."""

    first: int
    stride: int


@define("read-slot", ONE_OR_MORE)
class ReadSlot(Slot):
    """A `dynamic-slice` of an invariant."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return DynamicSlice(declared.dims).infer(operands, declared)

    def decompose(self, inst: Instruction) -> Instruction:
        return Instruction(DynamicSlice(inst.dims), inst.shape, inst.operands)


@define("write-slot", ONE_OR_MORE)
class WriteSlot(Slot):
    """A `dynamic-update-slice` of state that nothing else in the body uses."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return DynamicUpdateSlice().infer(operands, declared)

    def decompose(self, inst: Instruction) -> Instruction:
        return Instruction(DynamicUpdateSlice(), inst.shape, inst.operands)


def _index_batch(
    operand: Shape, indices: Shape, vector_axis: int, indexed: Axes, batching: Axes, index_batching: Axes
) -> list[int]:
    """Checks the indices of a gather or scatter, and returns their dimensions without the index vector."""
    require(indices.dtype.is_integer, "indices must be integers")
    require(0 <= vector_axis <= indices.rank, "index_vector_dim is out of range")
    length = indices.dims[vector_axis] if vector_axis < indices.rank else 1
    require(length == len(indexed), f"an index has {length} entries, but {len(indexed)} axes are indexed")
    require_axes([*indexed, *batching], operand.rank, "indexed and batching dimensions")
    require_axes(index_batching, indices.rank, "batching dimensions")
    require(
        vector_axis not in index_batching
        and [operand.dims[a] for a in batching] == [indices.dims[a] for a in index_batching],
        "the batching dimensions of the operand and the indices differ",
    )
    return [size for axis, size in enumerate(indices.dims) if axis != vector_axis]


@define("gather", 2)
class Gather(Movement):
    slice_sizes: tuple[int, ...]
    offset_dims: Axes = ()
    collapsed_slice_dims: Axes = ()
    start_index_map: Axes = ()
    operand_batching_dims: Axes = ()
    start_indices_batching_dims: Axes = ()
    index_vector_dim: int = 0
    indices_are_sorted: bool = False

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        (x, indices), sizes = operands, self.slice_sizes
        batching = self.operand_batching_dims, self.start_indices_batching_dims
        batch = _index_batch(x, indices, self.index_vector_dim, self.start_index_map, *batching)
        dropped = (*self.collapsed_slice_dims, *self.operand_batching_dims)
        require_axes(dropped, x.rank, "collapsed and batching dimensions")
        require_per_axis(x, sizes)
        require(all(0 <= n <= size for size, n in zip(x.dims, sizes)), "a slice is larger than the operand")
        require(all(sizes[axis] <= 1 for axis in dropped), "a collapsed dimension must have slice size 1")
        window = [sizes[axis] for axis in other_axes(x.rank, dropped)]
        rank, offsets = len(batch) + len(window), self.offset_dims
        require_axes(offsets, rank, "offset_dims")
        require(len(offsets) == len(window), "offset_dims must name each dimension that is not collapsed")
        return Shape(x.dtype, tuple((window if a in offsets else batch).pop(0) for a in range(rank)))


@define("scatter", ONE_OR_MORE, core=True)
class Scatter(Combining):
    update_window_dims: Axes = ()
    inserted_window_dims: Axes = ()
    scatter_dims_to_operand_dims: Axes = ()
    input_batching_dims: Axes = ()
    scatter_indices_batching_dims: Axes = ()
    index_vector_dim: int = 0
    indices_are_sorted: bool = False
    unique_indices: bool = False

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        count = len(operands) // 2
        require(count > 0 and len(operands) % 2 == 1, "expected N operands, the indices and N updates")
        x, indices, update, window_axes = operands[0], operands[count], operands[-1], self.update_window_dims
        batching = self.input_batching_dims, self.scatter_indices_batching_dims
        batch = _index_batch(x, indices, self.index_vector_dim, self.scatter_dims_to_operand_dims, *batching)
        dropped = (*self.inserted_window_dims, *self.input_batching_dims)
        require_axes(dropped, x.rank, "inserted and batching dimensions")
        require_axes(window_axes, update.rank, "update_window_dims")
        kept = other_axes(x.rank, dropped)
        same_dims(operands[count + 1 :])
        if (
            len(kept) != len(window_axes)
            or any(update.dims[w] > x.dims[a] for w, a in zip(window_axes, kept))
            or [update.dims[a] for a in other_axes(update.rank, window_axes)] != batch
        ):
            raise InvalidProgramError(
                f"updates {update} do not fit the operand {x} and the indices {indices}"
            )
        dims = same_dims(operands[:count])
        return one_or_tuple([Shape(dtype, dims) for dtype in combined_types(self.to_apply, count)])

    def flops(self, inst: Instruction) -> int:
        return inst.operands[-1].shape.size
