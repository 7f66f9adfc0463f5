"""Top-k: one pass keeps the best so far in order, and nearly every element fails one test against the worst.

While fewer than k elements have been seen, the slots from that count on are empty, whatever they hold.
"""

from collections.abc import Callable
from dataclasses import dataclass

from hlocc.dsl import (
    KernelBuilder,
    Ref,
    Value,
    Variables,
    any_lane,
    minimum,
    select,
    select_each,
    shuffle_up,
    trailing_zeros,
)
from hlocc.intmath import ceil_div
from hlocc.ir.dtypes import PRED, S32, U32
from hlocc.kernels.rows import Rows
from hlocc.kernels.sort.keys import Key
from hlocc.plan.spec import LlvmKernel

_CPU_LANES = 16
_LOADS_IN_FLIGHT = 8

_Write = Callable[[Value, Value], None]  # gives a slot of the results the element at a position


@dataclass(frozen=True)
class SelectBest(LlvmKernel):
    """Reads values and perhaps their indices. Writes those of each chunk with the lowest keys, in order."""

    rows: Rows
    chunk: int  # the last chunk also takes what is left over, so that none has fewer than `count`
    count: int
    key: Key
    has_indices: bool

    @property
    def chunks(self) -> int:
        return self.rows.length // self.chunk

    def build(self, k: KernelBuilder) -> None:
        k.is_plain = k.target.is_gpu
        pair = [self.key.dtype, S32]
        *sources, best, best_indices = k.arguments(pair if self.has_indices else pair[:1], pair)
        with k.items(self.rows.outer * self.chunks, work=self.chunk, team=k.target.wave_size) as item:
            row, number = item // self.chunks, (item % self.chunks).to(U32)
            start = number * self.chunk
            length = select(number == self.chunks - 1, self.rows.length - start, self.chunk)
            values, *indices = (x.raw.at(start) for x in self.rows.select(sources, row))

            def write(slot: Value, position: Value) -> None:
                best.raw[item * self.count + slot] = values[position]
                best_indices[item * self.count + slot] = indices[0][position] if indices else start + position

            select_best = self._select_in_wave if k.target.is_gpu else self._select_on_stack
            select_best(k, values, length, write)

    def _qualifies(self, seen: Value, key: Value, worst: Value) -> Value:
        return (seen < self.count) | (key < worst)

    def _select_on_stack(self, k: KernelBuilder, values: Ref, length: Value, write: _Write) -> None:
        """An insertion sort. Slot 0 holds the lowest key there is, which stops every insertion."""
        last = self.count
        keys, positions = k.stack(self.key.code_type, last + 1), k.stack(U32, last + 1)
        keys[0] = keys[last] = 0

        def insert_each(begin: Value, end: Value) -> None:
            with k.range(begin, end) as position:
                key = self.key.encode([values[position]])
                with k.when(self._qualifies(position, key, keys[last])):
                    above = k.var(minimum(position, last - 1))
                    with k.while_(lambda: key < keys[above.value]):
                        for array in (keys, positions):
                            array[above.value + 1] = array[above.value]
                        above.value -= 1
                    keys[above.value + 1], positions[above.value + 1] = key, position

        rest, aligned = length & -_CPU_LANES, self.rows.length % _CPU_LANES == self.chunk % _CPU_LANES == 0
        with k.range(0, rest, _CPU_LANES) as first:
            is_better = self.key.encode([values.vectors(_CPU_LANES, aligned=aligned)[first]]) < keys[last]
            with k.when(any_lane(is_better) | (first < self.count)):
                insert_each(first, first + _CPU_LANES)
        insert_each(rest, length)
        with k.range(self.count) as slot:
            write(slot, positions[slot + 1])

    def _select_in_wave(self, k: KernelBuilder, values: Ref, length: Value, write: _Write) -> None:
        """The slots lie across the wave's lanes, in as many groups of a key and a position as it takes."""
        size, blank = k.target.wave_size, k.constant(0, self.key.code_type)
        groups = [k.vars([blank, k.constant(0)]) for _ in range(ceil_div(self.count, size))]
        worst, stretch = k.var(blank), min(_LOADS_IN_FLIGHT, ceil_div(self.chunk, size)) * size

        def candidate(first: Value) -> tuple[Value, Value]:
            """This lane's key, and whether it may be kept."""
            key = self.key.encode([values[minimum(first + k.lane, length - 1)]])
            return key, (first + k.lane < length) & self._qualifies(first, key, worst.value)

        with k.range(0, length, stretch) as start:
            found = k.constant(False, PRED)
            for offset in range(0, stretch, size):
                found |= candidate(start + offset)[1]
            with k.range(start, select(k.ballot(found) != 0, start + stretch, start), size) as first:
                key, contends = candidate(first)
                waiting = k.var(k.ballot(contends))
                with k.while_(lambda: waiting.value != 0):
                    lane = trailing_zeros(waiting.value).to(U32)
                    _insert(k, groups, k.shuffle(key, lane), first + lane)
                    worst.value = k.shuffle(groups[-1][0].value, (self.count - 1) % size)
                    still_contends = k.ballot(self._qualifies(first + lane + 1, key, worst.value))
                    waiting.value &= (waiting.value - 1) & still_contends
        for number, group in enumerate(groups):
            slot = k.lane + number * size
            with k.when(slot < self.count):
                write(slot, group[1].value)


def _insert(k: KernelBuilder, groups: list[Variables], key: Value, position: Value) -> None:
    """Slots with a key no higher stay, the next takes the newcomer, and the rest move down by one."""
    wrapped: list[Value] = []  # lane 0 gets the last slot of the group before

    def stays(slot: Value, held: Value) -> Value:
        return (slot < position) & (held <= key)

    for number, group in enumerate(groups):
        slot, own = k.lane + number * k.target.wave_size, group.values
        rotated = [shuffle_up(k, x, 1) for x in own]
        above = select_each(k.lane == 0, wrapped, rotated) if wrapped else rotated
        is_next = (slot == 0) | stays(slot - 1, above[0])
        group.values = select_each(stays(slot, own[0]), own, select_each(is_next, [key, position], above))
        wrapped = rotated
