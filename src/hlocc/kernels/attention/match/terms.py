"""The scalar IR as the matcher walks it: a term is a node together with the terms of its arguments."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from hlocc.ir import DType, Instruction, dtypes
from hlocc.loops.index import Index
from hlocc.loops.scalar import Comparison, Node, Nodes


class NotFusedError(Exception):
    """Says why a candidate stays as it is."""


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """A node of a `Terms`. Beside the ops of `form.py`, it may be the `sum` or `max` of its argument over the keys."""

    number: int
    node: Node
    args: tuple["Term", ...]
    ops: frozenset[str]  # its own and those of all its parts

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def index(self) -> Index:
        assert self.node.index is not None
        return self.node.index

    @property
    def direction(self) -> str | None:
        """Of a comparison; otherwise None."""
        return self.node.comparison.direction if self.op == "compare" else None

    @property
    def is_scored(self) -> bool:
        """Whether it depends on a matrix product, unlike a mask or a bias."""
        return "score" in self.ops or "upstream" in self.ops

    @property
    def is_reduced(self) -> bool:
        return "sum" in self.ops or "max" in self.ops

    @cached_property
    def value(self) -> float | None:
        """Of a constant, as a Python number; otherwise None."""
        if self.op != "constant":
            return None
        value = np.array(self.node.bits, f"u{self.dtype.itemsize}").view(self.dtype.numpy)
        return float(value) if self.dtype.is_float else int(value)


def computed_as(dtype: DType) -> DType:
    return dtypes.F32 if dtype.is_float else dtype


class Terms:
    """Makes terms in their simplest form, so that equal expressions are the same object."""

    def __init__(self) -> None:
        self._nodes, self._terms = Nodes(), dict[int, Term]()
        self._arrays: list[Instruction] = []  # what each buffer of a load is

    def _add(self, node: Node, args: tuple[Term, ...]) -> Term:
        node = Node(node.op, node.dtype, tuple([arg.number for arg in args]), node.attr, node.index)
        if (number := self._nodes.add(node)) not in self._terms:
            ops = frozenset([node.op]).union(*(arg.ops for arg in args))
            self._terms[number] = self._simpler(node.op, node.dtype, args) or Term(number, node, args, ops)
        return self._terms[number]

    def make(self, op: str, dtype: DType, *args: Term, attr: int | Comparison | None = None) -> Term:
        return self._add(Node(op, dtype, (), attr), args)

    def changed(self, term: Term, *args: Term, index: Index | None = None) -> Term:
        """`term` with other arguments, or at another index."""
        if index is None and args == term.args:
            return term
        return self._add(term.node._replace(index=index) if index else term.node, args)

    def index(self, index: Index) -> Term:
        return self._add(Node("index", dtypes.S32, index=index), ())

    def load(self, array: Instruction, index: Index) -> Term:
        if array not in self._arrays:
            self._arrays.append(array)
        return self._add(Node("load", array.dtype, (), self._arrays.index(array), index), ())

    def array_of(self, load: Term) -> Instruction:
        return self._arrays[load.node.buffer]

    def real(self, op: str, *args: Term) -> Term:
        return self.make(op, dtypes.F32, *args)

    def compare(self, direction: str, x: Term, y: Term) -> Term:
        return self.make("compare", dtypes.PRED, x, y, attr=Comparison(direction))

    def negation(self, condition: Term) -> Term:
        return self.make("not", dtypes.PRED, condition)

    def conjunction(self, *conditions: Term) -> Term:
        return reduce(lambda x, y: self.make("and", dtypes.PRED, x, y), dict.fromkeys(conditions))

    def constant(self, value: object, dtype: DType) -> Term:
        with np.errstate(all="ignore"):
            array = np.asarray(value).astype(dtype.numpy).astype(computed_as(dtype).numpy).reshape(1)
        return self.make("constant", computed_as(dtype), attr=int(array.view(f"u{array.itemsize}")[0]))

    def replaced(self, term: Term, replacement: Callable[[Term], Term | None]) -> Term:
        """`term` with each outermost part replaced for which there is a replacement."""
        return self._replaced(term, replacement, {})

    def _replaced(
        self, term: Term, replacement: Callable[[Term], Term | None], done: dict[Term, Term]
    ) -> Term:
        if term not in done:
            args = (self._replaced(arg, replacement, done) for arg in term.args)
            done[term] = replacement(term) or self.changed(term, *args)
        return done[term]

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
    for root in roots:
        _add_parts(root, order)
    return list(order)


def _add_parts(term: Term, order: dict[Term, None]) -> None:
    if term not in order:
        for arg in term.args:
            _add_parts(arg, order)
        order[term] = None


def parts_with(op: str, *roots: Term) -> list[Term]:
    return [part for part in parts_of(roots) if part.op == op]
