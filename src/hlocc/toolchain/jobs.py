"""What a worker does. The user's process imports this only to name the functions, so they import the compilers."""

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from hlocc.program.kernel import CompiledKernel, TensorMap
from hlocc.targets import Target
from hlocc.toolchain.tools import Tools

if TYPE_CHECKING:
    from hlocc.plan.spec import KernelSpec


Load = Callable[[], object]


class Setting(NamedTuple):
    """What all the jobs of one compile share."""

    target: Target
    tools: Tools
    listings: bool = False
    keep_folder: str | None = None

    def keep(self, name: str, content: str | bytes) -> None:
        if self.keep_folder:
            with open(os.path.join(self.keep_folder, name), "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)


class TritonLaunch(NamedTuple):
    """A kernel that still needs its code, which all the kernels of one `variant` share."""

    variant: str
    grid: tuple[int, int, int]
    scalars: tuple[tuple[str, int | float], ...]
    tensor_maps: tuple[TensorMap, ...] = ()


def new_job_folder() -> str:
    """A path for a worker's temporary files. The worker creates the folder if a job needs it."""
    return os.path.join(tempfile.gettempdir(), f"hlocc-{os.urandom(16).hex()}")


def preload(triton: bool, target: Target, tools: Tools) -> None:
    """Runs before any worker is forked. What fails here fails again in the job that needs it, and is told."""
    with contextlib.suppress(Exception):
        if triton:
            importlib.import_module("hlocc.toolchain.triton_backend").preload(target)
            importlib.import_module("hlocc.kernels").all_families()
        else:
            importlib.import_module("hlocc.fusion.emit")
            importlib.import_module("hlocc.toolchain.llvm_backend").preload(target, tools)


def later_loads(triton: bool, target: Target, tools: Tools) -> list[Load]:
    """What only some kernels need, and can be loaded while there is no job."""
    families = sorted(path.parent.name for path in Path(__file__).parents[1].glob("kernels/*/family.py"))
    modules = ["hlocc.plan.composite", *(f"hlocc.kernels.{name}.family" for name in families)]
    loads: list[Load] = [functools.partial(importlib.import_module, name) for name in modules]
    if not triton:
        from hlocc.toolchain import device_libraries

        loads.append(functools.partial(device_libraries.extract_common, target, tools))
    return loads


def rehearse(triton: bool, target: Target, tools: Tools) -> None:
    """Compiles a sample. A new worker's first job would otherwise fault on thousands of pages."""
    from hlocc.toolchain import samples

    if triton:
        build_variant(samples.SoftmaxProduct(), "sample", Setting(target, tools))
    else:
        build_kernel(samples.RowSums(), "sample", Setting(target, tools))


def build_kernel(spec: "KernelSpec", name: str, setting: Setting) -> CompiledKernel | TritonLaunch:
    from hlocc.dsl.source import LlvmSource

    source = spec.emit(name, setting.target)
    if isinstance(source, LlvmSource):
        from hlocc.toolchain.llvm_backend import compile_llvm

        return compile_llvm(source, name, setting)
    from hlocc.toolchain.triton_backend import launch_of

    return launch_of(source)


def build_cpu_kernels(specs: Mapping[str, "KernelSpec"], setting: Setting) -> list[CompiledKernel]:
    """As `build_kernel` for each name and spec, in less time."""
    from hlocc.dsl.source import LlvmSource
    from hlocc.toolchain.llvm_backend import compile_together

    sources = {name: spec.emit(name, setting.target) for name, spec in specs.items()}
    return compile_together(cast(dict[str, LlvmSource], sources), setting)


def build_variant(spec: "KernelSpec", name: str, setting: Setting) -> CompiledKernel:
    from hlocc.dsl.source import LlvmSource
    from hlocc.toolchain.triton_backend import compile_triton

    source = spec.emit(name, setting.target)
    assert not isinstance(source, LlvmSource)
    return compile_triton(source, setting)


def build_module(text: str, name: str, setting: Setting) -> CompiledKernel:
    from hlocc.dsl.source import LlvmSource
    from hlocc.toolchain.llvm_backend import compile_llvm

    return compile_llvm(LlvmSource(text, (1, 1, 1)), name, setting)
