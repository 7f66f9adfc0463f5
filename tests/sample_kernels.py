"""Kernel descriptions that are their own emitter, so that tests can hand the toolchain any source."""

import functools
import os
import time
from pathlib import Path
from typing import NamedTuple

from hlocc.dsl.source import LlvmSource, TritonSource
from hlocc.toolchain.binaries import job_folder


class Text(NamedTuple):
    body: str
    declarations: str = ""
    library_functions: tuple[str, ...] = ()


class Product(NamedTuple):
    size: int
    tile: int = 32


class Gated(NamedTuple):
    """Its emitter adds its process id to the file `log`, then waits until the file `gate` exists."""

    log: str
    gate: str
    value: int = 0


def store(value):
    return Text(f"store i32 {value}, PTR %out")


def library_call(function, element="float"):
    body = f"%x = load {element}, PTR %out\n%y = call {element} @{function}({element} %x)\n"
    return Text(
        f"{body}store {element} %y, PTR %out", f"declare {element} @{function}({element})", (function,)
    )


@functools.cache
def _product():
    global tl
    import triton
    import triton.language as tl

    @triton.jit
    def product(a, b, c, size, TILE: tl.constexpr):
        cells = tl.arange(0, TILE)[:, None] * size + tl.arange(0, TILE)[None, :]
        tl.store(c + cells, tl.dot(tl.load(a + cells), tl.load(b + cells)))

    return product


def emit(description, name, target):
    if isinstance(description, Gated):
        job_folder()
        with open(description.log, "a") as log:
            print(os.getpid(), description.value, file=log)
        while not Path(description.gate).exists():
            time.sleep(0.01)
        description = store(description.value)
    if isinstance(description, Product):
        size, tile = description
        return TritonSource(
            _product(), ("*fp16", "*fp16", "*fp32"), (size,), {"TILE": tile}, (size // tile, 1, 1), 4, 1
        )
    convention = {"amd": "protected amdgpu_kernel", "nvidia": "ptx_kernel", "cpu": ""}[target.vendor]
    header = f"define {convention} void @{name}(PTR %out)"
    text = f"{description.declarations}\n{header} {{\n{description.body}\nret void\n}}"
    pointer = "ptr addrspace(1)" if target.is_gpu else "ptr"
    return LlvmSource(text.replace("PTR", pointer), (1, 1, 1), 64, description.library_functions)
