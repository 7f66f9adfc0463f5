"""Small Cholesky factors, and forward substitution, of real matrices."""

from dataclasses import dataclass
from math import prod

from hlocc.fusion.steps import Launch, Step, StepMaker, Value
from hlocc.ir import DType, Instruction
from hlocc.passes.context import Context


@dataclass(frozen=True)
class Cholesky:
    """Reads the lower triangles of the matrices, and writes their lower factors."""

    batch: int
    size: int
    dtype: DType


@dataclass(frozen=True)
class Substitution:
    """Reads lower triangles and right-hand sides, and writes the solutions.

    With `by_panels`, a GPU block takes a few columns, and the triangles are transposed and padded to whole panels.
    """

    batch: int
    size: int
    columns: int
    dtype: DType
    unit_diagonal: bool
    by_panels: bool


def _steps(inst: Instruction, operands: list[Value], results: list[Value], context: Context) -> list[Step]:
    *batch, size, columns = inst.dims
    if inst.opcode == "cholesky":
        launch = Launch(Cholesky(prod(batch), size, inst.dtype))
    else:
        modes = inst.attrs["unit_diagonal"], inst.opcode == "solve-panels"
        launch = Launch(Substitution(prod(batch), size, columns, inst.dtype, *modes))
    return [Step(launch, operands, results, [inst])]


STEP_MAKERS: dict[str, StepMaker] = dict.fromkeys(("cholesky", "triangular-solve", "solve-panels"), _steps)
