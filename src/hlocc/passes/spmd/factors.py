"""Factor rules, which say how an op may be split, as an einsum's letters do.

A matrix product is `(i, k), (k, j) -> (i, j)`, where `k` is reduced. A reshape is `(i, j) -> (ij)`: a dimension may be
made of several factors, slowest first. A dimension with no factor is never split.
"""

import enum
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlocc.ir import Shape
from hlocc.passes.spmd.grid import Axes, Grid, Layout

Split = Mapping[int, Axes]  # for each factor, the axes that split it


class Role(enum.Enum):
    PARALLEL = enum.auto()  # each device computes its own part of the result
    WINDOWED = enum.auto()  # the same, but it may need elements that its neighbours hold
    REDUCED = enum.auto()  # each device computes one term of the result
    WHOLE = enum.auto()  # shardings propagate along it, but the op needs all of it


class Factor(NamedTuple):
    size: int
    role: Role
    needs_even_split: bool = False


class Window(NamedTuple):
    """Index `i` of a factor reads `span` elements of an operand, from `offset + i * stride`."""

    offset: int
    stride: int = 1
    span: int = 1


class Rule:
    """The factors of one op. Its arrays are numbered together: the operands, then the results."""

    def __init__(self, operands: Sequence[Shape], results: Sequence[Shape]) -> None:
        self.shapes, self.operand_count = [*operands, *results], len(operands)
        self.factors: list[Factor] = []
        self.dims: list[list[list[int]]] = [[[] for _ in shape.dims] for shape in self.shapes]
        self.windows: dict[tuple[int, int], Window] = {}  # by operand and dimension

    def add(
        self, size: int, dims: Sequence[int | None], role: Role = Role.PARALLEL, *, even: bool = False
    ) -> None:
        """Adds a factor to one dimension of each array, or to none of it."""
        for array, dim in zip(self.dims, dims, strict=True):
            if dim is not None:
                array[dim].append(len(self.factors))
        self.factors.append(Factor(size, role, even))

    def add_shared(self, dim: int, role: Role = Role.PARALLEL) -> None:
        """Adds a factor for the same dimension of every array that has it, with the size of the last."""
        dims = [dim if dim < shape.rank else None for shape in self.shapes]
        self.add([shape.dims[dim] for shape in self.shapes if dim < shape.rank][-1], dims, role)

    def project(self, array: int, layout: Layout, grid: Grid) -> dict[int, Axes]:
        """Returns the axes that a layout gives each factor of an array."""
        split: dict[int, Axes] = {}
        for factors, axes in zip(self.dims[array], layout):
            for factor in factors[:-1]:
                size = self.factors[factor].size
                split[factor] = dividing_prefix(size, axes, grid)
                axes = axes[len(split[factor]) :] if grid.count(split[factor]) == size else ()
            if factors:
                split[factors[-1]] = axes
        return split

    def layout(self, array: int, split: Split) -> Layout:
        return tuple(tuple(a for f in factors for a in split.get(f, ())) for factors in self.dims[array])

    def allows(self, split: Split, grid: Grid) -> bool:
        """Whether a split leaves each device a contiguous block of each dimension."""
        exact = {number for number, factor in enumerate(self.factors) if factor.needs_even_split}
        for factors in (factors for array in self.dims for factors in array if len(factors) > 1):
            exact.update(factors)
            for outer, inner in itertools.pairwise(factors):
                if split.get(inner) and grid.count(split.get(outer, ())) != self.factors[outer].size:
                    return False
        return all(self.factors[factor].size % grid.count(split.get(factor, ())) == 0 for factor in exact)

    def reduced_axes(self, split: Split) -> Axes:
        return tuple(
            sorted(a for f, axes in split.items() if self.factors[f].role is Role.REDUCED for a in axes)
        )


def dividing_prefix(size: int, axes: Axes, grid: Grid) -> Axes:
    while size % grid.count(axes):
        axes = axes[:-1]
    return axes


def elementwise(operands: Sequence[Shape], results: Sequence[Shape]) -> Rule:
    rule = Rule(operands, results)
    for dim in range(results[0].rank):
        rule.add_shared(dim)
    return rule
