"""The link between the index algebra and the kernel language: indices that stand for values, and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from math import gcd, prod

from hlocc.dsl import Integer, KernelBuilder, Value, iota, minimum
from hlocc.dsl.ref import MAX_ALIGNMENT
from hlocc.fusion.emit.access import stepwise_nodes
from hlocc.fusion.kernel import FusedKernel
from hlocc.ir.dtypes import PRED, U32, U64
from hlocc.loops import index as ix
from hlocc.loops.index import LOADED, QUOTIENT, Atom, Index

LANE = 3  # the variable that runs over the lanes of a vector; a frame numbers its own from here on
_MAX_32_BIT_INDEX = 2**31 - 2**24  # leaves room for the threads and lanes that overshoot an array


@contextmanager
def launch(k: KernelBuilder, kernel: FusedKernel, blocks: int, threads: int = 1) -> Iterator["Frame"]:
    """Runs the body in each block of a GPU, or each task of the CPU."""
    with k.grid(blocks, threads) as block:
        yield Frame(k, kernel, block)


class Frame:
    """What all points of one kernel share: its buffers, and the values of its index variables."""

    def __init__(self, k: KernelBuilder, kernel: FusedKernel, block: Value) -> None:
        self.k, self.kernel = k, kernel
        types, count = [buffer.dtype for buffer in kernel.buffers], kernel.first_written
        # Each access states its own alignment. Knowing more, LLVM would widen a load past a buffer's end.
        self.buffers = k.arguments(types[:count], types[count:], aliased=kernel.aliased, align=1)
        self.sources = [buffer.raw.with_reused_loads() for buffer in self.buffers]  # loads precede stores
        self.index_type = U32 if _largest_index(kernel) < _MAX_32_BIT_INDEX else U64
        self.always = k.constant(True, PRED)
        self.period, self.stepwise = stepwise_nodes(kernel)
        self._variables: dict[int, Value] = {}
        self.block, self.thread = self.variable(block, k.blocks), self.variable(k.thread, k.threads)

    def integer(self, number: Integer) -> Value:
        return self.k.constant(number, self.index_type)

    def variable(self, value: Value, extent: int) -> Index:
        """An index that stands for `value`, which is in [0, extent)."""
        number = LANE + 1 + len(self._variables)
        self._variables[number] = value.to(self.index_type)
        return ix.variable(number, extent)

    @contextmanager
    def range(self, count: int) -> Iterator[Index]:
        """A loop whose counter is an index."""
        with self.k.range(self.integer(count)) as counter:
            yield self.variable(counter, count)

    def share(self, part: Index, size: int, total: int) -> tuple[Value, Value]:
        """The start and end of one part of [0, total), which is cut into parts of `size`."""
        if size >= total:
            return self.integer(0), self.integer(total)
        start = self.compute(part.times(size))
        return start, minimum(start + size, total)

    def clamped(self, index: Index, extent: int) -> tuple[Index, Value]:
        """The index moved back into [0, extent), so that loads need no branch, and whether it was there."""
        if index.bounds()[1] < extent:
            return index, self.always
        value = self.compute(index)
        return self.variable(minimum(value, extent - 1), extent), value < extent

    def compute(self, index: Index, lanes: int = 1, nodes: Mapping[int, Value] = {}) -> Value:
        """The value of an index. Terms that do not vary by lane are summed first, in scalar registers."""
        terms = [(self._atom(atom, lanes, nodes), factor) for atom, factor in index.terms]
        products = [x if factor == 1 else x * factor for x, factor in sorted(terms, key=lambda t: t[0].lanes)]
        if not products:
            return self.integer(index.offset)
        total = sum(products[1:], start=products[0])
        return total + index.offset if index.offset else total

    def _atom(self, atom: Atom, lanes: int, nodes: Mapping[int, Value]) -> Value:
        if atom.kind == QUOTIENT:
            return self.compute(atom.inner, lanes, nodes) // atom.number
        if atom.kind == LOADED:
            return nodes[atom.number].unsigned.to(self.index_type)
        return iota(self.integer(0), lanes) if atom.number == LANE else self._variables[atom.number]

    def alignment(self, buffer: int, index: Index) -> int:
        """The bytes that the address of an element is known to be a multiple of."""
        return gcd(MAX_ALIGNMENT, self.buffers[buffer].dtype.itemsize * gcd(index.offset, index.step))


@lru_cache(maxsize=1 << 12)
def in_lane(index: Index, lane: int) -> Index:
    """The index in one lane of a vector."""

    def fixed(atom: Atom) -> Index:
        return Index((), lane) if atom.kind != LOADED and atom.number == LANE else Index(((atom, 1),))

    return ix.replace_atoms(index, fixed)


def _largest_index(kernel: FusedKernel) -> int:
    """The largest number that must fit the index type. Sums may wrap around on the way to their results."""
    divided = [a.inner.bounds()[1] for index in kernel.indices for a in index.atoms() if a.kind == QUOTIENT]
    tested = [abs(n) for _, index in kernel.indexed("within") for n in index.bounds()]
    return max([prod(kernel.domain), *(buffer.size for buffer in kernel.buffers), *divided, *tested])
