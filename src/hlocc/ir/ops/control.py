"""Tuples, calls, control flow and barriers. `inline` leaves only the core ones."""

from hlocc.errors import InvalidProgramError
from hlocc.ir import dtypes
from hlocc.ir.graph import Computation
from hlocc.ir.ops.base import ANY_NUMBER, ONE_OR_MORE, Effectful, Op, Shapes, abstract, define
from hlocc.ir.ops.rules import require, result_of
from hlocc.ir.shape import Shape


class Structural(Op):
    takes_tuples = True


@define("tuple", ANY_NUMBER, core=True)
class Tuple(Structural):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape.tuple_of(operands)


@define("get-tuple-element", 1, core=True)
class GetTupleElement(Structural):
    index: int

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        if not 0 <= self.index < len(operands[0].elements):
            raise InvalidProgramError(f"{operands[0]} has no element {self.index}")
        return operands[0].elements[self.index]


@define("copy", 1)
class Copy(Structural):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return operands[0]


@define("opt-barrier", 1)
class OptBarrier(Structural):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return operands[0]


@define("barrier", ANY_NUMBER, core=True)
class Barrier(Structural):
    """`opt-barrier` with one operand for each array. No pass looks through it, and its users wait for them all."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape.tuple_of(operands)


@define("after-all", ANY_NUMBER, core=True)
class AfterAll(Structural):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape(dtypes.TOKEN)


@define("call", ANY_NUMBER)
class Call(Structural):
    to_apply: Computation

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return result_of(self.to_apply, operands)


@define("custom-call", ANY_NUMBER, core=True)
class CustomCall(Structural, Effectful):
    target: str
    backend_config: str = ""  # JSON where the input gives a dictionary
    to_apply: Computation | None = None  # the first called computation
    sharding_rule: str = ""  # in Shardy's syntax, until the module is partitioned

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return declared


@abstract
class Iteration(Structural):
    condition: Computation
    body: Computation

    def _state(self, operands: Shapes, state: Shape) -> Shape:
        require(result_of(self.condition, operands) == Shape(dtypes.PRED), "the condition must return a pred")
        require(result_of(self.body, operands) == state, "the body must return the type of the loop's state")
        return state


@define("while", 1)
class While(Iteration):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return self._state(operands, operands[0])


@define("loop", ANY_NUMBER, core=True)
class Loop(Iteration, Effectful):
    """`while` with one operand and one parameter for each piece of state. The body returns a tuple."""

    trip_count: int | None = None  # if it is known, the condition means nothing

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return self._state(operands, Shape.tuple_of(operands))


@abstract
class Branching(Structural):
    """A pred picks the first of two branches when true. An index out of range picks the last."""

    branches: tuple[Computation, ...]

    def _result(self, selector: Shape, results: Shapes) -> Shape:
        require(
            selector == Shape(dtypes.S32) or (selector == Shape(dtypes.PRED) and len(results) == 2),
            "the branch index must be an s32 scalar, or a pred with two branches",
        )
        require(len(set(results)) == 1, "all branches must return the same type")
        return results[0]


@define("conditional", ONE_OR_MORE)
class Conditional(Branching):
    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require(len(operands) == len(self.branches) + 1, "expected one operand for each branch")
        return self._result(operands[0], [result_of(b, [x]) for b, x in zip(self.branches, operands[1:])])


@define("switch", ONE_OR_MORE, core=True)
class Switch(Branching, Effectful):
    """`conditional` where every branch takes all the operands after the first."""

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return self._result(operands[0], [result_of(branch, operands[1:]) for branch in self.branches])
