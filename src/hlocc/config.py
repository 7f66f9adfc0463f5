"""Every environment variable that hlocc reads. A test keeps docs/reference/settings.md in step with this.

A setting is read each time that it is needed, so a program may change it after importing hlocc.
"""

import os
import re
import shlex
from collections.abc import Callable
from typing import Generic, TypeVar

from hlocc.errors import UsageError

T = TypeVar("T")
SETTINGS: dict[str, "Setting"] = {}


class Setting(Generic[T]):
    """An environment variable. `parse` raises ValueError for bad text, and says what the text must be."""

    def __init__(self, name: str, parse: Callable[[str], T], default: T) -> None:
        self.name, self._parse, self.default = name, parse, default
        SETTINGS[name] = self

    def text(self) -> str | None:
        return os.environ.get(self.name)

    def get(self) -> T:
        """The variable's value, or the default if it is unset or blank."""
        text = os.environ.get(self.name, "").strip()
        return self.read(text) if text else self.default

    def read(self, text: str, source: str = "") -> T:
        """The value of `text`. An error names `source`, if the text is not the variable's own."""
        try:
            return self._parse(text)
        except ValueError as error:
            raise UsageError(f"{source or self.name} must be {error}, not {text!r}") from None


def _flag(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("0 or 1")
    return text.lower() in ("1", "true", "yes", "on")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a positive number")
    return int(text)


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("a number of seconds") from None


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:i?b)?", text.strip().lower())
    if not match:
        raise ValueError("a size such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _llvm_options(text: str) -> tuple[str, ...]:
    try:
        words = shlex.split(text)
    except ValueError:
        raise ValueError("quoted as in a shell") from None
    if not all(re.match(r"-O[0-3]$|-(?!O)", word) for word in words):
        raise ValueError("-O0 to -O3 and LLVM's own -options")
    return tuple(words)


def _texts(*names: str) -> tuple[Setting[str], ...]:
    return tuple(Setting(name, str, "") for name in names)


# Compiling and running.
TARGET = Setting("HLOCC_TARGET", str, "")
DEVICE = Setting("HLOCC_DEVICE", str, "")
LIBRARIES = Setting[bool | None]("HLOCC_LIBRARIES", _flag, None)
GRAPHS = Setting[bool | None]("HLOCC_GRAPHS", _flag, None)
AUTOTUNE = Setting("HLOCC_AUTOTUNE", _flag, False)
WORKERS = Setting[int | None]("HLOCC_WORKERS", _count, None)
CPU_DEVICES = Setting[int | None]("HLOCC_CPU_DEVICES", _count, None)
PLATFORM_ALIAS = Setting("HLOCC_PLATFORM_ALIAS", _flag, False)
COLLECTIVE_TIMEOUT = Setting("HLOCC_COLLECTIVE_TIMEOUT", _seconds, 300.0)
XLA_FLAGS = Setting("XLA_FLAGS", str, "")

# The cache.
CACHE_DIR = Setting("HLOCC_CACHE_DIR", str, "")
CACHE_SIZE = Setting("HLOCC_CACHE_SIZE", _size, 2 << 30)
CACHE_SHARED = Setting("HLOCC_CACHE_SHARED", _flag, False)
XDG_CACHE_HOME = Setting("XDG_CACHE_HOME", str, "~/.cache")

# Debugging.
FIND_NAN = Setting("HLOCC_FIND_NAN", _flag, False)
PIPELINE = Setting[tuple[str, ...]]("HLOCC_PIPELINE", _names, ())
VERIFY_PASSES = Setting("HLOCC_VERIFY_PASSES", _flag, False)
LLVM_OPTIONS = Setting[tuple[str, ...]]("HLOCC_LLVM_OPTIONS", _llvm_options, ())
KEEP_TEMPFILES = Setting("HLOCC_KEEP_TEMPFILES", _flag, False)
XLA_KEEP_TEMPFILES = Setting("TF_ROCM_KEEP_XLA_TEMPFILES", _flag, False)

# Vendors' software, whose drivers read the variables after HIP_DEVICE_LIB_PATH. hlocc only quotes those.
VENDOR_ROOTS = {"amd": _texts("ROCM_PATH", "HIP_PATH"), "nvidia": _texts("CUDA_HOME", "CUDA_PATH")}
HIP_DEVICE_LIB_PATH = Setting("HIP_DEVICE_LIB_PATH", str, "")
HIP_VISIBLE_DEVICES = _texts("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
CUDA_VISIBLE_DEVICES = Setting("CUDA_VISIBLE_DEVICES", str, "")
HSA_NO_SCRATCH_RECLAIM = Setting("HSA_NO_SCRATCH_RECLAIM", str, "")
HSA_OVERRIDE_GFX_VERSION = Setting("HSA_OVERRIDE_GFX_VERSION", str, "")

# Launchers.
MPI_WORLD_SIZES = _texts("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
OTHER_WORLD_SIZES = dict(zip(("srun", "torchrun"), _texts("SLURM_STEP_NUM_TASKS", "WORLD_SIZE")))
LOCAL_RANKS = _texts("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
