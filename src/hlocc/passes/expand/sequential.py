"""Reductions and sorts whose combiner is more than a kernel can compute for one element, such as a loop.

Each becomes a loop that applies the combiner to whole arrays. That is slow, but such programs are rare.
"""

from math import prod

from hlocc.ir import Computation, Instruction, ops
from hlocc.ir.array import Array, for_loop, iota, make, maximum, minimum, operands_of, pack_like, where
from hlocc.ir.attributes import WindowDim
from hlocc.ir.shape import row_major_strides
from hlocc.passes.expand.basic import vectorize


def fits_kernel(combiner: Computation) -> bool:
    """Whether a kernel can compute it for one element, in straight-line code."""
    return all(
        inst.op.is_elementwise
        or (inst.op.is_movement and inst.opcode != "dynamic-update-slice")
        or inst.opcode in ("parameter", "tuple", "iota", "bitcast-convert")
        or (inst.opcode == "constant" and inst.shape.size == 1)
        for inst in combiner.instructions
    )


def sequential(inst: Instruction) -> Array | None:
    op = inst.op
    if not isinstance(op, (ops.Reduce, ops.ReduceWindow, ops.Sort)) or fits_kernel(op.to_apply):
        return None
    return pack_like(inst, _sorted(op, operands_of(inst)) if isinstance(op, ops.Sort) else _reduced(op, inst))


def _reduced(op: ops.Reduce | ops.ReduceWindow, inst: Instruction) -> list[Array]:
    """Reduces in a loop, with one step for each position in the window.

    A `reduce` is a window over the whole of its axes.
    """
    results, dims = inst.shape.leaves(), inst.operands[0].dims
    count = len(results)
    if isinstance(op, ops.Reduce):
        window = tuple(WindowDim(n if a in op.dimensions else 1) for a, n in enumerate(dims))
    else:
        window = op.window
    operands = [x.astype(result.dtype) for x, result in zip(operands_of(inst), results * 2)]
    sizes, totals = [w.size for w in window], [x.broadcast(results[0].dims) for x in operands[count:]]
    if not prod(sizes) or not results[0].size:
        return totals
    low, high, interior = zip(*((w.low, w.high, w.base_dilation - 1) for w in window)) if dims else [()] * 3
    padded = [make(ops.Pad(low, high, interior), *operands[n::count]) for n in range(count)]
    spans = tuple((w.output_size(size) - 1) * w.stride + 1 for size, w in zip(dims, window))

    def step(i: Array, *state: Array) -> list[Array]:
        starts = [
            i / after % w.size * w.window_dilation for w, after in zip(window, row_major_strides(sizes))
        ]
        strided = tuple(slice(None, None, w.stride) for w in window)
        elements = [
            make(ops.DynamicSlice(spans), x, *starts)[strided].reshape(results[0].dims) for x in state[count:]
        ]
        return [*vectorize(op.to_apply, [*state[:count], *elements]), *state[count:]]

    return for_loop(prod(sizes), step, [*totals, *padded])[:count]


def _sorted(op: ops.Sort, operands: list[Array]) -> list[Array]:
    """Sorts by odd-even transposition: in turn the pairs that start at even and at odd positions."""
    axis, length = op.dimension, operands[0].dims[op.dimension]

    def step(i: Array, *rows: Array) -> list[Array]:
        own = iota([length])
        other = minimum(maximum(((own + i) ^ 1) - i, 0), length - 1)
        pairs = [x.take(side, axis) for x in rows for side in (maximum(own, other), minimum(own, other))]
        [swaps] = vectorize(op.to_apply, pairs)
        return [where(swaps, x.take(other, axis), x) for x in rows]

    return for_loop(length, step, operands) if operands[0].size else operands
