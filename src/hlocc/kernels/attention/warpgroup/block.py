"""The sweep over the tiles, which attention and its gradients share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeVar

from hlocc.dsl import Ref, Value, hopper, minimum, select, to_storage, trailing_zeros
from hlocc.dsl.functions import leading_zeros
from hlocc.dsl.hopper import QUAD, STEP, STRIP, CopyRing, Tile, Warpgroup
from hlocc.intmath import ceil_div, round_up
from hlocc.ir.dtypes import F32, PRED, U32
from hlocc.kernels.attention.form import (
    BATCH,
    OTHER_AXIS,
    TILE_ENDS,
    batch_invariants,
    loop_invariants,
    matrices_along,
    pairs_of,
)
from hlocc.kernels.attention.point import Point
from hlocc.kernels.attention.tuning import Tiles
from hlocc.kernels.attention.warpgroup.elements import Elements
from hlocc.kernels.attention.warpgroup.lines import Line
from hlocc.kernels.attention.warpgroup.views import bulk_view

T = TypeVar("T")


class Block(ABC):
    """Each thread has two `lines` of each strip, and in `sums` its part of each strip's products."""

    def __init__(self, point: Point, results: list[Ref], tiles: Tiles, first: Value) -> None:
        """`first` is the first line that the block owns."""
        self.point, self.results, self.tiles, self.first = point, results, tiles, first
        self.k, self.form, self.scores = k, form, _ = point.k, point.form, point.form.scores
        self.swept, self.owned, self.extents = form.swept, OTHER_AXIS[form.swept], form.scores.extents
        self.count = ceil_div(self.extents[self.swept], tiles.swept)  # of tiles
        self.unit, self.strips = Warpgroup(k), range(0, tiles.owned, STRIP)
        for number in batch_invariants(form):
            point.value(number)
        self.lines = [self._line(strip + line) for strip in self.strips for line in self.unit.lines()]
        counts = [round_up(product.factor.depth, STEP) // 2 for product in form.products]
        self.sums = [[k.vars([k.constant(0.0, F32)] * n) for n in counts] for _ in self.strips]

        owned, swept = (matrices_along(form, axis) for axis in (self.owned, self.swept))
        self.held = {x: Tile.allocate(k, x.dtype, tiles.owned, x.depth) for x in owned}
        self.views = {x: view for x in swept if (view := bulk_view(form, x, tiles.swept))}
        stages = [Tile.allocate(k, x.dtype, tiles.swept, x.depth, tiles.stages) for x in swept]
        self.ring = CopyRing(k, stages, [k.tensor_map(self.views[x].tensor) for x in swept], tiles.stages)
        self.first_live, self.live = self._live_tiles()

    @abstractmethod
    def start(self) -> None:
        """Finds the statistics that the sweep starts from."""

    def prepare(self, start: Value) -> None:  # noqa: B027
        """Work for the tile from this line on, while the matrix unit finds its scores."""

    @abstractmethod
    def weights(self, elements: Elements) -> Iterator[Sequence[list[Value]]]:
        """For one strip after another, the weights of each product. Only the first may take a branch."""

    @abstractmethod
    def has_empty_row(self) -> Value:
        """Whether this thread knows of a row with no logit well above the fill, as when every key is masked."""

    def finish(self) -> None:
        for lines, strip in zip(self.by_strip(self.lines), self.sums):
            for product, sums, result in zip(self.form.products, strip, self.results):
                for line, own in zip(lines, self.unit.by_line(sums.values)):
                    line.store(product, own, result)

    def run(self) -> None:
        k, begin, end = self.k, self.k.var(self.k.constant(0)), self.k.var(self.live)
        self._request_first(begin.value, end.value)
        self._load_owned()
        self.start()
        for line in self.lines:
            for number in loop_invariants(self.form):
                line.point.value(number)
        hopper.publish(k)
        with k.loop():
            with k.range(begin.value, end.value) as step:
                self._tile(step, end.value)
            if self.scores.skip is None:
                k.leave_unless(k.constant(False, PRED))
            else:  # an empty row needs the skipped tiles too
                k.leave_unless(end.value < self.count)
                k.leave_unless(hopper.any_thread(k, self.has_empty_row()))
                begin.value, end.value = end.value, self.count
                self._request_first(begin.value, end.value)
        self.finish()

    def by_strip(self, values: list[T]) -> list[list[T]]:
        count = len(values) // len(self.strips)
        return [values[first : first + count] for first in range(0, len(values), count)]

    def by_row(self, statistic: Ref) -> Ref:
        return statistic.shaped(self.scores.batch, self.scores.rows).row(self.point.variables[BATCH])

    def store_statistic(self, result: Ref, line: Line, value: Value) -> None:
        with self.k.when((self.k.lane % QUAD == 0) & line.exists):
            self.by_row(result)[self.first + line.number] = value

    def _line(self, number: Value) -> Line:
        line, extent = self.first + number, self.extents[self.owned]
        if extent % self.tiles.owned == 0:
            return Line(number, self.point.at({self.owned: line}), exists=True)
        return Line(number, self.point.at({self.owned: minimum(line, extent - 1)}), line < extent)

    def _load_owned(self) -> None:
        for line in self.lines:
            for matrix, tile in self.held.items():
                for depth, elements, is_inside in line.pieces(matrix):
                    tile.store(line.number, depth, select(is_inside, to_storage(elements, matrix.dtype), 0))

    def _tile(self, step: Value, end: Value) -> None:
        k, unit, pairs, start = self.k, self.unit, pairs_of(self.form), self._start_of(step)
        tiles = dict(zip(self.views, self.ring.wait(step)))
        running = [
            unit.dots(self.held[pair[self.owned]].from_line(strip), tiles[pair[self.swept]])
            for pair in pairs.values()
            for strip in self.strips
        ]
        self.prepare(start)
        scores = iter(unit.finished(running))

        places = unit.places(self.tiles.swept)
        elements = Elements(
            [(lines[n].point, column) for lines in self.by_strip(self.lines) for n, column in places],
            start,
            self.tiles.swept,
            is_masked=~self._test(mask.is_idle, start) if (mask := self.scores.mask) else None,
        )
        for op in pairs:
            elements.give(op, [x for _ in self.strips for x in next(scores)])
        running = [
            unit.weighted_lines(each, tiles[product.factor], sums.values)
            for strip, weights in zip(self.sums, self.weights(elements))
            for product, sums, each in zip(self.form.products, strip, weights)
        ]
        for sums, finished in zip((sums for strip in self.sums for sums in strip), unit.finished(running)):
            sums.values = finished
        k.barrier()
        with k.when(step + self.tiles.stages < end):
            self._request(step + self.tiles.stages)

    def _test(self, number: int, start: Value) -> Value:
        """A node that bounds the whole tile from this line on."""
        ends: dict[int, Value] = {}
        for axis, low, length in (
            (self.owned, self.first, self.tiles.owned),
            (self.swept, start, self.tiles.swept),
        ):
            ends.update(zip(TILE_ENDS[axis], (low, minimum(low + length, self.extents[axis]) - 1)))
        return self.point.at(ends).value(number)

    def _live_tiles(self) -> tuple[Value, Value]:
        """The first of the shortest run of tiles outside which all can be skipped, and its length."""
        k, lanes = self.k, self.k.target.wave_size
        if self.scores.skip is None:
            return k.constant(0), k.constant(self.count)
        low, high = k.var(k.constant(self.count)), k.var(k.constant(0))
        with k.range(0, self.count, lanes) as base:
            skips = self._test(self.scores.skip, minimum(base + k.lane, self.count - 1) * self.tiles.swept)
            live = k.ballot(~skips & (base + k.lane < self.count))
            with k.when(live != 0):
                low.value = minimum(low.value, base + trailing_zeros(live))
                high.value = base + lanes - leading_zeros(live)
        first = minimum(low.value, high.value)
        return first, high.value - first

    def _start_of(self, step: Value) -> Value:
        """The first line of a step's tile. The steps go round from the first live tile."""
        tile = self.first_live + step
        if self.scores.skip is not None:
            tile = select(tile < self.count, tile, tile - self.count)
        return tile * self.tiles.swept

    def _request_first(self, begin: Value, end: Value) -> None:
        with self.k.range(begin, minimum(begin + self.tiles.stages, end)) as step:
            self._request(step)

    def _request(self, step: Value) -> None:
        with self.k.when(hopper.is_leader(self.k)):
            corner = self.point.at({self.swept: self._start_of(step)})
            corners = [[corner.coordinate(x).to(U32) for x in view.digits] for view in self.views.values()]
            self.ring.request(step, corners)
