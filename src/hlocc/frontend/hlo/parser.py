"""Builds a module from HLO text, in any of the styles that XLA dumps."""

import re
from typing import Any, NamedTuple, NoReturn

from hlocc.errors import Error, InvalidProgramError, ParseError
from hlocc.frontend import checked, literals
from hlocc.frontend.donations import flat_numbers, pair_donors
from hlocc.frontend.hlo.attributes import plain_value
from hlocc.frontend.hlo.forms import convert, out_of_scope
from hlocc.frontend.hlo.shardings import HloShardings
from hlocc.frontend.hlo.syntax import ARRAY, NAME, Declared, HloReader, op_name
from hlocc.frontend.hlo.values import HloValue, Written
from hlocc.frontend.settings import Settings
from hlocc.ir import Computation, Instruction, Module, Shape, build, dtypes, ops
from hlocc.ir.graph import post_order

_MODULE = re.compile(r"HloModule\b[ \t]*(%?[^\s,{]*)")
_ENTRY = re.compile(r"ENTRY\b")
_NAME = re.compile(rf"%?({NAME})")
_DEFINITION = re.compile(rf"(ROOT\s++)?%?({NAME})\s*+=\s*+({ARRAY})?")
_OPCODE = re.compile(r"([a-z][\w-]*+)\s*+\(")
_OPERAND = re.compile(rf"(?:({ARRAY})\s*+)?%?({NAME})(?!\s*[(\[])")
_ELEMENT = re.compile(r"#(\d{1,9})", re.ASCII)
_NUMBER = re.compile(r"\d{1,9}", re.ASCII)
_RESULT_TYPE = re.compile(r"[a-z]\w*+\[[^\[\]]*+\](?:\{[^{}=]*+\}(?=\s*\{))?")
_LITERAL = re.compile(r"(?:[^()]++|\((?:[^()]++|\([^()]*+\))*+\))*+(?=\))")
_ALIAS = re.compile(r"(\{[\d,\s]*\})\s*:\s*\(\s*(\d+)\s*,\s*(\{[\d,\s]*\})")
_DONOR = re.compile(r"\(\s*(\d+)\s*,\s*(\{[\d,\s]*\})")
_ONE_COMPUTATION = frozenset(
    "to_apply calls condition body select scatter true_computation false_computation".split()
)
_SEVERAL_COMPUTATIONS = ("branch_computations", "called_computations")


class _Body(NamedTuple):
    """A computation that is being read. In a bare list of instructions, unknown operands are parameters."""

    scope: dict[str, HloValue]
    made: list[Instruction]
    roots: list[Instruction]
    is_snippet: bool


def parse_hlo(text: str, filename: str, settings: Settings) -> tuple[Module, bool]:
    """Returns the module, and whether it has dynamic shapes."""
    parser = _Parser(text, filename, settings)
    return parser.module(), parser.is_dynamic


class _Parser(HloReader):
    def __init__(self, text: str, filename: str, settings: Settings) -> None:
        super().__init__(text, filename)
        self.settings = settings
        self.computations: dict[str, Computation] = {}
        self.spans: dict[Computation, range] = {}
        self.mentions: list[tuple[int, Computation]] = []
        self.first_error: Error | None = None
        self.shardings = HloShardings("", {}, partition=False)  # until the header is read

    def module(self) -> Module:
        start, title = self.position, self.match(_MODULE)
        header = self._attributes() if title else {}
        try:
            self.shardings = HloShardings(self.text, header, self.settings.partition)
        except Error as error:
            self.fail(str(error), start, type(error))
        self.read_tables()
        entry = self._body("main", is_snippet=True) if _DEFINITION.match(self.text, self.position) else None
        last = entry
        while not self.at_end() or last is None:
            if self.at("HloModule "):
                self.fail("the file holds several modules; give them one at a time")
            position, is_entry = self.position, self.match(_ENTRY)
            if is_entry and entry:
                self.fail("the module has two ENTRY computations", position)
            last = self._computation()
            entry = last if is_entry else entry
            self.read_tables()
        entry = entry or last
        if name := self.settings.entry:
            entry = self.computations.get(name) or self.fail(f"{name} is not defined", start)
        # What is out of scope is read as something else, so it may be the cause of any other error.
        if self.out_of_scope and self.settings.verify:
            self.refuse_out_of_scope(self._unused_spans(entry))
        if self.first_error:
            raise self.first_error
        try:
            replicas, partitions = (int(header.get(key, 1)) for key in ("replica_count", "num_partitions"))
            if min(replicas, partitions) < 1:
                raise InvalidProgramError("a module needs at least one replica and one partition")
            donations = _donations(entry, header)
        except InvalidProgramError as error:
            self.fail(str(error), start, InvalidProgramError)
        except checked.MALFORMED:
            self.fail("the module's aliases, donors or device counts do not fit its entry computation", start)
        module = Module(title[1].lstrip("%") if title else entry.name, entry, donations, replicas, partitions)
        self.shardings.attach(module)
        return module

    def _unused_spans(self, entry: Computation) -> list[range]:
        """Returns the text that the entry does not reach. Callees come first, so one walk backwards finds it."""
        used, unused, mentions = {entry}, [], list(self.mentions)
        for computation, span in reversed(self.spans.items()):
            while mentions and mentions[-1][0] >= span.start:
                callee = mentions.pop()[1]
                if computation in used:
                    used.add(callee)
            if computation not in used:
                unused.append(span)
        return unused[::-1]

    def _computation(self) -> Computation:
        position, name = self.position, self.need(_NAME, "a computation")[1]
        if name in self.computations:
            self.fail(f"the computation {name} is defined twice", position)
        if self.at("("):
            self.bracketed()  # the signature repeats what the instructions say
        if self.take("->"):
            self.shape() if self.at("(") else self.need(_RESULT_TYPE, "a shape")
        self.computations[name] = self._body(name)
        self._attributes()
        self.spans[self.computations[name]] = range(position, self.position)
        return self.computations[name]

    def _body(self, name: str, is_snippet: bool = False) -> Computation:
        body, position = _Body({}, [], [], is_snippet), self.position
        if is_snippet:
            while not self.at_end():
                self._definition(body)
        else:
            self.expect("{")
            self.items("}", lambda: self._definition(body), separator="")
        if not body.made or len(body.roots) > 1:
            self.fail(f"{name} has {'more than one ROOT' if body.made else 'no instructions'}", position)
        root = body.roots[0] if body.roots else body.made[-1]
        instructions = post_order(body.made)
        parameters = [inst for inst in instructions if inst.opcode == "parameter"]
        parameters.sort(key=lambda parameter: parameter.op_as(ops.Parameter).number)
        if any(parameter.op != ops.Parameter(number) for number, parameter in enumerate(parameters)):
            self.fail(f"the parameters of {name} must be numbered from 0 without gaps or repeats", position)
        return Computation(name, parameters, root, instructions)

    def _definition(self, body: _Body) -> None:
        found = self.need(_DEFINITION, "an instruction")
        is_root, name, array = found.groups()
        if name in body.scope:
            self.fail(f"{name} is defined twice", found.start())
        declared = self.array(array, found.start(3)) if array else self.shape() if self.at_shape() else None
        body.scope[name] = value = self._instruction(body, name, declared, found.start(), nested=False)
        if is_root:
            body.roots.append(value.inst)

    def _instruction(
        self, body: _Body, name: str, declared: Declared | None, position: int, nested: bool
    ) -> HloValue:
        opcode, operands, inside = self.need(_OPCODE, "an op")[1], [], ""
        if opcode == "constant":
            inside = self.need(_LITERAL, "a constant's values and ')'")[0]
            self.expect(")")
        elif opcode == "parameter":
            inside = self.need(_NUMBER, "the parameter's number")[0]
            self.expect(")")
        else:
            operands = self.items(")", lambda: self._operand(body))
        attrs = {} if nested or not self.at(",") else self._attributes()
        metadata = attrs.pop("metadata", "")
        source = self.source(metadata) if metadata else None
        try:
            if inside or opcode == "constant":
                inst = self._leaf(opcode, inside, declared, name)
            else:
                written = Written(opcode, declared, operands, attrs, self.settings.verify)
                inst = self.shardings.annotation(written) or convert(written)
                self.is_dynamic |= isinstance(inst.op, ops.SizeOp)
                if what := out_of_scope(written, inst, self.settings.custom_calls):
                    self.note_out_of_scope(what, position, source)
        except (Error, *checked.MALFORMED) as error:
            self._note_error(error, f"{self.location(position)}: {opcode} {name}", source)
            inst = Instruction(ops.AfterAll(), declared.shape if declared else Shape(dtypes.TOKEN))
        try:
            inst = self.shardings.record(inst, opcode, attrs)
        except (Error, *checked.MALFORMED) as error:
            self._note_error(error, f"{self.location(position)}: {opcode} {name}", source)
        location, pending = source or self.location(position), [inst]
        if metadata:
            location = location._replace(op_name=op_name(metadata))
        while pending:
            new = pending.pop()
            if new.location is None:
                new.name, new.location = name, location
                pending += [*new.operands, *(x for callee in new.called() for x in callee.instructions)]
        body.made.append(inst)
        return HloValue(inst, declared or Declared.row_major(inst.shape))

    def _note_error(self, error: BaseException, place: str, source: object) -> None:
        if not isinstance(error, Error):
            error = InvalidProgramError(checked.describe_malformed(error))
        message = f"{place}: {error}" + (f" (from {source})" if source else "")
        self.first_error = self.first_error or type(error)(message)

    def _leaf(self, opcode: str, inside: str, declared: Declared | None, name: str) -> Instruction:
        if declared is None:
            raise ParseError("the shape is missing")
        if opcode == "parameter":
            return build.parameter(int(inside), declared.shape)
        if "..." not in inside:
            return literals.hlo_constant(inside, declared.shape)
        if not self.settings.fill_constants:
            raise ParseError(
                "the file leaves out this constant's values. Dump it again with "
                "XLA_FLAGS=--xla_dump_large_constants=true or as a proto, or pass --fill-constants "
                "(fill_constants=True) to benchmark with made-up values"
            )
        return literals.constant(literals.made_up(declared.shape, name), declared.shape)

    def _operand(self, body: _Body) -> HloValue:
        position = self.position
        if found := self.match(_OPERAND):
            declared, name = self.array(found[1], position) if found[1] else None, found[2]
        else:
            declared = self.shape() if self.at_shape() else None
            if _OPCODE.match(self.text, self.position):
                return self._instruction(body, "", declared, position, nested=True)
            name = self.need(_NAME, "an operand")[1]
        value = body.scope.get(name)
        if value is None and declared and body.is_snippet:
            parameter = build.parameter(sum(x.opcode == "parameter" for x in body.made), declared.shape)
            parameter.name, parameter.location = name, self.location(position)
            body.made.append(parameter)
            value = body.scope[name] = HloValue(parameter, declared)
        if value is None:
            self._undefined(name, position, r"\s*=")
        while index := self.at("#") and self.match(_ELEMENT):
            value = self._element(value, int(index[1]), position)
        if declared and declared.shape != value.declared.shape:
            message = f"{name} is used as {declared.shape}, but is defined as {value.declared.shape}"
            self._note_error(InvalidProgramError(message), str(self.location(position)), None)
        return value

    def _element(self, value: HloValue, index: int, position: int) -> HloValue:
        """Reads a `get-tuple-element` that is written in place, as `%tuple#1`."""
        if index >= min(len(value.inst.shape.elements), len(value.declared.parts)):
            self.fail(f"{value.inst.shape} has no element {index}", position, InvalidProgramError)
        element = build.make(ops.GetTupleElement(index), value.inst)
        element.name, element.location = value.inst.name, value.inst.location
        return HloValue(element, value.declared.parts[index])

    def _undefined(self, name: str, position: int, follower: str) -> NoReturn:
        if re.search(rf"(?m)^[ \t]*(?:ROOT |ENTRY )?%?{re.escape(name)}{follower}", self.text):
            self.fail(
                f"{name} is not defined before this use; definitions come first, and may not form a cycle",
                position,
            )
        self.fail(f"{name} is not defined", position)

    def _attributes(self) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        while key := self.key():
            if key in attrs:
                self.fail(f"the attribute {key} is given twice")
            if key in _ONE_COMPUTATION or self.at("%"):
                attrs[key] = self._computation_value()
            elif key in _SEVERAL_COMPUTATIONS:
                self.expect("{")
                attrs[key] = tuple(self.items("}", self._computation_value))
            else:
                attrs[key] = self.raw_value()
        return attrs

    def _computation_value(self) -> Computation:
        position = self.position
        return self._body("region") if self.at("{") else self._callee(self.need(_NAME, "a name")[1], position)

    def _callee(self, name: str, position: int) -> Computation:
        callee = self.computations.get(name) or self._undefined(name, position, r"\s*[({]")
        self.mentions.append((position, callee))
        return callee


def _donations(entry: Computation, header: dict[str, str]) -> dict[int, int]:
    if "input_output_alias" not in header and "buffer_donor" not in header:
        return {}
    parameters, results = flat_numbers(entry)
    aliases = {
        parameters[int(number), plain_value(path)]: results[plain_value(result)]
        for result, number, path in _ALIAS.findall(header.get("input_output_alias", ""))
    }
    donors = [
        parameters[int(n), plain_value(path)] for n, path in _DONOR.findall(header.get("buffer_donor", ""))
    ]
    return pair_donors(entry, aliases, donors)
