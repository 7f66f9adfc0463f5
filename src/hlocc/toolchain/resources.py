"""What a compiled GPU kernel takes of the chip, read from its binary."""

import io
import struct
from typing import Any, NamedTuple

from hlocc.errors import ArtifactError
from hlocc.intmath import ceil_div, round_up
from hlocc.program.kernel import CompiledKernel
from hlocc.targets import Target

SIMDS = 4  # in a CDNA compute unit, a pair of RDNA ones, or an NVIDIA multiprocessor
_AMD_METADATA_NOTE = 32
_CUBIN_REGISTERS, _CUBIN_STACK_BYTES = 0x2F, 0x11  # attributes in .nv.info
_CUBIN_SIZED_FORM = 4  # the only form of attribute that has a body
_GCN_SCALAR_REGISTERS = 800  # of a SIMD
_AMD_BARRIERS = 16  # of a compute unit; a block of several waves needs one
_NVIDIA_RESERVED_LDS = 1024  # for each block


class Resources(NamedTuple):
    registers: int  # for each lane, with the accumulation registers
    scalar_registers: int | None  # a cubin does not tell
    lds_bytes: int  # fixed and dynamic
    scratch_bytes: int  # for each lane: spills, and arrays that have a computed index
    spilled_registers: int | None  # vector registers. A cubin tells only of its scratch
    waves: int  # the occupancy: how many fit on one SIMD at once
    most_waves: int  # what the chip allows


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
    return used._replace(waves=_occupancy(used, kernel.block, target), most_waves=target.simd.waves)


def _from_hsaco(elf: Any, name: str) -> Resources:
    import msgpack

    notes, at = elf.get_section_by_name(".note").data(), 0
    while True:
        name_size, size, kind = struct.unpack_from("<3I", notes, at)
        at += 12 + round_up(name_size, 4)
        if kind == _AMD_METADATA_NOTE:
            break
        at += round_up(size, 4)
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


def _occupancy(used: Resources, block: int, target: Target) -> int:
    """The waves that fit on one SIMD at once, by their registers, their blocks' LDS and the chip's barriers."""
    simd, waves_per_block = target.simd, ceil_div(block, target.wave_size)
    waves = min(simd.waves, simd.registers // round_up(max(used.registers, 1), simd.register_granule))
    if target.wave_size == 64 and used.scalar_registers:
        waves = min(waves, _GCN_SCALAR_REGISTERS // used.scalar_registers)
    blocks = waves * SIMDS // waves_per_block
    if target.vendor == "nvidia":
        by_lds = (target.lds_bytes + _NVIDIA_RESERVED_LDS) // (used.lds_bytes + _NVIDIA_RESERVED_LDS)
        blocks = min(blocks, by_lds, 32 if simd.waves == 16 else 16)
    else:
        units = target.units_per_block
        blocks = min(blocks, units * target.lds_bytes // max(used.lds_bytes, 1))
        if waves_per_block > 1:
            blocks = min(blocks, units * _AMD_BARRIERS)
    return ceil_div(blocks * waves_per_block, SIMDS)
