"""Fused kernels for the CPU: tasks of rows, with SIMD vectors along the columns."""

from collections.abc import Callable, Sequence
from math import prod
from statistics import median_low

from hlocc.codegen import types
from hlocc.codegen.writer import Operand, Reg, Writer
from hlocc.dsl.source import LlvmSource
from hlocc.fusion.cost import op_cost
from hlocc.fusion.emit.access import (
    Transposition,
    element_cost,
    line_length,
    longest_chain,
    pads_last_row,
    plain_stretches,
    varying_nodes,
    with_rows,
)
from hlocc.fusion.emit.evaluator import Frame, Point
from hlocc.fusion.emit.reductions import Reductions, phases
from hlocc.fusion.emit.stores import needs_of, write_all
from hlocc.fusion.kernel import COLUMN, ROW, Kernel
from hlocc.ir import dtypes
from hlocc.loops import index as ix
from hlocc.loops.index import Index
from hlocc.loops.scalar import Node, reachable
from hlocc.targets import Target

TASK_COST = 1 << 17  # scalar operations that are worth handing to another thread
_SUMMED_COLUMNS = 2048  # whose running sums stay in the first-level cache
_LONGEST_KEPT_ROW = 1 << 15
_MOST_KEPT_VALUES = 2
_TILE = 64, 256
_SHORTEST_LINE = 4
_FEWEST_ROWS_TO_HOIST = 16
_MOST_HOISTED = 8
_WORTH_MORE_CODE = 1 << 14  # points


def task_function(
    kernel: Kernel, name: str, target: Target, tasks: int, task: Callable[[Frame, Index], None]
) -> LlvmSource:
    w = Writer(target)

    def run(number: Reg, _: list[Reg]) -> None:
        copy = w.binary("udiv", number, tasks) if kernel.copies > 1 else 0
        slots = [
            w.binary("add", copy, n * kernel.copies) if isinstance(copy, Reg) else n
            for n in range(len(kernel.buffers))
        ]
        frame = Frame(
            w, kernel, [w.load(w.address(Reg("%arguments", "ptr"), "ptr", s), "ptr", 0, 8) for s in slots]
        )
        task(frame, frame.variable(w.binary("urem", number, tasks) if kernel.copies > 1 else number, tasks))

    w.loop(Reg("%begin", "i64"), Reg("%end", "i64"), run)
    text = w.finish(f"define void @{name}(ptr %arguments, i64 %begin, i64 %end) nounwind")
    return LlvmSource(text, (tasks * kernel.copies, 1, 1))


def vector_lanes(kernel: Kernel, target: Target) -> int:
    """Two registers at a time hide the latency of a chain; a body that is long and broad has enough work."""
    if any(store.combiner and store.index.stride(COLUMN) != 1 for store in kernel.stores):
        return 1
    varying = [kernel.nodes[number] for number in varying_nodes(kernel, COLUMN)]
    sizes = [node.dtype.itemsize for node in varying if node.dtype.bits >= 8] or [4]
    strides = [node.index.stride(COLUMN) for node in varying if node.op == "load" and node.index]
    if not all(stride in (0, 1) for stride in strides):
        return target.vector_bytes // max(median_low(sizes), 4)
    is_chain = len(varying) <= min(2 * longest_chain(kernel), 200)
    # Without mask registers, logic on two vectors of comparisons packs and unpacks them.
    has_logic = any(
        node.attr[1].opcode is None
        if node.op == "reduce"
        else node.op in ("and", "or") and node.dtype is dtypes.PRED
        for node in kernel.nodes
    )
    is_light = len(kernel.nodes) <= 40
    registers = 2 if (not has_logic if is_light else is_chain) else 1
    # At most one register of bytes, and eight of the widest type.
    return min(
        registers * target.vector_bytes // median_low(sizes),
        target.vector_bytes,
        8 * target.vector_bytes // max(sizes),
    )


def _worth_hoisting(kernel: Kernel, varying: set[int]) -> list[int]:
    """Values that every row needs alike and that are more than a load, as the fields of a table of points are."""
    nodes, (_, rows, columns) = kernel.nodes, kernel.domain
    if rows < 4 * _FEWEST_ROWS_TO_HOIST or not _SHORTEST_LINE < columns <= _SUMMED_COLUMNS:
        return []
    changing = varying_nodes(kernel, ROW)
    for number, node in enumerate(nodes):
        if node.op == "reduce" or not changing.isdisjoint(node.needs()):
            changing.add(number)

    def is_work(node: Node) -> bool:
        return (
            node.index.stride(COLUMN) not in (0, 1)
            if node.op == "load" and node.index
            else op_cost(node.op) > 1
        )

    needed = {need for number in changing for need in nodes[number].needs()} & varying - changing
    found = [
        n for n in sorted(needed) if any(is_work(nodes[m]) for m in reachable(nodes, [n]) if m in varying)
    ]
    return found[:_MOST_HOISTED]


def emit_loops(kernel: Kernel, name: str, target: Target) -> LlvmSource:
    if kernel.is_flat:
        kernel = with_rows(kernel, line_length(kernel, _SHORTEST_LINE))
    nest = _Nest(kernel, target)
    return task_function(kernel, name, target, prod(nest.grid), nest.task)


class _Nest:
    """A task is a block of rows and of vectors of one batch. A dimension that is reduced is not divided.

    A row that is reduced may span several dimensions of its operands. It is then walked in lines of the last.
    """

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.parts = kernel, phases(kernel)
        batches, rows, columns = kernel.domain
        self.varying = varying_nodes(kernel, COLUMN)
        self.length = line_length(kernel, 2 * _SHORTEST_LINE) if self.parts.row_passes else columns
        self.lines = columns // self.length
        lanes = vector_lanes(with_rows(kernel, self.length) if self.lines > 1 else kernel, target)
        self.lanes = lanes = min(lanes, self.length)
        self.vectors, self.leftover = divmod(self.length, lanes)
        self.pitch = 1 << (lanes - 1).bit_length()  # of vectors on the stack
        is_ordered = any(store.atomic for store in kernel.stores)  # updates may collide
        may_peel = prod(kernel.domain) >= _WORTH_MORE_CODE and lanes > 1 and not is_ordered
        stretches = plain_stretches(kernel, self.length) if may_peel else []
        inside = (range(-(-part.start // lanes), part.stop // lanes) for part in stretches)
        self.stretches = [part for part in inside if 4 * len(part) > self.vectors]
        self.has_padded_end = may_peel and pads_last_row(kernel)
        elements = max(TASK_COST // element_cost(kernel), lanes)
        sums_columns = bool(self.parts.column_sums.members or self.parts.column_stores)
        if is_ordered:
            self.block = rows, self.vectors
        elif self.parts.row_passes or self.parts.row_stores:
            self.block = rows if sums_columns else max(elements // columns, 1), self.vectors
        elif sums_columns:
            self.block = rows, min(max(elements // rows, _SUMMED_COLUMNS // 2), _SUMMED_COLUMNS) // lanes
        else:
            self.block = max(elements // columns, 1), elements // lanes
        self.hoisted = _worth_hoisting(kernel, self.varying) if self.lines == 1 else []
        if self.hoisted:
            self.block = max(self.block[0], _FEWEST_ROWS_TO_HOIST), self.block[1]
        self.block = min(self.block[0], rows), min(self.block[1], self.vectors)
        self.grid = batches, -(-rows // self.block[0]), -(-self.vectors // self.block[1])

    def task(self, frame: Frame, number: Index) -> None:
        self.frame, self.w = frame, frame.w
        w, sums = frame.w, self.parts.column_sums
        self.batch, row_block, column_block = ix.split(number, self.grid)
        self.vector_range = self._range(column_block, self.block[1], self.vectors)
        self.sums = [self._array(number) for number in sums.inits]

        def start_sums(point: Point, slot: Operand, _: list[Reg]) -> None:
            for array, init in zip(self.sums, point.evaluate(sums.inits)):
                self._keep(w.spread(init, self.pitch if self.pitch > 1 else 0), array, slot)

        def finish_sums(point: Point, slot: Operand, _: list[Reg]) -> None:
            point.values |= sums.results(
                [self._recall(point, n, a, slot) for n, a in zip(sums.inits, self.sums)]
            )
            write_all(point, self.parts.column_stores)

        hoisted = {number: self._array(number) for number in self.hoisted}

        def hoist(point: Point, slot: Operand, _: list[Reg]) -> None:
            for array, value in zip(hoisted.values(), point.evaluate(self.hoisted)):
                self._keep(w.spread(value, point.lanes), array, slot)

        self.ready: dict[int, Reg] = {}
        if hoisted:
            self._columns(ix.ZERO, {}, hoist)
            self.ready = hoisted
        if sums.members:
            self._columns(ix.ZERO, {}, start_sums)
        rows = self.kernel.domain[1]
        if rows == 1:
            self._row(ix.ZERO)
        else:
            first, end = self._range(row_block, self.block[0], rows)
            whole = rows - self.has_padded_end
            stop = w.intrinsic("umin", end, whole) if self.has_padded_end else end
            w.loop(first, stop, lambda row, _: self._row(frame.variable(row, whole)))
            if self.has_padded_end:
                with w.when(w.binary("icmp eq", end, rows)):
                    self._row(Index((), whole))
        if self.parts.column_stores:
            self._columns(ix.ZERO, {}, finish_sums)

    def _range(self, block: Index, size: int, total: int) -> tuple[Reg, Reg]:
        if size >= total:
            return self.frame.integer(0), self.frame.integer(total)
        first = self.frame.compute(block.times(size))
        return first, self.w.intrinsic("umin", self.w.binary("add", first, size), total)

    def _array(self, node: int) -> Reg:
        """Room on the stack for a node's value in each column of the task."""
        element = types.register_type(self.kernel.nodes[node].dtype)
        return self.w.stack_array(element, self.lines * (self.block[1] + 1) * self.pitch)

    def _widened(self, value: Reg, lanes: int, filler: Reg) -> Reg:
        own = value.lanes or 1
        if own == lanes:
            return value
        vector = value if value.lanes else self.w.spread(value, lanes)
        filler = self.w.spread(self.w.lane(filler, 0), vector.lanes)
        return self.w.shuffle(vector, [*range(own), *[vector.lanes] * (lanes - own)], filler)

    def _keep(self, value: Reg, array: Reg, slot: Operand) -> None:
        """Always a whole vector, since a load stalls if it follows several narrower stores."""
        # Left to itself, LLVM makes a masked store of a new minimum, which is slow on AMD's CPUs.
        self.w.spill(
            self._widened(value, self.pitch, Reg("poison", value.element)), array, slot, self.vectors > 1
        )

    def _whole(self, node: int, array: Reg, slot: Operand) -> Reg:
        element = types.register_type(self.kernel.nodes[node].dtype)
        return self.w.fill(array, slot, element, self.pitch if self.pitch > 1 else 0)

    def _recall(self, point: Point, node: int, array: Reg, slot: Operand) -> Reg:
        whole = self._whole(node, array, slot)
        if point.lanes == whole.lanes:
            return whole
        return self.w.shuffle(whole, range(point.lanes)) if point.lanes else self.w.lane(whole, 0)

    def _columns(
        self,
        row: Index,
        known: dict[int, Reg],
        body: Callable[[Point, Operand, list[Reg]], Sequence[Reg] | None],
        carried: Sequence[Reg] = (),
    ) -> list[Reg]:
        """Runs `body` on each vector of the task, with its place in the arrays on the stack."""
        w, frame, (first, end) = self.w, self.frame, self.vector_range

        def walk(line: Index, state: list[Reg]) -> list[Reg]:
            def visit(vector: Index, lanes: int, state: list[Reg]) -> list[Reg]:
                slot = frame.compute(vector.plus(line, self.vectors + 1).times(self.pitch))
                if self.grid[2] > 1:
                    slot = w.binary("sub", slot, w.binary("mul", first, self.pitch))
                column = vector.times(self.lanes).plus(line, self.length)
                point = Point(frame, (self.batch, row, column), lanes, known)
                point.values |= {n: self._recall(point, n, array, slot) for n, array in self.ready.items()}
                return list(body(point, slot, state) or ())

            def sweep(begin: Reg, stop: Reg, bounds: range, state: list[Reg]) -> list[Reg]:
                def step(vector: Reg, state: list[Reg]) -> list[Reg]:
                    at = frame.variable(w.binary("sub", vector, bounds.start), len(bounds))
                    return visit(at.plus(bounds.start), self.lanes, state)

                return w.loop(begin, stop, step, state)

            if self.vectors == 1:
                state = visit(ix.ZERO, self.lanes, state)
            elif self.stretches:
                state = self._in_stretches(sweep, state)
            else:
                state = sweep(first, end, range(self.vectors), state)
            if self.leftover:
                with w.when(w.binary("icmp eq", end, self.vectors) if self.grid[2] > 1 else None):
                    state = visit(Index((), self.vectors), self.leftover, state)
            return state

        if self.lines == 1:
            return walk(ix.ZERO, list(carried))
        count = frame.integer(self.lines)
        return w.loop(0, count, lambda line, state: walk(frame.variable(line, self.lines), state), carried)

    def _in_stretches(
        self, sweep: Callable[[Reg, Reg, range, list[Reg]], list[Reg]], state: list[Reg]
    ) -> list[Reg]:
        """Each long stretch between the edges of pads gets code without range tests. The gaps share the rest."""
        w, (first, end) = self.w, self.vector_range

        def clipped(vector: int) -> Reg:
            return w.intrinsic("smin", w.intrinsic("smax", first, vector), end)

        for part in self.stretches:
            state = sweep(clipped(part.start), clipped(part.stop), part, state)
        edges = [0, *(edge for part in self.stretches for edge in (part.start, part.stop)), self.vectors]
        gaps = [(low, high) for low, high in zip(edges[::2], edges[1::2]) if low < high]

        def gap(number: Reg, state: list[Reg]) -> list[Reg]:
            bounds = [clipped(edge) for edge in gaps[0]]
            for other, pair in enumerate(gaps[1:], 1):
                is_other = w.binary("icmp eq", number, other)
                bounds = [w.select(is_other, clipped(edge), old) for edge, old in zip(pair, bounds)]
            return sweep(bounds[0], bounds[1], range(self.vectors), state)

        return w.loop(0, self.frame.integer(len(gaps)), gap, state) if gaps else state

    def _row(self, row: Index) -> None:
        w, parts, nodes = self.w, self.parts, self.kernel.nodes
        whole_row = Point(self.frame, (self.batch, row, ix.ZERO))
        final = [*needs_of(parts.element_stores), *parts.column_sums.values]
        kept: dict[int, Reg] = {}  # costly values that a later pass needs again, in arrays on the stack

        def hoist(roots: list[int]) -> None:
            whole_row.evaluate(
                [n for n in reachable(nodes, roots, whole_row.values) if n not in self.varying]
            )

        def recall(point: Point, slot: Operand, arrays: dict[int, Reg]) -> None:
            point.values |= {n: self._recall(point, n, array, slot) for n, array in arrays.items()}

        def reduce(group: Reductions, later: list[int]) -> list[Reg]:
            hoist(group.values + group.inits)
            earlier, done = dict(kept), {*whole_row.values, *kept}
            results = {n for other in parts.row_passes for member in other.members for n in member.results}
            again = set(reachable(nodes, later, done | results)) & set(reachable(nodes, group.values, done))
            costly = sorted((n for n in again if op_cost(nodes[n].op) > 4), reverse=True)
            has_room = self.kernel.domain[COLUMN] <= _LONGEST_KEPT_ROW
            new = {n: self._array(n) for n in costly[: _MOST_KEPT_VALUES - len(kept)] if has_room}
            kept.update(new)
            inits = [whole_row.values[n] for n in group.inits]

            def step(point: Point, slot: Operand, totals: list[Reg]) -> list[Reg]:
                recall(point, slot, earlier)
                terms = [w.spread(term, point.lanes) for term in point.evaluate(group.terms)]
                for number, array in new.items():
                    self._keep(w.spread(point.values[number], point.lanes), array, slot)
                neutrals = [whole_row.values[n] for n in group.neutrals]
                return group.accumulate(
                    w, totals, [self._widened(x, self.pitch, n) for x, n in zip(terms, neutrals)]
                )

            starts = [w.spread(init, self.pitch if self.pitch > 1 else 0) for init in inits]
            return group.across_lanes(w, self._columns(row, whole_row.values, step, starts))

        def finish(point: Point, slot: Operand, _: list[Reg]) -> None:
            recall(point, slot, kept)
            sums = parts.column_sums
            terms = [w.spread(term, point.lanes) for term in point.evaluate(sums.terms)]
            terms = [self._widened(x, self.pitch, n) for x, n in zip(terms, point.evaluate(sums.neutrals))]
            totals = [self._whole(n, array, slot) for n, array in zip(sums.inits, self.sums)]
            for array, total in zip(self.sums, sums.accumulate(w, totals, terms)):
                self._keep(total, array, slot)
            write_all(point, parts.element_stores)

        for count, group in enumerate(parts.row_passes, 1):
            later = final + [number for other in parts.row_passes[count:] for number in other.values]
            whole_row.values |= group.results(reduce(group, later))
        if final:
            hoist(final)
            self._columns(row, whole_row.values, finish)
        write_all(whole_row, parts.row_stores)


def _transposed(w: Writer, rows: list[Reg]) -> list[Reg]:
    """A square of vectors, by interleaving its upper and lower half until each element has moved."""
    count, half = len(rows), len(rows) // 2
    low = [lane // 2 + lane % 2 * count for lane in range(count)]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(rows[:half], rows[half:]))
        rows = [w.shuffle(x, [pick + start for pick in low], y) for x, y in pairs for start in (0, half)]
    return rows


def emit_transpose(kernel: Kernel, plan: Transposition, name: str, target: Target) -> LlvmSource:
    """Turns a tile of each transposed input onto the stack, in squares, and then works along its rows.

    The last tile of a dimension is moved back to end with it, so a few elements are written twice.
    """
    lanes, sizes = 8, (plan.dims[plan.axis], plan.dims[-1])
    height, width = (_tile_side(size, most, lanes) for size, most in zip(sizes, _TILE))
    grid, pitch = (prod(plan.outer_dims), -(-sizes[0] // height), -(-sizes[1] // width)), width + lanes
    elements = {number: types.memory_type(kernel.nodes[number].dtype) for number in plan.loads}
    down = prod(plan.dims[plan.axis + 1 :])
    tiles_per_task = max(TASK_COST // (height * width * element_cost(kernel)), 1)

    def tile_at(frame: Frame, number: Index) -> None:
        w = frame.w
        outer, *blocks = ix.split(number, grid)
        top, left = (
            frame.variable(
                w.intrinsic("umin", frame.compute(block.times(step)), size - step), size - step + 1
            )
            for block, step, size in zip(blocks, (height, width), sizes)
        )
        tiles = {number: w.stack_array(element, height * pitch) for number, element in elements.items()}

        def sweep(lines: int, length: int, body: Callable[[Index, Index], None]) -> None:
            def line(i: Reg, _: list[Reg]) -> None:
                at, count = frame.variable(i, lines), length // lanes
                w.loop(0, frame.integer(count), lambda j, _: body(at, frame.variable(j, count).times(lanes)))

            w.loop(0, frame.integer(lines), line)

        def turn(square: Index, y: Index) -> None:
            x = square.times(lanes)
            corners = [plan.point(outer, top.plus(y), left.plus(x).plus(n)) for n in range(lanes)]
            points = [Point(frame, at, lanes, step=down) for at in corners]
            for number, tile in tiles.items():
                rows = _transposed(w, [point.raw(number) for point in points])
                for point in points:  # the hardware sees no pattern in so many short rows
                    point.prefetch(number, 2 * lanes * plan.gap(kernel, number))
                for n, row in enumerate(rows):
                    w.spill(row, tile, frame.compute(x.plus(y.plus(n), pitch)))

        def compute(y: Index, x: Index) -> None:
            point = Point(frame, plan.point(outer, top.plus(y), left.plus(x)), lanes)
            for number, tile in tiles.items():
                raw = w.fill(tile, frame.compute(x.plus(y, pitch)), elements[number], lanes)
                point.values[number] = types.from_memory(w, raw, kernel.nodes[number].dtype)
            write_all(point, kernel.stores)

        sweep(width // lanes, height, turn)
        sweep(height, width, compute)

    def task(frame: Frame, number: Index) -> None:
        first = frame.compute(number.times(tiles_per_task))
        end = frame.w.intrinsic("umin", frame.w.binary("add", first, tiles_per_task), prod(grid))
        frame.w.loop(first, end, lambda tile, _: tile_at(frame, frame.variable(tile, prod(grid))))

    return task_function(kernel, name, target, -(-prod(grid) // tiles_per_task), task)


def _tile_side(size: int, most: int, lanes: int) -> int:
    """Even tiles, so that they overlap little."""
    count = -(-size // most)
    side = -(-size // (count * lanes)) * lanes
    return side if side <= size else -(-size // (2 * lanes)) * lanes
