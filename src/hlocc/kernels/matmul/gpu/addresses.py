"""Where the matrix-unit GEMM finds its tiles, as Triton code.

Sizes and strides are arguments. Only which of them are 0 or 1, and their alignment, shape the text, so
many problems share one binary.
"""

from collections.abc import Iterable
from math import gcd
from typing import NamedTuple

from hlocc.dsl.triton import Code
from hlocc.kernels.matmul.problem import Problem, Start, View, name_operands

_HINTED_ALIGNMENT = 16  # Triton is told of arguments that are a multiple of this


class Axis(NamedTuple):
    """The indices of a tile along one axis, and which of them exist, unless all do."""

    indices: str
    inside: str | None = None


def mask(rows: str | None, columns: str | None) -> str:
    masks = (rows and f"{rows}[:, None]", columns and f"{columns}[None, :]")
    return " & ".join(filter(None, masks)) or "None"


class Addresses:
    """Makes expressions for a kernel's `code`, and collects the `scalars` that they need."""

    def __init__(self, p: Problem, split_k: int, reads: Iterable[str], code: Code) -> None:
        self.p, self.code, self.arrays = p, code, name_operands([p], reads)
        self.scalars: dict[str, int] = {}
        self.batch: list[str] = []  # the coordinates of the block's matrix
        self._is_wide = p.needs_64_bit_indices(split_k)
        self.index_type = "tl.int64" if self._is_wide else "tl.int32"

    def count(self, name: str, value: int) -> str:
        """An argument whose alignment does not matter. It is odd when passed, so that it never gets a hint."""
        self.scalars[name] = 2 * value + 1
        return f"({name} >> 1)"

    def aligned(self, name: str, value: int) -> str:
        """An argument that Triton knows to be a multiple of 2, 4, 8 or 16 if it is one."""
        factor = gcd(value, _HINTED_ALIGNMENT) % _HINTED_ALIGNMENT or 1
        self.scalars[name] = value // factor
        argument = f"{name}.to(tl.int64)" if self._is_wide else name
        return argument if factor == 1 else f"({argument} * {factor})"

    def stride(self, name: str, value: int) -> str:
        return str(value) if value in (0, 1) else self.aligned(name, value)

    def unravel_batch(self, position: str) -> str:
        """Takes the batch's coordinates from a row-major position, and gives what is left of it."""
        self.batch = []
        for axis, size in reversed(list(enumerate(() if self.p.ragged == "rows" else self.p.batch))):
            extent = self.count(f"batch{axis}", size)
            self.batch.insert(0, self.code.let(f"{position} % {extent}"))
            position = self.code.let(f"{position} // {extent}")
        return position

    def offsets(self, array: str, view: View, rows: str, columns: str, *, whole: bool = False) -> str:
        """The positions of a tile. Unless it must be `whole`, an axis along which nothing changes has size 1."""
        origin = [self.aligned(f"{array}_offset", view.offset)] if view.offset else []
        for axis, (index, stride) in enumerate(zip(self.batch, view.batch)):
            origin.append(f"{index} * {self.aligned(f'{array}_batch{axis}', stride)}")
        for number, start in enumerate(view.starts):
            name = f"{array}_start{number}"
            origin.append(f"{self.start(name, start)} * {self.aligned(f'{name}_stride', start.stride)}")
        axes = ((f"{rows}[:, None]", "row", view.row), (f"{columns}[None, :]", "column", view.column))
        steps = [f"{at} * {self.stride(f'{array}_{name}', step)}" for at, name, step in axes if step or whole]
        return " + ".join([*origin, f"({' + '.join(steps) or 0})"])

    def matrix(self, array: str, view: View) -> list[str]:
        """The coordinates of the block's matrix, along the axes of a tensor map."""
        starts = (
            self.code.let(self.start(f"{array}_start{n}", start)) for n, start in enumerate(view.starts)
        )
        return [*(index for index, stride in zip(self.batch, view.batch) if stride), *starts]

    def start(self, name: str, start: Start) -> str:
        """An index that is known only at run time, clamped."""
        place = [self.arrays.indices[start.number]]
        place += [self.count(f"{name}_offset", start.offset)] if start.offset else []
        for axis, (index, stride) in enumerate(zip(self.batch, start.batch)):
            place += [f"{index} * {self.count(f'{name}_batch{axis}', stride)}"] if stride else []
        highest = self.count(f"{name}_highest", start.highest)
        clamped = f"tl.minimum(tl.maximum(tl.load({' + '.join(place)}).to(tl.int64), 0), {highest})"
        return f"{clamped}.to({self.index_type})"

    def load(self, array: str, view: View, rows: Axis, columns: Axis) -> str:
        inside = mask(rows.inside if view.row else None, columns.inside if view.column else None)
        return f"tl.load({array} + {self.offsets(array, view, rows.indices, columns.indices)}, {inside})"
