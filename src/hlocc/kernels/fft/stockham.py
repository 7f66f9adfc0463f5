"""The FFT of a large array, in Stockham's form: each pass is one fused kernel, and nothing is transposed."""

from math import prod

import numpy as np

from hlocc.ir.array import Array, complex_, concatenate, constant

_FEWEST_ELEMENTS = 1 << 14  # for less, a few matrix products are as fast and compile sooner
_LONGEST = 1 << 18  # the tables of roots are constants
_RADICES = (8, 4, 2, 3, 5)


def suits_butterflies(x: Array, axis: int) -> bool:
    return (
        x.size >= _FEWEST_ELEMENTS
        and x.dims[axis] <= _LONGEST
        and prod(_radices(x.dims[axis])) == x.dims[axis]
    )


def _radices(n: int) -> list[int]:
    """A pass writes its results side by side, so the first one is narrow."""
    radices = [4] if n % 4 == 0 else []
    for radix in _RADICES:
        while n // prod(radices) % radix == 0:
            radices.append(radix)
    return radices


def by_butterflies(x: Array, axis: int) -> Array:
    """The forward transform along one axis."""
    dims, axis = x.dims, axis % x.rank
    batch, n, stride = prod(dims[:axis]), dims[axis], prod(dims[axis + 1 :])
    for radix in _radices(n):
        n //= radix
        x = x.reshape([batch, radix, n, stride])
        parts = _small_transform([x[:, j] for j in range(radix)])
        # A short stride is written out in the table, so that it makes no axis of its own.
        turns = np.arange(n)[:, None].repeat(stride if stride <= 4 else 1, 1) / (n * radix)
        for k in range(1, radix if n > 1 else 0):
            parts[k] = parts[k] * constant(np.exp(-2j * np.pi * k * turns), x.dtype)
        x, stride = concatenate([part[:, :, None] for part in parts], 2), stride * radix
    return x.reshape(dims)


def _small_transform(xs: list[Array]) -> list[Array]:
    n = len(xs)
    if n % 2:
        return [sum((_turned(x, j * k % n, n) for j, x in enumerate(xs[1:], 1)), xs[0]) for k in range(n)]
    even, odd = _small_transform(xs[::2]), _small_transform(xs[1::2])
    odd = [_turned(x, k, n) for k, x in enumerate(odd)]
    return [a + b for a, b in zip(even, odd)] + [a - b for a, b in zip(even, odd)]


def _turned(x: Array, k: int, n: int) -> Array:
    """x * exp(-2 pi i k / n)."""
    if 4 * k == n:
        return complex_(x.imag, -x.real)
    return x * np.exp(-2j * np.pi * k / n) if k else x
