"""How the matrix-unit GEMM finishes a tile: it applies the epilogue to the sums, and stores the results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hlocc.dsl import triton
from hlocc.dsl.source import Descriptor
from hlocc.dsl.triton import amd, bulk, element_type
from hlocc.ir import DType
from hlocc.ir.dtypes import F16
from hlocc.kernels.matmul.gpu.addresses import Addresses, Axis, mask
from hlocc.kernels.matmul.plans import MatrixUnit
from hlocc.kernels.matmul.problem import View
from hlocc.loops.scalar import Function


class Span(NamedTuple):
    """Some of a tile's rows, or some of its columns."""

    first: int
    size: int


class Sums(NamedTuple):
    """A tensor with a part of a tile."""

    name: str
    rows: Span
    columns: Span


def row_axis(rows: Span, t: MatrixUnit, at: Addresses) -> Axis:
    i = at.code.let(f"first_row + tl.arange({rows.first}, {rows.first + rows.size})")
    overhangs = at.p.m % t.rows > 0 or at.p.ragged == "rows"
    return Axis(i, at.code.let(f"{i} < M") if overhangs else None)


def column_axis(columns: Span, t: MatrixUnit, at: Addresses) -> Axis:
    j = at.code.let(f"first_column + tl.arange({columns.first}, {columns.first + columns.size})")
    return Axis(j, at.code.let(f"{j} < N") if at.p.n % t.columns else None)


class Finisher:
    """Writes the code, and collects the `descriptors` that it needs. The `results` follow the arrays that are read."""

    def __init__(
        self,
        tiling: MatrixUnit,
        addresses: Addresses,
        epilogue: Function | None,
        results: Mapping[str, DType],
        line_sums: str | None,
    ) -> None:
        self.tiling, self.addresses, self.p, self.code = tiling, addresses, addresses.p, addresses.code
        self.epilogue, self.results, self.line_sums = epilogue, results, line_sums
        self.descriptors: dict[str, Descriptor] = {}

    def finish(self, totals: Sequence[Sums]) -> None:
        """For tensors that lie one above the other."""
        row_axes = [row_axis(total.rows, self.tiling, self.addresses) for total in totals]
        for chunks in zip(*map(self._chunks, totals)):
            columns = column_axis(chunks[0].columns, self.tiling, self.addresses)
            firsts = [self._finish_chunk(sums, rows, columns) for sums, rows in zip(chunks, row_axes)]
            if self.line_sums:
                total = " + ".join(map(self._sum_of_rows, firsts, row_axes))
                place = f"{self.line_sums} + row_tile * N + {columns.indices}"
                self.code.add(f"tl.store({place}, {total}, {columns.inside})")

    def _chunks(self, sums: Sums) -> Iterator[Sums]:
        """Parts that are finished one after another, and so need fewer registers and less LDS."""
        first, half = sums.columns.first, sums.columns.size // 2
        if sums.columns.size <= (self.tiling.finished_columns or self.tiling.columns):
            yield sums
            return
        halves = self.code.let(f"tl.split({sums.name}.reshape({sums.rows.size}, 2, {half}).permute(0, 2, 1))")
        for number in range(2):
            yield from self._chunks(Sums(f"{halves}[{number}]", sums.rows, Span(first + number * half, half)))

    def _finish_chunk(self, sums: Sums, rows: Axis, columns: Axis) -> str:
        """Gives the first result, before it is rounded to its type."""
        p, at, values = self.p, self.addresses, [sums.name]
        if self.epilogue:
            dtype = self.epilogue.nodes[0].dtype
            product = f"{sums.name}.to({triton.register_type(dtype)})"
            args = [triton.rounded(self.code, product, dtype) if dtype is F16 else product]
            for array, view in zip(at.arrays.extras, p.extras):
                if self.tiling.finishes_in_bulk and view.is_full:
                    descriptor, corner, _ = self._box(array, view, view.dtype, sums)
                    loaded = f"{descriptor}.load({corner}).reshape({sums.rows.size}, {sums.columns.size})"
                else:
                    loaded = at.load(array, view, rows, columns)
                args.append(triton.from_storage(self.code, loaded, view.dtype))
            values = triton.apply_function(self.code, self.epilogue, args)
        stored = [self.code.let(f"{x}.to({element_type(t)})") for x, t in zip(values, self.results.values())]
        if self.tiling.finishes_in_bulk:
            self._store_in_bulk(stored, sums)
        else:
            self._store_through_pointers(stored, rows, columns)
        return values[0]

    def _store_in_bulk(self, values: Sequence[str], sums: Sums) -> None:
        for value, (array, dtype) in zip(values, self.results.items()):
            descriptor, corner, sizes = self._box(array, self.p.result, dtype, sums)
            self.code.add(f"{descriptor}.store({corner}, {value}.reshape({sizes}))")

    def _store_through_pointers(self, values: Sequence[str], rows: Axis, columns: Axis) -> None:
        p, at = self.p, self.addresses
        offsets = at.offsets("out", p.result, rows.indices, columns.indices, whole=True)
        if self.tiling.split_k > 1:
            offsets += f" + split * {at.aligned('out_size', p.result_size)}"
        place, inside = self.code.let(offsets), mask(rows.inside, columns.inside)
        for value, array in zip(values, self.results):
            amd.store_tile(self.code, f"{array} + {place}", value, inside)

    def _box(self, array: str, view: View, dtype: DType, sums: Sums) -> tuple[str, str, list[int]]:
        """The descriptor, the coordinates and the sizes of the copy of a chunk."""
        at, (_, rows, columns) = self.addresses, sums
        matrix = at.matrix(array, view)
        sizes, name = [*[1] * len(matrix), rows.size, columns.size], f"{array}_{rows.size}x{columns.size}"
        argument = [*at.arrays.flat(), *self.results].index(array)
        self.descriptors[name] = bulk.descriptor(
            argument, dtype, view.offset, *self.p.result_axes(view), sizes
        )
        corner = [*matrix, f"first_row + {rows.first}", f"first_column + {columns.first}"]
        return name, bulk.coordinates(corner), sizes

    def _sum_of_rows(self, value: str, rows: Axis) -> str:
        value = triton.rounded(self.code, value, next(iter(self.results.values())))
        if rows.inside:
            value = f"tl.where({mask(rows.inside, None)}, {value}, 0.0)"
        return f"tl.sum({value}, 0)"
