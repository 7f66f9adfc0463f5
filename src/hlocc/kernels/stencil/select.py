"""The `stencils` pass, which turns a stencil's loop into a few launches of many steps, and its op."""

from functools import partial
from math import prod

import numpy as np

from hlocc.fusion.kernel import ROW
from hlocc.ir import Instruction, Module, build, ops
from hlocc.ir.loop_state import changing_state, keeping_invariants
from hlocc.ir.ops.base import ONE_OR_MORE
from hlocc.kernels.stencil.kernel import StencilKernel
from hlocc.kernels.stencil.match import match_stencil
from hlocc.kernels.stencil.tiling import Tiling, choose_tiling
from hlocc.kernels.whole_loop import (
    MAX_INSTRUCTIONS,
    Unfit,
    WholeLoop,
    counted_loop,
    is_plain,
    sealed_copy,
    tensor_of,
)
from hlocc.passes.loops.open_loop import OpenLoop, rewrite_counted_loops
from hlocc.passes.loops.stacks import fills
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor
from hlocc.targets import Target

MIN_COUPLED_POINTS = 128  # one thread can keep fewer in its registers
_MAX_LISTED_LAUNCHES = 4
_SHIFTS = {"slice", "pad", "reduce-window"}


@ops.define("stencil", ONE_OR_MORE)
class Stencil(WholeLoop):
    """A loop that is one launch. It has no more trips than its tiling has steps.

    Each trip writes a slice of the `stacks`, which are `unset` in the first launch and updated in place by the others.
    """

    stacks: tuple[int, ...]
    tiling: Tiling


def select_stencils(module: Module, target: Target) -> bool:
    return rewrite_counted_loops(module, partial(_blocked, target=target))


def _blocked(loop: Instruction, used: set[int], target: Target) -> list[Instruction] | None:
    op = loop.op_as(ops.Loop)
    instructions, trips = op.body.instructions, op.trip_count or 0
    if len(instructions) > MAX_INSTRUCTIONS or _SHIFTS.isdisjoint(x.opcode for x in instructions):
        return None
    if not all(map(is_plain, instructions)):
        return None
    body, stacks = sealed_copy(loop), tuple(fills(OpenLoop.of(op, loop.operands)))
    try:
        step, _ = match_stencil(body, stacks)
    except Unfit:
        return None
    coupled = prod(size for size, radius in zip(step.kernel.domain[ROW:], step.radius) if radius)
    if coupled < MIN_COUPLED_POINTS or not (tiling := choose_tiling(step, trips, target)):
        return None

    def advanced(state: list[Instruction], steps: int, unset: tuple[int, ...] = ()) -> list[Instruction]:
        for done in range(0, steps, tiling.steps):
            whole = Stencil(body, min(steps - done, tiling.steps), () if done else unset, stacks, tiling)
            launch = build.make(whole, *(state[n] for n in whole.given))
            launch.name, launch.location = loop.name, loop.location
            state = keeping_invariants(body, state, build.unpack(launch))
        return state

    state, run = list(loop.operands), 2 * tiling.steps  # two launches go there and back without a copy
    if trips <= _MAX_LISTED_LAUNCHES * tiling.steps:
        return advanced(state, trips, stacks)
    if stacks:
        state, trips = advanced(state, tiling.steps, stacks), trips - tiling.steps
    one_run = build.trace("run", [x.shape for x in state], lambda *xs: build.pack(advanced(list(xs), run)))
    runs = counted_loop(one_run, trips // run, state)
    return advanced(keeping_invariants(body, state, build.unpack(runs)), trips % run)


def lower_stencil(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(Stencil)
    (step, reads), given = match_stencil(op.body, op.stacks), dict(zip(op.given, operands))
    changing = [n for n in changing_state(op.body) if n not in op.stacks] + list(op.stacks)
    tensors = [tensor_of(x, given) for x in reads] + [b.constant(np.uint32(op.trips))]
    launch = b.launch(StencilKernel(step, op.tiling), tensors, [b.results[n] for n in changing])
    launch.bases = {b.results[n]: given[n] for n in op.stacks if n in given}
    return [b.results[n] if n in changing else given[n] for n in range(len(b.results))]
