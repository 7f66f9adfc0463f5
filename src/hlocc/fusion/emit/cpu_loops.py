"""Fused kernels for the CPU: tasks of rows, with SIMD vectors along the columns."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from hlocc.dsl import (
    KernelBuilder,
    Ref,
    Value,
    clamp,
    minimum,
    reduce_lanes,
    register_type,
    select_each,
    transpose,
)
from hlocc.fusion.emit.access import Transposition, element_cost, line_length, varying_nodes, with_rows
from hlocc.fusion.emit.cpu_tiling import (
    MAX_TILE,
    MIN_LINE,
    TASK_COST,
    NestTiling,
    lanes_in_tile,
    worth_keeping,
)
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import Frame, launch
from hlocc.fusion.emit.reductions import Phases, Reductions, phases
from hlocc.fusion.emit.stores import write
from hlocc.fusion.kernel import COLUMN, ROW, FusedKernel, needs_of
from hlocc.intmath import ceil_div, round_up
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import reachable
from hlocc.targets.cpu import CACHE_LINE

_SQUARE = 8  # the side of the squares that are transposed in registers


def build_loops(k: KernelBuilder, kernel: FusedKernel) -> None:
    if kernel.is_flat:
        kernel = with_rows(kernel, line_length(kernel, MIN_LINE))
    parts = phases(kernel)
    tiling = NestTiling(kernel, parts, k.target)
    with launch(k, kernel, prod(tiling.grid)) as frame:
        _Task(frame, parts, tiling).run()


class _Task:
    """The loops over a task's rows and vectors. Arrays on the stack have a slot for each vector of a row."""

    def __init__(self, frame: Frame, parts: Phases, tiling: NestTiling) -> None:
        self.frame, self.k, self.nodes = frame, frame.k, frame.kernel.nodes
        self.parts, self.tiling = parts, tiling
        self.varying = varying_nodes(frame.kernel, COLUMN)
        self.batch, self.row_block, column_block = ix.split(frame.block, tiling.grid)
        self.first, self.end = frame.share(column_block, tiling.task_vectors, tiling.vectors)
        self.column_totals = [self._array(number) for number in parts.column_sums.inits]
        self.hoisted: dict[int, Ref] = {}  # the nodes that are the same in every row

    def run(self) -> None:
        sums, totals = self.parts.column_sums, self.column_totals
        if hoisted := {number: self._array(number) for number in self.tiling.hoisted}:
            for point, slot in self._sweep(ix.ZERO):
                self._keep(list(hoisted.values()), slot, point.vectors(self.tiling.hoisted))
            self.hoisted = hoisted
        if sums.members:
            for point, slot in self._sweep(ix.ZERO):
                self._keep(totals, slot, [x.splat(self.tiling.pitch) for x in point.evaluate(sums.inits)])
        for row in self._rows():
            self._row(row)
        if self.parts.column_stores:
            for point, slot in self._sweep(ix.ZERO):
                point.values |= sums.results([array[slot][: point.lanes] for array in totals])
                write([point], self.parts.column_stores)

    def _row(self, row: Index) -> None:
        """The passes that reduce a row, and a last one that stores its elements and adds them to the columns."""
        parts, sums, totals = self.parts, self.parts.column_sums, self.column_totals
        whole = Point(self.frame, (self.batch, row, ix.ZERO))
        final = [*needs_of(parts.element_stores), *sums.values]
        kept: dict[int, Ref] = {}  # costly nodes that a later pass needs again
        for count, reductions in enumerate(parts.row_passes, 1):
            self._evaluate_invariants(whole, reductions.values + reductions.inits)
            later = final + [number for other in parts.row_passes[count:] for number in other.values]
            shared = self._needed_by_both(reductions.values, later, {*whole.values, *kept})
            keep = {n: self._array(n) for n in worth_keeping(self.frame.kernel, shared, len(kept))}
            partial = self.k.vars([x.splat(self.tiling.pitch) for x in whole.evaluate(reductions.inits)])
            for point, slot in self._sweep(row, whole.values, kept):
                terms = self._terms(reductions, point)
                self._keep(list(keep.values()), slot, point.vectors(list(keep)))
                partial.values = reductions.accumulate(partial.values, terms)
            whole.values |= reductions.results(reduce_lanes(partial.values, reductions.combine))
            kept |= keep
        if final:
            self._evaluate_invariants(whole, final)
            for point, slot in self._sweep(row, whole.values, kept):
                terms = self._terms(sums, point)
                self._keep(totals, slot, sums.accumulate([array[slot] for array in totals], terms))
                write([point], parts.element_stores)
        write([whole], parts.row_stores)

    def _evaluate_invariants(self, whole: Point, roots: list[int]) -> None:
        """Computes what the roots need that is the same in every column, ahead of the loop."""
        whole.evaluate([n for n in reachable(self.nodes, roots, whole.values) if n not in self.varying])

    def _needed_by_both(self, now: list[int], later: list[int], known: set[int]) -> set[int]:
        results = {number for number, node in enumerate(self.nodes) if node.op == "result"}
        return set(reachable(self.nodes, later, known | results)) & set(reachable(self.nodes, now, known))

    def _terms(self, reductions: Reductions, point: Point) -> list[Value]:
        """What a point adds to the totals, filled up to whole vectors with values that change nothing."""
        pairs = zip(point.vectors(reductions.terms), point.evaluate(reductions.neutrals))
        return [_padded(term, self.tiling.pitch, neutral) for term, neutral in pairs]

    # Arrays on the stack

    def _array(self, node: int) -> Ref:
        tiling, dtype = self.tiling, register_type(self.nodes[node].dtype)
        return self.k.stack(dtype, tiling.lines * (tiling.task_vectors + 1) * tiling.pitch).vectors(
            tiling.pitch
        )

    def _keep(self, arrays: Sequence[Ref], slot: Value, values: Sequence[Value]) -> None:
        """Stores whole vectors, since a load stalls if it follows several narrower stores."""
        for array, value in zip(arrays, values):
            whole = _padded(value, array.lanes, self.k.undefined(value.dtype))
            # Left to itself, LLVM makes a masked store of a new minimum, which is slow on AMD's CPUs.
            array.store(slot, whole, volatile=self.tiling.vectors > 1)

    # The loops. Each is a generator whose caller writes the body: once for each copy of it that the kernel has.

    def _rows(self) -> Iterator[Index]:
        k, frame, rows = self.k, self.frame, self.frame.kernel.domain[ROW]
        if rows == 1:
            yield ix.ZERO
            return
        first, end = frame.share(self.row_block, self.tiling.task_rows, rows)
        plain = rows - 1 if self.tiling.has_padded_end else rows
        with k.range(first, minimum(end, plain) if plain < rows else end) as row:
            yield frame.variable(row, plain)
        if plain < rows:
            with k.when(end == rows):
                yield Index((), plain)

    def _sweep(
        self, row: Index, known: Mapping[int, Value] = {}, kept: Mapping[int, Ref] = {}
    ) -> Iterator[tuple[Point, Value]]:
        """The task's vectors of a row, each with its slot, and with the nodes that wait on the stack."""
        frame, tiling = self.frame, self.tiling
        for line in self._lines():
            for vector, lanes in self._vectors():
                slot = frame.compute(vector.plus(line, tiling.vectors + 1).times(tiling.pitch))
                slot -= self.first * tiling.pitch
                column = vector.times(tiling.lanes).plus(line, tiling.length)
                point = Point(frame, (self.batch, row, column), lanes, known)
                point.values |= {n: array[slot][:lanes] for n, array in {**self.hoisted, **kept}.items()}
                yield point, slot

    def _lines(self) -> Iterator[Index]:
        if self.tiling.lines == 1:
            yield ix.ZERO
        else:
            with self.frame.range(self.tiling.lines) as line:
                yield line

    def _vectors(self) -> Iterator[tuple[Index, int]]:
        """The number and lanes of the task's vectors in a line. The line's last may be short."""
        k, tiling = self.k, self.tiling
        if tiling.vectors == 1:
            yield ix.ZERO, tiling.lanes
        else:
            for start, stop, bounds in self._stretches():
                with k.range(start, stop) as vector:
                    yield (
                        self.frame.variable(vector - bounds.start, len(bounds)).plus(bounds.start),
                        tiling.lanes,
                    )
        if tiling.leftover:
            with k.when(tiling.task_vectors == tiling.vectors or self.end == tiling.vectors):
                yield Index((), tiling.vectors), tiling.leftover

    def _stretches(self) -> Iterator[tuple[Value, Value, range]]:
        """The task's vectors as ranges, each with bounds that are known while compiling.

        A long stretch between the edges of pads thus gets code without range tests. The gaps share one loop.
        """
        stretches, line = self.tiling.stretches, range(self.tiling.vectors)
        if not stretches:
            yield self.first, self.end, line
            return

        def clipped(*edges: int) -> list[Value]:
            return [clamp(self.first.signed, edge, self.end.signed).unsigned for edge in edges]

        for part in stretches:
            start, stop = clipped(part.start, part.stop)
            yield start, stop, part
        edges = [0, *(edge for part in stretches for edge in (part.start, part.stop)), line.stop]
        if gaps := [(low, high) for low, high in zip(edges[::2], edges[1::2]) if low < high]:
            with self.k.range(self.frame.integer(len(gaps))) as number:
                start, stop = clipped(*gaps[0])
                for other, gap in enumerate(gaps[1:], 1):
                    start, stop = select_each(number == other, clipped(*gap), [start, stop])
                yield start, stop, line


def _padded(value: Value, lanes: int, filler: Value) -> Value:
    """The value, followed by a scalar in the rest of so many lanes."""
    if value.lanes == lanes:
        return value
    source = value if value.lanes > 1 else value.splat(lanes)
    picks = [*range(value.lanes), *[source.lanes] * (lanes - value.lanes)]
    return source.shuffle(picks, filler[0].splat(source.lanes))


def build_transpose(k: KernelBuilder, kernel: FusedKernel, plan: Transposition) -> None:
    """Transposes a tile of each such input onto the stack, in squares, and then works along its rows.

    The last tile of a dimension is moved back to end with it, as is the last vector of a tile's row, so a few elements
    are written twice.
    """
    (rows, columns), (height, width) = plan.sides, map(_tile_side, plan.sides, MAX_TILE)
    grid = prod(plan.outer_dims), ceil_div(rows, height), ceil_div(columns, width)
    lanes, pitch = lanes_in_tile(kernel, plan, width, k.target), width + 2 * _SQUARE
    tiles_per_task = max(TASK_COST // (height * width * element_cost(kernel)), 1)
    with (
        launch(k, kernel, ceil_div(prod(grid), tiles_per_task)) as frame,
        k.range(*frame.share(frame.block, tiles_per_task, prod(grid))) as number,
    ):
        outer, tile_row, tile_column = ix.split(frame.variable(number, prod(grid)), grid)
        top, _ = frame.clamped(tile_row.times(height), rows - height + 1)
        left, _ = frame.clamped(tile_column.times(width), columns - width + 1)
        tiles = {n: k.stack(kernel.nodes[n].dtype, height * pitch).raw for n in plan.loads}
        with frame.range(width // _SQUARE) as i, frame.range(height // _SQUARE) as j:
            x, y = i.times(_SQUARE), j.times(_SQUARE)
            tops = [plan.point(outer, top.plus(y), left.plus(x).plus(n)) for n in range(_SQUARE)]
            points = [Point(frame, at, _SQUARE, step=plan.step) for at in tops]
            for load, tile in tiles.items():
                square = transpose([point.fetch(load) for point in points])
                for point in points:  # the hardware sees no pattern in so many short rows
                    point.prefetch(load, 2 * _SQUARE * plan.gap(kernel, load))
                for n, line in enumerate(square):
                    tile[frame.compute(x.plus(y.plus(n), pitch))] = line
        with frame.range(height) as y, frame.range(ceil_div(width, lanes)) as i:
            x, _ = frame.clamped(i.times(lanes), width - lanes + 1)
            point = Point(frame, plan.point(outer, top.plus(y), left.plus(x)), lanes)
            for load, tile in tiles.items():
                point.supply(load, tile.vectors(lanes)[frame.compute(x.plus(y, pitch))])
            for load in kernel.direct_loads:
                if (node := kernel.nodes[load]).index and node.index.stride(COLUMN) == 1:
                    for lane in range(0, lanes, CACHE_LINE // node.dtype.itemsize):
                        point.prefetch(load, 2 * plan.step + lane)
            write([point], kernel.stores)


def _tile_side(size: int, most: int) -> int:
    """The side of tiles that are equally large, so that they overlap little."""
    side = round_up(ceil_div(size, ceil_div(size, most)), _SQUARE)
    return side if side <= size else round_up(ceil_div(size, 2), _SQUARE)
