"""The `per-example` pass: gathers small factorizations, small solvers' loops and their neighbours into regions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import ceil, prod
from operator import mul

from hlocc.errors import UnsupportedError
from hlocc.fusion.lane_loops import as_lane_loop, slice_updates
from hlocc.fusion.per_example.cost import ASSUMED_TRIPS, seconds
from hlocc.fusion.per_example.early_exit import may_leave_early
from hlocc.fusion.per_example.kernel import MAX_EXAMPLE_BYTES
from hlocc.fusion.per_example.lowering import lower_region
from hlocc.fusion.per_example.ops import PerExample, RoutineOp, batch_dims
from hlocc.fusion.per_example.ownership import (
    Ownership,
    is_supported,
    is_table,
    is_vote,
    within,
    without,
)
from hlocc.fusion.per_example.runs import has_limit, in_runs, stated_limit
from hlocc.fusion.per_example.sizing import team_size
from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.graph import post_order, users_of
from hlocc.ir.loop_state import changing_state
from hlocc.ir.rewrite import rewrite
from hlocc.passes.cleanup import remove_dead
from hlocc.passes.context import Context
from hlocc.passes.guarded_writes import WRITES
from hlocc.passes.rounding import mark_rounded_in
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor
from hlocc.targets import Target

_MAX_ELEMENTS = 2048  # of one example, in the array of a neighbour
_MAX_COPIED_ELEMENTS = 64  # of one example, in an array that another kernel would update in place
_MAX_NODES = 6000  # one kernel compiles on one core
_MAX_BUFFERS = 96
_MAX_SLOWDOWN = 2  # of a neighbour, since leaving it out may also cut the region in two
_MAX_LOOP_SECONDS = 0.5  # the host sees Ctrl-C only between kernels
_RUN_SECONDS = 0.02
_MIN_LOOP_BATCH = 8  # of a loop without a factorization; with fewer, a whole block serves it better


def form_regions(module: Module, context: Context) -> None:
    """Callers come first, so that a loop's body is looked at only if the loop cannot be taken whole."""
    pending, seen = [module.entry], {module.entry}
    while pending:
        computation = pending.pop()
        limits: dict[Instruction, int] = {}
        for batch in _batches(computation, context):
            matcher = _Matcher(computation, batch, context)
            matcher.replace_regions()
            limits = {x: _trips_in_a_run(x, batch, context.target) for x in matcher.unlimited} | limits
        if limits:
            rewrite(computation, lambda x: in_runs(x, limits[x]) if x in limits else None)  # noqa: B023
        for inst in computation.instructions:
            if inst.opcode in ("loop", "switch"):
                pending += [callee for callee in inst.called() if callee not in seen]
                seen.update(inst.called())


def lower_per_example(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    """The lowering of a region, or of a `RoutineOp` that is in none."""
    if isinstance(inst.op, PerExample):
        body, batch = inst.op.body, inst.op.batch
    else:
        shapes, batch = [x.shape for x in inst.operands], prod(batch_dims(inst))
        body = build.trace("alone", shapes, lambda *xs: build.pack(build.unpack(inst.with_operands(xs))))
    lowered = lower_region(body, batch)
    if not lowered or lowered[0].example_bytes > MAX_EXAMPLE_BYTES:
        raise UnsupportedError(f"{inst.location}: this {inst.opcode} does not fall into small examples")
    kernel, inputs = lowered
    if b.target.is_gpu:
        kernel = replace(kernel, team_size=team_size(kernel, b.target))
    tables = [Tensor(x.shape, x, x.op_as(ops.Constant).literal) for x in inputs[len(operands) :]]
    step = b.launch(kernel, [*operands, *tables], b.results)
    step.origins[:0] = {(x.opcode, x.location): x for x in within(body.instructions) if x.location}.values()
    return step.writes


def _takes_loops(context: Context) -> bool:
    return context.enables("loops", "loop-kernels")


def _batches(computation: Computation, context: Context) -> list[int]:
    """The numbers of examples that are worth a try, the largest first."""
    found = set()
    for inst in computation.instructions:
        if isinstance(inst.op, RoutineOp):
            found.add(prod(batch_dims(inst)))
        elif inst.opcode == "loop" and _takes_loops(context) and is_supported(inst):
            found.update(
                n for n in _loop_batches(inst, context.target) if _loop_gains(inst, n, context.target)
            )
    return sorted(found, reverse=True)


def _loop_batches(inst: Instruction, target: Target) -> set[int]:
    loop, members = inst.op_as(ops.Loop), list(within([inst]))
    voting = {x.operands[0].shape.size for x in within(loop.condition.instructions) if is_vote(x)}
    routines = [batch_dims(x) for x in members if isinstance(x.op, RoutineOp)]
    changing = changing_state(loop.body)
    carried = (inst.operands[n].dims for n in changing if n not in slice_updates(loop, changing))
    leading = max(carried, key=prod, default=())[:1]
    if routines:
        return {*voting, *leading, *accumulate(max(routines, key=prod), mul, initial=1)}
    return {n for n in (*voting, *(leading if target.is_gpu else ())) if n >= _MIN_LOOP_BATCH}


def _loop_gains(inst: Instruction, batch: int, target: Target) -> bool:
    inside, outside = seconds(inst, batch, target)
    has_routine = any(isinstance(x.op, RoutineOp) for x in within([inst]))
    slowdown = _MAX_SLOWDOWN if has_routine and not target.is_gpu else 1
    return inside <= min(outside * slowdown, _MAX_LOOP_SECONDS)


def _trips_in_a_run(loop: Instruction, batch: int, target: Target) -> int:
    assumed = max(seconds(loop, batch, target).inside, target.machine.seconds(launches=1, dependent_loads=1))
    return ceil(ASSUMED_TRIPS * _RUN_SECONDS / assumed)


def _ends_soon(inst: Instruction, batch: int, target: Target) -> bool:
    loop = inst.op_as(ops.Loop)
    runs = stated_limit(loop) / _trips_in_a_run(inst, batch, target)
    return loop.trip_count is not None or (has_limit(loop) and runs * _RUN_SECONDS <= _MAX_LOOP_SECONDS)


class _Matcher:
    """Finds the regions of one computation for one size of batch.

    A region is connected, and of one phase. The phase grows wherever a value leaves the ops that could be in
    a region, so no path leaves a region and comes back.
    """

    def __init__(self, computation: Computation, batch: int, context: Context) -> None:
        self.computation, self.batch, self.context, self.target = computation, batch, context, context.target
        self.ownership, self.users = Ownership(batch), users_of(computation)
        self.replacements: dict[Instruction, Instruction] = {}
        self.unlimited: list[Instruction] = []  # loops that would join if they had a low limit

    def replace_regions(self) -> None:
        regions = [members for members in self._components() if any(map(_is_anchor, members))]
        if regions:
            mark_rounded_in(self.computation)
        for members in regions:
            self._replace(members)
        if self.replacements:
            rewrite(self.computation, self.replacements.get)
            remove_dead(self.computation)

    def _components(self) -> list[list[Instruction]]:
        phases: dict[Instruction, int] = {}
        leaders: dict[Instruction, Instruction] = {}

        def leader(inst: Instruction) -> Instruction:
            while leaders[inst] is not inst:
                leaders[inst] = leaders[leaders[inst]]
                inst = leaders[inst]
            return inst

        for inst in self.computation.instructions:
            joins = self._joins(inst)
            steps = (phases[x] + (1 if x in leaders and not joins else 0) for x in inst.operands)
            phases[inst] = max(steps, default=0)
            if joins:
                leaders[inst] = inst
                for operand in inst.operands:
                    if operand in leaders and phases[operand] == phases[inst]:
                        leaders[leader(operand)] = inst
        components: dict[Instruction, list[Instruction]] = {}
        for inst in leaders:
            if inst.opcode != "get-tuple-element":
                components.setdefault(leader(inst), []).append(inst)
        return list(components.values())

    def _joins(self, inst: Instruction) -> bool:
        ownership = self.ownership
        if inst.opcode == "parameter" or is_table(inst) or not is_supported(inst):
            return False
        if inst.opcode == "get-tuple-element":
            return ownership.admit(inst)
        joins = (
            self._loop_joins(inst) if inst.opcode == "loop" else ownership.admit(inst) and self._gains(inst)
        )
        if not joins:
            ownership.axes.pop(inst, None)
        return joins

    def _gains(self, inst: Instruction) -> bool:
        axes = self.ownership.axes.get(inst)
        if axes is None or (not axes and self.batch > 1):
            return False
        if isinstance(inst.op, RoutineOp) and prod(batch_dims(inst)) == self.batch:
            return True
        inside, outside = seconds(inst, self.batch, self.target)
        size = prod(without(inst.shape.leaves()[0].dims, axes))
        if inst.opcode in WRITES and size > _MAX_COPIED_ELEMENTS:
            return False
        return (size <= _MAX_ELEMENTS or inst.opcode == "broadcast") and inside <= _MAX_SLOWDOWN * outside

    def _loop_joins(self, inst: Instruction) -> bool:
        if not _takes_loops(self.context) or not _loop_gains(inst, self.batch, self.target):
            return False
        if self.batch not in _loop_batches(inst, self.target) or not self.ownership.admit(inst):
            return False
        _, *inner = (has_limit(x.op) for x in within([inst]) if isinstance(x.op, ops.Loop))
        if not all(inner) or not self._ends_alike(inst, self.users) or self._is_lane_loop(inst):
            return False
        if _ends_soon(inst, self.batch, self.target):
            return True
        self.unlimited.append(inst)
        return False

    def _is_lane_loop(self, inst: Instruction) -> bool:
        return as_lane_loop(inst, inst.operands, range(len(inst.operands)), self.target) is not None

    def _ends_alike(self, inst: Instruction, users: dict[Instruction, list[Instruction]]) -> bool:
        """Whether a loop, and each within it, gives the same if every wave ends it for itself."""
        loop = inst.op_as(ops.Loop)
        for part in loop.body, loop.condition:
            inner = [x for x in part.instructions if x.opcode == "loop"]
            if not all(self._ends_alike(x, users_of(part)) for x in inner):
                return False
        if not all(isinstance(user.op, ops.GetTupleElement) for user in users[inst]):
            return False
        votes = [x for x in loop.condition.instructions if x in self.ownership.votes]
        used = {user.op_as(ops.GetTupleElement).index for user in users[inst]}
        return not votes or loop.trip_count is not None or may_leave_early(inst, votes, used, self.batch)

    def _replace(self, members: list[Instruction]) -> None:
        """Makes a region of the members, or if that is too large for a kernel, of each half."""
        anchors = list(filter(_is_anchor, members))
        if not anchors:
            return
        body, operands, outputs = self._extract(members)
        lowered = lower_region(body, self.batch) if outputs else None
        if lowered:
            kernel, inputs = lowered
            is_small = len(kernel.arrays.nodes) <= _MAX_NODES and len(inputs) + len(outputs) <= _MAX_BUFFERS
            if is_small and kernel.example_bytes <= MAX_EXAMPLE_BYTES:
                region = build.make(PerExample(body, self.batch), *operands)
                region.name, region.location = anchors[0].name, anchors[0].location
                self.replacements.update(zip(outputs, build.unpack(region)))
                return
        if len(members) > 1:
            self._replace(members[: len(members) // 2])
            self._replace(members[len(members) // 2 :])

    def _extract(
        self, members: list[Instruction]
    ) -> tuple[Computation, list[Instruction], list[Instruction]]:
        """A copy of the members as a computation, with the values that it takes and those that it gives."""
        parts = [user for x in members if x.shape.is_tuple for user in self.users[x]]
        chosen = {*members, *parts}
        inside = dict.fromkeys(x for x in self.computation.instructions if x in chosen)
        needed: dict[Instruction, None] = {}  # outside the region, where a broadcast is made again
        for inst in reversed(inside):
            leaves = (
                user not in inside or (user in needed and _is_remade(user)) for user in self.users[inst]
            )
            if inst is self.computation.root or any(leaves):
                needed[inst] = None
        outputs = [x for x in reversed(needed) if not _is_remade(x)]
        copies: dict[Instruction, Instruction] = {}
        parameters: dict[Instruction, Instruction] = {}

        def copy(inst: Instruction) -> Instruction:
            if inst not in copies:
                if inst in inside or inst in self.ownership.free:
                    copies[inst] = _cloned(inst, [copy(x) for x in inst.operands])
                else:
                    copies[inst] = parameters[inst] = build.parameter(len(parameters), inst.shape)
            return copies[inst]

        for inst in inside:
            copy(inst)
        root = build.pack([copies[x] for x in outputs])
        # The order of the program keeps lifetimes short.
        live = {*post_order([root]), *parameters.values()}
        order = [*(x for x in copies.values() if x in live), root]
        body = Computation("per_example", list(parameters.values()), root, order)
        mark_rounded_in(body)
        return body, list(parameters), outputs


def _is_anchor(inst: Instruction) -> bool:
    """Whether the op is a reason for a region. Fused kernels serve the others as well."""
    return inst.opcode == "loop" or isinstance(inst.op, RoutineOp)


def _is_remade(inst: Instruction) -> bool:
    return inst.opcode == "broadcast"


def _cloned(inst: Instruction, operands: Sequence[Instruction]) -> Instruction:
    """A copy that shares no loop's body with the original, which later passes may change."""
    copy = inst.with_operands(operands)
    if isinstance(inst.op, ops.Loop):
        copy.op = replace(inst.op, condition=_clone(inst.op.condition), body=_clone(inst.op.body))
    return copy


def _clone(computation: Computation) -> Computation:
    copies: dict[Instruction, Instruction] = {}
    for inst in computation.instructions:
        copies[inst] = _cloned(inst, [copies[x] for x in inst.operands])
    parameters = [copies[x] for x in computation.parameters]
    clone = Computation(computation.name, parameters, copies[computation.root], list(copies.values()))
    mark_rounded_in(clone)
    return clone
