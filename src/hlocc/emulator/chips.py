"""What differs between the emulated chips, outside their instruction sets."""

import re
from dataclasses import dataclass

from hlocc.emulator.faults import EmulatorError

_EMULATED = re.compile(r"gfx(90[024689ac]|9[45][0-9a-f]|(10[13]|11\d|120)[0-9a-f])")


@dataclass(frozen=True)
class Chip:
    name: str

    def __post_init__(self) -> None:
        if not _EMULATED.fullmatch(self.name):
            raise EmulatorError(f"the emulator runs gfx900 to gfx950 and gfx101x to gfx120x, not {self.name}")

    @property
    def generation(self) -> int:
        return int(self.name[3:-2])

    @property
    def wave_size(self) -> int:
        """The default. An RDNA kernel may ask for 64."""
        return 64 if self.generation == 9 else 32

    @property
    def lds_bytes(self) -> int:
        return 163840 if self.name.startswith("gfx95") else 65536

    @property
    def has_unified_registers(self) -> bool:
        """Whether vector and accumulation registers come from one allocation."""
        return self.name == "gfx90a" or self.name.startswith(("gfx94", "gfx95"))

    @property
    def packs_thread_ids(self) -> bool:
        return self.has_unified_registers or self.generation >= 11

    @property
    def has_architected_scratch(self) -> bool:
        return self.name.startswith(("gfx94", "gfx95")) or self.generation >= 11

    @property
    def generic_name(self) -> str:
        """The family's generic target, whose code this chip also runs."""
        if self.name.startswith(("gfx94", "gfx95")):
            return "gfx9-4-generic"
        return f"gfx10-{self.name[5]}-generic" if self.generation == 10 else f"gfx{self.generation}-generic"
