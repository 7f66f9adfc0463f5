"""A gather that repeats each element, and the scatter that is its gradient, as ops that need no indices.

`jax.image.resize` with "nearest" is `x[:, floor((i + 0.5) / 2)]`. That is a broadcast, and its gradient a short sum.
"""

import numpy as np

from hlocc.interpreter import evaluate
from hlocc.ir import Instruction, build, ops
from hlocc.ir.graph import post_order
from hlocc.ir.match import combiner_opcode, is_positive_zero
from hlocc.ir.shape import other_axes

_MAX_INDICES = 1 << 14
_MAX_INDEX_OPS = 64


def gather_as_broadcast(inst: Instruction) -> Instruction | None:
    (x, indices), op = inst.operands, inst.op_as(ops.Gather)
    if len(op.start_index_map) != 1 or op.collapsed_slice_dims != op.start_index_map:
        return None
    (axis,) = op.start_index_map
    if not (repeats := _repeats(indices, x, axis, inst, op.offset_dims)):
        return None
    dims = _with_repeats(x, axis, repeats)
    return build.reshape(build.broadcast(x, dims, other_axes(len(dims), [axis + 1])), inst.dims)


def scatter_as_reduction(inst: Instruction) -> Instruction | None:
    op = inst.op_as(ops.Scatter)
    indexed = op.scatter_dims_to_operand_dims
    if combiner_opcode(op.to_apply) != "add" or len(indexed) != 1 or op.inserted_window_dims != indexed:
        return None
    (x, indices, update), (axis,) = inst.operands, indexed
    if not is_positive_zero(x) or not x.dtype is update.dtype is inst.dtype:
        return None
    if not (repeats := _repeats(indices, x, axis, update, op.update_window_dims)):
        return None
    return build.sum_over(build.reshape(update, _with_repeats(x, axis, repeats)), [axis + 1])


def _with_repeats(x: Instruction, axis: int, repeats: int) -> tuple[int, ...]:
    return (*x.dims[: axis + 1], repeats, *x.dims[axis + 1 :])


def _repeats(
    indices: Instruction, x: Instruction, axis: int, large: Instruction, window_axes: tuple[int, ...]
) -> int | None:
    """Returns how often in a row `large` holds each of the slices of `x` along an axis, if it holds just that."""
    count = indices.shape.size
    if large.dims != (*x.dims[:axis], count, *x.dims[axis + 1 :]) or not x.shape.size:
        return None
    repeats, rest = divmod(count, x.dims[axis])
    if rest or repeats < 2 or window_axes != other_axes(x.shape.rank, [axis]):
        return None
    values = _known_value(indices)
    is_repeat = values is not None and np.array_equal(values.ravel(), np.arange(count) // repeats)
    return repeats if is_repeat else None


def _known_value(root: Instruction) -> np.ndarray | None:
    """Evaluates a small expression that needs no argument."""
    seen, pending = {root}, [root]
    while pending:
        inst = pending.pop()
        is_plain = inst.op.is_elementwise or inst.op.is_layout or inst.opcode in ("constant", "iota")
        if not is_plain or inst.shape.size > _MAX_INDICES or len(seen) > _MAX_INDEX_OPS:
            return None
        pending += [x for x in inst.operands if x not in seen]
        seen.update(inst.operands)
    values: dict[Instruction, np.ndarray] = {}
    for inst in post_order([root]):
        values[inst] = evaluate(inst, [values[x] for x in inst.operands])
    return values[root]
