"""The reductions of a kernel, sorted into the passes over a row that they need."""

from collections.abc import Sequence
from typing import NamedTuple

from hlocc.codegen.scalar_ops import apply_function, multiply_add
from hlocc.codegen.writer import Reg, Writer
from hlocc.fusion.kernel import COLUMN, ROW, Kernel, Store
from hlocc.loops.scalar import SUMMED_PRODUCT, Function


class Reduction(NamedTuple):
    values: tuple[int, ...]
    inits: tuple[int, ...]
    function: Function
    results: dict[int, int]  # for each `result` node, which result it is
    factors: tuple[int, ...]  # if it sums a product with FMAs


class Reductions:
    """Several reductions that advance together. Their totals are one flat list of registers."""

    def __init__(self, members: Sequence[Reduction]) -> None:
        self.members = members
        self.values = [number for member in members for number in member.values]
        self.inits = [number for member in members for number in member.inits]
        # What `accumulate` takes, and for each the initial value that leaves the totals as they are.
        self.terms = [number for member in members for number in member.factors or member.values]
        self.neutrals = [number for m in members for number in m.inits * (len(m.factors) or 1)]

    def accumulate(self, w: Writer, totals: Sequence[Reg], terms: Sequence[Reg]) -> list[Reg]:
        """The totals after one more element."""
        combined: list[Reg] = []
        pending = iter(terms)
        for member in self.members:
            own = totals[len(combined) :][: len(member.values)]
            new = [next(pending) for _ in member.factors or member.values]
            if member.factors:
                combined.append(multiply_add(w, new[0], new[1], own[0]))
            else:
                combined += Reductions([member]).combine(w, own, new)
        return combined

    def combine(self, w: Writer, totals: Sequence[Reg], values: Sequence[Reg]) -> list[Reg]:
        combined: list[Reg] = []
        for member in self.members:
            part = slice(len(combined), len(combined) + len(member.values))
            combined += apply_function(w, member.function, [*totals[part], *values[part]])
        return [
            w.spread(new, max(old.lanes, value.lanes)) for new, old, value in zip(combined, totals, values)
        ]

    def across_lanes(self, w: Writer, totals: list[Reg]) -> list[Reg]:
        """Scalars from vectors, by halves."""
        lanes = max(total.lanes for total in totals)
        totals = [w.spread(total, lanes) for total in totals]
        while lanes > 2 and lanes % 2 == 0:
            lanes //= 2
            halves = [[w.shuffle(total, range(at, at + lanes)) for total in totals] for at in (0, lanes)]
            totals = self.combine(w, *halves)
        result = [w.lane(total, 0) for total in totals]
        for lane in range(1, lanes):
            result = self.combine(w, result, [w.lane(total, lane) for total in totals])
        return result

    def results(self, totals: Sequence[Reg]) -> dict[int, Reg]:
        """The value of each `result` node."""
        found, first = {}, 0
        for member in self.members:
            found.update({node: totals[first + which] for node, which in member.results.items()})
            first += len(member.values)
        return found


class Phases(NamedTuple):
    row_passes: list[Reductions]  # over the columns of a row; each may use the results of those before
    column_sums: Reductions  # over the rows
    element_stores: list[Store]
    row_stores: list[Store]
    column_stores: list[Store]


def phases(kernel: Kernel) -> Phases:
    depth: list[int] = []
    found: dict[int, Reduction] = {}
    passes: dict[int, list[Reduction]] = {}
    for number, node in enumerate(kernel.nodes):
        depth.append(max((depth[need] for need in node.needs()), default=0) + (node.op == "reduce"))
        if node.op == "reduce":
            count = len(node.args) // 2
            term = kernel.nodes[node.args[0]]
            factors = term.args if term.attr == SUMMED_PRODUCT else ()
            found[number] = Reduction(node.args[:count], node.args[count:], node.attr[1], {}, factors)
            passes.setdefault(depth[-1] if node.attr[0] == COLUMN else 0, []).append(found[number])
        elif node.op == "result":
            found[node.args[0]].results[number] = node.attr
    column_sums = Reductions(passes.pop(0, []))
    stores = [
        [s for s, own in zip(kernel.stores, kernel.levels) if own == level] for level in (None, COLUMN, ROW)
    ]
    return Phases([Reductions(passes[key]) for key in sorted(passes)], column_sums, *stores)
