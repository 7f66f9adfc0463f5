"""What the commands share: their options, and the way from a file to a compiled program."""

import contextlib
import functools
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from hlocc import api, frontend, timings
from hlocc.cli.console import format_seconds, remark, table
from hlocc.errors import UsageError
from hlocc.ir import Module
from hlocc.options import Options
from hlocc.passes.expand import CUSTOM_CALLS
from hlocc.program import artifact
from hlocc.program.thunks import Program
from hlocc.runtime import devices
from hlocc.runtime.collectives import world
from hlocc.targets import Target, parse_target, runs_on

Source = Annotated[Path, typer.Argument(metavar="FILE", help="HLO or StableHLO; - is standard input.")]
SourceOrArtifact = Annotated[
    Path, typer.Argument(metavar="FILE", help="HLO, StableHLO or an .hlx; - is standard input.")
]
TargetName = Annotated[
    str | None,
    typer.Option(
        "--target", "-t", metavar="T", help="cpu, gfx... or sm_... [default: this machine's GPU, else cpu]"
    ),
]
DeviceName = Annotated[str | None, typer.Option("--device", metavar="D", help="emulator, cpu, gpu or gpu:N.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option(
        "--input", "-i", metavar="FILE", help=".npy, .npz or .safetensors; repeat for more. [default: random]"
    ),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of random inputs.")]
DisablePasses = Annotated[
    list[str] | None, typer.Option("--disable-passes", metavar="A,B", help="Optional passes to skip.")
]
Pipeline = Annotated[
    str | None,
    typer.Option("--pipeline", metavar="A,B", help="The passes to run, in place of the default list."),
]
Deterministic = Annotated[bool, typer.Option("--deterministic", help="Give the same bits on every run.")]
Libraries = Annotated[
    bool | None,
    typer.Option("--libraries/--no-libraries", help="Call vendor libraries, or only generated kernels."),
]
Autotune = Annotated[
    bool, typer.Option("--autotune", help="Time candidate kernels on this machine's device.")
]
FillConstants = Annotated[
    bool, typer.Option("--fill-constants", help="Make up the values of elided constants, for benchmarking.")
]
Timings = Annotated[bool, typer.Option("--timings", help="Print the time of each phase.")]


def names(lists: Sequence[str] | None) -> list[str]:
    return [name for text in lists or () for name in text.replace(",", " ").split()]


@dataclass
class Request:
    file: Path
    disable_passes: Sequence[str] | None = None
    pipeline: str | None = None
    deterministic: bool = False
    libraries: bool | None = None
    autotune: bool = False
    fill_constants: bool = False

    @functools.cached_property
    def is_artifact(self) -> bool:
        with contextlib.suppress(OSError):
            if self.file.is_file():  # a pipe can be read only once
                with self.file.open("rb") as stream:
                    return stream.read(2) == b"PK"
        return False

    @functools.cached_property
    def source(self) -> frontend.Source:
        if self.is_artifact:
            raise UsageError(
                f"{self.file} is already compiled, and this needs the program's HLO or StableHLO"
            )
        with timings.phase("read"):
            if str(self.file) == "-":
                return frontend.load_source(sys.stdin.buffer, "<stdin>")
            return frontend.load_source(self.file)

    def module(self) -> Module:
        source = self.source
        with timings.phase("parse"):
            return frontend.read(source, fill_constants=self.fill_constants, custom_calls=CUSTOM_CALLS)

    def options(self, target: Target) -> Options:
        return api.resolve_options(
            target,
            disable_passes=names(self.disable_passes),
            pipeline=None if self.pipeline is None else names([self.pipeline]),
            deterministic=self.deterministic,
            libraries=self.libraries,
            autotune=self.autotune,
        )

    def compile(self, target: Target) -> Program:
        return api.compile_program(
            self.source, target, self.options(target), fill_constants=self.fill_constants
        )

    def programs(self, target_name: str | None, device: str | None = None) -> list[Program]:
        """Those of an artifact, or else the one that the source compiles to."""
        if not self.is_artifact:
            return [self.compile(choose_target(target_name, device))]
        if self != Request(self.file):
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
    return parse_target(devices.default_target(device) if name is None else name)


def rank() -> int:
    member = world()
    return member.rank if member else 0


def for_this_rank(paths: Sequence[Path] | None, must_differ: bool = False) -> list[Path]:
    """Under mpirun, `{rank}` in a path gives each process its own file."""
    for path in paths or ():
        if must_differ and world() and "{rank}" not in str(path):
            raise UsageError(f"every rank would write {path}; put {{rank}} in its name")
    return [Path(str(path).replace("{rank}", str(rank()))) for path in paths or ()]


@contextlib.contextmanager
def timed(wanted: bool) -> Iterator[None]:
    start = time.perf_counter()
    with timings.recording() as seconds:
        yield
    if wanted:
        seconds["total"] = time.perf_counter() - start
        remark(table(["phase", ">time"], [(name, format_seconds(spent)) for name, spent in seconds.items()]))


def write_file(path: Path, data: str | bytes) -> None:
    artifact.write_atomically(path, data.encode(errors="backslashreplace") if isinstance(data, str) else data)


def require_writable(path: Path | None, source: Path) -> None:
    """Fails before the work is done rather than after."""
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.absolute().parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_file() and source.is_file() and path.samefile(source):
        raise UsageError(f"writing {path} would overwrite the input")
