"""Prepares a fixed filter once, in front of the loop that uses it, as in a diffusion model's sampler."""

from hlocc.ir import Instruction, Module, ops
from hlocc.passes.loops.open_loop import OpenLoop, rewrite_loops


def hoist_filters(module: Module) -> None:
    for computation in module.computations():
        rewrite_loops(computation, _with_prepared_filters)


def _with_prepared_filters(loop: Instruction, used: set[int]) -> list[Instruction] | None:
    op = loop.op_as(ops.Loop)
    if not any(inst.opcode == "planned-convolution" for inst in op.body.instructions):
        return None
    opened = OpenLoop.of(op, loop.operands)
    convolutions = (inst for inst in opened.instructions() if inst.opcode == "planned-convolution")
    opened.outer |= {x for inst in convolutions for x in inst.operands} - opened.varying()
    return opened.close(used)
