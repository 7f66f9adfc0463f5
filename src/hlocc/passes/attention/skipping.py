"""Finds the tiles that a mask rules out, by interval arithmetic on the mask's own expression."""

from math import inf

from hlocc.ir import dtypes
from hlocc.ir.access import Access
from hlocc.ir.attention import FIRST_KEY, FIRST_ROW, KEY, LAST_KEY, LAST_ROW, ROW
from hlocc.passes.attention.terms import Term, Terms, parts_of

Interval = tuple[Term, Term]  # for a pred: whether it holds everywhere in the tile, and whether anywhere

_LOWEST_FILL = -1e3  # a selected constant above this is not taken for a mask
# An added mask only hides scores smaller than itself, so a score above half of this counts as infinite.
_LOWEST_ADDEND = -1e8
_ENDS = {ROW: (FIRST_ROW, LAST_ROW), KEY: (FIRST_KEY, LAST_KEY)}


class Skipping:
    def __init__(self, terms: Terms, rows: int, keys: int) -> None:
        self._terms, self._extents = terms, {ROW: rows, KEY: keys}
        self._false, self._true = (terms.constant(value, dtypes.PRED) for value in (False, True))
        self._intervals: dict[Term, Interval | None] = {}
        self._ceilings: dict[Term, tuple[Term, float]] = {}

    def find(self, logit: Term) -> tuple[Term | None, float]:
        """A condition on a tile, and a value that no logit in such a tile exceeds."""
        condition, ceiling = self._ceiling(logit)
        return (condition, ceiling) if "index" in condition.ops else (None, -inf)

    def idle_mask(self, logit: Term) -> tuple[Term, Term, Term] | None:
        """A select between scores and a constant, its scored argument, and when a whole tile takes that."""
        for term in parts_of([logit]):
            if term.op == "select" and any(arg.op == "constant" for arg in term.args[1:]) and term.is_scored:
                always, ever = self._truth(term.args[0])
                kept, when = (
                    (term.args[1], always)
                    if term.args[1].is_scored
                    else (term.args[2], self._logic("not", ever))
                )
                if "index" in when.ops and kept.is_scored:
                    return term, kept, when
        return None

    def _logic(self, op: str, *args: Term) -> Term:
        if op == "not" and args[0].value is not None:
            return self._false if args[0].value else self._true
        return self._terms.make(op, dtypes.PRED, *args)

    def _ceiling(self, term: Term) -> tuple[Term, float]:
        if term not in self._ceilings:
            condition, ceiling = self._find_ceiling(term)
            self._ceilings[term] = condition, (-inf if condition is self._false else ceiling)
        return self._ceilings[term]

    def _find_ceiling(self, term: Term) -> tuple[Term, float]:
        if term.op == "constant":
            return self._true if term.value <= _LOWEST_FILL else self._false, term.value
        if term.op == "select":
            always, ever = self._truth(term.args[0])
            (first, high), (second, other) = map(self._ceiling, term.args[1:])
            first, second = (
                self._logic("or", first, self._logic("not", ever)),
                self._logic("or", second, always),
            )
            return self._logic("and", first, second), max(high, other)
        if not term.is_scored and (interval := self._interval(term)):
            limit = self._terms.constant(_LOWEST_ADDEND, dtypes.F32)
            return self._terms.make("compare", dtypes.PRED, interval[1], limit, attr="LE"), _LOWEST_ADDEND
        if term.op == "add":
            low = [(when, high) for when, high in map(self._ceiling, term.args) if high <= _LOWEST_ADDEND / 8]
            if low:
                return self._logic("or", low[0][0], low[-1][0]), max(high for _, high in low) / 2
        if term.op in ("multiply", "divide") and 0 < (factor := term.args[1].value or 0) < inf:
            condition, ceiling = self._ceiling(term.args[0])
            return condition, 0.99 * ceiling * (factor if term.op == "multiply" else 1 / factor)
        return self._false, -inf

    def _truth(self, term: Term) -> Interval:
        return self._interval(term) or (self._false, self._true)

    def _interval(self, term: Term) -> Interval | None:
        if term not in self._intervals:
            usable = not term.is_scored and term.dtype not in (dtypes.S8, dtypes.U8, dtypes.U32)
            self._intervals[term] = self._find_interval(term) if usable else None
        return self._intervals[term]

    def _find_interval(self, term: Term) -> Interval | None:
        make, op = self._terms.make, term.op
        dtype = dtypes.S64 if term.dtype.is_integer else term.dtype  # so that bounds do not wrap
        if op == "index":
            low, high = (make("index", dtypes.S32, attr=self._end(term.attr, end)) for end in (0, 1))
            return make("convert", dtype, low), make("convert", dtype, high)
        if op == "constant" or (op == "load" and not term.attr[1].only(ROW, KEY).digits):
            return (make("convert", dtype, term) if term.dtype.is_integer else term,) * 2
        parts = [self._truth(x) if x.dtype is dtypes.PRED else self._interval(x) for x in term.args]
        args = [part for part in parts if part]
        if not args or len(args) < len(parts):
            return None
        (low, high), (other_low, other_high) = args[0], args[-1]
        if op == "compare":
            return self._comparison(term.attr, args[0], args[1])
        if op == "select":
            joins = ("and", "or") if dtype is dtypes.PRED else ("minimum", "maximum")
            low, high = (
                make("select", dtype, low, a, make("select", dtype, high, make(join, dtype, a, b), b))
                for join, a, b in zip(joins, args[1], args[2])
            )
            return low, high
        if dtype is dtypes.PRED:
            if op in ("and", "or"):
                return self._logic(op, low, other_low), self._logic(op, high, other_high)
            return (self._logic(op, high), self._logic(op, low)) if op == "not" else None
        if op in ("convert", "round") and not (term.dtype is dtypes.S32 and term.args[0].dtype is dtypes.S64):
            return make(op, dtype, low), make(op, dtype, high)
        if op in ("add", "minimum", "maximum"):
            return make(op, dtype, low, other_low), make(op, dtype, high, other_high)
        if op == "subtract":
            return make(op, dtype, low, other_high), make(op, dtype, high, other_low)
        if op == "negate":
            return make(op, dtype, high), make(op, dtype, low)
        if op == "abs":
            nearest = make("maximum", dtype, low, make("negate", dtype, high))
            farthest = make("maximum", dtype, high, make("negate", dtype, low))
            return make("maximum", dtype, nearest, self._terms.constant(0, dtype)), farthest
        factor = term.args[1].value if op == "divide" else term.args[-1].value or term.args[0].value
        if op in ("multiply", "divide") and factor and abs(factor) < inf:
            ends = make(op, dtype, low, other_low), make(op, dtype, high, other_high)
            return ends if factor > 0 else (ends[1], ends[0])
        return None

    def _comparison(self, direction: str, x: Interval, y: Interval) -> Interval | None:
        def holds(direction: str, a: Term, b: Term) -> Term:
            return self._terms.make("compare", dtypes.PRED, a, b, attr=direction)

        if x[0].dtype is dtypes.PRED:
            return None
        if direction in ("GT", "GE"):
            x, y, direction = y, x, "L" + direction[1]
        if direction in ("LT", "LE"):
            return holds(direction, x[1], y[0]), holds(direction, x[0], y[1])
        always = self._logic("and", holds("LE", x[1], y[0]), holds("LE", y[1], x[0]))
        ever = self._logic("and", holds("LE", x[0], y[1]), holds("LE", y[0], x[1]))
        return (always, ever) if direction == "EQ" else (self._logic("not", ever), self._logic("not", always))

    def _end(self, index: Access, end: int) -> Access:
        """Only a variable's leading digit grows with it. The others may take any value within a tile."""
        digits, offset = [], index.offset
        for digit in index.digits:
            if digit.variable not in _ENDS:
                digits.append(digit)
            elif digit.unit * digit.size == self._extents[digit.variable]:
                digits.append(digit._replace(variable=_ENDS[digit.variable][end]))
            else:
                offset += end * (digit.size - 1) * digit.stride
        return Access.of(digits, offset)
