"""The methods that call LAPACK, for large matrices on the CPU."""

from hlocc.ir import Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, make, operands_of, pack, unpack, where
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.matrices import (
    columns_of,
    deinterleaved,
    finite_part,
    interleaved,
    nan_unless,
    rows_of,
)
from hlocc.passes.context import Context
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor

_MIN_SIZE = 33
# By NumPy's name: the op, and the place among its results of each of the routine's.
_ROUTINES: dict[str, tuple[ops.Op, tuple[int, ...]]] = {
    "eigh_lo": (ops.Eigh(lower=True), (1, 0)),
    "svd": (ops.Svd("none"), (0,)),
    "svd_s": (ops.Svd("reduced"), (1, 0, 2)),
    "svd_f": (ops.Svd("complete"), (1, 0, 2)),
}


def eigh(op: ops.Eigh, context: Context, a: Array) -> list[Array] | None:
    return _call("eigh_lo", context, where(rows_of(a) >= columns_of(a), a if op.lower else a.conj().mT, 0))


def svd(op: ops.Svd, context: Context, a: Array) -> list[Array] | None:
    return _call(next(name for name, (own, _) in _ROUTINES.items() if own == op), context, a)


def _call(routine: str, context: Context, a: Array) -> list[Array] | None:
    if context.target.is_gpu or not context.options.libraries or min(a.dims[-2:]) < _MIN_SIZE:
        return None
    a, is_finite = finite_part(a)
    results = unpack(make(LapackCall(routine, a.dtype.is_complex), interleaved(a)))
    return [nan_unless(is_finite, deinterleaved(x) if x.rank > a.rank else x) for x in results]


@ops.define("lapack-call", 1)
class LapackCall(ops.InternalOp):
    """The op of a routine, on finite matrices. A complex number is a last axis of two."""

    routine: str
    is_complex: bool

    def plain_shapes(self, stored: Shape) -> list[Shape]:
        """Those of the matrices and of the results, with complex types."""
        a = _complex_shape(stored) if self.is_complex else stored
        return [a, *_ROUTINES[self.routine][0].infer([a], a).leaves()]

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        require(self.routine in _ROUTINES, f"there is no routine {self.routine}")
        [a] = operands
        results = self.plain_shapes(a)[1:]
        return Shape.tuple_of(Shape(a.dtype, (*x.dims, 2)) if x.dtype.is_complex else x for x in results)

    def decompose(self, inst: Instruction) -> Instruction:
        [a] = operands_of(inst)
        results = unpack(make(_ROUTINES[self.routine][0], deinterleaved(a) if self.is_complex else a))
        return pack([interleaved(x) for x in results]).inst


def _complex_shape(stored: Shape) -> Shape:
    return Shape(dtypes.C64 if stored.dtype is dtypes.F32 else dtypes.C128, stored.dims[:-1])


def lower_lapack_call(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(LapackCall)
    (a, *results), places = op.plain_shapes(inst.operands[0].shape), _ROUTINES[op.routine][1]
    arrays = [(x.dtype.name, x.dims) for x in (a, *(results[place] for place in places))]
    b.call("lapack", {"routine": op.routine, "arrays": arrays}, operands, [b.results[i] for i in places])
    return b.results
