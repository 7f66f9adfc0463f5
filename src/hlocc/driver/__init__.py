"""The ways into the compiler. Each is a `Compilation` behind the cache of programs.

A front end that builds a module calls `compile_module`. `compile_source` is the front end for HLO and StableHLO,
and only it imports their parsers.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hlocc import config, toolchain
from hlocc.collector import collector_paused
from hlocc.driver.cache import ProgramCache
from hlocc.driver.compilation import Compilation
from hlocc.errors import UsageError
from hlocc.ir import Module
from hlocc.kernels import all_families
from hlocc.options import Options
from hlocc.passes.callbacks import CALLBACK_TARGETS
from hlocc.passes.ffi import FFI_CALL
from hlocc.pipeline import OPTIONAL_PASSES, checked_pipeline
from hlocc.program.thunks import Program
from hlocc.runtime import devices
from hlocc.targets import Target
from hlocc.timings import phase
from hlocc.xla_flags import warn_of_ignored_flags, xla_flags

if TYPE_CHECKING:
    from hlocc.frontend import Source

__all__ = ["Compilation", "compile_module", "compile_source", "read_module", "resolve_options"]


@collector_paused()
def compile_module(module: Module, target: Target, options: Options, alias: str = "") -> Program:
    """Compiles a module, unless the cache holds one that differs only in names and locations.

    Instructions that share a name may be renamed. `alias` is a digest of all that the front end built the module
    from, by which `ProgramCache.by_alias` finds the program again without the module.
    """
    return ProgramCache(target, options).by_structure(Compilation(module, target, options), alias)


@collector_paused()
def compile_source(source: object, target: Target, options: Options, **settings: Any) -> Program:
    """Compiles anything that `frontend.load_source` takes. The keywords are the front end's settings."""
    from hlocc import frontend

    with phase("read"):
        text, filename, constants, _ = source = frontend.load_source(source)
    with phase("cache"):
        alias = toolchain.cache_key(text, filename, repr(settings), *(x.tobytes() for x in constants))
        if program := ProgramCache(target, options).by_alias(alias):
            return program
    toolchain.start_workers(target)
    module = read_module(source, **settings)
    # A hit by alias would not repeat the warning.
    may_warn = module.partitions > 1 and not settings.get("partition")
    return compile_module(module, target, options, "" if may_warn else alias)


def read_module(source: "Source", more_calls: Iterable[str] = (), **settings: Any) -> Module:
    """Parses a program, and refuses any custom call that the compiler lacks, unless it is among `more_calls`."""
    from hlocc import frontend

    with phase("parse"):
        return frontend.read(
            source,
            custom_calls=CALLBACK_TARGETS.union(all_families().custom_calls, [FFI_CALL], more_calls),
            **settings,
        )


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
    """Completes a caller's choices from the environment and the defaults, and checks them."""
    if libraries is None:
        libraries = config.LIBRARIES.get()
    if libraries is None:
        libraries = target.vendor != "amd" or devices.is_here(target)
    autotune = autotune or config.AUTOTUNE.get()
    if autotune and not devices.is_here(target):
        raise UsageError(f"autotuning times kernels, so it needs a {target.name} in this machine")
    warn_of_ignored_flags()
    flags = xla_flags(xla_overrides)
    names = {disable_passes} if isinstance(disable_passes, str) else set(disable_passes)
    names.update(name for name in flags.disable_passes if name in OPTIONAL_PASSES)
    if pipeline is None:
        pipeline = config.PIPELINE.get() or None
    return Options(
        disable_passes=tuple(sorted(names)),
        deterministic=bool(deterministic) or flags.deterministic,
        libraries=bool(libraries),
        autotune=bool(autotune),
        pipeline=None if pipeline is None else checked_pipeline(pipeline),
    )
