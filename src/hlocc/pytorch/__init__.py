"""The PyTorch back end. Only the modules of this package import torch, and this file does not.

backend          `torch.compile`'s entry point
tracing          AOTAutograd, with `caching` and `decompositions`
                 (`attention_ops` and `layers` hold the larger ones)
partition        what is saved for the backward graph, with `grouped_heads` and `saved`, which use `editing`
graph            an FX graph as plain data, and its specialization for given sizes
pieces           splits a graph into modules and eager ops, through the table in `lowerings`
execution        runs those in order, and `launch` runs one module on its `arguments`
export           the module of a `torch.export` program
"""

import importlib.util
import os
import sys
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

from hlocc.errors import UnsupportedError
from hlocc.ir import Module

_ARCHIVE_MARK = "archive_format"  # a member of every .pt2 file


def is_exported(source: object) -> bool:
    """Whether `source` is a `torch.export.ExportedProgram`, or the path of a file that holds one."""
    if not isinstance(source, os.PathLike):
        return "torch.export" in sys.modules and isinstance(
            source, sys.modules["torch.export"].ExportedProgram
        )
    if not os.path.isfile(source):
        return False
    try:
        with zipfile.ZipFile(source) as archive:
            return any(PurePosixPath(name).name == _ARCHIVE_MARK for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False


def read_module(source: Any) -> Module:
    """The module of something that `is_exported`."""
    if importlib.util.find_spec("torch") is None:
        raise UnsupportedError(
            f"{source}: reading a torch.export program needs PyTorch: pip install 'hlocc[torch]'"
        )
    from hlocc.pytorch import export

    return export.module_of(export.load(Path(source)) if isinstance(source, os.PathLike) else source)
