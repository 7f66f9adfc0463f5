"""Ops that treat each element alone. Those without attributes are named by their opcode: `make("add", x, y)`."""

import typing
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import ClassVar

from hlocc.errors import InvalidProgramError
from hlocc.ir import dtypes
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops.base import OPS, Op, Shapes, abstract, define
from hlocc.ir.ops.rules import require, same_dims, same_dtype
from hlocc.ir.shape import Shape

Direction = typing.Literal["EQ", "NE", "LT", "LE", "GT", "GE"]


@abstract
class Elementwise(Op):
    _: KW_ONLY
    is_elementwise = True
    kinds: ClassVar[tuple[str, ...]] = ("float",)  # of the element types that it is defined for
    rounded: bool = False  # the result keeps no extra precision, and joins no FMA

    @staticmethod
    def result_type(dtype: DType) -> DType:
        return dtype

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        dtype = same_dtype(operands)
        if dtype.kind not in self.kinds:
            raise InvalidProgramError(f"the op is not defined for {dtype}")
        return Shape(self.result_type(dtype), same_dims(operands))

    def flops(self, inst: Instruction) -> int:
        each = 2 if self.opcode == "fma" else 1
        return each * inst.shape.size if inst.operands[-1].dtype.is_float else 0


def _define_all(
    opcodes: str,
    arity: int,
    kinds: tuple[str, ...],
    result_type: Callable[[DType], DType] = Elementwise.result_type,
    core: bool = True,
) -> None:
    for opcode in opcodes.split():
        members = {"kinds": kinds, "result_type": staticmethod(result_type)}
        define(opcode, arity, core=core)(type(opcode.title().replace("-", ""), (Elementwise,), members))


_FLOAT, _INTEGER, _INEXACT = ("float",), ("signed", "unsigned"), ("float", "complex")
_NUMBER = (*_INTEGER, *_INEXACT)

_define_all("negate sign", 1, _NUMBER)
_define_all("abs", 1, _NUMBER, dtypes.real_part)
_define_all("not", 1, ("pred", *_INTEGER))
_define_all("popcnt count-leading-zeros", 1, _INTEGER)
_define_all("floor ceil round-nearest-afz round-nearest-even erf", 1, _FLOAT)
_define_all("is-finite", 1, _FLOAT, lambda _: dtypes.PRED)
_define_all("exponential exponential-minus-one exp2 log log-plus-one log2", 1, _INEXACT)
_define_all("sqrt rsqrt cbrt sine cosine tan tanh", 1, _INEXACT)
_define_all("add multiply maximum minimum", 2, ("pred", *_NUMBER))
_define_all("subtract divide remainder power", 2, _NUMBER)
_define_all("atan2", 2, _INEXACT)
_define_all("and or xor", 2, ("pred", *_INTEGER))
_define_all("shift-left shift-right-logical shift-right-arithmetic", 2, _INTEGER)
_define_all("fma", 3, _FLOAT)

_define_all("real imag", 1, _INEXACT, dtypes.real_part, core=False)
_define_all("complex", 2, _FLOAT, lambda part: dtypes.C128 if part.bits == 64 else dtypes.C64, core=False)
_define_all("logistic asin acos atan sinh cosh asinh acosh atanh", 1, _INEXACT, core=False)
_define_all("erfc erf-inv lgamma digamma bessel-i1e", 1, _FLOAT, core=False)
_define_all("next-after zeta polygamma", 2, _FLOAT, core=False)


@define("compare", 2, core=True)
class Compare(Elementwise):
    direction: Direction
    total_order: bool = False

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        same_dtype(operands)
        return Shape(dtypes.PRED, same_dims(operands))


@define("select", 3, core=True)
class Select(Elementwise):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        choice, *values = operands
        require(choice.dtype is dtypes.PRED, "the first operand must be of type pred")
        return Shape(same_dtype(values), same_dims(operands if choice.dims else values))


@define("clamp", 3)
class Clamp(Elementwise):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape(same_dtype(operands), same_dims([operands[1], *(x for x in operands if x.dims)]))


@define("reduce-precision", 1)
class ReducePrecision(Elementwise):
    exponent_bits: int
    mantissa_bits: int


class _Cast(Elementwise):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape(declared.dtype, operands[0].dims)

    def flops(self, inst: Instruction) -> int:
        return 0


@define("convert", 1, core=True)
class Convert(_Cast):
    """The nearest value of the declared type."""


@define("reinterpret", 1, core=True)
class Reinterpret(_Cast):
    """The same bytes as another type of the same `itemsize`: the way between a narrow type and u8."""


@define("bitcast-convert", 1, core=True)
class BitcastConvert(Op):
    """Between types of different widths, the last axis holds the pieces of a wide element."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        before, after, dims = operands[0].dtype.bits, declared.dtype.bits, operands[0].dims
        require(before > 0 and after > 0, "only arrays can be bitcast")
        if before < after:
            require(dims[-1:] == (after // before,), f"the last dimension must be {after // before}")
            return Shape(declared.dtype, dims[:-1])
        return Shape(declared.dtype, dims if before == after else (*dims, before // after))


ELEMENTWISE = frozenset(opcode for opcode, cls in OPS.items() if cls.is_elementwise)
