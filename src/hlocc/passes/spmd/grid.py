"""The one grid of devices on which a module is partitioned.

Each axis of the mesh is cut into axes of prime size, so that a sub-axis is only a shorter list of them, and two
meshes that name the same devices differently are the same grid. An axis of the grid is known by its number.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hlocc.errors import InvalidProgramError
from hlocc.intmath import ceil_div, prime_factors
from hlocc.ir import Module, Shape, ops
from hlocc.ir.sharding import Axis, Groups, Mesh, Sharding, Signature, count_of

Axes = tuple[int, ...]  # of the grid, slowest first
Layout = tuple[Axes, ...]  # for each dimension of an array, the axes that split it

_MAX_MESHES_TRIED = 16


def replicated(rank: int) -> Layout:
    return ((),) * rank


def axes_in(layout: Iterable[Axes]) -> set[int]:
    return {axis for axes in layout for axis in axes}


def with_dim(layout: Layout, dim: int, axes: Axes) -> Layout:
    return (*layout[:dim], axes, *layout[dim + 1 :])


def common_prefix(first: Axes, second: Axes) -> Axes:
    differences = (n for n, (a, b) in enumerate(zip(first, second)) if a != b)
    return first[: next(differences, min(len(first), len(second)))]


class Stated(NamedTuple):
    """A sharding, in the axes of the grid."""

    layout: Layout
    open_dims: tuple[int, ...] = ()
    forbidden: frozenset[int] = frozenset()
    unreduced: Axes = ()
    manual: Axes = ()


class Grid:
    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.size = mesh, mesh.size
        self._axes: list[Axis] = []
        for name, size in zip(mesh.names, mesh.sizes):
            primes = prime_factors(size)
            self._axes += [Axis(name, prime, math.prod(primes[:n])) for n, prime in enumerate(primes)]
        self.sizes = tuple(axis.size for axis in self._axes)
        self._numbers = {self.positions((n,)).tobytes(): n for n in range(len(self._axes))}
        self._stated: dict[tuple[Sharding, int], Stated | None] = {}

    @staticmethod
    def of(module: Module, signature: Signature) -> "Grid":
        """Returns the grid of the mesh on which most of the module's shardings can be written."""
        annotations = (inst.op for each in module.computations() for inst in each.instructions)
        shardings = [sharding for side in signature for sharding in side if sharding]
        shardings += [op.sharding for op in annotations if isinstance(op, ops.ShardingAnnotation)]
        shardings = [sharding for sharding in shardings if sharding.manual or not sharding.is_replicated]
        meshes = list(dict.fromkeys(sharding.mesh for sharding in shardings))
        for mesh in meshes:
            if mesh.size != module.partitions:
                raise InvalidProgramError(
                    f"{module.name} has {module.partitions} partitions, but a sharding over {mesh.size} devices"
                )
        grids = [Grid(mesh) for mesh in meshes[:_MAX_MESHES_TRIED] or [Mesh(("all",), (module.partitions,))]]
        return max(grids, key=lambda grid: sum(grid.stated(s, len(s.dims)) is not None for s in shardings))

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def named(self, axes: Axes) -> tuple[Axis, ...]:
        return tuple(self._axes[axis] for axis in axes)

    def positions(self, axes: Axes) -> np.ndarray:
        return self.mesh.positions(self.named(axes))

    def groups(self, axes: Axes) -> Groups:
        return self.mesh.groups(self.named(axes))

    def block(self, shape: Shape, layout: Layout) -> Shape:
        """Returns the shape that each device holds, with padding where a split is uneven."""
        return Shape(shape.dtype, tuple(ceil_div(n, self.count(axes)) for n, axes in zip(shape.dims, layout)))

    def sharding(self, layout: Layout) -> Sharding:
        return Sharding(self.mesh, tuple(map(self.named, layout)))

    def stated(self, sharding: Sharding, rank: int) -> Stated | None:
        """Translates a sharding. None means that it orders the devices in a way that this grid cannot say."""
        if (sharding, rank) not in self._stated:
            self._stated[sharding, rank] = self._translated(sharding, rank)
        return self._stated[sharding, rank]

    def _translated(self, sharding: Sharding, rank: int) -> Stated | None:
        if len(sharding.dims) not in (0, rank):
            raise InvalidProgramError(f"the sharding {sharding} does not fit an array of rank {rank}")
        lists = [sharding.replicated, sharding.unreduced, sharding.manual, *sharding.padded_dims(rank)]
        found = [axes for named in lists if (axes := self._find(sharding.mesh, named)) is not None]
        if len(found) < len(lists):
            return None
        forbidden, unreduced, manual, *layout = found
        return Stated(
            tuple(layout), sharding.open_dims, frozenset(forbidden + unreduced + manual), unreduced, manual
        )

    def _find(self, mesh: Mesh, named: Sequence[Axis]) -> Axes | None:
        """Returns the axes that give each device the same position as `named` does."""
        positions, count = mesh.positions(named), count_of(named)
        axes: list[int] = []
        while count > 1:
            digits = ((positions // (count // prime)).tobytes() for prime in prime_factors(count))
            axis = next((self._numbers[digit] for digit in digits if digit in self._numbers), None)
            if axis is None:
                return None
            axes.append(axis)
            count //= self.sizes[axis]
            positions = positions % count
        return tuple(axes)

    def exportable(self, size: int, axes: Axes) -> Axes:
        """Returns the longest prefix that a caller can hold: whole axes of the mesh, which divide the size."""
        while axes and (
            size % self.count(axes) or any(axis.size < self._whole(axis) for axis in self._merged(axes))
        ):
            axes = axes[:-1]
        return axes

    def _whole(self, axis: Axis) -> int:
        return self.mesh.axis(axis.name).size

    def _merged(self, axes: Axes) -> list[Axis]:
        merged: list[Axis] = []
        for axis in self.named(axes):
            last = merged[-1] if merged else None
            if last and (last.name, last.pre_size * last.size) == (axis.name, axis.pre_size):
                merged[-1] = last._replace(size=last.size * axis.size)
            else:
                merged.append(axis)
        return merged

    def describe(self, layout: Layout) -> str:
        dims = (self.mesh.describe(self._merged(axes)).replace('"', "") for axes in layout)
        return "[" + ", ".join(f"{{{axes}}}" for axes in dims) + "]"
