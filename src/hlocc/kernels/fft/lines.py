"""Transforms that are short enough for a GPU's block or a CPU's cache to do whole, in one pass over memory."""

from collections.abc import Sequence
from math import prod

import numpy as np

from hlocc.ir import Instruction, Shape, dtypes, ops
from hlocc.ir.array import Array, complex_, constant, make, operands_of, pack, unpack
from hlocc.ir.ops.rules import require

BLOCK_POINTS = 4096  # of all the lines of a block
CPU_LINES = 8  # the fewest that fill a core's vectors well
_MIN_LENGTH = 32
_MIN_NEIGHBOURS = 4  # lines of a block, if their points lie apart in memory
_MIN_POINTS = 1 << 14
_MAX_CPU_LINE_BYTES = 32 << 10


@ops.define("fft-lines", 3)
class FftLines(ops.InternalOp):
    """The forward transforms along the middle axis of [batch, n, stride].

    The operands are the real and imaginary parts, then the n roots of unity as pairs. The results are the two parts.
    """

    def infer(self, operands: ops.Shapes, declared: Shape) -> Shape:
        real, imag, roots = operands
        require(real == imag and real.rank == 3, "expected two parts of one shape, [batch, n, stride]")
        require(roots == Shape(real.dtype, (2 * real.dims[1],)), "expected n roots of unity")
        return Shape.tuple_of([real, imag])

    def decompose(self, inst: Instruction) -> Instruction:
        lines = complex_(*operands_of(inst)[:2]).mT
        spectra = make(ops.Fft("FFT", lines.dims[-1:]), lines).mT
        return pack([spectra.real, spectra.imag]).inst


def radices_of(n: int, choices: Sequence[int] = (16, 15, 14, 12, 10, 9, 8, 7, 6, 5, 4, 3, 2)) -> list[int]:
    """One for each pass. Their product falls short if n has a prime factor above 7."""
    radices: list[int] = []
    for radix in choices:
        while n // prod(radices) % radix == 0:
            radices.append(radix)
    return radices


def roots_of_unity(powers: np.ndarray, n: int) -> np.ndarray:
    """exp(-2 pi i p / n) for p below n, exact on the axes."""
    roots = np.exp(-2j * np.pi * np.where(2 * powers > n, powers - n, powers) / n)
    return np.where(4 * powers % n == 0, np.round(roots), roots)


def suits_one_pass(x: Array, axis: int, on_gpu: bool) -> bool:
    n, stride = x.dims[axis], prod(x.dims[axis % x.rank + 1 :])
    if n < _MIN_LENGTH or prod(radices_of(n)) != n or x.size >= 2**30:
        return False
    if not on_gpu:
        neighbours = stride if stride > 1 else x.size // n
        return neighbours >= CPU_LINES and n * x.dtype.itemsize <= _MAX_CPU_LINE_BYTES
    longest = BLOCK_POINTS if stride == 1 else BLOCK_POINTS // _MIN_NEIGHBOURS
    return n <= longest and x.dtype is dtypes.C64 and x.size >= _MIN_POINTS


def in_one_pass(x: Array, axis: int) -> Array:
    n = x.dims[axis]
    lines = x.reshape([prod(x.dims[: axis % x.rank]), n, prod(x.dims[axis % x.rank + 1 :])])
    powers, dtype = np.arange(n), dtypes.real_part(x.dtype)
    roots = constant(roots_of_unity(powers, n).view(np.float64), dtype)
    return complex_(*unpack(make(FftLines(), lines.real, lines.imag, roots))).reshape(x.dims)
