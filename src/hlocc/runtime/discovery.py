"""Finds the HIP and CUDA drivers and their GPUs, and says what to do when there are none."""

import contextlib
import ctypes
import os
import re
import threading
from pathlib import Path
from typing import NamedTuple

from hlocc import config
from hlocc.errors import DeviceError
from hlocc.runtime import driver as d
from hlocc.runtime.libraries.search import HIP_LIBRARIES, hip_file, open_library

CUDA_LIBRARIES = ("libcuda.so.1",)
VENDORS = ("amd", "nvidia")
KFD = Path("/dev/kfd")
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_CDNA3_OR_4 = re.compile(r"^gfx_target_version 90[45]\d\d$", re.MULTILINE)
_WSL_GPU = Path("/dev/dxg")
_PCI_VENDORS = {"amd": "0x1002", "nvidia": "0x10de"}
_VISIBILITY = {
    "amd": (*config.HIP_VISIBLE_DEVICES, config.CUDA_VISIBLE_DEVICES),
    "nvidia": (config.CUDA_VISIBLE_DEVICES,),
}


class GpuInfo(NamedTuple):
    driver: d.Driver
    ordinal: int
    name: str
    chip: str  # a target name, with the xnack and sramecc modes that the device is in
    compute_units: int
    is_integrated: bool


_found: dict[str, list[GpuInfo] | str] = {}
_lock = threading.Lock()


def find_gpus(vendor: str) -> list[GpuInfo]:
    """At least one GPU, discrete ones first; else an error that says why not."""
    with _lock:
        if vendor not in _found:
            try:
                _found[vendor] = list_gpus(open_driver(vendor))
            except DeviceError as error:
                _found[vendor] = str(error)
        outcome = _found[vendor]
    if isinstance(outcome, str):
        raise DeviceError(outcome)
    return outcome


def hardware_is_present(vendor: str) -> bool:
    if (KFD if vendor == "amd" else Path("/dev/nvidiactl")).exists():
        return True
    # A container sees its host's cards in /sys, but was not meant to use them without their device files.
    cards = Path("/sys/class/drm").glob("card*/device/vendor") if Path("/dev/dri").exists() else ()
    return any(card.read_text().strip() == _PCI_VENDORS[vendor] for card in cards)


def open_driver(vendor: str) -> d.Driver:
    if vendor == "amd":
        _prepare_for_rccl()
        try:
            library = open_library(vendor, *HIP_LIBRARIES)
        except DeviceError as error:
            raise DeviceError(f"the HIP runtime of ROCm 6 or 7 is needed for an AMD GPU: {error}") from None
    else:
        try:
            library = ctypes.CDLL(CUDA_LIBRARIES[0])
        except OSError as error:
            raise DeviceError(
                f"NVIDIA's driver is needed for an NVIDIA GPU ({error}); install it, or give the container a GPU"
            ) from None
    return d.Driver(vendor, library, str(hip_file(library) or library._name))


def _prepare_for_rccl() -> None:
    """On MI300 and MI350 with older firmware or HIP, RCCL demands a setting that HIP reads only as it starts.

    The setting holds on to some memory, so a process with one GPU and no launcher is spared it.
    """
    count = 0
    for node in KFD_NODES.glob("*/properties"):
        with contextlib.suppress(OSError):  # a container may not read the nodes of GPUs that it was not given
            count += bool(_CDNA3_OR_4.search(node.read_text()))
    is_launched = any(size.get() for size in (*config.MPI_WORLD_SIZES, *config.OTHER_WORLD_SIZES.values()))
    if count > 1 or (count and is_launched):
        os.environ.setdefault(config.HSA_NO_SCRATCH_RECLAIM.name, "1")


def list_gpus(driver: d.Driver) -> list[GpuInfo]:
    count = ctypes.c_int()
    status = driver.functions["init"](0) or driver.functions["device_count"](ctypes.byref(count))
    if status or not count.value:
        failure = driver.error(status, f"starting {driver.api}") if status else f"{driver.api} lists none"
        maker = "AMD" if driver.vendor == "amd" else "NVIDIA"
        raise DeviceError(f"no {maker} GPU device is usable: {failure}; {_remedy(driver.vendor)}")
    describe = _describe_hip if driver.vendor == "amd" else _describe_cuda
    return sorted((describe(driver, n) for n in range(count.value)), key=lambda gpu: gpu.is_integrated)


def _remedy(vendor: str) -> str:
    if vendor == "amd" and not KFD.exists():
        if _WSL_GPU.exists():
            return "under WSL, install AMD's Windows driver for WSL and its ROCm runtime"
        return f"{KFD} is missing: load the amdgpu driver, or give the container {KFD} and /dev/dri"
    if vendor == "amd" and not os.access(KFD, os.R_OK | os.W_OK):
        return f"you have no permission to open {KFD}: run `sudo usermod -aG render,video $USER` and log in again"
    for setting in _VISIBILITY[vendor]:
        if setting.text() is not None:
            return f"check {setting.name}, which is {setting.text()!r}"
    if vendor == "amd":
        return "if this ROCm does not know your card, set HSA_OVERRIDE_GFX_VERSION to a near chip, such as 10.3.0"
    return "check that nvidia-smi lists the GPU"


def _describe_hip(driver: d.Driver, ordinal: int) -> GpuInfo:
    found = d.HipProperties()
    driver.call("properties", ctypes.byref(found), ordinal)
    name, chip = found.name.decode(errors="replace"), found.gcnArchName.decode(errors="replace")
    return GpuInfo(driver, ordinal, name, chip, found.multiProcessorCount, bool(found.integrated))


def _describe_cuda(driver: d.Driver, ordinal: int) -> GpuInfo:
    def attribute(which: int) -> int:
        return int(driver.get("device_attribute", which, ordinal, kind=ctypes.c_int))

    name = ctypes.create_string_buffer(256)
    driver.call("device_name", name, len(name), ordinal)
    chip = f"sm_{attribute(d.CUDA_ATTRIBUTE_MAJOR)}{attribute(d.CUDA_ATTRIBUTE_MINOR)}"
    units, integrated = attribute(d.CUDA_ATTRIBUTE_MULTIPROCESSORS), attribute(d.CUDA_ATTRIBUTE_INTEGRATED)
    return GpuInfo(driver, ordinal, name.value.decode(errors="replace"), chip, units, bool(integrated))
