"""Recognizes comparators that order by keys, which need no comparing at all.

    f(a) < f(b)                                      has the key f
    f(a) < f(b) or (f(a) == f(b) and g(a) > g(b))    has the keys f, and g descending

Here `a` stands for all the operands' elements at one position, and `b` for those at the other.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hlocc.dsl import Value, apply_function, from_storage, select, to_storage
from hlocc.ir import DType
from hlocc.ir.dtypes import PRED, U32, U64
from hlocc.loops.scalar import Function, Node, Nodes, reachable


class Key(NamedTuple):
    function: Function  # of one element of each operand
    descending: bool
    total_order: bool  # otherwise -0 ties with +0

    @property
    def dtype(self) -> DType:
        return self.function.nodes[self.function.results[0]].dtype

    @property
    def bits(self) -> int:
        """How many of the low bits can differ, which is fewer if the key is masked."""
        nodes, result = self.function.nodes, self.function.nodes[self.function.results[0]]
        masks = [nodes[arg].bits for arg in result.args if result.op == "and" and nodes[arg].op == "constant"]
        return max(min([self.dtype.bits, *(mask.bit_length() for mask in masks)]), 1)

    @property
    def code_type(self) -> DType:
        return U64 if self.dtype.bits == 64 else U32

    def encode(self, raw: Sequence[Value]) -> Value:
        """An unsigned integer that rises in the sorted order, from the stored bits of the operands."""
        nodes, dtype = self.function.nodes, self.dtype
        result = nodes[self.function.results[0]]
        if result.op == "round":
            result = nodes[result.args[0]]
        if result.op == "argument" and dtype is not PRED:
            bits = raw[result.position].unsigned  # a trip through registers could lose the sign of a NaN
        else:
            types = {node.position: node.dtype for node in nodes if node.op == "argument"}
            args = [from_storage(x, types[n]) if n in types else x for n, x in enumerate(raw)]
            bits = to_storage(apply_function(self.function, args)[0], dtype).unsigned
        sign = 1 << bits.dtype.bits - 1
        if dtype.is_float:
            if not self.total_order:
                bits = select(bits == sign, 0, bits)
            bits ^= (bits.signed >> bits.dtype.bits - 1).unsigned | sign
        elif dtype.kind == "signed":
            bits ^= sign
        return (~bits if self.descending else bits).to(self.code_type)


def identity_key(dtype: DType, descending: bool) -> Key:
    return Key(Function((Node("argument", dtype, attr=0),), (0,)), descending, total_order=True)


def keys_of(comparator: Function) -> tuple[Key, ...] | None:
    """The comparator's keys, the most significant first, or None if it has another form."""
    return _Matcher(comparator).keys(comparator.results[0])


class _Matcher:
    def __init__(self, comparator: Function) -> None:
        self.nodes = comparator.nodes
        # Each node with `a` and `b` made the same, so that f(a) and f(b) get one number.
        self.merged = Nodes()
        self.twin: list[int] = []
        self.sides: list[frozenset[int]] = []
        for node in self.nodes:
            if node.op == "argument":
                self.sides.append(frozenset([node.position % 2]))
                node = node._replace(attr=node.position // 2)
            else:
                self.sides.append(frozenset().union(*(self.sides[arg] for arg in node.args)))
            self.twin.append(self.merged.add(node._replace(args=tuple(self.twin[arg] for arg in node.args))))

    def keys(self, number: int) -> tuple[Key, ...] | None:
        if key := self._key(number, ("LT", "LE", "GT", "GE")):
            return (key,)
        for decided, tied in self._either_way(number, "or"):
            key = self._key(decided, ("LT", "GT"))
            for equal, rest in self._either_way(tied, "and"):
                if key and self._key(equal, ("EQ",)) == key._replace(descending=False):
                    later = self.keys(rest)
                    return later and (key, *later)
        return None

    def _either_way(self, number: int, op: str) -> list[tuple[int, ...]]:
        node = self.nodes[number]
        return [node.args, node.args[::-1]] if node.op == op else []

    def _key(self, number: int, directions: tuple[str, ...]) -> Key | None:
        node = self.nodes[number]
        if node.op != "compare" or node.comparison.direction not in directions:
            return None
        (first, second), (direction, total_order) = node.args, node.comparison
        if self.twin[first] != self.twin[second]:
            return None
        if (self.sides[first], self.sides[second]) not in (({0}, {1}), ({1}, {0})):
            return None
        is_greater, starts_with_a = direction.startswith("G"), 0 in self.sides[first]
        descending = direction != "EQ" and is_greater == starts_with_a
        return Key(self._function(self.twin[first]), descending, total_order)

    def _function(self, result: int) -> Function:
        numbers = {old: new for new, old in enumerate(reachable(self.merged.items, [result]))}
        nodes = [self.merged.items[old] for old in numbers]
        renumbered = (node._replace(args=tuple(numbers[arg] for arg in node.args)) for node in nodes)
        return Function(tuple(renumbered), (numbers[result],))
