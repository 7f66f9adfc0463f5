"""The core of a matrix product on the CPU, as in BLIS: a microkernel, and the loads of what it reads.

Matrix products and convolutions share it. Both read their sizes from a table, so that one binary serves all shapes.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

from hlocc.dsl import KernelBuilder, Ref, Value, Variables, fma, register_type, rounded, select
from hlocc.dsl.ref import Indices
from hlocc.dsl.x86 import AMX_LANES, AMX_ROWS, Amx, Tmm
from hlocc.intmath import next_power_of_two
from hlocc.ir import DType
from hlocc.ir.dtypes import F8E5M2, F16, F32, S16, U16
from hlocc.targets import Target

TILE_ROWS, AMX_TILE_ROWS = 6, 2 * AMX_ROWS
_MAX_UNROLLED_SUMS = 12  # beside more, the loop's own instructions cost nothing

MultiplyAdd = Callable[[Value, Value, Value], Value]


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

    def narrowed(self, columns: int) -> "Tile":
        """The narrowest of a power of two of vectors, up to this one, that holds so many columns."""
        return self._replace(columns=min(max(next_power_of_two(columns), self.lanes), self.columns))

    @property
    def places(self) -> list[tuple[int, int]]:
        """The row and first column of each vector."""
        return [(i, j) for i in range(TILE_ROWS) for j in range(0, self.columns, self.lanes)]


def bf16_speedup(target: Target) -> int:
    """About how many times as fast as in f32 a CPU multiplies in bf16."""
    if "+amx-bf16" in target.features:
        return 5
    # Only AMD's CPUs have SSE4a. On Intel's, the vector instruction for bf16 is half as fast as that for f32.
    return 2 if "+avx512bf16" in target.features and "+sse4a" in target.features else 1


def thread_share(k: KernelBuilder, tasks: int, blocks: Value) -> tuple[Value, Value]:
    """The range of blocks that this call computes. The number of tasks is fixed, since it is part of the binary.

    A thread that is alone takes them all, so the same binary serves for a spec that `is_serial`.
    """
    begin, end = k.task_range(tasks)
    end = select(k.task_threads == 1, tasks, end)
    return (begin * blocks + (tasks - 1)) // tasks, (end * blocks + (tasks - 1)) // tasks


def microkernel(
    k: KernelBuilder,
    tile: Tile,
    rows: Sequence[Ref],
    panel: Ref,
    depth: Value,
    sums: Variables,
    multiply_add: MultiplyAdd = fma,
) -> None:
    """Adds to the sums the product of TILE_ROWS rows of the left factor with a panel of the right."""
    panel = panel.strided(tile.columns, 1).vectors(tile.lanes).with_reused_loads()

    def add_outer_product(term: Value) -> None:
        right = {j: panel[term, j] for j in range(0, tile.columns, tile.lanes)}
        sums.values = [
            multiply_add(rows[i].with_reused_loads()[term].splat(tile.lanes), right[j], total)
            for (i, j), total in zip(tile.places, sums.values)
        ]

    paired = depth.like(0)
    if len(tile.places) <= _MAX_UNROLLED_SUMS:
        with k.range(0, paired := depth & -2, 2) as term:
            add_outer_product(term)
            add_outer_product(term + 1)
    with k.range(paired, depth) as term:
        add_outer_product(term)


def amx_microkernel(
    k: KernelBuilder,
    types: tuple[DType, DType],
    left: Ref,
    panel: Ref,
    depth: Value,
    c: Ref,
    *,
    adds: Value,
    is_streamed: bool = False,
) -> None:
    """Stores in `c`, or adds to it, the product of AMX_TILE_ROWS rows with a panel one or two registers wide.

    Up to four registers hold the sums, and two each of the factors. `depth` is a whole number of registers, in words.
    """
    width = panel.strides[0]
    assert isinstance(width, int)
    amx, quarters = Amx(k), list(zip(product(range(2), range(width // AMX_LANES)), Tmm))
    lefts, rights = (Tmm.TMM4, Tmm.TMM5), (Tmm.TMM6, Tmm.TMM7)
    places = {sums: c.at(i * AMX_ROWS, j * AMX_LANES) for (i, j), sums in quarters}
    with k.when(adds):
        for sums, place in places.items():
            amx.load(sums, place)
    with k.when(~adds):
        for sums in places:
            amx.zero(sums)
    with k.range(0, depth, AMX_LANES) as word:
        # A register is loaded just before its first use, since the load must wait for the last.
        for (i, j), sums in quarters:
            if j == 0:
                amx.load(lefts[i], left.at(i * AMX_ROWS, word))
            if i == 0:
                amx.load(rights[j], panel.at(word, j * AMX_LANES), is_streamed=is_streamed)
            amx.multiply(sums, lefts[i], rights[j], types)
    for sums, place in places.items():
        amx.store(sums, place)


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
