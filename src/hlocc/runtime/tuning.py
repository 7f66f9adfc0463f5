"""Autotuning: runs several ways to compute one thing, and remembers the fastest that gives the right result."""

import statistics
import warnings
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from hlocc import toolchain
from hlocc.errors import ToolchainError
from hlocc.fusion.planner import plan_module
from hlocc.ir import Computation, Module, Shape
from hlocc.passes.context import Context
from hlocc.program import thunks as t
from hlocc.runtime.device import Array, Device
from hlocc.runtime.loaded import LoadedProgram
from hlocc.schedule.buffers import Assignment, assign

_RUNS_PER_TIMING = 8
_TIMINGS = 5
_NOISE = 0.02  # a candidate must beat the first by more than this
_LEAST_TOLERANCE = 4e-3  # candidates may shorten f32 to TF32 in different ways


def fastest(candidates: Sequence[Computation], context: Context, device: Device) -> int:
    """The number of the best of some computations of core ops. The first one's results count as right."""
    plans = [assign(plan_module(Module(c.name, c), context), {}) for c in candidates]
    work = [
        (plan.descriptions, [step.config for step in plan.thunks if isinstance(step, t.LibraryThunk)])
        for plan in plans
    ]
    cache = toolchain.open_cache()
    key = toolchain.cache_key("tuning", toolchain.fingerprint(context.target), device.model, repr(work))
    if known := cache.get(key):
        return int(known)
    times = _race(candidates[0], plans, context, device)
    best = min(range(len(times)), key=lambda number: times[number] * (1 + _NOISE * (number > 0)))
    cache.put(key, str(best).encode())
    return best


def _race(first: Computation, plans: list[Assignment], context: Context, device: Device) -> list[float]:
    rng = np.random.default_rng(0)
    arguments = [device.put(_random(parameter.shape, rng)) for parameter in first.parameters]
    times, expected = [], None
    for program in _programs(first, plans, context):
        if program is None:
            times.append(float("inf"))
            continue
        run = LoadedProgram(program, device)
        results = [np.asarray(result) for result in run(arguments)]
        expected = expected or results
        if all(map(_agree, results, expected)):
            times.append(_time(run, arguments))
        else:
            warnings.warn(
                f"autotuning left out a candidate for {first.name} whose result is wrong", stacklevel=1
            )
            times.append(float("inf"))
    return times


def _programs(first: Computation, plans: list[Assignment], context: Context) -> list[t.Program | None]:
    """Each repeats its work, so that a call's overhead does not hide the differences. None failed to compile."""
    descriptions = [description for plan in plans for description in plan.descriptions]
    try:
        kernels = iter(toolchain.compile_kernels(descriptions, context.target, context.options))
    except ToolchainError:
        if len(plans) == 1:
            return [None]
        return [_programs(first, [plan], context)[0] for plan in plans]
    return [
        t.Program(
            name=first.name,
            target=context.target.name,
            parameters=[parameter.shape for parameter in first.parameters],
            results=first.root.shape.leaves(),
            thunks=plan.thunks * _RUNS_PER_TIMING,
            kernels=[next(kernels) for _ in plan.descriptions],
            constants=plan.constants,
            temp_bytes=plan.temp_bytes,
        )
        for plan in plans
    ]


def _time(run: LoadedProgram, arguments: list[Array]) -> float:
    return statistics.median(run.device.time(lambda: run(arguments)) for _ in range(_TIMINGS))


def _random(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Small multiples of a power of two, whose sums are exact in any order."""
    values = rng.integers(-2, 3, shape.dims, np.int8)
    return (values * np.float32(0.125) if shape.dtype.is_float else values).astype(shape.dtype.numpy)


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind in "iub":
        return np.array_equal(actual, expected)
    tolerance = max(2 * float(ml_dtypes.finfo(expected.dtype).eps), _LEAST_TOLERANCE)
    ours, theirs = actual.astype(np.float32), expected.astype(np.float32)
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return False
    return bool(np.linalg.norm(ours[finite] - theirs[finite]) <= tolerance * np.linalg.norm(theirs[finite]))
