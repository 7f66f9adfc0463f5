"""Radix sort, for long rows that are ordered by keys: one stable pass for each byte, the lowest first."""

from collections.abc import Sequence
from dataclasses import dataclass

from hlocc.intmath import ceil_div
from hlocc.ir import DType, build, dtypes
from hlocc.kernels.rows import Launches, Rows, chunk_length, types_of
from hlocc.kernels.scan.steps import add_scan
from hlocc.kernels.sort.keys import Key
from hlocc.loops.elements import scalar_function
from hlocc.plan.steps import Tensor

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS  # and the threads of a block, one for each
TILE = 8 * DIGITS  # elements that a block ranks at once
_SHORTEST_CPU_CHUNK = 1 << 14
_MOST_CHUNKS_SUMMED = 32


@dataclass(frozen=True)
class RadixPass:
    """Reads the operands and the digit's shift.

    With `counts`, it writes how often each digit occurs in each chunk: [row, chunk, digit]. Otherwise it
    reads those too, and writes the operands ordered by the digit.
    """

    rows: Rows
    chunk: int
    types: tuple[DType, ...]
    key: Key
    counts: bool

    @property
    def chunks(self) -> int:
        return ceil_div(self.rows.length, self.chunk)

    @property
    def takes_scanned_counts(self) -> bool:
        """A block can add up a few chunks' counts sooner than a scan can be launched."""
        return self.chunks > _MOST_CHUNKS_SUMMED


def add_radix_sort(
    launches: Launches, rows: Rows, keys: Sequence[Key], operands: Sequence[Tensor], results: Sequence[Tensor]
) -> None:
    target, types = launches.target, types_of(operands)
    chunk = chunk_length(rows, target, DIGITS, TILE if target.is_gpu else _SHORTEST_CPU_CHUNK, TILE)
    passes = [(key, shift) for key in reversed(keys) for shift in range(0, key.bits, DIGIT_BITS)]
    for number, (key, shift) in enumerate(passes, 1):
        counting, moving = (RadixPass(rows, chunk, types, key, counts) for counts in (True, False))
        table = Rows(rows.number, moving.chunks, DIGITS)
        reads = [*operands, launches.constant(shift)]
        counts = launches.add(counting, reads, launches.scratch([dtypes.S32], table.size))
        if moving.takes_scanned_counts:
            add = scalar_function(build.combiner("add", dtypes.S32))
            scanned = launches.scratch([dtypes.S32], table.size)
            counts = add_scan(launches, table, add, counts, [launches.constant(0)], scanned)
        writes = results if number == len(passes) else launches.scratch(types, rows.size)
        operands = launches.add(moving, [*reads, *counts], writes)
