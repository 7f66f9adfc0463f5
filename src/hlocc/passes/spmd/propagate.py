"""Gives every value a layout, by spreading the stated shardings along the factors of each op.

Users see the outcome in their results, so it follows Shardy's: layouts only grow, ops take part in the same order of
priority, and where two factors want one axis, the one that has it from the larger array wins.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from hlocc.ir import Computation, Instruction, Module, Shape, ops
from hlocc.ir.sharding import Mesh, Sharding, Signature
from hlocc.passes.spmd.factors import Role, Rule, dividing_prefix, elementwise
from hlocc.passes.spmd.grid import Axes, Grid, Layout, Stated, axes_in, common_prefix, replicated, with_dim
from hlocc.passes.spmd.rules import rule_of

Key = tuple[Instruction, int]  # an instruction, and the number of one of its results

_MAX_RECOMPUTED_DEPTH = 32


def key_of(x: Instruction) -> Key:
    return (x.operands[0], x.op.index) if isinstance(x.op, ops.GetTupleElement) else (x, 0)


class Layouts(NamedTuple):
    values: dict[Key, Layout]
    results: list[Layout]  # of the entry
    manual_operands: dict[Instruction, Layout]  # for each `to-local`, of the whole array that enters
    # Cheap values that depend on no array, which each user makes in its own layout.
    recomputed: set[Instruction]


class _Stage(enum.IntEnum):
    """What takes part, beyond what did before."""

    # Ops that cannot cause a conflict: elementwise ones, on values with no other user.
    SINGLE_USE = enum.auto()
    PASS_THROUGH = enum.auto()
    PARALLEL_FACTORS = enum.auto()  # of every op, but through a broadcast only backward
    ALL_FACTORS = enum.auto()
    BROADCAST_FORWARD = enum.auto()


class _Direction(enum.Flag):
    NONE = 0
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    BOTH = FORWARD | BACKWARD


class _Variable:
    def __init__(self, shape: Shape) -> None:
        self.shape, self.layout = shape, replicated(shape.rank)
        self.open_dims: Sequence[int] = range(shape.rank)
        self.forbidden: frozenset[int] = frozenset()
        self.is_stated = self.is_carried = False
        self.links: list[_Link] = []
        self.uses = 0
        self.wishes: list[Stated] = []  # of the constraints on it

    def state(self, stated: Stated) -> "_Variable":
        self.layout, self.open_dims, self.forbidden = stated.layout, stated.open_dims, stated.forbidden
        self.is_stated = True
        return self


class _Link:
    """Ties the layouts of some values together. Without an `op`, they are one array in different places."""

    def __init__(self, rule: Rule, variables: Sequence[_Variable], op: ops.Op | None = None) -> None:
        self.rule, self.variables, self.op = rule, variables, op
        self.is_elementwise = op is not None and op.is_elementwise
        for variable in variables:
            variable.links.append(self)
        for variable in variables[: rule.operand_count]:
            variable.uses += 1

    def direction(self, stage: _Stage, role: Role) -> _Direction:
        op, operands = self.op, self.variables[: self.rule.operand_count]
        if stage is _Stage.SINGLE_USE and any(x.uses > 1 and x.shape.rank for x in operands):
            return _Direction.NONE
        if op is None or self.is_elementwise or isinstance(op, ops.Reshape | ops.Transpose):
            return _Direction.BOTH
        if stage < (_Stage.PARALLEL_FACTORS if role is Role.PARALLEL else _Stage.ALL_FACTORS):
            is_slicing = isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice)
            return _Direction.FORWARD if is_slicing else _Direction.NONE
        if isinstance(op, ops.Broadcast) and stage < _Stage.BROADCAST_FORWARD:
            return _Direction.BACKWARD
        return _Direction.BOTH


def propagate(module: Module, signature: Signature, grid: Grid) -> Layouts:
    """Takes an inlined module."""
    graph, entry = _Graph(module, grid), module.entry
    parameters = [
        graph.interface(x.shape, s) for x, s in zip(entry.parameters, signature.parameters, strict=True)
    ]
    results = [graph.interface(x.shape, s) for x, s in zip(entry.results, signature.results, strict=True)]
    returns = [_same([x], result) for x, result in zip(graph.add(entry, parameters), results)]
    graph.apply_constraints()
    for stage in _Stage:
        _settle([*returns, *graph.links], stage, grid)
    for variable in (*parameters, *results):
        for dim in variable.open_dims:
            axes = grid.exportable(variable.shape.dims[dim], variable.layout[dim])
            variable.layout = with_dim(variable.layout, dim, axes)
    return Layouts(
        {key: variable.layout for key, variable in graph.variables.items()},
        [variable.layout for variable in results],
        {inst: variable.layout for inst, variable in graph.manual_operands.items()},
        set(graph.recomputed),
    )


def _same(sources: Sequence[_Variable], target: _Variable) -> _Link:
    return _Link(elementwise([x.shape for x in sources], [target.shape]), [*sources, target])


class _Graph:
    """The variables of a module, and the links between them."""

    def __init__(self, module: Module, grid: Grid) -> None:
        self._grid = grid
        self.variables: dict[Key, _Variable] = {}
        self.manual_operands: dict[Instruction, _Variable] = {}
        self.recomputed: dict[Instruction, int] = {}  # with the depth of each
        self.links: list[_Link] = []
        # Inside a manual computation on such a mesh, the grid's axes may cut across the manual ones.
        self._foreign_meshes: set[Mesh] = {
            inst.op.sharding.mesh
            for computation in module.computations()
            for inst in computation.instructions
            if isinstance(inst.op, ops.ToLocal | ops.ToGlobal)
            and grid.stated(inst.op.sharding, inst.shape.rank) is None
        }

    def interface(self, shape: Shape, sharding: Sharding | None) -> _Variable:
        if sharding is None:
            return _Variable(shape)
        return _Variable(shape).state(
            self._grid.stated(sharding, shape.rank) or Stated(replicated(shape.rank))
        )

    def add(self, computation: Computation, parameters: Sequence[_Variable]) -> list[_Variable]:
        """Adds a computation, and returns its results."""
        self.variables.update({(x, 0): variable for x, variable in zip(computation.parameters, parameters)})
        for inst in computation.instructions:
            if depth := self._recomputed_depth(inst):
                self.recomputed[inst] = depth
            elif not isinstance(inst.op, ops.Parameter | ops.Tuple | ops.GetTupleElement):
                results = [_Variable(shape) for shape in inst.shape.leaves()]
                self.variables.update({(inst, number): variable for number, variable in enumerate(results)})
                self._link(inst, [self._use(x) for x in inst.operands], results)
        return [self._use(x) for x in computation.results]

    def _recomputed_depth(self, inst: Instruction) -> int:
        op = inst.op
        if isinstance(op, ops.Constant | ops.Iota) or (isinstance(op, ops.Broadcast) and not op.dimensions):
            return 1
        is_cheap = op.is_elementwise or isinstance(op, ops.Broadcast | ops.Slice | ops.Reshape)
        if is_cheap and inst.dims and all(x in self.recomputed for x in inst.operands):
            depth = 1 + max(self.recomputed[x] for x in inst.operands)
            return depth if depth <= _MAX_RECOMPUTED_DEPTH else 0
        return 0

    def _use(self, x: Instruction) -> _Variable:
        return _Variable(x.shape) if x in self.recomputed else self.variables[key_of(x)]

    def _link(self, inst: Instruction, operands: list[_Variable], results: list[_Variable]) -> None:
        match inst.op:
            case ops.Loop(condition, body):
                position = len(self.links)
                self.add(condition, results)
                self._carry(position, [operands, self.add(body, results)], results)
            case ops.Switch(branches):
                returned = [self.add(branch, operands[1:]) for branch in branches]
                self._carry(len(self.links), returned, results)
            case ops.Barrier():
                self._carry(len(self.links), [operands], results)
            case ops.ShardingConstraint(sharding):
                stated = self._grid.stated(sharding, inst.shape.rank)
                if stated and sharding.mesh not in self._foreign_meshes:
                    operands[0].wishes.append(stated)
                    results[0].state(stated)
                self.links.append(_same(operands, results[0]))
            case ops.ToLocal(sharding):
                whole = self.manual_operands[inst] = _Variable(operands[0].shape)
                self.links.append(_same(operands, whole))
                if stated := self._manual_edge(sharding, whole, results[0]):
                    operands[0].wishes.append(stated._replace(forbidden=frozenset(), manual=()))
            case ops.ToGlobal(sharding):
                block = _Variable(operands[0].shape)
                self.links.append(_same(operands, block))
                self._manual_edge(sharding, results[0], block)
            case _:
                self.links.append(_Link(rule_of(inst), [*operands, *results], inst.op))

    def _carry(self, position: int, sources: Sequence[Sequence[_Variable]], targets: list[_Variable]) -> None:
        self.links[position:position] = [_same(each, target) for target, *each in zip(targets, *sources)]
        for target in targets:
            target.is_carried = True

    def _manual_edge(self, sharding: Sharding, whole: _Variable, block: _Variable) -> Stated | None:
        """Links an array to its block, which is split only by the axes that are not manual."""
        stated = self._grid.stated(sharding, whole.shape.rank)
        whole.state(stated or Stated(replicated(whole.shape.rank)))
        if stated:
            rule = Rule([whole.shape], [block.shape])
            for dim, (size, part) in enumerate(zip(whole.shape.dims, block.shape.dims)):
                if size != part:
                    rule.add(size // part, [dim, None], Role.WHOLE)
                rule.add(part, [dim, dim])
            self.links.append(_Link(rule, [whole, block]))
        return stated

    def apply_constraints(self) -> None:
        """Gives a value the sharding of its constraints, if they agree and leave nothing open."""
        for variable in self.variables.values():
            is_free = not (variable.is_stated or variable.is_carried)
            if is_free and len(set(variable.wishes)) == 1 and not variable.wishes[0].open_dims:
                variable.state(variable.wishes[0])


def _settle(links: Sequence[_Link], stage: _Stage, grid: Grid) -> None:
    """Applies links, in program order but the neighbours of a change first, until no layout grows."""
    pending = dict.fromkeys(reversed(links))
    while pending:
        link, _ = pending.popitem()
        for variable in _apply(link, stage, grid):
            pending.update(dict.fromkeys(variable.links))


def _apply(link: _Link, stage: _Stage, grid: Grid) -> list[_Variable]:
    """Spreads axes along each factor of a link, and returns the variables that changed."""
    rule, variables = link.rule, link.variables
    if not any(any(variable.layout) for variable in variables):
        return []
    splits = [rule.project(number, variable.layout, grid) for number, variable in enumerate(variables)]
    wanted: dict[int, Axes] = {}
    for number, (_, role, _) in enumerate(rule.factors):
        if len({split[number] for split in splits if number in split}) > 1:
            operands = [split[number] for split in splits[: rule.operand_count] if number in split]
            results = [split[number] for split in splits[rule.operand_count :] if number in split]
            if axes := _agreed(operands, results, link.direction(stage, role)):
                wanted[number] = axes

    def precedence(factor: int) -> tuple[int, int, int]:
        axes = wanted[factor]
        sources = [n for n, split in enumerate(splits) if split.get(factor, ())[: len(axes)] == axes]
        size, source = min((-math.prod(rule.shapes[n].dims), n) for n in sources)
        return size, -grid.count(axes) if link.is_elementwise else 0, source

    order, changed = sorted(wanted, key=precedence), []
    for number in (*range(rule.operand_count, len(variables)), *range(rule.operand_count)):
        for factor in (factor for factor in order if factor in splits[number]):
            axes = wanted[factor]
            if link.is_elementwise and number < rule.operand_count:
                result = rule.project(rule.operand_count, variables[-1].layout, grid)[factor]
                axes = result if axes[: len(result)] == result else axes
            if _grow(variables[number], rule, number, factor, axes, grid):
                changed.append(variables[number])
    return changed


def _agreed(operands: list[Axes], results: list[Axes], direction: _Direction) -> Axes:
    """Returns the longest axes that the sources have, and that no array contradicts."""
    sources = (operands if _Direction.FORWARD in direction else []) + (
        results if _Direction.BACKWARD in direction else []
    )
    axes = max(sources, key=len, default=())
    for other in (*operands, *results):
        if len(shared := common_prefix(axes, other)) < len(other):
            axes = shared
    return axes


def _grow(variable: _Variable, rule: Rule, array: int, factor: int, axes: Axes, grid: Grid) -> bool:
    """Gives a factor of one array as many of `axes` as it can take, and returns whether it took any."""
    dim = next(dim for dim, factors in enumerate(rule.dims[array]) if factor in factors)
    if dim not in variable.open_dims:
        return False
    factors, split = rule.dims[array][dim], rule.project(array, variable.layout, grid)
    outer = factors[: factors.index(factor)]
    before = tuple(axis for other in outer for axis in split[other])
    if any(grid.count(split[other]) != rule.factors[other].size for other in outer):
        return False
    if factor != factors[-1]:
        axes = dividing_prefix(rule.factors[factor].size, axes, grid)
    taken = (axes_in(variable.layout) | variable.forbidden).difference(split[factor])
    grown = before + axes[: next((n for n, axis in enumerate(axes) if axis in taken), len(axes))]
    current = variable.layout[dim]
    if len(grown) <= len(current) or grown[: len(current)] != current:
        return False
    variable.layout = with_dim(variable.layout, dim, grown)
    return True
