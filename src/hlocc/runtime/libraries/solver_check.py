"""The factorizations and solves that a vendor's library must get right before hlocc trusts it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from hlocc.ir import dtypes
from hlocc.runtime.device import Device

_SIZE = 72  # more than one block of the libraries' blocked algorithms
_TOLERANCE = 1e-3
Call = Callable[..., list[np.ndarray]]  # from the flags and a step's arrays to those arrays afterwards


class Problem(Protocol):
    workspace_bytes: int

    def run(self, pointers: Sequence[int], stream: int) -> None: ...


def trials(
    routines: Sequence[str], problem_of: Callable[[dict[str, Any]], Problem], device: Device
) -> Iterator[tuple[str, bool]]:
    """Tries each routine in each type, on a matrix that is Hermitian and positive definite."""
    real, imaginary = np.random.default_rng(0).standard_normal((2, _SIZE, _SIZE))
    for routine in routines:
        for dtype in (dtypes.F32, dtypes.F64, dtypes.C64, dtypes.C128):
            x = real + 1j * imaginary if dtype.is_complex else real
            a = (x @ x.conj().T / _SIZE + 4 * np.eye(_SIZE)).astype(dtype.numpy)
            config = {"routine": routine, "dtype": dtype.name, "batch": 1} | dict.fromkeys("mnk", _SIZE)
            found, expected = _TRIALS[routine](_caller(config, problem_of, device), a)
            yield f"{dtype} {routine}", bool(np.allclose(found, expected, rtol=0, atol=_TOLERANCE))


def _caller(config: dict[str, Any], problem_of: Callable[[dict[str, Any]], Problem], device: Device) -> Call:
    def call(*arrays: np.ndarray, **flags: str) -> list[np.ndarray]:
        problem = problem_of(config | {"flags": flags})
        placed = [device.put(x.T) for x in arrays]
        others = device.empty(dtypes.S32.itemsize), device.empty(max(problem.workspace_bytes, 1))
        problem.run([x.address for x in (*placed, *others)], device.stream)
        return [np.asarray(x).T for x in placed]

    return call


def _potrf(call: Call, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.tril(call(np.tril(a), uplo="L")[0]), np.linalg.cholesky(a)


def _getrf(call: Call, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = a[::-1].copy()
    factors, pivots = call(rows, np.zeros(_SIZE, np.int32))
    for row, other in enumerate(np.clip(pivots - 1, 0, _SIZE - 1)):
        rows[[row, other]] = rows[[other, row]]
    return (np.tril(factors, -1) + np.eye(_SIZE)) @ np.triu(factors), rows


def _geqrf(call: Call, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    r = np.triu(call(a, np.zeros_like(a[0]))[0])
    return r.conj().T @ r, a @ a


def _orgqr(call: Call, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    transposed, taus = np.linalg.qr(a, "raw")
    return call(taus, transposed.T)[1] @ np.triu(transposed.T), a


def _syevd(call: Call, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    vectors, values = call(np.tril(a), np.zeros_like(a[0].real), jobz="V", uplo="L")
    return vectors * values @ vectors.conj().T, a


def _trsm(call: Call, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.triu(a).T @ call(a, a, side="L", uplo="U", trans="T", diag="N")[1], a


_TRIALS = {"potrf": _potrf, "getrf": _getrf, "geqrf": _geqrf, "orgqr": _orgqr, "syevd": _syevd, "trsm": _trsm}
