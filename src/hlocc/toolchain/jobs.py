"""What a worker does. The user's process imports this only to name the functions, so they import the compilers."""

import contextlib
import importlib
import os
from typing import Any, NamedTuple

from hlocc.codegen.emit import emit
from hlocc.program.kernel import CompiledKernel
from hlocc.targets import Target
from hlocc.toolchain.tools import Tools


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


def preload(triton: bool, target: Target, tools: Tools) -> None:
    """Runs before any worker is forked. What fails here fails again in the job that needs it, and is told."""
    with contextlib.suppress(Exception):
        if triton:
            importlib.import_module("hlocc.toolchain.triton_backend").preload(target)
        else:
            importlib.import_module("hlocc.fusion.emit")
            importlib.import_module("hlocc.toolchain.llvm_backend").preload(target, tools)


def build_kernel(description: Any, name: str, setting: Setting) -> CompiledKernel | TritonLaunch:
    from hlocc.dsl.source import LlvmSource

    source = emit(description, name, setting.target)
    if isinstance(source, LlvmSource):
        from hlocc.toolchain.llvm_backend import compile_llvm

        return compile_llvm(source, name, setting)
    from hlocc.toolchain.triton_backend import launch_of

    return launch_of(source)


def build_variant(description: Any, name: str, setting: Setting) -> CompiledKernel:
    from hlocc.toolchain.triton_backend import compile_triton

    return compile_triton(emit(description, name, setting.target), setting)


def build_module(text: str, name: str, setting: Setting) -> CompiledKernel:
    from hlocc.dsl.source import LlvmSource
    from hlocc.toolchain.llvm_backend import compile_llvm

    return compile_llvm(LlvmSource(text, (1, 1, 1)), name, setting)
