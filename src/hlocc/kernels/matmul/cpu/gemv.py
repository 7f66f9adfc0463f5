"""GEMV on the CPU: a few rows times a large row-major matrix, which is read once, in order and without packing."""

from dataclasses import dataclass

from hlocc.dsl import KernelBuilder, Value, fma, select
from hlocc.kernels.matmul.cpu.blocks import Block, BlockedProduct
from hlocc.kernels.microkernel import load_as
from hlocc.targets import Target

_MIN_COLUMNS = 128  # of a block, since memory is read faster in long runs


@dataclass(frozen=True)
class CpuGemv(BlockedProduct):
    rows: int

    max_columns = 2048  # the sums are kept in the result, and so many stay in the first-level cache

    def granules(self, target: Target) -> tuple[int, int]:
        return self.rows, _MIN_COLUMNS

    def multiply(self, k: KernelBuilder, block: Block) -> None:
        unrolled = 8 if self.rows == 1 else 4
        with k.range(0, block.depth & -unrolled, unrolled) as first:
            self._add_terms(k, block, first, unrolled)
        with k.range(block.depth & -unrolled, block.depth) as first:
            self._add_terms(k, block, first, 1)

    def _add_terms(self, k: KernelBuilder, block: Block, first: Value, terms: int) -> None:
        a, b = block.a.at(0, first), block.b.strided(block.b.strides[0], 1).at(first, 0)
        left = [
            [load_as(a, (i, n), self.sum_type, self.lhs.narrowed) for n in range(terms)]
            for i in range(self.rows)
        ]

        def update_columns(j: Value, lanes: int) -> None:
            right = [
                load_as(b.vectors(lanes), (n, j), self.sum_type, self.rhs.narrowed) for n in range(terms)
            ]
            for i in range(self.rows):
                total = select(block.is_first & (first == 0), 0, block.c.vectors(lanes)[i, j])
                for x, y in zip(left[i], right):
                    total = fma(x, y, total)
                block.c[i, j] = total

        lanes = k.target.vector_bytes // self.sum_type.itemsize
        with k.range(0, block.columns & -lanes, lanes) as j:
            update_columns(j, lanes)
        with k.range(block.columns & -lanes, block.columns) as j:
            update_columns(j, 1)
