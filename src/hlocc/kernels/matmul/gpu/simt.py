"""The SIMT GEMM: a matrix product by plain multiply-adds, for types and chips without a matrix unit.

A block of 16 x 16 threads passes slabs of both operands through LDS, fetching the next while it multiplies one.
"""

from dataclasses import dataclass
from itertools import product

from hlocc.dsl import KernelBuilder, Ref, Value, fma, minimum, select, unravel
from hlocc.intmath import ceil_div
from hlocc.ir import DType
from hlocc.kernels.matmul.gpu import views
from hlocc.kernels.matmul.plans import Simt
from hlocc.kernels.matmul.problem import VECTOR_BYTES, Problem, View, name_operands, operand_types
from hlocc.plan.spec import LlvmKernel

_SIDE = 16
THREADS = _SIDE * _SIDE
_UNROLL = 2


@dataclass(frozen=True)
class SimtGemm(LlvmKernel):
    problem: Problem
    tiling: Simt

    def build(self, k: KernelBuilder) -> None:
        p, t = self.problem, self.tiling
        index_type = views.index_type([p], t.split_k)
        *reads, result = (x.indexed_by(index_type) for x in k.arguments(operand_types([p]), [p.result.dtype]))
        arrays = name_operands([p], reads)
        down, across = ceil_div(p.m, t.rows), ceil_div(p.n, t.columns)
        with k.grid(t.split_k * p.batches * down * across, THREADS) as block:
            split, *batch, tile_row, tile_column = unravel(block.to(index_type), *p.batch, down, across)
            begin = split * t.k_per_split(p.k)
            end = minimum(begin + t.k_per_split(p.k), p.k)
            lhs = views.matrix(arrays.lhs, p.lhs, batch, arrays.indices)
            rhs = views.matrix(arrays.rhs[0], p.rhs, batch, arrays.indices)
            thread_row, thread_column = divmod(k.thread, _SIDE)
            a = _Slab(k, lhs, p.lhs, tile_row * t.rows, p.m, t.rows, t.depth, p.sum_type)
            b = _Slab(k, rhs.transposed, p.rhs, tile_column * t.columns, p.n, t.columns, t.depth, p.sum_type)

            sums = k.vars([k.constant(0, p.sum_type)] * (t.rows * t.columns // THREADS))
            next_a, next_b = k.vars(a.fetch(begin, end)), k.vars(b.fetch(begin, end))
            with k.range(begin, end, t.depth) as start:
                k.barrier()
                a.stage(next_a.values, start, end)
                b.stage(next_b.values, start, end)
                k.barrier()
                next_a.values, next_b.values = a.fetch(start + t.depth, end), b.fetch(start + t.depth, end)
                with k.range(0, t.depth, _UNROLL) as first:
                    for n in range(_UNROLL):
                        ys, xs = b.read(first + n, thread_column), a.read(first + n, thread_row)
                        sums.values = [
                            fma(x, y, total) for (x, y), total in zip(product(xs, ys), sums.values)
                        ]

            result, totals = views.result_matrix(result, p, batch, split), iter(sums.values)
            for i in (a.first + line for line in a.own_lines(thread_row)):
                with k.when(p.m % t.rows == 0 or i < p.m):
                    for j in (b.first + line for line in b.own_lines(thread_column)):
                        with k.when(p.n % t.columns == 0 or j < p.n):
                            views.store(result, i, j, next(totals))


class _Slab:
    """`width` lines of an operand by `depth` of K, in LDS. `source` has a row for each of its `lines`."""

    def __init__(
        self,
        k: KernelBuilder,
        source: Ref,
        view: View,
        first: Value,
        lines: int,
        width: int,
        depth: int,
        dtype: DType,
    ) -> None:
        self.source, self.view, self.first, self.lines, self.width = source, view, first, lines, width
        self.run = min(width // _SIDE, VECTOR_BYTES // dtype.itemsize)  # neighbouring lines of one thread
        pitch = width + self.run  # so that the elements of a line fall in different banks
        self.shared = k.shared(dtype, depth * pitch).strided(1, pitch)
        # Each thread copies some (line, offset along K), such that neighbours read neighbouring memory.
        numbers = [k.thread + n for n in range(0, width * depth, THREADS)]
        is_k_contiguous = source.strides[-1] == 1
        self.copied = [divmod(n, depth) if is_k_contiguous else (n % width, n // width) for n in numbers]

    def fetch(self, start: Value, end: Value) -> list[Value]:
        """This thread's share of the slab that begins at `start`. Past an edge it reads the last element again."""
        source = views.in_segment(self.source, self.view, minimum(start, end - 1))
        return [
            views.fetch(source, minimum(self.first + line, self.lines - 1), minimum(start + at, end - 1))
            for line, at in self.copied
        ]

    def stage(self, fetched: list[Value], start: Value, end: Value) -> None:
        """Writes what was fetched to LDS, with zeros past the end of K."""
        for bits, (line, at) in zip(fetched, self.copied):
            [value] = views.unpack(bits, self.view, self.shared.dtype)
            self.shared[line, at] = select(start + at < end, value, 0)

    def own_lines(self, thread: Value) -> list[Value]:
        runs = range(0, self.width, self.run * _SIDE)
        return [thread * self.run + (run + n) for run in runs for n in range(self.run)]

    def read(self, at: Value, thread: Value) -> list[Value]:
        """The elements of a thread's own lines, at one offset along K."""
        runs = self.shared.vectors(self.run, aligned=True)
        return [value for line in self.own_lines(thread)[:: self.run] for value in runs[line, at]]
