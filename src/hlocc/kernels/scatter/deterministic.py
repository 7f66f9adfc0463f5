"""Combines rows of updates into a table on a GPU, with a result that does not depend on which thread is first.

`keys` gives the row of the table that each update goes to, or -1 for none.
"""

from hlocc.ir import Computation, Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, full, iota, make, maximum, operands_of, trace, unpack, where
from hlocc.ir.match import combiner_opcode, identity_of
from hlocc.ir.ops.rules import combined_types, require
from hlocc.kernels.scatter import fixed_point

_MAX_TERMS_MASKED = 1 << 22  # which a GPU adds up in about the time of a launch
_MAX_WIDTH_IN_FIXED_POINT = 12  # wider rows share the cost of a sort among enough elements
_MAX_TERMS_OF_ANY_WIDTH = 1 << 21  # which take less time than the launches of a sort
_MAX_SUMS_IN_FIXED_POINT = 1 << 23  # past that, their integers miss the cache too often


@ops.define("sorted-scatter", range(3, 5))
class SortedScatter(ops.InternalOp, ops.Combining):
    """Combines rows of updates into a matrix.

    The operands are the matrix, row numbers with equal ones together, the updates, and perhaps which of those goes
    with each number.
    """

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        table, keys, updates, *order = operands
        require(
            table.rank == updates.rank == 2 and table.dims[1] == updates.dims[1], "the rows differ in length"
        )
        require(
            keys.dims == (order[0].dims if order else updates.dims[:1]), "expected one update for each number"
        )
        return Shape(combined_types(self.to_apply, 1)[0], table.dims)

    def decompose(self, inst: Instruction) -> Instruction:
        table, keys, updates, *order = operands_of(inst)
        return table.put(keys, updates.take(order[0]) if order else updates, self.to_apply).inst


def without_races(combiner: Computation, table: Array, keys: Array, updates: Array) -> Array:
    opcode = combiner_opcode(combiner)
    if opcode and table.dtype.is_narrow:
        wide = [x.astype(dtypes.F32) for x in (table, updates)]
        return without_races(build.combiner(opcode, dtypes.F32), wide[0], keys, wide[1]).astype(table.dtype)
    if opcode and keys.size * table.size <= _MAX_TERMS_MASKED:
        return _masked(opcode, table, keys, updates)
    beats_sorting = table.dims[1] <= _MAX_WIDTH_IN_FIXED_POINT or updates.size <= _MAX_TERMS_OF_ANY_WIDTH
    if opcode == "add" and beats_sorting and table.size <= _MAX_SUMS_IN_FIXED_POINT:
        return _in_fixed_point(table, keys, updates)
    return _sorted(combiner, table, keys, updates)


def _masked(opcode: str, table: Array, keys: Array, updates: Array) -> Array:
    """Combines by a masked reduction, in which every row of a small table looks at every update."""
    identity, is_hit = identity_of(opcode, table.dtype), iota([table.dims[0], 1, 1], 0, keys.dtype).eq(keys)
    totals = where(is_hit, updates.mT, identity).reduce(opcode, identity, -1)
    return where(totals.eq(identity), table, make(opcode, table, totals))


def _in_fixed_point(table: Array, keys: Array, updates: Array) -> Array:
    def accumulate(opcode: str, terms: Array) -> Array:
        return full([table.dims[0], *terms.dims[1:]], 0, terms.dtype).put(keys, terms, opcode)

    dtype = dtypes.F32 if table.dtype.bits < 32 else table.dtype
    totals = fixed_point.sums(updates.astype(dtype), keys.size, accumulate, lambda x: x.take(keys))
    return (table.astype(dtype) + totals).astype(table.dtype)


def _sorted(combiner: Computation, table: Array, keys: Array, updates: Array) -> Array:
    """Combines after a sort by key.

    Single numbers go through the sort. Longer rows stay where they are, and their positions are sorted.
    """
    opcode, (distinct, width) = combiner_opcode(combiner), table.dims
    carried = updates[:, 0] if width == 1 else iota(keys.dims, 0, keys.dtype)
    if opcode and width == 1:  # without the key -1, a table of 2^24 rows takes one pass fewer
        no_change = -0.0 if opcode == "add" else identity_of(opcode, table.dtype)
        keys, carried = maximum(keys, 0), where(keys < 0, no_change, carried)
    else:
        distinct += 1
    mask = (1 << (distinct - 1).bit_length()) - 1
    scalars = [Shape(x.dtype) for x in (keys, keys, carried, carried)]
    comparator = trace("before", scalars, lambda a, b, *_: (a & mask) < (b & mask))
    keys, carried = unpack(make(ops.Sort(0, to_apply=comparator, is_stable=True), keys, carried))
    sources = [carried[:, None]] if width == 1 else [updates, carried]
    return make(SortedScatter(to_apply=combiner), table, keys, *sources)
