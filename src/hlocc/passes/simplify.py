"""Algebraic rules, as a table keyed by opcode. None changes a NaN, an infinity or the sign of a zero.

For example, `rsqrt(broadcast(reshape(reshape(v))))` becomes `broadcast(rsqrt(reshape(v)))`.
"""

from collections.abc import Callable
from itertools import accumulate
from math import prod

import numpy as np

from hlocc.ir import DType, Instruction, Module, Shape, build, ops
from hlocc.ir.match import SPLAT_VIEWS, combiner_opcode, identity_of, splat_value
from hlocc.ir.ops import ELEMENTWISE
from hlocc.ir.rewrite import Rule, rewrite, rewrite_module
from hlocc.ir.shape import inverse
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.dense_scatter import while_copying, without_scatter
from hlocc.passes.one_hot import sum_of_one_hot
from hlocc.passes.upsampling import gather_as_broadcast, scatter_as_reduction

_SPLATS = {*SPLAT_VIEWS, "constant"}
_RULES: dict[str, list[Rule]] = {
    "get-tuple-element": [through_tuple],
    "gather": [gather_as_broadcast],
    "reduce": [sum_of_one_hot],
    "scatter": [without_scatter, scatter_as_reduction],
}


def _rule(*opcodes: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for opcode in opcodes:
            _RULES.setdefault(opcode, []).append(rule)
        return rule

    return register


def simplify(module: Module) -> None:
    rewrite_module(module, _first_match)
    if not module.entry.has("scatter"):
        return
    kept = {p for number, p in enumerate(module.entry.parameters) if number not in module.donations}
    into_kept = {x for x in module.entry.instructions if x.opcode == "scatter" and x.operands[0] in kept}
    if into_kept:
        rewrite(module.entry, lambda inst: while_copying(inst) if inst in into_kept else None)


def _first_match(inst: Instruction) -> Instruction | None:
    for rule in _RULES.get(inst.opcode, ()):
        if (replacement := rule(inst)) is not None:
            return replacement
    return None


def _operand_if(inst: Instruction, opcode: str) -> Instruction | None:
    return inst.operands[0].operands[0] if inst.operands[0].opcode == opcode else None


# Layout ops


@_rule("reshape", "transpose", "slice", "reverse", "dynamic-slice", "gather")
def _of_splat(inst: Instruction) -> Instruction | None:
    scalar = _operand_if(inst, "broadcast")
    return build.broadcast(scalar, inst.dims, ()) if scalar and not scalar.dims else None


@_rule("reshape")
def _reshape(inst: Instruction) -> Instruction | None:
    x = inst.operands[0]
    if x.dims == inst.dims:
        return x
    if x.opcode == "reshape":
        return build.reshape(x.operands[0], inst.dims)
    if not isinstance(x.op, ops.Broadcast):
        return None
    before, after = ([axis for axis, size in enumerate(v.dims) if size != 1] for v in (x, inst))
    if [x.dims[a] for a in before] == [inst.dims[a] for a in after]:
        moved = dict(zip(before, after))
        if all(axis in moved for axis in x.op.dimensions):
            return build.broadcast(x.operands[0], inst.dims, [moved[axis] for axis in x.op.dimensions])
    return None


@_rule("broadcast")
def _broadcast(inst: Instruction) -> Instruction | None:
    """Afterwards a broadcast repeats something, its operand has no unit dimensions, and its axes are in order."""
    x, axes = inst.operands[0], inst.op_as(ops.Broadcast).dimensions
    if isinstance(x.op, ops.Broadcast) and 1 not in x.operands[0].dims:
        return build.broadcast(x.operands[0], inst.dims, [axes[axis] for axis in x.op.dimensions])
    if 1 in x.dims:
        kept = [axis for axis, size in enumerate(x.dims) if size != 1]
        return build.broadcast(
            build.reshape(x, [x.dims[a] for a in kept]), inst.dims, [axes[a] for a in kept]
        )
    if len(axes) > 1 and list(axes) != sorted(axes):
        return build.broadcast(build.transpose(x, inverse(axes)), inst.dims, sorted(axes))
    return build.reshape(x, inst.dims) if prod(x.dims) == prod(inst.dims) else None


@_rule("transpose")
def _transpose(inst: Instruction) -> Instruction | None:
    x, order = inst.operands[0], inst.op_as(ops.Transpose).dimensions
    if isinstance(x.op, ops.Transpose):
        return build.transpose(x.operands[0], [x.op.dimensions[axis] for axis in order])
    if isinstance(x.op, ops.Broadcast):
        return build.broadcast(x.operands[0], inst.dims, [order.index(axis) for axis in x.op.dimensions])
    moving = [axis for axis in order if x.dims[axis] != 1]
    return build.reshape(x, inst.dims) if moving == sorted(moving) else None


@_rule("slice")
def _slice(inst: Instruction) -> Instruction | None:
    x, op = inst.operands[0], inst.op_as(ops.Slice)
    starts, limits = op.starts, op.limits
    if x.dims == inst.dims:
        return x
    if set(op.strides) != {1}:
        return None
    if isinstance(x.op, ops.Slice) and set(x.op.strides) == {1}:
        shifted = ([a + b for a, b in zip(bounds, x.op.starts)] for bounds in (starts, limits))
        return build.slice_(x.operands[0], *shifted)
    if isinstance(x.op, ops.Concatenate):
        axis = x.op.dimension
        for piece, first in zip(x.operands, accumulate((p.dims[axis] for p in x.operands), initial=0)):
            if first <= starts[axis] and limits[axis] <= first + piece.dims[axis]:
                shifted = (
                    [n - first if a == axis else n for a, n in enumerate(bounds)]
                    for bounds in (starts, limits)
                )
                return build.slice_(piece, *shifted)
    return None


@_rule("pad")
def _pad(inst: Instruction) -> Instruction | None:
    op = inst.op_as(ops.Pad)
    return None if any(op.low + op.high + op.interior) else inst.operands[0]


@_rule("reverse")
def _reverse(inst: Instruction) -> Instruction | None:
    return (
        None if any(inst.dims[axis] > 1 for axis in inst.op_as(ops.Reverse).dimensions) else inst.operands[0]
    )


@_rule("concatenate")
def _concatenate(inst: Instruction) -> Instruction | None:
    pieces = [piece for piece in inst.operands if piece.shape.size]
    return pieces[0] if len(pieces) == 1 else None


@_rule("dynamic-slice")
def _dynamic_slice(inst: Instruction) -> Instruction | None:
    x, *starts = inst.operands
    known = [
        0 if size == whole else splat_value(start) for start, size, whole in zip(starts, inst.dims, x.dims)
    ]
    if any(start is None for start in known):
        return None
    corner = [min(max(int(start), 0), whole - size) for start, size, whole in zip(known, inst.dims, x.dims)]
    return build.slice_(x, corner, [start + size for start, size in zip(corner, inst.dims)])


@_rule("dynamic-update-slice")
def _dynamic_update_slice(inst: Instruction) -> Instruction | None:
    x, update = inst.operands[:2]
    return update if update.dims == x.dims else x if update.shape.size == 0 else None


@_rule("reduce")
def _reduce_of_one(inst: Instruction) -> Instruction | None:
    x, opcode = inst.operands[0], combiner_opcode(inst.op_as(ops.Combining).to_apply)
    if opcode and x.shape.size == inst.shape.size and x.dtype is inst.dtype:
        return build.make(
            opcode, build.reshape(x, inst.dims), build.broadcast(inst.operands[1], inst.dims, ())
        )
    return None


# Arithmetic


def _is_plain(dtype: DType) -> bool:
    return not (dtype.is_narrow or dtype.is_complex)


@_rule("add", "multiply", "maximum", "minimum", "and", "or", "xor")
def _identity_element(inst: Instruction) -> Instruction | None:
    for x, other in (inst.operands, inst.operands[::-1]):
        value = splat_value(other) if other.opcode in _SPLATS else None
        if value is not None and _is_plain(inst.dtype) and value == identity_of(inst.opcode, inst.dtype):
            keeps_negative_zero = inst.opcode != "add" or not inst.dtype.is_float or np.signbit(value)
            return x if keeps_negative_zero else None
    return None


@_rule("subtract")
def _subtract_zero(inst: Instruction) -> Instruction | None:
    value = splat_value(inst.operands[1])
    return (
        inst.operands[0]
        if value is not None and _is_plain(inst.dtype) and value == 0 and not np.signbit(value)
        else None
    )


@_rule("divide")
def _divide_by_constant(inst: Instruction) -> Instruction | None:
    """Multiplies by the reciprocal, as XLA does.

    In 16 bits the rounded reciprocal would cost accuracy, so it must be exact there.
    """
    value = splat_value(inst.operands[1])
    if (
        value is None
        or not inst.dtype.is_float
        or inst.dtype.is_narrow
        or not 2.0**-14 <= abs(float(value)) <= 2.0**14
    ):
        return None
    if inst.dtype.bits == 16 and abs(np.frexp(float(value))[0]) != 0.5:
        return None
    return build.make("multiply", inst.operands[0], build.full(inst.shape, 1 / float(value)))


@_rule("power")
def _small_power(inst: Instruction) -> Instruction | None:
    x, exponent = inst.operands[0], splat_value(inst.operands[1])
    if exponent is None or not _is_plain(inst.dtype) or exponent not in (1, 2, 3):
        return None
    square = build.make("multiply", x, x)
    return {1: x, 2: square, 3: build.make("multiply", square, x)}[int(exponent)]


@_rule("negate", "not")
def _twice(inst: Instruction) -> Instruction | None:
    return _operand_if(inst, inst.opcode)


@_rule("select")
def _select(inst: Instruction) -> Instruction | None:
    choice, if_true, if_false = inst.operands
    known = True if if_true is if_false else splat_value(choice)
    return None if known is None else if_true if known else if_false


@_rule("convert")
def _convert(inst: Instruction) -> Instruction | None:
    """Skips a conversion that loses nothing."""
    x = inst.operands[0]
    if x.dtype is inst.dtype:
        return x
    source = _operand_if(inst, "convert")
    if (
        source
        and source.dtype is inst.dtype
        and source.dtype.kind == x.dtype.kind
        and x.dtype.bits >= 2 * source.dtype.bits
    ):
        return source if _is_plain(source.dtype) else None
    return None


@_rule(*sorted(ELEMENTWISE))
def _before_broadcast(inst: Instruction) -> Instruction | None:
    """Computes once what a broadcast would repeat."""
    for x in inst.operands:
        if x.opcode != "broadcast":
            return None
    widest = max(inst.operands, key=lambda x: x.operands[0].shape.rank)
    axes, dims = widest.op_as(ops.Broadcast).dimensions, widest.operands[0].dims
    if dims != tuple(inst.dims[axis] for axis in axes) or any(x.dims != inst.dims for x in inst.operands):
        return None
    if not all(set(x.op_as(ops.Broadcast).dimensions) <= set(axes) for x in inst.operands):
        return None
    small = [
        build.broadcast(x.operands[0], dims, [axes.index(a) for a in x.op_as(ops.Broadcast).dimensions])
        for x in inst.operands
    ]
    return build.broadcast(Instruction(inst.op, Shape(inst.dtype, dims), small), inst.dims, axes)
