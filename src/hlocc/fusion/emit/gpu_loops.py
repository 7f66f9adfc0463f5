"""GPU kernels without reductions: a flat loop, and a transpose through tiles in shared memory."""

from collections.abc import Iterator
from math import prod

from hlocc.dsl import BLOCK, KernelBuilder, vector
from hlocc.fusion.emit.access import Transposition
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.frame import launch
from hlocc.fusion.emit.gpu_tiling import loop_lanes, loop_repeats, transpose_tile
from hlocc.fusion.emit.stores import write
from hlocc.fusion.kernel import COLUMN, FusedKernel
from hlocc.intmath import ceil_div, round_up
from hlocc.loops import index as ix
from hlocc.loops.index import Index

_BANK_BYTES = 4


def build_loop(k: KernelBuilder, kernel: FusedKernel) -> None:
    """Each thread takes a few vectors, and the first threads take the elements after the last vector."""
    lanes = loop_lanes(k, kernel)
    repeats, (vectors, leftover) = loop_repeats(k, kernel, lanes), divmod(kernel.domain[COLUMN], lanes)
    threads = k.required_threads or min(round_up(vectors, k.target.wave_size), BLOCK)
    with launch(k, kernel, ceil_div(vectors, threads * repeats), threads) as frame:
        first = frame.thread.plus(frame.block, threads * repeats)
        places = (frame.clamped(first.plus(repeat * threads), vectors) for repeat in range(repeats))
        points = [Point(frame, (ix.ZERO, ix.ZERO, n.times(lanes)), lanes, inside=ok) for n, ok in places]
        write(points, kernel.stores)
        if leftover:
            with k.when(frame.compute(frame.thread.plus(frame.block, threads)) < leftover):
                column = frame.variable(k.thread, leftover).plus(vectors * lanes)
                write([Point(frame, (ix.ZERO, ix.ZERO, column))], kernel.stores)


def build_transpose(k: KernelBuilder, kernel: FusedKernel, plan: Transposition) -> None:
    """Reads a tile of each transposed input down its columns, and takes it from shared memory along its rows."""
    (side, down, across), (height, width) = transpose_tile(kernel, plan), plan.sides
    grid = prod(plan.outer_dims), ceil_div(height, side), ceil_div(width, side)
    with launch(k, kernel, prod(grid), BLOCK) as frame:
        outer, tile_row, tile_column = ix.split(frame.block, grid)
        # The odd pitch spreads a column of the tile over all banks.
        pitches = {n: side + max(_BANK_BYTES // kernel.nodes[n].dtype.itemsize, 1) for n in plan.loads}
        tiles = {n: k.shared(kernel.nodes[n].dtype, side * pitch).raw for n, pitch in pitches.items()}

        def own_vectors(lanes: int) -> Iterator[tuple[Index, ...]]:
            """The line of the tile and the vector in it, for each of this thread's vectors."""
            for first in range(0, side * side // lanes, BLOCK):
                yield ix.split(frame.thread.plus(first), (side, side // lanes))

        fetched = []
        for x, y in own_vectors(down):
            column, _ = frame.clamped(x.plus(tile_column, side), width)
            row, _ = frame.clamped(y.plus(tile_row, side // down), height // down)
            point = Point(frame, plan.point(outer, row.times(down), column), down, step=plan.step)
            fetched += [(tiles[n], y.times(down).plus(x, pitches[n]), point.fetch(n)) for n in tiles]
        outputs = []
        for y, x in own_vectors(across):
            row, has_row = frame.clamped(y.plus(tile_row, side), height)
            column, has_column = frame.clamped(x.plus(tile_column, side // across), width // across)
            at = plan.point(outer, row, column.times(across))
            outputs.append((Point(frame, at, across, inside=has_row & has_column), y, x.times(across)))
        for point, _, _ in outputs:
            point.evaluate([n for n in kernel.direct_loads if n not in tiles])  # in flight during the barrier
        for tile, place, raw in fetched:
            tile[frame.compute(place)] = raw
        k.barrier()
        for point, y, x in outputs:
            for n, tile in tiles.items():
                places = [frame.compute(y.plus(x.plus(lane), pitches[n])) for lane in range(across)]
                point.supply(n, vector([tile[place] for place in places]))
            write([point], kernel.stores)
