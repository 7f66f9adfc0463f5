"""The scatters that one kernel with atomics cannot do: of several operands, or with the same bits on every run."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from hlocc.ir import Computation, Instruction, build, dtypes, ops
from hlocc.ir.array import (
    Array,
    full,
    index_type,
    iota,
    make,
    operands_of,
    pack,
    pack_like,
    where,
    while_loop,
)
from hlocc.ir.match import combiner_opcode
from hlocc.ir.shape import other_axes, row_major_strides
from hlocc.kernels.scatter.deterministic import without_races
from hlocc.passes.context import Context
from hlocc.passes.expand.basic import separate, vectorize
from hlocc.passes.expand.sequential import fits_kernel


def expand_scatter(inst: Instruction, context: Context) -> Array | None:
    """Expands a scatter that one kernel cannot do."""
    deterministic = context.options.deterministic and context.target.is_gpu  # a CPU applies updates in order
    op, operands = inst.op_as(ops.Scatter), operands_of(inst)
    count, combiner = len(operands) // 2, op.to_apply
    types = [shape.dtype for shape in inst.shape.leaves()]
    arrays = [x.astype(dtype) for x, dtype in zip(operands, types)]
    updates = [x.astype(dtype) for x, dtype in zip(operands[count + 1 :], types)]
    if not updates[0].size or not arrays[0].size:
        return pack_like(inst, arrays)
    if count == 1 and fits_kernel(combiner):
        if operands[0].dtype is not inst.dtype or operands[2].dtype is not inst.dtype:
            return make(op, arrays[0], operands[1], updates[0])
        if not deterministic or op.unique_indices or _order_is_immaterial(combiner):
            return None
        if inst.dtype.is_complex:
            return None  # its parts come back here
        if combiner.root.opcode == "subtract" and list(combiner.root.operands) == combiner.parameters:
            add = build.combiner("add", inst.dtype)
            return make(replace(op, to_apply=add), arrays[0], operands[1], -updates[0])
    overwrites = list(combiner.results) == combiner.parameters[count:]
    # Where overwrites collide, every operand has to keep the same update.
    if count > 1 and (op.unique_indices or not overwrites) and (parts := separate(combiner)):
        jobs = zip(arrays, updates, parts)
        return pack([make(replace(op, to_apply=f), x, operands[count], y) for x, y, f in jobs])
    keys, tables, updates = _as_rows(op, arrays, operands[count], updates)
    if op.unique_indices:
        tables = _combine_once(combiner, tables, keys, updates)
    elif overwrites:
        tables = [_overwritten(table, keys, y) for table, y in zip(tables, updates)]
    elif count == 1 and fits_kernel(combiner):
        tables = [without_races(combiner, tables[0], keys, updates[0])]
    else:
        tables = _in_rounds(combiner, tables, keys, updates)
    return pack_like(inst, [table.reshape(arrays[0].dims) for table in tables])


def _order_is_immaterial(combiner: Computation) -> bool:
    opcode = combiner_opcode(combiner)
    exact = combiner.root.dtype.kind not in ("float", "complex")
    return opcode is not None and (exact or opcode in ("minimum", "maximum"))


def _as_rows(
    op: ops.Scatter, arrays: Sequence[Array], indices: Array, updates: Sequence[Array]
) -> tuple[Array, list[Array], list[Array]]:
    """Views the operands and updates as matrices, so that an update is one whole row.

    Also gives the row that each update goes to, which is -1 if it is dropped.
    """
    dims, sizes = arrays[0].dims, updates[0].dims
    indexed, vector_axis = op.scatter_dims_to_operand_dims, op.index_vector_dim
    window_axes, paired = op.update_window_dims, op.input_batching_dims
    window = dict(zip(other_axes(len(dims), op.inserted_window_dims, paired), window_axes))
    lead = len(dims)
    while lead - 1 in window and lead - 1 not in indexed and sizes[window[lead - 1]] == dims[lead - 1]:
        lead -= 1
    batch = other_axes(len(sizes), window_axes)
    order = [*batch, *window_axes]
    space = [sizes[axis] for axis in order[: len(order) - len(dims) + lead]]
    rows, width, strides = prod(dims[:lead]), prod(dims[lead:]), row_major_strides(dims[:lead])
    dtype = index_type(max(rows, prod(space)))
    counted = {axis: order.index(other) for axis, other in window.items() if axis < lead}
    counted |= {a: b - 1 if b > vector_axis else b for a, b in zip(paired, op.scatter_indices_batching_dims)}
    keys, valid = full(space, 0, dtype), full(space, True, dtypes.PRED)
    for axis, place in counted.items():
        keys = keys + iota(space, place, dtype) * strides[axis]
    vectors = indices[..., None] if vector_axis == indices.rank else indices.move_axis(vector_axis, -1)
    for entry, axis in enumerate(indexed):
        start = vectors[..., entry].broadcast(space, range(len(batch)))
        highest = dims[axis] - (sizes[window[axis]] if axis in window else 1)
        valid = valid & (start >= 0) & (start <= min(highest, start.dtype.integer_range[1]))
        keys = keys + start.astype(dtype) * strides[axis]
    return (
        where(valid, keys, -1).reshape([prod(space)]),
        [x.reshape([rows, width]) for x in arrays],
        [y.transpose(order).reshape([prod(space), width]) for y in updates],
    )


def _first_of_each(keys: Array, rows: int) -> Array:
    """Returns the position of each row's first update, or the number of updates if it has none."""
    return full([rows], keys.size, keys.dtype).put(keys, iota(keys.dims, 0, keys.dtype), "minimum")


def _is_first(keys: Array, rows: int) -> Array:
    return _first_of_each(keys, rows).take(keys).eq(iota(keys.dims, 0, keys.dtype))


def _combine_once(
    combiner: Computation, tables: Sequence[Array], keys: Array, updates: Sequence[Array]
) -> list[Array]:
    combined = vectorize(combiner, [*(table.take(keys) for table in tables), *updates])
    return [table.put(keys, rows, unique=True) for table, rows in zip(tables, combined)]


def _in_rounds(
    combiner: Computation, tables: Sequence[Array], keys: Array, updates: Sequence[Array]
) -> list[Array]:
    """Applies any combiner in rounds, each of which takes the earliest update that is left for each row."""
    count = len(tables)

    def step(pending: Array, *state: Array) -> list[Array]:
        first = _is_first(pending, tables[0].dims[0])
        combined = _combine_once(combiner, state[:count], where(first, pending, -1), state[count:])
        return [where(first, -1, pending), *combined, *state[count:]]

    def any_left(pending: Array, *_: Array) -> Array:
        return pending.reduce("maximum", -1, 0) >= 0

    return while_loop(any_left, step, [keys, *tables, *updates])[1 : 1 + count]


def _overwritten(table: Array, keys: Array, rows: Array) -> Array:
    """Gives each row its last update. Counting backwards lets the winners mostly arrive first."""
    count, backwards = keys.size, keys.flip(0)
    if table.dims[0] > count:
        last = _is_first(backwards, table.dims[0]).flip(0)
        return table.put(where(last, keys, -1), rows, unique=True)
    winners = count - 1 - _first_of_each(backwards, table.dims[0])
    return where((winners >= 0)[:, None], rows.take(winners), table)
