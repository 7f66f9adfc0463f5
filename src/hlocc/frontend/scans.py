"""XLA's `scan`, whose body maps slices of the inputs and the carries to slices of the outputs and new carries."""

from collections.abc import Sequence

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.frontend.dynamic.syntax import bounded_axes
from hlocc.ir import Computation, Instruction, Shape, build, ops
from hlocc.ir.array import Array, for_loop, full, make, pack, unpack
from hlocc.ir.match import identity_of
from hlocc.ir.shape import other_axes


def scan(
    operands: Sequence[Instruction],
    carries: int,
    axis: int,
    reverse: bool,
    associative: bool,
    body: Computation,
) -> Instruction:
    """Returns a tuple of the outputs and the last carries."""
    arrays, count = [Array(x) for x in operands], len(operands) - carries
    inputs, inits = arrays[:count], arrays[count:]
    if not inputs or len({x.dims[axis] for x in inputs}) != 1 or axis < 0:
        raise InvalidProgramError("the inputs must have one length along the scanned axis")
    if any(bounded_axes(x.shape) for x in operands):
        raise UnsupportedError("an operand has a dynamic size, which is not supported for this op")
    slices = [Shape(x.dtype, x.dims[:axis] + x.dims[axis + 1 :]) for x in inputs]
    if [p.shape for p in body.parameters] != slices + [x.inst.shape for x in inits]:
        raise InvalidProgramError("the body must take one slice of each input, then the carries")
    if associative and len(inputs) == len(inits) == 1 and inputs[0].dims[axis] and _is_cumulative(body):
        return _cumulative(inputs[0], inits[0], axis, reverse, body.results[0].opcode).inst
    return _sequential(inputs, inits, axis, reverse, body).inst


def _is_cumulative(body: Computation) -> bool:
    result = body.results[0]
    return (
        body.results == (result, result)
        and result.opcode in ("add", "multiply", "maximum", "minimum")
        and set(result.operands) == set(body.parameters)
        and (result.dtype.is_float or result.dtype.is_integer)
        and not result.dtype.is_narrow
    )


def _cumulative(x: Array, init: Array, axis: int, reverse: bool, opcode: str) -> Array:
    identity = full((), identity_of(opcode, x.dtype), x.dtype)
    result = make(ops.Scan(axis, reverse, to_apply=build.combiner(opcode, x.dtype)), x, identity)
    scalar = init.inst.operands[0] if init.inst.opcode == "broadcast" else init.inst
    if scalar.op != identity.inst.op:
        result = make(opcode, result, init.broadcast(x.dims, other_axes(x.rank, [axis])))
    return pack([result, result[(slice(None),) * axis + (0 if reverse else -1,)]])


def _sequential(
    inputs: Sequence[Array], inits: Sequence[Array], axis: int, reverse: bool, body: Computation
) -> Array:
    length, shapes = inputs[0].dims[axis], body.root.shape.leaves()
    count = len(shapes) - len(inits)

    def with_axis(dims: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (*dims[:axis], size, *dims[axis:])

    def step(counter: Array, *state: Array) -> list[Array]:
        outputs, carries, arrays = state[:count], state[count : len(shapes)], state[len(shapes) :]
        place = length - 1 - counter if reverse else counter
        rows = [x.at(axis, place).reshape(p.dims) for x, p in zip(arrays, body.parameters)]
        made = unpack(make(ops.Call(body), *rows, *carries))
        updated = [
            x.updated(axis, place, row.reshape(with_axis(row.dims, 1))) for x, row in zip(outputs, made)
        ]
        return [*updated, *made[count:], *arrays]

    state = [*(full(with_axis(shape.dims, length), 0, shape.dtype) for shape in shapes[:count]), *inits]
    return pack(for_loop(length, step, [*state, *inputs])[: len(shapes)] if length else state)
