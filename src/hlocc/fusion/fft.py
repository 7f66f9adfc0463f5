"""The step of an `fft-lines` op."""

from typing import NamedTuple

from hlocc.fusion.steps import Launch, Step, StepMaker, Value
from hlocc.ir import Instruction
from hlocc.passes.context import Context


class FourierLines(NamedTuple):
    batch: int
    length: int
    stride: int


def _steps(inst: Instruction, operands: list[Value], results: list[Value], context: Context) -> list[Step]:
    return [Step(Launch(FourierLines(*inst.operands[0].dims)), operands, results, [inst])]


STEP_MAKERS: dict[str, StepMaker] = {"fft-lines": _steps}
