"""What the reports say about a thunk: the instructions that it computes, and its size and resources."""

import math
from collections import Counter
from collections.abc import Iterator

from hlocc.cli.console import counted, listed
from hlocc.driver import Compilation
from hlocc.ir import Instruction
from hlocc.ir.graph import is_library_file
from hlocc.plan.steps import Launch, LibraryCall, Plan, Step
from hlocc.program import thunks as t
from hlocc.runtime.device import format_bytes
from hlocc.targets import parse_target
from hlocc.toolchain.resources import kernel_resources

Work = t.KernelThunk | t.LibraryThunk

_GIVEN = ("parameter", "get-tuple-element")
_UNTELLING = ("constant", "broadcast", "reshape", "convert")
_ARITHMETIC = ("add", "subtract", "multiply", "negate", "select", "compare")  # listed last


class Analysis:
    """Leads from the thunks of a compilation back to its plan and its optimized module."""

    def __init__(self, compilation: Compilation) -> None:
        self.program, self.optimized = compilation.program, compilation.optimized
        self.reasons = compilation.module.reasons
        self.steps = {tuple(step.origins): step for step in _steps(compilation.plan)}
        self.stored = {value.origin for step in self.steps.values() for value in step.inputs() + step.writes}

    def step(self, thunk: t.Thunk) -> Step | None:
        """The step of the plan that a thunk runs. None for a copy, or a persistent kernel."""
        step = self.steps.get(_origins(thunk))
        return step if step and len(step.reads) + len(step.writes) == len(t.slices_of(thunk)) else None

    def instructions(self, thunk: t.Thunk) -> list[Instruction]:
        """All that a thunk computes, operands first: what it stores, and what is fused into that."""
        own, found = _origins(thunk), dict[Instruction, None]()
        pending = [(inst, False) for inst in reversed(own)]
        while pending:
            inst, is_ready = pending.pop()
            if is_ready:
                found[inst] = None
            elif inst not in found:
                pending.append((inst, True))
                pending += [
                    (x, False) for x in inst.operands if x not in self.stored and x.opcode not in _GIVEN
                ]
        return list(found)


def _origins(thunk: t.Thunk) -> tuple[Instruction, ...]:
    return tuple(origin.instruction for origin in getattr(thunk, "origins", ()) if origin.instruction)


def _steps(entry: Plan) -> Iterator[Step]:
    """The launches and library calls, with those that a persistent kernel holds in place of it."""
    for step in (step for plan in entry.walk() for step in plan.steps):
        if isinstance(step.work, Launch) and (control := step.work.control):
            yield from (inner for plan in control.plans for inner in _steps(plan))
        elif step.origins and isinstance(step.work, Launch | LibraryCall):
            yield step


def work_of(program: t.Program) -> list[Work]:
    return [thunk for thunk in t.walk(program.thunks) if isinstance(thunk, t.KernelThunk | t.LibraryThunk)]


def summary(thunk: t.Thunk, analysis: Analysis | None = None, limit: int = 5) -> str:
    """The ops of a step that say most about it, with counts."""
    opcodes = [
        x.opcode for x in (analysis.instructions(thunk) if analysis else getattr(thunk, "origins", ()))
    ]
    counts = Counter(reversed([opcode for opcode in opcodes if opcode not in _UNTELLING] or opcodes))
    kinds = sorted(counts, key=lambda kind: kind in _ARITHMETIC)
    return listed([kind if counts[kind] == 1 else f"{kind} x{counts[kind]}" for kind in kinds], limit)


def main_location(thunk: t.Thunk) -> str:
    """The line of the last instruction that has one, in the user's own files if possible."""
    locations = [origin.location for origin in reversed(getattr(thunk, "origins", ())) if origin.location]
    return min(locations, key=is_library_file, default="")


def launch_size(program: t.Program, thunk: Work) -> str:
    if isinstance(thunk, t.LibraryThunk):
        return "library"
    kernel = program.kernels[thunk.kernel]
    if not program.is_gpu:
        return counted(kernel.grid[0], "task")
    return f"{math.prod(kernel.grid):,} x {kernel.block}"


def resources_of(program: t.Program, thunk: Work) -> dict[str, str]:
    if isinstance(thunk, t.LibraryThunk) or not program.is_gpu:
        return {}
    used = kernel_resources(program.kernels[thunk.kernel], parse_target(program.target))
    assert used
    return {
        "registers": str(used.registers),
        "scalar registers": "-" if used.scalar_registers is None else str(used.scalar_registers),
        "LDS": format_bytes(used.lds_bytes),
        "spills": format_bytes(used.scratch_bytes)
        if used.spilled_registers is None
        else str(used.spilled_registers),
        "scratch per lane": format_bytes(used.scratch_bytes),
        "occupancy": f"{used.waves}/{used.most_waves}",
    }
