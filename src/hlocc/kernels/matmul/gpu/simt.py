"""The matrix product on a GPU by plain multiply-adds, for types and chips without a matrix unit.

A block of 16 x 16 lanes passes slabs of both factors through LDS, loading the next while it multiplies one.
"""

from hlocc.codegen import types
from hlocc.codegen.writer import Reg
from hlocc.dsl.source import LlvmSource
from hlocc.ir import DType
from hlocc.kernels.matmul.cpu.microkernel import multiply_add
from hlocc.kernels.matmul.gpu.arrays import Array, MatmulWriter
from hlocc.kernels.matmul.steps import LaneMatmul
from hlocc.targets import Target

_SIDE = 16
_LANES = _SIDE * _SIDE


class _Slab:
    """`depth` terms of `width` lines of one factor, in LDS. `source` has a row for each line."""

    def __init__(
        self, w: MatmulWriter, source: Array, first: Reg, lines: int, width: int, depth: int, dtype: DType
    ) -> None:
        self.w, self.source, self.first, self.lines, self.dtype = w, source, first, lines, dtype
        self.element = types.register_type(dtype)
        self.run = min(width // _SIDE, 16 // dtype.itemsize)  # neighbouring lines of one lane
        self.runs = width // _SIDE // self.run
        self.pitch = width + self.run  # so that the terms of a line fall in different banks
        self.shared = w.shared_array(self.element, depth * self.pitch)
        numbers = [w.binary("add", w.index(w.thread_id()), n) for n in range(0, width * depth, _LANES)]
        self.places = [
            w.digits(n, [depth]) if source.column == 1 else w.digits(n, [width])[::-1] for n in numbers
        ]

    def fetch(self, start: Reg, end: Reg) -> list[Reg]:
        """Past the last line or term this reads the last again."""
        w = self.w
        return [
            self.source.fetch(
                w,
                w.intrinsic("smin", w.binary("add", self.first, line), self.lines - 1),
                w.intrinsic("smin", w.binary("add", start, term), w.binary("sub", end, 1)),
            )
            for line, term in self.places
        ]

    def fill(self, fetched: list[Reg], start: Reg, end: Reg) -> None:
        w = self.w
        for raw, (line, term) in zip(fetched, self.places):
            inside = w.binary("icmp slt", w.binary("add", start, term), end)
            value = w.select(inside, self.source.unpack(w, raw, self.dtype)[0], w.zero(self.dtype))
            w.store(value, self.address(term, line), self.dtype.itemsize)

    def address(self, term: Reg, line: Reg) -> Reg:
        return self.w.address(self.shared, self.element, self.w.sum_of((term, self.pitch), (line, 1)))

    def own_lines(self, lane: Reg) -> list[Reg]:
        offsets = [run * self.run * _SIDE + n for run in range(self.runs) for n in range(self.run)]
        return [self.w.sum_of((lane, self.run), (offset, 1)) for offset in offsets]

    def read(self, term: Reg, lane: Reg) -> list[Reg]:
        w, alignment = self.w, self.run * self.dtype.itemsize
        starts = self.own_lines(lane)[:: self.run]
        runs = [w.load(self.address(term, line), self.element, self.run, alignment) for line in starts]
        return [w.lane(run, n) for run in runs for n in range(self.run)]


def emit_lane_matmul(kernel: LaneMatmul, name: str, target: Target) -> LlvmSource:
    (p, t), w = kernel, MatmulWriter(target)
    w.choose_index_type([p], t.splits)
    lhs, rhs, result = w.arguments(3, 2)
    down, across = -(-p.m // t.rows), -(-p.n // t.columns)
    split, *batch, tile_row, tile_column = w.digits(w.index(w.block_id()), [*p.batch, down, across])
    top, edge = w.binary("mul", tile_row, t.rows), w.binary("mul", tile_column, t.columns)
    row_lane, column_lane = w.digits(w.index(w.thread_id()), [_SIDE])
    left = _Slab(w, Array.of(w, lhs, p.lhs, batch), top, p.m, t.rows, t.depth, p.sum_type)
    right = _Slab(w, Array.of(w, rhs, p.rhs.transposed(), batch), edge, p.n, t.columns, t.depth, p.sum_type)
    share = -(-p.k // (t.depth * t.splits)) * t.depth
    begin = w.sum_of((split, share))
    end = w.intrinsic("smin", w.binary("add", begin, share), p.k)
    count = t.rows * t.columns // _LANES

    def add_term(term: Reg, sums: list[Reg]) -> list[Reg]:
        values = right.read(term, column_lane)
        products = [(x, y) for x in left.read(term, row_lane) for y in values]
        return [multiply_add(w, x, y, total) for (x, y), total in zip(products, sums)]

    def add_terms(term: Reg, sums: list[Reg]) -> list[Reg]:
        return add_term(w.binary("add", term, 1), add_term(term, sums))

    def add_slab(start: Reg, state: list[Reg]) -> list[Reg]:
        w.barrier()
        left.fill(state[count:], start, end)
        right.fill(state[count + len(left.places) :], start, end)
        w.barrier()
        following = w.binary("add", start, t.depth)
        ahead = left.fetch(following, end) + right.fetch(following, end)
        return w.loop(0, w.index(t.depth), add_terms, state[:count], step=2) + ahead

    state = [w.zero(p.sum_type)] * count + left.fetch(begin, end) + right.fetch(begin, end)
    sums = iter(w.loop(begin, end, add_slab, state, step=t.depth))
    output = Array.of(w, result, p.result, batch, (split, p.batches * p.m * p.n))
    for i in [w.binary("add", top, line) for line in left.own_lines(row_lane)]:
        with w.when(w.binary("icmp slt", i, p.m) if p.m % t.rows else None):
            for j in [w.binary("add", edge, line) for line in right.own_lines(column_lane)]:
                with w.when(w.binary("icmp slt", j, p.n) if p.n % t.columns else None):
                    output.store(w, i, j, next(sums))
    return w.source(name, (t.splits * p.batches * down * across, 1, 1), _LANES)
