"""Sorting by comparing: a bitonic network in shared memory, a merge sort on the CPU's stack, and merge path.

Every access stays within its row even if the comparator is no order at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hlocc.dsl import (
    BLOCK,
    KernelBuilder,
    Ref,
    Value,
    Variables,
    apply_function,
    maximum,
    minimum,
    register_type,
    saturating_subtract,
    select,
    select_each,
)
from hlocc.intmath import ceil_div, previous_power_of_two
from hlocc.ir import DType
from hlocc.ir.dtypes import U16, U32
from hlocc.kernels.rows import Rows
from hlocc.kernels.sort.keys import Key
from hlocc.loops.scalar import Function, reachable
from hlocc.plan.spec import LlvmKernel

_MAX_TILE = 2048
_MAX_TILE_BYTES = 32 << 10


class Order(NamedTuple):
    """Compares elements by their fields: their keys, or else the operands that the comparator reads."""

    types: tuple[DType, ...]
    by: tuple[Key, ...] | Function

    @property
    def field_types(self) -> list[DType]:
        if isinstance(self.by, Function):
            return [register_type(self.types[number]) for number in _compared_operands(self.by)]
        return [key.code_type for key in self.by]

    @property
    def max_tile(self) -> int:
        """The most records that fit in fast memory, where each is the fields and a 16-bit position."""
        record_bytes = U16.itemsize + sum(max(dtype.itemsize, U32.itemsize) for dtype in self.field_types)
        return min(_MAX_TILE, previous_power_of_two(max(_MAX_TILE_BYTES // record_bytes, 2)))

    def fields(self, rows: Sequence[Ref], position: Value) -> list[Value]:
        if isinstance(self.by, Function):
            return [rows[number][position] for number in _compared_operands(self.by)]
        return [key.encode([row.raw[position] for row in rows]) for key in self.by]

    def less(self, k: KernelBuilder, a: Sequence[Value], b: Sequence[Value]) -> Value:
        if isinstance(self.by, Function):
            args = [k.constant(0, register_type(dtype)) for dtype in self.types for _ in range(2)]
            for number, x, y in zip(_compared_operands(self.by), a, b):
                args[2 * number], args[2 * number + 1] = x, y
            return apply_function(self.by, args)[0]
        result = a[-1] < b[-1]
        for x, y in zip(reversed(a[:-1]), reversed(b[:-1])):
            result = select(x == y, result, x < y)
        return result


def _compared_operands(comparator: Function) -> list[int]:
    nodes = [comparator.nodes[number] for number in reachable(comparator.nodes, list(comparator.results))]
    return sorted({node.position // 2 for node in nodes if node.op == "argument"})


class _Records:
    """An array in fast memory of an element's fields, followed by its position in the tile before sorting."""

    def __init__(self, k: KernelBuilder, order: Order, size: int) -> None:
        self.arrays = [k.shared(dtype, size) for dtype in (*order.field_types, U16)]
        self.origins = self.arrays[-1]

    def __getitem__(self, slot: Value) -> list[Value]:
        return [array[slot] for array in self.arrays]

    def __setitem__(self, slot: Value, record: Sequence[Value]) -> None:
        for array, value in zip(self.arrays, record):
            array[slot] = value


class _Tile:
    """One tile's part of a row, in the operands and in the results."""

    def __init__(self, sort: "TileSort", arrays: list[Ref], number: Value) -> None:
        row, part = divmod(number, ceil_div(sort.rows.length, sort.tile))
        start, count = part.to(U32) * sort.tile, len(sort.order.types)
        views = [x.at(start) for x in sort.rows.select(arrays, row)]
        self.order, self.sources, self.results = sort.order, views[:count], views[count:]
        self.length = minimum(sort.rows.length - start, sort.tile)

    def record(self, position: Value) -> list[Value]:
        return [*self.order.fields(self.sources, position), position.to(U16)]


@dataclass(frozen=True)
class TileSort(LlvmKernel):
    """Reads the operands, and writes them with each `tile` elements of a row sorted."""

    rows: Rows
    tile: int  # a power of two
    order: Order

    def build(self, k: KernelBuilder) -> None:
        arrays = k.arguments(self.order.types, self.order.types)
        tiles = self.rows.number * ceil_div(self.rows.length, self.tile)
        if k.target.is_gpu:
            self._bitonic_sort(k, arrays, tiles)
        else:
            with k.items(tiles, work=4 * self.tile) as number:
                self._merge_sort(k, _Tile(self, arrays, number))

    def _bitonic_sort(self, k: KernelBuilder, arrays: list[Ref], tiles: int) -> None:
        """Every exchange puts the lesser first, so slots past the row's end can simply be left out."""
        size, order = self.tile, self.order
        slots = max(size, min(2 * BLOCK, order.max_tile))  # short rows share a block
        records, per_block = _Records(k, order, slots), slots // size

        def locate(slot: Value) -> tuple[_Tile, Value]:
            """The slot's tile, and whether the slot holds an element."""
            number = block * per_block + slot // size
            tile = _Tile(self, arrays, number)
            return tile, (number < tiles) & (slot % size < tile.length)

        with k.items(ceil_div(tiles, per_block), work=slots, team=BLOCK) as block:
            with k.strided(slots) as slot:
                tile, is_used = locate(slot)
                with k.when(is_used):
                    records[slot] = tile.record(slot % size)
            k.barrier()
            # Runs are merged first against the other run reversed, then at halving distances.
            stage = k.vars([k.constant(1), k.constant(1)])
            with k.while_(lambda: stage[0].value < size):
                run, distance = stage.values
                partner = select(distance == run, 2 * run - 1, distance)
                with k.strided(slots // 2) as pair:
                    low = 2 * pair - (pair & distance - 1)
                    high = low ^ partner
                    with k.when(locate(high)[1]):
                        a, b = records[low], records[high]
                        ahead, behind = order.less(k, a[:-1], b[:-1]), order.less(k, b[:-1], a[:-1])
                        with k.when(select(ahead == behind, b[-1] < a[-1], behind)):
                            records[low], records[high] = b, a
                k.barrier()
                stage.values = select_each(distance == 1, [2 * run, 2 * run], [run, distance >> 1])
            with k.strided(slots) as slot:
                tile, is_used = locate(slot)
                with k.when(is_used):
                    _copy(tile.sources, records.origins[slot], tile.results, slot % size)

    def _merge_sort(self, k: KernelBuilder, tile: _Tile) -> None:
        """Merges bottom-up, back and forth between the halves of a buffer, without a branch on any comparison."""
        size, records = self.tile, _Records(k, self.order, 2 * self.tile)
        with k.range(tile.length) as position:
            records[position] = tile.record(position)
        run, half = k.var(k.constant(1)), k.var(k.constant(0))
        with k.while_(lambda: run.value < tile.length):
            start, end = k.var(half.value), half.value + tile.length
            with k.while_(lambda: start.value < end):
                middle = minimum(start.value + run.value, end)
                stop, heads = minimum(middle + run.value, end), k.vars([start.value, middle])
                with k.range(start.value, stop) as slot:
                    left, right = (records[minimum(head, end - 1)] for head in heads.values)
                    takes_right = _advance(heads, middle, stop, self.order.less(k, right[:-1], left[:-1]))
                    records[slot ^ size] = select_each(takes_right, right, left)
                start.value = stop
            run.value *= 2
            half.value ^= size
        with k.range(tile.length) as position:
            _copy(tile.sources, records.origins[half.value + position], tile.results, position)


@dataclass(frozen=True)
class MergeRuns(LlvmKernel):
    """Reads the operands and the length of their sorted runs, and writes runs of twice that length.

    A binary search finds how much of each run comes before a span of results, and from there they are merged.
    """

    rows: Rows
    span: int  # the results of one thread or task; it divides the length of a run
    order: Order

    def build(self, k: KernelBuilder) -> None:
        order, length, count = self.order, self.rows.length, len(self.order.types)
        arrays, spans = k.arguments([*order.types, U32], order.types), ceil_div(length, self.span)

        def is_less(one: Value, other: Value) -> Value:
            return order.less(k, order.fields(sources, one), order.fields(sources, other))

        with k.items(self.rows.number * spans, work=self.span) as item:
            sources, results = (self.rows.select(x, item // spans) for x in (arrays[:count], arrays[-count:]))
            run, first = arrays[count][0], (item % spans).to(U32) * self.span
            start = first & -(2 * run)
            middle = minimum(start + run, length)
            stop, diagonal = minimum(middle + run, length), first + middle  # the sum of the two heads
            low, high = (
                k.var(maximum(start, saturating_subtract(diagonal, stop))),
                k.var(minimum(first, middle)),
            )
            with k.while_(lambda: low.value < high.value):
                probe = (low.value + high.value) >> 1
                is_too_far = is_less(diagonal - probe - 1, probe)
                low.value, high.value = select_each(is_too_far, [low.value, probe], [probe + 1, high.value])
            heads = k.vars([low.value, diagonal - low.value])
            with k.range(first, minimum(first + self.span, length)) as position:
                left, right = (minimum(head, length - 1) for head in heads.values)
                takes_right = _advance(heads, middle, stop, is_less(right, left))
                _copy(sources, select(takes_right, right, left), results, position)


def _advance(heads: Variables, left_end: Value, right_end: Value, right_is_less: Value) -> Value:
    """Advances the head of the run whose element comes next, and tells whether that is the right one."""
    left, right = heads.values
    takes_right = select(left < left_end, (right < right_end) & right_is_less, right < right_end)
    heads.values = [left + (~takes_right).to(U32), right + takes_right.to(U32)]
    return takes_right


def _copy(sources: Sequence[Ref], origin: Value, results: Sequence[Ref], position: Value) -> None:
    for source, result in zip(sources, results):
        result.raw[position] = source.raw[origin]
