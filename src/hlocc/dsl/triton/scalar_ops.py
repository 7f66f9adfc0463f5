"""The scalar IR and index expressions as Triton code. Values are the names of tensors of register types."""

import math
from collections.abc import Mapping, Sequence

from hlocc.dsl.formats import number_of
from hlocc.dsl.triton import amd
from hlocc.dsl.triton.formats import HALVES, element_type, register_type
from hlocc.dsl.triton.template import Code
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16, F16, F32, PRED, S8, S32, S64, U8, U32
from hlocc.loops.index import LOADED, QUOTIENT, Digit, Index
from hlocc.loops.scalar import Function, Node

_RELATIONS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_LOGIC = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}"}
_ARITHMETIC = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "abs": "tl.abs({0})",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
}
_INTEGER_OPS = _LOGIC | _ARITHMETIC | {"negate": "-{0}", "divide": "{0} // {1}", "remainder": "{0} % {1}"}
_FLOAT_OPS = _ARITHMETIC | {
    "negate": "{0} * -1.0",  # Triton 3.6 subtracts from zero, which loses the sign of a zero
    "multiply-add": "tl.fma({0}, {1}, {2})",
    "multiply-subtract": "tl.fma({0}, {1}, {2} * -1.0)",
    "negated-multiply-add": "tl.fma({0} * -1.0, {1}, {2})",
    "divide": "{0} / {1}",
    "exponential": "tl.exp({0})",
    "power": "libdevice.pow({0}, {1})",
    "tanh": "libdevice.tanh({0})",
    **{op: f"tl.{op}({{0}})" for op in ("log", "sqrt", "rsqrt", "floor", "erf")},
}
_OPS = {
    PRED: _LOGIC,
    **dict.fromkeys((S8, U8, S32, U32, S64), _INTEGER_OPS),
    **dict.fromkeys((BF16, F16, F32), _FLOAT_OPS),
}
_ANY_TYPE_OPS = ("constant", "index", "within", "select", "round", "compare", "is-finite")


def supports(op: str, dtype: DType, source: DType | None = None, *, positive_divisor: bool = False) -> bool:
    """Whether `apply_node` gives XLA's result for an op of this type, whose first argument has type `source`.

    Integer division needs a divisor that is known to be positive. No comparison may ask for the total order.
    """
    source = source or dtype
    if dtype not in _OPS or source not in _OPS:
        return False
    if op == "convert":
        return not (source.is_float and dtype.is_integer)  # Triton does not saturate
    if op in ("divide", "remainder") and dtype.is_integer:
        return positive_divisor
    return op in _ANY_TYPE_OPS or op in _OPS[dtype]


def apply_function(code: Code, function: Function, args: Sequence[str]) -> list[str]:
    """The results of a scalar function, for each element of its arguments."""
    values: list[str] = []
    for node in function.nodes:
        if node.op == "argument":
            argument = args[node.position]
            values.append(argument if argument.isidentifier() else code.let(argument))
        else:
            values.append(apply_node(code, node, [values[arg] for arg in node.args]))
    return [values[result] for result in function.results]


def apply_node(code: Code, node: Node, args: Sequence[str], *, coarse: bool = False) -> str:
    """The value of a constant or an elementwise node. A `coarse` one need only be as good as a 16-bit float."""
    op, dtype = node.op, node.dtype
    if op == "constant":
        return _constant(code, node.bits, dtype)
    if op == "select":
        return _select(code, *args)
    if op == "round":
        return rounded(code, args[0], dtype)
    if op == "convert":
        if dtype is BF16 and args[0] in code.bf16_values:
            return args[0]
        converted = f"{args[0]} != 0" if dtype is PRED else f"{args[0]}.to({register_type(dtype)})"
        return rounded(code, converted, dtype)
    if op == "compare":
        direction = node.comparison.direction
        code.compares_with_zero |= not code.zeros.isdisjoint(args)
        return code.let(f"{args[0]} {_RELATIONS[direction]} {args[1]}")
    if op == "is-finite":
        return code.let(f"tl.abs({args[0]}) < {literal(math.inf)}")
    if op == "tanh" and dtype is BF16 and code.target.vendor == "nvidia":  # 11 bits, as in a fused kernel
        return code.let(_ptx("tanh.approx.f32 $0, $1;", "=f,f", *args))
    is_coarse_tanh = op == "tanh" and (coarse or dtype in HALVES)
    value = _coarse_tanh(code, args[0]) if is_coarse_tanh else _OPS[dtype][op].format(*args)
    return rounded(code, value, dtype) if dtype is F16 else code.let(value)


def _coarse_tanh(code: Code, x: str) -> str:
    """Good to five digits, which is more than a 16-bit result keeps, at a third of the library's cost."""
    rest = amd.quotient(code, "2.0", f"(tl.exp2({x} * {2 * math.log2(math.e)}) + 1.0)")
    return f"tl.where(tl.abs({x}) < 0.01, {x}, 1.0 - {rest})"


def _constant(code: Code, bits: int, dtype: DType) -> str:
    value = number_of(bits, dtype)
    constant = f"tl.full([], {literal(value)}, {register_type(dtype)})"
    if value != 0 or not dtype.is_float:
        return code.let(constant)
    # Triton makes +0 of any constant that equals zero.
    zero = code.let(f"{constant} * -1.0" if bits else constant)
    code.zeros.add(zero)
    return zero


def _select(code: Code, condition: str, *arms: str) -> str:
    """A select, with a zero hidden from LLVM where that could see `y < 0 ? y : 0`.

    Triton 3.6's LLVM makes a minimum of it, which keeps the sign of y = -0.
    """
    if_true, if_false = (
        _ptx("", "=r,0", arm) if arm in code.zeros and code.compares_with_zero else arm for arm in arms
    )
    return code.let(f"tl.where({condition}, {if_true}, {if_false})")


def literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f"float('{value}')"


def _ptx(text: str, constraints: str, value: str) -> str:
    """An f32 that inline assembly makes of each element."""
    return (
        f'tl.inline_asm_elementwise("{text}", "{constraints}", [{value}], tl.float32, is_pure=True, pack=1)'
    )


def rounded(code: Code, value: str, dtype: DType) -> str:
    """An f32 expression, rounded as it would be by storing it as `dtype`.

    NVIDIA's chips convert a pair to bf16 four times as fast as one number, and a pair with zero is an f32 already.
    """
    if dtype is BF16 and value in code.bf16_values:
        return value
    if dtype is BF16 and code.target.vendor == "nvidia":
        name = code.let(_ptx("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", value))
        code.bf16_values.add(name)
        return name
    return code.let(f"({value}).to({element_type(dtype)}).to(tl.float32)" if dtype in HALVES else value)


def from_storage(code: Code, loaded: str, dtype: DType) -> str:
    """What a load gives, in its register type."""
    name = code.let(f"{loaded} != 0" if dtype is PRED else f"{loaded}.to({register_type(dtype)})")
    if dtype is BF16:
        code.bf16_values.add(name)
    return name


def index_expression(index: Index, variables: Mapping[int, str], loaded: Mapping[int, str] = {}) -> str:
    """An index as a sum of digits, given the expressions of its variables and of the nodes whose values it takes."""
    terms = [
        _digit_expression(digit, variables, loaded) + ("" if digit.stride == 1 else f" * {digit.stride}")
        for digit in index.digits()
    ]
    return " + ".join([*terms, str(index.offset)] if index.offset or not terms else terms)


def _digit_expression(digit: Digit, variables: Mapping[int, str], loaded: Mapping[int, str]) -> str:
    """A digit of an index, without its stride."""
    atom = digit.atom
    if atom.kind == QUOTIENT:
        value = f"(({index_expression(atom.inner, variables, loaded)}) // {atom.number})"
    else:
        value = (loaded if atom.kind == LOADED else variables)[atom.number]
    value = value if digit.unit == 1 else f"{value} // {digit.unit}"
    return value if digit.is_leading else f"{value} % {digit.size}"
