"""Lays a program out as the data that `entry` reads."""

import struct
from collections.abc import Iterable, Sequence

from hlocc.aot import entry
from hlocc.native.language import WORD, Struct, symbol_of
from hlocc.program import thunks as t
from hlocc.runtime import commands, discovery, driver, gpu
from hlocc.runtime.executor.records import Plan
from hlocc.runtime.libraries.search import HIP_LIBRARIES
from hlocc.targets.cpu import AMX_REQUEST, linux_feature_names
from hlocc.toolchain import elf

Word = int | elf.Symbol  # a number, or the address of something
_READ_ONLY, _WRITABLE = 1, 2
_ABSOLUTE = {elf.X86_64: 1, elf.AARCH64: 257}


class _Data:
    """The sections of the model's object.

    Words lie in a writable section, since the system's loader fills in the addresses among them.
    """

    def __init__(self, machine: int) -> None:
        self.machine = machine
        self.read_only, self.writable = bytearray(), bytearray()
        self.symbols: list[elf.Symbol] = []
        self.relocations: list[elf.Relocation] = []

    def blob(self, data: bytes, alignment: int = t.ALIGNMENT) -> elf.Symbol:
        self.read_only += bytes(-len(self.read_only) % alignment) + data
        return elf.Symbol("", _READ_ONLY, len(self.read_only) - len(data), False)

    def writable_blob(self, data: bytes) -> elf.Symbol:
        self.writable += bytes(-len(self.writable) % t.ALIGNMENT)
        start = len(self.writable)
        self.writable += data + bytes(-len(data) % WORD)
        return elf.Symbol("", _WRITABLE, start, False)

    def text(self, text: str | None) -> Word:
        return self.blob(text.encode() + b"\0", 1) if text else 0

    def texts(self, texts: Iterable[str | None]) -> elf.Symbol:
        return self.words([*map(self.text, texts), 0])

    def words(self, words: Sequence[Word]) -> elf.Symbol:
        start = len(self.writable)
        for index, word in enumerate(words):
            if isinstance(word, elf.Symbol):
                kind = _ABSOLUTE[self.machine]
                self.relocations.append(elf.Relocation(start + WORD * index, kind, len(self.symbols), 0))
                self.symbols.append(word)
            self.writable += struct.pack("<q", 0 if isinstance(word, elf.Symbol) else word)
        return elf.Symbol("", _WRITABLE, start, False)

    def record(self, kind: type[Struct], fields: dict[str, Word]) -> elf.Symbol:
        return self.words([fields.get(name, 0) for name in kind.FIELDS])


def model_object(program: t.Program, machine: int) -> elf.Object:
    data = _Data(machine)
    encoder = commands.Encoder(program, call_number=lambda _: 0)
    code = encoder.encode(program.thunks, graphs=encoder.is_gpu)
    result_sizes = [shape.nbytes for shape in program.results]
    kernels = [] if encoder.is_gpu else [elf.Symbol(kernel.name, 0, 0, True) for kernel in program.kernels]
    plan: dict[str, Word] = {
        "code": data.words(code),
        "length": len(code),
        "functions": data.words(kernels),
        "graph_count": encoder.graph_count,
        "constants": (data.writable_blob if program.writes_constants() else data.blob)(program.constants),
        "temp_bytes": program.temp_bytes,
        "first_result": t.FIRST_PARAMETER + len(program.parameters),
        "result_count": len(program.results),
        "result_sizes": data.words(result_sizes),
        "donors": data.words(commands.donors(program)),
    }
    fields: dict[str, Word] = {
        "plan": data.record(Plan, plan),
        "sizes": data.words([0, 0, *(shape.nbytes for shape in program.parameters), *result_sizes]),
        "constant_bytes": len(program.constants),
    }
    if encoder.is_gpu:
        fields |= _gpu_fields(data, program)
    else:
        fields["features"] = data.texts(f" {name} " for name in linux_feature_names(program.features))
        if "+amx-tile" in program.features:
            fields["request"] = data.words(AMX_REQUEST)
    model = data.record(entry.Model, fields)._replace(name=symbol_of(entry.MODEL), is_global=True)
    sections = {
        _READ_ONLY: elf.Section(bytes(data.read_only), elf.ALLOC, t.ALIGNMENT, []),
        _WRITABLE: elf.Section(bytes(data.writable), elf.ALLOC | elf.WRITE, t.ALIGNMENT, data.relocations),
    }
    return elf.Object(machine, sections, [*data.symbols, model])


def _gpu_fields(data: _Data, program: t.Program) -> dict[str, Word]:
    is_hip = program.target.startswith("gfx")
    functions = driver.FUNCTIONS | {"activate": driver.FUNCTIONS["set_device" if is_hip else "set_context"]}
    names = {key: function.hip if is_hip else function.cuda for key, function in functions.items()}
    hip_libraries = (*HIP_LIBRARIES, "/opt/rocm/lib/libamdhip64.so")
    images = list(dict.fromkeys(kernel.binary for kernel in program.kernels))
    rows: list[Word] = []
    for kernel in program.kernels:
        opts_in = not is_hip and kernel.dynamic_lds_bytes > gpu.CUDA_DEFAULT_SHARED_BYTES
        rows += [images.index(kernel.binary), data.text(kernel.name), kernel.dynamic_lds_bytes * opts_in]
    return {
        "libraries": data.texts(hip_libraries if is_hip else discovery.CUDA_LIBRARIES),
        "symbols": data.texts(map(names.get, entry.Driver.FIELDS)),
        "images": data.words([data.blob(image + bytes(gpu.IMAGE_PADDING)) for image in images]),
        "image_count": len(images),
        "kernels": data.words(rows),
        "kernel_count": len(program.kernels),
    }
