"""NVIDIA GPUs, from sm_80 on."""

import re

from hlocc.errors import UsageError
from hlocc.targets.machines import H100
from hlocc.targets.target import Simd, Target

KIB = 1024

# The first capability of each run of like chips: its family, shared memory for a block, SM count, and warps
# for each of an SM's four schedulers.
_GENERATIONS = {
    80: ("ampere", 163 * KIB, 108, 16),
    86: ("ampere", 99 * KIB, 84, 12),
    87: ("ampere", 163 * KIB, 16, 12),
    88: ("ampere", 99 * KIB, 16, 12),
    89: ("ada", 99 * KIB, 142, 12),
    90: ("hopper", 227 * KIB, 132, 16),
    100: ("blackwell", 227 * KIB, 148, 16),
    110: ("blackwell", 227 * KIB, 148, 12),
    120: ("blackwell", 99 * KIB, 188, 12),
}


def nvidia_target(name: str) -> Target:
    match = re.fullmatch(r"sm_([1-9]\d{1,2})a?", name)
    if not match:
        raise UsageError(f"bad target {name!r}: an NVIDIA target looks like sm_90")
    capability = int(match[1])
    if capability < 80:
        raise UsageError(f"{name} is too old: hlocc needs sm_80 or later")
    family, lds_bytes, compute_units, warps = _GENERATIONS[max(c for c in _GENERATIONS if c <= capability)]
    fp8 = ("f8e4m3fn", "f8e5m2") if capability >= 89 else ()
    return Target(
        name=name,
        vendor="nvidia",
        chip=f"sm_{capability}",
        triple="nvptx64-nvidia-cuda",
        features="+ptx83",
        wave_size=32,
        lds_bytes=lds_bytes,
        compute_units=compute_units,
        family=family,
        matrix_unit="mma",
        matrix_types=("f16", "bf16", "s8", "tf32", "f64", *fp8),
        registers=255,
        register_file_bytes=256 * KIB,
        simd=Simd(warps, registers=512, register_granule=8),
        capability=capability,
        has_bulk_copies=family == "hopper",  # Blackwell has it too, but none has run our kernels
        machine=H100,
    )


def code_runs_on(target: Target, device: str) -> bool:
    """From sm_90 on, matrix kernels use instructions of one chip alone."""
    capability = nvidia_target(device).capability
    return capability == target.capability or (target.capability == 80 and capability < 90)
