"""A depthwise convolution, or the gradient of its filter, on a GPU.

A lane slides along the last spatial axis, so that an input that it has loaded serves a whole line of taps. The
lines are a loop in the forward kernel, and have lanes of their own in the gradient.
"""

from collections.abc import Sequence
from math import prod

from hlocc.codegen import types
from hlocc.codegen.writer import Reg
from hlocc.dsl.source import LlvmSource
from hlocc.fusion.emit.gpu_loops import BLOCK
from hlocc.ir import dtypes
from hlocc.ir.convolution import FORWARD
from hlocc.ir.shape import row_major_strides
from hlocc.kernels.convolution.depthwise_spec import DepthwiseConvolution
from hlocc.kernels.matmul.gpu.arrays import MatmulWriter
from hlocc.targets import Target


def emit(kernel: DepthwiseConvolution, name: str, target: Target) -> LlvmSource:
    emitter = _Emitter(MatmulWriter(target), kernel)
    lanes = emitter.forward() if kernel.convolution.kind == FORWARD else emitter.filter_gradient()
    return emitter.w.source(name, (-(-lanes // BLOCK), 1, 1), BLOCK)


class _Emitter:
    def __init__(self, w: MatmulWriter, kernel: DepthwiseConvolution) -> None:
        self.w, self.c = w, kernel.convolution
        self.tiling, self.result_type = kernel.tiling, kernel.result_type
        self.image, self.other, self.result = w.arguments(3, 2)
        *self.outer_axes, self.axis = self.c.axes
        self.lines = [*(axis.taps for axis in self.outer_axes), -(-self.axis.taps // self.tiling.terms)]
        self.runs = [*(axis.outputs for axis in self.outer_axes), -(-self.axis.outputs // self.tiling.rows)]
        self.run_count, self.vectors = self.c.batch * prod(self.runs), self.c.groups // self.tiling.columns
        self.lane = w.sum_of((w.block_id(), BLOCK), (w.thread_id(), 1))
        self.share, vector = w.digits(self.lane, [self.vectors])
        self.group = w.binary("mul", vector, self.tiling.columns)
        self.zero = w.zero(dtypes.F32, self.tiling.columns)

    def forward(self) -> int:
        w = self.w
        with w.when(w.binary("icmp ult", self.share, self.run_count)):
            first = self.first_output(self.share)

            def add_line(line: Reg, sums: list[Reg]) -> list[Reg]:
                inputs = self.inputs(first, line)
                for number, (tap, exists) in enumerate(self.taps(line)):
                    weight = self.load(self.other, tap, exists)
                    sums = self.added(sums, [x[number] for x in inputs], weight, exists)
                return sums

            sums = w.loop(0, w.index(prod(self.lines)), add_line, [self.zero] * self.tiling.rows)
            for (pixel, exists), total in zip(self.outputs(first), sums):
                with w.when(exists):
                    self.store(pixel, total)
        return self.run_count * self.vectors

    def filter_gradient(self) -> int:
        w, lines, splits = self.w, prod(self.lines), self.tiling.splits
        split, line = w.digits(self.share, [lines])
        with w.when(w.binary("icmp ult", split, splits)):

            def add_run(run: Reg, sums: list[Reg]) -> list[Reg]:
                first = self.first_output(run)
                for inputs, (pixel, exists) in zip(self.inputs(first, line), self.outputs(first)):
                    sums = self.added(sums, inputs, self.load(self.other, pixel, exists), exists)
                return sums

            sums = w.loop(split, self.run_count, add_run, [self.zero] * self.tiling.terms, splits)
            for (tap, exists), total in zip(self.taps(line), sums):
                with w.when(exists):
                    self.store(w.sum_of((split, self.c.patch), (tap, 1)), total)
        return splits * lines * self.vectors

    def added(self, sums: list[Reg], inputs: list[Reg], factor: Reg, exists: Reg | None) -> list[Reg]:
        """An infinite input must not meet the zero that stands for a factor past the end."""
        totals = [self.w.intrinsic("fmuladd", x, factor, total) for x, total in zip(inputs, sums)]
        return [self.w.select(exists, new, old) if exists else new for new, old in zip(totals, sums)]

    def first_output(self, run: Reg) -> list[Reg]:
        *outer, last = self.w.digits(run, self.runs)
        return [*outer, self.w.binary("mul", last, self.tiling.rows)]

    def first_tap(self, line: Reg) -> list[Reg]:
        _, *outer, last = self.w.digits(line, self.lines)
        return [*outer, self.w.binary("mul", last, self.tiling.terms)]

    def outputs(self, first: Sequence[Reg]) -> list[tuple[Reg, Reg | None]]:
        return self.stretch(first, self.c.output_dims[:-1], self.tiling.rows)

    def taps(self, line: Reg) -> list[tuple[Reg, Reg | None]]:
        return self.stretch(self.first_tap(line), self.c.filter_dims[:-2], self.tiling.terms)

    def stretch(self, first: Sequence[Reg], dims: Sequence[int], length: int) -> list[tuple[Reg, Reg | None]]:
        """The positions of some neighbours along the last axis, and whether each exists."""
        w, certain = self.w, dims[-1] % length or length
        start = w.sum_of(*zip(first, row_major_strides(dims)))
        return [
            (
                w.binary("add", start, n),
                None if n < certain else w.binary("icmp slt", first[-1], dims[-1] - n),
            )
            for n in range(length)
        ]

    def inputs(self, first: Sequence[Reg], line: Reg) -> list[list[Reg]]:
        """For each output of a run, what each tap of one line of the filter meets."""
        w, last = self.w, self.axis
        corner = [
            w.binary("sub", w.sum_of((output, axis.stride), (tap, axis.dilation)), axis.pad)
            for output, tap, axis in zip(first[1:], self.first_tap(line), self.c.axes)
        ]
        start, is_inside = first[0], Reg("true", "i1")
        for position, axis in zip(corner, self.c.axes):
            start = w.binary("add", w.binary("mul", start, axis.inputs), position)
        for position, axis in zip(corner, self.outer_axes):
            is_inside = w.binary("and", is_inside, w.binary("icmp ult", position, axis.inputs))
        offsets = [
            [n * last.stride + tap * last.dilation for tap in range(self.tiling.terms)]
            for n in range(self.tiling.rows)
        ]
        loaded = {}
        for offset in sorted({offset for row in offsets for offset in row}):
            exists = w.binary("icmp ult", w.binary("add", corner[-1], offset), last.inputs)
            loaded[offset] = self.load(
                self.image, w.binary("add", start, offset), w.binary("and", is_inside, exists)
            )
        return [[loaded[offset] for offset in row] for row in offsets]

    def load(self, array: Reg, pixel: Reg, exists: Reg | None = None) -> Reg:
        """The lane's groups at one pixel or tap, or zeros."""
        w, dtype, count = self.w, self.c.dtype, self.tiling.columns
        element, size = types.memory_type(dtype), count * dtype.itemsize
        place = w.sum_of((w.select(exists, pixel, 0) if exists else pixel, self.c.groups), (self.group, 1))
        if size < 4:
            raw = w.load(w.address(array, element, place), element, count, size)
            return types.from_memory(w, w.select(exists, raw, 0) if exists else raw, dtype)
        words = w.load(w.address(array, element, place), "i32", size // 4, size)
        words = w.select(exists, words, 0) if exists else words
        if dtype is not dtypes.BF16:
            return types.from_memory(
                w, w.pure(f"bitcast {words} to <{count} x {element}>", element, count), dtype
            )
        low, high = w.binary("shl", words, 16), w.binary("and", words, 0xFFFF0000)
        halves = w.shuffle(low, [n // 2 + n % 2 * words.lanes for n in range(count)], high)
        return w.cast("bitcast", halves, "float")

    def store(self, pixel: Reg, total: Reg) -> None:
        w, dtype = self.w, self.result_type
        address = w.address(
            self.result, types.memory_type(dtype), w.sum_of((pixel, self.c.groups), (self.group, 1))
        )
        w.store(types.to_memory(w, total, dtype), address, min(self.tiling.columns * dtype.itemsize, 16))
