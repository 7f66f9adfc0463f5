"""Scatters whose updates cannot collide, as ops that need no atomics and fuse with their neighbours."""

from math import prod

from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, constant, where
from hlocc.ir.match import combiner_opcode, splat_value
from hlocc.ir.shape import other_axes


def without_scatter(inst: Instruction) -> Instruction | None:
    return (_one_known_window(inst) or _one_element_a_batch(inst)) if _is_plain(inst) else None


def while_copying(inst: Instruction) -> Instruction | None:
    """Turns a scatter of one window into a select, for an operand that must be copied anyway."""
    if not (sizes := only_window(inst)):
        return None
    x, indices, _ = inst.operands
    given, is_inside = Array(indices).flatten().astype(dtypes.S64), constant(True, dtypes.PRED)
    starts = {}
    for entry, axis in enumerate(inst.op_as(ops.Scatter).scatter_dims_to_operand_dims):
        start = given[entry]
        starts[axis], is_inside = start.inst, is_inside & (start >= 0) & (start <= x.dims[axis] - sizes[axis])
    return where(is_inside, Array(as_update_slice(inst, sizes, starts)), Array(x)).inst


def as_update_slice(inst: Instruction, sizes: list[int], starts: dict[int, Instruction]) -> Instruction:
    """Returns what a scatter of one window gives if that is in range. `starts` are by the operand's axes."""
    x, indices, update = inst.operands
    zero = build.full(next((start.shape for start in starts.values()), Shape(indices.dtype)), 0)
    corner = [starts.get(axis, zero) for axis in range(x.shape.rank)]
    old = build.make(ops.DynamicSlice(tuple(sizes)), x, *corner)
    return build.make("dynamic-update-slice", x, _combined(inst, old, build.reshape(update, sizes)), *corner)


def _is_plain(inst: Instruction) -> bool:
    if len(inst.operands) != 3 or not inst.shape.size:
        return False
    (x, indices, update), combiner = inst.operands, inst.op_as(ops.Combining).to_apply
    is_known = combiner_opcode(combiner) is not None or combiner.root is combiner.parameters[1]
    return (
        is_known
        and x.dtype is update.dtype is inst.dtype
        and (indices.shape.size > 0 or update.shape.size > 0)
    )


def only_window(inst: Instruction) -> list[int] | None:
    """Returns the window's size along each axis of the operand, if a plain scatter has just one."""
    if not _is_plain(inst):
        return None
    (x, indices, update), op = inst.operands, inst.op_as(ops.Scatter)
    window_axes = other_axes(x.shape.rank, op.inserted_window_dims, op.input_batching_dims)
    window = dict(zip(window_axes, op.update_window_dims))
    sizes = [update.dims[window[axis]] if axis in window else 1 for axis in range(x.shape.rank)]
    is_one = indices.shape.size == len(op.scatter_dims_to_operand_dims) and prod(sizes) == update.shape.size
    return sizes if is_one else None


def _combined(inst: Instruction, old: Instruction, update: Instruction) -> Instruction:
    opcode = combiner_opcode(inst.op_as(ops.Combining).to_apply)
    return build.make(opcode, old, update) if opcode else update


def _known_values(indices: Instruction) -> list[int] | None:
    if indices.opcode == "constant":
        return indices.op_as(ops.Constant).literal.array.ravel().tolist()
    pieces = indices.operands if indices.opcode == "concatenate" else (indices,)
    values = [splat_value(piece) for piece in pieces for _ in range(piece.shape.size)]
    return None if any(value is None for value in values) else [int(value) for value in values]


def _one_known_window(inst: Instruction) -> Instruction | None:
    """Turns a scatter such as `x.at[1:-1].add(u)` into an update of a slice."""
    (x, indices, update), axes = inst.operands, inst.op_as(ops.Scatter).scatter_dims_to_operand_dims
    sizes = only_window(inst)
    if sizes is None or (given := _known_values(indices)) is None:
        return None
    corner = [dict(zip(axes, given)).get(axis, 0) for axis in range(x.shape.rank)]
    if not all(0 <= start <= whole - size for start, size, whole in zip(corner, sizes, x.dims)):
        return x
    old = build.slice_(x, corner, [start + size for start, size in zip(corner, sizes)])
    starts = [build.full(Shape(dtypes.S64), start) for start in corner]
    return build.make("dynamic-update-slice", x, _combined(inst, old, build.reshape(update, sizes)), *starts)


def _one_element_a_batch(inst: Instruction) -> Instruction | None:
    """Turns one update for each row, the gradient of `take_along_axis`, into `where(iota == index, u, 0)`."""
    (x, indices, update), op = inst.operands, inst.op_as(ops.Scatter)
    paired, axes = op.input_batching_dims, op.scatter_dims_to_operand_dims
    rows = [x.dims[axis] for axis in paired]
    if splat_value(x) is None or len(axes) != 1 or not prod(rows) == indices.shape.size == update.shape.size:
        return None
    if list(op.scatter_indices_batching_dims) != sorted(op.scatter_indices_batching_dims):
        return None
    if x.shape.size != prod(rows) * x.dims[axes[0]] or x.dims[axes[0]] > indices.dtype.integer_range[1]:
        return None
    index, value = (build.broadcast(build.reshape(y, rows), x.dims, paired) for y in (indices, update))
    is_hit = build.compare("EQ", build.iota(index.shape, axes[0]), index)
    return build.make("select", is_hit, _combined(inst, x, value), x)
