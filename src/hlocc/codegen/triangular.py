"""Kernels for small triangular matrices. What the threads of a GPU share out, a CPU takes as the lanes of a vector."""

import math
from collections.abc import Callable

from hlocc.codegen import types
from hlocc.codegen.gpu import GpuWriter
from hlocc.codegen.ordering.scaffold import BLOCK, Scaffold, i32, split
from hlocc.codegen.source import LlvmSource
from hlocc.codegen.writer import Operand, Reg, Writer, integer
from hlocc.fusion.ordering.rows import ceil_div
from hlocc.fusion.triangular import Cholesky, Substitution
from hlocc.targets import Target

_CPU_LANES = 8
_ROWS_IN_REGISTERS = 8


def emit(description: Cholesky | Substitution, name: str, target: Target) -> LlvmSource:
    if isinstance(description, Cholesky):
        return _cholesky(description, Scaffold(name, target, [description.dtype], [description.dtype]))
    return _substitution(description, Scaffold(name, target, [description.dtype] * 2, [description.dtype]))


def _less_product(w: Writer, total: Reg, x: Reg, y: Reg) -> Reg:
    return w.binary("fsub contract", total, w.binary("fmul contract", x, y))


def _cholesky(c: Cholesky, kernel: Scaffold) -> LlvmSource:
    """Column by column, in a transposed copy that lies in LDS or on the stack."""
    w, n, element = kernel.w, c.size, types.register_type(c.dtype)
    lanes = 0 if w.target.is_gpu else _CPU_LANES
    pitch = n | 1 if w.target.is_gpu else n + _CPU_LANES  # an odd pitch spreads a row over the banks of LDS
    copy = (w.shared_array if isinstance(w, GpuWriter) else w.stack_array)(element, (n + 1) * pitch)

    def at(row: Operand, column: Reg) -> Reg:
        return w.binary("add", w.binary("mul", column, pitch), row)

    def share(begin: Reg, end: int, step: int, body: Callable[[Reg], None]) -> None:
        if isinstance(w, GpuWriter):
            w.loop(w.binary("add", begin, w.thread_id()), end, lambda i, _: body(i), step=BLOCK)
            w.barrier()
        else:
            w.loop(begin, end, lambda i, _: body(i), step=step)

    def column(j: Reg, sound: list[Reg]) -> list[Reg]:
        """The spare last column holds what remains, so that no thread overwrites the pivot before all have it."""

        def reduce(i: Reg) -> None:
            def term(k: Reg, rest: list[Reg]) -> list[Reg]:
                own, pivots = w.fill(copy, at(i, k), element, lanes), w.fill(copy, at(j, k), element)
                return [_less_product(w, rest[0], own, pivots)]

            [rest] = w.loop(0, j, term, [w.fill(copy, at(i, j), element, lanes)])
            w.spill(rest, copy, at(i, i32(n)))

        def divide(i: Reg) -> None:
            w.spill(w.binary("fdiv", w.fill(copy, at(i, i32(n)), element, lanes), root), copy, at(i, j))

        share(j, n, _CPU_LANES, reduce)
        pivot = w.fill(copy, at(j, i32(n)), element)
        root = w.intrinsic("sqrt", pivot)
        with w.when(w.binary("icmp eq", w.thread_id(), 0) if isinstance(w, GpuWriter) else None):
            w.spill(root, copy, at(j, j))
        share(w.binary("add", j, 1), n, _CPU_LANES, divide)
        return [w.binary("and", sound[0], w.binary("fcmp ogt", pivot, 0))]

    def item(number: Reg) -> None:
        source, result = (x.offset(w.binary("mul", number, n * n)) for x in (*kernel.reads, *kernel.writes))

        def write(place: Reg) -> None:
            row, column = split(w, place, n)
            value = w.select(w.binary("icmp uge", row, column), w.fill(copy, at(row, column), element), 0)
            result.store(place, w.select(sound, value, math.nan))

        share(i32(0), n * n, 1, lambda place: w.spill(source.load(place), copy, at(*split(w, place, n))))
        [sound] = w.loop(0, i32(n), column, [integer(1, "i1")])
        share(i32(0), n * n, 1, write)

    return kernel.for_each(c.batch, n**3, item, BLOCK)


def _substitution(s: Substitution, kernel: Scaffold) -> LlvmSource:
    """Each item solves for its own columns, a few rows at a time."""
    w, n, height = kernel.w, s.size, min(s.size, _ROWS_IN_REGISTERS)
    width = 1 if w.target.is_gpu else min(1 << s.columns.bit_length() - 1, _CPU_LANES)
    lanes, groups = width if width > 1 else 0, ceil_div(s.columns, width)

    def item(number: Reg) -> None:
        matrix = w.binary("udiv", number, groups)
        # The last vector overlaps the one before it, and writes the same results again.
        column = w.intrinsic(
            "umin", w.binary("mul", w.binary("urem", number, groups), width), s.columns - width
        )
        start = w.binary("add", w.binary("mul", matrix, n * s.columns), column)
        a = kernel.reads[0].offset(w.binary("mul", matrix, n * n))
        b, x = (strip.offset(start)._replace(stride=s.columns) for strip in (kernel.reads[1], *kernel.writes))

        def entry(row: Reg, column: Reg) -> Reg:
            return a.load(w.binary("add", w.binary("mul", row, n), column))

        def strip_of_rows(first: Reg, _: list[Reg]) -> None:
            rows = [w.intrinsic("umin", w.binary("add", first, k), n - 1) for k in range(height)]

            def known(j: Reg, rests: list[Reg]) -> list[Reg]:
                solved = x.load(j, lanes)
                return [_less_product(w, rest, entry(row, j), solved) for row, rest in zip(rows, rests)]

            rests = w.loop(0, first, known, [b.load(row, lanes) for row in rows])
            for k, row in enumerate(rows):
                for earlier in range(k):
                    rests[k] = _less_product(w, rests[k], entry(row, rows[earlier]), rests[earlier])
                rests[k] = rests[k] if s.unit_diagonal else w.binary("fdiv", rests[k], entry(row, row))
            for k, row in enumerate(rows):
                with w.when(w.binary("icmp ult", first, n - k) if n % height else None):
                    x.store(row, rests[k])

        w.loop(0, i32(n), strip_of_rows, step=height)

    return kernel.for_each(s.batch * groups, n * n * width, item)
