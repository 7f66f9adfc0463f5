"""Inlines calls and dissolves tuples, in a fresh copy of the module.

Afterwards every computation takes arrays and has a flat `tuple` as its root, bar scalar computations of
one result. `while`, `conditional` and `opt-barrier` have become `loop`, `switch` and `barrier`. The only other
tuples are the results of ops with several outputs, which are read through `get-tuple-element` alone.

The input may be hlocc's own printed IR. Its internal ops suit one target, so they give way to their meaning.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from hlocc.ir import Computation, Instruction, Location, Module, Shape, build, dtypes, ops
from hlocc.ir.match import splat_value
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
    call_site: Location | None = None,
) -> Computation:
    """Returns an inlined copy.

    The branches of a conditional all take parameters of `shapes`, among which `numbers` are this one's own.
    """
    own = [(leaf, p) for p in source.parameters for leaf in p.shape.leaves()]
    if not shapes:
        shapes, numbers = [leaf for leaf, _ in own], range(len(own))
    parameters = [build.parameter(number, shape) for number, shape in enumerate(shapes)]
    for number, (_, original) in zip(numbers, own):
        parameters[number].name, parameters[number].location = original.name, original.location
    inliner = _Inliner(list(parameters), scalars, keeps_barriers=packed)
    inliner.call_site = call_site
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
        self._calling: dict[ops.Op, ops.Op] = {}  # each op with flat callees, which equal layers then share

    def add(self, inst: Instruction) -> Instruction:
        self.made.append(inst)
        return inst

    def call(self, callee: Computation, arguments: list[Tree]) -> Tree:
        values: dict[Instruction, Tree] = dict(zip(callee.parameters, arguments))
        for inst in callee.instructions:
            if inst.opcode != "parameter":
                values[inst] = self._copy(inst, [*map(values.__getitem__, inst.operands)])
        return values[callee.root]

    def _copy(self, inst: Instruction, operands: list[Tree]) -> Tree:
        op = inst.op
        if op.takes_tuples:
            match op:
                case ops.Tuple():
                    return operands
                case ops.GetTupleElement(index):
                    return operands[0][index]
                case ops.Call(callee):
                    return self._inlined(inst, callee, operands)
                case ops.OptBarrier() if self.keeps_barriers:
                    return self._variadic(inst, ops.Barrier(), operands)
                case ops.OptBarrier() | ops.Copy():
                    return operands[0]
                case ops.Iteration():
                    return self._variadic(inst, self._loop(op), operands)
                case ops.Branching(branches) if (taken := _known_branch(op, operands[0])) is not None:
                    given = [operands[1 + taken]] if isinstance(op, ops.Conditional) else operands[1:]
                    return self._inlined(inst, branches[taken], given)
                case ops.Conditional(branches) if is_too_wide(len(branches), len(set(_leaves(operands)))):
                    return self._inlined(inst, in_two_levels(inst), operands)
                case ops.Branching():
                    return self._variadic(inst, *self._switch(op, operands))
        if isinstance(op, ops.InternalOp):
            return self._inlined(inst, build.decomposition(inst), operands)
        if inst.may_call:
            op = self._calling.get(op) or self._calling.setdefault(op, op.map_called(self._scalar))
        if inst.dtype is dtypes.TUPLE:
            return self._variadic(inst, op, operands)
        return self._add_as(inst, op, inst.shape, _leaves(operands) if op.takes_tuples else operands)

    def _add_as(
        self, inst: Instruction, op: ops.Op, shape: Shape, operands: list[Instruction]
    ) -> Instruction:
        location = self._location(inst) if self.call_site else inst.location
        self.made.append(copy := Instruction(op, shape, operands, inst.name, location))
        return copy

    def _location(self, inst: Instruction) -> Location | None:
        return inst.location.called_from(self.call_site) if inst.location else self.call_site

    def _variadic(self, inst: Instruction, op: ops.Op, operands: list[Tree]) -> Tree:
        """Adds an op that returns the leaves of `inst` as a flat tuple."""
        copy = self._add_as(inst, op, Shape.tuple_of(inst.shape.leaves()), _leaves(operands))
        return _regroup(inst.shape, (self.add(part) for part in build.unpack(copy)))

    def _inlined(self, inst: Instruction, callee: Computation, operands: list[Tree]) -> Tree:
        outer, self.call_site = self.call_site, self._location(inst)
        results, self.call_site = self.call(callee, operands), outer
        return results

    def _scalar(self, callee: Computation) -> Computation:
        if callee not in self.scalars:
            self.scalars[callee] = _flatten(callee, self.scalars, packed=False)
        return self.scalars[callee]

    def _loop(self, op: ops.Iteration) -> ops.Loop:
        condition, body = (
            _flatten(callee, self.scalars, packed=True, call_site=self.call_site)
            for callee in (op.condition, op.body)
        )
        condition.root, condition.instructions = condition.root.operands[0], condition.instructions[:-1]
        trip_count = op.trip_count if isinstance(op, ops.Loop) else None
        return ops.Loop(condition, body, trip_count, has_side_effect=_has_side_effect([condition, body]))

    def _switch(self, op: ops.Branching, operands: list[Tree]) -> tuple[ops.Switch, list[Tree]]:
        selector, *given = operands
        numbers = {x: number for number, x in enumerate(dict.fromkeys(_leaves(given)))}
        shapes = [x.shape for x in numbers]
        arguments = given if isinstance(op, ops.Conditional) else [given] * len(op.branches)
        branches = tuple(
            _flatten(branch, self.scalars, True, shapes, [numbers[x] for x in _leaves(own)], self.call_site)
            for branch, own in zip(op.branches, arguments)
        )
        return ops.Switch(branches, has_side_effect=_has_side_effect(branches)), [selector, *numbers]


def _known_branch(op: ops.Branching, selector: Instruction) -> int | None:
    """The branch that is always taken, as where JAX has chosen by the platform."""
    last, value = len(op.branches) - 1, splat_value(selector)
    if value is None:
        return None if last else 0
    if selector.dtype is dtypes.PRED:
        return 0 if value else 1
    return int(value) if 0 <= value < last else last


def _has_side_effect(callees: Sequence[Computation]) -> bool:
    return any(inst.has_side_effect() for callee in callees for inst in callee.instructions)
