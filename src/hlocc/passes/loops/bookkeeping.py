"""Takes the small updates that do not depend on earlier trips out of a loop, and does them for all trips at once.

    loop { ids = update(ids_in[i], 1, at[i]);  ids_out[i] = ids;  attend(ids == 1) }
    becomes   ids_out = where(iota == at, 1, ids_in);  mask = ids_out == 1;  loop { attend(mask[i]) }

A decoder's layers keep positions, lengths and segment ids in this way, at several launches for each layer.
"""

from dataclasses import replace

from hlocc.ir import Instruction, Module, Shape, build, ops
from hlocc.passes.loops.open_loop import OpenLoop, rewrite_loops
from hlocc.passes.loops.stacks import Sweep, fills, sweep_of
from hlocc.passes.loops.windows import Window, clamped
from hlocc.passes.rounding import mark_rounded

MAX_STACK_BYTES = 1 << 22
PRODUCTS = ("dot", "convolution")  # a loop without one may be a single kernel already


def hoist_bookkeeping(module: Module) -> None:
    for computation in module.computations():
        rewrite_loops(computation, _without_bookkeeping)


def _without_bookkeeping(inst: Instruction, used: set[int]) -> list[Instruction] | None:
    op = inst.op_as(ops.Loop)
    opcodes = {x.opcode for x in op.body.instructions}
    if not op.trip_count or "dynamic-update-slice" not in opcodes or opcodes.isdisjoint(PRODUCTS):
        return None
    loop = OpenLoop.of(op, inst.operands)
    outputs = {n: fill for n, fill in fills(loop).items() if fill.sweep.axis == 0}
    if not outputs:
        return None
    first = next(iter(outputs.values()))
    stacks = _stacks(loop, first.sweep)
    hoisted = {
        n: fill for n, fill in outputs.items() if fill.value in stacks and first.sweep.matches(fill.sweep)
    }
    if not hoisted:
        return None

    # Work that shares no slice with those results stays, since it is fused with its readers at no cost.
    shared = {fill.value for fill in hoisted.values()}
    for value in reversed(stacks):
        if value in shared:
            shared.update(x for x in value.operands if x in stacks)
    for value in stacks:
        if not shared.isdisjoint(value.operands):
            shared.add(value)
    mark_rounded(stacks[x] for x in shared)
    index = Window.of(first.write).starts[0]

    def slice_of(value: Instruction) -> Instruction | None:
        if value not in shared or value.opcode == "dynamic-slice":
            return None
        loop.outer.add(stacks[value])
        return build.reshape(Window((1, *value.dims), {0: index}).read(stacks[value]), value.dims)

    known = {n: build.reshape(stacks[fill.value], fill.write.dims) for n, fill in hoisted.items()}
    loop.substitute(slice_of)
    return [known.get(n, result) for n, result in enumerate(loop.close(used - set(known)))]


def _stacks(loop: OpenLoop, sweep: Sweep) -> dict[Instruction, Instruction]:
    """Returns the small values that follow from xs and invariants alone, each with its stack over all trips."""
    varying, length = loop.varying(), len(sweep.positions)
    stacks: dict[Instruction, Instruction] = {}

    def stacked(x: Instruction) -> Instruction:
        return stacks.get(x) or build.broadcast(x, (length, *x.dims), range(1, x.shape.rank + 1))

    for inst in loop.instructions():
        if (
            inst not in varying
            or inst.shape.is_tuple
            or not 0 < length * inst.shape.nbytes <= MAX_STACK_BYTES
        ):
            continue
        if inst.opcode == "dynamic-slice" and inst.operands[0] in loop.outer:
            if inst.operands[0].dims[0] == length and sweep.matches(sweep_of(loop, inst)):
                stacks[inst] = build.reshape(inst.operands[0], (length, *inst.dims))
        elif inst.operands and all(x in stacks or x not in varying for x in inst.operands):
            found = _batched(inst, [*map(stacked, inst.operands)], Shape(inst.dtype, (length, *inst.dims)))
            if found:
                found.name, found.location = inst.name, inst.location
                stacks[inst] = found
    return stacks


def _batched(inst: Instruction, operands: list[Instruction], shape: Shape) -> Instruction | None:
    """Returns `inst` for operands that have one more axis in front, if there is a rule for its op."""
    op = inst.op
    if isinstance(op, ops.Broadcast | ops.Transpose):
        return Instruction(
            replace(op, dimensions=(0, *(axis + 1 for axis in op.dimensions))), shape, operands
        )
    if op.opcode == "reshape" or (op.is_elementwise and all(x.dims == shape.dims for x in operands)):
        return Instruction(op, shape, operands)
    if op.opcode == "dynamic-update-slice":
        return _batched_update(*operands)
    return None


def _batched_update(base: Instruction, update: Instruction, *starts: Instruction) -> Instruction | None:
    """Returns an update that is one element thick along each axis that it cuts, as selects."""
    cut = [axis for axis, (part, whole) in enumerate(zip(update.dims, base.dims)) if part != whole]
    if any(update.dims[axis] != 1 for axis in cut):
        return None
    result = build.broadcast(update, base.dims, range(base.shape.rank))
    for axis in cut:
        place = build.broadcast(clamped(starts[axis - 1], base.dims[axis] - 1), base.dims, [0])
        result = build.make("select", build.compare("EQ", build.iota(place.shape, axis), place), result, base)
    return result
