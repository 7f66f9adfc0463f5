"""LU and Cholesky factors of real matrices, made in place, a panel of columns at a time.

Each kernel's first argument holds the row and column at which its panel starts, so one kernel serves all panels.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from hlocc.fusion.ordering.rows import ceil_div
from hlocc.fusion.steps import Launch, Step, StepMaker, Value
from hlocc.ir import DType, Instruction, Literal, Shape
from hlocc.passes.context import Context
from hlocc.passes.expand.linalg import PANEL

_MOST_LOCAL_BYTES = 24 << 10


class Matrices(NamedTuple):
    """If they have several panels, they are padded to whole ones."""

    batch: int
    rows: int
    columns: int
    pitch: int
    dtype: DType


@dataclass(frozen=True)
class PivotedPanel:
    """Factors a panel. Updates the matrices, the pivots and the order of the rows, and may have a scratch array."""

    matrices: Matrices
    rows: int  # without the padding
    steps: int  # of all panels together

    @property
    def width(self) -> int:
        return min(self.matrices.columns, PANEL)

    @property
    def height(self) -> int:
        """Of its transposed copy, in which columns must not be a power of two apart."""
        return ceil_div(self.rows, 8) * 8 if self.rows <= PANEL else ceil_div(self.rows, PANEL) * PANEL + 8

    @property
    def has_scratch(self) -> bool:
        return self.width * self.height * self.matrices.dtype.itemsize > _MOST_LOCAL_BYTES


@dataclass(frozen=True)
class DiagonalBlock:
    """Replaces the block's upper triangle with its Cholesky factor."""

    matrices: Matrices


@dataclass(frozen=True)
class BlockRow:
    """Solves for the rows of U to the right of the diagonal block. For LU it first exchanges rows by the pivots."""

    matrices: Matrices
    is_cholesky: bool


@dataclass(frozen=True)
class TrailingUpdate:
    """Takes the product of the panel's columns of L and rows of U from all that lies beyond them."""

    matrices: Matrices
    is_cholesky: bool


class _Panels:
    def __init__(self, inst: Instruction, operands: list[Value]) -> None:
        *batch, rows, pitch = inst.operands[0].dims
        self.matrices = Matrices(prod(batch), rows, inst.attrs["columns"], pitch, inst.operands[0].dtype)
        self.inst, self.state, self.steps = inst, list(operands), list[Step]()

    def launch(self, kernel: object, first: int, reads: list[Value], updated: int = 1) -> Step:
        """The kernel updates the first values of the state."""
        position = Literal(np.array(first, np.int32))
        bases = {Value(old.shape, self.inst): old for old in self.state[:updated]}
        self.state[:updated] = bases
        reads = [Value(position.shape, self.inst, position), *reads]
        self.steps.append(Step(Launch(kernel), reads, list(bases), [self.inst], bases))
        return self.steps[-1]


def _lu(inst: Instruction, operands: list[Value], results: list[Value], context: Context) -> list[Step]:
    work = _Panels(inst, operands)
    matrices, steps = work.matrices, inst.attrs["steps"]
    panel = PivotedPanel(matrices, inst.attrs["rows"], steps)
    for first in range(0, steps, PANEL):
        step = work.launch(panel, first, [], updated=3)
        if panel.has_scratch:
            step.writes.append(Value(Shape(matrices.dtype, (matrices.batch, PANEL, panel.height)), inst))
        if matrices.columns > PANEL:
            work.launch(BlockRow(matrices, False), first, [work.state[1]])
        if first + PANEL < steps:
            work.launch(TrailingUpdate(matrices, False), first, [])
    results[:] = work.state
    return work.steps


def _cholesky(inst: Instruction, operands: list[Value], results: list[Value], context: Context) -> list[Step]:
    work = _Panels(inst, operands)
    matrices = work.matrices
    for first in range(0, matrices.rows, PANEL):
        work.launch(DiagonalBlock(matrices), first, [])
        if first + PANEL < matrices.rows:
            work.launch(BlockRow(matrices, True), first, [])
            work.launch(TrailingUpdate(matrices, True), first, [])
    results[:] = work.state
    return work.steps


STEP_MAKERS: dict[str, StepMaker] = {"lu-panels": _lu, "cholesky-panels": _cholesky}
