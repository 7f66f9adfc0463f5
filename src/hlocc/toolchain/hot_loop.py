"""What a GPU kernel's hot loop holds, counted in its assembly (PTX, on NVIDIA).

The counts are static: a branch inside the loop counts as if every trip took it.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

_LABEL = re.compile(r"([.$\w]+):")
_INSTRUCTION = re.compile(r"(?:@!?%\w+\s+)?([a-z][\w.:]*)\s*(.*)")
_BRANCH = re.compile(r"s_c?branch|bra\b")
_MATRIX = re.compile(r"v_mfma|v_wmma|mma\.|wgmma\.mma|tcgen05\.mma")
_MFMA_SIDE = re.compile(r"v_mfma_\w+?_(\d+)x")
_SHAPE = re.compile(r"(\d+)[xn](\d+)[xk](\d+)")
_WARPGROUP = 4  # the warps that share a wgmma
_ISSUE_CYCLES = 4  # CDNA issues a wave's 64 lanes over four cycles


class Mix(NamedTuple):
    """How often each opcode occurs."""

    opcodes: Counter[str]

    @property
    def instructions(self) -> int:
        return self.opcodes.total()

    @property
    def matrix_instructions(self) -> int:
        return self.count(_MATRIX)

    @property
    def other_instructions(self) -> int:
        """All but the matrix unit's. PTX's moves are left out, since ptxas drops nearly all."""
        return self.instructions - self.matrix_instructions - self.count(r"mov\.")

    @property
    def multiply_adds(self) -> int:
        """Those of one wave's matrix instructions."""
        total = 0
        for opcode, count in self.opcodes.items():
            if _MATRIX.match(opcode) and (shape := _SHAPE.search(opcode)):
                waves = _WARPGROUP if opcode.startswith("wgmma") else 1
                total += count * math.prod(map(int, shape.groups())) // waves
        return total

    def count(self, pattern: str | re.Pattern[str]) -> int:
        """The instructions whose opcode starts with a match of `pattern`."""
        return sum(count for opcode, count in self.opcodes.items() if re.match(pattern, opcode))

    @property
    def mfma_share(self) -> float:
        """The MFMAs' part of the cycles, at 32 for a 32x32, 16 for a 16x16, and 4 for any other instruction."""
        sides = ((_MFMA_SIDE.match(opcode), count) for opcode, count in self.opcodes.items())
        mfma = sum(int(side[1]) * count for side, count in sides if side)
        return mfma / (mfma + _ISSUE_CYCLES * self.other_instructions)


def whole_kernel(assembly: str) -> Mix:
    return Mix(Counter(opcode for opcode, _ in _listing(assembly)[0]))


def hot_loop(assembly: str) -> Mix | None:
    """The loop with most matrix instructions, less any loop around it. If none has any, the longest loop."""
    loops = list(_loops(assembly))
    if most := max((loop.matrix_instructions for loop in loops), default=0):
        return min((x for x in loops if x.matrix_instructions == most), key=lambda loop: loop.instructions)
    return max(loops, key=lambda loop: loop.instructions, default=None)


def _listing(assembly: str) -> tuple[list[tuple[str, str]], dict[str, int]]:
    """Each instruction's opcode and operands, and where each label stands among them."""
    instructions: list[tuple[str, str]] = []
    labels = {}
    for line in assembly.partition(".amdgpu_metadata")[0].splitlines():
        text = re.split(r";|//", line)[0].strip()
        if label := _LABEL.fullmatch(text):
            labels[label[1]] = len(instructions)
        elif found := _INSTRUCTION.fullmatch(text):
            instructions.append((found[1], found[2]))
    return instructions, labels


def _loops(assembly: str) -> Iterator[Mix]:
    """The runs from a label to the last branch back to it."""
    instructions, labels = _listing(assembly)
    ends = {}
    for position, (opcode, operand) in enumerate(instructions):
        if _BRANCH.match(opcode) and labels.get(operand, position + 1) <= position:
            ends[labels[operand]] = position + 1
    for start, end in ends.items():
        yield Mix(Counter(opcode for opcode, _ in instructions[start:end]))
