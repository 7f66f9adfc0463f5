"""LU, QR, eigendecompositions and SVDs. They compute in 64 bits and round once."""

import numpy as np

from hlocc.interpreter.values import Meaning, NDArray, Value, convert, widest
from hlocc.ir import Instruction, ops


def _rounded(inst: Instruction, *values: NDArray) -> Value:
    return tuple(convert(x, shape.dtype) for x, shape in zip(values, inst.shape.leaves()))


def _lu(inst: Instruction, x: NDArray) -> Value:
    factors = widest(x).copy()
    pivots, order = (np.zeros(shape.dims, np.int32) for shape in inst.shape.leaves()[1:])
    order += np.arange(x.shape[-2], dtype=np.int32)
    for index in np.ndindex(x.shape[:-2]):
        a, rows = factors[index], order[index]
        for j in range(min(a.shape)):
            best = pivots[index][j] = j + int(np.argmax(abs(a[j:, j].real) + abs(a[j:, j].imag)))
            a[[j, best]], rows[[j, best]] = a[[best, j]], rows[[best, j]]
            a[j + 1 :, j] /= a[j, j] or 1
            a[j + 1 :, j + 1 :] -= np.outer(a[j + 1 :, j], a[j, j + 1 :])
    return _rounded(inst, factors, pivots, order)


def _qr(inst: Instruction, x: NDArray) -> Value:
    transposed, taus = np.linalg.qr(widest(x), "raw")
    return _rounded(inst, transposed.mT, taus)


def _reflected(x: NDArray, taus: NDArray, c: NDArray, adjoint: bool) -> NDArray:
    reflectors, order = np.tril(widest(x), -1) + np.eye(*x.shape[-2:]), range(taus.shape[-1])
    for j in order if adjoint else reversed(order):
        v, tau = reflectors[..., j, None], widest(taus)[..., j, None, None]
        c = c - (tau.conj() if adjoint else tau) * v @ (v.conj().mT @ c)
    return c


def _householder_product(inst: Instruction, x: NDArray, taus: NDArray) -> NDArray:
    identity = np.broadcast_to(np.eye(*x.shape[-2:]), x.shape)
    return convert(_reflected(x, taus, identity, adjoint=False), inst.dtype)


def _reflect(inst: Instruction, x: NDArray, taus: NDArray, c: NDArray) -> NDArray:
    return convert(_reflected(x, taus, widest(c), inst.op_as(ops.Reflect).adjoint), inst.dtype)


def _finite_part(a: NDArray) -> tuple[NDArray, NDArray]:
    """The matrices with zeros for those that are not finite, and for each 1 or NaN to multiply its results by."""
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    return np.where(is_finite, a, 0), np.where(is_finite, 1, np.nan)


def _eigh(inst: Instruction, x: NDArray) -> Value:
    a, mark = _finite_part(np.tril(widest(x) if inst.op_as(ops.Eigh).lower else widest(x).conj().mT))
    values, vectors = np.linalg.eigh(a)
    return _rounded(inst, vectors * mark, values * mark[..., 0])


def _svd(inst: Instruction, x: NDArray) -> Value:
    a, mark = _finite_part(widest(x))
    u, values, vt = np.linalg.svd(a, full_matrices=inst.op_as(ops.Svd).factors == "complete")
    return _rounded(inst, values * mark[..., 0], u * mark, vt * mark)


MEANINGS: dict[str, Meaning] = {
    "lu": _lu,
    "qr": _qr,
    "householder-product": _householder_product,
    "reflect": _reflect,
    "eigh": _eigh,
    "svd": _svd,
}
