"""The step of a `matmul` op: a kernel description, or a library call."""

import json
from typing import NamedTuple

from hlocc.ir import DType, Instruction, Literal, Shape, dtypes
from hlocc.kernels.matmul.cpu.launch import cpu_kernel
from hlocc.kernels.matmul.problem import Problem, Tiling
from hlocc.loops.elements import scalar_function
from hlocc.loops.scalar import Function
from hlocc.passes.context import Context
from hlocc.plan.steps import Launch, LibraryCall, Step, StepMaker, Tensor


class MatrixUnitMatmul(NamedTuple):
    problem: Problem
    tiling: Tiling
    epilogue: Function | None
    output_types: tuple[DType, ...]
    dequantize: Function | None = None


class LaneMatmul(NamedTuple):
    """For the types and chips that have no matrix unit."""

    problem: Problem
    tiling: Tiling


class StreamingMatmul(NamedTuple):
    """A left factor of a few rows, times one or more large right factors."""

    problems: tuple[Problem, ...]
    tiling: Tiling
    dequantize: Function | None = None


def gpu_kernel(inst: Instruction) -> MatrixUnitMatmul | LaneMatmul | StreamingMatmul:
    problems, method, tiling = (inst.attrs[key] for key in ("problems", "method", "plan"))
    epilogue, dequantize = (
        inst.attrs[key] and scalar_function(inst.attrs[key]) for key in ("epilogue", "dequantize")
    )
    if method == "streaming":
        return StreamingMatmul(problems, tiling, dequantize)
    if method == "lanes":
        return LaneMatmul(problems[0], tiling)
    output_types = tuple(shape.dtype for shape in inst.shape.elements)
    return MatrixUnitMatmul(problems[0], tiling, epilogue, output_types, dequantize)


def _accumulators(inst: Instruction, operands: list[Tensor], result: Tensor) -> list[Tensor]:
    """The epilogue's inputs that lie as the result does, so that `c += a @ b` needs no copy."""
    problem = inst.attrs["problems"][0]
    extras = operands[2 + len(problem.starts) :]
    return [
        value
        for value, view in zip(extras, problem.extras)
        if view == problem.result and value.shape.nbytes == result.shape.nbytes and operands.count(value) == 1
    ]


def _steps(inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context) -> list[Step]:
    method, plan = inst.attrs["method"], inst.attrs["plan"]
    if isinstance(plan, int):
        kernel, table = cpu_kernel(inst.attrs["problems"][0].split(plan), is_gemv=method == "streaming")
        return [
            Step(
                Launch(kernel),
                [*operands, Tensor(Literal(table).shape, inst, Literal(table))],
                results,
                [inst],
            )
        ]
    overwrites = {results[0]: _accumulators(inst, operands, results[0])}
    if isinstance(plan, Tiling):
        return [Step(Launch(gpu_kernel(inst)), operands, results, [inst], overwrites=overwrites)]
    settings = json.loads(plan)
    workspace = Tensor(Shape(dtypes.U8, (settings["workspace_bytes"],)), inst)
    return [
        Step(LibraryCall(method, settings), operands, [*results, workspace], [inst], overwrites=overwrites)
    ]


STEP_MAKERS: dict[str, StepMaker] = {"matmul": _steps}
