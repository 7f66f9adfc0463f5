"""The scalar IR: a list of nodes, each one operation on earlier ones."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Final, Literal, NamedTuple

from hlocc.ir import DType
from hlocc.loops.index import LOADED, Atom, Index, loaded, replace_atoms, substitute

Numbering = Mapping[int, int] | Sequence[int]  # the new number of each node

# A product that no FMA may take in, and one that each step of its reduction does.
ROUNDED_PRODUCT: Final = "rounded"
SUMMED_PRODUCT: Final = "summed"


class Comparison(NamedTuple):
    direction: str  # as in HLO: EQ, NE, LT, LE, GT or GE
    total_order: bool = False


class Reducer(NamedTuple):
    function: "Function"
    axis: int | None = None  # the variable of the kernel's domain that is reduced, once that is known
    run: int = 1  # neighbouring columns that a reduction over the rows takes together


Attribute = int | Comparison | Reducer | Literal["rounded", "summed"] | None


class Node(NamedTuple):
    """One scalar operation. `args` are the numbers of earlier nodes. Read `attr` through the property of its op.

    `op` is an elementwise opcode, or:
      constant  has these `bits`
      index     the value of `index`
      within    whether 0 <= index < `limit`
      load      element `index` of a `buffer`; where the optional argument is false, anything
      local     in a per-example kernel, element `index` of the slot that `buffer` numbers
      round     a bf16 value, which may carry the precision of f32, as it would be stored
      multiply-add, multiply-subtract, negated-multiply-add   the FMAs a * b + c, a * b - c and c - a * b
      reduce    of N values, from N initial values, by a `reducer`
      state     one scalar of a loop's state, at the start of a step; it has an index if it differs by column
      loop      of N states, their first values, their next ones, and perhaps whether to go on, for `max_trips`
      result    of a reduce or loop, at a `position`
      argument  of a Function, at a `position`
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    attr: Attribute = None
    index: Index | None = None  # type: ignore[assignment]

    def needs(self) -> tuple[int, ...]:
        """The nodes that must be computed first."""
        if self.index is None:
            return self.args
        return self.args + loaded_nodes(self.index)

    def moved(self, numbers: Numbering, variables: tuple[Index, ...] = ()) -> "Node":
        """The node in another list, with its needs renumbered and its index over other `variables`, if given."""
        index = self.index and renumbered(self.index, numbers, variables)
        return Node(self.op, self.dtype, tuple([numbers[arg] for arg in self.args]), self.attr, index)

    @property
    def is_summed_product(self) -> bool:
        return self.attr == SUMMED_PRODUCT

    def _integer(self, *ops: str) -> int:
        assert self.op in ops and isinstance(self.attr, int)
        return self.attr

    @property
    def bits(self) -> int:
        return self._integer("constant")

    @property
    def limit(self) -> int:
        return self._integer("within")

    @property
    def buffer(self) -> int:
        return self._integer("load", "local")

    @property
    def max_trips(self) -> int:
        return self._integer("loop")

    @property
    def position(self) -> int:
        return self._integer("argument", "result", "state")

    @property
    def comparison(self) -> Comparison:
        assert isinstance(self.attr, Comparison)
        return self.attr

    @property
    def reducer(self) -> Reducer:
        assert isinstance(self.attr, Reducer)
        return self.attr


class Function(NamedTuple):
    """A scalar computation, such as the combiner of a reduction."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    opcode: str | None = None  # set if it is one associative op


@lru_cache(maxsize=1 << 14)
def loaded_nodes(index: Index) -> tuple[int, ...]:
    return tuple(atom.number for atom in index.atoms() if atom.kind == LOADED)


def renumbered(index: Index, numbers: Numbering, variables: tuple[Index, ...] = ()) -> Index:
    """The index with its loaded values taken from nodes `numbers[old]`, and over other `variables`, if given."""

    def moved(atom: Atom) -> Index:
        return loaded(numbers[atom.number], atom.high) if atom.kind == LOADED else Index(((atom, 1),))

    if loaded_nodes(index):
        index = replace_atoms(index, moved)
    return substitute(index, variables) if variables else index


class Nodes:
    """A list of nodes in which equal ones have one number."""

    def __init__(self) -> None:
        self.items: list[Node] = []
        self._numbers: dict[Node, int] = {}

    def add(self, node: Node) -> int:
        number = self._numbers.setdefault(node, len(self.items))
        if number == len(self.items):
            self.items.append(node)
        return number


def reachable(nodes: Sequence[Node], roots: Iterable[int], stop: Container[int] = ()) -> list[int]:
    """The roots and what they need, in order. Nodes in `stop` are left out, with what only they need."""
    found: set[int] = set()
    pending = list(roots)
    while pending:
        number = pending.pop()
        if number not in found and number not in stop:
            found.add(number)
            pending.extend(nodes[number].needs())
    return sorted(found)


def dependents(nodes: Sequence[Node], sources: Iterable[int]) -> set[int]:
    """The sources, and every node that needs one of them."""
    found = set(sources)
    for number, node in enumerate(nodes):
        if not found.isdisjoint(node.needs()):
            found.add(number)
    return found
