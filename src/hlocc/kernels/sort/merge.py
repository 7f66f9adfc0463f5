"""Sorting by comparing: a bitonic network in LDS, a merge sort on the CPU's stack, and merging long runs.

Every access stays within its row even if the comparator is no order at all.
"""

from collections.abc import Sequence

from hlocc.codegen import types
from hlocc.codegen.ordering.scaffold import (
    BLOCK,
    Scaffold,
    Strip,
    i32,
    key_bits,
    key_type,
    repeat_while,
    selected,
    split,
)
from hlocc.codegen.scalar_ops import apply_function
from hlocc.codegen.writer import Reg, Writer
from hlocc.dsl.source import LlvmSource
from hlocc.intmath import ceil_div
from hlocc.ir import DType, dtypes
from hlocc.kernels.sort.keys import Key
from hlocc.kernels.sort.sort_steps import Merge, TileSort, compared_operands, longest_tile
from hlocc.loops.scalar import Function
from hlocc.targets import Target


def emit(description: TileSort | Merge, name: str, target: Target) -> LlvmSource:
    operands = description.types
    if isinstance(description, Merge):
        return _merge(Scaffold(name, target, (*operands, dtypes.S32), operands), description)
    return (_sort_in_lds if target.is_gpu else _sort_on_stack)(
        Scaffold(name, target, operands, operands), description
    )


class _Order:
    """Elements are compared by their fields: their keys, or else the operands that the comparator reads."""

    def __init__(self, w: Writer, order: tuple[Key, ...] | Function, operands: Sequence[DType]) -> None:
        self.w, self.operands = w, operands
        self.keys: tuple[Key, ...] = ()
        if isinstance(order, Function):
            self.comparator, self.compared = order, compared_operands(order)
            self.types = [operands[number] for number in self.compared]
            self.elements = [types.register_type(dtype) for dtype in self.types]
        else:
            self.keys, self.types, self.elements = (
                order,
                [key.dtype for key in order],
                list(map(key_type, order)),
            )

    def fields(self, rows: Sequence[Strip], position: Reg) -> list[Reg]:
        if not self.keys:
            return [rows[number].load(position) for number in self.compared]
        raw = [row.load_raw(position) for row in rows]
        return [key_bits(self.w, key, raw) for key in self.keys]

    def less(self, a: Sequence[Reg], b: Sequence[Reg]) -> Reg:
        w = self.w
        if not self.keys:
            args = [types.constant(w, 0, dtype) for dtype in self.operands for _ in range(2)]
            for number, *pair in zip(self.compared, a, b):
                args[2 * number : 2 * number + 2] = pair
            return apply_function(w, self.comparator, args)[0]
        result = w.binary("icmp ult", a[-1], b[-1])
        for x, y in reversed(list(zip(a, b))[:-1]):
            result = w.select(w.binary("icmp eq", x, y), result, w.binary("icmp ult", x, y))
        return result


class _Tile:
    """Records in fast memory: an element's fields, then its position in the tile before sorting."""

    def __init__(self, kernel: Scaffold, order: _Order, size: int) -> None:
        self.w, self.elements = kernel.w, [*order.elements, "i16"]
        allocate = kernel.gpu.shared_array if kernel.w.target.is_gpu else kernel.w.stack_array
        self.arrays = [allocate("i8" if element == "i1" else element, size) for element in self.elements]

    def get(self, slot: Reg) -> list[Reg]:
        return [self.w.fill(array, slot, element) for array, element in zip(self.arrays, self.elements)]

    def put(self, slot: Reg, record: Sequence[Reg]) -> None:
        for array, value in zip(self.arrays, record):
            self.w.spill(value, array, slot)

    def origin(self, slot: Reg) -> Reg:
        return self.w.resize(self.w.fill(self.arrays[-1], slot, "i16"), "i32")


class _Piece:
    """One tile's part of a row."""

    def __init__(self, kernel: Scaffold, sort: TileSort, number: Reg) -> None:
        w = self.w = kernel.w
        row, part = split(w, number, ceil_div(sort.rows.length, sort.tile))
        self.sources, self.results = (
            [s.row(sort.rows, row) for s in side] for side in (kernel.reads, kernel.writes)
        )
        self.start = w.binary("mul", part, sort.tile)
        self.length = w.intrinsic("umin", w.binary("sub", sort.rows.length, self.start), sort.tile)

    def record(self, order: _Order, position: Reg) -> list[Reg]:
        fields = order.fields(self.sources, self.w.binary("add", self.start, position))
        return [*fields, self.w.resize(position, "i16")]

    def move(self, origin: Reg, position: Reg) -> None:
        origin, position = (self.w.binary("add", self.start, x) for x in (origin, position))
        for source, result in zip(self.sources, self.results):
            result.store_raw(position, source.load_raw(origin))


def _sort_in_lds(kernel: Scaffold, sort: TileSort) -> LlvmSource:
    """Every exchange puts the lesser first, so slots past the row's end can simply be left out."""
    w, size = kernel.gpu, sort.tile
    order = _Order(w, sort.order, sort.types)
    slots = max(size, min(2 * BLOCK, longest_tile(order.types)))  # short rows share a block
    tile, pieces = _Tile(kernel, order, slots), sort.rows.number * ceil_div(sort.rows.length, size)

    def locate(block: Reg, slot: Reg) -> tuple[_Piece, Reg, Reg]:
        """The slot's piece, its position there, and whether it holds an element."""
        number = w.binary(
            "add", w.binary("mul", block, slots // size), w.resize(w.binary("udiv", slot, size), "i64")
        )
        piece, position = _Piece(kernel, sort, number), w.binary("urem", slot, size)
        return (
            piece,
            position,
            w.binary(
                "and", w.binary("icmp ult", number, pieces), w.binary("icmp ult", position, piece.length)
            ),
        )

    def exchange(block: Reg, pair: Reg, distance: Reg, mask: Reg) -> None:
        below = w.binary("and", pair, w.binary("sub", distance, 1))
        low = w.binary("sub", w.binary("shl", pair, 1), below)
        high = w.binary("xor", low, mask)
        with w.when(locate(block, high)[2]):
            a, b = tile.get(low), tile.get(high)
            ahead, behind = order.less(a[:-1], b[:-1]), order.less(b[:-1], a[:-1])
            with w.when(
                w.select(w.binary("icmp eq", ahead, behind), w.binary("icmp ult", b[-1], a[-1]), behind)
            ):
                tile.put(low, b)
                tile.put(high, a)

    def run(block: Reg) -> None:
        def read(slot: Reg, _: list[Reg]) -> None:
            piece, position, is_used = locate(block, slot)
            with w.when(is_used):
                tile.put(slot, piece.record(order, position))

        def step(state: list[Reg]) -> list[Reg]:
            """Merges runs of length `half`: first against the other run reversed, then at halving distances."""
            half, distance = state
            mask = w.select(
                w.binary("icmp eq", distance, half), w.binary("sub", w.binary("shl", half, 1), 1), distance
            )
            w.loop(
                w.thread_id(), slots // 2, lambda pair, _: exchange(block, pair, distance, mask), step=BLOCK
            )
            w.barrier()
            doubled = w.binary("shl", half, 1)
            return selected(
                w, w.binary("icmp eq", distance, 1), [doubled] * 2, [half, w.binary("lshr", distance, 1)]
            )

        def write(slot: Reg, _: list[Reg]) -> None:
            piece, position, is_used = locate(block, slot)
            with w.when(is_used):
                piece.move(tile.origin(slot), position)

        w.loop(w.thread_id(), slots, read, step=BLOCK)
        w.barrier()
        repeat_while(w, [i32(1), i32(1)], lambda state: w.binary("icmp ult", state[0], size), step)
        w.loop(w.thread_id(), slots, write, step=BLOCK)

    return kernel.for_each(ceil_div(pieces, slots // size), slots, run, BLOCK)


def _takes_right(w: Writer, heads: Sequence[Reg], ends: Sequence[Reg], right_is_less: Reg) -> Reg:
    left_remains, right_remains = (w.binary("icmp slt", head, end) for head, end in zip(heads, ends))
    return w.select(left_remains, w.binary("and", right_remains, right_is_less), right_remains)


def _advanced(w: Writer, heads: Sequence[Reg], takes_right: Reg) -> list[Reg]:
    step = w.resize(takes_right, "i32")
    return [w.binary("add", heads[0], w.binary("xor", step, 1)), w.binary("add", heads[1], step)]


def _sort_on_stack(kernel: Scaffold, sort: TileSort) -> LlvmSource:
    """Merges back and forth between the two halves of a tile, without a branch on any comparison."""
    w, size = kernel.w, sort.tile
    order = _Order(w, sort.order, sort.types)
    tile = _Tile(kernel, order, 2 * size)

    def run(number: Reg) -> None:
        piece = _Piece(kernel, sort, number)

        def level(state: list[Reg]) -> list[Reg]:
            width, source = state
            end, destination = w.binary("add", source, piece.length), w.binary("xor", source, size)
            last = w.binary("sub", end, 1)

            def merge_pair(state: list[Reg]) -> list[Reg]:
                [start] = state
                middle = w.intrinsic("umin", w.binary("add", start, width), end)
                stop = w.intrinsic("umin", w.binary("add", middle, width), end)

                def take(slot: Reg, heads: list[Reg]) -> list[Reg]:
                    left, right = (tile.get(w.intrinsic("umin", head, last)) for head in heads)
                    takes_right = _takes_right(w, heads, (middle, stop), order.less(right[:-1], left[:-1]))
                    tile.put(w.binary("xor", slot, size), selected(w, takes_right, right, left))
                    return _advanced(w, heads, takes_right)

                w.loop(start, stop, take, [start, middle])
                return [stop]

            repeat_while(w, [source], lambda state: w.binary("icmp ult", state[0], end), merge_pair)
            return [w.binary("shl", width, 1), destination]

        w.loop(0, piece.length, lambda position, _: tile.put(position, piece.record(order, position)))
        _, done = repeat_while(
            w, [i32(1), i32(0)], lambda state: w.binary("icmp ult", state[0], piece.length), level
        )
        w.loop(
            0,
            piece.length,
            lambda position, _: piece.move(tile.origin(w.binary("add", done, position)), position),
        )

    return kernel.for_each(sort.rows.number * ceil_div(sort.rows.length, size), 4 * size, run)


def _merge(kernel: Scaffold, merge: Merge) -> LlvmSource:
    """A binary search finds how much of each run comes before a span of results; from there it is merged."""
    w, rows = kernel.w, merge.rows
    order, spans = _Order(w, merge.comparator, merge.types), ceil_div(rows.length, merge.span)

    def run(item: Reg) -> None:
        row, part = split(w, item, spans)
        sources, results = ([s.row(rows, row) for s in side] for side in (kernel.reads[:-1], kernel.writes))
        width, first = kernel.reads[-1].load(0), w.binary("mul", part, merge.span)
        start = w.binary("and", first, w.binary("mul", width, -2))
        middle = w.intrinsic("umin", w.binary("add", start, width), rows.length)
        stop = w.intrinsic("umin", w.binary("add", middle, width), rows.length)
        heads_sum = w.binary("add", first, middle)

        def halve(bounds: list[Reg]) -> list[Reg]:
            left = w.binary("lshr", w.binary("add", *bounds), 1)
            after = w.binary("add", left, 1)
            right_is_less = order.less(
                order.fields(sources, w.binary("sub", heads_sum, after)), order.fields(sources, left)
            )
            return selected(w, right_is_less, [bounds[0], left], [after, bounds[1]])

        def take(position: Reg, heads: list[Reg]) -> list[Reg]:
            left, right = (w.intrinsic("umin", head, rows.length - 1) for head in heads)
            right_is_less = order.less(order.fields(sources, right), order.fields(sources, left))
            takes_right = _takes_right(w, heads, (middle, stop), right_is_less)
            for source, result in zip(sources, results):
                result.store_raw(position, source.load_raw(w.select(takes_right, right, left)))
            return _advanced(w, heads, takes_right)

        bounds = [
            w.intrinsic("smax", start, w.binary("sub", heads_sum, stop)),
            w.intrinsic("smin", first, middle),
        ]
        left, _ = repeat_while(w, bounds, lambda bounds: w.binary("icmp slt", *bounds), halve)
        end = w.intrinsic("umin", w.binary("add", first, merge.span), rows.length)
        w.loop(first, end, take, [left, w.binary("sub", heads_sum, left)])

    return kernel.for_each(rows.number * spans, merge.span, run)
