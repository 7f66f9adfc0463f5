"""Moves what costs nothing to compute past optimization barriers, so that a barrier stores no array of its own.

    barrier(transpose(w), broadcast(c), iota < iota)   becomes   transpose(w'), broadcast(c'), iota < iota
                                                       where     w', c' = barrier(w, c)

A product can then still fold the transpose into its loads, and attention can still see its mask. A barrier that
keeps an attention's scores goes altogether: fused, attention stores none, which saves more than recomputing does.
"""

from collections.abc import Callable

from hlocc.ir import Computation, Instruction, Module, build, ops
from hlocc.ir.match import splat_value
from hlocc.ir.rewrite import rewrite
from hlocc.passes.cleanup import cse, through_tuple

_WHOLE_VIEWS = ops.LAYOUT - {"slice"}
_VIEWS = ops.LAYOUT | {"dynamic-slice"}
_MASK_OPS = _WHOLE_VIEWS | {"select", "convert"}


def narrow_barriers(module: Module, find_needless: Callable[[Computation], set[Instruction]]) -> None:
    """Narrows each barrier, and removes those that `find_needless` gives."""
    any_dropped = False
    for computation in module.computations():
        if computation.has("barrier"):
            dropped = find_needless(computation)
            _narrow_in(computation, _lasting_parameters(computation, module), dropped)
            any_dropped |= bool(dropped)
    if any_dropped:
        cse(module)


def _lasting_parameters(computation: Computation, module: Module) -> set[Instruction]:
    """Returns those that stay in memory to the end anyway, so that it costs nothing to slice them late."""
    if computation is module.entry:
        return {p for number, p in enumerate(computation.parameters) if number not in module.donations}
    return set(computation.parameters).intersection(computation.results)


def _masks(computation: Computation) -> set[Instruction]:
    """Returns the values that follow from positions and scalar constants alone, with no arithmetic that rounds."""
    masks: set[Instruction] = set()
    for inst in computation.instructions:
        is_exact = inst.opcode in _MASK_OPS or (inst.op.is_elementwise and not inst.dtype.is_float)
        varying = [x for x in inst.operands if splat_value(x) is None] if is_exact else []
        if inst.opcode == "iota" or (varying and masks.issuperset(varying)):
            masks.add(inst)
    return masks


def _narrow_in(computation: Computation, lasting: set[Instruction], dropped: set[Instruction]) -> None:
    masks = _masks(computation)

    def narrowed(inst: Instruction) -> Instruction | None:
        if inst.opcode != "barrier":
            return through_tuple(inst)
        if inst in dropped:
            return build.pack(inst.operands)
        paths = {x: _views(x, lasting) for x in inst.operands if x not in masks}
        sources = list(dict.fromkeys(path[0] for path in paths.values()))
        if sources == list(inst.operands):
            return None
        passed = dict(zip(sources, build.unpack(build.make("barrier", *sources))))
        for path in paths.values():
            for view in path[1:]:
                source, *starts = view.operands
                passed[view] = view.with_operands([passed[source], *starts])
        return build.pack([x if x in masks else passed[x] for x in inst.operands])

    rewrite(computation, narrowed)


def _views(value: Instruction, lasting: set[Instruction]) -> list[Instruction]:
    """Returns the array that must pass the barrier, followed by the views that make `value` of it."""
    path = [value]
    while path[-1].opcode in _VIEWS:
        path.append(path[-1].operands[0])
    if path[-1] not in lasting:
        whole = next(n for n, inst in enumerate(path) if inst.opcode not in _WHOLE_VIEWS)
        del path[whole + 1 :]
    return path[::-1]
