"""Scalar expressions for one element of a score matrix. Equal expressions are the same object."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from hlocc.ir import DType, dtypes


class NotFusedError(Exception):
    """Says why a candidate stays as it is."""


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """An `ir.attention.Step`, or the `sum` or `max` of its argument over the keys."""

    op: str
    dtype: DType
    args: tuple["Term", ...]
    attr: Any
    ops: frozenset[str]  # its own and those of all its parts

    @property
    def is_scored(self) -> bool:
        """Whether it depends on a matrix product, unlike a mask or a bias."""
        return "score" in self.ops or "upstream" in self.ops

    @property
    def is_reduced(self) -> bool:
        return "sum" in self.ops or "max" in self.ops

    @property
    def value(self) -> Any:
        """Of a constant, as a Python number; otherwise None."""
        if self.op != "constant":
            return None
        value = np.array(self.attr, f"u{self.dtype.itemsize}").view(self.dtype.numpy)
        return float(value) if self.dtype.is_float else value.item()


def computed_as(dtype: DType) -> DType:
    return dtypes.F32 if dtype.is_float else dtype


class Terms:
    """Makes terms, in their simplest form."""

    def __init__(self) -> None:
        self._known: dict[Any, Term] = {}

    def make(self, op: str, dtype: DType, *args: Term, attr: Any = None) -> Term:
        key = (op, dtype, args, attr)
        if key not in self._known:
            ops = frozenset([op]).union(*(arg.ops for arg in args))
            self._known[key] = self._simpler(op, dtype, args) or Term(op, dtype, args, attr, ops)
        return self._known[key]

    def real(self, op: str, *args: Term) -> Term:
        return self.make(op, dtypes.F32, *args)

    def compare(self, direction: str, x: Term, y: Term) -> Term:
        return self.make("compare", dtypes.PRED, x, y, attr=direction)

    def negation(self, condition: Term) -> Term:
        return self.make("not", dtypes.PRED, condition)

    def conjunction(self, *conditions: Term) -> Term:
        return reduce(lambda x, y: self.make("and", dtypes.PRED, x, y), dict.fromkeys(conditions))

    def constant(self, value: Any, dtype: DType) -> Term:
        with np.errstate(all="ignore"):
            array = np.asarray(value).astype(dtype.numpy).astype(computed_as(dtype).numpy).reshape(1)
        return self.make("constant", computed_as(dtype), attr=int(array.view(f"u{array.itemsize}")[0]))

    def replaced(self, term: Term, replacement: Callable[[Term], Term | None]) -> Term:
        """`term` with each outermost part replaced for which there is a replacement."""
        done: dict[Term, Term] = {}

        def visit(part: Term) -> Term:
            if part not in done:
                done[part] = replacement(part) or self.make(
                    part.op, part.dtype, *map(visit, part.args), attr=part.attr
                )
            return done[part]

        return visit(term)

    def _simpler(self, op: str, dtype: DType, args: tuple[Term, ...]) -> Term | None:
        values = [arg.value for arg in args]
        if op in ("convert", "round") and values[0] is not None and dtype.is_float:
            return self.constant(values[0], dtype)
        if op == "convert" and computed_as(args[0].dtype) is dtype:
            return args[0]
        if op == "round" and (dtype.bits != 16 or args[0].dtype is dtype):
            return args[0]
        if op == "select" and values[0] is not None:
            return args[1] if values[0] else args[2]
        if op == "select" and dtype is dtypes.PRED and values[1:] == [True, False]:
            return args[0]
        if op == "not" and dtype is dtypes.PRED and values[0] is not None:
            return self.constant(not values[0], dtype)
        if dtype is dtypes.PRED and op in ("and", "or"):
            for known, other in (args, args[::-1]):
                if known.value is not None:
                    return other if known.value == (op == "and") else known
        if op == "maximum" and -np.inf in values:
            return args[1] if values[0] == -np.inf else args[0]
        return None


def parts_of(roots: Iterable[Term]) -> list[Term]:
    """The roots and all that they are made of, arguments first."""
    order: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in order:
            for arg in term.args:
                visit(arg)
            order[term] = None

    for root in roots:
        visit(root)
    return list(order)
