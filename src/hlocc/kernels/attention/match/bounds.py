"""Interval arithmetic: bounds on a term over one tile, as terms that the kernel evaluates for that tile.

Float bounds go through the same rounded, monotonic operations as the elements. Integer bounds are exact in s64.
Neither holds once a value wraps around or may be NaN, so each interval carries the condition under which it does.
"""

from collections.abc import Callable
from functools import reduce
from math import isnan
from typing import NamedTuple

import numpy as np

from hlocc.ir import DType, dtypes
from hlocc.kernels.attention.form import KEY, ROW, TILE_ENDS
from hlocc.kernels.attention.match import layout
from hlocc.kernels.attention.match.terms import Term, Terms, computed_as, parts_of
from hlocc.loops import index as ix
from hlocc.loops.index import Index

_MAX_INTEGER_BOUND = 2**31  # so that the product of two bounds fits in s64


class Interval(NamedTuple):
    low: Term
    high: Term
    holds: Term  # if so, every element is a number from `low` to `high`


class Truth(NamedTuple):
    """Of a predicate. Where nothing is known, `always` is false and `ever` is true."""

    always: Term
    ever: Term


class Bounds:
    """Finds the bounds of terms.

    `summarize` may give the range in a tile of a load that a condition tests. `measure` gives a rougher one for a
    score or a bias.
    """

    def __init__(
        self,
        terms: Terms,
        summarize: Callable[[Term], Interval | None] = lambda _: None,
        measure: Callable[[Term], tuple[Term, Term]] | None = None,
    ) -> None:
        self._terms, self._summarize, self._measure = terms, summarize, measure
        self._true = terms.constant(True, dtypes.PRED)
        self._unknown = Truth(terms.constant(False, dtypes.PRED), self._true)
        self._intervals: dict[Term, Interval | None] = {}
        self._truths: dict[Term, Truth] = {}

    def truth(self, term: Term) -> Truth:
        if term not in self._truths:
            self._truths[term] = self._find_truth(term)
        return self._truths[term]

    def interval(self, term: Term) -> Interval | None:
        if term not in self._intervals:
            self._intervals[term] = self._find_interval(term)
        return self._intervals[term]

    def selected(self, condition: Term, join: str, first: Term, second: Term) -> Term:
        """A bound on a select, from those of its arms. `join` gives one that holds for both."""
        make, dtype = self._terms.make, computed_as(first.dtype)
        always, ever = self.truth(condition)
        either = make("select", dtype, ever, make(join, dtype, first, second), second)
        return make("select", dtype, always, first, either)

    def _find_truth(self, term: Term) -> Truth:
        terms = self._terms
        if _is_uniform(term):
            return Truth(term, term)
        if term.op == "not":
            always, ever = self.truth(term.args[0])
            return Truth(terms.negation(ever), terms.negation(always))
        if term.op in ("and", "or", "select"):
            always_pair, ever_pair = zip(*map(self.truth, term.args[-2:]))
            if term.op == "select":
                condition = term.args[0]
                return Truth(
                    self.selected(condition, "and", *always_pair), self.selected(condition, "or", *ever_pair)
                )
            return Truth(*(terms.make(term.op, dtypes.PRED, *pair) for pair in (always_pair, ever_pair)))
        if term.op == "load" and (cell := self._summarize(term)):
            ever = terms.make("or", dtypes.PRED, terms.negation(cell.holds), cell.high)
            return Truth(terms.conjunction(cell.holds, cell.low), ever)
        if term.direction:
            x, y = (self._loaded(arg) or self.interval(arg) for arg in term.args)
            if x and y:
                always, ever = self._comparison(term.direction, x, y)
                holds = terms.conjunction(x.holds, y.holds)
                ever = terms.make("or", dtypes.PRED, terms.negation(holds), ever)
                return Truth(terms.conjunction(holds, always), ever)
        return self._unknown

    def _loaded(self, term: Term) -> Interval | None:
        if term.op != "load" or _is_uniform(term) or (cell := self._summarize(term)) is None:
            return None
        dtype = dtypes.S64 if term.dtype.is_integer else dtypes.F32
        low, high = (self._terms.make("convert", dtype, end) for end in (cell.low, cell.high))
        return Interval(low, high, self._terms.conjunction(cell.holds, self._fits(low, high, term.dtype)))

    def _comparison(self, direction: str, x: Interval, y: Interval) -> Truth:
        terms, compare = self._terms, self._terms.compare
        if direction in ("LT", "LE"):
            return Truth(compare(direction, x.high, y.low), compare(direction, x.low, y.high))
        if direction in ("GT", "GE"):
            return Truth(compare(direction, x.low, y.high), compare(direction, x.high, y.low))
        always = terms.conjunction(compare("LE", x.high, y.low), compare("LE", y.high, x.low))
        ever = terms.conjunction(compare("LE", x.low, y.high), compare("LE", y.low, x.high))
        return (
            Truth(always, ever) if direction == "EQ" else Truth(terms.negation(ever), terms.negation(always))
        )

    def _find_interval(self, term: Term) -> Interval | None:
        terms, make = self._terms, self._terms.make
        if term.dtype is dtypes.PRED:
            return Interval(*self.truth(term), self._true)
        dtype = dtypes.S64 if term.dtype.is_integer else dtypes.F32
        if term.op == "index":
            low, high = map(terms.index, _ends(term.index))
            return Interval(make("convert", dtype, low), make("convert", dtype, high), self._true)
        if term.value is not None:
            value = terms.constant(term.value, dtype)
            is_bound = not isnan(term.value) if dtype.is_float else abs(term.value) <= _MAX_INTEGER_BOUND
            return Interval(value, value, self._true) if is_bound else None
        if _is_uniform(term):
            value = make("convert", dtype, term)
            return Interval(value, value, self._fits(value, value, term.dtype))
        if term.op == "load" and not dtype.is_float:
            return self._loaded(term)
        if term.op in ("score", "load"):
            if self._measure is None:
                return None
            low, high = self._measure(term)
            return Interval(low, high, self._fits(low, high, dtype))

        args = [interval for interval in map(self.interval, term.args) if interval]
        if len(args) < len(term.args) or (ends := self._operation(term, dtype, args)) is None:
            return None
        holds = [arg.holds for arg in args]
        # Float ops that only choose among their arguments make no NaN of an infinity.
        if term.op not in ("select", "minimum", "maximum", "round"):
            holds.append(self._fits(*ends, term.dtype))
        return Interval(*ends, terms.conjunction(*holds))

    def _operation(self, term: Term, dtype: DType, args: list[Interval]) -> tuple[Term, Term] | None:
        make, op = self._terms.make, term.op
        if op == "select":
            condition, (_, x, y) = term.args[0], args
            return (
                self.selected(condition, "minimum", x.low, y.low),
                self.selected(condition, "maximum", x.high, y.high),
            )
        if op in ("convert", "round"):
            dtype = term.dtype if op == "round" else dtype
            return make(op, dtype, args[0].low), make(op, dtype, args[0].high)
        if op == "tanh":
            return self._terms.constant(-1, dtype), self._terms.constant(1, dtype)
        if op in ("add", "minimum", "maximum"):
            x, y = args
            return make(op, dtype, x.low, y.low), make(op, dtype, x.high, y.high)
        if op == "subtract":
            x, y = args
            return make(op, dtype, x.low, y.high), make(op, dtype, x.high, y.low)
        if op == "negate":
            return make(op, dtype, args[0].high), make(op, dtype, args[0].low)
        if op == "abs":
            low, high, _ = args[0]
            nearest = make("maximum", dtype, low, make("negate", dtype, high))
            farthest = make("maximum", dtype, high, make("negate", dtype, low))
            return make("maximum", dtype, nearest, self._terms.constant(0, dtype)), farthest
        if op == "multiply" or (op == "divide" and _is_uniform(term.args[1])):
            x, y = args
            corners = dict.fromkeys(make(op, dtype, a, b) for a in (x.low, x.high) for b in (y.low, y.high))
            return (
                reduce(lambda a, b: make("minimum", dtype, a, b), corners),
                reduce(lambda a, b: make("maximum", dtype, a, b), corners),
            )
        return None

    def _fits(self, low: Term, high: Term, dtype: DType) -> Term:
        """Whether the bounds are finite floats, or integers that `dtype` holds without wrapping around."""
        terms = self._terms
        if dtype.is_float:
            return terms.conjunction(*(terms.make("is-finite", dtypes.PRED, end) for end in (low, high)))
        limits = np.iinfo(dtype.numpy)
        lowest = terms.constant(max(limits.min, -_MAX_INTEGER_BOUND), dtypes.S64)
        highest = terms.constant(min(limits.max, _MAX_INTEGER_BOUND), dtypes.S64)
        return terms.conjunction(terms.compare("GE", low, lowest), terms.compare("LE", high, highest))


def _ends(index: Index) -> tuple[Index, Index]:
    """An index's bounds in a tile. Only a variable's leading digit grows with it: the others may take any value."""
    low, high, spread = [], [], 0
    for digit in index.digits():
        if digit.atom.number not in TILE_ENDS:
            low.append(digit)
            high.append(digit)
        elif digit.is_leading:
            first, last = TILE_ENDS[digit.atom.number]
            low.append(digit._replace(atom=digit.atom._replace(number=first)))
            high.append(digit._replace(atom=digit.atom._replace(number=last)))
        else:
            spread += (digit.size - 1) * digit.stride
    return ix.from_digits(low, index.offset), ix.from_digits(high, index.offset + spread)


def _is_uniform(term: Term) -> bool:
    """Whether `term` is the same for a whole matrix, as a decoding position or a head's slope is."""
    indices = [part.index for part in parts_of([term]) if part.op in ("index", "load")]
    return not term.is_scored and not layout.variables_of(indices) & {ROW, KEY}
