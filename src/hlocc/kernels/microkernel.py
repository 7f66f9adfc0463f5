"""The core of a matrix product on the CPU, as in BLIS: a microkernel, and the packing of what it reads.

Matrix products and convolutions share it. Both read their sizes from a table, so that one binary serves all shapes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlocc.dsl import (
    KernelBuilder,
    Ref,
    Value,
    Variables,
    fma,
    iota,
    minimum,
    register_type,
    rounded,
    select,
    transpose,
)
from hlocc.dsl.ref import Indices
from hlocc.ir import DType
from hlocc.ir.dtypes import F8E5M2, F16, F32, S16, S32, U16
from hlocc.targets import Target

TILE_ROWS = 6
PREFETCH_ROWS = 8  # the hardware does not foresee steps from one row to the next
_MAX_TRANSPOSED_SIDE = 8


class Tile(NamedTuple):
    """The sums that the microkernel holds in registers: TILE_ROWS x `columns`, in vectors of `lanes` columns."""

    dtype: DType
    columns: int
    lanes: int

    @staticmethod
    def widest(target: Target, dtype: DType) -> "Tile":
        """As many sums as leave a register for each vector of the right factor, and for one left element."""
        lanes = target.vector_bytes // dtype.itemsize
        return Tile(dtype, lanes * (4 if target.registers >= 32 else 2), lanes)

    @property
    def places(self) -> list[tuple[int, int]]:
        """The row and first column of each vector."""
        return [(i, j) for i in range(TILE_ROWS) for j in range(0, self.columns, self.lanes)]


def thread_share(k: KernelBuilder, tasks: int, blocks: Value) -> tuple[Value, Value]:
    """The range of blocks that this call computes. The number of tasks is fixed, since it is part of the binary."""
    begin, end = k.task_range(tasks)
    return begin * blocks // tasks, end * blocks // tasks


def microkernel(
    k: KernelBuilder, tile: Tile, rows: Sequence[Ref], panel: Ref, depth: Value, sums: Variables
) -> None:
    """Adds to the sums the product of TILE_ROWS rows of the left factor with a panel of the right."""
    panel = panel.strided(tile.columns, 1).vectors(tile.lanes).with_reused_loads()

    def add_outer_product(term: Value) -> None:
        right = {j: panel[term, j] for j in range(0, tile.columns, tile.lanes)}
        sums.values = [
            fma(rows[i].with_reused_loads()[term], right[j], total)
            for (i, j), total in zip(tile.places, sums.values)
        ]

    with k.range(0, depth & -2, 2) as term:
        add_outer_product(term)
        add_outer_product(term + 1)
    with k.range(depth & -2, depth) as term:
        add_outer_product(term)


def pack_panels(
    k: KernelBuilder,
    tile: Tile,
    source: Ref,
    depth: Value,
    columns: Value,
    packed: Ref,
    narrowed: DType | None = None,
) -> None:
    """Copies `depth` x `columns` of a matrix with any strides into the panels that the microkernel reads.

    The panel of column `j` is the row-major `depth` x `tile.columns` matrix at element `j * depth` of `packed`.
    Zeros fill up the last.
    """
    row_stride, column_stride = (k.constant(stride, depth.dtype) for stride in source.strides)

    def packed_column(j: Value) -> Ref:
        return packed.strided(depth, 1).at(j & -tile.columns, j % tile.columns).strided(tile.columns)

    with k.when(column_stride == 1), k.range(depth) as i:
        copy_row(k, source, i, columns, tile.columns, lambda j: packed_column(j).at(i), narrowed)

    with k.when(column_stride != 1):
        # Contiguous columns are transposed in registers, by squares. What is left goes one element at a time.
        side = min(tile.lanes, _MAX_TRANSPOSED_SIDE)
        square_rows, square_columns = depth & -side, select(row_stride == 1, columns & -side, 0)
        with k.range(0, square_columns, side) as j, k.range(0, square_rows, side) as i:
            square = source.strided(1, column_stride).at(i, j).vectors(side)
            lines = [load_as(square, (0, n), tile.dtype, narrowed) for n in range(side)]
            for n, row in enumerate(transpose(lines)):
                packed_column(j).at(i)[n] = row
        padded_columns = (columns + (tile.columns - 1)) & -tile.columns
        with k.range(depth) as i, k.range(select(i < square_rows, square_columns, 0), padded_columns) as j:
            element = load_as(source, (i, minimum(j, columns - 1)), tile.dtype, narrowed)
            packed_column(j)[i] = select(j < columns, element, 0)


def copy_row(
    k: KernelBuilder,
    source: Ref,
    i: Value,
    length: Value,
    lanes: int,
    destination: Callable[[Value], Ref],
    narrowed: DType | None = None,
) -> None:
    """Copies a contiguous row by vectors, each to the destination of its first column. Zeros fill up the last."""
    source, whole = source.strided(source.strides[0], 1).vectors(lanes), length & -lanes
    with k.range(0, whole, lanes) as j:
        source.prefetch(i + PREFETCH_ROWS, j)
        to = destination(j)
        to[0] = load_as(source, (i, j), to.dtype, narrowed)
    with k.when(whole < length):
        exists = iota(k.constant(0, S32), lanes) < (length - whole).to(S32)
        to = destination(whole)
        to[0] = widen(source.load_masked((i, whole), exists), source.dtype, to.dtype, narrowed)


def load_as(array: Ref, indices: Indices, dtype: DType, narrowed: DType | None = None) -> Value:
    """An element or a vector of a factor, in the type in which it is multiplied."""
    return widen(array[indices], array.dtype, dtype, narrowed)


def widen(value: Value, source: DType, dtype: DType, narrowed: DType | None = None) -> Value:
    """Converts what was loaded from an array of `source` to a wider type, after rounding it to `narrowed`, if given."""
    if narrowed:
        return rounded(value.to(register_type(narrowed)), narrowed).to(dtype)
    if not source.is_narrow:
        return value.to(dtype)
    if source is F8E5M2:  # the upper byte of an f16
        return (value.to(U16) << 8).bitcast(F16).to(dtype)
    # With one more bit of exponent, f8e4m3fn is the same, but for its bias and its NaN.
    number = (value.signed.to(S16) << 7 & 0xBF80).bitcast(F16).to(F32) * 256.0
    return select(value & 0x7F == 0x7F, math.nan, number).to(dtype)
