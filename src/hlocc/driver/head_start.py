"""Starts the slowest kernels as soon as a pass has settled them, so that they compile while later passes run.

It is only a forecast. The plan asks for its kernels as usual, and finds these done or under way.
"""

import contextlib
from collections.abc import Iterator

from hlocc.ir import Instruction, Module
from hlocc.kernels import all_families
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import KernelSpec
from hlocc.plan.steps import Launch, Tensor
from hlocc.targets import Target
from hlocc.timings import phase
from hlocc.toolchain import KernelBatch

# By pass, the ops that no later one changes.
_SETTLED_BY = {
    "slots": ("attention", "attention-gradient"),
    "convolution": ("planned-convolution",),
    "matmul": ("matmul",),
}


class HeadStart:
    """Watches the passes. It does nothing but while it is `feeding` a batch."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._batch: KernelBatch | None = None

    @contextlib.contextmanager
    def feeding(self, batch: KernelBatch) -> Iterator[None]:
        self._batch = batch
        try:
            yield
        finally:
            self._batch = None

    def after_pass(self, name: str, module: Module) -> None:
        if self._batch:
            with phase("passes/head-start"):
                self._batch.start(_settled_kernels(name, module, self._target))

    def tick(self) -> None:
        if self._batch:
            self._batch.advance()


def _settled_kernels(pass_name: str, module: Module, target: Target) -> Iterator[KernelSpec]:
    """The kernels of the ops that this pass has just settled."""
    if opcodes := _SETTLED_BY.get(pass_name):
        for computation in module.computations():
            for inst in computation.instructions:
                if inst.opcode in opcodes:
                    yield from _kernels_of(inst, target)


def _kernels_of(inst: Instruction, target: Target) -> list[KernelSpec]:
    builder = StepBuilder(inst, [Tensor(shape, inst) for shape in inst.shape.leaves()], target)
    all_families().lowerings[inst.opcode](inst, [Tensor(x.shape, x) for x in inst.operands], builder)
    return [step.work.spec for step in builder.steps if isinstance(step.work, Launch)]
