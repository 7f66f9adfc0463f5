"""Lets one point of a kernel compute several elements: the x, y, z of a vector, or one of each stacked piece.

Along such a short axis the coordinate becomes a constant. A concatenate then computes only the piece that is
wanted, the elements share the work that they have in common, and no index is divided by the axis's length.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product, takewhile
from math import gcd, prod
from typing import NamedTuple

from hlocc.fusion.kernel import Store, without_dead_nodes
from hlocc.fusion.stages import OUTPUT, Body
from hlocc.ir import dtypes
from hlocc.loops import index as ix
from hlocc.loops.index import LOADED, QUOTIENT, VARIABLE, Index
from hlocc.loops.scalar import Node, Nodes
from hlocc.passes.split_reductions import MAX_INTERLEAVED

_MAX_ELEMENTS = 16
_MAX_NODES = 400


class Axis(NamedTuple):
    """A short axis of a row-major array."""

    stride: int
    length: int


Axes = tuple[Axis, ...]  # innermost first


@lru_cache(maxsize=1 << 10)
def short_axes(body: Body, widest_record: int) -> Axes:
    """The axes that a stage does well to interleave. A record is the neighbouring elements of one point."""
    if body.steps or any(store.combiner or store.guard is not None for store in body.stores):
        return ()
    chosen: list[Axis] = []
    for axis in dict.fromkeys([*_pieces(body), *_tiny_dims(body)]):
        end = axis.stride * axis.length
        is_apart = all(a.stride % end == 0 or axis.stride % (a.stride * a.length) == 0 for a in chosen)
        if axis.length > 1 and body.size % end == 0 and is_apart:
            trial = tuple(sorted([*chosen, axis]))
            fits = prod(a.length for a in trial) <= _MAX_ELEMENTS and _record(trial) <= widest_record
            if fits and interleaved(body, trial):
                chosen.append(axis)
    return tuple(sorted(chosen))


def _record(axes: Axes) -> int:
    size = 1
    for axis in axes:
        size *= axis.length if axis.stride == size else 1
    return size


def _pieces(body: Body) -> Iterator[Axis]:
    """The axes along which a pad or a concatenate chooses between a few equal parts."""
    tests: dict[Axis, list[int]] = {}
    for node in body.nodes:
        if node.op == "within" and node.index and (axis := _coordinate(node.index, body.size)):
            low = node.index.bounds()[0] if len(node.index.terms) == 1 else node.index.offset
            tests.setdefault(axis, []).extend((low, node.limit))
    for (stride, length), edges in tests.items():
        part = gcd(length, *edges)
        if length // part <= max(MAX_INTERLEAVED, len(edges) // 2 + 1):
            yield Axis(stride * part, length // part)


def _coordinate(index: Index, size: int) -> Axis | None:
    """The axis along which the index runs, if it is `position // stride % length` and a constant."""
    divisors = []
    for atom, factor in index.terms:
        if atom.kind != VARIABLE and (atom.kind != QUOTIENT or atom.inner.stride(OUTPUT) != 1):
            return None
        divisors.append((atom.number if atom.kind == QUOTIENT else 1, factor))
    match sorted(divisors):
        case [(stride, 1)]:
            return Axis(stride, size // stride)
        case [(stride, 1), (end, factor)] if end == -factor * stride:
            return Axis(stride, -factor)
    return None


def _tiny_dims(body: Body) -> Iterator[Axis]:
    """The short dimensions that are innermost in the result, or in an array that is read."""
    atoms = [atom for node in body.nodes if node.index for atom in node.index.atoms()]
    divisors = {atom.number for atom in atoms if atom.kind == QUOTIENT and atom.inner.stride(OUTPUT) == 1}
    edges = [1]
    for divisor in sorted(divisors):
        if divisor % edges[-1] == 0 and body.size % divisor == 0:
            edges.append(divisor)
    if len(edges) == 1:
        return
    axes = [Axis(low, high // low) for low, high in zip(edges, [*edges[1:], body.size])]
    yield from takewhile(lambda axis: axis.length <= MAX_INTERLEAVED, axes)
    position = ix.weighted_sum((ix.variable(n, axis.length), axis.stride) for n, axis in enumerate(axes))
    for node in body.nodes:
        if node.op == "load" and node.index and body.size >= edges[1] > MAX_INTERLEAVED:
            index = ix.substitute(node.index, (position,))
            gaps = {abs(index.stride(0) or 0), *(f for atom, f in index.terms if atom.kind == LOADED)}
            for number, axis in enumerate(axes):
                if index.stride(number) == 1 and axis.length in gaps and axis.length <= MAX_INTERLEAVED:
                    yield axis


def _positions(point: Index, axes: Axes) -> list[Index]:
    """The row-major positions of the elements of one point, in rising order."""
    for stride, length in axes:
        point = point.plus(ix.quotient(point, stride), stride * (length - 1))
    steps = (range(0, stride * length, stride) for stride, length in reversed(axes))
    return [point.plus(sum(offsets)) for offsets in product(*steps)]


@lru_cache(maxsize=1 << 10)
def interleaved(body: Body, axes: Axes) -> Body | None:
    """The same stage over fewer points, or None if that would be too much code."""
    if not axes:
        return body
    size = body.size // prod(axis.length for axis in axes)
    nodes, stores = Nodes(), list[Store]()
    for position in _positions(ix.variable(OUTPUT, size), axes):
        new: list[int] = []
        for node in body.nodes:
            new.append(_folded(nodes, node.moved(new, (position,))))
        stores += [store.moved(new, (position,)) for store in body.stores]
    result = Body(size, 0, 0, *without_dead_nodes(nodes.items, stores))
    return result if len(result.nodes) <= max(_MAX_NODES, 2 * len(body.nodes)) else None


def _folded(nodes: Nodes, node: Node) -> int:
    """Adds the node, with the range tests that its indices now decide taken out."""
    if node.op == "within" and node.index and (holds := ix.is_within(node.index, node.limit)) is not None:
        return nodes.add(Node("constant", dtypes.PRED, (), int(holds)))
    known = [nodes.items[arg].bits if nodes.items[arg].op == "constant" else None for arg in node.args]
    if node.op == "select" and known[0] is not None:
        return node.args[1 if known[0] else 2]
    if node.op == "load" and known and known[0] is not None:
        return nodes.add(node._replace(args=()) if known[0] else Node("constant", node.dtype, (), 0))
    if node.op == "and" and node.dtype is dtypes.PRED:
        for holds_always, own, other in zip(known, node.args, reversed(node.args)):
            if holds_always is not None:
                return other if holds_always else own
    return nodes.add(node)
