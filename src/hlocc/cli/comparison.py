"""Whether a result agrees with its reference."""

from typing import NamedTuple

import numpy as np

from hlocc.ir import dtypes

# The largest relative L2 error, by the bits of the narrowest float that the program computes with.
_L2_BOUNDS = {64: 1e-9, 32: 1e-4, 19: 5e-3, 16: 2e-2}
_NARROW_BOUND = 0.1
TF32_BITS = 19


class Tolerance(NamedTuple):
    """How far a result may be from the reference: in each element if a bound is given, else as a whole."""

    float_bits: int = 64
    absolute: float | None = None
    relative: float | None = None


class Verdict(NamedTuple):
    agrees: bool
    detail: str


def widened(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def compare(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Verdict:
    dtype = dtypes.real_part(dtypes.BY_NUMPY[actual.dtype])
    if actual.shape != expected.shape:  # which only dynamic shapes can
        return Verdict(False, f"its sizes are {list(actual.shape)}, expected {list(expected.shape)}")
    if not dtype.is_float:
        return _elementwise(actual != expected, actual, expected, "differ") or Verdict(True, "equal")
    ours, theirs = widened(actual), widened(expected)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    unlike = ~finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if verdict := _elementwise(unlike, ours, theirs, "differ in being NaN or infinite"):
        return verdict
    if actual.size and not finite.any():
        return Verdict(True, "no finite value on either side, which proves little; try other inputs")
    with np.errstate(all="ignore"):
        errors, sizes = np.where(finite, abs(ours - theirs), 0), np.where(finite, abs(theirs), 0)
        if tolerance.absolute is not None or tolerance.relative is not None:
            wrong = (errors > (tolerance.absolute or 0)) & (errors > (tolerance.relative or 0) * sizes)
            within = Verdict(True, f"largest absolute error {errors.max(initial=0):.2g}")
            return _elementwise(wrong, ours, theirs, "are out of bounds") or within
        scale = max(sizes.max(initial=0), errors.max(initial=0)) or 1  # keeps the squares finite
        error = float(np.linalg.norm(errors / scale) / np.linalg.norm(sizes / scale)) if errors.any() else 0.0
    bound = _L2_BOUNDS.get(min(dtype.bits, tolerance.float_bits), _NARROW_BOUND)
    if error <= bound:
        return Verdict(True, f"relative L2 error {error:.2g}")
    worst = _example(int(errors.argmax()), ours, theirs)
    return Verdict(False, f"relative L2 error {error:.2g} is over {bound:g}; the worst is {worst}")


def _elementwise(wrong: np.ndarray, actual: np.ndarray, expected: np.ndarray, fault: str) -> Verdict | None:
    if not wrong.any():
        return None
    first = _example(int(wrong.argmax()), actual, expected)
    return Verdict(False, f"{int(wrong.sum()):,} of {wrong.size:,} elements {fault}; the first is {first}")


def _example(flat: int, actual: np.ndarray, expected: np.ndarray) -> str:
    index = [int(place) for place in np.unravel_index(flat, actual.shape)] if actual.ndim else []
    return f"at {index}: {actual.flat[flat]}, expected {expected.flat[flat]}"
