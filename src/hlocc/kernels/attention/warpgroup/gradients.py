"""A warpgroup's gradient kernels, which differ in where the rows' statistics come from."""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_

from hlocc.dsl import Value, add, elementary, minimum, reduce_lanes, reduce_wave, select
from hlocc.dsl.hopper import QUAD, WARPGROUP
from hlocc.ir.dtypes import F32, PRED
from hlocc.kernels.attention.form import MIN_SKIPPING_MAXIMUM, ROW, Gradient
from hlocc.kernels.attention.warpgroup.block import Block
from hlocc.kernels.attention.warpgroup.elements import RECIPROCAL, Elements
from hlocc.kernels.attention.warpgroup.lines import Line

_SCANNED_ROWS = 8  # whose maxima a thread loads at once


class _GradientBlock(Block):
    form: Gradient

    def saved(self, row: Value) -> dict[str, Value]:
        saved = {op: self.by_row(self.point.buffers[operand])[row] for op, operand in self.form.saved.items()}
        return saved | {RECIPROCAL: elementary("divide", 1.0, saved["row-sum"])}

    def weights(self, elements: Elements) -> Iterator[Sequence[list[Value]]]:
        return zip(*(self.by_strip(elements.values(product.weight, 0.0)) for product in self.form.products))


class QueryGradientBlock(_GradientBlock):
    def start(self) -> None:
        for line in self.lines:
            line.point.given = self.saved(line.point.variables[ROW])
            if self.form.output:
                line.point.given["row-delta"] = delta = self._delta(line)
                self.store_statistic(self.results[-1], line, delta)

    def _delta(self, line: Line) -> Value:
        assert self.form.output and self.form.upstream
        both = zip(line.pieces(self.form.output), line.pieces(self.form.upstream[0]))
        products = reduce(Value.__add__, (select(x.is_inside, x.elements * y.elements, 0.0) for x, y in both))
        return reduce_wave(self.k, reduce_lanes([products], add), add, QUAD)[0]

    def has_empty_row(self) -> Value:
        return reduce(or_, (line.point.given["row-maximum"] <= MIN_SKIPPING_MAXIMUM for line in self.lines))


class KeyGradientBlock(_GradientBlock):
    """The rows are a tile's columns, so each thread needs many statistics. They pass through LDS."""

    def start(self) -> None:
        self.staged = {
            op: self.k.dynamic_shared(F32, self.tiles.swept) for op in (*self.form.saved, RECIPROCAL)
        }

    def prepare(self, start: Value) -> None:
        k = self.k
        with k.when(k.thread < self.tiles.swept):
            for op, value in self.saved(minimum(start + k.thread, self.scores.rows - 1)).items():
                self.staged[op][k.thread] = value
        k.barrier()

    def weights(self, elements: Elements) -> Iterator[Sequence[list[Value]]]:
        for op, staged in self.staged.items():
            pairs = staged.vectors(2, aligned=True).with_reused_loads()
            elements.give(op, [x for column in elements.columns[::2] for x in pairs[column]])
        return super().weights(elements)

    def has_empty_row(self) -> Value:
        k, rows = self.k, self.scores.rows
        maxima = self.by_row(self.point.buffers[self.form.saved["row-maximum"]])
        found = k.var(k.constant(False, PRED))
        with k.range(0, rows, _SCANNED_ROWS * WARPGROUP) as first:
            for n in range(_SCANNED_ROWS):
                found.value |= (
                    maxima[minimum(first + n * WARPGROUP + k.thread, rows - 1)] <= MIN_SKIPPING_MAXIMUM
                )
        return found.value
