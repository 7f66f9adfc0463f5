"""Turns a computation of core ops into steps."""

from collections.abc import Callable, Mapping

from hlocc.errors import UnsupportedError
from hlocc.fusion.barriers import dissolve_barriers
from hlocc.fusion.batching import batch_launches
from hlocc.fusion.cost import REDUCTIONS, WIDEST_CONCATENATE, Storage, behind_reshapes, has_index_map
from hlocc.fusion.grouping import Grouping
from hlocc.fusion.lane_loops import LaneLoop, as_lane_loop
from hlocc.fusion.long_loops import split_long_loops
from hlocc.fusion.stages import Stage, lower
from hlocc.fusion.wide_switches import load_differing_constants
from hlocc.ir import Computation, Instruction, Module, build
from hlocc.ir.rewrite import rewrite
from hlocc.loops.elements import Elements, is_generated
from hlocc.passes.context import Context
from hlocc.passes.guarded_writes import WRITES
from hlocc.passes.rounding import mark_rounded_values
from hlocc.plan.builder import Lowering, StepBuilder
from hlocc.plan.steps import Barrier, Launch, Loop, Plan, Step, StepMaker, Switch, Tensor


def fuse(module: Module, context: Context, lowerings: Mapping[str, Lowering]) -> Plan:
    mark_rounded_values(module)
    kept = {p for number, p in enumerate(module.entry.parameters) if number not in module.donations}
    entry = plan(module.entry, context, lowerings, kept)
    entry.allows_resident_loops = context.target.is_gpu and "loops" not in context.options.disable_passes
    entry.allows_bundles = context.target.is_gpu
    return entry


def plan(
    computation: Computation, context: Context, lowerings: Mapping[str, Lowering], read_only: set[Instruction]
) -> Plan:
    if any(
        len(inst.operands) > WIDEST_CONCATENATE
        for inst in computation.instructions
        if inst.opcode == "concatenate"
    ):
        rewrite(computation, _as_tree)
    if "loops" not in context.options.disable_passes:
        split_long_loops(computation, context.target)
    planner = _Planner(Storage(computation, context.target, read_only), context, lowerings)
    for inst in computation.instructions:
        if inst in planner.storage.stored and inst.opcode != "tuple":
            planner.values[inst] = planner.compute(inst)
    results = [planner.value_of(result) for result in computation.results]
    steps = batch_launches(planner.grouping.steps(results), results)
    planned = Plan([planner.value_of(parameter) for parameter in computation.parameters], steps, results)
    dissolve_barriers(planned)
    return planned


def _as_tree(inst: Instruction) -> Instruction | None:
    """A kernel takes only so many arguments, so many pieces are joined a few at a time."""
    if inst.opcode != "concatenate" or len(inst.operands) <= WIDEST_CONCATENATE:
        return None
    runs = (
        inst.operands[first : first + WIDEST_CONCATENATE]
        for first in range(0, len(inst.operands), WIDEST_CONCATENATE)
    )
    return build.make(
        "concatenate", *(build.make("concatenate", *run, **inst.attrs) for run in runs), **inst.attrs
    )


class _Planner:
    def __init__(self, storage: Storage, context: Context, lowerings: Mapping[str, Lowering]) -> None:
        self.storage, self.context, self.lowerings = storage, context, lowerings
        self.grouping = Grouping(context.target)
        self.values: dict[Instruction, list[Tensor]] = {}

    def value_of(self, inst: Instruction) -> Tensor:
        return self.values[behind_reshapes(inst)][0]

    def compute(self, inst: Instruction) -> list[Tensor]:
        if inst.opcode == "get-tuple-element":
            return [self.values[inst.operands[0]][inst.attrs["index"]]]
        outputs = [Tensor(shape, inst, inst.attrs.get("literal")) for shape in inst.shape.leaves()]
        if inst.opcode in ("parameter", "constant") or not (inst.shape.nbytes or inst.has_side_effect()):
            return outputs
        in_place = inst in self.storage.in_place
        if in_place and inst.operands[1 + (inst.opcode == "scatter")].shape.size == 0:
            return [self.value_of(inst.operands[0])]
        if in_place or has_index_map(inst) or inst.opcode in REDUCTIONS:
            elements = Elements(self.storage.stored)
            body = lower(elements, inst, in_place)
            inputs = [self.value_of(operand) for operand in elements.inputs]
            bases = [self._to_overwrite(inst.operands[0])] if in_place else []
            fuses = not in_place or self.storage.has_base_to_itself(inst)
            self.grouping.add_stage(
                Stage(inst, body, inputs, outputs, bases, fuses, list(elements.computed.values()))
            )
        elif inst.opcode == "loop" and (step := self._counted_lane_loop(inst, outputs)):
            self.grouping.add_step(step)
        elif inst.opcode == "switch":
            self.grouping.add_step(self._switch(inst, outputs))
        elif inst.opcode in self.lowerings:
            builder = StepBuilder(inst, outputs, self.context.target)
            outputs = self.lowerings[inst.opcode](inst, [self.value_of(x) for x in inst.operands], builder)
            for step in builder.steps:
                step.origins[:0] = _absorbed(inst)
                self.grouping.add_step(step)
        elif inst.opcode in STEP_MAKERS:
            operands = map(self._to_overwrite if inst.opcode == "loop" else self.value_of, inst.operands)
            for step in STEP_MAKERS[inst.opcode](inst, list(operands), outputs, self):
                step.origins[:0] = _absorbed(inst)
                self.grouping.add_step(step)
        else:
            raise UnsupportedError(f"{inst.location}: the op {inst.opcode} is not supported")
        return outputs

    def _counted_lane_loop(self, inst: Instruction, results: list[Tensor]) -> Step | None:
        if inst.attrs["trip_count"] is None or "loops" in self.context.options.disable_passes:
            return None
        used = {user.attrs["index"] for user in self.storage.users[inst]}
        if not (found := as_lane_loop(inst, inst.operands, used, self.context.target)):
            return None
        step = _lane_step(inst, found, self.value_of, results)
        step.bases = {results[n]: self._to_overwrite(inst.operands[n]) for n in found.updated}
        results[:] = [
            results[n] if n in found.writes else self.value_of(x) for n, x in enumerate(inst.operands)
        ]
        return step

    def _switch(self, inst: Instruction, results: list[Tensor]) -> Step:
        """A result that branches hand on or update starts as the operand, in its memory if that is free."""
        selector, *operands = inst.operands
        updated: list[int | None] = [None] * len(operands)
        for result in range(len(results)):
            sources = [_source(branch.results[result]) for branch in inst.attrs["branches"]]
            number = next((n for n in sources if n is not None and updated[n] is None), None)
            if number is None:
                continue
            # A branch that makes the result afresh would gain nothing from a copy of the operand.
            is_free = behind_reshapes(operands[number]) not in self.storage.read_only
            if is_free or set(sources) == {number}:
                updated[number] = result
        load_differing_constants(inst.attrs["branches"])
        branches = [
            plan(
                branch,
                self.context,
                self.lowerings,
                {p for p, result in zip(branch.parameters, updated) if result is None},
            )
            for branch in inst.attrs["branches"]
        ]
        reads = [selector, *(x for x, result in zip(operands, updated) if result is None)]
        return Step(
            Switch(branches, updated),
            [self.value_of(x) for x in reads],
            results,
            [inst],
            {results[n]: self._to_overwrite(x) for x, n in zip(operands, updated) if n is not None},
            has_side_effect=inst.has_side_effect(),
        )

    def _to_overwrite(self, inst: Instruction) -> Tensor:
        """Zeros and the like are written afresh for each update, which is cheaper than copying them."""
        return self.compute(behind_reshapes(inst))[0] if is_generated(inst) else self.value_of(inst)


def _lane_step(
    inst: Instruction, found: LaneLoop, value_of: Callable[[Instruction], Tensor], results: list[Tensor]
) -> Step:
    reads = [
        Tensor(x.shape, x, x.attrs["literal"]) if x.opcode == "constant" else value_of(x) for x in found.reads
    ]
    return Step(Launch(found.kernel), reads, [results[n] for n in found.writes], [*found.computed, inst])


def _many_steps(inst: Instruction, context: Context) -> Plan | None:
    """For a loop without a trip count, a body that takes many steps in one kernel."""
    if inst.attrs["trip_count"] is not None or "loops" in context.options.disable_passes:
        return None
    given = [build.parameter(number, x.shape) for number, x in enumerate(inst.operands)]
    if not (found := as_lane_loop(inst, given, range(len(given)), context.target)):
        return None
    before = [Tensor(x.shape, inst) for x in given]
    after = [Tensor(x.shape, inst) if n in found.writes else before[n] for n, x in enumerate(given)]
    step = _lane_step(inst, found, lambda x: before[x.attrs["number"]], after)
    step.bases = {after[n]: before[n] for n in found.updated}
    if context.target.is_gpu:  # on the CPU a lane may run twice
        step.overwrites = {after[n]: [before[n]] for n in found.private}
    return Plan(before, [step], after)


def _absorbed(inst: Instruction) -> list[Instruction]:
    """The ops of the input that became an epilogue, so that reports give their source lines too."""
    epilogue = inst.attrs.get("epilogue")
    return [x for x in epilogue.instructions if x.location] if epilogue else []


def _loop(inst: Instruction, operands: list[Tensor], results: list[Tensor], planner: _Planner) -> list[Step]:
    """State that the body leaves as it is is read where it lies; the rest is updated in place."""
    context = planner.context
    condition = plan(inst.attrs["condition"], context, planner.lowerings, set())
    body = _many_steps(inst, context) or plan(inst.attrs["body"], context, planner.lowerings, set())
    changes = [before is not after for before, after in zip(body.parameters, body.results)]
    bases = {result: start for result, start, changed in zip(results, operands, changes) if changed}
    reads = [start for start, changed in zip(operands, changes) if not changed]
    results[:] = [result if changed else start for result, start, changed in zip(results, operands, changes)]
    work = Loop(condition, body, inst.attrs["trip_count"])
    return [Step(work, reads, list(bases), [inst], bases, has_side_effect=inst.has_side_effect())]


def _source(value: Instruction) -> int | None:
    """The number of the parameter that `value` is, or that it can be made of in place."""
    while value.opcode != "parameter":
        maker = value.operands[0] if value.opcode == "get-tuple-element" else value
        if maker.opcode in ("reshape", *WRITES):
            value = maker.operands[0]
        elif maker.opcode in ("loop", "barrier"):
            value = maker.operands[value.attrs["index"]]
        elif maker.opcode == "switch":
            sources = (_source(branch.results[value.attrs["index"]]) for branch in maker.attrs["branches"])
            if (number := next((n for n in sources if n is not None), None)) is None:
                return None
            value = maker.operands[1 + number]
        else:
            return None
    return value.attrs["number"]


def _barrier(
    inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context
) -> list[Step]:
    return [Step(Barrier(), operands, results, [inst])]


STEP_MAKERS: dict[str, StepMaker] = {"loop": _loop, "barrier": _barrier}
