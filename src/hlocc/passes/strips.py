"""Finds the normalizations that a GPU runs as one kernel, though they reduce down the columns.

A strip is all the rows of a few neighbouring columns. A block that has one to itself can finish a reduction and use
the result at once. So a group norm of [N, H, W, C], which is N batches of H * W rows, reads its input once.
"""

from functools import lru_cache
from itertools import groupby
from math import gcd, prod
from typing import NamedTuple

from hlocc.intmath import round_up
from hlocc.ir import Computation, Instruction, ops
from hlocc.targets import Target

MAX_RUN_THREADS = 32  # a run's partial results meet within one wave
RUN_LANES = 4  # the columns that a thread can always take, if they divide the run
_MIN_COLUMNS = 8  # of a strip: a memory sector of f32
_MIN_ROWS, _MAX_ROWS = 8, 1 << 13  # a longer strip leaves the cache between passes, and then gains nothing
_MAX_SMALL_STRIP = 24 << 10  # elements; one block is through them sooner than a few more launches are


class Strips(NamedTuple):
    """A reduction over the rows of each batch, and over each `run` of neighbouring columns."""

    batches: int
    rows: int
    columns: int
    run: int = 1

    def suit(self, target: Target) -> bool:
        """Whether a block for each strip keeps the chip busy, or has so little to do that it need not."""
        if not target.is_gpu or self.columns < _MIN_COLUMNS or not _MIN_ROWS <= self.rows <= _MAX_ROWS:
            return False
        width = round_up(_MIN_COLUMNS, self.run)
        fills_chip = 4 * self.batches * self.columns >= 3 * width * target.compute_units
        fits_wave = self.run <= MAX_RUN_THREADS * gcd(self.run, RUN_LANES)
        return fits_wave and (fills_chip or self.rows * width <= _MAX_SMALL_STRIP)


def as_strips(inst: Instruction, target: Target) -> Strips | None:
    """Returns a reduction as one over strips, if it has that form and they suit the chip."""
    strips = strip_form(inst)
    return strips if strips and strips.suit(target) else None


def strip_form(inst: Instruction) -> Strips | None:
    if not isinstance(inst.op, ops.Reduce):
        return None
    return _strip_form(inst.operands[0].dims, inst.op.dimensions)


@lru_cache(maxsize=1 << 10)
def _strip_form(dims: tuple[int, ...], reduced: ops.Axes) -> Strips | None:
    axes = [axis for axis, size in enumerate(dims) if size != 1]
    sizes = [prod(dims[axis] for axis in alike) for _, alike in groupby(axes, reduced.__contains__)]
    if axes and axes[0] in reduced:
        sizes.insert(0, 1)
    if len(sizes) not in (3, 4) or 0 in sizes:
        return None
    batches, rows, groups, run = (*sizes, 1)[:4]
    return Strips(batches, rows, groups * run, run)


def normalizing_reductions(computation: Computation) -> set[Instruction]:
    """Returns the reductions whose results are spread over all their elements again."""
    widest: dict[Instruction, int] = {}  # the size of the largest broadcast that a value reaches
    found = set()
    for inst in reversed(computation.instructions) if computation.has("reduce") else ():
        size = widest.get(inst, 0)
        if inst.opcode == "broadcast":
            widest[inst.operands[0]] = max(widest.get(inst.operands[0], 0), size, inst.shape.size)
        elif size and (inst.op.is_elementwise or inst.opcode in ("reshape", "get-tuple-element")):
            for x in inst.operands:
                widest[x] = max(widest.get(x, 0), size)
        elif inst.opcode == "reduce" and size == inst.operands[0].shape.size:
            found.add(inst)
    return found
