"""Starts a kernel as the command processor does: checks the launch, then sets up arguments and registers."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from hlocc.emulator.code_object import Kernel
from hlocc.emulator.faults import EmulatorError, Fault
from hlocc.emulator.lds import Lds
from hlocc.emulator.memory import Array, DeviceMemory, Scratch
from hlocc.emulator.scheduler import Scheduler, WaveOrder
from hlocc.emulator.source_lines import source_line
from hlocc.emulator.waves import EXEC, PRIVATE_APERTURE, SCALAR_COLUMNS, SHARED_APERTURE, TTMP, Waves

Extent = tuple[int, ...]  # x, y and z

_BATCH_THREADS = 1 << 14  # enough to hide Python's overhead, and few enough to keep registers in cache
_UNSET = 0xFFBADBAD  # what a register holds at first: a NaN, and far from any address
_DYNAMIC_STACK_BYTES = 1024
_PRELOAD_PROLOGUE_BYTES = 256  # loads the arguments on firmware that cannot preload them
_SCRATCH_DESCRIPTOR = [0, 1 << 31, 0xFFFFFFFF, 1 << 23]  # swizzled, and indexed by lane


def launch(
    kernel: Kernel,
    memory: DeviceMemory,
    grid: Extent,
    block: Extent,
    arguments: bytes,
    dynamic_lds_bytes: int = 0,
    order: WaveOrder = "together",
    is_cooperative: bool = False,
) -> None:
    """Runs `grid` workgroups of `block` threads. `arguments` holds the explicit ones, laid out.

    Only in a cooperative launch do all workgroups run at once, so that one may wait for another.
    """
    dispatch = _Dispatch(kernel, memory, grid, block, dynamic_lds_bytes, is_cooperative)
    if problem := dispatch.problem(arguments):
        raise EmulatorError(f"cannot launch kernel {kernel.name}: {problem}")
    kernarg = dispatch.upload(dispatch.kernarg_segment(arguments))
    packet = dispatch.upload(dispatch.packet(kernarg))
    workgroups = np.arange(math.prod(grid))[:: -1 if order == "reverse" else 1]
    step = len(workgroups) if is_cooperative else max(1, _BATCH_THREADS // math.prod(block))
    try:
        with np.errstate(all="ignore"):
            for start in range(0, len(workgroups), step):
                dispatch.run(workgroups[start : start + step], kernarg, packet, order)
    finally:
        memory.free(kernarg)
        memory.free(packet)


def _coordinates(index: Array, extent: Extent) -> tuple[Array, Array, Array]:
    return index % extent[0], index // extent[0] % extent[1], index // (extent[0] * extent[1])


def _words(address: int) -> list[int]:
    return [address & 0xFFFFFFFF, address >> 32]


@dataclass
class _Dispatch:
    kernel: Kernel
    memory: DeviceMemory
    grid: Extent
    block: Extent
    dynamic_lds_bytes: int
    is_cooperative: bool

    @property
    def lds_bytes(self) -> int:
        return self.kernel.descriptor.lds_bytes + self.dynamic_lds_bytes

    @property
    def scratch_bytes(self) -> int:
        has_dynamic_stack = self.kernel.descriptor.properties >> 11 & 1
        return self.kernel.descriptor.scratch_bytes + has_dynamic_stack * _DYNAMIC_STACK_BYTES

    @property
    def waves_per_workgroup(self) -> int:
        return -(-math.prod(self.block) // self.kernel.descriptor.wave_size)

    def problem(self, arguments: bytes) -> str | None:
        metadata, chip = self.kernel.metadata, self.kernel.code.chip
        if min(*self.grid, *self.block) < 1:
            return f"grid {self.grid} with block {self.block} is empty"
        if math.prod(self.block) > (most := min(1024, metadata[".max_flat_workgroup_size"])):
            return f"block {self.block} has more than the {most} threads that it was compiled for"
        if (required := tuple(metadata.get(".reqd_workgroup_size", self.block))) != tuple(self.block):
            return f"block {self.block} is not the {required} that it was compiled for"
        if any(count * size >= 1 << 32 for count, size in zip(self.grid, self.block)):
            return f"grid {self.grid} with block {self.block} has 2**32 or more threads along one axis"
        if self.lds_bytes > chip.lds_bytes:
            return f"it asks for {self.lds_bytes} bytes of LDS, and {chip.name} has {chip.lds_bytes}"
        needed = max((offset + size for offset, size in self.kernel.explicit_arguments), default=0)
        if len(arguments) < needed:
            return f"it takes {needed} bytes of arguments, and got {len(arguments)}"
        return None

    def upload(self, data: bytes) -> int:
        address = self.memory.allocate(-(-len(data) // 64) * 64 + 64)
        self.memory.view(address, len(data))[:] = np.frombuffer(data, np.uint8)
        return address

    def kernarg_segment(self, arguments: bytes) -> bytes:
        size = self.kernel.metadata[".kernarg_segment_size"]
        segment = bytearray(arguments[:size].ljust(size, b"\0"))
        hidden = {
            "hidden_grid_dims": max([1] + [n + 1 for n in range(3) if self.grid[n] * self.block[n] > 1]),
            "hidden_dynamic_lds_size": self.dynamic_lds_bytes,
            "hidden_shared_base": SHARED_APERTURE,
            "hidden_private_base": PRIVATE_APERTURE,
        }
        for axis, count, threads in zip("xyz", self.grid, self.block):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": threads}
        for argument in self.kernel.metadata.get(".args", []):
            if (kind := argument[".value_kind"]).startswith("hidden_"):
                at, width = argument[".offset"], argument[".size"]
                segment[at : at + width] = hidden.get(kind, 0).to_bytes(width, "little")
        return bytes(segment)

    def packet(self, kernarg: int) -> bytes:
        """HSA's hsa_kernel_dispatch_packet_t."""
        threads = [count * size for count, size in zip(self.grid, self.block)]
        sizes = (self.scratch_bytes, self.lds_bytes)
        return struct.pack("<5H2x5I2Q16x", 2, 3, *self.block, *threads, *sizes, self.kernel.address, kernarg)

    def run(self, workgroups: Array, kernarg: int, packet: int, order: WaveOrder) -> None:
        kernel, count = self.kernel, self.waves_per_workgroup
        entry = kernel.address + kernel.descriptor.entry_offset
        scheduler = Scheduler(kernel.code, count, order, self.is_cooperative)
        try:
            scheduler.run(self._waves(workgroups, entry, kernarg, packet))
        except Fault as fault:
            wave, lane = divmod(fault.thread or 0, kernel.descriptor.wave_size)
            workgroup = tuple(map(int, _coordinates(workgroups[wave // count], self.grid)))
            line = source_line(kernel.image, scheduler.pc - kernel.code.span[0])
            raise EmulatorError(
                f"{fault}\n  in kernel {kernel.name}, workgroup {workgroup}, wave {wave % count}, lane {lane}"
                f"\n  at +{scheduler.pc - entry:#x}: {kernel.code.disassemble(scheduler.pc)[0]}"
                + (f"\n  from {line}" if line else "")
            ) from None

    def _waves(self, workgroups: Array, entry: int, kernarg: int, packet: int) -> Waves:
        descriptor, chip = self.kernel.descriptor, self.kernel.code.chip
        size, count = descriptor.wave_size, self.waves_per_workgroup
        threads = np.arange(len(workgroups) * count * size).reshape(-1, size)
        vectors, accumulators = self._register_counts()
        waves = Waves(
            pc=entry + (_PRELOAD_PROLOGUE_BYTES if descriptor.preload & 0x7F else 0),
            mode=descriptor.rsrc1 >> 12 & 0xFF | (descriptor.rsrc1 >> 26 & 1) << 23,
            scalars=self._scalars(workgroups, kernarg, packet),
            vectors=np.full((vectors, *threads.shape), _UNSET, np.uint32),
            accumulators=np.full((accumulators, *threads.shape), _UNSET, np.uint32),
            threads=threads,
            memory=self.memory,
            lds=Lds(len(workgroups), count, size, self.lds_bytes),
            scratch=Scratch(threads.size, self.scratch_bytes),
        )
        local = threads % (count * size)
        ids = _coordinates(local, self.block)[: 1 + (descriptor.rsrc2 >> 11 & 3)]
        if chip.packs_thread_ids:
            waves.vectors[0] = sum(along << 10 * axis for axis, along in enumerate(ids))
        else:
            waves.vectors[: len(ids)] = ids
        waves.scalars[:, EXEC + 1] = 0
        waves.set_mask(EXEC, local < math.prod(self.block))
        return waves

    def _register_counts(self) -> tuple[int, int]:
        descriptor, chip = self.kernel.descriptor, self.kernel.code.chip
        granule = 8 if chip.has_unified_registers or descriptor.wave_size == 32 else 4
        total = ((descriptor.rsrc1 & 0x3F) + 1) * granule
        if chip.has_unified_registers:
            first_accumulator = ((descriptor.rsrc3 & 0x3F) + 1) * 4
            return first_accumulator, max(0, total - first_accumulator)
        return total, total if chip.name == "gfx908" else 0

    def _scalars(self, workgroups: Array, kernarg: int, packet: int) -> Array:
        descriptor, chip, count = self.kernel.descriptor, self.kernel.code.chip, self.waves_per_workgroup
        scalars = np.full((len(workgroups) * count, SCALAR_COLUMNS), _UNSET, np.uint32)
        # In the order of their enable bits: scratch descriptor, packet, queue, arguments, dispatch id,
        # flat scratch and scratch size.
        offered = [
            _SCRATCH_DESCRIPTOR,
            _words(packet),
            [0, 0],
            _words(kernarg),
            [0, 0],
            [0, 0],
            [self.scratch_bytes],
        ]
        user = [
            word for bit, words in enumerate(offered) if descriptor.properties >> bit & 1 for word in words
        ]
        preloaded = self.memory.view(kernarg + 4 * (descriptor.preload >> 7), 4 * (descriptor.preload & 0x7F))
        user += preloaded.view(np.uint32).tolist()
        scalars[:, : len(user)] = user

        x, y, z = _coordinates(np.repeat(workgroups, count), self.grid)
        wave = np.arange(len(scalars)) % count
        information = (wave == 0) << 31 | wave << (20 if chip.generation >= 10 else 6) | count
        system = [
            value for bit, value in zip((7, 8, 9, 10), (x, y, z, information)) if descriptor.rsrc2 >> bit & 1
        ]
        if descriptor.rsrc2 & 1 and not chip.has_architected_scratch:
            system.append(0 * wave)  # the wave's offset in scratch: here each thread has its own
        for column, value in enumerate(system, descriptor.rsrc2 >> 1 & 0x1F):
            scalars[:, column] = value
        if chip.generation >= 12:
            scalars[:, TTMP + 7 : TTMP + 10] = np.stack([z << 16 | y, wave << 25, x], axis=1)
        return scalars
