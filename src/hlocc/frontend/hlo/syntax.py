"""The syntax of HLO text: shapes, lists of attributes, and the tables of stack frames."""

import contextlib
import re
from typing import NamedTuple

from hlocc.frontend.cursor import STRING, Cursor
from hlocc.frontend.dynamic.syntax import UNBOUNDED, Bound
from hlocc.ir import Location, Shape, dtypes
from hlocc.ir.graph import is_library_file

NAME = r"[\w.$-]++"
ARRAY = r"[a-z]\w*+\[[^\[\]]*+\](?:\{[^{}=]*+\})?"

_ARRAY = re.compile(ARRAY)
_ARRAY_PARTS = re.compile(r"(\w+)\[([^\]]*)\](?:\{([\d,\s]*))?")
_DIM = re.compile(r"\s*(<=)?\s*(\d{1,19}|\?)\s*", re.ASCII)
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_KEY = re.compile(r",\s*+([A-Za-z_][\w-]*+)\s*=")
_FLAT_BRACES = rf'\{{(?:[^{{}}"]++|{STRING})*+\}}'
_BRACE = re.compile(STRING + r"|[{}]", re.DOTALL)
_WORD = r'(?:\[[^\[\]]*+\]|\([^()]*+\)|[^\s,{}()\[\]"/])++'
# Newer dumps give replica groups as `mesh['a'=2,'b'=4], device_ids=(...) {'b'}`.
_MESH_GROUPS = r"(?:maximal_)?mesh\[[^\]]*\](?:\s*,\s*device_ids=\([^{]*\))?\s*\{[^}]*\}"
_SIMPLE_VALUE = re.compile(rf"{_FLAT_BRACES}|{STRING}|{_MESH_GROUPS}|{_WORD}", re.DOTALL)
_TABLE = re.compile(r"(FileNames|FunctionNames|FileLocations|StackFrames)\b(?!\s*[({])")
_ROW = re.compile(rf"(\d{{1,9}})\s+({STRING}|\{{[^{{}}]*\}})")
_SOURCE_FILE = re.compile(rf"source_file=({STRING})")
_OP_NAME = re.compile(rf"op_name=({STRING})")
_FIELD = re.compile(r"(\w+)=(\d{1,9})\b")
_FRAME = re.compile(r"stack_frame_id=(\d{1,9})")
_SOURCE_LINE = re.compile(r"source_line=(\d{1,9})")
_SOURCE_COLUMN = re.compile(r"source_column=(\d{1,9})")
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|x[0-9A-Fa-f]{2}|.)", re.DOTALL)


class Declared(NamedTuple):
    """A shape as written. `order` is an array's axes from major to minor, and `parts` a tuple's elements."""

    shape: Shape
    order: tuple[int, ...] = ()
    parts: tuple["Declared", ...] = ()

    @staticmethod
    def row_major(shape: Shape) -> "Declared":
        return Declared(shape, tuple(range(shape.rank)), tuple(map(Declared.row_major, shape.elements)))


def unquoted(text: str) -> str:
    def character(escape: re.Match[bytes]) -> bytes:
        code = escape[1]
        if len(code) == 1:
            return {b"n": b"\n", b"t": b"\t", b"r": b"\r"}.get(code, code)
        return bytes([int(code[1:], 16) if code.startswith(b"x") else int(code, 8)])

    if not text.startswith('"'):
        return text
    if "\\" not in text:
        return text[1:-1]
    return _ESCAPE.sub(character, text[1:-1].encode(errors="replace")).decode(errors="replace")


def op_name(metadata: str) -> str:
    return unquoted(found[1]) if (found := _OP_NAME.search(metadata)) else ""


class HloReader(Cursor):
    def __init__(self, text: str, filename: str) -> None:
        super().__init__(text, filename)
        self._arrays: dict[str, Declared] = {}
        self._tables: dict[str, dict[int, str]] = {}
        self._frames: dict[str, Location | None] = {}

    def at_shape(self) -> bool:
        return self.at("(") or bool(_ARRAY.match(self.text, self.position))

    def shape(self) -> Declared:
        if self.take("("):
            parts = tuple(self.items(")", self.shape))
            return Declared(Shape.tuple_of([part.shape for part in parts]), (), parts)
        found = self.need(_ARRAY, "a shape")
        return self.array(found[0], found.start())

    def array(self, text: str, position: int) -> Declared:
        declared = self._arrays.get(text) or self._new_array(_COMMENT.sub("", text), position)
        if position not in self.out_of_scope:
            self._arrays[text] = declared
        return declared

    def _new_array(self, text: str, position: int) -> Declared:
        parts = _ARRAY_PARTS.match(text) or self.fail(f"{text} is not a shape", position)
        dtype = dtypes.BY_NAME.get(parts[1])
        if dtype is None or dtype is dtypes.TUPLE:
            if parts[1] not in ("s1", "u1", "opaque", "buffer"):
                self.fail(f"{parts[1]} is not an element type", position)
            self.note_out_of_scope(f"the element type {parts[1]}", position)
            dtype = dtypes.U8
        dims: list[int] = []
        for word in parts[2].split(",") if parts[2].strip() else ():
            dim = _DIM.fullmatch(word) or self.fail(f"{word.strip()!r} is not the size of an axis", position)
            if dim[2] == "?":
                self.note_out_of_scope(UNBOUNDED, position)
                dims.append(Bound(-1))
            elif dim[1]:
                self.is_dynamic = True
                dims.append(Bound(dim[2]))
            else:
                dims.append(int(dim[2]))
        order = tuple(int(axis[:9]) for axis in reversed(re.findall(r"\d+", parts[3] or "")))
        if order and sorted(order) != list(range(len(dims))):
            self.fail(f"the layout of {text} does not name each axis once", position)
        return Declared(self.array_shape(dtype, tuple(dims), position), order or tuple(range(len(dims))))

    def key(self) -> str | None:
        """Returns the next `, key=` of a list of attributes."""
        if not self.at(","):
            return None
        if found := self.match(_KEY):
            return found[1]
        comma = self.position
        self.take(",")  # a comment may come between
        name = self.need(_BARE_KEY, "an attribute") if not self.at("}") else self.fail("a stray comma", comma)
        return name[1]

    def raw_value(self) -> str:
        if not self.at("(") and (found := self.match(_SIMPLE_VALUE)):
            return found[0]
        start, depth = self.position, 0
        if self.at("("):
            return self.bracketed()
        if not self.at("{"):
            self.fail_expected("an attribute's value")
        for brace in _BRACE.finditer(self.text, start):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if depth == 0:
                self.move_to(brace.end())
                return self.text[start : brace.end()]
        self.fail("this brace is never closed; is the file truncated?", start)

    def read_tables(self) -> None:
        while title := self.match(_TABLE):
            rows = self._tables.setdefault(title[1], {})
            while row := self.match(_ROW):
                rows[int(row[1])] = row[2]

    def source(self, metadata: str) -> Location | None:
        if (file := _SOURCE_FILE.search(metadata)) and (line := _SOURCE_LINE.search(metadata, file.end())):
            column = _SOURCE_COLUMN.search(metadata, file.end())
            return Location(unquoted(file[1]), int(line[1]), int(column[1]) if column else 0)
        if frame := _FRAME.search(metadata):
            if frame[1] not in self._frames:
                self._frames[frame[1]] = self._frame(int(frame[1]))
            return self._frames[frame[1]]
        return None

    def _frame(self, number: int) -> Location | None:
        """The innermost line of a stack that is in the user's own files, or else its innermost line."""

        def fields(table: str, row: int) -> dict[str, int]:
            return {key: int(value) for key, value in _FIELD.findall(self._tables[table][row])}

        innermost = None
        with contextlib.suppress(KeyError):  # people cut the tables out of dumps
            while number:
                frame = fields("StackFrames", number)
                place = fields("FileLocations", frame["file_location_id"])
                file = unquoted(self._tables["FileNames"][place["file_name_id"]])
                location = Location(file, place["line"], place.get("column", 0))
                if not is_library_file(file):
                    return location
                # XLA prints a parent's number plus one, and a parent comes before its child.
                innermost, number = innermost or location, min(frame["parent_frame_id"], number) - 1
        return innermost


_BARE_KEY = re.compile(r"([A-Za-z_][\w-]*+)\s*=")
