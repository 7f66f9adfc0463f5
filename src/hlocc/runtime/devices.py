"""Chooses the target when none is given, and the device for a target. Each device is opened once."""

import contextlib
import dataclasses
import re
import threading
import warnings
from collections.abc import Callable, Sequence

from hlocc import config
from hlocc.errors import ArtifactError, DeviceError, UsageError
from hlocc.program.thunks import Program
from hlocc.runtime import discovery
from hlocc.runtime.device import Device
from hlocc.runtime.driver import Driver
from hlocc.runtime.gpu import GpuDevice
from hlocc.runtime.host import HostDevice
from hlocc.targets import Target, missing_cpu_features, parse_target, runs_on, usable_cpu_count

EMULATOR = "emulator"
DEFAULT_EMULATED_CHIP = "gfx942"

_devices: dict[tuple[str, int], Device] = {}
_lock = threading.Lock()


def requested_device(device: str | None = None) -> str | None:
    return device or config.DEVICE.get() or None


def is_emulator(device: str | None = None) -> bool:
    return str(requested_device(device)).startswith(EMULATOR)


def local_rank() -> int | None:
    """This process's number on its machine, if a launcher started it."""
    return next((int(rank) for setting in config.LOCAL_RANKS if (rank := setting.get())), None)


def default_target(device: str | None = None) -> str:
    if name := config.TARGET.get():
        return name
    request = str(requested_device(device))
    if is_emulator(request):
        return DEFAULT_EMULATED_CHIP
    if request.startswith("cpu"):
        return "cpu"
    usable, problems = [], []
    for vendor in discovery.VENDORS:
        try:
            for gpu in discovery.find_gpus(vendor):
                try:
                    parse_target(gpu.chip)
                    usable.append(gpu)
                except UsageError as error:
                    problems.append(f"{gpu.name}: {error}")
        except DeviceError as error:
            if discovery.hardware_is_present(vendor):
                problems.append(str(error))
    if usable:
        return min(usable, key=lambda gpu: gpu.is_integrated).chip
    if problems:
        warnings.warn(f"hlocc uses the CPU, though a GPU is present: {problems[0]}", stacklevel=3)
    return "cpu"


def local_target(name: str) -> Target:
    """The target with this name, with the count of compute units of this machine's GPU, if it has such a one."""
    target = parse_target(name)
    if target.is_gpu:
        with contextlib.suppress(DeviceError):
            gpus = [gpu for gpu in discovery.find_gpus(target.vendor) if runs_on(target, gpu.chip)]
            if gpus:
                units = max(gpu.compute_units for gpu in gpus) * target.units_per_block
                return dataclasses.replace(target, compute_units=units)
    return target


def is_here(target: Target) -> bool:
    """Whether this machine has hardware that runs code for `target`."""
    if not target.is_gpu:
        return not missing_cpu_features(target.triple, target.features)
    try:
        return any(runs_on(target, gpu.chip) for gpu in discovery.find_gpus(target.vendor))
    except DeviceError:
        return False


def best_program(programs: Sequence[Program], request: str | None = None) -> Program:
    """Picks among one program's builds: a GPU's if it is here, else the CPU's, else the first."""
    if len(programs) == 1:
        return programs[0]
    wanted = {EMULATOR: "gfx", "cpu": "cpu", "gpu": ("gfx", "sm_")}.get(
        str(requested_device(request)).partition(":")[0], ""
    )

    def merit(program: Program) -> tuple[bool, int, int]:
        is_wanted = program.target.startswith(wanted)  # type: ignore[arg-type]
        if program.is_gpu:
            return is_wanted, 3 if is_here(parse_target(program.target)) else 1, 0
        return is_wanted, 0 if _missing_features(program) else 2, program.features.count("+")

    return max(programs, key=merit)


def check_loadable(program: Program) -> None:
    """Checks a CPU program's features. GPU code may be meant for the emulator, and is checked when it runs."""
    if missing := _missing_features(program):
        raise ArtifactError(
            f"the program was compiled for a CPU ({program.target}) with {', '.join(missing)}, which this one "
            "lacks; compile it here, or for an older CPU, such as cpu:x86-64-v2"
        )


def _missing_features(program: Program) -> list[str]:
    return [] if program.is_gpu else missing_cpu_features(program.triple, program.features)


def device_for_program(program: Program, request: str | None = None) -> Device:
    check_loadable(program)
    return device_for(parse_target(program.target), request)


def device_for(target: Target, request: str | None = None) -> Device:
    """The device to run a target's code on.

    `request` is `emulator`, `cpu` or `gpu`, with or without a number, as in `gpu:1`.
    """
    request = requested_device(request) or ("gpu" if target.is_gpu else "cpu")
    parts = re.fullmatch(r"(emulator|cpu|gpu)(?::(\d+))?", str(request))
    if not parts:
        raise UsageError(f"unknown device {request!r}; use cpu, gpu, gpu:N or emulator")
    if parts[1] == EMULATOR:
        if target.vendor != "amd":
            raise UsageError(f"the emulator runs AMD code only, not {target.name}; compile for, say, gfx942")
        return _emulated(target, int(parts[2] or 0))
    if (parts[1] == "gpu") != target.is_gpu:
        raise UsageError(
            f"the program was compiled for {target.name}, and cannot run on the device {request}"
        )
    if not target.is_gpu:
        return host_device(int(parts[2] or 0))
    gpu = _choose_gpu(target, None if parts[2] is None else int(parts[2]))
    return _once((target.vendor, gpu.ordinal), lambda: GpuDevice(gpu))


def host_device(ordinal: int = 0) -> Device:
    return _once(("cpu", ordinal), lambda: HostDevice(ordinal, usable_cpu_count()))


def _choose_gpu(target: Target, ordinal: int | None) -> discovery.GpuInfo:
    hint = '; without a GPU, use device="emulator" (--device emulator)' if target.vendor == "amd" else ""
    try:
        gpus = discovery.find_gpus(target.vendor)
    except DeviceError as error:
        raise DeviceError(f"cannot run code for {target.name}: {error}{hint}") from None
    chosen = [gpu for gpu in gpus if ordinal in (None, gpu.ordinal)]
    if not chosen:
        raise UsageError(f"there is no GPU {ordinal}; this machine has {len(gpus)}")
    matching = [gpu for gpu in chosen if runs_on(target, gpu.chip)]
    if not matching:
        raise ArtifactError(
            f"the program was compiled for {target.name}, but {chosen[0].name} is {chosen[0].chip}; "
            f"compile it with --target {chosen[0].chip}"
        )
    return matching[(local_rank() or 0) % len(matching)]


def _emulated(target: Target, ordinal: int) -> Device:
    """The emulated GPUs of one target share a driver, as those of a machine do."""
    first = _emulated(target, 0) if ordinal else None

    def open_device() -> Device:
        from hlocc.runtime.emulated.hip import EmulatedHip  # slow to import, and seldom wanted

        if isinstance(first, GpuDevice):
            gpus = discovery.list_gpus(first.driver)
        else:
            gpus = discovery.list_gpus(Driver("amd", EmulatedHip(target.name), "the emulator"))
        if ordinal >= len(gpus):
            raise UsageError(f"there is no emulated GPU {ordinal}; the emulator has {len(gpus)}")
        return GpuDevice(gpus[ordinal])

    return _once((f"{EMULATOR} {target.name}", ordinal), open_device)


def _once(key: tuple[str, int], open_device: Callable[[], Device]) -> Device:
    if key not in _devices:
        with _lock:
            if key not in _devices:
                _devices[key] = open_device()
    return _devices[key]
