"""What the compiler needs to know of a chip."""

from dataclasses import dataclass, field
from typing import NamedTuple

from hlocc.targets.machine import Machine
from hlocc.targets.machines import CPU


class Simd(NamedTuple):
    """What limits the waves that one of a GPU's SIMDs holds at once."""

    waves: int
    registers: int  # for each lane
    register_granule: int  # a wave's registers are allocated in multiples of this


@dataclass(frozen=True)
class Target:
    name: str  # as users write it
    vendor: str  # amd, nvidia or cpu
    chip: str  # LLVM's name
    triple: str
    features: str = ""  # in LLVM's form: "+avx2,+fma"
    wave_size: int = 1
    lds_bytes: int = 0  # the most that one block may use. Fixed-size arrays on NVIDIA stop at 48 KiB
    compute_units: int = 64  # the device's, or without one those of the family's largest card
    vector_bytes: int = 16
    family: str = ""  # gcn5, cdna1 to cdna4, rdna1 to rdna4, ampere, ada, hopper, blackwell, x86-64, aarch64
    matrix_unit: str = ""  # mfma, wmma, mma, or none
    matrix_types: tuple[str, ...] = ()  # the operand types of the matrix unit, by their names in HLO
    registers: int = 0  # the most for one lane: 32-bit ones on a GPU, vectors on a CPU
    register_file_bytes: int = 0  # shared by the waves of one block
    simd: Simd = Simd(waves=1, registers=0, register_granule=1)  # noqa: RUF009
    triton_stand_in: str | None = None  # a near relative, for the releases of Triton that refuse the chip
    capability: int = 0  # NVIDIA's: 90 for sm_90
    has_bulk_copies: bool = False  # an engine loads whole tiles into LDS: NVIDIA's TMA
    machine: Machine = field(default=CPU, compare=False)  # it follows from the name

    def max_grid_blocks(self, threads: int) -> int:
        """The most blocks along a GPU grid's x. HIP counts the threads along it in 32 bits."""
        return (2**32 - 1) // threads if self.vendor == "amd" else 2**31 - 1

    @property
    def is_gpu(self) -> bool:
        return self.vendor != "cpu"

    @property
    def units_per_block(self) -> int:
        """RDNA runs a block on a pair of compute units, and HIP counts the pairs."""
        return 2 if self.family.startswith("rdna") else 1

    @property
    def dies(self) -> int:
        """How many L2 caches the compute units are divided among. A partition of a card has fewer."""
        return max(1, self.machine.dies * self.compute_units // self.machine.compute_units)

    @property
    def converts_to_bf16(self) -> bool:
        """Whether one instruction rounds an f32 to a bf16."""
        return self.vendor == "nvidia" or (self.family == "cdna4" and not self.is_generic)

    @property
    def instruction_set(self) -> str:
        """The chip's name for LLVM and ptxas. Hopper's own instructions need a suffix."""
        return self.chip + "a" if self.family == "hopper" else self.chip

    @property
    def is_generic(self) -> bool:
        """Whether the code is for a whole AMD family, since LLVM does not know the chip."""
        return self.vendor == "amd" and self.chip.endswith("-generic")
