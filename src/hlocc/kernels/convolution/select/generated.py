"""Brings a convolution into the form that a generated kernel takes."""

from collections.abc import Sequence
from math import prod

from hlocc.intmath import ceil_div, round_up
from hlocc.ir import DType, Instruction, Shape, build, dtypes
from hlocc.ir.convolution import FORWARD, INPUT_GRADIENT, Axis, Convolution
from hlocc.kernels.convolution import tuning
from hlocc.kernels.convolution.implicit_gemm import FEATURE_VECTOR
from hlocc.kernels.convolution.op import CpuPlan, DepthwisePlan, ImplicitGemmPlan, PlannedConvolution
from hlocc.kernels.convolution.select.recognition import (
    Call,
    flipped,
    padded,
    transposed_filter,
    without_input_gradient,
)
from hlocc.passes.split_reductions import MAX_INTERLEAVED
from hlocc.targets import Target


def as_depthwise(call: Call, result_type: DType, target: Target) -> Instruction:
    call = without_input_gradient(call)
    c = call.convolution
    dtype = result_type if c.kind == FORWARD else dtypes.F32
    return build.convert(_planned(call, tuning.depthwise_plan(c, target), c, dtype), result_type)


def as_gemm(call: Call, result_type: DType, target: Target, variant: tuning.GemmVariant) -> Instruction:
    if call.convolution.kind == INPUT_GRADIENT:
        return _by_phases(call, result_type, target, variant)
    return build.convert(
        _on_gpu(call, result_type, target, variant) if target.is_gpu else _on_cpu(call, target), result_type
    )


def _by_phases(call: Call, result_type: DType, target: Target, variant: tuning.GemmVariant) -> Instruction:
    """An input gradient as a forward convolution that multiplies no inserted zeros.

    Input `q * stride + phase - pad` meets only the taps `j * stride + phase`, at the outputs `q - j`. So each
    phase is a dense convolution, and all are computed together as more features.
    """
    c, rank = call.convolution, len(call.convolution.axes)
    weights = padded(transposed_filter(call.second, c.groups), (), [axis.dilation - 1 for axis in c.axes])
    spans = weights.dims[:rank]
    phases = [min(axis.stride, span) for axis, span in zip(c.axes, spans)]
    taps = [ceil_div(span, count) for span, count in zip(spans, phases)]
    weights = padded(weights, [(0, n * count - span) for n, count, span in zip(taps, phases, spans)])
    weights = build.reshape(weights, (*_interleaved(taps, phases), c.features, c.groups, c.channels))
    tap_axes, phase_axes = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    weights = build.transpose(weights, (*tap_axes, 2 * rank, 2 * rank + 1, *phase_axes, 2 * rank + 2))

    axes = []
    for axis, count in zip(c.axes, taps):
        first, end = axis.pad // axis.stride, ceil_div(axis.pad + axis.inputs, axis.stride)
        axes.append(Axis(axis.outputs, count, end - first, pad=count - 1 - first))
    dense = c._replace(
        kind=FORWARD, channels=c.features, features=prod(phases) * c.channels, axes=tuple(axes)
    )
    weights = flipped(build.reshape(weights, dense.filter_dims), range(rank))
    result = as_gemm(Call(dense, call.first, weights), result_type, target, variant)

    result = build.reshape(result, (*dense.output_dims[:-1], c.groups, *phases, c.channels))
    order = _interleaved(range(1, rank + 1), range(rank + 2, 2 * rank + 2))
    result = build.transpose(result, (0, *order, rank + 1, 2 * rank + 2))
    missing = [axis.stride - count for axis, count in zip(c.axes, phases)]
    result = padded(result, [(0, n) for n in (0, *_interleaved([0] * rank, missing))])
    lengths = [new.outputs * axis.stride for new, axis in zip(axes, c.axes)]
    result = build.reshape(result, (c.batch, *lengths, c.groups * c.channels))
    starts = [0, *(axis.pad % axis.stride for axis in c.axes), 0]
    return build.slice_(result, starts, [start + size for start, size in zip(starts, c.input_dims)])


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second) for item in pair]


def _resized(x: Instruction, axis: int, groups: int, size: int) -> Instruction:
    """Pads or cuts each group along `axis` to `size`."""
    before, held, after = x.dims[:axis], x.dims[axis] // groups, x.dims[axis + 1 :]
    if held == size:
        return x
    x = padded(build.reshape(x, (*before, groups, held, *after)), [(0, 0)] * (axis + 1) + [(0, size - held)])
    return build.reshape(x, (*before, groups * size, *after))


def _planned(
    call: Call, plan: ImplicitGemmPlan | DepthwisePlan | CpuPlan, original: Convolution, dtype: DType
) -> Instruction:
    """The kernel's result, summed over its splits, and cut to the original's channels and features."""
    c, last = call.convolution, len(original.axes) + 1
    dims = c.operand_and_result_dims[-1]
    result = build.make(
        PlannedConvolution(c, plan), call.first, call.second, shape=Shape(dtype, (plan.splits, *dims))
    )
    result = build.sum_over(result, [0]) if plan.splits > 1 else build.reshape(result, dims)
    if c.kind != FORWARD:
        result = _resized(result, last - 1, 1, original.channels)
    return _resized(result, last, c.groups, original.features)


def _on_gpu(call: Call, result_type: DType, target: Target, variant: tuning.GemmVariant) -> Instruction:
    """Channels and features are padded to whole vectors, so that every load is one."""
    (original, x, other), last = call, len(call.convolution.axes) + 1
    channels = round_up(original.channels, 4 if original.channels <= 4 else 16 // original.dtype.itemsize)
    c = original._replace(channels=channels, features=round_up(original.features, FEATURE_VECTOR))
    other = _resized(other, last, c.groups, c.features)
    if c.kind == FORWARD:
        other = _resized(other, last - 1, 1, channels)
    plan = tuning.implicit_gemm_plan(c, target, variant)
    dtype = result_type if plan.splits == 1 else dtypes.F32
    return _planned(Call(c, _resized(x, last, c.groups, channels), other), plan, original, dtype)


def _on_cpu(call: Call, target: Target) -> Instruction:
    """The input is padded once, and the other operand is cut into panels as wide as the kernel's tile."""
    original, x, other = call
    dtype, width = original.sum_type, tuning.cpu_panel_columns(original, target)
    edges = [(axis.pad, axis.reach - axis.pad - axis.inputs) for axis in original.axes]
    # An edge that is only cut need not be: no output reads it.
    edges = [(low, max(high, 0)) if low >= 0 else (low, high) for low, high in edges]
    x = _padded_by_lines(build.convert(x, dtype), edges)
    axes = tuple(axis._replace(inputs=size, pad=0) for axis, size in zip(original.axes, x.dims[1:]))
    c = original._replace(dtype=dtype, features=round_up(original.features, width), axes=axes)
    other = _resized(build.convert(other, dtype), len(axes) + 1, c.groups, c.features)
    other = build.reshape(other, (c.rows_and_terms[1], c.groups * c.features // width, width))
    return _planned(Call(c, x, build.transpose(other, (1, 0, 2))), tuning.cpu_plan(c, width), original, dtype)


def _padded_by_lines(x: Instruction, edges: list[tuple[int, int]]) -> Instruction:
    """Pads an image. With few channels, a line of pixels is padded as one axis, so that it is copied by vectors."""
    *outer, channels = x.dims
    if not edges or channels > MAX_INTERLEAVED:
        return padded(x, [(0, 0), *edges])
    low, high = edges[-1]
    lines = build.reshape(x, (*outer[:-1], outer[-1] * channels))
    lines = padded(lines, [(0, 0), *edges[:-1], (low * channels, high * channels)])
    return build.reshape(lines, (*lines.dims[:-1], outer[-1] + low + high, channels))
