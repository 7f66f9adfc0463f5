"""Cache-blocked attention and its gradient for the CPU.

A task owns a block of rows (or of keys), cut into strips of one vector. The lanes run along the owned axis,
so the softmax needs no sums across lanes, and both products multiply a vector by a splat of one element of a
packed block. Lanes past the end repeat the last row, and are not stored.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf, nan, prod

from hlocc.dsl import (
    Condition,
    Integer,
    KernelBuilder,
    Ref,
    Value,
    add,
    iota,
    minimum,
    reduce_lanes,
    select,
)
from hlocc.dsl.vector_math import small_exp
from hlocc.intmath import ceil_div, round_up
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F32, PRED, U64
from hlocc.kernels.attention.cpu_units import GRANULE, F32Unit, bf16_unit, groups, transpose_squares
from hlocc.kernels.attention.form import (
    BATCH,
    DEPTH,
    KEY,
    MIN_SKIPPING_MAXIMUM,
    OTHER_AXIS,
    ROW,
    STATISTICS,
    TILE_ENDS,
    Form,
    Forward,
    Gradient,
    Matrix,
    Stored,
    batch_invariants,
    loop_invariants,
    matrices_along,
    pairs_of,
)
from hlocc.kernels.attention.point import Point
from hlocc.kernels.attention.tuning import Tiles
from hlocc.plan.spec import LlvmKernel

_MIN_EXPONENT = -80.0  # smaller weights would make subnormal products, which are very slow
_DEPTH_LANES = 8


@dataclass(frozen=True)
class CpuAttention(LlvmKernel):
    """Attention or one of its gradients, on the CPU."""

    form: Form
    reads: tuple[DType, ...]
    writes: tuple[DType, ...]
    tiles: Tiles

    def build(self, k: KernelBuilder) -> None:
        scores, native = self.form.scores, k.target.vector_bytes // F32.itemsize
        owned = scores.extents[OTHER_AXIS[self.form.swept]]
        lanes = native if owned <= native else 2 * native
        strips = ceil_div(min(self.tiles.owned, owned), lanes)
        blocks = ceil_div(owned, strips * lanes)
        buffers = k.arguments(self.reads, self.writes)
        repeats = stored.repeats if (stored := _stored(self.form)) else 1
        with k.grid(scores.batch // repeats * blocks) as task, k.range(repeats) as repeat:
            run, block = divmod(task, blocks)
            point = _CpuPoint(k, self.form, buffers, {BATCH: run * repeats + repeat})
            work = _Task(self, point, block, strips=strips, lanes=lanes)
            with work.ready():
                work.run()


class _CpuPoint(Point):
    def exp(self, x: Value) -> Value:
        return _exp(x)


class _Task:
    """One block of the owned axis. The last axis of each of its arrays but two is a strip's lanes."""

    def __init__(self, spec: CpuAttention, point: Point, block: Value, *, strips: int, lanes: int) -> None:
        self.k, self.form, self.scores, self.point = point.k, spec.form, spec.form.scores, point
        self.swept, self.owned = spec.form.swept, OTHER_AXIS[spec.form.swept]
        self.lanes, self.length, self.extents = lanes, spec.tiles.swept, self.scores.extents
        self.first = block * (strips * lanes)
        self.count = minimum(self.extents[self.owned] - self.first, strips * lanes)
        self.stored = _stored(spec.form)
        self.results = point.buffers[len(spec.reads) :]

        def array(*dims: int) -> Ref:
            return self.k.stack(F32, prod(dims)).shaped(*dims)

        def rows_of(matrix: Matrix) -> int:
            return round_up(matrix.depth, GRANULE)

        # The choice follows from the type alone, so that a gradient finds the very scores whose maxima were saved.
        held, swept = (matrices_along(self.form, axis) for axis in (self.owned, self.swept))
        plain, narrow = F32Unit(self.k, lanes), bf16_unit(self.k, lanes)
        self.units = {m: narrow if m.dtype is BF16 and not self.scores.exact else plain for m in held + swept}
        self.ready = narrow.ready if narrow in self.units.values() else plain.ready
        lines = max(unit.lines(self.length) for unit in self.units.values())
        self.held = {m: array(strips, rows_of(m), lanes) for m in held}
        self.packed = {m: array(lines, self.units[m].words(m.depth)) for m in swept}
        self.dots = {op: array(lines, lanes) for op in pairs_of(self.form)}
        # A strip passes through this array, with a lane in each row, as it is transposed.
        factors = [product.factor for product in self.form.products]
        self.by_lane = array(lanes, max(map(rows_of, held + factors)))
        self.weighted = [self.stored.weight] if self.stored else [p.weight for p in self.form.products]
        self.weights = [array(lines, lanes) for _ in self.weighted]
        self.sums = [array(strips, rows_of(factor), lanes) for factor in factors]
        self.statistics = {op: array(strips, lanes) for op in STATISTICS}

    def run(self) -> None:
        k, form = self.k, self.form
        for number in batch_invariants(form):
            self.point.value(number)
        for strip, first in self._strips():
            self._start_strip(strip, first)
        # A row with no logit well above the fill, as when every key is masked, needs the skipped tiles too.
        if (form.products or self.stored) and self.scores.skip is None:
            self._sweep(live=True, skipped=True)
        elif isinstance(form, Forward):
            with k.range(2) as phase:
                has_empty = self._has_empty(self.statistics["row-maximum"].strided(1), self.count)
                with k.when((phase == 0) | has_empty):
                    self._sweep(live=phase == 0, skipped=phase != 0)
        elif form.products:
            maxima = self._by_row(self.point.buffers[form.saved["row-maximum"]])
            self._sweep(live=True, skipped=self._has_empty(maxima, self.scores.rows))
        for strip, first in self._strips():
            self._store(strip, first)

    def _strips(self) -> Iterator[tuple[Value, Value]]:
        """A loop that gives each strip's number, and its first row or key."""
        with self.k.range(0, self.count, self.lanes) as offset:
            yield offset // self.lanes, self.first + offset

    def _vectors(self, array: Ref) -> Ref:
        return array.column(0).vectors(self.lanes, aligned=True)

    def _by_row(self, statistic: Ref) -> Ref:
        return statistic.shaped(self.scores.batch, self.scores.rows).row(self.point.variables[BATCH])

    def _has_empty(self, maxima: Ref, count: Integer) -> Value:
        found = self.k.var(self.k.constant(False, PRED))
        with self.k.range(count) as row:
            found.value |= maxima[row] <= MIN_SKIPPING_MAXIMUM
        return found.value

    def _start_strip(self, strip: Value, first: Value) -> None:
        """Transposes a strip's matrices into lanes, and starts its statistics and sums."""
        k, form = self.k, self.form
        for matrix, held in self.held.items():
            self._pack(matrix, self.by_lane, self.owned, first, self.lanes)
            transpose_squares(
                k, self.by_lane, held.row(strip), self.lanes, self.units[matrix].words(matrix.depth)
            )
        with k.range(self.lanes) as lane:
            point = self.point.at({self.owned: minimum(first + lane, self.extents[self.owned] - 1)})
            if isinstance(form, Forward):
                sink = k.constant(-inf, F32) if form.sink is None else point.value(form.sink)
                self.statistics["row-maximum"][strip, lane] = sink
                self.statistics["row-sum"][strip, lane] = select(sink == -inf, 0.0, sink - sink + 1.0)
            elif self.owned == ROW:
                for op, value in self._saved_statistics(form, point).items():
                    self.statistics[op][strip, lane] = value
        for product, sums in zip(form.products, self.sums):
            with k.range(round_up(product.factor.depth, GRANULE)) as depth:
                self._vectors(sums)[strip, depth] = 0.0

    def _saved_statistics(self, form: Gradient, point: Point) -> dict[str, Value]:
        """A row's statistics. If the op is given the output, this computes and stores the delta."""
        k, row = self.k, point.variables[ROW]
        values = {op: self._by_row(point.buffers[operand])[row] for op, operand in form.saved.items()}
        if form.output and form.upstream:
            delta = k.var(k.constant(0.0, F32))
            for depth, lanes in groups(k, form.output.depth, _DEPTH_LANES):
                run = point.at({DEPTH: iota(depth, lanes)})
                products = run.value(form.output.element) * run.value(form.upstream[0].element)
                delta.value += reduce_lanes([products.splat(lanes)], add)[0]
            self._by_row(self.results[-1])[row] = values["row-delta"] = delta.value
        return values

    def _sweep(self, *, live: Condition, skipped: Condition) -> None:
        """Visits the live part of each tile, the parts before and after it that can be skipped, or all three."""
        k, extent = self.k, self.extents[self.swept]
        live, skipped = k.constant(live, PRED), k.constant(skipped, PRED)
        with k.range(k.constant(0, U64), extent, self.length) as start:
            count = minimum(extent - start, self.length)
            is_live = ~self._can_skip(self.first, self.count, start, self.length)
            with k.when(skipped | is_live):
                for matrix, packed in self.packed.items():
                    self._pack(matrix, packed, self.swept, start, self.units[matrix].lines(self.length))
                factors = [
                    self.units[m].factor(self.packed[m], count, self.length, m.depth)
                    for m in (product.factor for product in self.form.products)
                ]
                for strip, first in self._strips():
                    if self.scores.skip is None:
                        self._tile(strip, first, start, (start.like(0), count), factors)
                        continue
                    low, high = self._live_lines(first, start, select(is_live, count, 0))
                    with k.range(3) as part:
                        begin = select(part == 0, 0, select(part == 1, low, high))
                        end = select(part == 0, low, select(part == 1, high, count))
                        with k.when((begin < end) & select(part == 1, live, skipped)):
                            self._tile(strip, first, start, (begin, end), factors)

    def _live_lines(self, first: Value, start: Value, count: Value) -> tuple[Value, Value]:
        """The range of a tile's lines outside which a strip can skip all."""
        k = self.k
        low, high = k.var(count), k.var(count)
        with (
            k.range(0, count, GRANULE) as line,
            k.when(~self._can_skip(first, self.lanes, start + line, GRANULE)),
        ):
            low.value, high.value = minimum(low.value, line), minimum(line + GRANULE, count)
        return low.value, high.value

    def _can_skip(self, first: Value, count: Integer, start: Value, lines: int) -> Value:
        if self.scores.skip is None:
            return self.k.constant(False, PRED)
        ends: dict[int, Value] = {}
        for axis, low, length in ((self.owned, first, count), (self.swept, start, lines)):
            ends.update(zip(TILE_ENDS[axis], (low, minimum(low + length, self.extents[axis]) - 1)))
        return self.point.at(ends).value(self.scores.skip)

    def _pack(self, matrix: Matrix, packed: Ref, axis: int, start: Value, lines: int) -> None:
        unit = self.units[matrix]
        with self.k.range(lines) as line:
            point = self.point.at({axis: minimum(start + line, self.extents[axis] - 1)})
            unit.clear(packed.row(line), matrix.depth)
            for depth, lanes in groups(self.k, matrix.depth, unit.packed_lanes):
                elements = point.at({DEPTH: iota(depth, lanes)}).value(matrix.element)
                unit.put(packed.row(line), depth, elements.splat(lanes))

    def _tile(
        self, strip: Value, first: Value, origin: Value, lines: tuple[Value, Value], factors: list[Ref]
    ) -> None:
        """Adds to a strip's sums a range of the packed keys (or rows), of which the first is `origin`."""
        k, form, (begin, end) = self.k, self.form, lines
        start, count = origin + begin, end - begin
        for op, pair in pairs_of(form).items():
            held, matrix = self.held[pair[self.owned]].row(strip), pair[self.swept]
            self.units[matrix].dots(
                self.dots[op], self.packed[matrix].at(begin, 0), held, count, matrix.depth
            )

        point = self.point.at({self.owned: minimum(iota(first, self.lanes), self.extents[self.owned] - 1)})
        if self.owned == ROW:
            point.given = {op: self._vectors(array)[strip] for op, array in self.statistics.items()}
        for number in loop_invariants(form):
            point.value(number)
        decay = k.constant(1.0, F32)
        if isinstance(form, Forward):
            decay = self._online_softmax(strip, point, start, count)
        else:
            with k.range(count) as line:
                self._weigh(line, self._line(point, start, line))

        if self.stored:
            self._add_to_matrix(self.stored.repeats, first, start, count)
        for product, factor, weights, sums in zip(form.products, factors, self.weights, self.sums):
            matrix = product.factor
            self.units[matrix].accumulate(sums.row(strip), decay, factor, weights, lines, matrix.depth)

    def _online_softmax(self, strip: Value, point: Point, start: Value, count: Value) -> Value:
        """Finds a tile's weights and updates the statistics. Gives the factor by which earlier sums shrink."""
        k, logits = self.k, self._vectors(self.weights[0])
        maximum = k.var(point.given["row-maximum"])
        with k.range(count) as line:
            logits[line] = logit = self._line(point, start, line).value(self.scores.logit)
            maximum.value = select(logit > maximum.value, logit, maximum.value)
        shift = select(maximum.value == -inf, 0.0, maximum.value)
        decay = _exp(point.given["row-maximum"] - shift)
        total = k.var(point.given["row-sum"] * decay)
        with k.range(count) as line:
            at = self._line(point, start, line)
            at.values[self.scores.logit] = logit = logits[line]
            at.given["exponent"] = exponent = _exp(logit - shift)
            self._weigh(line, at)
            total.value += exponent
        self._vectors(self.statistics["row-maximum"])[strip] = maximum.value
        self._vectors(self.statistics["row-sum"])[strip] = total.value
        return decay

    def _line(self, point: Point, start: Value, line: Value) -> Point:
        """The point of one vector of a tile."""
        point = point.at({self.swept: start + line})
        point.given |= {op: self._vectors(dots)[line] for op, dots in self.dots.items()}
        if isinstance(self.form, Gradient) and self.swept == ROW:
            point.given |= self._saved_statistics(self.form, point)
        return point

    def _weigh(self, line: Value, point: Point) -> None:
        for node, weights in zip(self.weighted, self.weights):
            self._vectors(weights)[line] = point.value(node)

    def _add_to_matrix(self, repeats: int, first: Value, start: Value, count: Value) -> None:
        """Adds a tile of weights to the stored matrix, or starts it if this is the first of its run."""
        k, (batch, rows, keys) = self.k, self.extents.values()
        run, repeat = divmod(self.point.variables[BATCH], repeats)
        matrix = self.results[0].shaped(batch // repeats, rows, keys).row(run)
        with k.range(minimum(rows - first, self.lanes)) as lane, k.range(count) as line:
            earlier = select(repeat == 0, 0.0, matrix[first + lane, start + line])
            matrix[first + lane, start + line] = earlier + self.weights[0][line, lane]

    def _store(self, strip: Value, first: Value) -> None:
        """Writes the results of a strip's rows or keys."""
        k, form = self.k, self.form
        for product, sums, result in zip(form.products, self.sums, self.results):
            transpose_squares(k, sums.row(strip), self.by_lane, product.factor.depth, self.lanes)
            with k.range(minimum(self.extents[self.owned] - first, self.lanes)) as lane:
                point = self.point.at({self.owned: first + lane})
                finish = self._finish_row(form, strip, lane, point) if isinstance(form, Forward) else None
                most = _DEPTH_LANES if product.position.stride(DEPTH) == 1 else 1
                for depth, lanes in groups(k, product.factor.depth, most):
                    total = self.by_lane.vectors(lanes)[lane, depth]
                    result[point.at({DEPTH: depth}).position(product.position)] = (
                        finish(total) if finish else total
                    )

    def _finish_row(self, form: Forward, strip: Value, lane: Value, point: Point) -> Callable[[Value], Value]:
        """Writes a row's statistics, and gives the function from its sums to its results."""
        maximum, total = (self.statistics[op][strip, lane] for op in ("row-maximum", "row-sum"))
        for result, value in zip(self.results[1:], (maximum, total)):
            self._by_row(result)[point.variables[ROW]] = value
        scale, is_defined = 1.0 / total if form.normalized else 1.0, total > 0.0
        undefined = self._undefined_result(form.guard, point, is_defined)
        return lambda sums: select(is_defined, sums * scale, undefined)

    def _undefined_result(self, guard: int | None, point: Point, is_defined: Value) -> Value:
        """What a row gives if its softmax is undefined. Only such a row sweeps over the guard again."""
        k = self.k
        passes = k.var(k.constant(guard is None, PRED))
        if guard is not None:
            with k.when(~is_defined), k.range(self.scores.keys) as key:
                passes.value |= point.at({KEY: key}).value(guard)
        return select(passes.value, k.constant(nan, F32), 0.0)


def _stored(form: Form) -> Stored | None:
    return form.stored if isinstance(form, Gradient) else None


def _exp(x: Value) -> Value:
    return small_exp(x, _MIN_EXPONENT)
