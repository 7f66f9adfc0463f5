"""What the CPU's GEMM and GEMV share: a table of sizes, and the walk over the blocks of the result."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from hlocc.dsl import KernelBuilder, Ref, Value, clamp, maximum, minimum, select, unravel
from hlocc.ir import DType
from hlocc.ir.dtypes import S64, U64
from hlocc.kernels.matmul.problem import Ragged
from hlocc.kernels.microkernel import thread_share
from hlocc.plan.spec import LlvmKernel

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
    block_rows: Number
    row_blocks: Number
    column_blocks: Number
    blocks: Number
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
    tasks: int

    block_columns: ClassVar[int]
    max_joined: ClassVar[int]  # neighbouring blocks that one thread was given are done as one

    @abstractmethod
    def multiply(self, k: KernelBuilder, block: Block) -> None: ...

    def build(self, k: KernelBuilder) -> None:
        reads = [self.lhs.dtype, self.rhs.dtype, *self.index_types, U64]
        lhs, rhs, *indices, numbers, result = k.arguments(reads, [self.sum_type])
        t = ProductTable(*(numbers[n] for n in range(len(ProductTable._fields))))
        first, end = thread_share(k, self.tasks, t.blocks)
        number = k.var(first)
        with k.while_(lambda: number.value < end):
            batch, band, column = unravel(number.value, t.row_blocks, t.column_blocks)
            joined = minimum(minimum(end - number.value, t.column_blocks - column), self.max_joined)
            i, j = band * t.block_rows, column * self.block_columns
            lhs_start, rhs_start, result_start = self._origins(k, t, numbers.at(len(t)), indices, batch)
            i_end, terms = minimum(i + t.block_rows, t.m), (t.k.like(0), t.k)
            columns = minimum(t.n - j, joined * self.block_columns)
            c = result.at(result_start).strided(t.result_row, 1).at(0, j)
            if self.ragged:
                low, high = (indices[0][batch + n].to(U64) for n in range(2))
                if self.ragged == "terms":
                    terms = low, high
                    _clear(k, c, select(low == high, i, i_end), i_end, columns)
                else:  # the last group also sees to the rows that are left over
                    is_last = number.value + t.row_blocks * t.column_blocks >= t.blocks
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
            number.value += joined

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


def _clear(k: KernelBuilder, c: Ref, first: Value, end: Value, columns: Value) -> None:
    with k.range(first, end) as i, k.range(columns) as j:
        c[i, j] = 0
