"""Transforms that are short enough for a GPU block to do whole, in one pass over memory."""

from math import prod

import numpy as np

from hlocc.ir import Shape, dtypes, ops, shape_rules
from hlocc.passes.expand.arrays import Array, complex_, constant, make, unpack

BLOCK_POINTS = 4096  # of all the lines of a block
_SHORTEST = 32
_FEWEST_NEIGHBOURS = 4  # lines of a block, if their points lie apart in memory
_FEWEST_POINTS = 1 << 14

# The forward transforms along the middle axis of f32[batch, n, stride]. The operands are the real and imaginary
# parts, then the n roots of unity as pairs. The results are the two parts.
ops.define("fft-lines", 3, shape_rules.declared)


def radices_of(n: int) -> list[int]:
    """One for each pass. Their product falls short if n has a prime factor above 7."""
    radices: list[int] = []
    for radix in (16, 15, 14, 12, 10, 9, 8, 7, 6, 5, 4, 3, 2):
        while n // prod(radices) % radix == 0:
            radices.append(radix)
    return radices


def suits_one_block(x: Array, axis: int) -> bool:
    n, stride = x.dims[axis], prod(x.dims[axis % x.rank + 1 :])
    longest = BLOCK_POINTS if stride == 1 else BLOCK_POINTS // _FEWEST_NEIGHBOURS
    fits = _SHORTEST <= n <= longest and prod(radices_of(n)) == n
    return fits and x.dtype is dtypes.C64 and _FEWEST_POINTS <= x.size < 2**30


def in_blocks(x: Array, axis: int) -> Array:
    n = x.dims[axis]
    lines = x.reshape([prod(x.dims[: axis % x.rank]), n, prod(x.dims[axis % x.rank + 1 :])])
    angles = -2 * np.pi * np.arange(n) / n
    roots = constant(np.stack([np.cos(angles), np.sin(angles)], 1).round(15), dtypes.F32)
    shape = Shape.tuple_of([Shape(dtypes.F32, lines.dims)] * 2)
    return complex_(*unpack(make("fft-lines", lines.real, lines.imag, roots, shape=shape))).reshape(x.dims)
