"""The cache of whole programs, above that of single kernels.

A program is stored under a key made from its structure alone, with its origins as instruction numbers, so
that a hit takes its names and locations from the caller's module. A second, small entry maps an alias, such
as a digest of the source text, to that key and those names, which spares even the parsing.
"""

import hashlib
import json
import logging
from array import array
from typing import Any

import msgpack

from hlocc import toolchain
from hlocc.driver.compilation import Compilation, LocalDevice
from hlocc.ir import Computation, Instruction, Literal, Module, Shape
from hlocc.ir.ops import Op
from hlocc.options import Options
from hlocc.passes.dumps import wants_dumps
from hlocc.program import encoding
from hlocc.program.thunks import Program
from hlocc.targets import Target
from hlocc.timings import phase

_log = logging.getLogger("hlocc.cache")

Encoded = tuple[encoding.Json, list[bytes]]
Labels = list[tuple[str, str]]


def make_names_distinct(module: Module) -> None:
    """Adds a number to each repeated or empty name, as XLA does, so that a name identifies an instruction."""
    instructions = _instructions(module)
    written, seen, number = {inst.name for inst in instructions} | {""}, {""}, 0
    for inst in instructions:
        if inst.name in seen:
            stem = inst.name or inst.opcode
            while inst.name in written:
                number += 1
                inst.name = f"{stem}.{number}"
        seen.add(inst.name)


def _instructions(module: Module) -> list[Instruction]:
    return [
        inst
        for computation in reversed(module.computations(sealed=True))
        for inst in computation.instructions
    ]


def _labels(module: Module) -> Labels:
    """The name and location of each instruction, and last a blank pair for what passes made up."""
    return [(inst.name, str(inst.location or "")) for inst in _instructions(module)] + [("", "")]


def _encode_without_kernels(compilation: Compilation, labels: Labels) -> tuple[str, list[bytes]]:
    """Encodes the program with the numbers of `_labels` in place of names and locations.

    Passes hand an instruction's name on to whatever replaces it, so distinct names lead back to the numbers.
    """
    names = [*(inst.name for inst in _instructions(compilation.module)), ""]
    by_name = {name: number for number, name in enumerate(names)}
    by_location = {location: number for number, (_, location) in enumerate(labels)}
    description, blobs = encoding.encode(compilation.program_with([]))
    origins = []
    for name, opcode, location in description["origins"]:
        number = by_name.get(name, by_name[""])
        is_own = labels[number][1] == location  # else it is that of a call
        origins.append((number, opcode, number if is_own else by_location.get(location, by_name[""])))
    return json.dumps(description | {"name": "", "origins": origins, "answers": compilation.answers}), blobs


def _labelled(encoded: Encoded, module: Module, labels: Labels, key: str) -> tuple[Program, bytes]:
    """The program with the module's names and locations, and the entry by which an alias finds it so."""
    description, blobs = encoded
    origins = [(labels[name][0], opcode, labels[at][1]) for name, opcode, at in description["origins"]]
    labelled = {"name": module.name, "origins": origins}
    return encoding.decode(description | labelled, blobs), json.dumps([key, labelled]).encode()


class ProgramCache:
    """The programs that were compiled for one target with one set of options."""

    def __init__(self, target: Target, options: Options) -> None:
        self._store, self._device = toolchain.open_cache(), LocalDevice(target, options)
        tuned_on = self._device.open().model if options.autotune else ""
        self._scope = f"{toolchain.fingerprint(target)} {options} {tuned_on}"

    def by_alias(self, alias: str) -> Program | None:
        """The program that `by_structure` last gave with this alias."""
        pointer = self._store.get(toolchain.cache_key("alias", self._scope, alias))
        if pointer is None:
            return None
        key, labelled = json.loads(pointer)
        found = self._read(key)
        return None if found is None else encoding.decode(found[0] | labelled, found[1])

    def by_structure(self, compilation: Compilation, alias: str) -> Program:
        """The compilation's program, which is built only on a miss. A miss and a hit give the same bytes."""
        module = compilation.module
        with phase("cache"):
            key, labels = toolchain.cache_key("program", self._scope, _digest(module)), _labels(module)
            if found := self._read(key):
                program, pointer = _labelled(found, module, labels, key)
        if not found:
            _log.debug("programs: 1 request, 0 hits")
            program, pointer = self._build(compilation, labels, key)
        if alias:
            self._store.put(toolchain.cache_key("alias", self._scope, alias), pointer)
        return program

    def _build(self, compilation: Compilation, labels: Labels, key: str) -> tuple[Program, bytes]:
        """Compiles and stores a program. All but its kernels is encoded, and decoded again, while they compile."""

        def without_kernels() -> tuple[str, Program, bytes]:
            with phase("cache"):
                text, blobs = _encode_without_kernels(compilation, labels)
                return text, *_labelled((json.loads(text), blobs), compilation.module, labels, key)

        make_names_distinct(compilation.module)
        kernels, (text, program, pointer) = compilation.kernels_and(without_kernels)
        with phase("cache"):
            about_kernels, binaries = encoding.encode_kernels(kernels)
            kernels_text, blobs = json.dumps(about_kernels), [program.constants, *binaries]
            self._store.put(key, msgpack.packb([text, kernels_text, *blobs]))
            program.kernels = encoding.decode_kernels(json.loads(kernels_text), blobs)
        return program, pointer

    def _read(self, key: str) -> Encoded | None:
        """A stored program, if the libraries still answer as they did and no dumps or files are wanted."""
        entry = None if toolchain.keeps_temporary_files() or wants_dumps() else self._store.get(key)
        if entry is None:
            return None
        text, kernels_text, *blobs = msgpack.unpackb(entry)
        description = json.loads(text) | json.loads(kernels_text)
        if any(self._device.ask(name, question) != said for name, question, said in description["answers"]):
            return None
        _log.debug("programs: 1 request, 1 hit")
        return description, blobs


def _digest(module: Module) -> str:
    """A digest of all of a module but its names and locations."""
    computations = module.computations(sealed=True)
    digest = hashlib.sha256(
        repr(
            (
                sorted(module.donations.items()),
                sorted(module.expendable),
                module.replicas,
                module.partitions,
                module.tilings,
                module.dynamic_axes,
            )
        ).encode()
    )
    callees = {computation: number for number, computation in enumerate(computations)}
    shapes: dict[Shape, int] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, Computation):
            return "computation", callees[value]
        if isinstance(value, Literal):
            return "literal", hashlib.sha256(value.array.tobytes()).hexdigest()
        if type(value) is tuple and value and isinstance(value[0], Computation):
            return [("computation", callees[element]) for element in value]
        return value

    texts: dict[str, int] = {}
    op_numbers: dict[int, int] = {}  # by identity, since a model's layers share their ops

    def op_number(op: Op) -> int:
        text = ascii((op.opcode, [(key, plain(value)) for key, value in vars(op).items()]))
        number = op_numbers[id(op)] = texts.setdefault(text, len(texts) + 1)
        return number

    for computation in computations:
        number_of = {inst: number for number, inst in enumerate(computation.instructions)}.__getitem__
        words = [len(computation.instructions), len(computation.parameters), number_of(computation.root)]
        words += map(number_of, computation.parameters)
        for inst in computation.instructions:
            op = op_numbers.get(id(inst.op)) or op_number(inst.op)
            words += op, shapes.setdefault(inst.shape, len(shapes)), len(inst.operands)
            words += map(number_of, inst.operands)
        digest.update(array("q", words))
    digest.update(ascii((len(computations), list(texts), list(shapes))).encode())
    return digest.hexdigest()
