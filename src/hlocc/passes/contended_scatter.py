"""A scatter of many updates into few places, as a histogram is, goes into copies that are then combined.

A GPU's atomic updates of one address wait for each other.
"""

from dataclasses import replace

from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.match import combiner_opcode, identity_of
from hlocc.ir.shape import other_axes

_MIN_UPDATES = 1 << 16
_UPDATES_FOR_EACH_PLACE = 32  # that still go to one copy
_MAX_COPIED_ELEMENTS = 1 << 19  # elements, which must stay in cache
_MIN_COPIES, _MAX_COPIES = 8, 2048


def into_copies(inst: Instruction) -> Instruction | None:
    op = inst.op_as(ops.Scatter)
    if len(inst.operands) != 3 or op.unique_indices or not inst.shape.size:
        return None
    x, indices, update = inst.operands
    opcode, vector_axis = combiner_opcode(op.to_apply), op.index_vector_dim
    batch_axes = other_axes(indices.shape.rank, [vector_axis])
    if (
        opcode is None
        or not batch_axes
        or update.shape.size < _MIN_UPDATES
        or not x.dtype is update.dtype is inst.dtype
    ):
        return None
    longest = max(batch_axes, key=indices.dims.__getitem__)
    room = min(update.shape.size // _UPDATES_FOR_EACH_PLACE, _MAX_COPIED_ELEMENTS) // x.shape.size
    if (limit := min(room, indices.dims[longest], _MAX_COPIES)) < _MIN_COPIES:
        return None
    copies = 1 << limit.bit_length() - 1
    if vector_axis == indices.shape.rank:
        indices = build.reshape(indices, (*indices.dims, 1))
    indices = build.convert(indices, dtypes.S32) if indices.dtype.bits < 32 else indices
    column = Shape(indices.dtype, tuple(1 if a == vector_axis else n for a, n in enumerate(indices.dims)))
    which = build.make("and", build.iota(column, longest), build.full(column, copies - 1))
    dtype = dtypes.F32 if x.dtype in (dtypes.BF16, dtypes.F16) else x.dtype
    is_float_sum = opcode == "add" and dtype.is_float
    neutral = build.full(Shape(dtype), -0.0 if is_float_sum else identity_of(opcode, dtype))
    combiner = build.combiner(opcode, dtype)
    into_copy = replace(
        op,
        inserted_window_dims=(0, *(axis + 1 for axis in op.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0, *(axis + 1 for axis in op.scatter_dims_to_operand_dims)),
        input_batching_dims=tuple(axis + 1 for axis in op.input_batching_dims),
        indices_are_sorted=False,
        to_apply=combiner,
    )
    indices = build.concatenate([which, indices], vector_axis)
    spread = build.make(
        into_copy, build.broadcast(neutral, (copies, *x.dims), ()), indices, build.convert(update, dtype)
    )
    total = build.make(ops.Reduce((0,), to_apply=combiner), spread, neutral)
    if is_float_sum:
        total = _with_sign_of_zero(total, spread)
    return build.convert(build.make(opcode, build.convert(x, dtype), total), x.dtype)


def _with_sign_of_zero(total: Instruction, copies: Instruction) -> Instruction:
    """Puts back the -0 of a place that no update reached, which a reduction from +0 loses."""
    word = dtypes.unsigned(total.dtype.bits)
    bits = build.make("bitcast-convert", copies, shape=Shape(word, copies.dims))
    negative_zero = build.full(bits.shape, 1 << word.bits - 1)
    untouched, both = build.compare("EQ", bits, negative_zero), build.combiner("and", dtypes.PRED)
    is_empty = build.make(ops.Reduce((0,), to_apply=both), untouched, build.constant(True))
    return build.make("select", is_empty, build.full(total.shape, -0.0), total)
