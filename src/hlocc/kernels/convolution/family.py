"""What the pipeline takes from this family."""

from hlocc.ir import Instruction
from hlocc.ir.convolution import Algorithm
from hlocc.ir.dtypes import U8
from hlocc.kernels import Family
from hlocc.kernels.convolution.cpu import cpu_kernel
from hlocc.kernels.convolution.depthwise import DepthwiseConvolution
from hlocc.kernels.convolution.implicit_gemm import Extra, ImplicitGemm
from hlocc.kernels.convolution.op import CpuPlan, DepthwisePlan, ImplicitGemmPlan, PlannedConvolution
from hlocc.kernels.convolution.select.library import LIBRARY
from hlocc.loops.elements import scalar_function
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor


def lower_convolution(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(PlannedConvolution)
    match plan := op.plan:
        case Algorithm():
            scratch = [b.scratch(U8, plan.scratch_bytes)] if plan.scratch_bytes else []
            b.call(LIBRARY, op.convolution.configuration(plan), operands, [*b.results, *scratch])
        case ImplicitGemmPlan():
            epilogue = scalar_function(op.epilogue) if op.epilogue else None
            extras = tuple(Extra(x.dtype, x.shape.size == inst.shape.size) for x in inst.operands[2:])
            b.launch(ImplicitGemm(op.convolution, plan, inst.dtype, epilogue, extras), operands, b.results)
        case DepthwisePlan():
            b.launch(DepthwiseConvolution(op.convolution, plan, inst.dtype), operands, b.results)
        case CpuPlan():
            kernel, table = cpu_kernel(op.convolution, plan)
            b.launch(kernel, [*operands, b.constant(table)], b.results)
    return b.results


FAMILY = Family(lowerings={"planned-convolution": lower_convolution})
