"""Eigendecompositions and SVDs on the CPU, by the LAPACK that comes with NumPy.

These are the ufuncs behind `numpy.linalg`. They loop over a batch in C, compute f32 in f32 as the public functions do
not, and give NaN for a matrix on which LAPACK fails.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg

from hlocc.ir import Shape, dtypes
from hlocc.runtime.device import Device
from hlocc.runtime.libraries import Run

ROUTINES = ("eigh_lo", "svd", "svd_s", "svd_f")


def _array_at(address: int, shape: Shape) -> np.ndarray:
    memory = (ctypes.c_char * shape.nbytes).from_address(address)
    return np.frombuffer(memory, shape.dtype.numpy).reshape(shape.dims)


def prepare(config: dict[str, Any], device: Device) -> Run:
    """`arrays` has the type and sizes of the matrices, and then of the routine's results."""
    routine = getattr(_umath_linalg, ROUTINES[ROUTINES.index(config["routine"])])
    shapes = [Shape(dtypes.by_name(name), tuple(dims)) for name, dims in config["arrays"]]

    def run(pointers: Sequence[int], stream: int) -> None:
        with np.errstate(all="ignore"):
            routine(*map(_array_at, pointers, shapes))

    return run
