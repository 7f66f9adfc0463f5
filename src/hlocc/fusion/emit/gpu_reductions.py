"""GPU kernels with reductions, through wave shuffles and LDS.

Threads past the end of the domain repeat its last element and store nothing, so that all reach each barrier.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod

from hlocc.codegen import types
from hlocc.codegen.writer import Reg
from hlocc.dsl.source import LlvmSource
from hlocc.fusion.emit.access import element_cost, varying_nodes
from hlocc.fusion.emit.evaluator import Point
from hlocc.fusion.emit.gpu_loops import BLOCK, GpuFrame, round_up, vector_lanes
from hlocc.fusion.emit.reductions import Reductions, phases
from hlocc.fusion.emit.stores import needs_of, write_all
from hlocc.fusion.kernel import COLUMN, ROW, Kernel
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import loaded_nodes

_LIGHT_KERNEL = 40  # nodes
_LARGEST_BLOCK = 1024
_SMALLEST_SHIFTED = 1 << 16  # elements

Visit = tuple[Point, Reg | None]  # a vector, and whether it is inside the domain


def _power_of_two_from(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _accumulate(
    frame: GpuFrame, group: Reductions, totals: Sequence[Reg], visit: Visit, by_lane: bool
) -> list[Reg]:
    w, (point, inside) = frame.w, visit
    values = [w.spread(value, point.lanes) for value in point.evaluate(group.terms)]
    combined = list(totals)
    # One lane after another, so that a product and its sum become one instruction.
    for part in (
        [values] if by_lane else [[w.lane(v, lane) for v in values] for lane in range(point.lanes or 1)]
    ):
        combined = group.accumulate(w, combined, part)
    return combined if inside is None else [w.select(inside, new, old) for new, old in zip(combined, totals)]


def _butterfly(frame: GpuFrame, group: Reductions, totals: list[Reg], first: int, end: int) -> list[Reg]:
    """Combines across the lanes of a wave that differ in the bits from `first` up to `end`."""
    w = frame.w
    while first < end:
        others = [w.each_lane(lambda x, mask=first: w.shuffle_xor(x, mask), total) for total in totals]
        totals, first = group.combine(w, totals, others), first * 2
    return totals


def _row_vectors(kernel: Kernel, may_shift: bool) -> tuple[int, int, Index]:
    """The lanes and number of a row's vectors, and the column at which they start.

    In a long row of odd length that is its first aligned address, and a few elements are left at each end.
    """
    columns, size = kernel.domain[COLUMN], prod(kernel.domain)
    lanes, widest = vector_lanes(kernel, columns), vector_lanes(kernel)
    streams = {n.index for n in kernel.nodes if n.op == "load" and kernel.buffers[n.attr].size >= size}
    is_large = (
        size >= _SMALLEST_SHIFTED and columns >= 64 * widest and all(b.size < 1 << 29 for b in kernel.buffers)
    )
    if may_shift and is_large and 4 * lanes <= widest and len(streams) == 1:
        (index,) = streams
        if index and index.stride(COLUMN) == 1 and not loaded_nodes(index):
            head = ix.remainder(ix.variable(COLUMN, columns).plus(index, -1), widest)
            return widest, (columns + 1) // widest - 1, head
    return lanes, columns // lanes, ix.ZERO


def _row_shape(frame: GpuFrame, lanes: int, vectors: int, teams: int) -> tuple[int, int]:
    """The threads that share a row, and how many vectors each takes."""
    kernel, target = frame.kernel, frame.w.target
    is_light = len(kernel.nodes) <= _LIGHT_KERNEL
    is_plentiful = teams * kernel.copies * vectors >= 4 * _LARGEST_BLOCK * target.compute_units
    most = 8 if 2 * len(kernel.nodes) <= _LIGHT_KERNEL else 4
    each = min(max((16 if is_light else 8) // lanes, 1), most) if is_plentiful else 1
    if is_plentiful and vectors <= 16:
        each = min(each, max(vectors // 2, 1))  # two neighbours still read a whole sector
    # Where all that is read stays in cache, a thread does best with a row to itself.
    is_cached = all(8 * buffer.size <= prod(kernel.domain) for buffer in kernel.buffers)
    if is_cached and teams * kernel.copies >= _LARGEST_BLOCK * target.compute_units:
        each = vectors
    threads = -(-vectors // each)
    threads = (
        _power_of_two_from(threads) if threads <= target.wave_size else round_up(threads, target.wave_size)
    )
    if frame.w.fixed_block:
        threads = min(_power_of_two_from(threads), max(frame.w.fixed_block // _power_of_two_from(teams), 1))
    # A block of the largest size leaves a thread few registers.
    is_cheap = is_light and element_cost(kernel) <= _LIGHT_KERNEL
    threads = min(threads, _LARGEST_BLOCK if is_cheap else _LARGEST_BLOCK // 2)
    return threads, -(-vectors // threads)


def emit_rows(frame: GpuFrame, name: str) -> LlvmSource:
    """A team of threads takes a row, or with column sums, every row of a batch.

    A short row stays in registers from one reduction to the next. A long one is read again in each pass.
    """
    kernel, target, parts = frame.kernel, frame.w.target, phases(frame.kernel)
    w, sums, (batches, rows, columns) = frame.w, parts.column_sums, kernel.domain
    is_two_way = bool(sums.members or parts.column_stores)
    teams, (lanes, vectors, head) = (
        batches if is_two_way else batches * rows,
        _row_vectors(kernel, not is_two_way),
    )
    team_size, each = _row_shape(frame, lanes, vectors, teams)
    teams_per_block = max(min(BLOCK // 2 // team_size, teams), 1)
    threads = w.fixed_block or round_up(team_size * teams_per_block, target.wave_size)
    blocks = -(-teams // (threads // team_size))
    block, thread = frame.ids(blocks, threads)
    local_team, member = ix.split(thread, (threads // team_size, team_size))
    team, team_inside = frame.bounded(local_team.plus(block, threads // team_size), teams)
    in_registers = is_two_way or (each <= 8 and each * lanes * len(kernel.nodes) <= 32 * _LIGHT_KERNEL)
    unrolled = (
        each if in_registers else max(min(16 // lanes, 8) if len(kernel.nodes) <= _LIGHT_KERNEL else 1, 1)
    )

    loads = [n for n, node in enumerate(kernel.nodes) if node.op == "load" and not node.needs()]
    by_row = varying_nodes(kernel, ROW) if is_two_way else set()
    streamed = [n for n in loads if n in by_row][:6]

    spare = columns - vectors * lanes

    def visits(batch: Index, row: Index, known: dict[int, Reg], first: Index = ix.ZERO) -> list[Visit]:
        found = [frame.bounded(member.plus(first.plus(n), team_size), vectors) for n in range(unrolled)]
        start = ix.substitute(head, (batch, row))
        return [
            (Point(frame, (batch, row, start.plus(v, lanes)), lanes, known), inside) for v, inside in found
        ]

    def ends(batch: Index, row: Index, known: dict[int, Reg]) -> list[Visit]:
        """The elements that the vectors leave, one for a thread."""
        found = []
        for first in range(0, spare, team_size):
            number, inside = frame.bounded(member.plus(first), spare)
            before, after = (frame.compute(number.plus(skipped)) for skipped in (0, vectors * lanes))
            column = w.select(
                w.binary("icmp ult", before, frame.compute(ix.substitute(head, (batch, row)))), before, after
            )
            found.append((Point(frame, (batch, row, frame.variable(column, columns)), 0, known), inside))
        return found

    def across_team(group: Reductions, totals: list[Reg], inits: list[Reg]) -> list[Reg]:
        totals = _butterfly(frame, group, totals, 1, min(team_size, target.wave_size))
        waves = team_size // target.wave_size
        if waves <= 1:
            return totals
        wave, lane = ix.split(thread, (threads // target.wave_size, target.wave_size))
        arrays = [w.shared_array(total.element, threads // target.wave_size) for total in totals]
        with w.when(w.binary("icmp eq", frame.compute(lane), 0)):
            for total, array in zip(totals, arrays):
                w.spill(total, array, frame.compute(wave))
        w.barrier()
        width = _power_of_two_from(waves)
        slot, exists = frame.bounded(frame.variable(w.binary("and", w.thread_id(), width - 1), width), waves)
        totals = [
            w.fill(a, frame.compute(slot.plus(local_team, waves)), t.element) for t, a in zip(totals, arrays)
        ]
        totals = (
            totals
            if exists is None
            else [w.select(exists, total, init) for total, init in zip(totals, inits)]
        )
        return _butterfly(frame, group, totals, 1, width)

    def one_row(batch: Index, row: Index, running: list[Reg], fetched: list[Reg]) -> list[Reg]:
        whole_row = Point(frame, (batch, row, ix.ZERO))
        held = visits(batch, row, {}) + ends(batch, row, {}) if in_registers else []
        for ((point, _), number), raw in zip(product(held, streamed), fetched):
            point.values[number] = types.from_memory(w, raw, kernel.nodes[number].dtype)
        for point, _ in held if len(loads) <= 8 else ():
            point.evaluate(loads)  # all in flight before the first barrier

        def sweep(body: Callable[[list[Visit], list[Reg]], list[Reg]], state: list[Reg]) -> list[Reg]:
            if in_registers:
                for point, _ in held:
                    point.values |= whole_row.values
                return body(held, state)
            trips = -(-each // unrolled)

            def trip(i: Reg, state: list[Reg]) -> list[Reg]:
                return body(
                    visits(batch, row, whole_row.values, frame.variable(i, trips).times(unrolled)), state
                )

            return w.loop(0, frame.integer(trips), trip, body(ends(batch, row, whole_row.values), state))

        for group in parts.row_passes:

            def step(vectors: list[Visit], totals: list[Reg], group: Reductions = group) -> list[Reg]:
                for visit in vectors:
                    totals = _accumulate(frame, group, totals, visit, by_lane=False)
                return totals

            inits = whole_row.evaluate(group.inits)
            whole_row.values |= group.results(across_team(group, sweep(step, inits), inits))

        def finish(vectors: list[Visit], _: list[Reg]) -> list[Reg]:
            for point, _inside in vectors:
                point.evaluate(needs_of(parts.element_stores))
            for point, inside in vectors:
                write_all(point, parts.element_stores, frame.both(team_inside, inside))
            return []

        if parts.element_stores:
            sweep(finish, [])
        write_all(
            whole_row,
            parts.row_stores,
            frame.both(team_inside, w.binary("icmp eq", frame.compute(member), 0)),
        )
        if not is_two_way:
            return []
        if team_size > target.wave_size and len(parts.row_passes) == 1:
            w.barrier()  # before the next row overwrites LDS; a second pass has its own
        count, updated = len(sums.inits), []
        for number, (point, _) in enumerate(held):
            point.values |= whole_row.values
            updated += _accumulate(
                frame, sums, running[number * count :][:count], (point, None), by_lane=True
            )
        return updated

    if not is_two_way:
        batch, row = ix.split(team, (batches, rows))
        one_row(batch, row, [], [])
        return frame.source(name, blocks, threads)

    def fetch(row: Index) -> list[Reg]:
        return [point.raw(number) for point, _ in visits(team, row, {}) for number in streamed]

    def next_row(number: Reg, state: list[Reg]) -> list[Reg]:
        """Rows follow each other through barriers, so each is loaded while the one before is worked on."""
        row = frame.variable(number, rows)
        for (point, _), load in product(visits(team, frame.bounded(row.plus(3), rows)[0], {}), streamed):
            point.prefetch(load)
        coming = fetch(frame.bounded(row.plus(1), rows)[0])
        return one_row(team, row, state[: len(starts)], state[len(starts) :]) + coming

    starts = [
        w.spread(init, point.lanes)
        for point, _ in visits(team, ix.ZERO, {})
        for init in point.evaluate(sums.inits)
    ]
    totals = w.loop(0, frame.integer(rows), next_row, starts + fetch(ix.ZERO))
    for number, (point, inside) in enumerate(visits(team, ix.ZERO, {})):
        point.values |= sums.results(totals[number * len(sums.inits) :])
        write_all(point, parts.column_stores, frame.both(team_inside, inside))
    return frame.source(name, blocks, threads)


def emit_columns(frame: GpuFrame, name: str) -> LlvmSource:
    """A block is `across` threads wide and `down` deep. Its threads then add up downwards."""
    kernel, target, parts = frame.kernel, frame.w.target, phases(frame.kernel)
    w, sums, (batches, rows, columns) = frame.w, parts.column_sums, kernel.domain
    lanes = vector_lanes(kernel, columns)
    while lanes > 1 and lanes * len(sums.inits) > 32:
        lanes //= 2
    vectors = batches * columns // lanes
    wanted = _LARGEST_BLOCK * target.compute_units // (vectors * kernel.copies)
    down = min(_power_of_two_from(max(min(wanted, rows // 4), 1)), 64)
    across = BLOCK // down
    blocks = -(-vectors // across)
    block, thread = frame.ids(blocks, BLOCK)
    y, x = ix.split(thread, (down, across))
    vector, vector_inside = frame.bounded(x.plus(block, across), vectors)
    batch, column = ix.split(vector, (batches, columns // lanes))
    unrolled = min(4 if len(kernel.nodes) <= _LIGHT_KERNEL else 1, -(-rows // down))
    trips = -(-rows // (down * unrolled))

    def trip(i: Reg, totals: list[Reg]) -> list[Reg]:
        first = y.plus(frame.variable(i, trips), down * unrolled)
        found = [frame.bounded(first.plus(n * down), rows) for n in range(unrolled)]
        visits = [(Point(frame, (batch, row, column.times(lanes)), lanes), inside) for row, inside in found]
        for visit in visits:
            visit[0].evaluate(needs_of(parts.element_stores))
            totals = _accumulate(frame, sums, totals, visit, by_lane=True)
        for point, inside in visits:
            write_all(point, parts.element_stores, frame.both(vector_inside, inside))
        return totals

    point = Point(frame, (batch, ix.ZERO, column.times(lanes)), lanes)
    totals = w.loop(
        0, frame.integer(trips), trip, [w.spread(init, point.lanes) for init in point.evaluate(sums.inits)]
    )
    totals = _butterfly(frame, sums, totals, across, target.wave_size)
    span = max(
        across, target.wave_size
    )  # threads that now hold one partial sum of each of the block's columns
    if span < BLOCK:
        arrays = [w.shared_array(total.element, BLOCK // span * across * lanes) for total in totals]
        layer, place = ix.split(thread, (BLOCK // span, span))
        with w.when(w.binary("icmp ult", frame.compute(place), across)):
            for total, array in zip(totals, arrays):
                w.spill(total, array, frame.compute(x.plus(layer, across).times(lanes)))
        w.barrier()
    with w.when(frame.both(vector_inside, w.binary("icmp eq", frame.compute(y), 0))):
        for other in range(1, BLOCK // span):
            slot = frame.compute(x.plus(other * across).times(lanes))
            totals = sums.combine(
                w, totals, [w.fill(a, slot, t.element, t.lanes) for t, a in zip(totals, arrays)]
            )
        point.values |= sums.results(totals)
        write_all(point, parts.column_stores)
    return frame.source(name, blocks, BLOCK)
