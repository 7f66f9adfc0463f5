"""A kernel as machine code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# Among a kernel's scalars, the format of one that stands for the tensor map of this number.
TENSOR_MAP = "map"
CUDA_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle, by its bytes


class TensorMap(NamedTuple):
    """An array as NVIDIA's bulk copy engine (TMA) sees it. The host encodes it for each launch.

    The axes are in row-major order, and the last is contiguous. Elements past an edge read as zero.
    """

    argument: int  # the pointer that it lies after
    offset_bytes: int
    element: str  # a type's name in HLO, or "tf32" for f32 that is rounded to TF32 on the way
    dims: tuple[int, ...]
    stride_bytes: tuple[int, ...]  # of all axes but the last
    box: tuple[int, ...]  # what one copy takes
    swizzle_bytes: int


def decode_tensor_maps(rows: Iterable[Sequence[Any]]) -> tuple[TensorMap, ...]:
    """Restores the maps from JSON data."""
    return tuple(TensorMap._make(tuple(x) if isinstance(x, list) else x for x in row) for row in rows)


@dataclass(frozen=True)
class CompiledKernel:
    name: str  # its symbol in `binary`
    binary: bytes  # an HSACO, a cubin or an object file
    grid: tuple[int, int, int]  # on the CPU, grid[0] is the number of tasks
    block: int = 1
    dynamic_lds_bytes: int = 0
    # Words that follow the pointers in the kernel's parameters, each as (struct format, value).
    scalars: tuple[tuple[str, int | float], ...] = ()
    tensor_maps: tuple[TensorMap, ...] = ()
    llvm_ir: str = ""  # this and the assembly (PTX, on NVIDIA) are filled only on request
    assembly: str = ""
    is_cooperative: bool = False  # its blocks wait for each other, so all must be on the chip at once
