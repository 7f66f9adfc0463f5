"""Selecting the k lowest keys of a chunk. They are kept in order: on the stack, or across a wave's lanes.

While fewer than k elements have been seen, the slots from that count on are empty, whatever they hold.
"""

from hlocc.codegen.ordering.scaffold import Scaffold, i32, key_bits, key_type, repeat_while, selected, split
from hlocc.codegen.ordering.waves import ballot, from_below
from hlocc.codegen.writer import Reg, integer
from hlocc.dsl.source import LlvmSource
from hlocc.intmath import ceil_div
from hlocc.ir import dtypes
from hlocc.kernels.sort.topk_steps import Select
from hlocc.targets import Target

_CPU_LANES = 16
_LOADS_IN_FLIGHT = 8


def emit(select: Select, name: str, target: Target) -> LlvmSource:
    pair = (select.key.dtype, dtypes.S32)
    kernel = Scaffold(name, target, pair[: 1 + select.has_indices], pair)

    def item(number: Reg) -> None:
        chunk = _Chunk(kernel, select, number)
        (chunk.select_in_wave if target.is_gpu else chunk.select_on_stack)()

    return kernel.for_each(select.rows.outer * select.chunks, select.chunk, item, target.wave_size)


class _Chunk:
    def __init__(self, kernel: Scaffold, select: Select, item: Reg) -> None:
        w = self.w = kernel.w
        self.kernel, self.select, self.k = kernel, select, select.k
        row, number = split(w, item, select.chunks)
        self.start = w.binary("mul", number, select.chunk)
        self.sources = [strip.row(select.rows, row).offset(self.start) for strip in kernel.reads]
        self.results = [strip.offset(w.binary("mul", item, select.k)) for strip in kernel.writes]
        is_last = w.binary("icmp eq", number, select.chunks - 1)
        self.length = w.select(is_last, w.binary("sub", select.rows.length, self.start), select.chunk)

    def _key(self, position: Reg, lanes: int = 0) -> Reg:
        return key_bits(self.w, self.select.key, [self.sources[0].load_raw(position, lanes)])

    def _qualifies(self, seen: Reg, key: Reg, worst: Reg) -> Reg:
        w = self.w
        return w.binary("or", w.binary("icmp ult", seen, self.k), w.binary("icmp ult", key, worst))

    def _write(self, slot: Reg, position: Reg) -> None:
        index = (
            self.sources[1].load(position)
            if self.select.has_indices
            else self.w.binary("add", self.start, position)
        )
        self.results[0].store_raw(slot, self.sources[0].load_raw(position))
        self.results[1].store(slot, index)

    def select_on_stack(self) -> None:
        w, element = self.w, key_type(self.select.key)
        # Slot 0 holds the lowest key, which stops every insertion.
        keys, positions = w.stack_array(element, self.k + 1), w.stack_array("i32", self.k + 1)
        for slot in (0, self.k):
            w.spill(integer(0, element), keys, slot)

        def consider(position: Reg, _: list[Reg]) -> None:
            key = self._key(position)

            def move_down(state: list[Reg]) -> list[Reg]:
                for array, held in ((keys, element), (positions, "i32")):
                    w.spill(w.fill(array, state[0], held), array, w.binary("add", state[0], 1))
                return [w.binary("sub", state[0], 1)]

            with w.when(self._qualifies(position, key, w.fill(keys, self.k, element))):
                last = w.intrinsic("umin", position, self.k - 1)
                [above] = repeat_while(
                    w, [last], lambda s: w.binary("icmp ult", key, w.fill(keys, s[0], element)), move_down
                )
                w.spill(key, keys, w.binary("add", above, 1))
                w.spill(position, positions, w.binary("add", above, 1))

        def screen(first: Reg, _: list[Reg]) -> None:
            better = w.binary("icmp ult", self._key(first, _CPU_LANES), w.fill(keys, self.k, element))
            mask = w.pure(f"bitcast {better} to i{_CPU_LANES}", f"i{_CPU_LANES}")
            with w.when(w.binary("or", w.binary("icmp ne", mask, 0), w.binary("icmp ult", first, self.k))):
                w.loop(first, w.binary("add", first, _CPU_LANES), consider)

        rest = w.binary("and", self.length, -_CPU_LANES)
        w.loop(0, rest, screen, step=_CPU_LANES)
        w.loop(rest, self.length, consider)
        w.loop(
            0,
            i32(self.k),
            lambda slot, _: self._write(slot, w.fill(positions, w.binary("add", slot, 1), "i32")),
        )

    def select_in_wave(self) -> None:
        """The state is the worst key kept, then this lane's key and position for each group of slots."""
        w = self.kernel.gpu
        size, blank = w.target.wave_size, integer(0, key_type(self.select.key))
        slots = [w.binary("add", w.lane_id(), group * size) for group in range(ceil_div(self.k, size))]

        def candidate(first: Reg, worst: Reg) -> tuple[Reg, Reg]:
            """This lane's key, and whether it may be kept."""
            position = w.binary("add", first, w.lane_id())
            key = self._key(w.intrinsic("umin", position, w.binary("sub", self.length, 1)))
            return key, w.binary(
                "and", w.binary("icmp ult", position, self.length), self._qualifies(first, key, worst)
            )

        def consider(first: Reg, state: list[Reg]) -> list[Reg]:
            key, contends = candidate(first, state[0])

            def insert_lowest_lane(state: list[Reg]) -> list[Reg]:
                waiting = state[0]
                lowest = w.call(
                    f"llvm.cttz.{waiting.element}", waiting.element, 0, waiting, Reg("true", "i1")
                )
                lane = w.resize(lowest, "i32")
                position = w.binary("add", first, lane)
                kept = self._inserted(slots, state[2:], w.from_lane(key, lane), position)
                worst = w.from_lane(kept[-2], i32((self.k - 1) % size))
                others = w.binary("and", waiting, w.binary("sub", waiting, 1))
                still = ballot(w, self._qualifies(w.binary("add", position, 1), key, worst))
                return [w.binary("and", others, still), worst, *kept]

            state = [ballot(w, contends), *state]
            return repeat_while(w, state, lambda s: w.binary("icmp ne", s[0], 0), insert_lowest_lane)[1:]

        def screen(first: Reg, state: list[Reg]) -> list[Reg]:
            found = Reg("false", "i1")
            for n in range(loads):
                found = w.binary("or", found, candidate(w.binary("add", first, n * size), state[0])[1])
            end = w.select(
                w.binary("icmp ne", ballot(w, found), 0), w.binary("add", first, loads * size), first
            )
            return w.loop(first, end, consider, state, size)

        loads = min(_LOADS_IN_FLIGHT, ceil_div(self.select.chunk, size))
        state = w.loop(0, self.length, screen, [blank, *[blank, i32(0)] * len(slots)], loads * size)
        for slot, position in zip(slots, state[2::2]):
            with w.when(w.binary("icmp ult", slot, self.k)):
                self._write(slot, position)

    def _inserted(self, slots: list[Reg], kept: list[Reg], key: Reg, position: Reg) -> list[Reg]:
        """Slots with a key no higher stay, the next takes the newcomer, and the rest move down by one."""
        w, result = self.kernel.gpu, []
        wrapped: list[Reg] = []  # lane 0 gets the last slot of the group before

        def stays(slot: Reg, held: Reg) -> Reg:
            return w.binary("and", w.binary("icmp ult", slot, position), w.binary("icmp ule", held, key))

        for group, slot in enumerate(slots):
            own = kept[2 * group : 2 * group + 2]
            rotated = [from_below(w, x, 1) for x in own]
            above = selected(w, w.binary("icmp eq", w.lane_id(), 0), wrapped, rotated) if group else rotated
            is_next = w.binary("or", w.binary("icmp eq", slot, 0), stays(w.binary("sub", slot, 1), above[0]))
            result += selected(w, stays(slot, own[0]), own, selected(w, is_next, [key, position], above))
            wrapped = rotated
        return result
