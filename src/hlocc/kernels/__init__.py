"""The kernel families: all that is particular to the ops that do not fuse, one folder for each.

A folder holds its ops, the passes that make them, its kernels' specs and their code. Its `family.py` says what
the pipeline takes from it.
"""

import functools
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from hlocc.passes.expand import TargetExpansion
from hlocc.passes.expand.custom_calls import HANDLERS, Handler
from hlocc.plan.builder import Lowering

FOLDERS = (
    "attention",
    "convolution",
    "fft",
    "linalg",
    "matmul",
    "random",
    "recurrence",
    "scan",
    "scatter",
    "sort",
    "stencil",
    "user",
    "wrapping",
)


@dataclass(frozen=True)
class Family:
    # By opcode: the steps of an op.
    lowerings: Mapping[str, Lowering]
    # By opcode: an op in terms of others, for the `expand` pass.
    expansions: Mapping[str, TargetExpansion] = field(default_factory=dict)
    # By target: a custom call in terms of ops, likewise.
    custom_calls: Mapping[str, Handler] = field(default_factory=dict)
    # The opcodes whose kernels take a fused prologue and epilogue.
    wrappable: tuple[str, ...] = ()


@functools.cache
def all_families() -> Family:
    """The families as one. They are imported on first use, so that a worker loads only the kernels that it builds."""
    families: list[Family] = [importlib.import_module(f"{__name__}.{name}.family").FAMILY for name in FOLDERS]
    return Family(
        {opcode: x for family in families for opcode, x in family.lowerings.items()},
        {opcode: x for family in families for opcode, x in family.expansions.items()},
        HANDLERS | {target: x for family in families for target, x in family.custom_calls.items()},
        tuple(opcode for family in families for opcode in family.wrappable),
    )
