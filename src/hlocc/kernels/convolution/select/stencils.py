"""Depthwise and other thin convolutions as sums of shifted slices, which fuse like any elementwise code."""

from functools import reduce
from itertools import product

from hlocc.ir import DType, Instruction, build, dtypes
from hlocc.ir.convolution import FILTER_GRADIENT, INPUT_GRADIENT
from hlocc.kernels.convolution.select.recognition import Call, padded, with_inserted_zeros

LARGEST_STENCIL = 49  # terms


def as_stencil(call: Call, result_type: DType) -> Instruction:
    c, x, other = with_inserted_zeros(call) if call.convolution.kind == INPUT_GRADIENT else call
    dtype, rank = dtypes.F64 if c.dtype is dtypes.F64 else dtypes.F32, len(c.axes)
    x = padded(x, [(0, 0), *((axis.pad, max(axis.reach - axis.pad - axis.inputs, 0)) for axis in c.axes)])
    other, terms = build.convert(other, dtype), []
    for *taps, channel in product(*map(range, c.filter_dims[:-1])):
        starts = (0, *(tap * axis.dilation for tap, axis in zip(taps, c.axes)), channel)
        strides = (1, *(axis.stride for axis in c.axes), c.channels)
        dims = (*c.output_dims[:-1], c.groups)
        limits = tuple(start + (size - 1) * stride + 1 for start, size, stride in zip(starts, dims, strides))
        shifted = build.convert(build.make("slice", x, starts=starts, limits=limits, strides=strides), dtype)
        shifted = build.reshape(build.broadcast(shifted, (*dims, c.features), range(rank + 2)), c.output_dims)
        if c.kind == FILTER_GRADIENT:
            terms.append(build.sum_over(build.make("multiply", shifted, other), range(rank + 1)))
        else:
            corner = [*taps, channel]
            weight = build.slice_(other, [*corner, 0], [*(n + 1 for n in corner), other.dims[-1]])
            weight = build.broadcast(build.reshape(weight, other.dims[-1:]), c.output_dims, [rank + 1])
            terms.append(build.make("multiply", shifted, weight))
    if c.kind == FILTER_GRADIENT:
        total = build.reshape(build.make("concatenate", *terms, dimension=0), c.filter_dims)
    else:
        total = reduce(lambda total, term: build.make("add", total, term), terms)
    return build.convert(total, result_type)
