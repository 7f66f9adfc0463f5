"""Gives offsets in one allocation to blocks of known lifetime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hlocc.program.thunks import ALIGNMENT, SCRATCH, Slice


@dataclass(eq=False)
class Block:
    """Memory that one value after another occupies, from step `first` to step `last`."""

    size: int
    first: int = 0
    last: int = 0
    allocation: int = SCRATCH
    offset: int = 0

    def slice(self) -> Slice:
        return Slice(self.allocation, self.offset, self.size)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def pack(blocks: Sequence[Block], lingering: Callable[[Block], int]) -> int:
    """Places the largest first, each in the lowest gap that is free for its whole life and for as many steps
    as it lingers. Returns the total."""
    ordered = sorted(blocks, key=lambda block: (-block.size, block.first))
    firsts, lasts, starts, ends = (np.zeros(len(ordered), np.int64) for _ in range(4))
    for count, block in enumerate(ordered):
        size, last = aligned(block.size), block.last + lingering(block)
        busy = np.flatnonzero((firsts[:count] <= last) & (lasts[:count] >= block.first))
        busy = busy[np.argsort(starts[busy], kind="stable")]
        free_from = np.concatenate(([0], np.maximum.accumulate(ends[busy])))
        gaps = np.flatnonzero(starts[busy] - free_from[:-1] >= size)
        block.offset = int(free_from[gaps[0] if len(gaps) else -1])
        firsts[count], lasts[count] = block.first, last
        starts[count], ends[count] = block.offset, block.offset + size
    return int(ends.max(initial=0))
