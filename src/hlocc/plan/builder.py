"""How an op that does not fuse becomes steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlocc.ir import DType, Instruction, Literal, Shape
from hlocc.plan.spec import KernelSpec
from hlocc.plan.steps import Launch, LibraryCall, Step, Tensor
from hlocc.targets import Target


class StepBuilder:
    """Collects the steps of one instruction. `results` are new tensors of its shapes, for a step to write."""

    def __init__(self, inst: Instruction, results: list[Tensor], target: Target) -> None:
        self.inst, self.results, self.target = inst, results, target
        self.steps: list[Step] = []

    def launch(self, spec: KernelSpec, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Step:
        return self._add(Launch(spec), reads, writes)

    def call(
        self, library: str, config: dict[str, Any], reads: Sequence[Tensor], writes: Sequence[Tensor]
    ) -> Step:
        """A call of the runtime's handler of this name. `config` is JSON data."""
        return self._add(LibraryCall(library, config), reads, writes)

    def update(
        self,
        spec: KernelSpec,
        reads: Sequence[Tensor],
        bases: Sequence[Tensor],
        scratch: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """Launches a kernel that changes `bases` in place, and gives their new values."""
        updated = [Tensor(base.shape, self.inst) for base in bases]
        self.launch(spec, reads, [*updated, *scratch]).bases = dict(zip(updated, bases))
        return updated

    def scratch(self, dtype: DType, size: int) -> Tensor:
        return Tensor(Shape(dtype, (size,)), self.inst)

    def constant(self, values: "np.ndarray[Any, Any] | np.generic") -> Tensor:
        """Numbers that a kernel reads, so that launches which differ only in them share their code."""
        literal = Literal(np.asarray(values))
        return Tensor(literal.shape, self.inst, literal)

    def _add(self, work: Launch | LibraryCall, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> Step:
        self.steps.append(Step(work, list(reads), list(writes), [self.inst]))
        return self.steps[-1]


# Adds the steps of an instruction, given the tensors of its operands, and returns those of its results.
Lowering = Callable[[Instruction, list[Tensor], StepBuilder], list[Tensor]]
