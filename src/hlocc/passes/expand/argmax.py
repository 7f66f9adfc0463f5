"""Makes `argmax` and `argmin` find the first NaN, in whatever order a kernel visits the elements.

JAX's combiner keeps its left operand if both are NaN, which is the first one only in a serial loop.
"""

from dataclasses import replace

from hlocc.ir import Computation, Instruction, build, ops
from hlocc.ir.array import Array, is_nan, make, operands_of, pack, where
from hlocc.ir.rewrite import instantiate


def with_first_nan(inst: Instruction) -> Array | None:
    op = inst.op_as(ops.Reduce)
    combiner = op.to_apply
    if len(combiner.parameters) != 4 or not combiner.parameters[0].dtype.is_float:
        return None
    parameters = [build.parameter(n, x.shape) for n, x in enumerate(combiner.parameters)]
    value, index, other_value, other_index = parameters
    best, place = build.unpack(instantiate(combiner, parameters))
    if place.opcode != "select" or tuple(place.operands[1:]) != (index, other_index):
        return None
    if (either := place.operands[0]).opcode != "or":
        return None
    wins, ties = either.operands
    if (wins.opcode, ties.opcode) != ("or", "and"):
        return None
    (better, missing), earlier = wins.operands, ties.operands[1]
    if not (_compares(missing, "NE", value, value) and _compares(earlier, "LT", index, other_index)):
        return None
    first_nan = Array(missing) & (Array(earlier) | ~is_nan(Array(other_value)))
    chosen = where(Array(better) | first_nan | Array(ties), Array(index), Array(other_index))
    mended = Computation.of(combiner.name, parameters, pack([Array(best), chosen]).inst)
    return make(replace(op, to_apply=mended), *operands_of(inst))


def _compares(inst: Instruction, direction: str, *operands: Instruction) -> bool:
    return isinstance(inst.op, ops.Compare) and (inst.op.direction, *inst.operands) == (direction, *operands)
