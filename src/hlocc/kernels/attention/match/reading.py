"""Reads an operand where it lies: one layer of a stack, the pages of a cache, or a quantized cache and its scales.

    k = gather(dynamic-slice(cache, layer), table) * gather(scales, table)

becomes loads of `layer`, `table`, `cache` and `scales`, so that `k` is never stored.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple

from hlocc.dsl.triton import supports
from hlocc.ir import DType, Instruction, dtypes, ops
from hlocc.ir.graph import Users
from hlocc.ir.match import splat_value
from hlocc.kernels.attention.match.layout import LAYOUT_OPS
from hlocc.kernels.attention.match.region import has_term
from hlocc.kernels.attention.match.terms import computed_as
from hlocc.kernels.fp8 import decoded_from
from hlocc.loops import index as ix
from hlocc.loops.elements import Coordinates, Elements, Guard
from hlocc.loops.index import Index
from hlocc.loops.scalar import Comparison

_UPDATES = ("dynamic-update-slice", "scatter")
_RESIDENT = ("parameter", "get-tuple-element", "constant", *_UPDATES)
_MIN_SIZE_RATIO = 8  # an array this much smaller than the operand, such as a table of pages, costs nothing
_MAX_NODES = 64
_MAX_DISTANCE = 24  # in ops


class Reach(NamedTuple):
    """What a read sees through, beside layout ops and dynamic slices."""

    gathers: bool = False
    arithmetic: bool = False
    products: bool = False  # the arithmetic may be on a dot's result, whose own kernel could do it too
    fp8: tuple[DType, ...] = ()  # the types that a load can widen


class Read(Elements):
    """The nodes of one element of `operand`, of which `root` is the last. `inputs` holds the arrays that they load."""

    def __init__(
        self, operand: Instruction, place: Index, stored: Container[Instruction], reach: Reach
    ) -> None:
        super().__init__(stored)
        self._operand, self._reach = operand, reach
        self._read: dict[tuple[Instruction, Index], int] = {}
        self._distance = 0
        self.root = self.element(operand, place)

    def at(self, inst: Instruction, coordinates: Coordinates, guard: Guard = None) -> int:
        return self.element(inst, ix.join(coordinates, inst.dims))

    def element(self, inst: Instruction, flat: Index, guard: Guard = None) -> int:
        if (inst, flat) not in self._read:
            self._distance += 1
            is_open = inst not in self.stored and self._distance < _MAX_DISTANCE
            node = self._from_operands(inst, flat) if is_open else None
            self._distance -= 1
            if node is None:
                buffer = self.inputs.setdefault(inst, len(self.inputs))
                node = self.node("load", inst.dtype, attr=buffer, index=flat)
            self._read[inst, flat] = node
        return self._read[inst, flat]

    def is_small(self, inst: Instruction) -> bool:
        return inst.shape.size * _MIN_SIZE_RATIO <= self._operand.shape.size

    def _from_operands(self, inst: Instruction, flat: Index) -> int | None:
        if (value := splat_value(inst)) is not None and supports("constant", inst.dtype):
            return self.constant(value, computed_as(inst.dtype))
        if inst.opcode == "reshape":
            return self.element(inst.operands[0], flat)
        if self._reach.fp8 and (codes := decoded_from(inst)) and codes.dtype in self._reach.fp8:
            return self.element(codes, flat)
        if has_term(inst) and (
            self._reach.arithmetic or (self.is_small(inst) and _is_index_arithmetic(inst))
        ):
            return self._arithmetic(inst, flat)
        if (at := ix.split_digits(flat, inst.dims)) is None:
            return None
        if isinstance(inst.op, ops.Concatenate):
            return self._piece(inst, inst.op.dimension, at)
        return self.compute(inst, at) if self._is_followed(inst) else None

    def _is_followed(self, inst: Instruction) -> bool:
        if inst.opcode == "gather" and not (self._reach.gathers and _has_long_slices(inst)):
            return False
        if inst.opcode in ("gather", "dynamic-slice"):
            return all(supports("minimum", start.dtype) for start in inst.operands[1:])
        return inst.opcode in LAYOUT_OPS or (inst.opcode == "iota" and inst.dtype is dtypes.S32)

    def _arithmetic(self, inst: Instruction, flat: Index) -> int:
        """Each step is rounded, so every kernel reads the same number."""
        args = [self.element(x, flat) for x in inst.operands]
        attr = Comparison(inst.op.direction) if isinstance(inst.op, ops.Compare) else None
        value = self.node(inst.opcode, computed_as(inst.dtype), *args, attr=attr)
        return self.node("round", inst.dtype, value) if inst.dtype in (dtypes.BF16, dtypes.F16) else value

    def _piece(self, inst: Instruction, axis: int, at: Coordinates) -> int | None:
        """The element, if it is always in the same operand of a concatenation, as one entry of a gather's index is."""
        position = at[axis]
        for x in inst.operands:
            if ix.is_within(position, x.dims[axis]) and position.offset >= 0:
                return self.at(x, [*at[:axis], position, *at[axis + 1 :]])
            position = position.plus(-x.dims[axis])
        return None


class Reader:
    """Chooses how far back the kernels that replace `dots` read. They never look behind what is in `stored`."""

    def __init__(self, users: Users, dots: Sequence[Instruction], stored: Container[Instruction]) -> None:
        self._users, self._dots, self._stored = users, dots, stored

    def read(self, operand: Instruction, place: Index, reach: Reach | None) -> Read:
        """With no `reach`, the operand itself is loaded."""
        if reach is None:
            return Read(operand, place, {operand}, Reach())
        if reach.arithmetic:
            read = Read(operand, place, self._stored, reach)
            sources = [x.opcode for x in read.inputs if not read.is_small(x)]
            spares_a_pass = reach.products and sources == ["dot"] and self._readers(operand) == 1
            if (spares_a_pass or all(x in _RESIDENT for x in sources)) and self._can_use(read):
                return read
        read = Read(operand, place, self._stored, Reach(reach.gathers))
        # An array that would be computed only for a slice of it must not be stored whole.
        if self._can_use(read) and not any(
            _is_fused(x) and x.shape.size > operand.shape.size for x in read.inputs
        ):
            return read
        return self.read(operand, place, None)

    def _readers(self, array: Instruction) -> int:
        return sum(self._readers(x) if x.opcode in LAYOUT_OPS else 1 for x in self._users.get(array, ()))

    def _can_use(self, read: Read) -> bool:
        is_short = len(read.nodes.items) <= _MAX_NODES
        return is_short and not any(self._is_overwritten(x) for x in read.inputs if not read.is_small(x))

    def _is_overwritten(self, array: Instruction) -> bool:
        """Whether it is updated in place before the kernels run, so that reading it would take a copy of it all."""
        updates = (x for x in self._users.get(array, ()) if x.opcode in _UPDATES and x.operands[0] is array)
        later = list(updates)
        seen = set(later)
        for inst in later:
            if inst in self._dots:
                return True
            fresh = [user for user in self._users.get(inst, ()) if user not in seen]
            later += fresh
            seen.update(fresh)
        return False


def _is_index_arithmetic(inst: Instruction) -> bool:
    return not any(x.dtype.is_float for x in (inst, *inst.operands))


def _has_long_slices(gather: Instruction) -> bool:
    return gather.operands[1].shape.size * _MIN_SIZE_RATIO <= gather.shape.size


def _is_fused(inst: Instruction) -> bool:
    """Whether it is computed in the kernel that uses it, unless something needs it in memory."""
    return inst.opcode not in _RESIDENT and (inst.op.is_elementwise or inst.op.is_movement)
