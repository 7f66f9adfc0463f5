"""The counter behind `rng`. It lies among a program's constants, of which each loaded program has its own copy."""

from dataclasses import dataclass

import numpy as np

from hlocc.dsl import KernelBuilder, atomic_add
from hlocc.ir import Instruction
from hlocc.ir.dtypes import U64
from hlocc.ir.ops import FIRST_RANDOM_STATE, RngGetAndUpdateState
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Tensor


@dataclass(frozen=True)
class AdvanceRandomState(LlvmKernel):
    """Writes the state as it was, and advances the counter: atomically, since threads may run one program at once."""

    delta: int

    def build(self, k: KernelBuilder) -> None:
        state, counter = k.arguments(reads=[], writes=[U64, U64])
        with k.items(1, work=1):
            state[0] = atomic_add(counter, k.constant(self.delta, U64))
            state[1] = 0


def lower_random_state(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    counter = b.constant(np.uint64(FIRST_RANDOM_STATE))
    counter.outlives_run = True
    spec = AdvanceRandomState(inst.op_as(RngGetAndUpdateState).delta)
    b.launch(spec, [], [*b.results, counter]).has_side_effect = True
    return b.results
