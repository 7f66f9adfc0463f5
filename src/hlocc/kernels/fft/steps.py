"""The step of an `fft-lines` op."""

from typing import NamedTuple

from hlocc.ir import DType, Instruction
from hlocc.passes.context import Context
from hlocc.plan.steps import Launch, Step, StepMaker, Tensor


class FourierLines(NamedTuple):
    batch: int
    length: int
    stride: int
    dtype: DType


def _steps(inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context) -> list[Step]:
    (batch, length, stride), dtype = inst.operands[0].dims, inst.operands[0].dtype
    return [Step(Launch(FourierLines(batch, length, stride, dtype)), operands, results, [inst])]


STEP_MAKERS: dict[str, StepMaker] = {"fft-lines": _steps}
