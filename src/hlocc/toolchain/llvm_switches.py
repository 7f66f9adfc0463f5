"""The passes of LLVM's code generator that a kernel does without. Only workers import this.

A small kernel's compile is mostly the setting up of two hundred passes and their analyses. The switches belong to the
process, and each takes a while to set, so they stay as they are until a kernel needs others.
"""

import llvmlite.binding as llvm

from hlocc.targets import Target
from hlocc.toolchain.tools import Tools

Switch = tuple[str, bool]  # an option, and the value that is not its default

# It can take a third of code generation. It speeds up a product's inner loop, but no plain kernel on x86.
_NO_STRENGTH_REDUCTION = "disable-lsr", True
# These look for what C compilers write and no emitter does, or they only make scalar code shorter.
_IDLE_ON_X86 = {
    ("disable-cfi-fixup", True),
    ("disable-constant-hoisting", True),
    ("disable-early-ifcvt", True),
    ("disable-early-taildup", True),
    ("disable-mergeicmps", True),
    ("disable-partial-libcall-inlining", True),
    ("disable-postra-machine-sink", True),
    ("disable-replace-with-vec-lib", True),
    ("disable-ssc", True),
    ("disable-tail-duplicate", True),
    ("disable-x86-domain-reassignment", True),
    ("disable-x86-lea-opt", True),
    ("x86-machine-combiner", False),
}

_in_force: set[Switch] = set()


def set_switches(
    target: Target, tools: Tools, *, is_plain: bool, needs_strength_reduction: bool = True
) -> None:
    """A user who gives LLVM options of their own gets all of its passes."""
    wanted: set[Switch] = set()
    if tools.llvm_level is None and not tools.llvm_options:
        if target.triple.startswith("x86"):
            wanted = _IDLE_ON_X86 | {_NO_STRENGTH_REDUCTION} if is_plain else _IDLE_ON_X86
        elif target.vendor == "nvidia" and not needs_strength_reduction:
            wanted = {_NO_STRENGTH_REDUCTION}
    for switch in wanted ^ _in_force:
        option, value = switch
        llvm.set_option("hlocc", f"-{option}={int(value == (switch in wanted))}")
    _in_force.intersection_update(wanted)
    _in_force.update(wanted)
