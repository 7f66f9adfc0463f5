"""A position in a text, moved by regular expressions."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from hlocc.errors import Error, ParseError, UnsupportedError
from hlocc.frontend import limits
from hlocc.ir import DType, Location, Shape

T = TypeVar("T")

STRING = r'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_BLANK = re.compile(r"(?:\s++|//[^\n]*+|/\*.*?\*/)*+", re.DOTALL)
_BRACKET = re.compile(STRING + r"|->|<=|[(\[{<>}\])]", re.DOTALL)


class Cursor:
    """Always rests on the start of a token: white space and comments are skipped after each move."""

    def __init__(self, text: str, filename: str) -> None:
        self.text = text
        self.filename = filename
        self.position = 0
        self._depth = 0
        self.out_of_scope: dict[int, tuple[str, Location | None]] = {}  # by position
        self.is_dynamic = False  # whether the text has bounded dynamic shapes
        self._line_starts = [0, *(newline.end() for newline in re.finditer("\n", text))]
        self.move_to(0)

    def move_to(self, position: int) -> None:
        self.position = _BLANK.match(self.text, position).end()  # type: ignore[union-attr]

    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def at(self, token: str | tuple[str, ...]) -> bool:
        return self.text.startswith(token, self.position)

    def take(self, token: str) -> bool:
        if not self.text.startswith(token, self.position):
            return False
        self.move_to(self.position + len(token))
        return True

    def expect(self, token: str) -> None:
        if not self.take(token):
            self.fail_expected(repr(token))

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.move_to(found.end())
        return found

    def need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        return self.match(pattern) or self.fail_expected(what)

    def items(self, close: str, item: Callable[[], T], separator: str = ",") -> list[T]:
        """Returns the items up to `close`. All nesting passes through here."""
        self._depth += 1
        if self._depth > limits.NESTING:
            self.fail(f"brackets nest deeper than the limit of {limits.NESTING}", kind=UnsupportedError)
        found: list[T] = []
        while not self.take(close):
            if found and separator and not self.take(separator):
                self.fail_expected(f"{separator!r} or {close!r}")
            found.append(item())
        self._depth -= 1
        return found

    def bracketed(self) -> str:
        """Returns the text from the bracket here to its partner, whatever lies between."""
        start, depth = self.position, 0
        if not self.at(("(", "[", "{", "<")):
            self.fail_expected("an opening bracket")
        for found in _BRACKET.finditer(self.text, start):
            depth += (found[0] in "([{<") - (found[0] in ")]}>")
            if depth == 0:
                self.move_to(found.end())
                return self.text[start : found.end()]
        self.fail("this bracket is never closed; is the file truncated?", start)

    def array_shape(self, dtype: DType, dims: tuple[int, ...], position: int) -> Shape:
        if len(dims) > limits.RANK:
            self.fail(f"an array has more axes than the limit of {limits.RANK}", position, UnsupportedError)
        if math.prod(filter(None, dims)) * dtype.itemsize > limits.ARRAY_BYTES:
            self.fail("an array is larger than the limit of 2^60 bytes", position, UnsupportedError)
        return Shape(dtype, dims)

    def note_out_of_scope(self, what: str, position: int, source: Location | None = None) -> None:
        """Notes something unsupported. Reading goes on, so that one error can list all such things."""
        self.out_of_scope.setdefault(position, (what, source))

    def refuse_out_of_scope(self, unused: Sequence[range] = ()) -> None:
        """Raises one error for all that was noted.

        `unused` are the stretches of the text, in order, that nothing calls.
        """
        found: dict[str, tuple[int, Location | None]] = {}
        for position, (what, source) in sorted(self.out_of_scope.items()):
            before = bisect_right(unused, position, key=lambda span: span.start)
            if not before or position not in unused[before - 1]:
                found.setdefault(what, (position, source))
        if found:
            lines = "".join(
                f"\n  {self.location(position)}: {what}" + (f" (from {source})" if source else "")
                for what, (position, source) in found.items()
            )
            raise UnsupportedError(f"the program uses what hlocc does not support:{lines}")

    def location(self, position: int) -> Location:
        line = bisect_right(self._line_starts, position)
        return Location(self.filename, line, position - self._line_starts[line - 1] + 1)

    def fail(self, message: str, position: int | None = None, kind: type[Error] = ParseError) -> NoReturn:
        place = self.location(self.position if position is None else position)
        raise kind(f"{place}: {message}") from None

    def fail_expected(self, what: str) -> NoReturn:
        if self.at_end():
            self.fail(f"expected {what}, but the file ends here; is it truncated?")
        rest = self.text[self.position : self.position + 40]
        hint = "; is the file truncated?" if len(rest) < 40 and "}" not in rest else ""
        self.fail(f"expected {what}, found {rest[:20].split()[0]!r}{hint}")
