"""The FFT: Cooley-Tukey over small matrix products, and Bluestein for large prime factors."""

import numpy as np

from hlocc.ir import DType, Instruction, dtypes, ops
from hlocc.ir.array import (
    Array,
    complex_,
    concatenate,
    constant,
    cos,
    full,
    iota,
    make,
    minimum,
    sin,
    where,
)
from hlocc.kernels.fft.lines import in_one_pass, roots_of_unity, suits_one_pass
from hlocc.kernels.fft.stockham import by_butterflies, suits_butterflies
from hlocc.passes.context import Context

_LARGEST_RADIX = 32
_LARGEST_DIRECT_PRIME = 127
_LARGEST_TABLE = 1 << 14  # more roots than this are computed at run time


def expand_fft(inst: Instruction, context: Context) -> Array:
    op, on_gpu = inst.op_as(ops.Fft), context.target.is_gpu
    x, kind, lengths = Array(inst.operands[0]), op.fft_type, op.fft_length
    if not x.size or not inst.shape.size:
        return full(inst.dims, 0, inst.dtype)
    inverse = kind in ("IFFT", "IRFFT")
    x = x.astype(inst.dtype) if kind == "RFFT" else x
    if kind == "RFFT":
        x = _transform(x, on_gpu)[..., : inst.dims[-1]]
    x = x.conj() if inverse else x
    for axis in range(-len(lengths), -1 if "R" in kind else 0):
        x = _transform(x, on_gpu, axis)
    if kind == "IRFFT":
        mirrored = make(ops.Reverse((x.rank - 1,)), x[..., 1 : (lengths[-1] + 1) // 2].conj())
        return _transform(concatenate([x, mirrored], -1), on_gpu).real / np.prod(lengths)
    # Negation would make a real result's imaginary part -0, which is across the branch cut of log and sqrt.
    return complex_(x.real / np.prod(lengths), (0 - x.imag) / np.prod(lengths)) if inverse else x


def _transform(x: Array, on_gpu: bool, axis: int = -1) -> Array:
    """The forward transform along one axis."""
    if suits_one_pass(x, axis, on_gpu):
        return in_one_pass(x, axis)
    if suits_butterflies(x, axis):
        return by_butterflies(x, axis)
    if axis != -1:
        return _transform(x.move_axis(axis, -1), on_gpu).move_axis(-1, axis)
    *batch, n = x.dims
    if n == 1:
        return x
    radix = _radix(n)
    if radix > _LARGEST_DIRECT_PRIME:
        return _bluestein(x, on_gpu)
    if radix == n:
        return x @ _roots(n, n, n, x.dtype)
    rest = n // radix
    columns = _transform(x.reshape([*batch, rest, radix]).mT, on_gpu) * _roots(radix, rest, n, x.dtype)
    return _transform(columns.mT, on_gpu).mT.reshape(x.dims)


def _radix(n: int) -> int:
    """The largest small factor, or failing that the smallest prime one, or failing that n."""
    candidates = (*range(_LARGEST_RADIX, 1, -1), *range(_LARGEST_RADIX + 1, _LARGEST_DIRECT_PRIME + 1))
    return next((factor for factor in candidates if n % factor == 0), n)


def _roots(rows: int, columns: int, n: int, dtype: DType) -> Array:
    """The matrix of exp(-2 pi i j k / n)."""
    if rows * columns > _LARGEST_TABLE:
        j, k = (iota([rows, columns], axis, dtypes.S64) for axis in range(2))
        return _root_powers(j * k, n, dtype)
    return constant(roots_of_unity(np.outer(np.arange(rows), np.arange(columns)) % n, n), dtype)


def _root_powers(powers: Array, n: int, dtype: DType) -> Array:
    """exp(-2 pi i p / n), for p below n."""
    angle = where(powers * 2 > n, powers - n, powers).astype(dtypes.real_part(dtype)) * (-2 * np.pi / n)
    return complex_(cos(angle), sin(angle))


def _bluestein(x: Array, on_gpu: bool) -> Array:
    """A transform of any length, as a circular convolution with a chirp."""
    n = x.dims[-1]
    length = 1 << (2 * n - 2).bit_length()
    k = iota([length], 0, dtypes.S64)
    distance = minimum(k, length - k)
    chirp = _root_powers(distance * distance % (2 * n), 2 * n, x.dtype)
    spectrum = _transform((x * chirp[:n]).pad([0], [length - n]), on_gpu) * _transform(chirp.conj(), on_gpu)
    return _transform(spectrum.conj(), on_gpu)[..., :n].conj() * chirp[:n] * (1 / length)
