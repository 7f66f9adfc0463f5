"""Kernels whose warps have different roles, for Hopper. They are written in Gluon, Triton's explicit dialect.

Such a template has `gl`, `mbarrier`, `warpgroup_mma` and `warpgroup_mma_wait` beside `tl`, so the hooks that make
elementwise code serve it too. Three functions were renamed between releases of Triton, and go by the names
`bulk_load`, `barrier` and `reinterpret`.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from hlocc.dsl.triton.formats import NAMES
from hlocc.dsl.triton.template import Code, define, function_text
from hlocc.ir import DType

MAX_SWIZZLE_BYTES = 128
WARPGROUP = 4  # the warps that issue a matrix instruction together
_VECTOR_BYTES, _WARP_SIZE, _MMA_DEPTH_BYTES = 16, 32, 32


class Role(NamedTuple):
    """What some of a block's warps do."""

    name: str
    statements: Sequence[str]
    warps: int
    registers: int = 0  # of each thread. The first role gets those that the others leave


def specialized_kernel(
    name: str, parameters: Iterable[str], prologue: Code, shared: Iterable[str], roles: Sequence[Role]
) -> object:
    """A kernel whose roles run at once after the prologue. All see the parameters and the `shared` variables."""
    parameters = list(parameters)
    seen = [*parameters, *shared]
    calls = ", ".join(f"({role.name}, ({', '.join(seen)}))" for role in roles)
    warps, registers = [role.warps for role in roles[1:]], [role.registers for role in roles[1:]]
    entry = [*prologue.lines, f"gl.warp_specialize([{calls}], {warps}, {registers})"]
    texts = [function_text(role.name, seen, role.statements) for role in roles]
    return _jit(
        (*(role.name for role in roles), name), "".join([*texts, function_text(name, parameters, entry)])
    )


def swizzle_bytes(row_length: int, itemsize: int) -> int:
    """The width of the strips in which a tile with rows of this length lies in LDS."""
    return min(MAX_SWIZZLE_BYTES, row_length * itemsize)


def operand_layout(dims: Sequence[int], itemsize: int) -> str:
    """How a tile lies in LDS for the copy engine and the matrix unit."""
    return f"NVMMASharedLayout({swizzle_bytes(dims[-1], itemsize)}, {8 * itemsize}, {len(dims)})"


def descriptor_type(dtype: DType, dims: Sequence[int]) -> str:
    """The type, in a signature, of a tensor map that copies tiles of these sizes."""
    return f"tensordesc<{NAMES[dtype][0]}{list(dims)},{operand_layout(dims, dtype.itemsize)}>"


def sums_layout(warps: int, columns: int, itemsize: int) -> str:
    """How the matrix unit spreads sums over registers, for instructions of this width and operands of this size."""
    return f"gl.NVMMADistributedLayout([3, 0], [{warps}, 1], [16, {columns}, {_MMA_DEPTH_BYTES // itemsize}])"


def _ordered(across: int, along: int, contiguous_axis: int) -> list[int]:
    return [across, along] if contiguous_axis == 1 else [along, across]


def staging_layout(line_length: int, itemsize: int, contiguous_axis: int) -> str:
    """Lines of a matrix one after another in LDS, swizzled so that neither rows nor columns meet in a bank."""
    swizzle = swizzle_bytes(line_length, itemsize)
    phases = f"{MAX_SWIZZLE_BYTES // swizzle}, {swizzle // _VECTOR_BYTES}"
    return (
        f"gl.SwizzledSharedLayout({_VECTOR_BYTES // itemsize}, {phases}, {_ordered(1, 0, contiguous_axis)})"
    )


def coalesced_layout(line_length: int, vector: int, warps: int, contiguous_axis: int) -> str:
    """Each thread has `vector` neighbours in memory, and each warp whole lines."""
    lanes = min(_WARP_SIZE, line_length // vector)
    sizes = ((1, vector), (_WARP_SIZE // lanes, lanes), (warps, 1), (1, 0))
    return f"gl.BlockedLayout({', '.join(str(_ordered(*pair, contiguous_axis)) for pair in sizes)})"


@lru_cache(maxsize=256)
def _jit(names: tuple[str, ...], text: str) -> object:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper

    def either(owner: object, name: str, older: str) -> object:
        return getattr(owner, name if hasattr(owner, name) else older)

    scope = define(
        text,
        gl=gl,
        full=gl.full,
        NVMMASharedLayout=gl.NVMMASharedLayout,
        mbarrier=hopper.mbarrier,
        warpgroup_mma=hopper.warpgroup_mma,
        warpgroup_mma_wait=hopper.warpgroup_mma_wait,
        bulk_load=either(hopper.tma, "async_load", "async_copy_global_to_shared"),
        barrier=either(gl, "barrier", "thread_barrier"),
        reinterpret=either(gl.shared_memory_descriptor, "reinterpret", "_reinterpret"),
    )
    scope.update({name: gluon.jit(scope[name]) for name in names})
    return scope[names[-1]]
