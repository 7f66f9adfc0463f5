"""Finds the first kernel whose output differs from the reference interpreter's value for it.

Passes hand an instruction's name on to whatever replaces it. So once every instruction of the input has a
name of its own, the last of the instructions that share a name computes the value that the input's did.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from hlocc.cli.analysis import Analysis, Work
from hlocc.cli.comparison import Tolerance, Verdict, compare, widened
from hlocc.cli.progress import progress_bar
from hlocc.driver import Compilation
from hlocc.driver.cache import make_names_distinct
from hlocc.interpreter import evaluate
from hlocc.interpreter.values import Value, leaves
from hlocc.ir import Computation, Instruction, ops
from hlocc.passes.inline import inline
from hlocc.program import thunks as t
from hlocc.runtime import observe
from hlocc.runtime.device import Device, format_bytes

_ITERATIONS_KEPT = 64  # of each instruction in a loop
_MAX_KEPT_BYTES = 4 << 30


class _MemoryFullError(Exception):
    """The values so far are all that will be compared."""


class _Reference:
    """Runs an inlined module, and keeps the values of each instruction by name."""

    def __init__(self, advance: Callable[[Instruction], None]) -> None:
        self.values: dict[str, list[Value]] = {}
        self._advance, self._kept_bytes = advance, 0

    def run(self, computation: Computation, arguments: Sequence[Value]) -> Value:
        known: dict[Instruction, Value] = dict(zip(computation.parameters, arguments))
        for inst in computation.instructions:
            if inst not in known:
                known[inst] = self._step(inst, [known[operand] for operand in inst.operands])
                if len(kept := self.values.setdefault(inst.name, [])) < _ITERATIONS_KEPT:
                    kept.append(known[inst])
                    self._kept_bytes += 0 if inst.op.is_layout or inst.op.takes_tuples else inst.shape.nbytes
                if self._kept_bytes > _MAX_KEPT_BYTES:
                    raise _MemoryFullError
                self._advance(inst)
        return known[computation.root]

    def _step(self, inst: Instruction, operands: list[Value]) -> Value:
        if isinstance(inst.op, ops.Loop):
            while self.run(inst.op.condition, operands):
                operands = list(self.run(inst.op.body, operands))
            return tuple(operands)
        if isinstance(inst.op, ops.Switch):
            branches, selector = inst.op.branches, np.asarray(operands[0])
            chosen = int(not selector) if selector.dtype == np.bool_ else int(selector)
            return self.run(branches[chosen if 0 <= chosen < len(branches) else -1], operands[1:])
        return evaluate(inst, operands)


def _closest(actual: np.ndarray, candidates: list[np.ndarray], tolerance: Tolerance) -> Verdict:
    """Compares with each candidate. A kernel may permute axes, so it is enough that sorted elements agree."""
    for expected in candidates:
        ours, theirs = actual, expected.ravel()
        if compare(ours, theirs, tolerance).agrees:
            return Verdict(True, "")
        ours, theirs = (x[np.argsort(widened(x), kind="stable")] for x in (ours, theirs))
        if compare(ours, theirs, tolerance).agrees:
            return Verdict(True, "")
    return compare(actual.reshape(candidates[0].shape), candidates[0], tolerance)


def first_difference(
    compilation: Compilation,
    device: Device,
    arguments: list[np.ndarray],
    tolerance: Tolerance,
) -> str:
    """Names the first kernel that differs from the interpreter. No stage of `compilation` may have run yet."""
    module = compilation.module
    inline(module)
    make_names_distinct(module)
    with progress_bar(module) as advance:
        reference, scope = _Reference(advance), ""
        try:
            reference.run(module.entry, arguments)
        except _MemoryFullError:
            scope = f" among the first {format_bytes(_MAX_KEPT_BYTES)} of them"
    analysis = Analysis(compilation)
    optimized = [
        inst for computation in analysis.optimized.computations() for inst in computation.instructions
    ]
    elements = {(x.operands[0], x.op.index): x for x in optimized if isinstance(x.op, ops.GetTupleElement)}
    unfinished = {
        operand
        for inst in optimized
        for operand in inst.operands
        if operand.name == inst.name and inst.opcode not in ("reshape", "get-tuple-element", "tuple")
    }
    runs: Counter[int] = Counter()
    found: list[str] = []

    def see(thunk: Work, written: list[np.ndarray]) -> None:
        runs[id(thunk)] += 1
        step, run = analysis.step(thunk), runs[id(thunk)]
        if found or step is None or run > _ITERATIONS_KEPT:
            return
        for number, (value, actual) in enumerate(zip(step.writes, written)):
            # One of several results goes by the name of the instruction that picks it.
            index = sum(other.origin is value.origin for other in step.writes[:number])
            inst = elements.get((value.origin, index), value.origin)
            kept = reference.values.get(inst.name, [])
            # This iteration's value comes first. Passes may have moved the step, so the others count too.
            candidates = [
                np.asarray(leaf)
                for each in kept[run - 1 :] + kept[: run - 1]
                for leaf in leaves(each)
                if (leaf.size, leaf.dtype) == (actual.size, actual.dtype)
            ]
            if (
                candidates
                and inst not in unfinished
                and not (verdict := _closest(actual, candidates, tolerance)).agrees
            ):
                origin = t.Origin(inst.name, value.origin.opcode, str(inst.location or ""))
                iteration = f" in iteration {run - 1}" if len(kept) > 1 else ""
                found.append(
                    f"{analysis.program.title(thunk)}, which stores {origin}{iteration}: {verdict.detail}"
                )
                return

    observe.watch(analysis.program, device, arguments, see)  # type: ignore[arg-type]
    if not found:
        return f"no kernel differs in a value that the input names{scope}; try --disable-passes to find a pass at fault"
    return f"the first kernel that differs is {found[0]}"
