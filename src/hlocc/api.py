"""The Python interface. Loading and running a program imports none of the compiler."""

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from hlocc.errors import UsageError
from hlocc.program import artifact
from hlocc.program import thunks as t
from hlocc.runtime import devices
from hlocc.runtime.callbacks import Callback
from hlocc.runtime.device import Array, Device
from hlocc.runtime.loaded import LoadedProgram
from hlocc.timings import phase

if TYPE_CHECKING:
    from hlocc.frontend.polymorphic import PolymorphicExport

_MAX_SPECIALIZATIONS = 64  # that stay loaded; the others are still in the cache on disk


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
        self.donations = dict(program.donations)
        self.dynamic_axes = axes = program.dynamic_axes
        self._is_dynamic = any(axes)
        self.parameters = [ArraySpec(x.dims, x.dtype.numpy) for x in axes.own_parameters(program.parameters)]
        self.results = [ArraySpec(x.dims, x.dtype.numpy) for x in axes.own_results(program.results)]

    def __call__(self, *arrays: Any, device: str | None = None, donate: bool = False) -> list[Array]:
        """With `donate`, earlier results that are passed for donated parameters are overwritten, not copied."""
        request = devices.requested_device(device)
        loaded = self._by_request.get(request) or self._load(request)
        if not self._is_dynamic:
            return loaded(arrays, donate)
        results = loaded(self.dynamic_axes.padded(arrays, self._program.parameters), donate)
        return [
            x if isinstance(x, Array) else loaded.device.put(x) for x in self.dynamic_axes.trimmed(results)
        ]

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


class PolymorphicExecutable(Executable):
    """An export with symbolic sizes, which is compiled for the shapes of each call.

    The shapes in `parameters` and `results` hold JAX's symbols. It has no kernels of its own.
    """

    def __init__(
        self, export: "PolymorphicExport", target: str, compile_text: Callable[[str], Executable]
    ) -> None:
        self._export, self.target, self.kernels, self.temp_bytes = export, target, [], 0
        self.parameters = [ArraySpec(aval.shape, aval.dtype) for aval in export.exported.in_avals]
        self.results = [ArraySpec(aval.shape, aval.dtype) for aval in export.exported.out_avals]
        self._for_shapes = functools.lru_cache(_MAX_SPECIALIZATIONS)(
            lambda shapes: compile_text(export.text_for(shapes))
        )

    def __call__(self, *arrays: Any, device: str | None = None, donate: bool = False) -> list[Array]:
        executable = self._for_shapes(tuple(tuple(np.shape(array)) for array in arrays))
        return executable(*arrays, device=device, donate=donate)

    def specialize(self, **sizes: int) -> Executable:
        """The executable for these values of the symbols."""
        return self._for_shapes(tuple(self._export.shapes_for(sizes)))

    def save(self, path: str | os.PathLike[str]) -> None:
        sizes = ", ".join(f"{symbol}=..." for symbol in self._export.symbols)
        raise UsageError(f"an .hlx file holds one set of shapes, so save `executable.specialize({sizes})`")

    def __repr__(self) -> str:
        return f"<Executable for {self.target}, polymorphic in {', '.join(self._export.symbols)}>"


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
    """Compiles HLO or StableHLO, given as text, a `pathlib.Path`, a `jax.stages.Lowered` or an export.

    It also takes a `torch.export.ExportedProgram`, or the path of a .pt2 file.

    Without a `target`, it takes HLOCC_TARGET, else a GPU of this machine, else the CPU.
    With `partition`, a sharded program becomes that of one device, which takes and gives blocks of the arrays.
    """
    from hlocc import pytorch
    from hlocc.driver import compile_module, compile_source, resolve_options
    from hlocc.frontend import Source, load_source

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
    build = functools.partial(
        compile_source, target=chosen, options=options, fill_constants=fill_constants, partition=partition
    )
    with phase("read"):
        loaded = load_source(source)
    if loaded.polymorphic:
        return PolymorphicExecutable(
            loaded.polymorphic, chosen.name, lambda text: Executable([build(Source(text, loaded.filename))])
        )
    jax_arguments = getattr(getattr(source, "_lowering", None), "compile_args", {})
    return Executable([build(loaded)], jax_arguments.get("host_callbacks", ()))


def load(path: str | os.PathLike[str]) -> Executable:
    """Reads an .hlx file, and of its targets takes the one that suits this machine best."""
    executable = Executable(artifact.read(path))
    devices.check_loadable(executable._program)
    return executable
