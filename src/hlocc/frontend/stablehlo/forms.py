"""The StableHLO, CHLO, Shardy and check operations that the IR spells another way."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hlocc.errors import InvalidProgramError, UnsupportedError
from hlocc.frontend import checked, limits, literals
from hlocc.frontend.dynamic.syntax import bounded_axes, dimension_size, with_sizes
from hlocc.frontend.multiply_high import multiply_high
from hlocc.frontend.scans import scan
from hlocc.frontend.stablehlo.operations import (
    collective,
    comparison,
    convert_operation,
    get,
    is_plain_op,
    opcode_of,
    precision,
    result_shape,
)
from hlocc.frontend.stablehlo.syntax import Operation
from hlocc.ir import Computation, Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, iota, where
from hlocc.ir.ops import ELEMENTWISE
from hlocc.ir.shape import other_axes

Operands = list[Instruction]
Form = Callable[[Operation, Operands, list[Computation]], Instruction]
FORMS: dict[str, Form] = {}
_SIZE_ARITHMETIC = {name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum")}
_RAGGED_AXES = [  # in the order of a composite's lists
    f"{role}_dimensions"
    for role in "lhs_batching rhs_batching lhs_contracting rhs_contracting lhs_ragged rhs_group".split()
]


def _form(names: str) -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        FORMS.update(dict.fromkeys(names.split(), form))
        return form

    return register


def composite(op: Operation, operands: Operands) -> Instruction | None:
    """Returns the op that a composite wraps, if the IR has it: a real top-k beats the sort that it decomposes to."""
    name = op.bare[0] if op.bare else op.attrs["name"]
    attrs = op.attrs.get("composite_attributes", {})
    if name == "chlo.ragged_dot" and len(operands[2].dims) == 1:
        lists = (axes.values() for axes in attrs["ragged_dot_dimension_numbers"])
        attrs = attrs | {"ragged_dot_dimension_numbers": dict(zip(_RAGGED_AXES, lists, strict=True))}
    elif not (name.startswith("chlo.") and is_plain_op(name) and opcode_of(name) in (*ELEMENTWISE, "topk")):
        return None
    return convert_operation(replace(op, name=name, attrs=attrs, bare=[]), operands, [])


def _known_array(value: Instruction, depth: int = 0) -> np.ndarray:
    if value.shape.size <= limits.LIST_LENGTH and depth < 8:
        if isinstance(value.op, ops.Constant):
            return value.op.literal.array
        if value.opcode in _SIZE_ARITHMETIC:
            return _SIZE_ARITHMETIC[value.opcode](*(_known_array(x, depth + 1) for x in value.operands))
        if value.opcode in ("reshape", "convert", "concatenate", "broadcast"):
            parts = [_known_array(operand, depth + 1) for operand in value.operands]
            if isinstance(value.op, ops.Concatenate):
                return np.concatenate(parts, value.op.dimension)
            if value.opcode != "broadcast":
                return parts[0].reshape(value.dims).astype(value.dtype.numpy)
            if parts[0].size == 1:
                return np.broadcast_to(parts[0].reshape(()), value.dims)
    raise UnsupportedError("sizes that are computed at run time are not supported for this op")


def _known(value: Instruction) -> Any:
    """Returns an operand that gives sizes, as a tuple."""
    return tuple(tuple(row) if isinstance(row, list) else row for row in _known_array(value).tolist())


def _as(op: Operation, name: str, operands: Operands, **attrs: Any) -> Instruction:
    return convert_operation(replace(op, name=f"stablehlo.{name}", attrs=op.attrs | attrs), operands, [])


def _entries(vector: Instruction) -> Operands:
    return [build.reshape(build.slice_(vector, [n], [n + 1]), ()) for n in range(vector.dims[0])]


def _sized(x: Instruction, op: Operation, sizes: Instruction) -> Instruction:
    """Returns the result of an op that takes its sizes as an operand. They say nothing new if it is static."""
    return with_sizes(x, result_shape(op), _entries(sizes)) if bounded_axes(result_shape(op)) else x


@_form("stablehlo.dynamic_iota")
def _dynamic_iota(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return _sized(_as(op, "iota", []), op, operands[0])


@_form("stablehlo.dynamic_broadcast_in_dim")
def _dynamic_broadcast(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    """A dynamic axis whose size turns out to be 1 is repeated."""
    x, sizes = operands
    places = get(op.attrs, "dims broadcast_dimensions") if bounded_axes(x.shape) else ()
    for axis in bounded_axes(x.shape):
        is_repeated = Array(dimension_size(x, axis)).eq(1)
        positions = where(is_repeated, 0, iota([int(result_shape(op).dims[places[axis]])]))
        x = Array(x).take(positions, axis).inst
    return _sized(_as(op, "broadcast_in_dim", [x]), op, sizes)


@_form("stablehlo.dynamic_reshape")
def _dynamic_reshape(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    (x, sizes), shape = operands, result_shape(op)
    if not bounded_axes(x.shape) and not bounded_axes(shape):
        return _as(op, "reshape", [x])
    entries = _entries(build.convert(sizes, dtypes.S32))
    return checked.instruction("dynamic-reshape", shape, [x, *entries], {})


@_form("stablehlo.dynamic_pad")
def _dynamic_pad(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    low, high, interior = map(_known, operands[2:])
    return _as(op, "pad", operands[:2], low=low, high=high, interior=interior)


@_form("stablehlo.dynamic_gather")
def _dynamic_gather(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return _as(op, "gather", operands[:2], slice_sizes=_known(operands[2]))


@_form("stablehlo.dynamic_conv")
def _dynamic_conv(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return _as(op, "convolution", operands[:2], padding=_known(operands[2]))


@_form("stablehlo.real_dynamic_slice")
def _real_dynamic_slice(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    (x, starts, limits, strides), shape = operands, result_shape(op)
    steps = _known(strides)
    spans = tuple((size - 1) * step + 1 if size else 0 for size, step in zip(shape.dims, steps))
    if dynamic := bounded_axes(shape):  # the padding may reach past the operand's end
        room = [span if axis in dynamic else 0 for axis, span in enumerate(spans)]
        x = Array(x).pad([0] * shape.rank, room).inst
    window = build.make(ops.DynamicSlice(spans), x, *_entries(starts))
    result = build.make(ops.Slice((0,) * shape.rank, spans, steps), window)
    if not dynamic:
        return result
    return _sized(result, op, ((Array(limits) - Array(starts) + Array(strides) - 1) / Array(strides)).inst)


@_form("stablehlo.get_dimension_size")
def _get_dimension_size(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return dimension_size(operands[0], get(op.attrs, "dim dimension"))


@_form("stablehlo.set_dimension_size")
def _set_dimension_size(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    shape, attrs = result_shape(op), {"dimension": get(op.attrs, "dim dimension")}
    if not bounded_axes(operands[0].shape) and not bounded_axes(shape):
        return operands[0]
    return checked.instruction("set-dimension-size", shape, operands, attrs)


@_form("stablehlo.broadcast")
def _leading_broadcast(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    rank = result_shape(op).rank
    return _as(op, "broadcast_in_dim", operands, dims=tuple(range(rank - operands[0].shape.rank, rank)))


@_form("stablehlo.dot")
def _plain_dot(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return _as(op, "dot_general", operands, contracting_dims=((operands[0].shape.rank - 1,), (0,)))


@_form("stablehlo.einsum")
def _einsum(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    inputs, _, output = get(op.attrs, "config einsum_config").replace(" ", "").partition("->")
    left, right = inputs.split(",")
    shared = [letter for letter in left if letter in right]
    letters = {
        "batch": [c for c in shared if c in output],
        "contracting": [c for c in shared if c not in output],
    }
    axes = {
        f"{side}_{role}_dims": tuple(map(labels.index, chosen))
        for side, labels in (("lhs", left), ("rhs", right))
        for role, chosen in letters.items()
    }
    order = letters["batch"] + [letter for letter in left + right if letter not in shared]
    product = build.make(
        checked.op("dot", {"precision": precision(op), **axes}), *operands, shape=result_shape(op)
    )
    return build.transpose(product, [order.index(letter) for letter in output])


@_form("stablehlo.torch_index_select")
def _index_select(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    (x, index), axis, batch = operands, op.attrs["dim"], tuple(range(op.attrs["batch_dims"]))
    index_axes = [*batch, *range(axis, axis + index.shape.rank - len(batch))]
    return build.make(
        ops.Gather(
            tuple(1 if a == axis or a in batch else size for a, size in enumerate(x.dims)),
            offset_dims=other_axes(result_shape(op).rank, index_axes),
            collapsed_slice_dims=(axis,),
            start_index_map=(axis,),
            operand_batching_dims=batch,
            start_indices_batching_dims=batch,
            index_vector_dim=index.shape.rank,
        ),
        x,
        index,
    )


@_form("stablehlo.rng")
def _rng(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    distribution = get(op.attrs, "distribution rng_distribution").lower()
    drawn = checked.instruction("rng", result_shape(op), operands[:2], {"distribution": distribution})
    return _sized(drawn, op, operands[-1])


@_form("stablehlo.optimization_barrier")
def _barrier(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return build.make("opt-barrier", operands[0] if len(operands) == 1 else build.pack(operands))


@_form("stablehlo.async_done sdy.propagation_barrier tensor.cast")
def _identity(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return operands[0]


@_form("sdy.sharding_group interpreter.print")
def _nothing(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return build.pack([])


@_form("stablehlo.cross-replica-sum")
def _cross_replica_sum(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    add = build.combiner("add", operands[0].dtype)
    return build.make(ops.AllReduce(to_apply=add, **collective(op)), *operands)


@_form("stablehlo.collective_broadcast")
def _collective_broadcast(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    """Reads a broadcast.

    With roots that are chosen at run time, each member broadcasts in turn, and the right one is kept.
    """
    if not op.attrs.get("has_dynamic_root"):
        return convert_operation(op, operands, regions)
    (*data, roots), attrs = operands, collective(op)
    groups, results = attrs.pop("replica_groups"), []
    for number, x in enumerate(data):
        root, chosen = build.reshape(build.slice_(roots, [number], [number + 1]), ()), build.full(x.shape, 0)
        for place in range(len(groups[0])):
            rotated = tuple(group[place:] + group[:place] for group in groups)
            sent = build.make(ops.CollectiveBroadcast(replica_groups=rotated, **attrs), x)
            chosen = build.make(
                "select", build.compare("EQ", root, build.full(root.shape, place)), sent, chosen
            )
        results.append(chosen)
    return results[0] if len(results) == 1 else build.pack(results)


@_form("stablehlo.collective_reduce")
def _collective_reduce(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    """Gives the first member of each group the result, and the others zeros."""
    total = convert_operation(replace(op, name="stablehlo.all_reduce"), operands, regions)
    reduction = total.op_as(ops.AllReduce)
    if reduction.channel_id is not None or op.attrs.get("has_dynamic_root"):
        raise UnsupportedError("only the form with a fixed root and no channel is supported")
    me, is_root = build.make("replica-id"), build.full(Shape(dtypes.PRED), False)
    for group in reduction.replica_groups or ((0,),):
        is_root = build.make("or", is_root, build.compare("EQ", me, build.full(me.shape, group[0])))
    parts = [build.make("select", is_root, part, build.full(part.shape, 0)) for part in build.unpack(total)]
    return build.pack_like(total, parts)


@_form("check.expect_eq check.expect_eq_const check.expect_almost_eq check.expect_almost_eq_const")
@_form("check.expect_close")
def _check(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    """Returns a custom call on the actual and the expected value, with its bounds as JSON."""
    target = op.name.removesuffix("_const")
    if target != op.name:
        expected = op.bare[0] if op.bare else op.attrs["value"]
        operands = [*operands, literals.constant(expected.array(), expected.shape)]
    if len(operands) != 2 or operands[0].shape != operands[1].shape:
        raise InvalidProgramError("expected two values of one type")
    defaults: dict[str, dict[str, float]] = {
        "check.expect_almost_eq": {"tolerance": 0.0001},
        "check.expect_close": {"min_ulp_difference": 0, "max_ulp_difference": 1},
    }
    bounds = {key: op.attrs.get(key, default) for key, default in defaults.get(target, {}).items()}
    return _effect(op, target, operands, bounds)


@_form("interpreter.run_parallel")
def _run_parallel(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    """Keeps the grid of programs in a custom call. A test runner reads each function of the grid with `entry=`."""
    return _effect(op, op.name, operands, {"programs": op.attrs["programs"]})


def _effect(op: Operation, target: str, operands: Operands, config: dict[str, Any]) -> Instruction:
    attrs = {"target": target, "backend_config": json.dumps(config), "has_side_effect": True}
    return checked.instruction("custom-call", result_shape(op), operands, attrs)


@_form("chlo.scan")
def _scan(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    reverse, associative = (bool(op.attrs.get(key)) for key in ("is_reverse", "is_associative"))
    return scan(
        operands, op.attrs["operandSegmentSizes"][1], op.attrs["dimension"], reverse, associative, regions[0]
    )


@_form("chlo.square")
def _square(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return build.make("multiply", operands[0], operands[0])


@_form("chlo.conj")
def _conjugate(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    x = operands[0]
    if not x.dtype.is_complex:
        return x
    return build.make("complex", build.make("real", x), build.make("negate", build.make("imag", x)))


@_form("chlo.is_inf chlo.is_pos_inf chlo.is_neg_inf")
def _is_infinite(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    x = operands[0] if operands[0].dtype.bits > 8 else build.convert(operands[0], dtypes.F32)
    infinity = build.full(x.shape, -np.inf if op.name == "chlo.is_neg_inf" else np.inf)
    return build.compare("EQ", build.make("abs", x) if op.name == "chlo.is_inf" else x, infinity)


@_form("chlo.constant_like")
def _constant_like(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return build.full(result_shape(op), op.attrs["value"])


@_form("chlo.mulhi")
def _multiply_high(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    return multiply_high(*operands)


def _broadcast_to(x: Instruction, dims: Sequence[int], axes: Sequence[int] | None) -> Instruction:
    trailing = range(len(dims) - x.shape.rank, len(dims))
    return build.broadcast(x, dims, trailing if axes is None or x.shape.rank in (0, len(dims)) else axes)


def _broadcasting(op: Operation, operands: Operands, regions: list[Computation]) -> Instruction:
    opcode, shape = opcode_of(op.name.replace("broadcast_", "")), result_shape(op)
    operands = [_broadcast_to(x, shape.dims, get(op.attrs, "broadcast_dimensions", None)) for x in operands]
    return checked.instruction(opcode, shape, operands, comparison(op) if opcode == "compare" else {})


_BROADCASTING = (
    "add and atan2 compare complex divide maximum minimum multiply next_after or polygamma power remainder "
    "select shift_left shift_right_arithmetic shift_right_logical subtract xor zeta"
)
FORMS.update({f"chlo.broadcast_{name}": _broadcasting for name in _BROADCASTING.split()})
