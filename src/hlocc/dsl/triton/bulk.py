"""Tiles that the bulk copy engine loads and stores, on the chips that have one (`Target.has_bulk_copies`).

One thread asks for a whole tile, so the others spend no registers or instructions on its addresses and masks.
A kernel takes a `Descriptor` as a parameter after its scalars, and copies a tile with `descriptor.load(coordinates)`
or `descriptor.store(coordinates, tile)`.
"""

from collections.abc import Iterable, Sequence

from hlocc.dsl.source import Descriptor
from hlocc.dsl.triton.formats import NAMES
from hlocc.ir import DType
from hlocc.ir.dtypes import F32
from hlocc.program.kernel import TensorMap

_MAX_AXES, _MAX_SIZE = 5, 1 << 30  # coordinates have 32 bits, and tiles overhang
_ALIGNMENT, _MAX_SWIZZLE_BYTES = 16, 128


def can_copy(dtype: DType, offset: int, dims: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a tensor map can describe this view of an array. The offset and the strides count elements."""
    *outer, contiguous = strides
    is_aligned = all(distance * dtype.itemsize % _ALIGNMENT == 0 for distance in (offset, *outer))
    return is_aligned and contiguous == 1 and all(outer) and len(dims) <= _MAX_AXES and max(dims) <= _MAX_SIZE


def coordinates(indices: Iterable[str]) -> str:
    return f"[{', '.join(f'tl.cast({index}, tl.int32)' for index in indices)}]"


def descriptor(
    argument: int, dtype: DType, offset: int, dims: Sequence[int], strides: Sequence[int], tile: Sequence[int]
) -> Descriptor:
    """For tiles of a view of the kernel's pointer with this number, whose lines have at least 32 bytes.

    Only the matrix unit reads f32 this way, so that is rounded to TF32 on the way.
    """
    swizzle = min(_MAX_SWIZZLE_BYTES, tile[-1] * dtype.itemsize)
    tensor = TensorMap(
        argument=argument,
        offset_bytes=offset * dtype.itemsize,
        element="tf32" if dtype is F32 else dtype.name,
        dims=tuple(dims),
        stride_bytes=tuple(stride * dtype.itemsize for stride in strides[:-1]),
        box=(*tile[:-1], swizzle // dtype.itemsize),
        swizzle_bytes=swizzle,
    )
    return Descriptor(f"tensordesc<{NAMES[dtype][0]}{list(tile)}>", tensor)
