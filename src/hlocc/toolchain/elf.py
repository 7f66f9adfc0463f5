"""Reads ELF relocatable objects for x86-64 and AArch64.

Loading is on the path of every warm start, so this unpacks whole tables at once and imports nothing heavy.
"""

import struct
from typing import NamedTuple

from hlocc.errors import ArtifactError

X86_64, AARCH64 = 62, 183
MACHINE_NAMES = {X86_64: "x86_64", AARCH64: "aarch64"}
HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
RELOCATION = struct.Struct("<QIIq")
MAGIC = b"\x7fELF\x02\x01\x01"
PROGBITS, SYMTAB, STRTAB, RELA, NOBITS = 1, 2, 3, 4, 8
WRITE, ALLOC, EXECUTE = 1, 2, 4
LOCAL, GLOBAL = 0, 1


class Relocation(NamedTuple):
    offset: int
    kind: int
    symbol: int
    addend: int


class Section(NamedTuple):
    data: bytes
    flags: int
    alignment: int
    relocations: list[Relocation]
    entry_size: int = 0  # if it is a pool of constants of one size


class Symbol(NamedTuple):
    name: str
    section: int  # 0 if the symbol is undefined
    offset: int
    is_global: bool


class Object(NamedTuple):
    machine: int
    sections: dict[int, Section]  # those that a running program needs
    symbols: list[Symbol]


def read_object(binary: bytes) -> Object:
    try:
        return _read(binary)
    except (struct.error, IndexError, ValueError, StopIteration) as error:
        raise ArtifactError(f"a CPU kernel is not a valid ELF object: {error}") from None


def _read(binary: bytes) -> Object:
    identity, _, machine, _, _, _, table, _, _, _, _, _, count, _ = HEADER.unpack_from(binary)
    if not identity.startswith(MAGIC) or machine not in MACHINE_NAMES:
        raise ValueError("it is not for x86-64 or AArch64")
    headers = list(SECTION_HEADER.iter_unpack(binary[table : table + count * SECTION_HEADER.size]))
    contents = [binary[header[4] : header[4] + header[5]] for header in headers]
    sections = {}
    for number, (name, kind, flags, _, _, size, _, _, alignment, entry_size) in enumerate(headers):
        is_unwind_table = contents[HEADER.unpack_from(binary)[-1]].startswith(b".eh_frame", name)
        if flags & ALLOC and kind in (PROGBITS, NOBITS) and not is_unwind_table:
            data = bytes(size) if kind == NOBITS else contents[number]
            sections[number] = Section(data, flags, max(alignment, 1), [], entry_size)
    for header, data in zip(headers, contents):
        if header[1] == RELA and header[7] in sections:
            sections[header[7]].relocations.extend(map(Relocation._make, RELOCATION.iter_unpack(data)))
    symbol_table = next(number for number, header in enumerate(headers) if header[1] == SYMTAB)
    names = contents[headers[symbol_table][6]]
    symbols = [
        Symbol(names[name : names.index(0, name)].decode(), section, offset, info >> 4 != LOCAL)
        for name, info, _, section, offset, _ in SYMBOL.iter_unpack(contents[symbol_table])
    ]
    return Object(machine, sections, symbols)
