"""Branches, barriers, the mode register, and instructions that only affect timing."""

import re
from collections.abc import Callable

import numpy as np

from hlocc.emulator.faults import Fault
from hlocc.emulator.isa.instruction import Instruction, Step, Stop, family
from hlocc.emulator.isa.operands import reader, scalar_writer
from hlocc.emulator.memory import Array
from hlocc.emulator.waves import EXEC, M0, SCC, VCC, Waves

INDEX_SOURCE, INDEX_DESTINATION = 1 << 32, 1 << 35  # kept in `mode`, above the register's own bits


@family(
    r"s_(?:nop|wait\w*|delay_alu|clause|setprio|inst_prefetch|set_inst_prefetch_distance|prefetch_\w+"
    r"|[di]cache_(?:inv|wb)\w*|gl1_inv|barrier_signal)|v_nop"
    r"|buffer_(?:wbinvl1\w*|wbl2|inv|invl2|gl[01]_inv)|global_(?:inv|wb|wbinv)"
)
def _timing(instruction: Instruction) -> Step:
    """Here every instruction completes at once, and there are no caches."""
    instruction.modifiers.clear()
    return lambda waves: None


@family(r"s_sendmsg")
def _message(instruction: Instruction) -> Step | None:
    return _timing(instruction) if "DEALLOC_VGPRS" in instruction.text else None


@family(r"s_(endpgm|barrier|barrier_wait)")
def _stop(instruction: Instruction, name: str) -> Step:
    return lambda waves: Stop.END if name == "endpgm" else Stop.BARRIER


@family(r"s_sleep")
def _sleep(instruction: Instruction) -> Step:
    return lambda waves: Stop.SLEEP


@family(r"s_(?:trap|sethalt|code_end)")
def _trap(instruction: Instruction) -> Step:
    def step(waves: Waves) -> None:
        raise Fault("the kernel trapped")

    return step


@family(r"s_branch|s_cbranch_(scc|vcc|exec)(0|1|z|nz)")
def _branch(instruction: Instruction, subject: str | None, state: str | None) -> Step:
    distance = 4 * ((int(instruction.operands[0], 0) + 0x8000) % 0x10000 - 0x8000)
    column = {"scc": SCC, "vcc": VCC}.get(subject or "", EXEC)
    is_wide = subject != "scc" and instruction.wave_size == 64
    jumps_if_set = state in ("1", "nz")

    def jump(waves: Waves) -> None:
        waves.pc += distance

    def branch(waves: Waves) -> Array | None:
        value = (
            waves.scalars[:, column] | waves.scalars[:, column + 1] if is_wide else waves.scalars[:, column]
        )
        count = np.count_nonzero(value)
        if 0 < count < len(value):
            return waves.pc + distance * ((value != 0) == jumps_if_set)
        if bool(count) == jumps_if_set:
            waves.pc += distance
        return None

    return branch if subject else jump


@family(r"s_(get|set|swap)pc_b64")
def _program_counter(instruction: Instruction, verb: str) -> Step:
    write = scalar_writer(instruction.operands[0], "u64") if verb != "set" else None
    read = reader(instruction.operands[-1], "i64") if verb != "get" else None

    def step(waves: Waves) -> Array | None:
        targets = read(waves)[:, 0].copy() if read else None
        if write:
            write(waves, np.full((1, 1), waves.pc))
        return targets

    return step


def _uniform(text: str) -> Callable[[Waves], int]:
    read = reader(text)

    def value(waves: Waves) -> int:
        values = read(waves)
        if values.min() != values.max():
            raise Fault("the emulator needs waves that run together to set the same mode")
        return int(values[0, 0])

    return value


def _set_mode(text: str, offset: int, width: int) -> Step:
    read, field = _uniform(text), (1 << width) - 1 << offset

    def step(waves: Waves) -> None:
        waves.mode = waves.mode & ~field | read(waves) << offset & field

    return step


@family(r"s_(round|denorm)_mode")
def _float_mode(instruction: Instruction, which: str) -> Step:
    return _set_mode(instruction.operands[0], 0 if which == "round" else 4, 4)


@family(r"s_(set|get)reg(?:_imm32)?_b32")
def _hardware_register(instruction: Instruction, verb: str) -> Step:
    found = re.search(r"hwreg\((\w+)(?:, (\d+), (\d+))?\)", instruction.text)
    if found and verb == "set" and "FLAT_SCR" in found[1]:
        return _timing(instruction)  # each thread's scratch is found without it
    if not found or found[1] not in ("HW_REG_MODE", "HW_REG_WAVE_MODE"):
        raise instruction.unsupported("this hardware register")
    offset, width = int(found[2] or 0), int(found[3] or 32)
    if verb == "set":
        return _set_mode(instruction.operands[1], offset, width)
    write = scalar_writer(instruction.operands[0])
    return lambda waves: write(waves, np.full((1, 1), waves.mode >> offset & (1 << width) - 1))


@family(r"s_set_gpr_idx_(on|off)")
def _register_indexing(instruction: Instruction, state: str) -> Step:
    """While it is on, M0 is added to the numbers of a move's registers."""
    if "SRC1" in instruction.text or "SRC2" in instruction.text:
        raise instruction.unsupported("this indexing mode")
    flags = INDEX_SOURCE * ("SRC0" in instruction.text) | INDEX_DESTINATION * ("DST" in instruction.text)
    read = reader(instruction.operands[0]) if state == "on" else None

    def step(waves: Waves) -> None:
        waves.mode = waves.mode & 0xFFFFFFFF | flags
        if read:
            waves.set_scalars(M0, read(waves) & 0xFF)

    return step
