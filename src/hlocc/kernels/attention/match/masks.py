"""Moves a mask's computation back into the loop that uses it, and past the barrier of a `jax.checkpoint`.

Autodiff and the loop passes hoist a mask out of a scan over layers. The kernel would then load it, and could not
tell which tiles it rules out.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.match import splat_value
from hlocc.ir.rewrite import instantiate, rewrite
from hlocc.kernels.attention.match.layout import LAYOUT_OPS
from hlocc.kernels.attention.match.region import MAX_MASK_TERMS, Region, has_term
from hlocc.passes.cleanup import through_tuple
from hlocc.passes.loops.open_loop import is_pure_loop, up_to

_MIN_SIZE_RATIO = 8  # of a mask to the arrays that it is made of


def sink_masks(module: Module, regions_of: Callable[[Computation], Iterable[Region]]) -> None:
    _Sinker(regions_of).sink_in(module.entry)


class _Sinker:
    def __init__(self, regions_of: Callable[[Computation], Iterable[Region]]) -> None:
        self._regions_of = regions_of
        self._found: dict[Computation, set[Instruction]] = {}

    def sink_in(self, computation: Computation) -> None:
        def rule(inst: Instruction) -> Instruction | None:
            if inst.opcode == "barrier":
                masks = [x for x in inst.operands if x in wanted and _is_worth_computing(x)]
                return _without(inst, masks) if masks else None
            if is_pure_loop(inst):
                numbers = [n for n in self._invariants(inst) if _is_worth_computing(inst.operands[n])]
                return _with_masks_inside(inst, numbers) if numbers else None
            return through_tuple(inst)

        if computation.has("loop", "barrier"):
            wanted = self._ingredients(computation)
            rewrite(computation, rule)
        for inst in computation.census.callers:
            for callee in inst.called() if inst.opcode in ("loop", "switch") else ():
                self.sink_in(callee)

    def _ingredients(self, computation: Computation) -> set[Instruction]:
        """The arrays that the masks here or in a loop are computed from, on both sides of any barrier."""
        if computation not in self._found:
            regions, loops = self._regions_of(computation), filter(is_pure_loop, computation.instructions)
            matrices = (x for region in regions for x in region.matrices if x is not region.dot)
            pending = [x for inst in matrices for x in inst.operands]
            pending += [loop.operands[n] for loop in loops for n in self._invariants(loop)]
            found = self._found[computation] = set()
            while pending:
                sources = _recipe(pending)[1]
                pending = list(filter(None, map(_before_barrier, sources)))
                found.update(sources, pending)
        return self._found[computation]

    def _invariants(self, loop: Instruction) -> list[int]:
        body = loop.op_as(ops.Loop).body
        pairs = enumerate(zip(body.parameters, body.results))
        return [n for n, (old, new) in pairs if old is new and old in self._ingredients(body)]


def _before_barrier(inst: Instruction) -> Instruction | None:
    if isinstance(inst.op, ops.GetTupleElement) and inst.operands[0].opcode == "barrier":
        return inst.operands[0].operands[inst.op.index]
    return None


def _without(barrier: Instruction, masks: list[Instruction]) -> Instruction:
    kept = [x for x in barrier.operands if x not in masks]
    passed = dict(zip(kept, build.unpack(build.make("barrier", *kept)))) if kept else {}
    return build.pack([passed.get(x, x) for x in barrier.operands])


def _recipe(values: Iterable[Instruction]) -> tuple[list[Instruction], list[Instruction]]:
    """The ops that give `values` and that a kernel can apply, and the arrays that those start from."""
    pending = list(dict.fromkeys(values))
    seen, steps, sources = set(pending), list[Instruction](), list[Instruction]()
    for inst in pending:
        if inst.opcode in ("iota", *LAYOUT_OPS) or has_term(inst) or splat_value(inst) is not None:
            steps.append(inst)
            pending += [x for x in dict.fromkeys(inst.operands) if x not in seen]
            seen.update(inst.operands)
        else:
            sources.append(inst)
    return steps, sources


def _is_worth_computing(mask: Instruction) -> bool:
    steps, sources = _recipe([mask])
    is_made_of_less = _MIN_SIZE_RATIO * sum(x.shape.size for x in sources) < mask.shape.size
    return is_made_of_less and sum(x.op.is_elementwise for x in steps) <= MAX_MASK_TERMS


def _with_masks_inside(loop: Instruction, masks: list[int]) -> Instruction:
    """The results of a loop that is given the masks' sources in place of the masks."""
    op, starts = loop.op_as(ops.Loop), loop.operands
    kept = [n for n in range(len(starts)) if n not in masks]
    sources = _recipe(starts[n] for n in masks)[1]
    operands = [*(starts[n] for n in kept), *sources]
    steps = up_to(set(sources), [starts[n] for n in masks])

    def state_of(parameters: Sequence[Instruction]) -> list[Instruction]:
        copies = dict(zip(sources, parameters[len(kept) :]))
        for step in steps:
            copies[step] = step.with_operands([copies[x] for x in step.operands])
        return [copies[x] if n in masks else parameters[kept.index(n)] for n, x in enumerate(starts)]

    def body(*parameters: Instruction) -> Instruction:
        results = build.unpack(instantiate(op.body, state_of(parameters)))
        return build.pack([*(results[n] for n in kept), *parameters[len(kept) :]])

    shapes = [x.shape for x in operands]
    condition = build.trace("condition", shapes, lambda *xs: instantiate(op.condition, state_of(xs)))
    new = build.make(replace(op, condition=condition, body=build.trace("body", shapes, body)), *operands)
    return build.pack([x if n in masks else build.element(new, kept.index(n)) for n, x in enumerate(starts)])
