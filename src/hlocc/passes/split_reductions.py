"""Splits and turns reductions, so that they fill the device without atomics and read memory in order.

sum(x[1000000])  becomes  sum(sum(reshape(x, [125, 8000]), axis 1))
"""

from collections import defaultdict
from functools import lru_cache
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

from hlocc.intmath import ceil_div
from hlocc.ir import Computation, Instruction, Module, build, dtypes, ops
from hlocc.ir.attributes import WindowDim
from hlocc.ir.graph import users_of
from hlocc.ir.match import combiner_opcode, identity_of, is_positive_zero, splat_value
from hlocc.ir.rewrite import rewrite, rewrite_module
from hlocc.ir.shape import other_axes
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.contended_scatter import into_copies
from hlocc.passes.context import Context
from hlocc.passes.pairwise import across_pairs
from hlocc.passes.strips import Strips, as_strips, normalizing_reductions, strip_form
from hlocc.targets import Target

# A minor dimension this short, as the x, y, z of a point, does not make a column reduction.
MAX_INTERLEAVED = 4
# Columns, for sums along both axes in one GPU kernel, whose blocks take one row at a time.
MIN_TWO_WAY_COLUMNS = 128
_MIN_RUN = 128
_MIN_SEPARATED_WINDOW = 25  # elements of a window


class _Extents(NamedTuple):
    """A reduction as one over the middle of three dimensions."""

    major: int
    length: int
    minor: int
    run: int  # of the reduced elements, how many are neighbours among themselves

    @staticmethod
    def of(inst: Instruction) -> "_Extents":
        return _Extents._over(inst.operands[0].dims, inst.op_as(ops.Reduce).dimensions)

    @staticmethod
    @lru_cache(maxsize=1 << 10)
    def _over(dims: tuple[int, ...], axes: ops.Axes) -> "_Extents":
        length = prod(dims[axis] for axis in axes)
        last = max((axis for axis in axes if dims[axis] > 1), default=0)
        first = max((axis + 1 for axis in range(last) if axis not in axes and dims[axis] > 1), default=0)
        minor = prod(dims[last + 1 :])
        return _Extents(prod(dims) // (length * minor), length, minor, prod(dims[first : last + 1]))


def split_reductions(module: Module, context: Context) -> None:
    instructions = [inst for computation in module.computations() for inst in computation.census.callers]
    scatters = [inst for inst in instructions if inst.opcode == "scatter"]
    if context.target.is_gpu and (contended := {x for x in scatters if into_copies(x)}):
        rewrite_module(module, lambda inst: into_copies(inst) if inst in contended else None)
    if windows := {x for x in instructions if x.opcode == "reduce-window" and _axis_by_axis(x)}:
        rewrite_module(module, lambda inst: _axis_by_axis(inst) if inst in windows else None)
    for computation in module.computations():
        _merge_column_sums(computation)
    with_strips = module.computations() if context.target.is_gpu else []
    normalizing = (inst for each in with_strips for inst in normalizing_reductions(each))
    norms = {strips for inst in normalizing if (strips := as_strips(inst, context.target))}

    def may_split(inst: Instruction) -> bool:
        strips = as_strips(inst, context.target)
        return _is_reduction(inst) and not (strips and (strips.run > 1 or strips in norms))

    def reoriented(inst: Instruction) -> Instruction | None:
        return _reoriented(inst, context.target) if may_split(inst) else through_tuple(inst)

    if any(map(reoriented, _reductions(module))):
        rewrite_module(module, reoriented)
    extents = {inst: _Extents.of(inst) for inst in _reductions(module) if may_split(inst)}
    twinned = _with_row_twins(module, extents)

    def split(inst: Instruction) -> Instruction | None:
        if inst not in extents:
            return through_tuple(inst)
        own = extents[inst]
        if parts := _parts_like_norm(own, norms):
            return _in_two(inst, own, parts) if parts > 1 else None
        if own.minor <= MAX_INTERLEAVED and _MIN_RUN <= own.run < own.length:
            return _in_two(inst, own, own.length // own.run)  # each part is then contiguous
        wanted = _wanted_parts(own, inst in twinned, context.target)
        if wanted < 4:
            return None
        return _in_two(inst, own, _nearest_parts(own, _reduced_sizes(inst), wanted, context.target.is_gpu))

    rewrite_module(module, split)


def _is_reduction(inst: Instruction) -> bool:
    return inst.opcode == "reduce" and inst.operands[0].shape.size > 1


def _reductions(module: Module) -> list[Instruction]:
    return [inst for c in module.computations() for inst in c.census.callers if _is_reduction(inst)]


def _merge_column_sums(computation: Computation) -> None:
    """Joins a sum over leading axes with the sum down the columns that alone reads it, as `vmap` leaves them."""
    pairs = {x: inner for x in computation.census.callers if (inner := _leading_sum_before(x))}
    users = users_of(computation) if pairs else {}
    merged = {}
    for outer, inner in pairs.items():
        if len(users[inner]) == len(users[outer.operands[0]]) == 1 and inner not in merged:
            (x, _), op = inner.operands, outer.op_as(ops.Reduce)
            whole = build.reshape(x, (x.shape.size // inner.shape.size, *outer.operands[0].dims))
            axes = (0, *(axis + 1 for axis in op.dimensions))
            merged[outer] = build.make(ops.Reduce(axes, to_apply=op.to_apply), whole, outer.operands[1])
    if merged:
        rewrite(computation, merged.get)


def _leading_sum_before(outer: Instruction) -> Instruction | None:
    if not _is_column_sum(outer):
        return None
    inner = outer.operands[0].operands[0] if outer.operands[0].opcode == "reshape" else outer.operands[0]
    if not _is_column_sum(inner) or inner.operands[0].dtype is not outer.dtype:
        return None
    return inner if _Extents.of(inner).major == 1 else None


def _is_column_sum(inst: Instruction) -> bool:
    """Whether it sums from positive zero, and keeps a long last axis."""
    if not _is_reduction(inst) or combiner_opcode(inst.op_as(ops.Reduce).to_apply) != "add":
        return False
    return is_positive_zero(inst.operands[1]) and _Extents.of(inst).minor > MAX_INTERLEAVED


def _parts_like_norm(own: _Extents, norms: set[Strips]) -> int | None:
    """Returns the parts in which a reduction can share a normalization's kernel, as the gradient of its gain does."""
    alike = (x for x in norms if (x.batches * x.rows, x.columns) == (own.major * own.length, own.minor))
    return max((x.batches // own.major for x in alike if x.batches % own.major == 0), default=None)


def _with_row_twins(module: Module, extents: dict[Instruction, _Extents]) -> set[Instruction]:
    """Returns the column reductions over whose matrix, or one that is computed along with it, rows are reduced too."""
    rows = {inst: (own.major, own.length) for inst, own in extents.items() if own.minor == 1}
    shapes = set(rows.values())
    columns = {
        x: shape for x, own in extents.items() if (shape := (own.major * own.length, own.minor)) in shapes
    }
    if not columns:
        return set()
    neighbours: dict[Instruction, list[Instruction]] = defaultdict(list)
    for inst in (inst for each in module.computations() for inst in each.instructions):
        if inst.op.is_elementwise or inst.opcode in ("reshape", "transpose"):
            for x in inst.operands:
                if x.opcode != "broadcast":
                    neighbours[inst].append(x)
                    neighbours[x].append(inst)
    reached = {(inst.operands[0], shape) for inst, shape in rows.items()}
    pending = list(reached)
    while pending:
        inst, shape = pending.pop()
        new = {(x, shape) for x in neighbours[inst]} - reached
        reached |= new
        pending += new
    return {inst for inst, shape in columns.items() if (inst.operands[0], shape) in reached}


def _rows_in_parts(inst: Instruction, strips: Strips, target: Target) -> Instruction | None:
    """Reduces parts of each column first. What is left is few enough rows for strips."""
    batches, rows, columns, run = strips
    own = _Extents(batches, rows, columns, rows)
    wanted = _wanted_parts(own, has_row_twin=False, target=target)
    parts = next((parts for parts in range(wanted, wanted // 3, -1) if rows % parts == 0), 0)
    if not strips._replace(rows=parts).suit(target):
        return None
    dims = (batches, parts, rows // parts, columns // run, run)
    return _two_reductions(inst, [build.reshape(x, dims) for x in _widened(inst)[0]], [2], [1, 3])


def _reoriented(inst: Instruction, target: Target) -> Instruction | None:
    if (strips := strip_form(inst)) and strips.run > 1 and (split := _rows_in_parts(inst, strips, target)):
        return split
    _, length, minor, run = _Extents.of(inst)
    if minor <= MAX_INTERLEAVED and 1 < run < _MIN_RUN and length >= 8 * run:
        return _outer_axes_first(inst)
    return across_pairs(inst)


def _axis_by_axis(inst: Instruction) -> Instruction | None:
    """Splits a large window that slides along several axes, such as a box filter, into one for each axis."""
    op = inst.op_as(ops.ReduceWindow)
    window, opcode = op.window, combiner_opcode(op.to_apply)
    sliding = [axis for axis, w in enumerate(window) if w.size >= 3 * w.stride]
    if len(sliding) < 2 or prod(w.size for w in window) < _MIN_SEPARATED_WINDOW or not inst.shape.size:
        return None
    if not opcode or splat_value(inst.operands[1]) != identity_of(opcode, inst.dtype):
        return None
    (x,), (neutral,) = _widened(inst)
    neutral = build.convert(inst.operands[1], neutral.dtype)
    for step in sliding:
        # The first also does what the other axes ask for.
        own = [
            w if axis == step or (step == sliding[0] and axis not in sliding) else WindowDim(1)
            for axis, w in enumerate(window)
        ]
        x = build.make(
            ops.ReduceWindow(window=tuple(own), to_apply=build.combiner(opcode, x.dtype)), x, neutral
        )
    return build.convert(x, inst.dtype)


@lru_cache(maxsize=1 << 10)
def _nearest_parts(own: _Extents, reduced_sizes: tuple[int, ...], wanted: int, is_gpu: bool) -> int:
    """Returns a number of parts near `wanted`.

    Parts that need no padding can share a kernel with the reduction's producers.
    """
    exact = [parts for parts in range(wanted, wanted // 3, -1) if own.length % parts == 0]
    if own.minor > MAX_INTERLEAVED:
        return next(iter(exact), wanted)
    leading = list(accumulate(reduced_sizes, mul))
    more = range(wanted + 1, min(8 * wanted, own.length // _MIN_RUN))
    exact += [parts for parts in more if own.length % parts == 0]
    exact += [parts for parts in leading if wanted < parts <= own.length // _MIN_RUN]
    # Whole lines of the operand keep its indices simple, which the CPU needs; a GPU needs aligned vectors.
    lines = [parts for parts in exact if all(parts % count == 0 or count % parts == 0 for count in leading)]
    aligned = [parts for parts in exact if own.length // parts % 8 == 0]
    return next(iter(aligned + lines if is_gpu else lines + aligned), wanted)


def _reduced_sizes(inst: Instruction) -> tuple[int, ...]:
    """Returns the reduced sizes: for an array that was flattened first, as by `vdot`, those from before."""
    x = inst.operands[0]
    if x.shape.rank > 1:
        return tuple(x.dims[axis] for axis in sorted(inst.op_as(ops.Reduce).dimensions))
    while x.shape.rank == 1 and (x.op.is_elementwise or x.opcode == "reshape"):
        x = x.operands[-1]
    return x.dims


def _wanted_parts(own: _Extents, has_row_twin: bool, target: Target) -> int:
    """Returns how many parts fill the device.

    A column reduction may share a kernel with its twin over the rows, in which one block takes each part.
    """
    major, length, minor, _ = own
    results = major * minor
    if not target.is_gpu:
        # A few long rows are already tasks enough, and whole rows fuse with what uses their results.
        tasks = 32 if major <= 4 or minor > MAX_INTERLEAVED else 0
        return min(tasks // major, length * results >> 15, length // 64)
    if minor <= MAX_INTERLEAVED:
        return min(length // 4096, 1024 // major) if length > 16384 and major <= target.compute_units else 1
    if length * results <= 1 << 20 and length <= 4096:
        return 1
    if has_row_twin and minor >= MIN_TWO_WAY_COLUMNS:
        return min(length // 8, (1 << 20) // results, 1024)
    return min(length // 64, (1 << 17) // results, 512)


def _outer_axes_first(inst: Instruction) -> Instruction:
    """Reduces the outer axes first.

    Short runs, as the channels of one group in a group norm, are read with the gaps between them.
    """
    dims, axes, own = inst.operands[0].dims, sorted(inst.op_as(ops.Reduce).dimensions), _Extents.of(inst)
    outer = [axis for axis in axes if prod(dims[axis:]) > own.run * own.minor]
    return _two_reductions(inst, _widened(inst)[0], outer, [axis - len(outer) for axis in axes[len(outer) :]])


def _in_two(inst: Instruction, extents: _Extents, parts: int) -> Instruction:
    dims, axes, (major, length, minor, _) = (
        inst.operands[0].dims,
        sorted(inst.op_as(ops.Reduce).dimensions),
        extents,
    )
    kept = other_axes(len(dims), axes)
    last = max(axis for axis in axes if dims[axis] > 1)
    order = [*(a for a in kept if a < last), *axes, *(a for a in kept if a > last)]
    each = length // parts if length % parts == 0 else ceil_div(length, 8 * parts) * 8
    parts = ceil_div(length, each)
    pieces = []
    for x, filler in zip(*_widened(inst)):
        x = build.reshape(build.transpose(x, order), (major, length, minor))
        if parts * each > length:
            x = build.make(ops.Pad((0, 0, 0), (0, parts * each - length, 0), (0, 0, 0)), x, filler)
        pieces.append(build.reshape(x, (major, parts, each, minor)))
    return _two_reductions(inst, pieces, [2], [1])


def _widened(inst: Instruction) -> tuple[list[Instruction], list[Instruction]]:
    """Returns the arrays, and neutral values. Partial results keep f32, as they would inside one kernel."""
    count, opcode = len(inst.operands) // 2, combiner_opcode(inst.op_as(ops.Combining).to_apply)
    neutral = list(inst.operands[count:])
    if opcode:
        dtype = dtypes.F32 if inst.dtype in (dtypes.BF16, dtypes.F16) else inst.dtype
        neutral = [build.constant(identity_of(opcode, dtype))]
    return [build.convert(x, filler.dtype) for x, filler in zip(inst.operands, neutral)], neutral


def _two_reductions(
    inst: Instruction, arrays: list[Instruction], first_axes: list[int], second_axes: list[int]
) -> Instruction:
    neutral, combiner = _widened(inst)[1], inst.op_as(ops.Combining).to_apply
    if opcode := combiner_opcode(combiner):
        combiner = build.combiner(opcode, neutral[0].dtype)
    inits = [build.convert(init, x.dtype) for init, x in zip(inst.operands[len(arrays) :], arrays)]
    first = build.make(ops.Reduce(tuple(first_axes), to_apply=combiner), *arrays, *neutral)
    second = build.make(ops.Reduce(tuple(second_axes), to_apply=combiner), *build.unpack(first), *inits)
    results = zip(build.unpack(second), inst.shape.leaves())
    return build.pack_like(inst, [build.convert(build.reshape(x, r.dims), r.dtype) for x, r in results])
