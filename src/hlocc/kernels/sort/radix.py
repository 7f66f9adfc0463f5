"""The two kernels of a radix sort's pass: counting digits, and moving elements to their digit's place."""

from collections.abc import Sequence

from hlocc.codegen import types
from hlocc.codegen.ordering.scaffold import BLOCK, Scaffold, i32, key_bits, split
from hlocc.codegen.ordering.waves import ballot, wave_barrier, wave_scan
from hlocc.codegen.writer import Reg, integer
from hlocc.dsl.source import LlvmSource
from hlocc.ir import dtypes
from hlocc.kernels.sort.radix_steps import DIGIT_BITS, DIGITS, TILE, RadixPass
from hlocc.targets import Target

_ITEMS = TILE // BLOCK  # of a tile, for each thread
_CPU_LANES = 8


def emit(description: RadixPass, name: str, target: Target) -> LlvmSource:
    operands = description.types
    if description.counts:
        kernel = Scaffold(name, target, (*operands, dtypes.S32), [dtypes.S32])
    else:
        kernel = Scaffold(name, target, (*operands, dtypes.S32, dtypes.S32), operands)

    def item(number: Reg) -> None:
        chunk = (_GpuChunk if target.is_gpu else _CpuChunk)(kernel, description, number)
        (chunk.count if description.counts else chunk.move)()

    return kernel.for_each(description.rows.number * description.chunks, description.chunk, item, BLOCK)


class _Chunk:
    def __init__(self, kernel: Scaffold, description: RadixPass, item: Reg) -> None:
        w, rows, count = kernel.w, description.rows, len(description.types)
        self.kernel, self.w, self.description = kernel, w, description
        row, self.number = split(w, item, description.chunks)
        self.sources = [strip.row(rows, row) for strip in kernel.reads[:count]]
        self.results = [] if description.counts else [strip.row(rows, row) for strip in kernel.writes]
        self.shift = kernel.reads[count].load(0)
        table = kernel.writes[0] if description.counts else kernel.reads[-1]
        self.table = table.offset(w.binary("mul", row, description.chunks * DIGITS))
        self.begin = w.binary("mul", self.number, description.chunk)
        self.end = w.intrinsic("umin", w.binary("add", self.begin, description.chunk), rows.length)

    def digit(self, raw: Sequence[Reg]) -> Reg:
        w, bits = self.w, key_bits(self.w, self.description.key, raw)
        shifted = w.binary("lshr", bits, w.resize(self.shift, bits.element))
        return w.binary("and", w.resize(shifted, "i32"), DIGITS - 1)

    def entry(self, chunk: Reg, digit: Reg) -> Reg:
        return self.w.binary("add", self.w.binary("mul", chunk, DIGITS), digit)

    def occurrences(self, digit: Reg) -> list[Reg]:
        """Of a digit: in the chunks before this one, and in the whole row."""
        w, chunks = self.w, self.description.chunks
        if self.description.takes_scanned_counts:
            before = self.table.load(self.entry(w.intrinsic("usub.sat", self.number, 1), digit))
            total = self.table.load(self.entry(i32(chunks - 1), digit))
            return [w.select(w.binary("icmp eq", self.number, 0), 0, before), total]

        def add(chunk: Reg, sums: list[Reg]) -> list[Reg]:
            count = self.table.load(self.entry(chunk, digit))
            earlier = w.select(w.binary("icmp ult", chunk, self.number), count, 0)
            return [w.binary("add", sums[0], earlier), w.binary("add", sums[1], count)]

        return w.loop(0, i32(chunks), add, [i32(0), i32(0)])


class _CpuChunk(_Chunk):
    def count(self) -> None:
        w = self.w
        counters = w.stack_array("i32", DIGITS)
        w.loop(0, i32(DIGITS), lambda digit, _: w.spill(i32(0), counters, digit))
        self._tally(counters)

        def publish(digit: Reg, _: list[Reg]) -> None:
            self.table.store(self.entry(self.number, digit), w.fill(counters, digit, "i32"))

        w.loop(0, i32(DIGITS), publish)

    def move(self) -> None:
        w = self.w
        cursors = w.stack_array("i32", DIGITS)

        def place(digit: Reg, lower: list[Reg]) -> list[Reg]:
            before, total = self.occurrences(digit)
            w.spill(w.binary("add", lower[0], before), cursors, digit)
            return [w.binary("add", lower[0], total)]

        w.loop(0, i32(DIGITS), place, [i32(0)])
        self._tally(cursors)

    def _tally(self, counters: Reg) -> None:
        """Advances each element's counter, after moving the element there if there are results."""
        w = self.w

        def visit(first: Reg, lanes: int) -> None:
            digits = self.digit([strip.load_raw(first, lanes) for strip in self.sources])
            for lane in range(lanes or 1):
                digit = w.lane(digits, lane)
                place = w.fill(counters, digit, "i32")
                w.spill(w.binary("add", place, 1), counters, digit)
                for source, result in zip(self.sources, self.results):
                    result.store_raw(place, source.load_raw(w.binary("add", first, lane)))

        rest = self.begin
        if self.description.rows.inner == 1:
            rest = w.binary("and", self.end, -_CPU_LANES)
            w.loop(self.begin, rest, lambda first, _: visit(first, _CPU_LANES), step=_CPU_LANES)
        w.loop(rest, self.end, lambda position, _: visit(position, 0))


class _GpuChunk(_Chunk):
    """A block takes a tile at a time, and each of its waves a stretch of the tile. Thread d looks after digit d."""

    def __init__(self, kernel: Scaffold, description: RadixPass, item: Reg) -> None:
        super().__init__(kernel, description, item)
        w = self.gpu = kernel.gpu
        self.thread, self.waves = w.thread_id(), BLOCK // w.target.wave_size
        self.wave = w.binary("udiv", self.thread, w.target.wave_size)

    def _read_tile(self, start: Reg, past_end: int) -> tuple[list[list[Reg]], list[Reg]]:
        """This thread's elements and their digits. Those past the row's end have the digit `past_end`."""
        w, size, length = self.gpu, self.gpu.target.wave_size, self.description.rows.length
        first = w.binary(
            "add", w.binary("add", start, w.binary("mul", self.wave, _ITEMS * size)), w.lane_id()
        )
        positions = [w.binary("add", first, n * size) for n in range(_ITEMS)]
        elements = [[s.load_raw(w.intrinsic("umin", p, length - 1)) for s in self.sources] for p in positions]
        digits = [
            w.select(w.binary("icmp ult", p, length), self.digit(raw), past_end)
            for p, raw in zip(positions, elements)
        ]
        return elements, digits

    def count(self) -> None:
        w = self.gpu
        counters, scope = w.shared_array("i32", DIGITS + 1), "workgroup" if w.is_amd else "block"
        w.spill(i32(0), counters, self.thread)
        with w.when(w.binary("icmp eq", self.thread, 0)):
            w.spill(i32(0), counters, DIGITS)
        w.barrier()

        def tile(start: Reg, _: list[Reg]) -> None:
            for digit in self._read_tile(start, DIGITS)[1]:
                w.effect(
                    f'atomicrmw add {w.address(counters, "i32", digit)}, i32 1 syncscope("{scope}") monotonic',
                    "i32",
                )

        w.loop(self.begin, self.end, tile, step=TILE)
        w.barrier()
        self.table.store(self.entry(self.number, self.thread), w.fill(counters, self.thread, "i32"))

    def move(self) -> None:
        w = self.gpu
        self.counters = w.shared_array("i32", self.waves * DIGITS)  # by wave and digit
        self.displacements = w.shared_array(
            "i32", DIGITS
        )  # from a place in the sorted tile to one in the row
        self.sorted_digits = w.shared_array("i8", TILE)
        self.staging = w.shared_array("i8", TILE * max(dtype.itemsize for dtype in self.description.types))
        before, total = self.occurrences(self.thread)
        cursor = w.binary("add", self._sum_below(total), before)
        w.loop(self.begin, self.end, lambda start, state: [self._move_tile(start, state[0])], [cursor], TILE)

    def _sum_below(self, value: Reg) -> Reg:
        """The sum of the values of all threads below this one."""
        w = self.gpu
        totals = w.shared_array("i32", self.waves)
        [through] = wave_scan(w, [value], lambda x, y: [w.binary("add", x[0], y[0])])
        with w.when(w.binary("icmp eq", w.lane_id(), w.target.wave_size - 1)):
            w.spill(through, totals, self.wave)
        w.barrier()
        below = w.binary("sub", through, value)
        for wave in range(self.waves - 1):
            earlier = w.select(w.binary("icmp ugt", self.wave, wave), w.fill(totals, wave, "i32"), 0)
            below = w.binary("add", below, earlier)
        return below

    def _rank(self, digit: Reg) -> Reg:
        """How many elements of this wave's stretch have had this digit before this one."""
        w, mask = self.gpu, f"i{self.gpu.target.wave_size}"
        peers = integer(-1, mask)
        for bit in range(DIGIT_BITS):
            is_set = w.binary("icmp ne", w.binary("and", digit, 1 << bit), 0)
            voters = ballot(w, is_set)
            peers = w.binary("and", peers, w.select(is_set, voters, w.binary("xor", voters, -1)))
        lanes_below = w.binary("sub", w.binary("shl", 1, w.resize(w.lane_id(), mask)), 1)
        below, count = (
            w.resize(w.intrinsic("ctpop", x), "i32") for x in (w.binary("and", peers, lanes_below), peers)
        )
        counter = self.entry(self.wave, digit)
        seen = w.fill(self.counters, counter, "i32")
        wave_barrier(w)
        with w.when(w.binary("icmp eq", below, 0)):
            w.spill(w.binary("add", seen, count), self.counters, counter)
        wave_barrier(w)
        return w.binary("add", seen, below)

    def _move_tile(self, start: Reg, cursor: Reg) -> Reg:
        """Sorts a tile in LDS, so that each digit's elements are written together. Returns the next cursor."""
        w = self.gpu
        elements, digits = self._read_tile(start, DIGITS - 1)  # so that they stay last
        own_counters = [self.entry(i32(wave), self.thread) for wave in range(self.waves)]
        for counter in own_counters:
            w.spill(i32(0), self.counters, counter)
        w.barrier()

        def rank_first(_: Reg, queue: list[Reg]) -> list[Reg]:
            """The queue turns through registers, so the loop need not be unrolled. A rank goes above its digit."""
            return [*queue[1:], w.binary("or", w.binary("shl", self._rank(queue[0]), DIGIT_BITS), queue[0])]

        ranked = w.loop(0, i32(_ITEMS), rank_first, digits)
        w.barrier()
        offsets = [i32(0)]
        for counter in own_counters:
            offsets.append(w.binary("add", offsets[-1], w.fill(self.counters, counter, "i32")))
        first = self._sum_below(offsets[-1])
        for counter, offset in zip(own_counters, offsets):
            w.spill(w.binary("add", first, offset), self.counters, counter)
        w.spill(w.binary("sub", cursor, first), self.displacements, self.thread)
        w.barrier()
        slots = []
        for both in ranked:
            digit, rank = w.binary("and", both, DIGITS - 1), w.binary("lshr", both, DIGIT_BITS)
            slots.append(w.binary("add", w.fill(self.counters, self.entry(self.wave, digit), "i32"), rank))
            w.spill(w.resize(digit, "i8"), self.sorted_digits, slots[-1])
        for operand in range(len(self.results)):
            if operand:
                w.barrier()
            for slot, raw in zip(slots, elements):
                w.spill(raw[operand], self.staging, slot)
            w.barrier()
            self._write_staged(operand, w.binary("sub", self.end, start))
        return w.binary("add", cursor, offsets[-1])

    def _write_staged(self, operand: int, remaining: Reg) -> None:
        w, result = self.gpu, self.results[operand]

        def write(slot: Reg, _: list[Reg]) -> None:
            digit = w.resize(w.fill(self.sorted_digits, slot, "i8"), "i32")
            place = w.binary("add", w.fill(self.displacements, digit, "i32"), slot)
            result.store_raw(place, w.fill(self.staging, slot, types.memory_type(result.dtype)))

        w.loop(self.thread, w.intrinsic("umin", remaining, TILE), write, step=BLOCK)
