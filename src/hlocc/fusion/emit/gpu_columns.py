"""GPU kernels that reduce down the columns. A block takes a strip of them, and is `across` threads wide.

Threads past the end of the domain repeat its last element and store nothing, so that all reach each barrier.
"""

from collections.abc import Iterator, Sequence

from hlocc.dsl import KernelBuilder, Value, reduce_lanes, reduce_wave, select_each
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import Frame, launch
from hlocc.fusion.emit.gpu_tiling import ColumnTiling, column_tiling
from hlocc.fusion.emit.reductions import Phases, Reductions
from hlocc.fusion.emit.stores import write
from hlocc.fusion.kernel import FusedKernel, needs_of
from hlocc.intmath import ceil_div
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import reachable


def build_columns(k: KernelBuilder, kernel: FusedKernel, parts: Phases) -> None:
    """In each pass, every thread reduces its own rows and the block combines them.

    The elements are stored during the last pass, or after it if they need its results.
    """
    tiling, passes = column_tiling(k, kernel, parts), parts.column_passes
    with launch(k, kernel, tiling.blocks, tiling.threads) as frame:
        strip = _Strip(frame, tiling)
        for sums in passes:
            stores = parts.element_stores if sums is passes[-1] and not parts.stores_need_last_pass else []
            partial = k.vars(strip.whole.vectors(sums.inits))
            for points in strip.sweep([*sums.terms, *needs_of(stores)]):
                for point in points:
                    updated = sums.accumulate(partial.values, point.vectors(sums.terms))
                    partial.values = select_each(point.inside, updated, partial.values)
                write(points, stores, strip.exists)
            strip.whole.values |= sums.results(strip.combined(sums, partial.values))
        if parts.stores_need_last_pass:
            for points in strip.sweep(needs_of(parts.element_stores)):
                write(points, parts.element_stores, strip.exists)
        with k.when(strip.exists & (frame.compute(strip.y) == 0)):
            write([strip.whole], parts.column_stores)


class _Strip:
    """A thread's part of a strip. A short one is held in registers, and a long one is read again in each pass."""

    def __init__(self, frame: Frame, tiling: ColumnTiling) -> None:
        self.frame, self.tiling = frame, tiling
        batches, _, columns = frame.kernel.domain
        self.y, self.x = ix.split(frame.thread, (tiling.down, tiling.across))
        local, slot = ix.split(self.x, (tiling.runs_per_block, tiling.run_threads))
        number, has_run = frame.clamped(local.plus(frame.block, tiling.runs_per_block), tiling.runs)
        slot, self._has_slot = frame.clamped(slot, tiling.run // tiling.lanes)
        self._batch, run = ix.split(number, (batches, columns // tiling.run))
        self._column = run.times(tiling.run).plus(slot, tiling.lanes)
        self.exists = has_run & self._has_slot
        # It has the results of the passes so far.
        self.whole = Point(frame, (self._batch, ix.ZERO, self._column), tiling.lanes)
        self._held = self._points(ix.ZERO) if tiling.in_registers else []

    def _points(self, trip: Index) -> list[Point]:
        frame, tiling = self.frame, self.tiling
        first = self.y.plus(trip, tiling.down * tiling.unrolled)
        rows = (frame.clamped(first.plus(n * tiling.down), tiling.rows) for n in range(tiling.unrolled))
        return [
            Point(frame, (self._batch, row, self._column), tiling.lanes, inside=has_row & self._has_slot)
            for row, has_row in rows
        ]

    def sweep(self, needed: Sequence[int]) -> Iterator[list[Point]]:
        """One pass down the rows, a few points at a time. For a long strip, the caller's loop runs in the kernel."""
        if self._held:
            yield self._prepared(self._held, needed)
            return
        with self.frame.range(ceil_div(self.tiling.rows, self.tiling.down * self.tiling.unrolled)) as trip:
            yield self._prepared(self._points(trip), needed)

    def _prepared(self, points: list[Point], needed: Sequence[int]) -> list[Point]:
        """Gives the points the results so far, and starts all their loads together."""
        kernel = self.frame.kernel
        loads = sorted(set(reachable(kernel.nodes, needed, self.whole.values)) & set(kernel.direct_loads))
        for point in points:
            point.values |= self.whole.values
            point.evaluate(loads)
        return points

    def combined(self, sums: Reductions, partial: Sequence[Value]) -> list[Value]:
        """The totals of this thread's columns, from each thread's partial ones."""
        k, totals = self.frame.k, list[Value]()
        for member in sums.members:
            own, combine = partial[len(totals) :][: len(member.values)], Reductions([member]).combine
            if member.run > 1:
                own = reduce_wave(k, reduce_lanes(own, combine), combine, self.tiling.run_threads)
            totals += own
        totals = reduce_wave(k, totals, sums.combine, k.target.wave_size, stride=self.tiling.across)
        return self._over_waves(sums, totals)

    def _over_waves(self, sums: Reductions, totals: list[Value]) -> list[Value]:
        """Each layer of whole waves has one total for each column. They meet in shared memory."""
        frame, k, across = self.frame, self.frame.k, self.tiling.across
        depth = max(k.target.wave_size // across, 1)  # of a layer, in threads
        layers = self.tiling.down // depth
        if layers == 1:
            return totals
        layer, level = ix.split(self.y, (layers, depth))
        arrays = [k.shared(x.dtype, layers * across * x.lanes).vectors(x.lanes) for x in totals]

        def slots(layer: Index) -> list[Value]:
            return [frame.compute(self.x.plus(layer, across).times(x.lanes)) for x in totals]

        with k.when(frame.compute(level) == 0):
            for array, slot, total in zip(arrays, slots(layer), totals):
                array[slot] = total
        k.barrier()
        # The threads of a wave that share a column each fetch some of the layers.
        readers = min(depth, layers)
        own = (ix.remainder(level, readers).plus(first) for first in range(0, layers, readers))
        result, *others = ([array[slot] for array, slot in zip(arrays, slots(layer))] for layer in own)
        for other in others:
            result = sums.combine(result, other)
        return reduce_wave(k, result, sums.combine, across * readers, stride=across)
