"""Turns a reduction over all pairs of two sets, such as their distances, so that it runs across the pairs.

sum(square(x[i, d] - c[k, d]), d)  becomes  sum(square(x[i, d] - transpose(c)[d, k]), d)

The transpose is small. Neighbouring lanes then hold neighbouring results, and nothing is combined across them.
"""

from dataclasses import replace

from hlocc.ir import Instruction, Shape, build, ops

MIN_REPEATS = 8
_MAX_OPS = 24
_MAX_ROW_LENGTH = 256  # a longer row fills vectors and waves by itself
_MIN_PAIRS = 1 << 12


def pairwise_terms(inst: Instruction) -> list[Instruction] | None:
    """Returns the instructions of a reduce's operand, operands first, if it is made of small arrays that repeat."""
    if len(inst.operands) != 2 or len(inst.op_as(ops.Reduce).dimensions) != 1 or inst.shape.size < _MIN_PAIRS:
        return None
    order: dict[Instruction, None] = {}
    return list(order) if _add_terms(inst.operands[0], inst.operands[0].dims, order, 0) else None


def _add_terms(x: Instruction, dims: tuple[int, ...], order: dict[Instruction, None], depth: int) -> bool:
    """Adds `x` after its operands, and tells whether it is a term. `depth` others wait for it."""
    if x in order:
        return True
    if x.opcode == "broadcast":
        fits = x.operands[0].shape.size * MIN_REPEATS <= x.shape.size
    else:
        fits = x.op.is_elementwise and len(order) + depth + 1 < _MAX_OPS
        fits = fits and all(_add_terms(operand, dims, order, depth + 1) for operand in x.operands)
    order[x] = None
    return fits and x.dims == dims


def across_pairs(inst: Instruction) -> Instruction | None:
    dims, last = inst.operands[0].dims, inst.operands[0].shape.rank - 1
    if last < 2 or tuple(inst.op_as(ops.Reduce).dimensions) != (last,) or not 4 < dims[-1] <= _MAX_ROW_LENGTH:
        return None
    if dims[-2] < MIN_REPEATS or not (terms := pairwise_terms(inst)):
        return None
    order, turned_dims = [*range(last - 1), last, last - 1], (*dims[:-2], dims[-1], dims[-2])
    turned: dict[Instruction, Instruction] = {}
    for x in terms:
        if x.opcode == "broadcast":
            turned[x] = build.transpose(x, order)  # `simplify` moves it before the broadcast
        else:
            turned[x] = x.with_operands(
                [turned[operand] for operand in x.operands], Shape(x.dtype, turned_dims)
            )
    return build.make(
        replace(inst.op_as(ops.Reduce), dimensions=(last - 1,)), turned[terms[-1]], inst.operands[1]
    )
