"""Loads a linked HSACO into device memory, as the HIP runtime does."""

import io
import re
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hlocc.emulator.chips import Chip
from hlocc.emulator.decoder import Code
from hlocc.emulator.faults import EmulatorError
from hlocc.emulator.memory import DeviceMemory

_ABS64, _RELATIVE64 = 3, 13  # the dynamic relocations that lld leaves
_METADATA_NOTE = 32


class Descriptor(NamedTuple):
    """The 64 bytes from which the hardware starts a kernel."""

    lds_bytes: int
    scratch_bytes: int
    kernarg_bytes: int
    entry_offset: int
    rsrc3: int
    rsrc1: int
    rsrc2: int
    properties: int
    preload: int

    @property
    def wave_size(self) -> int:
        return 32 if self.properties >> 10 & 1 else 64


@dataclass(frozen=True)
class Kernel:
    name: str
    address: int  # of the descriptor
    descriptor: Descriptor
    metadata: dict[str, Any]
    code: Code
    image: bytes  # the whole file

    @property
    def explicit_arguments(self) -> list[tuple[int, int]]:
        """The offset and size of each argument that the caller supplies."""
        arguments = self.metadata.get(".args", [])
        return [(a[".offset"], a[".size"]) for a in arguments if not a[".value_kind"].startswith("hidden_")]


class CodeObject:
    def __init__(self, image: bytes, chip: Chip, memory: DeviceMemory) -> None:
        from elftools.common.exceptions import ELFError
        from elftools.elf.elffile import ELFFile

        self.kernels: dict[str, Kernel] = {}
        self._memory = memory
        try:
            self._load(ELFFile(io.BytesIO(image)), image, chip)
        except (ELFError, KeyError, ValueError, struct.error) as error:
            raise EmulatorError(f"not a valid AMD code object: {error}") from error

    def unload(self) -> None:
        self._memory.free(self._base)

    def _load(self, elf: Any, image: bytes, chip: Chip) -> None:
        if elf["e_machine"] != "EM_AMDGPU" or elf["e_type"] != "ET_DYN":
            raise ValueError("it is not a linked amdgcn ELF file")
        metadata = _metadata(elf)
        found = re.search(r"gfx[\w-]+", metadata["amdhsa.target"])
        built_for = found[0] if found else metadata["amdhsa.target"]
        if built_for not in (chip.name, chip.generic_name):
            raise EmulatorError(f"the code object was built for {built_for}, but the device is {chip.name}")

        segments = list(elf.iter_segments("PT_LOAD"))
        size = max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments)
        self._base = base = self._memory.allocate(size)
        loaded = self._memory.view(base, size)
        loaded[:] = 0
        for segment in segments:
            start = segment["p_vaddr"]
            loaded[start : start + segment["p_filesz"]] = np.frombuffer(segment.data(), np.uint8)

        symbols = list(elf.get_section_by_name(".dynsym").iter_symbols())
        if undefined := [s.name for s in symbols if s.name and s["st_shndx"] == "SHN_UNDEF"]:
            raise EmulatorError(f"the code object has undefined symbols: {', '.join(undefined)}")
        for section in elf.iter_sections("SHT_RELA"):
            for entry in section.iter_relocations():
                if entry["r_info_type"] not in (_ABS64, _RELATIVE64):
                    raise ValueError(f"relocation type {entry['r_info_type']} is unknown")
                value = base + symbols[entry["r_info_sym"]]["st_value"] + entry["r_addend"]
                struct.pack_into("<Q", loaded.data, entry["r_offset"], value)

        offsets = {symbol.name: symbol["st_value"] for symbol in symbols}
        contents = loaded.tobytes()
        for entry in metadata["amdhsa.kernels"]:
            offset = offsets[entry[".symbol"]]
            descriptor = Descriptor(*struct.unpack_from("<3I4xq20x3I2H", contents, offset))
            code = Code(contents, base, chip, descriptor.wave_size)
            self.kernels[entry[".name"]] = Kernel(
                entry[".name"], base + offset, descriptor, entry, code, image
            )


def _metadata(elf: Any) -> dict[str, Any]:
    import msgpack

    for segment in elf.iter_segments("PT_NOTE"):
        notes, at = segment.data(), 0
        while at < len(notes):
            name_size, size, kind = struct.unpack_from("<3I", notes, at)
            at += 12 + -(-name_size // 4) * 4
            if kind == _METADATA_NOTE:
                return msgpack.unpackb(notes[at : at + size])
            at += -(-size // 4) * 4
    raise ValueError("it has no metadata note")
