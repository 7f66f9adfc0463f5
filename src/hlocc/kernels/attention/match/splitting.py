"""Rewrites that give each score matrix instructions of its own, ahead of matching.

softmax(concatenate(s, sink))   the maximum is maximum(max(s), sink), and the sum is sum(exp(..)) + exp(..)
sum(ds1 + ds2)                  sum(ds1) + sum(ds2), where layers share a learned bias
"""

from collections.abc import Container, Sequence

from hlocc.ir import Computation, Instruction, Shape, build, ops
from hlocc.ir.graph import users_of
from hlocc.ir.rewrite import rewrite
from hlocc.kernels.attention.match.region import Region, is_transparent, reduction_kind

_COMBINERS = {"sum": "add", "max": "maximum"}
_MAX_DEPTH = 8  # of the ops through which a slice is pushed


def split_sinks(computation: Computation, exponentiated: Container[Instruction]) -> bool:
    """Pushes each concatenation of scores and one more column down to its uses. Tells whether there was one."""
    joined = {inst for inst in computation.instructions if inst in exponentiated and _adds_a_sink(inst)}

    def rule(inst: Instruction) -> Instruction | None:
        whole = next((x for x in inst.operands if x in joined), None)
        if whole is None or inst in joined:
            return None
        axis, cut = whole.op_as(ops.Concatenate).dimension, whole.operands[0].dims
        if inst.op.is_elementwise:
            spans = (0, cut[axis]), (cut[axis], whole.dims[axis])
            result = build.concatenate([_on_spans(inst, axis, span) for span in spans], axis)
            joined.add(result)
            return result
        if (kind := reduction_kind(inst)) and axis in inst.op_as(ops.Reduce).dimensions:
            return build.make(_COMBINERS[kind], *(_reduced(inst, piece) for piece in whole.operands))
        return _sliced_piece(inst, whole, axis)

    if joined:
        rewrite(computation, rule)
    return bool(joined)


def _adds_a_sink(inst: Instruction) -> bool:
    if not isinstance(inst.op, ops.Concatenate) or len(inst.operands) != 2:
        return False
    column, scores = sorted(inst.operands, key=lambda x: x.shape.size)
    return column.dims[inst.op.dimension] == 1 and _is_from_dot(scores) and not _is_from_dot(column)


def _is_from_dot(inst: Instruction) -> bool:
    pending, seen = [inst], {inst}
    for x in pending:
        fresh = [y for y in x.operands if y.shape.size == inst.shape.size and y not in seen]
        pending += fresh if is_transparent(x) else []
        seen.update(fresh)
    return any(x.opcode == "dot" for x in pending)


def _reduced(reduce: Instruction, piece: Instruction) -> Instruction:
    if piece.shape.size == reduce.shape.size:
        return build.reshape(piece, reduce.dims)
    return reduce.with_operands([piece, reduce.operands[1]])


def _sliced_piece(inst: Instruction, whole: Instruction, axis: int) -> Instruction | None:
    """The operand of the concatenation `whole` that a slice takes back out of it."""
    if isinstance(inst.op, ops.Slice) and set(inst.op.strides) == {1}:
        for piece, start in zip(whole.operands, (0, whole.operands[0].dims[axis])):
            if (piece.dims, start) == (inst.dims, inst.op.starts[axis]):
                return piece
    return None


def _on_spans(inst: Instruction, axis: int, span: tuple[int, int], depth: int = 0) -> Instruction:
    """An elementwise op on a span of each of its operands."""
    parts = [_span_of(x, axis, span, depth + 1) for x in inst.operands]
    return inst.with_operands(parts, Shape(inst.dtype, parts[0].dims))


def _span_of(x: Instruction, axis: int, span: tuple[int, int], depth: int) -> Instruction:
    """A slice along one axis, taken as early as it can be. The gradient of dropping the sink's weight is a pad."""
    op, (start, end) = x.op, span
    dims = tuple(end - start if a == axis else size for a, size in enumerate(x.dims))
    starts = [start if a == axis else 0 for a in range(len(dims))]
    sliced = build.slice_(x, starts, [first + size for first, size in zip(starts, dims)])
    if isinstance(op, ops.Concatenate) and op.dimension == axis and len(x.operands) == 2:
        return _sliced_piece(sliced, x, axis) or sliced
    if isinstance(op, ops.Broadcast) and axis not in op.dimensions:
        return x.with_operands(x.operands, Shape(x.dtype, dims))
    if isinstance(op, ops.Pad) and not any(op.interior):
        source, padding = x.operands
        if source.dims == dims and op.low == tuple(starts):
            return source
        if end <= op.low[axis] or start >= op.low[axis] + source.dims[axis]:
            return build.broadcast(padding, dims, ())
    return _on_spans(x, axis, span, depth) if op.is_elementwise and depth < _MAX_DEPTH else sliced


def split_shared_sums(computation: Computation, dots: Sequence[Instruction]) -> bool:
    """Sums each attention's gradient of a shared bias by itself. Tells whether there was such a sum."""
    sizes = {dot.shape.size for dot in dots}
    sums = [
        x
        for x in computation.census.callers
        if reduction_kind(x) == "sum" and x.operands[0].shape.size in sizes
    ]
    if not any(x.operands[0].opcode == "add" for x in sums):
        return False
    users = users_of(computation)
    # For each matrix, the maxima of those that it comes from.
    softmaxes: dict[Instruction, set[Instruction]] = {}
    for region in (Region(dot, users) for dot in dots):
        for inst in region.matrices:
            softmaxes.setdefault(inst, set()).update(region.maxima)
    shared = {
        inst
        for inst in softmaxes
        if inst.opcode == "add" and len(users[inst]) == 1
        if (left := softmaxes.get(inst.operands[0])) and (right := softmaxes.get(inst.operands[1]))
        if left.isdisjoint(right)
    }

    def rule(inst: Instruction) -> Instruction | None:
        if reduction_kind(inst) != "sum" or inst.operands[0] not in shared:
            return None
        addends, zero = inst.operands[0].operands, inst.operands[1]
        return build.make("add", *(inst.with_operands([x, zero]) for x in addends))

    if shared:
        rewrite(computation, rule)
    return bool(shared)
