"""Splits a long counted loop that would be one kernel into runs of it, since Ctrl-C is seen between kernels."""

from dataclasses import replace

from hlocc.fusion.lane_loops import as_lane_loop
from hlocc.intmath import ceil_div
from hlocc.ir import Computation, Instruction, build, ops
from hlocc.ir.loop_state import keeping_invariants
from hlocc.ir.rewrite import rewrite
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.op_costs import op_cost
from hlocc.targets import Target

_MAX_KERNEL_SECONDS = 0.05
_MIN_TRIPS = 32  # with fewer, taking the state through memory between runs would show
# Rough times of one op of `op_cost`: for one element among many, and on the critical path of a lone lane.
_CPU_SECONDS = 1e-10, 5e-10
_GPU_SECONDS = 1e-13, 5e-9


def lane_seconds(ops: float, lanes: int, is_gpu: bool) -> float:
    """About how long it takes for each of `lanes` to do `ops`, one after another."""
    throughput, latency = _GPU_SECONDS if is_gpu else _CPU_SECONDS
    return ops * max(lanes * throughput, latency)


def split_long_loops(computation: Computation, target: Target) -> None:
    if computation.has("loop"):
        rewrite(computation, lambda x: _in_runs(x, target) if x.opcode == "loop" else through_tuple(x))


def _in_runs(loop: Instruction, target: Target) -> Instruction | None:
    trips, body = loop.op_as(ops.Loop).trip_count, loop.op_as(ops.Loop).body
    step_seconds = sum(
        lane_seconds(op_cost(inst.opcode), _elements_computed(inst), target.is_gpu)
        for inst in body.instructions
        if inst.operands and inst.opcode not in ("tuple", "get-tuple-element", "barrier")
    )
    if trips is None or trips * step_seconds <= _MAX_KERNEL_SECONDS:
        return None
    most = max(int(_MAX_KERNEL_SECONDS / step_seconds), _MIN_TRIPS)
    # A last, shorter run would be one more kernel to compile.
    counts = range(ceil_div(trips, most), 2 * trips // most + 1)
    length = next((trips // count for count in counts[:_MIN_TRIPS] if trips % count == 0), most)
    run = _repeated(loop, list(loop.operands), body, length)
    if trips <= most or not as_lane_loop(run, run.operands, range(len(run.operands)), target):
        return None

    def advanced(state: list[Instruction], steps: Computation, count: int) -> list[Instruction]:
        return keeping_invariants(body, state, build.unpack(_repeated(loop, state, steps, count)))

    shapes = [x.shape for x in loop.operands]
    one_run = build.trace("run", shapes, lambda *state: build.pack(advanced(list(state), body, length)))
    for inst in one_run.instructions:
        inst.name, inst.location = loop.name, loop.location
    state = advanced(list(loop.operands), one_run, trips // length)
    return build.pack(advanced(state, body, trips % length) if trips % length else state)


def _elements_computed(inst: Instruction) -> int:
    if inst.opcode == "dynamic-update-slice":
        return inst.operands[1].shape.size
    return (inst.operands[0] if inst.opcode == "reduce" else inst).shape.size


def _repeated(loop: Instruction, state: list[Instruction], body: Computation, trips: int) -> Instruction:
    return Instruction(replace(loop.op_as(ops.Loop), body=body, trip_count=trips), loop.shape, state)
