"""DLPack for a program's arguments and results."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from hlocc.ir import DType, Shape, dtypes

DEVICE_TYPES = {"cpu": 1, "nvidia": 2, "amd": 10}  # DLDeviceType
NO_SYNCHRONIZATION = -1  # as a stream

_TYPE_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "pred": 6}  # DLDataTypeCode
_OTHER_FLOATS = "f8e3m4 f8e4m3 f8e4m3b11fnuz f8e4m3fn f8e4m3fnuz f8e5m2 f8e5m2fnuz f8e8m0fnu".split()
_FLOAT_CODES = {"bf16": 4} | {name: code for code, name in enumerate(_OTHER_FLOATS, 7)}
_CODES = {
    dtype: (_FLOAT_CODES.get(dtype.name, _TYPE_CODES[dtype.kind]), 8 * dtype.itemsize)
    for dtype in dtypes.ELEMENT_TYPES
    if dtype.bits >= 8 or dtype is dtypes.PRED
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_VERSIONED_HEADER_BYTES = 32  # what DLManagedTensorVersioned has before its DLTensor

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule: Any) -> _Tensor:
    name = _capsule_name(capsule)
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _Tensor.from_address(_capsule_pointer(capsule, name) + header)


def export(memory: np.ndarray, shape: Shape, place: tuple[int, int], max_version: Any) -> Any:
    """A capsule for bytes that `memory` keeps alive, and that need not be readable on the host.

    NumPy makes the capsule and its deleter, for a type that it knows. The true type and device are then filled in.
    """
    if shape.dtype not in _CODES:
        raise BufferError(f"DLPack cannot describe {shape.dtype} with one byte for each element")
    stand_in = shape.dtype.numpy if shape.dtype.is_complex else f"u{shape.dtype.itemsize}"
    keywords = {"max_version": max_version} if max_version else {}
    capsule = memory.view(stand_in).reshape(shape.dims).__dlpack__(**keywords)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = place
    tensor.type_code, tensor.type_bits = _CODES[shape.dtype]
    return capsule


class Borrowed(NamedTuple):
    """Another library's tensor. Dropping `capsule` gives it back."""

    capsule: Any
    address: int
    dtype: DType
    dims: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements, or None if it is row-major


def borrow(source: Any, stream: int | None) -> Borrowed:
    """The producer makes `stream` wait until the tensor is ready."""
    capsule = source.__dlpack__(stream=stream)
    tensor = _tensor_in(capsule)
    dtype = _DTYPES.get((tensor.type_code, tensor.type_bits))
    if dtype is None or tensor.lanes != 1:
        raise BufferError(
            f"hlocc has no type for DLPack's code {tensor.type_code} of {tensor.type_bits} bits"
        )
    dims = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else ()
    dense = np.cumprod((1, *dims[:0:-1]))[::-1]
    is_row_major = 0 in dims or all(size == 1 or own == step for size, own, step in zip(dims, strides, dense))
    return Borrowed(capsule, tensor.data + tensor.byte_offset, dtype, dims, None if is_row_major else strides)
