"""Follows a matrix back through the ops that only move data, for as long as strides can express them."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from hlocc.ir import Instruction
from hlocc.ir.shape import row_major_strides

Run = tuple[int, int]  # a size and a stride
MOVES = ("reshape", "transpose", "slice", "broadcast")


class Layout(NamedTuple):
    """Where some axes lie in a row-major array. Each axis is a sequence of runs, the slowest first."""

    axes: tuple[tuple[Run, ...], ...]
    offset: int = 0

    @staticmethod
    def of(dims: Sequence[int], groups: Sequence[Sequence[int]]) -> "Layout":
        """One axis for each group of an array's dimensions."""
        strides = row_major_strides(dims)
        return Layout(tuple(_joined([(dims[axis], strides[axis]) for axis in group]) for group in groups))

    def strides(self) -> tuple[int, ...] | None:
        """The stride of each axis, if each has only one."""
        if any(len(runs) > 1 for runs in self.axes):
            return None
        return tuple(runs[0][1] if runs else 0 for runs in self.axes)

    def is_matrix(self) -> bool:
        """Whether each axis has one stride, and one of the last two is contiguous."""
        strides = self.strides()
        return strides is not None and (1 in strides[-2:] or not any(self.axes[-2:]))

    def moved(self, dims: Sequence[int], strides: Sequence[int], offset: int = 0) -> "Layout | None":
        """The layout once the array of shape `dims` is itself a view with these strides and offset."""
        natural = row_major_strides(dims)
        start = [self.offset // step % size for size, step in zip(dims, natural)]
        reach, axes = list(start), []
        for runs in self.axes:
            pieces: list[Run] = []
            for size, stride in runs:
                parts: list[Run] = []
                while stride and size > 1:
                    axis = next((a for a, step in enumerate(natural) if step <= stride), 0)
                    step, remainder = divmod(stride, natural[axis])
                    count = size if (size - 1) * step < dims[axis] else dims[axis] // step
                    if remainder or count < 2 or size % count or (count < size and dims[axis] % step):
                        return None
                    reach[axis] += (count - 1) * step
                    parts.append((count, step * strides[axis]))
                    size, stride = size // count, stride * count
                pieces += [(size, 0), *reversed(parts)]
            axes.append(_joined(pieces))
        if any(last >= size for last, size in zip(reach, dims)):  # one dimension would carry into the next
            return None
        return Layout(tuple(axes), offset + sum(at * stride for at, stride in zip(start, strides)))

    def before(self, move: Instruction) -> "Layout | None":
        """The same elements, in the operand of one of the `MOVES`."""
        if move.opcode == "reshape":
            return self
        source = row_major_strides(move.operands[0].dims)
        if move.opcode == "transpose":
            return self.moved(move.dims, [source[axis] for axis in move.attrs["dimensions"]])
        if move.opcode == "slice":
            offset = sum(start * stride for start, stride in zip(move.attrs["starts"], source))
            return self.moved(move.dims, list(map(prod, zip(move.attrs["strides"], source))), offset)
        kept = zip(move.attrs["dimensions"], move.operands[0].dims, source)
        strides = {axis: stride for axis, size, stride in kept if size > 1}
        return self.moved(move.dims, [strides.get(axis, 0) for axis in range(move.shape.rank)])

    def after(self, transpose: Instruction) -> "Layout | None":
        """The same elements of a transpose's operand, in its result."""
        strides = dict(zip(transpose.attrs["dimensions"], row_major_strides(transpose.dims)))
        return self.moved(transpose.operands[0].dims, [strides[axis] for axis in range(len(strides))])


def _joined(runs: Sequence[Run]) -> tuple[Run, ...]:
    joined: list[Run] = []
    for size, stride in runs:
        if size == 1:
            continue
        if joined and joined[-1][1] == size * stride:
            size *= joined.pop()[0]
        joined.append((size, stride))
    return tuple(joined)


class Placed(NamedTuple):
    array: Instruction
    layout: Layout


def sources(start: Placed, passable: tuple[str, ...] = MOVES) -> Iterator[Placed]:
    """`start`, then the same elements in each array that it is made from. Other ops leave them in place."""
    array, layout = start
    yield start
    while array.opcode in passable:
        earlier = layout.before(array) if array.opcode in MOVES else layout
        if earlier is None:
            return
        array, layout = array.operands[0], earlier
        yield Placed(array, layout)
