"""A dynamic slice of an op's result, as that op applied to dynamic slices of its operands."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from hlocc.ir import Instruction, Shape, build, dtypes, ops

Sizes = tuple[int, ...]


class Window(NamedTuple):
    """What a dynamic slice reads. Axes that it takes whole have no start."""

    sizes: Sizes
    starts: dict[int, Instruction]

    @staticmethod
    def of(inst: Instruction) -> "Window":
        """Returns the window of a dynamic slice or a dynamic update."""
        whole = inst.operands[0].dims
        sizes = inst.dims if inst.opcode == "dynamic-slice" else inst.operands[1].dims
        starts = inst.operands[len(inst.operands) - len(whole) :]
        return Window(sizes, {axis: x for axis, x in enumerate(starts) if sizes[axis] != whole[axis]})

    def corner(self) -> list[Instruction]:
        zero = build.full(next((x.shape for x in self.starts.values()), Shape(dtypes.S32)), 0)
        return [self.starts.get(axis, zero) for axis in range(len(self.sizes))]

    def read(self, x: Instruction) -> Instruction:
        return build.make(ops.DynamicSlice(self.sizes), x, *self.corner()) if self.starts else x

    def write(self, x: Instruction, update: Instruction) -> Instruction:
        return build.make("dynamic-update-slice", x, update, *self.corner())


def operand_window(inst: Instruction, window: Window) -> Window | None:
    """Returns the window of the operands that gives a window of `inst`, if there is one."""
    if inst.op.is_elementwise:
        return window if all(x.dims == inst.dims for x in inst.operands) else None
    if not inst.op.is_layout:
        return None
    whole = inst.operands[0].dims
    sources = {axis: _source_axis(inst, axis) for axis in window.starts}
    sizes, starts = list(whole), {}
    for axis, source in sources.items():
        if source is None:
            if inst.opcode != "broadcast":
                return None
            continue
        sizes[source], starts[source] = window.sizes[axis], _source_start(inst, window, axis)
    return Window(tuple(sizes), starts)


def on_windows(inst: Instruction, window: Window, operands: Sequence[Instruction]) -> Instruction:
    """Returns a window of `inst`, given its operands' `operand_window`."""
    result = inst.with_operands(operands, Shape(inst.dtype, window.sizes))
    if isinstance(op := inst.op, ops.Slice):
        starts = tuple(0 if axis in window.starts else n for axis, n in enumerate(op.starts))
        limits = tuple(window.sizes[a] if a in window.starts else n for a, n in enumerate(op.limits))
        result.op = replace(op, starts=starts, limits=limits)
    return result


def _source_axis(inst: Instruction, axis: int) -> int | None:
    """Returns the axis of a layout op's operand that becomes `axis`, with neighbours still neighbours."""
    whole = inst.operands[0].dims
    match inst.op:
        case ops.Transpose(dimensions=order):
            return order[axis]
        case ops.Broadcast(dimensions=axes):
            return axes.index(axis) if axis in axes and whole[axes.index(axis)] != 1 else None
        case ops.Slice(strides=strides):
            return axis if strides[axis] == 1 else None
        case ops.Reverse():
            return axis
    before, size = prod(inst.dims[:axis]), inst.dims[axis]
    return next((a for a, n in enumerate(whole) if n == size and prod(whole[:a]) == before), None)


def _source_start(inst: Instruction, window: Window, axis: int) -> Instruction:
    start, last = window.starts[axis], inst.dims[axis] - window.sizes[axis]
    if isinstance(inst.op, ops.Slice) and inst.dims[axis] != inst.operands[0].dims[axis]:
        start = clamped(start, last)
        return build.make("add", start, build.full(start.shape, inst.op.starts[axis]))
    if isinstance(inst.op, ops.Reverse) and axis in inst.op.dimensions:
        start = clamped(start, last)
        return build.make("subtract", build.full(start.shape, last), start)
    return start


def clamped(start: Instruction, last: int) -> Instruction:
    """Returns the start that a dynamic slice really uses, in a signed type of at least 32 bits."""
    limit = build.full(start.shape, min(last, start.dtype.integer_range[1]))
    inside = build.make("minimum", build.make("maximum", start, build.full(start.shape, 0)), limit)
    return build.convert(inside, dtypes.S64 if start.dtype.bits == 64 else dtypes.S32)
