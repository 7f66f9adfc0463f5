"""What the commands share: their options, and the way from a file to a compiled program."""

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from hlocc import driver, frontend, pytorch, timings
from hlocc.cli.console import format_seconds, remark, table
from hlocc.errors import UsageError
from hlocc.ir import Module
from hlocc.ir.printer import print_module
from hlocc.options import Options
from hlocc.program import artifact
from hlocc.program.thunks import Program
from hlocc.runtime import devices
from hlocc.runtime.collectives import world
from hlocc.targets import Target, parse_target, runs_on


def option(usage: str, help: str, min: int | None = None) -> Any:
    """A Typer option from its names and its value's placeholder, as in `--output -o FILE`."""
    *names, last = usage.split()
    if last.startswith("-"):
        return typer.Option(*names, last, help=help)
    return typer.Option(*names, metavar=last, help=help, min=min)


Source = Annotated[
    Path, typer.Argument(metavar="FILE", help="HLO, StableHLO or a .pt2; - is standard input.")
]
SourceOrArtifact = Annotated[
    Path, typer.Argument(metavar="FILE", help="HLO, StableHLO, a .pt2 or an .hlx; - is standard input.")
]
TargetName = Annotated[
    str | None, option("--target -t T", "cpu, gfx... or sm_... [default: this machine's GPU, else cpu]")
]
DeviceName = Annotated[str | None, option("--device D", "emulator, cpu, gpu or gpu:N.")]
Inputs = Annotated[
    list[Path] | None,
    option("--input -i FILE", ".npy, .npz or .safetensors; repeat for more. [default: random]"),
]
Seed = Annotated[int, option("--seed N", "The seed of random inputs.", min=0)]
_Timings = Annotated[bool, option("--timings", "Print the time of each phase.")]


class Flags(NamedTuple):
    """The compiler's options, which every command that reads a program takes."""

    disable_passes: Annotated[
        list[str] | None, option("--disable-passes A,B", "Optional passes to skip.")
    ] = None
    pipeline: Annotated[
        str | None, option("--pipeline A,B", "The passes to run, in place of the default list.")
    ] = None
    deterministic: Annotated[bool, option("--deterministic", "Give the same bits on every run.")] = False
    libraries: Annotated[
        bool | None, option("--libraries/--no-libraries", "Call vendor libraries, or only generated kernels.")
    ] = None
    autotune: Annotated[bool, option("--autotune", "Time candidate kernels on this machine's device.")] = (
        False
    )
    fill_constants: Annotated[
        bool, option("--fill-constants", "Make up the values of elided constants, for benchmarking.")
    ] = False
    partition: Annotated[bool, option("--partition", "Take one device's part of a sharded program.")] = False
    dims: Annotated[
        list[str] | None, option("--dim NAME=N", "A symbolic size of an export; repeat for more.")
    ] = None


def with_compiler_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command an option for each field of its parameter `flags`, and `--timings`."""

    def run(*, show_timings: _Timings = False, **arguments: Any) -> None:
        flags, start = Flags(*map(arguments.pop, Flags._fields)), time.perf_counter()
        with timings.recording() as seconds:
            command(flags=flags, **arguments)
        if show_timings:
            seconds["total"] = time.perf_counter() - start
            remark(table(["phase", ">time"], zip(seconds, map(format_seconds, seconds.values()))))

    parameters = {**inspect.signature(command).parameters, **inspect.signature(Flags).parameters}
    del parameters["flags"]
    switch = inspect.signature(run).parameters["show_timings"]
    run.__signature__ = inspect.Signature([*parameters.values(), switch])  # type: ignore[attr-defined]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    return run


def names(lists: Sequence[str] | None) -> list[str]:
    return [name for text in lists or () for name in text.replace(",", " ").split()]


def _sizes(dims: Sequence[str] | None) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in names(dims):
        name, _, size = text.partition("=")
        if not size.isdecimal() or sizes.setdefault(name, int(size)) != int(size):
            raise UsageError(f"--dim takes each name once, with a whole number, as in b=8; not {text!r}")
    return sizes


@dataclass
class Request:
    file: Path
    flags: Flags

    @functools.cached_property
    def is_pytorch(self) -> bool:
        return pytorch.is_exported(self.file)

    @functools.cached_property
    def _pytorch_module(self) -> Module:
        with timings.phase("read"):
            return pytorch.read_module(self.file)

    @functools.cached_property
    def is_artifact(self) -> bool:
        with contextlib.suppress(OSError):
            if self.file.is_file() and not self.is_pytorch:  # a pipe can be read only once
                with self.file.open("rb") as stream:
                    return stream.read(2) == b"PK"
        return False

    @functools.cached_property
    def source(self) -> frontend.Source:
        if self.is_artifact:
            raise UsageError(
                f"{self.file} is already compiled, and this needs the program's HLO or StableHLO"
            )
        if self.is_pytorch:
            return frontend.Source(print_module(self._pytorch_module, locations=True), str(self.file))
        with timings.phase("read"):
            is_piped = str(self.file) == "-"
            source = (
                frontend.load_source(sys.stdin.buffer, "<stdin>")
                if is_piped
                else frontend.load_source(self.file)
            )
            if export := source.polymorphic:
                return frontend.Source(
                    export.text_for(export.shapes_for(_sizes(self.flags.dims))), source.filename
                )
        if self.flags.dims:
            raise UsageError(f"--dim does not apply: {self.file} is not an export of JAX with symbolic sizes")
        return source

    def module(self) -> Module:
        if self.is_pytorch:
            return self._pytorch_module
        return driver.read_module(self.source, **self.settings)

    @property
    def settings(self) -> dict[str, Any]:
        """Those of the front end."""
        return {"fill_constants": self.flags.fill_constants, "partition": self.flags.partition}

    def options(self, target: Target) -> Options:
        flags = self.flags
        return driver.resolve_options(
            target,
            disable_passes=names(flags.disable_passes),
            pipeline=None if flags.pipeline is None else names([flags.pipeline]),
            deterministic=flags.deterministic,
            libraries=flags.libraries,
            autotune=flags.autotune,
        )

    def compile(self, target: Target) -> Program:
        if self.is_pytorch:
            return driver.compile_module(self._pytorch_module, target, self.options(target))
        return driver.compile_source(self.source, target, self.options(target), **self.settings)

    def compilation(self, target: Target, listings: bool = False) -> driver.Compilation:
        """A compile that keeps its stages, and so bypasses the cache of programs."""
        return driver.Compilation(self.module(), target, self.options(target), listings=listings)

    def programs(self, target_name: str | None, device: str | None = None) -> list[Program]:
        """The programs in an .hlx, or else the one that the source compiles to."""
        if not self.is_artifact:
            return [self.compile(choose_target(target_name, device))]
        if self.flags != Flags():
            raise UsageError(f"{self.file} is already compiled, so options for the compiler do not apply")
        programs = artifact.read(self.file)
        chosen = [program for program in programs if target_name is None or _is_for(program, target_name)]
        if not chosen:
            held = ", ".join(program.target for program in programs)
            raise UsageError(f"{self.file} holds no code for {target_name}, only for {held}")
        return chosen


def _is_for(program: Program, target_name: str) -> bool:
    wanted = parse_target(target_name)
    if not wanted.is_gpu or not program.is_gpu:
        return program.target == wanted.name or program.target.startswith(f"{wanted.name}:")
    return program.target == wanted.name or runs_on(parse_target(program.target), wanted.name)


def choose_target(name: str | None, device: str | None = None) -> Target:
    return devices.local_target(devices.default_target(device) if name is None else name)


def rank() -> int:
    member = world()
    return member.rank if member else 0


def for_this_rank(paths: Sequence[Path] | None, must_differ: bool = False) -> list[Path]:
    """Fills in `{rank}` in each path, so that under mpirun each process has its own file."""
    for path in paths or ():
        if must_differ and world() and "{rank}" not in str(path):
            raise UsageError(f"every rank would write {path}; put {{rank}} in its name")
    return [Path(str(path).replace("{rank}", str(rank()))) for path in paths or ()]


def write_file(path: Path, data: str | bytes) -> None:
    artifact.write_atomically(path, data.encode(errors="backslashreplace") if isinstance(data, str) else data)


def require_writable(path: Path | None, source: Path) -> None:
    """Checks an output's path, so that a command fails before its work rather than after."""
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.absolute().parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_file() and source.is_file() and path.samefile(source):
        raise UsageError(f"writing {path} would overwrite the input")
