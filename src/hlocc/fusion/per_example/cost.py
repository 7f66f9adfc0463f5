"""Estimates the time of an op inside a per-example kernel, and as a part of other kernels."""

from typing import NamedTuple

from hlocc.fusion.cost import has_index_map
from hlocc.fusion.per_example.ops import RoutineOp, batch_dims
from hlocc.fusion.per_example.ownership import batch_runs, terms_of
from hlocc.intmath import ceil_div
from hlocc.ir import Instruction, ops
from hlocc.passes.op_costs import op_cost
from hlocc.targets import Target

ASSUMED_TRIPS = 16  # of a loop without a trip count
_OPERATIONS_PER_TERM = 4  # two loads, their address and the arithmetic
_CYCLES_PER_OPERATION = 6  # of a wave that has its compute unit to itself
_FUSED_SHARE = 0.1  # of a launch and of its memory traffic, for an op that fuses with its neighbours


class Seconds(NamedTuple):
    inside: float
    outside: float


def seconds(inst: Instruction, batch: int, target: Target) -> Seconds:
    op, machine = inst.op, target.machine
    if isinstance(op, ops.Loop):
        is_counted = op.trip_count is not None
        members = op.body.instructions + ([] if is_counted else op.condition.instructions)
        parts = [seconds(member, batch, target) for member in members]
        trips = ASSUMED_TRIPS if op.trip_count is None else op.trip_count
        deciding = 0 if is_counted else machine.seconds(round_trips=1)
        return Seconds(
            trips * sum(x.inside for x in parts), trips * (deciding + sum(x.outside for x in parts))
        )
    if not inst.operands or op.is_layout or inst.opcode in ("tuple", "get-tuple-element", "barrier"):
        return Seconds(0, 0)
    result = (inst.operands[-1] if inst.opcode == "scatter" else inst).shape.leaves()[0]
    result = inst.operands[1].shape if inst.opcode == "dynamic-update-slice" else result
    dims = batch_dims(inst) if isinstance(op, RoutineOp) else result.dims
    examples = batch if batch_runs(dims, batch) else 1
    if has_index_map(inst):
        operations = result.size * terms_of(inst) * op_cost(inst.opcode)
        outside = machine.seconds(launches=_FUSED_SHARE, nbytes=_FUSED_SHARE * result.nbytes)
        return Seconds(
            _in_teams(operations / examples, batch, target), outside + machine.seconds(operations=operations)
        )
    terms = result.size * (result.dims[-1] if inst.opcode == "sort" else terms_of(inst))
    terms = op.flops(inst) // 2 if isinstance(op, RoutineOp) else terms
    nbytes = result.nbytes + sum(x.shape.nbytes for x in inst.operands if x.shape.size <= terms)
    outside = machine.seconds(launches=1, nbytes=nbytes)
    if isinstance(op, RoutineOp):  # it runs in such a kernel in any case, with an example for each matrix
        matrices = result.size // (result.dims[-1] * result.dims[-2])
        outside += _in_teams(_OPERATIONS_PER_TERM * terms / matrices, matrices, target)
    else:
        outside += machine.seconds(operations=terms)
    threads = target.wave_size if inst.opcode == "scatter" and target.is_gpu else 1  # one does all the work
    return Seconds(_in_teams(threads * _OPERATIONS_PER_TERM * terms / examples, batch, target), outside)


def _in_teams(operations: float, batch: int, target: Target) -> float:
    """The time in which each example of a batch does so many operations."""
    machine = target.machine
    if target.is_gpu:
        cycles = _CYCLES_PER_OPERATION * max(operations / target.wave_size, 1)
        return max(cycles / machine.clock.value, machine.seconds(operations=operations * batch))
    lanes = target.vector_bytes // 4
    vectors = ceil_div(batch, lanes)
    return machine.seconds(operations=operations * vectors * lanes, units=min(vectors, machine.compute_units))
