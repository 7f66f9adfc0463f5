"""Gathers the next trip's weights while a loop works on this trip's.

    for i: h = h @ gather(W[i])      becomes      w = gather(W[0]); for i: h = h @ w; w = gather(W[i + 1])

The gather follows the last use of the old weights, so it takes their memory, and runs beside the rest of the trip.
The last trip gathers once more than is needed; its dynamic slice is clamped, so it stays in bounds.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.graph import post_order
from hlocc.ir.rewrite import rewrite
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.context import Context

_MIN_TRIPS = 4  # below it, the extra gather costs more than overlap can save


def prefetch_gathers(module: Module, context: Context) -> None:
    """Only a GPU runs collectives beside its kernels."""
    if context.target.is_gpu and module.partitions > 1:
        for computation in module.computations():
            loops = {inst for inst in computation.instructions if inst.opcode == "loop"}
            if loops:
                rewrite(computation, partial(_rule, loops))


def _rule(loops: set[Instruction], inst: Instruction) -> Instruction | None:
    return _prefetching(inst) if inst in loops else through_tuple(inst)


def _source(inst: Instruction) -> Instruction:
    """Looks through a barrier, which keeps recomputation from being merged, and need not hold a gather back."""
    while isinstance(inst.op, ops.GetTupleElement) and inst.operands[0].opcode == "barrier":
        inst = inst.operands[0].operands[inst.op.index]
    return inst


def _known_ahead(body: Computation) -> set[Instruction]:
    """Returns the values that change from trip to trip, but follow cheaply from counters and invariants."""
    invariants = {old for old, new in zip(body.parameters, body.results) if old is new}
    changing = {
        old
        for old, new in zip(body.parameters, body.results)
        if not old.dims
        and new.opcode == "add"
        and all(x is old or x.opcode == "constant" for x in new.operands)
    }
    known = invariants | changing
    for inst in body.instructions:
        operands = [_source(x) for x in inst.operands]
        is_cheap = inst.op.is_layout or inst.op.is_elementwise
        is_cheap |= inst.opcode in ("dynamic-slice", "all-gather", "constant")
        if is_cheap and not inst.has_side_effect() and known.issuperset(operands):
            known.add(inst)
            changing.update([inst] if changing.intersection(operands) else [])
    return changing


def _evaluated(inst: Instruction, values: dict[Instruction, Instruction]) -> Instruction:
    """Returns a value that is known ahead, for the parameters in `values`."""
    pending = [inst]
    while pending:
        operands = [_source(x) for x in pending[-1].operands]
        if missing := [x for x in operands if x not in values]:
            pending += missing
        elif (ready := pending.pop()) not in values:
            values[ready] = ready.with_operands([values[x] for x in operands])
    return values[inst]


def _prefetching(loop: Instruction) -> Instruction | None:
    op = loop.op
    if not isinstance(op, ops.Loop) or (op.trip_count or 0) < _MIN_TRIPS:
        return None
    body, changing = op.body, _known_ahead(op.body)
    gathers = [inst for inst in body.instructions if inst.opcode == "all-gather" and inst in changing]
    # Of a chain of gathers, only the last is carried.
    inner = set(post_order(x for gather in gathers for x in gather.operands))
    gathers = [gather for gather in gathers if gather not in inner]
    if not gathers:
        return None
    before, after = (dict(zip(body.parameters, values)) for values in (loop.operands, body.results))
    first = [_evaluated(gather, before) for gather in gathers]
    following = {gather: _evaluated(gather, after) for gather in gathers}
    condition = build.trace(
        "condition", [x.shape for x in (*loop.operands, *first)], lambda *_: build.constant(True)
    )
    new = build.make(
        replace(op, condition=condition, body=_carrying(body, following)), *loop.operands, *first
    )
    return build.pack(build.unpack(new)[: len(loop.operands)])


def _carrying(body: Computation, following: Mapping[Instruction, Instruction]) -> Computation:
    """Returns the body with a parameter in place of each gather, and the next trip's gathers as more results."""
    carried = {x: build.parameter(n, x.shape) for n, x in enumerate(following, len(body.parameters))}
    views = {gather: gather for gather in following}
    last_users = dict(views)
    for inst in body.instructions:
        for gather in [views[x] for x in inst.operands if x in views]:
            last_users[gather] = inst
            views.update({inst: gather} if inst.op.is_layout else {})
        inst.operands = tuple(carried.get(x, x) for x in inst.operands)
    order: list[Instruction] = []
    for inst in body.instructions:
        order += [inst, *(following[gather] for gather, user in last_users.items() if user is inst)]
    root = build.pack([*body.results, *following.values()])
    parameters = [*body.parameters, *carried.values()]
    kept = [inst for inst in order if inst not in following and inst is not body.root]
    return Computation(body.name, parameters, root, post_order([*parameters, *kept, root]))
