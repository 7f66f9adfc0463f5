"""Replaces dot, softmax, dot, and its gradient, by ops that never store the score matrix.

    s = dot(q, k)                                    o, max, sum = attention(q, k, v)
    p = softmax(select(iota >= iota, s * c, -inf))   dq, delta = attention-gradient(max, sum, q, k, do, v, o)
    o = dot(p, v), and three dots of the gradient    dv, dk = attention-gradient(max, sum, delta, q, k, do, v)

`splitting` and `masks` prepare the graph. `region` follows the scores through it, and `uses`, `softmax` and `matching`
say what each part is. `skipping`, `bounds` and `summaries` find the tiles that the mask rules out, `reading` finds
where the operands lie, and `building` makes the ops.
"""

from collections.abc import Collection
from contextlib import suppress

from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.graph import post_order, users_of
from hlocc.kernels.attention.match.building import Builder, successors_of
from hlocc.kernels.attention.match.masks import sink_masks
from hlocc.kernels.attention.match.matching import Match, match
from hlocc.kernels.attention.match.region import Region, is_transparent
from hlocc.kernels.attention.match.saved import match_saved, shifted_exponential
from hlocc.kernels.attention.match.splitting import split_shared_sums, split_sinks
from hlocc.kernels.attention.match.terms import NotFusedError
from hlocc.passes.cleanup import dce
from hlocc.passes.context import Context

_JOINED = "the scores are concatenated with more than a sink; concatenate the keys instead"


def fuse_attention(module: Module, context: Context) -> None:
    if not (candidates := _with_exponentiated_dots(module)):
        return
    for computation in candidates:
        if computation.has("concatenate") and split_sinks(computation, _exponentiated(computation)):
            dce(module)
        if split_shared_sums(computation, _exponentiated_dots(computation)):
            dce(module)
    sink_masks(module, _softmax_regions)
    dce(module)
    for computation in _with_exponentiated_dots(module):
        _build(_matches(computation, module), computation, module, context)


def _with_exponentiated_dots(module: Module) -> list[Computation]:
    return [each for each in module.computations() if each.has("exponential") and _exponentiated_dots(each)]


def fusible_scores(computation: Computation, among: Collection[Instruction]) -> list[Instruction]:
    """The dots among some instructions that give the scores of an attention which can be fused."""
    copies: dict[Instruction, Instruction] = {}
    for inst in computation.instructions:
        copies[inst] = inst.with_operands([copies[x] for x in inst.operands])
    trial = Computation.of("trial", [], copies[computation.root])
    split_sinks(trial, _exponentiated(trial))
    trial = Computation.of("trial", [], trial.root)
    order, fusible = {inst: n for n, inst in enumerate(trial.instructions)}, set()
    for region in _softmax_regions(trial):
        with suppress(NotFusedError):
            fusible.add(match(region, order).region.dot)
    return [inst for inst, copy in copies.items() if copy in fusible and inst in among]


def fuse_with_gradients(
    computation: Computation, forward: Collection[Instruction], module: Module, context: Context
) -> bool:
    """Fuses the attentions among some instructions that have gradients, and returns whether there were any."""
    found = _matches(computation, Module(module.name, computation))  # `fuse_attention` will note the others
    matches = [x for x in found if x.gradients and x.forward and x.forward.dot in forward]
    _build(matches, computation, module, context)
    return bool(matches)


def _matches(computation: Computation, module: Module) -> list[Match]:
    """The attentions that can be fused. Each of the others gets a note."""
    users = users_of(computation)
    users[computation.root].append(build.pack([computation.root]))
    order = {inst: number for number, inst in enumerate(computation.instructions)}
    order[users[computation.root][-1]] = len(order)
    exponentiated, matches, taken = _exponentiated(computation), [], set[Instruction]()
    # For each softmax, its first dot and the reason.
    failures: dict[Instruction, tuple[Instruction, str]] = {}
    # Of several dots that are added up before one softmax, the first that can be gives the scores. Others are biases.
    dots = [inst for inst in computation.instructions if inst.opcode == "dot" and inst in exponentiated]
    for dot in sorted(dots, key=lambda dot: not _is_batched(dot)):
        region = Region(dot, users)
        shifted = shifted_exponential(region)
        marks = [shifted] if shifted else region.maxima or region.reductions
        if not (shifted or region.has_softmax()):
            joined = [x for x in region.consumers if x.opcode == "concatenate" and x in exponentiated]
            if joined and _is_batched(dot):
                failures.setdefault(joined[0], (dot, _JOINED))
        elif taken.isdisjoint(marks):
            try:
                matches.append(match_saved(region, shifted, order) if shifted else match(region, order))
                taken.update(marks)
            except NotFusedError as reason:
                if region.has_values() or _is_batched(dot):
                    failures.setdefault(marks[0], (dot, str(reason)))
    unfused = (failure for mark, failure in failures.items() if mark not in taken)
    module.notes += [(dot.location, f"attention is not fused: {reason}") for dot, reason in unfused]
    return matches


def _is_batched(dot: Instruction) -> bool:
    return bool(dot.op_as(ops.Dot).lhs_batch_dims)


def _build(matches: list[Match], computation: Computation, module: Module, context: Context) -> None:
    replacements: dict[Instruction, Instruction] = {}
    successors = {inst: user for found in matches for inst, user in successors_of(found).items()}
    for found in matches:
        builder, dot = Builder(found, successors, context.target), found.region.dot
        builder.build()
        replacements |= builder.replacements
        for inst in builder.ops if computation is module.entry else ():  # in a loop, `slots` may change them
            context.head_start.settle(inst)
        batch, rows, keys = builder.extents.values()
        what = "attention and its gradient are" if found.gradients or found.matrix_sums else "attention is"
        module.notes.append((dot.location, f"{what} fused: {batch} matrices of {rows} rows and {keys} keys"))
    if replacements:
        _replace(computation, replacements)


def _softmax_regions(computation: Computation) -> list[Region]:
    users = users_of(computation)
    regions = (Region(dot, users) for dot in _exponentiated_dots(computation))
    return [region for region in regions if region.has_softmax()]


def _exponentiated_dots(computation: Computation) -> list[Instruction]:
    exponentiated = _exponentiated(computation)
    return [inst for inst in computation.instructions if inst.opcode == "dot" and inst in exponentiated]


def _exponentiated(computation: Computation) -> set[Instruction]:
    """One backward sweep, since following every dot forward would walk the residual stream again and again."""
    feeding: set[Instruction] = set()
    for inst in reversed(computation.instructions):
        if inst.opcode == "exponential" or (inst in feeding and is_transparent(inst)):
            feeding.update(x for x in inst.operands if x.shape.size == inst.shape.size > 0)
        elif inst in feeding and inst.opcode == "concatenate":
            feeding.update(inst.operands)
    return feeding


def _replace(computation: Computation, replacements: dict[Instruction, Instruction]) -> None:
    """A fused op may need operands that came after the first instruction it replaces, so this sorts again."""
    for old, new in replacements.items():
        for inst in (new, *new.operands):
            inst.name, inst.location = inst.name or old.name, inst.location or old.location
    everything = post_order([*computation.instructions, *replacements.values()])
    for inst in everything:
        if not replacements.keys().isdisjoint(inst.operands):
            inst.operands = tuple(replacements.get(x, x) for x in inst.operands)
    computation.root = replacements.get(computation.root, computation.root)
    computation.instructions = post_order(replacements.get(x, x) for x in computation.instructions)
