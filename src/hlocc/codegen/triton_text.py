"""Triton kernels written as text: scalar functions as Triton code, and text as a function to compile."""

import hashlib
import linecache
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from hlocc.ir import DType, dtypes
from hlocc.loops.scalar import Function, Node

# Triton's name for each type, in a signature and in a kernel.
_TYPES = {
    dtypes.PRED: ("i8", "int1"),
    dtypes.S8: ("i8", "int8"),
    dtypes.U8: ("u8", "uint8"),
    dtypes.S32: ("i32", "int32"),
    dtypes.U32: ("u32", "uint32"),
    dtypes.S64: ("i64", "int64"),
    dtypes.F8E4M3FN: ("fp8e4nv", "float8e4nv"),
    dtypes.F8E5M2: ("fp8e5", "float8e5"),
    dtypes.F8E4M3FNUZ: ("fp8e4b8", "float8e4b8"),
    dtypes.F8E5M2FNUZ: ("fp8e5b16", "float8e5b16"),
    dtypes.BF16: ("bf16", "bfloat16"),
    dtypes.F16: ("fp16", "float16"),
    dtypes.F32: ("fp32", "float32"),
    dtypes.F64: ("fp64", "float64"),
}
_FORMS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "multiply-add": "tl.fma({0}, {1}, {2})",
    "multiply-subtract": "tl.fma({0}, {1}, {2} * -1.0)",
    "negated-multiply-add": "tl.fma({0} * -1.0, {1}, {2})",
    "divide": "{0} / {1}",
    "negate": "{0} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero
    "abs": "tl.abs({0})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "select": "tl.where({0}, {1}, {2})",
    "exponential": "tl.exp({0})",
    "log": "tl.log({0})",
    "sqrt": "tl.sqrt({0})",
    "rsqrt": "tl.rsqrt({0})",
    "erf": "tl.erf({0})",
    "tanh": "libdevice.tanh({0})",
}
# Good to five digits, which is more than a 16-bit result keeps, at a third of the library's cost.
SHORT_TANH = "tl.where(tl.abs({0}) < 0.01, {0}, 1.0 - 2.0 / (tl.exp2({0} * 2.8853900817779268) + 1.0))"
_COMPARISONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_HALVES = (dtypes.BF16, dtypes.F16)


def pointer_type(dtype: DType) -> str:
    return "*" + _TYPES[dtype][0]


def element_type(dtype: DType) -> str:
    return "tl." + _TYPES[dtype][1]


def register_type(dtype: DType) -> str:
    """16-bit floats are computed in f32."""
    return element_type(dtypes.F32 if dtype in _HALVES else dtype)


def rounded(value: str, dtype: DType) -> str:
    return f"({value}).to({element_type(dtype)}).to(tl.float32)" if dtype in _HALVES else value


def function_lines(
    function: Function, arguments: Sequence[str], stem: str = "v"
) -> tuple[list[str], list[str]]:
    """Statements that apply `function` to tensors of register types, and the names of its results."""
    lines = []
    for number, node in enumerate(function.nodes):
        value = arguments[node.attr] if node.op == "argument" else _expression(node, stem)
        lines.append(f"{stem}{number} = {value}")
    return lines, [f"{stem}{result}" for result in function.results]


def _expression(node: Node, stem: str) -> str:
    args = [f"{stem}{arg}" for arg in node.args]
    if node.op == "constant":
        value = np.array(node.attr, f"u{node.dtype.itemsize}").view(node.dtype.numpy)
        number = repr(float(value)) if node.dtype.is_float else repr(int(value))
        literal = number if np.isfinite(value) else f'float("{number}")'
        return f"tl.full((1, 1), {literal}, {register_type(node.dtype)})"
    if node.op == "round":
        return rounded(args[0], node.dtype)
    if node.op == "convert":
        return rounded(f"{args[0]}.to({register_type(node.dtype)})", node.dtype)
    if node.op == "compare":
        return f"{args[0]} {_COMPARISONS[node.attr[0]]} {args[1]}"
    form = SHORT_TANH if node.op == "tanh" and node.dtype in _HALVES else _FORMS[node.op]
    return rounded(form.format(*args), node.dtype) if node.dtype is dtypes.F16 else form.format(*args)


@lru_cache(maxsize=256)
def jit(text: str) -> Any:
    """The Triton function of a text that defines `kernel`. It may use `tl` and `libdevice`."""
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    # Triton reads a function's source through `inspect`, which looks in this cache.
    path = f"<hlocc-{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(text, path, "exec"), scope)
    return triton.jit(scope["kernel"])
