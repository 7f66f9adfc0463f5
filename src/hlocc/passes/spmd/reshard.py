"""Changes the layout of an array by the sequence of collectives that moves the fewest bytes."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from hlocc.intmath import ceil_div
from hlocc.ir import Shape
from hlocc.ir.array import Array, full
from hlocc.passes.spmd.device import Device, padded
from hlocc.passes.spmd.grid import Axes, Grid, Layout, axes_in, common_prefix, with_dim

_COLLECTIVE_COST = 0.25  # in elements: only enough to prefer fewer collectives among equals


class Form(NamedTuple):
    """How the devices hold an array. Along the `partial` axes, they hold terms that have yet to be combined."""

    layout: Layout
    partial: Axes = ()


class Block(NamedTuple):
    """One device's part of an array."""

    array: Array
    form: Form
    combiner: str = "add"


class _Move(NamedTuple):
    kind: Literal["slice", "reduce-scatter", "all-reduce", "all-to-all", "all-gather", "permute"]
    after: Form
    axes: Axes = ()
    dim: int = 0  # the dimension that gains the axes
    source: int = 0  # the dimension that loses them


class _Route(NamedTuple):
    elements: float  # that each device receives
    moves: tuple[_Move, ...]


class Router:
    """Finds routes between forms, and remembers them."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._routes: dict[tuple[tuple[int, ...], Form, Layout, bool], _Route] = {}

    def cost(self, shape: Shape, form: Form, target: Layout) -> float:
        """Returns the bytes that each device receives."""
        return self._route(shape.dims, form, target).elements * shape.dtype.itemsize if shape.size else 0

    def reshard(self, device: Device, block: Block, shape: Shape, target: Layout) -> Block:
        if not shape.size and block.form != Form(target):
            return Block(full(self._grid.block(shape, target).dims, 0, shape.dtype), Form(target))
        for move in self._route(shape.dims, block.form, target).moves:
            moved = self._moved(device, block, move)
            for dim, size in enumerate(self._grid.block(shape, move.after.layout).dims):
                moved = padded(moved, dim, 0, size - moved.dims[dim])
            block = block._replace(array=moved, form=move.after)
        return block

    def _moved(self, device: Device, block: Block, move: _Move) -> Array:
        x, team = block.array, device.team(move.axes)
        match move.kind:
            case "slice":
                return device.take(x, move.dim, team)
            case "reduce-scatter":
                return device.reduce_scatter(x, move.dim, team, block.combiner)
            case "all-reduce":
                return device.all_reduce(x, team, block.combiner)
            case "all-to-all":
                return device.all_to_all(x, move.source, move.dim, team)
            case "all-gather":
                return device.all_gather(x, move.source, team)
        return device.permute(x, self._pairs(block.form.layout, move.after.layout))

    def _pairs(self, before: Layout, after: Layout) -> list[tuple[int, int]]:
        """Pairs each device with one that has its new block, and that differs from it only along the axes in use."""
        old, new = (tuple(axis for axes in layout for axis in axes) for layout in (before, after))
        others = tuple(axis for axis in range(len(self._grid.sizes)) if axis not in old + new)
        senders = self._grid.positions((*old, *sorted(set(new) - set(old)), *others))
        receivers = self._grid.positions((*new, *sorted(set(old) - set(new)), *others))
        return sorted(zip(np.argsort(senders).tolist(), np.argsort(receivers).tolist()))

    def _route(self, dims: tuple[int, ...], form: Form, target: Layout, may_permute: bool = True) -> _Route:
        if form == Form(target):
            return _Route(0, ())
        key = dims, form, target, may_permute
        if key not in self._routes:
            routes = []
            for move in self._moves(dims, form, target, may_permute):
                rest = self._route(dims, move.after, target, may_permute and move.kind != "permute")
                routes.append(_Route(self._received(dims, form, move) + rest.elements, (move, *rest.moves)))
            self._routes[key] = min(routes, key=lambda route: route.elements)
        return self._routes[key]

    def _received(self, dims: tuple[int, ...], form: Form, move: _Move) -> float:
        size = math.prod(ceil_div(n, self._grid.count(axes)) for n, axes in zip(dims, form.layout))
        members = self._grid.count(move.axes)
        share = (members - 1) / members
        if move.kind == "slice":
            return 0
        times = {"all-gather": members - 1, "all-reduce": 2 * share, "permute": 1}.get(move.kind, share)
        return size * times + _COLLECTIVE_COST

    def _moves(self, dims: tuple[int, ...], form: Form, target: Layout, may_permute: bool) -> Iterator[_Move]:
        """The steps towards the target. The blocks of an uneven split do not nest, so its axes move all at once."""
        layout, partial, count = *form, self._grid.count
        used = axes_in(layout).union(partial)
        extra, missing = {}, {}
        for dim, (size, have, want) in enumerate(zip(dims, layout, target)):
            nests = size % count(have) == size % count(want) == 0
            kept = len(common_prefix(have, want)) if nests or have == want else 0
            if have[kept:]:
                starts = range(kept, len(have)) if size % count(have) == 0 else [0]
                extra[dim] = [have[start:] for start in starts]
            elif want[kept:]:
                ends = range(len(want), kept, -1) if size % count(want) == 0 else [len(want)]
                missing[dim] = [want[kept:end] for end in ends]

        def gaining(base: Layout, dim: int, axes: Axes) -> Layout:
            return with_dim(base, dim, base[dim] + axes)

        def losing(dim: int, axes: Axes) -> Layout:
            return with_dim(layout, dim, layout[dim][: -len(axes)])

        wanted = [(dim, axes) for dim, choices in missing.items() for axes in choices]
        for dim, axes in wanted:
            if used.isdisjoint(axes):
                yield _Move("slice", Form(gaining(layout, dim, axes), partial), axes, dim)
                return
        for dim, axes in wanted:
            if set(partial).issuperset(axes):
                rest = tuple(axis for axis in partial if axis not in axes)
                yield _Move("reduce-scatter", Form(gaining(layout, dim, axes), rest), axes, dim)
        if partial:
            yield _Move("all-reduce", Form(layout), partial)
            if unwanted := tuple(axis for axis in partial if axis not in axes_in(target)):
                rest = tuple(axis for axis in partial if axis not in unwanted)
                yield _Move("all-reduce", Form(layout, rest), unwanted)
        for source, axes in ((dim, axes) for dim, choices in extra.items() for axes in choices):
            yield _Move("all-gather", Form(losing(source, axes), partial), axes, source=source)
            for dim in (dim for dim, choices in missing.items() if axes in choices):
                yield _Move(
                    "all-to-all", Form(gaining(losing(source, axes), dim, axes), partial), axes, dim, source
                )
        if may_permute and not partial and (after := self._permuted(layout, target)) not in (None, layout):
            yield _Move("permute", Form(after))

    def _permuted(self, layout: Layout, target: Layout) -> Layout | None:
        """Returns a layout with blocks of the same shape, whose axes start as the target's do."""
        prefixes = [want[: len(have)] for have, want in zip(layout, target)]
        spare = iter(sorted(axes_in(layout) - axes_in(prefixes), key=lambda axis: axis in axes_in(target)))
        after = tuple(
            (*axes, *(next(spare) for _ in have[len(axes) :])) for axes, have in zip(prefixes, layout)
        )
        return after if list(map(self._grid.count, after)) == list(map(self._grid.count, layout)) else None
