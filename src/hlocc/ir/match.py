"""Questions that passes ask about instructions."""

from functools import cache
from typing import Any

import numpy as np

from hlocc.ir import ops
from hlocc.ir.dtypes import PRED, DType
from hlocc.ir.graph import Computation, Instruction

SPLAT_VIEWS = frozenset(("broadcast", "reshape", "slice"))  # through which `splat_value` looks
_ASSOCIATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")


def splat_value(inst: Instruction) -> Any:
    """Returns the NumPy scalar that every element of `inst` is known to equal, or None."""
    while inst.opcode in SPLAT_VIEWS:
        inst = inst.operands[0]
    if isinstance(inst.op, ops.Constant) and inst.op.literal.array.size == 1:
        return inst.op.literal.array.flat[0]
    return None


def is_positive_zero(inst: Instruction) -> bool:
    value = splat_value(inst)
    return value is not None and not any(value.tobytes())


def combiner_opcode(combiner: Computation) -> str | None:
    """Returns the opcode of a combiner that is one associative and commutative op of its two parameters."""
    root = combiner.results[0]
    plain = len(combiner.parameters) == 2 and set(root.operands) == set(combiner.parameters)
    return root.opcode if plain and root.opcode in _ASSOCIATIVE else None


@cache
def identity_of(opcode: str, dtype: DType) -> Any:
    """Returns the value that leaves the other operand of an associative op as it is."""
    lowest, highest = (-np.inf, np.inf) if dtype.is_float else dtype.integer_range
    all_ones = 1 if dtype is PRED else -1 if dtype.kind == "signed" else highest
    value = {"multiply": 1, "maximum": lowest, "minimum": highest, "and": all_ones}.get(opcode, 0)
    return np.asarray(value).astype(dtype.numpy)[()]
