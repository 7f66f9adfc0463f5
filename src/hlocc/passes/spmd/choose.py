"""Decides which axes split each factor of an op, by the bytes that its operands and results would move."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlocc.intmath import ceil_div
from hlocc.passes.spmd.factors import Role, Rule, Split
from hlocc.passes.spmd.grid import Axes, Grid, Layout, axes_in, with_dim
from hlocc.passes.spmd.halo import Halo
from hlocc.passes.spmd.reshard import Form, Router

# Multiply-adds that take as long as one byte from another device: roughly 10^15 a second against 10^11.
_WORK_PER_BYTE = 10_000
_MAX_CANDIDATES = 512


class Choice(NamedTuple):
    split: Split
    # Where a dimension with a window is not split, the device cuts its stretch from all of it.
    operands: list[Layout]


def halos(rule: Rule, operand: int, split: Split, grid: Grid) -> Iterator[tuple[int, Axes, Halo]]:
    """The dimensions of an operand that are split and read through a window."""
    for dim, factors in enumerate(rule.dims[operand]):
        if (operand, dim) in rule.windows and (axes := split.get(factors[0])):
            size, factor = rule.shapes[operand].dims[dim], rule.factors[factors[0]]
            yield dim, axes, Halo(rule.windows[operand, dim], size, factor.size, grid.count(axes))


class Chooser:
    def __init__(self, grid: Grid, router: Router) -> None:
        self._grid, self._router = grid, router

    def choose(self, rule: Rule, operands: Sequence[Sequence[Form]], results: Sequence[Layout]) -> Choice:
        """`operands` has the forms that each is already in, or none for one that can be made in any."""
        layouts = [(number, form.layout) for number, forms in enumerate(operands) for form in forms]
        layouts = [*enumerate(results, rule.operand_count), *layouts]
        best, lowest = Choice({}, []), math.inf
        for split in itertools.chain(
            itertools.islice(self._candidates(rule, layouts), _MAX_CANDIDATES), [{}]
        ):
            cost = self._work(rule, split) / _WORK_PER_BYTE
            for number, target in enumerate(results, rule.operand_count):
                computed = Form(rule.layout(number, split), rule.reduced_axes(split))
                cost += self._router.cost(rule.shapes[number], computed, target)
            fetched = [self._fetch(rule, number, forms, split) for number, forms in enumerate(operands)]
            cost += sum(moved for moved, _ in fetched)
            if cost < lowest:
                best, lowest = Choice(split, [layout for _, layout in fetched]), cost
        return best

    def _work(self, rule: Rule, split: Split) -> int:
        counts = (self._grid.count(split.get(number, ())) for number in range(len(rule.factors)))
        return math.prod(ceil_div(factor.size, count) for factor, count in zip(rule.factors, counts))

    def _fetch(self, rule: Rule, operand: int, forms: Sequence[Form], split: Split) -> tuple[float, Layout]:
        """Returns the cheapest layout to bring an operand into, and the bytes that it and its halos move."""
        shape = rule.shapes[operand]
        blocks = whole = rule.layout(operand, split)
        exchanged = 0
        for dim, _, halo in halos(rule, operand, split, self._grid):
            block = self._grid.block(shape, blocks)
            exchanged += block.nbytes // block.dims[dim] * halo.received
            whole = with_dim(whole, dim, ())

        def moved(target: Layout) -> float:
            return min((self._router.cost(shape, form, target) for form in forms), default=0)

        return min((moved(whole), whole), (moved(blocks) + exchanged, blocks), key=lambda pair: pair[0])

    def _candidates(self, rule: Rule, layouts: Sequence[tuple[int, Layout]]) -> Iterator[Split]:
        """Gives each factor the axes that some array has there, or a prefix of them, or those of a whole dimension."""
        options: dict[int, dict[Axes, None]] = {
            number: {} for number, factor in enumerate(rule.factors) if factor.role is not Role.WHOLE
        }
        displaced: dict[Axes, None] = {}
        for array, layout in layouts:
            split = {f: axes for f, axes in rule.project(array, layout, self._grid).items() if f in options}
            for factor, axes in split.items():
                options[factor].update(dict.fromkeys(axes[:end] for end in range(len(axes), 0, -1)))
            placed = axes_in(split.values())
            displaced.update(dict.fromkeys(tuple(a for a in axes if a not in placed) for axes in layout))
        for factor, found in options.items():
            if rule.factors[factor].role is Role.PARALLEL:
                for axes, more in itertools.product([*found, ()], filter(None, displaced)):
                    if (
                        set(axes).isdisjoint(more)
                        and rule.factors[factor].size % self._grid.count(axes + more) == 0
                    ):
                        found[axes + more] = None
        splits = _combinations([(factor, list(found)) for factor, found in options.items() if found], set())
        return (split for split in splits if rule.allows(split, self._grid))


def _combinations(options: Sequence[tuple[int, list[Axes]]], taken: set[int]) -> Iterator[dict[int, Axes]]:
    if not options:
        yield {}
        return
    factor, choices = options[0]
    for axes in choices:
        if taken.isdisjoint(axes):
            yield from ({factor: axes, **rest} for rest in _combinations(options[1:], taken.union(axes)))
    yield from _combinations(options[1:], taken)
