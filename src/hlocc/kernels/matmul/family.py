"""What the pipeline takes from this family: the step of a `matmul`, which is a kernel or a library call."""

from hlocc.ir import Instruction, dtypes
from hlocc.kernels import Family
from hlocc.kernels.matmul.cpu.launch import cpu_kernel
from hlocc.kernels.matmul.gpu.gemv import GemvKernel
from hlocc.kernels.matmul.gpu.matrix_unit import MatrixUnitGemm
from hlocc.kernels.matmul.gpu.simt import SimtGemm
from hlocc.kernels.matmul.masked_groups import recognize_ragged_dot
from hlocc.kernels.matmul.op import Matmul
from hlocc.kernels.matmul.plans import LIBRARY, BlasLt, CpuGemmPlan, CpuGemvPlan, Gemv, MatrixUnit, Simt
from hlocc.kernels.matmul.problem import name_operands
from hlocc.kernels.matmul.ragged import expand_ragged_dot
from hlocc.loops.elements import scalar_function
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor


def lower_matmul(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(Matmul)
    p, result = op.problems[0], b.results[0]
    epilogue, dequantize = (scalar_function(f) if f else None for f in (op.epilogue, op.dequantize))
    match plan := op.plan:
        case MatrixUnit():
            types = tuple(shape.dtype for shape in inst.shape.elements)
            gemm = MatrixUnitGemm(p, plan, types, epilogue, dequantize, op.count, op.has_line_sums)
            if op.updates_slot:
                return b.update(gemm, operands[:-1], operands[-1:])
            step = b.launch(gemm, operands, b.results)
        case Simt():
            step = b.launch(SimtGemm(p, plan), operands, b.results)
        case Gemv():
            step = b.launch(GemvKernel(op.problems, plan, dequantize), operands, b.results)
        case CpuGemmPlan() | CpuGemvPlan():
            spec, table = cpu_kernel(p.split(plan.split_k), b.target, is_gemv=isinstance(plan, CpuGemvPlan))
            step = b.launch(spec, [*operands, b.constant(table)], b.results)
        case BlasLt():
            workspace = b.scratch(dtypes.U8, plan.workspace_bytes)
            step = b.call(LIBRARY, plan.config(), operands, [*b.results, workspace])
    # The result may take the place of an input with its own layout, so that `c += a @ b` needs no copy.
    accumulators = [
        extra
        for extra, view in zip(name_operands(op.problems, operands).extras, p.extras)
        if view == p.result and extra.shape.nbytes == result.shape.nbytes and operands.count(extra) == 1
    ]
    step.overwrites = {result: accumulators} if op.count == 1 else {}
    return b.results


FAMILY = Family(
    lowerings={"matmul": lower_matmul},
    expansions={"dot": recognize_ragged_dot, "ragged-dot": expand_ragged_dot},
)
