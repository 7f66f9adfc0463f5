"""The methods that call a GPU vendor's solver.

The libraries take one column-major matrix at a time, so they serve a few large matrices. The transposes, and the masks
that give XLA's results on failure, are plain ops that fuse with their neighbours.
"""

from dataclasses import replace
from math import prod
from typing import Any

from hlocc.ir import DType, Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, full, is_nan, make, operands_of, pack, unpack, where
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg.elimination import permutation
from hlocc.kernels.linalg.matrices import (
    columns_of,
    deinterleaved,
    diagonal,
    finite_part,
    interleaved,
    nan_unless,
    rows_of,
)
from hlocc.passes.context import Context
from hlocc.plan.builder import StepBuilder
from hlocc.plan.steps import Tensor

LIBRARY = "solver"
# By routine: the bytes of a column from which the library beats generated kernels on one real matrix. They take a whole
# batch at once, so for several matrices it is that many times as much.
MIN_BYTES = {"potrf": 8193, "trsm": 4097, "getrf": 4097, "geqrf": 4097, "orgqr": 4097, "syevd": 4097}
MIN_COMPLEX_SIZE = 33  # complex matrices have no kernels of their own
_MAX_ELEMENTS = 2**31 - 1
_TRANSPOSITIONS: dict[str, ops.Transposition] = {"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}


def cholesky(op: ops.Cholesky, context: Context, a: Array) -> list[Array] | None:
    if not (results := _call(context, "potrf", [a if op.lower else a.mT], uplo="L")):
        return None
    factor, info = results
    is_definite = info.eq(0) & (diagonal(factor).real > 0).reduce("and", True, -1)
    factor = nan_unless(is_definite, where(rows_of(a) >= columns_of(a), factor, 0))
    return [factor if op.lower else factor.mT]


def solve(op: ops.TriangularSolve, context: Context, a: Array, b: Array) -> list[Array] | None:
    """Always from the left, since only that finds the library's fast kernel for one column."""
    b = b if op.left_side else b.mT
    if b.dims[-1] > 1 and not a.dtype.is_complex:  # halving into matrix products is faster
        return None
    # To the library a row-major triangle is its transpose, and x a = b is a' x' = b'.
    is_transposed = (op.transpose_a != "NO_TRANSPOSE") == op.left_side
    flags = {
        "side": "L",
        "uplo": "U" if op.lower else "L",
        "trans": "N" if is_transposed else "T",
        "diag": "U" if op.unit_diagonal else "N",
    }
    results = _call(context, "trsm", [(a.conj() if op.transpose_a == "ADJOINT" else a).mT, b], **flags)
    return results and [results[0] if op.left_side else results[0].mT]


def lu(op: ops.Lu, context: Context, a: Array) -> list[Array] | None:
    if not (results := _call(context, "getrf", [a])):
        return None
    pivots = results[1] - 1
    return [results[0], pivots, permutation(pivots, a.dims[-2])]


def qr(op: ops.Qr, context: Context, a: Array) -> list[Array] | None:
    results = _call(context, "geqrf", [a])
    return results and results[:2]


def householder_product(
    op: ops.HouseholderProduct, context: Context, a: Array, taus: Array
) -> list[Array] | None:
    results = _call(context, "orgqr", [taus[..., None], a])
    return results and results[:1]


def eigh(op: ops.Eigh, context: Context, a: Array) -> list[Array] | None:
    if a.dtype.is_complex:  # cuSOLVER gives NaN vectors for some graded matrices, and reports success
        return None
    lower, is_finite = finite_part(where(rows_of(a) >= columns_of(a), a if op.lower else a.conj().mT, 0))
    if not (results := _call(context, "syevd", [lower], jobz="V", uplo="L")):
        return None
    vectors, values, info = results
    return [nan_unless(is_finite & info.eq(0), x) for x in (vectors, values)]


def _call(context: Context, routine: str, matrices: list[Array], **flags: str) -> list[Array] | None:
    """The routine's results, if it suits and the device has it. It overwrites the last of `matrices` with the first."""
    if not (context.target.is_gpu and context.options.libraries):
        return None
    stored = [interleaved(x.mT) for x in matrices]
    op = SolverCall(routine, matrices[0].dtype, tuple(flags.items()))
    config = op.config([x.inst.shape for x in stored])
    size = config["k"] if routine == "trsm" else max(config["m"], config["n"])
    least = MIN_COMPLEX_SIZE if op.dtype.is_complex else MIN_BYTES[routine] / op.dtype.itemsize
    if size < least * config["batch"] or any(x.size > _MAX_ELEMENTS for x in matrices):
        return None
    answer = context.device.ask(LIBRARY, config)
    if not (answer and answer["supported"]):
        return None
    op = replace(op, workspace_bytes=answer["workspace_bytes"])
    return op.from_stored(unpack(make(op, *stored)))


@ops.define("solver-call", range(1, 3))
class SolverCall(ops.InternalOp):
    """A routine of LAPACK, on matrices that are stored transposed. A complex number is a last axis of two.

    The results are the matrices that it overwrites, then any pivots, scales or eigenvalues, and then any `info`.
    """

    routine: str
    dtype: DType
    flags: tuple[tuple[str, str], ...] = ()  # LAPACK's letters, by the name of the parameter
    workspace_bytes: int = 0

    def config(self, operands: ops.Shapes) -> dict[str, Any]:
        *batch, n, m = self._dims(operands[-1])
        k = self._dims(operands[0])[-1] if len(operands) > 1 else min(m, n)
        sizes = {"batch": prod(batch), "m": m, "n": n, "k": k, "workspace_bytes": self.workspace_bytes}
        return {"routine": self.routine, "dtype": self.dtype.name, "flags": dict(self.flags)} | sizes

    def _dims(self, stored: Shape) -> tuple[int, ...]:
        return stored.dims[:-1] if self.dtype.is_complex else stored.dims

    def _joined(self, x: Array) -> Array:
        return deinterleaved(x) if self.dtype.is_complex else x

    def from_stored(self, results: list[Array]) -> list[Array]:
        first, *rest = results
        if self.routine == "geqrf":
            rest[0] = self._joined(rest[0])
        return [self._joined(first).mT, *rest]

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        a = operands[-1]
        require(self.routine in MIN_BYTES, f"there is no routine {self.routine}")
        require(all(len(self._dims(x)) >= 2 for x in operands), "expected matrices")
        batch, count = self._dims(a)[:-2], min(self._dims(a)[-2:])
        vectors = {
            "getrf": [Shape(dtypes.S32, (*batch, count))],
            "geqrf": [Shape(a.dtype, (*batch, count, *a.dims[len(batch) + 2 :]))],
            "syevd": [Shape(a.dtype, (*batch, count))],
        }
        info = [] if self.routine == "trsm" else [Shape(dtypes.S32, batch)]
        return Shape.tuple_of([a, *vectors.get(self.routine, []), *info])

    def decompose(self, inst: Instruction) -> Instruction:
        *others, a = (self._joined(x).mT for x in operands_of(inst))
        flags, info = dict(self.flags), full(a.dims[:-2], 0, dtypes.S32)
        match self.routine:
            case "potrf":
                factor = make(ops.Cholesky(lower=True), a)
                info = is_nan(factor[..., 0, 0]).astype(dtypes.S32)
                results = [where(rows_of(a) >= columns_of(a), factor, a), info]
            case "getrf":
                factors, pivots, _ = unpack(make(ops.Lu(), a))
                results = [factors, pivots + 1, info]
            case "geqrf":
                results = [*unpack(make(ops.Qr(), a)), info]
            case "orgqr":
                results = [make(ops.HouseholderProduct(), a, others[0][..., 0]), info]
            case "syevd":
                results = [*unpack(make(ops.Eigh(lower=True), a)), info]
            case _:
                is_left, is_lower, is_unit = flags["side"] == "L", flags["uplo"] == "L", flags["diag"] == "U"
                op = ops.TriangularSolve(is_left, is_lower, is_unit, _TRANSPOSITIONS[flags["trans"]])
                results = [make(op, others[0], a)]
        return pack([interleaved(x) for x in (results[0].mT, *results[1:])]).inst


def lower_solver_call(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    op = inst.op_as(SolverCall)
    workspace = b.scratch(dtypes.U8, max(op.workspace_bytes, 1))
    config = op.config([x.shape for x in inst.operands])
    b.call(LIBRARY, config, operands[:-1], [*b.results, workspace]).bases = {b.results[0]: operands[-1]}
    return b.results
