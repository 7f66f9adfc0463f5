"""Kernels that hold a whole loop: a GPU's thread, or a lane of the CPU's vector, takes its state through every step."""

from collections.abc import Callable, Sequence

from hlocc.codegen import types
from hlocc.codegen.writer import Reg, integer
from hlocc.dsl.source import LlvmSource
from hlocc.fusion.emit.access import element_cost
from hlocc.fusion.emit.cpu_loops import TASK_COST, task_function
from hlocc.fusion.emit.evaluator import Frame, Point
from hlocc.fusion.emit.gpu_loops import BLOCK, GpuFrame
from hlocc.fusion.emit.stores import needs_of, write_all
from hlocc.fusion.kernel import COLUMN, ROW, Kernel, Store
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import reachable
from hlocc.targets import Target

_MOST_UNROLLED_NODES = 320
_STEPS_AT_A_TIME = 4
_LARGEST_CACHED = 1 << 18  # bytes
_LANES_OF_A_TASK = 256, 1024


class _Loop:
    """The parts of a kernel's loop, as numbers of nodes."""

    def __init__(self, kernel: Kernel) -> None:
        self.nodes = nodes = kernel.nodes
        loop = next(node for node in nodes if node.op == "loop")
        count, self.trips = sum(node.op == "state" for node in nodes), loop.attr
        self.state, self.starts, self.after = (loop.args[n * count :][:count] for n in range(3))
        self.test = loop.args[3 * count :]
        stores = list(zip(kernel.stores, kernel.levels))
        self.slices, self.finals = ([store for store, own in stores if own == level] for level in (None, ROW))
        self.roots = [*self.after, *self.test, *needs_of(self.slices)]
        self.changing = set(self.state)
        for number, node in enumerate(nodes):
            if not self.changing.isdisjoint(node.needs()):
                self.changing.add(number)
        self.loads = [nodes[number] for number in sorted(self.changing) if nodes[number].op == "load"]


class _Lanes:
    """Takes one lane, or a vector of them, through the loop."""

    def __init__(self, loop: _Loop, frame: Frame, first: Index, lanes: int) -> None:
        self.loop, self.frame, self.w, self.first = loop, frame, frame.w, first
        self.outside = Point(frame, (ix.ZERO, ix.ZERO, first), lanes)
        self.widths = [self.outside.lanes if loop.nodes[number].index else 0 for number in loop.state]

    def start(self) -> list[Reg]:
        return self._state(self.outside.evaluate(self.loop.starts))

    def advance(self, state: list[Reg], trips: Reg, unrolled: int = 1) -> list[Reg]:
        loop = self.loop
        self.outside.evaluate([n for n in reachable(loop.nodes, loop.roots) if n not in loop.changing])

        def steps(_: Reg, state: list[Reg]) -> list[Reg]:
            """The stores come last, so that the loads of all the steps are in flight together."""
            points = []
            for _step in range(unrolled):
                points.append(self._point(dict(zip(loop.state, state))))
                state = self._state(points[-1].evaluate(loop.roots))
            for point in points:
                self._write(point, loop.slices)
            return state

        def goes_on(state: list[Reg]) -> Reg:
            return self.w.any_lane(self._point(dict(zip(loop.state, state))).evaluate(loop.test)[0])

        return self.w.loop(0, trips, steps, state, while_=goes_on if loop.test else None)

    def finish(self, state: list[Reg]) -> None:
        results = {n: state[node.attr] for n, node in enumerate(self.loop.nodes) if node.op == "result"}
        self._write(self._point(results), self.loop.finals)

    def _state(self, values: list[Reg]) -> list[Reg]:
        return [self.w.spread(value, width) for value, width in zip(values, self.widths)]

    def _point(self, values: dict[int, Reg]) -> Point:
        return Point(
            self.frame, (ix.ZERO, ix.ZERO, self.first), self.outside.lanes, self.outside.values | values
        )

    def _write(self, point: Point, stores: Sequence[Store]) -> None:
        """What is the same in every lane, the first one writes."""
        write_all(point, [store for store in stores if store.index.stride(COLUMN) != 0])
        if shared := [store for store in stores if store.index.stride(COLUMN) == 0]:
            needs = needs_of(shared)
            values = {number: self.w.lane(x, 0) for number, x in zip(needs, point.evaluate(needs))}
            is_first = self.w.binary("icmp eq", self.frame.compute(self.first), 0)
            write_all(Point(self.frame, (ix.ZERO,) * 3, 0, values), shared, is_first)


def emit_gpu(frame: GpuFrame, name: str) -> LlvmSource:
    kernel, target, loop = frame.kernel, frame.w.target, _Loop(frame.kernel)
    size = kernel.domain[COLUMN]
    # Few lanes are spread over the chip in small blocks, and must hide the memory's latency by themselves.
    is_plentiful = size > 4 * BLOCK * target.compute_units
    threads = frame.w.fixed_block or (BLOCK if is_plentiful else target.wave_size)
    frame.w.is_sparse = size <= BLOCK * target.compute_units
    blocks = -(-size // threads)
    block, thread = frame.ids(blocks, threads)
    lane, active = frame.bounded(thread.plus(block, threads), size)
    most = min(_MOST_UNROLLED_NODES // len(kernel.nodes), 8, loop.trips)
    most = max(most, 1) if loop.loads and not loop.test and not is_plentiful else 1
    unrolled = next((count for count in range(most, most // 2, -1) if loop.trips % count == 0), most)
    with frame.w.when(active):
        own = _Lanes(loop, frame, lane, 0)
        state = own.advance(own.start(), integer(loop.trips // unrolled, "i32"), unrolled)
        if rest := loop.trips % unrolled:
            state = own.advance(state, integer(rest, "i32"))
        own.finish(state)
    return frame.source(name, blocks, threads)


def emit_cpu(kernel: Kernel, name: str, target: Target) -> LlvmSource:
    """The last vector is moved back to end with the lanes, so a few of them run twice.

    A scan over large arrays takes all of a task's vectors through a few steps at a time, so that it reads and
    writes whole stretches of memory. Its state waits on the stack.
    """
    loop, size, cost = _Loop(kernel), kernel.domain[COLUMN], element_cost(kernel)
    # One step must wait for the last, so a short one needs several registers to keep the core busy.
    registers = 4 if cost <= 24 else 2 if cost <= 200 and len(loop.state) <= 8 else 1
    itemsize = max([4, *(kernel.nodes[number].dtype.itemsize for number in loop.state)])
    lanes = min(registers * target.vector_bytes // itemsize, 1 << size.bit_length() - 1)
    vectors = -(-size // lanes)
    indices = [*(load.index for load in loop.loads), *(store.index for store in loop.slices)]
    streams = sum(bool(index and index.stride(COLUMN)) for index in indices)
    is_blocked = not loop.test and vectors > 1 and 4 * streams * size * loop.trips > _LARGEST_CACHED
    each = max(TASK_COST // (cost * lanes * (16 if loop.test else loop.trips) + 1), 1)
    if is_blocked:
        fewest, most = _LANES_OF_A_TASK
        each = max(min(max(size // 16, fewest), most, -(-size // 2)) // lanes, 1)

    def task(frame: Frame, number: Index) -> None:
        w, first = frame.w, frame.compute(number.times(each))
        end = w.intrinsic("umin", w.binary("add", first, each), vectors)

        def lanes_of(vector: Reg) -> _Lanes:
            lane = frame.variable(vector, vectors).times(lanes)
            if size % lanes:
                last = size - lanes
                lane = frame.variable(w.intrinsic("umin", frame.compute(lane), last), last + 1)
            return _Lanes(loop, frame, lane, lanes)

        def whole_loop(vector: Reg, _: list[Reg]) -> None:
            own = lanes_of(vector)
            own.finish(own.advance(own.start(), integer(loop.trips, "i32")))

        if not is_blocked:
            w.loop(first, end, whole_loop)
            return
        elements = [types.register_type(kernel.nodes[number].dtype) for number in loop.state]
        arrays = [w.stack_array(element, each * lanes) for element in elements]

        def sweep(body: Callable[[_Lanes, list[Reg]], list[Reg] | None]) -> None:
            def visit(vector: Reg, _: list[Reg]) -> None:
                own, slot = lanes_of(vector), w.binary("mul", w.binary("sub", vector, first), lanes)
                state = [
                    w.fill(a, slot, element, width) for a, element, width in zip(arrays, elements, own.widths)
                ]
                for array, value in zip(arrays, body(own, state) or ()):
                    w.spill(value, array, slot)

            w.loop(first, end, visit)

        def some_steps(done: Reg, _: list[Reg]) -> None:
            trips = w.intrinsic("umin", w.binary("sub", loop.trips, done), _STEPS_AT_A_TIME)
            sweep(lambda own, state: own.advance(state, trips))

        sweep(lambda own, _: own.start())
        w.loop(0, integer(loop.trips, "i32"), some_steps, step=_STEPS_AT_A_TIME)
        sweep(_Lanes.finish)

    return task_function(kernel, name, target, -(-vectors // each), task)
