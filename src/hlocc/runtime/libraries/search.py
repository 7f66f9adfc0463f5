"""Finds a vendor's shared libraries, so that the process holds one copy of each."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from hlocc import config
from hlocc.errors import DeviceError
from hlocc.toolchain.tools import vendor_roots

HIP_LIBRARIES = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so")
_WHEEL_FOLDERS = {"amd": ("_rocm_sdk_*/lib", "rocm_sdk_*/lib", "torch/lib"), "nvidia": ("nvidia/*/lib",)}


class _SymbolInfo(ctypes.Structure):
    """Dl_info."""

    _fields_ = (("file", ctypes.c_char_p), ("_rest", ctypes.c_void_p * 3))


def library_folders(vendor: str) -> Iterator[Path]:
    """Where a vendor's libraries may lie, best first."""
    wheels = [
        folder
        for entry in sys.path
        for pattern in _WHEEL_FOLDERS[vendor]
        for folder in sorted(Path(entry).glob(pattern))
    ]
    installed = [Path(root, name) for root in vendor_roots(vendor) for name in ("lib", "lib64")]
    # NVIDIA's wheels are built to match each other, which a system-wide toolkit beside them may not.
    folders = [*(installed + wheels if vendor == "amd" else wheels + installed), Path(sys.prefix, "lib")]
    if vendor == "amd" and (hip := hip_file(_loaded(HIP_LIBRARIES))):
        is_wheel = any(hip.parent == folder.resolve() for folder in wheels)
        folders = [hip.parent, *(wheels if is_wheel else ()), *folders]
    yield from dict.fromkeys(folders)


def open_library(vendor: str, *names: str) -> ctypes.CDLL:
    """One of the files `names`: one that is loaded already, else from the vendor's folders or the loader's path.

    A library that calls another HIP than the process's is refused, since our streams would mean nothing to it.
    """
    own_hip, problems = hip_file(_loaded(HIP_LIBRARIES)) if vendor == "amd" else None, list[str]()
    for library in _candidates(vendor, names, problems):
        if not own_hip or (its_hip := hip_file(library)) in (None, own_hip):
            return library
        problems.append(f"{library._name} calls {its_hip}, but this process uses {own_hip}")
    if problems:
        raise DeviceError(problems[0])
    variable = config.VENDOR_ROOTS[vendor][0].name
    raise DeviceError(
        f"{names[0]} was not found; install it, or set {variable} to the folder that holds lib/"
    )


def hip_file(library: ctypes.CDLL | None) -> Path | None:
    """The HIP runtime that a library is, or depends on."""
    if library is None or not hasattr(library, "hipInit"):
        return None
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(library.hipInit, ctypes.byref(info))
    return Path(os.fsdecode(info.file)).resolve()


def _loaded(names: Sequence[str]) -> ctypes.CDLL | None:
    for name in names:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return None


def _candidates(vendor: str, names: Sequence[str], problems: list[str]) -> Iterator[ctypes.CDLL]:
    """Loads each file in turn, and adds to `problems` for one that exists but does not load."""
    if library := _loaded(names):
        yield library
    found = [str(path) for folder in library_folders(vendor) for n in names if (path := folder / n).exists()]
    for file in (*found, *names):
        try:
            yield ctypes.CDLL(file)
        except OSError as error:
            if file in found or not str(error).startswith(f"{file}: cannot open"):
                problems.append(_cannot_load(file, str(error)))


def _cannot_load(file: str, reason: str) -> str:
    text = f"{file} does not load: {reason}"
    if "GLIBCXX_" in reason or "CXXABI_" in reason:
        return f"{text}; it needs the newer libstdc++ that came with it, so put its folder in LD_LIBRARY_PATH"
    return text
