"""The scalar IR: a list of nodes, each one operation on earlier ones."""

from typing import Any, NamedTuple

from hlocc.ir import DType
from hlocc.loops.index import LOADED, Atom, Index, loaded, replace_atoms

# The `attr` of a product that no FMA may take in, and of one that each step of its reduction does.
ROUNDED_PRODUCT, SUMMED_PRODUCT = "rounded", "summed"


class Node(NamedTuple):
    """One scalar operation. `args` are the numbers of earlier nodes.

    op is an elementwise opcode, or:
      constant  attr: its bits
      index     the value of `index`
      within    whether 0 <= index < attr
      load      element `index` of buffer attr; where the optional argument is false, anything
      round     a bf16 value, which may carry the precision of f32, as it would be stored
      multiply-add, multiply-subtract, negated-multiply-add   the FMAs a * b + c, a * b - c and c - a * b
      reduce    args: N values and N initial values; attr: (ROW or COLUMN, Function)
      state     one scalar of a loop's state, at the start of a step; it has an index if it differs by column
      loop      args: N states, their first values, their next ones, and perhaps whether to go on; attr: the most steps
      result    one result of a reduce or loop; attr: which
      argument  of a Function; attr: which
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    attr: Any = None
    index: Index | None = None  # type: ignore[assignment]

    def needs(self) -> tuple[int, ...]:
        if self.index is None:
            return self.args
        return self.args + loaded_nodes(self.index)


class Function(NamedTuple):
    """A scalar computation, such as the combiner of a reduction."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    opcode: str | None = None  # set if it is one associative op


def loaded_nodes(index: Index) -> tuple[int, ...]:
    return tuple(atom.number for atom in index.atoms() if atom.kind == LOADED)


def renumbered(index: Index, numbers: Any) -> Index:
    """The index with its loaded values taken from nodes `numbers[old]`."""
    if not loaded_nodes(index):
        return index

    def moved(atom: Atom) -> Index:
        return loaded(numbers[atom.number], atom.high) if atom.kind == LOADED else Index(((atom, 1),))

    return replace_atoms(index, moved)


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


def reachable(nodes: "list[Node] | tuple[Node, ...]", roots: list[int], stop: Any = ()) -> list[int]:
    """The roots and what they need, in order. Nodes in `stop` are left out, with what only they need."""
    found: set[int] = set()
    pending = list(roots)
    while pending:
        number = pending.pop()
        if number not in found and number not in stop:
            found.add(number)
            pending.extend(nodes[number].needs())
    return sorted(found)
