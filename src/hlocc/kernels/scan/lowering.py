"""Reduce-then-scan: find each chunk's total, scan those, and start each chunk from the total before it.

No block waits for another, and the order of combining is fixed, so results repeat exactly and a combiner need not
commute.
"""

from collections.abc import Sequence

from hlocc.intmath import ceil_div
from hlocc.ir import Instruction, ops
from hlocc.kernels.rows import Rows, chunk_length, types_of
from hlocc.kernels.scan.kernel import CPU_LANES, THREAD_RUN, Chunks, ChunkScan, ChunkTotals, is_wide
from hlocc.loops.elements import scalar_function
from hlocc.loops.scalar import Function
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor
from hlocc.targets import Target

_MIN_THREAD_CHUNK, _MIN_WAVE_CHUNK, _MIN_CPU_CHUNK = 32, 1024, 1 << 15
_MAX_CHUNK = 1 << 16  # a float sum that grows for longer stops noticing small terms
_MAX_CPU_ROWS_CUT = 3  # cutting a row doubles the work, which only a few very long rows repay


def lower_scan(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op, count = inst.op_as(ops.Scan), len(b.results)
    rows, combiner = Rows.along(inst.operands[0].dims, op.dimension), scalar_function(op.to_apply)
    add_scan(b, rows, combiner, operands[:count], operands[count:], b.results, reverse=op.reverse)
    return b.results


def add_scan(
    b: StepBuilder,
    rows: Rows,
    combiner: Function,
    operands: Sequence[Tensor],
    initials: Sequence[Tensor],
    results: Sequence[Tensor],
    *,
    reverse: bool = False,
) -> None:
    """Adds the launches that write the inclusive scan of each row to `results`."""
    length = min(_chunk_length(rows, b.target), _MAX_CHUNK, rows.length)
    chunks = Chunks(rows, length, types_of(operands), combiner, reverse)
    prefixes: list[Tensor] = []
    if chunks.per_row > 1:
        totals, prefixes = ([b.scratch(t, chunks.totals.size) for t in chunks.total_types] for _ in range(2))
        b.launch(ChunkTotals(chunks), operands, totals)
        add_scan(b, chunks.totals, combiner, totals, initials, prefixes)
    b.launch(ChunkScan(chunks, types_of(initials)), [*operands, *initials, *prefixes], results)


def _chunk_length(rows: Rows, target: Target) -> int:
    if not target.is_gpu:
        if rows.outer * ceil_div(rows.inner, CPU_LANES) > _MAX_CPU_ROWS_CUT:
            return rows.length
        return chunk_length(rows, target, threads=1, at_least=_MIN_CPU_CHUNK, multiple=CPU_LANES)
    if not is_wide(rows):
        return chunk_length(rows, target, threads=1, at_least=_MIN_THREAD_CHUNK)
    wave = target.wave_size
    return chunk_length(rows, target, threads=wave, at_least=_MIN_WAVE_CHUNK, multiple=THREAD_RUN * wave)
