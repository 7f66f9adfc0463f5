"""Estimates of a GPU step's time, which decide what shares a launch and when the host waits."""

import functools
import math
from math import prod

from hlocc.dsl import BLOCK, KernelBuilder
from hlocc.dsl.builder import BlockSizeError
from hlocc.fusion.kernel import FusedKernel
from hlocc.fusion.long_loops import lane_seconds
from hlocc.ir import Instruction
from hlocc.kernels.whole_loop import WholeLoop
from hlocc.passes.op_costs import op_cost
from hlocc.plan.composite import CompositeKernel
from hlocc.plan.spec import KernelSpec, LlvmKernel
from hlocc.plan.steps import Launch, Loop, Plan, Step
from hlocc.targets import Target

_LONE_BLOCK_UNITS = 0.257  # a block by itself has too few waves to keep a compute unit busy
_LOADS_PER_COPY = 2  # its pointers, and then its operands
_MAX_LAUNCHES_WORTH = 16  # a larger kernel is not even built to learn its grid

_MIN_STEP_SECONDS = 1e-6  # even inside a persistent kernel
_UNFUSED_STEP_SECONDS = 5e-6
_WHOLE_LOOP_FLOPS = 2e13  # a second
_ASSUMED_TRIPS = 16  # of a loop without a trip count


def launches_worth(step: Step, spec: LlvmKernel, target: Target) -> float:
    """The time, in launches, that a step loses if one block runs all of it. Infinite if one cannot."""
    kernel, copies = _runs(spec)
    if isinstance(kernel, FusedKernel):
        elements = prod(kernel.domain) * copies
        operations = elements * sum(op_cost(node.op) for node in kernel.nodes if node.op != "load")
        # A loop inside is no slower there, while the block's threads cover its lanes at once.
        trips = kernel.max_trips if elements > BLOCK else 1
        by_copies = _in_launches(target.machine.seconds(dependent_loads=_LOADS_PER_COPY * copies), target)
        return max(trips * _work(elements, operations, target), by_copies)
    elements = max(value.shape.size for value in step.arguments)
    work = _work(elements, sum(inst.op.flops(inst) for inst in step.origins), target)
    if work > _MAX_LAUNCHES_WORTH or not (blocks := _blocks_as_subroutine(spec, target)):
        return math.inf
    return 0 if blocks == 1 else max(work, blocks - 1)


def seconds(step: Step, depth: int = 0) -> float:
    """A kernel whose loop ends by a test takes all its steps only for the loop that reruns it, at `depth` 1."""
    work = step.work
    if isinstance(work, Loop):
        trips = _ASSUMED_TRIPS if work.trip_count is None else work.trip_count
        return trips * sum(_plan_seconds(plan, depth + 1) for plan in step.plans)
    if step.plans:
        return max(_plan_seconds(plan, depth) for plan in step.plans)
    if not isinstance(work, Launch):
        return _MIN_STEP_SECONDS
    kernel, copies = _runs(work.spec)
    if not isinstance(kernel, FusedKernel):
        return _UNFUSED_STEP_SECONDS + sum(map(_whole_loop_seconds, step.origins))
    trips = min(kernel.max_trips, _ASSUMED_TRIPS) if depth > 1 and kernel.may_end_early else kernel.max_trips
    operations = trips * sum(op_cost(node.op) for node in kernel.nodes)
    return max(lane_seconds(operations, prod(kernel.domain) * copies, is_gpu=True), _MIN_STEP_SECONDS)


def _whole_loop_seconds(inst: Instruction) -> float:
    if not isinstance(inst.op, WholeLoop):
        return 0
    return max(inst.op.trips * _MIN_STEP_SECONDS, inst.op.flops(inst) / _WHOLE_LOOP_FLOPS)


def _plan_seconds(plan: Plan, depth: int) -> float:
    return max(sum(seconds(step, depth) for step in plan.steps), _MIN_STEP_SECONDS)


def round_trip_worth(target: Target) -> float:
    """The time, in launches, that a decision outside a kernel takes."""
    return _in_launches(target.machine.seconds(round_trips=1), target)


def _work(elements: int, operations: float, target: Target) -> float:
    """The time, in launches, that one block takes."""
    loading = target.machine.seconds(dependent_loads=elements / BLOCK)
    computing = target.machine.seconds(operations=operations, units=_LONE_BLOCK_UNITS)
    return _in_launches(max(loading, computing), target)


def _in_launches(time: float, target: Target) -> float:
    """The ratio is rounded, so that the last bits of a quotient break no tie."""
    return round(time / target.machine.seconds(launches=1), 9)


def _runs(spec: KernelSpec) -> tuple[KernelSpec, int]:
    """The kernel that a launch runs, and how many copies of it."""
    return (spec.kernels[0], spec.copies) if isinstance(spec, CompositeKernel) and spec.copies else (spec, 1)


@functools.lru_cache(maxsize=1 << 8)
def _blocks_as_subroutine(spec: LlvmKernel, target: Target) -> int | None:
    try:
        return KernelBuilder(target).subroutine(spec.build).blocks
    except BlockSizeError:
        return None
