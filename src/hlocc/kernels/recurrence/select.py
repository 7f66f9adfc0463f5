"""The `recurrences` pass, which turns a recurrent layer's loop into one launch, and its op."""

from dataclasses import replace
from functools import partial

import numpy as np

from hlocc.dsl.wave_product import WaveProduct
from hlocc.fusion.kernel import COLUMN, ROW, Buffer
from hlocc.intmath import ceil_div
from hlocc.ir import Computation, Instruction, Module, array, build, ops
from hlocc.ir.array import Array
from hlocc.ir.loop_state import changing_state, keeping_invariants
from hlocc.ir.ops.base import ONE_OR_MORE
from hlocc.ir.rewrite import instantiate
from hlocc.kernels.recurrence.kernel import COUNTER_PITCH, RecurrenceKernel
from hlocc.kernels.recurrence.match import Gate, is_exact, match_recurrence
from hlocc.kernels.recurrence.tiling import Tiling, choose_tiling
from hlocc.kernels.whole_loop import (
    MAX_INSTRUCTIONS,
    Unfit,
    WholeLoop,
    is_plain,
    sealed_copy,
    tensor_of,
)
from hlocc.passes.loops.open_loop import OpenLoop, rewrite_counted_loops
from hlocc.passes.loops.stacks import fills
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor
from hlocc.targets import Target

MIN_TRIPS = 4  # fewer do not pay for arranging the weights
MIN_UNITS = 16
_MAX_TRIPS = 1 << 17  # the host sees Ctrl-C only between kernels


@ops.define("recurrence", ONE_OR_MORE)
class Recurrence(WholeLoop):
    """A loop that is one launch. Its stacked results are `unset`.

    After the loop's own operands come each product's weights once more, arranged as the kernel reads them.
    """

    tiling: Tiling


def select_recurrences(module: Module, target: Target) -> bool:
    return rewrite_counted_loops(module, partial(_persistent, target=target))


def _persistent(loop: Instruction, used: set[int], target: Target) -> list[Instruction] | None:
    op = loop.op_as(ops.Loop)
    instructions, trips = op.body.instructions, op.trip_count or 0
    others = [x for x in instructions if x.opcode != "dot"]
    if not MIN_TRIPS <= trips <= _MAX_TRIPS or not len(others) < len(instructions) <= MAX_INSTRUCTIONS:
        return None
    if not all(map(is_plain, others)):
        return None
    body, stacks = sealed_copy(loop), tuple(fills(OpenLoop.of(op, loop.operands)))
    try:
        step, _, gates = match_recurrence(body, stacks)
    except Unfit:
        return None
    units = [WaveProduct.of(target, x.dtype, any(map(is_exact, own))) for x, own in zip(step.products, gates)]
    if None in units or step.kernel.domain[COLUMN] < MIN_UNITS:
        return None
    if not (tiling := choose_tiling(step, list(filter(None, units)), target)):
        return None
    whole = Recurrence(body, trips, stacks, tiling)
    weights = [array.concatenate([_arranged(x, body, loop, tiling) for x in own], 0).inst for own in gates]
    launch = build.make(whole, *(loop.operands[n] for n in whole.given), *weights)
    return keeping_invariants(body, loop.operands, build.unpack(launch))


def _arranged(gate: Gate, body: Computation, loop: Instruction, tiling: Tiling) -> Array:
    """Returns a gate's weights as units x pieces x units, with zeros up to the padded units."""
    linear, columns = gate
    weights = instantiate(Computation.of("weights", body.parameters, linear.weights), loop.operands)
    lines = Array(weights).move_axis(linear.weights_axis, weights.shape.rank - 1)
    lines = lines.reshape((weights.shape.size // linear.depth, linear.depth))
    units, padding = len(columns), tiling.padded_units - len(columns)
    own = lines[columns.start : columns.stop : columns.step].reshape((units, linear.depth // units, units))
    return own.pad((0, 0, 0), (padding, 0, padding))


def lower_recurrence(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(Recurrence)
    step, reads, _ = match_recurrence(op.body, op.unset)
    tiling, changing = op.tiling, changing_state(op.body)
    given, weights, kernel = dict(zip(op.given, operands)), operands[len(op.given) :], step.kernel
    groups = ceil_div(kernel.domain[ROW], tiling.examples)
    points = groups * tiling.examples * tiling.padded_units
    zeros = b.constant(np.zeros(groups * COUNTER_PITCH, np.uint32))
    counters = Tensor(zeros.shape, inst)
    shared = [*(b.scratch(x.dtype, 2 * points * len(x.pieces)) for x in step.products), counters]
    inputs = [tensor_of(x, given) for x in reads] + weights
    outputs = [b.results[n] for n in changing] + shared
    buffers = tuple(Buffer(x.shape.dtype, x.shape.size) for x in inputs + outputs)
    kernel = replace(
        kernel,
        buffers=buffers,
        stores=tuple(store._replace(buffer=store.buffer + len(weights)) for store in kernel.stores),
        aliased=tuple(range(len(buffers) - len(shared), len(buffers))),
    )
    launch = b.launch(RecurrenceKernel(step._replace(kernel=kernel), tiling, op.trips), inputs, outputs)
    launch.bases = {counters: zeros}
    return [b.results[n] if n in changing else given[n] for n in range(len(b.results))]
