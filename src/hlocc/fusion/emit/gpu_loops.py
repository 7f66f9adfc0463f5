"""GPU kernels without reductions: a flat loop, and a transpose through LDS tiles."""

from math import gcd, prod

from hlocc.codegen import types
from hlocc.codegen.gpu import GpuWriter
from hlocc.codegen.writer import SIZES, Reg
from hlocc.dsl.source import LlvmSource
from hlocc.fusion.emit.access import Transposition, column_dims, narrowest_stream
from hlocc.fusion.emit.evaluator import Frame, Point
from hlocc.fusion.emit.stores import adds_vectors_atomically, needs_of, write_all
from hlocc.fusion.kernel import COLUMN, Kernel
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.targets import Target

BLOCK = 256
_LARGE = 1 << 18  # elements
_MOST_VECTOR_NODES = 2400  # nodes times lanes; past that a kernel is bound by arithmetic, and slow to compile
_MOST_LOADED = 256  # elements, which may all be in registers at once


class GpuFrame(Frame):
    w: GpuWriter

    def __init__(self, kernel: Kernel, w: GpuWriter) -> None:
        # Each access states its own alignment. Knowing more, LLVM would widen a load past a buffer's end.
        pointers = w.arguments(
            len(kernel.buffers), kernel.first_written, kernel.aliased, kernel.copies, align=1
        )
        super().__init__(w, kernel, pointers)

    def bounded(self, index: Index, extent: int) -> tuple[Index, Reg | None]:
        """The index moved back into [0, extent), so that loads need no branch, and whether it was there."""
        if index.bounds()[1] < extent:
            return index, None
        value = self.compute(index)
        return self.variable(self.w.intrinsic("umin", value, extent - 1), extent), self.w.binary(
            "icmp ult", value, extent
        )

    def both(self, *conditions: Reg | None) -> Reg | None:
        result = None
        for condition in conditions:
            if condition is not None:
                result = condition if result is None else self.w.binary("and", result, condition)
        return result

    def ids(self, blocks: int, threads: int) -> tuple[Index, Index]:
        return self.variable(self.w.block_id(), blocks), self.variable(self.w.thread_id(), threads)

    def source(self, name: str, blocks: int, threads: int) -> LlvmSource:
        return self.w.source(name, (blocks, self.kernel.copies, 1), threads)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def vector_lanes(kernel: Kernel, length: int = 0) -> int:
    """How many neighbouring columns a thread takes, so that its accesses are 16 bytes wide."""
    lanes = min(16 // gcd(16, narrowest_stream(kernel)), 8)
    loads = sum(node.op == "load" for node in kernel.nodes)
    while lanes > 1 and (lanes * len(kernel.nodes) > _MOST_VECTOR_NODES or lanes * loads > _MOST_LOADED):
        lanes //= 2
    return gcd(lanes, length)


def _loop_lanes(kernel: Kernel, target: Target) -> int:
    size, innermost = kernel.domain[COLUMN], column_dims(kernel)[-1]
    for store in kernel.stores:
        if store.atomic:  # neighbouring threads, not lanes, must hit neighbouring addresses
            wide = adds_vectors_atomically(target, store, kernel.buffers[store.buffer].dtype)
            return 4 if wide and innermost % 4 == 0 and innermost < size else 1
    # Too few threads to fill the chip are better off with one element each.
    if size * kernel.copies <= 4 * BLOCK:
        return 1
    # A large array is worth the extra code for the elements after its last whole vector.
    lanes = vector_lanes(kernel, 0 if size > _LARGE else size)
    # A thread that writes more than 16 bytes of an array does so in pieces, each half a sector.
    sizes = [b.size * b.dtype.itemsize for b in kernel.buffers]
    written = sum(
        sizes[n] for n in range(kernel.first_written, len(sizes)) if kernel.buffers[n].dtype.itemsize >= 4
    )
    return min(lanes, 4) if 2 * written > sum(sizes) else lanes


def emit_loop(frame: GpuFrame, name: str) -> LlvmSource:
    kernel, target = frame.kernel, frame.w.target
    lanes = _loop_lanes(kernel, target)
    vectors = kernel.domain[COLUMN] // lanes
    threads = frame.w.fixed_block or min(round_up(vectors, target.wave_size), BLOCK)
    # Narrow accesses need several in flight to reach the memory's speed.
    is_large = vectors > 64 * BLOCK * target.compute_units // 8 and len(kernel.nodes) < 200
    repeats = max(4 // lanes, 1) if is_large else 1
    blocks = -(-vectors // (threads * repeats))
    block, thread = frame.ids(blocks, threads)
    points = []
    for repeat in range(repeats):
        vector, active = frame.bounded(thread.plus(block, threads * repeats).plus(repeat * threads), vectors)
        points.append((Point(frame, (ix.ZERO, ix.ZERO, vector.times(lanes)), lanes), active))
        points[-1][0].evaluate(needs_of(kernel.stores))
    for point, active in points:
        write_all(point, kernel.stores, active)
    if leftover := kernel.domain[COLUMN] % lanes:
        with frame.w.when(frame.w.binary("icmp ult", frame.compute(thread.plus(block, threads)), leftover)):
            column = frame.variable(frame.w.thread_id(), leftover).plus(vectors * lanes)
            write_all(Point(frame, (ix.ZERO, ix.ZERO, column)), kernel.stores)
    return frame.source(name, blocks, threads)


def emit_transpose(frame: GpuFrame, plan: Transposition, name: str) -> LlvmSource:
    """Reads a tile of each transposed input along its own rows, and takes it from LDS along the output's."""
    kernel, sizes = frame.kernel, (plan.dims[plan.axis], plan.dims[-1])
    w, elements = frame.w, {number: types.memory_type(kernel.nodes[number].dtype) for number in plan.loads}
    lanes = [vector_lanes(kernel, size) for size in sizes]
    is_roomy = sum(SIZES[e] for e in elements.values()) <= 4 and min(sizes) >= 64 and min(lanes) >= 4
    side = 64 if is_roomy and len(kernel.nodes) < 60 else 32
    lanes = [min(count, side * side // BLOCK) for count in lanes]
    grid = prod(plan.outer_dims), -(-sizes[0] // side), -(-sizes[1] // side)
    block, thread = frame.ids(prod(grid), BLOCK)
    outer, top, left = ix.split(block, grid)
    # The odd pitch spreads a column of the tile over all banks.
    pitches = {number: side + max(4 // SIZES[element], 1) for number, element in elements.items()}
    tiles = {number: w.shared_array(elements[number], side * pitch) for number, pitch in pitches.items()}

    def sweep(along: int) -> list[tuple[Point, Index, Index, Reg | None]]:
        """The thread's vectors, which run down the tile (0) or across it (1), with their places in it."""
        count, found = lanes[along], []
        for repeat in range(side * side // (BLOCK * count)):
            line, vector = ix.split(thread.plus(repeat * BLOCK), (side, side // count))
            corner = (top, left) if along else (left, top)
            major, line_inside = frame.bounded(line.plus(corner[0], side), sizes[1 - along])
            minor, inside = frame.bounded(vector.plus(corner[1], side // count), sizes[along] // count)
            at = (major, minor.times(count)) if along else (minor.times(count), major)
            point = Point(
                frame, plan.point(outer, *at), count, step=1 if along else prod(plan.dims[plan.axis + 1 :])
            )
            found.append((point, line, vector.times(count), frame.both(line_inside, inside)))
        return found

    read = [(n, point.raw(n), y.plus(x, pitches[n])) for point, x, y, _ in sweep(0) for n in tiles]
    points = sweep(1)
    others = [
        n for n, node in enumerate(kernel.nodes) if node.op == "load" and n not in tiles and not node.needs()
    ]
    for point, *_ in points:
        point.evaluate(others)  # in flight during the barrier
    for number, raw, place in read:
        w.spill(raw, tiles[number], frame.compute(place))
    w.barrier()
    for point, y, x, active in points:
        for number, tile in tiles.items():
            places = [frame.compute(y.plus(x.plus(lane), pitches[number])) for lane in range(lanes[1])]
            parts = [w.fill(tile, place, elements[number]) for place in places]
            point.values[number] = types.from_memory(
                w, w.vector(parts) if point.lanes else parts[0], kernel.nodes[number].dtype
            )
        write_all(point, kernel.stores, active)
    return frame.source(name, prod(grid), BLOCK)
