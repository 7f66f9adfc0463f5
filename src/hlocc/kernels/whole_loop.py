"""What the families whose kernels take many steps of a loop share: their ops' form, and the nodes of one step."""

from collections.abc import Mapping, Sequence

import numpy as np

from hlocc.fusion.cost import has_index_map
from hlocc.interpreter import evaluate
from hlocc.ir import Computation, Instruction, Module, Shape, build, ops
from hlocc.ir.dtypes import S32, S64
from hlocc.ir.loop_state import changing_state, keeping_invariants
from hlocc.ir.ops.base import abstract
from hlocc.ir.rewrite import instantiate
from hlocc.loops import index as ix
from hlocc.loops.elements import Coordinates, Elements, Guard
from hlocc.passes.rounding import mark_rounded_values
from hlocc.plan.steps import Tensor

MAX_INSTRUCTIONS = 600  # of a body
MAX_ELEMENTS = 1 << 30  # of an array, so that indices have 32 bits
_MAX_INDEX_SIZE, _MAX_INDEX_DEPTH = 8, 4
_MAX_DEPTH = 100  # of the recursion through operands


class Unfit(Exception):
    """The loop does not have the form that the kernel needs."""


@abstract
class WholeLoop(ops.InternalOp):
    """Runs `body` for a number of trips. The state that `unset` numbers is only written, and has no operand."""

    is_sealed = True

    body: Computation
    trips: int
    unset: tuple[int, ...]

    @property
    def given(self) -> list[int]:
        """The numbers in the state of the first operands."""
        return [n for n in range(len(self.body.parameters)) if n not in self.unset]

    def decompose(self, inst: Instruction) -> Instruction:
        starts = dict(zip(self.given, inst.operands))
        zeros = (build.full(x.shape, 0) for x in self.body.parameters)
        return counted_loop(self.body, self.trips, [starts.get(n, zero) for n, zero in enumerate(zeros)])

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        return self.body.root.shape

    def flops(self, inst: Instruction) -> int:
        return self.trips * sum(x.op.flops(x) for x in self.body.instructions)


def counted_loop(body: Computation, trips: int, starts: Sequence[Instruction]) -> Instruction:
    """Returns a plain loop over a copy of `body`."""
    shapes = [x.shape for x in starts]
    always = build.trace("condition", shapes, lambda *_: build.constant(True))
    copy = build.trace(body.name, shapes, lambda *xs: instantiate(body, xs))
    return build.make(ops.Loop(always, copy, trips), *starts)


def sealed_copy(loop: Instruction) -> Computation:
    """Returns a loop's body with its known indices as constants, and its roundings marked as fusion would."""
    body = loop.op_as(ops.Loop).body
    changing = changing_state(body)

    def step(*state: Instruction) -> Instruction:
        known = [x if n in changing else _as_literal(loop.operands[n]) or x for n, x in enumerate(state)]
        return build.pack(keeping_invariants(body, state, build.unpack(instantiate(body, known))))

    copy = build.trace(body.name, [x.shape for x in body.parameters], step)
    mark_rounded_values(Module(copy.name, copy))
    return copy


def _as_literal(x: Instruction, depth: int = _MAX_INDEX_DEPTH) -> Instruction | None:
    """Evaluates an index vector that follows from constants, as autodiff hands them on to a backward loop."""
    if x.dtype not in (S32, S64) or x.shape.is_tuple or x.shape.size > _MAX_INDEX_SIZE or not depth:
        return None
    if x.opcode == "constant":
        return build.constant(x.op_as(ops.Constant).literal.array)
    operands = [_as_literal(operand, depth - 1) for operand in x.operands] if x.op.is_movement else [None]
    values = [operand.op_as(ops.Constant).literal.array for operand in operands if operand]
    return build.constant(np.array(evaluate(x, values))) if len(values) == len(operands) else None


def is_plain(inst: Instruction) -> bool:
    """Whether its elements can be computed one at a time."""
    if inst.opcode == "tuple":
        return True
    is_given = inst.opcode in ("parameter", "constant")
    return (is_given or has_index_map(inst)) and 0 < inst.shape.size <= MAX_ELEMENTS


def tensor_of(x: Instruction, operands: Mapping[int, Tensor]) -> Tensor:
    """Returns the memory of a body's constant, or of its parameter among the `operands` by number."""
    if isinstance(x.op, ops.Constant):
        return Tensor(x.shape, x, x.op.literal)
    return operands[x.op_as(ops.Parameter).number]


class StepElements(Elements):
    """Builds nodes of one step. A parameter is loaded, unless `special` knows the element."""

    def __init__(self, body: Computation, max_nodes: int) -> None:
        tables = [x for x in body.instructions if x.opcode == "constant" and x.shape.size > 1]
        super().__init__({*body.parameters, *tables})
        self.body, self._max_nodes, self._depth = body, max_nodes, 0

    def special(self, inst: Instruction, coordinates: Coordinates) -> int | None:
        raise NotImplementedError

    def at(self, inst: Instruction, coordinates: Coordinates, guard: Guard = None) -> int:
        if self._depth > _MAX_DEPTH or len(self.nodes.items) > self._max_nodes:
            raise Unfit
        if (
            isinstance(inst.op, ops.Constant)
            and ix.is_within(flat := ix.join(coordinates, inst.dims), inst.shape.size)
            and not flat.terms
        ):
            return self.constant(inst.op.literal.array.reshape(-1)[flat.offset], inst.dtype)
        self._depth += 1
        number = self.special(inst, coordinates)
        number = super().at(inst, coordinates, guard) if number is None else number
        self._depth -= 1
        return number
