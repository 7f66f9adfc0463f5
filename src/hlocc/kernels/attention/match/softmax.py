"""Recognizes the softmax, its statistics and its gradient, however they are spelled.

`e / sum(e)`, `e * (1 / sum(e))`, `exp(x - logsumexp(x))` and what autodiff makes of each are one function.
Terms are limited to analytic ops, and two analytic functions that agree at random points are equal. So each
term is evaluated on a few fixed random rows, in f64, and compared with what it might be.

Selects, infinities and NaNs are not analytic, so the sample is built to show them. Each row holds every combination
of the selects' conditions, one key has a weight of exactly zero, and two rows are wholly masked.
A sink equals the maximum in the first row, is above or below it in others, and is masked in the last.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hlocc.ir import dtypes
from hlocc.kernels.attention.form import STATISTICS
from hlocc.kernels.attention.match.terms import NotFusedError, Term, Terms, parts_of, parts_with

_MAX_CONDITIONS = 7
SAMPLE = (7, 2**_MAX_CONDITIONS)
# Far from zero, a form that does not subtract the maximum overflows. The last rows are wholly masked.
_ROW_OFFSETS = np.array([1, -6, 3, 900, -900, -np.inf, -np.inf])[:, None]
_SINK_OFFSETS = np.array([0, 0, 3, 900, -900, 0, -np.inf])[:, None]
_MAX_CONSTANT_SINK = 100  # the sample lies around it, and must keep its digits
_UNDERFLOWING_OFFSET = -2000
_TOLERANCE = 1e-11
_RELATIONS: dict[str, Callable[..., Any]] = {"EQ": np.equal, "GT": np.greater, "LT": np.less}
ANALYTIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "exponential": np.exp,
    "log": np.log,
    "select": np.where,
    "convert": lambda x: np.asarray(x, float),
    "sum": lambda x: np.broadcast_to(x, SAMPLE).sum(1, keepdims=True),
    "max": lambda x: np.broadcast_to(x, SAMPLE).max(1, keepdims=True),
}


class Softmax:
    """The softmax of `logit`, and a sample on which terms are compared with its parts.

    A `sink` is one more logit in each row, which counts in the maximum and the sum but has no value.
    """

    def __init__(self, terms: Terms, logit: Term, sink: Term | None = None) -> None:
        self.terms, self.logit, self.sink = terms, logit, sink
        self.maximum, self.total = terms.real("row-maximum"), terms.real("row-sum")
        self.exponent = terms.real("exponent", logit)
        inverse = terms.real("divide", terms.constant(1, dtypes.F32), self.total)
        self.probability = terms.real("multiply", self.exponent, inverse)
        zero = terms.constant(0, dtypes.F32)
        self._is_defined = terms.compare("GT", self.total, zero)
        self._nan_free = terms.real("select", self._is_defined, self.probability, zero)
        self._random = np.random.default_rng(0)
        self._values: dict[Term, Any] = {}
        self._combinations = self._random.permuted(np.broadcast_to(np.arange(SAMPLE[1]), SAMPLE), axis=1)
        self._conditions = 0
        self._linked: set[Term] = set()

        x = self._random.standard_normal(SAMPLE) + _ROW_OFFSETS + (sink.value or 0 if sink else 0)
        x[:, 0] += _UNDERFLOWING_OFFSET
        # The mask of `softmax(x, where=mask)`, which its result and gradient use again.
        self.mask = logit.args[0] if logit.op == "select" and logit.args[2].value == -np.inf else None
        if self.mask:
            self._values[self.mask] = self._new_condition() & np.isfinite(x)
            x = np.where(self._values[self.mask], x, -np.inf)
        with np.errstate(all="ignore"):
            maximum, total = x.max(1, keepdims=True), 0
            if sink:
                if sink.value is None:
                    self._values[sink] = self._random.standard_normal(_SINK_OFFSETS.shape) + _SINK_OFFSETS
                x[0] = np.minimum(x, self.value(sink))[0]
                maximum = np.maximum(x.max(1, keepdims=True), self.value(sink))
                total = np.exp(self.value(sink) - maximum)
            self._values |= {logit: x, self.maximum: maximum, self.exponent: np.exp(x - maximum)}
            self._values[self.total] = total + self._values[self.exponent].sum(1, keepdims=True)
        self._defined_rows = np.isfinite(maximum[:, 0])
        # A second sum, as logsumexp and the kernels have it: 0, and not NaN, for a row that is all -inf.
        self.safe_total = terms.make("row-sum", dtypes.F32, attr=1)
        self._values[self.safe_total] = np.nan_to_num(self._values[self.total])
        self._values[terms.real("upstream")] = self._random.standard_normal(SAMPLE)
        self._forms = [self.probability, self.exponent, self.total, self.safe_total, self.maximum]
        self._statistics = [self.maximum, self.total, self.safe_total]
        if sink:  # the maximum of logits that were already shifted
            self._statistics.append(terms.real("subtract", self.maximum, self.maximum))

    def expect_gradient(self, weight: Term) -> None:
        """From now on, also recognizes the logits' gradient of `weight @ values`."""
        upstream = self.terms.real("upstream")
        scaled = self.terms.replaced(weight, {self.probability: upstream}.get)
        delta = self.terms.real("row-delta")
        self._values[delta] = self.value(
            self.terms.real("sum", self.terms.real("multiply", weight, upstream))
        )
        gradient = self.terms.real("multiply", self.probability, self.terms.real("subtract", scaled, delta))
        self._forms.insert(0, gradient)
        if self.sink:  # its gradient is -delta times its weight
            # A select after an undefined softmax makes the kernel's delta zero, and leaves the program's NaN.
            unguarded = self.terms.real(
                "subtract", delta, self.terms.real("subtract", self.total, self.total)
            )
            for form in (delta, unguarded, self.terms.real("divide", delta, self.total)):
                self._statistics += [form, self.terms.real("negate", form)]
        if self.mask:
            zero = self.terms.constant(0, dtypes.F32)
            self._forms.append(self.terms.real("select", self.mask, gradient, zero))

    def expect_no_gradient_of_maximum(self, linked: dict[Term, Any]) -> None:
        """Takes the true values of terms that seemed arbitrary, with which that gradient may come to zero."""
        self._values |= linked
        self._linked = set(linked)

    def resolved(self, term: Term) -> Term:
        """`term` without reductions, in terms of what the kernels keep for each row."""
        result = self.terms.replaced(term, lambda part: self.form_of(part) if part.is_reduced else part)
        if result.is_reduced:
            raise NotFusedError(
                "a reduction over the keys is neither part of the softmax nor of its gradient"
            )
        return result

    def where_defined(self, weight: Term) -> Term:
        """`weight` in a row whose softmax is not NaN."""
        return self.terms.replaced(weight, {self._nan_free: self.probability}.get)

    def form_of(self, term: Term) -> Term | None:
        """A select never matches: `where(mask, p, 0)` is not `p` in a row that is wholly masked."""
        if term.op == "select" and term.args[0] is self.mask:
            return None
        if self._replaces_nan(term):
            return self._nan_free
        if self._linked and self._is_zero_for_ties(term):
            return self.terms.constant(0, dtypes.F32)
        return next((form for form in self._forms if self._equal(term, form)), None)

    def statistic_of(self, term: Term) -> Term | None:
        """What `term` is, if it can be had from the maximum, sum and delta that the kernels give for each row."""
        if self.sink and self._is_zero_for_ties(term):
            return self.terms.constant(0, dtypes.F32)
        return next((form for form in self._statistics if self._equal(term, form)), None)

    def is_maximum_with_sink(self, term: Term) -> bool:
        return self.sink is not None and _sink_of(term, self.logit) is self.sink

    def _compared_peaks(self, term: Term) -> list[Term]:
        """The arguments of a comparison of the sink and the maxima, as the gradient of their maximum has it."""
        if self.sink is None or term.direction not in _RELATIONS:
            return []
        peaks = [arg if arg is self.sink else _unrounded(arg) for arg in term.args]
        known = (self.sink, self.terms.real("max", self.logit))
        return peaks if all(x in known or self.is_maximum_with_sink(x) for x in peaks) else []

    def _replaces_nan(self, term: Term) -> bool:
        """Whether `term` is the softmax with zero for NaN, as `nan_to_num` or a test of the row's maximum gives."""
        if term.op != "select":
            return False
        condition, first, second = term.args
        if self._tests_for_infinity(condition):
            return self._replaces_nan(second)
        if self._tests_for_nan(condition):
            return first.value == 0 and self._equal(second, self.probability)
        if condition.op == "is-finite" and self._equal(condition.args[0], self.maximum):
            return second.value == 0 and self._equal(first, self.probability)
        return False

    def _tests_for_nan(self, term: Term) -> bool:
        """Of the softmax, which is NaN in all of a row or in none of it."""
        if term.direction != "NE" or term.args[0] is not term.args[1]:
            return False
        return self._equal(_unrounded(term.args[0]), self.probability)

    def _tests_for_infinity(self, term: Term) -> bool:
        """Of the softmax, which is never infinite."""
        if term.direction != "EQ" or term.args[1].value not in (np.inf, -np.inf):
            return False
        tested = _unrounded(term.args[0])
        return self._equal(tested, self.probability) or self._replaces_nan(tested)

    def _is_zero_for_ties(self, term: Term) -> bool:
        has_tie = any(part.is_reduced for part in parts_with("compare", term))
        value = self.value(term) if has_tie and term.dtype.is_float else None
        return value is not None and bool((np.abs(value[self._defined_rows]) <= _TOLERANCE).all())

    def _equal(self, term: Term, form: Term) -> bool:
        value, expected = self.value(term), self.value(form)
        if value is None or expected is None or np.shape(value) != expected.shape:
            return False
        with np.errstate(all="ignore"):
            near = (np.abs(value - expected) <= _TOLERANCE) & (expected != 0)
        return bool((near | (value == expected) | (np.isnan(value) & np.isnan(expected))).all())

    def value(self, term: Term) -> Any:
        """On the sample; None if it is not analytic."""
        if term not in self._values:
            with np.errstate(all="ignore"):
                self._values[term] = self._evaluate(term)
        return self._values[term]

    def _evaluate(self, term: Term) -> Any:
        if term.op == "constant":
            return np.float64(term.value)
        is_outside = not term.is_scored and term.ops.isdisjoint(STATISTICS)
        if is_outside and self._linked.isdisjoint(parts_of([term])):
            return self._new_condition() if term.dtype is dtypes.PRED else self._random.random(SAMPLE) + 0.5
        if self._tests_for_nan(term):
            return np.isnan(self.value(self.probability))
        if self._tests_for_infinity(term):
            return np.zeros(SAMPLE, bool)
        if term.direction and (peaks := self._compared_peaks(term)):
            return _RELATIONS[term.direction](*map(self.value, peaks))
        args = [self.value(arg) for arg in term.args]
        if any(arg is None for arg in args):
            return None
        if term.op in ANALYTIC:
            return ANALYTIC[term.op](*args)
        # Ops that are not analytic are allowed only where the usual spellings have them.
        ops = {arg.op for arg in term.args}
        has_maximum = "max" in ops or any(map(self.is_maximum_with_sink, term.args))
        if term.direction == "EQ" and self.logit in term.args and has_maximum:
            return np.equal(*args)
        if self.sink and term.op == "maximum" and "max" in ops:
            return np.maximum(*args)
        if term.op == "is-finite" and has_maximum:
            return np.isfinite(*args)
        if term.op == "abs" and self._is_total(term.args[0]):
            return args[0]
        if term.direction == "GE" and term.args[1].value == 0 and self._is_total(term.args[0]):
            return args[0] >= 0  # from the derivative of abs
        return None

    def _is_total(self, term: Term) -> bool:
        return self._equal(term, self.total) or self._equal(term, self.safe_total)

    def _new_condition(self) -> Any:
        """A sample that takes both values for each combination of the earlier conditions."""
        if self._conditions == _MAX_CONDITIONS:
            raise NotFusedError(f"the weights are selected by more than {_MAX_CONDITIONS} conditions")
        bits = self._combinations >> self._conditions
        self._conditions += 1
        return bits % 2 == 1

    def guard_of(self, weight: Term) -> Term:
        """Where `weight` is NaN in a row whose softmax is, since no select puts zero in its place."""
        if weight in (self.probability, self.exponent, self._nan_free):
            return self.terms.constant(weight is not self._nan_free, dtypes.PRED)
        (scored,) = (arg for arg in weight.args if arg.is_scored)
        if weight.op != "select":
            return self.guard_of(scored)
        condition = weight.args[0] if scored is weight.args[1] else self.terms.negation(weight.args[0])
        return self.terms.conjunction(condition, self.guard_of(scored))


def find_sink(logit: Term, weights: Iterable[Term], keys: frozenset[int]) -> Term | None:
    """What the weights join with the rows' maxima, if it is one number for each row."""
    for sink in filter(None, (_sink_of(part, logit) for part in parts_of(weights))):
        varies = any(part.node.index and part.index.variables & keys for part in parts_of([sink]))
        if not varies and abs(sink.value or 0) <= _MAX_CONSTANT_SINK:
            return sink
    return None


def _sink_of(term: Term, logit: Term) -> Term | None:
    """The `x` of `maximum(max(logit), x)`."""
    for peak, other in (term.args, term.args[::-1]) if term.op == "maximum" else ():
        if peak.op == "max" and peak.args[0] is logit and not other.is_scored:
            return other
    return None


def _unrounded(term: Term) -> Term:
    return term.args[0] if term.op == "round" else term


def is_linear(term: Term, base: Term) -> bool:
    """Whether `term` is `base` times factors that do not depend on the scores, such as dropout's."""
    if term is base:
        return True
    scored = [arg for arg in term.args if arg.is_scored or "row-sum" in arg.ops or "row-maximum" in arg.ops]
    if len(scored) != 1 or not is_linear(scored[0], base):
        return False
    if term.op == "select":
        return any(arg.value == 0 for arg in term.args[1:])
    return term.op in ("multiply", "negate") or (term.op == "divide" and scored[0] is term.args[0])


def vanishes(term: Term) -> bool:
    """Whether `term` is zero wherever the exponent is, given finite inputs."""
    zero: set[Term] = set()
    for part in parts_of([term]):
        known = [arg in zero for arg in part.args]
        rules = {
            "exponent": True,
            "constant": part.value == 0,
            "multiply": any(known),
            "select": all(known[1:]),
            **dict.fromkeys(("add", "subtract"), all(known)),
            **dict.fromkeys(("divide", "negate", "round"), any(known[:1])),
        }
        if rules.get(part.op):
            zero.add(part)
    return term in zero
