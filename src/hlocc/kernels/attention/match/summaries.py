"""The range of a stored mask, or of segment ids, in each cell of a coarse grid over the score matrix.

A tile that lies within one cell is then skipped by the same bounds as if its mask were made of indices.
"""

from itertools import pairwise

import numpy as np

from hlocc.intmath import ceil_div
from hlocc.ir import Instruction, dtypes
from hlocc.ir.array import Array
from hlocc.ir.match import identity_of
from hlocc.kernels.attention.form import TILE_ENDS
from hlocc.kernels.attention.match.bounds import Interval
from hlocc.kernels.attention.match.terms import Term, Terms
from hlocc.loops import index as ix
from hlocc.loops.index import Digit

_CELL = 128  # elements of the array along the rows or the keys


def summarize(terms: Terms, load: Term) -> Interval | None:
    """The least and the greatest value in a tile's cell, in the type of `load`. It holds if there is only one cell."""
    digits = sorted(load.index.digits(), key=lambda digit: -digit.stride)
    cut = [axis for axis, digit in enumerate(digits) if digit.atom.number in TILE_ENDS]
    array = _along_digits(terms.array_of(load), digits, load.index.offset)
    if array is None or not all(digits[axis].is_leading for axis in cut):
        return None
    coordinates, holds = [ix.from_digits([digit._replace(stride=1)]) for digit in digits], []
    for axis in cut:
        atom, unit, _, _ = digits[axis]
        first, last = (
            ix.quotient(ix.variable(end, atom.high + 1), unit * _CELL) for end in TILE_ENDS[atom.number]
        )
        coordinates[axis] = last
        holds.append(terms.compare("EQ", terms.index(first), terms.index(last)))
    opcodes = ("and", "or") if load.dtype is dtypes.PRED else ("minimum", "maximum")
    cells = [_by_cell(array, cut, opcode) for opcode in opcodes]
    low, high = (terms.load(x.inst, ix.join(coordinates, x.dims)) for x in cells)
    return Interval(low, high, terms.conjunction(*holds))


def _along_digits(array: Instruction, digits: list[Digit], offset: int) -> Array | None:
    """The elements that an index reads, with an axis for each of its digits, if a reshape and a slice give that."""
    strides = [array.shape.size, *(digit.stride for digit in digits), 1]
    if any(inner <= 0 or outer % inner for outer, inner in pairwise(strides)):
        return None
    dims = [outer // inner for outer, inner in pairwise(strides)]
    *starts, minor = map(int, np.unravel_index(offset, dims))
    spans = [slice(start, start + digit.size) for start, digit in zip(starts, digits)]
    if any(span.stop > size for span, size in zip(spans, dims)):
        return None
    return Array(array).reshape(dims)[(*spans, minor)]


def _by_cell(x: Array, axes: list[int], opcode: str) -> Array:
    identity = identity_of(opcode, x.dtype)
    x = x.pad(
        [0] * x.rank, [-size % _CELL if axis in axes else 0 for axis, size in enumerate(x.dims)], identity
    )
    pairs = [
        (ceil_div(size, _CELL), _CELL) if axis in axes else (size, 1) for axis, size in enumerate(x.dims)
    ]
    return x.reshape([size for pair in pairs for size in pair]).reduce(
        opcode, identity, *range(1, 2 * x.rank, 2)
    )
