"""What the CPU's GEMM and GEMV share: a table of sizes, and the walk over the blocks of the result."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

from hlocc.dsl import KernelBuilder, Ref, Value, minimum, unravel
from hlocc.ir import DType
from hlocc.ir.dtypes import U64
from hlocc.kernels.microkernel import thread_share
from hlocc.plan.spec import LlvmKernel

Number = TypeVar("Number", int, Value)


class ProductTable(NamedTuple, Generic[Number]):
    """Sizes and strides. For each batch axis there follow its size and its stride in each of the three arrays."""

    m: Number
    n: Number
    k: Number
    lhs_offset: Number
    lhs_row: Number
    lhs_column: Number
    rhs_offset: Number
    rhs_row: Number
    rhs_column: Number
    result_row: Number
    block_rows: Number
    row_blocks: Number
    column_blocks: Number
    blocks: Number
    batch_rank: Number


class Block(NamedTuple):
    """A piece of work: c = a b, where c is `rows` x `columns`, and each sum has `depth` terms."""

    a: Ref
    b: Ref
    c: Ref
    rows: Value
    columns: Value
    depth: Value


@dataclass(frozen=True)
class BlockedProduct(LlvmKernel):
    """Its arguments are the two factors, a `ProductTable` and the result."""

    lhs_type: DType
    rhs_type: DType
    sum_type: DType
    tasks: int

    block_columns: ClassVar[int]
    max_joined: ClassVar[int]  # neighbouring blocks that one thread was given are done as one

    @abstractmethod
    def multiply(self, k: KernelBuilder, block: Block) -> None: ...

    def build(self, k: KernelBuilder) -> None:
        lhs, rhs, numbers, result = k.arguments([self.lhs_type, self.rhs_type, U64], [self.sum_type])
        t = ProductTable(*(numbers[n] for n in range(len(ProductTable._fields))))
        first, end = thread_share(k, self.tasks, t.blocks)
        number = k.var(first)
        with k.while_(lambda: number.value < end):
            batch, band, column = unravel(number.value, t.row_blocks, t.column_blocks)
            joined = minimum(minimum(end - number.value, t.column_blocks - column), self.max_joined)
            i, j = band * t.block_rows, column * self.block_columns
            lhs_start, rhs_start, result_start = _starts(k, t, numbers.at(len(t)).strided(4, 1), batch)
            block = Block(
                a=lhs.at(lhs_start).strided(t.lhs_row, t.lhs_column).at(i, 0),
                b=rhs.at(rhs_start).strided(t.rhs_row, t.rhs_column).at(0, j),
                c=result.at(result_start).strided(t.result_row, 1).at(i, j),
                rows=minimum(t.m - i, t.block_rows),
                columns=minimum(t.n - j, joined * self.block_columns),
                depth=t.k,
            )
            self.multiply(k, block)
            number.value += joined


def _starts(k: KernelBuilder, t: ProductTable[Value], axes: Ref, batch: Value) -> list[Value]:
    """Where one matrix of the batch starts in each of the three arrays."""
    rest, starts = k.var(batch), k.vars([t.lhs_offset, t.rhs_offset, batch.like(0)])
    with k.range(t.batch_rank) as axis:
        rest.value, index = divmod(rest.value, axes[axis, 0])
        starts.values = [start + index * axes[axis, n] for n, start in enumerate(starts.values, 1)]
    return starts.values
