"""Autotuning: runs several ways to compute one thing, and remembers the fastest that gives the right result."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from hlocc import toolchain
from hlocc.ir import Shape, dtypes
from hlocc.runtime.device import Array, Device

_TIMINGS = 5
_NOISE = 0.02  # a candidate must beat the first by more than this
_TF32_TOLERANCE = 4e-3  # candidates may shorten f32 to TF32 in different ways

Candidate = Callable[[], Sequence[Array]]  # queues its work, and gives the arrays that it writes


def fastest(
    name: str,
    key: str,
    candidates: Iterable[Candidate | None],
    device: Device,
    min_tolerance: float = _TF32_TOLERANCE,
) -> int:
    """The number of the fastest candidate that agrees with the first. None stands for one that cannot run.

    `key` identifies the candidates. If the cache knows their winner, `candidates` is not iterated.
    """
    cache, key = toolchain.open_cache(), toolchain.cache_key("tuning", key, device.chip, device.model)
    if known := cache.get(key):
        return int(known)
    times = list(_race(name, candidates, device, min_tolerance))
    times[0] /= 1 + _NOISE
    best = times.index(min(times))
    cache.put(key, str(best).encode())
    return best


def _race(
    name: str, candidates: Iterable[Candidate | None], device: Device, min_tolerance: float
) -> Iterator[float]:
    expected: list[np.ndarray] = []
    for run in candidates:
        if run is None:
            yield math.inf
            continue
        results = [np.array(result) for result in run()]
        expected = expected or results
        if all(agree(ours, theirs, min_tolerance) for ours, theirs in zip(results, expected)):
            yield _time(run, device)
        else:
            warnings.warn(f"autotuning left out a candidate for {name} whose result is wrong", stacklevel=1)
            yield math.inf


def _time(run: Candidate, device: Device) -> float:
    return statistics.median(device.time(run) for _ in range(_TIMINGS))


def exact_operands(shapes: Iterable[Shape]) -> Iterator[np.ndarray]:
    """Arrays of small multiples of a power of two, whose sums of products are exact in any order."""
    rng = np.random.default_rng(0)
    for shape in shapes:
        values = rng.integers(-2, 3, shape.dims, np.int8)
        yield (values * np.float32(0.125) if shape.dtype.is_float else values).astype(shape.dtype.numpy)


def agree(actual: np.ndarray, expected: np.ndarray, min_tolerance: float) -> bool:
    """Whether integers are equal, or floats are close in relative L2 error and equal where not finite."""
    if actual.dtype.kind in "iub":
        return np.array_equal(actual, expected)
    tolerance = max(2 * float(dtypes.BY_NUMPY[actual.dtype].finfo.eps), min_tolerance)
    ours, theirs = actual.astype(np.float32), expected.astype(np.float32)
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return False
    return bool(np.linalg.norm(ours[finite] - theirs[finite]) <= tolerance * np.linalg.norm(theirs[finite]))
