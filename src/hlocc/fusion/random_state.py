"""The counter behind `rng`. It lies among a program's constants, of which each loaded program has its own copy."""

from dataclasses import dataclass

import numpy as np

from hlocc.fusion.steps import Launch, Step, StepMaker, Value
from hlocc.ir import Instruction, Literal
from hlocc.ir.ops import FIRST_RANDOM_STATE
from hlocc.passes.context import Context


@dataclass(frozen=True)
class Advance:
    """Writes the state as it was, and then the counter."""

    delta: int


def _advance(inst: Instruction, operands: list[Value], results: list[Value], context: Context) -> list[Step]:
    start = Literal(np.uint64(FIRST_RANDOM_STATE))
    counter = Value(start.shape, inst, start, outlives_run=True)
    return [Step(Launch(Advance(inst.attrs["delta"])), [], [*results, counter], [inst], has_side_effect=True)]


STEP_MAKERS: dict[str, StepMaker] = {"rng-get-and-update-state": _advance}
