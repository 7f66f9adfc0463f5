"""The kernel families: all that is particular to the ops that do not fuse, one folder for each.

A folder holds its ops, the passes that make them, its kernels' specs and their code. Its `family.py` says what
the pipeline takes from it.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hlocc.ir import Instruction
from hlocc.ir.array import Array
from hlocc.passes.context import Context
from hlocc.plan.builder import Lowering

FOLDERS = ("attention", "convolution", "fft", "linalg", "matmul", "random", "scan", "scatter", "sort")


@dataclass(frozen=True)
class Family:
    # By opcode: the steps of an op.
    lowerings: Mapping[str, Lowering]
    # By opcode: an op in terms of others, which the `expand` pass applies until it gives None.
    expansions: Mapping[str, Callable[[Instruction, Context], Array | None]] = field(default_factory=dict)


@functools.cache
def families() -> list[Family]:
    """Imported on first use, so that a worker loads only the kernels that it builds."""
    return [importlib.import_module(f"{__name__}.{folder}.family").FAMILY for folder in FOLDERS]
