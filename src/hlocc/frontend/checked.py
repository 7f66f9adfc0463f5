"""Makes instructions from attributes that nothing has checked yet."""

from collections.abc import Sequence
from typing import Any

from hlocc.errors import InvalidProgramError
from hlocc.ir import Computation, Instruction, Shape
from hlocc.ir.ops import OPS, REQUIRED
from hlocc.ir.verifier import verify_instruction

# What Python raises when an attribute is missing or has the wrong form, while a reader takes it apart.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)

_INTEGERS = "dimensions starts limits strides low high interior sizes slice_sizes fft_length"
_INTEGER = "number iota_dimension dimension index k delta feature_index exponent_bits mantissa_bits"
# The types of attributes whose default does not show it.
_TYPES: dict[str, type] = {
    **dict.fromkeys(_INTEGERS.split(), tuple),
    **dict.fromkeys(_INTEGER.split(), int),
    **dict.fromkeys(("channel_id", "split_dimension", "concat_dimension", "trip_count"), int),
    **dict.fromkeys(("to_apply", "select", "scatter", "condition", "body"), Computation),
    **dict.fromkeys(("target", "direction", "fft_type", "distribution"), str),
    "epsilon": float,
}
_LISTS_OF_LISTS = ("window", "replica_groups", "source_target_pairs")
_TAKE_TUPLES = frozenset(
    "tuple get-tuple-element call while loop conditional switch copy opt-barrier custom-call after-all".split()
)


def describe_malformed(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"the attribute {error.args[0]} is missing"
    return f"its operands or attributes do not have the form that the op needs ({error})"


def attribute_type(key: str, default: Any) -> type | None:
    return _TYPES.get(key) if default is REQUIRED or default is None else type(default)


def _well_formed(key: str, value: Any, default: Any) -> bool:
    if key in _LISTS_OF_LISTS:
        return all(type(row) is not int and all(isinstance(n, int) for n in row) for row in value)
    expected = attribute_type(key, default)
    if expected is tuple and key != "branches":
        return type(value) is tuple and all(type(n) is int for n in value)
    return expected is None or type(value) is expected


def instruction(
    opcode: str, shape: Shape, operands: Sequence[Instruction], attrs: dict[str, Any]
) -> Instruction:
    """Fills in the defaults, and raises InvalidProgramError if the op's rules are broken."""
    defaults = OPS[opcode].attrs
    for key, value in attrs.items():
        if value is not defaults[key] and not _well_formed(key, value, defaults[key]):
            raise InvalidProgramError(f"the attribute {key} cannot be {str(value)[:60]}")
    if opcode not in _TAKE_TUPLES:
        for operand in operands:
            if not operand.shape.dtype.bits:
                raise InvalidProgramError(f"expected an array, but an operand is {operand.shape}")
    inst = Instruction(opcode, shape, operands, defaults | attrs)
    verify_instruction(inst)
    if not shape.dtype.bits and (shape.dims or opcode in ("convert", "iota", "dot", "convolution")):
        raise InvalidProgramError("the result must be an array")
    return inst
