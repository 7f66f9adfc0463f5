"""Where a program's arguments and results lie: on which devices, and in which kind of memory."""

import math
from typing import Any, NamedTuple

from jax._src.lib import xla_client

from hlocc.frontend.sharding import tiled_sharding
from hlocc.ir.sharding import Sharding, Tiling

_KINDS = xla_client.OpSharding.Type


class MemoryKinds(NamedTuple):
    """For each argument and result, the kind that the program asks for, if it asks for any."""

    parameters: list[str | None] | None = None
    results: list[str | None] | None = None


def memory_kinds(module: Any) -> MemoryKinds:
    operations = (op.operation for op in module.body.operations)
    main = next(
        op for op in operations if op.name == "func.func" and op.attributes["sym_name"].value == "main"
    )

    def side(name: str) -> list[str | None] | None:
        if name not in main.attributes:
            return None
        listed = ({named.name: named.attr for named in entry} for entry in main.attributes[name])
        return [getattr(attrs.get("mhlo.memory_kind"), "value", None) for attrs in listed]

    return MemoryKinds(side("arg_attrs"), side("res_attrs"))


def to_xla(tiling: Tiling) -> xla_client.OpSharding:
    proto, devices, terms = xla_client.OpSharding(), len(tiling.blocks), max(tiling.terms) + 1
    copies = devices // (math.prod(tiling.counts) * terms)
    if copies < devices:
        last = {kind: n for kind, n in ((_KINDS.UNREDUCED, terms), (_KINDS.REPLICATED, copies)) if n > 1}
        proto.type = _KINDS.OTHER
        proto.tile_assignment_dimensions = [*tiling.counts, *last.values()]
        proto.tile_assignment_devices = sorted(
            range(devices), key=lambda n: (tiling.blocks[n], tiling.terms[n])
        )
        proto.last_tile_dims = list(last)
    return proto


def from_xla(sharding: xla_client.HloSharding) -> Sharding:
    if sharding.is_replicated() or not sharding.is_tiled():
        return Sharding()
    roles = [kind.name.lower() for kind in sharding.subgroup_types()]
    roles += ["replicated"] * sharding.replicate_on_last_tile_dim()
    return tiled_sharding(sharding.tile_assignment_dimensions(), sharding.tile_assignment_devices(), roles)
