"""The nodes of the scalar IR as values, with XLA's results wherever LLVM leaves them undefined."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from hlocc.dsl import formats
from hlocc.dsl.control import ControlFlow
from hlocc.dsl.elementary import elementary
from hlocc.dsl.functions import (
    clamp,
    copysign,
    floor,
    fma,
    isnan,
    leading_zeros,
    maximum,
    minimum,
    opaque,
    popcount,
    select,
)
from hlocc.dsl.value import Value, intrinsic, llvm_type, promote
from hlocc.dsl.writer import Writer
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F16, F32, F64, PRED, S32, U32
from hlocc.loops.scalar import Function, Node

_Ops = dict[str, Callable[..., Value]]

_RELATIONS: _Ops = {name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}
_LOGIC: _Ops = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
_ARITHMETIC: _Ops = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "maximum": maximum,
    "minimum": minimum,
}
_PRED_OPS: _Ops = _LOGIC | {
    "add": _LOGIC["or"],
    "maximum": _LOGIC["or"],
    "multiply": _LOGIC["and"],
    "minimum": _LOGIC["and"],
}
_FLOAT_OPS: _Ops = _ARITHMETIC | {
    "abs": abs,
    "floor": floor,
    "ceil": partial(intrinsic, "ceil"),
    "round-nearest-afz": partial(intrinsic, "round"),
    "round-nearest-even": partial(intrinsic, "rint"),
    "fma": partial(intrinsic, "fma"),
    "multiply-add": fma,
    "multiply-subtract": lambda x, y, z: fma(x, y, -z),
    "negated-multiply-add": lambda x, y, z: fma(-x, y, z),
    "sign": lambda x: select((x < 0.0) | (x > 0.0), copysign(1.0, x), x),
}


def apply_function(function: Function, args: Sequence[Value]) -> list[Value]:
    """The results of a scalar function, in each lane of its arguments."""
    values: list[Value] = []
    for node in function.nodes:
        if node.op == "argument":
            values.append(args[node.position])
        else:
            source = function.nodes[node.args[0]].dtype if node.args else node.dtype
            values.append(apply_node(args[0].writer, node, [values[arg] for arg in node.args], source))
    return [values[result] for result in function.results]


def apply_node(writer: Writer, node: Node, args: Sequence[Value], source: DType) -> Value:
    """The value of a constant or an elementwise node. `source` is the element type of its first argument."""
    op, dtype = node.op, node.dtype
    if op == "constant":
        return formats.from_bits(writer, node.bits, dtype)
    if op == "select":
        return _select(*args)
    if op == "round":
        return formats.rounded(args[0], dtype)
    if op == "convert":
        return convert(args[0], source, dtype)
    if op == "reinterpret":
        return formats.from_storage(
            formats.to_storage(args[0], source).bitcast(formats.storage_type(dtype)), dtype
        )
    if op == "compare":
        return _compare(args[0], args[1], *node.comparison)
    if op == "is-finite":
        return abs(args[0]) < math.inf
    if not dtype.is_float:
        return (_PRED_OPS if dtype is PRED else _INTEGER_OPS)[op](*args)
    result = _FLOAT_OPS[op](*args) if op in _FLOAT_OPS else elementary(op, *args, coarse=dtype is BF16)
    return formats.rounded(result, dtype) if dtype is F16 else result


def _select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """A select, with those arms hidden that LLVM 22 would make a wrong instruction of.

    It turns `x < y ? x : y` into a minimum, which differs for zeros of opposite sign. For AMD it also
    turns `x == K or isnan(x) ? K : y` into a choice of x.
    """
    if not if_true.dtype.is_float:
        return select(condition, if_true, if_false)
    writer = condition.writer

    def is_risky(arm: Value) -> bool:
        if arm.number == 0:
            return any(arm.like(zero).name in writer.compared_floats for zero in (0.0, -0.0))
        if arm.number is not None:
            return writer.target.vendor == "amd"
        return arm is if_false and {if_true.name, if_false.name} <= writer.compared_floats

    return select(condition, *(opaque(arm) if is_risky(arm) else arm for arm in (if_true, if_false)))


def _compare(x: Value, y: Value, direction: str, total_order: bool) -> Value:
    if x.dtype.is_float and total_order:
        x, y = ordered_bits(x), ordered_bits(y)
    elif x.dtype.is_float:
        x.writer.compared_floats |= {x.name, y.name}
    return _RELATIONS[direction](x, y)


def ordered_bits(x: Value) -> Value:
    """A signed integer that sorts as the float does in IEEE's total order."""
    return x.signed ^ ((x.signed >> x.dtype.bits - 1).unsigned >> 1).signed


# Integers


def _safe_divisor(x: Value, y: Value) -> Value:
    """The divisor, or 1 where dividing would trap. So the lowest value over -1 is itself, with no remainder."""
    traps = y == 0
    if x.dtype.kind == "signed":
        traps |= (x == x.dtype.integer_range[0]) & (y == -1)
    return select(traps, 1, y)


def _divide(x: Value, y: Value) -> Value:
    """x / 0 is all ones."""
    return x // y if (y.number or 0) > 0 else select(y == 0, -1, x // _safe_divisor(x, y))


def _remainder(x: Value, y: Value) -> Value:
    """x % 0 is x."""
    return x % y if (y.number or 0) > 0 else select(y == 0, x, x % _safe_divisor(x, y))


def _shift(shift: Callable[[Value, Value], Value], x: Value, count: Value) -> Value:
    """A logical shift, which gives zero for a count of the width or more."""
    fits = count.unsigned < x.dtype.bits
    if x.dtype.bits == 64:  # LLVM 22 would leave the test to NVIDIA's shift, which sees 32 bits of the count
        return shift(select(fits, x, 0), count & 63)
    return select(fits, shift(x, count), 0)


def _power(x: Value, y: Value) -> Value:
    """Exponentiation by squaring. A negative power is zero, unless the base is 1 or -1."""
    k = ControlFlow(x.writer)
    one, x, y = promote(1, x, y)
    total, base, rest = k.var(one), k.var(x), k.var(y.unsigned)
    with k.range(x.dtype.bits):
        total.value = select(rest.value & 1 != 0, total.value * base.value, total.value)
        base.value *= base.value
        rest.value >>= 1
    if x.dtype.kind == "unsigned":
        return total.value
    return select((y >= 0) | (x == 1) | (x == -1), total.value, 0)


_INTEGER_OPS: _Ops = {
    **_LOGIC,
    **_ARITHMETIC,
    "divide": _divide,
    "remainder": _remainder,
    "power": _power,
    "shift-left": lambda x, y: _shift(operator.lshift, x, y),
    "shift-right-logical": lambda x, y: _shift(operator.rshift, x.unsigned, y).to(x.dtype),
    "shift-right-arithmetic": lambda x, y: (x.signed >> minimum(y.unsigned, x.dtype.bits - 1)).to(x.dtype),
    "abs": lambda x: abs(x) if x.dtype.kind == "signed" else x,
    "sign": lambda x: clamp(x, -1, 1) if x.dtype.kind == "signed" else minimum(x, 1),
    "popcnt": popcount,
    "count-leading-zeros": leading_zeros,
}


# Conversions


def convert(x: Value, source: DType, result: DType) -> Value:
    """XLA's `convert`, between the register forms of two element types."""
    held = formats.register_type(result)
    if source.is_float and result.is_integer:
        return _saturated(formats.rounded(x, source), result)
    if source is F64 and result in (BF16, F16):
        x = _narrowed_to_odd(x)
    return formats.rounded(x.to(held), result)


def _saturated(x: Value, result: DType) -> Value:
    """A float as the nearest integer in a type's range, towards zero. NaN gives 0."""
    (low, high), held = result.integer_range, formats.register_type(result)
    if x.writer.target.is_gpu or high >= 2**31:
        name = "fptosi" if result.kind == "signed" else "fptoui"
        return x.derive(f"call {llvm_type(held, x.lanes)} @llvm.{name}.sat({x})", held)
    # On a CPU, LLVM's own saturating conversion takes one lane at a time.
    x = select(isnan(x), 0.0, x)
    x = select(x > low, x, low)
    return select(x < high, x.to(S32), high).to(held)


def _narrowed_to_odd(x: Value) -> Value:
    """f64 to f32, keeping a sticky last bit so that rounding once more gives the nearest value."""
    near = x.to(F32)
    back = near.to(F64)
    towards_zero = near.unsigned - (abs(back) > abs(x)).to(U32)
    return (towards_zero | ((back < x) | (back > x)).to(U32)).bitcast(F32)
