"""Lets a loop compute again what an earlier loop would stack for it, where that is cheaper.

Autodiff turns a scan into a forward loop, which stacks every value that the gradient reads, and a backward loop.

    loop { h = dot(x, w[i]);  a[i] = tanh(h);  b[i] = h * h }      loop { h = dot(x, w[i]);  s[i] = h }
    loop { f(a[j], b[j]) }                             become      loop { f(tanh(s[j]), s[j] * s[j]) }
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from hlocc.ir import Computation, Instruction, Module, Shape, build, ops
from hlocc.ir.graph import Users, post_order, users_of
from hlocc.ir.rewrite import rewrite
from hlocc.passes.cleanup import remove_dead, through_tuple
from hlocc.passes.loops.counting import values_by_trip
from hlocc.passes.loops.open_loop import OpenLoop, is_pure_loop, up_to
from hlocc.passes.loops.residuals import FindScores, Prices, is_product, values_to_recompute
from hlocc.passes.loops.stacks import Fill, fills
from hlocc.passes.loops.windows import Window, clamped, on_windows, operand_window
from hlocc.passes.rounding import mark_rounded
from hlocc.targets import Target


class AttentionHooks(NamedTuple):
    """What this pass needs of the attention pass. Each hook takes a computation, and the forward body within it."""

    # Fuses attentions with their gradients, so that the rows' statistics are stacked. Says whether it found any.
    fuse: Callable[[Computation, set[Instruction]], bool] = lambda computation, forward: False
    # Finds those that can be fused in each loop alone, if the backward one recomputes the whole softmax.
    find_scores: FindScores = lambda computation, forward: []


class Residual(NamedTuple):
    """A stack that only carries a value from one loop to the other."""

    number: int  # in the forward loop's state
    fill: Fill
    reads: list[Instruction]  # in the backward loop


def rematerialize(module: Module, target: Target, attention: AttentionHooks) -> None:
    for computation in module.computations():
        _rewrite_pairs(computation, set(), target, attention)


def _rewrite_pairs(
    computation: Computation, done: set[ops.Op], target: Target, attention: AttentionHooks
) -> list[Instruction]:
    """Rewrites the pairs whose forward loop is not `done`, and returns the results of the new forward loops."""
    made: list[Instruction] = []
    while pair := _next_pair(computation, done):
        done.add(pair[0].op)
        if replacements := _rewritten(*pair, users_of(computation), target, attention):
            results = replacements[pair[0]].operands
            done.update(x.operands[0].op for x in results if x.opcode == "get-tuple-element")
            made += results
            rewrite(computation, partial(_replaced, replacements))
    return made


def _replaced(replacements: dict[Instruction, Instruction], inst: Instruction) -> Instruction | None:
    return replacements.get(inst) or through_tuple(inst)


def _next_pair(computation: Computation, done: set[ops.Op]) -> tuple[Instruction, Instruction] | None:
    """Returns a loop that is not `done`, and the last loop that reads what it writes in slices."""
    for backward in filter(is_pure_loop, reversed(computation.instructions)):
        for result in (x for x in backward.operands if isinstance(x.op, ops.GetTupleElement)):
            [forward], number = result.operands, result.op_as(ops.GetTupleElement).index
            if not is_pure_loop(forward) or forward.op in done:
                continue
            if forward.op_as(ops.Loop).body.results[number].opcode == "dynamic-update-slice":
                return forward, backward
    return None


def _rewritten(
    first: Instruction, second: Instruction, users: Users, target: Target, attention: AttentionHooks
) -> dict[Instruction, Instruction]:
    """Returns a tuple to replace each of the two loops, unless what they stack is best as it is."""
    forward, backward = (OpenLoop.of(x.op_as(ops.Loop), x.operands) for x in (first, second))
    results = {x.op_as(ops.GetTupleElement).index: x for x in users[first]}
    handed_on = {second.operands[x.op_as(ops.GetTupleElement).index] for x in users[second]}
    private = {n: x for n, x in results.items() if users[x] == [second] and x not in handed_on}
    residuals = _residuals(forward, backward, private)
    if not residuals or len(results) != len(users[first]):
        return {}
    positions = residuals[0].fill.sweep.positions
    written_at, read_at = _index(residuals[0].fill.write), _index(residuals[0].reads[0])
    copies = {}
    if np.array_equal(np.asarray(values_by_trip(forward, written_at)), positions):
        copies[written_at] = _in_range(backward, read_at, len(positions), written_at)
    used = set(results) - {residual.number for residual in residuals}

    own = _join(forward, backward, residuals)
    has_changed = _rewrite_jointly(forward, backward, own, target, attention)
    body = _varying(forward, backward, own)
    later = replace(backward, outer=backward.outer | set(body))
    readers = later.users()
    wanted = [x for x in body if x in readers]
    kept = [forward.updated[n] for n in forward.live_state(used)]
    prices = Prices(
        body, kept, [x for x in wanted if _is_multiplied(x, readers)], target, attention.find_scores
    )
    repeated = values_to_recompute(prices, set(wanted), copies)
    if not has_changed and all(x.opcode == "reshape" for x in repeated):
        return {}

    mark_rounded(repeated)  # so that both copies give the same number, whatever each is fused with
    needed = {*wanted, *(x for value in repeated for x in value.operands)} - repeated - set(copies)
    numbers = {x: _add_stack(forward, x, written_at, len(positions)) for x in body if x in needed}
    new = forward.close(used | set(numbers.values()))
    for value in body:
        if value in numbers:
            backward.outer.add(stack := new[numbers[value]])
            copies[value] = build.reshape(Window((1, *value.dims), {0: read_at}).read(stack), value.dims)
        elif value in repeated:
            copies[value] = value.with_operands([copies.get(x, x) for x in value.operands])
    for inst in later.instructions():
        inst.operands = tuple(copies.get(x, x) for x in inst.operands)
    backward.test, *backward.updated = (copies.get(x, x) for x in (backward.test, *backward.updated))
    return {first: build.pack(new), second: build.pack(backward.close())}


def _join(forward: OpenLoop, backward: OpenLoop, residuals: list[Residual]) -> set[Instruction]:
    """Lets the backward body use the forward body's values directly, and returns those."""
    values = {read: residual.fill.value for residual in residuals for read in residual.reads}

    def joined(inst: Instruction) -> Instruction | None:
        if inst.opcode == "reshape" and (x := inst.operands[0]).opcode == "reshape":
            return build.reshape(x.operands[0], inst.dims)
        if inst.opcode == "dynamic-slice" and (x := inst.operands[0]).opcode == "broadcast":
            inner = operand_window(x, Window.of(inst))  # of what an invariant residual has become
            return on_windows(x, Window.of(inst), x.operands) if inner and not inner.starts else None
        return values.get(inst)

    own = set(forward.instructions())
    backward.substitute(joined)
    forward.outer = set(post_order(forward.outer))
    backward.outer = set(post_order(backward.outer)) | forward.outer
    for residual in residuals:
        forward.updated[residual.number] = forward.state[residual.number]
    return own


def _rewrite_jointly(
    forward: OpenLoop, backward: OpenLoop, own: set[Instruction], target: Target, attention: AttentionHooks
) -> bool:
    """Rewrites the inner loops and the attentions that span two joined bodies, and returns whether there were any.

    The new instructions that belong to the forward body are added to its `own`.
    """
    if not any(inst.opcode in ("loop", "dot") for inst in own):
        return False
    both = Computation.of("both", [], build.pack([*forward.updated, *backward.updated, backward.test]))
    others = {x.op for x in both.instructions if x.opcode == "loop" and x not in own}
    made = _rewrite_pairs(both, others, target, attention)
    remove_dead(both)
    has_fused = attention.fuse(both, own)
    remove_dead(both)
    count = len(forward.updated)
    forward.updated, (*backward.updated, backward.test) = list(both.results[:count]), both.results[count:]
    own.update(up_to(forward.outer, [*made, *forward.updated, *(x for x in both.instructions if x in own)]))
    own.update([x for x in both.instructions if x.opcode == "get-tuple-element" and x.operands[0] in own])
    return has_fused or bool(made)


def _varying(forward: OpenLoop, backward: OpenLoop, own: set[Instruction]) -> list[Instruction]:
    """Returns the forward body's values that either body needs, and that change from trip to trip."""
    varying = dict.fromkeys(forward.state[n] for n in forward.changing)
    for inst in up_to(backward.outer, [*forward.updated, *backward.updated, backward.test]):
        if inst in own and any(x in varying for x in inst.operands):
            varying[inst] = None
    return list(varying)


def _residuals(forward: OpenLoop, backward: OpenLoop, stacks: dict[int, Instruction]) -> list[Residual]:
    """Returns the largest set of stacks that are all written in one order, and read at one index."""
    groups: list[list[Residual]] = []
    readers = backward.users()
    carried = {backward.starts[n] for n in backward.changing}
    for number, fill in fills(forward).items():
        if number not in stacks or stacks[number] in carried or not (reads := readers[stacks[number]]):
            continue
        if any(x.opcode != "dynamic-slice" or x.dims != fill.value.dims for x in reads):
            continue
        if len({_index(x) for x in reads}) == 1:
            residual = Residual(number, fill, reads)
            home = next((group for group in groups if _are_in_step(group[0], residual)), None)
            if home is None:
                groups.append([residual])
            else:
                home.append(residual)
    return max(groups, key=lambda group: sum(r.fill.value.shape.nbytes for r in group), default=[])


def _index(access: Instruction) -> Instruction:
    [index] = Window.of(access).starts.values()
    return index


def _are_in_step(first: Residual, second: Residual) -> bool:
    is_written_alike = np.array_equal(first.fill.sweep.positions, second.fill.sweep.positions)
    return is_written_alike and _index(first.reads[0]) is _index(second.reads[0])


def _in_range(loop: OpenLoop, index: Instruction, length: int, like: Instruction) -> Instruction:
    """Returns the place that a slice at `index` really reads, in the type of `like`."""
    values = values_by_trip(loop, index)
    if values is None or values.min() < 0 or values.max() >= length:
        index = clamped(index, length - 1)
    return build.convert(index, like.dtype)


def _is_multiplied(value: Instruction, users: Users) -> bool:
    return any(
        is_product(user) or (user.op.is_layout and _is_multiplied(user, users))
        for user in users.get(value, ())
    )


def _add_stack(loop: OpenLoop, value: Instruction, index: Instruction, length: int) -> int:
    number = loop.carry(build.full(Shape(value.dtype, (length, *value.dims)), 0))
    window = Window((1, *value.dims), {0: index})
    loop.updated[number] = window.write(loop.state[number], build.reshape(value, window.sizes))
    return number
