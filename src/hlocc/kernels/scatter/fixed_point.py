"""Float sums that are the same in any order, because their terms are added as integers.

The largest magnitude among a sum's terms fixes the binary point. A term keeps at least as many bits below that
magnitude as its type has, so the error is within what float additions could make.
"""

from collections.abc import Callable

import numpy as np

from hlocc.ir import dtypes
from hlocc.ir.array import Array, constant, is_finite, maximum, minimum, where

# For each group of terms, their sum or maximum, from 0.
Accumulate = Callable[[str, Array], Array]


def sums(terms: Array, max_terms: int, accumulate: Accumulate, of_group: Callable[[Array], Array]) -> Array:
    """Returns the sum of each group of at most `max_terms` terms, f32 or f64.

    `of_group` gives each term the value of its group.
    """
    dtype, bits, info = terms.dtype, terms.bits(), np.finfo(terms.dtype.numpy)
    # With the sign inverted and last, 0 stands for -0, which is the sum of no terms.
    top = accumulate("maximum", (bits << 1) | (~bits >> dtype.bits - 1))
    largest = ((top >> 1) | (~top << dtype.bits - 1)).view(dtype)
    # The scale and its inverse are both normal numbers, and a scaled term is below 4.
    exponent = minimum(maximum(top >> info.nmant + 1, 1), 2 * info.maxexp - 3)
    # Every term looks its group's up, so that table is kept small.
    lowered = where(is_finite(largest), 2 * info.maxexp - 2 - exponent, 0).astype(
        dtypes.unsigned(dtype.bits // 4)
    )
    scale, inverse = ((e.astype(top.dtype) << info.nmant).view(dtype) for e in (exponent, of_group(lowered)))
    width = 63 - max_terms.bit_length()
    scaled = (terms * inverse * 2.0 ** (width - 2))[..., None]
    if info.nmant + 2 > width:  # a second integer holds what the first cuts off
        scaled = scaled * constant([1, 2.0**width], dtype)
        scaled = scaled - (scaled * 2.0**-width).astype(dtypes.S64).astype(dtype) * 2.0**width
    # Beside an infinity, every term has become 0, and all that matters is whether one was -inf.
    totals = accumulate("add", scaled.astype(dtypes.S64) + terms.eq(-np.inf).astype(dtypes.S64)[..., None])
    parts = [totals[..., n].astype(dtype) * 2.0 ** (2 - (n + 1) * width) for n in range(totals.dims[-1])]
    total = sum(parts[1:], parts[0])
    return where(is_finite(largest) & top.ne(0), total * scale, where(total > 0, largest - np.inf, largest))
