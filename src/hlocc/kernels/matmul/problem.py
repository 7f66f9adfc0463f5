"""The `matmul` op: a batched matrix product that reads and writes its arrays through strides.

Its operands are the left matrix, the right matrices, their `starts`, the epilogue's inputs and the `scales`.
Only their element types and row-major order matter, not their shapes. It returns a tuple: the product with each
right matrix, or else the results of `epilogue`, a scalar computation of the product and the other inputs.
`dequantize`, if there is one, computes an element of one factor from what is stored there and from its scales.
"""

from math import prod
from typing import NamedTuple

from hlocc.ir import DType, dtypes


class View(NamedTuple):
    """Element (b..., i, j) of a batch of matrices is at `offset + sum(b * batch) + i * row + j * column`."""

    dtype: DType
    batch: tuple[int, ...]
    row: int
    column: int
    offset: int = 0

    def transposed(self) -> "View":
        return self._replace(row=self.column, column=self.row)

    def strides(self) -> tuple[int, ...]:
        return (*self.batch, self.row, self.column)


class Scale(NamedTuple):
    """It lies as its factor does, but has one element for each `group` of terms."""

    view: View
    group: int


class Problem(NamedTuple):
    """result[b, i, j] = sum over l of lhs[b, i, l] * rhs[b, l, j]. An axis of size 1 has stride 0."""

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    lhs: View
    rhs: View
    result: View
    factor_type: DType  # both factors are converted to it
    exact: bool  # f32 factors may not be shortened to TF32
    extras: tuple[View, ...] = ()  # the epilogue's other inputs, seen as m x n
    # For each index that moves the right factor, as a dynamic slice does: its type, highest value and stride.
    starts: tuple[tuple[DType, int, int], ...] = ()
    scales: tuple[Scale, ...] = ()
    quantized: int | None = None  # the side, 0 or 1, of the factor that `dequantize` computes

    @property
    def batches(self) -> int:
        return prod(self.batch)

    @property
    def sum_type(self) -> DType:
        return sum_type(self.factor_type)

    def transposed(self) -> "Problem":
        """The same work with the factors exchanged: C' = B'A'."""
        return self._replace(
            m=self.n,
            n=self.m,
            lhs=self.rhs.transposed(),
            rhs=self.lhs.transposed(),
            result=self.result.transposed(),
            extras=tuple(view.transposed() for view in self.extras),
            scales=tuple(Scale(view.transposed(), group) for view, group in self.scales),
            quantized=None if self.quantized is None else 1 - self.quantized,
        )

    def split(self, parts: int) -> "Problem":
        """Equal parts of the sum, as one more batch axis."""
        k = self.k // parts
        steps = (k * self.lhs.column, k * self.rhs.row, self.batches * self.m * self.n)
        views = (self.lhs, self.rhs, self.result._replace(dtype=self.sum_type))
        lhs, rhs, result = (view._replace(batch=(step, *view.batch)) for view, step in zip(views, steps))
        return self._replace(batch=(parts, *self.batch), k=k, lhs=lhs, rhs=rhs, result=result)

    def span(self) -> int:
        """More than any index into any of the arrays."""
        shapes = [(self.lhs, self.m, self.k), (self.rhs, self.k, self.n)]
        shapes += [(view, *shapes[self.quantized or 0][1:]) for view, _ in self.scales]
        shapes += [(view, self.m, self.n) for view in (self.result, *self.extras)]
        moved = sum(highest * stride for _, highest, stride in self.starts)
        return (
            1
            + moved
            + max(
                view.offset
                + sum((size - 1) * step for size, step in zip((*self.batch, *sizes), view.strides()))
                for view, *sizes in shapes
            )
        )


def sum_type(factor_type: DType) -> DType:
    if factor_type.is_integer:
        return dtypes.S32
    return dtypes.F64 if factor_type is dtypes.F64 else dtypes.F32


class Tiling(NamedTuple):
    """A GPU block computes `rows` x `columns` of the result, `depth` terms at a step."""

    rows: int
    columns: int
    depth: int
    waves: int
    stages: int = 1
    splits: int = 1  # parts of the sum, each written to its own copy of the result
