"""Keeps a stacked array, such as the KV caches of all layers, where it is while a loop updates it.

    scan { ys[i] = scatter(xs[i], p, u);  read(ys[i]) }      a stack that goes in as xs and out as ys
    loop { s[i] = scatter(s[i], p, u);  read(s[i]) }         is carried as one,
    loop { s = scatter(s, (i, p), u);  read(s[i]) }          and written directly.

Transposes before and after the loop cancel, and stacked results that only repeat an input are that input.
"""

from functools import partial

from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.graph import Users, users_of
from hlocc.ir.shape import inverse, other_axes
from hlocc.passes.cleanup import dce
from hlocc.passes.guarded_writes import WRITES
from hlocc.passes.loops.open_loop import OpenLoop, is_pure_loop, rewrite_loops
from hlocc.passes.loops.stacks import Fill, fills, sweep_of
from hlocc.passes.loops.views import View
from hlocc.passes.loops.windows import Window
from hlocc.passes.loops.write_back import (
    PICKS,
    is_plain_write,
    is_worth_updating,
    path_to,
    update_unrolled_layers,
    views_along,
    write_directly,
)


def update_stacks_in_place(module: Module) -> None:
    if not module.has(*WRITES):
        return
    for computation in module.computations():
        update_unrolled_layers(computation)
    dce(module)
    for computation in module.computations():
        rewrite_loops(computation, _with_merged_stacks)
    dce(module)
    _cancel_transposes(module.entry)
    dce(module)
    for computation in module.computations():
        write_directly(computation)


# From xs and ys to carried state


def _with_merged_stacks(inst: Instruction, used: set[int]) -> list[Instruction] | None:
    loop = OpenLoop.of(inst.op_as(ops.Loop), inst.operands)
    varying, known, has_merged = loop.varying(), {}, False
    for number, fill in fills(loop).items():
        if fill.value not in varying:
            axes = other_axes(fill.write.shape.rank, [fill.sweep.axis])
            part = build.reshape(fill.value, [fill.write.dims[axis] for axis in axes])
            known[number] = build.broadcast(part, fill.write.dims, axes)
        elif path := _path_from_input(loop, fill):
            read, stack = path[0], path[0].operands[0]
            if not any(x.opcode in WRITES for x in path):
                known[number] = stack
            elif is_worth_updating(read):
                read.operands = (loop.state[number], *Window.of(fill.write).corner())
                loop.starts[number], has_merged = stack, True
    if not (known or has_merged):
        return None
    return [known.get(n, result) for n, result in enumerate(loop.close(used - set(known)))]


def _path_from_input(loop: OpenLoop, fill: Fill) -> list[Instruction] | None:
    """Returns the way to a stacked result's slice from the same slice of an invariant, if it can be in place."""
    path = path_to(fill.value)
    read = path[0]
    if read.opcode != "dynamic-slice" or read.operands[0] not in loop.outer:
        return None
    is_same_place = read.operands[0].shape == fill.write.shape and fill.sweep.matches(sweep_of(loop, read))
    return path if is_same_place and views_along(path) else None


# Transposes around a loop


def _cancel_transposes(computation: Computation) -> None:
    """Carries `x` in place of `transpose(x)` where the loop's result is transposed back. Callers come first."""
    if any(
        is_pure_loop(x) and "transpose" in (y.opcode for y in x.operands) for x in computation.instructions
    ):
        users = users_of(computation)
        orders = {x: _cancelling_orders(x, users) for x in computation.instructions if is_pure_loop(x)}
        rewrite_loops(computation, partial(_with_untransposed_state, orders))
    for inst in computation.instructions:
        for callee in inst.called() if inst.opcode in ("loop", "switch") else ():
            _cancel_transposes(callee)


def _cancelling_orders(loop: Instruction, users: Users) -> dict[int, tuple[int, ...]]:
    orders = {}
    for result in users[loop]:
        number = result.op_as(ops.GetTupleElement).index
        if isinstance(op := loop.operands[number].op, ops.Transpose):
            undo = ops.Transpose(inverse(op.dimensions))
            if any(user.op == undo for user in users[result]) and _is_only_indexed(loop, number):
                orders[number] = op.dimensions
    return orders


def _is_only_indexed(loop: Instruction, number: int) -> bool:
    """Whether a loop only writes and reads parts of this state, so that its layout hardly matters."""
    op = loop.op_as(ops.Loop)
    users, value = users_of(op.body), op.body.parameters[number]
    if op.body.results[number] is value or users_of(op.condition)[op.condition.parameters[number]]:
        return False
    while True:
        others = [x for x in users[value] if x.opcode not in PICKS or value in x.operands[1:]]
        if len(others) != 1 or others[0].operands.count(value) != 1:
            return False
        [user], place = others, others[0].operands.index(value)
        if user is op.body.root:
            return place == number
        if is_pure_loop(user) and _is_only_indexed(user, place):
            results = [x for x in users[user] if x.op_as(ops.GetTupleElement).index == place]
            if len(results) != 1:
                return False
            [value] = results
        elif is_plain_write(user) and place == 0:
            value = user
        else:
            return False


def _with_untransposed_state(
    orders: dict[Instruction, dict[int, tuple[int, ...]]], inst: Instruction, used: set[int]
) -> list[Instruction] | None:
    if not (own := orders[inst]):
        return None
    loop = OpenLoop.of(inst.op_as(ops.Loop), inst.operands)
    views: dict[Instruction, View] = {}

    def viewed(view: View) -> Instruction:
        value = build.make(ops.Transpose(view.axes), view.base)
        views[value] = view
        return value

    def on_base(user: Instruction) -> Instruction | None:
        if user in replaced:
            return replaced[user]
        if isinstance(user.op, ops.GetTupleElement) and user.operands[0].opcode == "loop":
            view = views.get(user.operands[0].operands[user.op.index])
            return view and viewed(view._replace(base=build.transpose(user, inverse(view.axes))))
        if not user.operands or (view := views.get(user.operands[0])) is None:
            return None
        if user.opcode == "dynamic-slice":
            return view.read(Window.of(user))
        return viewed(written) if user.opcode in WRITES and (written := view.after(user)) else None

    replaced = {}
    for number, order in own.items():
        loop.starts[number] = build.transpose(loop.starts[number], inverse(order))
        old, loop.state[number] = loop.state[number], build.parameter(0, loop.starts[number].shape)
        replaced[old] = viewed(View(loop.state[number], order))
    loop.substitute(on_base)
    for number in own:
        loop.updated[number] = views[loop.updated[number]].base
    return [build.transpose(x, own[n]) if n in own else x for n, x in enumerate(loop.close(used))]
