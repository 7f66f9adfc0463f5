"""Depthwise and other thin convolutions as sums of shifted slices, which fuse like any elementwise code."""

from itertools import product

from hlocc.ir import DType, Instruction
from hlocc.ir.array import Array, concatenate
from hlocc.ir.convolution import FILTER_GRADIENT
from hlocc.kernels.convolution.select.recognition import Call, padded, without_input_gradient


def as_stencil(call: Call, result_type: DType) -> Instruction:
    c, first, second = without_input_gradient(call)
    edges = [(axis.pad, max(axis.reach - axis.pad - axis.inputs, 0)) for axis in c.axes]
    x, other, terms = Array(padded(first, [(0, 0), *edges])), Array(second).astype(c.sum_type), []
    for *taps, channel in product(*map(range, c.filter_dims[:-1])):
        starts = [tap * axis.dilation for tap, axis in zip(taps, c.axes)]
        window = [slice(n, n + (a.outputs - 1) * a.stride + 1, a.stride) for n, a in zip(starts, c.axes)]
        shifted = x[:, *window, channel :: c.channels].astype(c.sum_type)
        shifted = shifted.broadcast((*shifted.dims, c.features), range(x.rank)).reshape(c.output_dims)
        if c.kind == FILTER_GRADIENT:
            terms.append((shifted * other).sum(*range(x.rank - 1)))
        else:
            terms.append(shifted * other[*taps, channel])
    if c.kind == FILTER_GRADIENT:
        return concatenate(terms, 0).reshape(c.filter_dims).astype(result_type).inst
    return sum(terms[1:], terms[0]).astype(result_type).inst
