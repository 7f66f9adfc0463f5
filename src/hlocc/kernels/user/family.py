from hlocc.errors import UnsupportedError
from hlocc.ir import Instruction
from hlocc.kernels import Family
from hlocc.kernels.user.kernel import UserKernel
from hlocc.kernels.user.op import CUSTOM_CALL, TritonCall, from_custom_call
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor


def lower(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    code = inst.op_as(TritonCall).code
    if code.vendor != b.target.vendor:
        raise UnsupportedError(
            f"{inst.location or inst.name}: this Triton kernel was lowered for an {code.vendor.upper()} GPU, and "
            f"cannot be compiled for {b.target.name}; lower it again with HLOCC_TARGET={b.target.name}"
        )
    aliases = dict(code.aliases)
    read = [number for number in range(len(operands)) if number not in aliases]
    places = {("operand", number): place for place, number in enumerate(read)}
    places |= {("result", number): len(read) + number for number in range(len(b.results))}
    places |= {("operand", operand): places["result", result] for operand, result in code.aliases}
    arguments = tuple(
        (False, value) if kind == "scalar" else (True, places[kind, int(value)])
        for kind, value in code.arguments
    )
    pointers = len(read) + len(b.results)
    spec = UserKernel(code.text, pointers, arguments, code.grid, code.warps, code.stages, code.options)
    step = b.launch(spec, [operands[number] for number in read], b.results)
    step.bases = {b.results[result]: operands[operand] for operand, result in code.aliases}
    return b.results


FAMILY = Family(lowerings={TritonCall.opcode: lower}, custom_calls={CUSTOM_CALL: from_custom_call})
