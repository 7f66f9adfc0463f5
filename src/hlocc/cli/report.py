"""The data of the HTML report. `report.html` draws it, and only ever inserts it as text."""

import functools
import json
import linecache
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

from hlocc.cli import work
from hlocc.cli.analysis import Analysis, Work, launch_size, main_location, resources_of, summary
from hlocc.frontend import Source
from hlocc.ir.printer import Printer
from hlocc.pipeline import lowerings
from hlocc.plan.steps import Step
from hlocc.program import thunks as t
from hlocc.runtime.device import format_bytes

_MAX_LINE_LENGTH = 400
_MAX_REASONS = 12


def page(program: t.Program, analysis: Analysis | None, source: Source | None) -> str:
    """The report as HTML. Without an analysis it lacks HLO, listings and the reasons of fusion."""
    steps, makers = _steps(program, analysis, _line_reader(source))
    data = {
        "name": program.name,
        "facts": {
            "target": program.target,
            "steps": f"{len(steps):,}",
            "kernels": f"{len(program.kernels):,}",
            "parameters": format_bytes(sum(shape.nbytes for shape in program.parameters)),
            "results": format_bytes(sum(shape.nbytes for shape in program.results)),
            "scratch": format_bytes(program.temp_bytes),
        },
        "notes": [f"{place}: {note}" for place, note in dict.fromkeys(analysis.optimized.notes)]
        if analysis
        else [],
        "steps": steps,
        "kernels": [{"llvm": kernel.llvm_ir, "assembly": kernel.assembly} for kernel in program.kernels],
        "buffers": [
            {
                "offset": b.place.offset,
                "size": b.place.size,
                "first": b.first,
                "last": b.last,
                "text": f"{b.shape}, {format_bytes(b.place.size)}: {b.origin}",
                "step": makers.get((b.place, b.origin)),
            }
            for b in program.buffers
        ],
    }
    # Inside a script element, only `<` can end the data.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return resources.files(__package__).joinpath("report.html").read_text("utf-8").replace("{{data}}", text)


def _line_reader(source: Source | None) -> Callable[[str], str]:
    lines = source.text.split("\n") if source else []

    @functools.cache
    def read(location: str) -> str:
        """The source line at a location. The input may name any file, so only Python files are opened."""
        file, _, digits = location.rpartition(":")
        number = int(digits) if digits.isdecimal() else 0
        if source and file == source.filename:
            line = "".join(lines[number - 1 : number])
        else:
            line = (
                linecache.getline(file, number)
                if source and file.endswith(".py") and "\0" not in file
                else ""
            )
        return line.strip()[:_MAX_LINE_LENGTH]

    return read


def _in_order(thunks: Sequence[t.Thunk], place: str = "") -> Iterator[tuple[t.Thunk, str]]:
    for thunk in thunks:
        if isinstance(thunk, t.WhileThunk):
            loop = "loop" if thunk.trip_count is None else f"loop of {thunk.trip_count:,}"
            yield from _in_order(thunk.condition + thunk.body, f"{place} / {loop}")
        elif isinstance(thunk, t.ConditionalThunk):
            for number, branch in enumerate(thunk.branches):
                yield from _in_order(branch, f"{place} / branch {number}")
        else:
            yield thunk, place.lstrip(" /")


def _steps(
    program: t.Program, analysis: Analysis | None, line_at: Callable[[str], str]
) -> tuple[list[dict[str, Any]], dict[tuple[t.Slice, t.Origin], int]]:
    """The report's entry for each step, and the number of the step that makes each buffer."""
    steps: list[dict[str, Any]] = []
    thunks: list[Work] = []
    writers: dict[t.Slice, int] = {}
    makers: dict[tuple[t.Slice, t.Origin], int] = {}
    used: dict[int, dict[str, str]] = {}
    printer = Printer(large_constants=False)
    for thunk, place in _in_order(program.thunks):
        if isinstance(thunk, t.CopyThunk):
            writers.pop(thunk.destination, None)
            if thunk.source in writers:
                writers[thunk.destination] = writers[thunk.source]
            continue
        assert isinstance(thunk, Work)
        kernel = thunk.kernel if isinstance(thunk, t.KernelThunk) else -1
        if kernel not in used:
            used[kernel] = resources_of(program, thunk)
        step = analysis.step(thunk) if analysis else None
        written = thunk.arguments[thunk.first_written :]
        updated = [piece for piece, value in zip(written, step.writes) if value in step.bases] if step else []
        read = (
            [*thunk.arguments[: thunk.first_written or None], *updated]
            if thunk.first_written or not step
            else updated
        )
        instructions = analysis.instructions(thunk) if analysis else ()
        facts = {"launch": launch_size(program, thunk), **used[kernel]}
        facts["bytes moved"] = format_bytes(work.bytes_moved(thunk, analysis))
        facts |= {"FLOPs": f"{sum(x.op.flops(x) for x in instructions):.3g}"} if step else {}
        facts |= {"inside": place} if place else {}
        places = (
            str(x.location) for x in instructions or thunk.origins if x.location and x.opcode != "constant"
        )
        locations = dict.fromkeys(re.sub(r"(:\d+):\d+$", r"\1", place) for place in places)
        steps.append(
            {
                "title": program.title(thunk),
                "ops": summary(thunk, analysis),
                "source": main_location(thunk),
                "kernel": kernel,
                "facts": facts,
                "reads": sorted({writers[piece] for piece in read if piece in writers}),
                "lines": [[location, line_at(location)] for location in locations],
                "hlo": "\n".join(printer.instruction(inst)[: 4 * _MAX_LINE_LENGTH] for inst in instructions),
            }
        )
        thunks.append(thunk)
        for piece in written:
            writers[piece] = len(steps) - 1
            makers.update({(piece, origin): len(steps) - 1 for origin in thunk.origins})
    if analysis:
        planned = [analysis.step(thunk) for thunk in thunks]
        readers: list[list[int]] = [[] for _ in steps]
        for number, entry in enumerate(steps):
            for producer in entry["reads"]:
                readers[producer].append(number)
        for entry, step, own in zip(steps, planned, readers):
            reasons = _reasons(step, [(number, planned[number]) for number in own])
            entry["reasons"] = list(dict.fromkeys(reasons))[:_MAX_REASONS]
    return steps, makers


def _fixed_op(step: Step) -> str | None:
    """The op that gives a step a kernel of its own, if any."""
    return next((inst.opcode for inst in step.origins if inst.opcode in {*lowerings(), "loop"}), None)


def _reasons(step: Step | None, readers: list[tuple[int, Step | None]]) -> Iterator[str]:
    """Why the step's results go to memory."""
    if step is None:
        yield "This kernel holds a whole loop."
        return
    if opcode := _fixed_op(step):
        yield f"It is a {opcode}, which has a kernel or a library call of its own."
        return
    if step.bases:
        yield "It updates an array in place, so its readers must wait for all of it."
    for refusal in step.refusals:
        name, _, reason = refusal.removeprefix("not merged with ").partition(": ")
        others = (
            f"step {n}" for n, reader in readers if reader and any(x.name == name for x in reader.origins)
        )
        yield f"It is not merged with {next(others, f'the kernel of %{name}')}: {reason}."
    for number, reader in readers:
        if reader and (opcode := _fixed_op(reader)):
            yield f"Step {number} reads it, and is a {opcode}, which takes its operands from memory."
        elif reader is None or not any(value in step.writes for value in reader.inputs()):
            yield f"Step {number} reads it, and is on the other side of a loop's or a branch's edge."
        elif reader.bases:
            yield f"Step {number} reads it, but updates an array in place, so it joins no other kernel."
    if not readers:
        yield "Nothing later reads it: it makes a result of the program, or the next iteration's state."
