"""Kernels that hold a whole loop: a GPU's thread, or a lane of the CPU's vector, takes its state through every step."""

from collections.abc import Iterable, Sequence

from hlocc.dsl import BLOCK, Condition, Integer, KernelBuilder, Ref, Value, any_lane, minimum, register_type
from hlocc.fusion.emit.access import element_cost
from hlocc.fusion.emit.cpu_tiling import TASK_COST
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import Frame, launch
from hlocc.fusion.emit.stores import write
from hlocc.fusion.kernel import COLUMN, ROW, FusedKernel, Store, needs_of
from hlocc.intmath import ceil_div, previous_power_of_two
from hlocc.ir.dtypes import S32
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import dependents, reachable
from hlocc.targets import Target

_MAX_UNROLLED_NODES = 320
_MAX_UNROLLED_STEPS = 8
_STEPS_AT_A_TIME = 4
_MAX_CACHED_BYTES = 1 << 18
_MIN_TASK_LANES, _MAX_TASK_LANES = 256, 1024
_ASSUMED_TRIPS = 16  # of a loop without a trip count


class _Loop:
    """The parts of a kernel's loop, as numbers of nodes."""

    def __init__(self, kernel: FusedKernel) -> None:
        self.nodes = nodes = kernel.nodes
        loop = next(node for node in nodes if node.op == "loop")
        count, self.trips = sum(node.op == "state" for node in nodes), loop.max_trips
        self.state, self.starts, self.after = (loop.args[n * count :][:count] for n in range(3))
        self.test = loop.args[3 * count :]
        self.slices, self.finals = kernel.stores_lacking(None), kernel.stores_lacking(ROW)
        self.roots = [*self.after, *self.test, *needs_of(self.slices)]
        self.changing = dependents(nodes, self.state)
        self.loads = [nodes[number] for number in sorted(self.changing) if nodes[number].op == "load"]

    def widths(self, lanes: int) -> list[int]:
        """The lanes of each part of the state. One that is the same in every column is a scalar."""
        return [lanes if self.nodes[number].index else 1 for number in self.state]


class _Lanes:
    """Takes one lane, or a vector of them, through the loop."""

    def __init__(self, loop: _Loop, frame: Frame, first: Index, lanes: int = 1) -> None:
        self.loop, self.frame, self.first = loop, frame, first
        self.outside = Point(frame, (ix.ZERO, ix.ZERO, first), lanes)

    def start(self) -> list[Value]:
        return self._as_state(self.outside.evaluate(self.loop.starts))

    def advance(self, initial: list[Value], trips: Integer, unrolled: int = 1) -> list[Value]:
        """The state after `trips` times `unrolled` steps, or fewer if the loop's test fails in every lane."""
        k, loop = self.frame.k, self.loop
        self.outside.evaluate([n for n in reachable(loop.nodes, loop.roots) if n not in loop.changing])
        trip, state = k.var(k.constant(0, S32)), k.vars(initial)
        with k.while_(lambda: (trip.value < k.constant(trips, S32)) & self._goes_on(state.values)):
            steps = []
            for _ in range(unrolled):
                steps.append(self._point(zip(loop.state, state.values)))
                state.values = self._as_state(steps[-1].evaluate(loop.roots))
            for step in steps:  # last, so that the loads of all the steps are in flight together
                self._write(step, loop.slices)
            trip.value += 1
        return state.values

    def finish(self, state: list[Value]) -> None:
        results = [(n, state[node.position]) for n, node in enumerate(self.loop.nodes) if node.op == "result"]
        self._write(self._point(results), self.loop.finals)

    def _goes_on(self, state: list[Value]) -> Condition:
        if not self.loop.test:
            return True
        return any_lane(self._point(zip(self.loop.state, state)).evaluate(self.loop.test)[0])

    def _as_state(self, values: list[Value]) -> list[Value]:
        return [value.splat(width) for value, width in zip(values, self.loop.widths(self.outside.lanes))]

    def _point(self, values: Iterable[tuple[int, Value]]) -> Point:
        known = self.outside.values | dict(values)
        return Point(self.frame, (ix.ZERO, ix.ZERO, self.first), self.outside.lanes, known)

    def _write(self, point: Point, stores: Sequence[Store]) -> None:
        """Runs the stores. What is the same in every lane, the first one writes."""
        write([point], [store for store in stores if store.index.stride(COLUMN) != 0])
        if shared := [store for store in stores if store.index.stride(COLUMN) == 0]:
            needs = needs_of(shared)
            values = {number: value[0] for number, value in zip(needs, point.evaluate(needs))}
            write([Point(self.frame, (ix.ZERO,) * 3, 1, values)], shared, self.frame.compute(self.first) == 0)


def build_for_gpu(k: KernelBuilder, kernel: FusedKernel) -> None:
    loop, size, full_chip = _Loop(kernel), kernel.domain[COLUMN], BLOCK * k.target.compute_units
    # Few lanes are spread over the chip in small blocks, and must hide the memory's latency by themselves.
    is_plentiful = size > 4 * full_chip
    threads = k.required_threads or (BLOCK if is_plentiful else k.target.wave_size)
    unrolled = _unrolled_steps(loop) if loop.loads and not loop.test and not is_plentiful else 1
    k.low_occupancy = size <= full_chip
    with launch(k, kernel, ceil_div(size, threads), threads) as frame:
        lane, exists = frame.clamped(frame.thread.plus(frame.block, threads), size)
        with k.when(exists):
            own = _Lanes(loop, frame, lane)
            state = own.advance(own.start(), loop.trips // unrolled, unrolled)
            if rest := loop.trips % unrolled:
                state = own.advance(state, rest)
            own.finish(state)


def _unrolled_steps(loop: _Loop) -> int:
    """Nearly as many steps as are allowed, and if possible a number that divides the trip count."""
    most = max(min(_MAX_UNROLLED_NODES // len(loop.nodes), _MAX_UNROLLED_STEPS, loop.trips), 1)
    return next((count for count in range(most, most // 2, -1) if loop.trips % count == 0), most)


def build_for_cpu(k: KernelBuilder, kernel: FusedKernel) -> None:
    """A task takes some vectors. The last is moved back to end with the lanes, so a few of them run twice.

    A scan over large arrays is blocked: it takes all of a task's vectors through a few steps at a time, so
    that it reads and writes whole stretches of memory. Its state waits on the stack.
    """
    loop, size = _Loop(kernel), kernel.domain[COLUMN]
    lanes, each, is_blocked = _cpu_tiling(kernel, loop, k.target)
    vectors = ceil_div(size, lanes)
    with launch(k, kernel, ceil_div(vectors, each)) as frame:
        first, end = frame.share(frame.block, each, vectors)

        def lanes_of(vector: Value) -> _Lanes:
            lane, _ = frame.clamped(frame.variable(vector, vectors).times(lanes), size - lanes + 1)
            return _Lanes(loop, frame, lane, lanes)

        if not is_blocked:
            with k.range(first, end) as vector:
                own = lanes_of(vector)
                own.finish(own.advance(own.start(), loop.trips))
            return
        arrays = [k.stack(register_type(kernel.nodes[n].dtype), each * lanes) for n in loop.state]

        def slots(vector: Value) -> list[Ref]:
            return [
                a.vectors(width).at((vector - first) * lanes) for a, width in zip(arrays, loop.widths(lanes))
            ]

        def save(vector: Value, state: list[Value]) -> None:
            for slot, value in zip(slots(vector), state):
                slot[0] = value

        with k.range(first, end) as vector:
            save(vector, lanes_of(vector).start())
        with k.range(0, loop.trips, _STEPS_AT_A_TIME) as done:
            trips = minimum(loop.trips - done, _STEPS_AT_A_TIME)
            with k.range(first, end) as vector:
                save(vector, lanes_of(vector).advance([slot[0] for slot in slots(vector)], trips))
        with k.range(first, end) as vector:
            lanes_of(vector).finish([slot[0] for slot in slots(vector)])


def _cpu_tiling(kernel: FusedKernel, loop: _Loop, target: Target) -> tuple[int, int, bool]:
    """The lanes of a vector, the vectors of a task, and whether the loop is blocked."""
    size, cost = kernel.domain[COLUMN], element_cost(kernel)
    # One step must wait for the last, so a short one needs several registers to keep the core busy.
    registers = 4 if cost <= 24 else 2 if cost <= 200 and len(loop.state) <= 8 else 1
    itemsize = max([4, *(kernel.nodes[number].dtype.itemsize for number in loop.state)])
    lanes = min(registers * target.vector_bytes // itemsize, previous_power_of_two(size))
    indices = [*(load.index for load in loop.loads), *(store.index for store in loop.slices)]
    streams = sum(bool(index and index.stride(COLUMN)) for index in indices)
    if not loop.test and size > lanes and 4 * streams * size * loop.trips > _MAX_CACHED_BYTES:
        task_lanes = min(max(size // 16, _MIN_TASK_LANES), _MAX_TASK_LANES, ceil_div(size, 2))
        return lanes, max(task_lanes // lanes, 1), True
    trips = _ASSUMED_TRIPS if loop.test else loop.trips
    return lanes, max(TASK_COST // (cost * lanes * trips + 1), 1), False
