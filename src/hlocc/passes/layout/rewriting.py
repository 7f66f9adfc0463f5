"""Rebuilds each op on arrays as they lie in memory. Where two layouts meet, a transpose remains."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import TypeVar

from hlocc.ir import Computation, Instruction, Shape, build, ops
from hlocc.ir.attributes import ConvDims
from hlocc.ir.graph import post_order
from hlocc.passes.layout.assignment import Layouts
from hlocc.passes.layout.order import (
    ROW_MAJOR,
    Layout,
    Piece,
    from_axes,
    from_pieces,
    restored,
    stored,
    to_axes,
    to_pieces,
)
from hlocc.passes.layout.ties import AXISWISE, AxisOrders, keeps_positions, largest_array, ties_of

Item = TypeVar("Item")


def with_layouts(entry: Computation, layouts: Layouts, best_orders: AxisOrders) -> Computation:
    return _Rewriter(layouts, best_orders).computation(entry)


class _Rewriter:
    def __init__(self, layouts: Layouts, best_orders: AxisOrders) -> None:
        self._layouts, self._best_orders = layouts, best_orders
        # Each value's new array, and its order.
        self._made: dict[Instruction, tuple[Instruction, Layout]] = {}
        self._states: dict[Instruction, list[Layout]] = {}  # of loops and barriers

    def computation(
        self, computation: Computation, given: Sequence[Layout] = (), *, is_body: bool = False
    ) -> Computation:
        """Its parameters get the `given` layouts, and so do the results of a loop's body."""
        for x, layout in zip(computation.parameters, given or repeat(ROW_MAJOR)):
            self._made[x] = x.with_operands((), stored(x, layout).shape), layout
        for inst in computation.instructions:
            if inst.opcode != "parameter":
                self._made[inst] = self._rebuilt(inst)
        parameters = [self._made[x][0] for x in computation.parameters]
        root = self._get(computation.root)
        if is_body:
            state = zip(computation.results, given, parameters)
            root = build.pack([self._get(x, layout, parameter.dims) for x, layout, parameter in state])
        instructions = post_order([*(self._made[x][0] for x in computation.instructions), root])
        return Computation(computation.name, parameters, root, instructions)

    def _get(
        self, x: Instruction, layout: Layout = ROW_MAJOR, dims: Sequence[int] | None = None
    ) -> Instruction:
        """A value's array in some layout, with `dims` or else the value's own."""
        array, own = self._made[x]
        if x.shape.is_tuple:
            return array
        if own != layout:
            array = stored(restored(array, own, x.dims), layout)
        return build.reshape(array, x.dims if dims is None else dims)

    def _in_order(self, x: Instruction, order: Sequence[int]) -> Instruction:
        return self._get(x, from_axes(order, x.dims), _permuted(x.dims, order)) if x.dims else self._get(x)

    def _rebuilt(self, inst: Instruction) -> tuple[Instruction, Layout]:
        op, layout = inst.op, self._layouts.get(inst, ROW_MAJOR)
        if isinstance(op, ops.Loop | ops.Barrier):
            return self._carrying(inst), ROW_MAJOR
        if isinstance(op, ops.GetTupleElement) and (whole := inst.operands[0]) in self._states:
            return _like(inst, build.element(self._get(whole), op.index)), self._states[whole][op.index]
        if isinstance(op, ops.Switch):
            switch = inst.with_operands([self._get(x) for x in inst.operands])
            switch.op = replace(op, branches=tuple(map(self.computation, op.branches)))
            return switch, ROW_MAJOR
        if any(x in self._layouts for x in (inst, *inst.operands)):
            if isinstance(op, ops.Convolution):
                return self._convolution(inst)
            if ties_of(inst) is not None and (found := self._in_layout(inst, layout)):
                return found
        return inst.with_operands([self._get(x) for x in inst.operands]), ROW_MAJOR

    def _in_layout(self, inst: Instruction, layout: Layout) -> tuple[Instruction, Layout] | None:
        op = inst.op
        if inst.opcode == "reshape":
            return self._made[inst.operands[0]]
        if keeps_positions(inst):
            dims = [digit.size for digit in layout] or inst.dims
            operands = [self._get(x, layout, dims) if x.dims else self._get(x) for x in inst.operands]
            return inst.with_operands(operands, Shape(inst.dtype, tuple(dims))), layout
        if isinstance(op, ops.Transpose):
            (x,), (array, own) = inst.operands, self._made[inst.operands[0]]
            pieces = to_pieces(own, x.dims)
            moved = [piece._replace(axis=op.dimensions.index(piece.axis)) for piece in pieces or ()]
            return None if pieces is None else (array, from_pieces(moved, inst.dims))
        if isinstance(op, ops.Broadcast) and (pieces := to_pieces(layout, inst.dims)):
            return _like(inst, self._broadcast(inst, pieces)), layout
        if isinstance(op, ops.Reduce):
            return self._reduce(inst)
        if isinstance(op, ops.Iota) and (order := self._axis_order(inst)):
            shape = Shape(inst.dtype, _permuted(inst.dims, order))
            return _like(inst, build.iota(shape, order.index(op.iota_dimension))), layout
        if isinstance(op, AXISWISE) and (order := self._axis_order(largest_array(inst))):
            operands = [self._in_order(x, order) for x in inst.operands]
            return _like(inst, _along_other_axes(op, operands, order)), from_axes(order, inst.dims)
        return None

    def _axis_order(self, x: Instruction) -> list[int] | None:
        return to_axes(self._layouts.get(x, ROW_MAJOR), x.dims)

    def _broadcast(self, inst: Instruction, pieces: list[Piece]) -> Instruction:
        (x,), places = inst.operands, inst.op_as(ops.Broadcast).dimensions
        axes = {axis: n for n, axis in enumerate(places) if x.dims[n] > 1}
        own = {
            n: piece._replace(axis=axes[piece.axis]) for n, piece in enumerate(pieces) if piece.axis in axes
        }
        array = self._get(x, from_pieces(own.values(), x.dims), [piece.size for piece in own.values()])
        return build.broadcast(array, [piece.size for piece in pieces], list(own))

    def _reduce(self, inst: Instruction) -> tuple[Instruction, Layout] | None:
        (x, init), op = inst.operands, inst.op_as(ops.Reduce)
        layout = self._layouts.get(x, ROW_MAJOR)
        if (pieces := to_pieces(layout, x.dims)) is None:
            return None
        axes = tuple(n for n, piece in enumerate(pieces) if piece.axis in op.dimensions)
        array = self._get(x, layout, [piece.size for piece in pieces])
        kept = [
            piece._replace(axis=piece.axis - sum(axis < piece.axis for axis in op.dimensions))
            for piece in pieces
            if piece.axis not in op.dimensions
        ]
        total = build.make(replace(op, dimensions=axes), array, self._get(init))
        return _like(inst, total), from_pieces(kept, inst.dims)

    def _convolution(self, inst: Instruction) -> tuple[Instruction, Layout]:
        """Its labels name the axes in their new places, so that it needs no transposes."""
        op, orders = inst.op_as(ops.Convolution), self._best_orders(inst)
        labels = op.dim_labels
        groups = (labels[:3], labels[3:6], labels[6:])
        places = [
            (order.index(first), order.index(second), tuple(map(order.index, spatial)))
            for (first, second, spatial), order in zip(groups, orders)
        ]
        operands = [self._in_order(x, order) for x, order in zip(inst.operands, orders)]
        relabelled = replace(op, dim_labels=ConvDims(*places[0], *places[1], *places[2]))
        shape = Shape(inst.dtype, _permuted(inst.dims, orders[-1]))
        return _like(inst, Instruction(relabelled, shape, operands)), from_axes(orders[-1], inst.dims)

    def _carrying(self, inst: Instruction) -> Instruction:
        """A loop or a barrier, whose operands keep their layouts through it."""
        op = inst.op
        state = op.body.parameters if isinstance(op, ops.Loop) else inst.operands
        self._states[inst] = given = [self._layouts.get(x, ROW_MAJOR) for x in state]
        operands = [self._get(x, layout, stored(x, layout).dims) for x, layout in zip(inst.operands, given)]
        if isinstance(op, ops.Loop):
            body = self.computation(op.body, given, is_body=True)
            op = replace(op, condition=self.computation(op.condition, given), body=body)
        return _like(inst, build.make(op, *operands))


def _permuted(items: Sequence[Item], order: Sequence[int]) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


def _like(original: Instruction, new: Instruction) -> Instruction:
    if new.location is None:
        new.name, new.location = original.name, original.location
    return new


def _along_other_axes(op: ops.Op, operands: list[Instruction], order: list[int]) -> Instruction:
    """An op that is `AXISWISE`, on arrays whose axes are in this order."""
    match op:
        case ops.Slice():
            op = ops.Slice(*(_permuted(each, order) for each in (op.starts, op.limits, op.strides)))
        case ops.Pad():
            op = ops.Pad(*(_permuted(each, order) for each in (op.low, op.high, op.interior)))
        case ops.Reverse():
            op = ops.Reverse(tuple(sorted(map(order.index, op.dimensions))))
        case ops.Concatenate():
            op = ops.Concatenate(order.index(op.dimension))
        case ops.ReduceWindow():
            op = replace(op, window=_permuted(op.window, order))
        case ops.DynamicSlice():
            op = ops.DynamicSlice(_permuted(op.sizes, order))
    if isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice):
        operands[-len(order) :] = _permuted(operands[-len(order) :], order)
    return build.make(op, *operands)
