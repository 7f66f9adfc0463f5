"""Ops that are a few core ops each: clamp, bitcasts, reduce-precision, map and batch normalization."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hlocc.ir import Computation, Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import (
    Array,
    for_loop,
    full,
    iota,
    is_nan,
    make,
    maximum,
    minimum,
    operands_of,
    pack,
    rsqrt,
    unpack,
    where,
)
from hlocc.ir.graph import post_order
from hlocc.ir.match import combiner_opcode
from hlocc.ir.rewrite import instantiate
from hlocc.ir.shape import other_axes
from hlocc.passes.expand import special


def special_function(inst: Instruction) -> Array | None:
    if inst.dtype.is_complex:
        return None
    working = dtypes.F64 if inst.dtype is dtypes.F64 else dtypes.F32
    return special.FUNCTIONS[inst.opcode](*(x.astype(working) for x in operands_of(inst))).astype(inst.dtype)


def clamp(inst: Instruction) -> Array:
    low, x, high = operands_of(inst)
    return minimum(maximum(x, low), high)


def select(inst: Instruction) -> Array | None:
    return None if inst.operands[0].dims == inst.dims else where(*operands_of(inst))


def real_or_imag(inst: Instruction) -> Array | None:
    x = Array(inst.operands[0])
    return None if x.dtype.is_complex else getattr(x, inst.opcode)


def bitcast_convert(inst: Instruction) -> Array | None:
    """Expands a bitcast between types of different widths. The pieces of a wide element come lowest first."""
    x = Array(inst.operands[0])
    before, after = x.dtype.bits, inst.dtype.bits
    if before == after or x.dtype.is_complex or inst.dtype.is_complex:
        return None
    wide, result = (dtypes.unsigned(max(bits, 8)) for bits in (max(before, after), after))
    if before > after:
        pieces = x.bits()[..., None] >> iota([before // after], 0, wide) * after
        return (pieces & (1 << after) - 1).astype(result).view(inst.dtype)
    pieces = x.bits().astype(wide) & (1 << before) - 1
    joined = pieces[..., 0]
    for n in range(1, after // before):
        joined = joined | pieces[..., n] << n * before
    return joined.view(inst.dtype)


def reduce_precision(inst: Instruction) -> Array:
    x = Array(inst.operands[0])
    x = x.astype(dtypes.F32) if x.dtype.is_narrow else x
    info, bits, sign = x.dtype.finfo, x.bits(), 1 << x.dtype.bits - 1
    op = inst.op_as(ops.ReducePrecision)
    exponent_bits, mantissa_bits = op.exponent_bits, op.mantissa_bits
    if mantissa_bits >= info.nmant and exponent_bits >= info.nexp:
        return bits.view(x.dtype).astype(inst.dtype)
    if (dropped := info.nmant - mantissa_bits) > 0:
        bits = (bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1)) >> dropped << dropped
    if exponent_bits < info.nexp:
        bias, reach = (1 << info.nexp - 1) - 1, (1 << max(exponent_bits, 1) - 1) - 1
        exponent, zero = (bits & sign - 1) >> info.nmant, bits & sign
        infinity = zero | (2 * bias + 1) << info.nmant
        bits = where(exponent > bias + reach, infinity, where(exponent <= bias - reach, zero, bits))
    # As StableHLO has it, a format with no mantissa has no NaN either.
    return where(is_nan(x), x if mantissa_bits else np.inf, bits.view(x.dtype)).astype(inst.dtype)


def vectorize(computation: Computation, arguments: Sequence[Array]) -> list[Array]:
    """Returns the results of a scalar computation, applied to each element of arrays of one size."""
    dims = arguments[0].dims
    values = dict(zip(computation.parameters, arguments))
    for inst in computation.instructions:
        if inst in values or inst.opcode == "tuple":
            continue
        operands = [values[operand] for operand in inst.operands]
        if inst.shape.is_tuple or inst.shape.size != 1:
            return _element_by_element(computation, arguments)
        if inst.opcode == "constant":
            values[inst] = full(dims, inst.op_as(ops.Constant).literal.array.reshape(()), inst.dtype)
        elif inst.opcode in ("reshape", "broadcast"):
            values[inst] = operands[0]
        elif inst.op.is_elementwise or inst.opcode == "bitcast-convert":
            values[inst] = make(inst.op, *operands, shape=Shape(inst.dtype))
        else:
            return _element_by_element(computation, arguments)
    return [values[result] for result in computation.results]


def _element_by_element(computation: Computation, arguments: Sequence[Array]) -> list[Array]:
    count, size = len(arguments), arguments[0].size

    def step(i: Array, *state: Array) -> list[Array]:
        results = unpack(Array(instantiate(computation, [x.at(0, i)[0].inst for x in state[:count]])))
        return [*state[:count], *(y.updated(0, i, value[None]) for y, value in zip(state[count:], results))]

    outputs = [full([size], 0, result.dtype) for result in computation.results]
    if size:
        outputs = for_loop(size, step, [*(x.reshape([size]) for x in arguments), *outputs])[count:]
    return [y.reshape(arguments[0].dims) for y in outputs]


def separate(combiner: Computation) -> list[Computation] | None:
    """Returns one combiner for each operand, if no result depends on another operand."""
    count, parts = len(combiner.results), []
    for n, result in enumerate(combiner.results):
        own = combiner.parameters[n::count]
        copies = {old: build.parameter(number, old.shape) for number, old in enumerate(own)}
        for inst in post_order([result]):
            if inst not in copies:
                if inst.opcode == "parameter":
                    return None
                copies[inst] = Instruction(inst.op, inst.shape, [copies[x] for x in inst.operands])
        parts.append(Computation.of(combiner.name, [copies[old] for old in own], copies[result]))
    return parts


def reduce(inst: Instruction) -> Array | None:
    """Splits up sums, products and the like that only share a `reduce`, so that each gets its faster code."""
    op = inst.op_as(ops.Reduce)
    parts = separate(op.to_apply) if inst.shape.is_tuple else None
    if not parts or not all(map(combiner_opcode, parts)):
        return None
    operands = operands_of(inst)
    return pack([make(replace(op, to_apply=f), *operands[n :: len(parts)]) for n, f in enumerate(parts)])


def map_(inst: Instruction) -> Array:
    return vectorize(inst.op_as(ops.Combining).to_apply, operands_of(inst))[0]


def batch_norm(inst: Instruction) -> Array:
    working = dtypes.F64 if inst.operands[0].dtype is dtypes.F64 else dtypes.F32
    x, *rest = (operand.astype(working) for operand in operands_of(inst))
    op = inst.op_as(ops.BatchNorm)
    feature, epsilon = op.feature_index, op.epsilon
    axes, count = other_axes(x.rank, [feature]), x.size // x.dims[feature] if x.size else np.nan

    def spread(per_feature: Array) -> Array:
        return per_feature.broadcast(x.dims, [feature])

    if inst.opcode == "batch-norm-grad":
        scale, mean, variance, gradient = rest
        inverse = rsqrt(variance + epsilon)
        normal = (x - spread(mean)) * spread(inverse)
        d_scale, d_offset = (gradient * normal).sum(*axes), gradient.sum(*axes)
        centred = gradient - spread(d_offset / count) - normal * spread(d_scale / count)
        results = [centred * spread(scale * inverse), d_scale, d_offset]
    else:
        scale, offset, *moments = rest
        if not moments:
            mean = x.sum(*axes) / count
            moments = [mean, ((x - spread(mean)) * (x - spread(mean))).sum(*axes) / count]
        y = (x - spread(moments[0])) * spread(scale * rsqrt(moments[1] + epsilon)) + spread(offset)
        results = [y, *moments]
    results = [result.astype(shape.dtype) for result, shape in zip(results, inst.shape.leaves())]
    return pack(results) if inst.shape.is_tuple else results[0]
