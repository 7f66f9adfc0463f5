"""Kernels for triangular matrices. What the threads of a GPU share out, a CPU takes as the lanes of a vector."""

import math
from collections.abc import Callable
from functools import partial

from hlocc.codegen import types
from hlocc.codegen.ordering.scaffold import BLOCK, Scaffold, Strip, i32, split
from hlocc.codegen.source import LlvmSource
from hlocc.codegen.team import Team
from hlocc.codegen.writer import Operand, Reg, Writer, integer
from hlocc.fusion.ordering.rows import ceil_div
from hlocc.fusion.triangular import Cholesky, Substitution
from hlocc.ir import DType
from hlocc.passes.expand.linalg import PANEL, SOLVED_BYTES_IN_LDS
from hlocc.targets import Target

_CPU_LANES = 8
_ROWS_IN_REGISTERS = 8

Entry = Callable[[Reg, Reg], Reg]  # of a matrix, by row and column


def emit(description: Cholesky | Substitution, name: str, target: Target) -> LlvmSource:
    dtype = description.dtype
    if isinstance(description, Cholesky):
        return _cholesky(description, Scaffold(name, target, [dtype], [dtype]))
    kernel = Scaffold(name, target, [dtype] * 2, [dtype])
    return (_by_panels if description.by_panels else _substitution)(description, kernel)


def less_product(w: Writer, total: Reg, x: Reg, y: Reg) -> Reg:
    return w.intrinsic("fmuladd", w.pure(f"fneg {x}", x.element, x.lanes), y, total)


def factored(team: Team, dtype: DType, n: int, entry: Entry) -> tuple[Entry, Reg]:
    """The upper Cholesky factor of an upper triangle, and whether that is positive definite.

    A step takes multiples of its row from those below. Rows are scaled only when they are read, so one barrier serves.
    """
    w, element = team.w, types.register_type(dtype)
    lanes = 0 if team.gpu else _CPU_LANES
    pitch = n | 1 if team.gpu else ceil_div(n, lanes) * lanes  # an odd one spreads a column over LDS's banks
    copy, roots = team.array(element, n * pitch), team.array(element, n)

    def at(row: Reg, column: Operand) -> Reg:
        return w.binary("add", w.binary("mul", row, pitch), column)

    def fetch(place: Reg, _: list[Reg]) -> None:
        row, column = split(w, place, pitch)
        w.spill(entry(row, w.intrinsic("umin", w.intrinsic("umax", column, row), n - 1)), copy, place)

    def step(j: Reg, sound: list[Reg]) -> list[Reg]:
        pivot, following = w.fill(copy, at(j, j), element), w.binary("add", j, 1)

        def eliminate(row: Reg, column: Reg, factor: Reg) -> None:
            own, above = (w.fill(copy, at(i, column), element, lanes) for i in (row, j))
            w.spill(less_product(w, own, factor, above), copy, at(row, column))

        def factor_of(row: Reg) -> Reg:
            return w.binary("fdiv", w.fill(copy, at(j, row), element), pivot)

        def one_element(place: Reg, _: list[Reg]) -> None:
            row, column = split(w, place, n)
            eliminate(row, column, factor_of(row))

        def one_row(row: Reg, _: list[Reg]) -> None:
            factor = factor_of(row)
            w.loop(w.binary("and", row, -lanes), n, lambda c, _: eliminate(row, c, factor), step=lanes)

        with w.when(team.is_first()):
            w.spill(w.intrinsic("sqrt", pivot), roots, j)
        if team.gpu:
            team.each(w.binary("mul", following, n), n * n, one_element)
        else:
            w.loop(following, n, one_row)
        team.meet()
        return [w.binary("and", sound[0], w.binary("fcmp ogt", pivot, 0))]

    def result(row: Reg, column: Reg) -> Reg:
        root = w.fill(roots, row, element)
        scaled = w.binary("fdiv", w.fill(copy, at(row, column), element), root)
        return w.select(w.binary("icmp eq", row, column), root, scaled)

    team.each(0, n * pitch, fetch)
    team.meet()
    return result, w.loop(0, i32(n), step, [integer(1, "i1")])[0]


def _cholesky(c: Cholesky, kernel: Scaffold) -> LlvmSource:
    w, n = kernel.w, c.size
    team = Team(w, BLOCK if n > 8 else w.target.wave_size)

    def item(number: Reg) -> None:
        source, result = (x.offset(w.binary("mul", number, n * n)) for x in (*kernel.reads, *kernel.writes))
        upper, sound = factored(
            team,
            c.dtype,
            n,
            lambda row, column: source.load(w.binary("add", w.binary("mul", column, n), row)),
        )

        def write(place: Reg, _: list[Reg]) -> None:
            row, column = split(w, place, n)
            value = w.select(w.binary("icmp uge", row, column), upper(column, row), 0)
            result.store(place, w.select(sound, value, math.nan))

        team.each(0, n * n, write)

    return kernel.for_each(c.batch, n**3, item, team.threads, block=team.threads)


def substitute(
    w: Writer, entry: Entry, n: int, unit_diagonal: bool, b: Strip, x: Strip, lanes: int, height: int
) -> None:
    """Solves for a few neighbouring columns, `height` rows at a time. `x` may be `b`."""

    def strip_of_rows(first: Reg, _: list[Reg]) -> None:
        rows = [w.binary("add", first, k) if n > height else i32(k) for k in range(height)]
        rows = [w.intrinsic("umin", row, n - 1) for row in rows] if n % height else rows

        def known(j: Reg, rests: list[Reg]) -> list[Reg]:
            solved = x.load(j, lanes)
            return [less_product(w, rest, entry(row, j), solved) for row, rest in zip(rows, rests)]

        rests = [b.load(row, lanes) for row in rows]
        rests = w.loop(0, first, known, rests) if n > height else rests
        for k, row in enumerate(rows):
            for earlier in range(k):
                rests[k] = less_product(w, rests[k], entry(row, rows[earlier]), rests[earlier])
            rests[k] = rests[k] if unit_diagonal else w.binary("fdiv", rests[k], entry(row, row))
        for k, row in enumerate(rows):
            with w.when(w.binary("icmp ult", first, n - k) if n % height else None):
                x.store(row, rests[k])

    w.loop(0, i32(n), strip_of_rows, step=height)


def _own_columns(s: Substitution, kernel: Scaffold, number: Reg, width: int) -> tuple[Reg, Strip, Strip]:
    """An item's matrix, right-hand sides and solutions. The last columns overlap those before, with equal results."""
    w = kernel.w
    matrix, group = split(w, number, ceil_div(s.columns, width))
    column = w.intrinsic("umin", w.binary("mul", w.resize(group, "i64"), width), s.columns - width)
    start = w.binary("add", w.binary("mul", matrix, s.size * s.columns), column)
    b, x = (strip.offset(start)._replace(stride=s.columns) for strip in (kernel.reads[1], *kernel.writes))
    return matrix, b, x


def _substitution(s: Substitution, kernel: Scaffold) -> LlvmSource:
    w, n = kernel.w, s.size
    vector = 0 if w.target.is_gpu else w.target.vector_bytes // s.dtype.itemsize
    width = min(1 << s.columns.bit_length() - 1, 2 * vector or 1)
    lanes, height = width if width > 1 else 0, min(n, 6 if width > vector > 0 else _ROWS_IN_REGISTERS)

    def item(number: Reg) -> None:
        matrix, b, x = _own_columns(s, kernel, number, width)
        a = kernel.reads[0].offset(w.binary("mul", matrix, n * n))

        def entry(row: Reg, column: Reg) -> Reg:
            return a.offset(w.binary("mul", row, n)).load(column)

        if w.target.is_gpu or n <= PANEL:
            substitute(w, entry, n, s.unit_diagonal, b, x, lanes, height)
            return
        # Rows that lie far apart would crowd each other out of the cache.
        packed = Strip(w, w.stack_array(types.memory_type(s.dtype), n * width), s.dtype, width)
        substitute(w, entry, n, s.unit_diagonal, b, packed, lanes, height)
        w.loop(0, i32(n), lambda row, _: x.store(row, packed.load(row, lanes)))

    return kernel.for_each(s.batch * ceil_div(s.columns, width), n * n * width, item)


def _by_panels(s: Substitution, kernel: Scaffold) -> LlvmSource:
    """The block keeps its columns in LDS. One wave solves for a panel's rows, and all take them from the rest."""
    w, n, element = kernel.gpu, ceil_div(s.size, PANEL) * PANEL, types.register_type(s.dtype)
    most = min(s.columns, s.batch * s.columns // w.target.compute_units, 16 // s.dtype.itemsize)
    width = 1 << max(min(most, SOLVED_BYTES_IN_LDS // (n * s.dtype.itemsize)), 1).bit_length() - 1
    lanes, team = width if width > 1 else 0, Team(w, BLOCK)
    shared = Strip(w, team.array(element, n * width), s.dtype, width)

    def item(number: Reg) -> None:
        matrix, b, x = _own_columns(s, kernel, number, width)
        a = kernel.reads[0].offset(w.binary("mul", matrix, n * n))

        def panel(first: Reg, _: list[Reg]) -> None:
            def entries(row: Reg) -> list[Reg]:
                own = a.offset(w.binary("add", w.binary("mul", first, n), row))
                return [own.load(k * n) for k in range(PANEL)]

            def later_row(row: Reg, _: list[Reg]) -> None:
                rest = shared.load(row, lanes, aligned=True)
                for k, factor in enumerate(entries(row)):
                    rest = less_product(w, rest, factor, shared.load(w.binary("add", first, k), lanes, True))
                shared.store(row, rest, aligned=True)

            with w.when(w.binary("icmp ult", w.thread_id(), w.target.wave_size)):
                own = w.binary("and", w.thread_id(), PANEL - 1)
                row = w.binary("add", first, own)
                rest = shared.load(row, lanes, aligned=True)
                pivot = None if s.unit_diagonal else a.load(w.binary("mul", row, n + 1))

                def solved() -> Reg:
                    return w.binary("fdiv", rest, pivot) if pivot else rest

                for k, factor in enumerate(entries(row)[:-1]):
                    known = w.each_lane(partial(w.from_lane, lane=i32(k)), solved())
                    rest = w.select(w.binary("icmp ugt", own, k), less_product(w, rest, factor, known), rest)
                shared.store(row, solved(), aligned=True)
            team.meet()
            team.each(w.binary("add", first, PANEL), n, later_row)
            team.meet()

        team.each(0, n, lambda row, _: shared.store(row, b.load(w.intrinsic("umin", row, s.size - 1), lanes)))
        team.meet()
        w.loop(0, i32(n), panel, step=PANEL)
        team.each(0, s.size, lambda row, _: x.store(row, shared.load(row, lanes)))

    return kernel.for_each(s.batch * ceil_div(s.columns, width), 0, item, BLOCK)
