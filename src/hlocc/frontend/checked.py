"""Makes instructions from attributes that nothing has checked yet."""

from collections.abc import Sequence
from dataclasses import MISSING, fields
from functools import cache
from typing import Any

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, Shape, ops
from hlocc.ir.verifier import verify_attributes, verify_shape

# What Python raises when an attribute is missing or has the wrong form, while a reader takes it apart.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def describe_malformed(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"the attribute {error.args[0]} is missing"
    return f"its operands or attributes do not have the form that the op needs ({error})"


@cache
def attributes_of(opcode: str) -> dict[str, bool]:
    """Returns the name of each attribute of the op, and whether it is required."""
    return {field.name: field.default is MISSING for field in fields(ops.OPS[opcode])}


def op(opcode: str, attrs: dict[str, Any]) -> ops.Op:
    """Returns the op with these attributes, or raises InvalidProgramError."""
    known = attributes_of(opcode)
    for name in attrs:
        if name not in known:
            raise InvalidProgramError(f"the op has no attribute {name}")
    for name, is_required in known.items():
        if is_required and name not in attrs:
            raise InvalidProgramError(f"the attribute {name} is missing")
    if not attrs:
        return ops.plain(opcode)
    made = ops.OPS[opcode](**attrs)
    verify_attributes(made)
    return made


def instruction(
    opcode: str, shape: Shape, operands: Sequence[Instruction], attrs: dict[str, Any]
) -> Instruction:
    """Returns the instruction, or raises InvalidProgramError if the op's rules are broken."""
    inst = Instruction(op(opcode, attrs), shape, operands)
    verify_shape(inst)
    if not shape.dtype.bits and (shape.dims or opcode in ("convert", "iota", "dot", "convolution")):
        raise InvalidProgramError("the result must be an array")
    return inst
