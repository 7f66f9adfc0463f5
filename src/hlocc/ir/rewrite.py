"""Rewriting and copying computations, in linear time and without recursion."""

from collections.abc import Callable, Sequence
from itertools import filterfalse

from hlocc.ir.graph import Computation, Instruction, Module, callees_of

Rule = Callable[[Instruction], Instruction | None]


def rewrite(computation: Computation, rule: Rule) -> None:
    """Replaces each instruction by what `rule` returns for it, until it returns None.

    The rule sees operands already rewritten, and is applied to the instructions that it makes, which
    inherit the name and location of the one they replace. Dead instructions stay until `dce`.
    """
    order: list[Instruction] = []
    kept: set[Instruction] = set()  # those in `order`, which are their own final form
    final: dict[Instruction, Instruction] = {}  # of the others
    replacing: dict[Instruction, Instruction] = {}
    stack: list[Instruction] = []
    for original in computation.instructions:
        # Most instructions stay as they are, with all their operands, and need no stack.
        if original in kept or original in final or not kept.issuperset(original.operands):
            stack.append(original)
        elif (replacement := rule(original)) is None or replacement is original:
            kept.add(original)
            order.append(original)
            continue
        else:
            replacing[original] = replacement
            stack += original, replacement
        while stack:
            inst = stack.pop()
            if inst in kept or inst in final:
                continue
            if inst in replacing:
                replacement = replacing.pop(inst)
                final[inst] = final.get(replacement, replacement)
                continue
            operands = tuple(map(final.get, inst.operands, inst.operands))
            if not kept.issuperset(operands):
                stack += inst, *filterfalse(kept.__contains__, reversed(operands))
                continue
            inst.operands = operands
            if inst.location is None:
                inst.location, inst.name = original.location, inst.name or original.name
            replacement = rule(inst)
            if replacement is None or replacement is inst:
                kept.add(inst)
                order.append(inst)
            else:
                replacing[inst] = replacement
                stack += inst, replacement
    if order != computation.instructions:
        computation.instructions = order
    computation.root = final.get(computation.root, computation.root)


def rewrite_module(module: Module, rule: Rule) -> None:
    """Rewrites every computation, those that the rule itself makes included."""
    seen = {module.entry}
    pending = [module.entry]
    while pending:
        computation = pending.pop()
        rewrite(computation, rule)
        for callee in callees_of(computation):
            if callee not in seen:
                seen.add(callee)
                pending.append(callee)


def instantiate(computation: Computation, arguments: Sequence[Instruction]) -> Instruction:
    """Returns a copy of the computation's root in terms of `arguments`. Unreached side effects are lost."""
    copies = dict(zip(computation.parameters, arguments))
    for inst in computation.instructions:
        if inst not in copies:
            copies[inst] = inst.with_operands([copies[operand] for operand in inst.operands])
    return copies[computation.root]
