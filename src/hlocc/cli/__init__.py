"""The `hlocc` command."""

import contextlib
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import hlocc
from hlocc.cli import bench, cache, compile, doctor, inspect, opt, run
from hlocc.cli.console import printable
from hlocc.cli.request import with_compiler_flags
from hlocc.errors import Error

app = typer.Typer(
    help="Compile and run HLO and StableHLO on AMD GPUs, NVIDIA GPUs and CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (run.run, compile.compile, inspect.inspect, opt.opt, bench.bench):
    app.command()(with_compiler_flags(_command))
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")

_log = logging.getLogger("hlocc")


def _show_version(wanted: bool) -> None:
    if wanted:
        try:
            print(f"hlocc {hlocc.__version__}")
        except ModuleNotFoundError:
            print("hlocc (not installed)")
        raise typer.Exit


@app.callback()
def _options(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log cache hits, and show tracebacks.")
    ] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    if verbose:
        _log.addHandler(logging.StreamHandler())
        _log.setLevel(logging.DEBUG)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command, and exits. A failure is one message on stderr and a non-zero status."""
    for stream, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream) is None:  # the caller closed it
            setattr(sys, stream, open(os.devnull, mode))  # noqa: SIM115
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(printable(f"warning: {message}"), file=sys.stderr)
        try:
            app(_without_truth_values(sys.argv[1:] if arguments is None else arguments), prog_name="hlocc")
        except Error as error:
            _fail(f"error: {error}", 1)
        except BrokenPipeError:
            with contextlib.suppress(OSError):  # Python would complain again when it flushes at exit
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(1)
        except MemoryError as error:
            _fail(f"error: this machine is out of memory. {error}", 1)
        except OSError as error:
            _fail(f"error: {error}", 1)
        except Exception as error:
            _fail(
                f"internal error: {error!r}\nThis is a bug in hlocc; `hlocc --verbose ...` shows where.", 70
            )
    sys.exit(0)


def _without_truth_values(arguments: Sequence[str]) -> list[str]:
    """Rewrites a switch from the form of XLA's tools, `--print_literals=true`, to Typer's."""
    kept = [word for word in arguments if not re.fullmatch(r"--print[_-]literals=(false|0)", word)]
    return [re.sub(r"^(--print[_-]literals)=(true|1)$", r"\1", word) for word in kept]


def _fail(message: str, status: int) -> NoReturn:
    if _log.isEnabledFor(logging.DEBUG):
        traceback.print_exc()
    print(printable(message), file=sys.stderr)
    sys.exit(status)
