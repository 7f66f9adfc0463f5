"""Turns loops and switches over small state into persistent kernels, which saves launches and trips to the host."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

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
_MAX_STEPS = 96


def form_persistent_kernels(plan: Plan, target: Target, in_loop: bool = False) -> None:
    """Takes the outermost loops and switches that gain by it. Within a loop they take their small neighbours along."""
    uses = Counter(value.buffer for value in _tensors(plan.steps) + plan.parameters + plan.results)
    steps = []
    for stretch in _stretches(plan.steps, target) if in_loop else ([step] for step in plan.steps):
        has_control_flow = any(step.plans for step in stretch)
        if len(stretch) > 1 and has_control_flow and (kernel := _as_kernel(_as_one(stretch, uses), target)):
            steps.append(kernel)
            continue
        for step in stretch:
            kernel = _as_kernel(step, target) if step.plans else None
            steps.append(kernel or step)
            for inner in () if kernel else step.plans:
                form_persistent_kernels(inner, target, in_loop or isinstance(step.work, Loop))
    plan.steps = steps


def _stretches(steps: list[Step], target: Target) -> Iterator[list[Step]]:
    """Cuts the steps into runs of those that gain in one block. Any other step is a run by itself."""
    for gains, run in groupby(steps, lambda step: _gains(step, target)):
        stretch: list[Step] = []
        count = 0
        for step in run:
            count += len(_steps_in(step))
            if stretch and (not gains or count >= _MAX_STEPS):
                yield stretch
                stretch, count = [], len(_steps_in(step))
            stretch.append(step)
        yield stretch


def _tensors(steps: list[Step]) -> list[Tensor]:
    return [value for step in steps for value in step.inputs() + step.writes]


def _as_one(stretch: list[Step], uses: Counter[Buffer]) -> Step:
    """The steps as a loop of one trip. It writes the buffers that the rest of their plan `uses` too."""
    own = Counter(value.buffer for value in _tensors(stretch))
    written = {value.buffer: value for step in stretch for value in step.writes}
    reads = [*{value.buffer: value for value in _tensors(stretch) if value.buffer not in written}.values()]
    writes = [x for buffer, x in written.items() if not buffer.is_scratch or uses[buffer] > own[buffer]]
    once = Loop(Plan([], [], []), Plan(reads, stretch, writes), 1)
    return Step(once, reads, writes, [origin for step in stretch for origin in step.origins])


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


def _gains(step: Step, target: Target) -> bool:
    steps = _steps_in(step)
    if len(steps) > _MAX_STEPS or not all(s.plans or kernel_of(s) for s in steps):
        return False
    saving = _saving(step, target)
    return saving is not None and saving >= 0


def _as_kernel(step: Step, target: Target) -> Step | None:
    if not _gains(step, target):
        return None
    steps = _steps_in(step)
    # Beside the loop's state, it has constants, and temporaries that share one workspace.
    outer = {value.buffer: value for value in step.arguments}
    used = [value for s in steps if not s.plans for value in s.arguments]
    used += [s.reads[0] for s in steps if isinstance(s.work, Switch)]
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
    assert isinstance(step.work, Loop | Switch)
    return replace(
        step,
        work=Launch(spec, step.work),
        reads=[*reads.values()],
        writes=[*writes.values()],
        origins=origins,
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
