"""Float sums that are the same in any order, because their terms are added as integers.

The largest magnitude among a sum's terms fixes the binary point. A term keeps at least as many bits below that
magnitude as its type has, so the error is within what float additions could make.
"""

from collections.abc import Callable

import numpy as np

from hlocc.ir import dtypes
from hlocc.passes.expand.arrays import Array, is_finite, maximum, where

# For each group of terms, their sum or maximum, from 0.
Accumulate = Callable[[str, Array], Array]


def sums(terms: Array, most: int, accumulate: Accumulate, of_group: Callable[[Array], Array]) -> Array:
    """The sum of each group of at most `most` terms, f32 or f64. `of_group` gives each term its group's value."""
    dtype, bits = terms.dtype, terms.bits()
    fraction, sign = np.finfo(dtype.numpy).nmant, dtype.bits - 1
    # With the sign inverted and last, 0 stands for -0, which is the sum of no terms.
    ranks = (bits << 1) | (~bits >> sign)
    top = accumulate("maximum", ranks)
    largest, ceiling = ((top >> 1) | (~top << sign)).view(dtype), of_group(top)

    def exponent(rank: Array) -> Array:
        return maximum(rank >> fraction + 1, 1)

    significand = ((ranks >> 1) - ((exponent(ranks) - 1) << fraction)).astype(dtypes.S64)
    below = (exponent(ceiling) - exponent(ranks)).astype(dtypes.S32)
    is_finite_group = exponent(ceiling) < (1 << sign - fraction) - 1
    width, parts = 63 - most.bit_length(), []
    for end in range(width, fraction + 1 + width, width):
        shift = end - fraction - 1 - below
        digits = where(
            shift >= 0, significand << shift.astype(dtypes.S64), significand >> (-shift).astype(dtypes.S64)
        )
        digits = digits & (1 << width) - 1
        digits = where((ranks & 1).eq(1), digits, -digits)
        # Beside an infinity, all that matters is whether one is negative.
        digits = where(is_finite_group, digits, terms.eq(-np.inf).astype(dtypes.S64))
        parts.append(accumulate("add", digits).astype(dtype) * 2.0 ** (1 - end))
    total = sum(parts[1:], parts[0])
    special = where(total > 0, largest - np.inf, largest)
    return where(is_finite(largest) & top.ne(0), total * (exponent(top) << fraction).view(dtype), special)
