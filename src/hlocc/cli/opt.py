"""`hlocc opt`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from hlocc import frontend
from hlocc.cli import request as shared
from hlocc.cli.console import say, table
from hlocc.cli.request import Request, choose_target, option, require_writable, write_file
from hlocc.driver import Compilation
from hlocc.errors import UsageError
from hlocc.ir.printer import print_module
from hlocc.kernels import all_families
from hlocc.passes.spmd import partition
from hlocc.pipeline import OPTIONAL_PARTS, PASSES, PIPELINE, PLAN_PASSES, require_known_passes


def opt(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="HLO or StableHLO; - is standard input.")
    ] = None,
    passes: Annotated[
        list[str] | None,
        option("--passes A,B", "The passes to run; `none` only reads and prints. [default: the pipeline]"),
    ] = None,
    list_passes: Annotated[bool, option("--list-passes", "List the passes and the pipeline.")] = False,
    target: shared.TargetName = None,
    output: Annotated[Path | None, option("--output -o FILE", "[default: standard output]")] = None,
    locations: Annotated[bool, option("--locations", "Print source locations as metadata.")] = False,
    verify: Annotated[
        bool, option("--verify/--no-verify", "Refuse HLO that breaks an op's rules, or print it as it is.")
    ] = True,
    *,
    flags: shared.Flags,
) -> None:
    """Run passes on a program, and print it as HLO."""
    if list_passes:
        rows = [(name, _kind(entry.optional)) for name, entry in PASSES.items()]
        rows += [("fuse", "required, and makes the plan")]
        rows += [(name, f"{_kind(entry.optional)}, on the plan") for name, entry in PLAN_PASSES.items()]
        rows += [(name, f"optional part of {whole}") for name, whole in OPTIONAL_PARTS.items()]
        say(f"{table(['pass', 'kind'], rows)}\n\nThe pipeline: {','.join(PIPELINE)}")
        return
    if file is None:
        raise UsageError("give a file, or --list-passes")
    require_writable(output, file)
    chosen = None if passes is None else [name for name in shared.names(passes) if name != "none"]
    require_known_passes(chosen or ())
    if chosen is not None and flags.pipeline is not None:
        raise UsageError("give --passes or --pipeline, not both")
    if not verify and chosen != []:
        raise UsageError("passes need a verified program, so --no-verify needs --passes none")
    request = Request(file, flags)
    all_families()  # they declare the internal ops, which the input may hold
    if request.is_pytorch:
        module = request.module()
    else:
        module = frontend.read(request.source, **request.settings, verify=verify)
    if flags.partition and verify:
        module = partition(module)
    if chosen != []:
        chip = choose_target(target)
        options = request.options(chip)
        if chosen:
            skipped = tuple(shared.names(flags.disable_passes))  # and not those of XLA_FLAGS
            options = dataclasses.replace(
                options, pipeline=_with_prerequisites(chosen), disable_passes=skipped
            )
        module = Compilation(module, chip, options).optimized
    text = print_module(module, locations=locations)
    if output:
        write_file(output, text)
    else:
        print(text, end="")


def _kind(optional: bool) -> str:
    return "optional" if optional else "required"


def _with_prerequisites(passes: list[str]) -> tuple[str, ...]:
    """Puts `inline` first where it is needed: all passes but `cse` and `dce` expect an inlined module."""
    first = next((name for name in passes if name not in ("cse", "dce")), "inline")
    return tuple(passes) if first == "inline" else ("inline", *passes)
