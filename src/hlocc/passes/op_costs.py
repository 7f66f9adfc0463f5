"""Rough prices of arithmetic, for choosing between storing a value and computing it again."""

MOVES = {"reshape", "broadcast", "transpose", "slice", "reverse", "constant", "iota", "bitcast-convert"}
_TRANSCENDENTALS = (
    "exponential",
    "exponential-minus-one",
    "log",
    "log-plus-one",
    "tanh",
    "erf",
    "exp2",
    "log2",
)
_OP_COSTS = {
    **dict.fromkeys(("divide", "sqrt", "rsqrt", "gather"), 4),
    **dict.fromkeys(_TRANSCENDENTALS, 12),
    **dict.fromkeys(("sine", "cosine", "tan", "power", "atan2", "cbrt", "remainder"), 40),
}


def op_cost(opcode: str) -> int:
    """About how many machine instructions an op takes for one element."""
    return 0 if opcode in MOVES else _OP_COSTS.get(opcode, 1)
