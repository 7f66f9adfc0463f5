"""`hlocc run --check`: the reference's results, and the search for inputs on which they are finite."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hlocc.cli import comparison
from hlocc.cli.console import remark, say
from hlocc.cli.differences import first_difference
from hlocc.cli.progress import progress_bar
from hlocc.cli.request import Request, choose_target, rank
from hlocc.cli.suited_inputs import Uses, suited_inputs
from hlocc.errors import Error, UnsupportedError
from hlocc.interpreter import interpret
from hlocc.interpreter.values import Value, leaves
from hlocc.ir import Instruction, Module, dtypes, ops
from hlocc.program.thunks import Program
from hlocc.runtime import devices
from hlocc.runtime.collectives import world
from hlocc.runtime.loaded import LoadedProgram
from hlocc.targets import parse_target
from hlocc.timings import phase

INTERPRETER = "interpreter"
Arrays = list[np.ndarray]


class Trial(NamedTuple):
    """One run of the program. `expected` is the reference's results, if they are known yet."""

    arguments: Arrays
    results: Arrays
    expected: Arrays | None = None


class _NanFoundError(Exception):
    """Ends a run of the interpreter whose inputs are no use."""


def interpreted(module: Module, arguments: Sequence[np.ndarray], stops_at_nan: bool = False) -> Arrays:
    with progress_bar(module) as advance:

        def after(inst: Instruction, value: Value) -> None:
            advance(inst)
            if stops_at_nan and _makes_values(inst) and any(np.any(x != x) for x in leaves(value)):
                raise _NanFoundError

        return interpret(module, arguments, after_step=after)


def _makes_values(inst: Instruction) -> bool:
    """Constants and moves do not count: programs hold NaNs as fill values that they may never use."""
    return bool(inst.operands) and not (inst.op.is_movement or inst.op.takes_tuples)


def _are_finite(arrays: Sequence[np.ndarray]) -> bool:
    return all(np.isfinite(x).all() for x in arrays)


class Check:
    """Compares a program with a reference: the interpreter, or another target. `program` is None for the former."""

    def __init__(
        self,
        request: Request,
        module: Module,
        program: Program | None,
        reference: str,
        bounds: Sequence[float | None],
    ) -> None:
        self._request, self._module, self._program, self._reference = request, module, program, reference
        self._tolerance = comparison.Tolerance(_float_bits(module, program), *bounds)

    def on_random_inputs(self, execute: Callable[[Arrays], Arrays], seed: int) -> Trial:
        """Runs the program on inputs that suit it, and on more cautious ones if its results are not finite.

        Inputs are passed over only if the reference fails on them too, or a wrong NaN would go unseen.
        """
        module, axes = self._module, self._module.dynamic_axes
        shapes = [leaf for parameter in module.entry.parameters for leaf in parameter.shape.leaves()]
        uses = Uses(module)

        def trial(is_cautious: bool) -> Trial:
            with phase("inputs"):
                drawn = suited_inputs(
                    axes.own_parameters(shapes), seed + rank(), uses, is_cautious=is_cautious
                )
            arguments = axes.padded(drawn, shapes)
            return Trial(arguments, execute(arguments))

        first = trial(is_cautious=False)
        if _are_finite(first.results) or world():  # ranks must all run equally often
            return first
        try:
            first = first._replace(expected=self._expected(first.arguments, stops_at_nan=True))
            if not all(verdict.agrees for verdict in self._verdicts(first)):
                return first
        except _NanFoundError:
            pass
        if not _are_finite((second := trial(is_cautious=True)).results):
            return first
        remark("the first inputs gave results that are not finite, so these are small and positive")
        return second

    def require_agreement(self, trial: Trial, device: str | None) -> None:
        verdicts = self._verdicts(trial)
        lines = [f"result {number}: {verdict.detail}" for number, verdict in enumerate(verdicts)]
        faults = [line for line, verdict in zip(lines, verdicts) if not verdict.agrees]
        if not faults:
            say("\n  ".join([f"check passed against the {self._reference}", *lines]))
            return
        if self._program and self._reference == INTERPRETER:
            compilation = self._request.compilation(choose_target(self._program.target))
            machine = devices.device_for_program(self._program, device)
            faults.append(first_difference(compilation, machine, trial.arguments, self._tolerance))
        raise Error("\n  ".join([f"the results differ from those of the {self._reference}", *faults]))

    def _verdicts(self, trial: Trial) -> list[comparison.Verdict]:
        expected = self._expected(trial.arguments) if trial.expected is None else trial.expected
        pairs = zip(*map(self._module.dynamic_axes.trimmed, (trial.results, expected)))
        return [comparison.compare(ours, theirs, self._tolerance) for ours, theirs in pairs]

    def _expected(self, arguments: Arrays, stops_at_nan: bool = False) -> Arrays:
        with phase("reference"):
            if self._reference != INTERPRETER:
                return [np.asarray(x) for x in self._compiled_reference(arguments)]
            try:
                return interpreted(self._module, arguments, stops_at_nan)
            except UnsupportedError as error:
                raise UnsupportedError(
                    f"cannot check the results: {error}; if the CPU can run it, try --reference-platform cpu"
                ) from None

    @functools.cached_property
    def _compiled_reference(self) -> LoadedProgram:
        program = self._request.compile(choose_target(self._reference))
        request = devices.requested_device(None if program.is_gpu else "cpu")
        return LoadedProgram(program, devices.device_for_program(program, request))


def _float_bits(module: Module, program: Program | None) -> int:
    """The precision that the program's results can be held to."""
    bits = 64
    may_use_tf32 = program is not None and "tf32" in parse_target(program.target).matrix_types
    for inst in (inst for computation in module.computations() for inst in computation.instructions):
        dtype = dtypes.real_part(inst.dtype)
        if dtype.is_float and inst.opcode not in ("parameter", "constant"):
            is_relaxed = (
                isinstance(inst.op, ops.Contraction | ops.Convolution) and inst.op.precision != "highest"
            )
            shortened = may_use_tf32 and dtype is dtypes.F32 and is_relaxed
            bits = min(bits, comparison.TF32_BITS if shortened else max(dtype.bits, 16))
    return bits
