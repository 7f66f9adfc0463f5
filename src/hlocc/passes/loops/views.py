"""Applies writes and layout ops that are meant for one slice of a stack to the stack itself."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.shape import other_axes
from hlocc.passes.loops.windows import Window, clamped


class View(NamedTuple):
    """The array `transpose(base[..., layer, ...])`, where `layer` picks along the axis that `axes` lacks, if any."""

    base: Instruction
    axes: tuple[int, ...]  # the base's axis for each of the view's
    layer: Instruction | None = None

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.base.dims[axis] for axis in self.axes)

    @property
    def is_in_order(self) -> bool:
        moving = [axis for axis in self.axes if self.base.dims[axis] != 1]
        return moving == sorted(moving)

    @property
    def stack_axes(self) -> tuple[int, ...]:
        return other_axes(self.base.shape.rank, self.axes)

    def read(self, window: Window | None = None) -> Instruction:
        """Returns the view's elements, or a window of them."""
        window = window or Window(self.dims, {})
        part = build.reshape(self._in_base(window).read(self.base), self._in_order(window.sizes))
        return build.transpose(part, [sorted(self.axes).index(axis) for axis in self.axes])

    def after(self, inst: Instruction) -> "View | None":
        """Returns the view that is the result of `inst`, whose first operand is this view."""
        if isinstance(inst.op, ops.Transpose):
            return self._replace(axes=tuple(self.axes[axis] for axis in inst.op.dimensions))
        if inst.opcode == "reshape":
            return self._reshaped(inst.dims)
        write = self._scattered(inst) if inst.opcode == "scatter" else self._updated(inst)
        write.name, write.location = inst.name, inst.location
        return self._replace(base=write)

    def _in_order(self, sizes: tuple[int, ...]) -> list[int]:
        return [size for _, size in sorted(zip(self.axes, sizes))]

    def _in_base(self, window: Window) -> Window:
        sizes = dict(zip(self.axes, window.sizes))
        starts = {self.axes[axis]: start for axis, start in window.starts.items()}
        if self.layer:
            starts[self.stack_axes[0]] = self.layer
        return Window(tuple(sizes.get(axis, 1) for axis in range(self.base.shape.rank)), starts)

    def _reshaped(self, dims: tuple[int, ...]) -> "View | None":
        [stack_axis], whole = self.stack_axes, self.base.dims
        if self.is_in_order:
            outer = prod(whole[:stack_axis])
            place = next((n for n in range(len(dims) + 1) if prod(dims[:n]) == outer), None)
            if place is None:
                return None
            base = build.reshape(self.base, (*dims[:place], whole[stack_axis], *dims[place:]))
            return View(base, other_axes(len(dims) + 1, [place]), self.layer)
        if [n for n in dims if n != 1] != [n for n in self.dims if n != 1]:
            return None
        kept = [axis for axis, size in enumerate(whole) if size != 1]
        moved = (kept.index(axis) for axis in self.axes if whole[axis] != 1)
        added = iter(range(len(kept), len(kept) + dims.count(1)))
        base = build.reshape(self.base, [whole[axis] for axis in kept] + [1] * dims.count(1))
        return View(base, tuple(next(added if size == 1 else moved) for size in dims), self.layer)

    def _updated(self, write: Instruction) -> Instruction:
        window = self._in_base(Window.of(write))
        update = build.transpose(write.operands[1], sorted(range(len(self.axes)), key=self.axes.__getitem__))
        return window.write(self.base, build.reshape(update, window.sizes))

    def _scattered(self, write: Instruction) -> Instruction:
        (_, indices, update), op = write.operands, write.op_as(ops.Scatter)

        def moved(axes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(self.axes[axis] for axis in axes)

        # The axes of an update's window are in the order of the operand's.
        kept = moved(other_axes(len(self.axes), op.inserted_window_dims, op.input_batching_dims))
        sources = dict(
            zip(op.update_window_dims, (own for _, own in sorted(zip(kept, op.update_window_dims))))
        )
        update = build.transpose(update, [sources.get(axis, axis) for axis in range(update.shape.rank)])
        if self.layer:
            index = clamped(self.layer, self.base.dims[self.stack_axes[0]] - 1)
            indices = _with_first_entry(indices, op.index_vector_dim, index)
        op = replace(
            op,
            inserted_window_dims=tuple(sorted(self.stack_axes + moved(op.inserted_window_dims))),
            scatter_dims_to_operand_dims=self.stack_axes + moved(op.scatter_dims_to_operand_dims),
            input_batching_dims=moved(op.input_batching_dims),
            indices_are_sorted=False,
        )
        return build.make(op, self.base, indices, update)


def _with_first_entry(indices: Instruction, vector_axis: int, entry: Instruction) -> Instruction:
    """Returns a scatter's indices with one more number at the start of each."""
    if vector_axis == indices.shape.rank:
        indices = build.reshape(indices, (*indices.dims, 1))
    is_wide = entry.dtype is dtypes.S64 or indices.dtype.integer_range[1] > dtypes.S32.integer_range[1]
    dims = tuple(1 if axis == vector_axis else size for axis, size in enumerate(indices.dims))
    shape = Shape(dtypes.S64 if is_wide else dtypes.S32, dims)
    first = build.broadcast(build.convert(entry, shape.dtype), shape.dims, ())
    return build.concatenate([first, build.convert(indices, shape.dtype)], vector_axis)
