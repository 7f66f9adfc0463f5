"""The Python interface. `build_program` is the whole pipeline, top to bottom."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlocc import frontend, toolchain
from hlocc.collector import collector_paused
from hlocc.errors import Error, UsageError
from hlocc.fusion.planner import plan_module
from hlocc.ir import Module
from hlocc.options import Options, environment_flag
from hlocc.passes.callbacks import CALLBACK_TARGETS
from hlocc.passes.context import Context, DeviceQueries
from hlocc.passes.dumps import wants_dumps
from hlocc.passes.expand import CUSTOM_CALLS
from hlocc.passes.pipeline import OPTIONAL_PASSES, checked_pipeline, optimize
from hlocc.program import artifact
from hlocc.program import thunks as t
from hlocc.program.cache import ProgramCache
from hlocc.runtime import devices
from hlocc.runtime.callbacks import Callback
from hlocc.runtime.device import Array, Device
from hlocc.runtime.loaded import LoadedProgram
from hlocc.runtime.queries import Queries
from hlocc.schedule.buffers import Assignment, assign
from hlocc.targets import Target, parse_target
from hlocc.timings import phase
from hlocc.xla_flags import warn_of_ignored_flags, xla_flags


@collector_paused()
def build_program(
    module: Module,
    target: Target,
    options: Options,
    device: DeviceQueries | None = None,
    *,
    listings: bool = False,
) -> t.Program:
    context = Context(target, options, device or Queries(target, options))
    with phase("passes"):
        optimized = optimize(module, context)
    with phase("fusion"):
        plan = plan_module(optimized, context)
    with phase("buffers"):
        assignment = assign(plan, module.donations)
    with phase("kernels"):
        kernels = _compile_kernels(assignment, target, options, listings)
    return t.Program(
        name=module.name,
        target=target.name,
        parameters=[leaf for parameter in module.entry.parameters for leaf in parameter.shape.leaves()],
        results=module.entry.root.shape.leaves(),
        thunks=assignment.thunks,
        kernels=kernels,
        constants=assignment.constants,
        temp_bytes=assignment.temp_bytes,
        donations=module.donations,
        buffers=assignment.buffers,
        triple=target.triple,
        features=target.features,
        replicas=module.replicas,
        partitions=module.partitions,
    )


def _compile_kernels(
    assignment: Assignment, target: Target, options: Options, listings: bool
) -> list[toolchain.CompiledKernel]:
    try:
        return toolchain.compile_kernels(assignment.descriptions, target, options, listings=listings)
    except Error as error:
        description = getattr(error, "description", None)
        for thunk in t.walk(assignment.thunks):
            if isinstance(thunk, t.KernelThunk) and assignment.descriptions[thunk.kernel] == description:
                raise type(error)(f"{error}\nThe kernel computes {t.describe(thunk.origins)}") from error
        raise


@collector_paused()
def compile_program(source: Any, target: Target, options: Options, **settings: Any) -> t.Program:
    """`build_program` behind the cache. The keywords are the front end's settings."""
    with phase("read"):
        text, filename, constants = source = frontend.load_source(source)
    device = Queries(target, options)
    with phase("cache"):
        scope = f"{toolchain.fingerprint(target)} {options} {options.autotune and device.identity()}"
        cache = ProgramCache(
            scope,
            [text, filename, repr(settings), *(values.tobytes() for values in constants)],
            lambda answers: all(device.ask(name, question) == said for name, question, said in answers),
        )
        reads_cache = not (toolchain.keeps_temporary_files() or wants_dumps())
        if reads_cache and (program := cache.by_source()):
            return program
    toolchain.start_workers(target)
    with phase("parse"):
        module = frontend.read(source, custom_calls=CUSTOM_CALLS | CALLBACK_TARGETS, **settings)
    with phase("cache"):
        if (program := cache.by_structure(module)) and reads_cache:
            return program
    if any(inst.opcode in ("dot", "convolution") for c in module.computations() for inst in c.instructions):
        toolchain.start_workers(target, matrix_kernels=True)
    device = Queries(target, options)
    program = build_program(module, target, options, device)
    with phase("cache"):
        return cache.store(program, device.answers)


def resolve_options(
    target: Target,
    *,
    disable_passes: Sequence[str] = (),
    pipeline: Sequence[str] | None = None,
    deterministic: bool = False,
    libraries: bool | None = None,
    autotune: bool = False,
    xla_overrides: Mapping[str, str] = {},
) -> Options:
    if libraries is None:
        libraries = environment_flag("HLOCC_LIBRARIES")
    if libraries is None:
        libraries = target.vendor != "amd" or devices.is_here(target)
    if autotune and not devices.is_here(target):
        raise UsageError(f"autotuning times kernels, so it needs a {target.name} in this machine")
    warn_of_ignored_flags()
    flags = xla_flags(xla_overrides)
    names = {disable_passes} if isinstance(disable_passes, str) else set(disable_passes)
    names.update(name for name in flags.disable_passes if name in OPTIONAL_PASSES)
    if pipeline is None:
        pipeline = os.environ.get("HLOCC_PIPELINE", "").replace(",", " ").split() or None
    return Options(
        tuple(sorted(names)),
        bool(deterministic) or flags.deterministic,
        bool(libraries),
        bool(autotune),
        None if pipeline is None else checked_pipeline(pipeline),
    )


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Executable:
    """A compiled program. Call it with a flat sequence of arrays, and it gives a flat list."""

    def __init__(self, programs: Sequence[t.Program], callbacks: Sequence[Callback] = ()) -> None:
        self._programs, self._callbacks = list(programs), callbacks
        self._program = program = devices.best_program(programs)
        self._loaded: dict[Device, LoadedProgram] = {}
        self._by_request: dict[str | None, LoadedProgram] = {}
        self._lock = threading.Lock()
        self.target = program.target
        self.kernels = program.kernels
        self.temp_bytes = program.temp_bytes
        self.parameters = [ArraySpec(shape.dims, shape.dtype.numpy) for shape in program.parameters]
        self.results = [ArraySpec(shape.dims, shape.dtype.numpy) for shape in program.results]

    def __call__(self, *arrays: Any, device: str | None = None) -> list[Array]:
        request = devices.requested_device(device)
        return (self._by_request.get(request) or self._load(request))(arrays)

    def _load(self, request: str | None) -> LoadedProgram:
        program = devices.best_program(self._programs, request)
        device = devices.device_for_program(program, request)
        with self._lock, phase("load"):
            if device not in self._loaded:
                self._loaded[device] = LoadedProgram(program, device, callbacks=self._callbacks)
            return self._by_request.setdefault(request, self._loaded[device])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .hlx file, which `hlocc.load` reads."""
        artifact.write(path, self._programs)

    def __repr__(self) -> str:
        return f"<Executable {self._program.name} for {self.target}, {len(self.kernels)} kernels>"


def compile(
    source: Any,
    target: str | None = None,
    *,
    disable_passes: Sequence[str] = (),
    deterministic: bool = False,
    libraries: bool | None = None,
    autotune: bool = False,
    fill_constants: bool = False,
) -> Executable:
    """Compiles HLO or StableHLO, given as text, a `pathlib.Path` or a `jax.stages.Lowered`.

    Without a `target`, it takes HLOCC_TARGET, else a GPU of this machine, else the CPU.
    """
    chosen = parse_target(devices.default_target() if target is None else target)
    options = resolve_options(
        chosen,
        disable_passes=disable_passes,
        deterministic=deterministic,
        libraries=libraries,
        autotune=autotune,
    )
    program = compile_program(source, chosen, options, fill_constants=fill_constants)
    jax_arguments = getattr(getattr(source, "_lowering", None), "compile_args", {})
    return Executable([program], jax_arguments.get("host_callbacks", ()))


def load(path: str | os.PathLike[str]) -> Executable:
    """Reads an .hlx file, and of its targets takes the one that suits this machine best."""
    executable = Executable(artifact.read(path))
    devices.check_loadable(executable._program)
    return executable
