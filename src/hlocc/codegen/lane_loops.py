"""Kernels that hold a whole loop: a GPU's thread, or a lane of the CPU's vector, takes its state through every step."""

from collections.abc import Sequence

from hlocc.codegen.access import element_cost
from hlocc.codegen.cpu_loops import TASK_COST, task_function
from hlocc.codegen.evaluator import Frame, Point
from hlocc.codegen.gpu_loops import BLOCK, GpuFrame
from hlocc.codegen.source import LlvmSource
from hlocc.codegen.stores import needs_of, write_all
from hlocc.codegen.writer import Reg, integer
from hlocc.fusion import index as ix
from hlocc.fusion.index import Index
from hlocc.fusion.kernel import COLUMN, ROW, Kernel, Store, reachable
from hlocc.targets import Target

_MOST_UNROLLED_NODES = 320


class _Loop:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, nodes = kernel, kernel.nodes
        node = next(node for node in nodes if node.op == "loop")
        count, self.trips = sum(node.op == "state" for node in nodes), node.attr
        self.state, self.starts, self.after, self.test = (
            *(node.args[n * count :][:count] for n in range(3)),
            node.args[3 * count :],
        )
        self.slices, self.finals = (
            [s for s, own in zip(kernel.stores, kernel.levels) if own == level] for level in (None, ROW)
        )
        self.changing = set(self.state)
        for number, node in enumerate(nodes):
            if not self.changing.isdisjoint(node.needs()):
                self.changing.add(number)

    def run(self, frame: Frame, lane: Index, lanes: int, unrolled: int = 1) -> None:
        w, nodes = frame.w, self.kernel.nodes
        outside = Point(frame, (ix.ZERO, ix.ZERO, lane), lanes)
        roots = [*self.after, *self.test, *needs_of(self.slices)]
        outside.evaluate([n for n in reachable(nodes, roots) if n not in self.changing])
        widths = [outside.lanes if nodes[number].index else 0 for number in self.state]
        state = [w.spread(value, width) for value, width in zip(outside.evaluate(self.starts), widths)]

        def point_with(values: dict[int, Reg]) -> Point:
            return Point(frame, (ix.ZERO, ix.ZERO, lane), lanes, outside.values | values)

        def write(point: Point, stores: Sequence[Store]) -> None:
            """What is the same in every lane, the first one writes."""
            write_all(point, [s for s in stores if s.index.stride(COLUMN) != 0])
            if shared := [s for s in stores if s.index.stride(COLUMN) == 0]:
                first = Point(
                    frame,
                    point.at[:2] + (ix.ZERO,),
                    0,
                    {n: w.lane(x, 0) for n, x in zip(needs_of(shared), point.evaluate(needs_of(shared)))},
                )
                write_all(first, shared, w.binary("icmp eq", frame.compute(lane), 0))

        def steps(count: int, state: list[Reg]) -> list[Reg]:
            """The stores come last, so that the loads of all the steps are in flight together."""
            points = []
            for _ in range(count):
                points.append(point_with(dict(zip(self.state, state))))
                state = [w.spread(x, width) for x, width in zip(points[-1].evaluate(roots), widths)]
            for point in points:
                write(point, self.slices)
            return state

        def goes_on(state: list[Reg]) -> Reg:
            return w.any_lane(point_with(dict(zip(self.state, state))).evaluate(self.test)[0])

        for count, trips in ((unrolled, self.trips // unrolled), (1, self.trips % unrolled)):
            if trips:
                step = lambda _, state, count=count: steps(count, state)  # noqa: E731
                state = w.loop(0, integer(trips, "i32"), step, state, while_=goes_on if self.test else None)
        write(point_with({n: state[x.attr] for n, x in enumerate(nodes) if x.op == "result"}), self.finals)


def emit_gpu(frame: GpuFrame, name: str) -> LlvmSource:
    kernel, target, loop = frame.kernel, frame.w.target, _Loop(frame.kernel)
    lanes = kernel.domain[COLUMN]
    # Small blocks spread a few lanes over the whole chip.
    threads = frame.w.fixed_block or (
        BLOCK if lanes > 4 * BLOCK * target.compute_units else target.wave_size * (1 + (lanes > 8192))
    )
    blocks = -(-lanes // threads)
    block, thread = frame.ids(blocks, threads)
    lane, active = frame.bounded(thread.plus(block, threads), lanes)
    waits = not loop.test and any(kernel.nodes[number].op == "load" for number in loop.changing)
    most = (
        max(min(_MOST_UNROLLED_NODES // len(kernel.nodes), 8, loop.trips), 1)
        if waits and lanes < 1 << 18
        else 1
    )
    unrolled = next((count for count in range(most, most // 2, -1) if loop.trips % count == 0), most)
    with frame.w.when(active):
        loop.run(frame, lane, 0, unrolled)
    return frame.source(name, blocks, threads)


def emit_cpu(kernel: Kernel, name: str, target: Target) -> LlvmSource:
    """The last vector is moved back to end with the lanes, so a few of them run twice."""
    loop, size, cost = _Loop(kernel), kernel.domain[COLUMN], element_cost(kernel)
    # One step must wait for the last, so a short one needs several registers to keep the core busy.
    registers = 4 if cost <= 24 else 2 if cost <= 200 and len(loop.state) <= 8 else 1
    itemsize = max(4, *(kernel.nodes[number].dtype.itemsize for number in loop.state), 0)
    lanes = min(registers * target.vector_bytes // itemsize, 1 << size.bit_length() - 1)
    vectors = -(-size // lanes)
    each = max(TASK_COST // (cost * lanes * min(loop.trips, 16 if loop.test else TASK_COST) + 1), 1)

    def task(frame: Frame, number: Index) -> None:
        w, first = frame.w, frame.compute(number.times(each))

        def run(vector: Reg, _: list[Reg]) -> None:
            lane = frame.variable(vector, vectors).times(lanes)
            if size % lanes:
                lane = frame.variable(
                    w.intrinsic("umin", frame.compute(lane), size - lanes), size - lanes + 1
                )
            loop.run(frame, lane, lanes)

        w.loop(first, w.intrinsic("umin", w.binary("add", first, each), vectors), run)

    return task_function(kernel, name, target, -(-vectors // each), task)
