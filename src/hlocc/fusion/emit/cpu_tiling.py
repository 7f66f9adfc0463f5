"""The tuning of fused CPU kernels: the lanes of a vector, the size of a task, and what waits on the stack."""

from collections.abc import Collection
from math import prod
from statistics import median_low

from hlocc.fusion.emit.access import (
    Transposition,
    element_cost,
    line_length,
    longest_chain,
    pads_last_row,
    plain_stretches,
    varying_nodes,
    with_rows,
)
from hlocc.fusion.emit.reductions import Phases
from hlocc.fusion.kernel import COLUMN, ROW, FusedKernel
from hlocc.intmath import ceil_div, next_power_of_two, round_up
from hlocc.ir import dtypes
from hlocc.loops.scalar import Node, dependents, reachable
from hlocc.passes.op_costs import op_cost
from hlocc.targets import Target

TASK_COST = 1 << 17  # scalar operations that are worth handing to another thread
MIN_LINE = 4  # columns
MAX_TILE = 64, 256  # of a transpose
_MAX_CACHED_COLUMNS = 2048  # whose running sums stay in the first-level cache
_MAX_KEPT_ROW = 1 << 15
_MAX_KEPT_VALUES = 2
_MAX_RECOMPUTED_COST = 4
_MIN_ROWS_TO_HOIST = 16
_MAX_HOISTED = 8
_MIN_PEELED = 1 << 14  # points of a kernel that is worth more code
_MAX_LIGHT_NODES = 40
_MAX_CHAIN_NODES = 200


class NestTiling:
    """A task is a block of rows and of vectors of one batch. A dimension that is reduced is not divided.

    A row that is reduced may span several dimensions of its operands. It is then walked in lines of the last.
    """

    def __init__(self, kernel: FusedKernel, parts: Phases, target: Target) -> None:
        batches, rows, columns = kernel.domain
        self.length = line_length(kernel, 2 * MIN_LINE) if parts.row_passes else columns
        self.lines = columns // self.length
        lanes = _vector_lanes(with_rows(kernel, self.length) if self.lines > 1 else kernel, target)
        self.lanes = lanes = min(lanes, self.length)
        self.vectors, self.leftover = divmod(self.length, lanes)
        self.pitch = next_power_of_two(lanes)  # of vectors on the stack
        is_ordered = any(store.atomic for store in kernel.stores)  # updates may collide
        may_peel = prod(kernel.domain) >= _MIN_PEELED and lanes > 1 and not is_ordered
        stretches = plain_stretches(kernel, self.length) if may_peel else []
        inside = (range(ceil_div(part.start, lanes), part.stop // lanes) for part in stretches)
        self.stretches = [part for part in inside if 4 * len(part) > self.vectors]
        self.has_padded_end = may_peel and pads_last_row(kernel)
        self.hoisted = _worth_hoisting(kernel) if self.lines == 1 else []

        elements = max(TASK_COST // element_cost(kernel), lanes)
        task_rows = max(elements // columns, _MIN_ROWS_TO_HOIST if self.hoisted else 1)
        if is_ordered or parts.reduces_rows:
            task_columns = self.length
        elif parts.reduces_columns:
            task_columns = min(max(elements // rows, _MAX_CACHED_COLUMNS // 2), _MAX_CACHED_COLUMNS)
        else:
            task_columns = elements
        self.task_rows = rows if is_ordered or parts.reduces_columns else min(task_rows, rows)
        self.task_vectors = min(task_columns // lanes, self.vectors)
        self.grid = batches, ceil_div(rows, self.task_rows), ceil_div(self.vectors, self.task_vectors)


def lanes_in_tile(kernel: FusedKernel, plan: Transposition, width: int, target: Target) -> int:
    """The lanes along a transposed tile's rows: as many as leave little overlap at a row's end."""
    lanes = _vector_lanes(with_rows(kernel, plan.sides[1]), target, transposed=plan.loads)
    while lanes > width or round_up(width, lanes) > width + width // 4:
        lanes //= 2
    return lanes


def _vector_lanes(kernel: FusedKernel, target: Target, transposed: Collection[int] = ()) -> int:
    """The lanes of one register, or of two, which hide the latency of a chain. A broad body needs only one."""
    if any(store.combiner and store.index.stride(COLUMN) != 1 for store in kernel.stores):
        return 1
    varying = {number: kernel.nodes[number] for number in varying_nodes(kernel, COLUMN)}
    sizes = [node.dtype.itemsize for node in varying.values() if node.dtype.bits >= 8] or [4]
    if any(_is_strided_load(node) and number not in transposed for number, node in varying.items()):
        return target.vector_bytes // max(median_low(sizes), 4)
    if len(kernel.nodes) <= _MAX_LIGHT_NODES:
        # Without mask registers, logic on two vectors of comparisons packs and unpacks them.
        registers = 1 if any(map(_is_logic, kernel.nodes)) else 2
    else:
        registers = 2 if len(varying) <= min(2 * longest_chain(kernel), _MAX_CHAIN_NODES) else 1
    # At most one register of bytes, and eight of the widest type.
    most = min(target.vector_bytes, 8 * target.vector_bytes // max(sizes))
    return min(registers * target.vector_bytes // median_low(sizes), most)


def _is_strided_load(node: Node) -> bool:
    return node.op == "load" and node.index is not None and node.index.stride(COLUMN) not in (0, 1)


def _is_logic(node: Node) -> bool:
    if node.op == "reduce":
        return node.reducer.function.opcode is None
    return node.op in ("and", "or") and node.dtype is dtypes.PRED


def _worth_hoisting(kernel: FusedKernel) -> list[int]:
    """Values that every row needs alike and that are more than a load, as the fields of a table of points are."""
    nodes, (_, rows, columns) = kernel.nodes, kernel.domain
    if rows < 4 * _MIN_ROWS_TO_HOIST or not MIN_LINE < columns <= _MAX_CACHED_COLUMNS:
        return []
    reductions = {number for number, node in enumerate(nodes) if node.op == "reduce"}
    by_row = dependents(nodes, varying_nodes(kernel, ROW) | reductions)
    by_column = varying_nodes(kernel, COLUMN)
    work = {n for n in by_column if _is_strided_load(nodes[n]) or op_cost(nodes[n].op) > 1}
    needed = {need for number in by_row for need in nodes[number].needs()} & by_column - by_row
    return [n for n in sorted(needed) if not work.isdisjoint(reachable(nodes, [n]))][:_MAX_HOISTED]


def worth_keeping(kernel: FusedKernel, needed_again: Collection[int], kept: int) -> list[int]:
    """Those values of a pass over a row that a later pass should read from the stack, beside the `kept` ones."""
    costly = [n for n in needed_again if op_cost(kernel.nodes[n].op) > _MAX_RECOMPUTED_COST]
    room = _MAX_KEPT_VALUES - kept if kernel.domain[COLUMN] <= _MAX_KEPT_ROW else 0
    return sorted(costly, reverse=True)[:room]
