"""Reads the text of meshes and shardings, in Shardy's syntax and in HLO's."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.frontend import limits
from hlocc.frontend.stablehlo.attributes import unescaped
from hlocc.intmath import prime_factors
from hlocc.ir.sharding import Axis, Mesh, Sharding

_STRING = r'"(?:[^"\\]|\\.)*"'
_MESH_AXIS = re.compile(rf"({_STRING})\s*=\s*(\d+)")
_DEVICE_IDS = re.compile(r"device_ids\s*=\s*\[([\d,\s]*)\]")
_IN_ANGLES = rf'(?:{_STRING}|[^>"])*'
_IN_BRACES = rf'\{{((?:{_STRING}|[^}}"])*)\}}'
_NAMED_MESH = re.compile(rf"([\w$.-]+)\s*=\s*#sdy\.mesh(<{_IN_ANGLES}>)")
_SHARDING = re.compile(
    rf'<\s*(?:@([\w$.-]+)|mesh(<{_IN_ANGLES}>))\s*,\s*\[((?:{_STRING}|[^\]"])*)\]({_IN_ANGLES})>'
)
_DIMENSION = re.compile(_IN_BRACES)
_AXIS_LIST = re.compile(rf"\b(\w+)\s*=\s*(\w*)\s*{_IN_BRACES}")
_AXIS = re.compile(rf"({_STRING})(?:\s*:\s*\((\d+)\)(\d+))?")
_COMBINERS = {"": "add", "sum": "add", "max": "maximum", "min": "minimum"}

_HLO_LEAF = re.compile(r"\{\s*(replicated|maximal|manual|unknown|unreduced|devices)((?:[^{}]|\{[^{}]*\})*)\}")
_TILES = re.compile(r"\s*=\s*\[([\d,\s]*)\]\s*(<=\s*\[[\d,\s]+\](?:T\([\d,\s]+\))?|[\d,]+)")
_LAST_TILES = re.compile(r"last_tile_dims\s*=\s*\{([^}]*)\}")
_IOTA = re.compile(r"\[([\d,\s]+)\](?:T\(([\d,\s]+)\))?")


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def checked_mesh(names: Sequence[str], sizes: Sequence[int], devices: Sequence[int] = ()) -> Mesh:
    """Returns the mesh. One without axes, which names a single device, stands for replication."""
    count = math.prod(sizes)
    if count > limits.LIST_LENGTH:
        raise UnsupportedError("the mesh has too many devices")
    if count < 1 or len(set(names)) != len(names):
        raise InvalidProgramError("the axes of a mesh need distinct names and positive sizes")
    if not sizes or list(devices) in ([], list(range(count))):
        return Mesh(tuple(names), tuple(sizes))
    if sorted(devices) != list(range(count)):
        raise InvalidProgramError(f"a mesh of {count} devices must list each of 0 to {count - 1} once")
    return Mesh(tuple(names), tuple(sizes), tuple(devices))


def parse_mesh(text: str) -> Mesh:
    """Parses `<["a"=2, "b"=4], device_ids=[...]>`."""
    axes, ids = _MESH_AXIS.findall(text), _DEVICE_IDS.search(text)
    names, sizes = [unescaped(name[1:-1]) for name, _ in axes], [int(size) for _, size in axes]
    return checked_mesh(names, sizes, integers(ids[1]) if ids else ())


def parse_named_meshes(text: str) -> dict[str, Mesh]:
    """Parses each `name = #sdy.mesh<...>`, as an HLO module's header lists them."""
    return {name: parse_mesh(mesh) for name, mesh in _NAMED_MESH.findall(text)}


def checked_axis(mesh: Mesh, name: str, pre_size: int = 1, size: int | None = None) -> Axis:
    if name not in mesh.names:
        raise InvalidProgramError(f"the mesh has no axis {name!r}")
    whole = mesh.axis(name)
    if size is not None and (min(pre_size, size) < 1 or whole.size % (pre_size * size)):
        raise InvalidProgramError(f"({pre_size}){size} is no part of the axis {name!r} of size {whole.size}")
    return whole if size is None else Axis(name, size, pre_size)


def parse_axes(text: str, mesh: Mesh) -> tuple[Axis, ...]:
    """Parses `"a", "b":(1)2`. Axes of size one split nothing, and are left out."""
    axes = (
        checked_axis(mesh, unescaped(name[1:-1]), int(pre_size or 1), int(size) if size else None)
        for name, pre_size, size in _AXIS.findall(text)
    )
    return tuple(axis for axis in axes if axis.size > 1)


def parse_shardings(text: str, meshes: Mapping[str, Mesh], manual_axes: str = "") -> list[Sharding]:
    """Parses each `<@mesh, [{"a"}, {?}]>` in the text."""
    shardings = []
    for name, inline, dimensions, rest in _SHARDING.findall(text):
        if name and name not in meshes:
            raise InvalidProgramError(f"there is no mesh @{name}")
        shardings.append(
            _sharding(meshes[name] if name else parse_mesh(inline), dimensions, rest, manual_axes)
        )
    return shardings


@lru_cache(maxsize=1024)
def _sharding(mesh: Mesh, dimensions: str, rest: str, manual_axes: str) -> Sharding:
    dims, lists = _DIMENSION.findall(dimensions), {key: found for key, *found in _AXIS_LIST.findall(rest)}
    (_, replicated), (kind, unreduced), (_, manual) = (
        lists.get(key, ("", "")) for key in ("replicated", "unreduced", "manual")
    )
    sharding = Sharding(
        mesh,
        tuple(parse_axes(axes, mesh) for axes in dims),
        tuple(dim for dim, axes in enumerate(dims) if "?" in _AXIS.sub("", axes)),
        parse_axes(replicated, mesh),
        parse_axes(unreduced, mesh),
        _COMBINERS[kind],
        parse_axes(manual_axes or manual, mesh),
    )
    used = sorted((a.name, a.pre_size, a.size) for axes in (*sharding.dims, sharding.unreduced) for a in axes)
    for (name, pre_size, size), (other, next_pre_size, _) in itertools.pairwise(used):
        if name == other and next_pre_size % (pre_size * size):
            raise InvalidProgramError(f"a sharding uses the axis {name!r} twice")
    return sharding


def iota_devices(text: str) -> np.ndarray:
    """Returns the ids that `[4,2]T(1,0)` stands for."""
    found = _IOTA.search(text)
    if not found:
        raise ValueError(text)
    dims = integers(found[1])
    if math.prod(dims) > limits.LIST_LENGTH:
        raise UnsupportedError(f"{found[0]} names too many devices")
    return np.arange(math.prod(dims)).reshape(dims).transpose(integers(found[2] or "") or range(len(dims)))


@lru_cache(maxsize=1024)
def parse_hlo_shardings(text: str) -> tuple[Sharding | None, ...]:
    """Parses `{devices=[2,1]<=[2]}`, or a tuple of such. Those that are manual or unknown say nothing."""
    return tuple(_hlo_sharding(kind, rest) for kind, rest in _HLO_LEAF.findall(text))


def _hlo_sharding(kind: str, text: str) -> Sharding | None:
    if kind != "devices":
        return Sharding() if kind in ("replicated", "maximal") else None
    found, last = _TILES.match(text), _LAST_TILES.search(text)
    if not found:
        raise InvalidProgramError(f"cannot read the sharding devices{text[:60]}")
    roles = re.findall(r"\w+", last[1]) if last else ["replicated"] * ("last_tile_dim_replicate" in text)
    if "manual" in roles:
        return None
    devices = iota_devices(found[2]).ravel().tolist() if "[" in found[2] else integers(found[2])
    return tiled_sharding(integers(found[1]), devices, roles)


def tiled_sharding(tiles: Sequence[int], devices: Sequence[int], roles: Sequence[str] = ()) -> Sharding:
    """Returns the sharding of HLO's grid of devices, whose last axes have the `roles`, and split nothing."""
    if math.prod(tiles) != len(devices):
        raise InvalidProgramError(f"a sharding has {math.prod(tiles)} tiles, but {len(devices)} devices")
    axes: list[Axis] = []
    dims = []
    for count in tiles:
        dims.append(tuple(Axis(f"axis{len(axes) + n}", size) for n, size in enumerate(prime_factors(count))))
        axes += dims[-1]
    mesh = checked_mesh([axis.name for axis in axes], [axis.size for axis in axes], devices)
    rank = len(tiles) - len(roles)
    return Sharding(mesh, tuple(dims[:rank]), unreduced=dict(zip(roles, dims[rank:])).get("unreduced", ()))
