"""Recognizes comparators that order by keys, which need no comparing at all.

    f(a) < f(b)                                      has the key f
    f(a) < f(b) or (f(a) == f(b) and g(a) > g(b))    has the keys f, and g descending

Here `a` stands for all the operands' elements at one position, and `b` for those at the other.
"""

from typing import NamedTuple

from hlocc.ir import DType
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
        masks = [nodes[arg].attr for arg in result.args if result.op == "and" and nodes[arg].op == "constant"]
        return max(min([self.dtype.bits, *(mask.bit_length() for mask in masks)]), 1)


def identity_key(dtype: DType, descending: bool) -> Key:
    return Key(Function((Node("argument", dtype, attr=0),), (0,)), descending, total_order=True)


def keys_of(comparator: Function) -> tuple[Key, ...] | None:
    """The most significant key comes first."""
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
                self.sides.append(frozenset([node.attr % 2]))
                node = node._replace(attr=node.attr // 2)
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
        if node.op != "compare" or node.attr[0] not in directions:
            return None
        (first, second), (direction, total_order) = node.args, node.attr
        if self.twin[first] != self.twin[second]:
            return None
        if (self.sides[first], self.sides[second]) not in (({0}, {1}), ({1}, {0})):
            return None
        descending = direction != "EQ" and direction.startswith("G") == (0 in self.sides[first])
        return Key(self._function(self.twin[first]), descending, total_order)

    def _function(self, result: int) -> Function:
        numbers = {old: new for new, old in enumerate(reachable(self.merged.items, [result]))}
        nodes = [self.merged.items[old] for old in numbers]
        renumbered = (node._replace(args=tuple(numbers[arg] for arg in node.args)) for node in nodes)
        return Function(tuple(renumbered), (numbers[result],))
