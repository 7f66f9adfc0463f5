"""The LLVM IR of each elementwise op, with XLA's results wherever LLVM leaves them undefined."""

from collections.abc import Sequence

from hlocc.codegen import types
from hlocc.codegen.math_functions import divide, math_function
from hlocc.codegen.writer import Reg, Writer, mangled, real
from hlocc.ir import DType, dtypes
from hlocc.loops.scalar import Function, Node

_FLOAT_OPS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul"}
_FLOAT_INTRINSICS = {"abs": "fabs", "floor": "floor", "ceil": "ceil", "round-nearest-afz": "round"}
_INTEGER_OPS = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and", "or": "or", "xor": "xor"}
_PRED_OPS = {
    "add": "or",
    "maximum": "or",
    "multiply": "and",
    "minimum": "and",
    "and": "and",
    "or": "or",
    "xor": "xor",
}
_ZEROS = {real(zero, "double").name for zero in (0.0, -0.0)}


def scalar_op(w: Writer, node: Node, args: Sequence[Reg], operand: DType) -> Reg:
    """`operand` is the type of the first argument."""
    op, dtype = node.op, node.dtype
    if op == "constant":
        return types.constant(w, node.attr, dtype)
    if op == "select":
        return _select(w, *args)
    if op == "round":
        return types.rounded(w, args[0], dtype)
    if op == "convert":
        return _convert(w, args[0], operand, dtype)
    if op == "reinterpret":
        raw = w.cast("bitcast", types.to_memory(w, args[0], operand), types.memory_type(dtype))
        return types.from_memory(w, raw, dtype)
    if op == "compare":
        return _compare(w, args[0], args[1], operand, *node.attr)
    if op == "is-finite":
        return w.binary("fcmp olt", w.intrinsic("fabs", args[0]), float("inf"))
    if dtype is dtypes.PRED:
        return w.binary("xor", args[0], 1) if op == "not" else w.binary(_PRED_OPS[op], *args)
    if not dtype.is_float:
        return _integer_op(w, op, args, dtype)
    result = _float_op(w, op, args, dtype)
    return types.rounded(w, result, dtype) if dtype is dtypes.F16 else result


def apply_function(w: Writer, function: Function, args: Sequence[Reg]) -> list[Reg]:
    values: list[Reg] = []
    for node in function.nodes:
        if node.op == "argument":
            values.append(args[node.attr])
        else:
            operand = function.nodes[node.args[0]].dtype if node.args else node.dtype
            values.append(scalar_op(w, node, [values[arg] for arg in node.args], operand))
    return [values[result] for result in function.results]


def _select(w: Writer, choice: Reg, if_true: Reg, if_false: Reg) -> Reg:
    """Hides the arms that LLVM 22 would make a wrong instruction of.

    It turns `x < y ? x : y` into a minimum, which differs for zeros of opposite sign. For AMD it also
    turns `x == K or isnan(x) ? K : y` into a choice of x.
    """
    compares_with_zero = any(map(_is_zero, w.compared_floats))

    def is_risky(arm: Reg) -> bool:
        if _is_zero(arm):
            return compares_with_zero
        if arm.name.startswith("0x"):
            return w.target.vendor == "amd"
        return arm is if_false and {if_true, if_false} <= w.compared_floats

    arms = (types.opaque(w, arm) if is_risky(arm) else arm for arm in (if_true, if_false))
    return w.select(choice, *arms)


def _is_zero(x: Reg) -> bool:
    return x.name in _ZEROS


def multiply_add(w: Writer, x: Reg, y: Reg, z: Reg) -> Reg:
    """An FMA, except on an old x86. LLVM's `fmuladd` would be free to choose anew at each use."""
    if w.target.triple.startswith("x86") and "+fma" not in w.target.features:
        return w.binary("fadd", w.binary("fmul", x, y), z)
    return w.intrinsic("fma", x, y, z)


def _negated(w: Writer, x: Reg) -> Reg:
    return w.pure(f"fneg {x}", x.element, x.lanes)


def _float_op(w: Writer, op: str, args: Sequence[Reg], dtype: DType) -> Reg:
    x = args[0]
    if op in _FLOAT_OPS:
        return w.binary(_FLOAT_OPS[op], *args)
    if op in _FLOAT_INTRINSICS:
        return w.intrinsic(_FLOAT_INTRINSICS[op], x)
    if op in ("maximum", "minimum", "fma"):
        return w.intrinsic(op, *args)
    if op == "multiply-add":
        return multiply_add(w, *args)
    if op == "multiply-subtract":
        return multiply_add(w, x, args[1], _negated(w, args[2]))
    if op == "negated-multiply-add":
        return multiply_add(w, _negated(w, x), args[1], args[2])
    if op == "round-nearest-even":
        return w.intrinsic("rint", x)
    if op == "negate":
        return _negated(w, x)
    if op == "sign":
        return w.select(w.binary("fcmp one", x, 0.0), w.intrinsic("copysign", 1.0, x), x)
    if op == "divide":
        return divide(w, *args)
    return math_function(w, op, *args, coarse=dtype is dtypes.BF16)


def _integer_op(w: Writer, op: str, args: Sequence[Reg], dtype: DType) -> Reg:
    x, y, signed = args[0], args[-1], dtype.kind == "signed"
    if op in _INTEGER_OPS:
        return w.binary(_INTEGER_OPS[op], x, y)
    if op in ("maximum", "minimum"):
        return w.intrinsic(("s" if signed else "u") + op[:3], x, y)
    if op in ("divide", "remainder"):
        return _integer_division(w, op, x, y, dtype)
    if op == "shift-right-arithmetic":
        return w.binary("ashr", x, w.intrinsic("umin", y, dtype.bits - 1))
    if op in ("shift-left", "shift-right-logical"):
        shift, fits = "shl" if op == "shift-left" else "lshr", w.binary("icmp ult", y, dtype.bits)
        if (
            dtype.bits == 64
        ):  # LLVM 22 would leave the test to NVIDIA's shift, which sees 32 bits of the count
            return w.binary(shift, w.select(fits, x, 0), w.binary("and", y, 63))
        return w.select(fits, w.binary(shift, x, y), 0)
    if op == "not":
        return w.binary("xor", x, -1)
    if op == "negate":
        return w.binary("sub", 0, x)
    if op == "abs":
        return w.intrinsic("smax", x, w.binary("sub", 0, x)) if signed else x
    if op == "sign":
        return w.intrinsic("smax", w.intrinsic("smin", x, 1), -1) if signed else w.intrinsic("umin", x, 1)
    if op == "popcnt":
        return w.intrinsic("ctpop", x)
    if op == "count-leading-zeros":
        return w.call(f"llvm.ctlz.{mangled(x.element, x.lanes)}", x.element, x.lanes, x, Reg("false", "i1"))
    assert op == "power", op
    return _integer_power(w, x, y, dtype)


def _integer_division(w: Writer, op: str, x: Reg, y: Reg, dtype: DType) -> Reg:
    """x / 0 is all ones and x % 0 is x. The lowest value over -1 is itself, with no remainder."""
    by_zero = unsafe = w.binary("icmp eq", y, 0)
    if dtype.kind == "signed":
        overflows = w.binary(
            "and", w.binary("icmp eq", x, dtype.integer_range[0]), w.binary("icmp eq", y, -1)
        )
        unsafe = w.binary("or", by_zero, overflows)
    instruction = dtype.kind[0] + ("div" if op == "divide" else "rem")
    if not y.name.startswith("%") and int(y.name) > 0:
        return w.binary(instruction, x, y)
    return w.select(by_zero, -1 if op == "divide" else x, w.binary(instruction, x, w.select(unsafe, 1, y)))


def _integer_power(w: Writer, x: Reg, y: Reg, dtype: DType) -> Reg:
    x, y = w.matched(x, y)

    def square(_: Reg, state: list[Reg]) -> list[Reg]:
        total, base, rest = state
        total = w.select(w.resize(rest, "i1"), w.binary("mul", total, base), total)
        return [total, w.binary("mul", base, base), w.binary("lshr", rest, 1)]

    total = w.loop(0, Reg(str(dtype.bits), "i32"), square, w.matched(1, x, y))[0]
    if dtype.kind == "unsigned":
        return total
    is_unit = w.binary("or", w.binary("icmp eq", x, 1), w.binary("icmp eq", x, -1))
    return w.select(w.binary("or", w.binary("icmp sge", y, 0), is_unit), total, 0)


def _compare(w: Writer, x: Reg, y: Reg, dtype: DType, direction: str, total_order: bool) -> Reg:
    if dtype.is_float and not total_order:
        w.compared_floats.update((x, y))
        return w.binary("fcmp une" if direction == "NE" else f"fcmp o{direction.lower()}", x, y)
    if dtype.is_float:
        x, y = ordered_bits(w, x), ordered_bits(w, y)
    sign = "" if direction in ("EQ", "NE") else "u" if dtype.kind in ("unsigned", "pred") else "s"
    return w.binary(f"icmp {sign}{direction.lower()}", x, y)


def ordered_bits(w: Writer, x: Reg) -> Reg:
    """A signed integer that sorts as the float does in IEEE's total order."""
    width = 32 if x.element == "float" else 64
    bits = w.cast("bitcast", x, f"i{width}")
    return w.binary("xor", bits, w.binary("lshr", w.binary("ashr", bits, width - 1), 1))


def _convert(w: Writer, x: Reg, source: DType, result: DType) -> Reg:
    element = types.register_type(result)
    if result is dtypes.PRED:
        return w.binary("fcmp une" if source.is_float else "icmp ne", x, 0)
    if not result.is_float:
        if not source.is_float:
            return w.resize(x, element, source.kind == "signed")
        if not w.target.is_gpu and result.integer_range[1] < 2**31:
            return _saturated(w, types.rounded(w, x, source), result)
        name = f"llvm.fpto{result.kind[0]}i.sat.{mangled(element, x.lanes)}.{mangled(x.element, x.lanes)}"
        return w.call(name, element, x.lanes, types.rounded(w, x, source))
    if not source.is_float:
        x = w.cast("sitofp" if source.kind == "signed" else "uitofp", x, element)
    elif source is dtypes.F64 and result.bits == 16:
        x = _narrowed_to_odd(w, x)
    else:
        x = w.cast("fpext" if result is dtypes.F64 else "fptrunc", x, element)
    return types.rounded(w, x, result)


def _saturated(w: Writer, x: Reg, result: DType) -> Reg:
    """A float as an integer that fits s32. LLVM's own saturating conversion takes one lane at a time."""
    low, high = result.integer_range
    x = w.select(w.binary("fcmp ord", x, x), x, 0.0)
    x = w.select(w.binary("fcmp ogt", x, float(low)), x, float(low))
    whole = w.select(w.binary("fcmp olt", x, float(high)), w.cast("fptosi", x, "i32"), high)
    return w.resize(whole, types.register_type(result))


def _narrowed_to_odd(w: Writer, x: Reg) -> Reg:
    """f64 to f32, keeping a sticky last bit so that rounding once more gives the nearest value."""
    near = w.cast("fptrunc", x, "float")
    back, bits = w.cast("fpext", near, "double"), w.cast("bitcast", near, "i32")
    too_large = w.binary("fcmp ogt", w.intrinsic("fabs", back), w.intrinsic("fabs", x))
    bits = w.binary("sub", bits, w.resize(too_large, "i32"))
    return w.cast("bitcast", w.binary("or", bits, w.resize(w.binary("fcmp one", back, x), "i32")), "float")
