"""Random numbers."""

import typing

from hlocc.ir import dtypes
from hlocc.ir.ops.base import Op, Shapes, define
from hlocc.ir.ops.rules import require
from hlocc.ir.shape import Shape

FIRST_RANDOM_STATE = 0x7012395  # as in XLA


@define("rng-bit-generator", 1)
class RngBitGenerator(Op):
    algorithm: typing.Literal["default", "three_fry", "philox"] = "default"

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require(operands[0].rank == 1, "the state must be a vector")
        require(len(declared.elements) == 2, "the result must be the new state and the random bits")
        return Shape.tuple_of([operands[0], declared.elements[1]])


@define("rng", 2)
class Rng(Op):
    distribution: typing.Literal["uniform", "normal"]
    is_effectful = True

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        require(operands[0] == operands[1] and not operands[0].dims, "the bounds must be scalars of one type")
        return Shape(operands[0].dtype, declared.dims)


@define("rng-get-and-update-state", 0, core=True)
class RngGetAndUpdateState(Op):
    """Gives a 128-bit counter, and adds `delta` to it. The counter lasts from run to run."""

    delta: int
    is_effectful = True

    def infer(self, operands: Shapes, declared: Shape) -> Shape:
        return Shape(dtypes.U64, (2,))
