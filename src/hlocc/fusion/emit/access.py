"""What a kernel's indices say about the best way to walk its domain."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import gcd, prod
from operator import mul
from typing import NamedTuple

from hlocc.fusion.kernel import BATCH, COLUMN, ROW, FusedKernel
from hlocc.intmath import ceil_div
from hlocc.loops import index as ix
from hlocc.loops.index import QUOTIENT, Index
from hlocc.loops.scalar import loaded_nodes
from hlocc.passes.op_costs import op_cost

VECTOR_BYTES = 16  # of a GPU's widest access
_MIN_TRANSPOSED = 8  # elements along each side
_MAX_TRANSPOSED_LOADS = 4
_RECORD_SIZES = (2, 3, 4)
_LINE = 3  # a variable beside those of the domain


def element_cost(kernel: FusedKernel) -> int:
    return sum(op_cost(node.op) for node in kernel.nodes) + len(kernel.stores)


def column_dims(kernel: FusedKernel) -> tuple[int, ...]:
    """The dimensions into which the kernel's indices split the column."""
    columns, atoms = kernel.domain[COLUMN], (atom for index in kernel.indices for atom in index.atoms())
    dims, stride = [], 1
    for divisor in sorted(
        {a.number for a in atoms if a.kind == QUOTIENT and a.inner.stride(COLUMN) in (1, -1)}
    ):
        if divisor % stride == 0 and columns % divisor == 0 and divisor < columns:
            dims.append(divisor // stride)
            stride = divisor
    return (columns // stride, *reversed(dims))


def line_length(kernel: FusedKernel, shortest: int) -> int:
    """How many columns in a row have indices that need no division."""
    dims = column_dims(kernel)
    return next((size for size in accumulate(reversed(dims), mul) if size >= shortest), prod(dims))


def _in_lines(kernel: FusedKernel, length: int) -> tuple[Index, ...]:
    """The domain's variables with each row cut into lines, so that COLUMN runs along one line."""
    batches, rows, columns = kernel.domain
    column = ix.variable(COLUMN, length).plus(ix.variable(_LINE, columns // length), length)
    return ix.variable(BATCH, batches), ix.variable(ROW, rows), column


def plain_stretches(kernel: FusedKernel, length: int) -> list[range]:
    """Cuts a line where a pad or concatenate passes from one part to the next. Empty if there is no such place."""
    at, cuts = _in_lines(kernel, length), set[int]()
    for node, tested in kernel.indexed("within"):
        index = ix.substitute(tested, at)
        if len(index.terms) == 1 and (stride := index.stride(COLUMN)):
            edges = (edge - index.offset for edge in (0, node.limit))
            cuts.update(ceil_div(edge, stride) if stride > 0 else edge // stride + 1 for edge in edges)
    inner = sorted(cut for cut in cuts if 0 < cut < length)
    return [range(*pair) for pair in pairwise([0, *inner, length])] if inner else []


def pads_last_row(kernel: FusedKernel) -> bool:
    """Whether only the last row needs its range tests, as in a long reduction that was padded to be split."""
    batches, rows, columns = kernel.domain
    others = ix.variable(BATCH, batches), ix.variable(ROW, rows - 1), ix.variable(COLUMN, columns)
    holds = [
        ix.is_within(ix.substitute(index, others), node.limit) for node, index in kernel.indexed("within")
    ]
    return rows > 2 and bool(holds) and all(holds)


def longest_chain(kernel: FusedKernel) -> int:
    depths: list[int] = []
    for node in kernel.nodes:
        depths.append(1 + max((depths[arg] for arg in node.args), default=0))
    return max(depths)


def with_rows(kernel: FusedKernel, columns: int) -> FusedKernel:
    """The same kernel with its rows cut into shorter ones. With reductions, it serves only to judge indices."""
    batches, rows, length = kernel.domain
    row, line = ix.split(ix.variable(ROW, rows * length // columns), (rows, length // columns))
    at = (ix.variable(BATCH, batches), row, ix.variable(COLUMN, columns).plus(line, columns))
    nodes = tuple(n._replace(index=ix.substitute(n.index, at)) if n.index else n for n in kernel.nodes)
    stores = tuple(store._replace(index=ix.substitute(store.index, at)) for store in kernel.stores)
    return replace(kernel, domain=(batches, rows * length // columns, columns), nodes=nodes, stores=stores)


def varying_nodes(kernel: FusedKernel, variable: int) -> set[int]:
    """The nodes whose value depends on a variable of the domain."""
    varying: set[int] = set()
    for number, node in enumerate(kernel.nodes):
        if node.op == "reduce":
            if node.reducer.axis != variable:
                varying.add(number)
        elif not varying.isdisjoint(node.needs()) or (node.index and node.index.stride(variable) != 0):
            varying.add(number)
    return varying


def stepwise_nodes(kernel: FusedKernel) -> tuple[int, frozenset[int]]:
    """A period, and the nodes whose values change only at columns that are multiples of it."""
    period = column_dims(kernel)[-1]
    if period == kernel.domain[COLUMN]:
        return period, frozenset()
    at, varying, found = _in_lines(kernel, period), varying_nodes(kernel, COLUMN), set[int]()
    for number in sorted(varying):
        node = kernel.nodes[number]
        is_level = node.index is None or ix.substitute(node.index, at).stride(COLUMN) == 0
        if is_level and node.op != "reduce" and all(n in found or n not in varying for n in node.needs()):
            found.add(number)
    return period, frozenset(found)


def scattered_loads(kernel: FusedKernel) -> int:
    """How many loads go to a place that each column computes, in a buffer about as large as the domain."""
    own = varying_nodes(kernel, COLUMN) - stepwise_nodes(kernel)[1]
    loads = (node for node, index in kernel.indexed("load") if not own.isdisjoint(loaded_nodes(index)))
    return sum(4 * kernel.buffers[node.buffer].size >= prod(kernel.domain) for node in loads)


def narrowest_stream(kernel: FusedKernel) -> int:
    """The fewest bytes in a row that a point touches, of the buffers that are about as large as the domain."""
    fields = Counter(store.buffer for store in kernel.stores if store.index.stride(COLUMN) in _RECORD_SIZES)
    for node, index in kernel.indexed("load"):
        if (stride := index.stride(COLUMN)) and stride in _RECORD_SIZES:
            fields[node.buffer] = stride
    sizes = [buffer.dtype.itemsize * max(fields[n], 1) for n, buffer in enumerate(kernel.buffers)]
    large = [size for size, b in zip(sizes, kernel.buffers) if 4 * b.size >= prod(kernel.domain)]
    return min(large or sizes, key=lambda size: gcd(size, VECTOR_BYTES))


class Transposition(NamedTuple):
    """Loads that are contiguous along `axis` of `dims`, while the kernel writes along the last."""

    dims: tuple[int, ...]
    axis: int
    loads: tuple[int, ...]

    @property
    def sides(self) -> tuple[int, int]:
        """The height and width of the output's transposed matrices."""
        return self.dims[self.axis], self.dims[-1]

    @property
    def outer_dims(self) -> tuple[int, ...]:
        return self.dims[: self.axis] + self.dims[self.axis + 1 : -1]

    @property
    def step(self) -> int:
        """The kernel's columns between neighbours along the axis."""
        return prod(self.dims[self.axis + 1 :])

    def gap(self, kernel: FusedKernel, load: int) -> int:
        """How far apart a load's elements are along the last dimension."""
        return _by_axes(kernel, load, self.dims).stride(len(self.dims) - 1) or 0

    def point(self, outer: Index, along: Index, last: Index) -> Sequence[Index]:
        rest = ix.split(outer, self.outer_dims)
        return ix.ZERO, ix.ZERO, ix.join((*rest[: self.axis], along, *rest[self.axis :], last), self.dims)


def _by_axes(kernel: FusedKernel, load: int, dims: tuple[int, ...]) -> Index:
    """A load's index in a flat kernel, with a variable for each of the column's dimensions."""
    column = ix.join([ix.variable(axis, size) for axis, size in enumerate(dims)], dims)
    return ix.substitute(kernel.nodes[load].index, (ix.ZERO, ix.ZERO, column))


def find_transposition(kernel: FusedKernel) -> Transposition | None:
    """The axis along which most strided loads of a flat kernel are contiguous, if there is one."""
    if not kernel.is_flat or any(store.combiner for store in kernel.stores):
        return None
    dims, found = column_dims(kernel), dict[int, list[int]]()
    if len(dims) < 2 or dims[-1] < _MIN_TRANSPOSED:
        return None
    for load in kernel.direct_loads:
        index = _by_axes(kernel, load, dims)
        if abs(index.stride(len(dims) - 1) or 0) >= _MIN_TRANSPOSED:
            for axis, size in enumerate(dims[:-1]):
                if index.stride(axis) == 1 and size >= _MIN_TRANSPOSED:
                    found.setdefault(axis, []).append(load)
    if not found:
        return None
    axis = max(found, key=lambda axis: len(found[axis]))
    return Transposition(dims, axis, tuple(found[axis][:_MAX_TRANSPOSED_LOADS]))
