"""Whole Fourier transforms on the CPU, by Stockham's passes between two arrays on the stack.

Each lane of a vector has a line of its own, so the passes need no shuffles.
"""

from dataclasses import dataclass
from itertools import groupby

from hlocc.dsl import KernelBuilder, Ref, Value, minimum, transpose
from hlocc.intmath import ceil_div, previous_power_of_two
from hlocc.ir import DType
from hlocc.kernels.fft.butterfly import times, transformed
from hlocc.kernels.fft.lines import CPU_LINES, radices_of
from hlocc.plan.spec import LlvmKernel

_RADICES = (4, 2, 3, 5, 7)  # a larger one would not fit in 16 registers
_CACHED_BYTES = 512 << 10  # of both arrays


@dataclass(frozen=True)
class CpuFft(LlvmKernel):
    """The kernel of `FftLines`."""

    batch: int
    length: int
    stride: int
    dtype: DType

    def build(self, k: KernelBuilder) -> None:
        n, stride = self.length, self.stride
        real, imag, roots, *results = k.arguments([self.dtype] * 3, [self.dtype] * 2)
        outers, neighbours = (self.batch, stride) if stride > 1 else (1, self.batch)
        fitting = max(_CACHED_BYTES // (4 * n * self.dtype.itemsize), CPU_LINES)
        widest = max(k.target.vector_bytes // self.dtype.itemsize, 4)
        lanes = previous_power_of_two(min(widest, neighbours, fitting))
        groups = ceil_div(neighbours, lanes)
        # By array, point, and real or imaginary part.
        work = k.stack(self.dtype, 4 * n * lanes).strided(2 * n * lanes, 2 * lanes, lanes).vectors(lanes)
        with k.items(outers * groups, work=4 * n * lanes) as item:
            outer, group = divmod(item, groups)
            line = minimum(group * lanes, neighbours - lanes)  # the last lines overlap, with equal results
            start = outer * (n * stride) + line if stride > 1 else line * n
            for part, array in enumerate((real, imag)):
                self._copy(k, array.at(start), work.row(0).column(part), inwards=True)
            done, current = k.var(k.constant(1)), k.var(k.constant(0))
            for radix, run in groupby(radices_of(n, _RADICES)):
                with k.range(len(list(run))):
                    source, sink = work.row(current.value), work.row(1 - current.value)
                    self._pass(k, source, sink, roots.shaped(n, 2), done.value, radix)
                    done.value *= radix
                    current.value = 1 - current.value
            for part, array in enumerate(results):
                self._copy(k, array.at(start), work.row(current.value).column(part), inwards=False)

    def _copy(self, k: KernelBuilder, array: Ref, points: Ref, inwards: bool) -> None:
        """Copies between an array's lines and vectors of their points.

        Lines that lie one after the other are transposed in squares, of which the last overlaps.
        """
        n, lanes = self.length, points.lanes
        side = 1 if self.stride > 1 else lanes
        with k.range(0, n, side) as next_point:
            first = minimum(next_point, n - side)
            outside = array.strided(self.stride).at(first).strided(n).vectors(lanes)
            source, sink = (outside, points.at(first)) if inwards else (points.at(first), outside)
            for i, value in enumerate(transpose([source[i] for i in range(side)])):
                sink[i] = value

    def _pass(self, k: KernelBuilder, source: Ref, sink: Ref, roots: Ref, done: Value, radix: int) -> None:
        """Joins transforms of `done` points, `radix` at a time."""
        spacing = self.length // radix
        groups = spacing // done
        with k.range(groups) as group, k.range(done) as phase:
            inputs, outputs = source.at(group * done + phase, 0), sink.at(group * done * radix + phase, 0)
            points = [(inputs[j * spacing, 0], inputs[j * spacing, 1]) for j in range(radix)]
            for j in range(1, radix):
                root = roots.row(phase * groups * j)
                points[j] = times(points[j], (root[0], root[1]))
            for j, point in enumerate(transformed(points)):
                outputs[done * j, 0], outputs[done * j, 1] = point
