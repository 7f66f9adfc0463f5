"""The matrix units: MFMA on CDNA and WMMA on RDNA. Both ignore EXEC."""

import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from hlocc.emulator.faults import Fault
from hlocc.emulator.isa import floats
from hlocc.emulator.isa.instruction import Instruction, Step, family
from hlocc.emulator.isa.operands import TYPES, Reader, find_register, reader, rows, to_bits
from hlocc.emulator.memory import Array
from hlocc.emulator.waves import Waves


def _items(text: str, dtype: Any) -> Reader:
    """The elements that each lane holds, as [wave, lane, item]."""
    view = rows(text)
    return lambda waves: np.ascontiguousarray(view(waves).transpose(1, 2, 0)).view(dtype)


def _factor(instruction: Instruction, text: str, element: str) -> Reader:
    """Items in a type in which their products are exact, or as near as the hardware's."""
    if element in ("i4", "u4"):
        read_bytes = _items(text, element[0] + "1")

        def nibbles(waves: Waves) -> Array:
            packed = read_bytes(waves)
            return np.concatenate([packed << 4 >> 4, packed >> 4], axis=2).astype(np.float64)

        return nibbles
    if element == "xf32":
        read_words = _items(text, np.uint32)
        return lambda waves: (read_words(waves) & 0xFFFFE000).view(np.float32).astype(np.float64)
    dtype = floats.byte_float(element, instruction.chip) if element in ("fp8", "bf8") else TYPES[element]
    read = _items(text, dtype)
    if element in ("f16", "bf16") and instruction.chip.name == "gfx90a":
        smallest = float(ml_dtypes.finfo(dtype).smallest_normal)
        return lambda waves: _flushed(read(waves).astype(np.float64), smallest)
    return lambda waves: read(waves).astype(np.float64)


def _flushed(values: Array, smallest_normal: float) -> Array:
    """The MI200's matrix unit reads a denormal 16-bit factor as zero."""
    return np.where(np.abs(values) < smallest_normal, values * 0, values)


def _accumulator(text: str, kind: str) -> Reader:
    if find_register(text):
        return _items(text, TYPES[kind])
    read = reader(text, kind)
    return lambda waves: read(waves)[..., None]


def _rounded(total: Array, kind: str, saturates: bool = False) -> Array:
    if kind == "i32":
        total = (np.clip(total, -(2**31), 2**31 - 1) if saturates else total).astype(np.int64)
    return to_bits(np.ascontiguousarray(total), kind)


def _broadcast_lanes(pattern: int) -> Array:
    """Which lane's B each lane uses."""
    lane = np.arange(64)
    return [lane, lane % 32, lane % 32 + 32, (lane + 16) % 64, *(lane % 16 + 16 * n for n in range(4))][
        pattern
    ]


def _result_layout(size: int, blocks: int, kind: str) -> Callable[[Array], Array]:
    """[wave, block, row, column] to [wave, lane, item]."""
    if kind == "f64":  # consecutive rows lie in consecutive groups of lanes
        return lambda d: (
            d.reshape(len(d), blocks, -1, 4, size).transpose(0, 3, 1, 4, 2).reshape(len(d), 64, -1)
        )
    # A lane holds four consecutive rows. The next four lie in the next group of lanes, until the lanes run out.
    return lambda d: (
        d.reshape(len(d), -1, 64 // size, 4, size).transpose(0, 2, 4, 1, 3).reshape(len(d), 64, -1)
    )


@family(r"v_mfma_(scale_)?([fi]\d\d)_(\d+)x\d+x(\d+)_?(?:\d+b_)?(\w+?)(?:_1k)?")
def _mfma(
    instruction: Instruction, is_scaled: str | None, kind: str, side: str, depth: str, element: str
) -> Step:
    destination, a, b, c, *scales = instruction.operands
    size, elements = int(side), (element.split("_") * 2)[:2]
    shared, chosen, pattern = (instruction.number(name) for name in ("cbsz", "abid", "blgp"))
    if element == "f8f6f4":  # here two of those fields name the formats
        if max(shared, pattern) > 1:
            raise instruction.unsupported("the 6-bit and 4-bit formats")
        elements, shared, pattern = [("fp8", "bf8")[shared], ("fp8", "bf8")[pattern]], 0, 0
    if any(find_register(scale) for scale in scales):
        raise instruction.unsupported("scales in registers")
    if is_scaled and any(instruction.numbers("op_sel_hi", 3)):
        raise instruction.unsupported("scales in the upper bytes")
    factor = 2.0 ** sum((int(scale, 0) & 0xFF) - 127 for scale in scales)
    sign_a, sign_b, sign_c = (1 - 2 * bit for bit in instruction.numbers("neg", 3))
    read_a, read_b = _factor(instruction, a, elements[0]), _factor(instruction, b, elements[1])
    read_c, view, lanes_of_b = _accumulator(c, kind), rows(destination), _broadcast_lanes(pattern)

    def matrices(items: Array) -> Array:
        """[wave, block, row of A or column of B, k]."""
        groups = int(depth) // items.shape[2]
        split = items.reshape(len(items), groups, -1, size, items.shape[2])
        return split.transpose(0, 2, 3, 1, 4).reshape(len(items), -1, size, int(depth))

    def step(waves: Waves) -> None:
        left, right = (
            matrices(read_a(waves)),
            matrices(read_b(waves)[:, lanes_of_b] if pattern else read_b(waves)),
        )
        blocks = left.shape[1]
        if shared:
            left = left[:, (np.arange(blocks) >> shared << shared) + chosen]
        product = _result_layout(size, blocks, kind)(left @ right.swapaxes(2, 3))
        total = product * (factor * sign_a * sign_b) + read_c(waves) * sign_c
        view(waves)[...] = _rounded(total, kind).view(np.uint32).transpose(2, 0, 1)

    return step


@family(r"v_wmma_(\w+)_16x16x(?:16|32)_(\w+)")
def _wmma(instruction: Instruction, kind: str, element: str) -> Step:
    if instruction.wave_size != 32:
        raise instruction.unsupported("the wave64 form")
    destination, a, b, c = instruction.operands
    elements = (element.split("_") * 2)[:2]
    if found := re.fullmatch(r"iu(\d)", element):
        elements = ["ui"[is_signed] + found[1] for is_signed in instruction.numbers("neg_lo", 3)[:2]]
    read_a, read_b = _factor(instruction, a, elements[0]), _factor(instruction, b, elements[1])
    read_c, view, saturates = _accumulator(c, kind), rows(destination), instruction.flag("clamp")
    half = instruction.numbers("op_sel", 3)[2]

    def gfx12(waves: Waves) -> None:
        """Each half of the wave holds half of k, and eight consecutive rows of the result."""
        left, right = (np.concatenate(np.split(read(waves), 2, axis=1), axis=2) for read in (read_a, read_b))
        product = (left @ right.swapaxes(1, 2)).reshape(-1, 2, 8, 16).swapaxes(2, 3).reshape(-1, 32, 8)
        view(waves)[...] = (
            _rounded(product + read_c(waves), kind, saturates).view(np.uint32).transpose(2, 0, 1)
        )

    def gfx11(waves: Waves) -> None:
        """Both halves of the wave hold all of A and B. One gets the even rows of the result."""
        left, right = read_a(waves), read_b(waves)
        if not all(np.array_equal(x[:, :16], x[:, 16:], equal_nan=True) for x in (left, right)):
            raise Fault("the two halves of the wave hold different factors")
        product = left[:, :16] @ right[:, :16].swapaxes(1, 2)
        product = product.reshape(-1, 8, 32).swapaxes(1, 2)
        addend = read_c(waves)
        if kind.endswith("16"):  # one result in each register, in the half that op_sel names
            bits = _rounded(product + (addend[..., half::2] if addend.size > 1 else addend), kind)
            view(waves).view(np.uint16)[..., half::2] = bits.transpose(2, 0, 1)
        else:
            view(waves)[...] = _rounded(product + addend, kind, saturates).transpose(2, 0, 1)

    return gfx11 if instruction.chip.generation == 11 else gfx12
