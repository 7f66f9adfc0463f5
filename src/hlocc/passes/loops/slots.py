"""Turns the slices of a scan's xs and ys into slots, whose addresses the host knows in each trip.

A slot is an array like any other to the kernel or library call that reads or writes it, so no slice is copied out
of its stack or into it. The price is that the loop's launches are listed once for each trip.
"""

import numpy as np

from hlocc.ir import Instruction, Module, ops
from hlocc.passes.loops.open_loop import OpenLoop, rewrite_loops
from hlocc.passes.loops.stacks import Sweep, fills, sweep_of

MIN_SLOT_BYTES = 1 << 17  # of the largest slot; smaller ones are copied in about the time of a launch
ALIGNMENT = 256  # what kernels and libraries may assume of any array
MAX_LISTED_STEPS = 4096
# Ops with launches of their own. Fused kernels read and write slices in place, and may run a whole loop.
UNFUSED = ("dot", "convolution", "sort", "scan", "topk", "loop")


def assign_slots(module: Module) -> None:
    for computation in module.computations():
        rewrite_loops(computation, _with_slots)


def _is_unfused(inst: Instruction) -> bool:
    return inst.opcode in UNFUSED or (
        isinstance(inst.op, ops.InternalOp) and not isinstance(inst.op, ops.Slot)
    )


def _listed_steps(op: ops.Loop) -> int:
    """Returns about how many large steps a loop with slots becomes."""
    steps = sum(_is_unfused(x) or x.opcode == "reduce" for x in op.body.instructions)
    inner = (x.op for x in op.body.instructions if isinstance(x.op, ops.Loop))
    slotted = (x for x in inner if any(isinstance(y.op, ops.Slot) for y in x.body.instructions))
    return (op.trip_count or 0) * (steps + sum(map(_listed_steps, slotted)))


def _with_slots(inst: Instruction, used: set[int]) -> list[Instruction] | None:
    op = inst.op_as(ops.Loop)
    if not any(map(_is_unfused, op.body.instructions)) or not 0 < _listed_steps(op) <= MAX_LISTED_STEPS:
        return None
    loop = OpenLoop.of(op, inst.operands)
    slots: dict[Instruction, tuple[ops.Slot, int]] = {}  # each with its bytes
    for read in (
        x for x in loop.instructions() if x.opcode == "dynamic-slice" and x.operands[0] in loop.outer
    ):
        if places := _places(read, read, sweep_of(loop, read)):
            slots[read] = ops.ReadSlot(*places), read.shape.nbytes
    for fill in fills(loop).values():
        if places := _places(fill.write, fill.value, fill.sweep):
            slots[fill.write] = ops.WriteSlot(*places), fill.value.shape.nbytes
    if max((size for _, size in slots.values()), default=0) < MIN_SLOT_BYTES:
        return None
    loop.substitute(
        lambda x: Instruction(slots[x][0], x.shape, x.operands, x.name, x.location) if x in slots else None
    )
    return loop.close(used)


def _places(access: Instruction, part: Instruction, sweep: Sweep | None) -> tuple[int, int] | None:
    """Returns the offset in bytes of the first trip's slice and the stride, if slices are contiguous and aligned."""
    whole = access.operands[0].dims
    if sweep is None or not part.shape.size or any(size != 1 for size in whole[: sweep.axis]):
        return None
    offsets = sweep.positions * (part.shape.nbytes // sweep.size)
    strides = np.diff(offsets)
    if not strides.any() or (strides != strides[0]).any() or (offsets % ALIGNMENT).any():
        return None
    return int(offsets[0]), int(strides[0])
