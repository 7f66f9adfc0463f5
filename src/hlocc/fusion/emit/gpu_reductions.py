"""GPU kernels that reduce along the rows, through wave shuffles and shared memory.

Threads past the end of the domain repeat its last element and store nothing, so that all reach each barrier.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from hlocc.dsl import KernelBuilder, Value, reduce_team, select, select_each
from hlocc.fusion.emit.access import varying_nodes
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import Frame, launch
from hlocc.fusion.emit.gpu_tiling import RowTiling, row_tiling
from hlocc.fusion.emit.reductions import Phases, Reductions
from hlocc.fusion.emit.stores import write
from hlocc.fusion.kernel import COLUMN, ROW, FusedKernel
from hlocc.intmath import ceil_div
from hlocc.loops import index as ix
from hlocc.loops.index import Index

_MAX_EARLY_LOADS = 8  # that are all started before the first barrier
_MAX_PIPELINED_LOADS = 6  # that run a row ahead
_PREFETCH_DISTANCE = 3  # rows

_Places = list[tuple[Index, Value]]


class _Team:
    """The threads that share a row, as one `member` of them sees it."""

    def __init__(self, frame: Frame, tiling: RowTiling) -> None:
        self.frame, self.tiling, self.size = frame, tiling, tiling.team_size
        teams_per_block = tiling.threads // self.size
        local, self.member = ix.split(frame.thread, (teams_per_block, self.size))
        self.number, self.exists = frame.clamped(local.plus(frame.block, teams_per_block), tiling.teams)

    def places(self, first: Index = ix.ZERO) -> _Places:
        """The numbers in a row of this thread's next vectors, from its `first` on, and whether each exists."""
        numbers = [self.member.plus(first.plus(n), self.size) for n in range(self.tiling.unrolled)]
        return [self.frame.clamped(number, self.tiling.vectors) for number in numbers]

    def vectors(self, batch: Index, row: Index, places: _Places | None = None) -> list[Point]:
        frame, head, lanes = self.frame, ix.substitute(self.tiling.head, (batch, row)), self.tiling.lanes
        places = places or self.places()
        return [Point(frame, (batch, row, head.plus(n, lanes)), lanes, inside=ok) for n, ok in places]

    def ends(self, batch: Index, row: Index) -> list[Point]:
        """This thread's elements of those before the row's first vector and after its last."""
        frame, tiling, points = self.frame, self.tiling, []
        columns, covered = frame.kernel.domain[COLUMN], tiling.vectors * tiling.lanes
        for first in range(0, columns - covered, self.size):
            number, inside = frame.clamped(self.member.plus(first), columns - covered)
            before, after = frame.compute(number), frame.compute(number.plus(covered))
            column = select(before < frame.compute(ix.substitute(tiling.head, (batch, row))), before, after)
            points.append(Point(frame, (batch, row, frame.variable(column, columns)), inside=inside))
        return points


class _Row:
    """A thread's part of one row. A short row is `held` in registers; a long one is read again in each pass."""

    def __init__(self, team: _Team, batch: Index, row: Index) -> None:
        self.team, self.at = team, (batch, row)
        self.whole = Point(team.frame, (batch, row, ix.ZERO))  # has the results of the passes so far
        self.held = team.vectors(batch, row) + team.ends(batch, row) if team.tiling.in_registers else []

    def informed(self, points: list[Point]) -> list[Point]:
        for point in points:
            point.values |= self.whole.values
        return points


def _sweep(rows: Sequence[_Row]) -> Iterator[list[list[Point]]]:
    """One pass over a team's rows, a few points at a time. For long rows, the caller's loop runs in the kernel."""
    team, tiling = rows[0].team, rows[0].team.tiling
    yield [row.informed(row.held or team.ends(*row.at)) for row in rows]
    if not rows[0].held:
        with team.frame.range(ceil_div(tiling.vectors, team.size * tiling.unrolled)) as trip:
            places = team.places(trip.times(tiling.unrolled))
            yield [row.informed(team.vectors(*row.at, places)) for row in rows]


def _reduce_rows(k: KernelBuilder, rows: Sequence[_Row], parts: Phases) -> None:
    """In each pass, every thread reduces its own elements and the team combines them. Then all is stored."""
    team, loads = rows[0].team, rows[0].team.frame.kernel.direct_loads
    if len(loads) <= _MAX_EARLY_LOADS:
        for point in (point for row in rows for point in row.held):
            point.evaluate(loads)
    for reductions in parts.row_passes:
        identities = [row.whole.evaluate(reductions.inits) for row in rows]
        partials = [k.vars(identity) for identity in identities]
        for points in _sweep(rows):
            for partial, own in zip(partials, points):
                for point in own:
                    partial.values = _accumulate_lanes(reductions, partial.values, point)
        for row, partial, identity in zip(rows, partials, identities):
            totals = reduce_team(k, partial.values, reductions.combine, team.size, identity)
            row.whole.values |= reductions.results(totals)
    if parts.element_stores:
        for points in _sweep(rows):
            write([point for own in points for point in own], parts.element_stores, team.exists)
    write([row.whole for row in rows], parts.row_stores, team.exists & (team.frame.compute(team.member) == 0))


def _accumulate_lanes(reductions: Reductions, totals: Sequence[Value], point: Point) -> list[Value]:
    """Scalar totals after a point's lanes, one by one, so that a product and its sum are one instruction."""
    terms, updated = point.evaluate(reductions.terms), totals
    for lane in range(point.lanes):
        updated = reductions.accumulate(updated, [term[lane] for term in terms])
    return select_each(point.inside, updated, totals)


def build_rows(k: KernelBuilder, kernel: FusedKernel, parts: Phases) -> None:
    """A row reduction: a team of threads takes each row."""
    tiling = row_tiling(k, kernel, is_two_way=False)
    with launch(k, kernel, tiling.blocks, tiling.threads) as frame:
        team = _Team(frame, tiling)
        numbers = (team.number.times(tiling.rows).plus(n) for n in range(tiling.rows))
        _reduce_rows(k, [_Row(team, *ix.split(number, kernel.domain[:COLUMN])) for number in numbers], parts)


def build_two_way(k: KernelBuilder, kernel: FusedKernel, parts: Phases) -> None:
    """Row and column reductions at once: a team takes every row of a batch, with the column sums in registers.

    Rows follow each other through barriers, so each is loaded while the one before is worked on.
    """
    tiling, sums, rows = row_tiling(k, kernel, is_two_way=True), parts.column_sums, kernel.domain[ROW]
    streams = sorted(varying_nodes(kernel, ROW).intersection(kernel.direct_loads))[:_MAX_PIPELINED_LOADS]
    with launch(k, kernel, tiling.blocks, tiling.threads) as frame:
        team = _Team(frame, tiling)

        def loads_of(row: Index) -> Iterator[tuple[Point, int]]:
            return product(team.vectors(team.number, frame.clamped(row, rows)[0]), streams)

        column_totals = [k.vars(point.vectors(sums.inits)) for point in team.vectors(team.number, ix.ZERO)]
        fetched = k.vars([point.fetch(load) for point, load in loads_of(ix.ZERO)])
        with frame.range(rows) as number:
            for point, load in loads_of(number.plus(_PREFETCH_DISTANCE)):
                point.prefetch(load)
            coming = [point.fetch(load) for point, load in loads_of(number.plus(1))]
            row = _Row(team, team.number, number)
            for (point, load), raw in zip(product(row.held, streams), fetched.values):
                point.supply(load, raw)
            _reduce_rows(k, [row], parts)
            if team.size > k.target.wave_size and len(parts.row_passes) == 1:
                k.barrier()  # before the next row overwrites shared memory; a second pass has its own
            for point, totals in zip(row.held, column_totals):
                point.values |= row.whole.values
                totals.values = sums.accumulate(totals.values, point.vectors(sums.terms))
            fetched.values = coming
        for point, totals in zip(team.vectors(team.number, ix.ZERO), column_totals):
            point.values |= sums.results(totals.values)
            write([point], parts.column_stores, team.exists)
