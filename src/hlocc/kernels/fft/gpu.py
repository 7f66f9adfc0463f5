"""Whole Fourier transforms in one GPU block, by Stockham's passes.

A lane holds about 16 points and does their butterflies in registers. Between passes, they change lanes in LDS.
"""

from math import prod

from hlocc.codegen.writer import Reg
from hlocc.dsl.source import LlvmSource
from hlocc.kernels.fft.butterfly import Complex, times, transformed
from hlocc.kernels.fft.steps import FourierLines
from hlocc.kernels.matmul.gpu.arrays import MatmulWriter
from hlocc.passes.expand.fft_lines import BLOCK_POINTS, radices_of
from hlocc.targets import Target

_LANE_POINTS = 16
_LANES = BLOCK_POINTS // _LANE_POINTS


def emit_on_gpu(kernel: FourierLines, name: str, target: Target) -> LlvmSource:
    emitter = _Emitter(MatmulWriter(target), kernel)
    for number, radix in enumerate(emitter.radices):
        emitter.one_pass(prod(emitter.radices[:number]), radix)
    return emitter.w.source(name, (-(-emitter.all_lines // emitter.lines), 1, 1), _LANES)


class _Emitter:
    def __init__(self, w: MatmulWriter, kernel: FourierLines) -> None:
        self.w, self.length, self.stride = w, kernel.length, kernel.stride
        self.radices, self.all_lines = radices_of(kernel.length), kernel.batch * kernel.stride
        # As many lines as give no lane more than its points in any pass.
        points = _LANES * min(_LANE_POINTS // radix * radix for radix in self.radices)
        self.lines = max(points // kernel.length, 1)
        pointers = w.arguments(5, 3)
        self.inputs, self.roots, self.outputs = pointers[:2], pointers[2], pointers[3:]
        self.shared = w.shared_array("double", BLOCK_POINTS + BLOCK_POINTS // _LANE_POINTS)

    def one_pass(self, done: int, radix: int) -> None:
        """Joins transforms of `done` points, `radix` at a time."""
        w, spacing, butterflies = self.w, self.length // radix, []
        read, count = self.read_input if done == 1 else self.read_shared, self.lines * spacing
        for first in range(0, count, _LANES):
            number = w.binary("add", w.thread_id(), first)
            exists = w.binary("icmp ult", number, count) if first + _LANES > count else None
            line, start = self.butterfly(
                w.intrinsic("umin", number, count - 1) if exists else number, spacing
            )
            points = [read(line, w.binary("add", start, n * spacing)) for n in range(radix)]
            butterflies.append((exists, line, start, points))
        is_last = done * radix == self.length
        if done > 1 and not is_last:
            w.barrier()
        for exists, line, start, points in butterflies:
            group, phase = w.digits(start, [done])
            for n in range(1, radix if done > 1 else 0):
                root = self.pair(self.roots, w.binary("mul", phase, n * spacing // done))
                points[n] = times(w, points[n], root)
            places = [w.sum_of((group, done * radix), (phase, 1), (n, done)) for n in range(radix)]
            with w.when(exists):
                write = self.write_output if is_last else self.write_shared
                write(line, list(zip(places, transformed(w, points))))
        if not is_last:
            w.barrier()

    def butterfly(self, number: Reg, spacing: int) -> list[Reg]:
        """Its line in the block, and its first point. Neighbouring lanes take neighbours in memory."""
        return (
            self.w.digits(number, [spacing])
            if self.stride == 1
            else self.w.digits(number, [self.lines])[::-1]
        )

    def whole_line(self, line: Reg) -> Reg:
        return self.w.sum_of((self.w.block_id(), self.lines), (line, 1))

    def in_array(self, line: Reg, point: Reg) -> Reg:
        """A line past the last is the last again."""
        batch, column = self.w.digits(
            self.w.intrinsic("umin", self.whole_line(line), self.all_lines - 1), [self.stride]
        )
        return self.w.sum_of((batch, self.length * self.stride), (point, self.stride), (column, 1))

    def in_shared(self, line: Reg, point: Reg) -> Reg:
        """The padding spreads the results of neighbouring butterflies over the banks."""
        steps = (self.length, 1) if self.stride == 1 else (1, self.lines)
        place = self.w.sum_of(*zip((line, point), steps))
        return self.w.binary("add", place, self.w.binary("udiv", place, _LANE_POINTS))

    def pair(self, array: Reg, place: Reg) -> Complex:
        both = self.w.load(self.w.address(array, "double", place), "float", 2, 8)
        return self.w.lane(both, 0), self.w.lane(both, 1)

    def read_input(self, line: Reg, point: Reg) -> Complex:
        w, place = self.w, self.in_array(line, point)
        real, imaginary = (w.load(w.address(array, "float", place), "float", 0, 4) for array in self.inputs)
        return real, imaginary

    def read_shared(self, line: Reg, point: Reg) -> Complex:
        return self.pair(self.shared, self.in_shared(line, point))

    def write_shared(self, line: Reg, placed: list[tuple[Reg, Complex]]) -> None:
        for point, value in placed:
            self.w.store(
                self.w.vector(value), self.w.address(self.shared, "double", self.in_shared(line, point)), 8
            )

    def write_output(self, line: Reg, placed: list[tuple[Reg, Complex]]) -> None:
        w = self.w
        with w.when(w.binary("icmp ult", self.whole_line(line), self.all_lines)):
            for point, value in placed:
                for array, part in zip(self.outputs, value):
                    w.store(part, w.address(array, "float", self.in_array(line, point)), 4)
