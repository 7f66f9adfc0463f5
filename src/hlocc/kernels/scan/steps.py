"""Scans. Rows that are too few to fill the device are cut into chunks: one kernel finds the chunks' totals,
those are scanned, and each chunk then starts from the total before it. No block waits for another, and the
order of combining is fixed, so results repeat exactly and a combiner need not commute.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hlocc.intmath import ceil_div
from hlocc.ir import DType, Instruction, dtypes
from hlocc.kernels.rows import Launches, Rows, chunk_length, types_of
from hlocc.loops.elements import scalar_function
from hlocc.loops.scalar import Function
from hlocc.passes.context import Context
from hlocc.plan.steps import Step, Tensor
from hlocc.targets import Target

RUN = 4  # neighbouring elements that a thread of a wave takes
CPU_LANES = 16
_SHORTEST_WIDE_ROW = 33
_SHORTEST_CHUNK = {"thread": 32, "wave": 1024, "cpu": 1 << 15}
# A float sum that grows for longer than this stops noticing small terms.
_LONGEST_CHUNK = 1 << 16


@dataclass(frozen=True)
class Scan:
    """Reads the operands, their initial values and, if there are several chunks, the scanned totals.

    With `totals`, it reads only the operands, and writes the total of each chunk but the last.
    """

    rows: Rows
    chunk: int
    types: tuple[DType, ...]
    initial_types: tuple[DType, ...]
    combiner: Function
    reverse: bool
    totals: bool = False

    @property
    def chunks(self) -> int:
        return ceil_div(self.rows.length, self.chunk)

    @property
    def total_types(self) -> tuple[DType, ...]:
        return tuple(dtypes.F32 if dtype in (dtypes.BF16, dtypes.F16) else dtype for dtype in self.types)

    @property
    def total_rows(self) -> Rows:
        return self.rows._replace(length=self.chunks - 1)


def is_wide(rows: Rows) -> bool:
    """Whether lanes share a row. Otherwise each lane walks along its own."""
    return rows.inner == 1 and rows.length >= _SHORTEST_WIDE_ROW


def scan_steps(
    inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context
) -> list[Step]:
    launches, count = Launches(inst, context.target), len(results)
    rows = Rows.along(inst.operands[0].dims, inst.attrs["dimension"])
    combiner = scalar_function(inst.attrs["to_apply"])
    add_scan(launches, rows, combiner, operands[:count], operands[count:], results, inst.attrs["reverse"])
    return launches.steps


def add_scan(
    launches: Launches,
    rows: Rows,
    combiner: Function,
    operands: Sequence[Tensor],
    initials: Sequence[Tensor],
    results: Sequence[Tensor],
    reverse: bool = False,
) -> list[Tensor]:
    scan = Scan(
        rows, _chunk(rows, launches.target), types_of(operands), types_of(initials), combiner, reverse
    )
    before: list[Tensor] = []
    if scan.chunks > 1:
        totals, before = (launches.scratch(scan.total_types, scan.total_rows.size) for _ in range(2))
        launches.add(replace(scan, totals=True), operands, totals)
        add_scan(launches, scan.total_rows, combiner, totals, initials, before)
    return launches.add(scan, [*operands, *initials, *before], results)


def _chunk(rows: Rows, target: Target) -> int:
    if not target.is_gpu:
        # Cutting a row doubles the work, which only a few very long rows repay.
        is_lonely = rows.outer * ceil_div(rows.inner, CPU_LANES) < 4
        chunk = chunk_length(rows, target, 1, _SHORTEST_CHUNK["cpu"], CPU_LANES) if is_lonely else rows.length
    elif is_wide(rows):
        chunk = chunk_length(rows, target, target.wave_size, _SHORTEST_CHUNK["wave"], RUN * target.wave_size)
    else:
        chunk = chunk_length(rows, target, 1, _SHORTEST_CHUNK["thread"])
    return min(chunk, _LONGEST_CHUNK, rows.length)
