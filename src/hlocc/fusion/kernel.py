"""The spec of a fused kernel: canonical and free of names, so that equal kernels compare equal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hlocc.dsl import KernelBuilder
from hlocc.ir import DType
from hlocc.loops.index import Index
from hlocc.loops.scalar import Function, Node, Numbering, loaded_nodes, reachable, renumbered
from hlocc.plan.spec import LlvmKernel

BATCH, ROW, COLUMN = range(3)  # the variables of a kernel's domain


class Store(NamedTuple):
    """Writes node `value` to element `index` of a buffer, where node `guard` is true."""

    buffer: int
    index: Index  # type: ignore[assignment]
    value: int
    guard: int | None = None
    combiner: Function | None = None  # of the old value and the new
    atomic: bool = False

    @property
    def is_sum(self) -> bool:
        return self.combiner is not None and self.combiner.opcode == "add"

    def moved(self, numbers: Numbering, variables: tuple[Index, ...] = ()) -> "Store":
        """The store in another list of nodes: see `Node.moved`."""
        index = renumbered(self.index, numbers, variables)
        guard = None if self.guard is None else numbers[self.guard]
        return self._replace(index=index, value=numbers[self.value], guard=guard)


class Buffer(NamedTuple):
    dtype: DType
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class FusedKernel(LlvmKernel):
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
    aliased: tuple[int, ...] = ()  # the buffers that share memory with another one

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Computed once, since a kernel is large and is looked up at each of its launches."""
        return hash((self.domain, self.buffers, self.nodes, self.stores))

    def __getstate__(self) -> dict[str, object]:
        """The fields alone, since another process hashes differently."""
        return {name: value for name, value in vars(self).items() if name != "_hash"}

    def build(self, k: KernelBuilder) -> None:
        from hlocc.fusion import emit  # which imports this module

        emit.build(k, self)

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
    def max_trips(self) -> int:
        """The most steps that its loop takes, or 1 without a loop."""
        return next((node.max_trips for node in self.nodes if node.op == "loop"), 1)

    @property
    def may_end_early(self) -> bool:
        """Whether its loop has a test, which follows the three arguments of each piece of state."""
        return any(node.op == "loop" and len(node.args) % 3 for node in self.nodes)

    @property
    def first_written(self) -> int:
        return min(store.buffer for store in self.stores)

    @property
    def indices(self) -> list[Index]:
        return [node.index for node in self.nodes if node.index is not None] + [s.index for s in self.stores]

    @property
    def direct_loads(self) -> list[int]:
        """The loads that need no other node."""
        return [number for number, node in enumerate(self.nodes) if node.op == "load" and not node.needs()]

    def indexed(self, op: str) -> list[tuple[Node, Index]]:
        """The nodes of an op that has an index, each with that."""
        return [(node, node.index) for node in self.nodes if node.op == op and node.index is not None]

    def stores_lacking(self, variable: int | None) -> list[Store]:
        return [store for store, level in zip(self.stores, self.levels) if level == variable]

    def with_aliases(self, shared: list[bool]) -> "FusedKernel":
        """The kernel for a launch in which the `shared` arguments are the same memory as another."""
        return replace(self, aliased=tuple(n for n, is_shared in enumerate(shared) if is_shared))


def needs_of(stores: Iterable[Store]) -> list[int]:
    """The nodes that the stores read."""
    return [n for s in stores for n in (s.value, *loaded_nodes(s.index), s.guard) if n is not None]


def without_dead_nodes(
    nodes: Sequence[Node], stores: Sequence[Store]
) -> tuple[tuple[Node, ...], tuple[Store, ...]]:
    new = {old: number for number, old in enumerate(reachable(nodes, needs_of(stores)))}
    if len(new) == len(nodes):
        return tuple(nodes), tuple(stores)
    return tuple(nodes[old].moved(new) for old in new), tuple(store.moved(new) for store in stores)
