"""A GPU's kernel for a panel of LU that fits the registers of one block, with one barrier for each column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from hlocc.dsl import BLOCK, KernelBuilder, Ref, Value, fma, isnan, minimum, reduce_wave, select, select_each
from hlocc.intmath import ceil_div, round_up
from hlocc.ir.dtypes import U32
from hlocc.kernels.linalg.bands import STAGE, load_row, store_row
from hlocc.kernels.linalg.triangular import PANEL, Matrices
from hlocc.plan.spec import LlvmKernel


def better_pivot(one: Sequence[Value], other: Sequence[Value]) -> list[Value]:
    """Each is a size and a row, and perhaps more. Of equal sizes, the first row wins."""
    return select_each((other[0] > one[0]) | ((other[0] == one[0]) & (other[1] < one[1])), other, one)


@dataclass(frozen=True)
class RegisterPanel(LlvmKernel):
    """Updates the matrices, the pivots and the order of the rows. A thread keeps a few rows.

    They stay in its registers, and only exchange their `places`. Each step turns a row by one element, so that a loop
    can name its registers: the multipliers gather at the end.
    """

    matrices: Matrices
    rows: int  # without the padding
    steps: int  # of all panels together
    height: int  # at least the rows that are left

    def build(self, k: KernelBuilder) -> None:
        m, threads = self.matrices, min(round_up(self.height, k.target.wave_size), BLOCK)
        start, array, *numbers = k.arguments([U32], [m.dtype, U32, U32])
        with k.grid(m.batch, threads) as number:
            first, leaders = start[0], _Leaders(k, m)
            pivots, order = (x.shaped(m.batch, m.rows).row(number).at(first) for x in numbers)
            panel, last = m.matrix(array, number).at(first, first), m.rows - 1 - first
            origins = [k.thread + threads * i for i in range(ceil_div(self.height, threads))]
            places, sources = k.vars(origins), [order[minimum(row, last)] for row in origins]
            rests = [load_row(panel, minimum(row, last)) for row in origins]
            finished: list[list[Value]] = [[] for _ in origins]
            for done in range(0, PANEL, STAGE):
                rows, width = [k.vars(rest) for rest in rests], PANEL - done
                with k.range(done, done + STAGE) as j:
                    end = select(first + j < self.steps, self.rows - first, 0)
                    best, winner = leaders.choose([row.values for row in rows], places.values, j, end)
                    with k.when(k.thread < width):
                        panel[j, done + (k.thread + j - done) % width] = winner[0, k.thread]
                        with k.when(k.is_first_thread):
                            pivots[j] = best + first
                    places.values = [select(x == best, j, select(x == j, best, x)) for x in places.values]
                    pivot_row = load_row(winner, 0, width)
                    for row in rows:
                        row.values = _eliminated(row.values, pivot_row, j - done)
                rests = [row.values[:-STAGE] for row in rows]
                finished = [old + row.values[-STAGE:] for old, row in zip(finished, rows)]
            for place, source, factors in zip(places.values, sources, finished):
                with k.when(place <= last):
                    order[place] = source
                    for done in range(0, PANEL, STAGE):
                        with k.when(place >= done + STAGE):  # or else it was stored when it won
                            store_row(panel.at(0, done), place, factors[done : done + STAGE])


def _eliminated(row: list[Value], pivot_row: list[Value], multipliers: Value) -> list[Value]:
    """The row after one step, turned by one. Its last `multipliers` elements are final."""
    # Rows that have won are zeros, which a GPU divides slowly.
    is_zero, pivot = row[0] == 0, select(pivot_row[0] == 0, 1, pivot_row[0])
    factor = select(is_zero, row[0], select(is_zero, pivot, row[0]) / pivot)
    rest = [fma(-factor, x, own) for x, own in zip(pivot_row[1:], row[1:])]
    for back in range(1, STAGE):
        rest[-back] = select(multipliers >= back, row[-back], rest[-back])
    return [*rest, factor]


class _Leaders:
    """Each wave's best row, in shared memory. Even and odd steps have their own, which saves a barrier."""

    def __init__(self, k: KernelBuilder, m: Matrices) -> None:
        self.k, self.waves = k, k.threads // k.target.wave_size
        self.keys = [k.shared(dtype, 2 * self.waves).shaped(2, self.waves) for dtype in (m.dtype, U32)]
        self.rows = k.shared(m.dtype, 2 * self.waves * PANEL).shaped(2, self.waves, PANEL)

    def choose(self, rows: list[list[Value]], places: list[Value], j: Value, end: Value) -> tuple[Value, Ref]:
        """The place and the elements of the row from `j` to `end` whose first element is largest, or a NaN."""
        k, sizes = self.k, [select(isnan(row[0]), math.inf, abs(row[0])) for row in rows]
        own = [[select((x == j) | ((x > j) & (x < end)), size, -1), x] for size, x in zip(sizes, places)]
        leader = reduce_wave(k, reduce(better_pivot, own), better_pivot, k.target.wave_size)
        slots, keys = self.rows.row(j & 1), [x.row(j & 1) for x in self.keys]
        for row, place in zip(rows, places):
            with k.when(place == leader[1]):
                store_row(slots, k.wave, row)
                keys[0][k.wave], keys[1][k.wave] = leader
        k.barrier()
        entries = [[keys[0][wave], keys[1][wave], k.constant(wave)] for wave in range(self.waves)]
        while len(entries) > 1:
            entries = [*entries[2:], better_pivot(*entries[:2])]
        return entries[0][1], slots.at(entries[0][2], 0)
