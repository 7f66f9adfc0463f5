"""Brings collectives into the few plain forms that the runtime has, and combines small all-reduces.

Afterwards each has one operand. An all-gather or all-to-all works on whole leading rows, an all-reduce has a
combiner that the libraries know, and a reduce-scatter is an all-to-all followed by a local reduction.
"""

from collections.abc import Callable
from math import prod
from typing import Any

from hlocc.ir import Computation, Instruction, Module, Shape, build, dtypes
from hlocc.ir.match import combiner_opcode
from hlocc.ir.ops import OPS
from hlocc.ir.rewrite import rewrite, rewrite_module
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.context import Context

COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "collective-broadcast", "collective-permute")
BUCKET_BYTES = 32 << 20
_GROUP_KEYS = ("replica_groups", "channel_id", "use_global_device_ids", "has_side_effect")
_LIBRARY_TYPES = {"s8", "u8", "s32", "u32", "s64", "u64", "f16", "bf16", "f32", "f64"}


def lower_collectives(module: Module, context: Context) -> None:
    if not any(inst.opcode in _LOWERINGS for c in module.computations() for inst in c.instructions):
        return

    def rule(inst: Instruction) -> Instruction | None:
        if inst.opcode not in _LOWERINGS or _is_plain(inst):
            return through_tuple(inst)
        if inst.opcode == "all-to-all" and inst.attrs["split_dimension"] is None:
            return _exchange_operands(inst)
        pairs = zip(inst.operands, inst.shape.leaves())
        lowered = [_LOWERINGS[inst.opcode](inst, x, result, module) for x, result in pairs]
        return build.pack_like(inst, lowered)

    rewrite_module(module, rule)


def _is_plain(inst: Instruction) -> bool:
    if inst.shape.is_tuple or inst.opcode == "reduce-scatter":
        return False
    [x], attrs = inst.operands, inst.attrs
    if inst.opcode == "all-reduce":
        return x.dtype is inst.dtype and _library_reduces(combiner_opcode(attrs["to_apply"]), x.dtype)
    if inst.opcode == "all-to-all":
        return attrs["split_dimension"] == attrs["concat_dimension"] == 0
    return attrs.get("dimension", 0) == 0


def _library_reduces(opcode: str | None, dtype: dtypes.DType) -> bool:
    """NCCL's maximum and minimum drop NaN, so floats do without them."""
    if opcode == "add":
        return dtype.name in _LIBRARY_TYPES or dtype.is_complex
    is_known = opcode == "multiply" or (opcode in ("maximum", "minimum") and dtype.is_integer)
    return is_known and dtype.name in _LIBRARY_TYPES


def _like(inst: Instruction, opcode: str, x: Instruction, dims: tuple[int, ...], **attrs: Any) -> Instruction:
    """Another collective over the same groups."""
    attrs = OPS[opcode].attrs | {key: inst.attrs[key] for key in _GROUP_KEYS} | attrs
    return Instruction(opcode, Shape(x.dtype, dims), [x], attrs)


def _gathered(inst: Instruction, x: Instruction, members: int) -> Instruction:
    return _like(inst, "all-gather", build.reshape(x, (1, *x.dims)), (members, *x.dims), dimension=0)


def _exchanged(inst: Instruction, x: Instruction, **attrs: Any) -> Instruction:
    """Sends row i to member i. `groups_as` names the op whose reading of a channel it keeps."""
    return _like(
        inst, "all-to-all", x, x.dims, split_dimension=0, concat_dimension=0, members=x.dims[0], **attrs
    )


def _split(x: Instruction, axis: int, members: int) -> Instruction:
    """Stacks the blocks along `axis` on a new first axis."""
    blocks = build.reshape(x, (*x.dims[:axis], members, x.dims[axis] // members, *x.dims[axis + 1 :]))
    return build.transpose(blocks, (axis, *range(axis), *range(axis + 1, x.shape.rank + 1)))


def _joined(stacked: Instruction, axis: int, result: Shape) -> Instruction:
    order = (*range(1, axis + 1), 0, *range(axis + 1, stacked.shape.rank))
    return build.reshape(build.transpose(stacked, order), result.dims)


def _folded(inst: Instruction, stacked: Instruction, dtype: dtypes.DType) -> Instruction:
    """Combines the rows in order, since the combiner need not have an identity."""
    combiner, (members, *dims) = inst.attrs["to_apply"], stacked.dims
    if combiner.root.dtype is not dtype and (opcode := combiner_opcode(combiner)):
        combiner = build.combiner(opcode, dtype)
    stacked = build.convert(stacked, dtype)
    total, *rows = (
        build.reshape(build.slice_(stacked, (n, *[0] * len(dims)), (n + 1, *dims)), dims)
        for n in range(members)
    )
    for row in rows:
        total = build.make("map", total, row, to_apply=combiner)
    return total


def _all_reduce(inst: Instruction, x: Instruction, result: Shape, module: Module) -> Instruction:
    opcode, attrs = combiner_opcode(inst.attrs["to_apply"]), inst.attrs
    if opcode and _library_reduces(opcode, result.dtype):
        x = build.convert(x, result.dtype)
        return _like(inst, "all-reduce", x, x.dims, to_apply=build.combiner(opcode, result.dtype))
    spans_partitions = attrs["channel_id"] is not None and not attrs["use_global_device_ids"]
    everyone = module.replicas * (module.partitions if attrs["use_global_device_ids"] else 1)
    members = len(attrs["replica_groups"][0]) if attrs["replica_groups"] else everyone
    return _folded(
        inst, _gathered(inst, x, members * (module.partitions if spans_partitions else 1)), result.dtype
    )


def _reduce_scatter(inst: Instruction, x: Instruction, result: Shape, module: Module) -> Instruction:
    if not result.size:
        return build.full(result, 0)
    blocks = _split(x, inst.attrs["dimension"], x.shape.size // result.size)
    return _folded(inst, _exchanged(inst, blocks, groups_as="all-reduce"), result.dtype)


def _all_gather(inst: Instruction, x: Instruction, result: Shape, module: Module) -> Instruction:
    if not result.size:
        return build.full(result, 0)
    return _joined(_gathered(inst, x, result.size // x.shape.size), inst.attrs["dimension"], result)


def _all_to_all(inst: Instruction, x: Instruction, result: Shape, module: Module) -> Instruction:
    if not result.size:
        return x if x.shape == result else build.full(result, 0)
    split, concat, groups = (inst.attrs[k] for k in ("split_dimension", "concat_dimension", "replica_groups"))
    everyone = module.replicas if inst.attrs["channel_id"] is None else module.partitions
    members = (
        x.dims[split] // result.dims[split] if split != concat else len(groups[0]) if groups else everyone
    )
    return _joined(_exchanged(inst, _split(x, split, members)), concat, result)


def _exchange_operands(inst: Instruction) -> Instruction:
    dims = inst.operands[0].dims
    rows = [build.reshape(x, (1, prod(dims))) for x in inst.operands]
    swapped = _exchanged(inst, build.make("concatenate", *rows, dimension=0))
    return build.pack(
        [build.reshape(build.slice_(swapped, (n, 0), (n + 1, prod(dims))), dims) for n in range(len(rows))]
    )


def _alone(inst: Instruction, x: Instruction, result: Shape, module: Module) -> Instruction:
    return Instruction(inst.opcode, result, [x], inst.attrs)


_LOWERINGS: dict[str, Callable[[Instruction, Instruction, Shape, Module], Instruction]] = {
    "all-reduce": _all_reduce,
    "reduce-scatter": _reduce_scatter,
    "all-gather": _all_gather,
    "all-to-all": _all_to_all,
    "collective-broadcast": _alone,
    "collective-permute": _alone,
}


def combine_collectives(module: Module, context: Context) -> None:
    """All-reduces with as many others before them on their longest path cannot depend on each other."""
    for computation in module.computations():
        if sum(inst.opcode == "all-reduce" for inst in computation.instructions) > 1:
            parts = {
                x: part for bucket in _buckets(computation) for x, part in zip(bucket, _combined(bucket))
            }
            rewrite(computation, parts.get)


def _buckets(computation: Computation) -> list[list[Instruction]]:
    depth: dict[Instruction, int] = {}
    buckets: list[list[Instruction]] = []
    filling: dict[Any, tuple[list[Instruction], int]] = {}
    for inst in computation.instructions:
        depth[inst] = max((depth[x] for x in inst.operands), default=0) + (inst.opcode == "all-reduce")
        if inst.opcode == "all-reduce" and inst.shape.size:
            attrs = inst.attrs
            groups = attrs["replica_groups"], attrs["channel_id"] is None, attrs["use_global_device_ids"]
            key = depth[inst], inst.dtype, combiner_opcode(attrs["to_apply"]), groups
            bucket, size = filling.get(key, ([], BUCKET_BYTES))
            if size + inst.shape.nbytes > BUCKET_BYTES:
                buckets.append(bucket := [])
                size = 0
            bucket.append(inst)
            filling[key] = bucket, size + inst.shape.nbytes
    return [bucket for bucket in buckets if len(bucket) > 1]


def _combined(bucket: list[Instruction]) -> list[Instruction]:
    flat = [build.reshape(inst.operands[0], (inst.shape.size,)) for inst in bucket]
    joined = build.make("concatenate", *flat, dimension=0)
    total = Instruction("all-reduce", joined.shape, [joined], bucket[0].attrs)
    parts, start = [], 0
    for inst in bucket:
        parts.append(build.reshape(build.slice_(total, (start,), (start + inst.shape.size,)), inst.dims))
        start += inst.shape.size
    return parts
