"""Scan kernels. A chunk is walked in steps of one element, one SIMD vector or one wave."""

from collections.abc import Callable, Sequence

from hlocc.codegen.gpu import GpuWriter
from hlocc.codegen.ordering.scaffold import Scaffold, Strip, selected
from hlocc.codegen.ordering.waves import from_below, wave_scan
from hlocc.codegen.scalar_ops import apply_function
from hlocc.codegen.writer import Reg
from hlocc.dsl.source import LlvmSource
from hlocc.intmath import ceil_div
from hlocc.kernels.scan.steps import CPU_LANES, RUN, Scan, is_wide
from hlocc.targets import Target

Advance = Callable[[Reg, list[Reg]], list[Reg]]  # from a position and the total before it, to the next total
_LOADS_IN_FLIGHT = 8


def emit(scan: Scan, name: str, target: Target) -> LlvmSource:
    rows = scan.rows
    if scan.totals:
        kernel = Scaffold(name, target, scan.types, scan.total_types)
    else:
        before = scan.total_types if scan.chunks > 1 else ()
        kernel = Scaffold(name, target, (*scan.types, *scan.initial_types, *before), scan.types)
    w, chunks = kernel.w, scan.chunks - scan.totals
    # On a CPU, neighbouring rows go together as the lanes of a vector.
    width = 1 if target.is_gpu else min(1 << rows.inner.bit_length() - 1, 2 * CPU_LANES)
    groups = ceil_div(rows.inner, width)

    def item(number: Reg) -> None:
        # The last vector overlaps the one before it, and writes the same results again.
        column = w.intrinsic(
            "umin", w.binary("mul", w.binary("urem", number, groups), width), rows.inner - width
        )
        rest = w.binary("udiv", number, groups)
        row = w.binary("add", w.binary("mul", w.binary("udiv", rest, chunks), rows.inner), column)
        _Chunk(kernel, scan, row, w.binary("urem", rest, chunks), width if width > 1 else 0).run()

    threads = target.wave_size if is_wide(rows) else 1
    return kernel.for_each(rows.outer * chunks * groups, scan.chunk * width, item, threads)


class _Chunk:
    """Positions count in the direction of the scan."""

    def __init__(self, kernel: Scaffold, scan: Scan, row: Reg, number: Reg, lanes: int) -> None:
        self.kernel, self.w, self.scan = kernel, kernel.w, scan
        self.row, self.number, self.lanes = row, number, lanes
        self.sources = [strip.row(scan.rows, row) for strip in kernel.reads[: len(scan.types)]]
        self.results = [] if scan.totals else [strip.row(scan.rows, row) for strip in kernel.writes]

    def run(self) -> None:
        w, scan = self.w, self.scan
        self.begin = w.binary("mul", self.number, scan.chunk)
        end = w.intrinsic("umin", w.binary("add", self.begin, scan.chunk), scan.rows.length)
        # A chunk's total starts from its first element, so any value of the right type will do.
        total = self._load(self.begin) if scan.totals else self._total_before()
        steps: list[tuple[int, Advance]] = [(1, self._element)]
        if is_wide(scan.rows) and isinstance(w, GpuWriter):
            steps = [(RUN * w.target.wave_size, self._wave)]
        elif is_wide(scan.rows):
            steps.insert(0, (CPU_LANES, self._vector))
        elif w.target.is_gpu:
            steps.insert(0, (_LOADS_IN_FLIGHT, self._elements))
        position = self.begin
        for size, advance in steps[:-1]:
            stop = w.binary("add", position, w.binary("and", w.binary("sub", end, position), -size))
            total, position = w.loop(position, stop, advance, total, size), stop
        total = w.loop(position, end, steps[-1][1], total, steps[-1][0])
        for strip, value in zip(self.kernel.writes if scan.totals else (), total):
            strip.row(scan.total_rows, self.row).store(self.number, value)

    def _total_before(self) -> list[Reg]:
        w, count = self.w, len(self.sources)
        initial = [w.spread(strip.load(0), self.lanes) for strip in self.kernel.reads[count : 2 * count]]
        if self.scan.chunks == 1:
            return initial
        previous = w.intrinsic("usub.sat", self.number, 1)
        totals = [
            s.row(self.scan.total_rows, self.row).load(previous, self.lanes)
            for s in self.kernel.reads[-count:]
        ]
        return selected(w, w.binary("icmp eq", self.number, 0), initial, totals)

    def _combine(self, earlier: Sequence[Reg], later: Sequence[Reg]) -> list[Reg]:
        results = apply_function(self.w, self.scan.combiner, [*earlier, *later])
        return [self.w.spread(result, later[0].lanes) for result in results]

    def _continued(self, position: Reg, total: Sequence[Reg], values: Sequence[Reg]) -> list[Reg]:
        sums = self._combine(total, values)
        if not self.scan.totals:
            return sums
        return selected(self.w, self.w.binary("icmp eq", position, self.begin), values, sums)

    # Memory. A `run` is that many neighbours along the row.

    def _place(self, position: Reg, run: int) -> Reg:
        return (
            self.w.binary("sub", self.scan.rows.length - (run or 1), position)
            if self.scan.reverse
            else position
        )

    def _oriented(self, value: Reg, run: int) -> Reg:
        return self.w.shuffle(value, range(run)[::-1]) if run and self.scan.reverse else value

    def _load(self, position: Reg, run: int = 0, aligned: bool = False) -> list[Reg]:
        place = self._place(position, run)
        return [self._oriented(strip.load(place, run or self.lanes, aligned), run) for strip in self.sources]

    def _store(self, position: Reg, values: Sequence[Reg], run: int = 0, aligned: bool = False) -> None:
        strip: Strip
        for strip, value in zip(self.results, values):
            strip.store(self._place(position, run), self._oriented(value, run), aligned)

    # The steps

    def _element(self, position: Reg, total: list[Reg]) -> list[Reg]:
        total = self._continued(position, total, self._load(position))
        self._store(position, total)
        return total

    def _elements(self, first: Reg, total: list[Reg]) -> list[Reg]:
        positions = [self.w.binary("add", first, n) for n in range(_LOADS_IN_FLIGHT)]
        for position, values in [(position, self._load(position)) for position in positions]:
            total = self._continued(position, total, values)
            self._store(position, total)
        return total

    def _vector(self, position: Reg, total: list[Reg]) -> list[Reg]:
        w, values, lanes = self.w, self._load(position, CPU_LANES), range(CPU_LANES)
        # Each step joins pairs of scanned runs: the upper one takes the last element of the lower.
        for run in (1 << step for step in range(CPU_LANES.bit_length() - 1)):
            lower = [w.shuffle(x, [lane // (2 * run) * 2 * run + run - 1 for lane in lanes]) for x in values]
            picks = [lane + CPU_LANES * bool(lane & run) for lane in lanes]
            values = [w.shuffle(x, picks, joined) for x, joined in zip(values, self._combine(lower, values))]
        if self.results:
            self._store(position, self._combine([w.spread(x, CPU_LANES) for x in total], values), CPU_LANES)
        return self._continued(position, total, [w.lane(x, CPU_LANES - 1) for x in values])

    def _wave(self, start: Reg, total: list[Reg]) -> list[Reg]:
        """Lanes past the row's end repeat its last elements, which only later positions would see."""
        w, length = self.kernel.gpu, self.scan.rows.length
        first = w.binary("add", start, w.resize(w.binary("mul", w.lane_id(), RUN), "i64"))
        positions = [w.binary("add", first, n) for n in range(RUN)]
        is_aligned = length % RUN == 0
        if is_aligned:
            vectors = self._load(w.intrinsic("umin", first, length - RUN), RUN, aligned=True)
            own = [[w.lane(vector, n) for vector in vectors] for n in range(RUN)]
        else:
            own = [self._load(w.intrinsic("umin", position, length - 1)) for position in positions]
        for n in range(1, RUN):
            own[n] = self._combine(own[n - 1], own[n])
        through = self._continued(start, total, wave_scan(w, own[-1], self._combine))
        if self.results:
            before = selected(
                w, w.binary("icmp eq", w.lane_id(), 0), total, [from_below(w, x, 1) for x in through]
            )
            own = [self._combine(before, values) for values in own]
            if is_aligned:
                with w.when(w.binary("icmp ult", first, length)):
                    self._store(first, [w.vector(parts) for parts in zip(*own)], RUN, aligned=True)
            else:
                for position, values in zip(positions, own):
                    with w.when(w.binary("icmp ult", position, length)):
                        self._store(position, values)
        return [w.from_lane(x, Reg(str(w.target.wave_size - 1), "i32")) for x in through]
