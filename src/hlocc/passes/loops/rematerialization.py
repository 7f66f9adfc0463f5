"""Lets a loop compute again what an earlier loop would stack for it, where that is cheaper.

Autodiff turns a scan into a forward loop, which stacks every value that the gradient reads, and a backward loop.

    loop { h = dot(x, w[i]);  a[i] = tanh(h);  b[i] = h * h }      loop { h = dot(x, w[i]);  s[i] = h }
    loop { f(a[j], b[j]) }                             become      loop { f(tanh(s[j]), s[j] * s[j]) }
"""

from typing import NamedTuple

import numpy as np

from hlocc.ir import Computation, Instruction, Module, Shape, build, ops
from hlocc.ir.graph import users_of
from hlocc.ir.rewrite import rewrite
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.context import Context
from hlocc.passes.loops.counting import values_by_trip
from hlocc.passes.loops.open_loop import OpenLoop, is_pure_loop, up_to
from hlocc.passes.loops.residuals import FindScores, Prices, values_to_recompute
from hlocc.passes.loops.stacks import Fill, fills
from hlocc.passes.loops.windows import Window, clamped
from hlocc.passes.rounding import mark_rounded

Users = dict[Instruction, list[Instruction]]


class Residual(NamedTuple):
    """A stack that only carries a value from one loop to the other."""

    number: int  # in the forward loop's state
    fill: Fill
    reads: list[Instruction]  # in the backward loop


def rematerialize(module: Module, context: Context, find_scores: FindScores) -> None:
    for computation in module.computations():
        done: set[ops.Op] = set()
        while pair := _next_pair(computation, done):
            done.update(_rewrite_pair(computation, *pair, context, find_scores))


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


def _rewrite_pair(
    computation: Computation,
    first: Instruction,
    second: Instruction,
    context: Context,
    find_scores: FindScores,
) -> list[ops.Op]:
    """Returns the ops of the forward loop, before and after."""
    forward, backward = (OpenLoop.of(x.op_as(ops.Loop), x.operands) for x in (first, second))
    users, readers = users_of(computation), backward.users()
    results = {x.op_as(ops.GetTupleElement).index: x for x in users[first]}
    handed_on = {second.operands[x.op_as(ops.GetTupleElement).index] for x in users[second]}
    private = {n: x for n, x in results.items() if users[x] == [second] and x not in handed_on}
    residuals = _residuals(forward, backward, private, readers)
    if not residuals or len(results) != len(users[first]):
        return [first.op]

    sweep = residuals[0].fill.sweep
    written_at, read_at = _index(residuals[0].fill.write), _index(residuals[0].reads[0])
    is_exact = np.array_equal(np.asarray(values_by_trip(forward, written_at)), sweep.positions)
    given = {written_at: _in_range(backward, read_at, len(sweep.positions), written_at)} if is_exact else {}
    used = set(results) - {residual.number for residual in residuals}
    varying = forward.varying()
    wanted = [residual.fill.value for residual in residuals]
    prices = Prices(
        [x for x in up_to(forward.outer, [*wanted, *forward.updated]) if x in varying],
        [forward.updated[n] for n in forward.live_state(used)],
        [r.fill.value for r in residuals if any(_is_multiplied(x, readers) for x in r.reads)],
        context.target,
        find_scores,
    )
    repeated = values_to_recompute(prices, set(wanted), given)
    if all(x.opcode == "reshape" for x in repeated):
        return [first.op]

    mark_rounded(repeated)  # so that both copies give the same number, whatever each is fused with
    order = [x for x in prices.body if x in repeated]
    needed = dict.fromkeys([*(x for value in order for x in value.operands), *wanted])
    numbers = {
        x: _add_stack(forward, x, written_at, len(sweep.positions))
        for x in needed
        if x in varying and x not in repeated and x not in given
    }
    new = forward.close(used | set(numbers.values()))
    copies = dict(given)
    for value, number in numbers.items():
        part = Window((1, *value.dims), {0: read_at}).read(new[number])
        copies[value] = build.reshape(part, value.dims)
    for value in order:
        copies[value] = value.with_operands([copies.get(x, x) for x in value.operands])
    recomputed = {read: copies.get(r.fill.value, r.fill.value) for r in residuals for read in r.reads}
    backward.outer |= forward.outer | {new[number] for number in numbers.values()}
    backward.substitute(recomputed.get)
    replacements = {first: build.pack(new), second: build.pack(backward.close())}
    rewrite(computation, lambda inst: replacements.get(inst) or through_tuple(inst))
    return [first.op, *(x.operands[0].op for n, x in enumerate(new) if x is not forward.starts[n])]


def _residuals(
    forward: OpenLoop, backward: OpenLoop, stacks: dict[int, Instruction], readers: Users
) -> list[Residual]:
    """Returns the largest set of stacks that are all written in one order, and read at one index."""
    groups: list[list[Residual]] = []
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
        user.opcode in ("dot", "convolution") or (user.op.is_layout and _is_multiplied(user, users))
        for user in users[value]
    )


def _add_stack(loop: OpenLoop, value: Instruction, index: Instruction, length: int) -> int:
    number = loop.carry(build.full(Shape(value.dtype, (length, *value.dims)), 0))
    window = Window((1, *value.dims), {0: index})
    loop.updated[number] = window.write(loop.state[number], build.reshape(value, window.sizes))
    return number
