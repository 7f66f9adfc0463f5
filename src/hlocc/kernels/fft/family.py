"""What the pipeline takes from this family."""

from hlocc.ir import Instruction
from hlocc.kernels import Family
from hlocc.kernels.fft.cpu import CpuFft
from hlocc.kernels.fft.expand import expand_fft
from hlocc.kernels.fft.gpu import GpuFft
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor


def _lower_lines(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    (batch, length, stride), dtype = inst.operands[0].dims, inst.operands[0].dtype
    spec = GpuFft(batch, length, stride) if b.target.is_gpu else CpuFft(batch, length, stride, dtype)
    return b.launch(spec, operands, b.results).writes


FAMILY = Family(lowerings={"fft-lines": _lower_lines}, expansions={"fft": expand_fft})
