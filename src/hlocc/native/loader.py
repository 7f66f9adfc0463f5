"""Links ELF objects into this process.

LLVM's own linkers abort on a missing symbol, and importing LLVM would double the time of a warm start.
"""

import contextlib
import ctypes
import functools
import mmap
import struct
from collections.abc import Sequence

from hlocc.errors import ArtifactError, DeviceError
from hlocc.targets.cpu import host_architecture
from hlocc.toolchain import elf

_STUB_BYTES = 16  # a jump through the address that follows it, for a symbol that may lie far away
_JUMPS = {elf.X86_64: bytes.fromhex("ff2502000000cccc"), elf.AARCH64: bytes.fromhex("5000005800021fd6")}

_X86_ABSOLUTE, _X86_RELATIVE, _X86_CALL, _X86_RELATIVE_64 = 1, 2, 4, 24
_ARM_ABSOLUTE, _ARM_RELATIVE_64, _ARM_RELATIVE, _ARM_PAGE, _ARM_GOT_PAGE = 257, 260, 261, 275, 311
_ARM_CALLS = (282, 283)
_ARM_PAGE_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4, 312: 3}
_THROUGH_GOT = {9, 41, 42, _ARM_GOT_PAGE, 312}


@functools.cache
def _system_libraries() -> list[ctypes.CDLL]:
    libraries = [ctypes.CDLL(None)]
    for name in ("libm.so.6", "libgcc_s.so.1"):
        with contextlib.suppress(OSError):
            libraries.append(ctypes.CDLL(name))
    return libraries


@functools.cache
def system_symbol(name: str) -> int:
    for library in _system_libraries():
        with contextlib.suppress(AttributeError):
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    raise DeviceError(f"compiled code needs the function {name}, which this system's C libraries lack")


class Layout:
    """Offsets in one image: code and constants, then stubs, then on pages of its own the writable data."""

    def __init__(self, objects: Sequence[elf.Object]) -> None:
        self.objects = objects
        self.size = 0
        self.sections: dict[tuple[int, int], int] = {}
        self._place_sections(writable=False)
        self.stubs = {
            (number, relocation.symbol): 0
            for number, code in enumerate(objects)
            for section in code.sections.values()
            for relocation in section.relocations
            if relocation.kind in _THROUGH_GOT or not code.symbols[relocation.symbol].section
        }
        self.stubs = {key: self._reserve(_STUB_BYTES, _STUB_BYTES) for key in self.stubs}
        self.read_only_bytes = self._reserve(0, mmap.PAGESIZE)
        self._place_sections(writable=True)
        self.exports = {
            symbol.name: self.sections[number, symbol.section] + symbol.offset
            for number, code in enumerate(objects)
            for symbol in code.symbols
            if symbol.is_global and symbol.section in code.sections
        }

    def _reserve(self, size: int, alignment: int) -> int:
        start = -(-self.size // alignment) * alignment
        self.size = start + size
        return start

    def _place_sections(self, writable: bool) -> None:
        for number, code in enumerate(self.objects):
            for index, section in code.sections.items():
                if bool(section.flags & elf.WRITE) == writable:
                    self.sections[number, index] = self._reserve(len(section.data), section.alignment)

    def link(self, base: int) -> bytearray:
        image = bytearray(self.size)
        for (number, index), start in self.sections.items():
            code = self.objects[number]
            section = code.sections[index]
            image[start : start + len(section.data)] = section.data
            for offset, kind, symbol_number, addend in section.relocations:
                target = self._address(number, code.symbols[symbol_number], base)
                stub = self.stubs.get((number, symbol_number))
                if stub is not None:
                    image[stub : stub + _STUB_BYTES] = _JUMPS[code.machine] + struct.pack("<Q", target)
                    if kind in _THROUGH_GOT:
                        target = base + stub + len(_JUMPS[code.machine])
                    elif kind == _X86_CALL or kind in _ARM_CALLS:
                        target = base + stub
                _patch(image, start + offset, kind, target + addend, base + start + offset)
        return image

    def _address(self, number: int, symbol: elf.Symbol, base: int) -> int:
        if symbol.section:
            return base + self.sections[number, symbol.section] + symbol.offset
        return base + self.exports[symbol.name] if symbol.name in self.exports else system_symbol(symbol.name)


def _patch(image: bytearray, at: int, kind: int, target: int, place: int) -> None:
    def set_bits(bits: int) -> None:
        struct.pack_into("<I", image, at, struct.unpack_from("<I", image, at)[0] | bits)

    if kind in (_X86_ABSOLUTE, _ARM_ABSOLUTE):
        struct.pack_into("<Q", image, at, target)
    elif kind in (_X86_RELATIVE_64, _ARM_RELATIVE_64):
        struct.pack_into("<q", image, at, target - place)
    elif kind in _ARM_CALLS:
        set_bits((target - place) >> 2 & 0x3FFFFFF)
    elif kind in (_ARM_PAGE, _ARM_GOT_PAGE):
        pages = (target >> 12) - (place >> 12)
        set_bits((pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5)
    elif kind in _ARM_PAGE_OFFSET_SHIFTS:
        set_bits((target & 0xFFF) >> _ARM_PAGE_OFFSET_SHIFTS[kind] << 10)
    elif kind in (_X86_RELATIVE, _X86_CALL, _ARM_RELATIVE) or kind in _THROUGH_GOT:
        struct.pack_into("<i", image, at, target - place)
    else:
        raise ArtifactError(f"a CPU kernel holds a relocation of the unknown kind {kind}")


class LoadedCode:
    """The code stays mapped as long as this object lives."""

    def __init__(self, binaries: Sequence[bytes]) -> None:
        objects = [elf.read_object(binary) for binary in binaries]
        for code in objects:
            if elf.MACHINE_NAMES[code.machine] != host_architecture():
                raise ArtifactError(
                    f"the code is for {elf.MACHINE_NAMES[code.machine]}, but this host is {host_architecture()}"
                )
        layout = Layout(objects)
        self._exports = layout.exports
        self._memory = mmap.mmap(-1, max(layout.size, 1), mmap.MAP_PRIVATE)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._memory[: layout.size] = layout.link(self._base)
        protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        access = mmap.PROT_READ | mmap.PROT_EXEC
        if protect(system_symbol("mprotect"))(self._base, layout.read_only_bytes, access):
            raise DeviceError("this system's security policy does not let a process run code that it made")

    def address(self, name: str) -> int:
        if name not in self._exports:
            raise ArtifactError(f"the compiled code lacks its function {name}")
        return self._base + self._exports[name]
