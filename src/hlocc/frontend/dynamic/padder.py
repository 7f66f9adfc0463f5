"""Rebuilds a module on arrays of static shapes. Calls are inlined, since each may bring other sizes."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hlocc.errors import UnsupportedError
from hlocc.frontend.dynamic import combining, movement  # noqa: F401
from hlocc.frontend.dynamic.syntax import at_bounds, bounded_axes, without_bounds
from hlocc.frontend.dynamic.values import RULES, Padded, clamped
from hlocc.ir import Computation, Instruction, Location, Module, Shape, build, dtypes, ops
from hlocc.ir.array import Array
from hlocc.ir.dynamic_axes import DynamicAxes
from hlocc.ir.graph import post_order

Tree = Any  # a `Padded`, or a list of trees
Axes = list[tuple[int, int]]  # of several arrays: the number of each array, and of its axis
_SIZE = Shape(dtypes.S32)


def pad_to_bounds(module: Module) -> Module:
    """Returns the module without dynamic shapes. `DynamicAxes` describes the parameters and results that it gains."""
    if module.shardings:
        raise UnsupportedError(f"{module.name} has both dynamic shapes and shardings, which is not supported")
    entry = module.entry
    shapes = [parameter.shape for parameter in entry.parameters]
    given = [
        (n, axis) for n, leaf in enumerate(Shape.tuple_of(shapes).leaves()) for axis in bounded_axes(leaf)
    ]
    body = _Body([*map(at_bounds, shapes), *[_SIZE] * len(given)])
    for new, old in zip(body.parameters, entry.parameters):
        new.name, new.location = old.name, old.location
    leaves = _leaves([_tree(x) for x in body.parameters[: len(shapes)]])
    for (number, axis), size in zip(given, body.parameters[len(shapes) :]):
        size.name, (array, sizes) = f"size.{number}.{axis}", leaves[number]
        leaves[number] = Padded(array, {**sizes, axis: body.size(Array(size), array.dims[axis])})
    results = _leaves(body.call(entry, _regrouped(Shape.tuple_of(shapes), iter(leaves))))
    # Zeros in the padding make the results a function of the real elements.
    results = [Padded(x.masked(x.sizes, 0), x.sizes) for x in results]
    returned = _dynamic_axes(results)
    axes = DynamicAxes(tuple(given), tuple(returned))
    return replace(module, entry=body.returning(entry.name, results, returned), dynamic_axes=axes)


def _tree(x: Instruction) -> Tree:
    return [_tree(part) for part in build.unpack(x)] if x.shape.is_tuple else Padded(Array(x), {})


def _packed(tree: Tree) -> Instruction:
    return build.pack([_packed(part) for part in tree]) if isinstance(tree, list) else tree.array.inst


def _leaves(tree: Tree) -> list[Padded]:
    return [leaf for part in tree for leaf in _leaves(part)] if isinstance(tree, list) else [tree]


def _regrouped(shape: Shape, leaves: Iterator[Padded]) -> Tree:
    return [_regrouped(part, leaves) for part in shape.elements] if shape.is_tuple else next(leaves)


def _dynamic_axes(values: Sequence[Padded], others: Collection[tuple[int, int]] = ()) -> Axes:
    return sorted({*others, *((number, axis) for number, x in enumerate(values) for axis in x.sizes)})


def _flat(values: Sequence[Padded], axes: Axes) -> list[Instruction]:
    """The arrays, then the sizes of these axes."""
    return [x.array.inst for x in values] + [values[number].size(axis).inst for number, axis in axes]


def _unflat(flat: Sequence[Instruction], axes: Axes) -> list[Padded]:
    count = len(flat) - len(axes)
    return [
        Padded(
            Array(x),
            {axis: Array(size) for (owner, axis), size in zip(axes, flat[count:]) if owner == number},
        )
        for number, x in enumerate(flat[:count])
    ]


class _Body:
    """A computation that is being built."""

    def __init__(self, shapes: Sequence[Shape], call_site: Location | None = None) -> None:
        self.parameters = [build.parameter(number, shape) for number, shape in enumerate(shapes)]
        self._made = dict.fromkeys(self.parameters)  # in order, which side effects must keep
        self._bounds: dict[Instruction, int] = {}  # of the sizes that are known to lie within one
        self._call_site = call_site

    def returning(self, name: str, values: Sequence[Padded], axes: Axes) -> Computation:
        return self.with_root(name, build.pack(_flat(values, axes)))

    def with_root(self, name: str, root: Instruction) -> Computation:
        return Computation(name, self.parameters, root, post_order([*self._made, root]))

    def size(self, value: Array, bound: int) -> Array:
        """A size that the program states. One that an array already has stays itself, so that rules see it is equal."""
        return value if self._bounds.get(value.inst, bound + 1) <= bound else clamped(value, bound)

    def call(self, callee: Computation, arguments: Sequence[Tree]) -> Tree:
        values: dict[Instruction, Tree] = dict(zip(callee.parameters, arguments))
        for inst in callee.instructions:
            if inst.opcode != "parameter":
                inst.op = without_bounds(inst.op)
                values[inst] = self._rebuilt(inst, [values[operand] for operand in inst.operands])
                self._keep(values[inst], inst)
        return values[callee.root]

    def _keep(self, value: Tree, original: Instruction) -> None:
        for leaf in _leaves(value):
            for axis, size in leaf.sizes.items():
                self._bounds.setdefault(size.inst, leaf.array.dims[axis])
            self._add(leaf.array.inst, original)

    def _add(self, root: Instruction, original: Instruction) -> None:
        """Keeps an instruction and what is new among its operands, under the original's name."""
        pending = [root]
        while pending:
            if (inst := pending.pop()) not in self._made:
                inst.name, inst.location = original.name, original.location or self._call_site
                self._made[inst] = None
                pending += inst.operands

    def _rebuilt(self, inst: Instruction, operands: list[Tree]) -> Tree:
        match inst.op:
            case ops.Tuple():
                return operands
            case ops.GetTupleElement(index):
                return operands[0][index]
            case ops.Copy():
                return operands[0]
            case ops.OptBarrier() | ops.Barrier():
                held = zip(_leaves(self._as_written(inst, operands)), _leaves(operands))
                return _regrouped(inst.shape, (Padded(new.array, old.sizes) for new, old in held))
            case ops.Call(callee):
                outer, self._call_site = self._call_site, inst.location or self._call_site
                result, self._call_site = self.call(callee, operands), outer
                return result
            case ops.Iteration() as op:
                return self._loop(inst, op, _leaves(operands))
            case ops.Branching() as op:
                return self._switch(inst, op, operands[0], operands[1:])
            case ops.GetDimensionSize(axis):
                return Padded(operands[0].size(axis), {})
            case ops.SetDimensionSize(axis):
                return self._resized(operands[0], axis, operands[1].array)
            case ops.DynamicReshape():
                x, *stated = operands
                dims = at_bounds(inst.shape).dims
                sizes = {axis: self.size(stated[axis].array, dims[axis]) for axis in bounded_axes(inst.shape)}
                return movement.reshaped(x, dims, sizes)
        if not _dynamic_axes(_leaves(operands)):
            return self._as_written(inst, operands)
        try:
            if inst.opcode not in RULES:
                raise UnsupportedError("an operand has a dynamic size, which is not supported for this op")
            return RULES[inst.opcode](inst, *operands)
        except UnsupportedError as error:
            what = inst.op.target if isinstance(inst.op, ops.CustomCall) else inst.opcode
            raise UnsupportedError(
                f"{inst.location or self._call_site}: {what} {inst.name}: {error}"
            ) from None

    def _as_written(self, inst: Instruction, operands: Sequence[Tree]) -> Tree:
        copy = inst.with_operands([_packed(x) for x in operands], at_bounds(inst.shape))
        self._add(copy, inst)
        return _tree(copy)

    def _resized(self, x: Padded, axis: int, size: Array) -> Padded:
        bound, sizes = x.array.dims[axis], {other: n for other, n in x.sizes.items() if other != axis}
        is_whole = isinstance(size.inst.op, ops.Constant) and size.inst.op.literal.array >= bound
        return Padded(x.array, sizes if is_whole else {**sizes, axis: self.size(size, bound)})

    def _nested(self, values: Sequence[Padded], axes: Axes) -> tuple["_Body", list[Padded]]:
        """A body that takes such values, and its parameters."""
        body = _Body([x.array.inst.shape for x in values] + [_SIZE] * len(axes), self._call_site)
        return body, _unflat(body.parameters, axes)

    def _flat_result(
        self, inst: Instruction, op: ops.Op, operands: Sequence[Instruction], axes: Axes
    ) -> Tree:
        made = build.make(op, *operands)
        self._add(made, inst)
        return _regrouped(inst.shape, iter(_unflat(build.unpack(made), axes)))

    def _loop(self, inst: Instruction, op: ops.Iteration, state: list[Padded]) -> Tree:
        """An axis of the state is dynamic if it is so at the start or after any iteration."""
        shapes, axes = Shape.tuple_of(x.shape for x in inst.operands), _dynamic_axes(state)
        while True:
            body, values = self._nested(state, axes)
            results = _leaves(body.call(op.body, _regrouped(shapes, iter(values))))
            if (grown := _dynamic_axes(results, axes)) == axes:
                break
            axes = grown
        test, values = self._nested(state, axes)
        holds = test.call(op.condition, _regrouped(shapes, iter(values))).array.inst
        loop = ops.Loop(
            test.with_root(op.condition.name, holds),
            body.returning(op.body.name, results, axes),
            op.trip_count if isinstance(op, ops.Loop) else None,
        )
        return self._flat_result(inst, loop, _flat(state, axes), axes)

    def _switch(self, inst: Instruction, op: ops.Branching, selector: Padded, operands: list[Tree]) -> Tree:
        given, shapes = _leaves(operands), Shape.tuple_of(x.shape for x in inst.operands[1:])
        axes, returned, traced = _dynamic_axes(given), Axes(), []
        for number, branch in enumerate(op.branches):
            body, values = self._nested(given, axes)
            arguments = _regrouped(shapes, iter(values))
            results = _leaves(
                body.call(branch, [arguments[number]] if isinstance(op, ops.Conditional) else arguments)
            )
            returned = _dynamic_axes(results, returned)
            traced.append((branch.name, body, results))
        switch = ops.Switch(tuple(body.returning(name, results, returned) for name, body, results in traced))
        return self._flat_result(inst, switch, [selector.array.inst, *_flat(given, axes)], returned)
