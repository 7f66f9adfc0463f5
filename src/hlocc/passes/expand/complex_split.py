"""Splits complex values into their real and imaginary parts.

While this runs, every complex value is a `complex(re, im)`, which `real` and `imag` see through. Callees take
and return the parts one after the other. The entry and custom calls see one real array with a last axis of
two, which has the same bytes.
"""

from collections.abc import Sequence

from hlocc.errors import UnsupportedError
from hlocc.ir import Computation, Instruction, Module, Shape, build, dtypes, ops
from hlocc.ir.array import Array, complex_, constant, iota, make, operands_of, pack_like, stack, unpack
from hlocc.ir.graph import post_order
from hlocc.ir.match import combiner_opcode
from hlocc.passes.expand import complex_math

_VARIADIC = {"reduce", "reduce-window", "scan", "scatter", "sort", "loop", "switch", "barrier"}


def _part_shape(shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(map(_part_shape, shape.elements))
    return Shape(dtypes.real_part(shape.dtype), shape.dims)


def _interleaved_shape(shape: Shape) -> Shape:
    if shape.is_tuple:
        return Shape.tuple_of(map(_interleaved_shape, shape.elements))
    return Shape(dtypes.real_part(shape.dtype), (*shape.dims, 2)) if shape.dtype.is_complex else shape


def _interleaved(x: Array) -> Array:
    return stack([x.real, x.imag]) if x.dtype.is_complex else x


def _from_interleaved(x: Array, shape: Shape) -> Array:
    return complex_(x[..., 0], x[..., 1]) if shape.dtype.is_complex else x


def _parts(values: Sequence[Array]) -> list[Array]:
    return [part for x in values for part in ((x.real, x.imag) if x.dtype.is_complex else (x,))]


def _from_parts(parts: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    supply = iter(parts)
    return [complex_(next(supply), next(supply)) if s.dtype.is_complex else next(supply) for s in shapes]


def _with_signature(
    old: Computation, parameters: Sequence[Array], arguments: Sequence[Array], interleaved: bool
) -> Computation:
    """Returns a copy of `old` that computes its arguments from new parameters, and returns no complex value."""
    copies = {parameter: x.inst for parameter, x in zip(old.parameters, arguments)}
    for inst in old.instructions:
        if inst not in copies and inst.opcode != "tuple":
            copies[inst] = inst.with_operands([copies[operand] for operand in inst.operands])
    results = [Array(copies[result]) for result in old.results]
    results = [_interleaved(x) for x in results] if interleaved else _parts(results)
    root = (
        build.pack([x.inst for x in results])
        if old.root.shape.is_tuple or len(results) > 1
        else results[0].inst
    )
    new = [x.inst for x in parameters]
    return Computation(old.name, new, root, post_order([*new, *copies.values(), root]))


def split_entry(module: Module) -> None:
    old = module.entry
    parameters = [
        Array(build.parameter(n, _interleaved_shape(p.shape))) for n, p in enumerate(old.parameters)
    ]
    for new, original in zip(parameters, old.parameters):
        new.inst.name, new.inst.location = original.name, original.location
    arguments = [_from_interleaved(x, p.shape) for x, p in zip(parameters, old.parameters)]
    module.entry = _with_signature(old, parameters, arguments, interleaved=True)


def _split_callee(old: Computation, is_comparator: bool) -> Computation:
    shapes = [p.shape for p in old.parameters]
    # A comparator takes each operand's two values side by side.
    sides = 2 if is_comparator else 1
    flat = [
        _part_shape(s) for s in shapes[::sides] for _ in range(2 * sides if s.dtype.is_complex else sides)
    ]
    parameters = [Array(build.parameter(n, shape)) for n, shape in enumerate(flat)]
    joined = [_from_parts(parameters[side::sides], shapes[side::sides]) for side in range(sides)]
    return _with_signature(old, parameters, [x for group in zip(*joined) for x in group], interleaved=False)


def split(inst: Instruction) -> Array | None:
    opcode, results = inst.opcode, inst.shape.leaves()
    if opcode in ("complex", "tuple") or not any(
        s.dtype.is_complex for s in [*(x.shape for x in inst.operands), *results]
    ):
        return None
    operands = operands_of(inst)
    if opcode in ("real", "imag"):
        return Array(inst.operands[0].operands[0 if opcode == "real" else 1])
    if opcode in complex_math.FUNCTIONS:
        return complex_math.FUNCTIONS[opcode](*operands)
    if opcode == "compare":
        return complex_math.compare(operands[0], operands[1], inst.op_as(ops.Compare).direction)
    if _is_linear(inst.op):
        return _each_part(inst)
    if opcode in _VARIADIC:
        return _variadic(inst)
    part = _part_shape(inst.shape)
    if opcode == "constant":
        array = inst.op_as(ops.Constant).literal.array
        return complex_(constant(array.real, part.dtype), constant(array.imag, part.dtype))
    if opcode == "iota":
        return iota(inst.dims, inst.op_as(ops.Iota).iota_dimension).astype(inst.dtype)
    if opcode == "convert":
        x = operands[0]
        if inst.dtype.is_complex:
            return complex_(x.real.astype(part.dtype), x.imag.astype(part.dtype))
        return x.real.astype(inst.dtype)
    if opcode in ("dot", "convolution"):
        if inst.dtype.is_complex:
            return _product(inst)
        dtype = next(x.dtype for x in operands if x.dtype.is_complex)
        return make(inst.op, *operands, shape=Shape(dtype, inst.dims)).real.astype(inst.dtype)
    if opcode == "bitcast-convert":
        return _bitcast(operands[0], inst.shape)
    if opcode == "custom-call":
        call = make(inst.op, *map(_interleaved, operands), shape=_interleaved_shape(inst.shape))
        return pack_like(inst, [_from_interleaved(x, shape) for x, shape in zip(unpack(call), results)])
    raise UnsupportedError(f"this {opcode} of complex numbers is not supported")


def _is_linear(op: ops.Op) -> bool:
    """Whether the op treats the two parts alike and apart."""
    if isinstance(op, ops.Combining):
        return combiner_opcode(op.to_apply) == "add"
    return op.is_movement or op.is_collective or isinstance(op, ops.Select)


def _each_part(inst: Instruction) -> Array:
    operands, results = operands_of(inst), inst.shape.leaves()
    op = inst.op.map_called(lambda _: build.combiner("add", dtypes.real_part(results[0].dtype)))
    sides = [x.real for x in operands], [x.imag if x.dtype.is_complex else x for x in operands]
    real, imag = (unpack(make(op, *side, shape=_part_shape(inst.shape))) for side in sides)
    return pack_like(
        inst, [complex_(x, y) if s.dtype.is_complex else x for x, y, s in zip(real, imag, results)]
    )


def _variadic(inst: Instruction) -> Array:
    op = inst.op.map_called(lambda callee: _split_callee(callee, is_comparator=inst.opcode == "sort"))
    parts = unpack(make(op, *_parts(operands_of(inst))))
    return pack_like(inst, _from_parts(parts, inst.shape.leaves()))


def _product(inst: Instruction) -> Array:
    z, w = operands_of(inst)
    part = _part_shape(inst.shape)

    def times(x: Array, y: Array) -> Array:
        return make(inst.op, x.astype(part.dtype), y.astype(part.dtype), shape=part)

    value = complex_(
        times(z.real, w.real) - times(z.imag, w.imag), times(z.real, w.imag) + times(z.imag, w.real)
    )
    return value.astype(inst.dtype)


def _bitcast(x: Array, shape: Shape) -> Array:
    x, goal = _interleaved(x), _interleaved_shape(shape)
    pieces = goal.dtype.bits // x.dtype.bits
    flat = x.reshape([goal.size, pieces] if pieces > 1 else [x.size])
    return _from_interleaved(make("bitcast-convert", flat, shape=goal).reshape(goal.dims), shape)
