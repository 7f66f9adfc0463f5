"""Brings a convolution into the form that a generated kernel takes, and chooses the kernel's tiles."""

from math import prod

from hlocc.ir import DType, Instruction, Shape, build, dtypes
from hlocc.ir.convolution import FORWARD, INPUT_GRADIENT, Axis, Convolution, Tiling
from hlocc.kernels.convolution.op import PlannedConvolution
from hlocc.kernels.convolution.select.recognition import Call, flipped, padded, transposed_filter
from hlocc.targets import Target

CPU_BLOCK_ROWS = 96
_CPU_BLOCKS_WANTED = 16
_FEWEST_TERMS_PER_SPLIT = 512


def generate(call: Call, result_type: DType, target: Target) -> Instruction:
    if call.convolution.kind == INPUT_GRADIENT:
        return _by_phases(call, result_type, target)
    return _on_gpu(call, result_type, target) if target.is_gpu else _on_cpu(call, result_type, target)


def _by_phases(call: Call, result_type: DType, target: Target) -> Instruction:
    """An input gradient as a forward convolution that multiplies no inserted zeros.

    Input `q * stride + phase - pad` meets only the taps `j * stride + phase`, at the outputs `q - j`. So each
    phase is a dense convolution, and all are computed together as more features.
    """
    c, rank = call.convolution, len(call.convolution.axes)
    weights = padded(transposed_filter(call.second, c.groups), (), [axis.dilation - 1 for axis in c.axes])
    spans = weights.dims[:rank]
    phases = [min(axis.stride, span) for axis, span in zip(c.axes, spans)]
    taps = [-(-span // count) for span, count in zip(spans, phases)]
    weights = padded(weights, [(0, n * count - span) for n, count, span in zip(taps, phases, spans)])
    weights = build.reshape(weights, (*_interleaved(taps, phases), c.features, c.groups, c.channels))
    tap_axes, phase_axes = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    weights = build.transpose(weights, (*tap_axes, 2 * rank, 2 * rank + 1, *phase_axes, 2 * rank + 2))

    axes = []
    for axis, count in zip(c.axes, taps):
        first, end = axis.pad // axis.stride, -(-(axis.pad + axis.inputs) // axis.stride)
        axes.append(Axis(axis.outputs, count, end - first, pad=count - 1 - first))
    dense = c._replace(
        kind=FORWARD, channels=c.features, features=prod(phases) * c.channels, axes=tuple(axes)
    )
    weights = flipped(build.reshape(weights, dense.filter_dims), range(rank))
    result = generate(Call(dense, call.first, weights), result_type, target)

    result = build.reshape(result, (*dense.output_dims[:-1], c.groups, *phases, c.channels))
    order = _interleaved(list(range(1, rank + 1)), list(range(rank + 2, 2 * rank + 2)))
    result = build.transpose(result, (0, *order, rank + 1, 2 * rank + 2))
    missing = [axis.stride - count for axis, count in zip(c.axes, phases)]
    result = padded(result, [(0, n) for n in (0, *_interleaved([0] * rank, missing))])
    lengths = [new.outputs * axis.stride for new, axis in zip(axes, c.axes)]
    result = build.reshape(result, (c.batch, *lengths, c.groups * c.channels))
    starts = [0, *(axis.pad % axis.stride for axis in c.axes), 0]
    return build.slice_(result, starts, [start + size for start, size in zip(starts, c.input_dims)])


def _interleaved(first: list[int], second: list[int]) -> list[int]:
    return [item for pair in zip(first, second) for item in pair]


def _widened(x: Instruction, axis: int, groups: int, size: int) -> Instruction:
    """Pads or cuts each group along `axis` to `size`."""
    before, held, after = x.dims[:axis], x.dims[axis] // groups, x.dims[axis + 1 :]
    if held == size:
        return x
    x = padded(build.reshape(x, (*before, groups, held, *after)), [(0, 0)] * (axis + 1) + [(0, size - held)])
    return build.reshape(x, (*before, groups * size, *after))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _planned(
    call: Call, tiling: Tiling, original: Convolution, dtype: DType, result_type: DType
) -> Instruction:
    c, last = call.convolution, len(original.axes) + 1
    dims = c.output_dims if c.kind == FORWARD else c.filter_dims
    shape = Shape(dtype, (tiling.splits, *dims))
    result = build.make(PlannedConvolution(c, tiling), call.first, call.second, shape=shape)
    result = build.sum_over(result, [0]) if tiling.splits > 1 else build.reshape(result, dims)
    if c.kind != FORWARD:
        result = _widened(result, last - 1, 1, original.channels)
    return build.convert(_widened(result, last, c.groups, original.features), result_type)


def _on_gpu(call: Call, result_type: DType, target: Target) -> Instruction:
    """Channels and features are padded to whole vectors, so that every load is one."""
    (original, x, other), last = call, len(call.convolution.axes) + 1
    channels = _round_up(original.channels, 4 if original.channels <= 4 else 16 // original.dtype.itemsize)
    c = original._replace(channels=channels, features=_round_up(original.features, 8))
    other = _widened(other, last, c.groups, c.features)
    if c.kind == FORWARD:
        other = _widened(other, last - 1, 1, channels)
    tiling = gpu_tiling(c, target)
    dtype = result_type if tiling.splits == 1 else dtypes.F32
    return _planned(
        Call(c, _widened(x, last, c.groups, channels), other), tiling, original, dtype, result_type
    )


def gpu_tiling(c: Convolution, target: Target) -> Tiling:
    """Few distinct tilings, since each is a kernel to compile."""
    rows, terms = c.rows_and_terms
    name = "tf32" if c.dtype is dtypes.F32 and target.vendor == "nvidia" else c.dtype.name
    columns = 128 if c.features >= 128 else 64 if c.features > 32 else 32
    depth = 128 // c.dtype.itemsize
    if name not in target.matrix_types or (name == "tf32" and c.exact):
        tiling = Tiling(64, min(columns, 64), 16, 8, 1)
    elif name == "tf32":  # with two warps Triton avoids wgmma, which takes TF32 in one orientation only
        tiling = (
            Tiling(64, 64, depth, 2, 3)
            if c.features > 32
            else Tiling(128, 32 if c.features > 16 else 16, depth, 2, 3)
        )
    elif target.vendor == "nvidia":
        stages = 3 if target.lds_bytes < 160 << 10 else 4
        tiling = Tiling(128, columns, depth, 8 if columns == 128 else 4, stages)
    elif target.matrix_unit == "mfma":
        tiling = Tiling(128, columns, depth // 2, 4, 2)
    else:
        tiling = Tiling(64, min(columns, 64), 32, 4, 1)
    programs = c.groups * -(-rows // tiling.rows) * -(-c.features // tiling.columns)
    to_fill = target.compute_units * (8 if tiling.warps == 2 else 2)
    wanted = 1 if 4 * programs > to_fill and c.kind == FORWARD else to_fill // programs
    return tiling._replace(splits=max(1, min(wanted, terms // _FEWEST_TERMS_PER_SPLIT)))


def _on_cpu(call: Call, result_type: DType, target: Target) -> Instruction:
    """The input is padded once, and the other operand is cut into panels as wide as the kernel's tile."""
    original, x, other = call
    dtype = dtypes.F64 if original.dtype is dtypes.F64 else dtypes.F32
    width = (
        (4 if target.registers >= 32 and original.features > 32 else 2)
        * target.vector_bytes
        // dtype.itemsize
    )
    edges = [(axis.pad, axis.reach - axis.pad - axis.inputs) for axis in original.axes]
    # An edge that is only cut need not be: no output reads it.
    edges = [(low, max(high, 0)) if low >= 0 else (low, high) for low, high in edges]
    x = padded(build.convert(x, dtype), [(0, 0), *edges])
    axes = tuple(axis._replace(inputs=size, pad=0) for axis, size in zip(original.axes, x.dims[1:]))
    c = original._replace(dtype=dtype, features=_round_up(original.features, width), axes=axes)
    (rows, terms), panels = c.rows_and_terms, c.groups * c.features // width
    other = _widened(build.convert(other, dtype), len(axes) + 1, c.groups, c.features)
    other = build.transpose(build.reshape(other, (terms, panels, width)), (1, 0, 2))
    block_rows = _round_up(-(-rows // -(-rows // CPU_BLOCK_ROWS)), 6)
    wanted = _CPU_BLOCKS_WANTED // (panels * -(-rows // block_rows))
    splits = max(1, min(wanted, terms // _FEWEST_TERMS_PER_SPLIT))
    return _planned(Call(c, x, other), Tiling(block_rows, width, splits=splits), original, dtype, result_type)
