"""`hlocc cache`."""

from typing import Annotated

import typer

from hlocc import config
from hlocc.cli.console import say
from hlocc.cli.request import option
from hlocc.runtime.device import format_bytes
from hlocc.toolchain import open_cache

app = typer.Typer(help="Look after the cache of compiled code.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def stats() -> None:
    """Print the cache's folder and size."""
    found = open_cache().stats()
    say(f"folder   {found.folder}")
    say(f"entries  {found.entries:,}")
    say(f"size     {format_bytes(found.size)}")
    say(f"limit    {format_bytes(found.limit)}")


@app.command()
def prune(
    size: Annotated[str | None, option("--size SIZE", "Such as 500M. [default: the cache's limit]")] = None,
) -> None:
    """Remove the least recently used entries until the rest fit."""
    _report(open_cache().prune(None if size is None else config.CACHE_SIZE.read(size, "--size")))


@app.command()
def clear() -> None:
    """Remove every entry."""
    _report(open_cache().clear())


def _report(removed: int) -> None:
    left = open_cache().stats()
    say(f"entries removed: {removed:,}; left: {left.entries:,} ({format_bytes(left.size)})")
