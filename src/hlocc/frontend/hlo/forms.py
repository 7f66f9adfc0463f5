"""What each HLO op becomes in the IR."""

import json
from collections.abc import Callable, Container

from hlocc.errors import InvalidProgramError
from hlocc.frontend import checked
from hlocc.frontend.dynamic.syntax import SIZE_CALLS
from hlocc.frontend.hlo.attributes import convert_attributes, plain_value
from hlocc.frontend.hlo.library_calls import LIBRARY_CALLS
from hlocc.frontend.hlo.syntax import Declared, unquoted
from hlocc.frontend.hlo.values import Written, bitcast
from hlocc.frontend.multiply_high import multiply_high
from hlocc.frontend.scans import scan
from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, apply, floor
from hlocc.ir.ops import ELEMENTWISE, OPS

# XLA's ops that hlocc cannot run. They are kept as custom calls, so that a dump can be read and printed.
_OUT_OF_SCOPE = frozenset(
    "infeed outfeed send send-done recv recv-done ragged-all-to-all collective-reduce".split()
)
# XLA lets these mix floats of different widths, and computes in the result's.
_MIXED_PRECISION = (ELEMENTWISE - {"convert", "reinterpret", "complex", "abs", "real", "imag"}) | {
    "concatenate",
    "pad",
}


def convert(written: Written) -> Instruction:
    opcode = written.opcode
    if opcode in _FORMS:
        inst = _FORMS[opcode](written)
    elif opcode in OPS:
        return _plain(written)
    elif opcode in _OUT_OF_SCOPE:
        config = json.dumps({key: text for key, text in written.attrs.items() if isinstance(text, str)})
        attrs = {"target": opcode, "backend_config": config, "has_side_effect": True}
        return checked.instruction("custom-call", written.result.shape, written.operands, attrs)
    elif opcode.endswith("-start"):
        return _start(written)
    elif opcode.endswith("-update"):
        return written.operands[0]
    elif opcode.endswith("-done"):
        inst = written.operands[0]
    else:
        raise InvalidProgramError("there is no such op")
    if written.declared and inst.shape != written.declared.shape:
        raise InvalidProgramError(f"the result is declared as {written.declared.shape}, but is {inst.shape}")
    return inst


def out_of_scope(written: Written, inst: Instruction, custom_calls: Container[str] | None) -> str | None:
    if custom_calls is None or not isinstance(inst.op, ops.CustomCall) or inst.op.target in custom_calls:
        return None
    return f"the {'op' if written.opcode in _OUT_OF_SCOPE else 'custom call'} {inst.op.target}"


def _plain(written: Written, operands: list[Instruction] | None = None) -> Instruction:
    opcode, operands = written.opcode, operands or written.operands
    attrs = convert_attributes(opcode, written.attrs) if written.attrs else {}
    if written.declared is None:
        shape = build.make(
            checked.op(opcode, attrs), *operands, shape=operands[0].shape if operands else _NOTHING
        ).shape
    else:
        shape = written.declared.shape
    if not written.verify:
        missing = {name: () for name, is_required in checked.attributes_of(opcode).items() if is_required}
        return Instruction(OPS[opcode](**missing | attrs), shape, operands)
    if shape.dtype.is_float and opcode in _MIXED_PRECISION:
        operands = [build.convert(x, shape.dtype) if x.shape.dtype.is_float else x for x in operands]
    return checked.instruction(opcode, shape, operands, attrs)


_NOTHING = Shape.tuple_of([])


def _start(written: Written) -> Instruction:
    """Does the whole of an asynchronous op at its start. Its `-done` passes the result on."""
    opcode = written.opcode.removesuffix("-start")
    if opcode.endswith("-start"):
        raise InvalidProgramError("there is no such op")
    result = written.result if opcode == "all-reduce" else written.result.parts[0 if opcode == "copy" else 1]
    return convert(written._replace(opcode="call" if opcode == "async" else opcode, declared=result))


def _custom_call(written: Written) -> Instruction:
    target = unquoted(written.attrs["custom_call_target"])
    if target in LIBRARY_CALLS:
        return LIBRARY_CALLS[target](written)
    if target in SIZE_CALLS:
        return SIZE_CALLS[target](written.operands, written.result.shape)
    kept = (
        "custom_call_target custom_call_has_side_effect backend_config called_computations to_apply".split()
    )
    return _plain(written._replace(attrs={key: written.attrs[key] for key in kept if key in written.attrs}))


def _with_scalar_starts(written: Written) -> Instruction:
    """Splits the start indices, which old dumps give as one vector."""
    *arrays, starts = written.operands
    if starts.shape.rank != 1 or len(arrays) != (1 if written.opcode == "dynamic-slice" else 2):
        return _plain(written)
    axes = range(arrays[0].shape.rank)
    return _plain(written, arrays + [build.reshape(build.slice_(starts, [n], [n + 1]), ()) for n in axes])


def _scaled_dot(written: Written) -> Instruction:
    """Multiplies each block of an operand by its scale, and takes the dot. A scalar scale is a placeholder."""
    lhs, rhs, *scales = written.operands
    scaled = []
    for x, scale in zip((lhs, rhs), scales, strict=True):
        x = build.convert(x, dtypes.F32)
        if scale.dims:
            blocks = [
                n for size, count in zip(x.dims, scale.dims, strict=True) for n in (count, size // count)
            ]
            spread = build.broadcast(build.convert(scale, dtypes.F32), blocks, range(0, len(blocks), 2))
            x = build.make("multiply", x, build.reshape(spread, x.dims))
        scaled.append(x)
    shape = written.result.shape
    wide = Declared(Shape(dtypes.F32, shape.dims))
    return build.convert(_plain(written._replace(opcode="dot", declared=wide), scaled), shape.dtype)


def _scan(written: Written) -> Instruction:
    """XLA's scan has carries. Without them, the text is the IR's own op of that name."""
    attrs = written.attrs
    if "num_carries" not in attrs:
        return _plain(written)
    (axis,) = plain_value(attrs["dimensions"])
    reverse, associative = (attrs.get(key) == "true" for key in ("is_reverse", "is_associative"))
    result = scan(written.operands, int(attrs["num_carries"]), axis, reverse, associative, attrs["to_apply"])
    return result if written.result.shape.is_tuple else result.operands[0]


def _random_bits(written: Written) -> Instruction:
    """Reads `rng-bit-generator`, whose result may be the bits alone, without the next state."""
    if written.result.shape.is_tuple:
        return _plain(written)
    both = Declared(Shape.tuple_of([written.operands[0].shape, written.result.shape]))
    return build.element(_plain(written._replace(declared=both)), 1)


def _stochastic_convert(written: Written) -> Instruction:
    """Rounds away from zero if the random bits, as a fraction, are below the value's own."""
    (x, random), dtype = written.operands, written.result.shape.dtype
    if not (x.dtype.is_float and dtype.is_integer and random.dtype.kind == "unsigned"):
        raise InvalidProgramError("expected floats and unsigned integers, and a result of integers")
    value = Array(x).astype(dtypes.F64)
    whole = floor(abs(value))
    fraction = ((abs(value) - whole) * 2.0**random.dtype.bits).astype(random.dtype)
    return (apply("sign", value) * (whole + (Array(random) < fraction).astype(dtypes.F64))).astype(dtype).inst


_FORMS: dict[str, Callable[[Written], Instruction]] = {
    "fusion": lambda written: _plain(written._replace(opcode="call")),
    "scan": _scan,
    "bitcast": lambda written: bitcast(written.values[0], written.result),
    "custom-call": _custom_call,
    "dynamic-slice": _with_scalar_starts,
    "dynamic-update-slice": _with_scalar_starts,
    "scaled-dot": _scaled_dot,
    "mulhi": lambda written: multiply_high(*written.operands),
    "rng-bit-generator": _random_bits,
    "stochastic-convert": _stochastic_convert,
    **dict.fromkeys(("add-dependency", "domain"), lambda written: written.operands[0]),
}
