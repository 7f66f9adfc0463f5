"""Kernel descriptions: canonical and free of names, so that equal kernels compare equal.

A description is an immutable value whose `repr` says all about it. That is the kernel's cache key.
"""

from typing import NamedTuple

from hlocc.ir import DType
from hlocc.loops.index import Index
from hlocc.loops.scalar import Function, Node, loaded_nodes, reachable, renumbered

BATCH, ROW, COLUMN = range(3)  # the variables of a kernel's domain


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
