"""A scatter of rows that are sorted by their key, so that each row of the table has one segment of updates.

A thread combines one chunk of the updates. A segment ends in only one chunk, so the thread may apply it without
atomics. What a chunk holds of an unfinished segment is an update for the next launch, which has that many fewer.
"""

from dataclasses import dataclass
from math import gcd

from hlocc.dsl import KernelBuilder, Ref, Value, apply_function, minimum, register_type, rounded, select
from hlocc.intmath import ceil_div
from hlocc.ir import DType, Instruction, ops
from hlocc.ir.match import identity_of
from hlocc.kernels.rows import types_of
from hlocc.loops.elements import scalar_function
from hlocc.loops.scalar import Function
from hlocc.plan.builder import StepBuilder
from hlocc.plan.spec import LlvmKernel
from hlocc.plan.steps import Tensor

_CHUNK = 16
_MAX_LANES = 4
_LOADS_IN_FLIGHT = 8


def lower_sorted_scatter(inst: Instruction, operands: list[Tensor], b: StepBuilder) -> list[Tensor]:
    combiner = scalar_function(inst.op_as(ops.Combining).to_apply)
    (table, *reads), (rows, width) = operands, inst.dims
    while reads:
        spec = SegmentedScatter(reads[0].shape.size, rows, width, types_of(reads), inst.dtype, combiner)
        carries = [b.scratch(*array) for array in zip(spec.carry_types, (spec.chunks, spec.chunks * width))]
        [table], reads = b.update(spec, reads, [table], carries), carries
    return [table]


@dataclass(frozen=True)
class SegmentedScatter(LlvmKernel):
    """Reads the keys, the updates and perhaps their order. Updates the table, and writes any carries."""

    count: int
    rows: int
    width: int
    read_types: tuple[DType, ...]
    dtype: DType
    combiner: Function

    @property
    def chunks(self) -> int:
        return ceil_div(self.count, _CHUNK)

    @property
    def carry_types(self) -> tuple[DType, ...]:
        """The types of the key and the total that each chunk leaves for the next launch."""
        if self.chunks == 1 or self.combiner.opcode is None:
            return ()
        return self.read_types[0], register_type(self.dtype)

    def build(self, k: KernelBuilder) -> None:
        arrays, reads = k.arguments(self.read_types, [self.dtype, *self.carry_types]), len(self.read_types)
        (keys, updates, *order), (table, *carries) = arrays[:reads], arrays[reads:]
        lanes, opcode = gcd(self.width, _MAX_LANES), self.combiner.opcode
        groups = self.width // lanes

        def own_columns(matrix: Ref) -> Ref:
            return matrix.strided(self.width, 1).column(group * lanes).vectors(lanes, aligned=True)

        def key_at(position: Value) -> Value:
            """All ones, which is no row, before the first update and after the last."""
            return select(position < self.count, keys[minimum(position, self.count - 1)], -1).unsigned

        def update_at(position: Value) -> Value:
            position = minimum(position, self.count - 1)
            return updates[order[0][position].unsigned if order else position]

        def combine(earlier: Value, later: Value) -> Value:
            return apply_function(self.combiner, [earlier, later])[0].splat(lanes)

        with k.items((self.chunks if opcode else self.count) * groups, work=_CHUNK * lanes) as item:
            number, group = divmod(item, groups)
            updates, table = own_columns(updates), own_columns(table)
            if opcode is None:  # not known to be associative, so a segment's first thread applies all of it
                key = key_at(number)
                with k.when((key != key_at(number - 1)) & (key < self.rows)):
                    position, row = k.var(number), k.var(table[key])
                    with k.while_(lambda: key_at(position.value) == key):
                        row.value = rounded(combine(row.value, update_at(position.value)), self.dtype)
                        position.value += 1
                    table[key] = row.value
                return

            # -0 is what leaves a sum of -0 as it is.
            nothing = -0.0 if opcode == "add" else float(identity_of(opcode, self.dtype))
            identity = k.constant(nothing, register_type(self.dtype), lanes)
            total, end = k.var(identity), minimum((number + 1) * _CHUNK, self.count)
            with k.range(number * _CHUNK, end, _LOADS_IN_FLIGHT) as first:
                batch = [key_at(first + n) for n in range(_LOADS_IN_FLIGHT + 1)]
                terms = [update_at(first + n) for n in range(_LOADS_IN_FLIGHT)]
                olds = [table[minimum(key, self.rows - 1)] for key in batch[:-1]]
                for key, following, term, old in zip(batch, batch[1:], terms, olds):
                    so_far, ends = combine(total.value, term), key != following
                    with k.when(ends & (key < self.rows)):
                        table[key] = combine(old, so_far)
                    total.value = select(key < self.rows, select(ends, identity, so_far), identity)
            if carries:
                with k.when(group == 0):
                    carries[0][number] = key_at(end - 1)
                own_columns(carries[1])[number] = total.value
