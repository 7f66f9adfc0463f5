"""Finds the device libraries, the linker and the assembler, without loading any of them."""

import functools
import hashlib
import importlib.util
import os
import shutil
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hlocc import config
from hlocc.errors import ToolchainError
from hlocc.targets import Target

_DEFAULT_ROOTS = {"amd": ("opt/rocm", "opt/rocm-*"), "nvidia": ("usr/local/cuda",)}
_lock = threading.Lock()


class Tools(NamedTuple):
    """The paths of a target's tools.

    A tool that was not found is None. That is an error only once a kernel needs it.
    """

    device_library: str | None = None  # ocml.bc or libdevice.10.bc
    linker: str | None = None  # ld.lld, or libtriton, which holds one
    ptxas: str | None = None
    llvm_level: int | None = None
    llvm_options: tuple[str, ...] = ()


def vendor_roots(vendor: str) -> tuple[str, ...]:
    """Where ROCm or CUDA may be installed, best first. Tools and libraries are both looked for there."""
    return _named_roots(vendor) + _default_roots(vendor)


def _named_roots(vendor: str) -> tuple[str, ...]:
    return tuple(root for setting in config.VENDOR_ROOTS.get(vendor, ()) if (root := setting.get()))


@functools.cache
def _default_roots(vendor: str) -> tuple[str, ...]:
    found = (sorted(Path("/").glob(pattern), reverse=True) for pattern in _DEFAULT_ROOTS[vendor])
    return tuple(str(root) for roots in found for root in roots)


def find_tools(target: Target) -> Tools:
    settings = _named_roots(target.vendor), config.HIP_DEVICE_LIB_PATH.get(), config.LLVM_OPTIONS.get()
    with _lock:
        return _find(target.vendor, target.capability, *settings)


def fingerprint(target: Target) -> str:
    """A digest of all but the program and its options that can change the compiled bytes."""
    tools = find_tools(target)
    with _lock:
        return _fingerprint(target, tools)


@functools.cache
def _find(
    vendor: str, capability: int, named: tuple[str, ...], device_libraries: str, options: tuple[str, ...]
) -> Tools:
    triton = [_package_folder("triton")]
    library = linker = ptxas = None
    if vendor == "amd":
        library = _first(device_libraries.split(os.pathsep), "ocml.bc")
        if device_libraries and not library:
            raise ToolchainError(f"HIP_DEVICE_LIB_PATH is {device_libraries!r}, which holds no ocml.bc")
        ocml, lld = "amdgcn/bitcode/ocml.bc", ("llvm/bin/ld.lld", "lib/llvm/bin/ld.lld")
        library = library or _first(named, ocml) or _first(triton, "backends/amd/lib/ocml.bc")
        library = library or _first(_default_roots(vendor), ocml)
        linker = _first(named, *lld) or _first(triton, "_C/libtriton.so") or shutil.which("ld.lld")
        linker = linker or _first(_default_roots(vendor), *lld)
    elif vendor == "nvidia":
        roots = named + _default_roots(vendor)
        library = _first(triton, "backends/nvidia/lib/libdevice.10.bc")
        library = library or _first(roots, "nvvm/libdevice/libdevice.10.bc")
        names = ["ptxas-blackwell", "ptxas"] if capability >= 100 else ["ptxas"]
        ptxas = _first(triton, *(f"backends/nvidia/bin/{name}" for name in names))
        ptxas = ptxas or _first(roots, "bin/ptxas") or shutil.which("ptxas")
    levels = [int(word.removeprefix("-O")) for word in options if word.startswith("-O")]
    flags = tuple(word for word in options if not word.startswith("-O"))
    return Tools(library, linker, ptxas, levels[-1] if levels else None, flags)


def _package_folder(name: str) -> str:
    spec = importlib.util.find_spec(name)
    return os.path.dirname(spec.origin) if spec and spec.origin else ""


def _first(folders: Sequence[str], *names: str) -> str | None:
    paths = (os.path.abspath(os.path.join(folder, name)) for folder in folders if folder for name in names)
    return next((path for path in paths if os.path.isfile(path)), None)


@functools.cache
def _fingerprint(target: Target, tools: Tools) -> str:
    packages = ["llvmlite", "numpy", "ml_dtypes", *(["triton"] if target.is_gpu else [])]
    parts = [
        _source_digest(),
        sys.version_info[:2],
        target,
        [_package_identity(name) for name in packages],
        tools.device_library and hashlib.sha256(Path(tools.device_library).read_bytes()).hexdigest(),
        # These run to hundreds of megabytes, too much to read at every start.
        [path and os.path.getsize(path) for path in (tools.linker, tools.ptxas)],
        tools.llvm_level,
        tools.llvm_options,
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _package_identity(name: str) -> list[str]:
    """A package's version, from the name of its metadata folder. Reading the metadata is far slower."""
    folder = _package_folder(name)
    if not folder:
        return []
    beside = os.listdir(os.path.dirname(folder))
    versions = sorted(entry for entry in beside if entry.startswith(name) and entry.endswith("-info"))
    return versions or [str(os.stat(os.path.join(folder, "__init__.py")).st_mtime_ns)]


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for folder, children, files in os.walk(Path(__file__).parents[1]):
        children[:] = sorted(child for child in children if child != "__pycache__")
        for name in sorted(files):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(name.encode() + b"\0" + file.read())
    return digest.hexdigest()


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_after_fork)
