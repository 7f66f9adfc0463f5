"""Custom calls that stand for ordinary computations: XLA's own, and JAX's calls into LAPACK and its kin."""

import inspect
import json
from collections.abc import Callable, Sequence

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, Shape, dtypes, ops
from hlocc.ir.array import (
    Array,
    apply,
    full,
    iota,
    is_nan,
    make,
    operands_of,
    pack_like,
    unpack,
    where,
)
from hlocc.ir.ops.rules import require, require_axes
from hlocc.passes.expand import decompositions, jacobi
from hlocc.passes.expand.linalg import as_matrices, columns_of, rows_of
from hlocc.passes.expand.random import fresh_bits, threefry

# Takes the call and then its operands, and gives its results.
Handler = Callable[..., Sequence[Array]]
_TRANSPOSITIONS: dict[int, ops.Transposition] = {
    ord("N"): "NO_TRANSPOSE",
    ord("T"): "TRANSPOSE",
    ord("C"): "ADJOINT",
}


def _setting(inst: Instruction, key: str, default: int | None = None) -> int:
    """Returns a number or truth value from the call's JSON configuration."""
    try:
        config = json.loads(inst.op_as(ops.CustomCall).backend_config or "{}")
    except ValueError:
        raise InvalidProgramError("the backend_config is not JSON") from None
    value = config.get(key, default) if isinstance(config, dict) else None
    if not isinstance(value, int):
        raise InvalidProgramError(f"the backend_config must give {key} as a number or a truth value")
    return value


def _is_lower(inst: Instruction) -> bool:
    """LAPACK's calls give a letter, and those of the GPU's libraries a truth value."""
    letter = _setting(inst, "uplo", default=0)
    return letter == ord("L") if letter else bool(_setting(inst, "lower"))


def _result(inst: Instruction, number: int, min_rank: int = 0) -> Shape:
    results = inst.shape.leaves()
    fits = number < len(results) and results[number].rank >= min_rank
    require(fits, f"expected a result {number} of rank {min_rank} or more")
    return results[number]


def _failed(x: Array, *axes: int) -> Array:
    """LAPACK's `info`, of which JAX reads only whether it is zero."""
    return is_nan(x).reduce("or", False, *axes).astype(dtypes.S32)


def _top_k(inst: Instruction, x: Array) -> list[Array]:
    return unpack(make(ops.TopK(_result(inst, 0, min_rank=1).dims[-1]), x))


def _approx_top_k(inst: Instruction, x: Array, labels: Array, *rest: Array) -> list[Array]:
    """Gives the exact answer, which meets any recall target."""
    comparator, axis = inst.op_as(ops.CustomCall).to_apply, _setting(inst, "reduction_dim")
    if comparator is None:
        raise InvalidProgramError("the comparator is missing")
    require_axes([axis], x.rank, "reduction_dim")
    k, test = _result(inst, 0, x.rank).dims[axis], comparator.root
    by_value = test.op in (
        ops.Compare("GT"),
        ops.Compare("LT"),
        ops.Compare("GT", True),
        ops.Compare("LT", True),
    )
    if by_value and list(test.operands) == comparator.parameters[:2] and labels.inst.op == ops.Iota(axis):
        best = make(ops.TopK(k, largest=test.op_as(ops.Compare).direction == "GT"), x.move_axis(axis, -1))
        return [part.move_axis(-1, axis) for part in unpack(best)]
    arrays = [x, labels, *rest][: 1 + len(rest) // 2]
    ordered = make(ops.Sort(axis, is_stable=True, to_apply=comparator), *arrays)
    return [part[(slice(None),) * axis + (slice(k),)] for part in unpack(ordered)]


def _eigh(inst: Instruction, a: Array) -> list[Array]:
    flags = [flag.strip() for flag in inst.op_as(ops.CustomCall).backend_config.split(",")[:2]]
    require(
        len(flags) == 2 and all(map(str.isdecimal, flags)), "the backend_config must start with two numbers"
    )
    lower, ascending = (int(flag) != 0 for flag in flags)
    return jacobi.eigh(as_matrices(a), lower, ascending)


def _syevd(inst: Instruction, a: Array) -> list[Array]:
    v, w = jacobi.eigh(as_matrices(a), _is_lower(inst), ascending=True)
    return [v, w, _failed(w, -1)]


def _geqrf(inst: Instruction, a: Array) -> list[Array]:
    return decompositions.qr(as_matrices(a, square=False))


def _orgqr(inst: Instruction, a: Array, taus: Array) -> list[Array]:
    a = as_matrices(a, square=False)
    require(
        taus.rank == a.rank - 1 and taus.dims[:-1] == a.dims[:-2],
        "expected a vector of scales for each matrix",
    )
    require(
        taus.dims[-1] <= a.dims[-1] <= a.dims[-2], "there are more scales than columns, or columns than rows"
    )
    return [decompositions.householder_product(a, taus.astype(a.dtype))]


def _ormqr(inst: Instruction, a: Array, taus: Array, c: Array) -> list[Array]:
    [q] = _orgqr(inst, as_matrices(a, square=False).pad([0], [a.dims[-2] - a.dims[-1]]), taus)
    require(c.rank == q.rank, "the matrices differ in rank")
    q = q.conj().mT if _setting(inst, "transpose") else q
    return [q @ c if _setting(inst, "left") else c @ q]


def _svd(inst: Instruction, a: Array) -> list[Array]:
    """Returns the SVD as the routine does.

    The GPU's routines may give V for its adjoint, the factors in the other order, or scalars for both.
    """
    first, second = _result(inst, 2), _result(inst, 3)
    complete = all(len(set(factor.dims[-2:])) == 1 for factor in (first, second))
    values, u, vt = jacobi.svd(as_matrices(a, square=False), complete)
    factors = [
        u,
        vt.conj().mT if inst.op_as(ops.CustomCall).target.endswith(("gesvdj_ffi", "gesvdp_ffi")) else vt,
    ]
    factors = factors[::-1] if _setting(inst, "transposed", default=False) else factors
    factors = factors if first.dims else [full((), 0, a.dtype)] * 2
    return [a, values, *factors, _failed(values, -1)]


def _gtsv(inst: Instruction, below: Array, middle: Array, above: Array, b: Array) -> list[Array]:
    diagonals = [below, middle, above]
    require(
        b.rank >= 2 and all(x.dims == b.dims[:-1] for x in diagonals),
        "the diagonals do not fit the right-hand side",
    )
    x = decompositions.tridiagonal_solve(below, middle, above, b) if b.size else b
    return [*diagonals, x, _failed(x, -2, -1)] if inst.shape.is_tuple else [x]


def _lu(inst: Instruction, a: Array) -> list[Array]:
    return decompositions.lu(as_matrices(a, square=False))


def _getrf(inst: Instruction, a: Array) -> list[Array]:
    factors, pivots, _ = decompositions.lu(as_matrices(a, square=False))
    count = pivots.dims[-1]
    zeros = where(decompositions.diagonal(factors).eq(0), iota([count]), count)
    return [factors, pivots + 1, (zeros.reduce("minimum", count, -1) + 1) % (count + 1)]


def _potrf(inst: Instruction, a: Array) -> list[Array]:
    factor = make(ops.Cholesky(lower=_is_lower(inst)), a)
    untouched = rows_of(a) < columns_of(a) if _is_lower(inst) else rows_of(a) > columns_of(a)
    return [where(untouched, a, factor), _failed(factor, -2, -1)]


def _trsm(inst: Instruction, a: Array, b: Array, alpha: Array | None = None) -> list[Array]:
    transposition = _TRANSPOSITIONS.get(_setting(inst, "trans_x"))
    if transposition is None:
        raise InvalidProgramError("trans_x must be the code of N, T or C")
    left_side, unit_diagonal = _setting(inst, "side") == ord("L"), _setting(inst, "diag") == ord("U")
    solve = ops.TriangularSolve(left_side, _is_lower(inst), unit_diagonal, transposition)
    return [make(solve, a, b * alpha if alpha else b)]


def _permutation(inst: Instruction, pivots: Array) -> list[Array]:
    rows = _result(inst, 0, min_rank=1).dims[-1]
    require(pivots.rank > 0 and pivots.dims[-1] <= rows, "expected at most one pivot for each row")
    return [decompositions.permutation(pivots, rows)]


_SOLVERS: dict[str, Handler] = {
    **{"geqrf": _geqrf, "orgqr": _orgqr, "ungqr": _orgqr, "getrf": _getrf, "gtsv": _gtsv},
    **dict.fromkeys(("gesdd", "gesvd", "gesvdj", "gesvdp"), _svd),
    **{"ormqr": _ormqr, "unmqr": _ormqr},
    **{"potrf": _potrf, "trsm": _trsm, "syevd": _syevd, "heevd": _syevd},
}
_HANDLERS: dict[str, Handler] = {
    "TopK": _top_k,
    "ApproxTopK": _approx_top_k,
    "Eigh": _eigh,
    "Qr": _geqrf,
    "ProductOfElementaryHouseholderReflectors": _orgqr,
    "LuDecomposition": _lu,
    "AllocateBuffer": lambda inst: [full(shape.dims, 0, shape.dtype) for shape in inst.shape.leaves()],
    "GetRngSeed": lambda _: [fresh_bits(())],
    "mhlo.topk": _top_k,
    "mhlo.erf": lambda _, x: [apply("erf", x)],
    "mhlo.tan": lambda _, x: [apply("tan", x)],
}
for _routine, _handler in _SOLVERS.items():
    for _library in ("lapack_s", "lapack_d", "lapack_c", "lapack_z", "cusolver_", "hipsolver_"):
        _HANDLERS[f"{_library}{_routine}_ffi"] = _handler
for _vendor in ("cpu", "cu", "hip"):
    _HANDLERS[f"{_vendor}_lgamma_ffi"] = lambda _, x: [apply("lgamma", x)]
    _HANDLERS[f"{_vendor}_digamma_ffi"] = lambda _, x: [where(x.eq(0), -1 / x, apply("digamma", x))]
for _vendor in ("cu", "hip"):
    _HANDLERS[f"{_vendor}sparse_gtsv2_ffi"] = _gtsv
    _HANDLERS[f"{_vendor}_threefry2x32_ffi"] = lambda _, key0, key1, x, y: threefry(key0, key1, x, y)
    _HANDLERS[f"{_vendor}_lu_pivots_to_permutation"] = _permutation

CUSTOM_CALLS = frozenset(_HANDLERS)


def custom_call(inst: Instruction) -> Array | None:
    target, shapes = inst.op_as(ops.CustomCall).target, inst.shape.leaves()
    if target not in _HANDLERS:
        return None
    handler, operands = _HANDLERS[target], operands_of(inst)
    require(all(x.dtype.bits for x in operands), f"the operands of {target} must be arrays")
    try:
        inspect.signature(handler).bind(inst, *operands)
    except TypeError:
        raise InvalidProgramError(f"{target} does not take {len(operands)} operand(s)") from None
    results = handler(inst, *operands)
    if [x.dims for x in results] != [shape.dims for shape in shapes]:
        raise InvalidProgramError(f"{target} gives {[x.inst.shape for x in results]}, not {inst.shape}")
    return pack_like(inst, [x.astype(shape.dtype) for x, shape in zip(results, shapes)])
