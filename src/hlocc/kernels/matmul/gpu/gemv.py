"""The GEMV: a few rows times large matrices on a GPU, at the speed of memory.

A block takes a strip of columns of one right operand. It loads each element once, 16 bytes to a thread and a
step ahead of its use. A thread keeps sums for all rows of its columns, and those that share columns add theirs
up at the end.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate, product
from math import gcd
from operator import add

from hlocc.dsl import (
    Integer,
    KernelBuilder,
    Ref,
    Value,
    apply_function,
    bf16_dot,
    fma_each,
    has_bf16_dot,
    minimum,
    select,
    unravel,
)
from hlocc.intmath import ceil_div, log2
from hlocc.ir.dtypes import BF16, F32
from hlocc.kernels.matmul.gpu import views
from hlocc.kernels.matmul.plans import Gemv
from hlocc.kernels.matmul.problem import VECTOR_BYTES, Problem, name_operands, operand_types
from hlocc.loops.scalar import Function
from hlocc.plan.spec import LlvmKernel

MAX_VECTOR_LENGTH = 8


@dataclass(frozen=True)
class GemvKernel(LlvmKernel):
    problems: tuple[Problem, ...]
    tiling: Gemv
    dequantize: Function | None = None

    def build(self, k: KernelBuilder) -> None:
        k.is_plain = True
        p, t = self.problems[0], self.tiling
        strips = sum(ceil_div(each.n, t.columns) for each in self.problems)
        with k.grid(t.split_k * p.batches * strips, t.warps * k.target.wave_size) as block:
            block = block.to(views.index_type(self.problems, t.split_k))
            split, *batch, strip = unravel(block, *p.batch, strips)
            thread = _Thread(k, self, _Strip(k, self, split, batch, strip))
            first = split * t.k_per_split(p.k)
            begin, end = first + thread.k_number * thread.depth, minimum(first + t.k_per_split(p.k), p.k)

            sums = k.vars([k.constant(0, p.sum_type)] * (p.m * t.thread_columns))
            inside = minimum(begin, p.k - thread.depth)
            b, a = k.vars(thread.fetch_rhs(inside)), k.vars(thread.fetch_lhs(inside))
            if t.k_per_split(p.k) == t.depth:  # one step, with nothing to fetch ahead
                with k.when(begin < end):
                    sums.values = thread.multiply(begin, a.values, b.values, sums.values)
            else:
                with k.range(begin, end, t.depth) as at:
                    ahead = select(at + t.depth < end, at + t.depth, at)
                    next_b, next_a = thread.fetch_rhs(ahead), thread.fetch_lhs(ahead)
                    sums.values = thread.multiply(at, a.values, b.values, sums.values)
                    b.values, a.values = next_b, next_a
            thread.reduce_and_store(sums.values)


class _Strip:
    """The matrices of the problem that a block works on, and its first column in them."""

    def __init__(
        self, k: KernelBuilder, spec: GemvKernel, split: Value, batch: Sequence[Value], number: Value
    ) -> None:
        problems, width = spec.problems, spec.tiling.columns
        reads = operand_types(problems)
        refs = [x.indexed_by(number.dtype) for x in k.arguments(reads, [p.result.dtype for p in problems])]
        arrays, results = name_operands(problems, refs), refs[len(reads) :]
        firsts = list(accumulate((ceil_div(p.n, width) for p in problems[:-1]), initial=0))
        has_reached = [number >= first for first in firsts[1:]]

        def own(values: Sequence[Integer]) -> Value:
            chosen = k.constant(values[0], number.dtype)
            for condition, value in zip(has_reached, values[1:]):
                chosen = select(condition, value, chosen)
            return chosen

        def own_matrix(matrices: Sequence[Ref]) -> Ref:
            chosen = matrices[0]
            for condition, matrix in zip(has_reached, matrices[1:]):
                chosen = chosen.unless(condition, matrix)
            return chosen.strided(*map(own, zip(*(matrix.strides for matrix in matrices))))

        self.lhs = views.matrix(arrays.lhs, problems[0].lhs, batch, arrays.indices)
        self.scales = [
            views.matrix(x, view, batch, arrays.indices)
            for x, (view, _) in zip(arrays.scales, problems[0].scales)
        ]
        self.rhs = own_matrix(
            [views.matrix(x, p.rhs, batch, arrays.indices) for x, p in zip(arrays.rhs, problems)]
        )
        self.result = own_matrix([views.result_matrix(x, p, batch, split) for x, p in zip(results, problems)])
        self.n = own([p.n for p in problems])
        self.first_column = (number - own(firsts)) * width


class _Thread:
    """At each step a thread takes `depth` x `width` elements of the right operand."""

    def __init__(self, k: KernelBuilder, spec: GemvKernel, strip: _Strip) -> None:
        self.k, self.spec, self.strip = k, spec, strip
        self.p = p = spec.problems[0]
        self.width = spec.tiling.thread_columns
        self.across = spec.tiling.columns // self.width  # threads
        self.along = k.threads // self.across
        self.depth = spec.tiling.depth // self.along
        self.lhs_run = gcd(p.vector_length("lhs", MAX_VECTOR_LENGTH), self.depth) if p.lhs.column == 1 else 1
        # Neighbouring threads read neighbouring memory. Past the last column they take the last again.
        self.is_row_major = p.rhs.column == 1
        if self.is_row_major:
            self.k_number, self.column_number = divmod(k.thread, self.across)
            first = minimum(strip.first_column + self.column_number * self.width, strip.n - self.width)
            self.columns = [first + n for n in range(self.width)]
        else:
            self.column_number, self.k_number = divmod(k.thread, self.along)
            first = strip.first_column + self.column_number * self.width
            self.columns = [minimum(first + n, strip.n - 1) for n in range(self.width)]

    def fetch_lhs(self, at: Value) -> list[Value]:
        places = product(range(self.p.m), range(0, self.depth, self.lhs_run))
        lhs = views.in_segment(self.strip.lhs, self.p.lhs, at).at(0, at)
        return [views.fetch(lhs, row, n, self.lhs_run) for row, n in places]

    def fetch_rhs(self, at: Value) -> list[Value]:
        rhs = views.in_segment(self.strip.rhs, self.p.rhs, at)
        if self.is_row_major:
            return [views.fetch(rhs, at + n, self.columns[0], self.width) for n in range(self.depth)]
        return [views.fetch(rhs, at, column, self.depth) for column in self.columns]

    def _scales(self, at: Value) -> list[list[Value]]:
        """Each scale's value for each of the thread's columns."""
        scales = []
        for matrix, (view, group) in zip(self.strip.scales, self.p.scales):
            run = 1
            if self.is_row_major and view.column == 1:
                run = gcd(self.width, VECTOR_BYTES // view.dtype.itemsize, view.row, *view.moves())
            fetched = [views.fetch(matrix, at // group, column, run) for column in self.columns[::run]]
            scales.append([x for bits in fetched for x in views.unpack(bits, view, self.p.sum_type)])
        return scales

    def multiply(self, at: Value, a: list[Value], b: list[Value], sums: list[Value]) -> list[Value]:
        """Adds the product of the pieces that were fetched at this offset along K."""
        if self._multiplies_pairs():
            return [bf16_dot(x, y, total) for (x, y), total in zip(product(a, b), sums)]
        p, dequantize = self.p, self.spec.dequantize
        lhs = [x for bits in a for x in views.unpack(bits, p.lhs, p.sum_type)]
        rhs = [views.unpack(bits, p.rhs, p.sum_type) for bits in b]
        scales = self._scales(at)
        for n, row in enumerate(rhs if self.is_row_major else map(list, zip(*rhs))):
            if dequantize:
                row = [apply_function(dequantize, args)[0] for args in zip(row, *scales)]
            xs, ys = zip(*product(lhs[n :: self.depth], row))
            sums = fma_each(xs, ys, sums)
        return sums

    def _multiplies_pairs(self) -> bool:
        """Whether both operands are pairs of bf16s along K, which some chips multiply without unpacking."""
        is_plain = all(view.dtype is BF16 and not view.narrowed for view in (self.p.lhs, self.p.rhs))
        lies_along_k = not self.is_row_major and self.lhs_run == self.depth and self.depth % 2 == 0
        is_direct = self.spec.dequantize is None and self.p.sum_type is F32
        return is_plain and lies_along_k and is_direct and has_bf16_dot(self.k.target)

    def reduce_and_store(self, sums: list[Value]) -> None:
        """Adds up the threads that share columns: within a wave by shuffles, and across waves through LDS."""
        k, rows, columns = self.k, self.p.m, self.spec.tiling.columns
        spacing = self.across if self.is_row_major else 1
        masks = [
            1 << bit for bit in range(log2(spacing), log2(min(spacing * self.along, k.target.wave_size)))
        ]
        first, sums = _reduce_scatter(k, sums, masks)
        parts = self.along >> len(masks)
        partials = k.shared(self.p.sum_type, parts * rows * columns).shaped(parts, rows, columns)
        for number, total in enumerate(sums):
            row, column = divmod(first + number, self.width)
            partials[self.k_number >> len(masks), row, self.column_number * self.width + column] = total
        k.barrier()
        with k.strided(rows * columns) as place:
            total = reduce(add, (partials.shaped(parts, rows * columns)[n, place] for n in range(parts)))
            row, column = divmod(place, columns)
            with k.when(self.strip.first_column + column < self.strip.n):
                views.store(self.strip.result, row, self.strip.first_column + column, total)


def _reduce_scatter(k: KernelBuilder, sums: list[Value], masks: list[int]) -> tuple[Value, list[Value]]:
    """Adds up the lanes that differ by `masks`. Gives the sums that this lane is left with, and the first's number.

    In each round a lane keeps one half of its sums and sends the other, which halves the shuffles.
    """
    first = k.constant(0)
    for mask in masks:
        if len(sums) % 2:
            sums = [total + k.shuffle_xor(total, mask) for total in sums]
            continue
        half, is_upper = len(sums) // 2, k.thread & mask != 0
        sums = [
            select(is_upper, high, low) + k.shuffle_xor(select(is_upper, low, high), mask)
            for low, high in zip(sums, sums[half:])
        ]
        first = select(is_upper, first + half, first)
    return first, sums
