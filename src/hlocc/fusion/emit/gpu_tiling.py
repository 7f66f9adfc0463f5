"""The tuning of fused GPU kernels: how many lanes a thread takes, and how many threads a block or a row."""

from math import gcd, prod
from typing import NamedTuple

from hlocc.dsl import ATOMIC_VECTOR_LANES, BLOCK, KernelBuilder, has_vector_atomic_add
from hlocc.fusion.emit.access import (
    VECTOR_BYTES,
    Transposition,
    column_dims,
    element_cost,
    narrowest_stream,
    scattered_loads,
    varying_nodes,
)
from hlocc.fusion.emit.reductions import Phases
from hlocc.fusion.kernel import COLUMN, ROW, FusedKernel
from hlocc.intmath import ceil_div, next_power_of_two, round_up
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import loaded_nodes, reachable
from hlocc.passes.strips import MAX_RUN_THREADS, RUN_LANES

_MAX_BLOCK = 1024
_MAX_LANES = 8
_MAX_LIGHT_NODES = 40  # of a kernel that leaves a thread registers to spare
_MAX_VECTOR_NODES = 2400  # nodes times lanes; past that a kernel is bound by arithmetic, and slow to compile
_MAX_LOADED = 256  # elements, which may all be in registers at once
_MAX_WITHOUT_TAIL = 1 << 18  # elements; a larger array is worth extra code for those after its last vector
_MIN_TAPS = 4
_MAX_REPEATED_NODES = 200
_MAX_LARGE_TILE_NODES = 60
_MIN_PEELED = 1 << 16  # elements of a kernel whose rows are worth aligning
_MAX_PEELED_BUFFER = 1 << 29  # elements
_MAX_HELD_VECTORS = 8  # of a row, in one thread's registers
_MAX_SHARED_ROWS, _MAX_PAIR_NODES = 4, 100  # of a team whose rows read the same arrays, and of its kernel
_MIN_PAIR_ROWS = 64
_MIN_SHARED_VECTORS = 4  # of each of its threads
_MAX_COLUMN_SUMS = 32  # in one thread's registers
_MAX_COLUMN_THREADS = 64  # that share a column
_SECTOR_BYTES, _LINE_BYTES = 32, 128
_MAX_WIDENED_STRIP = 1 << 13  # elements
_STRIP_ELEMENTS, _FEW_STRIP_ELEMENTS = 32, 8  # that a thread should take; fewer if blocks leave the chip idle
_STREAMED_ELEMENTS = 16  # that a thread loads at a time from a strip that it cannot hold
_MAX_REGISTERS, _SPARE_REGISTERS, _REGISTER_BYTES = 128, 24, 4  # of a thread that holds a strip
_MAX_HELD_NODES = 2000  # nodes times elements, in one thread
_MAX_SHARED_BYTES = 32 << 10


def vector_lanes(kernel: FusedKernel, length: int = 0) -> int:
    """How many neighbouring columns a thread takes, so that its accesses are widest. They divide `length`."""
    lanes = min(VECTOR_BYTES // gcd(VECTOR_BYTES, narrowest_stream(kernel)), _MAX_LANES)
    loads = len(kernel.indexed("load"))
    while lanes > 1 and (lanes * len(kernel.nodes) > _MAX_VECTOR_NODES or lanes * loads > _MAX_LOADED):
        lanes //= 2
    return gcd(lanes, length)


def loop_lanes(k: KernelBuilder, kernel: FusedKernel) -> int:
    """The lanes of a flat loop."""
    size, innermost = kernel.domain[COLUMN], column_dims(kernel)[-1]
    for store in kernel.stores:
        if store.atomic:  # neighbouring threads, not lanes, must hit neighbouring addresses
            is_wide = store.is_sum and has_vector_atomic_add(k.target, kernel.buffers[store.buffer].dtype)
            fits = innermost % ATOMIC_VECTOR_LANES == 0 and innermost < size
            return ATOMIC_VECTOR_LANES if is_wide and fits else 1
    # Too few threads to fill the chip are better off with one element each.
    if size * k.copies <= 4 * BLOCK:
        return 1
    # The taps of an interpolation share cache lines between threads only if their columns are neighbours.
    if scattered_loads(kernel) >= _MIN_TAPS:
        return 1
    lanes = vector_lanes(kernel, 0 if size > _MAX_WITHOUT_TAIL else size)
    # A thread that writes more than 16 bytes of an array does so in pieces, each half a sector.
    written = sum(b.nbytes for b in kernel.buffers[kernel.first_written :] if b.dtype.itemsize >= 4)
    return min(lanes, 4) if 2 * written > sum(b.nbytes for b in kernel.buffers) else lanes


def loop_repeats(k: KernelBuilder, kernel: FusedKernel, lanes: int) -> int:
    """The vectors that a thread takes. Narrow accesses need several in flight to reach the memory's speed."""
    is_large = kernel.domain[COLUMN] // lanes > 8 * BLOCK * k.target.compute_units
    return max(4 // lanes, 1) if is_large and len(kernel.nodes) < _MAX_REPEATED_NODES else 1


def transpose_tile(kernel: FusedKernel, plan: Transposition) -> tuple[int, int, int]:
    """The side of a tile, and the lanes of the vectors that run down it and across it."""
    down, across = (vector_lanes(kernel, size) for size in plan.sides)
    is_slim = sum(kernel.nodes[number].dtype.itemsize for number in plan.loads) <= 4
    is_roomy = is_slim and min(plan.sides) >= 64 and min(down, across) >= 4
    side = 64 if is_roomy and len(kernel.nodes) < _MAX_LARGE_TILE_NODES else 32
    return side, min(down, side * side // BLOCK), min(across, side * side // BLOCK)


class RowTiling(NamedTuple):
    """A row is cut into `vectors` of `lanes` columns, from column `head` on, and dealt out to a team."""

    lanes: int
    vectors: int
    head: Index
    teams: int
    team_size: int
    threads: int  # of a block
    in_registers: bool  # whether a thread holds all its vectors from one pass to the next
    unrolled: int  # the vectors that a thread takes at a time
    rows: int = 1  # that a team takes side by side

    @property
    def blocks(self) -> int:
        return ceil_div(self.teams, self.threads // self.team_size)


def row_tiling(k: KernelBuilder, kernel: FusedKernel, *, is_two_way: bool) -> RowTiling:
    batches, rows, columns = kernel.domain
    teams, nodes = batches if is_two_way else batches * rows, len(kernel.nodes)
    if not is_two_way and (head := _first_aligned_column(kernel)):
        lanes = vector_lanes(kernel)
        vectors = (columns + 1) // lanes - 1
    else:
        lanes, head = vector_lanes(kernel, columns), ix.ZERO
        vectors = columns // lanes
    team_size = _team_size(k, kernel, lanes, vectors, teams)
    teams_per_block = max(min(BLOCK // 2 // team_size, teams), 1)
    threads = k.required_threads or round_up(team_size * teams_per_block, k.target.wave_size)
    each = ceil_div(vectors, team_size)
    in_registers = is_two_way or (each <= _MAX_HELD_VECTORS and each * lanes * nodes <= 32 * _MAX_LIGHT_NODES)
    streamed = min(16 // lanes, _MAX_HELD_VECTORS) if nodes <= _MAX_LIGHT_NODES else 1
    unrolled = each if in_registers else streamed
    tiling = RowTiling(lanes, vectors, head, teams, team_size, threads, in_registers, unrolled)
    is_plain = not (is_two_way or k.required_threads) and head == ix.ZERO
    return _sharing_loads(k, kernel, tiling) if is_plain else tiling


def _sharing_loads(k: KernelBuilder, kernel: FusedKernel, tiling: RowTiling) -> RowTiling:
    """Where all rows read the same arrays, as in a sum over pairs, a small team takes several rows for each load."""
    by_row, by_column = (varying_nodes(kernel, axis) for axis in (ROW, COLUMN))
    streams = [n for n, node in enumerate(kernel.nodes) if node.op == "load" and n in by_column]
    is_over_pairs = streams and by_row.isdisjoint(streams) and kernel.domain[ROW] >= _MIN_PAIR_ROWS
    if not is_over_pairs or None in kernel.levels or len(kernel.nodes) > _MAX_PAIR_NODES:
        return tiling
    full_chip = _MAX_BLOCK * k.target.compute_units
    for rows in range(_MAX_SHARED_ROWS, 0, -1):
        teams = tiling.teams // rows
        size = max(next_power_of_two(ceil_div(full_chip, teams * k.copies)), k.target.wave_size)
        is_long = size <= min(tiling.team_size, BLOCK) and tiling.vectors >= _MIN_SHARED_VECTORS * size
        if kernel.domain[ROW] % rows == 0 and is_long:
            threads = max(size, BLOCK // 2)
            return tiling._replace(
                teams=teams, team_size=size, threads=threads, in_registers=False, unrolled=1, rows=rows
            )
    return tiling


def _first_aligned_column(kernel: FusedKernel) -> Index | None:
    """Where a row's vectors start, if rows are long and of odd length. A few elements are left at each end."""
    columns, size, widest = kernel.domain[COLUMN], prod(kernel.domain), vector_lanes(kernel)
    streams = {index for node, index in kernel.indexed("load") if kernel.buffers[node.buffer].size >= size}
    is_long = size >= _MIN_PEELED and columns >= 64 * widest
    is_odd = 4 * vector_lanes(kernel, columns) <= widest
    if is_long and is_odd and len(streams) == 1 and all(b.size < _MAX_PEELED_BUFFER for b in kernel.buffers):
        (index,) = streams
        if index.stride(COLUMN) == 1 and not loaded_nodes(index):
            return ix.remainder(ix.variable(COLUMN, columns).plus(index, -1), widest)
    return None


def _team_size(k: KernelBuilder, kernel: FusedKernel, lanes: int, vectors: int, teams: int) -> int:
    """The threads that share a row: a power of two within a wave, or whole waves."""
    wave_size, full_chip = k.target.wave_size, _MAX_BLOCK * k.target.compute_units
    is_light, each = len(kernel.nodes) <= _MAX_LIGHT_NODES, 1
    if teams * k.copies * vectors >= 4 * full_chip:
        most = _MAX_HELD_VECTORS if 2 * len(kernel.nodes) <= _MAX_LIGHT_NODES else _MAX_HELD_VECTORS // 2
        each = min((16 if is_light else 8) // lanes, most)
        if vectors <= 16:
            each = min(each, max(vectors // 2, 1))  # two neighbours still read a whole sector
    # Where all that is read stays in cache, a thread does best with a row to itself.
    is_cached = all(8 * buffer.size <= prod(kernel.domain) for buffer in kernel.buffers)
    threads = 1 if is_cached and teams * k.copies >= full_chip else ceil_div(vectors, each)
    threads = next_power_of_two(threads) if threads <= wave_size else round_up(threads, wave_size)
    if k.required_threads:
        threads = min(next_power_of_two(threads), max(k.required_threads // next_power_of_two(teams), 1))
    # A block of the largest size leaves a thread few registers.
    is_cheap = is_light and element_cost(kernel) <= _MAX_LIGHT_NODES
    return min(threads, _MAX_BLOCK if is_cheap else _MAX_BLOCK // 2)


class ColumnTiling(NamedTuple):
    """The columns of all batches are cut into `runs`, of `run` columns. A block takes a few, and all their rows."""

    rows: int
    lanes: int
    run: int
    runs: int
    runs_per_block: int
    threads: int  # of a block
    unrolled: int  # the rows that a thread takes at a time
    in_registers: bool = False  # whether a thread holds all its rows from one pass to the next

    @property
    def run_threads(self) -> int:
        return next_power_of_two(self.run // self.lanes)

    @property
    def across(self) -> int:
        return self.runs_per_block * self.run_threads

    @property
    def down(self) -> int:
        return self.threads // self.across

    @property
    def blocks(self) -> int:
        return ceil_div(self.runs, self.runs_per_block)


def column_tiling(k: KernelBuilder, kernel: FusedKernel, parts: Phases) -> ColumnTiling:
    batches, rows, columns = kernel.domain
    run = max((member.run for sums in parts.column_passes for member in sums.members), default=1)
    lanes = vector_lanes(kernel, run if run > 1 else columns)
    while lanes > 1 and any(lanes * len(sums.inits) > _MAX_COLUMN_SUMS for sums in parts.column_passes):
        lanes //= 2
    if run > lanes * MAX_RUN_THREADS:
        lanes = gcd(run, RUN_LANES)
    if run > 1 or len(parts.column_passes) > 1 or parts.stores_need_last_pass:
        return _strip_tiling(k, kernel, parts, lanes, max(run, lanes))
    vectors = batches * columns // lanes
    to_fill_chip = _MAX_BLOCK * k.target.compute_units // (vectors * k.copies)
    down = min(next_power_of_two(min(to_fill_chip, rows // 4)), _MAX_COLUMN_THREADS)
    unrolled = min(4 if len(kernel.nodes) <= _MAX_LIGHT_NODES else 1, ceil_div(rows, down))
    return ColumnTiling(rows, lanes, lanes, vectors, BLOCK // down, BLOCK, unrolled)


def _strip_tiling(k: KernelBuilder, kernel: FusedKernel, parts: Phases, lanes: int, run: int) -> ColumnTiling:
    """For several passes a strip should be narrow, so that it stays in registers, or at least in the cache."""
    batches, rows, columns = kernel.domain
    tiling = ColumnTiling(rows, lanes, run, batches * columns // run, 1, BLOCK, 1)
    while tiling.across < MAX_RUN_THREADS and _is_too_narrow(k, kernel, tiling):
        tiling = tiling._replace(runs_per_block=2 * tiling.runs_per_block)
    elements = _STRIP_ELEMENTS if tiling.blocks * k.copies > k.target.compute_units else _FEW_STRIP_ELEMENTS
    threads = next_power_of_two(ceil_div(rows * tiling.across * lanes, elements))
    shared = sum(kernel.nodes[n].dtype.itemsize for sums in parts.column_passes for n in sums.inits)
    while threads * tiling.across * lanes * shared > _MAX_SHARED_BYTES * k.target.wave_size:
        threads //= 2
    threads = k.required_threads or min(max(threads, k.target.wave_size), _MAX_BLOCK)
    terms = [number for sums in parts.column_passes for number in sums.terms]
    varying = varying_nodes(kernel, ROW)
    streams = varying.intersection(kernel.direct_loads, reachable(kernel.nodes, terms))
    element_registers = sum(ceil_div(kernel.nodes[n].dtype.itemsize, _REGISTER_BYTES) for n in streams)
    # A smaller block can hold more, since fewer threads need spare registers.
    for size in (threads, min(threads, _MAX_BLOCK // 2)):
        each = ceil_div(rows, size // tiling.across)
        registers = min(k.target.register_file_bytes // (size * _REGISTER_BYTES), _MAX_REGISTERS)
        fits = each * lanes * element_registers + _SPARE_REGISTERS <= registers
        if fits and each * lanes * len(varying) <= _MAX_HELD_NODES:
            return tiling._replace(threads=size, unrolled=each, in_registers=True)
    unrolled = max(_STREAMED_ELEMENTS // (lanes * next_power_of_two(len(streams))), 1)
    return tiling._replace(threads=threads, unrolled=min(unrolled, ceil_div(rows, threads // tiling.across)))


def _is_too_narrow(k: KernelBuilder, kernel: FusedKernel, tiling: ColumnTiling) -> bool:
    """A strip should cover whole sectors of memory, and a short one whole lines, while there are blocks to spare."""
    columns = tiling.runs_per_block * tiling.run
    width = columns * narrowest_stream(kernel)
    can_grow = 2 * columns * tiling.rows <= _MAX_WIDENED_STRIP
    blocks_per_unit = tiling.blocks * k.copies / k.target.compute_units
    if blocks_per_unit <= 1:
        return width < VECTOR_BYTES
    return width < (_LINE_BYTES if can_grow and blocks_per_unit >= 4 else _SECTOR_BYTES)
