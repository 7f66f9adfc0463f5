"""Instructions that move values between lanes, or between registers by a computed number."""

import re

import numpy as np

from hlocc.emulator.isa.instruction import Instruction, Step, family
from hlocc.emulator.isa.operands import bits_writer, reader, register, rows, scalar_writer, store
from hlocc.emulator.memory import Array
from hlocc.emulator.waves import M0, Waves


def _from_lanes(waves: Waves, value: Array, lanes: Array) -> Array:
    return waves.spread(value)[np.arange(len(waves.threads))[:, None], lanes]


def _zero_if_inactive(waves: Waves, value: Array) -> Array:
    return value if waves.active is None else value * waves.active


@family(r"v_read(first)?lane_b32")
def _read_lane(instruction: Instruction, first: str | None) -> Step:
    write, read = scalar_writer(instruction.operands[0]), reader(instruction.operands[1])
    read_lane = reader("0" if first else instruction.operands[2])

    def step(waves: Waves) -> None:
        lanes = read_lane(waves) % waves.size
        if first and waves.active is not None:
            lanes = waves.active.argmax(axis=1, keepdims=True)
        write(waves, _from_lanes(waves, read(waves), lanes))

    return step


@family(r"v_writelane_b32")
def _write_lane(instruction: Instruction) -> Step:
    view, (read, read_lane) = rows(instruction.operands[0]), map(reader, instruction.operands[1:])

    def step(waves: Waves) -> None:
        view(waves)[0][np.arange(len(waves.threads))[:, None], read_lane(waves) % waves.size] = read(waves)

    return step


@family(r"v_mbcnt_(lo|hi)_u32_b32")
def _count_lower_lanes(instruction: Instruction, half: str) -> Step:
    write, (read, read_start) = bits_writer(instruction.operands[0]), map(reader, instruction.operands[1:])
    shift = 32 * (half == "hi")
    lower = np.array(
        [(1 << lane) - 1 >> shift & 0xFFFFFFFF for lane in range(instruction.wave_size)], np.uint32
    )
    return lambda waves: write(waves, np.bitwise_count(read(waves) & lower) + read_start(waves))


@family(r"ds_(b?)permute_b32")
def _permute(instruction: Instruction, backward: str) -> Step:
    write, (read_address, read) = bits_writer(instruction.operands[0]), map(reader, instruction.operands[1:])
    offset, lane = instruction.number("offset"), np.arange(instruction.wave_size)
    # gfx10 and gfx11 permute each half of a wave64 on its own.
    span = 32 if instruction.chip.generation in (10, 11) else instruction.wave_size

    def step(waves: Waves) -> None:
        lanes = (read_address(waves) + offset >> 2) % span + (lane & -span)
        if backward:
            write(waves, _from_lanes(waves, _zero_if_inactive(waves, read(waves)), lanes))
        else:
            senders = np.nonzero(np.ones(lanes.shape) if waves.active is None else waves.active)
            received = np.zeros(lanes.shape, np.uint32)
            received[senders[0], lanes[senders]] = read(waves)[senders]
            write(waves, received)

    return step


def _swizzle_sources(instruction: Instruction, lane: Array) -> Array:
    text = instruction.word("offset", "0")
    if text.isdigit() and (code := int(text)) < 0x8000:
        return (lane & (code & 31 | 32) | code >> 5 & 31) ^ code >> 10 & 31
    mode, *arguments = re.findall(r"\w+", text.removeprefix("swizzle"))
    if mode == "BITMASK_PERM":
        kept, set_, flipped = (
            sum(16 >> n for n, c in enumerate(arguments[0]) if c in s) for s in ("pi", "1", "i")
        )
        return (lane & (kept | 32) | set_) ^ flipped
    numbers = np.array([int(argument) for argument in arguments])
    if mode == "QUAD_PERM":
        return lane & ~3 | numbers[lane & 3]
    if mode == "SWAP":
        return lane ^ numbers[0]
    if mode == "REVERSE":
        return lane ^ numbers[0] - 1
    if mode == "BROADCAST":
        return lane & -numbers[0] | numbers[1]
    if mode == "ROTATE":
        return lane & 32 | lane + (-numbers[1] if numbers[0] else numbers[1]) & 31
    raise instruction.unsupported("this lane pattern")


@family(r"ds_swizzle_b32")
def _swizzle(instruction: Instruction) -> Step:
    write, read = bits_writer(instruction.operands[0]), reader(instruction.operands[1])
    sources = _swizzle_sources(instruction, np.arange(instruction.wave_size))
    return lambda waves: write(waves, _zero_if_inactive(waves, read(waves))[:, sources])


@family(r"v_permlane(x?)16(_var)?_b32")
def _permute_rows(instruction: Instruction, crosses: str, is_variable: str | None) -> Step:
    view, (read, *selectors) = rows(instruction.operands[0]), map(reader, instruction.operands[1:])
    reads_inactive, reads_zero, *_ = instruction.numbers("op_sel", 2)
    lane = np.arange(instruction.wave_size)
    row = lane & ~15 ^ (16 if crosses else 0)

    def step(waves: Waves) -> None:
        columns = selectors[0](waves)
        if not is_variable:
            columns = np.where(lane & 8, selectors[1](waves), columns)
            columns = np.right_shift(columns, 4 * (lane & 7))
        lanes = row + (columns & 15)
        value, enabled = _from_lanes(waves, read(waves), lanes), waves.active
        if enabled is not None and not reads_inactive:
            is_valid = _from_lanes(waves, enabled, lanes)
            value, enabled = value * is_valid, enabled if reads_zero else enabled & is_valid
        store(view(waves)[0], value, enabled)

    return step


@family(r"v_permlane64_b32")
def _swap_halves(instruction: Instruction) -> Step:
    write, read = bits_writer(instruction.operands[0]), reader(instruction.operands[1])
    return lambda waves: write(waves, np.roll(read(waves), 32, axis=1)) if waves.size == 64 else None


@family(r"v_permlane(16|32)_swap_b32")
def _swap_rows(instruction: Instruction, length: str) -> Step:
    """The odd rows of the first register change places with the even rows of the second."""
    read_first, read_second = map(reader, instruction.operands)
    write_first, write_second = map(bits_writer, instruction.operands)
    instruction.flag("bound_ctrl", "fi")
    lane = np.arange(64)
    is_odd, partner = lane & int(length) != 0, lane ^ int(length)

    def step(waves: Waves) -> None:
        first, second = read_first(waves), read_second(waves)
        first, second = (
            np.where(is_odd, second[:, partner], first),
            np.where(is_odd, second, first[:, partner]),
        )
        write_first(waves, first)
        write_second(waves, second)

    return step


@family(r"v_swap_(b16|b32)")
def _swap(instruction: Instruction, kind: str) -> Step:
    readers = [reader(text, kind) for text in instruction.operands]
    writers = [bits_writer(text, 16 * text.endswith(".h"), int(kind[1:])) for text in instruction.operands]

    def step(waves: Waves) -> None:
        for write, value in zip(writers, [read(waves).copy() for read in reversed(readers)]):
            write(waves, value)

    return step


@family(r"v_movrel(s|d|sd)_b32")
def move_relative(instruction: Instruction, indexed: str) -> Step:
    destination, source = instruction.operands

    def step(waves: Waves) -> None:
        each, index = np.arange(len(waves.threads)), waves.scalars[:, M0].astype(np.int64)
        if "s" in indexed:
            numbers = register(source).first + index
            value = waves.vectors[np.where(numbers < len(waves.vectors), numbers, 0), each]
        else:
            value = waves.spread(reader(source)(waves))
        numbers = register(destination).first + index * ("d" in indexed)
        each = each[numbers < len(waves.vectors)]  # the hardware drops writes beyond the allocation
        updated = waves.vectors[numbers[each], each]
        store(updated, value[each], None if waves.active is None else waves.active[each])
        waves.vectors[numbers[each], each] = updated

    return step
