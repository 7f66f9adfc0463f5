"""AMD GPUs. All that hlocc knows of a chip is its row in `FAMILIES`."""

import re
from functools import partial
from typing import NamedTuple

from hlocc.errors import UsageError
from hlocc.targets import machines as m
from hlocc.targets.machine import Machine
from hlocc.targets.target import Simd, Target

KIB = 1024


class Family(NamedTuple):
    name: str
    pattern: str  # of the chip's name after "gfx"
    known: str  # the members that LLVM knows
    generic: str | None  # LLVM's target for the others
    machine: Machine
    simd: Simd
    wave_size: int = 64
    matrix_unit: str = ""
    matrix_types: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()  # what may follow the name
    lds_bytes: int = 64 * KIB
    triton_stand_in: str | None = None


_BOTH = ("sramecc", "xnack")
_NARROW = ("f16", "bf16", "s8")
_WIDE = (*_NARROW, "f32", "f64")
_FP8 = ("f8e4m3fn", "f8e5m2")
_FP8_FNUZ = ("f8e4m3fnuz", "f8e5m2fnuz")

_GCN_SIMD = Simd(waves=10, registers=256, register_granule=4)
_CDNA_SIMD = Simd(waves=8, registers=512, register_granule=8)
_RDNA1_SIMD = Simd(waves=20, registers=1024, register_granule=8)
_RDNA_SIMD = Simd(waves=16, registers=1024, register_granule=16)
_LARGE_RDNA_SIMD = Simd(waves=16, registers=1536, register_granule=24)

_gcn5 = partial(Family, "gcn5", simd=_GCN_SIMD, triton_stand_in="gfx908")
_cdna = partial(Family, simd=_CDNA_SIMD, matrix_unit="mfma", modes=_BOTH)
_early_rdna = partial(Family, wave_size=32, triton_stand_in="gfx1100")
_rdna1 = partial(_early_rdna, "rdna1", simd=_RDNA1_SIMD, modes=("xnack",))
_rdna2 = partial(_early_rdna, "rdna2", simd=_RDNA_SIMD)
_rdna3 = partial(Family, "rdna3", wave_size=32, matrix_unit="wmma", matrix_types=_NARROW)
_rdna4 = partial(Family, "rdna4", wave_size=32, matrix_unit="wmma", matrix_types=_NARROW + _FP8)

# The first row that matches a chip describes it.
FAMILIES = [
    _cdna("cdna1", "908", "908", None, m.MI100, simd=_GCN_SIMD, matrix_types=(*_NARROW, "f32")),
    _cdna("cdna2", "90a", "90a", None, m.MI250X, matrix_types=_WIDE),
    _cdna(
        "cdna3", "94[2-9a-f]", "942", "gfx9-4-generic", m.MI300X, matrix_types=(*_WIDE, "tf32", *_FP8_FNUZ)
    ),
    _cdna("cdna4", "95.", "950", "gfx9-4-generic", m.MI355X, matrix_types=_WIDE + _FP8, lds_bytes=160 * KIB),
    _gcn5("906", "906", None, m.RADEON_VII, modes=_BOTH),
    _gcn5("90[29c]", "902 909 90c", "gfx9-generic", m.VEGA_8, modes=("xnack",)),
    _gcn5("90.", "900 904", "gfx9-generic", m.RADEON_VII, modes=("xnack",)),
    _rdna1("101.", "1010 1011 1012 1013", "gfx10-1-generic", m.RX_5700_XT),
    _rdna2("103[0-24]", "1030 1031 1032 1034", "gfx10-3-generic", m.RX_6900_XT),
    _rdna2("103.", "1033 1035 1036", "gfx10-3-generic", m.RADEON_680M),
    _rdna3("110[01]", "1100 1101", "gfx11-generic", m.RX_7900_XTX, _LARGE_RDNA_SIMD),
    _rdna3("1103", "1103", "gfx11-generic", m.RADEON_890M, _RDNA_SIMD),
    _rdna3("11[0-4].", "1102", "gfx11-generic", m.RX_7600, _RDNA_SIMD),
    _rdna3("1151", "1151", "gfx11-generic", m.RADEON_8060S, _LARGE_RDNA_SIMD),
    _rdna3("11[5-9].", "1150 1152 1153", "gfx11-generic", m.RADEON_890M, _RDNA_SIMD),
    _rdna4("12[0-4].", "1200 1201", "gfx12-generic", m.RX_9070_XT, _LARGE_RDNA_SIMD),
]


def split_name(name: str) -> tuple[str, dict[str, str]]:
    """The chip, and the sign of each mode that the name fixes."""
    chip, *suffixes = name.split(":")
    modes = {}
    for suffix in suffixes:
        if not re.fullmatch(r"(xnack|sramecc)[+-]", suffix) or suffix[:-1] in modes:
            raise UsageError(
                f"bad target {name!r}: after the chip may come :sramecc+ or :sramecc-, and :xnack+ or :xnack-"
            )
        modes[suffix[:-1]] = suffix[-1]
    return chip, modes


def family_of(chip: str) -> Family:
    if re.fullmatch(r"gfx\d{2,3}[0-9a-f]", chip):
        for family in FAMILIES:
            if re.fullmatch(family.pattern, chip[3:]):
                return family
    raise UsageError(
        f"unknown AMD target {chip!r}: the families are gfx90x, gfx942, gfx95x, gfx101x, gfx103x, gfx11xx "
        "and gfx120x"
    )


def representative(target: Target) -> str:
    """A chip whose instructions the target has, for tools that know no generic targets."""
    if not target.is_generic:
        return target.chip
    members = (chip for f in FAMILIES if f.generic == target.chip for chip in f.known.split())
    return "gfx" + min(members)


def amd_target(name: str) -> Target:
    chip, modes = split_name(name)
    family = family_of(chip)
    for mode in modes:
        if mode not in family.modes:
            raise UsageError(f"bad target {name!r}: {chip} has no {mode} mode")
    matrix_types, lds_bytes = family.matrix_types, family.lds_bytes
    if chip[3:] not in family.known.split():
        assert family.generic
        chip = family.generic
        if family.matrix_unit == "mfma":  # only what gfx942 and gfx950 share
            matrix_types, lds_bytes = _WIDE, 64 * KIB
    registers = family.simd.registers if family.wave_size == 64 else 256
    return Target(
        name=name,
        vendor="amd",
        chip=chip,
        triple="amdgcn-amd-amdhsa",
        features=",".join(sign + mode for mode, sign in sorted(modes.items())),
        wave_size=family.wave_size,
        lds_bytes=lds_bytes,
        compute_units=family.machine.compute_units,
        family=family.name,
        matrix_unit=family.matrix_unit,
        matrix_types=matrix_types,
        registers=registers,
        # A block of an RDNA chip runs on a pair of compute units.
        register_file_bytes=registers * KIB * (2 if family.wave_size == 32 else 1),
        simd=family.simd,
        triton_stand_in=family.triton_stand_in,
        machine=family.machine,
    )


def code_runs_on(target: Target, device: str) -> bool:
    chip, modes = split_name(device)
    built_for, wanted = split_name(target.name)
    if any(modes.get(mode, sign) != sign for mode, sign in wanted.items()):
        return False
    return chip == built_for or (target.is_generic and family_of(chip).generic == target.chip)
