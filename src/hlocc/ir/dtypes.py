"""Element types, named as in HLO."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """There is one instance per type, so compare with `is`."""

    name: str
    kind: str  # pred, signed, unsigned, float, complex, token or tuple
    bits: int
    numpy_name: str

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(self._library, self.numpy_name))

    @property
    def finfo(self) -> Any:
        """The limits of a float, as `np.finfo` gives them."""
        return self._library.finfo(self.numpy)

    @property
    def _library(self) -> ModuleType:
        """ml_dtypes is imported for the first type that needs it, since beside NumPy 2.4 that takes up to a second."""
        return importlib.import_module("ml_dtypes") if self.is_narrow or self.name == "bf16" else np

    @cached_property
    def itemsize(self) -> int:
        """Bytes in memory. Types narrower than a byte take a whole one, as in NumPy."""
        return (self.bits + 7) // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @cached_property
    def is_narrow(self) -> bool:
        """Whether it is a float of at most 8 bits or a sub-byte integer, which kernels only move."""
        return (self.is_float and self.bits <= 8) or (self.is_integer and self.bits < 8)

    @property
    def integer_range(self) -> tuple[int, int]:
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return by_name, (self.name,)


BY_NAME: dict[str, DType] = {}


def _define(name: str, kind: str, bits: int, numpy_name: str) -> DType:
    BY_NAME[name] = DType(name, kind, bits, numpy_name)
    return BY_NAME[name]


PRED = _define("pred", "pred", 1, "bool")
S2 = _define("s2", "signed", 2, "int2")
S4 = _define("s4", "signed", 4, "int4")
S8 = _define("s8", "signed", 8, "int8")
S16 = _define("s16", "signed", 16, "int16")
S32 = _define("s32", "signed", 32, "int32")
S64 = _define("s64", "signed", 64, "int64")
U2 = _define("u2", "unsigned", 2, "uint2")
U4 = _define("u4", "unsigned", 4, "uint4")
U8 = _define("u8", "unsigned", 8, "uint8")
U16 = _define("u16", "unsigned", 16, "uint16")
U32 = _define("u32", "unsigned", 32, "uint32")
U64 = _define("u64", "unsigned", 64, "uint64")
F4E2M1FN = _define("f4e2m1fn", "float", 4, "float4_e2m1fn")
F6E2M3FN = _define("f6e2m3fn", "float", 6, "float6_e2m3fn")
F6E3M2FN = _define("f6e3m2fn", "float", 6, "float6_e3m2fn")
F8E3M4 = _define("f8e3m4", "float", 8, "float8_e3m4")
F8E4M3 = _define("f8e4m3", "float", 8, "float8_e4m3")
F8E4M3FN = _define("f8e4m3fn", "float", 8, "float8_e4m3fn")
F8E4M3FNUZ = _define("f8e4m3fnuz", "float", 8, "float8_e4m3fnuz")
F8E4M3B11FNUZ = _define("f8e4m3b11fnuz", "float", 8, "float8_e4m3b11fnuz")
F8E5M2 = _define("f8e5m2", "float", 8, "float8_e5m2")
F8E5M2FNUZ = _define("f8e5m2fnuz", "float", 8, "float8_e5m2fnuz")
F8E8M0FNU = _define("f8e8m0fnu", "float", 8, "float8_e8m0fnu")
BF16 = _define("bf16", "float", 16, "bfloat16")
F16 = _define("f16", "float", 16, "float16")
F32 = _define("f32", "float", 32, "float32")
F64 = _define("f64", "float", 64, "float64")
C64 = _define("c64", "complex", 64, "complex64")
C128 = _define("c128", "complex", 128, "complex128")
ELEMENT_TYPES = tuple(BY_NAME.values())
TOKEN = _define("token", "token", 0, "bool")
TUPLE = DType("tuple", "tuple", 0, "object_")
BY_NAME["tuple"] = TUPLE


@cache
def _of_numpy(numpy: np.dtype[Any]) -> DType:
    for dtype in ELEMENT_TYPES:
        if dtype.numpy_name == numpy.name and dtype.numpy == numpy:
            return dtype
    raise KeyError(numpy)


class _ByNumpy(Mapping[np.dtype[Any], DType]):
    def __getitem__(self, numpy: np.dtype[Any]) -> DType:
        return _of_numpy(numpy)

    def __iter__(self) -> Iterator[np.dtype[Any]]:
        return (dtype.numpy for dtype in ELEMENT_TYPES)

    def __len__(self) -> int:
        return len(ELEMENT_TYPES)


BY_NUMPY = _ByNumpy()


def by_name(name: str) -> DType:
    return BY_NAME[name]


def unsigned(bits: int) -> DType:
    return BY_NAME[f"u{bits}"]


def signed(bits: int) -> DType:
    return BY_NAME[f"s{bits}"]


def real_part(dtype: DType) -> DType:
    return {C64: F32, C128: F64}.get(dtype, dtype)
