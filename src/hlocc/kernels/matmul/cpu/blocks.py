"""What the CPU's GEMM and GEMV share: a table of sizes, and the walk over the blocks of the result."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Generic, NamedTuple, TypeVar

from hlocc.dsl import KernelBuilder, Ref, Value, clamp, maximum, minimum, select, unravel
from hlocc.ir import DType
from hlocc.ir.dtypes import S64, U64
from hlocc.kernels.matmul.problem import Ragged
from hlocc.kernels.microkernel import thread_share
from hlocc.plan.spec import LlvmKernel
from hlocc.targets import Target

_TASKS = 256
_BLOCKS_PER_THREAD = 4  # with so many, it matters little that some threads get one more
_USUAL_THREADS = 8

Number = TypeVar("Number", int, Value)


class ProductTable(NamedTuple, Generic[Number]):
    """Sizes and strides.

    A `StartTable` follows for each start. Then come, for each batch axis, its size and its stride in each of the
    three arrays and in each start's indices.
    """

    m: Number
    n: Number
    k: Number
    lhs_offset: Number
    lhs_row: Number
    lhs_column: Number
    lhs_segment: Number
    lhs_jump: Number
    rhs_offset: Number
    rhs_row: Number
    rhs_column: Number
    rhs_segment: Number
    rhs_jump: Number
    run: Number  # of K, within which neither factor jumps
    result_row: Number
    batches: Number
    row_blocks: Number  # at least
    column_blocks: Number
    max_blocks: Number  # that are worth a thread each
    batch_rank: Number


class StartTable(NamedTuple, Generic[Number]):
    offset: Number
    highest: Number
    stride: Number


class Factor(NamedTuple):
    """What shapes the code that reads a factor."""

    dtype: DType
    narrowed: DType | None = None
    starts: tuple[int, ...] = ()  # the number of each one's array of indices


class Block(NamedTuple):
    """A piece of work: c += a b, where c is `rows` x `columns`, and each sum has `depth` terms."""

    a: Ref
    b: Ref
    c: Ref
    rows: Value
    columns: Value
    depth: Value
    is_first: Value  # c holds nothing yet


@dataclass(frozen=True)
class BlockedProduct(LlvmKernel):
    """Its arguments are the two factors, the arrays of indices, a `ProductTable` and the result."""

    lhs: Factor
    rhs: Factor
    index_types: tuple[DType, ...]
    ragged: Ragged | None
    sum_type: DType
    is_serial: bool = field(default=False, repr=False, kw_only=True)

    max_columns: ClassVar[int]  # of a block

    @abstractmethod
    def granules(self, target: Target) -> tuple[int, int]:
        """Blocks start at multiples of these rows and columns."""

    @abstractmethod
    def multiply(self, k: KernelBuilder, block: Block) -> None: ...

    def build(self, k: KernelBuilder) -> None:
        reads = [self.lhs.dtype, self.rhs.dtype, *self.index_types, U64]
        lhs, rhs, *indices, numbers, result = k.arguments(reads, [self.sum_type])
        t = ProductTable(*(numbers[n] for n in range(len(ProductTable._fields))))
        granules = self.granules(k.target)
        down, across = self._cut(k, t, granules)
        blocks = t.batches * down * across
        with k.range(*thread_share(k, _TASKS, blocks)) as number:
            batch, band, column = unravel(number, down, across)
            (i, i_end), (j, j_end) = map(_part, (t.m, t.n), granules, (band, column), (down, across))
            lhs_start, rhs_start, result_start = self._origins(k, t, numbers.at(len(t)), indices, batch)
            terms, columns = (t.k.like(0), t.k), j_end - j
            c = result.at(result_start).strided(t.result_row, 1).at(0, j)
            if self.ragged:
                low, high = (indices[0][batch + n].to(U64) for n in range(2))
                if self.ragged == "terms":
                    terms = low, high
                    _clear(k, c, select(low == high, i, i_end), i_end, columns)
                else:  # the last group also sees to the rows that are left over
                    is_last = batch == t.batches - 1
                    _clear(k, c, select(is_last, maximum(i, high), i_end), i_end, columns)
                    i, i_end = maximum(i, low), minimum(i_end, high)
            with k.when(i < i_end), k.range(*terms, t.run) as term:
                a = lhs.at(lhs_start + term // t.lhs_segment * t.lhs_jump)
                b = rhs.at(rhs_start + term // t.rhs_segment * t.rhs_jump)
                block = Block(
                    a=a.strided(t.lhs_row, t.lhs_column).at(i, term),
                    b=b.strided(t.rhs_row, t.rhs_column).at(term, j),
                    c=c.at(i, 0),
                    rows=i_end - i,
                    columns=columns,
                    depth=minimum(t.run, terms[1] - term),
                    is_first=term == terms[0],
                )
                self.multiply(k, block)

    def _cut(self, k: KernelBuilder, t: ProductTable[Value], granules: tuple[int, int]) -> list[Value]:
        """How many blocks lie down and across a matrix: as few as give the threads equal shares.

        Each further block reads a factor again. The tiles, and so the result's bits, do not depend on the cut. Those
        of ragged groups do, so their cut does not depend on the threads.
        """
        threads = t.m.like(_USUAL_THREADS) if self.ragged else k.task_threads
        down, across = k.var(t.row_blocks), k.var(t.column_blocks)
        most_down, most_across = map(_granules_in, (t.m, t.n), granules)
        most = minimum(t.max_blocks, t.batches * most_down * most_across)
        enough = minimum(most, _BLOCKS_PER_THREAD * threads)
        with k.loop():
            blocks = t.batches * down.value * across.value
            k.leave_unless(blocks < enough)
            if not self.ragged:  # or else the blocks are unequal anyway
                k.leave_unless(blocks % threads != 0)
            is_tall = (t.m * across.value >= t.n * down.value) | (across.value == most_across)
            by_rows = is_tall & (down.value < most_down)
            down.value = select(by_rows, down.value + 1, down.value)
            across.value = select(by_rows, across.value, across.value + 1)
        return [down.value, across.value]

    def _origins(
        self, k: KernelBuilder, t: ProductTable[Value], numbers: Ref, indices: list[Ref], batch: Value
    ) -> list[Value]:
        """Where one matrix of the batch starts in each of the three arrays."""
        arrays, width = [*self.lhs.starts, *self.rhs.starts], len(StartTable._fields)
        starts = [
            StartTable(*(numbers[n * width + field] for field in range(width))) for n in range(len(arrays))
        ]
        places = k.vars([t.lhs_offset, t.rhs_offset, batch.like(0), *(start.offset for start in starts)])
        axes, rest = numbers.at(len(starts) * width).strided(1 + len(places.values), 1), k.var(batch)
        with k.range(t.batch_rank) as axis:
            rest.value, index = divmod(rest.value, axes[axis, 0])
            places.values = [place + index * axes[axis, n] for n, place in enumerate(places.values, 1)]
        lhs, rhs, result, *index_places = places.values
        moves = [
            clamp(indices[array][place].to(S64), 0, start.highest.to(S64)).to(U64) * start.stride
            for array, place, start in zip(arrays, index_places, starts)
        ]
        return [sum(moves[: len(self.lhs.starts)], lhs), sum(moves[len(self.lhs.starts) :], rhs), result]


def _granules_in(size: Value, granule: int) -> Value:
    return (size + (granule - 1)) // granule


def _part(size: Value, granule: int, number: Value, parts: Value) -> tuple[Value, Value]:
    """The start and end of one of so many nearly equal parts."""
    start, end = (n * _granules_in(size, granule) // parts * granule for n in (number, number + 1))
    return start, minimum(end, size)


def _clear(k: KernelBuilder, c: Ref, first: Value, end: Value, columns: Value) -> None:
    with k.range(first, end) as i, k.range(columns) as j:
        c[i, j] = 0
