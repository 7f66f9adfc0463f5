"""Finds the barriers of `jax.checkpoint` that keep an attention's scores, which its fused kernels do not store."""

from hlocc.ir import Computation, Instruction, ops
from hlocc.ir.graph import users_of
from hlocc.kernels.attention.match.region import Region


def barriers_on_scores(computation: Computation) -> set[Instruction]:
    users = users_of(computation)
    dots = [inst for inst in computation.instructions if _may_give_scores(inst)]
    found = {
        user
        for region in (Region(dot, users) for dot in dots)
        for user in region.consumers
        if user.opcode == "barrier" and region.has_softmax() and region.has_values()
    }
    # The backward loop of a scan has only a slice of the stacked scores, and their gradient.
    sizes = {dot.shape.size for dot in dots if dot.op_as(ops.Dot).lhs_batch_dims}
    barriers = (inst for inst in computation.instructions if inst.opcode == "barrier")
    return found | {x for x in barriers if any(y.shape.size in sizes and _is_stacked(y) for y in x.operands)}


def _may_give_scores(inst: Instruction) -> bool:
    return inst.opcode == "dot" and all(inst.shape.size > x.shape.size > 0 for x in inst.operands)


def _is_stacked(inst: Instruction) -> bool:
    while inst.opcode == "reshape":
        inst = inst.operands[0]
    return inst.opcode == "dynamic-slice" and inst.operands[0].opcode == "parameter"
