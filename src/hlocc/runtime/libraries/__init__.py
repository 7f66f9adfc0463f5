"""Handlers for the steps that call a library.

A handler module defines:

`prepare(config, device) -> Run`
    Called once for each loaded step. `Run` takes the addresses of the step's reads, then of its writes, and
    the stream to queue work on, which differs from call to call.
`answer(question, device) -> dict | None`, optional
    Serves `context.device.ask` while compiling.

`Run` must only queue work: it is called once for real, then once under stream capture, and after that the graph is
replayed without it.
"""

import ctypes
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from hlocc import config
from hlocc.errors import ArtifactError, DeviceError
from hlocc.toolchain.tools import vendor_roots

Run = Callable[[Sequence[int], int], None]

# The names are saved in .hlx files, so they never change. A handler is imported when a program first needs it.
_HANDLERS = {
    "blas_lt": "hlocc.runtime.libraries.blas_lt",
    "convolution": "hlocc.runtime.libraries.convolution",
}
_WHEEL_FOLDERS = {"amd": ("_rocm_sdk_*/lib", "rocm_sdk_*/lib", "torch/lib"), "nvidia": ("nvidia/*/lib",)}


def handler(name: str) -> ModuleType:
    if name not in _HANDLERS:
        raise ArtifactError(
            f"the program calls the library {name!r}, which this version of hlocc does not know"
        )
    return importlib.import_module(_HANDLERS[name])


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
    yield from (installed + wheels if vendor == "amd" else wheels + installed)
    yield Path(sys.prefix, "lib")


def _cannot_load(file: str, reason: str) -> str:
    text = f"{file} does not load: {reason}"
    if "GLIBCXX_" in reason or "CXXABI_" in reason:
        return f"{text}; it needs the newer libstdc++ that came with it, so put its folder in LD_LIBRARY_PATH"
    return text


def open_library(vendor: str, *names: str) -> ctypes.CDLL:
    """The first of the files `names` that loads, from the vendor's folders or else the loader's path."""
    found = [str(path) for folder in library_folders(vendor) for n in names if (path := folder / n).exists()]
    problems = []
    for file in (*found, *names):
        try:
            return ctypes.CDLL(file)
        except OSError as error:
            if file in found or not str(error).startswith(f"{file}: cannot open"):
                problems.append(_cannot_load(file, str(error)))
    if problems:
        raise DeviceError(problems[0])
    variable = config.VENDOR_ROOTS[vendor][0].name
    raise DeviceError(
        f"{names[0]} was not found; install it, or set {variable} to the folder that holds lib/"
    )
