"""An array seen as rows along one axis, and the list of launches that work on them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hlocc.intmath import ceil_div
from hlocc.ir import DType, Instruction, Literal, Shape, dtypes
from hlocc.plan.steps import Launch, Step, Tensor
from hlocc.targets import Target

_CPU_TASKS = 16
_THREADS_PER_COMPUTE_UNIT = 1024


class Rows(NamedTuple):
    """An array of shape [outer, length, inner]: each row runs along the middle axis."""

    outer: int
    length: int
    inner: int = 1

    @staticmethod
    def along(dims: Sequence[int], axis: int) -> "Rows":
        return Rows(math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :]))

    @property
    def number(self) -> int:
        return self.outer * self.inner

    @property
    def size(self) -> int:
        return self.number * self.length


def chunk_length(rows: Rows, target: Target, threads: int, shortest: int, multiple: int = 1) -> int:
    """How finely to cut rows so that the device is full, when a GPU gives each chunk `threads` threads."""
    wanted = target.compute_units * _THREADS_PER_COMPUTE_UNIT // threads if target.is_gpu else _CPU_TASKS
    length = max(ceil_div(rows.length, max(wanted // rows.number, 1)), shortest)
    return ceil_div(length, multiple) * multiple


class Launches:
    """The steps of one instruction."""

    def __init__(self, inst: Instruction, target: Target) -> None:
        self.inst, self.target = inst, target
        self.steps: list[Step] = []

    def add(self, description: Any, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> list[Tensor]:
        self.steps.append(Step(Launch(description), list(reads), list(writes), [self.inst]))
        return list(writes)

    def scratch(self, types: Sequence[DType], size: int) -> list[Tensor]:
        return [Tensor(Shape(dtype, (size,)), self.inst) for dtype in types]

    def constant(self, number: int) -> Tensor:
        """An s32 that a kernel reads, so that launches which differ only in it share their code."""
        literal = Literal(dtypes.S32.numpy.type(number))
        return Tensor(literal.shape, self.inst, literal)


def types_of(values: Sequence[Tensor]) -> tuple[DType, ...]:
    return tuple(value.shape.dtype for value in values)
