"""Custom calls that stand for ordinary computations: XLA's own, and JAX's calls into LAPACK and its kin."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from hlocc.errors import InvalidProgramError
from hlocc.ir import Instruction, dtypes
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
from hlocc.passes.expand import decompositions, jacobi
from hlocc.passes.expand.linalg import as_matrices, columns_of, rows_of
from hlocc.passes.expand.random import fresh_bits, threefry

# Takes the call and then its operands, and gives its results.
Handler = Callable[..., Sequence[Array]]


def _config(inst: Instruction) -> dict[str, Any]:
    return json.loads(inst.attrs["backend_config"] or "{}")


def _is_lower(inst: Instruction) -> bool:
    config = _config(inst)
    return config["uplo"] == ord("L") if "uplo" in config else config["lower"]


def _failed(x: Array, *axes: int) -> Array:
    """LAPACK's `info`, of which JAX reads only whether it is zero."""
    return is_nan(x).reduce("or", False, *axes).astype(dtypes.S32)


def _top_k(inst: Instruction, x: Array) -> list[Array]:
    return unpack(make("topk", x, k=inst.shape.elements[0].dims[-1]))


def _approx_top_k(inst: Instruction, *operands: Array) -> list[Array]:
    """The exact answer, which meets any recall target."""
    x, labels = operands[:2]
    config, comparator = _config(inst), inst.attrs["to_apply"]
    axis = config["reduction_dim"]
    k, test = inst.shape.elements[0].dims[axis], comparator.root
    by_value = test.opcode == "compare" and list(test.operands) == comparator.parameters[:2]
    if by_value and test.attrs["direction"] in ("GT", "LT") and labels.inst.attrs == {"iota_dimension": axis}:
        best = make("topk", x.move_axis(axis, -1), k=k, largest=test.attrs["direction"] == "GT")
        return [part.move_axis(-1, axis) for part in unpack(best)]
    ordered = make(
        "sort", *operands[: len(operands) // 2], dimension=axis, to_apply=comparator, is_stable=True
    )
    return [part[(slice(None),) * axis + (slice(k),)] for part in unpack(ordered)]


def _eigh(inst: Instruction, a: Array) -> list[Array]:
    lower, ascending = (int(flag) != 0 for flag in inst.attrs["backend_config"].split(",")[:2])
    return jacobi.eigh(as_matrices(a), lower, ascending)


def _syevd(inst: Instruction, a: Array) -> list[Array]:
    v, w = jacobi.eigh(as_matrices(a), _is_lower(inst), ascending=True)
    return [v, w, _failed(w, -1)]


def _geqrf(inst: Instruction, a: Array) -> list[Array]:
    return decompositions.qr(as_matrices(a, square=False))


def _orgqr(inst: Instruction, a: Array, taus: Array) -> list[Array]:
    a = as_matrices(a, square=False)
    return [decompositions.householder_product(a, taus.astype(a.dtype))]


def _ormqr(inst: Instruction, a: Array, taus: Array, c: Array) -> list[Array]:
    config = _config(inst)
    q = decompositions.householder_product(
        as_matrices(a, square=False).pad([0], [a.dims[-2] - a.dims[-1]]), taus
    )
    q = q.conj().mT if config["transpose"] else q
    return [q @ c if config["left"] else c @ q]


def _svd(inst: Instruction, a: Array) -> list[Array]:
    """The GPU's routines may give V for its adjoint, the factors in the other order, or scalars for both."""
    first, second = inst.shape.elements[2:4]
    complete = all(len(set(factor.dims[-2:])) == 1 for factor in (first, second))
    values, u, vt = jacobi.svd(as_matrices(a, square=False), complete)
    factors = [u, vt.conj().mT if inst.attrs["target"].endswith(("gesvdj_ffi", "gesvdp_ffi")) else vt]
    factors = factors[::-1] if _config(inst).get("transposed") else factors
    factors = factors if first.dims else [full((), 0, a.dtype)] * 2
    return [a, values, *factors, _failed(values, -1)]


def _gtsv(inst: Instruction, *operands: Array) -> list[Array]:
    x = decompositions.tridiagonal_solve(*operands) if operands[3].size else operands[3]
    return [*operands[:3], x, _failed(x, -2, -1)] if inst.shape.is_tuple else [x]


def _lu(inst: Instruction, a: Array) -> list[Array]:
    return decompositions.lu(as_matrices(a, square=False))


def _getrf(inst: Instruction, a: Array) -> list[Array]:
    factors, pivots, _ = decompositions.lu(as_matrices(a, square=False))
    count = pivots.dims[-1]
    zeros = where(decompositions.diagonal(factors).eq(0), iota([count]), count)
    return [factors, pivots + 1, (zeros.reduce("minimum", count, -1) + 1) % (count + 1)]


def _potrf(inst: Instruction, a: Array) -> list[Array]:
    factor = make("cholesky", a, lower=_is_lower(inst))
    untouched = rows_of(a) < columns_of(a) if _is_lower(inst) else rows_of(a) > columns_of(a)
    return [where(untouched, a, factor), _failed(factor, -2, -1)]


def _trsm(inst: Instruction, a: Array, b: Array, alpha: Array | None = None) -> list[Array]:
    flags = {key: chr(code) for key, code in _config(inst).items()}
    solution = make(
        "triangular-solve",
        *(a, b * alpha if alpha else b),
        shape=b.inst.shape,
        left_side=flags["side"] == "L",
        lower=flags["uplo"] == "L",
        unit_diagonal=flags["diag"] == "U",
        transpose_a={"N": "NO_TRANSPOSE", "T": "TRANSPOSE", "C": "ADJOINT"}[flags["trans_x"]],
    )
    return [solution]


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
    _HANDLERS[f"{_vendor}_threefry2x32_ffi"] = lambda _, *words: threefry(*words)
    _HANDLERS[f"{_vendor}_lu_pivots_to_permutation"] = lambda inst, pivots: [
        decompositions.permutation(pivots, inst.dims[-1])
    ]

CUSTOM_CALLS = frozenset(_HANDLERS)


def custom_call(inst: Instruction) -> Array | None:
    target, shapes = inst.attrs["target"], inst.shape.leaves()
    if target not in _HANDLERS:
        return None
    # The table of ops has no rule for a custom call, so a malformed one first shows here.
    try:
        results = _HANDLERS[target](inst, *operands_of(inst))
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise InvalidProgramError(
            f"the operands or the backend_config do not fit {target} ({error!r})"
        ) from None
    if [x.dims for x in results] != [shape.dims for shape in shapes]:
        raise InvalidProgramError(f"{target} gives {[x.inst.shape for x in results]}, not {inst.shape}")
    return pack_like(inst, [x.astype(shape.dtype) for x, shape in zip(results, shapes)])
