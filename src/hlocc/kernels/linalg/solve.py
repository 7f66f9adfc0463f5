"""Forward substitution. The columns that a GPU deals out to threads, the CPU takes as the lanes of a vector."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from hlocc.dsl import BLOCK, KernelBuilder, Ref, Value, fma, minimum, select
from hlocc.intmath import ceil_div, previous_power_of_two, round_up
from hlocc.ir import DType, Instruction, ops
from hlocc.kernels.linalg.bands import BandSubstitution
from hlocc.kernels.linalg.triangular import PANEL, SolvePanels
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Tensor

_ROWS_IN_REGISTERS = 8
_WIDE_ROWS_IN_REGISTERS = 6  # each of two vector registers
_MAX_SHARED_BYTES = 32 << 10


def lower_solve(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    *batch, size, columns = inst.dims
    assert isinstance(inst.op, SolvePanels | ops.TriangularSolve)
    kernel: Callable[..., LlvmKernel] = Substitution
    if isinstance(inst.op, SolvePanels):
        kernel = BandSubstitution if inst.op.by_bands else PanelSubstitution
    spec = kernel(prod(batch), size, columns, inst.dtype, inst.op.unit_diagonal)
    return b.launch(spec, operands, b.results).writes


def substitute(
    k: KernelBuilder, lower: Ref, b: Ref, x: Ref, n: int, height: int, unit_diagonal: bool
) -> None:
    """Solves `lower @ x = b` for one vector of columns, `height` rows at a time. `x` may be `b`."""
    with k.range(0, n, height) as top:
        first = top if n > height else k.constant(0)
        rows = [minimum(first + i, n - 1) if n % height else first + i for i in range(height)]
        rests = k.vars([b[row] for row in rows])
        if n > height:
            with k.range(first) as j:
                solved = x[j]
                rests.values = [fma(-lower[row, j], solved, rest) for row, rest in zip(rows, rests.values)]
        solutions: list[Value] = []
        for row, rest in zip(rows, rests.values):
            for earlier, solved in zip(rows, solutions):
                rest = fma(-lower[row, earlier], solved, rest)
            solutions.append(rest if unit_diagonal else rest / lower[row, row])
        for i, (row, solved) in enumerate(zip(rows, solutions)):
            with k.when(n % height == 0 or first < n - i):
                x[row] = solved


@dataclass(frozen=True)
class _Systems(LlvmKernel):
    """Reads lower triangles and right-hand sides, and writes the solutions."""

    batch: int
    size: int
    columns: int
    dtype: DType
    unit_diagonal: bool

    def own_system(self, arrays: list[Ref], item: Value, width: int, pitch: int) -> tuple[Ref, Ref, Ref]:
        """An item's triangle, and its `width` columns of right-hand sides and solutions.

        The last columns overlap those before, with equal results.
        """
        number, group = divmod(item, ceil_div(self.columns, width))
        column = minimum(group * width, self.columns - width)
        b, x = (a.shaped(self.batch, self.size, self.columns).row(number).column(column) for a in arrays[1:])
        return arrays[0].shaped(self.batch, pitch, pitch).row(number), b.vectors(width), x.vectors(width)


class Substitution(_Systems):
    """A GPU's thread takes a column, and the CPU a vector of them."""

    def build(self, k: KernelBuilder) -> None:
        n, arrays = self.size, k.arguments([self.dtype] * 2, [self.dtype])
        register = k.target.vector_bytes // self.dtype.itemsize
        width = 1 if k.target.is_gpu else min(previous_power_of_two(self.columns), 2 * register)
        height = min(n, _WIDE_ROWS_IN_REGISTERS if width > register else _ROWS_IN_REGISTERS)
        with k.items(self.batch * ceil_div(self.columns, width), work=n * n * width) as item:
            lower, b, x = self.own_system(arrays, item, width, pitch=n)
            if k.target.is_gpu or n <= PANEL:
                substitute(k, lower, b, x, n, height, self.unit_diagonal)
            else:  # rows that lie far apart would crowd each other out of the cache
                packed = k.stack(self.dtype, n * width).strided(width).vectors(width)
                substitute(k, lower, b, packed, n, height, self.unit_diagonal)
                with k.range(n) as row:
                    x[row] = packed[row]


class PanelSubstitution(_Systems):
    """A GPU's block keeps a few columns in shared memory. The triangles are transposed, and padded to whole panels.

    One wave solves for a panel's rows, and then all threads take those from the rows below.
    """

    def build(self, k: KernelBuilder) -> None:
        n, itemsize = round_up(self.size, PANEL), self.dtype.itemsize
        arrays = k.arguments([self.dtype] * 2, [self.dtype])
        per_unit = self.batch * self.columns // k.target.compute_units
        most = min(self.columns, per_unit, 16 // itemsize, _MAX_SHARED_BYTES // (n * itemsize))
        width = previous_power_of_two(max(most, 1))
        rests = k.shared(self.dtype, n * width).strided(width).vectors(width, aligned=True)
        with k.items(self.batch * ceil_div(self.columns, width), work=n * n * width, team=BLOCK) as item:
            upper, b, x = self.own_system(arrays, item, width, pitch=n)
            with k.strided(n) as row:
                rests[row] = b[minimum(row, self.size - 1)]
            k.barrier()
            with k.range(0, n, PANEL) as first:
                panel = upper.transposed.at(0, first)
                with k.when(k.thread < k.target.wave_size):
                    self._solve_block(k, panel.at(first, 0), rests.at(first))
                k.barrier()
                with k.strided(first + PANEL, n) as row:
                    rest = rests[row]
                    for j, factor in enumerate([panel[row, j] for j in range(PANEL)]):
                        rest = fma(-factor, rests[first + j], rest)
                    rests[row] = rest
                k.barrier()
            with k.strided(self.size) as row:
                x[row] = rests[row]

    def _solve_block(self, k: KernelBuilder, lower: Ref, rests: Ref) -> None:
        """Each lane has a row, and passes its solution to the others when its turn comes."""
        row = k.thread % PANEL
        rest = rests[row]

        def solved(rest: Value) -> Value:
            return rest if self.unit_diagonal else rest / lower[row, row]

        for j, factor in enumerate([lower[row, j] for j in range(PANEL - 1)]):
            rest = select(row > j, fma(-factor, k.shuffle(solved(rest), j), rest), rest)
        rests[row] = solved(rest)
