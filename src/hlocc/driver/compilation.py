"""The stages from a module to a program, top to bottom, and the device that answers their questions."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from hlocc import toolchain
from hlocc.collector import collector_paused
from hlocc.driver.head_start import Forecast
from hlocc.errors import DeviceError, Error, ToolchainError
from hlocc.ir import Computation, Module
from hlocc.options import Options
from hlocc.passes.context import Context, DeviceQueries
from hlocc.passes.dumps import Dumps
from hlocc.pipeline import optimize, plan_module
from hlocc.plan.steps import Plan
from hlocc.program import thunks as t
from hlocc.program.kernel import CompiledKernel
from hlocc.runtime import autotune, devices, libraries
from hlocc.runtime.device import Device
from hlocc.runtime.loaded import LoadedProgram
from hlocc.schedule.emit_thunks import Assignment, emit_thunks
from hlocc.targets import Target
from hlocc.timings import phase

T = TypeVar("T")

_RUNS_PER_TIMING = 8  # so that a call's overhead does not hide the differences between candidates


class Answer(NamedTuple):
    """What a vendor's library said during a compile. The program is valid while the library says the same."""

    library: str
    question: dict[str, Any]
    answer: dict[str, Any] | None


@contextlib.contextmanager
def _stage(name: str) -> Iterator[None]:
    with collector_paused(), phase(name):
        yield


def _partitioned(module: Module) -> Module:
    from hlocc.passes.spmd import partition  # which few programs need, and is slow to import

    return partition(module)


class Compilation:
    """One compile of one module. Each stage runs once, when its result is first wanted.

    `module` becomes one device's program, if it has shardings.
    `device` replaces this machine's in answering the passes. With `listings`, kernels keep their LLVM IR and assembly.
    """

    def __init__(
        self,
        module: Module,
        target: Target,
        options: Options,
        device: DeviceQueries | None = None,
        *,
        listings: bool = False,
    ) -> None:
        self.target, self._listings = target, listings
        with _stage("partition"):
            self.module = module if module.shardings is None else _partitioned(module)
        local = LocalDevice(target, options)
        self.answers = local.answers
        self._forecast = Forecast(target)
        self.context = Context(target, options, device or local, self._forecast)
        self._dumps = Dumps(module.name)

    @functools.cached_property
    def optimized(self) -> Module:
        """A copy of the module after the HLO passes."""
        with _stage("passes"):
            return optimize(self.module, self.context, self._dumps, self._forecast.after_pass)

    @functools.cached_property
    def plan(self) -> Plan:
        """The kernels and library calls, in order, with the memory that they read and write."""
        optimized = self.optimized
        with _stage("plan"):
            return plan_module(optimized, self.context, self._dumps, self._forecast.before_plan_pass)

    @functools.cached_property
    def assignment(self) -> Assignment:
        """The plan as thunks."""
        plan = self.plan
        with _stage("thunks"):
            return emit_thunks(plan)

    @functools.cached_property
    def kernels(self) -> list[CompiledKernel]:
        """The machine code of each kernel that the thunks launch."""
        return self.kernels_and(lambda: None)[0]

    def kernels_and(self, meanwhile: Callable[[], T]) -> tuple[list[CompiledKernel], T]:
        """The kernels, and the result of a function that runs after the planning, while the workers are busy."""
        self._start_workers()
        with toolchain.kernel_batch(self.target, listings=self._listings) as batch:
            # Autotuning compiles kernels itself, and would wait for those that this batch has claimed.
            with contextlib.nullcontext() if self.context.options.autotune else self._forecast.feeding(batch):
                specs = self.assignment.specs
            batch.start(specs)
            result = meanwhile()
            try:
                with _stage("kernels"):
                    return batch.finish(specs), result
            except Error as error:
                failed = getattr(error, "spec", None)
                for thunk in t.walk(self.assignment.thunks):
                    if isinstance(thunk, t.KernelThunk) and specs[thunk.kernel] == failed:
                        what = t.describe(thunk.origins)
                        raise type(error)(f"{error}\nThe kernel computes {what}") from error
                raise

    @functools.cached_property
    def program(self) -> t.Program:
        return self.program_with(self.kernels)

    def program_with(self, kernels: list[CompiledKernel]) -> t.Program:
        assignment, module = self.assignment, self.module
        return t.Program(
            name=module.name,
            target=self.target.name,
            parameters=[leaf for parameter in module.entry.parameters for leaf in parameter.shape.leaves()],
            results=module.entry.root.shape.leaves(),
            thunks=assignment.thunks,
            kernels=kernels,
            constants=assignment.constants,
            temp_bytes=assignment.temp_bytes,
            donations=module.donations,
            buffers=assignment.buffers,
            triple=self.target.triple,
            features=self.target.features,
            replicas=module.replicas,
            partitions=module.partitions,
            tilings=module.tilings,
            dynamic_axes=module.dynamic_axes,
        )

    def _start_workers(self) -> None:
        """Lets the compilers load while the earlier stages run."""
        has_products = self.module.has("dot", "ragged-dot", "convolution")
        toolchain.start_workers(self.target, matrix_kernels=has_products)


class LocalDevice:
    """Answers the passes' questions from this machine's device, which is opened at the first of them."""

    def __init__(self, target: Target, options: Options) -> None:
        self._target, self._options = target, options
        self.answers: list[Answer] = []

    def open(self) -> Device:
        device = devices.device_for(self._target, "gpu" if self._target.is_gpu else "cpu")
        device.activate()
        return device

    def ask(self, library: str, question: dict[str, Any]) -> dict[str, Any] | None:
        answer = None
        with contextlib.suppress(DeviceError):
            device = self.open() if devices.is_here(self._target) else None
            answer = libraries.answer(library, question, self._target, device)
        said = Answer(library, *json.loads(json.dumps([question, answer])))  # as the cache will hand it back
        if said not in self.answers:
            self.answers.append(said)
        return said.answer

    def fastest(self, candidates: Sequence[Computation]) -> int:
        rivals = [Compilation(Module(c.name, c), self._target, self._options, self) for c in candidates]
        for rival in rivals:
            rival.optimized = rival.module  # a candidate holds only core ops already
        work = [
            (
                rival.assignment.specs,
                [getattr(thunk, "config", None) for thunk in rival.assignment.thunks],
            )
            for rival in rivals
        ]
        device, key = self.open(), f"{toolchain.fingerprint(self._target)} {work}"
        return autotune.fastest(candidates[0].name, key, self._load(rivals, device), device)

    def _load(self, rivals: list[Compilation], device: Device) -> Iterator[autotune.Candidate | None]:
        """Each rival, ready to run on the same arguments. None stands for one that does not compile."""
        with contextlib.suppress(ToolchainError):  # one batch keeps every worker busy, and fills the cache
            toolchain.compile_kernels([d for rival in rivals for d in rival.assignment.specs], self._target)
        shapes = [parameter.shape for parameter in rivals[0].module.entry.parameters]
        arguments = [device.put(values) for values in autotune.exact_operands(shapes)]
        for rival in rivals:
            try:
                repeated = dataclasses.replace(rival.program, thunks=rival.program.thunks * _RUNS_PER_TIMING)
            except ToolchainError:
                yield None
            else:
                yield functools.partial(LoadedProgram(repeated, device), arguments)
