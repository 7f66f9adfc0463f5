"""Custom calls that stand for ordinary computations. The kernel families add theirs."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, Shape, ops
from hlocc.ir.array import (
    Array,
    apply,
    full,
    make,
    operands_of,
    pack_like,
    unpack,
    where,
)
from hlocc.ir.ops.rules import require, require_axes

# Takes the call and then its operands, and gives its results.
Handler = Callable[..., Sequence[Array]]


def config_value(inst: Instruction, key: str, default: int | None = None) -> int:
    """Returns a number or truth value from the call's JSON configuration."""
    try:
        config = json.loads(inst.op_as(ops.CustomCall).backend_config or "{}")
    except ValueError:
        raise InvalidProgramError("the backend_config is not JSON") from None
    value = config.get(key, default) if isinstance(config, dict) else None
    if not isinstance(value, int):
        raise InvalidProgramError(f"the backend_config must give {key} as a number or a truth value")
    return value


def result_shape(inst: Instruction, number: int, min_rank: int = 0) -> Shape:
    results = inst.shape.leaves()
    fits = number < len(results) and results[number].rank >= min_rank
    require(fits, f"expected a result {number} of rank {min_rank} or more")
    return results[number]


def _top_k(inst: Instruction, x: Array) -> list[Array]:
    return unpack(make(ops.TopK(result_shape(inst, 0, min_rank=1).dims[-1]), x))


def _approx_top_k(inst: Instruction, x: Array, labels: Array, *rest: Array) -> list[Array]:
    """Gives the exact answer, which meets any recall target."""
    comparator, axis = inst.op_as(ops.CustomCall).to_apply, config_value(inst, "reduction_dim")
    if comparator is None:
        raise InvalidProgramError("the comparator is missing")
    require_axes([axis], x.rank, "reduction_dim")
    k, test = result_shape(inst, 0, x.rank).dims[axis], comparator.root
    by_value = test.op in (
        ops.Compare("GT"),
        ops.Compare("LT"),
        ops.Compare("GT", True),
        ops.Compare("LT", True),
    )
    if by_value and list(test.operands) == comparator.parameters[:2] and labels.inst.op == ops.Iota(axis):
        best = make(ops.TopK(k, largest=test.op_as(ops.Compare).direction == "GT"), x.move_axis(axis, -1))
        return [part.move_axis(-1, axis) for part in unpack(best)]
    arrays = [x, labels, *rest][: 1 + len(rest) // 2]
    ordered = make(ops.Sort(axis, is_stable=True, to_apply=comparator), *arrays)
    return [part[(slice(None),) * axis + (slice(k),)] for part in unpack(ordered)]


HANDLERS: dict[str, Handler] = {
    "TopK": _top_k,
    "ApproxTopK": _approx_top_k,
    "AllocateBuffer": lambda inst: [full(shape.dims, 0, shape.dtype) for shape in inst.shape.leaves()],
    "mhlo.topk": _top_k,
    "mhlo.erf": lambda _, x: [apply("erf", x)],
    "mhlo.tan": lambda _, x: [apply("tan", x)],
}
for _vendor in ("cpu", "cu", "hip"):
    HANDLERS[f"{_vendor}_lgamma_ffi"] = lambda _, x: [apply("lgamma", x)]
    HANDLERS[f"{_vendor}_digamma_ffi"] = lambda _, x: [where(x.eq(0), -1 / x, apply("digamma", x))]


def custom_call(inst: Instruction, handlers: Mapping[str, Handler]) -> Array | None:
    target, shapes = inst.op_as(ops.CustomCall).target, inst.shape.leaves()
    if target not in handlers:
        return None
    handler, operands = handlers[target], operands_of(inst)
    require(all(x.dtype.bits for x in operands), f"the operands of {target} must be arrays")
    try:
        inspect.signature(handler).bind(inst, *operands)
    except TypeError:
        raise InvalidProgramError(f"{target} does not take {len(operands)} operand(s)") from None
    results = handler(inst, *operands)
    if [x.dims for x in results] != [shape.dims for shape in shapes]:
        raise InvalidProgramError(f"{target} gives {[x.inst.shape for x in results]}, not {inst.shape}")
    return pack_like(inst, [x.astype(shape.dtype) for x, shape in zip(results, shapes)])
