"""A Triton kernel as one text, with hooks for the parts that are generated.

Hooks are written in place. Passing them as `triton.jit` functions would cost compile time at each call.
"""

import hashlib
import linecache
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import count

_HOOK = re.compile(r"\$(\w+)(?:\(([^()]*)\))?")

Hook = str | int | float | Callable[..., str | None]


class Code:
    """The statements of a kernel so far. They hold hlocc's own names and numbers, never a user's text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.indent = ""
        self.compared_floats: set[str] = set()
        self.zeros: set[str] = set()
        self._numbers = count()

    def add(self, statement: str) -> None:
        self.lines.append(self.indent + statement)

    def let(self, expression: str) -> str:
        """Assigns an expression to a new variable, and gives its name."""
        name = f"v{next(self._numbers)}"
        self.add(f"{name} = {expression}")
        return name


class Template:
    """The body of a kernel, which may use `tl` and `libdevice`.

    `$name` stands for a number or an expression. Triton itself decides `if $flag:` while it compiles.
    `$name(x, y)` calls a function with the text of its arguments, which hold no parentheses. What that adds to
    the `Code` comes before the line, and what it returns takes its place in the line.
    """

    def __init__(self, text: str) -> None:
        self._lines = textwrap.dedent(text).strip("\n").splitlines()

    def expand(self, code: Code, hooks: Mapping[str, Hook]) -> None:
        """Adds the body to `code`. A hook may do so too, for a part that several kernels share."""

        def replacement(match: re.Match[str]) -> str:
            hook = hooks[match[1]]
            if callable(hook):
                return hook(*(text.strip() for text in (match[2] or "").split(",") if text)) or ""
            return hook if isinstance(hook, str) else repr(hook)

        outer = code.indent
        for line in self._lines:
            statement = line.lstrip()
            if statement and not statement.startswith("#"):
                code.indent = outer + line.removesuffix(statement)
                code.add(_HOOK.sub(replacement, statement) or "pass")
        code.indent = outer
