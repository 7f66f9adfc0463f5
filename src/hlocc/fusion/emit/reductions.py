"""The reductions of a kernel, sorted into the passes over a row that they need."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from hlocc.dsl import Value, apply_function, fma, x86
from hlocc.fusion.kernel import COLUMN, ROW, FusedKernel, Store, needs_of
from hlocc.ir.dtypes import F32, F64
from hlocc.loops.scalar import Function


class Reduction(NamedTuple):
    """One `reduce` node, with the numbers of the nodes around it."""

    values: tuple[int, ...]
    inits: tuple[int, ...]
    function: Function
    results: dict[int, int]  # for each `result` node, its position
    factors: tuple[int, ...]  # if it sums a product with FMAs
    run: int  # see `Reducer`


class Reductions:
    """Several reductions that advance together. Their totals are one flat list of values."""

    def __init__(self, members: Sequence[Reduction]) -> None:
        self.members = members
        self.values = [number for member in members for number in member.values]
        self.inits = [number for member in members for number in member.inits]
        # What `accumulate` takes, and for each the initial value that leaves the totals as they are.
        self.terms = [number for member in members for number in member.factors or member.values]
        self.neutrals = [number for m in members for number in m.inits * (len(m.factors) or 1)]

    def accumulate(self, totals: Sequence[Value], terms: Sequence[Value]) -> list[Value]:
        """The totals after one more element."""
        combined: list[Value] = []
        olds, news = iter(totals), iter(terms)
        for member in self.members:
            if member.factors:
                combined.append(fma(next(news), next(news), next(olds)))
            else:
                count = len(member.values)
                combined += _apply(member.function, [*islice(olds, count), *islice(news, count)])
        return combined

    def combine(self, totals: Sequence[Value], others: Sequence[Value]) -> list[Value]:
        """Merges two lists of partial totals."""
        combined: list[Value] = []
        for member in self.members:
            part = slice(len(combined), len(combined) + len(member.values))
            combined += _apply(member.function, [*totals[part], *others[part]])
        return combined

    def results(self, totals: Sequence[Value]) -> dict[int, Value]:
        """The value of each `result` node."""
        found, first = {}, 0
        for member in self.members:
            found.update({node: totals[first + position] for node, position in member.results.items()})
            first += len(member.values)
        return found


def _apply(function: Function, args: Sequence[Value]) -> list[Value]:
    total = args[0]
    is_x86_vector = total.writer.target.family == "x86-64" and total.lanes > 1 and total.dtype in (F32, F64)
    if is_x86_vector and function.opcode in ("maximum", "minimum"):  # each step waits for the one before
        return [x86.extreme(function.opcode, *args)]
    return [result.splat(total.lanes) for result in apply_function(function, args)]


class Phases(NamedTuple):
    """A kernel's reductions and stores, by when they run."""

    row_passes: list[Reductions]  # over the columns of a row; each may use the results of those before
    column_passes: list[Reductions]  # over the rows. Only a kernel of strips has several
    element_stores: list[Store]
    row_stores: list[Store]
    column_stores: list[Store]
    stores_need_last_pass: bool  # whether the element stores need the results of the last pass over the rows

    @property
    def column_sums(self) -> Reductions:
        """Those of the first pass over the rows."""
        return self.column_passes[0] if self.column_passes else Reductions([])

    @property
    def reduces_rows(self) -> bool:
        return bool(self.row_passes or self.row_stores)

    @property
    def reduces_columns(self) -> bool:
        return bool(self.column_passes or self.column_stores)


def phases(kernel: FusedKernel) -> Phases:
    element_stores = kernel.stores_lacking(None)
    depths = {axis: _depths(kernel, axis) for axis in (ROW, COLUMN)}
    found: dict[int, Reduction] = {}
    passes: dict[int, dict[int, list[Reduction]]] = {ROW: {}, COLUMN: {}}
    for number, node in enumerate(kernel.nodes):
        if node.op == "reduce":
            (function, axis, run), count = node.reducer, len(node.args) // 2
            assert axis is not None
            term = kernel.nodes[node.args[0]]
            factors = term.args if term.is_summed_product else ()
            found[number] = Reduction(node.args[:count], node.args[count:], function, {}, factors, run)
            passes[axis].setdefault(depths[axis][number], []).append(found[number])
        elif node.op == "result":
            found[node.args[0]].results[number] = node.position
    row_passes, column_passes = (
        [Reductions(members) for _, members in sorted(passes[axis].items())] for axis in (COLUMN, ROW)
    )
    return Phases(
        row_passes,
        column_passes,
        element_stores,
        kernel.stores_lacking(COLUMN),
        kernel.stores_lacking(ROW),
        any(depths[ROW][number] == len(column_passes) for number in needs_of(element_stores)),
    )


def _depths(kernel: FusedKernel, axis: int) -> list[int]:
    """For each node, the most reductions over an axis that lie on a path to it."""
    depths: list[int] = []
    for node in kernel.nodes:
        before = max((depths[need] for need in node.needs()), default=0)
        depths.append(before + 1 if node.op == "reduce" and node.reducer.axis == axis else before)
    return depths
