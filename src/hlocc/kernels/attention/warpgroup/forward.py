"""A warpgroup's online softmax.

The exponents of a row are shifted by its maximum as it was when some logit last rose well above its shift. So in most
tiles the threads exchange nothing and the earlier sums stay as they are, which spares a quarter of the instructions.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import inf, nan
from operator import or_

from hlocc.dsl import Value, add, elementary, fma, hopper, reduce_wave, select
from hlocc.dsl.hopper import QUAD
from hlocc.dsl.value import intrinsic
from hlocc.ir.dtypes import BF16, F32
from hlocc.kernels.attention.form import KEY, MIN_SKIPPING_MAXIMUM, Forward
from hlocc.kernels.attention.warpgroup.block import Block, T
from hlocc.kernels.attention.warpgroup.elements import LOG2_E, Elements
from hlocc.kernels.attention.warpgroup.lines import Line

_MAX_EXCESS = 4.0  # of a logit over its shift
_MAX_FUSED_SHIFT = 128.0  # its product is then rounded by less than 1e-5


class ForwardBlock(Block):
    """For each of its lines, a thread has the shift, and its own part of the maximum and of the sum."""

    form: Forward

    def start(self) -> None:
        k, sink = self.k, self.form.sink
        sinks = [k.constant(-inf, F32) if sink is None else line.point.value(sink) for line in self.lines]
        self.maxima, self.shifts = k.vars(sinks), k.vars(sinks)
        self.totals = k.vars([select((x == -inf) | (k.lane % QUAD != 0), 0.0, x - x + 1.0) for x in sinks])

    def weights(self, elements: Elements) -> Iterator[Sequence[list[Value]]]:
        product = self.form.product
        is_exponent = self.scores.nodes[product.weight].op == "exponent"
        # A factor on the exponent may use up the range of an f16.
        excess = _MAX_EXCESS if is_exponent or product.factor.dtype is BF16 else 0.0
        powers = self._powers(self._by_line(elements.values(self.scores.logit, -inf)), excess)
        lines = list(enumerate(zip(self._by_line(elements.points), powers)))
        for strip, all_points in zip(self.by_strip(lines), self.by_strip(elements.points)):
            for n, (points, own) in strip:
                exponents = list(map(hopper.exp2, own))
                self.totals[n].value += _pairwise(Value.__add__, exponents)
                for point, exponent in zip(points, exponents):
                    point.given["exponent"] = exponent
            weights = [point.value(product.weight) for point in all_points]
            yield [weights if is_exponent else elements.padded(weights, 0.0)]

    def _powers(self, lines: list[list[Value]], excess: float) -> list[list[Value]]:
        """The shifted logits of each line, as powers of two. The shifts move if a logit is more than `excess` above.

        One FMA both shifts and scales, unless a shift is so large that rounding its product would matter.
        """
        k = self.k
        self.maxima.values = [_pairwise(_larger, [old, *new]) for old, new in zip(self.maxima.values, lines)]
        has_risen = [x > shift + excess for x, shift in zip(self.maxima.values, self.shifts.values)]
        is_large = [abs(_finite(shift)) > _MAX_FUSED_SHIFT for shift in self.shifts.values]
        logits = [k.vars(line) for line in lines]
        addends = k.vars([_finite(shift) * -LOG2_E for shift in self.shifts.values])
        with k.when(k.ballot(reduce(or_, has_risen + is_large)) != 0):
            self._shift_to_maxima()
            for line, shift in zip(logits, self.shifts.values):
                line.values = [logit - _finite(shift) for logit in line.values]
            addends.values = [k.constant(0.0, F32)] * len(lines)
        return [[fma(x, LOG2_E, addend) for x in line.values] for line, addend in zip(logits, addends.values)]

    def has_empty_row(self) -> Value:
        return reduce(or_, (shift <= MIN_SKIPPING_MAXIMUM for shift in self.shifts.values))

    def finish(self) -> None:
        self._shift_to_maxima()
        totals = reduce_wave(self.k, self.totals.values, add, QUAD)
        scales = [elementary("divide", 1.0, total) if self.form.normalized else 1.0 for total in totals]
        undefined = [self._undefined_result(line, total > 0.0) for line, total in zip(self.lines, totals)]
        self._update_sums(lambda n, x: select(totals[n] > 0.0, x * scales[n], undefined[n]))
        super().finish()
        for result, values in zip(self.results[1:], (self.shifts.values, totals)):
            for line, value in zip(self.lines, values):
                self.store_statistic(result, line, value)

    def _by_line(self, values: list[T]) -> list[list[T]]:
        return [line for strip in self.by_strip(values) for line in self.unit.by_line(strip)]

    def _update_sums(self, function: Callable[[int, Value], Value]) -> None:
        """`function` takes the number of one of the thread's lines, and a sum in it."""
        for strip, [sums] in enumerate(self.sums):
            places = self.unit.places(2 * len(sums.values))
            sums.values = [function(2 * strip + line, x) for (line, _), x in zip(places, sums.values)]

    def _shift_to_maxima(self) -> None:
        highest = reduce_wave(self.k, self.maxima.values, lambda xs, ys: list(map(_larger, xs, ys)), QUAD)
        decays = [self.point.exp(old - _finite(new)) for old, new in zip(self.shifts.values, highest)]
        self.shifts.values = highest
        self.totals.values = [total * decay for total, decay in zip(self.totals.values, decays)]
        self._update_sums(lambda n, x: x * decays[n])

    def _undefined_result(self, line: Line, is_defined: Value) -> Value:
        """What a row gives if its softmax is undefined. Only such a row sweeps over the guard again."""
        k, guard = self.k, self.form.guard
        if guard is None:
            return k.constant(nan, F32)
        result = k.var(k.constant(0.0, F32))
        with k.when(~is_defined), k.range(k.lane % QUAD, self.scores.keys, QUAD) as key:
            result.value = select(line.point.at({KEY: key}).value(guard), nan, result.value)
        return reduce_wave(k, [result.value], add, QUAD)[0]


def _finite(shift: Value) -> Value:
    return select(shift == -inf, 0.0, shift)


def _larger(x: Value, y: Value) -> Value:
    """It passes over a NaN, which the row's sum keeps."""
    return intrinsic("maxnum", x, y)


def _pairwise(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """As a tree, whose steps do not wait for each other."""
    half = len(values) // 2
    return (
        combine(_pairwise(combine, values[:half]), _pairwise(combine, values[half:])) if half else values[0]
    )
