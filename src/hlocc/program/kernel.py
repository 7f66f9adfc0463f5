"""A kernel as machine code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CompiledKernel:
    name: str  # its symbol in `binary`
    binary: bytes  # an HSACO, a cubin or an object file
    grid: tuple[int, int, int]  # on the CPU, grid[0] is the number of tasks
    block: int = 1
    dynamic_lds_bytes: int = 0
    # Words that follow the pointers in the kernel's parameters, each as (struct format, value).
    scalars: tuple[tuple[str, int | float], ...] = ()
    llvm_ir: str = ""  # this and the assembly (PTX, on NVIDIA) are filled only on request
    assembly: str = ""
