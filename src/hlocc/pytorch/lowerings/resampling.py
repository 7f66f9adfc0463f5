"""Resizing images with antialiasing. PyTorch decomposes the other kinds of interpolation itself."""

from collections.abc import Sequence

import numpy as np

from hlocc.errors import UnsupportedError
from hlocc.ir import array, dtypes
from hlocc.ir.array import Array, where
from hlocc.pytorch.lowerings.table import Call, lowers, widened


def _triangle(x: np.ndarray) -> np.ndarray:
    return np.maximum(1 - x, 0)


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys's filter, with a slope of -1/2 at 1."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))


def _filter_matrix(
    call: Call, inputs: int, outputs: int, align_corners: bool, factor: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each output's weight for each input, and whether it reads that input at all."""
    shape, radius = (_cubic, 2) if "bicubic" in call.node.packet else (_triangle, 1)
    if align_corners:
        step = (inputs - 1) / (outputs - 1) if outputs > 1 else 0
    else:
        step = 1 / factor if factor else inputs / outputs
    centres, places, width = step * (np.arange(outputs)[:, None] + 0.5), np.arange(inputs), max(step, 1)
    first, end = (np.floor(centres + side * radius * width + 0.5) for side in (-1, 1))
    is_read = (first <= places) & (places < end)
    weights = shape(abs(places + 0.5 - centres) / width) * is_read
    totals = weights.sum(1, keepdims=True)
    return weights / np.where(totals == 0, 1, totals), is_read


def _filtered(x: Array, axis: int, weights: np.ndarray, is_read: np.ndarray) -> Array:
    """The product with a band matrix. A NaN spreads no further than the band."""
    taps = np.argsort(~is_read, 1, kind="stable")[:, : max(is_read.sum(1).max(), 1)]
    near = x.take(array.constant(taps, dtypes.S32), axis)
    factors, counts = (
        array.constant(np.take_along_axis(matrix, taps, 1), dtype).broadcast(near.dims, [axis, axis + 1])
        for matrix, dtype in ((weights, x.dtype), (is_read, dtypes.PRED))
    )
    return where(counts, near * factors, 0).sum(axis + 1)


@lowers("_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def resize(
    call: Call,
    x: Array,
    sizes: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Array:
    if not x.dtype.is_float:
        raise UnsupportedError("it rounds to integers between the two axes")
    x = widened(x)
    for axis, factor in (3, scales_w), (2, scales_h):
        if x.dims[axis] != sizes[axis - 2] or not call.is_on_cpu:
            x = _filtered(
                x, axis, *_filter_matrix(call, x.dims[axis], sizes[axis - 2], align_corners, factor)
            )
    return x


@lowers("_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward")
def resize_backward(
    call: Call,
    gradient: Array,
    sizes: Sequence[int],
    input_dims: Sequence[int],
    align_corners: bool,
    scales_h: float | None = None,
    scales_w: float | None = None,
) -> Array:
    gradient = widened(gradient)
    for axis, factor in (2, scales_h), (3, scales_w):
        weights, is_read = _filter_matrix(call, input_dims[axis], sizes[axis - 2], align_corners, factor)
        gradient = _filtered(gradient, axis, weights.T, is_read.T)
    return gradient
