"""Device meshes, and how an array is divided over one. The model and its notation are Shardy's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hlocc.intmath import ceil_div
from hlocc.ir.shape import Shape

Groups = tuple[tuple[int, ...], ...]


class Axis(NamedTuple):
    """An axis of a mesh, or a sub-axis: the middle one of the axis reshaped to `[pre_size, size, -1]`."""

    name: str
    size: int
    pre_size: int = 1


@dataclass(frozen=True)
class Mesh:
    """A grid of devices with named axes."""

    names: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    devices: tuple[int, ...] = ()  # in row-major order; empty for 0, 1, 2...

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    def axis(self, name: str) -> Axis:
        return Axis(name, self.sizes[self.names.index(name)])

    def positions(self, axes: Sequence[Axis]) -> np.ndarray:
        """Returns each device's position along `axes`, of which the first varies slowest."""
        places, positions = self._places(), np.zeros(self.size, np.int64)
        for axis in axes:
            positions = positions * axis.size + places // self._stride(axis) % axis.size
        return positions

    def groups(self, axes: Sequence[Axis]) -> Groups:
        """Returns the sets of devices that differ only along `axes`, each in the order of their positions."""
        first = self._places() - sum(self.positions([axis]) * self._stride(axis) for axis in axes)
        rows = np.lexsort((self.positions(axes), first)).reshape(-1, count_of(axes))
        return tuple(map(tuple, rows.tolist()))

    def _places(self) -> np.ndarray:
        return np.argsort(self.devices) if self.devices else np.arange(self.size)

    def _stride(self, axis: Axis) -> int:
        return math.prod(self.sizes[self.names.index(axis.name) :]) // (axis.pre_size * axis.size)

    def describe(self, axes: Sequence[Axis]) -> str:
        words = (
            _quoted(axis.name) + ("" if axis == self.axis(axis.name) else f":({axis.pre_size}){axis.size}")
            for axis in axes
        )
        return ", ".join(words)

    def __str__(self) -> str:
        axes = ", ".join(f"{_quoted(name)}={size}" for name, size in zip(self.names, self.sizes))
        return f"mesh<[{axes}], device_ids={list(self.devices)}>" if self.devices else f"mesh<[{axes}]>"


def count_of(axes: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _quoted(name: str) -> str:
    return '"' + name.replace("\\", "\\\\").replace('"', "\\22") + '"'


@dataclass(frozen=True)
class Sharding:
    """The mesh axes that split each dimension of an array. With no `dims` at all, it is replicated."""

    mesh: Mesh = Mesh()
    dims: tuple[tuple[Axis, ...], ...] = ()
    open_dims: tuple[int, ...] = ()  # those that propagation may split further
    replicated: tuple[Axis, ...] = ()  # axes that propagation must not add
    unreduced: tuple[Axis, ...] = ()  # axes along which the devices' blocks have yet to be combined
    combiner: str = "add"
    manual: tuple[Axis, ...] = ()  # at the edge of a manual computation, the axes that it takes over

    @property
    def is_replicated(self) -> bool:
        return all(count_of(axes) == 1 for axes in (*self.dims, self.unreduced))

    def padded_dims(self, rank: int) -> tuple[tuple[Axis, ...], ...]:
        return self.dims or ((),) * rank

    def manual_dims(self, rank: int) -> list[list[Axis]]:
        names = {axis.name for axis in self.manual}
        return [[axis for axis in axes if axis.name in names] for axes in self.padded_dims(rank)]

    def tiling(self, shape: Shape, devices: int) -> "Tiling":
        dims = self.padded_dims(shape.rank)

        def positions(axes: Sequence[Axis]) -> tuple[int, ...]:
            return tuple(self.mesh.positions(axes).tolist()) if count_of(axes) > 1 else (0,) * devices

        blocks = positions([axis for axes in dims for axis in axes])
        return Tiling(shape.dims, tuple(map(count_of, dims)), blocks, positions(self.unreduced))

    def __str__(self) -> str:
        dims = [self.mesh.describe(axes) for axes in self.dims]
        for dim in self.open_dims:
            dims[dim] += ", ?" if dims[dim] else "?"
        kind = {"add": "", "maximum": "max", "minimum": "min"}[self.combiner]
        lists = {"replicated=": self.replicated, f"unreduced={kind}": self.unreduced, "manual=": self.manual}
        rest = "".join(f", {key}{{{self.mesh.describe(axes)}}}" for key, axes in lists.items() if axes)
        return f"<{self.mesh}, [{', '.join(f'{{{axes}}}' for axes in dims)}]{rest}>"


class Signature(NamedTuple):
    """The stated shardings of a module's flat parameters and results. None leaves one to propagation."""

    parameters: tuple[Sharding | None, ...]
    results: tuple[Sharding | None, ...]


class Tiling(NamedTuple):
    """Which block of an array each device holds. Where a split is uneven, the last blocks end in padding."""

    shape: tuple[int, ...]  # of the whole array
    counts: tuple[int, ...]  # the number of blocks along each dimension
    blocks: tuple[int, ...]  # for each device, its block's number in row-major order
    terms: tuple[int, ...]  # for each device, which term of an unreduced array it holds

    @property
    def block_shape(self) -> tuple[int, ...]:
        return tuple(map(ceil_div, self.shape, self.counts))

    def slices(self, device: int) -> tuple[slice, ...]:
        """Returns the part of the whole array that a device holds."""
        position = map(int, np.unravel_index(self.blocks[device], self.counts))
        return tuple(slice(n * size, (n + 1) * size) for n, size in zip(position, self.block_shape))


class Tilings(NamedTuple):
    """How the flat parameters and results of one device's program are cut from the whole arrays."""

    parameters: tuple[Tiling, ...]
    results: tuple[Tiling, ...]
