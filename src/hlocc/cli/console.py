"""Plain text for terminals and pipes."""

import re
import sys
from collections.abc import Iterable, Sequence

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control characters, so that names and paths from the input cannot steer the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str = "") -> None:
    sys.stdout.write(printable(text) + "\n")  # in one piece, since ranks share the terminal


def remark(text: str) -> None:
    """Prints a line to stderr, beside the command's output."""
    sys.stderr.write(printable(text) + "\n")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lays rows out in columns. A title that starts with `>` marks a column that aligns to the right."""
    lines = [[title.lstrip(">") for title in header], *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    aligns = [str.rjust if title.startswith(">") else str.ljust for title in header]
    return "\n".join(
        "  ".join(align(cell, width) for cell, width, align in zip(line, widths, aligns)).rstrip()
        for line in lines
    )


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(items: Sequence[object], limit: int) -> str:
    """The first `limit` items with commas, and an ellipsis if there are more."""
    return ", ".join(map(str, items if len(items) <= limit else [*items[:limit], "..."]))
