"""The kernel of a stencil. Each thread keeps a patch of its block's tile in registers, through all the steps.

A step gets the rim of a patch from the neighbouring threads: by shuffles along a row, and otherwise through LDS.
At the edge of a tile that gives some other thread's values, which spoil only the halo.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from hlocc.dsl import Condition, KernelBuilder, Ref, Value, register_type, unravel, vector
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import Frame, in_lane, launch
from hlocc.fusion.emit.stores import write
from hlocc.fusion.kernel import BATCH, COLUMN, ROW, needs_of
from hlocc.kernels.stencil.match import Pair, Step, Tap
from hlocc.kernels.stencil.tiling import Axis, Source, Tiling, foreign_sources, is_in_wave, source_of
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.plan.spec import LlvmKernel

State = dict[tuple[int, Pair | None], Value]  # by field, and by place in the patch unless it is a scalar


@dataclass(frozen=True)
class StencilKernel(LlvmKernel):
    step: Step
    tiling: Tiling

    def build(self, k: KernelBuilder) -> None:
        k.is_plain = True
        kernel, (rows, columns, *_) = self.step.kernel, self.tiling
        blocks = kernel.domain[BATCH] * rows.tiles * columns.tiles
        with launch(k, kernel, blocks, self.tiling.threads) as frame:
            patch = _Patch(frame, self.step, self.tiling)
            initial = patch.load()
            state = k.vars(list(initial.values()))
            with k.range(frame.buffers[kernel.first_written - 1][0]) as trip:
                advanced = patch.advance(dict(zip(initial, state.values)), trip)
                state.values = [advanced[key] for key in initial]
            patch.store(dict(zip(initial, state.values)))


class _Patch:
    def __init__(self, frame: Frame, step: Step, tiling: Tiling) -> None:
        self.frame, self.k, self.step, self.tiling = frame, frame.k, step, tiling
        self.kernel, (rows, columns, self.lanes, _) = step.kernel, tiling
        self.size = rows.patch, columns.patch
        batch, *tile = unravel(frame.compute(frame.block), rows.tiles, columns.tiles)
        thread = divmod(self.k.thread, columns.threads)
        down = self._positions(ROW, rows, tile[0], thread[0], 1)
        across = self._positions(COLUMN, columns, tile[1], thread[1], self.lanes)
        own_batch = frame.variable(batch, self.kernel.domain[BATCH])
        self.points: dict[Pair, Point] = {}
        for (row, (i, has_row)), (column, (j, has_column)) in product(down.items(), across.items()):
            self.points[row, column] = Point(
                frame, (own_batch, i, j), self.lanes, inside=has_row & has_column
            )

    def _positions(
        self, variable: int, axis: Axis, tile: Value, thread: Value, lanes: int
    ) -> dict[int, tuple[Index, Value]]:
        """Where each vector of a patch is along an axis, wrapped around, and whether this tile writes it."""
        size, is_periodic = self.kernel.domain[variable], self.step.is_periodic[variable - ROW]
        before, found = axis.halo if is_periodic else 0, {}
        for place in range(0, axis.patch, lanes):
            local = thread * axis.patch + place
            position = tile * axis.stride + local
            is_past_first: Condition = local >= axis.halo
            is_before_last: Condition = local < axis.extent - axis.halo
            if not is_periodic:
                is_past_first |= tile == 0
                is_before_last |= tile == axis.tiles - 1
            wrapped = (position + -before % size) // lanes % (size // lanes)
            index = self.frame.variable(wrapped, size // lanes).times(lanes)
            found[place] = index, (position < size + before) & is_past_first & is_before_last
        return found

    def _keys(self, field: int) -> list[tuple[int, Pair | None]]:
        return [(field, place) for place in self.points] if self._is_field(field) else [(field, None)]

    def _is_field(self, field: int) -> bool:
        return self.kernel.levels[field] is None

    def load(self) -> State:
        """Returns the first state, and computes what no step changes."""
        state: State = {}
        for field, store in enumerate(self.kernel.stores):
            source = self.frame.buffers[field]
            for key in self._keys(field):
                if key[1] is None:
                    state[key] = source[0]
                else:
                    first = self.frame.compute(in_lane(self.points[key[1]].located(store.index), 0))
                    state[key] = source.vectors(self.lanes, aligned=True)[first]
        for point in self.points.values():
            point.evaluate(self.step.invariants)
        return state

    def advance(self, state: State, trip: Value) -> State:
        element, new = self._exchange(state, trip), State()
        nodes = [(n, self.step.taps[x.position]) for n, x in enumerate(self.kernel.nodes) if x.op == "state"]

        def tapped(tap: Tap, row: int, column: int) -> Value:
            if not any(tap.offset):
                return state[tap.field, (row, column) if self._is_field(tap.field) else None]
            sources = (source_of(tap, row, column + n, self.size, self.lanes) for n in range(self.lanes))
            return vector([element(*source) for source in sources])

        for place, fixed in self.points.items():
            point = self._with(fixed, {number: tapped(tap, *place) for number, tap in nodes})
            for field, value in enumerate(point.evaluate(needs_of(self.kernel.stores))):
                if self._is_field(field):
                    new[field, place] = value.splat(self.lanes)
                else:
                    new[field, None] = value
            write([point], self.step.slices)
        return new

    def _with(self, point: Point, values: dict[int, Value]) -> Point:
        at = *point.at[:COLUMN], in_lane(point.at[COLUMN], 0)
        return Point(self.frame, at, self.lanes, point.values | values, inside=point.inside)

    def _exchange(self, state: State, trip: Value) -> Callable[[Source, int], Value]:
        """Returns a function that gives a lane of any thread's vector.

        Steps take turns with two sets of arrays, so one barrier keeps each from being rewritten while it is read.
        """
        k, in_row, threads = self.k, self.tiling.columns.threads, self.tiling.threads
        foreign = foreign_sources(self.step, self.size, self.lanes)
        through_lds = [source for source in foreign if not is_in_wave(source, in_row, k.target)]
        arrays: dict[tuple[int, Pair], Ref] = {}
        for key in dict.fromkeys((source.field, source.place) for source in through_lds):
            array = k.shared(register_type(self.kernel.buffers[key[0]].dtype), 2 * threads * self.lanes)
            arrays[key] = array.shaped(2, threads, self.lanes).row(trip & 1).vectors(self.lanes, aligned=True)
            arrays[key][k.thread, 0] = state[key]
        if arrays:
            k.barrier()
        received = {
            x: arrays[x.field, x.place][
                (k.thread + (x.thread[0] * in_row + x.thread[1]) % threads) % threads, 0
            ]
            for x in through_lds
        }
        shuffled: dict[tuple[Source, int], Value] = {}

        def element(source: Source, lane: int) -> Value:
            if source in received:
                return received[source][lane]
            own = state[source.field, source.place][lane]
            if any(source.thread) and (source, lane) not in shuffled:
                shuffled[source, lane] = k.shuffle(own, k.lane + source.thread[1] & k.target.wave_size - 1)
            return shuffled.get((source, lane), own)

        return element

    def store(self, state: State) -> None:
        for field, store in enumerate(self.kernel.stores):
            for key in self._keys(field):
                if key[1] is not None:
                    write([self._with(self.points[key[1]], {store.value: state[key]})], [store])
                else:
                    is_first = self.k.is_first_thread & (self.frame.compute(self.frame.block) == 0)
                    write(
                        [Point(self.frame, (ix.ZERO,) * 3, 1, {store.value: state[key]})], [store], is_first
                    )
