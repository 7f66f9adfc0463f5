"""`hlocc run`."""

import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np

from hlocc import api
from hlocc.cli import arrays, comparison
from hlocc.cli import request as shared
from hlocc.cli.console import counted, format_seconds, listed, remark, say
from hlocc.cli.differences import first_difference
from hlocc.cli.request import Request, choose_target, for_this_rank, option, rank, require_writable
from hlocc.errors import Error, UnsupportedError, UsageError
from hlocc.interpreter import interpret
from hlocc.ir import Module, Shape, dtypes, ops
from hlocc.program.thunks import Program
from hlocc.runtime import devices, probes
from hlocc.runtime.collectives import world
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target
from hlocc.timings import phase

_INTERPRETER = "interpreter"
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
        reference_platform = _INTERPRETER
    reference = _platform_target(reference_platform) if reference_platform else None
    inputs, outputs = for_this_rank(inputs), for_this_rank(outputs, must_differ=True)
    if reference == _INTERPRETER and world():
        raise UsageError("the interpreter runs one device, so it cannot check a run of several ranks")
    for path in outputs:
        require_writable(path, file)
    module = request.module() if reference or target == _INTERPRETER else None
    if module and target == _INTERPRETER:
        program, shapes = None, [leaf for p in module.entry.parameters for leaf in p.shape.leaves()]
    else:
        program = devices.best_program(request.programs(target, device), device)
        shapes = program.parameters
        arrays.check_outputs(outputs, program.results)
    arguments = arguments_for(request, shapes, inputs, seed)
    if print_literals:
        _print_in_full("argument", arguments)
    if program:
        results = _execute(program, arguments, device, iterations, find_nan)
    else:
        assert module
        arrays.check_outputs(outputs, module.entry.root.shape.leaves())
        results = interpret(module, arguments)
    if print_literals:
        _print_in_full("result", results)
    else:
        _print_summary(results)
    arrays.write_outputs(outputs, results)
    if module and reference:
        tolerance = comparison.Tolerance(_float_bits(module, program), absolute_bound, relative_bound)
        with phase("reference"):
            expected = _reference_results(request, module, reference, arguments)
        if faults := _check(results, expected, tolerance, reference):
            if program and reference == _INTERPRETER:
                compilation = request.compilation(choose_target(program.target))
                machine = devices.device_for_program(program, device)
                faults.append(first_difference(compilation, machine, arguments, tolerance))
            raise Error("\n  ".join([f"the results differ from those of the {reference}", *faults]))


def arguments_for(
    request: Request, shapes: Sequence[Shape], paths: list[Path] | None, seed: int
) -> list[np.ndarray]:
    def parameter_names() -> list[str]:
        return (
            [] if request.is_artifact else [parameter.name for parameter in request.module().entry.parameters]
        )

    with phase("inputs"):
        return (
            arrays.read_inputs(paths, shapes, parameter_names)
            if paths
            else arrays.random_inputs(shapes, seed + rank())
        )


def _platform_target(platform: str) -> str:
    name = platform.lower()
    if name in (_INTERPRETER, "default"):
        return _INTERPRETER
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


def _execute(
    program: Program, arguments: list[np.ndarray], device: str | None, iterations: int, find_nan: bool
) -> list[np.ndarray]:
    machine, seconds = devices.device_for_program(program, device), []
    with phase("load"):
        after_step = probes.nan_finder(program, machine) if find_nan else None
        loaded = LoadedProgram(program, machine, after_step=after_step)
    for _ in range(iterations):
        start = time.perf_counter()
        with phase("run"):
            results = [np.asarray(result) for result in loaded(arguments)]
        seconds.append(time.perf_counter() - start)
    where = " on the emulator" if devices.is_emulator(device) else ""
    report = f"ran {program.name} for {program.target}{where}: {counted(len(program.kernels), 'kernel')}"
    if iterations > 1:
        report += f"; {iterations} runs, median {format_seconds(statistics.median(seconds))} with copies"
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


def _float_bits(module: Module, program: Program | None) -> int:
    """The precision that the program's results can be held to."""
    bits = 64
    may_use_tf32 = program is not None and "tf32" in parse_target(program.target).matrix_types
    for inst in (inst for computation in module.computations() for inst in computation.instructions):
        dtype = dtypes.real_part(inst.dtype)
        if dtype.is_float and inst.opcode not in ("parameter", "constant"):
            is_relaxed = (
                isinstance(inst.op, ops.Contraction | ops.Convolution) and inst.op.precision != "highest"
            )
            shortened = may_use_tf32 and dtype is dtypes.F32 and is_relaxed
            bits = min(bits, comparison.TF32_BITS if shortened else max(dtype.bits, 16))
    return bits


def _reference_results(
    request: Request, module: Module, reference: str, arguments: list[np.ndarray]
) -> list[np.ndarray]:
    if reference == _INTERPRETER:
        try:
            return interpret(module, arguments)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"cannot check the results: {error}; try --reference-platform cpu"
            ) from None
    target = choose_target(reference)
    device = None if target.is_gpu else "cpu"
    return [np.asarray(x) for x in api.Executable([request.compile(target)])(*arguments, device=device)]


def _check(
    results: list[np.ndarray], expected: list[np.ndarray], tolerance: comparison.Tolerance, reference: str
) -> list[str]:
    verdicts = [comparison.compare(ours, theirs, tolerance) for ours, theirs in zip(results, expected)]
    lines = [f"result {number}: {verdict.detail}" for number, verdict in enumerate(verdicts)]
    faults = [line for line, verdict in zip(lines, verdicts) if not verdict.agrees]
    if not faults:
        say("\n  ".join([f"check passed against the {reference}", *lines]))
    return faults
