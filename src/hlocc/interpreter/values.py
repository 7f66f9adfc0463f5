"""Values, and the exact conversions between element types."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from hlocc.ir import Computation, DType, dtypes

NDArray = np.ndarray
Value = Any  # an array, or a tuple of values
Meaning = Callable[..., Value]  # takes the instruction, then its operands' values


class Apply(Protocol):
    def __call__(self, computation: Computation, arguments: Sequence[NDArray]) -> list[NDArray]:
        """Returns the flat results of a scalar computation, applied to each element of equally sized arrays."""


def dtype_of(x: NDArray) -> DType:
    return dtypes.BY_NUMPY[x.dtype]


def leaves(value: Value) -> list[NDArray]:
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple) else [value]


def one_or_tuple(arrays: Sequence[NDArray]) -> Value:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def native(x: NDArray) -> NDArray:
    """Returns the same values in a type that NumPy computes with."""
    dtype = dtype_of(x)
    if dtype.is_float and dtype.bits < 32:
        return x.astype(np.float32)
    return x.astype(np.int8 if dtype.kind == "signed" else np.uint8) if dtype.is_narrow else x


def widest(x: NDArray) -> NDArray:
    """Returns the same values in the widest type of their kind."""
    wide = {"float": np.float64, "complex": np.complex128, "unsigned": np.uint64}
    return native(x).astype(wide.get(dtype_of(x).kind, np.int64), copy=False)


def bits_of(x: NDArray) -> NDArray:
    """Returns the bit patterns of real values, as unsigned integers."""
    bits = x.view(f"u{x.dtype.itemsize}")
    width = dtype_of(x).bits
    return np.asarray(bits & np.uint8((1 << width) - 1)) if width < 8 else bits


def from_bits(bits: NDArray, dtype: DType) -> NDArray:
    bits = np.asarray(bits).astype(f"u{dtype.itemsize}", copy=False)
    if dtype.bits < 8:
        bits = np.asarray(bits & np.uint8((1 << dtype.bits) - 1))
    return bits.view(dtype.numpy)


def make_complex(real: NDArray, imag: NDArray) -> NDArray:
    """Joins two parts. Unlike `real + 1j * imag`, this keeps infinities and signed zeros."""
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return result


def convert(value: Any, dtype: DType) -> NDArray:
    """Rounds once to the nearest float, wraps integers, and saturates from float to integer."""
    x = np.asarray(value)
    if x.dtype == dtype.numpy:
        return x
    x = native(x)
    if dtype.is_complex:
        return x.astype(dtype.numpy)
    x = x.real
    if dtype is dtypes.PRED:
        return np.asarray(x != 0)
    if dtype.is_integer:
        whole = _saturated(x, dtype) if x.dtype.kind == "f" else x
        return from_bits(whole, dtype) if dtype.is_narrow else whole.astype(dtype.numpy)
    if dtype.bits < 32 and x.dtype != np.float32:
        x = _narrowed_to_odd(x.astype(np.float64))
    return x.astype(dtype.numpy)


def _saturated(x: NDArray, dtype: DType) -> NDArray:
    low, high = dtype.integer_range
    wide = np.int64 if low else np.uint64
    x = x.astype(np.float64)
    too_high = x >= float(high)  # float(high) may round up, past the range
    inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, low)).astype(wide)
    return np.where(too_high, wide(high), inside)


def _narrowed_to_odd(x: NDArray) -> NDArray:
    """Converts f64 to f32 with a sticky last bit, so that rounding again gives the nearest value."""
    near = x.astype(np.float32)
    toward_zero = np.where(np.abs(near) > np.abs(x), np.nextafter(near, np.float32(0)), near)
    inexact = (near != x) & ~np.isnan(x)
    return np.asarray(toward_zero.view(np.uint32) | inexact).view(np.float32)


def total_order_key(x: NDArray) -> NDArray:
    """Returns integers that compare as `x` does, floats in IEEE's total order."""
    dtype = dtype_of(x)
    if not dtype.is_float:
        return native(x)
    if dtype is dtypes.F8E8M0FNU:
        return bits_of(x)
    bits = bits_of(x).astype(np.int64)
    magnitude = bits & ((1 << dtype.bits - 1) - 1)
    key = np.where(bits == magnitude, magnitude, ~magnitude)
    # The one NaN of these types has the bits of -0, and sorts below everything.
    return np.where(key == -1, -(1 << dtype.bits), key) if dtype.name.endswith("fnuz") else key
