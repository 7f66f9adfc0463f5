"""hlocc compiles HLO and StableHLO for AMD GPUs, NVIDIA GPUs and CPUs, and runs the result.

The names in `__all__`, `__version__` and the classes in `hlocc.errors` are public. All other modules may change.
"""

import importlib
from typing import TYPE_CHECKING

from hlocc.errors import Error

if TYPE_CHECKING:
    from hlocc.api import Executable, compile, load

__all__ = ["Error", "Executable", "compile", "load"]


def __getattr__(name: str) -> object:
    """Imports the interface at its first use, so that importing one module of hlocc does not import them all."""
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("hlocc")
    if name not in __all__:
        raise AttributeError(f"module 'hlocc' has no attribute {name!r}")
    return getattr(importlib.import_module("hlocc.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
