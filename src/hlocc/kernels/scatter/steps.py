"""A scatter of rows that are sorted by their destination, so that each row of the table has one run of updates.

A thread combines one chunk of the updates. A run ends in only one chunk, so the thread may apply it without
atomics. What a chunk holds of an unfinished run is an update for the next launch, which has that many fewer.
"""

from dataclasses import dataclass

from hlocc.intmath import ceil_div
from hlocc.ir import DType, Instruction, dtypes
from hlocc.kernels.rows import Launches, types_of
from hlocc.loops.elements import scalar_function
from hlocc.loops.scalar import Function
from hlocc.passes.context import Context
from hlocc.plan.steps import Step, Tensor

CHUNK = 16


@dataclass(frozen=True)
class Runs:
    """Reads the keys, the updates and perhaps their order. Writes the table, and any leftover keys and updates."""

    count: int
    rows: int
    width: int
    reads: tuple[DType, ...]
    dtype: DType
    combiner: Function

    @property
    def chunks(self) -> int:
        return ceil_div(self.count, CHUNK)

    @property
    def leftover_types(self) -> tuple[DType, ...]:
        """A combiner that is not known to be associative leaves nothing: one thread applies each whole run."""
        if self.chunks == 1 or self.combiner.opcode is None:
            return ()
        return self.reads[0], dtypes.F32 if self.dtype in (dtypes.BF16, dtypes.F16) else self.dtype


def runs_steps(
    inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context
) -> list[Step]:
    launches, combiner = Launches(inst, context.target), scalar_function(inst.attrs["to_apply"])
    (table, *reads), (rows, width) = operands, inst.dims
    while reads:
        runs = Runs(reads[0].shape.size, rows, width, types_of(reads), inst.dtype, combiner)
        sizes = zip(runs.leftover_types, (runs.chunks, runs.chunks * width))
        leftovers = [launches.scratch([dtype], size)[0] for dtype, size in sizes]
        updated = launches.scratch([inst.dtype], rows * width)[0] if leftovers else results[0]
        launches.add(runs, reads, [updated, *leftovers])
        launches.steps[-1].bases[updated] = table
        table, reads = updated, leftovers
    return launches.steps
