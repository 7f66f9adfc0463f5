"""The op that holds a region, and the ops that a team runs by code of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from hlocc.dsl import apply_function, select
from hlocc.fusion.per_example.team import LocalArray, Team
from hlocc.ir import Computation, Instruction, Shape, ops
from hlocc.ir.ops.base import ANY_NUMBER
from hlocc.ir.ops.rules import require
from hlocc.ir.rewrite import instantiate
from hlocc.loops.elements import scalar_function
from hlocc.loops.scalar import Function


@ops.define("per-example", ANY_NUMBER)
class PerExample(ops.InternalOp):
    """Runs `body`, which falls into `batch` independent examples, as one kernel.

    In a loop that runs while any example wants to, each may stop as soon as it does not.
    """

    body: Computation
    batch: int
    is_sealed = True

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        require(list(operands) == [x.shape for x in self.body.parameters], "the operands do not fit the body")
        require(self.batch > 0, "expected at least one example")
        return self.body.root.shape

    def flops(self, inst: Instruction) -> int:
        return sum(x.op.flops(x) for x in self.body.instructions)

    def decompose(self, inst: Instruction) -> Instruction:
        return instantiate(self.body, inst.operands)


class Routine(Protocol):
    """An algorithm on the last axes of some arrays. Their other axes are a batch."""

    @property
    def rank(self) -> int:
        """How many axes of the first operand it works on."""

    @property
    def updated(self) -> int:
        """How many operands, from the first on, it changes in place into its first results."""

    def run(self, team: Team, arrays: Sequence[LocalArray]) -> None:
        """`arrays` are its results, and then the operands that it only reads."""


class RoutineOp(ops.InternalOp):
    """An op on a batch of small matrices that is its own `Routine`. Its result is a tuple."""

    rank = 2

    @property
    def updated(self) -> int:
        raise NotImplementedError

    def run(self, team: Team, arrays: Sequence[LocalArray]) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Callable[..., ops.Op], tuple[()]]:  # type: ignore[override]
        """Names the class, since a worker has not imported the module that defines it."""
        return partial(type(self), **vars(self)), ()


@dataclass(frozen=True)
class OddEvenSort:
    """A stable sort: as many rounds as there are elements, each of which compares neighbours."""

    is_before: Function
    updated: int
    rank: int = 1

    def run(self, team: Team, arrays: Sequence[LocalArray]) -> None:
        [length] = arrays[0].dims
        for round_ in team.steps(length):
            for pair in team.each(0, (length - round_ % 2) // 2):
                place = 2 * pair + round_ % 2
                pairs = [(array[place], array[place + 1]) for array in arrays]
                [swaps] = apply_function(self.is_before, [x for pair in pairs for x in reversed(pair)])
                for array, (left, right) in zip(arrays, pairs):
                    array[place], array[place + 1] = select(swaps, right, left), select(swaps, left, right)
            team.sync()


def is_routine(inst: Instruction) -> bool:
    op = inst.op
    return isinstance(op, RoutineOp) or (
        isinstance(op, ops.Sort) and op.dimension == inst.operands[0].shape.rank - 1
    )


def routine_of(inst: Instruction) -> Routine:
    if isinstance(inst.op, RoutineOp):
        return inst.op
    return OddEvenSort(scalar_function(inst.op_as(ops.Sort).to_apply), len(inst.operands))


def batch_dims(inst: Instruction) -> tuple[int, ...]:
    """The dimensions that a routine does not work on."""
    return inst.operands[0].dims[: -inst.op.rank if isinstance(inst.op, RoutineOp) else -1]
