"""Turns each loop over small state into a persistent kernel, which saves its launches and trips to the host."""

from dataclasses import replace

from hlocc.ir import Shape
from hlocc.ir.dtypes import PRED, U8
from hlocc.plan.composite import Call, Choose, CompositeKernel, Parallel, Repeat, Sequence, Tree
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Buffer, Launch, Loop, Plan, Step, Switch, Tensor
from hlocc.schedule.bufferize import kernel_of
from hlocc.schedule.cost import launches_worth, round_trip_worth
from hlocc.schedule.heap import pack, packed_size, scratch_lifetimes
from hlocc.targets import Target

_MAX_ARGUMENTS = 96  # each holds registers for the whole loop
_MAX_STEPS = 64


def form_persistent_kernels(plan: Plan, target: Target) -> None:
    """Takes the outermost loops that gain by it."""
    for number, step in enumerate(plan.steps):
        if isinstance(step.work, Loop) and (kernel := _as_kernel(step, step.work, target)):
            plan.steps[number] = kernel
        else:
            for inner in step.plans:
                form_persistent_kernels(inner, target)


def _steps_in(step: Step) -> list[Step]:
    return [step, *(found for plan in step.plans for inner in plan.steps for found in _steps_in(inner))]


def _saving(step: Step, target: Target) -> float | None:
    """The launches' worth of time that one pass over a step saves in one block. None if a loop in it loses."""
    if not step.plans:
        kernel = kernel_of(step)
        return 1 - launches_worth(step, kernel, target) if kernel else None
    savings = [_saving(inner, target) for plan in step.plans for inner in plan.steps]
    is_counted = isinstance(step.work, Loop) and step.work.trip_count is not None
    total = sum(filter(None, savings)) + (0 if is_counted else round_trip_worth(target))
    return None if None in savings or (isinstance(step.work, Loop) and total < 0) else total


def _as_kernel(step: Step, loop: Loop, target: Target) -> Step | None:
    steps = _steps_in(step)
    if (
        len(steps) > _MAX_STEPS
        or not all(s.plans or kernel_of(s) for s in steps)
        or _saving(step, target) is None
    ):
        return None
    # Beside the loop's state, it has constants, and temporaries that share one workspace.
    outer = {value.buffer: value for value in step.arguments}
    used = [value for s in steps[1:] for value in (s.reads[:1] if s.plans else s.arguments)]
    used += [
        s.work.condition.results[0] for s in steps if isinstance(s.work, Loop) and s.work.trip_count is None
    ]
    lifetimes = {buffer: life for buffer, life in scratch_lifetimes([step]).items() if buffer not in outer}
    offsets = pack(lifetimes)
    writes = {value.buffer: value for value in [*step.writes, *(x for x in used if x.outlives_run)]}
    if size := packed_size(offsets):
        workspace = Tensor(Shape(U8, (size,)), step.origins[-1], buffer=Buffer(size))
        writes[workspace.buffer] = workspace
    given = (value for value in used if value.buffer not in writes and value.buffer not in offsets)
    # An inner loop's unchanging state may be a constant, under the name of its body's parameter.
    sources = {value.buffer: value for s in steps for value in s.reads if value.literal} | outer
    reads = {value.buffer: sources.get(value.buffer, value) for value in given}
    count = len(reads) + len(writes)
    if count > _MAX_ARGUMENTS:
        return None
    builder = _TreeBuilder([*reads, *writes, *offsets])
    root = builder.tree(step)
    # Threads read what others wrote, so no argument promises anything.
    spec = CompositeKernel(
        tuple(builder.kernels), root, len(reads), len(writes), tuple(range(count)), tuple(offsets.values())
    )
    origins = [origin for s in steps if not s.plans for origin in s.origins]
    return replace(
        step, work=Launch(spec, loop), reads=[*reads.values()], writes=[*writes.values()], origins=origins
    )


class _TreeBuilder:
    def __init__(self, arguments: list[Buffer]) -> None:
        self._numbers = {buffer: number for number, buffer in enumerate(arguments)}
        self.kernels: dict[LlvmKernel, int] = {}

    def tree(self, step: Step) -> Tree:
        match step.work:
            case Loop(_, body, int(trip_count)):
                return Repeat(self._sequence(body), trip_count)
            case Loop(condition, body):
                predicate = self._numbers[condition.results[0].buffer]
                return Repeat(self._sequence(body), condition=self._sequence(condition), predicate=predicate)
            case Switch(branches):
                selector = step.reads[0]
                sequences = tuple(map(self._sequence, branches))
                return Choose(self._numbers[selector.buffer], selector.shape.dtype is PRED, sequences)
            case Launch(CompositeKernel(kernels, Parallel(calls))):
                own = step.arguments
                return Parallel(
                    tuple(self._call(kernels[c.kernel], [own[n] for n in c.arguments]) for c in calls)
                )
        kernel = kernel_of(step)
        assert kernel
        return Parallel((self._call(kernel, step.arguments),))

    def _sequence(self, plan: Plan) -> Sequence:
        return Sequence(tuple(map(self.tree, plan.steps)))

    def _call(self, kernel: LlvmKernel, arguments: list[Tensor]) -> Call:
        number = self.kernels.setdefault(kernel, len(self.kernels))
        return Call(number, tuple(self._numbers[value.buffer] for value in arguments))
