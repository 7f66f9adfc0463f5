"""Merges ELF objects into one, as `ld -r` would, and takes one function out of an object."""

from collections.abc import Mapping, Sequence

from hlocc.toolchain import elf

_SECTIONS = {".text": elf.ALLOC | elf.EXECUTE, ".rodata": elf.ALLOC, ".data": elf.ALLOC | elf.WRITE}
_RELOCATABLE, _FUNCTION, _INFO_LINK = 1, 2, 0x40
_ALIGNMENT = 256


def merge(objects: Sequence[elf.Object], exports: Mapping[str, str]) -> bytes:
    """One object made of several, in which all but the exported symbols are hidden.

    `exports` gives the new name of each symbol that stays visible. A name's first definition wins.
    """
    contents = [bytearray() for _ in _SECTIONS]
    places: dict[tuple[int, int], tuple[int, int]] = {}  # an input section's new number, and its offset there
    for number, code in enumerate(objects):
        for index, section in code.sections.items():
            output = list(_SECTIONS.values()).index(section.flags & (elf.ALLOC | elf.WRITE | elf.EXECUTE))
            contents[output] += bytes(-len(contents[output]) % section.alignment)
            places[number, index] = output + 1, len(contents[output])
            contents[output] += section.data

    def moved(number: int, symbol: elf.Symbol) -> elf.Symbol:
        section, start = places[number, symbol.section]
        name = exports.get(symbol.name, symbol.name)
        return elf.Symbol(name, section, start + symbol.offset, symbol.name in exports)

    definitions: dict[str, elf.Symbol] = {}
    for number, code in enumerate(objects):
        for symbol in code.symbols:
            if symbol.is_global and symbol.section in code.sections:
                definitions.setdefault(symbol.name, moved(number, symbol))
    relocations: list[list[tuple[elf.Relocation, elf.Symbol]]] = [[] for _ in _SECTIONS]
    for (number, index), (output, start) in places.items():
        for relocation in objects[number].sections[index].relocations:
            symbol = objects[number].symbols[relocation.symbol]
            target = definitions.get(symbol.name, symbol) if symbol.is_global else moved(number, symbol)
            relocations[output - 1].append((relocation._replace(offset=start + relocation.offset), target))
    used = dict.fromkeys([*definitions.values(), *(symbol for table in relocations for _, symbol in table)])
    return _write(
        objects[0].machine, contents, relocations, sorted(used, key=lambda symbol: symbol.is_global)
    )


def function_alone(code: elf.Object, name: str) -> bytes | None:
    """An object with one function and its constants, which is the same whatever else `code` holds.

    The function must have a section to itself. The result is None if it refers to data of unknown size.
    """
    text = code.sections[next(symbol.section for symbol in code.symbols if symbol.name == name)]
    numbers = {old: new for new, old in enumerate(dict.fromkeys(x.symbol for x in text.relocations), 1)}
    sections = {
        1: text._replace(relocations=[x._replace(symbol=numbers[x.symbol]) for x in text.relocations])
    }
    symbols = [elf.Symbol(name, 1, 0, True)]
    for symbol in (code.symbols[old] for old in numbers):
        if symbol.section:
            pool = code.sections[symbol.section]
            if not (symbol.name and pool.entry_size):
                return None
            constant = pool.data[symbol.offset : symbol.offset + pool.entry_size]
            sections[len(sections) + 1] = elf.Section(constant, elf.ALLOC, pool.entry_size, [])
            symbol = elf.Symbol(f".L{len(symbols)}", len(sections), 0, False)
        symbols.append(symbol)
    return merge([elf.Object(code.machine, sections, symbols)], {name: name})


def _write(
    machine: int,
    contents: Sequence[bytearray],
    relocations: Sequence[Sequence[tuple[elf.Relocation, elf.Symbol]]],
    symbols: Sequence[elf.Symbol],
) -> bytes:
    strings, file, headers = bytearray(1), bytearray(elf.HEADER.size), [bytes(elf.SECTION_HEADER.size)]

    def string(text: str) -> int:
        strings.extend(text.encode() + b"\0")
        return len(strings) - len(text.encode()) - 1

    def add(name: str, kind: int, data: bytes | bytearray, flags: int = 0, *links: int) -> None:
        link, info, entry_size = links or (0, 0, 0)
        label, alignment = string(name), _ALIGNMENT if flags & elf.ALLOC else 8
        file.extend(bytes(-len(file) % alignment))
        place = len(file), len(data)
        headers.append(
            elf.SECTION_HEADER.pack(label, kind, flags, 0, *place, link, info, alignment, entry_size)
        )
        file.extend(data)

    numbers = {symbol: number for number, symbol in enumerate(symbols, 1)}
    symbol_table = 2 * len(_SECTIONS) + 1
    for (name, flags), data in zip(_SECTIONS.items(), contents):
        add(name, elf.PROGBITS, data, flags)
    for section, (name, table) in enumerate(zip(_SECTIONS, relocations), 1):
        rows = b"".join(elf.RELOCATION.pack(*row._replace(symbol=numbers[symbol])) for row, symbol in table)
        add(f".rela{name}", elf.RELA, rows, _INFO_LINK, symbol_table, section, elf.RELOCATION.size)
    rows = bytes(elf.SYMBOL.size)
    for name, section, offset, is_global in symbols:
        info = (elf.GLOBAL << 4 | _FUNCTION * bool(section)) if is_global else elf.LOCAL
        rows += elf.SYMBOL.pack(string(name), info, 0, section, offset, 0)
    first_global = 1 + sum(not symbol.is_global for symbol in symbols)
    add(".symtab", elf.SYMTAB, rows, 0, symbol_table + 1, first_global, elf.SYMBOL.size)
    stack_note = string(".note.GNU-stack")  # without it, the linker makes the program's stack executable
    add(".strtab", elf.STRTAB, strings)
    headers.append(elf.SECTION_HEADER.pack(stack_note, elf.PROGBITS, 0, 0, len(file), 0, 0, 0, 1, 0))
    file.extend(bytes(-len(file) % 8))
    sizes = elf.HEADER.size, 0, 0, elf.SECTION_HEADER.size, len(headers), symbol_table + 1
    elf.HEADER.pack_into(file, 0, elf.MAGIC, _RELOCATABLE, machine, 1, 0, 0, len(file), 0, *sizes)
    return bytes(file) + b"".join(headers)
