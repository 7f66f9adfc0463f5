"""MLIR's types, attributes and source locations."""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from hlocc.frontend import limits, literals
from hlocc.frontend.cursor import STRING, Cursor
from hlocc.frontend.dynamic.syntax import UNBOUNDED, Bound
from hlocc.ir import Location, Shape, dtypes
from hlocc.ir.graph import is_library_file

WORD = re.compile(r"[A-Za-z_][\w$.]*")
QUOTED = re.compile(r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"')
SYMBOL = re.compile(r'@(?:([\w$.-]+)|"([^"]+)")')
KEY = re.compile(r'(?:([A-Za-z_][\w$.]*+)|"([^"]+)")\s*=')
_NUMBER = re.compile(r"[-+]?(?:0x[0-9A-Fa-f]{1,32}|\d{1,400}(\.\d*)?([eE][-+]?\d+)?)")
_NUMBER_TYPE = re.compile(r":\s*([su]?i\d+|b?f\d\w*|index)\b")
_TENSOR = re.compile(r"tensor\s*+<\s*+((?:\d{1,19}\s*+x\s*+)*+)(\w++|complex<\w++>|![\w$.]++)\s*+>")
_DYNAMIC_TENSOR = re.compile(
    r"<\s*+((?:(?:\d{1,19}|\?)\s*+x\s*+)++)(\w++|complex<\w++>)\s*+,\s*+(#.*)>", re.DOTALL
)
BOUNDS = re.compile(r"#(?:stablehlo|mhlo)\.(?:bounds<|type_extensions<\s*bounds\s*=\s*\[)([\d\s,?]*)\]?\s*>")
_DIALECT_TYPE = re.compile(r"![\w$.]+")
_DENSE = re.compile(r"dense(_resource)?<((?:[^>/]++|//[^\n]*+|/)*+)>")
_RANGE = re.compile(r"(-?\d{1,19})\s*:\s*(-?\d{1,19})(?:\s*:\s*(-?\d{1,19}))?")
_CONV_LABELS = re.compile(r"\[([^\[\]]*+)\]\s*x\s*\[([^\]]*+)\]\s*->\s*\[([^\]]*+)\]")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_LOCATION_ALIAS = re.compile(r"loc\(#\w+\)")
_OP_NAME = re.compile(rf"loc\((?:fused\[)?(?:({STRING})(?!:)|(#[\w$.]+))")
_LOCATION_PART = re.compile(rf"({STRING})(?::(\d{{1,9}})(?::(\d{{1,9}}))?)?|(#[\w$.]+)")

_ELEMENT_TYPES = {
    **{name: dtype for name, dtype in dtypes.BY_NAME.items() if dtype.is_float},
    **{f"{sign}i{t.bits}": t for t in dtypes.BY_NAME.values() if t.kind == "signed" for sign in ("", "s")},
    **{f"ui{t.bits}": t for t in dtypes.BY_NAME.values() if t.kind == "unsigned"},
    "i1": dtypes.PRED,
    "index": dtypes.S64,
    "complex<f32>": dtypes.C64,
    "complex<f64>": dtypes.C128,
}
_STAND_IN = Shape(dtypes.F32)  # for a type that is out of scope, which is refused before anything reads it


class Dense(NamedTuple):
    """The unparsed elements of a `dense<...>` attribute, or the name of a `dense_resource<...>`."""

    text: str
    shape: Shape
    is_resource: bool = False

    def array(self) -> np.ndarray:
        """Returns the array, or a scalar if one value stands for all its elements."""
        if self.text.startswith('"0x'):
            return literals.from_hex(self.text[3:-1], self.shape)
        return literals.from_text(self.text, self.shape, splat="[" not in self.text, signless=True)

    def values(self) -> Any:
        """Returns the elements as nested tuples."""
        if max(self.shape.size, *self.shape.dims, 0) > limits.LIST_LENGTH:
            raise ValueError(f"{self.shape} is too large for an attribute")
        return _frozen(np.broadcast_to(self.array(), self.shape.dims).tolist())


def as_json(attribute: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return value.values() if isinstance(value, Dense) else value

    return json.dumps(plain(attribute), default=str)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def unescaped(text: str) -> str:
    def character(escape: re.Match[bytes]) -> bytes:
        code = escape[1]
        return bytes([int(code, 16)]) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)

    if "\\" not in text:
        return text
    return _ESCAPE.sub(character, text.encode(errors="replace")).decode(errors="surrogateescape")


class AttributeReader(Cursor):
    """Lists become tuples, and dictionaries and StableHLO's structures dicts. Other dialects' stay text."""

    def __init__(self, text: str, filename: str) -> None:
        super().__init__(text, filename)
        self.aliases: dict[str, Any] = {}
        self.encodings: dict[str, str] = {}  # the text of the aliases that give bounds
        self.resources: dict[str, str] = {}
        self._shapes: dict[str, Shape] = {}
        self._sources: dict[str, Location | None] = {}

    def type(self) -> Shape:
        start = self.position
        if found := self.match(_TENSOR):
            if found[0] not in self._shapes:
                element = str(self.aliases.get(found[2], found[2]))
                if element.lower() not in _ELEMENT_TYPES:
                    self.note_out_of_scope(
                        "quantized types" if "!" in found[2] else f"the element type {element}", start
                    )
                    return _STAND_IN
                dims = tuple(map(int, found[1].split("x")[:-1]))
                self._shapes[found[0]] = self.array_shape(_ELEMENT_TYPES[element.lower()], dims, start)
            return self._shapes[found[0]]
        if self.take("tuple<"):
            return Shape.tuple_of(self.items(">", self.type))
        if self.take("tensor"):
            return self._unusual_tensor(self.bracketed(), start)
        name = self.need(_DIALECT_TYPE, "a type")[0]
        if name in ("!stablehlo.token", "!mhlo.token"):
            return Shape(dtypes.TOKEN)
        if name == "!stablehlo.future":
            self.expect("<")
            shapes = self.items(">", self.type)
            return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)
        if isinstance(self.aliases.get(name), Shape):
            return self.aliases[name]
        self.note_out_of_scope("quantized types" if "quant" in name else f"the type {name}", start)
        if self.at("<"):
            self.bracketed()
        return _STAND_IN

    def _unusual_tensor(self, text: str, start: int) -> Shape:
        if shape := self._bounded_tensor(text, start):
            self.is_dynamic = True
            return shape
        if "?" in text or "*" in text:
            self.note_out_of_scope(UNBOUNDED, start)
        elif "!" in text:
            self.note_out_of_scope("quantized types", start)
        elif "#" in text:
            self.note_out_of_scope("tensors with an encoding", start)
        else:
            self.fail(f"tensor{text[:40]} is not a type", start)
        return _STAND_IN

    def _bounded_tensor(self, text: str, start: int) -> Shape | None:
        """Reads `<?x3xf32, #stablehlo.bounds<8, ?>>`, if each dynamic axis has a bound."""
        found = _DYNAMIC_TENSOR.fullmatch(text)
        encoding = found and BOUNDS.fullmatch(self.encodings.get(found[3].strip(), found[3].strip()))
        if not (found and encoding) or found[2].lower() not in _ELEMENT_TYPES:
            return None
        sizes, bounds = (re.findall(r"\d{1,19}|\?", part) for part in (found[1], encoding[1]))
        if len(sizes) != len(bounds):
            self.fail(f"tensor{text[:80]} must have a bound or a ? for each axis", start)
        if ("?", "?") in zip(sizes, bounds):
            return None
        dims = tuple(Bound(bound) if size == "?" else int(size) for size, bound in zip(sizes, bounds))
        return self.array_shape(_ELEMENT_TYPES[found[2].lower()], dims, start)

    def result_types(self, attrs: list[dict[str, Any]] | None = None) -> list[Shape]:
        def annotated() -> Shape:
            shape, found = self.type(), self.dictionary() if self.at("{") else {}
            if attrs is not None:
                attrs.append(found)
            return shape

        return self.items(")", annotated) if self.take("(") else [self.type()]

    def signature(self) -> list[Shape]:
        """Returns the result types of `(a, b) -> c` and `a -> c`, or all the types of `a, b`."""
        types = self.result_types()
        while self.take(","):
            types.append(self.type())
        return self.result_types() if self.take("->") else types

    def dictionary(self) -> dict[str, Any]:
        self.expect("{")
        return dict(self.items("}", self._entry))

    def _entry(self) -> tuple[str, Any]:
        if key := self.match(KEY):
            return key[1] or key[2], self.attribute()
        return (self.match(QUOTED) or self.need(WORD, "an attribute's name"))[0].strip('"'), True

    def attribute(self) -> Any:
        if self.at("["):
            return self._list()
        if bounds := self.match(_RANGE):
            return int(bounds[1]), int(bounds[2]), int(bounds[3] or 1)
        if number := self.match(_NUMBER):
            return self._number(number)
        if self.at("{"):
            return self.dictionary()
        if dense := self.match(_DENSE):
            self.expect(":")
            return Dense(dense[2].strip(), self.type(), bool(dense[1]))
        if self.take("array<"):
            self.need(WORD, "an element type")
            self.take(":")
            return tuple(self.items(">", self.attribute))
        if text := self.match(QUOTED):
            return unescaped(text[1])
        if symbol := self.match(SYMBOL):
            return symbol[1] or symbol[2]
        if self.at("("):
            return self.signature()
        if self.at(("tensor<", "tuple<", "!")):
            return self.type()
        if self.at("loc("):
            return self._location()
        if self.take("#") or self.at("<"):
            return self._dialect_attribute()
        word = self.need(WORD, "an attribute")[0]
        return word + self.bracketed() if self.at("<") else {"true": True, "false": False}.get(word, word)

    def _list(self) -> tuple[Any, ...]:
        if labels := self.match(_CONV_LABELS):
            return tuple([label.strip() for label in part.split(",")] for part in labels.groups())
        self.expect("[")
        first = tuple(self.items("]", self.attribute))
        if not self.take("x"):
            return first
        self.expect("[")
        return first, tuple(self.items("]", self.attribute))

    def _number(self, number: re.Match[str]) -> int | float:
        suffix = self.match(_NUMBER_TYPE)
        if "x" not in number[0]:
            return float(number[0]) if number[1] or number[2] else int(number[0])
        value = int(number[0], 16)
        dtype = _ELEMENT_TYPES.get(suffix[1].lower() if suffix else "")
        if dtype and dtype.is_float and 0 <= value < 1 << dtype.bits:
            return float(np.array(value, f"u{dtype.itemsize}").view(dtype.numpy))
        return value

    def _dialect_attribute(self) -> Any:
        """Returns the inside of `#d.name<key = value, ...>` as a dict, or the last word of `#d<enum CASE>`."""
        start = self.position - 1
        name = found[0] if (found := self.match(WORD)) else ""
        if not self.at("<"):
            return self.aliases.get(f"#{name}", name)
        if name.partition(".")[0] not in ("stablehlo", "mhlo", "chlo", ""):
            return self.bracketed()
        self.expect("<")
        self.take("raw ")
        if KEY.match(self.text, self.position) or self.at(">"):
            return dict(self.items(">", self._entry))
        values = self.items(">", self._loose_item, separator="")
        return values[-1] if values else self.fail("expected an attribute", start)

    def _loose_item(self) -> Any:
        self.take(",")
        if self.at("(") and self.text[self.position + 1 : self.position + 2].isdigit():
            return self.bracketed() + self.need(_NUMBER, "a size")[0]  # a part of a mesh axis
        return self._entry()[1] if KEY.match(self.text, self.position) else self.attribute()

    def _location(self) -> str:
        if found := self.match(_LOCATION_ALIAS):
            return found[0]
        return "loc" + self.bracketed() if self.at("loc(") and self.take("loc") else ""

    def op_name(self, location: str) -> str:
        """Returns the name that a `loc(...)` starts with, or "" if it starts with a line."""
        for _ in range(limits.NESTING):
            if not (found := _OP_NAME.match(location)):
                break
            if found[1]:
                return unescaped(found[1][1:-1])
            location = str(self.aliases.get(found[2]))
        return ""

    def source(self, location: str, depth: int = 0) -> Location | None:
        """Returns the innermost line in a `loc(...)`, of the user's own files if it has one.

        Its aliases are known once the file is read.
        """
        if location not in self._sources:
            self._sources[location] = None
            for file, line, column, alias in _LOCATION_PART.findall(location):
                found = None
                if line:
                    found = Location(unescaped(file[1:-1]), int(line), int(column or 0))
                elif isinstance(self.aliases.get(alias), str) and depth < limits.NESTING:
                    found = self.source(self.aliases[alias], depth + 1)
                if found and not is_library_file(found.file):
                    self._sources[location] = found
                    break
                self._sources[location] = self._sources[location] or found
        return self._sources[location]
