"""Finds the tiles that a mask rules out.

Skipping a tile changes nothing if all its weights are exactly zero. That rests on these conditions:

1. No logit in the tile is above `MAX_SKIPPED_LOGIT`. The kernel evaluates an upper bound for each tile. A finite
   fill that is added hides only scores smaller than itself, so that bound uses the largest query, key and bias.
2. The row's maximum is so far above it that the exponents underflow. The kernel checks that for each row, and
   otherwise visits the skipped tiles after all.
3. Each weight is zero where the exponent is. `softmax.vanishes` proves that.

An infinity or a NaN that lies in a skipped tile is not read, and so does not turn those zeros into NaN.
"""

from collections.abc import Callable
from functools import cache, partial
from math import inf, prod

import numpy as np

from hlocc.ir import Instruction, dtypes
from hlocc.ir.array import Array
from hlocc.kernels.attention.form import MAX_SKIPPED_LOGIT
from hlocc.kernels.attention.match.bounds import Bounds, Interval
from hlocc.kernels.attention.match.summaries import summarize
from hlocc.kernels.attention.match.terms import Term, Terms, parts_with
from hlocc.loops import index as ix

_MAX_FLOAT = float(np.finfo(np.float32).max)
_ROUNDING_MARGIN = 2  # covers the rounding of a score's products and sums


class Skipping:
    """Bounds the logits of a tile. `factors` are the arrays of the queries and the keys, of that `depth`.

    If it `measures`, it bounds scores and biases by their arrays' largest elements. It summarizes stored masks of up
    to `max_summarized` elements. Each takes a pass over those arrays.
    """

    def __init__(
        self,
        terms: Terms,
        factors: tuple[Instruction, Instruction],
        depth: int,
        *,
        measures: bool,
        max_summarized: int,
    ) -> None:
        def summary(load: Term) -> Interval | None:
            size = prod(digit.size for digit in load.index.digits())
            return summarize(terms, load) if size <= max_summarized else None

        self._terms, cached = terms, cache(summary)
        measure = partial(_measure, terms, factors, depth, cache(_largest_magnitude)) if measures else None
        self._bounds, self._measured = Bounds(terms, cached), Bounds(terms, cached, measure)
        self._unbounded = terms.constant(_MAX_FLOAT, dtypes.F32)
        self._highests: dict[tuple[Term, Bounds], Term] = {}

    def condition(self, logit: Term) -> Term | None:
        """True for a tile in which no logit is above `MAX_SKIPPED_LOGIT`."""
        if not _fills(logit):
            return None
        limit = self._terms.constant(MAX_SKIPPED_LOGIT, dtypes.F32)
        condition = self._terms.compare("LE", self._highest(logit, self._bounds), limit)
        return condition if "index" in condition.ops else None

    def idle_mask(self, logit: Term) -> tuple[Term, Term, Term] | None:
        """A select between scores and a constant, its scored argument, and when a whole tile takes that."""
        for term in parts_with("select", logit):
            if any(arg.op == "constant" for arg in term.args[1:]):
                condition, first, second = term.args
                always, ever = self._bounds.truth(condition)
                kept, when = (first, always) if first.is_scored else (second, self._terms.negation(ever))
                if "index" in when.ops and kept.is_scored:
                    return term, kept, when
        return None

    def _highest(self, term: Term, bounds: Bounds) -> Term:
        """An upper bound over a tile. Unlike an interval, it survives a fill of -inf beside an unknown score."""
        if (term, bounds) not in self._highests:
            self._highests[term, bounds] = self._find_highest(term, bounds)
        return self._highests[term, bounds]

    def _find_highest(self, term: Term, bounds: Bounds) -> Term:
        terms = self._terms
        if term.op == "select":
            first, second = (self._highest(arm, bounds) for arm in term.args[1:])
            return self._bounds.selected(term.args[0], "maximum", first, second)
        if term.op == "round":
            return terms.make("round", term.dtype, self._highest(term.args[0], bounds))
        if term.op in ("multiply", "divide") and 0 < (term.args[1].value or 0) < inf and _fills(term.args[0]):
            return terms.real(term.op, self._highest(term.args[0], bounds), term.args[1])
        if term.op in ("add", "subtract") and (fills := _fills(term)):
            if "index" in term.ops and min(fills) < inf:
                bounds = self._measured
            first, second = term.args
            addends = first, second if term.op == "add" else terms.real("negate", second)
            # A bound that overflowed must not cancel a fill of -inf.
            finite = (terms.real("minimum", self._highest(x, bounds), self._unbounded) for x in addends)
            return terms.real("add", *finite)
        if interval := bounds.interval(term):
            return terms.real("select", interval.holds, interval.high, self._unbounded)
        return self._unbounded


def _measure(
    terms: Terms,
    factors: tuple[Instruction, Instruction],
    depth: int,
    magnitude: Callable[[Instruction], Instruction],
    term: Term,
) -> tuple[Term, Term]:
    """The range of a score or of a loaded bias, from one more pass over the arrays that it comes from."""

    def largest(array: Instruction) -> Term:
        return terms.load(magnitude(array), ix.ZERO)

    if term.op == "load":
        high = largest(terms.array_of(term))
    else:
        product = terms.real("multiply", *map(largest, factors))
        high = terms.real("multiply", product, terms.constant(_ROUNDING_MARGIN * depth, dtypes.F32))
    return terms.real("negate", high), high


def _fills(term: Term) -> list[float]:
    """The magnitudes of the constants that may be a mask's fill. They only say where bounds are worth finding."""
    constants = (part.value or 0 for part in parts_with("constant", term) if part.dtype.is_float)
    return [abs(value) for value in constants if abs(value) >= -MAX_SKIPPED_LOGIT]


def _largest_magnitude(array: Instruction) -> Instruction:
    return abs(Array(array).astype(dtypes.F32)).reduce("maximum", 0, *range(array.shape.rank)).inst
