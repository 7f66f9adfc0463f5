"""Kernel specs with which tests can hand the toolchain any source."""

import functools
import os
import time
from dataclasses import dataclass
from pathlib import Path

from hlocc.dsl.source import LlvmSource, TritonSource
from hlocc.plan.spec import TritonKernel
from hlocc.toolchain.binaries import job_folder


@dataclass(frozen=True)
class Text:
    body: str
    declarations: str = ""
    library_functions: tuple[str, ...] = ()
    backend, is_serial = "llvm", False

    def emit(self, name, target):
        convention = {"amd": "protected amdgpu_kernel", "nvidia": "ptx_kernel", "cpu": ""}[target.vendor]
        text = (
            f"{self.declarations}\ndefine {convention} void @{name}(PTR %out) {{\n{self.body}\nret void\n}}"
        )
        pointer = "ptr addrspace(1)" if target.is_gpu else "ptr"
        return LlvmSource(text.replace("PTR", pointer), (1, 1, 1), 64, self.library_functions)


@dataclass(frozen=True)
class Product(TritonKernel):
    size: int
    tile: int = 32

    def emit(self, name, target):
        pointers, grid = ("*fp16", "*fp16", "*fp32"), (self.size // self.tile, 1, 1)
        return TritonSource(_product(), pointers, (self.size,), {"TILE": self.tile}, grid, 4, 1)


@dataclass(frozen=True)
class Gated:
    """Its emitter adds its process id to the file `log`, then waits until the file `gate` exists."""

    log: str
    gate: str
    value: int = 0
    backend, is_serial = "llvm", False

    def emit(self, name, target):
        job_folder()
        with open(self.log, "a") as log:
            print(os.getpid(), self.value, file=log)
        while not Path(self.gate).exists():
            time.sleep(0.01)
        return store(self.value).emit(name, target)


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
