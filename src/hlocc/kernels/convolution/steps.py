"""The step of a `planned-convolution`: a kernel description, or a library call with its scratch."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from hlocc.ir import DType, Instruction, Literal, Shape, dtypes
from hlocc.ir.convolution import FORWARD, Algorithm, Convolution, Tiling
from hlocc.ir.shape import row_major_strides
from hlocc.kernels.convolution.depthwise_spec import DepthwiseConvolution
from hlocc.kernels.convolution.select.library import LIBRARY
from hlocc.passes.context import Context
from hlocc.plan.steps import Launch, LibraryCall, Step, StepMaker, Tensor

_LONGEST_CPU_RUN = 256  # terms, so that their part of a panel stays in the first-level cache
_SMALLEST_SHARED_WORK = 1 << 19  # multiply-adds that are worth waking another core for


class GpuConvolution(NamedTuple):
    convolution: Convolution
    tiling: Tiling
    result_type: DType


class CpuConvolution(NamedTuple):
    """One kernel serves all sizes. Its arguments are the input, the panels, a `CpuTable` and the result."""

    dtype: DType
    columns: int
    tasks: int


class CpuTable(NamedTuple):
    """The input as a matrix whose rows overlap. A row's terms lie in runs, each of evenly spaced elements.

    There follow a (size, stride) pair for each digit of a row's number, least first, and then of a run's.
    """

    rows: Any
    row_digits: Any
    runs: Any
    run_digits: Any
    run_length: Any
    run_step: Any
    runs_per_pass: Any
    block_rows: Any
    row_blocks: Any
    panels: Any
    panels_per_group: Any
    channels: Any
    splits: Any


def _merged(digits: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Least first, without those of size 1, and with neighbours joined where they continue each other."""
    merged: list[tuple[int, int]] = []
    for size, stride in reversed(digits):
        if merged and stride == prod(merged[-1]):
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    return merged or [(1, 1)]


def _cpu_launch(c: Convolution, tiling: Tiling) -> tuple[CpuConvolution, Literal]:
    image, *pitches, _ = row_major_strides(c.input_dims)
    pixels = [(c.batch, image), *((a.outputs, a.stride * pitch) for a, pitch in zip(c.axes, pitches))]
    patch = [*((a.taps, a.dilation * pitch) for a, pitch in zip(c.axes, pitches)), (c.channels, 1)]
    rows, ((size, step), *runs) = map(_merged, (pixels, patch) if c.kind == FORWARD else (patch, pixels))
    divisors = [n for n in range(_LONGEST_CPU_RUN, _LONGEST_CPU_RUN // 8, -1) if size % n == 0]
    length = divisors[0] if size > _LONGEST_CPU_RUN and divisors else size
    runs.insert(0, (size // length, step * length))
    (row_count, terms), panels = c.rows_and_terms, c.groups * c.features // tiling.columns
    table = CpuTable(
        *(row_count, len(rows), terms // length, len(runs), length, step, max(_LONGEST_CPU_RUN // length, 1)),
        *(tiling.rows, -(-row_count // tiling.rows), panels, panels // c.groups, c.channels, tiling.splits),
    )
    is_shared = row_count * terms * c.groups * c.features >= _SMALLEST_SHARED_WORK
    numbers = [*table, *(number for digit in rows + runs for number in digit)]
    return CpuConvolution(c.dtype, tiling.columns, 64 if is_shared else 1), Literal(
        np.array(numbers, np.int64)
    )


def _steps(inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context) -> list[Step]:
    c, plan = inst.attrs["convolution"], inst.attrs["plan"]
    if isinstance(plan, Algorithm):
        scratch = [Tensor(Shape(dtypes.U8, (plan.scratch_bytes,)), inst)] if plan.scratch_bytes else []
        return [Step(LibraryCall(LIBRARY, c.configuration(plan)), operands, [*results, *scratch], [inst])]
    if context.target.is_gpu:
        kind = DepthwiseConvolution if c.channels == 1 else GpuConvolution  # whose channels are padded
        return [Step(Launch(kind(c, plan, inst.dtype)), operands, results, [inst])]
    kernel, table = _cpu_launch(c, plan)
    return [Step(Launch(kernel), [*operands, Tensor(table.shape, inst, table)], results, [inst])]


STEP_MAKERS: dict[str, StepMaker] = {"planned-convolution": _steps}
