"""Counts loops, takes invariant work and dead state out of them, and unrolls where that saves memory traffic."""

from dataclasses import replace

from hlocc.ir import Computation, Instruction, Module, ops
from hlocc.ir.graph import users_of
from hlocc.ir.loop_state import changing_state
from hlocc.passes.branches import select_cheap_branches
from hlocc.passes.context import Context
from hlocc.passes.folding import fold_constants
from hlocc.passes.loops.counting import count_trips
from hlocc.passes.loops.indices import simplify_indices
from hlocc.passes.loops.open_loop import FREE, POINTWISE, OpenLoop, advanced, is_pure_loop, rewrite_loops

_MAX_UNROLLED = 300  # instructions
_SMALL_STATE = 1024  # elements
_OPAQUE = ("loop", "switch", "dot", "grouped-dot", "convolution", "sort", "custom-call")
_SHIFTS = ("slice", "pad", "reverse", "transpose", "reduce-window", "concatenate")


def optimize_loops(module: Module, context: Context) -> None:
    for computation in module.computations():
        for loop in (inst for inst in computation.instructions if inst.opcode == "loop"):
            select_cheap_branches(loop.op_as(ops.Loop).body, context.target)
        rewrite_loops(computation, _counted)


def unroll_loops(module: Module, context: Context) -> None:
    with_loops = [c for c in module.computations() if any(map(is_pure_loop, c.census.callers))]
    if with_loops and context.enables("loops"):
        for computation in with_loops:
            rewrite_loops(computation, _unrolled)
        if context.enables("constant-folding"):
            fold_constants(module, context)  # an unrolled step knows its counter


def _counted(loop: Instruction, used: set[int]) -> list[Instruction]:
    op = loop.op_as(ops.Loop)
    trips = op.trip_count if op.trip_count is not None else count_trips(loop)
    if trips in (0, 1):
        return advanced(op.body, loop.operands, trips)
    opened = OpenLoop.of(replace(op, trip_count=trips), loop.operands)
    simplify_indices(opened)
    return opened.close(used)


def _unrolled(loop: Instruction, used: set[int]) -> list[Instruction]:
    op = loop.op_as(ops.Loop)
    if op.trip_count is None:
        return OpenLoop.of(op, loop.operands).close(used)
    factor = _unroll_factor(op.body, op.trip_count)
    if factor >= op.trip_count:
        return advanced(op.body, loop.operands, op.trip_count)
    starts = advanced(op.body, loop.operands, op.trip_count % factor)
    return OpenLoop.of(op, starts, factor).close(used)


def _unroll_factor(body: Computation, trips: int) -> int:
    """Returns how many steps to take at a time."""
    size = sum(
        inst.opcode not in ("parameter", "constant", "broadcast", "reshape") for inst in body.instructions
    )
    if size > _MAX_UNROLLED or any(inst.opcode in _OPAQUE for inst in body.instructions):
        return 1
    large = {inst.opcode for inst in body.instructions if inst.shape.size > _SMALL_STATE}
    users = users_of(body)
    changing = [body.parameters[n] for n in changing_state(body)]
    only_fuses = large or {inst.opcode for inst in body.instructions} <= POINTWISE | {*FREE, "concatenate"}
    if only_fuses and large <= POINTWISE:  # the state then stays in registers from one step to the next
        if trips * size <= 2 * _MAX_UNROLLED and (large or trips <= 8):
            return trips
        # If no element needs another's state, fusion puts the whole loop in one kernel.
        mixes = (u for old in changing if old.shape.size > _SMALL_STATE for u in users[old])
        if any(user.opcode not in POINTWISE for user in mixes):
            return max(min(_MAX_UNROLLED // (2 * size), 4), 1)
    # A stencil cannot update in place, but two steps can go there and back without a copy.
    shifts = (
        old
        for old in changing
        for u in users[old]
        if u.opcode in _SHIFTS and 2 * u.shape.size >= old.shape.size
    )
    return 2 if trips >= 4 and any(old.shape.size > _SMALL_STATE for old in shifts) else 1
