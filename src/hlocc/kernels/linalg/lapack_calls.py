"""The custom calls by which XLA and JAX ask for LAPACK's routines and their kin on GPUs."""

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, dtypes, ops
from hlocc.ir.array import (
    Array,
    full,
    iota,
    is_nan,
    make,
    unpack,
    where,
)
from hlocc.ir.ops.rules import require
from hlocc.kernels.linalg import spectral
from hlocc.kernels.linalg.elimination import permutation
from hlocc.kernels.linalg.matrices import columns_of, diagonal, rows_of
from hlocc.kernels.linalg.tridiagonal_solve import tridiagonal_solve
from hlocc.passes.expand.custom_calls import Handler, config_value, result_shape

_TRANSPOSITIONS: dict[int, ops.Transposition] = {
    ord("N"): "NO_TRANSPOSE",
    ord("T"): "TRANSPOSE",
    ord("C"): "ADJOINT",
}


def _is_lower(inst: Instruction) -> bool:
    """LAPACK's calls give a letter, and those of the GPU's libraries a truth value."""
    letter = config_value(inst, "uplo", default=0)
    return letter == ord("L") if letter else bool(config_value(inst, "lower"))


def _failed(x: Array, *axes: int) -> Array:
    """LAPACK's `info`, of which JAX reads only whether it is zero."""
    return is_nan(x).reduce("or", False, *axes).astype(dtypes.S32)


def _eigh(inst: Instruction, a: Array) -> list[Array]:
    flags = [flag.strip() for flag in inst.op_as(ops.CustomCall).backend_config.split(",")[:2]]
    require(
        len(flags) == 2 and all(map(str.isdecimal, flags)), "the backend_config must start with two numbers"
    )
    lower, ascending = (int(flag) != 0 for flag in flags)
    return unpack(make(ops.Eigh(lower, ascending), a))


def _syevd(inst: Instruction, a: Array) -> list[Array]:
    v, w = unpack(make(ops.Eigh(_is_lower(inst)), a))
    return [v, w, _failed(w, -1)]


def _sytrd(inst: Instruction, a: Array) -> list[Array]:
    require(a.rank >= 2 and a.dims[-1] == a.dims[-2] > 0, "expected square matrices that are not empty")
    require(a.real.dtype in (dtypes.F32, dtypes.F64), f"the op is not defined for {a.dtype}")
    return [*spectral.packed_tridiagonal(a, _is_lower(inst)), full(a.dims[:-2], 0, dtypes.S32)]


def _geqrf(inst: Instruction, a: Array) -> list[Array]:
    return unpack(make(ops.Qr(), a))


def _orgqr(inst: Instruction, a: Array, taus: Array) -> list[Array]:
    return [make(ops.HouseholderProduct(), a, taus.astype(a.dtype))]


def _ormqr(inst: Instruction, a: Array, taus: Array, c: Array) -> list[Array]:
    require(c.rank >= 2, "expected matrices")
    adjoint = bool(config_value(inst, "transpose"))
    if config_value(inst, "left"):
        return [make(ops.Reflect(adjoint), a, taus, c)]
    return [make(ops.Reflect(not adjoint), a, taus, c.conj().mT).conj().mT]


def _svd(inst: Instruction, a: Array) -> list[Array]:
    """hlocc's own call, with the results of JAX's primitive: the values, and then perhaps U and V's adjoint."""
    factors: ops.SvdFactors = "complete" if config_value(inst, "full_matrices") else "reduced"
    return unpack(make(ops.Svd(factors if len(inst.shape.leaves()) > 1 else "none"), a))


def _gesvd(inst: Instruction, a: Array) -> list[Array]:
    """Returns the SVD as the routine does.

    The GPU's routines may give V for its adjoint, the factors in the other order, or scalars for both.
    """
    first, second = result_shape(inst, 2), result_shape(inst, 3)
    complete = all(len(set(factor.dims[-2:])) == 1 for factor in (first, second))
    values, u, vt = unpack(make(ops.Svd("complete" if complete else "reduced"), a))
    factors = [
        u,
        vt.conj().mT if inst.op_as(ops.CustomCall).target.endswith(("gesvdj_ffi", "gesvdp_ffi")) else vt,
    ]
    factors = factors[::-1] if config_value(inst, "transposed", default=False) else factors
    factors = factors if first.dims else [full((), 0, a.dtype)] * 2
    return [a, values, *factors, _failed(values, -1)]


def _gtsv(inst: Instruction, below: Array, middle: Array, above: Array, b: Array) -> list[Array]:
    diagonals = [below, middle, above]
    require(
        b.rank >= 2 and all(x.dims == b.dims[:-1] for x in diagonals),
        "the diagonals do not fit the right-hand side",
    )
    x = tridiagonal_solve(below, middle, above, b) if b.size else b
    return [*diagonals, x, _failed(x, -2, -1)] if inst.shape.is_tuple else [x]


def _lu(inst: Instruction, a: Array) -> list[Array]:
    return unpack(make(ops.Lu(), a))


def _getrf(inst: Instruction, a: Array) -> list[Array]:
    factors, pivots, _ = unpack(make(ops.Lu(), a))
    count = pivots.dims[-1]
    zeros = where(diagonal(factors).eq(0), iota([count]), count)
    return [factors, pivots + 1, (zeros.reduce("minimum", count, -1) + 1) % (count + 1)]


def _potrf(inst: Instruction, a: Array) -> list[Array]:
    factor = make(ops.Cholesky(lower=_is_lower(inst)), a)
    untouched = rows_of(a) < columns_of(a) if _is_lower(inst) else rows_of(a) > columns_of(a)
    return [where(untouched, a, factor), _failed(diagonal(factor), -1)]


def _trsm(inst: Instruction, a: Array, b: Array, alpha: Array | None = None) -> list[Array]:
    transposition = _TRANSPOSITIONS.get(config_value(inst, "trans_x"))
    if transposition is None:
        raise InvalidProgramError("trans_x must be the code of N, T or C")
    left_side, unit_diagonal = config_value(inst, "side") == ord("L"), config_value(inst, "diag") == ord("U")
    solve = ops.TriangularSolve(left_side, _is_lower(inst), unit_diagonal, transposition)
    return [make(solve, a, b * alpha if alpha else b)]


def _permutation(inst: Instruction, pivots: Array) -> list[Array]:
    rows = result_shape(inst, 0, min_rank=1).dims[-1]
    require(pivots.rank > 0 and pivots.dims[-1] <= rows, "expected at most one pivot for each row")
    return [permutation(pivots, rows)]


_SOLVERS: dict[str, Handler] = {
    **{"geqrf": _geqrf, "orgqr": _orgqr, "ungqr": _orgqr, "getrf": _getrf, "gtsv": _gtsv},
    **dict.fromkeys(("gesdd", "gesvd", "gesvdj", "gesvdp"), _gesvd),
    **{"ormqr": _ormqr, "unmqr": _ormqr},
    **{"potrf": _potrf, "trsm": _trsm, "syevd": _syevd, "heevd": _syevd},
}
HANDLERS: dict[str, Handler] = {
    "Eigh": _eigh,
    "Qr": _geqrf,
    "Svd": _svd,
    "Reflect": _ormqr,
    "ProductOfElementaryHouseholderReflectors": _orgqr,
    "LuDecomposition": _lu,
}
for _routine, _handler in _SOLVERS.items():
    for _library in ("lapack_s", "lapack_d", "lapack_c", "lapack_z", "cusolver_", "hipsolver_"):
        HANDLERS[f"{_library}{_routine}_ffi"] = _handler
for _vendor in ("cu", "hip"):
    HANDLERS[f"{_vendor}solver_sytrd_ffi"] = _sytrd
    HANDLERS[f"{_vendor}sparse_gtsv2_ffi"] = _gtsv
    HANDLERS[f"{_vendor}_lu_pivots_to_permutation"] = _permutation
