"""Small matrix products for the CPU, on tiles whose rows are each a few SIMD registers wide."""

from collections.abc import Callable

from hlocc.codegen.writer import Reg, Writer, integer


def index(value: int) -> Reg:
    return integer(value, "i64")


def in_groups(w: Writer, count: int, size: int, body: Callable[[Reg, int], None]) -> None:
    """Calls `body(first, length)` in a loop over the whole groups, and once more for the rest."""
    whole = count - count % size
    if whole:
        w.loop(0, index(whole), lambda first, _: body(first, size), step=size)
    if count > whole:
        body(index(whole), count - whole)


def accumulator_rows(w: Writer, lanes: int, itemsize: int = 4) -> int:
    """How many vectors of `lanes` can stay in registers, beside a product's operands."""
    each = -(-lanes * itemsize // w.target.vector_bytes)
    return min((w.target.registers - each - 2) // each, 12)
