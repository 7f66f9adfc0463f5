"""Kernel descriptions: canonical and free of names, so that equal kernels compare equal.

A description is an immutable value whose `repr` says all about it. That is the kernel's cache key.
"""

from typing import Any, NamedTuple

from hlocc.fusion.index import LOADED, Atom, Index, loaded, replace_atoms
from hlocc.ir import DType

BATCH, ROW, COLUMN = range(3)  # the variables of a kernel's domain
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


class Store(NamedTuple):
    buffer: int
    index: Index  # type: ignore[assignment]
    value: int
    guard: int | None = None
    combiner: Function | None = None  # of the old value and the new
    atomic: bool = False


class Buffer(NamedTuple):
    dtype: DType
    size: int


class Kernel(NamedTuple):
    """A fused loop over batch x row x column. Its arguments are `buffers`: those read, then those written.

    A reduction over COLUMN gives one value for each batch and row, and one over ROW for each batch and
    column. A store runs once for each value of the variables that its level has: see `levels`. In a kernel
    with a loop, the steps take the place of the rows.
    """

    domain: tuple[int, int, int]
    buffers: tuple[Buffer, ...]
    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    levels: tuple[int | None, ...]  # for each store, the variable that it lacks, if any
    copies: int = 1  # independent runs in one launch; run c's buffer b is argument b * copies + c
    aliased: tuple[int, ...] = ()  # the buffers that share memory with another one

    @property
    def is_flat(self) -> bool:
        """Whether it is one loop over the columns."""
        return (
            self.domain[:2] == (1, 1) and not any(self.levels) and all(n.op != "reduce" for n in self.nodes)
        )

    @property
    def has_loop(self) -> bool:
        return any(node.op == "loop" for node in self.nodes)

    @property
    def first_written(self) -> int:
        return min(store.buffer for store in self.stores)

    @property
    def indices(self) -> list[Index]:
        return [node.index for node in self.nodes if node.index is not None] + [s.index for s in self.stores]

    def with_aliases(self, shared: list[bool]) -> "Kernel":
        """`shared` tells for each of the launch's arguments whether another is the same memory."""
        return self._replace(
            aliased=tuple(sorted({n // self.copies for n, flag in enumerate(shared) if flag}))
        )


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


def store_needs(store: Store) -> list[int]:
    return [store.value, *loaded_nodes(store.index), *(() if store.guard is None else (store.guard,))]


def without_dead_nodes(nodes: list[Node], stores: list[Store]) -> tuple[tuple[Node, ...], tuple[Store, ...]]:
    live = reachable(nodes, [number for store in stores for number in store_needs(store)])
    new = {old: number for number, old in enumerate(live)}
    kept_nodes = [
        Node(n.op, n.dtype, tuple([new[a] for a in n.args]), n.attr, n.index and renumbered(n.index, new))
        for n in (nodes[old] for old in live)
    ]
    kept_stores = [
        s._replace(
            index=renumbered(s.index, new),
            value=new[s.value],
            guard=None if s.guard is None else new[s.guard],
        )
        for s in stores
    ]
    return tuple(kept_nodes), tuple(kept_stores)
