"""Sorts, all stable. Short rows are sorted whole in fast memory. Long rows get a radix sort if the
comparator orders by keys, and otherwise sorted tiles that are then merged in pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from hlocc.errors import UnsupportedError
from hlocc.ir import DType, Instruction
from hlocc.kernels.rows import Launches, Rows, types_of
from hlocc.kernels.sort.keys import Key, keys_of
from hlocc.kernels.sort.radix_steps import add_radix_sort
from hlocc.loops.elements import scalar_function
from hlocc.loops.scalar import Function, reachable
from hlocc.passes.context import Context
from hlocc.plan.steps import Step, Tensor

_LONGEST_TILE = 2048
_TILE_BYTES = 32 << 10
_SHORTEST_CPU_RADIX_SORT = 256
_LONGEST_ROW = 1 << 30


@dataclass(frozen=True)
class TileSort:
    """Reads the operands, and writes them with each `tile` elements of a row sorted."""

    rows: Rows
    tile: int  # a power of two
    types: tuple[DType, ...]
    order: tuple[Key, ...] | Function


@dataclass(frozen=True)
class Merge:
    """Reads the operands and the length of their sorted runs, and writes runs of twice that length."""

    rows: Rows
    span: int  # the results of one thread or task; it divides the length of a run
    types: tuple[DType, ...]
    comparator: Function


def compared_operands(comparator: Function) -> list[int]:
    nodes = [comparator.nodes[number] for number in reachable(comparator.nodes, list(comparator.results))]
    return sorted({node.attr // 2 for node in nodes if node.op == "argument"})


def require_countable(inst: Instruction, rows: Rows) -> None:
    if rows.length > _LONGEST_ROW:
        raise UnsupportedError(
            f"{inst.location}: {inst.opcode} takes at most {_LONGEST_ROW} elements along its dimension, "
            f"not {rows.length}"
        )


def sort_steps(
    inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context
) -> list[Step]:
    launches = Launches(inst, context.target)
    rows = Rows.along(inst.operands[0].dims, inst.attrs["dimension"])
    require_countable(inst, rows)
    comparator = scalar_function(inst.attrs["to_apply"])
    if keys := keys_of(comparator):
        add_keyed_sort(launches, rows, keys, operands, results)
    else:
        _add_merge_sort(launches, rows, comparator, operands, results)
    return launches.steps


def add_keyed_sort(
    launches: Launches,
    rows: Rows,
    keys: tuple[Key, ...],
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    tile = _tile(rows, [key.dtype for key in keys])
    if rows.length <= tile and (launches.target.is_gpu or rows.length < _SHORTEST_CPU_RADIX_SORT):
        launches.add(TileSort(rows, tile, types_of(operands), keys), operands, results)
    else:
        add_radix_sort(launches, rows, keys, operands, results)


def _add_merge_sort(
    launches: Launches,
    rows: Rows,
    comparator: Function,
    operands: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    types = types_of(operands)
    run = _tile(rows, [types[number] for number in compared_operands(comparator)])
    merge = Merge(rows, min(8, run) if launches.target.is_gpu else run, types, comparator)

    def destination() -> Sequence[Tensor]:
        return results if run >= rows.length else launches.scratch(types, rows.size)

    operands = launches.add(TileSort(rows, run, types, comparator), operands, destination())
    while run < rows.length:
        reads = [*operands, launches.constant(run)]
        run *= 2
        operands = launches.add(merge, reads, destination())


def longest_tile(fields: Sequence[DType]) -> int:
    """A tile holds what is compared, as it is in registers, and a 16-bit position."""
    fitting = _TILE_BYTES // (2 + sum(max(dtype.itemsize, 4) for dtype in fields))
    return min(_LONGEST_TILE, 1 << max(fitting.bit_length() - 1, 1))


def _tile(rows: Rows, fields: Sequence[DType]) -> int:
    return min(longest_tile(fields), 1 << max(rows.length - 1, 1).bit_length())
