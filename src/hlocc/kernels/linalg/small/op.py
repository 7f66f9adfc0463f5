"""What the ops on small matrices share. They take and give a complex array as its two planes."""

from collections.abc import Sequence
from typing import ClassVar

from hlocc.fusion.per_example.ops import RoutineOp
from hlocc.fusion.per_example.team import LocalArray, Team
from hlocc.ir import Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, complex_, make, operands_of, pack, unpack
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.small.numbers import Matrix, matrices


@ops.abstract
class SmallOp(RoutineOp):
    """Its first `changed` matrices become its first results. Results that are integers come last."""

    planes: int
    changed: ClassVar[int] = 1

    def meaning(self, *operands: Array) -> list[Array]:
        """The results, from other ops."""
        raise NotImplementedError

    def multiply_adds(self, *dims: tuple[int, ...]) -> int:
        """About how many one matrix takes, given the dimensions of each operand's."""
        raise NotImplementedError

    def apply(self, team: Team, *arrays: Matrix) -> None:
        """`arrays` are the results, and then the operands that are only read."""
        raise NotImplementedError

    @property
    def updated(self) -> int:
        return self.changed * self.planes

    def run(self, team: Team, arrays: Sequence[LocalArray]) -> None:
        floats = [array for array in arrays if array.memory.dtype.is_float]
        integers = [array for array in arrays if not array.memory.dtype.is_float]
        self.apply(team, *matrices(floats, self.planes), *matrices(integers, 1))

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        require(self.planes in (1, 2) and len(operands) % self.planes == 0, "expected whole sets of planes")
        require(all(x.dtype in (dtypes.F32, dtypes.F64) for x in operands), "expected f32 or f64")
        return self._decomposed([Array(build.parameter(n, x)) for n, x in enumerate(operands)]).inst.shape

    def flops(self, inst: Instruction) -> int:
        first, operands = inst.operands[0], inst.operands[:: self.planes]
        each = self.multiply_adds(*(x.dims[first.shape.rank - 2 :] for x in operands))
        return 2 * self.planes**2 * each * first.shape.size // (first.dims[-1] * first.dims[-2])

    def decompose(self, inst: Instruction) -> Instruction:
        return self._decomposed(operands_of(inst)).inst

    def _decomposed(self, operands: list[Array]) -> Array:
        return pack(_split(self.meaning(*_joined(operands, self.planes))))


def call(op: type[SmallOp], *operands: Array, **attributes: bool) -> list[Array]:
    planes = 2 if operands[0].dtype.is_complex else 1
    return _joined(unpack(make(op(planes, **attributes), *_split(operands))), planes)


def _split(arrays: Sequence[Array]) -> list[Array]:
    return [plane for x in arrays for plane in ((x.real, x.imag) if x.dtype.is_complex else (x,))]


def _joined(arrays: list[Array], planes: int) -> list[Array]:
    if planes == 1:
        return arrays
    floats = [x for x in arrays if x.dtype.is_float]
    return [*map(complex_, floats[::2], floats[1::2]), *arrays[len(floats) :]]
