"""Top-k. One pass keeps the best k so far, and nearly every element fails one test against the worst of them.

Rows that are too few to fill the device are cut into chunks, whose winners then compete. When k is so large
that keeping them in order costs more than sorting, the rows are sorted.
"""

from dataclasses import dataclass

from hlocc.fusion.kernel import COLUMN, ROW, Buffer, FusedKernel, Store
from hlocc.ir import Instruction, dtypes
from hlocc.kernels.rows import Launches, Rows, chunk_length, types_of
from hlocc.kernels.sort.keys import Key, identity_key
from hlocc.kernels.sort.sort_steps import add_keyed_sort, require_countable
from hlocc.loops import index as ix
from hlocc.loops.scalar import Node
from hlocc.passes.context import Context
from hlocc.plan.steps import Step, Tensor

_LARGEST_SELECTED = 256
_SHORTEST_CHUNK = {"gpu": 2048, "cpu": 1 << 16}
_CANDIDATES_PER_WINNER = 32


@dataclass(frozen=True)
class Select:
    """Reads values and, if `has_indices`, their indices. Writes the best k of each chunk, in order, with theirs."""

    rows: Rows
    chunk: int  # the last chunk also takes what is left over, so that none has fewer than k
    k: int
    key: Key
    has_indices: bool

    @property
    def chunks(self) -> int:
        return self.rows.length // self.chunk


def topk_steps(
    inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context
) -> list[Step]:
    launches, target, k = Launches(inst, context.target), context.target, inst.attrs["k"]
    [x] = inst.operands
    rows, key = Rows.along(x.dims, len(x.dims) - 1), identity_key(x.dtype, inst.attrs["largest"])
    require_countable(inst, rows)
    if k > _LARGEST_SELECTED:
        _sort_and_cut(launches, rows, k, key, operands[0], results)
        return launches.steps
    shortest = max(_SHORTEST_CHUNK["gpu" if target.is_gpu else "cpu"], _CANDIDATES_PER_WINNER * k)
    while operands != results:
        chunk = min(chunk_length(rows, target, target.wave_size, shortest), rows.length)
        select = Select(rows, chunk, k, key, has_indices=len(operands) == 2)
        rows = Rows(rows.outer, select.chunks * k)
        winners = results if select.chunks == 1 else launches.scratch(types_of(results), rows.size)
        operands = launches.add(select, operands, winners)
    return launches.steps


def _sort_and_cut(
    launches: Launches, rows: Rows, k: int, key: Key, values: Tensor, results: list[Tensor]
) -> None:
    def place(columns: int, stride: int) -> ix.Index:
        return ix.variable(ROW, rows.outer).times(stride).plus(ix.variable(COLUMN, columns))

    types = types_of(results)
    column = Node("index", dtypes.S32, index=ix.variable(COLUMN, rows.length))
    store = Store(0, place(rows.length, rows.length), 0)
    iota = FusedKernel(
        (1, rows.outer, rows.length), (Buffer(dtypes.S32, rows.size),), (column,), (store,), (None,)
    )
    indices = launches.add(iota, [], launches.scratch([dtypes.S32], rows.size))
    ordered = launches.scratch(types, rows.size)
    add_keyed_sort(launches, rows, (key,), [values, *indices], ordered)
    cut = FusedKernel(
        domain=(1, rows.outer, k),
        buffers=tuple(Buffer(dtype, size) for size in (rows.size, rows.outer * k) for dtype in types),
        nodes=tuple(Node("load", dtype, (), n, place(k, rows.length)) for n, dtype in enumerate(types)),
        stores=tuple(Store(2 + n, place(k, k), n) for n in range(2)),
        levels=(None, None),
    )
    launches.add(cut, ordered, results)
