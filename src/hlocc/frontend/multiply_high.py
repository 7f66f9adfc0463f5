"""`mulhi`, which both syntaxes have, in terms of plain arithmetic."""

from hlocc.ir import Instruction, build, dtypes


def multiply_high(x: Instruction, y: Instruction) -> Instruction:
    """Returns the upper half of the full product of two integers."""

    def shifted(value: Instruction, bits: int, kind: str = "logical") -> Instruction:
        return build.make(f"shift-right-{kind}", value, build.full(value.shape, bits))

    def times(a: Instruction, b: Instruction, plus: Instruction | None = None) -> Instruction:
        product = build.make("multiply", a, b)
        return build.make("add", product, plus) if plus else product

    def low(value: Instruction) -> Instruction:
        return build.make("and", value, build.full(value.shape, 0xFFFFFFFF))

    dtype = x.dtype
    if dtype.bits < 64:
        wide = (dtypes.signed if dtype.kind == "signed" else dtypes.unsigned)(max(2 * dtype.bits, 32))
        return build.convert(
            shifted(times(build.convert(x, wide), build.convert(y, wide)), dtype.bits), dtype
        )
    first = times(shifted(x, 32), low(y), shifted(times(low(x), low(y)), 32))
    second = times(low(x), shifted(y, 32), low(first))
    high = build.make("add", times(shifted(x, 32), shifted(y, 32), shifted(first, 32)), shifted(second, 32))
    for a, b in ((x, y), (y, x)) if dtype.kind == "signed" else ():
        high = build.make("subtract", high, build.make("and", shifted(a, 63, "arithmetic"), b))
    return high
