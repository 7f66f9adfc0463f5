"""Starts the slowest kernels as soon as a pass has settled them, so that they compile while later passes run.

It is only a forecast. The plan asks for its kernels as usual, and finds these done or under way.
"""

import contextlib
from collections.abc import Hashable, Iterator

from hlocc.ir import Computation, Instruction, Module
from hlocc.kernels import all_families
from hlocc.passes.cleanup import structure_of
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import KernelSpec
from hlocc.plan.steps import Launch, Plan, Step, Tensor
from hlocc.targets import Target
from hlocc.timings import phase
from hlocc.toolchain import KernelBatch

# By pass, the ops that no later one changes.
_SETTLED_BY = {
    "recurrences": ("recurrence",),
    "slots": ("attention", "attention-gradient"),
    "convolution": ("planned-convolution",),
    "matmul": ("matmul",),
}
_FIRST_TO_KEEP_KERNELS = "assign-buffers"  # of the passes on the plan


class Forecast:
    """Watches the passes. It does nothing but while it is `feeding` a batch."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._batch: KernelBatch | None = None
        self._seen: set[Hashable] = set()

    @contextlib.contextmanager
    def feeding(self, batch: KernelBatch) -> Iterator[None]:
        self._batch = batch
        try:
            yield
        finally:
            self._batch = None

    def after_pass(self, name: str, module: Module) -> None:
        if self._batch and (opcodes := _SETTLED_BY.get(name)):
            with phase("passes/head-start"):
                for computation in module.computations():
                    for inst in [inst for inst in computation.instructions if inst.opcode in opcodes]:
                        self.settle(inst)
        self.tick()

    def before_plan_pass(self, name: str, plan: Plan) -> None:
        if self._batch and name == _FIRST_TO_KEEP_KERNELS:
            with phase("plan/head-start"):
                self._batch.start(spec for part in plan.walk() for spec in _launched(part.steps))
        self.tick()

    def settle(self, inst: Instruction) -> None:
        if self._batch and (outline := _outline(inst)) not in self._seen:
            self._seen.add(outline)
            self._batch.start(_kernels_of(inst, self._target))
        self.tick()

    def tick(self) -> None:
        if self._batch:
            self._batch.advance()


def _outline(inst: Instruction) -> Hashable:
    """What an op shares with its like in other layers. It is quicker to find than the kernels."""
    attributes = (structure_of(x) if isinstance(x, Computation) else x for x in vars(inst.op).values())
    return inst.opcode, inst.shape, *attributes


def _kernels_of(inst: Instruction, target: Target) -> list[KernelSpec]:
    builder = StepBuilder(inst, [Tensor(shape, inst) for shape in inst.shape.leaves()], target)
    all_families().lowerings[inst.opcode](inst, [Tensor(x.shape, x) for x in inst.operands], builder)
    return _launched(builder.steps)


def _launched(steps: list[Step]) -> list[KernelSpec]:
    return [step.work.spec for step in steps if isinstance(step.work, Launch)]
