"""What a compiled GPU kernel takes of the chip, read from its binary."""

import io
import struct
from typing import Any, NamedTuple

from hlocc.errors import ArtifactError
from hlocc.program.kernel import CompiledKernel
from hlocc.targets import Target

_SIMDS = 4  # in a CDNA compute unit, a pair of RDNA ones, or an NVIDIA multiprocessor
_AMD_METADATA_NOTE = 32
_CUBIN_REGISTERS, _CUBIN_STACK_BYTES = 0x2F, 0x11  # attributes in .nv.info
_CUBIN_SIZED_FORM = 4  # the only form of attribute that has a body
_LARGE_REGISTER_FILES = ("gfx1100", "gfx1101", "gfx1151", "gfx12")


class Resources(NamedTuple):
    registers: int  # for each lane, with the accumulation registers
    scalar_registers: int | None  # a cubin does not tell
    lds_bytes: int  # fixed and dynamic
    scratch_bytes: int  # for each lane: spills, and arrays that have a computed index
    spilled_registers: int | None  # vector registers. A cubin tells only of its scratch
    waves: int  # the occupancy: how many fit on one SIMD at once
    most_waves: int  # what the chip allows


class _Limits(NamedTuple):
    waves: int
    registers: int  # for each lane of a SIMD
    register_granule: int
    lds_bytes: int
    blocks: int
    reserved_lds_bytes: int = 0  # for each block


def kernel_resources(kernel: CompiledKernel, target: Target) -> Resources | None:
    """A GPU kernel's registers, LDS, scratch and occupancy. None for a CPU kernel."""
    if not target.is_gpu:
        return None
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        elf = ELFFile(io.BytesIO(kernel.binary))
        used = _from_hsaco(elf, kernel.name) if target.vendor == "amd" else _from_cubin(elf, kernel.name)
    except (ELFError, AttributeError, KeyError, ValueError, struct.error) as error:
        raise ArtifactError(f"the binary of kernel {kernel.name} is damaged: {error}") from None
    used = used._replace(lds_bytes=used.lds_bytes + kernel.dynamic_lds_bytes)
    limits = _limits(target, kernel.block)
    waves = _occupancy(used, limits, _divide_up(kernel.block, target.wave_size), target)
    return used._replace(waves=waves, most_waves=limits.waves)


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _from_hsaco(elf: Any, name: str) -> Resources:
    import msgpack

    notes, at = elf.get_section_by_name(".note").data(), 0
    while True:
        name_size, size, kind = struct.unpack_from("<3I", notes, at)
        at += 12 + 4 * _divide_up(name_size, 4)
        if kind == _AMD_METADATA_NOTE:
            break
        at += 4 * _divide_up(size, 4)
    entry = {entry[".name"]: entry for entry in msgpack.unpackb(notes[at : at + size])["amdhsa.kernels"]}[
        name
    ]
    return Resources(
        registers=entry[".vgpr_count"],
        scalar_registers=entry[".sgpr_count"],
        lds_bytes=entry[".group_segment_fixed_size"],
        scratch_bytes=entry[".private_segment_fixed_size"],
        spilled_registers=entry.get(".vgpr_spill_count", 0),
        waves=0,
        most_waves=0,
    )


def _from_cubin(elf: Any, name: str) -> Resources:
    symbols = list(elf.get_section_by_name(".symtab").iter_symbols())
    records, at, found = elf.get_section_by_name(".nv.info").data(), 0, {}
    while at < len(records):
        form, attribute, size = struct.unpack_from("<BBH", records, at)
        if attribute in (_CUBIN_REGISTERS, _CUBIN_STACK_BYTES):
            symbol, value = struct.unpack_from("<2I", records, at + 4)
            found[symbols[symbol].name, attribute] = value
        at += 4 + (size if form == _CUBIN_SIZED_FORM else 0)
    shared = elf.get_section_by_name(".nv.shared." + name)
    lds_bytes = shared["sh_size"] if shared else 0
    return Resources(
        found[name, _CUBIN_REGISTERS], None, lds_bytes, found[name, _CUBIN_STACK_BYTES], None, 0, 0
    )


def _limits(target: Target, block: int) -> _Limits:
    if target.vendor == "nvidia":
        is_large = target.capability in (80, 90) or 100 <= target.capability < 110
        return _Limits(16 if is_large else 12, 512, 8, target.lds_bytes + 1024, 32 if is_large else 16, 1024)
    # A block of several waves needs one of a limited number of barriers.
    blocks = 1 << 10 if block <= target.wave_size else 16 if target.wave_size == 64 else 32
    if target.wave_size == 64:
        is_unified = target.registers == 512
        return _Limits(
            8 if is_unified else 10, target.registers, 8 if is_unified else 4, target.lds_bytes, blocks
        )
    if target.family == "rdna1":
        return _Limits(20, 1024, 8, 2 * target.lds_bytes, blocks)
    is_large = target.chip.startswith(_LARGE_REGISTER_FILES)
    return _Limits(16, 1536 if is_large else 1024, 24 if is_large else 16, 2 * target.lds_bytes, blocks)


def _occupancy(used: Resources, limits: _Limits, waves_per_block: int, target: Target) -> int:
    granules = max(1, _divide_up(used.registers, limits.register_granule))
    waves = min(limits.waves, limits.registers // (granules * limits.register_granule))
    if target.wave_size == 64 and used.scalar_registers:
        waves = min(waves, 800 // used.scalar_registers)
    lds_bytes = max(1, used.lds_bytes + limits.reserved_lds_bytes)
    blocks = min(limits.blocks, waves * _SIMDS // waves_per_block, limits.lds_bytes // lds_bytes)
    return _divide_up(blocks * waves_per_block, _SIMDS)
