"""The Triton expression of each elementwise step of a mask, a bias or a weight."""

import math

import numpy as np

from hlocc.codegen.triton_text import SHORT_TANH, element_type
from hlocc.ir import dtypes
from hlocc.kernels.attention.form import Step

LOG2_E = math.log2(math.e)
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "remainder": "{0} % {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "negate": "-{0}",
    "select": "tl.where({0}, {1}, {2})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
    "is-finite": "tl.abs({0}) < float('inf')",
    "exponential": "tl.exp({0})",
    "power": "libdevice.pow({0}, {1})",
    "tanh": "libdevice.tanh({0})",
    **{op: f"tl.{op}({{0}})" for op in ("abs", "log", "sqrt", "rsqrt", "floor", "erf")},
}


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"float('{value}')"


def scalar_expression(step: Step, is_coarse: bool) -> str:
    """Step `n` is the variable `sn`. Coarse scores come from 16-bit floats."""
    op, dtype, args = step.op, step.dtype, [f"s{arg}" for arg in step.args]
    if op == "constant":
        value = np.array(step.attr, f"u{dtype.itemsize}").view(dtype.numpy).item()
        constant = f"tl.full([], {_literal(value)}, {element_type(dtype)})"
        # Triton makes +0 of any constant that equals zero.
        return f"{constant} * -1.0" if value == 0 and math.copysign(1, value) < 0 else constant
    if op == "negate" and dtype.is_float:
        return f"{args[0]} * -1.0"  # Triton 3.6 subtracts from zero, which loses the sign of a zero
    if op == "round":
        return f"{args[0]}.to({element_type(dtype)}).to(tl.float32)"
    if op == "convert":
        return f"{args[0]} != 0" if dtype is dtypes.PRED else f"{args[0]}.to({element_type(dtype)})"
    if op == "compare":
        return f"{args[0]} {_COMPARISONS[step.attr]} {args[1]}"
    if op == "divide":
        return f"{args[0]} {'/' if dtype.is_float else '//'} {args[1]}"
    if op == "tanh" and is_coarse:
        return SHORT_TANH.format(*args)
    return _EXPRESSIONS[op].format(*args)
