"""Constant folding, within a budget of work.

    add(broadcast(1), broadcast(2))   becomes   broadcast(3)
    transpose(constant)               becomes   a constant
    compare(iota, iota)               stays: a kernel computes it for less than reading it would cost

A value is replaced only if the constant is a single element, saves a kernel and is small, or is no larger
than a constant that it came from. Nothing larger is evaluated on the way.
"""

import math
from typing import Any

import numpy as np

from hlocc.interpreter import evaluate
from hlocc.ir import Instruction, Module, build, ops
from hlocc.ir.rewrite import rewrite_module
from hlocc.passes.context import Context

_SMALL = 4096  # elements that any value may have
_BUDGET = 1 << 25  # element operations in one module: some tenths of a second
_PYTHON_STEP = 1 << 12  # what one call to NumPy costs, in element operations
_SLOW_ELEMENT = 32  # what an element of `erf` costs
_OWN_KERNEL = frozenset(["reduce", "dot", "scatter", "sort", "scan", "topk", "get-tuple-element"])


def fold_constants(module: Module, context: Context) -> None:
    rewrite_module(module, _Folder().fold)


def _splat(inst: Instruction) -> np.ndarray | None:
    """Returns the scalar that every element of `inst` is, if its form shows that."""
    if inst.opcode == "broadcast":
        inst = inst.operands[0]
    return inst.op_as(ops.Constant).literal.array if inst.opcode == "constant" and not inst.dims else None


def _is_uniform(array: np.ndarray) -> bool:
    elements = array.reshape(-1, 1).view(np.uint8)
    return bool((elements[-1] == elements[0]).all() and (elements == elements[0]).all())


def _filled(inst: Instruction, scalar: np.ndarray) -> Instruction:
    return build.broadcast(build.constant(scalar), inst.dims, ())


def _work(inst: Instruction) -> int:
    elements = max(leaf.size for x in (inst, *inst.operands) for leaf in x.shape.leaves())
    if inst.opcode == "dot":
        return inst.shape.size * math.prod(
            inst.operands[0].dims[a] for a in inst.op_as(ops.Dot).lhs_contracting_dims
        )
    if inst.opcode == "scatter":  # at worst, every update goes to one place
        return elements + inst.operands[-1].shape.size * _PYTHON_STEP
    if inst.opcode in _OWN_KERNEL and inst.opcode != "get-tuple-element":
        steps = elements.bit_length() ** (2 if inst.opcode == "sort" else 1)
        return steps * (elements + _PYTHON_STEP * sum(len(c.instructions) for c in inst.called()))
    return elements * (_SLOW_ELEMENT if inst.opcode == "erf" else 1)


class _Folder:
    def __init__(self) -> None:
        # Values that need no argument, each with the bytes of the largest array constant that it depends on.
        self.known: dict[Instruction, int] = {}
        self.values: dict[Instruction, Any] = {}
        self.budget = _BUDGET

    def fold(self, inst: Instruction) -> Instruction | None:
        opcode = inst.opcode
        if opcode == "constant":
            return self._constant(inst)
        if inst.operands and inst.operands[0] not in self.known and inst.operands[0].opcode != "broadcast":
            return None  # as nearly all are, it is neither known nor made of splats
        is_fusible = inst.op.is_elementwise or inst.op.is_movement or opcode in ("iota", "bitcast-convert")
        if not (is_fusible or opcode in _OWN_KERNEL):
            return None
        # Earlier passes have left these types only where kernels can move them.
        is_storable = not (inst.dtype.is_narrow or inst.dtype.is_complex or inst.shape.is_tuple)
        if is_storable and (splat := self._of_splats(inst)):
            return splat
        if not all(operand in self.known for operand in inst.operands):
            return None
        source_bytes = max((self.known[operand] for operand in inst.operands), default=0)
        size = max(leaf.size for leaf in inst.shape.leaves())
        if size > _SMALL and (opcode == "broadcast" or inst.shape.nbytes > source_bytes):
            return None
        self.known[inst] = source_bytes
        pays = size == 1 or opcode in _OWN_KERNEL or 0 < inst.shape.nbytes <= source_bytes
        if not (is_storable and pays) or opcode == "broadcast":
            return None
        value = self._value(inst)
        return None if value is None else build.constant(np.array(value))

    def _constant(self, inst: Instruction) -> Instruction | None:
        array = inst.op_as(ops.Constant).literal.array
        if (
            inst.dims
            and array.size
            and not (inst.dtype.is_narrow or inst.dtype.is_complex)
            and _is_uniform(array)
        ):
            return _filled(inst, array.reshape(-1)[0, ...].copy())
        self.known[inst] = array.nbytes if inst.dims else 0
        self.values[inst] = array
        return None

    def _of_splats(self, inst: Instruction) -> Instruction | None:
        """Folds an op on splats of any size, by evaluating it on their scalars."""
        scalar = _splat(inst.operands[0]) if inst.operands else None
        if scalar is None:
            return None
        if inst.op.is_layout or inst.opcode in ("dynamic-slice", "gather"):
            is_plain = inst.opcode == "broadcast" and inst.operands[0].opcode == "constant"
            return None if is_plain else _filled(inst, scalar)
        scalars = [_splat(operand) for operand in inst.operands]
        if not inst.op.is_elementwise or any(each is None for each in scalars):
            return None
        return _filled(inst, evaluate(inst, scalars))

    def _value(self, wanted: Instruction) -> Any:
        """Evaluates a known value and what it needs, or returns None if the budget does not allow it."""
        stack = [wanted]
        while stack:
            inst = stack[-1]
            missing = [operand for operand in inst.operands if operand not in self.values]
            if inst in self.values:
                stack.pop()
            elif _work(inst) > self.budget or not all(operand in self.known for operand in missing):
                for abandoned in stack:
                    self.known.pop(abandoned, None)
                return None
            elif missing:
                stack.append(missing[0])
            else:
                self.budget -= _work(inst)
                self.values[inst] = evaluate(inst, [self.values[operand] for operand in inst.operands])
        return self.values[wanted]
