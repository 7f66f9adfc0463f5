"""Device meshes, and Shardy's manual computations as slices and all-gathers.

Outside a manual computation every partition holds whole arrays. Entering one takes the partition's own
block of each operand, and leaving it gathers the blocks again. Blocks that are `unreduced` have yet to be combined.
"""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.frontend import checked, limits
from hlocc.frontend.stablehlo.attributes import unescaped
from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.ops import Groups

_MESH_AXIS = re.compile(r'"([^"]*)"\s*=\s*(\d+)')
_DEVICE_IDS = re.compile(r"device_ids\s*=\s*\[([\d,\s]*)\]")
_IN_ANGLES = r'(?:"[^"]*"|[^>"])*'
_SHARDING = re.compile(
    rf'<\s*(?:@([\w$.-]+)|mesh(<{_IN_ANGLES}>))\s*,\s*\[((?:"[^"]*"|[^\]"])*)\]({_IN_ANGLES})>'
)
_UNREDUCED = re.compile(r'\bunreduced\s*=\s*(\w*)\s*\{((?:"[^"]*"|[^}"])*)\}')
_DIMENSION = re.compile(r'\{((?:"[^"]*"|[^}"])*)\}')
_NAME = re.compile(r'"([^"]*)"')
_COMBINERS = {"": "add", "sum": "add", "max": "maximum", "min": "minimum"}


class Mesh(NamedTuple):
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    devices: tuple[int, ...] = ()  # in row-major order; empty for 0, 1, 2...

    @staticmethod
    def parse(text: str) -> "Mesh":
        axes, ids = _MESH_AXIS.findall(text), _DEVICE_IDS.search(text)
        devices = tuple(map(int, re.findall(r"\d+", ids[1]))) if ids and axes else ()
        return Mesh(tuple(unescaped(name) for name, _ in axes), tuple(int(size) for _, size in axes), devices)

    def groups(self, axes: Sequence[str]) -> Groups:
        """Returns the sets of devices that differ only along `axes`, of which the first varies slowest."""
        if math.prod(self.sizes) > limits.LIST_LENGTH:
            raise UnsupportedError("the mesh has too many devices")
        inner = [self.names.index(axis) for axis in axes]
        outer = [axis for axis in range(len(self.names)) if axis not in inner]
        grid = np.reshape(self.devices or np.arange(math.prod(self.sizes)), self.sizes)
        rows = grid.transpose(outer + inner).reshape(-1, math.prod(self.sizes[axis] for axis in inner))
        return tuple(map(tuple, rows.tolist()))


class Sharding(NamedTuple):
    splits: tuple[Groups | None, ...] = ()  # for each axis, the groups of devices that split it, if any do
    unreduced: Groups | None = None  # the groups of devices whose blocks combine into the value
    combiner: str = "add"

    @property
    def is_replicated(self) -> bool:
        return not (any(self.splits) or self.unreduced)

    @property
    def counts(self) -> list[int]:
        """The number of blocks along each axis."""
        return [len(groups[0]) if groups else 1 for groups in self.splits]


def axis_names(text: str) -> list[str]:
    return list(map(unescaped, _NAME.findall(text)))


def parse_shardings(text: str, meshes: dict[str, Mesh], only: Sequence[str] | None = None) -> list[Sharding]:
    """Parses each `<@mesh, [{"a"}, {}]>` in the text, counting `only` some of the mesh's axes."""

    def groups(mesh: Mesh, axes: str) -> Groups | None:
        if ":(" in _NAME.sub("", axes):
            raise UnsupportedError("shardings over part of a mesh axis are not supported")
        found = mesh.groups([axis for axis in axis_names(axes) if only is None or axis in only])
        return found if len(found[0]) > 1 else None

    shardings = []
    for name, inline, dimensions, rest in _SHARDING.findall(text):
        mesh, unreduced = meshes[name] if name else Mesh.parse(inline), _UNREDUCED.search(rest)
        kind, pending = unreduced.groups() if unreduced else ("", "")
        splits = tuple(groups(mesh, axes) for axes in _DIMENSION.findall(dimensions))
        shardings.append(Sharding(splits, groups(mesh, pending), _COMBINERS[kind]))
    return shardings


def local_shape(shape: Shape, sharding: Sharding) -> Shape:
    if not any(sharding.splits):
        return shape
    counts = sharding.counts
    if len(counts) != shape.rank or any(size % count for size, count in zip(shape.dims, counts)):
        raise InvalidProgramError(f"{shape} does not split evenly into {counts} blocks")
    return Shape(shape.dtype, tuple(size // count for size, count in zip(shape.dims, counts)))


def _collective(opcode: str, x: Instruction, shape: Shape, groups: Groups, **attrs: Any) -> Instruction:
    # Every partition runs this program, so all drop an unused collective or none does.
    scope = {"channel_id": 1, "use_global_device_ids": True, "has_side_effect": False}
    return build.make(checked.op(opcode, {"replica_groups": groups, **scope, **attrs}), x, shape=shape)


def _place(groups: Groups | None, scale: int = 1) -> Instruction:
    """Returns this partition's position in its group, times `scale`."""
    if not groups:
        return build.full(Shape(dtypes.S64), 0)
    places = np.zeros(np.size(groups), np.int64)
    places[np.array(groups)] = np.arange(len(groups[0])) * scale
    own = build.make(ops.DynamicSlice((1,)), build.constant(places), build.make("partition-id"))
    return build.reshape(own, ())


class Blocks:
    """Moves arrays between whole and sharded form. Sharding what was just gathered costs nothing."""

    def __init__(self) -> None:
        self.origins: dict[Instruction, tuple[Instruction, Sharding]] = {}

    def gather(self, block: Instruction, sharding: Sharding) -> Instruction:
        whole = block
        if sharding.unreduced:
            combiner = build.combiner(sharding.combiner, block.dtype)
            whole = _collective("all-reduce", block, block.shape, sharding.unreduced, to_apply=combiner)
        for axis, groups in enumerate(sharding.splits):
            if groups:
                dims = (*whole.dims[:axis], whole.dims[axis] * len(groups[0]), *whole.dims[axis + 1 :])
                whole = _collective("all-gather", whole, Shape(whole.dtype, dims), groups, dimension=axis)
        if whole is not block:
            self.origins[whole] = block, sharding
        return whole

    def shard(self, whole: Instruction, sharding: Sharding) -> Instruction:
        if whole in self.origins and self.origins[whole][1] == sharding:
            return self.origins[whole][0]
        block = whole
        if any(sharding.splits):
            sizes = local_shape(whole.shape, sharding).dims
            block = build.make(ops.DynamicSlice(sizes), whole, *map(_place, sharding.splits, sizes))
        if sharding.unreduced and sharding.combiner == "add":
            is_first = build.compare("EQ", _place(sharding.unreduced), _place(None))
            keeps = build.broadcast(is_first, block.dims, ())
            block = build.make("select", keeps, block, build.full(block.shape, 0))
        return block
