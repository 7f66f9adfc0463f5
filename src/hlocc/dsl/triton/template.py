"""A Triton kernel as one text, with hooks for the parts that are generated.

A `triton.jit` function with functions as constants would compile as fast, but it has a fixed list of
parameters, whereas a fused kernel has one for each array and stride that its hooks turn out to need.
"""

import hashlib
import linecache
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import count

from hlocc.targets import Target

_HOOK = re.compile(r"\$(\w+)(?:\(([^()]*)\))?")

Hook = str | int | float | Callable[..., str | None]


class Code:
    """The statements of a kernel so far. They hold hlocc's own names and numbers, never a user's text."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lines: list[str] = []
        self.indent = ""
        self.zeros: set[str] = set()  # the float constants that equal zero
        self.bf16_values: set[str] = set()  # the f32 tensors that rounding to bf16 would not change
        self.compares_with_zero = False
        self._numbers = count()

    def add(self, statement: str) -> None:
        self.lines.append(self.indent + statement)

    def let(self, expression: str) -> str:
        """Assigns an expression to a new variable, and gives its name."""
        name = f"v{next(self._numbers)}"
        self.add(f"{name} = {expression}")
        return name

    def kernel(self, name: str, parameters: Iterable[str]) -> object:
        """The statements as a `triton.jit` function. Only a worker may call this."""
        return _jit(name, "\n    ".join([f"def {name}({', '.join(parameters)}):", *self.lines]) + "\n")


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


@lru_cache(maxsize=256)
def _jit(name: str, text: str) -> object:
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    # Triton reads a function's source through `inspect`, which looks in this cache.
    path = f"<hlocc-{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    scope: dict[str, object] = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(text, path, "exec"), scope)
    return triton.jit(scope[name])
