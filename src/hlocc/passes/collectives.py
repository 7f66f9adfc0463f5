"""Brings collectives into the few plain forms that the runtime has, and combines small all-reduces.

Afterwards each has one operand. An all-gather, reduce-scatter or all-to-all works on whole leading rows, and a
reduction has a combiner that the libraries know. Any other is an exchange followed by a local reduction.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from hlocc.ir import Computation, Instruction, Module, Shape, build, dtypes, ops
from hlocc.ir.match import combiner_opcode
from hlocc.ir.rewrite import rewrite, rewrite_module
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.context import Context

COLLECTIVES = [opcode for opcode, cls in ops.OPS.items() if cls.is_collective and cls.is_core]
BUCKET_BYTES = 32 << 20
_LIBRARY_TYPES = {"s8", "u8", "s32", "u32", "s64", "u64", "f16", "bf16", "f32", "f64"}


def lower_collectives(module: Module, context: Context) -> None:
    if not module.has(*(opcode for opcode, kind in ops.OPS.items() if kind.is_collective)):
        return

    def rule(inst: Instruction) -> Instruction | None:
        op = inst.op
        if not op.is_collective or _is_plain(inst):
            return through_tuple(inst)
        if isinstance(op, ops.AllToAll) and op.split_dimension is None:
            return _exchange_operands(op, inst.operands)
        pairs = zip(inst.operands, inst.shape.leaves())
        return build.pack_like(inst, [_lowered(op, x, result, module) for x, result in pairs])

    rewrite_module(module, rule)


def _is_plain(inst: Instruction) -> bool:
    if inst.shape.is_tuple:
        return False
    match inst.op:
        case ops.AllReduce(to_apply=combiner) | ops.ReduceScatter(dimension=0, to_apply=combiner):
            return inst.operands[0].dtype is inst.dtype and _library_reduces(
                combiner_opcode(combiner), inst.dtype
            )
        case ops.AllToAll(split_dimension=split, concat_dimension=concat):
            return split == concat == 0
        case ops.AllGather(dimension=axis):
            return axis == 0
        case ops.ReduceScatter():
            return False
    return inst.op.is_core


def _lowered(op: ops.Op, x: Instruction, result: Shape, module: Module) -> Instruction:
    """Returns the result of a collective for one of its operands."""
    match op:
        case ops.AllReduce():
            return _all_reduce(op, x, result, module)
        case ops.ReduceScatter() | ops.AllGather() | ops.AllToAll() if not result.size:
            return build.full(result, 0)
        case ops.ReduceScatter():
            blocks = _split(x, op.dimension, x.shape.size // result.size)
            return _reduce_scatter(op, blocks, result)
        case ops.AllGather():
            return _joined(_gathered(op, x, result.size // x.shape.size), op.dimension, result)
        case ops.AllToAll(split_dimension=int(split), concat_dimension=int(concat)):
            everyone = module.replicas if op.channel_id is None else module.partitions
            members = len(op.replica_groups[0]) if op.replica_groups else everyone
            members = x.dims[split] // result.dims[split] if split != concat else members
            return _joined(_exchanged(op, _split(x, split, members)), concat, result)
    return Instruction(op, result, [x])


def _library_reduces(opcode: str | None, dtype: dtypes.DType) -> bool:
    """NCCL's maximum and minimum drop NaN, so floats do without them."""
    if opcode == "add":
        return dtype.name in _LIBRARY_TYPES or dtype.is_complex
    is_known = opcode == "multiply" or (opcode in ("maximum", "minimum") and dtype.is_integer)
    return is_known and dtype.name in _LIBRARY_TYPES


def _group_attributes(op: ops.GroupCollective) -> dict[str, Any]:
    """Returns what makes another collective run over the same groups."""
    return {field.name: getattr(op, field.name) for field in fields(ops.GroupCollective)}


def _gathered(op: ops.GroupCollective, x: Instruction, members: int) -> Instruction:
    gather = ops.AllGather(0, **_group_attributes(op))
    return Instruction(gather, Shape(x.dtype, (members, *x.dims)), [build.reshape(x, (1, *x.dims))])


def _exchanged(op: ops.GroupCollective, x: Instruction, groups_as: str | None = None) -> Instruction:
    """Sends row i to member i."""
    exchange = ops.AllToAll(0, 0, members=x.dims[0], groups_as=groups_as, **_group_attributes(op))
    return Instruction(exchange, x.shape, [x])


def _split(x: Instruction, axis: int, members: int) -> Instruction:
    """Stacks the blocks along `axis` on a new first axis."""
    blocks = build.reshape(x, (*x.dims[:axis], members, x.dims[axis] // members, *x.dims[axis + 1 :]))
    return build.transpose(blocks, (axis, *range(axis), *range(axis + 1, x.shape.rank + 1)))


def _joined(stacked: Instruction, axis: int, result: Shape) -> Instruction:
    order = (*range(1, axis + 1), 0, *range(axis + 1, stacked.shape.rank))
    return build.reshape(build.transpose(stacked, order), result.dims)


def _folded(combiner: Computation, stacked: Instruction, dtype: dtypes.DType) -> Instruction:
    """Combines the rows in order, since the combiner need not have an identity."""
    members, *dims = stacked.dims
    if combiner.root.dtype is not dtype and (opcode := combiner_opcode(combiner)):
        combiner = build.combiner(opcode, dtype)
    stacked = build.convert(stacked, dtype)
    total, *rows = (
        build.reshape(build.slice_(stacked, (n, *[0] * len(dims)), (n + 1, *dims)), dims)
        for n in range(members)
    )
    for row in rows:
        total = build.make(ops.Map(to_apply=combiner), total, row)
    return total


def _all_reduce(op: ops.AllReduce, x: Instruction, result: Shape, module: Module) -> Instruction:
    opcode = combiner_opcode(op.to_apply)
    if opcode and _library_reduces(opcode, result.dtype):
        return build.make(
            replace(op, to_apply=build.combiner(opcode, result.dtype)), build.convert(x, result.dtype)
        )
    everyone = module.replicas * (module.partitions if op.use_global_device_ids else 1)
    members = len(op.replica_groups[0]) if op.replica_groups else everyone
    if op.channel_id is not None and not op.use_global_device_ids:
        members *= module.partitions
    return _folded(op.to_apply, _gathered(op, x, members), result.dtype)


def _reduce_scatter(op: ops.ReduceScatter, blocks: Instruction, result: Shape) -> Instruction:
    opcode = combiner_opcode(op.to_apply)
    if not (opcode and _library_reduces(opcode, result.dtype)):
        return _folded(op.to_apply, _exchanged(op, blocks, groups_as="all-reduce"), result.dtype)
    by_rows = replace(op, dimension=0, to_apply=build.combiner(opcode, result.dtype))
    row = Instruction(by_rows, Shape(result.dtype, (1, *result.dims)), [build.convert(blocks, result.dtype)])
    return build.reshape(row, result.dims)


def _exchange_operands(op: ops.AllToAll, operands: Sequence[Instruction]) -> Instruction:
    dims, size = operands[0].dims, operands[0].shape.size
    swapped = _exchanged(op, build.concatenate([build.reshape(x, (1, size)) for x in operands], 0))
    rows = (build.slice_(swapped, (n, 0), (n + 1, size)) for n in range(len(operands)))
    return build.pack([build.reshape(row, dims) for row in rows])


def combine_collectives(module: Module, context: Context) -> None:
    """Joins small all-reduces into buckets.

    Those with as many others before them on their longest path cannot depend on each other.
    """
    for computation in module.computations():
        if sum(inst.opcode == "all-reduce" for inst in computation.census.callers) > 1:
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
        if isinstance(op := inst.op, ops.AllReduce) and inst.shape.size:
            groups = op.replica_groups, op.channel_id is None, op.use_global_device_ids
            key = depth[inst], inst.dtype, combiner_opcode(op.to_apply), groups
            bucket, size = filling.get(key, ([], BUCKET_BYTES))
            if size + inst.shape.nbytes > BUCKET_BYTES:
                buckets.append(bucket := [])
                size = 0
            bucket.append(inst)
            filling[key] = bucket, size + inst.shape.nbytes
    return [bucket for bucket in buckets if len(bucket) > 1]


def _combined(bucket: list[Instruction]) -> list[Instruction]:
    flat = [build.reshape(inst.operands[0], (inst.shape.size,)) for inst in bucket]
    total = build.make(bucket[0].op, build.concatenate(flat, 0))
    parts, start = [], 0
    for inst in bucket:
        parts.append(build.reshape(build.slice_(total, (start,), (start + inst.shape.size,)), inst.dims))
        start += inst.shape.size
    return parts
