"""What `hlocc doctor` reports: versions, tools, drivers, and a self-test on the device that hlocc would use."""

import contextlib
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from hlocc import config, toolchain
from hlocc.doctor.self_test import CASES, check
from hlocc.errors import DeviceError, Error, UsageError
from hlocc.runtime import devices, discovery, rocm
from hlocc.runtime.gpu import uses_graphs
from hlocc.targets import Target, parse_target, usable_cpu_count

_PACKAGES = ("hlocc", "numpy", "llvmlite", "triton", "jax", "rocm-llvm-python", "mpi4py")
_VENDORS = {"amd": ("AMD", "gfx942"), "nvidia": ("NVIDIA", "sm_90")}  # with a chip to look for tools for
_LIBRARY_TYPES = {rocm.HIPBLASLT: ("f16", "bf16", "f32", "f64"), rocm.MIOPEN: ("f16", "bf16", "f32")}


class Finding(NamedTuple):
    label: str
    text: str
    ok: bool = True  # what this machine simply lacks, such as a GPU, is no failure


def report() -> Iterator[Finding]:
    """Each finding. The self-test is full on a GPU or the emulator, and short on the CPU."""
    yield Finding("System", f"{platform.platform()}, Python {platform.python_version()}")
    yield Finding("Packages", ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    settings = [f"{name}={each.text()}" for name, each in config.SETTINGS.items() if each.text() is not None]
    yield Finding("Environment", " ".join(sorted(settings)) or "no settings")
    yield Finding("CPU", f"{parse_target('cpu').chip}, {usable_cpu_count()} threads")
    for vendor in discovery.VENDORS:
        yield _tools(vendor)
        yield from _gpus(vendor)
    yield Finding("Cache", str(toolchain.open_cache().folder))
    target = default_target()
    yield Finding("Target", target.name)
    yield from run_self_test(target, list(CASES)[: None if target.is_gpu else 1])


def default_target() -> Target:
    with warnings.catch_warnings(action="ignore"):  # the report's findings say the same
        return parse_target(devices.default_target())


def run_self_test(target: Target, names: list[str]) -> Iterator[Finding]:
    failed = []
    for name in names:
        try:
            problem = check(CASES[name], target)
        except Error as error:
            problem = str(error)
        if problem:
            failed.append(name)
        yield Finding(f"Test: {name}", problem or "agrees with the interpreter", not problem)
    summary = f"{len(names) - len(failed)} of {len(names)} passed on {target.name}"
    yield Finding("Self-test", summary + (f"; failed: {', '.join(failed)}" if failed else ""), not failed)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _tools(vendor: str) -> Finding:
    maker, chip = _VENDORS[vendor]
    try:
        tools = toolchain.find_tools(parse_target(chip))
    except Error as error:
        return Finding(f"{maker} tools", str(error), False)
    kind, path = ("linker", tools.linker) if vendor == "amd" else ("ptxas", tools.ptxas)
    text = f"device library {tools.device_library or 'not found'}; {kind} {path or 'not found'}"
    return Finding(
        f"{maker} tools",
        text,
        bool(tools.device_library and path) or not discovery.hardware_is_present(vendor),
    )


def _gpus(vendor: str) -> Iterator[Finding]:
    maker = _VENDORS[vendor][0]
    try:
        gpus = discovery.find_gpus(vendor)
    except DeviceError as error:
        yield Finding(f"{maker} GPU", str(error), not discovery.hardware_is_present(vendor))
        return
    driver = gpus[0].driver
    version = driver.version()
    major, minor = divmod(version // 100_000, 100) if vendor == "amd" else divmod(version // 10, 100)
    yield Finding(f"{maker} driver", f"{driver.api} {major}.{minor}, from {driver.path}")
    yield Finding(f"{maker} graphs", "on" if uses_graphs(driver) else "off; HLOCC_GRAPHS=1 turns them on")
    if vendor == "amd":
        yield from _rocm(gpus)
    for gpu in gpus:
        kind = "integrated" if gpu.is_integrated else "discrete"
        yield Finding(
            f"{maker} GPU {gpu.ordinal}", f"{gpu.name}, {gpu.chip}, {gpu.compute_units} compute units, {kind}"
        )


def _rocm(gpus: list[discovery.GpuInfo]) -> Iterator[Finding]:
    """Which common calls go to AMD's libraries, and what RCCL needs."""
    with contextlib.suppress(UsageError):  # the target's own finding names a chip that hlocc does not know
        target, hip = parse_target(gpus[0].chip), gpus[0].driver.version()
        for library, types in _LIBRARY_TYPES.items():
            verdicts: dict[str, list[str]] = {}
            for dtype in types:
                limit = rocm.limit_on(rocm.Call(library, dtype), target, hip)
                verdict = (
                    f"generated kernels, since {limit.reason}" if limit else "the library, if it is installed"
                )
                verdicts.setdefault(verdict, []).append(dtype)
            yield Finding(
                library, "\n".join(f"{', '.join(names)}: {text}" for text, names in verdicts.items())
            )
    if len(gpus) > 1:
        setting = config.HSA_NO_SCRATCH_RECLAIM
        yield Finding("RCCL", f"{setting.name} is {setting.get() or 'unset'}; MI300 and MI350 may need 1")
