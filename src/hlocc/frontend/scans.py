"""XLA's `scan`, whose body maps slices of the inputs and the carries to slices of the outputs and new carries."""

from collections.abc import Sequence

from hlocc.errors import InvalidProgramError
from hlocc.ir import Computation, Instruction, Shape, build, dtypes, ops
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
    inputs, inits = operands[: len(operands) - carries], operands[len(operands) - carries :]
    if not inputs or len({x.dims[axis] for x in inputs}) != 1 or axis < 0:
        raise InvalidProgramError("the inputs must have one length along the scanned axis")
    slices = [Shape(x.dtype, x.dims[:axis] + x.dims[axis + 1 :]) for x in inputs]
    if [p.shape for p in body.parameters] != slices + [x.shape for x in inits]:
        raise InvalidProgramError("the body must take one slice of each input, then the carries")
    if associative and len(inputs) == len(inits) == 1 and inputs[0].dims[axis] and _is_cumulative(body):
        return _cumulative(inputs[0], inits[0], axis, reverse, body.results[0].opcode)
    return _sequential(inputs, inits, axis, reverse, body)


def _is_cumulative(body: Computation) -> bool:
    result = body.results[0]
    return (
        body.results == (result, result)
        and result.opcode in ("add", "multiply", "maximum", "minimum")
        and set(result.operands) == set(body.parameters)
        and (result.dtype.is_float or result.dtype.is_integer)
        and not result.dtype.is_narrow
    )


def _cumulative(x: Instruction, init: Instruction, axis: int, reverse: bool, opcode: str) -> Instruction:
    identity, combiner = (
        build.full(Shape(x.dtype), identity_of(opcode, x.dtype)),
        build.combiner(opcode, x.dtype),
    )
    result = build.make(ops.Scan(axis, to_apply=combiner, reverse=reverse), x, identity)
    scalar = init.operands[0] if init.opcode == "broadcast" else init
    if scalar.op != identity.op:
        result = build.make(opcode, result, build.broadcast(init, x.dims, other_axes(x.shape.rank, [axis])))
    starts, limits = [0] * x.shape.rank, list(x.dims)
    starts[axis], limits[axis] = (0, 1) if reverse else (x.dims[axis] - 1, x.dims[axis])
    return build.pack([result, build.reshape(build.slice_(result, starts, limits), init.dims)])


def _sequential(
    inputs: Sequence[Instruction], inits: Sequence[Instruction], axis: int, reverse: bool, body: Computation
) -> Instruction:
    length, shapes = inputs[0].dims[axis], body.root.shape.leaves()
    count = len(shapes) - len(inits)

    def index(value: int) -> Instruction:
        return build.full(Shape(dtypes.S64), value)

    def with_axis(dims: tuple[int, ...], size: int) -> tuple[int, ...]:
        return (*dims[:axis], size, *dims[axis:])

    def step(counter: Instruction, *state: Instruction) -> Instruction:
        carries, arrays = state[count : len(shapes)], state[len(shapes) :]
        place = build.make("subtract", index(length - 1), counter) if reverse else counter

        def starts(x: Instruction) -> list[Instruction]:
            return [place if each == axis else index(0) for each in range(x.shape.rank)]

        rows = [
            build.reshape(build.make(ops.DynamicSlice(with_axis(p.dims, 1)), x, *starts(x)), p.dims)
            for x, p in zip(arrays, body.parameters)
        ]
        made = build.unpack(build.make(ops.Call(body), *rows, *carries))
        outputs = [
            build.make("dynamic-update-slice", x, build.reshape(row, with_axis(row.dims, 1)), *starts(x))
            for x, row in zip(state[:count], made)
        ]
        return build.pack([build.make("add", counter, index(1)), *outputs, *made[count:], *arrays])

    state = [build.full(Shape(shape.dtype, with_axis(shape.dims, length)), 0) for shape in shapes[:count]]
    if not length:
        return build.pack([*state, *inits])
    start = [index(0), *state, *inits, *inputs]
    types = [x.shape for x in start]
    condition = build.trace(
        "condition", types, lambda counter, *_: build.compare("LT", counter, index(length))
    )
    loop = build.make(ops.Loop(condition, build.trace("body", types, step)), *start)
    return build.pack(build.unpack(loop)[1 : 1 + len(shapes)])
