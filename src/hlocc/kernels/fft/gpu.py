"""Whole Fourier transforms in one GPU block, by Stockham's passes.

A thread holds about 16 points and does their butterflies in registers. Between passes, they change threads in LDS.
"""

from dataclasses import dataclass
from math import prod

from hlocc.dsl import KernelBuilder, Ref, Value, minimum, vector
from hlocc.intmath import ceil_div, round_down
from hlocc.ir.dtypes import F32, U32
from hlocc.kernels.fft.butterfly import Complex, times, transformed
from hlocc.kernels.fft.lines import BLOCK_POINTS, radices_of
from hlocc.plan.spec import LlvmKernel

_THREAD_POINTS = 16
_THREADS = BLOCK_POINTS // _THREAD_POINTS


@dataclass(frozen=True)
class GpuFft(LlvmKernel):
    """The kernel of `FftLines`, in f32."""

    batch: int
    length: int
    stride: int

    @property
    def block_lines(self) -> int:
        """As many lines as give no thread more than its points in any pass."""
        points = _THREADS * min(round_down(_THREAD_POINTS, radix) for radix in radices_of(self.length))
        return max(points // self.length, 1)

    def build(self, k: KernelBuilder) -> None:
        n, radices, lines = self.length, radices_of(self.length), self.batch * self.stride
        real, imag, roots, *results = (x.indexed_by(U32) for x in k.arguments([F32] * 3, [F32] * 2))
        shared = k.shared(F32, 2 * (BLOCK_POINTS + BLOCK_POINTS // _THREAD_POINTS))
        shared, roots = (pairs.strided(2).vectors(2, aligned=True) for pairs in (shared, roots))
        with k.grid(ceil_div(lines, self.block_lines), _THREADS) as block:

            def in_array(array: Ref, line: Value) -> Ref:
                """A line's points. One past the last is the last again."""
                batch, column = divmod(minimum(block * self.block_lines + line, lines - 1), self.stride)
                return array.shaped(self.batch, n, self.stride).at(batch, 0, column).strided(self.stride)

            def read(line: Value, point: Value, is_first: bool) -> Complex:
                if is_first:
                    return in_array(real, line)[point], in_array(imag, line)[point]
                pair = shared[self._shared_place(line, point)]
                return pair[0], pair[1]

            # A pass joins transforms of `done` points, `radix` at a time.
            for number, radix in enumerate(radices):
                done, spacing, is_last = prod(radices[:number]), n // radix, number == len(radices) - 1
                count, butterflies = self.block_lines * spacing, []
                for first in range(0, count, _THREADS):
                    own, is_whole = k.thread + first, first + _THREADS <= count
                    line, start = self._butterfly(own if is_whole else minimum(own, count - 1), spacing)
                    points = [read(line, start + j * spacing, number == 0) for j in range(radix)]
                    butterflies.append((is_whole or own < count, line, start, points))
                if number and not is_last:
                    k.barrier()
                for exists, line, start, points in butterflies:
                    group, phase = divmod(start, done)
                    for j in range(1, radix) if number else ():
                        root = roots[phase * (j * spacing // done)]
                        points[j] = times(points[j], (root[0], root[1]))
                    with k.when(exists), k.when(not is_last or block * self.block_lines + line < lines):
                        for j, value in enumerate(transformed(points)):
                            point = group * (done * radix) + phase + j * done
                            if is_last:
                                in_array(results[0], line)[point], in_array(results[1], line)[point] = value
                            else:
                                shared[self._shared_place(line, point)] = vector(value)
                if not is_last:
                    k.barrier()

    def _butterfly(self, number: Value, spacing: int) -> tuple[Value, Value]:
        """A butterfly's line in the block, and its first point. Neighbouring threads take neighbours in memory."""
        if self.stride == 1:
            return divmod(number, spacing)
        return number % self.block_lines, number // self.block_lines

    def _shared_place(self, line: Value, point: Value) -> Value:
        """Where a point lies in LDS. The padding spreads the results of neighbouring butterflies over the banks."""
        place = line * self.length + point if self.stride == 1 else point * self.block_lines + line
        return place + place // _THREAD_POINTS
