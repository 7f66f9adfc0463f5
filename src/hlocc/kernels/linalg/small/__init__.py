"""The methods for small matrices. Each matrix gets a team of threads or a lane, in a per-example kernel."""

from math import prod

from hlocc.fusion.per_example.kernel import MAX_EXAMPLE_BYTES
from hlocc.ir import ops
from hlocc.ir.array import Array, where
from hlocc.kernels.linalg.matrices import columns_of, identity, nan_unless, rows_of, solved_forward
from hlocc.kernels.linalg.small import spectra
from hlocc.kernels.linalg.small.elimination import SmallCholesky, SmallLu, SmallSolve
from hlocc.kernels.linalg.small.householder import SmallQr, SmallReflect
from hlocc.kernels.linalg.small.jacobi import JacobiSweeps
from hlocc.kernels.linalg.small.op import call
from hlocc.kernels.linalg.small.tridiagonal import SmallQl, SmallTridiagonal, SmallTridiagonalBasis
from hlocc.passes.context import Context

_OPS = (
    *(SmallCholesky, SmallLu, SmallSolve, SmallQr, SmallReflect),
    *(SmallTridiagonal, SmallTridiagonalBasis, SmallQl, JacobiSweeps),
)
OPCODES = tuple(op.opcode for op in _OPS)

_MAX_SIDE = 32  # the shorter one
_MAX_SIDE_IN_LARGE_BATCH, _LARGE_BATCH = 64, 256
_MAX_FACTORED_SIDE = 48
_MAX_SIDE_WITHOUT_LANES, _MIN_LANES = 12, 4  # on the CPU, where other kernels are vectorized along a row
_VECTORS = 2  # that an op keeps beside its matrices, such as the pivots


def _fits(a: Array, context: Context, *others: tuple[int, int]) -> bool:
    """Whether a team can take a matrix, and hold matrices of these `others` sizes beside it."""
    fills_gpu = context.target.is_gpu and prod(a.dims[:-2]) >= _LARGE_BATCH
    side = _MAX_SIDE_IN_LARGE_BATCH if fills_gpu else _MAX_SIDE
    sizes = [(a.dims[-2], a.dims[-1]), *others]
    elements = sum((rows + 1) * (columns + 1) for rows, columns in sizes) + _VECTORS * max(a.dims[-2:])
    return min(a.dims[-2:]) <= side and elements * a.dtype.itemsize <= MAX_EXAMPLE_BYTES


def _eliminates(a: Array, context: Context, *others: tuple[int, int]) -> bool:
    """Whether a team does better than the kernels for one real matrix."""
    has_lanes = context.target.is_gpu or prod(a.dims[:-2]) >= _MIN_LANES
    return _fits(a, context, *others) and (
        has_lanes or a.dtype.is_complex or a.dims[-1] <= _MAX_SIDE_WITHOUT_LANES
    )


def _factors(a: Array, context: Context) -> bool:
    """Whether a team beats the blocked Cholesky and LU, which pad a real matrix to whole panels."""
    return _eliminates(a, context) and (a.dtype.is_complex or min(a.dims[-2:]) <= _MAX_FACTORED_SIDE)


def cholesky(op: ops.Cholesky, context: Context, a: Array) -> list[Array] | None:
    if not _factors(a, context):
        return None
    [factor] = call(SmallCholesky, a if op.lower else a.mT)
    # As in XLA, a matrix that is not positive definite gives NaN throughout.
    factor = nan_unless(factor[..., -1, -1].real > 0, where(rows_of(a) >= columns_of(a), factor, 0))
    return [factor if op.lower else factor.mT]


def solve(op: ops.TriangularSolve, context: Context, a: Array, b: Array) -> list[Array] | None:
    count = b.dims[-1 if op.left_side else -2]  # of right-hand sides
    if count > _MAX_SIDE_IN_LARGE_BATCH or not _eliminates(a, context, (a.dims[-1], count)):
        return None
    return [solved_forward(op, a, b, lambda a, b: call(SmallSolve, b, a, unit_diagonal=op.unit_diagonal)[0])]


def lu(op: ops.Lu, context: Context, a: Array) -> list[Array] | None:
    return call(SmallLu, a) if _factors(a, context) else None


def qr(op: ops.Qr, context: Context, a: Array) -> list[Array] | None:
    return call(SmallQr, a) if _fits(a, context) else None


def householder_product(
    op: ops.HouseholderProduct, context: Context, a: Array, taus: Array
) -> list[Array] | None:
    reflectors = a[..., : taus.dims[-1]]
    if not _fits(reflectors, context, (a.dims[-2], a.dims[-1])):
        return None
    return call(SmallReflect, identity(a), reflectors, taus, adjoint=False, is_identity=True)


def reflect(op: ops.Reflect, context: Context, a: Array, taus: Array, c: Array) -> list[Array] | None:
    if not _fits(a, context, (c.dims[-2], c.dims[-1])):
        return None
    return call(SmallReflect, c, a, taus, adjoint=op.adjoint, is_identity=False)


def eigh(op: ops.Eigh, context: Context, a: Array) -> list[Array] | None:
    return spectra.eigh(a, op.lower, op.ascending) if _fits(a, context, (a.dims[-1], a.dims[-1])) else None


def svd(op: ops.Svd, context: Context, a: Array) -> list[Array] | None:
    side = min(a.dims[-2:])
    return spectra.svd(a, op.factors) if _fits(a, context, (side, side)) else None
