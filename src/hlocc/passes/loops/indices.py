"""Simplifies the indices of a counted loop, whose values in every trip are known.

x[select(i < 0, i + n, i)]    becomes   x[i]
scatter(x, [i], u)            becomes   dynamic-update-slice(x, u, i), if no trip is out of range
"""

from functools import cache

import numpy as np

from hlocc.ir import Instruction, build, ops
from hlocc.passes.dense_scatter import as_update_slice, only_window
from hlocc.passes.loops.counting import values_by_trip
from hlocc.passes.loops.open_loop import OpenLoop


def simplify_indices(loop: OpenLoop) -> None:
    counters = [loop.state[n] for n in loop.changing if not loop.state[n].dims]

    @cache
    def values(index: Instruction) -> np.ndarray | None:
        return values_by_trip(loop, index)

    @cache
    def simplest(index: Instruction) -> Instruction:
        if not index.operands or index in loop.outer or (own := values(index)) is None:
            return index
        same = (x for x in counters if (counts := values(x)) is not None and np.array_equal(counts, own))
        return next((x for x in same if x.dtype is index.dtype), index)

    def simplified(inst: Instruction) -> Instruction | None:
        if inst.opcode in ("dynamic-slice", "dynamic-update-slice"):
            arrays = len(inst.operands) - inst.shape.rank
            inst.operands = (*inst.operands[:arrays], *map(simplest, inst.operands[arrays:]))
        if not isinstance(inst.op, ops.Scatter) or (sizes := only_window(inst)) is None:
            return None
        indices, axes = inst.operands[1], inst.op.scatter_dims_to_operand_dims
        entries = indices.operands if indices.opcode == "concatenate" else (indices,)
        if any(entry.shape.size != 1 for entry in entries):
            return None
        for axis, listed in zip(axes, map(values, entries)):
            if listed is None or listed.min() < 0 or listed.max() > inst.dims[axis] - sizes[axis]:
                return None
        starts = {axis: simplest(build.reshape(entry, ())) for axis, entry in zip(axes, entries)}
        return as_update_slice(inst, sizes, starts)

    if loop.trips:
        loop.substitute(simplified)
