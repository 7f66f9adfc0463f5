"""The state of waves that are at the same instruction, and so run as one array operation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hlocc.emulator.lds import Lds
from hlocc.emulator.memory import Array, DeviceMemory, Scratch

# Columns of the scalar file. Writes to `null` land in their own columns, and are never read.
FLAT_SCRATCH, VCC, TTMP, M0, SCC, EXEC, NULL, SCALAR_COLUMNS = 132, 106, 108, 124, 125, 126, 128, 134

# The high words of the flat addresses that stand for LDS and for scratch.
SHARED_APERTURE, PRIVATE_APERTURE = 0x10000, 0x20000


@dataclass(slots=True)
class Waves:
    pc: int
    mode: int  # the MODE register: rounding, denormals, overflow
    scalars: Array  # [wave, register]
    vectors: Array  # [register, wave, lane]
    accumulators: Array
    threads: Array  # [wave, lane]: each lane's number in the batch
    memory: DeviceMemory
    lds: Lds
    scratch: Scratch
    active: Array | None = None  # EXEC as [wave, lane], or None when every lane is on

    @property
    def size(self) -> int:
        return self.threads.shape[1]

    def mask(self, column: int) -> Array:
        words = self.scalars[:, column : column + self.size // 32]
        return np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").view(bool)

    def set_mask(self, column: int, bits: Array) -> None:
        packed = np.packbits(self.spread(bits), axis=1, bitorder="little")
        self.set_scalars(column, np.ascontiguousarray(packed).view(np.uint32))

    def set_scalars(self, column: int, words: Array) -> None:
        end = column + words.shape[1]
        self.scalars[:, column:end] = words
        if end > EXEC and column < NULL:
            self.refresh_active()

    def refresh_active(self) -> None:
        is_full = self.scalars[:, EXEC : EXEC + self.size // 32].min() == 0xFFFFFFFF
        self.active = None if is_full else self.mask(EXEC)

    def spread(self, value: Array) -> Array:
        """A value of each wave, or of all, as one of each lane."""
        return value if value.shape == self.threads.shape else np.broadcast_to(value, self.threads.shape)

    def select(self, chosen: Array) -> "Waves":
        part = replace(
            self,
            scalars=self.scalars[chosen],
            vectors=self.vectors.compress(chosen, axis=1),
            accumulators=self.accumulators.compress(chosen, axis=1),
            threads=self.threads[chosen],
        )
        part.refresh_active()
        return part


def join(parts: Sequence[Waves]) -> Waves:
    if len(parts) == 1:
        return parts[0]
    whole = replace(
        parts[0],
        scalars=np.concatenate([part.scalars for part in parts]),
        vectors=np.concatenate([part.vectors for part in parts], axis=1),
        accumulators=np.concatenate([part.accumulators for part in parts], axis=1),
        threads=np.concatenate([part.threads for part in parts]),
    )
    whole.refresh_active()
    return whole
