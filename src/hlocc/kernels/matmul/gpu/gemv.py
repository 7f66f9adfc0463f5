"""A few rows times large matrices on a GPU, at the speed of memory.

Each element of a right factor is loaded once, 16 bytes to a lane and a step ahead of its use. A lane keeps
sums for all rows of its columns; lanes that share columns add theirs up at the end.
"""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd

from hlocc.codegen import types
from hlocc.codegen.scalar_ops import apply_function
from hlocc.codegen.writer import Operand, Reg
from hlocc.dsl.source import LlvmSource
from hlocc.kernels.matmul.cpu.microkernel import multiply_add
from hlocc.kernels.matmul.gpu.arrays import Array, MatmulWriter
from hlocc.kernels.matmul.select.tiling import lane_share, vector_length
from hlocc.kernels.matmul.steps import StreamingMatmul
from hlocc.targets import Target


def emit_streaming_matmul(kernel: StreamingMatmul, name: str, target: Target) -> LlvmSource:
    emitter = _Emitter(MatmulWriter(target), kernel)
    emitter.store(emitter.multiply())
    return emitter.w.source(name, (emitter.blocks, 1, 1), emitter.lanes)


class _Emitter:
    def __init__(self, w: MatmulWriter, kernel: StreamingMatmul) -> None:
        problems, tiling, self.dequantize = kernel
        self.w, self.problem, self.tiling = w, problems[0], tiling
        w.choose_index_type(problems, tiling.splits)
        self.lanes, self.columns = tiling.waves * w.target.wave_size, lane_share(problems)[1]
        self.across = tiling.columns // self.columns
        self.along = self.lanes // self.across
        self.terms = tiling.depth // self.along
        p = self.problem
        self.left_run = gcd(vector_length(p, 0, 8), self.terms) if p.lhs.column == 1 else 1
        self.by_rows = self.problem.rhs.column == 1
        # Neighbouring lanes read neighbouring memory.
        self.thread = w.index(w.thread_id())
        if self.by_rows:
            self.term_lane, self.column_lane = w.digits(self.thread, [self.across])
        else:
            self.column_lane, self.term_lane = w.digits(self.thread, [self.along])
        self._locate_block(kernel)

    def _locate_block(self, kernel: StreamingMatmul) -> None:
        w, problems, count = self.w, kernel.problems, len(kernel.problems)
        first_scale = 1 + count + len(self.problem.starts)
        reads = first_scale + len(self.problem.scales)
        pointers = w.arguments(reads + count, reads)
        indices = [w.clamped(x, *start[:2]) for x, start in zip(pointers[1 + count :], self.problem.starts)]
        starts = list(accumulate((-(-p.n // self.tiling.columns) for p in problems), initial=0))
        self.blocks = starts[-1] * self.problem.batches * self.tiling.splits
        self.split, *batch, strip = w.digits(w.index(w.block_id()), [*self.problem.batch, starts[-1]])
        self.lhs = Array.of(w, pointers[0], self.problem.lhs, batch)
        self.scales = [
            Array.of(w, x, view, batch) for x, (view, _) in zip(pointers[first_scale:], self.problem.scales)
        ]

        def own(values: Sequence[Operand]) -> Reg:
            """The value for the right factor that this block reads."""
            chosen, *others = (value if isinstance(value, Reg) else w.index(value) for value in values)
            for start, other in zip(starts[1:], others):
                chosen = w.select(w.binary("icmp uge", strip, start), other, chosen)
            return chosen

        def own_array(arrays: list[Array]) -> Array:
            rows, columns = own([x.row for x in arrays]), own([x.column for x in arrays])
            return Array(own([x.start for x in arrays]), arrays[0].dtype, rows, columns)

        self.rhs = own_array(
            [
                Array.of(w, pointer, p.rhs, batch, *((x, start[2]) for x, start in zip(indices, p.starts)))
                for pointer, p in zip(pointers[1:], problems)
            ]
        )
        self.result = own_array(
            [
                Array.of(w, pointer, p.result, batch, (self.split, p.batches * p.m * p.n))
                for pointer, p in zip(pointers[reads:], problems)
            ]
        )
        self.n = own([p.n for p in problems])
        self.first_column = w.binary("mul", w.binary("sub", strip, own(starts[:-1])), self.tiling.columns)

    def own_columns(self) -> list[Reg]:
        """A lane's columns. Past the last it takes the last again."""
        w = self.w
        first = w.sum_of((self.first_column, 1), (self.column_lane, self.columns))
        if self.by_rows:
            first = w.intrinsic("smin", first, w.binary("sub", self.n, self.columns))
            return [w.binary("add", first, n) for n in range(self.columns)]
        last = w.binary("sub", self.n, 1)
        return [w.intrinsic("smin", w.binary("add", first, n), last) for n in range(self.columns)]

    def fetch_right(self, term: Reg) -> list[Reg]:
        w, columns = self.w, self.own_columns()
        if self.by_rows:
            return [
                self.rhs.fetch(w, w.binary("add", term, n), columns[0], self.columns)
                for n in range(self.terms)
            ]
        return [self.rhs.fetch(w, term, column, self.terms) for column in columns]

    def scales_at(self, term: Reg) -> list[list[Reg]]:
        """Each scale's value for each of the lane's columns."""
        w, found = self.w, []
        for array, (view, group) in zip(self.scales, self.problem.scales):
            row = w.binary("udiv", term, group) if view.row else 0
            run = 1
            if self.by_rows and view.column == 1:
                run = gcd(self.columns, 16 // view.dtype.itemsize, view.offset, view.row, *view.batch)
            pieces = [array.fetch(w, row, column, run) for column in self.own_columns()[::run]]
            found.append([value for raw in pieces for value in array.unpack(w, raw, self.problem.sum_type)])
        return found

    def fetch_left(self, term: Reg) -> list[Reg]:
        places = [self.w.binary("add", term, n) for n in range(0, self.terms, self.left_run)]
        return [
            self.lhs.fetch(self.w, row, at, self.left_run) for row in range(self.problem.m) for at in places
        ]

    def add_products(self, term: Reg, sums: list[Reg], fetched: list[Reg]) -> list[Reg]:
        w, p = self.w, self.problem
        pieces = p.m * self.terms // self.left_run
        left = [value for raw in fetched[:pieces] for value in self.lhs.unpack(w, raw, p.sum_type)]
        right = [self.rhs.unpack(w, raw, p.sum_type) for raw in fetched[pieces:]]
        scales = self.scales_at(term)
        for n, values in enumerate(right if self.by_rows else zip(*right)):
            if self.dequantize:
                values = [apply_function(w, self.dequantize, args)[0] for args in zip(values, *scales)]
            products = [(x, y) for x in left[n :: self.terms] for y in values]
            sums = [multiply_add(w, x, y, total) for (x, y), total in zip(products, sums)]
        return sums

    def multiply(self) -> list[Reg]:
        w, p, depth = self.w, self.problem, self.tiling.depth
        share = -(-p.k // (depth * self.tiling.splits)) * depth
        begin = w.sum_of((self.split, share), (self.term_lane, self.terms))
        end = w.intrinsic("smin", w.sum_of((self.split, share), (1, share)), p.k)
        zeros = [w.zero(p.sum_type)] * (p.m * self.columns)

        def fetch(term: Reg) -> list[Reg]:
            right = self.fetch_right(term)
            return self.fetch_left(term) + right

        if self.tiling.stages == 1:
            return w.loop(
                begin, end, lambda term, sums: self.add_products(term, sums, fetch(term)), zeros, depth
            )

        def step(term: Reg, state: list[Reg]) -> list[Reg]:
            following = w.binary("add", term, depth)
            ahead = fetch(w.select(w.binary("icmp slt", following, end), following, term))
            return self.add_products(term, state[: len(zeros)], state[len(zeros) :]) + ahead

        first = fetch(w.intrinsic("smin", begin, p.k - self.terms))
        return w.loop(begin, end, step, zeros + first, depth)[: len(zeros)]

    def store(self, sums: list[Reg]) -> None:
        """Lanes of a wave that share columns fold their sums by halves: each keeps one half and sends the other."""
        w, p, width, wave = self.w, self.problem, self.tiling.columns, self.w.target.wave_size
        element, itemsize = types.register_type(p.sum_type), p.sum_type.itemsize
        lowest = self.across if self.by_rows else 1
        masks = [1 << n for n in range(6) if lowest <= 1 << n < min(lowest * self.along, wave)]
        first = w.index(0)  # the number of the first sum that this lane still holds
        for mask in masks:
            if len(sums) % 2:
                sums = [w.add(total, w.shuffle_xor(total, mask)) for total in sums]
                continue
            half, upper = len(sums) // 2, w.binary("icmp ne", w.binary("and", self.thread, mask), 0)
            sums = [
                w.add(w.select(upper, high, low), w.shuffle_xor(w.select(upper, low, high), mask))
                for low, high in zip(sums, sums[half:])
            ]
            first = w.select(upper, w.binary("add", first, half), first)
        parts, size = self.along >> len(masks), p.m * width
        shared = w.shared_array(element, parts * size)
        part = w.binary("lshr", self.term_lane, len(masks))
        for number, total in enumerate(sums):
            row, column = w.digits(w.binary("add", first, number), [self.columns])
            place = w.sum_of((part, size), (row, width), (self.column_lane, self.columns), (column, 1))
            w.store(total, w.address(shared, element, place), itemsize)
        w.barrier()

        def store_one(place: Reg, _: list[Reg]) -> None:
            total, *others = (
                w.load(w.address(shared, element, w.binary("add", place, n * size)), element, 0, itemsize)
                for n in range(parts)
            )
            for other in others:
                total = w.add(total, other)
            row, column = w.digits(place, [width])
            column = w.binary("add", column, self.first_column)
            with w.when(w.binary("icmp slt", column, self.n)):
                self.result.store(w, row, column, total)

        w.loop(self.thread, size, store_one, step=self.lanes)
