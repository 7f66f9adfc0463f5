"""`hlocc run`."""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np

from hlocc.cli import arrays
from hlocc.cli import request as shared
from hlocc.cli.checking import INTERPRETER, Arrays, Check, Trial, interpreted
from hlocc.cli.console import counted, format_seconds, listed, remark, say
from hlocc.cli.request import Request, for_this_rank, option, rank, require_writable
from hlocc.errors import UsageError
from hlocc.ir import Shape, dtypes
from hlocc.ir.dynamic_axes import DynamicAxes
from hlocc.program.thunks import Program
from hlocc.runtime import devices, probes
from hlocc.runtime.collectives import world
from hlocc.runtime.loaded import LoadedProgram
from hlocc.timings import phase

_GPU_PLATFORMS = {"gpu": ("gfx", "sm_"), "cuda": ("sm_",), "rocm": ("gfx",)}


def run(
    file: shared.SourceOrArtifact,
    target: shared.TargetName = None,
    device: shared.DeviceName = None,
    inputs: shared.Inputs = None,
    outputs: Annotated[
        list[Path] | None, option("--output -o FILE", ".npz, .safetensors, or one .npy for each result.")
    ] = None,
    seed: shared.Seed = 0,
    check: Annotated[bool, option("--check", "Compare with the reference interpreter.")] = False,
    find_nan: Annotated[bool, option("--find-nan", "Name the first kernel that makes a NaN.")] = False,
    iterations: Annotated[int, option("--iterations N", "Run this many times.", min=1)] = 1,
    print_literals: Annotated[
        bool, option("--print-literals --print_literals", "Print every input and result in full.")
    ] = False,
    absolute_bound: Annotated[
        float | None, option("--abs-error-bound --abs_error_bound X", "Check each element.", min=0)
    ] = None,
    relative_bound: Annotated[
        float | None, option("--rel-error-bound --rel_error_bound X", "Check each element.", min=0)
    ] = None,
    platform: Annotated[
        str | None, option("--platform P", "As in XLA: cpu, gpu, cuda, rocm or interpreter.")
    ] = None,
    reference_platform: Annotated[
        str | None, option("--reference-platform --reference_platform P", "Check against this platform.")
    ] = None,
    *,
    flags: shared.Flags,
) -> None:
    """Run a program or an .hlx, on seeded random inputs unless given some."""
    request = Request(file, flags)
    if platform and target:
        raise UsageError("give --platform or --target, not both")
    target = _platform_target(platform) if platform else target
    if reference_platform is None and (check or absolute_bound is not None or relative_bound is not None):
        reference_platform = INTERPRETER
    reference = _platform_target(reference_platform) if reference_platform else None
    inputs, outputs = for_this_rank(inputs), for_this_rank(outputs, must_differ=True)
    if reference == INTERPRETER and world():
        raise UsageError("the interpreter runs one device, so it cannot check a run of several ranks")
    for path in outputs:
        require_writable(path, file)
    module = request.module() if reference or target == INTERPRETER else None
    if module and target == INTERPRETER:
        program, axes, result_shapes = None, module.dynamic_axes, module.entry.root.shape.leaves()
        shapes = [leaf for parameter in module.entry.parameters for leaf in parameter.shape.leaves()]
        execute: Callable[[Arrays], Arrays] = functools.partial(interpreted, module)
    else:
        program = devices.best_program(request.programs(target, device), device)
        axes, shapes, result_shapes = program.dynamic_axes, program.parameters, program.results
        execute = _Runner(program, device, iterations, find_nan)
    arrays.check_outputs(outputs, axes.own_results(result_shapes))
    bounds = absolute_bound, relative_bound
    checker = Check(request, module, program, reference, bounds) if module and reference else None
    if checker and not inputs:
        trial = checker.on_random_inputs(execute, seed)
    else:
        arguments = arguments_for(request, shapes, axes, inputs, seed)
        trial = Trial(arguments, execute(arguments))
    results = axes.trimmed(trial.results)
    if print_literals:
        _print_in_full("argument", trial.arguments)
        _print_in_full("result", results)
    else:
        _print_summary(results)
    arrays.write_outputs(outputs, results)
    if checker:
        checker.require_agreement(trial, device)


def arguments_for(
    request: Request, shapes: Sequence[Shape], axes: DynamicAxes, paths: list[Path] | None, seed: int
) -> Arrays:
    own = axes.own_parameters(shapes)

    def parameter_names() -> list[str]:
        return (
            []
            if request.is_artifact
            else [x.name for x in axes.own_parameters(request.module().entry.parameters)]
        )

    with phase("inputs"):
        given = (
            arrays.read_inputs(paths, own, axes, parameter_names)
            if paths
            else arrays.random_inputs(own, seed + rank())
        )
        return axes.padded(given, shapes)


def _platform_target(platform: str) -> str:
    name = platform.lower()
    if name in (INTERPRETER, "default"):
        return INTERPRETER
    if name in ("cpu", "host"):
        return "cpu"
    if name not in _GPU_PLATFORMS:
        raise UsageError(f"unknown platform {platform!r}; use cpu, gpu, cuda, rocm or interpreter")
    found = devices.default_target()
    if not found.startswith(_GPU_PLATFORMS[name]):
        raise UsageError(
            f"this machine has no usable GPU for the platform {platform}; `hlocc doctor` says why"
        )
    return found


class _Runner:
    def __init__(self, program: Program, device: str | None, iterations: int, find_nan: bool) -> None:
        self._program, self._device, self._iterations, self._find_nan = program, device, iterations, find_nan

    @functools.cached_property
    def _loaded(self) -> LoadedProgram:
        machine = devices.device_for_program(self._program, self._device)
        with phase("load"):
            after_step = probes.nan_finder(self._program, machine) if self._find_nan else None
            return LoadedProgram(self._program, machine, after_step=after_step)

    def __call__(self, arguments: Arrays) -> Arrays:
        program, loaded, seconds = self._program, self._loaded, []
        for _ in range(self._iterations):
            start = time.perf_counter()
            with phase("run"):
                results = [np.asarray(result) for result in loaded(arguments)]
            seconds.append(time.perf_counter() - start)
        where = " on the emulator" if devices.is_emulator(self._device) else ""
        report = f"ran {program.name} for {program.target}{where}: {counted(len(program.kernels), 'kernel')}"
        if len(seconds) > 1:
            report += (
                f"; {len(seconds)} runs, median {format_seconds(statistics.median(seconds))} with copies"
            )
        remark(report)
        return results


def _shape(values: np.ndarray) -> Shape:
    return Shape(dtypes.BY_NUMPY[values.dtype], values.shape)


def _plain(values: np.ndarray) -> np.ndarray:
    dtype = _shape(values).dtype
    return (
        values.astype(np.float32 if dtype.is_float else np.int8)
        if dtype.is_narrow or dtype is dtypes.BF16
        else values
    )


def _print_summary(results: Sequence[np.ndarray], shown: int = 6) -> None:
    for number, values in enumerate(results):
        first = [
            f"{x:.6g}" if isinstance(x, float | complex) else str(x)
            for x in _plain(values.flat[: shown + 1]).tolist()
        ]
        text = f"[{listed(first, shown)}]" if values.ndim else first[0]
        if nans := np.count_nonzero(values != values):
            text += f" ({nans:,} NaN)"
        prefix = f"rank {rank()}: " if world() else ""
        say(f"{prefix}result {number}: {_shape(values)} = {text}")


def _print_in_full(role: str, values: Sequence[np.ndarray]) -> None:
    for number, x in enumerate(values):
        text = np.array2string(_plain(x), threshold=sys.maxsize, floatmode="unique", separator=", ")
        say(f"{role} {number}: {_shape(x)} =\n{text}")
