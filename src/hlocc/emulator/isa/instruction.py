"""A disassembled instruction, and the registry that turns it into a step."""

import enum
import re
from collections.abc import Callable
from typing import TypeVar

from hlocc.emulator.chips import Chip
from hlocc.emulator.faults import Fault
from hlocc.emulator.memory import Array
from hlocc.emulator.waves import Waves


class Stop(enum.Enum):
    BARRIER = enum.auto()
    SLEEP = enum.auto()
    END = enum.auto()


# A step runs one instruction. It returns an address for each wave if a branch parts them.
Step = Callable[[Waves], Stop | Array | None]

_TOKEN = re.compile(r"((?:[^\s,(\[]|\([^)]*\)|\[[^\]]*\])+)(,?)")
_ENCODING = re.compile(r"(.*?)(_e32|_e64|_e64_dpp|_dpp|_sdwa|)")
# Later generations renamed much. Tables use one spelling.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^v_dual_", "v_"),
        (r"_nc_|_num_", "_"),
        (r"^s_(add|sub)_co_ci_", lambda m: "s_addc_" if m[1] == "add" else "s_subb_"),
        (r"^s_(addk?|sub)_co_", r"s_\1_"),
        (r"^v_mad_co_", "v_mad_"),
        (r"_not([01])_", lambda m: "n2_" if m[1] == "1" else "n1_"),
        (r"^ds_read", "ds_load"),
        (r"^ds_write", "ds_store"),
        (r"_2addr(_stride64)?", lambda m: "2st64" if m[1] else "2"),
    ]
]


class Instruction:
    def __init__(self, text: str, chip: Chip, wave_size: int) -> None:
        self.text, self.chip, self.wave_size = text, chip, wave_size
        self.mnemonic, _, rest = text.partition(" ")
        found = _ENCODING.fullmatch(self.mnemonic)
        assert found
        self.name, self.encoding = found.groups()
        for pattern, replacement in _RESPELLINGS:
            self.name = pattern.sub(replacement, self.name)  # type: ignore[call-overload]
        self.operands: list[str] = []
        self.modifiers: dict[str, str] = {}
        is_operand = True
        for token, comma in _TOKEN.findall(rest):
            if is_operand:
                self.operands.append(token)
            else:
                key, _, value = token.partition(":")
                self.modifiers[key] = value
            is_operand = bool(comma)

    # Asking for a modifier takes it. One that nobody took is an error, so that none is silently ignored.

    def flag(self, *names: str) -> bool:
        return [self.modifiers.pop(name, None) for name in names] != [None] * len(names)

    def word(self, name: str, default: str = "") -> str:
        return self.modifiers.pop(name, default)

    def number(self, name: str, default: int = 0) -> int:
        return int(self.word(name, str(default)), 0)

    def numbers(self, name: str, count: int, default: int = 0) -> list[int]:
        given = [int(item) for item in re.findall(r"\d+", self.word(name))]
        return given + [default] * (count - len(given))

    def unsupported(self, what: str) -> Fault:
        return Fault(f"the emulator does not know {what} of {self.mnemonic}")


Builder = TypeVar("Builder", bound=Callable[..., Step | None])
_families: list[tuple[re.Pattern[str], Callable[..., Step | None]]] = []


def family(pattern: str) -> Callable[[Builder], Builder]:
    """Registers a builder, which takes the instruction and the pattern's groups, and may decline."""

    def register(builder: Builder) -> Builder:
        _families.append((re.compile(pattern), builder))
        return builder

    return register


def build(instruction: Instruction) -> Step:
    for pattern, builder in _families:
        if (found := pattern.fullmatch(instruction.name)) and (step := builder(instruction, *found.groups())):
            if instruction.modifiers:
                raise instruction.unsupported(f"the modifier {next(iter(instruction.modifiers))}")
            return step
    raise Fault(f"the emulator does not know the instruction {instruction.mnemonic}")
