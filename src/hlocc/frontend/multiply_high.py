"""`mulhi`, which both syntaxes have, in terms of plain arithmetic."""

from hlocc.ir import Instruction, dtypes
from hlocc.ir.array import Array, apply
from hlocc.ir.ops.rules import require

_LOW = 0xFFFFFFFF


def multiply_high(lhs: Instruction, rhs: Instruction) -> Instruction:
    """Returns the upper half of the full product of two integers."""
    require(lhs.shape == rhs.shape and lhs.dtype.is_integer, "expected integers of one shape")
    x, y, dtype = Array(lhs), Array(rhs), lhs.dtype
    if dtype.bits < 64:
        wide = (dtypes.signed if dtype.kind == "signed" else dtypes.unsigned)(max(2 * dtype.bits, 32))
        return (x.astype(wide) * y.astype(wide) >> dtype.bits).astype(dtype).inst
    first = (x >> 32) * (y & _LOW) + ((x & _LOW) * (y & _LOW) >> 32)
    second = (x & _LOW) * (y >> 32) + (first & _LOW)
    high = (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)
    for a, b in ((x, y), (y, x)) if dtype.kind == "signed" else ():
        high -= apply("shift-right-arithmetic", a, 63) & b
    return high.inst
