"""Turns a computation of core ops into steps."""

from collections.abc import Callable, Mapping

from hlocc.errors import UnsupportedError
from hlocc.fusion.cost import REDUCTIONS, WIDEST_CONCATENATE, Storage, behind_reshapes, has_index_map
from hlocc.fusion.grouping import Grouping
from hlocc.fusion.lane_loops import LaneLoop, as_lane_loop
from hlocc.fusion.long_loops import split_long_loops
from hlocc.fusion.repeats import StageLowerer
from hlocc.fusion.stages import Stage
from hlocc.fusion.wide_switches import load_differing_constants
from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.rewrite import rewrite
from hlocc.loops.elements import is_generated
from hlocc.passes.context import Context
from hlocc.passes.guarded_writes import WRITES
from hlocc.passes.loops.stacks import overwritten_state
from hlocc.passes.rounding import mark_rounded_values
from hlocc.plan.barriers import barrier_sources
from hlocc.plan.builder import Lowering, StepBuilder
from hlocc.plan.steps import Barrier, Launch, Loop, Plan, Step, Switch, Tensor


def fuse(module: Module, context: Context, lowerings: Mapping[str, Lowering]) -> Plan:
    """Groups the ops that fuse into kernels, and gives each other op to its entry in `lowerings`."""
    mark_rounded_values(module)
    plan = _Planner(module.entry, module.donations, context, lowerings).plan()
    plan.expendable = module.expendable
    return plan


class _Planner:
    """Plans one computation, which may overwrite its donated parameters."""

    def __init__(
        self,
        computation: Computation,
        donations: dict[int, int],
        context: Context,
        lowerings: Mapping[str, Lowering],
    ) -> None:
        self.computation, self.donations = computation, donations
        self.context, self.target, self.lowerings = context, context.target, lowerings
        self.makes_loop_kernels = context.enables("loops", "loop-kernels")
        if computation.has("concatenate") and any(map(_is_too_wide, computation.instructions)):
            rewrite(computation, _as_tree)
        if self.makes_loop_kernels:
            split_long_loops(computation, self.target)
        read_only = {p for number, p in enumerate(computation.parameters) if number not in donations}
        self.storage = Storage(computation, self.target, read_only)
        self.stages = StageLowerer(self.target)
        self.groups = context.enables("grouping")
        self.grouping = Grouping(self.target, context.enables("interleaving"))
        self.values: dict[Instruction, list[Tensor]] = {}

    def plan(self) -> Plan:
        for inst in self.computation.instructions:
            if inst in self.storage.stored and inst.opcode != "tuple":
                self.values[inst] = self._compute(inst)
                self.context.head_start.tick()
        results = [self._value(result) for result in self.computation.results]
        parameters = [self._value(parameter) for parameter in self.computation.parameters]
        return Plan(parameters, self.grouping.steps(results), results, self.donations)

    def _inner(self, computation: Computation, donations: dict[int, int]) -> Plan:
        return _Planner(computation, donations, self.context, self.lowerings).plan()

    def _value(self, inst: Instruction) -> Tensor:
        return self.values[behind_reshapes(inst)][0]

    def _to_overwrite(self, inst: Instruction) -> Tensor:
        """Zeros and the like are written afresh for each update, which is cheaper than copying them."""
        return self._compute(behind_reshapes(inst))[0] if is_generated(inst) else self._value(inst)

    def _starts(self, loop: Instruction) -> list[Tensor]:
        """A stacked result that the loop fills needs no first value."""
        filled = overwritten_state(loop)
        return [
            Tensor(x.shape, x, is_undefined=True) if n in filled else self._to_overwrite(x)
            for n, x in enumerate(loop.operands)
        ]

    def _compute(self, inst: Instruction) -> list[Tensor]:
        """Adds the steps of an instruction, and returns the tensors of its results."""
        op = inst.op
        if isinstance(op, ops.GetTupleElement):
            return [self.values[inst.operands[0]][op.index]]
        if isinstance(op, ops.Constant):
            return [Tensor(inst.shape, inst, op.literal)]
        results = [Tensor(shape, inst) for shape in inst.shape.leaves()]
        if isinstance(op, ops.Parameter) or not (inst.shape.nbytes or inst.has_side_effect()):
            return results
        if inst in self.storage.in_place or has_index_map(inst) or inst.opcode in REDUCTIONS:
            return self._fused(inst, results)
        if isinstance(op, ops.Loop):
            return self._counted_loop_kernel(inst, results) or self._loop(inst, results)
        if isinstance(op, ops.Switch):
            return self._switch(inst, results)
        if isinstance(op, ops.Barrier):
            self.grouping.add_step(Step(Barrier(), [*map(self._value, inst.operands)], results, [inst]))
            return results
        if inst.opcode not in self.lowerings:
            raise UnsupportedError(f"{inst.location}: the op {inst.opcode} is not supported")
        builder = StepBuilder(inst, results, self.target)
        results = self.lowerings[inst.opcode](inst, [*map(self._value, inst.operands)], builder)
        # Ops of the input may have become an epilogue, and reports give their source lines too.
        epilogue: Computation | None = getattr(op, "epilogue", None)
        for step in builder.steps:
            step.origins[:0] = [x for x in epilogue.instructions if x.location] if epilogue else []
            self.grouping.add_step(step)
        return results

    def _fused(self, inst: Instruction, results: list[Tensor]) -> list[Tensor]:
        in_place = inst in self.storage.in_place
        if in_place and inst.operands[2 if inst.opcode == "scatter" else 1].shape.size == 0:
            return [self._value(inst.operands[0])]
        kind, body, operands, computed = self.stages.lower(
            inst, self.storage.stored, in_place=in_place, normalizes=inst in self.storage.norms
        )
        inputs = [self._value(operand) for operand in operands]
        bases = [self._to_overwrite(inst.operands[0])] if in_place else []
        is_apart = inst in self.storage.tiled or (in_place and not self.storage.has_base_to_itself(inst))
        fuses = self.groups and not is_apart
        self.grouping.add_stage(Stage(inst, kind, body, inputs, results, bases, fuses, computed))
        return results

    def _counted_loop_kernel(self, inst: Instruction, results: list[Tensor]) -> list[Tensor] | None:
        if inst.op_as(ops.Loop).trip_count is None or not self.makes_loop_kernels:
            return None
        used = {user.op_as(ops.GetTupleElement).index for user in self.storage.users[inst]}
        if not (found := as_lane_loop(inst, inst.operands, used, self.target)):
            return None
        step = _loop_kernel_step(inst, found, self._value, results)
        starts = self._starts(inst)
        step.bases = {results[n]: starts[n] for n in found.updated}
        self.grouping.add_step(step)
        return [results[n] if n in found.writes else self._value(x) for n, x in enumerate(inst.operands)]

    def _uncounted_loop_kernel(self, inst: Instruction) -> Plan | None:
        """For a loop without a trip count, a body that takes many steps in one kernel."""
        if inst.op_as(ops.Loop).trip_count is not None or not self.makes_loop_kernels:
            return None
        given = [build.parameter(number, x.shape) for number, x in enumerate(inst.operands)]
        if not (found := as_lane_loop(inst, given, range(len(given)), self.target)):
            return None
        before = [Tensor(x.shape, inst) for x in given]
        after = [Tensor(x.shape, inst) if n in found.writes else before[n] for n, x in enumerate(given)]
        step = _loop_kernel_step(inst, found, lambda x: before[x.op_as(ops.Parameter).number], after)
        step.bases = {after[n]: before[n] for n in found.updated}
        if self.target.is_gpu:  # on the CPU a lane may run twice
            step.overwrites = {after[n]: [before[n]] for n in found.private}
        return Plan(before, [step], after)

    def _loop(self, inst: Instruction, results: list[Tensor]) -> list[Tensor]:
        """State that the body leaves as it is is read where it lies; the rest is updated in place."""
        op, starts = inst.op_as(ops.Loop), self._starts(inst)
        in_place = {n: n for n in range(len(starts))}
        condition = self._inner(op.condition, in_place)
        body = self._uncounted_loop_kernel(inst) or self._inner(op.body, in_place)
        sources = barrier_sources(body)
        carried = {
            n: n for n, new in enumerate(body.results) if sources.get(new, new) is not body.parameters[n]
        }
        condition.donations, body.donations = {}, carried
        bases = {results[n]: starts[n] for n in carried}
        reads = [start for n, start in enumerate(starts) if n not in carried]
        work = Loop(condition, body, op.trip_count)
        self.grouping.add_step(
            Step(work, reads, list(bases), [inst], bases, has_side_effect=inst.has_side_effect())
        )
        return [results[n] if n in carried else start for n, start in enumerate(starts)]

    def _switch(self, inst: Instruction, results: list[Tensor]) -> list[Tensor]:
        """A result that branches hand on or update starts as the operand, in its memory if that is free."""
        (selector, *operands), branches = inst.operands, inst.op_as(ops.Switch).branches
        donations: dict[int, int] = {}
        for result in range(len(results)):
            sources = [_source(branch.results[result]) for branch in branches]
            number = next((n for n in sources if n is not None and n not in donations), None)
            if number is None:
                continue
            # A branch that makes the result afresh would gain nothing from a copy of the operand.
            if behind_reshapes(operands[number]) not in self.storage.read_only or set(sources) == {number}:
                donations[number] = result
        load_differing_constants(branches)
        work = Switch([self._inner(branch, donations) for branch in branches])
        reads = [
            self._value(selector),
            *(self._value(x) for n, x in enumerate(operands) if n not in donations),
        ]
        bases = {results[donations[n]]: self._to_overwrite(operands[n]) for n in sorted(donations)}
        self.grouping.add_step(
            Step(work, reads, results, [inst], bases, has_side_effect=inst.has_side_effect())
        )
        return results


def _is_too_wide(inst: Instruction) -> bool:
    return inst.opcode == "concatenate" and len(inst.operands) > WIDEST_CONCATENATE


def _as_tree(inst: Instruction) -> Instruction | None:
    """A kernel takes only so many arguments, so many pieces are joined a few at a time."""
    if not _is_too_wide(inst):
        return None
    firsts = range(0, len(inst.operands), WIDEST_CONCATENATE)
    return build.make(
        inst.op, *(build.make(inst.op, *inst.operands[n : n + WIDEST_CONCATENATE]) for n in firsts)
    )


def _loop_kernel_step(
    inst: Instruction, found: LaneLoop, value_of: Callable[[Instruction], Tensor], results: list[Tensor]
) -> Step:
    reads = [
        Tensor(x.shape, x, x.op.literal) if isinstance(x.op, ops.Constant) else value_of(x)
        for x in found.reads
    ]
    return Step(Launch(found.kernel), reads, [results[n] for n in found.writes], [*found.computed, inst])


def _source(value: Instruction) -> int | None:
    """The number of the parameter that `value` is, or that it can be made of in place."""
    while not isinstance(value.op, ops.Parameter):
        maker, index = (
            (value.operands[0], value.op.index) if isinstance(value.op, ops.GetTupleElement) else (value, 0)
        )
        if maker.opcode in ("reshape", *WRITES):
            value = maker.operands[0]
        elif isinstance(maker.op, ops.Loop | ops.Barrier):
            value = maker.operands[index]
        elif isinstance(maker.op, ops.Switch):
            sources = (_source(branch.results[index]) for branch in maker.op.branches)
            if (number := next((n for n in sources if n is not None), None)) is None:
                return None
            value = maker.operands[1 + number]
        else:
            return None
    return value.op.number
