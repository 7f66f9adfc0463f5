"""Builds a module from StableHLO's functions and regions."""

from dataclasses import replace

from hlocc.errors import Error, InvalidProgramError, ParseError, UnsupportedError
from hlocc.frontend import checked, limits, literals
from hlocc.frontend.annotations import ANNOTATIONS, Annotations
from hlocc.frontend.donations import flat_numbers, pair_donors
from hlocc.frontend.dynamic.syntax import SIZE_CALLS
from hlocc.frontend.settings import Settings
from hlocc.frontend.sharding import parse_mesh, parse_named_meshes
from hlocc.frontend.stablehlo import shardings
from hlocc.frontend.stablehlo.attributes import SYMBOL
from hlocc.frontend.stablehlo.forms import FORMS, composite
from hlocc.frontend.stablehlo.operations import convert_operation, custom_call_target, is_plain_op
from hlocc.frontend.stablehlo.syntax import MlirReader, Operation, Region
from hlocc.ir import Computation, Instruction, Location, Module, Shape, build, ops
from hlocc.ir.graph import post_order

_CONSTANTS = ("stablehlo.constant", "chlo.constant", "sdy.constant", "arith.constant")
_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_MAX_BRANCHES_SHARING_CAPTURES = 32  # each has a parameter for the captures of all, which is quadratic
_INLINE_REGIONS = ("sdy.manual_computation", "sdy.named_computation", "stablehlo.async_start")
_TERMINATORS = ("func.return", "stablehlo.return", "sdy.return")
_STRUCTURE = {
    *_CONSTANTS,
    *_CONTROL_FLOW,
    *_INLINE_REGIONS,
    *_TERMINATORS,
    *shardings.CONSTRAINTS,
    "func.call",
    "stablehlo.composite",
}

Scope = dict[str, Instruction]


class _LocatedError(Exception):
    """Carries an error that already names its place past the operations that enclose it."""


def _is_known_op(name: str) -> bool:
    return name in _STRUCTURE or name in FORMS or is_plain_op(name)


def parse_stablehlo(text: str, filename: str, settings: Settings) -> tuple[Module, bool]:
    """Returns the module, and whether it has dynamic shapes."""
    reader = MlirReader(text, filename, _is_known_op)
    top = Operation("builtin.module", 0, regions=[Region([], reader.read_file())])
    while [op.name for op in top.regions[0].operations] == ["builtin.module"]:
        top = top.regions[0].operations[0]
        if len(top.regions) != 1:
            reader.fail("a module must have one region", top.position)
    try:
        return _Importer(reader, settings).module(top), reader.is_dynamic
    except _LocatedError as located:
        raise located.args[0] from None
    except checked.MALFORMED as error:
        reader.fail(f"the module is malformed: {checked.describe_malformed(error)}", top.position)


def _free_values(regions: list[Region]) -> list[str]:
    """Returns the values that the regions use and do not define."""
    free: dict[str, None] = {}
    for region in regions:
        defined = {name for name, _ in region.arguments}
        for op in region.operations:
            used = op.operands + _free_values(op.regions)
            free.update((name, None) for name in used if name not in defined)
            defined.update(op.results)
    return list(free)


def _is_constant(value: Instruction) -> bool:
    return (value.operands[0] if value.opcode == "broadcast" else value).opcode == "constant"


def _follows_from_shapes(op: Operation, result: Instruction, operands: list[Instruction]) -> bool:
    """Whether the operation became one instruction, which only its text and its operands' shapes decided."""
    if op.name in _CONSTANTS:
        is_plain = not any(getattr(value, "is_resource", False) for value in (*op.bare, *op.attrs.values()))
    else:
        is_plain = op.name == "func.call" or (is_plain_op(op.name) and op.name not in FORMS)
    is_alone = list(result.operands) == operands and [result.shape] == op.types
    return is_plain and is_alone and op.name != "stablehlo.custom_call"


def _copy_of_constant(value: Instruction) -> Instruction:
    copies: dict[Instruction, Instruction] = {}
    for inst in post_order([value]):
        if inst.opcode == "parameter" or inst.has_side_effect():
            raise UnsupportedError("its region uses an outer value that is not a constant")
        copies[inst] = Instruction(inst.op, inst.shape, [copies[x] for x in inst.operands])
    return copies[value]


class _Importer:
    def __init__(self, reader: MlirReader, settings: Settings) -> None:
        self.reader = reader
        self.settings = settings
        self.functions: dict[str, Operation] = {}
        self.annotations = Annotations(settings.partition)
        self.imported: dict[str, Computation | None] = {}  # None while a function is being imported
        self.named: set[Instruction] = set()
        # JAX gives its library's shared functions no source line. Inlining gives them their caller's.
        self.in_callees: set[int] = set()
        self.depth = 0
        self.checked: dict[tuple[object, ...], Instruction] = {}  # by form and operand shapes

    def module(self, top: Operation) -> Module:
        # A module that has been through HLO keeps Shardy's meshes and shardings as strings.
        exported = top.attrs.get("mhlo.frontend_attributes", {})
        self.annotations.meshes = parse_named_meshes(exported.get("xla.sdy.meshes", ""))
        for op in top.regions[0].operations:
            if op.name == "func.func":
                if self.functions.setdefault(op.attrs["sym_name"], op) is not op:
                    self.reader.fail(f"@{op.attrs['sym_name']} is defined twice", op.position)
                self._survey(op.regions)
            elif op.name == "sdy.mesh":
                self.annotations.meshes[op.attrs["sym_name"]] = parse_mesh(op.attrs["mesh"])
            elif op.name == "builtin.module":
                self.reader.fail("the file holds several modules; give them one at a time", op.position)
            else:
                self.reader.fail(f"expected a function, found {op.name}", op.position)
        main = self.settings.entry or self._main()
        if self.reader.out_of_scope:
            self.reader.refuse_out_of_scope(self._unused_spans(main) if main in self.functions else ())
        if main not in self.functions:
            self.reader.fail(f"the module has no function @{main}", top.position)
        replicas, partitions = (
            int(top.attrs.get(f"mhlo.num_{key}", 1)) for key in ("replicas", "partitions")
        )
        if min(replicas, partitions) < 1:
            self.reader.fail("a module needs at least one replica and one partition", top.position)
        callees = [op for name, op in self.functions.items() if name != main]
        self.in_callees = {inner.position for op in callees for inner in op.regions[0].operations}
        entry = self.function(main)
        donations = self._donations(top, self.functions[main], entry)
        module = Module(str(top.attrs.get("sym_name", main)), entry, donations, replicas, partitions)
        self.annotations.attach(
            module,
            shardings.signature(self.annotations, self.functions[main], entry, self.settings.propagates_to),
        )
        return module

    def _main(self) -> str:
        public = [name for name, op in self.functions.items() if op.attrs.get("sym_visibility") != "private"]
        candidates = public or [*self.functions]
        return candidates[0] if len(candidates) == 1 and "main" not in self.functions else "main"

    def _unused_spans(self, main: str) -> list[range]:
        text, starts = self.reader.text, [op.position for op in self.functions.values()]
        unused, pending = dict(zip(self.functions, map(range, starts, [*starts[1:], len(text)]))), [main]
        while pending:
            if span := unused.pop(pending.pop(), None):
                pending += [symbol[1] or symbol[2] for symbol in SYMBOL.finditer(text, span.start, span.stop)]
        return list(unused.values())

    def _survey(self, regions: list[Region]) -> None:
        known = self.settings.custom_calls
        for op in (op for region in regions for op in region.operations):
            if op.name == "stablehlo.custom_call":
                target = custom_call_target(op)
                if known is not None and target not in known and target not in (*ANNOTATIONS, *SIZE_CALLS):
                    self.reader.note_out_of_scope(
                        f"the custom call {target}", op.position, self.reader.source(op.location)
                    )
            elif not _is_known_op(op.name):
                self.reader.note_out_of_scope(
                    f"the op {op.name}", op.position, self.reader.source(op.location)
                )
            if op.regions:
                self._survey(op.regions)

    def _donations(self, top: Operation, main: Operation, entry: Computation) -> dict[int, int]:
        """JAX marks the parameters. A module that has been through HLO, as TensorFlow's has, lists its aliases."""
        aliases, donors, flat = {}, [], 0
        if listed := top.attrs.get("mhlo.input_output_alias"):
            parameters, results = flat_numbers(entry)
            for pair in listed:
                place = pair["alias"]["parameter_number"], tuple(pair["alias"]["parameter_index"])
                # HLO's root was a tuple even if the function returns one array.
                index = tuple(pair["output_index"]) if entry.root.shape.is_tuple else ()
                aliases[parameters[place]] = results[index]
        for parameter, attrs in zip(entry.parameters, main.attrs.get("arg_attrs", ())):
            if "tf.aliasing_output" in attrs:
                aliases[flat] = int(attrs["tf.aliasing_output"])
            elif attrs.get("jax.buffer_donor"):
                donors.append(flat)
            flat += len(parameter.shape.leaves())
        return pair_donors(entry, aliases, donors)

    def function(self, name: str) -> Computation:
        if name not in self.functions:
            raise InvalidProgramError(f"there is no function @{name}")
        if not self.functions[name].regions[0].operations:
            raise InvalidProgramError(f"@{name} has no body")
        if name not in self.imported:
            self.imported[name] = None
            op = self.functions[name]
            self.imported[name] = computation = self._computation(name, op.regions[0], {})
            declared, returned = op.attrs["function_type"], computation.root.shape
            if returned != (declared[0] if len(declared) == 1 else Shape.tuple_of(declared)):
                message = f"@{name} is declared to return {declared}, but returns {returned}"
                raise self._located(InvalidProgramError(message), op.regions[0].operations[-1])
        found = self.imported[name]
        if found is None:
            raise InvalidProgramError(f"@{name} calls itself, and calls may not form a cycle")
        return found

    def _computation(self, name: str, region: Region, captured: Scope, kind: str = "plain") -> Computation:
        """Imports a region. Captured values become extra parameters, which a "body" also returns.

        A "branch" always returns a tuple, and a "closed" region may capture only constants. Constants are
        copied in: MLIR hoists them out of loops, and as state they would hide trip counts and fixed indices.
        """
        scope = {
            key: _copy_of_constant(x) for key, x in captured.items() if kind == "closed" or _is_constant(x)
        }
        shapes = region.arguments + [(key, x.shape) for key, x in captured.items() if key not in scope]
        parameters = [build.parameter(number, shape) for number, (_, shape) in enumerate(shapes)]
        for parameter, (key, _) in zip(parameters, shapes):
            parameter.name, scope[key] = key[1:].partition("#")[0], parameter
        self.named.update(parameters)
        made = list(parameters)
        results = self._run(region, scope, made)
        if kind == "body":
            results += parameters[len(region.arguments) :]
        root = results[0] if len(results) == 1 and kind in ("plain", "closed") else build.pack(results)
        return Computation(name, parameters, root, post_order([*made, root]))

    def _run(self, region: Region, scope: Scope, made: list[Instruction]) -> list[Instruction]:
        """Adds the region's instructions to `made`, and returns its results."""
        self.depth += 1
        if self.depth > limits.NESTING:
            raise UnsupportedError(f"calls nest deeper than the limit of {limits.NESTING}")
        for op in region.operations:
            try:
                operands = self._lookup(op.operands, scope)
                if op.name in _TERMINATORS:
                    self.depth -= 1
                    return operands
                key = () if op.form is None else (op.form, *[x.shape for x in operands])
                if like := self.checked.get(key):
                    made.append(self._repeat(op, like, operands, scope))
                    continue
                result = self._operation(op, operands, scope, made)
                made += [result, *self._bind(op, result, scope)]
                if key and _follows_from_shapes(op, result, operands):
                    self.checked[key] = result
            except Error as error:
                raise self._located(error, op) from None
            except checked.MALFORMED as error:
                raise self._located(InvalidProgramError(checked.describe_malformed(error)), op) from None
        raise ParseError(f"{self.reader.filename}: a function or region does not end with a return")

    def _located(self, error: Error, op: Operation) -> _LocatedError:
        source = self.reader.source(op.location)
        message = f"{self.reader.location(op.position)}: {op.name}: {error}"
        return _LocatedError(type(error)(f"{message} (from {source})" if source else message))

    def _lookup(self, names: list[str], scope: Scope) -> list[Instruction]:
        try:
            return [scope[name] for name in names]
        except KeyError as missing:
            raise ParseError(f"{missing.args[0]} is not defined before this use") from None

    def _bind(self, op: Operation, result: Instruction, scope: Scope) -> list[Instruction]:
        alone = len(op.types) == 1 and result.shape == op.types[0]
        values = [result] if alone else build.unpack(result)[: len(op.types)]
        if len(op.results) not in (0, len(values)) or [value.shape for value in values] != op.types:
            raise InvalidProgramError(f"the result is declared as {op.types}, but is {result.shape}")
        for key, value in zip(op.results, values):
            if scope.setdefault(key, value) is not value:
                raise ParseError(f"{key} is defined twice")
        name = op.results[0][1:].partition("#")[0] if op.results else ""
        location, pending = self._place(op), [result, *values]
        while pending:
            inst = pending.pop()
            if inst not in self.named:
                self.named.add(inst)
                inst.name, inst.location = name, location
                pending += inst.operands
        return values

    def _repeat(
        self, op: Operation, like: Instruction, operands: list[Instruction], scope: Scope
    ) -> Instruction:
        """Makes and binds the instruction of an operation whose form has been checked on operands of these shapes."""
        [key] = op.results
        inst = Instruction(like.op, like.shape, operands, key[1:], self._place(op))
        if scope.setdefault(key, inst) is not inst:
            raise ParseError(f"{key} is defined twice")
        self.named.add(inst)
        return inst

    def _place(self, op: Operation) -> Location | None:
        if not op.location:
            return self.reader.location(op.position)
        location = self.reader.source(op.location)
        if location is None and op.position not in self.in_callees:
            location = self.reader.location(op.position)
        return location and location._replace(op_name=self.reader.op_name(op.location))

    def _operation(
        self, op: Operation, operands: list[Instruction], scope: Scope, made: list[Instruction]
    ) -> Instruction:
        if op.name in _CONSTANTS:
            return self._constant(op)
        if op.name == "func.call":
            return build.make(ops.Call(self.function(op.attrs.get("callee") or op.bare[0])), *operands)
        if op.name == "stablehlo.composite":
            native = composite(op, operands)
            return native or build.make(ops.Call(self.function(op.attrs["decomposition"])), *operands)
        if op.name in shardings.CONSTRAINTS:
            return shardings.constraint(self.annotations, op, *operands)
        if op.name == "stablehlo.custom_call" and custom_call_target(op) in ANNOTATIONS:
            return shardings.annotation(self.annotations, op, operands)
        if op.name == "stablehlo.custom_call" and custom_call_target(op) in SIZE_CALLS:
            return SIZE_CALLS[custom_call_target(op)](operands, op.types[0])
        if op.name in _INLINE_REGIONS:
            return self._inline_region(op, operands, scope, made)
        free = _free_values(op.regions)
        captured = dict(zip(free, self._lookup(free, scope)))
        passed = [value for value in captured.values() if not _is_constant(value)]
        if op.name == "stablehlo.while":
            condition = self._computation("condition", op.regions[0], captured)
            body = self._computation("body", op.regions[1], captured, "body")
            return build.make(ops.Loop(condition, body), *operands, *passed)
        if op.name == "stablehlo.case" and len(op.regions) > _MAX_BRANCHES_SHARING_CAPTURES:
            given, branches = zip(*(self._branch(region, captured) for region in op.regions))
            return build.make(ops.Conditional(branches), *operands, *given)
        if op.name in _CONTROL_FLOW:
            branches = tuple(self._computation("branch", region, captured, "branch") for region in op.regions)
            return build.make(ops.Switch(branches), *operands, *passed)
        regions = [self._computation("region", region, captured, "closed") for region in op.regions]
        regions += [self.function(name) for name in op.attrs.get("called_computations", ())[:1]]
        if isinstance(op.attrs.get("replica_groups"), dict):
            op.attrs["replica_groups"] = shardings.mesh_groups(
                op.attrs["replica_groups"], self.annotations.meshes
            )
        inst = FORMS.get(op.name, convert_operation)(op, operands, regions)
        if self.settings.partition and isinstance(inst.op, ops.CustomCall):
            inst.op = replace(inst.op, sharding_rule=op.attrs.get("sdy.sharding_rule", ""))
        return inst

    def _branch(self, region: Region, scope: Scope) -> tuple[Instruction, Computation]:
        """A tuple of what the region alone captures, and the region as a computation of that tuple."""
        captured = {name: scope[name] for name in _free_values([region])}
        callee = self._computation("branch", region, captured, "branch")
        given = build.pack([value for value in captured.values() if not _is_constant(value)])
        return given, build.trace(
            "branch", [given.shape], lambda x: build.make(ops.Call(callee), *build.unpack(x))
        )

    def _inline_region(
        self, op: Operation, operands: list[Instruction], scope: Scope, made: list[Instruction]
    ) -> Instruction:
        def across(
            edge: type[ops.ToLocal | ops.ToGlobal], key: str, values: list[Instruction]
        ) -> list[Instruction]:
            if op.name != "sdy.manual_computation":
                return values
            return self.annotations.across(edge, values, op.attrs[key], op.attrs["manual_axes"])

        region, blocks = op.regions[0], across(ops.ToLocal, "in_shardings", operands)
        if [block.shape for block in blocks] != [shape for _, shape in region.arguments]:
            raise InvalidProgramError("the operands do not fit the arguments of the region")
        results = self._run(region, scope | {key: x for (key, _), x in zip(region.arguments, blocks)}, made)
        wholes = across(ops.ToGlobal, "out_shardings", results)
        return wholes[0] if len(wholes) == 1 else build.pack(wholes)

    def _constant(self, op: Operation) -> Instruction:
        dense = op.bare[0] if op.bare else op.attrs["value"]
        if not dense.shape.dtype.bits:
            raise InvalidProgramError("a constant must be an array")
        if not dense.is_resource:
            values = dense.array()
        elif dense.text.strip('"') in self.reader.resources:
            # A resource starts with four bytes that give its alignment.
            values = literals.from_hex(self.reader.resources[dense.text.strip('"')][8:], dense.shape)
        elif self.settings.fill_constants:
            values = literals.made_up(dense.shape, "".join(op.results))
        else:
            raise ParseError(
                "the file leaves out this constant's values. Print the module without "
                "--mlir-elide-elementsattrs-if-larger or large_elements_limit, or pass --fill-constants "
                "(fill_constants=True) to benchmark with made-up values"
            )
        return literals.constant(values, dense.shape)
