"""The step of a `matmul` op: a kernel description, or a library call."""

import json
from typing import Any, NamedTuple

import numpy as np

from hlocc.ir import DType, Instruction, Literal, Shape, dtypes
from hlocc.kernels.matmul.problem import Problem, Tiling
from hlocc.loops.elements import scalar_function
from hlocc.loops.scalar import Function
from hlocc.passes.context import Context
from hlocc.plan.steps import Launch, LibraryCall, Step, StepMaker, Tensor

_CPU_BLOCK_ROWS = (576, 288, 144)  # at most; the first that leaves work for many cores
_CPU_BLOCKS_WANTED = 12
_CPU_TASKS = 256
_SMALLEST_CPU_BLOCK = 1 << 18  # multiply-adds that are worth waking another core for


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


class CpuMatmul(NamedTuple):
    """Its arguments are the two factors, a `CpuTable` and the result."""

    lhs_type: DType
    rhs_type: DType
    sum_type: DType
    streamed_rows: int = 0  # the rows of the left factor, if they are too few to repay packing
    tasks: int = 1

    @property
    def block_columns(self) -> int:
        return 256 if self.streamed_rows else 64


class CpuTable(NamedTuple):
    """64-bit numbers. For each batch axis there follow its size and its stride in each of the three arrays."""

    length: Any
    m: Any
    n: Any
    k: Any
    lhs_offset: Any
    lhs_row: Any
    lhs_column: Any
    rhs_offset: Any
    rhs_row: Any
    rhs_column: Any
    result_row: Any
    block_rows: Any
    row_blocks: Any
    column_blocks: Any
    blocks: Any


def cpu_launch(p: Problem, streams: bool) -> tuple[CpuMatmul, Literal]:
    kernel = CpuMatmul(p.lhs.dtype, p.rhs.dtype, p.sum_type, p.m if streams else 0)
    # With few rows, the time goes to reading the right factor.
    work = p.batches * max(p.m, 8) * p.n * p.k // _SMALLEST_CPU_BLOCK
    across = -(-p.n // kernel.block_columns)
    for most_rows in _CPU_BLOCK_ROWS:
        down = -(-p.m // most_rows)
        if p.batches * down * across >= min(_CPU_BLOCKS_WANTED, work):
            break
    rows = -(-p.m // (6 * down)) * 6
    down = -(-p.m // rows)
    axes = [n for axis in zip(p.batch, p.lhs.batch, p.rhs.batch, p.result.batch) for n in axis]
    table = CpuTable(
        *(len(CpuTable._fields) + len(axes), p.m, p.n, p.k),
        *(p.lhs.offset, p.lhs.row, p.lhs.column, p.rhs.offset, p.rhs.row, p.rhs.column, p.result.row),
        *(rows, down, across, down * across * p.batches),
    )
    # Blocks are spread over a fixed number of tasks, since each other number would be another binary.
    tasks = 1 if min(table.blocks, work) < 2 else _CPU_TASKS
    return kernel._replace(tasks=tasks), Literal(np.array([*table, *axes], np.int64))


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
        kernel, table = cpu_launch(inst.attrs["problems"][0].split(plan), method == "streaming")
        return [Step(Launch(kernel), [*operands, Tensor(table.shape, inst, table)], results, [inst])]
    overwrites = {results[0]: _accumulators(inst, operands, results[0])}
    if isinstance(plan, Tiling):
        return [Step(Launch(gpu_kernel(inst)), operands, results, [inst], overwrites=overwrites)]
    settings = json.loads(plan)
    workspace = Tensor(Shape(dtypes.U8, (settings["workspace_bytes"],)), inst)
    return [
        Step(LibraryCall(method, settings), operands, [*results, workspace], [inst], overwrites=overwrites)
    ]


STEP_MAKERS: dict[str, StepMaker] = {"matmul": _steps}
