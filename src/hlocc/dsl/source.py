"""What an emitter hands to the toolchain.

Every kernel takes pointers alone: its step's reads, then its writes, each aligned to 16 bytes or more.
A GPU kernel takes them as parameters. A CPU kernel is `void name(ptr arguments, i64 begin, i64 end, i64 threads)`:
it runs tasks `begin` to `end` of `grid[0]`, and so many threads run disjoint ranges at once.
"""

from typing import Any, NamedTuple

from hlocc.program.kernel import TensorMap


class LlvmSource(NamedTuple):
    text: str  # a whole module without a triple. Its one external function is the kernel
    grid: tuple[int, int, int]
    block: int = 1
    library_functions: tuple[str, ...] = ()  # of ocml or libdevice
    is_cooperative: bool = False  # its blocks wait for each other
    is_plain: bool = False  # see `KernelBuilder.is_plain`
    dynamic_lds_bytes: int = 0
    tensor_maps: tuple[TensorMap, ...] = ()  # parameters that follow the pointers
    needs_strength_reduction: bool = True  # see `KernelBuilder`


class Descriptor(NamedTuple):
    """A parameter through which the bulk copy engine reads or writes one of a kernel's arrays."""

    type: str  # as Triton names it
    tensor: TensorMap


class TritonSource(NamedTuple):
    """The parameters of `function` are the pointers, then the scalars, the descriptors and the constants."""

    function: Any  # a triton.jit function
    pointer_types: tuple[str, ...]  # as Triton names them, such as "*bf16"
    scalars: tuple[int | float, ...]  # i32, i64 or fp32. Multiples of 16 get an alignment hint
    constants: dict[str, Any]
    grid: tuple[int, int, int]
    warps: int
    stages: int
    backend_options: tuple[tuple[str, Any], ...] = ()
    uses_buffers: bool = False  # a promise that every access is within 2 GiB after its pointer
    descriptors: tuple[Descriptor, ...] = ()
    is_plain: bool = False  # it runs as fast on an NVIDIA GPU without LLVM's optimizer


class TritonIrSource(NamedTuple):
    """A module of Triton IR, whose source locations become the binary's line table."""

    text: str
    symbol: str  # of its one public function, which takes the pointers
    grid: tuple[int, int, int]
    warps: int
    stages: int
    backend_options: tuple[tuple[str, Any], ...] = ()
