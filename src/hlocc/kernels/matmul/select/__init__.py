"""Chooses how each dot runs: as a `matmul` op, or as a reduction that fuses like any other."""

from hlocc.kernels.matmul.select.lowering import dot_as_reduce
from hlocc.kernels.matmul.select.selection import select_matmuls

__all__ = ["dot_as_reduce", "select_matmuls"]
