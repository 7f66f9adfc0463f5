"""`hlocc inspect`."""

import statistics
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from hlocc.cli import report
from hlocc.cli import request as shared
from hlocc.cli.analysis import (
    Analysis,
    launch_size,
    main_location,
    resources_of,
    summary,
    work_of,
)
from hlocc.cli.console import counted, format_seconds, remark, say, table
from hlocc.cli.estimate import Estimator
from hlocc.cli.request import Request, choose_target, option, require_writable, write_file
from hlocc.driver import Compilation
from hlocc.errors import ParseError
from hlocc.ir import Module, Shape
from hlocc.ir.dynamic_axes import describe
from hlocc.program import thunks as t
from hlocc.runtime import devices
from hlocc.runtime.device import format_bytes

_SHAPES_SHOWN = 6


def inspect(
    file: shared.SourceOrArtifact,
    target: shared.TargetName = None,
    html: Annotated[Path | None, option("--html FILE", "Write a self-contained report.")] = None,
    *,
    flags: shared.Flags,
) -> None:
    """Show each kernel's source ops, launch size, registers, LDS, spills, occupancy and estimated time."""
    request = Request(file, flags)
    require_writable(html, file)
    analysis = estimator = None
    if request.is_artifact:
        programs = request.programs(target)
    else:
        chip = choose_target(target)
        analysis = Analysis(
            Compilation(_module(request), chip, request.options(chip), listings=bool(html) or chip.is_gpu)
        )
        programs = [analysis.program]
        estimator = Estimator(analysis, chip) if chip.is_gpu else None
    if html:
        program = devices.best_program(programs)
        write_file(html, report.page(program, analysis, request.source if analysis else None))
        remark(f"wrote {html} for {program.target}")
        return
    say("\n\n".join(_description(program, analysis, estimator) for program in programs))
    if analysis and analysis.optimized.notes:
        say("\nnotes")
        for (location, note), count in Counter(analysis.optimized.notes).items():
            text = f"{location}: {note}" if location else note
            say(f"  {text} ({count} times)" if count > 1 else f"  {text}")


def _module(request: Request) -> Module:
    """Parses the file, and makes up any elided constants, since nothing will run."""
    try:
        return request.module()
    except ParseError:
        request.flags = request.flags._replace(fill_constants=True)
    module = request.module()
    warnings.warn("the file leaves out the values of constants, so they were made up", stacklevel=1)
    return module


def _shapes(shapes: list[Shape], dynamic_axes: Callable[[int], list[int]]) -> str:
    shown = (
        ", ".join(describe(shape, dynamic_axes(n)) for n, shape in enumerate(shapes[:_SHAPES_SHOWN]))
        or "none"
    )
    return f"{shown} and {len(shapes) - _SHAPES_SHOWN:,} more" if len(shapes) > _SHAPES_SHOWN else shown


def _description(program: t.Program, analysis: Analysis | None, estimator: Estimator | None) -> str:
    uses: dict[object, list[t.KernelThunk | t.LibraryThunk]] = {}
    for thunk in work_of(program):
        key = thunk.kernel if isinstance(thunk, t.KernelThunk) else (thunk.name, repr(thunk.config))
        uses.setdefault(key, []).append(thunk)
    resources = ["registers", "LDS", "spills", "occupancy"] if program.is_gpu else []
    header = [
        "kernel",
        ">uses",
        "launch",
        *(f">{key}" for key in resources),
        *([">estimate", "bound by"] if estimator else []),
        "ops",
        "source",
    ]
    rows = []
    for first, *others in uses.values():
        used = resources_of(program, first)
        figures = [used.get(key, "-") for key in resources]
        if estimator:
            each = [estimator.step(thunk) for thunk in (first, *others)]
            figures += [format_seconds(statistics.fmean(x.seconds for x in each)), max(each).bound]
        name, launch = program.title(first), launch_size(program, first)
        rows.append([name, 1 + len(others), launch, *figures, summary(first, analysis), main_location(first)])
    axes = program.dynamic_axes
    kernels, steps = counted(len(program.kernels), "kernel"), counted(sum(map(len, uses.values())), "step")
    return "\n".join(
        [
            f"{program.name} for {program.target}: {kernels} in {steps}",
            f"  parameters  {_shapes(axes.own_parameters(program.parameters), axes.of_parameter)}",
            f"  results     {_shapes(axes.own_results(program.results), axes.of_result)}",
            f"  scratch     {format_bytes(program.temp_bytes)}",
            f"  constants   {format_bytes(len(program.constants))}",
            *([f"  estimate    {estimator.describe(program)}"] if estimator else []),
            *(["", table(header, rows)] if rows else []),
            *_collectives(program, analysis),
        ]
    )


def _collectives(program: t.Program, analysis: Analysis | None) -> list[str]:
    """A table of the collectives in the order that they run, with the larger of each one's operand and result."""
    reasons = analysis.reasons if analysis else None
    rows = []
    for thunk in t.walk(program.thunks):
        if isinstance(thunk, t.LibraryThunk) and "result_bytes" in (config := thunk.config):
            size, groups = max(config["operand_bytes"], config["result_bytes"]), config["groups"]
            why = "-" if reasons is None else reasons.get(thunk.origins[0].name, "the program asks for it")
            members = len(groups[0]) if groups else "all"
            rows.append([config["op"], format_bytes(size), members, why, main_location(thunk)])
    return ["", table(["collective", ">bytes", ">devices", "why", "source"], rows)] if rows else []
