"""The decompositions that StableHLO has no op for, as calls of the host's LAPACK through SciPy.

Each routine takes one matrix and gives the results of JAX's primitive, or None if LAPACK failed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src.interpreters import mlir

from hlocc.pjrt import callbacks

Results = Sequence[np.ndarray] | None


def _call(name: str, a: np.ndarray, *arguments: Any, **keywords: Any) -> list[Any] | None:
    from scipy.linalg import get_lapack_funcs

    *results, info = get_lapack_funcs(name, (a,))(*arguments, **keywords)
    return None if info else results


def eigh(a: np.ndarray, *, lower: bool, subset_by_index: Any, **_: Any) -> Results:
    found = _call("heevd" if np.iscomplexobj(a) else "syevd", a, a, lower=lower)
    wanted = slice(*subset_by_index or (None,))
    return found and (found[1][:, wanted], found[0][wanted])


def svd(
    a: np.ndarray, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **params: Any
) -> Results:
    name = "gesvd" if getattr(params.get("algorithm"), "name", "") == "QR" else "gesdd"
    found = (
        _call(name, a, a, compute_uv=compute_uv, full_matrices=full_matrices)
        if np.isfinite(a).all()
        else None
    )
    if not found:
        return None
    u, s, vt = found
    wanted = slice(None) if subset_by_index in (None, (0, len(s))) else slice(*subset_by_index)
    return (s[wanted], u[:, wanted], vt[wanted]) if compute_uv else (s[wanted],)


def eig(
    a: np.ndarray, *, compute_left_eigenvectors: bool, compute_right_eigenvectors: bool, **_: Any
) -> Results:
    from scipy import linalg

    try:
        found = linalg.eig(a, left=compute_left_eigenvectors, right=compute_right_eigenvectors)
    except (ValueError, linalg.LinAlgError):  # not finite, or no convergence
        return None
    return found if isinstance(found, tuple) else (found,)


def schur(a: np.ndarray, *, compute_schur_vectors: bool, **_: Any) -> Results:
    from scipy import linalg

    try:
        return linalg.schur(a)[: 1 + compute_schur_vectors]
    except (ValueError, linalg.LinAlgError):
        return None


def hessenberg(a: np.ndarray) -> Results:
    return _call("gehrd", a, a) if len(a) > 1 else (a, a[0, :0])


def tridiagonal(a: np.ndarray, *, lower: bool) -> Results:
    if len(a) == 1:
        return a, a[0].real, a[0, :0].real, a[0, :0]
    return _call("hetrd" if np.iscomplexobj(a) else "sytrd", a, a, lower=lower)


def geqp3(a: np.ndarray, _pivots: np.ndarray, **_: Any) -> Results:
    found = _call("geqp3", a, a)
    return found and found[:3]


def perturbed_tridiagonal_solve(
    below: np.ndarray, diagonal: np.ndarray, above: np.ndarray, b: np.ndarray, **_: Any
) -> Results:
    """Raises tiny pivots instead of failing, as inverse iteration wants."""
    from scipy.linalg import get_lapack_funcs

    size = len(diagonal)
    norm = max(np.abs(part).max(initial=0) for part in (below[1:], diagonal, above[:-1])) or 1
    least = np.finfo(b.dtype).eps * norm
    # SciPy's wrappers need three rows, so two equations of no consequence are added.
    bands = np.append(below[1:], [0, 0]), np.append(diagonal, [norm, norm]), np.append(above[:-1], [0, 0])
    factor, solve = get_lapack_funcs(("gttrf", "gttrs"), (b,))
    lower, pivots, *rest, _ = factor(*bands)
    pivots[np.abs(pivots) < least] = least
    return (solve(lower, pivots, *rest, np.pad(b, ((0, 2), (0, 0))))[0][:size],)


def lowering(routine: Callable[..., Results]) -> Callable[..., Any]:
    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
        if params.get("sort_eig_vals"):
            raise NotImplementedError("hlocc does not sort the eigenvalues of a Schur decomposition")
        shapes = [(aval.shape, aval.dtype) for aval in ctx.avals_out]

        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            matrices = max(arrays, key=np.ndim)
            if not matrices.size:
                return [np.full(shape, _of_nothing(shape, dtype), dtype) for shape, dtype in shapes]
            outputs = [np.zeros(shape, dtype) for shape, dtype in shapes]
            for index in np.ndindex(matrices.shape[:-2]):
                results = routine(*(a[index] for a in arrays), **params)
                for number, output in enumerate(outputs):
                    output[index] = results[number] if results else _not_a_number(output.dtype)
            return outputs

        return callbacks.emit(ctx, run, None, operands, ctx.avals_in, ctx.avals_out, has_side_effect=False)[0]

    return rule


def _of_nothing(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """The results for an empty matrix.

    They are empty too, but for pivots and a square orthogonal factor.
    """
    return (
        np.arange(1, shape[-1] + 1)
        if dtype.kind == "i"
        else np.eye(shape[-1])
        if all(shape)
        else np.zeros(())
    )


def _not_a_number(dtype: np.dtype[Any]) -> complex | float:
    return {"c": complex(np.nan, np.nan), "f": np.nan}.get(dtype.kind, 0)
