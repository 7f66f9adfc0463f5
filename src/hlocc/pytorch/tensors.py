"""How torch's strided tensors map onto the IR's row-major arrays."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from hlocc.errors import UnsupportedError
from hlocc.ir import DType, Shape, dtypes
from hlocc.ir.array import Array
from hlocc.ir.shape import inverse
from hlocc.pytorch.graph import TensorSpec

DTYPES = {
    dtype: ours
    for ours in dtypes.ELEMENT_TYPES
    if ours.bits >= 8 or ours is dtypes.PRED
    if (dtype := getattr(torch, ours.numpy_name, None))
}
TORCH_DTYPES = {ours: dtype for dtype, ours in DTYPES.items()}


def element_type(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise UnsupportedError(f"hlocc has no type for {dtype}")
    return DTYPES[dtype]


def shape_of(spec: TensorSpec) -> Shape:
    return Shape(element_type(spec.dtype), spec.dims)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """The tensor's values, also for types that `Tensor.numpy` refuses, such as bfloat16."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return data.view(element_type(tensor.dtype).numpy).reshape(tensor.shape)


def memory_order(spec: TensorSpec) -> list[int]:
    """The axes from the slowest to the fastest. Those of size one stay where they are."""
    moving = iter(
        sorted((a for a, size in enumerate(spec.dims) if size != 1), key=lambda a: -spec.strides[a])
    )
    return [axis if size == 1 else next(moving) for axis, size in enumerate(spec.dims)]


def dense_strides(spec: TensorSpec) -> tuple[int, ...]:
    """The strides of a tensor without gaps or repeats whose axes are in the same order."""
    order, strides = memory_order(spec), list(spec.strides)
    for place, axis in enumerate(order):
        if spec.dims[axis] != 1 and spec.size:
            strides[axis] = prod(spec.dims[faster] for faster in order[place + 1 :])
    return tuple(strides)


def is_dense(spec: TensorSpec) -> bool:
    return dense_strides(spec) == spec.strides


def as_stored(x: Array, spec: TensorSpec) -> Array:
    """The row-major array whose bytes are those of a dense tensor with the values `x`."""
    return x.transpose(memory_order(spec))


def from_stored(stored: Array, spec: TensorSpec) -> Array:
    order = memory_order(spec)
    return stored.reshape([spec.dims[axis] for axis in order]).transpose(inverse(order))


class Window(NamedTuple):
    """A strided tensor as a slice of a row-major block, which starts `lead` elements before it."""

    block: tuple[int, ...]
    starts: tuple[int, ...]
    axes: tuple[int, ...]  # the tensor's axis for each of the block's but the last, which a step leaves
    lead: int

    def read(self, block: Array, dims: Sequence[int]) -> Array:
        sizes = [*(dims[axis] for axis in self.axes), 1]
        inside = block.reshape(self.block)[tuple(slice(at, at + n) for at, n in zip(self.starts, sizes))]
        return inside.reshape(sizes[:-1]).transpose(inverse(self.axes)).broadcast(dims, sorted(self.axes))


def window_of(spec: TensorSpec) -> Window | None:
    """None if the strides do not nest, as with overlapping windows."""
    axes = [axis for axis in memory_order(spec) if spec.dims[axis] != 1 and spec.strides[axis]]
    sizes, strides = [*(spec.dims[a] for a in axes), 1], [*(spec.strides[a] for a in axes), 1]
    block, starts = [sizes[0]], [0]
    for outer, stride, size in zip(strides, strides[1:], sizes[1:]):
        if outer % stride or outer < stride * size:
            return None
        block.append(outer // stride)
        starts.append(min(spec.offset % outer // stride, block[-1] - size))
    lead = sum(start * stride for start, stride in zip(starts, strides))
    return Window(tuple(block), tuple(starts), tuple(axes), lead)


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    """Unlike `Tensor.copy_`, it takes a target with strides of zero."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(source.detach()[once])


def restrided(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    copy_into(copy, tensor)
    return copy


def with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The tensor itself if its elements already lie at these strides, else a copy."""
    differs = any(
        size > 1 and own != wanted for size, own, wanted in zip(tensor.shape, tensor.stride(), strides)
    )
    return restrided(tensor, strides) if differs else tensor
