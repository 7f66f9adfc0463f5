"""Takes the updates of a scatter into a large table by buckets of its rows, so that their atomics hit the cache.

    table.at[rows].add(x[sources] * weights)
    becomes   rows, sources, weights = one radix pass, by the top bits of rows;  the same scatter

The updates are computed in the new order, from the numbers that went through the sort.
"""

from hlocc.ir import Computation, Instruction, Module, Shape, ops
from hlocc.ir.array import Array, iota, make, trace, unpack
from hlocc.ir.dtypes import S32
from hlocc.ir.graph import users_of
from hlocc.ir.match import combiner_opcode
from hlocc.ir.rewrite import rewrite
from hlocc.targets import Target

MIN_TABLE_CACHES = 1.5  # the table's size over the cache's
MIN_ROW_BYTES = 128  # of an update. A narrower one costs less than sorting it
MIN_VISITS = 4  # of a row, on average
_BUCKET_BITS = 8  # one pass of the radix sort
_MAX_CARRIED = 4  # arrays in the sort
_MAX_UPDATES = 1 << 30


def bucket_scatters(module: Module, target: Target) -> bool:
    changed = False
    for computation in module.computations():
        if scatters := {x for x in computation.instructions if x.opcode == "scatter" and _gains(x, target)}:
            _bucket(computation, scatters)
            changed = True
    return changed


def _bucket(computation: Computation, scatters: set[Instruction]) -> None:
    users = users_of(computation)
    cones = {scatter: _computed_only_for(scatter, computation, users) for scatter in scatters}
    rewrite(computation, lambda x: _bucketed(x, cones.pop(x)) if x in cones else None)


def _gains(inst: Instruction, target: Target) -> bool:
    op = inst.op_as(ops.Scatter)
    if inst.shape.is_tuple or op.unique_indices or op.indices_are_sorted or not combiner_opcode(op.to_apply):
        return False
    table, keys, updates = inst.operands
    count = keys.shape.size
    takes_rows = (
        op.scatter_dims_to_operand_dims == op.inserted_window_dims == (0,) and not op.input_batching_dims
    )
    return (
        takes_rows
        and keys.dims[:1] == updates.dims[:1] == (count,)
        and op.update_window_dims == tuple(range(1, updates.shape.rank))
        and keys.dtype.bits >= 32
        and MIN_VISITS * table.dims[0] <= count <= _MAX_UPDATES
        and count * MIN_ROW_BYTES <= updates.shape.nbytes
        and table.shape.nbytes > MIN_TABLE_CACHES * target.machine.cache_bytes.value
    )


def _row_operands(inst: Instruction) -> list[Instruction] | None:
    """The operands whose row n, with all of the others, gives row n of the result. None if there are no such."""
    match inst.op:
        case ops.Broadcast(axes):
            is_repeated = 0 not in axes or inst.operands[0].dims[axes.index(0)] != inst.dims[0]
            return [] if is_repeated else list(inst.operands) if axes[0] == 0 else None
        case ops.Reshape():
            return list(inst.operands) if inst.operands[0].dims[:1] == inst.dims[:1] else None
        case ops.Gather(
            offset_dims=offsets, operand_batching_dims=(), index_vector_dim=axis, indices_are_sorted=False
        ):
            return (
                [inst.operands[1]]
                if axis and 0 not in offsets and inst.operands[0] is not inst.operands[1]
                else None
            )
        case ops.Reduce(axes) if 0 not in axes and not inst.shape.is_tuple:
            return [inst.operands[0]]
    return [x for x in inst.operands if x.dims] if inst.op.is_elementwise else None


def _computed_only_for(
    scatter: Instruction, computation: Computation, users: dict[Instruction, list[Instruction]]
) -> list[Instruction]:
    """The row-wise instructions that nothing but the scatter's updates need, operands first."""
    by_rows = {scatter: [scatter.operands[2]]}
    for inst in reversed(computation.instructions):
        is_private = users[inst] and all(inst in by_rows.get(user, ()) for user in users[inst])
        if is_private and (operands := _row_operands(inst)) is not None:
            by_rows[inst] = operands
    return list(by_rows)[:0:-1]


def _bucketed(scatter: Instruction, cone: list[Instruction]) -> Instruction:
    table, keys, updates = scatter.operands
    count, needed = keys.dims[0], [keys, updates, *(x for inst in cone for x in _row_operands(inst) or ())]
    sources = [x for x in dict.fromkeys(needed) if x not in cone]
    numbers = [x for x in sources if x.shape.size == count][:_MAX_CARRIED]
    carried = [Array(x).reshape([count]) for x in numbers] + [iota([count], 0, S32)] * (numbers != sources)

    shift = max((table.dims[0] - 1).bit_length() - _BUCKET_BITS, 0)
    mask, scalars = (1 << _BUCKET_BITS) - 1, [Shape(x.dtype) for x in carried for _ in range(2)]
    before = trace("before", scalars, lambda a, b, *_: (a >> shift & mask) < (b >> shift & mask))
    ordered = unpack(make(ops.Sort(0, to_apply=before), *carried))
    new = {x: Array(x).take(ordered[-1]).inst for x in sources if x not in numbers}
    new |= {x: y.reshape(x.dims).inst for x, y in zip(numbers, ordered)}
    for inst in cone:
        own = _row_operands(inst) or ()
        new[inst] = inst.with_operands([new[x] if x in own else x for x in inst.operands])
    return scatter.with_operands([table, new[keys], new[updates]])
