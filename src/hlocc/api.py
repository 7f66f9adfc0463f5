"""The Python interface. Loading and running a program imports none of the compiler."""

import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hlocc.program import artifact
from hlocc.program import thunks as t
from hlocc.runtime import devices
from hlocc.runtime.callbacks import Callback
from hlocc.runtime.device import Array, Device
from hlocc.runtime.loaded import LoadedProgram
from hlocc.timings import phase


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
        self.tilings = program.tilings
        self.parameters = [ArraySpec(shape.dims, shape.dtype.numpy) for shape in program.parameters]
        self.results = [ArraySpec(shape.dims, shape.dtype.numpy) for shape in program.results]

    def __call__(self, *arrays: Any, device: str | None = None, donate: bool = False) -> list[Array]:
        """With `donate`, earlier results that are passed for donated parameters are overwritten, not copied."""
        request = devices.requested_device(device)
        return (self._by_request.get(request) or self._load(request))(arrays, donate)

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
    partition: bool = False,
) -> Executable:
    """Compiles HLO or StableHLO, given as text, a `pathlib.Path` or a `jax.stages.Lowered`.

    It also takes a `torch.export.ExportedProgram`, or the path of a .pt2 file.

    Without a `target`, it takes HLOCC_TARGET, else a GPU of this machine, else the CPU.
    With `partition`, a sharded program becomes that of one device, which takes and gives blocks of the arrays.
    """
    from hlocc import pytorch
    from hlocc.driver import compile_module, compile_source, resolve_options

    chosen = devices.local_target(devices.default_target() if target is None else target)
    options = resolve_options(
        chosen,
        disable_passes=disable_passes,
        deterministic=deterministic,
        libraries=libraries,
        autotune=autotune,
    )
    if pytorch.is_exported(source):
        return Executable([compile_module(pytorch.read_module(source), chosen, options)])
    program = compile_source(source, chosen, options, fill_constants=fill_constants, partition=partition)
    jax_arguments = getattr(getattr(source, "_lowering", None), "compile_args", {})
    return Executable([program], jax_arguments.get("host_callbacks", ()))


def load(path: str | os.PathLike[str]) -> Executable:
    """Reads an .hlx file, and of its targets takes the one that suits this machine best."""
    executable = Executable(artifact.read(path))
    devices.check_loadable(executable._program)
    return executable
