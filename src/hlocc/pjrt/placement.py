"""Where a program's arguments and results lie: on which devices, and in which kind of memory."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax._src.lib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from hlocc.errors import UnsupportedError
from hlocc.frontend import sharding

_MANUAL, _CONSTRAINT, _CALL = "sdy.manual_computation", "sdy.sharding_constraint", "func.call"


class Side(NamedTuple):
    """The arguments, or the results."""

    shardings: list[bytes] | None = None  # serialized OpShardings, if there are several partitions
    memory_kinds: list[str | None] | None = None


class Placement(NamedTuple):
    parameters: Side = Side()
    results: Side = Side()
    needs_partitioner: bool = False


def place(module: Any, partitions: int) -> Placement:
    """The placement of a module.

    A result that comes straight from a `shard_map` or a constraint is given that sharding, as XLA would.
    """
    program = _Program(module)
    main = program.functions["main"]
    arguments, returned = _block(main).arguments, _returned(main)

    def attributes(name: str, count: int) -> list[dict[str, Any]]:
        listed = main.attributes[name] if name in main.attributes else [[]] * count
        return [{named.name: named.attr for named in entry} for entry in listed]

    parameters, results = attributes("arg_attrs", len(arguments)), attributes("res_attrs", len(returned))
    if any("devices=" in str(attrs.get("mhlo.sharding")) for attrs in parameters + results):
        raise UnsupportedError("GSPMD's shardings are not supported; leave jax_use_shardy_partitioner on")
    for value, attrs in zip(returned, results):
        if "sdy.sharding" not in attrs and (found := program.sharding_of(value)):
            attrs["sdy.sharding"] = found
    main.attributes["res_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(attrs) for attrs in results])

    def side(listed: list[dict[str, Any]]) -> Side:
        shardings = [_op_sharding(program.parse(attrs.get("sdy.sharding")), partitions) for attrs in listed]
        kinds = [getattr(attrs.get("mhlo.memory_kind"), "value", None) for attrs in listed]
        return Side(shardings if partitions > 1 else None, kinds)

    def is_split(attrs: dict[str, Any]) -> bool:
        return any(program.parse(attrs.get("sdy.sharding")).splits)

    needs_partitioner = any(
        is_split(attrs) and program.works_on(x) for x, attrs in zip(arguments, parameters)
    )
    if not needs_partitioner and any(map(is_split, results)):
        names = set(_names(module.operation))
        needs_partitioner = _MANUAL not in names and any(name.startswith("stablehlo.") for name in names)
    return Placement(side(parameters), side(results), needs_partitioner)


class _Program:
    def __init__(self, module: Any) -> None:
        operations = [op.operation for op in module.body.operations]
        self.functions = {op.attributes["sym_name"].value: op for op in operations if op.name == "func.func"}
        self.meshes = {
            op.attributes["sym_name"].value: sharding.Mesh.parse(str(op.attributes["mesh"]))
            for op in operations
            if op.name == "sdy.mesh"
        }

    def parse(self, attribute: Any) -> sharding.Sharding:
        return sharding.parse_shardings(str(attribute), self.meshes)[0] if attribute else sharding.Sharding()

    def sharding_of(self, value: Any) -> Any:
        """What the op that makes `value` says, if JAX can hold an array in that way."""
        owner = getattr(value.owner, "operation", None)
        if owner is None or owner.name not in (_MANUAL, _CONSTRAINT, _CALL):
            return None
        number = list(owner.results).index(value)
        if owner.name == _CALL:
            return self.sharding_of(_returned(self.functions[owner.attributes["callee"].value])[number])
        if owner.name == _MANUAL:
            found = sdy.TensorShardingPerValueAttr(owner.attributes["out_shardings"]).shardings[number]
        else:
            found = owner.attributes["sharding"]
        try:
            parsed = self.parse(found)
        except UnsupportedError:
            return None
        sizes = getattr(value.type, "shape", ())
        is_even = all(size % count == 0 for size, count in zip(sizes, parsed.counts))
        return found if is_even and not parsed.unreduced else None

    def works_on(self, value: Any) -> bool:
        """Whether something outside a `shard_map` computes with `value`."""
        for use in value.uses:
            user = use.owner.operation
            if user.name == _CALL:
                callee = self.functions[user.attributes["callee"].value]
                found = self.works_on(_block(callee).arguments[use.operand_number])
            elif user.name == _CONSTRAINT:
                found = self.works_on(user.results[0])
            else:
                found = user.name not in (_MANUAL, "func.return")
            if found:
                return True
        return False


def _block(function: Any) -> Any:
    return function.regions[0].blocks[0]


def _returned(function: Any) -> list[Any]:
    operations = _block(function).operations
    return list(operations[len(operations) - 1].operands)


def _names(operation: Any) -> Iterator[str]:
    yield operation.name
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _names(inner.operation)


def _op_sharding(split: sharding.Sharding, partitions: int) -> bytes:
    proto, kinds = xla_client.OpSharding(), xla_client.OpSharding.Type
    if split.is_replicated:
        return bytes(proto.SerializeToString())
    divisions = [groups for groups in (*split.splits, split.unreduced) if groups]
    places = [{device: n for group in groups for n, device in enumerate(group)} for groups in divisions]
    copies = partitions // math.prod(len(groups[0]) for groups in divisions)
    extra = {kinds.UNREDUCED: len(split.unreduced[0])} if split.unreduced else {}
    extra |= {kinds.REPLICATED: copies} if copies > 1 else {}
    proto.type = kinds.OTHER
    proto.tile_assignment_dimensions = [*split.counts, *extra.values()]
    proto.tile_assignment_devices = sorted(range(partitions), key=lambda d: [place[d] for place in places])
    proto.last_tile_dims = list(extra)
    return bytes(proto.SerializeToString())
