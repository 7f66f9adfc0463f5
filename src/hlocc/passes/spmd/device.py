"""Builds the instructions by which a device finds its own block, and exchanges blocks with others."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from hlocc.intmath import ceil_div
from hlocc.ir import DType, Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, constant, full, index_type, iota, make, where
from hlocc.ir.match import identity_of
from hlocc.ir.sharding import Groups
from hlocc.passes.spmd.grid import Axes, Grid


class Team(NamedTuple):
    """The devices among which one dimension is split."""

    groups: Groups
    positions: np.ndarray  # of each device in its group

    @property
    def size(self) -> int:
        return len(self.groups[0])


class _Scope(TypedDict):
    replica_groups: Groups
    use_global_device_ids: bool
    channel_id: int
    has_side_effect: bool


def identity(opcode: str, dtype: DType) -> Array:
    """Returns the scalar that changes nothing. For a sum that is -0, since 0 would turn a -0 into 0."""
    if opcode == "add" and (dtype.is_float or dtype.is_complex):
        return constant(complex(-0.0, -0.0) if dtype.is_complex else -0.0, dtype)
    return constant(1 if opcode == "multiply" else identity_of(opcode, dtype), dtype)


def resized(dims: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*dims[:dim], size, *dims[dim + 1 :])


def padded(x: Array, dim: int, low: int, high: int) -> Array:
    """Pads one dimension with zeros. Negative amounts crop."""
    if low <= 0 and high <= 0:
        return x[(slice(None),) * dim + (slice(-low, x.dims[dim] + high),)]
    return x.pad(resized([0] * x.rank, dim, low), resized([0] * x.rank, dim, high))


class Device:
    """Any one of the devices, within one computation.

    Its collectives have no side effect: all devices run the same program, so all drop an unused one or none does.
    """

    def __init__(self, grid: Grid, replicas: int) -> None:
        self.grid, self._replicas = grid, replicas
        self._id = make("partition-id")
        self._tables: dict[tuple[int, ...], Array] = {}
        self._teams: dict[Axes, Team] = {}

    def team(self, axes: Axes) -> Team:
        if axes not in self._teams:
            self._teams[axes] = Team(self.grid.groups(axes), self.grid.positions(axes))
        return self._teams[axes]

    def own(self, values: np.ndarray) -> Array:
        """Returns this device's entry of a table with one integer for each."""
        key, dtype = tuple(values.tolist()), index_type(int(np.abs(values).max()))
        if key not in self._tables:
            is_uniform = len(set(key)) == 1
            table = constant(values[0] if is_uniform else values, dtype)
            self._tables[key] = table if is_uniform else table.at(0, self._id).reshape(())
        return self._tables[key]

    def indices(self, dims: Sequence[int], dim: int, starts: np.ndarray) -> Array:
        """Returns the index in the whole array of each element of a block, given where each device's starts."""
        dtype = index_type(int(np.abs(starts).max()) + dims[dim])
        return iota(dims, dim, dtype) + self.own(starts).astype(dtype)

    def window(self, x: Array, dim: int, starts: np.ndarray, size: int) -> Array:
        """Returns `size` elements from each device's own start, with zeros beyond the ends of `x`."""
        first, last = int(starts.min()), int(starts.max())
        x = padded(x, dim, -first, last + size - x.dims[dim])
        if first == last:
            return x
        start = self.own(starts - first)
        corner = [start if other == dim else full((), 0, start.dtype) for other in range(x.rank)]
        return make(ops.DynamicSlice(resized(x.dims, dim, size)), x, *corner)

    def take(self, x: Array, dim: int, team: Team) -> Array:
        size = ceil_div(x.dims[dim], team.size)
        return self.window(x, dim, team.positions * size, size)

    def masked(self, x: Array, dim: int, team: Team, size: int, fill: Array) -> Array:
        """Fills the padding of a block, whose whole dimension has this `size`."""
        if size % team.size == 0:
            return x
        return where(self.indices(x.dims, dim, team.positions * x.dims[dim]) < size, x, fill)

    def on_first(self, x: Array, team: Team, combiner: str) -> Array:
        """Returns terms that combine to `x`, which every member has."""
        if combiner in ("maximum", "minimum", "and", "or"):
            return x
        return where(self.own(team.positions).eq(0), x, identity(combiner, x.dtype))

    def _scope(self, team: Team) -> _Scope:
        offsets = range(0, self._replicas * self.grid.size, self.grid.size)
        groups = tuple(tuple(offset + n for n in group) for offset in offsets for group in team.groups)
        return _Scope(replica_groups=groups, use_global_device_ids=True, channel_id=1, has_side_effect=False)

    def all_gather(self, x: Array, dim: int, team: Team) -> Array:
        shape = Shape(x.dtype, resized(x.dims, dim, x.dims[dim] * team.size))
        return make(ops.AllGather(dim, **self._scope(team)), x, shape=shape)

    def all_reduce(self, x: Array, team: Team, combiner: str) -> Array:
        return make(ops.AllReduce(to_apply=build.combiner(combiner, x.dtype), **self._scope(team)), x)

    def reduce_scatter(self, x: Array, dim: int, team: Team, combiner: str) -> Array:
        x = padded(x, dim, 0, -x.dims[dim] % team.size)
        op = ops.ReduceScatter(dim, to_apply=build.combiner(combiner, x.dtype), **self._scope(team))
        return make(op, x, shape=Shape(x.dtype, resized(x.dims, dim, x.dims[dim] // team.size)))

    def all_to_all(self, x: Array, source: int, target: int, team: Team) -> Array:
        """Makes the team split the dimension `target` in place of `source`."""
        x = padded(x, target, 0, -x.dims[target] % team.size)
        dims = resized(
            resized(x.dims, target, x.dims[target] // team.size), source, x.dims[source] * team.size
        )
        op = ops.AllToAll(target, source, replica_groups=team.groups, channel_id=1, has_side_effect=False)
        return Array(Instruction(op, Shape(x.dtype, dims), [x.inst]))

    def permute(self, x: Array, pairs: Sequence[tuple[int, int]]) -> Array:
        return make(ops.CollectivePermute(tuple(pairs), channel_id=1, has_side_effect=False), x)


def signed(index: Array) -> Array:
    """Returns indices in a type in which subtracting an offset cannot wrap into range."""
    if index.dtype.bits < dtypes.S32.bits or index.dtype.kind == "signed":
        return index.astype(dtypes.S64 if index.dtype is dtypes.S64 else dtypes.S32)
    highest = min(dtypes.S64.integer_range[1], index.dtype.integer_range[1])
    return make("minimum", index, full(index.dims, highest, index.dtype)).astype(dtypes.S64)
