"""Typed values in registers, with Python's operators.

A value is a scalar or a vector of `lanes` elements. A scalar, or a Python number, beside a vector stands for
the same number in every lane. Whether an integer operation is signed follows from the type.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NoReturn

from hlocc.dsl.writer import Writer
from hlocc.ir import DType, dtypes
from hlocc.ir.dtypes import BF16, F16, F32, F64, PRED

_ELEMENTS = {PRED: "i1", BF16: "bfloat", F16: "half", F32: "float", F64: "double"}
_FOLDS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_RIGHT_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "udiv": 1, "sdiv": 1, "or": 0, "shl": 0, "lshr": 0}


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    element = _ELEMENTS.get(dtype) or f"i{dtype.bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value:
    """An SSA value. `number` is set if it is the same constant in every lane."""

    __slots__ = ("dtype", "lanes", "name", "number", "writer")

    def __init__(
        self, writer: Writer, name: str, dtype: DType, lanes: int = 1, number: int | float | None = None
    ) -> None:
        self.writer, self.name, self.dtype, self.lanes, self.number = writer, name, dtype, lanes, number

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{llvm_type(self.dtype, self.lanes)} {self.name}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value is unknown while it is built: use `when`, `select`, `&` or `|`")

    def like(self, number: int | float) -> Value:
        """A constant of this value's type and lanes."""
        return constant(self.writer, number, self.dtype).splat(self.lanes)

    def derive(self, text: str, dtype: DType | None = None, lanes: int | None = None) -> Value:
        """The result of a pure LLVM instruction, by default of this value's type. For the language's own use."""
        return Value(self.writer, self.writer.pure(text), dtype or self.dtype, lanes or self.lanes)

    # Types

    def to(self, dtype: DType) -> Value:
        """Converts as C does. A float must be within the range of an integer type."""
        source = self.dtype
        if dtype is source:
            return self
        if dtype is PRED:
            return self != 0
        if self.number is not None and not source.is_float and not dtype.is_float:
            return constant(self.writer, self.number, dtype).splat(self.lanes)
        if source.is_float and dtype.is_float:
            op = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            op = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float:
            op = "sitofp" if source.kind == "signed" else "uitofp"
        elif dtype.bits == source.bits:
            return Value(self.writer, self.name, dtype, self.lanes)
        else:
            op = "trunc" if dtype.bits < source.bits else "sext" if source.kind == "signed" else "zext"
        return self.derive(f"{op} {self} to {llvm_type(dtype, self.lanes)}", dtype)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type. If its width differs, so does the number of lanes."""
        if dtype is self.dtype:
            return self
        lanes = self.lanes * self.dtype.bits // dtype.bits
        if llvm_type(dtype, lanes) == self.type:
            return self.to(dtype)
        return self.derive(f"bitcast {self} to {llvm_type(dtype, lanes)}", dtype, lanes)

    @property
    def signed(self) -> Value:
        """The same bits as a signed integer."""
        return self.bitcast(dtypes.signed(self.dtype.bits))

    @property
    def unsigned(self) -> Value:
        """The same bits as an unsigned integer."""
        return self.bitcast(dtypes.unsigned(self.dtype.bits))

    # Lanes

    def splat(self, lanes: int) -> Value:
        """A scalar in each of so many lanes. A vector must have them already."""
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"a vector of {self.lanes} lanes is used as one of {lanes}")
        if self.name == "poison":
            return Value(self.writer, self.name, self.dtype, lanes)
        if not self.name.startswith("%"):
            return Value(self.writer, f"splat ({self})", self.dtype, lanes, self.number)
        first = self.derive(
            f"insertelement {llvm_type(self.dtype, lanes)} poison, {self}, i32 0", lanes=lanes
        )
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The picked lanes. Those of `other` are numbered after this value's."""
        if len(picks) == 1 or self.lanes == 1:
            sources = [self[n] if other is None or n < self.lanes else other[n - self.lanes] for n in picks]
            return vector(sources)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        second = f"{self.type} poison" if other is None else other
        return self.derive(f"shufflevector {self}, {second}, {mask}", lanes=len(picks))

    def __getitem__(self, lane: Integer | slice) -> Value:
        """One lane, or a slice of them. A scalar is the same in every lane."""
        if self.lanes == 1:
            return self
        if isinstance(lane, slice):
            picks = range(self.lanes)[lane]
            return self if picks == range(self.lanes) else self.shuffle(picks)
        if self.number is not None:
            return constant(self.writer, self.number, self.dtype)
        return self.derive(f"extractelement {self}, {_lane_number(lane)}", lanes=1)

    def with_lane(self, lane: Integer, part: Value) -> Value:
        """The vector with one lane replaced."""
        if self.lanes == 1:
            return part
        return self.derive(f"insertelement {self}, {part}, {_lane_number(lane)}")

    def __iter__(self) -> Iterator[Value]:
        return (self[lane] for lane in range(self.lanes))

    # Arithmetic. Integers wrap around. Floats round after each operation: only `fma` contracts.

    def __add__(self, other: Operand) -> Value:
        return arithmetic("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return arithmetic("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return arithmetic("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return arithmetic("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return arithmetic("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return arithmetic("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return _instruction("fdiv", *promote(self, other))

    def __rtruediv__(self, other: Operand) -> Value:
        return _instruction("fdiv", *promote(other, self))

    def __floordiv__(self, other: Integer) -> Value:
        """The quotient, rounded towards zero. Unsigned division is the cheaper."""
        return _by_sign("sdiv", "udiv", self, other)

    def __rfloordiv__(self, other: Integer) -> Value:
        return _by_sign("sdiv", "udiv", other, self)

    def __mod__(self, other: Integer) -> Value:
        return _by_sign("srem", "urem", self, other)

    def __divmod__(self, other: Integer) -> tuple[Value, Value]:
        return self // other, self % other

    def __neg__(self) -> Value:
        return self.derive(f"fneg {self}") if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.dtype.is_float else intrinsic("smax", self, -self)

    # Bits and logic

    def __and__(self, other: Integer) -> Value:
        x, y = promote(self, other)
        if x.dtype is PRED and x.number is not None:
            x, y = y, x
        if x.dtype is PRED and y.number is not None:
            return x if y.number else y
        return _instruction("and", x, y)

    def __or__(self, other: Integer) -> Value:
        return _instruction("or", *promote(self, other))

    def __xor__(self, other: Integer) -> Value:
        return _instruction("xor", *promote(self, other))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, count: Integer) -> Value:
        """`count` must be less than the width, here and for `>>`."""
        return _instruction("shl", *promote(self, self._as_count(count)))

    def __rlshift__(self, number: int) -> Value:
        return self.like(number) << self

    def __rshift__(self, count: Integer) -> Value:
        return _by_sign("ashr", "lshr", self, self._as_count(count))

    def _as_count(self, count: Integer) -> Integer:
        return count.to(self.dtype) if isinstance(count, Value) else count

    # Comparisons. With a NaN, only `!=` holds.

    def __lt__(self, other: Operand) -> Value:
        return _compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return _compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _compare("gt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return _compare("ge", self, other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _compare("ne", self, other)


Operand = Value | int | float
Integer = Value | int
Condition = Value | bool  # a Python bool is one that is known while the kernel is built


def constant(writer: Writer, number: int | float, dtype: DType) -> Value:
    """A scalar constant. An integer wraps around into its type."""
    if dtype.is_float:
        exact = struct.unpack("f", struct.pack("f", number))[0] if dtype is F32 else float(number)
        return Value(writer, f"0x{struct.pack('>d', exact).hex().upper()}", dtype, number=exact)
    whole = operator.index(number)  # type: ignore[arg-type]
    if dtype is PRED:
        return Value(writer, "true" if whole else "false", dtype, number=int(whole != 0))
    half = 1 << dtype.bits - 1
    signed = (whole + half) % (2 * half) - half
    return Value(writer, str(signed), dtype, number=signed if dtype.kind == "signed" else whole % (2 * half))


def promote(*operands: Operand) -> list[Value]:
    """The operands as values of one type and one number of lanes. A narrow integer widens to a wider one."""
    if len(operands) == 2:  # the usual cases, which decide how fast kernels are written
        x, y = operands
        if isinstance(x, Value) and not isinstance(y, Value):
            return [x, x.like(y)]
        if isinstance(x, Value) and isinstance(y, Value) and x.dtype is y.dtype and x.lanes == y.lanes:
            return [x, y]
    values = [x for x in operands if isinstance(x, Value)]
    writer, dtype, lanes = values[0].writer, values[0].dtype, values[0].lanes
    for value in values[1:]:
        lanes = max(lanes, value.lanes)
        if value.dtype is not dtype:
            if not (value.dtype.is_integer and dtype.is_integer) or value.dtype.bits == dtype.bits:
                raise TypeError(f"{dtype} and {value.dtype} do not mix: convert one with `to`")
            dtype = value.dtype if value.dtype.bits > dtype.bits else dtype
    return [
        (x.to(dtype) if isinstance(x, Value) else constant(writer, x, dtype)).splat(lanes) for x in operands
    ]


def arithmetic(op: str, left: Operand, right: Operand, flags: str = "") -> Value:
    """`add`, `sub` or `mul`, with LLVM's promises such as `nsw`."""
    x, y = promote(left, right)
    if x.dtype.is_float:
        return _instruction("f" + op, x, y)
    if x.number is not None and y.number is not None:
        return x.like(_FOLDS[op](x.number, y.number))
    if x.number is not None and op != "sub":
        x, y = y, x
    if y.number == _RIGHT_IDENTITIES[op]:
        return x
    return y if op == "mul" and y.number == 0 else _instruction(f"{op} {flags}".strip(), x, y)


def intrinsic(name: str, *operands: Operand) -> Value:
    """An LLVM intrinsic whose operands and result have one type."""
    values = promote(*operands)
    return values[0].derive(f"call {values[0].type} @llvm.{name}({', '.join(map(str, values))})")


def call_pure(symbol: str, *args: Value) -> Value:
    """An external function of its arguments alone, whose result has the type of the first."""
    x, types = args[0], ", ".join(arg.type for arg in args)
    x.writer.globals.definitions[symbol] = (
        f"declare {x.type} @{symbol}({types}) nounwind willreturn memory(none)"
    )
    return x.derive(f"call {x.type} @{symbol}({', '.join(map(str, args))})")


def vector(parts: Sequence[Value]) -> Value:
    """Scalars as the lanes of a vector."""
    if len(parts) == 1:
        return parts[0]
    result = Value(parts[0].writer, "poison", parts[0].dtype, len(parts))
    for lane, part in enumerate(parts):
        result = result.with_lane(lane, part)
    return result


def map_lanes(function: Callable[..., Value], *values: Value) -> Value:
    """A function of scalars, applied in each lane."""
    lanes = max(value.lanes for value in values)
    return vector([function(*(value[lane] for value in values)) for lane in range(lanes)])


def _lane_number(lane: Integer) -> str:
    return str(lane) if isinstance(lane, Value) else f"i32 {lane}"


def _instruction(op: str, x: Value, y: Value) -> Value:
    if y.number is not None and y.number == _RIGHT_IDENTITIES.get(op):
        return x
    return x.derive(f"{op} {x}, {y.name}")


def _by_sign(signed: str, unsigned: str, left: Integer, right: Integer) -> Value:
    x, y = promote(left, right)
    return _instruction(signed if x.dtype.kind == "signed" else unsigned, x, y)


def _compare(relation: str, left: Value, right: Operand) -> Value:
    x, y = promote(left, right)
    if x.dtype.is_float:
        op = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
    elif relation in ("eq", "ne"):
        op = f"icmp {relation}"
    elif x.dtype.kind == "signed":
        op = f"icmp s{relation}"
    elif isinstance(right, int) and right < 0:
        raise TypeError(f"an unsigned value is compared with {right}")
    else:
        op = f"icmp u{relation}"
    return x.derive(f"{op} {x}, {y.name}", PRED)
