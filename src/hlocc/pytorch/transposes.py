"""Moves transposes towards the results, so that work is done in the order that the data has in memory.

The IR has no layouts, so a channels-last tensor is `transpose(stored)`. Without this, the values between two
convolutions would be stored channels-first. With it, `relu(transpose(x))` is `transpose(relu(x))`, and that
transpose cancels the one before the next convolution.
"""

from collections import Counter
from dataclasses import replace
from typing import TypeVar

from hlocc.ir import Computation, Instruction, Shape, build, ops
from hlocc.ir.shape import inverse

Order = tuple[int, ...]
T = TypeVar("T")

_SINKABLE = (ops.Elementwise, ops.Slice, ops.Pad, ops.Concatenate, ops.Reverse, ops.Reduce, ops.ReduceWindow)


def sink_transposes(computation: Computation) -> Computation:
    sinker, new = _Sinker(), {parameter: parameter for parameter in computation.parameters}
    for inst in computation.instructions:
        if inst not in new:
            new[inst] = sinker.visit(inst.with_operands([new[x] for x in inst.operands]))
    return Computation.of(computation.name, computation.parameters, new[computation.root])


def _permuted(items: tuple[T, ...], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def _named_like(original: Instruction, inst: Instruction) -> Instruction:
    inst.name, inst.location = inst.name or original.name, inst.location or original.location
    return inst


class _Sinker:
    def __init__(self) -> None:
        self._orderless: set[Instruction] = set()  # made of broadcasts and iotas, so as cheap in any order
        self._moved: dict[tuple[Instruction, Order], Instruction] = {}

    def visit(self, inst: Instruction) -> Instruction:
        if isinstance(inst.op, ops.Transpose):
            return self._transposed(inst.operands[0], inst.op.dimensions)
        arrays = [x for x in inst.operands if x.dims and x not in self._orderless]
        if isinstance(inst.op, ops.Broadcast | ops.Iota) or (inst.op.is_elementwise and not arrays):
            self._orderless.add(inst)
        if not isinstance(inst.op, _SINKABLE) or inst.shape.is_tuple:
            return inst
        votes = Counter(x.op.dimensions for x in arrays if isinstance(x.op, ops.Transpose))
        for order, count in votes.most_common(1):
            if 2 * count >= len(arrays):
                return _named_like(inst, self._sunk(inst, order))
        return inst

    def _sunk(self, inst: Instruction, order: Order) -> Instruction:
        """`inst`, computed before the transpose `order`."""
        back, op = inverse(order), inst.op
        match op:
            case ops.Slice(starts, limits, strides):
                op = ops.Slice(*(_permuted(part, back) for part in (starts, limits, strides)))
            case ops.Pad(low, high, interior):
                op = ops.Pad(*(_permuted(part, back) for part in (low, high, interior)))
            case ops.Concatenate(axis):
                op = ops.Concatenate(order[axis])
            case ops.Reverse(axes):
                op = ops.Reverse(tuple(sorted(order[axis] for axis in axes)))
            case ops.ReduceWindow(window):
                op = replace(op, window=_permuted(window, back))
            case ops.Reduce(axes):
                op = replace(op, dimensions=tuple(sorted(order[axis] for axis in axes)))
                kept = [stored for axis, stored in enumerate(order) if axis not in axes]
                order = tuple(sorted(kept).index(stored) for stored in kept)
        operands = [self._transposed(x, back) if x.dims else x for x in inst.operands]
        return build.transpose(_named_like(inst, build.make(op, *operands, shape=inst.shape)), order)

    def _transposed(self, x: Instruction, order: Order) -> Instruction:
        if (x, order) not in self._moved:
            self._moved[x, order] = moved = _named_like(x, self._transpose(x, order))
            if x in self._orderless:
                self._orderless.add(moved)
        return self._moved[x, order]

    def _transpose(self, x: Instruction, order: Order) -> Instruction:
        shape = Shape(x.dtype, _permuted(x.dims, order))
        match x.op:
            case ops.Transpose(first):
                return build.transpose(x.operands[0], _permuted(first, order))
            case ops.Iota(axis):
                return build.iota(shape, order.index(axis))
            case ops.Broadcast(axes):
                places = [order.index(axis) for axis in axes]
                source = self._transposed(x.operands[0], inverse(places))
                return build.broadcast(source, shape.dims, sorted(places))
        if x in self._orderless and x.dims:
            return x.with_operands([self._transposed(operand, order) for operand in x.operands], shape)
        return build.transpose(x, order)
