"""Lets the branches of a wide switch share their kernels, where they differ only in scalar constants.

A constant is part of a kernel's code, so 500 branches `sin(x) * k` would be 500 kernels to compile. Behind a
barrier the constant is loaded, and they are one.
"""

from collections import Counter
from collections.abc import Sequence

from hlocc.ir import Computation, Instruction, Literal, build, ops
from hlocc.ir.graph import post_order

_MIN_BRANCHES = 12  # no more than a group of `passes.switch_trees` usually has


def load_differing_constants(branches: Sequence[Computation]) -> None:
    if len(branches) < _MIN_BRANCHES:
        return
    counts = Counter(literal for b in branches for literal in set(_scalars(b).values()))
    for branch in branches:
        differing = [x for x, literal in _scalars(branch).items() if 2 * counts[literal] < len(branches)]
        loaded = {x: build.element(build.make("barrier", x), 0) for x in differing}
        for inst in branch.instructions:
            if inst.opcode not in ("barrier", "tuple"):
                inst.operands = tuple(loaded.get(x, x) for x in inst.operands)
        branch.instructions = post_order(branch.instructions)


def _scalars(branch: Computation) -> dict[Instruction, Literal]:
    return {x: x.op.literal for x in branch.instructions if isinstance(x.op, ops.Constant) and not x.dims}
