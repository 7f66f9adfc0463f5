"""This machine's CPU, and others by name."""

import contextlib
import ctypes
import functools
import math
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from hlocc.errors import UsageError
from hlocc.targets.target import Target

CACHE_LINE = 64  # bytes

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "cx16")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_ICELAKE = (*_V4, "avx512vnni", "avx512vbmi", "avx512vbmi2", "avx512vpopcntdq", "gfni")
_AMX = ("amx-tile", "amx-bf16", "amx-int8")
_ARMV8_2 = ("neon", "lse", "fullfp16", "dotprod")

# Names, LLVM's baseline and features. Code uses the listed features alone, so that loading can check them.
_NAMED = (
    ("x86-64", "x86-64", ()),
    ("x86-64-v2 nehalem", "x86-64-v2", _V2),
    ("x86-64-v3 haswell broadwell skylake znver1 znver2 znver3", "x86-64-v3", _V3),
    ("alderlake", "x86-64-v3", (*_V3, "avxvnni")),
    ("x86-64-v4 skylake-avx512", "x86-64-v4", _V4),
    ("cascadelake", "x86-64-v4", (*_V4, "avx512vnni")),
    ("icelake-server", "x86-64-v4", _ICELAKE),
    ("znver4 znver5", "x86-64-v4", (*_ICELAKE, "avx512bf16", "sse4a")),
    ("sapphirerapids emeraldrapids graniterapids", "x86-64-v4", (*_ICELAKE, "avx512bf16", *_AMX)),
    ("aarch64 arm64 armv8-a cortex-a72", "generic", ("neon",)),
    ("armv8.2-a cortex-a76 neoverse-n1 apple-m1", "generic", _ARMV8_2),
    ("neoverse-v1 neoverse-v2 neoverse-n2", "generic", (*_ARMV8_2, "bf16", "i8mm")),
)
# Linux's names for features, where they are not LLVM's.
_LINUX_NAMES = {
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "bmi1": "bmi",
    "abm": "lzcnt",
    **{feature.replace("-", "_"): feature for feature in _AMX},
    "asimd": "neon",
    "atomics": "lse",
    "asimdhp": "fullfp16",
    "asimddp": "dotprod",
}
# The system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA). Linux kills a process that uses AMX without it.
AMX_REQUEST = (158, 0x1023, 18)


def cpu_target(name: str) -> Target:
    if name == "cpu":
        return _host()
    for names, chip, features in _NAMED:
        if name.removeprefix("cpu:") in names.split():
            return _target(name, chip, features)
    known = ", ".join(name for names, _, _ in _NAMED for name in names.split())
    raise UsageError(f"unknown CPU in target {name!r}: after cpu: may come {known}")


def _target(name: str, chip: str, features: Sequence[str]) -> Target:
    family = "aarch64" if chip == "generic" else "x86-64"
    vector_bytes = 64 if "avx512bw" in features else 32 if "avx2" in features else 16
    return Target(
        name=name,
        vendor="cpu",
        chip=chip,
        triple=family.replace("-", "_") + "-unknown-linux-gnu",
        features=",".join("+" + feature for feature in sorted(features)),
        vector_bytes=vector_bytes,
        family=family,
        registers=32 if vector_bytes == 64 or family == "aarch64" else 16,
    )


@functools.cache
def _host_features() -> frozenset[str]:
    """Those that this process may use. Linux grants AMX to all its threads and forks, or refuses."""
    features = _listed_features()
    return features if features.isdisjoint(_AMX) or _request_amx() else features.difference(_AMX)


def _request_amx() -> bool:
    return platform.system() == "Linux" and ctypes.CDLL(None).syscall(*map(ctypes.c_long, AMX_REQUEST)) == 0


def _listed_features() -> frozenset[str]:
    """Linux tells them in far less time than LLVM takes to load."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            label, _, flags = line.partition(":")
            if label.strip() in ("flags", "Features"):
                return frozenset(_LINUX_NAMES.get(flag, flag.replace("_", "")) for flag in flags.split())
    import llvmlite.binding as llvm

    return frozenset(feature for feature, present in llvm.get_host_cpu_features().items() if present)


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@functools.cache
def _host() -> Target:
    """The best named CPU whose features this one has."""
    architecture = host_architecture()
    if architecture not in ("x86_64", "aarch64"):
        raise UsageError(f"hlocc runs code on x86-64 and AArch64 hosts, and this one is {architecture}")
    present = _host_features() | ({"neon"} if architecture == "aarch64" else set())
    _, chip, features = [row for row in _NAMED if present.issuperset(row[2])][-1]
    return _target("cpu", chip, features)


def missing_cpu_features(triple: str, features: str) -> list[str]:
    """What this machine lacks to run code built for a Target's `triple` and `features`."""
    architecture = triple.partition("-")[0]
    if architecture != host_architecture():
        return [architecture]
    return [feature[1:] for feature in features.split(",") if feature and feature[1:] not in _host_features()]


def linux_feature_names(features: str) -> list[str]:
    """A Target's `features` as /proc/cpuinfo lists them, less any underscores."""
    names = {llvm: linux.replace("_", "") for linux, llvm in _LINUX_NAMES.items()}
    return [names.get(feature[1:], feature[1:]) for feature in features.split(",") if feature]


def usable_cpu_count() -> int:
    """The CPUs that this process may use, within its affinity mask and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(count, math.ceil(quota / period))
    return count
