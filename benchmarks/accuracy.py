"""The rule by which a result is right.

The reference is XLA on widened inputs. Each output's relative L2 error is at most the tolerance of its
type, or twice XLA's own error. Integers must be equal.
"""

import math
from typing import NamedTuple

import numpy as np

TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-2, "float32": 1e-4}
# A zeroed output has an error of 1, which must fail however poor XLA's own result is.
LOOSEST_BOUND = 0.9
_CHUNK = 1 << 16


class Deviation(NamedTuple):
    dtype: str
    error: float


class Verdict(NamedTuple):
    """About the output that is nearest to its bound, or farthest past it."""

    passed: bool
    output: int
    error: float
    bound: float


def deviation(actual, expected, dtype=None):
    """`dtype` names the output's type, where `actual` only stands for the output."""
    actual = np.asarray(actual)
    dtype = dtype or actual.dtype.name
    if actual.shape != expected.shape:
        return Deviation(dtype, math.inf)
    if dtype not in TOLERANCES:
        return Deviation(dtype, 0.0 if np.array_equal(actual, expected) else math.inf)
    actual, expected, difference, size = actual.reshape(-1), expected.reshape(-1), 0.0, 0.0
    for start in range(0, actual.size, _CHUNK):
        ours, theirs = (x[start : start + _CHUNK].astype(np.float64) for x in (actual, expected))
        difference += float(np.square(ours - theirs).sum())
        size += float(np.square(theirs).sum())
    error = math.sqrt(difference / size) if size else math.inf if difference else 0.0
    return Deviation(dtype, math.inf if math.isnan(error) else error)


def judge(ours, xla):
    """Both are lists of deviations from the reference, one for each output."""
    verdicts = []
    for output, (mine, own) in enumerate(zip(ours, xla, strict=True)):
        allowance = 2 * own.error if math.isfinite(own.error) else 0.0
        bound = min(max(TOLERANCES.get(own.dtype, 0.0), allowance), LOOSEST_BOUND)
        verdicts.append(Verdict(mine.dtype == own.dtype and mine.error <= bound, output, mine.error, bound))
    return max(verdicts, key=lambda v: (not v.passed, v.error / (v.bound or 1)))
