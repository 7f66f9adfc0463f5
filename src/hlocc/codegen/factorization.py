"""The kernels that take LU and Cholesky through a matrix, panel by panel.

Every element loses its terms one by one and in order, whichever kernel takes them, so equal rows cancel exactly.
"""

import math

from hlocc.codegen import types
from hlocc.codegen.ordering.scaffold import BLOCK, Scaffold, Strip, i32, selected, split
from hlocc.codegen.source import LlvmSource
from hlocc.codegen.team import Team
from hlocc.codegen.triangular import factored, less_product, substitute
from hlocc.codegen.writer import Operand, Reg, Writer, integer, real
from hlocc.fusion.factorization import BlockRow, DiagonalBlock, Matrices, PivotedPanel, TrailingUpdate
from hlocc.fusion.ordering.rows import ceil_div
from hlocc.ir.dtypes import S32
from hlocc.passes.expand.linalg import PANEL
from hlocc.targets import Target

_TERMS_IN_FLIGHT = 8  # loads of a GPU's thread


def emit(
    kernel: PivotedPanel | DiagonalBlock | BlockRow | TrailingUpdate, name: str, target: Target
) -> LlvmSource:
    dtype = kernel.matrices.dtype
    if isinstance(kernel, PivotedPanel):
        writes = [dtype, S32, S32, *[dtype] * kernel.has_scratch]
        return _Panel(kernel, Scaffold(name, target, [S32], writes, shares_writes=True)).source()
    if isinstance(kernel, BlockRow):
        return _block_row(kernel, Scaffold(name, target, [S32] * (2 - kernel.is_cholesky), [dtype]))
    scaffold = Scaffold(name, target, [S32], [dtype])
    return _diagonal(kernel, scaffold) if isinstance(kernel, DiagonalBlock) else _update(kernel, scaffold)


def _corner(kernel: Scaffold, m: Matrices, matrix: Reg, row: Reg, column: Reg) -> Strip:
    """The column that starts at an element."""
    w = kernel.w
    line = w.binary("add", w.binary("mul", matrix, m.rows), w.resize(row, "i64"))
    place = w.binary("add", w.binary("mul", line, m.pitch), w.resize(column, "i64"))
    return kernel.writes[0].offset(place)._replace(stride=m.pitch)


def _vector_lanes(target: Target, m: Matrices, registers: int) -> int:
    return min((16 if target.is_gpu else registers * target.vector_bytes) // m.dtype.itemsize, PANEL)


def _diagonal(d: DiagonalBlock, kernel: Scaffold) -> LlvmSource:
    w, team = kernel.w, Team(kernel.w, BLOCK)

    def item(matrix: Reg) -> None:
        first = kernel.reads[0].load(0)
        block = _corner(kernel, d.matrices, matrix, first, first)
        upper, _ = factored(team, block.dtype, PANEL, lambda row, column: block.offset(column).load(row))

        def write(place: Reg, _: list[Reg]) -> None:
            row, column = split(w, place, PANEL)
            block.offset(column).store(row, upper(row, column))

        team.each(0, PANEL * PANEL, write)

    return kernel.for_each(d.matrices.batch, PANEL**3, item, BLOCK)


def _block_row(b: BlockRow, kernel: Scaffold) -> LlvmSource:
    w, m = kernel.w, b.matrices
    lanes = 0 if w.target.is_gpu else _vector_lanes(w.target, m, 2)
    groups = m.columns // (lanes or 1)

    def item(number: Reg) -> None:
        first, (matrix, group) = kernel.reads[0].load(0), split(w, number, groups)
        column = w.binary("mul", group, lanes or 1)
        own, block = (_corner(kernel, m, matrix, first, c) for c in (column, first))
        offset = w.binary("sub", column, first)

        def exchange(j: Reg, _: list[Reg]) -> None:
            pivots = kernel.reads[1].offset(w.binary("mul", matrix, m.rows)).offset(first)
            other = w.binary("sub", pivots.load(j), first)
            upper, lower = own.load(j, lanes), own.load(other, lanes)
            own.store(j, lower)
            own.store(other, upper)

        def entry(row: Reg, column: Reg) -> Reg:
            return block.offset(row).load(column) if b.is_cholesky else block.offset(column).load(row)

        if not b.is_cholesky:
            with w.when(w.binary("icmp uge", offset, PANEL)):
                w.loop(0, i32(PANEL), exchange)
        with w.when(w.binary("icmp sge", offset, PANEL)):
            height = 4 if lanes else 64 // m.dtype.itemsize
            substitute(w, entry, PANEL, not b.is_cholesky, own, own, lanes, height)

    return kernel.for_each(m.batch * groups, PANEL * PANEL * (lanes or 1) // 8, item, block=64)


def _update(u: TrailingUpdate, kernel: Scaffold) -> LlvmSource:
    """A GPU's thread takes one tile of sums. A CPU takes a column of them, which share their part of U."""
    w, m, is_gpu = kernel.w, u.matrices, kernel.w.target.is_gpu
    lanes, height = _vector_lanes(w.target, m, 2), 8 if is_gpu or w.target.registers >= 32 else 4
    rows, run = (height, lanes) if is_gpu else (PANEL, 1)
    down, across = m.rows // rows, m.columns // lanes

    def item(number: Reg) -> None:
        first, (line, group) = kernel.reads[0].load(0), split(w, number, across)
        matrix, band = split(w, line, down)
        top, column = w.binary("mul", band, rows), w.binary("mul", group, lanes)

        def tile(row: Reg, _: list[Reg]) -> None:
            own, upper = (_corner(kernel, m, matrix, r, column) for r in (row, first))
            lower = _corner(kernel, m, matrix, *((first, row) if u.is_cholesky else (row, first)))

            def factor(i: int, k: Reg, later: int) -> Reg:
                """L at row i and term k + later. A GPU loads its neighbours with it."""
                strip = lower.offset(i32(i - i % run)) if u.is_cholesky else lower.offset(k)
                place, lane = (w.binary("add", k, later), i % run) if u.is_cholesky else (i32(i), later)
                if (strip, place) not in loaded:
                    loaded[strip, place] = strip.load(place, run if is_gpu else 0, aligned=True)
                return w.lane(loaded[strip, place], lane)

            def terms(k: Reg, sums: list[Reg]) -> list[Reg]:
                for later in range(run):
                    right = upper.load(w.binary("add", k, later), lanes, aligned=True)
                    sums = [less_product(w, x, factor(i, k, later), right) for i, x in enumerate(sums)]
                return sums

            loaded: dict[tuple[Strip, Reg], Reg] = {}
            sums = w.loop(0, i32(PANEL), terms, [own.load(i, lanes, True) for i in range(height)], run)
            for i, total in enumerate(sums):
                own.store(i, total, aligned=True)

        beyond = w.binary("add", first, PANEL)
        leftmost = w.binary("and", top, -PANEL) if u.is_cholesky else beyond
        is_wanted = w.binary("and", w.binary("icmp uge", top, beyond), w.binary("icmp uge", column, leftmost))
        with w.when(is_wanted):
            w.loop(top, w.binary("add", top, rows), tile, step=height)

    return kernel.for_each(m.batch * down * across, rows * lanes, item)


class _Panel:
    """One team factors a panel in a transposed copy, column by column.

    A column takes what it owes the earlier ones only when its turn comes. The rows that are final lie in `top`.
    """

    def __init__(self, panel: PivotedPanel, kernel: Scaffold) -> None:
        self.panel, self.kernel, self.w = panel, kernel, kernel.w
        target, dtype = kernel.w.target, panel.matrices.dtype
        self.lanes = min(_vector_lanes(target, panel.matrices, 4), 8 if panel.rows <= PANEL else PANEL)
        waves = ceil_div(panel.rows, self.lanes * target.wave_size) if target.is_gpu else 1
        self.team = Team(self.w, min(target.wave_size << (waves - 1).bit_length(), 2 * BLOCK))
        self.element = types.register_type(dtype)

    def source(self) -> LlvmSource:
        panel, threads = self.panel, self.team.threads
        work = panel.rows * panel.width**2
        return self.kernel.for_each(panel.matrices.batch, work, self._factor, threads, block=threads)

    def _factor(self, matrix: Reg) -> None:
        w, panel, team, m = self.w, self.panel, self.team, self.panel.matrices
        self.first = first = self.kernel.reads[0].load(0)
        self.rows = w.binary("sub", panel.rows, first)
        steps = w.intrinsic("umin", w.binary("sub", panel.steps, first), panel.width)
        self.pivots, self.order = (
            x.offset(w.binary("mul", matrix, m.rows)).offset(first) for x in self.kernel.writes[1:3]
        )
        if panel.has_scratch:
            self.copy = self.kernel.writes[3].offset(w.binary("mul", matrix, panel.width * panel.height))
        else:
            self.copy = Strip(w, team.array(self.element, panel.width * panel.height), m.dtype)
        self.top = Strip(w, team.array(self.element, panel.width**2), m.dtype, panel.width)
        block = _corner(self.kernel, m, matrix, first, first)
        run = math.gcd(m.pitch, panel.width, 16 // m.dtype.itemsize)

        def fetch(row: Reg, _: list[Reg]) -> None:
            source = w.intrinsic("umin", row, w.binary("sub", self.rows, 1))
            pieces = [block.offset(i32(c)).load(source, run, True) for c in range(0, panel.width, run)]
            for c in range(panel.width):
                self._column(c).store(row, w.lane(pieces[c // run], c % run))

        def write_lower(row: Reg, _: list[Reg]) -> None:
            values = [self._column(c).load(row) for c in range(panel.width)]
            for c in range(0, panel.width, run):
                block.offset(i32(c)).store(row, w.vector(values[c : c + run]), aligned=True)

        def write_top(place: Reg, _: list[Reg]) -> None:
            row, column = split(w, place, panel.width)
            block.offset(column).store(row, self.top.offset(column).load(row))

        team.each(0, w.binary("and", w.binary("add", self.rows, self.lanes - 1), -self.lanes), fetch)
        team.meet()
        w.loop(0, steps, lambda j, _: self._eliminate(j))
        team.each(steps, self.rows, write_lower)
        team.each(0, w.binary("mul", steps, panel.width), write_top)

    def _column(self, column: Operand) -> Strip:
        start = column if isinstance(column, Reg) else i32(int(column))
        return self.copy.offset(self.w.binary("mul", start, self.panel.height))

    def _eliminate(self, j: Reg) -> None:
        w, team, top, own = self.w, self.team, self.top, self._column(j)
        best = self._update_and_choose(j)

        def exchange(column: Reg, _: list[Reg]) -> None:
            strip = self._column(column)
            top.offset(column).store(j, strip.load(best))
            strip.store(best, strip.load(j))

        def finish_row(column: Reg, _: list[Reg]) -> None:
            def term(k: Reg, rest: list[Reg]) -> list[Reg]:
                return [less_product(w, rest[0], top.offset(k).load(j), top.offset(column).load(k))]

            top.offset(column).store(j, w.loop(0, j, term, [top.offset(column).load(j)])[0])

        def scale(row: Reg, _: list[Reg]) -> None:
            own.store(row, w.binary("fdiv", own.load(row, self.lanes, True), divisor), aligned=True)

        team.each(0, self.panel.width, exchange)
        with w.when(team.is_first()):
            self.pivots.store(j, w.binary("add", best, self.first))
            upper, lower = self.order.load(j), self.order.load(best)
            self.order.store(j, lower)
            self.order.store(best, upper)
        team.meet()
        pivot = top.offset(j).load(j)
        divisor = w.select(w.binary("fcmp oeq", pivot, 0), 1, pivot)
        team.each(0, self.rows, scale, step=self.lanes)
        team.each(w.binary("add", j, 1), self.panel.width, finish_row)
        team.meet()

    def _update_and_choose(self, j: Reg) -> Reg:
        """Brings a column up to date, and gives the first row whose element is largest, or a NaN."""
        w, lanes, own = self.w, self.lanes, self._column(j)
        group = _TERMS_IN_FLIGHT if self.team.gpu else 1

        def sweep(row: Reg, leader: list[Reg]) -> list[Reg]:
            def terms(first: Reg, state: list[Reg]) -> list[Reg]:
                [rest] = state
                for wanted in (w.binary("add", first, n) for n in range(group)):
                    k = w.intrinsic("umin", wanted, w.binary("sub", j, 1)) if group > 1 else wanted
                    less = less_product(
                        w, rest, self.top.offset(j).load(k), self._column(k).load(row, lanes, True)
                    )
                    rest = w.select(w.binary("icmp ult", wanted, j), less, rest) if group > 1 else less
                return [rest]

            [value] = w.loop(0, j, terms, [own.load(row, lanes, True)], group)
            own.store(row, value, aligned=True)
            rows = w.binary("add", w.vector([i32(lane) for lane in range(lanes)]), row)
            size = w.select(w.binary("fcmp uno", value, value), math.inf, w.intrinsic("fabs", value))
            counts = w.binary("icmp ult", w.binary("sub", rows, j), w.binary("sub", self.rows, j))
            wins = w.binary("and", counts, w.binary("fcmp ogt", size, leader[0]))
            return selected(w, wins, [size, rows], leader)

        nobody = [w.spread(x, lanes) for x in (real(-1, self.element), integer(0, "i32"))]
        leader = self.team.each(0, self.rows, sweep, nobody, lanes)
        while (half := leader[0].lanes // 2) > 0:
            leader = _better(w, *([w.shuffle(x, range(n, n + half)) for x in leader] for n in (0, half)))
        return self._across_threads([w.lane(x, 0) for x in leader])[1]

    def _across_threads(self, leader: list[Reg]) -> list[Reg]:
        if not (w := self.team.gpu):
            return leader
        wave, waves = w.target.wave_size, self.team.threads // w.target.wave_size

        def folded(leader: list[Reg], count: int) -> list[Reg]:
            for bit in range(count.bit_length() - 1):
                leader = _better(w, leader, [w.shuffle_xor(x, 1 << bit) for x in leader])
            return leader

        leader = folded(leader, wave)
        slots = [w.shared_array(x.element, waves) for x in leader]
        with w.when(w.binary("icmp eq", w.lane_id(), 0)):
            for x, array in zip(leader, slots):
                w.spill(x, array, w.binary("udiv", w.thread_id(), wave))
        w.barrier()
        slot = w.binary("and", w.thread_id(), waves - 1)
        return folded([w.fill(array, slot, x.element) for x, array in zip(leader, slots)], waves)


def _better(w: Writer, one: list[Reg], other: list[Reg]) -> list[Reg]:
    """Each is a size and a row."""
    is_earlier = w.binary(
        "and", w.binary("fcmp oeq", other[0], one[0]), w.binary("icmp ult", other[1], one[1])
    )
    return selected(w, w.binary("or", w.binary("fcmp ogt", other[0], one[0]), is_earlier), other, one)
