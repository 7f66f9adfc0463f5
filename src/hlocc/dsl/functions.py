"""The operations on values that Python has no operator for. Each is one instruction, or a few."""

from collections.abc import Sequence

from hlocc.dsl.value import (
    Condition,
    Integer,
    Operand,
    Value,
    arithmetic,
    constant,
    intrinsic,
    map_lanes,
    promote,
    vector,
)
from hlocc.intmath import log2
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F32, PRED
from hlocc.targets import Target


def select(condition: Condition, if_true: Operand, if_false: Operand) -> Value:
    """One of two operands, in each lane. One of them must be a value, to give the type."""
    x, y = promote(if_true, if_false)
    if not isinstance(condition, Value):
        return x if condition else y
    lanes = max(condition.lanes, x.lanes)
    if condition.number is not None:
        return (x if condition.number else y).splat(lanes)
    return x.derive(f"select {condition}, {x.splat(lanes)}, {y.splat(lanes)}", lanes=lanes)


def select_each(condition: Condition, if_true: Sequence[Value], if_false: Sequence[Value]) -> list[Value]:
    return [select(condition, x, y) for x, y in zip(if_true, if_false, strict=True)]


def minimum(x: Operand, y: Operand) -> Value:
    """The lesser operand, or NaN if either is."""
    return _extreme("min", *promote(x, y))


def maximum(x: Operand, y: Operand) -> Value:
    """The greater operand, or NaN if either is."""
    return _extreme("max", *promote(x, y))


def _extreme(which: str, x: Value, y: Value) -> Value:
    if x.dtype.is_float:
        return intrinsic(which + "imum", x, y)
    return intrinsic(("s" if x.dtype.kind == "signed" else "u") + which, x, y)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def fma(x: Operand, y: Operand, z: Operand) -> Value:
    """`x * y + z` with one rounding, except on an x86 that has no such instruction.

    LLVM's `fmuladd` would be free to choose anew at each use, and give one value two roundings.
    """
    x, y, z = promote(x, y, z)
    target = x.writer.target
    has_fma = "+fma" in target.features or not target.triple.startswith("x86")
    return intrinsic("fma", x, y, z) if x.dtype.is_float and has_fma else x * y + z


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def floor(x: Value) -> Value:
    return intrinsic("floor", x)


def copysign(magnitude: Operand, sign: Value) -> Value:
    return intrinsic("copysign", magnitude, sign)


def isnan(x: Value) -> Value:
    return x != x


def saturating_subtract(x: Value, y: Integer) -> Value:
    """`x - y` of unsigned integers, or zero if that is negative."""
    return intrinsic("usub.sat", x, y)


def popcount(x: Value) -> Value:
    return intrinsic("ctpop", x)


def leading_zeros(x: Value) -> Value:
    return x.derive(f"call {x.type} @llvm.ctlz({x}, i1 false)")


def trailing_zeros(x: Value) -> Value:
    """The position of the lowest set bit. `x` must not be zero."""
    return x.derive(f"call {x.type} @llvm.cttz({x}, i1 true)")


def opaque(x: Value) -> Value:
    """The same float, which LLVM cannot combine with what made it."""
    if x.writer.target.vendor != "amd":
        return intrinsic("arithmetic.fence", x)
    # AMD's back end fails on a fence around a value that is the same in every thread.
    identity = 'asm "", "=v,0"({}) nounwind willreturn memory(none)'
    return map_lanes(lambda lane: lane.derive(f"call {lane.type} {identity.format(lane)}"), x)


def any_lane(x: Value) -> Value:
    """Whether a condition holds in some lane of a vector."""
    return x if x.lanes == 1 else x.derive(f"call i1 @llvm.vector.reduce.or({x})", PRED, lanes=1)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors. Each round exchanges one bit of the row with one of the lane."""
    side, lines = len(rows), list(rows)
    for bit in (1 << n for n in range(log2(side))):
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        high = [side + lane if lane & bit else lane + bit for lane in range(side)]
        lines = [lines[n & ~bit].shuffle(high if n & bit else low, lines[n | bit]) for n in range(side)]
    return lines


def linear(indices: Sequence[Integer], strides: Sequence[Integer], dtype: DType) -> Integer:
    """The sum of each index times its stride, computed in `dtype`.

    It must not overflow, and in an unsigned 32-bit type no term may be negative. That promise lets LLVM move
    constant terms into the offset field of a load.
    """
    flags = "nuw nsw" if dtype.kind == "unsigned" and dtype.bits == 32 else "nsw"

    def apply(op: str, x: Integer, y: Integer) -> Integer:
        if isinstance(x, int) and isinstance(y, int):
            return x * y if op == "mul" else x + y
        x, y = (n.to(dtype) if isinstance(n, Value) else n for n in (x, y))
        return arithmetic(op, x, y, flags)

    total: Integer = 0
    for index, stride in zip(indices, strides, strict=True):
        if isinstance(index, Value) and isinstance(stride, int) and stride == 1:
            term: Integer = index.to(dtype)
        else:
            term = apply("mul", index, stride)
        total = term if isinstance(total, int) and total == 0 else apply("add", total, term)
    return total


def unravel(position: Value, *inner_sizes: Integer) -> list[Value]:
    """The coordinates of a row-major position, given the sizes of all axes but the first."""
    coordinates = []
    for size in reversed(inner_sizes):
        position, coordinate = divmod(position, size)
        coordinates.append(coordinate)
    return [position, *reversed(coordinates)]


def iota(first: Value, lanes: int) -> Value:
    """The vector `first, first + 1, ...`."""
    steps = ", ".join(str(constant(first.writer, lane, first.dtype)) for lane in range(lanes))
    return first if lanes == 1 else Value(first.writer, f"<{steps}>", first.dtype, lanes) + first


def fma_each(xs: Sequence[Value], ys: Sequence[Value], zs: Sequence[Value]) -> list[Value]:
    """The `fma` of each three scalars, two at a time on the chips that have packed f32 instructions."""
    if zs[0].dtype is not F32 or len(zs) % 2 or zs[0].writer.target.family not in ("cdna2", "cdna3", "cdna4"):
        return [fma(*each) for each in zip(xs, ys, zs)]
    pairs = (fma(*(vector(values[n : n + 2]) for values in (xs, ys, zs))) for n in range(0, len(zs), 2))
    return [lane for pair in pairs for lane in pair]


def has_bf16_dot(target: Target) -> bool:
    return target.family in ("cdna4", "rdna3", "rdna4") and not target.is_generic


def bf16_dot(xs: Value, ys: Value, total: Value) -> Value:
    """Adds the products of two vectors, given as the bits of bf16s, to an f32. It needs `has_bf16_dot`."""
    for lane in range(0, xs.lanes, 2):
        x, y = (bits[lane : lane + 2].bitcast(BF16) for bits in (xs, ys))
        total = total.derive(f"call float @llvm.amdgcn.fdot2.f32.bf16({x}, {y}, {total}, i1 false)")
    return total
