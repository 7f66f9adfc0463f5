"""Seeded arguments and constants, chosen so that two right compilers agree."""

import math
import re

import numpy as np

from hlocc.ir import ops
from hlocc.ir.dtypes import BY_NAME
from hlocc.ir.match import combiner_opcode, identity_of

_ELIDED = re.compile(r"((\w+)\[([\d,]*)\](?:\{[^{}]*\})? constant\()\{\.\.\.\}\)")
_DISTINCT_SAMPLES = 3


def fill_constants(text):
    """Writes seeded values in place of `{...}`, so that both compilers read the same ones."""

    def literal(match):
        dims = [int(size) for size in match[3].split(",") if size]
        values = _draw(BY_NAME[match[2]], dims, _positive, np.random.default_rng(match.start()))
        nested = repr(values.astype(float if BY_NAME[match[2]].is_float else int).tolist())
        return f"{match[1]}{nested.replace('[', '{').replace(']', '}')})"

    return _ELIDED.sub(literal, text)


def _signed(rng, dims):
    return rng.standard_normal(dims)


def _positive(rng, dims):
    """Vectors may be variances, so they are near one. Arrays may be weights, so their products stay near one."""
    if len(dims) < 2:
        return rng.uniform(0.5, 1, dims)
    return rng.standard_normal(dims) / math.sqrt(max(math.prod(dims) / max(*dims, 1), *dims[-2:], 1))


def _draw(dtype, dims, draw, rng):
    if dtype.is_complex:
        return np.asarray(draw(rng, dims) + 1j * draw(rng, dims)).astype(dtype.numpy)
    values = (
        draw(rng, dims)
        if dtype.is_float
        else rng.integers(0, 8 if draw is _signed and dtype.bits > 2 else 2, dims)
    )
    return np.asarray(values).astype(dtype.numpy)


def distributions(module):
    """In the order to try them, until the reference is finite."""
    return [_positive] if _clamped_norms(module) else [_signed, _positive]


def arguments(module, draw, seed):
    """For an inlined module."""
    rng = np.random.default_rng(seed)
    arrays = {p: _draw(p.dtype, p.dims, draw, rng) for p in module.entry.parameters}

    def choose(inst, values):
        inst = inst.operands[0] if inst.opcode == "broadcast" else inst
        if inst in arrays:
            arrays[inst] = np.broadcast_to(values, inst.dims).astype(inst.dtype.numpy)

    # A reduction may apply its initial value any number of times, so that one has to be the identity.
    for inst in module.entry.instructions:
        if isinstance(inst.op, ops.Reduce) and (opcode := combiner_opcode(inst.op.to_apply)):
            choose(inst.operands[1], identity_of(opcode, inst.operands[1].dtype))
    if _clamped_norms(module):
        _condition_training_step(module, rng, choose)
    return list(arrays.values())


def _condition_training_step(module, rng, choose):
    """Batch norms followed by ReLU6, whose gradient jumps at 0.

    One value that rounds to the other side of 0 changes the gradients by about 1e-3, and random inputs have
    hundreds of those. So the batch repeats a few samples, and 0 lies in the tail of each feature.
    """
    for inst in module.entry.instructions:
        if inst.opcode == "convolution":
            images = inst.operands[0]
            if images.opcode == "parameter":
                samples = rng.standard_normal((_DISTINCT_SAMPLES, *images.dims[1:]))
                choose(images, np.resize(samples, images.dims))
        elif inst.opcode == "batch-norm-training":  # a large mean makes the filters' gradients cancel
            choose(inst.operands[2], rng.uniform(-0.1, 0.1, inst.operands[2].dims))
    for clamp, norm in _clamped_norms(module):
        scale, offset = norm.operands[1:]
        values = _DISTINCT_SAMPLES * math.prod(clamp.dims[2:])
        # The fewer values a feature has, the nearer 0 can be, and the more of them are cut off.
        deviations = min(math.sqrt(2 * math.log(max(values / 8, 1))), 3.1)
        scales = rng.uniform(0.25, 0.5, scale.dims)
        choose(scale, scales)
        choose(offset, deviations * scales)
        choose(clamp.operands[2], 6)


def _clamped_norms(module):
    clamps = [inst for inst in module.entry.instructions if inst.opcode == "clamp"]
    return [(x, y) for x in clamps for y in x.operands[1].operands if y.opcode == "batch-norm-training"]
