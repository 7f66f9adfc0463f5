"""Ahead-of-time output: an object file and a header that a C program links, with no Python."""

import re
from collections.abc import Callable

from hlocc import native
from hlocc.aot import entry
from hlocc.aot.header import header
from hlocc.aot.model import model_object
from hlocc.errors import UnsupportedError, UsageError
from hlocc.native.language import symbol_of
from hlocc.program import thunks as t
from hlocc.targets import parse_target
from hlocc.targets.cpu import host_architecture
from hlocc.toolchain import elf
from hlocc.toolchain.merge import merge

_BASELINES = {"x86_64": "cpu:x86-64", "aarch64": "cpu:aarch64"}


def files(program: t.Program, name: str = "model") -> dict[str, bytes]:
    """The object and the header, by file name. `name` is also the prefix of every symbol."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise UsageError(f"the name {name!r} must be a C identifier that starts with a letter")
    for thunk in t.walk(program.thunks):
        if isinstance(thunk, t.LibraryThunk):
            raise UnsupportedError(
                f"a C object holds generated kernels alone, but {t.describe(thunk.origins)} is a {thunk.name} step"
            )
    architecture = host_architecture() if program.is_gpu else program.triple.partition("-")[0]
    support = elf.read_object(native.compile_modules([entry], parse_target(_BASELINES[architecture])))
    kernels = [] if program.is_gpu else dict.fromkeys(kernel.binary for kernel in program.kernels)
    functions: list[Callable[..., object]] = [entry.create, entry.run, entry.destroy, entry.error_string]
    if program.is_gpu:
        functions.append(entry.run_on_device)
    exports = {symbol_of(function): f"{name}_{function.__name__}" for function in functions}
    if taken := set(exports.values()) & {symbol.name for symbol in support.symbols}:
        raise UsageError(f"the name {name!r} would define {min(taken)}, which belongs to the C library")
    binary = merge([model_object(program, support.machine), support, *map(elf.read_object, kernels)], exports)
    return {f"{name}.o": binary, f"{name}.h": header(program, name).encode()}
