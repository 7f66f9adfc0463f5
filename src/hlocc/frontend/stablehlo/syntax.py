"""MLIR's syntax: text to a tree of operations, whatever they mean."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hlocc.errors import ParseError, UnsupportedError
from hlocc.frontend import limits
from hlocc.frontend.stablehlo.attributes import BOUNDS, KEY, QUOTED, SYMBOL, WORD, AttributeReader, Dense
from hlocc.ir import Shape

_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_RESULT = re.compile(r"(%[\w$.-]+)(?::(\d{1,18}))?")
_ALIAS = re.compile(r"([#!][\w$.]+)\s*=")
_RESOURCE = re.compile(r'"?([\w$.-]++)"?\s*:\s*"0x([0-9A-Fa-f]*)"')
_TYPES_ALONE = re.compile(r"\(\s*[a-z!]")
# An op of one result on a line of its own, before another such. A long line holds a constant, and seldom repeats.
_ONE_LINE = re.compile(r"(%[\w$.-]++) = ([^\n]{1,2000}+)\n\s*+(?=%)")
_OPERAND = re.compile(f"({_VALUE.pattern})")
_LAST_LOCATION = re.compile(r" loc\(#\w+\)")
_BLOCK = re.compile(r"\^[\w$.-]+")


@dataclass
class Region:
    arguments: list[tuple[str, Shape]]
    operations: list["Operation"]


@dataclass(slots=True)
class Operation:
    """In the pretty form, attributes without a name are in `bare`."""

    name: str
    position: int
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    bare: list[Any] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)
    types: list[Shape] = field(default_factory=list)
    location: str = ""
    form: int | None = None  # equal for those whose text differs only in names and location


class MlirReader(AttributeReader):
    def __init__(self, text: str, filename: str, is_known_op: Callable[[str], bool]) -> None:
        super().__init__(text, filename)
        self._is_known_op = is_known_op
        self._lines: dict[tuple[str, ...], Operation] = {}  # by the text around their operands

    def read_file(self) -> list[Operation]:
        operations = []
        while not self.at_end():
            if alias := self.match(_ALIAS):
                if bounds := self.match(BOUNDS):
                    self.encodings[alias[1]] = bounds[0]
                else:
                    self.aliases[alias[1]] = self._location() or self.attribute()
                self._lines.clear()
            elif self.at("{-#"):
                self.resources.update(_RESOURCE.findall(self.bracketed()))
            else:
                operations.append(self._operation())
        return operations

    def _value(self) -> str:
        """Reads a value's name. `%x#0` is another way to write `%x`."""
        return self.need(_VALUE, "a value")[0].removesuffix("#0")

    def _argument(self, attrs: list[dict[str, Any]] | None = None) -> tuple[str, Shape]:
        name = self._value()
        self.expect(":")
        shape = self.type()
        found = self.dictionary() if self.at("{") else {}
        if attrs is not None:
            attrs.append(found)
        self._location()
        return name, shape

    def _region(self, arguments: list[tuple[str, Shape]] | None = None) -> Region:
        self.expect("{")
        if self.match(_BLOCK):
            arguments = self.items(")", self._argument) if self.take("(") else []
            self.expect(":")
        return Region(arguments or [], self.items("}", self._operation, separator=""))

    def _operation(self) -> Operation:
        """Reads an operation. Most lines of a model repeat an earlier one but for names, and are not parsed again."""
        position = self.position
        line = _ONE_LINE.match(self.text, position)
        if not line:
            return self._parse_operation()
        text, location = line[2], ""
        if text[-1] == ")" and _LAST_LOCATION.fullmatch(text, start := text.rfind(" ")):
            text, location = text[:start], text[start + 1 :]
        parts = _OPERAND.split(text)
        key, operands = tuple(parts[::2]), parts[1::2]
        if "#0" in text:
            operands = [name.removesuffix("#0") for name in operands]
        if like := self._lines.get(key):
            self.position = line.end()
            return Operation(
                like.name,
                position,
                [line[1]],
                operands,
                like.attrs,
                like.bare,
                [],
                like.types,
                location,
                like.form,
            )
        notes = len(self.out_of_scope)
        op = self._parse_operation()
        is_as_split = (self.position, op.operands, op.location) == (line.end(), operands, location)
        if is_as_split and not op.regions and len(self.out_of_scope) == notes:
            op.form, self._lines[key] = position, op
        return op

    def _parse_operation(self) -> Operation:
        position, results = self.position, list[str]()
        while result := self.match(_RESULT):
            if result[2] and int(result[2]) > limits.LIST_LENGTH:
                self.fail("the op has too many results", position, UnsupportedError)
            results += [result[1], *(f"{result[1]}#{i}" for i in range(1, int(result[2] or 1)))]
            if not self.take(","):
                self.expect("=")
                break
        if quoted := self.match(QUOTED):
            op = Operation(_canonical(quoted[1]), position, results)
            self._generic_form(op)
        else:
            name = self.need(WORD, "an operation")[0]
            op = Operation(_canonical(name), position, results)
            _PRETTY_FORMS.get(op.name, MlirReader._common_form)(self, op)
        op.location = self._location()
        return op

    def _generic_form(self, op: Operation) -> None:
        self.expect("(")
        op.operands = self.items(")", self._value)
        if self.take("<"):
            op.attrs = self.dictionary()
            self.expect(">")
        if self.take("("):
            op.regions = self.items(")", self._region)
        if self.at("{"):
            op.attrs |= self.dictionary()
        self.expect(":")
        op.types = self.signature()

    def _pretty_item(self, op: Operation) -> None:
        if self.at("%"):
            op.operands.append(self._value())
        elif self.take("("):
            self.items(")", lambda: self._pretty_item(op))
        elif self.at("{"):
            op.attrs |= self.dictionary()
        elif key := self.match(KEY):
            op.attrs[key[1] or key[2]] = self.attribute()
        elif self.at("<@"):
            op.bare.append(self.bracketed())
        else:
            op.bare.append(self.attribute())

    def _common_form(self, op: Operation) -> None:
        """Reads an op that has no reader of its own. One that is unknown may have any syntax, so reading ends there."""
        try:
            self._pretty_form(op)
        except ParseError as error:
            if not self._is_known_op(op.name):
                self.note_out_of_scope(f"the op {op.name}", op.position)
                self.refuse_out_of_scope()
            raise ParseError(f"{error} (in {op.name})") from None

    def _pretty_form(self, op: Operation) -> None:
        """Reads the form that most ops have: operands and attributes in any order, then the types."""
        while not self.take(":"):
            if op.bare and isinstance(op.bare[-1], Dense):
                op.types = [op.bare[-1].shape][: len(op.results)]
                if self.at("{"):
                    op.attrs |= self.dictionary()
                return
            if not op.results and self.at(("}", "loc(", "()")) and not op.bare:
                self.take("()")
                return
            if not self.take(","):  # an empty list of operands leaves a comma with nothing after it
                self._pretty_item(op)
        types = self.signature()
        op.types = types[len(types) - len(op.results) :]
        if self.at("{") and not op.results:
            op.attrs |= self.dictionary()

    def _module(self, op: Operation) -> None:
        if self.at("@"):
            op.attrs["sym_name"] = self.attribute()
        if self.take("attributes"):
            op.attrs |= self.dictionary()
        op.regions = [self._region()]

    def _function(self, op: Operation) -> None:
        visibility = self.match(WORD)
        is_private = bool(visibility and visibility[0] == "private")
        symbol = self.need(SYMBOL, "a function's name")
        op.attrs = {"sym_name": symbol[1] or symbol[2], "arg_attrs": [], "res_attrs": []}
        op.attrs |= {"function_type": [], "sym_visibility": "private" if is_private else "public"}
        if _TYPES_ALONE.match(self.text, self.position):  # a declaration
            self.bracketed()
            arguments = []
        else:
            self.expect("(")
            arguments = self.items(")", lambda: self._argument(op.attrs["arg_attrs"]))
        if self.take("->"):
            op.attrs["function_type"] = self.result_types(op.attrs["res_attrs"])
        if self.take("attributes"):
            op.attrs |= self.dictionary()
        op.regions = [self._region(arguments) if self.at("{") or not is_private else Region([], [])]

    def _while(self, op: Operation) -> None:
        def binding() -> str:
            name = self._value()
            self.expect("=")
            op.operands.append(self._value())
            return name

        self.expect("(")
        names = self.items(")", binding)
        op.types = self.signature() if self.take(":") else []
        if self.take("attributes"):
            op.attrs = self.dictionary()
        for keyword in ("cond", "do"):
            self.expect(keyword)
            op.regions.append(self._region(list(zip(names, op.types))))

    def _reduce(self, op: Operation) -> None:
        inits = []
        while self.take("("):
            op.operands.append(self._value())
            self.expect("init:")
            inits.append(self._value())
            self.expect(")")
            self.take(",")
        op.operands += inits
        if self.take("applies"):
            op.attrs["applies"] = _canonical(self.need(WORD, "an operation")[0])
        self.expect("across")
        self._pretty_form(op)
        if "applies" not in op.attrs:
            self.expect("reducer")
            pairs = []
            while self.take("("):
                pairs.append(self.items(")", self._argument))
            op.regions = [self._region([argument for side in zip(*pairs) for argument in side])]

    def _scan(self, op: Operation) -> None:
        self.expect("(")
        inputs = self.items(")", self._value)
        self.expect("inits")
        self.expect("(")
        op.operands = inputs + self.items(")", self._value)
        op.attrs["operandSegmentSizes"] = len(inputs), len(op.operands) - len(inputs)
        while key := self.match(KEY):
            op.attrs[key[1]] = self.attribute()
        if self.take("attributes"):
            op.attrs |= self.dictionary()
        op.regions = [self._region()]
        self._pretty_form(op)

    def _mesh(self, op: Operation) -> None:
        op.attrs["sym_name"] = self.attribute()
        self.expect("=")
        op.attrs["mesh"] = self.bracketed()
        if self.at("{"):
            self.dictionary()

    def _sharded_computation(self, op: Operation) -> None:
        if self.at("<"):
            self.bracketed()
        self.expect("(")
        op.operands = self.items(")", self._value)
        while key := self.match(KEY):
            op.attrs[key[1]] = self.bracketed()
        self.expect("(")
        op.regions = [self._region(self.items(")", self._argument))]
        self._pretty_form(op)


def _canonical(name: str) -> str:
    """Returns an op's name, with MHLO read as StableHLO."""
    return _DEFAULT_DIALECT.get(name) or ("stablehlo" + name[4:] if name.startswith("mhlo.") else name)


_DEFAULT_DIALECT = {"module": "builtin.module", "return": "func.return", "call": "func.call"}
_PRETTY_FORMS = {
    "builtin.module": MlirReader._module,
    "func.func": MlirReader._function,
    "stablehlo.while": MlirReader._while,
    "stablehlo.reduce": MlirReader._reduce,
    "chlo.scan": MlirReader._scan,
    "sdy.mesh": MlirReader._mesh,
    "sdy.manual_computation": MlirReader._sharded_computation,
    "sdy.named_computation": MlirReader._sharded_computation,
}
