"""An array seen as rows along one axis, and how rows are cut into chunks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hlocc.dsl import Ref, Value
from hlocc.intmath import ceil_div, round_up
from hlocc.ir import DType
from hlocc.plan.steps import Tensor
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

    def select(self, arrays: Sequence[Ref], number: Value) -> list[Ref]:
        """The row of this number in each flat array."""
        outer, inner = divmod(number, self.inner)
        return [array.shaped(*self).row(outer).column(inner) for array in arrays]


def chunk_length(rows: Rows, target: Target, *, threads: int, at_least: int, multiple: int = 1) -> int:
    """How finely to cut rows so that the device is full, when a GPU gives each chunk `threads` threads."""
    wanted = target.compute_units * _THREADS_PER_COMPUTE_UNIT // threads if target.is_gpu else _CPU_TASKS
    return round_up(max(ceil_div(rows.length, max(wanted // rows.number, 1)), at_least), multiple)


def types_of(tensors: Sequence[Tensor]) -> tuple[DType, ...]:
    return tuple(tensor.shape.dtype for tensor in tensors)
