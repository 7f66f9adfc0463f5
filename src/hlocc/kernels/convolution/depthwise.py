"""A depthwise convolution, or the gradient of its filter, on a GPU.

Along the last spatial axis, outputs are cut into strips and taps into lines. A thread meets a strip with a line, so
that each input that it loads serves several taps. The forward kernel gives it a strip and loops over the lines. The
gradient gives it a line and loops over the strips.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from hlocc.dsl import (
    BLOCK,
    Condition,
    Integer,
    KernelBuilder,
    Ref,
    Value,
    fma,
    from_storage,
    linear,
    select,
    unravel,
)
from hlocc.intmath import ceil_div
from hlocc.ir import DType
from hlocc.ir.convolution import FORWARD, Convolution
from hlocc.ir.dtypes import BF16, F32, U32
from hlocc.ir.shape import row_major_strides
from hlocc.kernels.convolution.op import DepthwisePlan
from hlocc.plan.spec import LlvmKernel


@dataclass(frozen=True)
class _Pieces:
    """The positions of an array, with the last axis cut into pieces of `length`."""

    dims: tuple[int, ...]
    length: int

    @property
    def counts(self) -> tuple[int, ...]:
        return *self.dims[:-1], ceil_div(self.dims[-1], self.length)

    def start(self, piece: Value) -> list[Value]:
        *outer, last = unravel(piece, *self.counts[1:])
        return [*outer, last * self.length]

    def positions(self, piece: Value) -> list[tuple[Integer, Condition]]:
        """Each row-major position of a piece, and whether it exists."""
        start, size = self.start(piece), self.dims[-1]
        first, certain = linear(start, row_major_strides(self.dims), U32), size % self.length or self.length
        return [(first + n, n < certain or start[-1].signed < size - n) for n in range(self.length)]


@dataclass(frozen=True)
class DepthwiseConvolution(LlvmKernel):
    convolution: Convolution
    plan: DepthwisePlan
    result_type: DType

    def build(self, k: KernelBuilder) -> None:
        c, plan = self.convolution, self.plan
        image, other, result = (
            array.indexed_by(U32).strided(c.groups, 1).vectors(plan.groups, aligned=True)
            for array in k.arguments([c.dtype, c.dtype], [self.result_type])
        )
        strips, lines = _Pieces(c.output_dims[:-1], plan.outputs), _Pieces(c.filter_dims[:-2], plan.taps)
        strip_count, line_count, vectors = prod(strips.counts), prod(lines.counts), c.groups // plan.groups
        shares = strip_count if c.kind == FORWARD else plan.splits * line_count
        zero = k.constant(0, F32, plan.groups)

        def forward(strip: Value, group: Value) -> None:
            sums = k.vars([zero] * plan.outputs)
            with k.range(line_count) as line:
                inputs = self._inputs(image, group, strips.start(strip), lines.start(line))
                for t, (tap, exists) in enumerate(lines.positions(line)):
                    weight = _load(other, tap, group, exists)
                    sums.values = _added(sums.values, [row[t] for row in inputs], weight, exists)
            for (pixel, exists), total in zip(strips.positions(strip), sums.values):
                with k.when(exists):
                    result[pixel, group] = total

        def filter_gradient(split: Value, line: Value, group: Value) -> None:
            sums = k.vars([zero] * plan.taps)
            with k.range(split, strip_count, plan.splits) as strip:
                inputs = self._inputs(image, group, strips.start(strip), lines.start(line))
                for row, (pixel, exists) in zip(inputs, strips.positions(strip)):
                    sums.values = _added(sums.values, row, _load(other, pixel, group, exists), exists)
            for (tap, exists), total in zip(lines.positions(line), sums.values):
                with k.when(exists):
                    result[split * c.patch + tap, group] = total

        with k.grid(ceil_div(shares * vectors, BLOCK)) as block:
            share, vector = divmod(block * BLOCK + k.thread, vectors)
            with k.when(share < shares):
                if c.kind == FORWARD:
                    forward(share, vector * plan.groups)
                else:
                    filter_gradient(*divmod(share, line_count), vector * plan.groups)

    def _inputs(
        self, image: Ref, group: Value, strip: Sequence[Value], line: Sequence[Value]
    ) -> list[list[Value]]:
        """For each output of a strip, the input that each tap of a line meets. Each is loaded once."""
        c, plan, last = self.convolution, self.plan, self.convolution.axes[-1]
        # In the padding a coordinate wraps around, so one unsigned comparison tests both ends.
        corner = [
            linear((o, t), (axis.stride, axis.dilation), U32) - axis.pad
            for o, t, axis in zip(strip[1:], line, c.axes)
        ]
        start = strip[0]
        for position, axis in zip(corner, c.axes):
            start = start * axis.inputs + position
        is_inside: Condition = True
        for position, axis in zip(corner, c.axes[:-1]):
            is_inside &= position < axis.inputs
        offsets = [
            [o * last.stride + t * last.dilation for t in range(plan.taps)] for o in range(plan.outputs)
        ]
        loaded = {
            offset: _load(image, start + offset, group, is_inside & (corner[-1] + offset < last.inputs))
            for offset in sorted({offset for row in offsets for offset in row})
        }
        return [[loaded[offset] for offset in row] for row in offsets]


def _added(sums: Sequence[Value], inputs: Sequence[Value], factor: Value, exists: Condition) -> list[Value]:
    """Each sum plus its input times the factor. An infinite input must not meet the zero that stands for none."""
    return [select(exists, fma(x, factor, total), total) for x, total in zip(inputs, sums)]


def _load(array: Ref, position: Integer, group: Value, exists: Condition) -> Value:
    """A thread's groups at one pixel or tap, or zeros. Pairs of 16-bit elements are handled as whole words."""
    raw = array.raw[position if exists is True else select(exists, position, 0), group]
    if raw.lanes == 1:
        return from_storage(select(exists, raw, 0), array.dtype)
    words = select(exists, raw.bitcast(U32), 0)
    if array.dtype is not BF16:
        return from_storage(words.bitcast(raw.dtype), array.dtype)
    interleaved = [n // 2 + n % 2 * words.lanes for n in range(raw.lanes)]
    return (words << 16).shuffle(interleaved, words & 0xFFFF0000).bitcast(F32)
