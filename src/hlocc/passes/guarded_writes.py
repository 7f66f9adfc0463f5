"""Moves a guard from a whole array onto the part of it that is written, so that the write can be in place.

    select(p, dynamic-update-slice(x, u, i), x)
    becomes   dynamic-update-slice(x, select(p[i], u, x[i]), i)

A guarded scatter gets indices that are out of range. Of several writes, a later one may depend on an earlier
one, so they all happen regardless, and are undone where the guard is false.
"""

from collections.abc import Sequence
from dataclasses import replace

from hlocc.ir import Computation, Instruction, Module, Shape, build, dtypes, ops
from hlocc.ir.rewrite import rewrite
from hlocc.ir.shape import other_axes

WRITES = ("dynamic-update-slice", "scatter")
_MAX_WRITES = 32
_MIN_ELEMENTS = 1024  # a smaller array is selected in less time than one more kernel takes
_MAX_WRITTEN_SHARE = 0.25


def narrow_guards(module: Module) -> None:
    for computation in module.computations():
        if computation.has(*WRITES):
            _narrow_in(computation, module)


def _narrow_in(computation: Computation, module: Module) -> None:
    donated = {module.entry.parameters[number] for number in module.donations}

    def narrowed(inst: Instruction) -> Instruction | None:
        if inst.opcode != "select" or inst.shape.size < _MIN_ELEMENTS:
            return None
        guard, if_true, if_false = inst.operands
        true_history, false_history = _history(if_true), _history(if_false)
        base = next((x for x in true_history if x in false_history), None)
        # Other arrays are made by a pass over all their elements anyway, which the select can share.
        if base is None or (computation is module.entry and true_history[-1] not in donated):
            return None
        first, second = (history[: history.index(base)][::-1] for history in (true_history, false_history))
        written = sum(_update(write).shape.size for write in first + second)
        if written > _MAX_WRITTEN_SHARE * inst.shape.size:
            return None
        if first and second:
            second = [build.make(w.op, base, *_early(w.operands[1:])) for w in second]
        result = _guarded(guard, first) if first else base
        return _guarded(_negated(guard), _applied(second, result)) if second else result

    rewrite(computation, narrowed)


def _history(value: Instruction) -> list[Instruction]:
    """Returns the states that writes took an array through, the latest first."""
    states = [value]
    while states[-1].opcode in WRITES and not states[-1].shape.is_tuple and len(states) <= _MAX_WRITES:
        states.append(states[-1].operands[0])
    return states


def _update(write: Instruction) -> Instruction:
    return write.operands[2 if write.opcode == "scatter" else 1]


def _negated(guard: Instruction) -> Instruction:
    if isinstance(guard.op, ops.Broadcast):
        return build.broadcast(build.make("not", guard.operands[0]), guard.dims, guard.op.dimensions)
    return build.make("not", guard)


def _early(values: Sequence[Instruction]) -> list[Instruction]:
    """Returns the values, stored. Fused into a later write, they would read the array after it is overwritten."""
    return build.unpack(build.make("barrier", *values))


def _applied(writes: list[Instruction], array: Instruction) -> list[Instruction]:
    """Returns the same writes, one after another to `array`."""
    applied = []
    for write in writes:
        if write.operands[0] is not array:
            write = build.make(write.op, array, *write.operands[1:])
        applied.append(array := write)
    return applied


def _guarded(guard: Instruction, writes: list[Instruction]) -> Instruction:
    """Returns `select(guard, writes[-1], base)` for successive writes to a base."""
    base, last = writes[0].operands[0], writes[-1]
    result = _skipped(guard, last) if len(writes) == 1 else None
    if result:
        return result
    result = last
    for write in writes:
        holds, old = _early([_window(write, guard), _window(write, base)])
        result = _overwritten(write, result, build.make("select", holds, _window(write, result), old))
    return result


def _skipped(guard: Instruction, write: Instruction) -> Instruction | None:
    """Returns a write that changes nothing where the guard is false, unless the guard varies in a scatter's window."""
    array, op = write.operands[0], write.op
    if not isinstance(op, ops.Scatter):
        update = build.make("select", _window(write, guard), _update(write), _window(write, array))
        return _overwritten(write, array, update)
    indices = write.operands[1]
    paired = dict(zip(op.input_batching_dims, op.scatter_indices_batching_dims))
    if (
        not isinstance(guard.op, ops.Broadcast)
        or not paired.keys() >= set(guard.op.dimensions)
        or not op.scatter_dims_to_operand_dims
    ):
        return None
    holds = build.broadcast(guard.operands[0], indices.dims, [paired[a] for a in guard.op.dimensions])
    if indices.dtype.kind != "signed":
        indices = build.convert(indices, dtypes.S64)
    indices = build.make("select", holds, indices, build.full(indices.shape, -1))
    return Instruction(replace(op, indices_are_sorted=False), write.shape, [array, indices, _update(write)])


def _window(write: Instruction, array: Instruction) -> Instruction:
    """Returns the elements of `array` at the places that `write` writes, in the shape of its update."""
    update, op = _update(write), write.op
    if array.opcode == "broadcast" and not array.operands[0].dims:
        return build.broadcast(array.operands[0], update.dims, ())
    if not isinstance(op, ops.Scatter):
        return build.make(ops.DynamicSlice(update.dims), array, *write.operands[2:])
    axes = other_axes(array.shape.rank, op.inserted_window_dims, op.input_batching_dims)
    sizes = {axis: update.dims[own] for axis, own in zip(axes, op.update_window_dims)}
    return build.make(
        ops.Gather(
            tuple(sizes.get(axis, 1) for axis in range(array.shape.rank)),
            offset_dims=op.update_window_dims,
            collapsed_slice_dims=op.inserted_window_dims,
            start_index_map=op.scatter_dims_to_operand_dims,
            operand_batching_dims=op.input_batching_dims,
            start_indices_batching_dims=op.scatter_indices_batching_dims,
            index_vector_dim=op.index_vector_dim,
        ),
        array,
        write.operands[1],
    )


def _overwritten(write: Instruction, array: Instruction, update: Instruction) -> Instruction:
    """Returns `array`, with `update` at the places that `write` writes."""
    if not isinstance(write.op, ops.Scatter):
        return build.make(write.op, array, update, *write.operands[2:])
    overwrite = build.trace("replace", [Shape(array.dtype)] * 2, lambda _, new: new)
    return Instruction(replace(write.op, to_apply=overwrite), write.shape, [array, write.operands[1], update])
