"""Inlines calls and dissolves tuples, in a fresh copy of the module.

Afterwards every computation takes arrays and has a flat `tuple` as its root, bar scalar computations of
one result. `while`, `conditional` and `opt-barrier` have become `loop`, `switch` and `barrier`. The only other
tuples are the results of ops with several outputs, which are read through `get-tuple-element` alone.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from hlocc.ir import Computation, Instruction, Location, Module, Shape, build
from hlocc.passes.switch_trees import in_two_levels, is_too_wide

Tree = Any  # an Instruction, or a list of trees


def _leaves(tree: Tree) -> list[Instruction]:
    return [leaf for part in tree for leaf in _leaves(part)] if isinstance(tree, list) else [tree]


def _regroup(shape: Shape, leaves: Iterator[Instruction]) -> Tree:
    return [_regroup(part, leaves) for part in shape.elements] if shape.is_tuple else next(leaves)


def inline(module: Module) -> None:
    module.entry = _flatten(module.entry, {}, packed=True)


def _flatten(
    source: Computation,
    scalars: dict[Computation, Computation],
    packed: bool,
    shapes: Sequence[Shape] = (),
    numbers: Sequence[int] = (),
) -> Computation:
    """The branches of a conditional all take parameters of `shapes`, among which `numbers` are this one's own."""
    own = [(leaf, p) for p in source.parameters for leaf in p.shape.leaves()]
    if not shapes:
        shapes, numbers = [leaf for leaf, _ in own], range(len(own))
    parameters = [build.parameter(number, shape) for number, shape in enumerate(shapes)]
    for number, (_, original) in zip(numbers, own):
        parameters[number].name, parameters[number].location = original.name, original.location
    inliner = _Inliner(list(parameters), scalars, keeps_barriers=packed)
    supply = (parameters[number] for number in numbers)
    results = _leaves(inliner.call(source, [_regroup(p.shape, supply) for p in source.parameters]))
    root = inliner.add(build.pack(results)) if packed or len(results) != 1 else results[0]
    return Computation(source.name, parameters, root, inliner.made)


class _Inliner:
    def __init__(
        self, made: list[Instruction], scalars: dict[Computation, Computation], keeps_barriers: bool
    ) -> None:
        self.made = made
        self.keeps_barriers = keeps_barriers
        self.scalars = scalars
        self.call_site: Location | None = None  # for instructions that have no location of their own

    def add(self, inst: Instruction) -> Instruction:
        self.made.append(inst)
        return inst

    def call(self, callee: Computation, arguments: list[Tree]) -> Tree:
        values: dict[Instruction, Tree] = dict(zip(callee.parameters, arguments))
        for inst in callee.instructions:
            if inst.opcode != "parameter":
                values[inst] = self._copy(inst, [values[operand] for operand in inst.operands])
        return values[callee.root]

    def _copy(self, inst: Instruction, operands: list[Tree]) -> Tree:
        opcode, attrs = inst.opcode, inst.attrs
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element":
            return operands[0][attrs["index"]]
        if opcode == "copy" or (opcode == "opt-barrier" and not self.keeps_barriers):
            return operands[0]
        if opcode == "call":
            return self._call_at(inst, attrs["to_apply"], operands)
        if opcode == "conditional" and is_too_wide(len(attrs["branches"]), len(set(_leaves(operands)))):
            return self._call_at(inst, in_two_levels(inst), operands)
        if opcode == "opt-barrier":
            opcode, shape = "barrier", Shape.tuple_of(inst.shape.leaves())
        elif opcode in ("while", "loop", "conditional", "switch"):
            opcode, operands, attrs = self._control_flow(inst, operands)
            shape = Shape.tuple_of(inst.shape.leaves())
        else:
            shape = Shape.tuple_of(inst.shape.leaves()) if inst.shape.is_tuple else inst.shape
            attrs = {k: self._scalar(v) if isinstance(v, Computation) else v for k, v in attrs.items()}
        copy = self.add(
            Instruction(opcode, shape, _leaves(operands), attrs, inst.name, inst.location or self.call_site)
        )
        if not shape.is_tuple:
            return copy
        return _regroup(inst.shape, (self.add(part) for part in build.unpack(copy)))

    def _call_at(self, site: Instruction, callee: Computation, arguments: list[Tree]) -> Tree:
        outer, self.call_site = self.call_site, site.location or self.call_site
        results, self.call_site = self.call(callee, arguments), outer
        return results

    def _scalar(self, callee: Computation) -> Computation:
        if callee not in self.scalars:
            self.scalars[callee] = _flatten(callee, self.scalars, packed=False)
        return self.scalars[callee]

    def _control_flow(
        self, inst: Instruction, operands: list[Tree]
    ) -> tuple[str, list[Tree], dict[str, Any]]:
        attrs: dict[str, Any]
        if inst.opcode in ("while", "loop"):
            callees = [_flatten(inst.attrs[key], self.scalars, True) for key in ("condition", "body")]
            callees[0].root = callees[0].instructions.pop().operands[0]
            opcode, attrs = "loop", {"condition": callees[0], "body": callees[1], "trip_count": None}
        else:
            branches, (selector, *given) = inst.attrs["branches"], operands
            numbers = {x: number for number, x in enumerate(dict.fromkeys(_leaves(given)))}
            shapes = [x.shape for x in numbers]
            arguments = given if inst.opcode == "conditional" else [given] * len(branches)
            callees = [
                _flatten(branch, self.scalars, True, shapes, [numbers[x] for x in _leaves(own)])
                for branch, own in zip(branches, arguments)
            ]
            operands = [selector, *numbers]
            opcode, attrs = "switch", {"branches": tuple(callees)}
        attrs["has_side_effect"] = any(i.has_side_effect() for callee in callees for i in callee.instructions)
        return opcode, operands, attrs
