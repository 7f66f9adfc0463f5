"""Brings a convolution into the form that cuDNN and MIOpen take, and asks for an algorithm."""

from math import prod

from hlocc.ir import Instruction, Shape, build
from hlocc.ir.convolution import FILTER_GRADIENT, INPUT_GRADIENT, Algorithm, Axis, Convolution
from hlocc.kernels.convolution.op import PlannedConvolution
from hlocc.kernels.convolution.select.recognition import Call, padded
from hlocc.passes.context import Context

LIBRARY = "convolution"
_MIN_SCRATCH_LIMIT = 32 << 20


class Library:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._algorithms: dict[Convolution, Algorithm | None] = {}

    def call(self, call: Call) -> Instruction | None:
        """The convolution as a library call, or None if the library cannot do it."""
        original, first, second = call
        rank = len(original.axes)
        edges = [(0, 0), *map(_explicit_padding, original.axes)]
        axes = [
            axis._replace(inputs=axis.inputs + low + high, pad=axis.pad - low)
            for axis, (low, high) in zip(original.axes, edges[1:])
        ]
        c = original._replace(axes=(*[Axis(1, 1, 1)] * (2 - rank), *axes))
        if rank > 3 or min(c.input_dims) < 1 or max(map(prod, (c.input_dims, c.output_dims))) >= 2**31:
            return None
        if c not in self._algorithms:
            self._algorithms[c] = self._choose(c)
        if (plan := self._algorithms[c]) is None:
            return None

        if c.kind != INPUT_GRADIENT:
            first = padded(first, edges)
        if c.kind != FILTER_GRADIENT:
            second = build.transpose(second, (rank + 1, *range(rank + 1)))
        dims = original._replace(axes=tuple(axes)).operand_and_result_dims[-1]
        if c.kind == FILTER_GRADIENT:
            dims = (dims[-1], *dims[:-1])
        result = build.make(PlannedConvolution(c, plan), first, second, shape=Shape(c.dtype, dims))
        if c.kind == FILTER_GRADIENT:
            return build.transpose(result, (*range(1, rank + 2), 0))
        return padded(result, [(-low, -high) for low, high in edges]) if c.kind == INPUT_GRADIENT else result

    def _choose(self, c: Convolution) -> Algorithm | None:
        options = self._context.options
        sizes = sum(map(prod, (c.input_dims, c.filter_dims, c.output_dims))) * c.dtype.itemsize
        limit = Algorithm(None, max(_MIN_SCRATCH_LIMIT, sizes), options.deterministic)
        answer = self._context.device.ask(LIBRARY, c.configuration(limit) | {"autotune": options.autotune})
        if answer is None:  # cross-compiling
            return limit
        if not answer["supported"]:
            return None
        return Algorithm(answer["algorithm"], answer["scratch_bytes"], options.deterministic)


def _explicit_padding(axis: Axis) -> tuple[int, int]:
    """What to add to each end of the input, since the libraries pad both alike and derive the output's size."""
    high = axis.reach - axis.pad - axis.inputs
    shared = max(0, min(axis.pad, high + axis.stride - 1, (axis.taps - 1) * axis.dilation))
    return axis.pad - shared, 0 if high <= shared < high + axis.stride else high - shared
