"""What a kernel's indices say about the best way to walk its domain."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import gcd, prod
from operator import mul
from typing import NamedTuple

from hlocc.fusion.cost import op_cost
from hlocc.fusion.kernel import BATCH, COLUMN, ROW, Kernel
from hlocc.loops import index as ix
from hlocc.loops.index import LOADED, QUOTIENT, Index

_SHORTEST_TILED = 8
_LINE = 3  # a variable beside those of the domain


def element_cost(kernel: Kernel) -> int:
    return sum(op_cost(node.op) for node in kernel.nodes) + len(kernel.stores)


def column_dims(kernel: Kernel) -> tuple[int, ...]:
    """The dimensions into which the kernel's indices split the column."""
    indices = kernel.indices
    divisors = {
        a.number
        for i in indices
        for a in i.atoms()
        if a.kind == QUOTIENT and a.inner.stride(COLUMN) in (1, -1)
    }
    dims, stride = [], 1
    for divisor in sorted(divisors):
        if divisor % stride == 0 and kernel.domain[COLUMN] % divisor == 0 and divisor < kernel.domain[COLUMN]:
            dims.append(divisor // stride)
            stride = divisor
    return (kernel.domain[COLUMN] // stride, *reversed(dims))


def line_length(kernel: Kernel, shortest: int) -> int:
    """How many columns in a row have indices that need no division."""
    dims = column_dims(kernel)
    return next((size for size in accumulate(reversed(dims), mul) if size >= shortest), prod(dims))


def plain_stretches(kernel: Kernel, length: int) -> list[range]:
    """Cuts a line where a pad or concatenate passes from one part to the next. Empty if there is no such place."""
    lines = ix.variable(_LINE, kernel.domain[COLUMN] // length)
    own = [ix.variable(number, size) for number, size in enumerate((*kernel.domain[:COLUMN], length))]
    at, cuts = (*own[:COLUMN], own[COLUMN].plus(lines, length)), set[int]()
    for node in kernel.nodes:
        if node.op == "within" and node.index is not None:
            index = ix.substitute(node.index, at)
            if len(index.terms) == 1 and (stride := index.stride(COLUMN)):
                edges = (edge - index.offset for edge in (0, node.attr))
                cuts.update(-(-edge // stride) if stride > 0 else edge // stride + 1 for edge in edges)
    inner = sorted(cut for cut in cuts if 0 < cut < length)
    return [range(*pair) for pair in pairwise([0, *inner, length])] if inner else []


def pads_last_row(kernel: Kernel) -> bool:
    """Whether only the last row needs its range tests, as in a long reduction that was padded to be split."""
    batches, rows, columns = kernel.domain
    others = ix.variable(BATCH, batches), ix.variable(ROW, rows - 1), ix.variable(COLUMN, columns)
    tests = [(node.index, node.attr) for node in kernel.nodes if node.op == "within" and node.index]
    return rows > 2 and bool(tests) and all(ix.is_within(ix.substitute(i, others), size) for i, size in tests)


def longest_chain(kernel: Kernel) -> int:
    depths: list[int] = []
    for node in kernel.nodes:
        depths.append(1 + max((depths[arg] for arg in node.args), default=0))
    return max(depths)


def with_rows(kernel: Kernel, columns: int) -> Kernel:
    """The same kernel with its rows cut into shorter ones. With reductions, it serves only to judge indices."""
    batches, rows, length = kernel.domain
    row, line = ix.split(ix.variable(ROW, rows * length // columns), (rows, length // columns))
    variables = (ix.variable(BATCH, batches), row, ix.variable(COLUMN, columns).plus(line, columns))
    nodes = [
        n if n.index is None else n._replace(index=ix.substitute(n.index, variables)) for n in kernel.nodes
    ]
    stores = [store._replace(index=ix.substitute(store.index, variables)) for store in kernel.stores]
    return kernel._replace(
        domain=(batches, rows * length // columns, columns), nodes=tuple(nodes), stores=tuple(stores)
    )


def varying_nodes(kernel: Kernel, variable: int) -> set[int]:
    """The nodes whose value depends on a variable of the domain."""
    varying: set[int] = set()
    for number, node in enumerate(kernel.nodes):
        if node.op == "reduce":
            varies = node.attr[0] != variable
        else:
            varies = not varying.isdisjoint(node.needs()) or (
                node.index is not None and node.index.stride(variable) != 0
            )
        if varies:
            varying.add(number)
    return varying


def stepwise_nodes(kernel: Kernel) -> tuple[int, frozenset[int]]:
    """A period, and the nodes whose values change only at columns that are multiples of it."""
    period, varying = column_dims(kernel)[-1], varying_nodes(kernel, COLUMN)
    if period == kernel.domain[COLUMN]:
        return period, frozenset()
    line = ix.variable(_LINE, kernel.domain[COLUMN] // period)
    at = (
        *(ix.variable(n, kernel.domain[n]) for n in (BATCH, ROW)),
        ix.variable(COLUMN, period).plus(line, period),
    )
    found: set[int] = set()
    for number in sorted(varying):
        node = kernel.nodes[number]
        is_level = node.index is None or ix.substitute(node.index, at).stride(COLUMN) == 0
        if is_level and node.op != "reduce" and all(n in found or n not in varying for n in node.needs()):
            found.add(number)
    return period, frozenset(found)


def narrowest_stream(kernel: Kernel) -> int:
    """The fewest bytes in a row that a point touches, of the buffers that are about as large as the domain."""
    fields = Counter(store.buffer for store in kernel.stores if store.index.stride(COLUMN) in (2, 3, 4))
    for node in kernel.nodes:
        if node.op == "load" and node.index and (stride := node.index.stride(COLUMN)) in (2, 3, 4):
            fields[node.attr] = stride or 1
    sizes = [buffer.dtype.itemsize * max(fields[n], 1) for n, buffer in enumerate(kernel.buffers)]
    large = [size for size, b in zip(sizes, kernel.buffers) if 4 * b.size >= prod(kernel.domain)]
    return min(large or sizes, key=lambda size: gcd(size, 16))


class Transposition(NamedTuple):
    """Loads that are contiguous along `axis` of `dims`, while the kernel writes along the last."""

    dims: tuple[int, ...]
    axis: int
    loads: tuple[int, ...]

    @property
    def outer_dims(self) -> tuple[int, ...]:
        return self.dims[: self.axis] + self.dims[self.axis + 1 : -1]

    def gap(self, kernel: Kernel, load: int) -> int:
        """How far apart a load's elements are along the last dimension."""
        flat = ix.join([ix.variable(axis, size) for axis, size in enumerate(self.dims)], self.dims)
        return (
            ix.substitute(kernel.nodes[load].index, (ix.ZERO, ix.ZERO, flat)).stride(len(self.dims) - 1) or 0
        )

    def point(self, outer: Index, along: Index, last: Index) -> Sequence[Index]:
        rest = ix.split(outer, self.outer_dims)
        return ix.ZERO, ix.ZERO, ix.join((*rest[: self.axis], along, *rest[self.axis :], last), self.dims)


def find_transposition(kernel: Kernel) -> Transposition | None:
    """For a kernel without reductions."""
    dims = column_dims(kernel)
    if len(dims) < 2 or dims[-1] < _SHORTEST_TILED or any(s.combiner for s in kernel.stores):
        return None
    flat = ix.join([ix.variable(axis, size) for axis, size in enumerate(dims)], dims)
    found: dict[int, list[int]] = {}
    for number, node in enumerate(kernel.nodes):
        if (
            node.op != "load"
            or node.index is None
            or node.args
            or any(a.kind == LOADED for a in node.index.atoms())
        ):
            continue
        index = ix.substitute(node.index, (ix.ZERO, ix.ZERO, flat))
        if abs(index.stride(len(dims) - 1) or 0) >= _SHORTEST_TILED:
            for axis, size in enumerate(dims[:-1]):
                if index.stride(axis) == 1 and size >= _SHORTEST_TILED:
                    found.setdefault(axis, []).append(number)
    if not found:
        return None
    axis = max(found, key=lambda axis: len(found[axis]))
    return Transposition(dims, axis, tuple(found[axis][:4]))
